"""The steps of `sagas.py` and their undos, the bank that logs both outside the engine, and whoever is asked."""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass

from perdure import Outcome, Retry, current_step, step
from perdure_graph.runs.questions import question_from

from .service import Declined, key_of

TIMEOUT = 0.0002  # about as long as a thread takes to begin


class Lost(Exception):
    """Bad luck in a node, or a reply that was lost after the effect."""


@dataclass
class Payment:
    step: str
    label: str
    key: str
    run_id: str
    task: int
    began: float  # when its node called it
    returned: float = math.inf  # to its node, for the first time
    undone: float | None = None
    undone_by: tuple = ()  # a run, and its task that undoes
    given_up: bool = False  # by a person, after its undo failed

    @property
    def receipt(self):
        return f"{self.label}/{self.key}"

    @property
    def has_undo(self):
        return STEPS[self.step]._options.undo is not None


class Bank:
    def __init__(self, world):
        self._world = world
        self.payments = {}  # by idempotency key
        self.starts = []  # of forward steps: when, the run, and the label
        self.undos_asked = []  # when a `ctx.undo` was called, and in which run
        self.taken_back = []  # when a `ctx.undo` returned, and a receipt that its node had held
        self.called = {}  # by run, task and label: each time that the node came to the step, and in which process
        self._began, self._declined, self._undo_keys = {}, Counter(), {}

    def of(self, receipt):
        return self.payments.get(str(receipt).partition("/")[2])

    def begin(self):
        world, info = self._world, current_step()
        self._began.setdefault(key_of(info), (world.timeline.now, world.timeline.current.process))
        if not world.timeline.current.process.disowned and not info.name.startswith("undo "):
            self.starts.append((world.timeline.now, info._attempt.host.row.id, info.name))
        world.service.tempt_fate()

    def pay(self, label):
        world, info = self._world, current_step()
        key, options, (_, _, declines) = info.key, STEPS[info.name]._options, label.partition(" declines ")
        if self._declined[label] < int(declines or 0):
            self._declined[label] += 1
            raise Declined
        if world.strikes("steps that failed before their effect", world.odds.failure):
            raise Declined
        world.note("effect", info.name, label, key)
        if payment := self.payments.get(key):
            world.require(payment.label == label, f"{label} got another step's key")
            world.require(options.idempotent or info.name.endswith("any retry"), f"the effect {label} happened twice")
        else:
            task = info._attempt.host.row.id, info._attempt.task.id
            first_try, process = self._began[key]  # which may have been replaced, and others have replayed since
            began = max(at for at, by in self.called[*task, label] if at <= first_try and by is process)
            payment = self.payments[key] = Payment(info.name, label, key, *task, began)
            world.counts["effects that came after their timeout"] += bool(info._attempt.call(info._call).lingering)
        if world.strikes("steps that failed after their effect", world.odds.failure):
            raise Lost
        return payment.receipt

    def refund(self, label, result, is_idempotent):
        world, info, payment = self._world, current_step(), self.of(result)
        if world.strikes("undos that failed before their effect", world.odds.failure):
            raise Declined
        world.note("undo", label, result, key_of(info))
        if not payment or (payment.label, f"undo {payment.step}") != (label, info.name):
            world.require(False, f"{info.name} was given {label} and {result}, which is no effect of that step")
            return
        is_repeat = is_idempotent and self._undo_keys.setdefault(payment.key, info.key) == info.key
        world.require(not payment.undone or is_repeat, f"{result} was undone twice")
        world.require(not payment.given_up, f"{result} was undone after a person had taken that on")
        if not payment.undone:
            payment.undone, payment.undone_by = world.timeline.now, (info._attempt.host.row.id, info._attempt.task.id)
        if world.strikes("undos that failed after their effect", world.odds.failure):
            raise Lost

    def note_return(self, label, receipt):
        world, payment = self._world, self.of(receipt)
        world.require(payment and payment.label == label, f"{label} got the result {receipt}")
        if payment:
            payment.returned = min(payment.returned, world.timeline.now)

    def outcome(self, key):
        """The truth about a forward step, or None as long as it may yet take effect."""
        if payment := self.payments.get(key):
            return Outcome.done(payment.receipt)
        return None if key in self.under_way() else Outcome.retry()

    def under_way(self):
        """The keys of the steps that a living process has begun, or may be about to."""
        for process in (each for each in self._world.processes if not each.loop.dead):
            yield from process.calls
            for execution in filter(None, process.engine.ownership.active.values()):
                for attempt in execution.attempts.values():
                    yield from map(attempt.id_for, (*attempt.performing, *attempt.undoable))


class Teller:
    """Answers truthfully, and now and then gives up an undo that has not happened."""

    def __init__(self, world):
        self._world = world

    def reply(self, rt, row):
        """The work of answering a question, or None if it is too soon to say."""
        world, question = self._world, question_from(row)
        if question.kind == "ask":
            answer = True if question.schema.get("type") == "boolean" else "yes"
        elif question.tool.startswith("undo "):
            return self._about_undo(rt, question)
        elif (answer := world.bank.outcome(question.key)) is None:
            return None
        world.counts["doubts settled before an undo"] += "it will be undone" in question.prompt
        world.note("answer", question.prompt, question.key, answer)
        return rt.answer(question.id, answer)

    def _about_undo(self, rt, question):
        world, payment = self._world, self._world.bank.of(question.arguments.get("result"))
        assert payment, f"the run would undo what did not happen: {question.prompt} {question.arguments}"
        is_zombie_alive = any(each.disowned and not each.loop.dead for each in world.processes)
        if not payment.undone and (is_zombie_alive or any(world.bank.under_way())):
            return None
        # Decided once for each question, since two operators may answer it.
        gives_up = not payment.undone and (payment.given_up or int(question.id[-2:], 16) < 64)
        payment.given_up |= gives_up
        answer = Outcome.done() if payment.undone else Outcome.failed("by hand") if gives_up else Outcome.retry()
        world.counts["questions about an undo"] += 1
        world.note("answer", question.prompt, payment.receipt, answer)
        return rt.answer(question.id, answer)


def _world():
    return current_step()._attempt.process.threads.world


async def _slowly(work, *args):
    world, key = _world(), key_of(current_step())
    (calls := world.timeline.current.process.calls).append(key)
    world.bank.begin()
    try:
        await world.dawdle()
        result = work(*args)
        await world.dawdle()
        return result
    finally:
        calls.remove(key)


def pay(label: str) -> str:
    _world().bank.begin()
    return _world().bank.pay(label)


async def pay_async(label: str) -> str:
    return await _slowly(_world().bank.pay, label)


def refund(label, result):
    _world().bank.begin()
    _world().bank.refund(label, result, False)


async def refund_async(label, result):
    await _slowly(_world().bank.refund, label, result, False)


@step(idempotent=True, retry=Retry(2, delay=0.001))
async def refund_idempotent(label, result):
    await _slowly(_world().bank.refund, label, result, True)


async def recover(key):
    outcome = _world().bank.outcome(key)
    await asyncio.sleep(0)
    return outcome


_OPTIONS = {
    "once": {"undo": refund},
    "idempotent": {"undo": refund_idempotent, "idempotent": True},
    "recover": {"undo": refund_async, "recover": recover},
    "named retry": {"undo": refund_async, "retry": Retry(2, delay=0.001, on=Declined)},
    "any retry": {"undo": refund, "retry": Retry(2, delay=0.001)},
    "timed": {"undo": refund_async, "timeout": TIMEOUT},
    "timed idempotent": {"undo": refund, "timeout": TIMEOUT, "idempotent": True, "retry": Retry(2, delay=0.001)},
    "without undo": {},
}
STEPS = {
    f"{form} {style}": step(name=f"{form} {style}", **options)(fn)
    for form, fn in (("plain", pay), ("async", pay_async))
    for style, options in _OPTIONS.items()
} | {"ship": step(name="ship", retry=Retry(1, on=Declined))(pay_async)}
