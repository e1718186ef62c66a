"""A step's exception arrives as its own class, and what `recover` finds has the step's type."""

import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, ValidationError

from perdure import Outcome, OutcomeUnknown, Retry, RunFailed
from perdure_graph.progress import records
from tests.support import chain, failure

from .kit import finish, question, reply


class Declined(Exception):
    def __init__(self, code, *, amount):
        super().__init__(f"declined with {code}")
        self.code, self.amount, self.connection = code, amount, threading.Lock()


class Stolen(Declined):
    pass


@dataclass
class OutOfStock(Exception):
    sku: str


class Receipt(BaseModel):
    cents: int
    day: date


def raising(world, error):
    def step():
        world.do("try")
        raise error()

    return step


def caught_twice(boot, world, error, kind):
    """What a node catches as `kind`: the first time, and on a replay after a restart."""
    caught = []

    def node(state, ctx):
        try:
            ctx.step("try", raising(world, error))
        except kind as exception:
            caught.append(exception)
        ctx.ask("Go on?")

    with boot() as rt:
        run = rt.run(chain(node), {})
    with boot(chain(node)) as rt:
        finish(rt, run)
    assert (len(caught), world.done) == (2, ["try"])
    return caught


def test_an_exception_has_its_class_message_and_storable_attributes(boot, world):
    for error in caught_twice(boot, world, lambda: Stolen(43, amount=Decimal("9.99")), Declined):
        assert (type(error), str(error), error.code, error.amount) == (Stolen, "declined with 43", 43, Decimal("9.99"))


def test_a_dataclass_exception(boot, world):
    assert caught_twice(boot, world, lambda: OutOfStock("tea"), OutOfStock) == [OutOfStock("tea")] * 2


def test_an_exception_of_the_standard_library(boot, world):
    for error in caught_twice(boot, world, lambda: json.loads("[1,"), json.JSONDecodeError):
        assert (error.pos, error.doc, str(error)) == (3, "[1,", "Expecting value: line 1 column 4 (char 3)")


def test_pydantics_validation_error(boot, world):
    for error in caught_twice(boot, world, lambda: Receipt(cents="many"), ValidationError):
        found = [(each["loc"], each["type"]) for each in error.errors()]
        assert (error.title, found) == ("Receipt", [(("cents",), "int_parsing"), (("day",), "missing")])


def test_the_members_of_a_group(boot, world):
    def group():
        return ExceptionGroup("both", [Stolen(43, amount=1), OutOfStock("tea")])

    for error in caught_twice(boot, world, group, ExceptionGroup):
        assert [type(member) for member in error.exceptions] == [Stolen, OutOfStock]


def test_classes_that_share_a_name_are_not_confused(boot, world):
    class Carrier:
        class Error(Exception):
            pass

    class Bank:
        class Error(Exception):
            pass

    caught = caught_twice(boot, world, Bank.Error, (Carrier.Error, Bank.Error))
    assert [type(error) for error in caught] == [Bank.Error] * 2


def test_a_class_that_the_node_defines_anew_on_each_try(rt):
    def node(state, ctx):
        class Busy(Exception):
            pass

        def book():
            raise Busy

        try:
            ctx.step("book", book)
        except Busy:
            return {"value": ctx.ask("When, then?")}

    assert finish(rt, rt.run(chain(node), {})).state.value == "ok"


def test_an_exception_that_is_not_caught_is_the_cause_of_the_failure(rt, world):
    step = raising(world, lambda: Stolen(43, amount=1))
    retry = Retry(attempts=2, delay=0, on=Declined)
    failed = failure(rt.run, chain(lambda state, ctx: ctx.step("try", step, retry=retry)), {})
    assert (type(failed.__cause__), failed.__cause__.code, world.done) == (Stolen, 43, ["try", "try"])


SHIPPING = """
    def ship():
        import carrier

        effect("ship")
        raise carrier.NoCourier("none is free")

    def node(state, ctx):
        try:
            ctx.step("ship", ship)
        except Exception as error:
            effect(f"caught {type(error).__name__}")
            die_once()

    sys.path.insert(0, os.getcwd())
    graph = one_node(node)
"""


@pytest.mark.parametrize("loaded", [True, False], ids=["its module is loaded", "it is not"])
def test_a_new_process_finds_the_class_but_imports_nothing_for_it(app, tmp_path, loaded):
    (tmp_path / "carrier.py").write_text("class NoCourier(Exception):\n    pass\n")
    shop = app(SHIPPING)
    shop.killed("rt.run(graph, {})")
    assert shop(f"[{loaded} and __import__('carrier'), rt.recover(), 'carrier' in sys.modules][-1]") is loaded
    assert shop.effects == ["ship", "caught NoCourier", "caught NoCourier" if loaded else "caught StepFailed"]


@pytest.mark.parametrize("name", ["LimitExceeded", "LimitExceededByBank", "ReplayMismatch"])
def test_a_childs_failure_is_not_known_by_its_name(rt, world, name):
    def book(state):
        world.do("book")
        raise type(name, (Exception,), {})("no")

    def parent(state, ctx):
        try:
            ctx.run(chain(book, name="child"), {})
        except RunFailed:
            return {"value": ctx.ask("What now?")}

    assert (finish(rt, rt.run(chain(parent), {})).state.value, world.done) == ("ok", ["book"])


def recovering(found):
    def charge() -> Receipt:
        raise OutcomeUnknown("no reply")

    def node(state, ctx):
        receipt = ctx.step("charge", charge, recover=lambda key: Outcome.done(found))
        return {"log": [type(receipt).__name__, receipt.cents, receipt.day, ctx.ask("Go on?")]}

    return chain(node)


def test_what_recover_finds_gets_the_steps_type(rt):
    run = rt.run(recovering({"cents": "500", "day": "2024-02-29"}), {})
    assert finish(rt, run).state.log == ["Receipt", 500, date(2024, 2, 29), "ok"]


def test_what_does_not_fit_the_steps_type_leads_to_a_question(rt):
    run = rt.run(recovering({"cents": "many"}), {})
    assert (question(run).kind, question(run).tool) == ("unknown_outcome", "charge")
    run = reply(rt, run, Outcome.done({"cents": 5, "day": "2024-02-29"}))
    assert finish(rt, run).state.log == ["Receipt", 5, date(2024, 2, 29), "ok"]


def test_returns_gives_the_type_of_what_recover_finds(rt):
    def charge():
        raise OutcomeUnknown("no reply")

    def node(state, ctx):
        return {"value": ctx.step("charge", charge, returns=Decimal, recover=lambda key: Outcome.done("9.99"))}

    assert repr(rt.run(chain(node), {}).state.value) == "Decimal('9.99')"


def test_a_question_is_open_again_after_a_late_error_from_a_replaced_owner_has_closed_it(rt):
    def pay():
        raise ValueError("declined")

    async def node(state, ctx):
        attempt = ctx._attempt

        async def post_as_a_replaced_owner():
            [(key, call)] = ((key, call) for key, call in attempt.task.calls.items() if key.startswith("pay#"))
            while not call.question:
                await asyncio.sleep(0.001)
            await attempt.host.commit()
            await attempt.host.mailbox.post_late(attempt.address(key), records.Late(1, error=call.error))
            while call.asked < 2:
                await asyncio.sleep(0.001)

        others = [ctx.step("post", post_as_a_replaced_owner, idempotent=True)] if attempt.task.calls else []
        await asyncio.gather(ctx.step("pay", pay), *others)

    run = rt.resume(failure(rt.run, chain(node), {}).run.id)
    assert ["may have taken effect" in each.prompt for each in run.questions] == [True]
