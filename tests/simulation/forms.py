"""The ways in which people tell a step's function whom to pay."""

from contextvars import ContextVar
from dataclasses import dataclass

from . import service

_PAYEE = ContextVar("payee")


@dataclass
class Invoice:
    """It keeps its receipt, so a replay has to put that back."""

    who: str
    receipt: str | None = None

    def pay(self):
        self.receipt = service.pay(self.who)
        return self.receipt

    async def pay_async(self):
        self.receipt = await service.pay_async(self.who)
        return self.receipt


class Row:
    def __init__(self, who):
        self.who, self.receipt = who, None

    pay, pay_async = Invoice.pay, Invoice.pay_async


class Client:
    """It counts its requests, and renews its token now and then. Each process has its own."""

    def __init__(self, token):
        self.requests, self.token = 0, token

    def pay(self, who):
        self._authorize()
        return service.pay(who)

    async def pay_async(self, who):
        self._authorize()
        return await service.pay_async(who)

    def _authorize(self):
        self.requests += 1
        self.token += "+" * (self.requests % 2)


def function_and_arguments(act, process):
    label, method = act.label, "pay" if act.plain else "pay_async"
    pay, sent = getattr(service, method), process.sent

    def pay_and_list():
        sent.append(label)
        return pay(label)

    match act.style:
        case "argument":
            return pay, label
        case "anonymous":  # only its coroutine and its place tell it from others
            _PAYEE.set(label)
            return (_pay_whoever if act.plain else _pay_whoever_async,)
        case "closure" | "call_id":
            return (lambda: pay(label),)
        case "default":
            return (lambda who=label: pay(who),)
        case "dataclass method":
            return (getattr(Invoice(label), method),)
        case "method":
            return (getattr(Row(label), method),)
        case "object":
            return getattr(Row, method), Row(label)
        case "client":
            return getattr(process.client, method), label
        case "growing list":
            return (pay_and_list,)


def _pay_whoever():
    return service.pay(_PAYEE.get())


async def _pay_whoever_async():
    return await service.pay_async(_PAYEE.get())
