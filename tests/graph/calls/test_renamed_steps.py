"""A step or child that gets a new name while its task is unfinished must not be silently made again."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Outcome, ReplayMismatch, Retry, Runtime
from tests.support import chain, failure

AGAIN = Retry(delay=0)


class Shop:
    """Its node makes steps and then asks. `names` is the code: changing it is a deploy."""

    def __init__(self, *names):
        self.names, self.calls = names, []
        self.graph = chain(self.node)

    def call(self, name):
        self.calls.append(name)
        return name

    def node(self, state, ctx):
        log = [ctx.step(name, self.call, name, recover=lambda key: Outcome.retry()) for name in self.names]
        ctx.ask("ship?")
        return {"log": log}

    def deploy(self, rt, *names):
        """The failure of a run that waited while its steps were given these names."""
        [question] = rt.run(self.graph, {}).questions
        self.names = names
        return failure(rt.answer, question.id, "yes")


def test_a_renamed_step_fails_the_run_until_its_name_is_restored(rt):
    shop = Shop("pay")
    error = shop.deploy(rt, "charge")
    assert isinstance(error.__cause__, ReplayMismatch)
    assert all(part in str(error) for part in ("'charge'", "'pay'", "Restore the earlier name"))
    shop.names = ["pay"]
    assert rt.resume(error.run.id).state.log == shop.calls == ["pay"]


def test_resuming_under_the_new_names_asks_about_each_step(rt):
    shop = Shop("pay", "mail")
    [question] = rt.resume(shop.deploy(rt, "charge", "notify").run.id).questions
    assert (question.kind, question.tool, question.key) == ("unknown_outcome", "charge", None)
    assert "'mail' or 'pay'" in question.prompt
    [question] = rt.answer(question.id, Outcome.done("paid before")).questions
    assert shop.calls == ["pay", "mail"]
    assert rt.answer(question.id, Outcome.retry()).state.log == ["paid before", "notify"]
    assert shop.calls == ["pay", "mail", "notify"]


def test_a_step_in_doubt_is_not_forgotten_when_it_is_renamed(rt):
    names = iter(["pay", "charge"])
    graph = chain(lambda state, ctx: ctx.step(next(names), lambda: 1 / 0), retry=AGAIN)
    assert isinstance(failure(rt.run, graph, {}).__cause__, ReplayMismatch)


@pytest.mark.parametrize("names", [["pay", "mail", "bill"], ["pay"]], ids=["added", "removed"])
def test_steps_may_be_added_or_removed_at_the_end(rt, names):
    shop = Shop("pay", "mail")
    [question] = rt.run(shop.graph, {}).questions
    shop.names = names
    assert rt.answer(question.id, "yes").state.log == names


def test_a_step_that_is_renamed_together_with_its_coroutine_is_caught(rt):
    calls = []

    async def pay(ctx):
        await ctx.step("pay", calls.append, 1)

    async def charge(ctx):
        await ctx.step("charge", calls.append, 1)

    async def node(state, ctx):
        await asyncio.gather((charge if calls else pay)(ctx), ctx.step("mail", str))
        raise OSError

    assert isinstance(failure(rt.run, chain(node, retry=AGAIN), {}).__cause__, ReplayMismatch)
    assert calls == [1]


def test_a_renamed_child_that_has_had_an_effect_is_started_only_if_someone_says_so(rt):
    calls, names = [], ["old"]
    children = {name: chain(lambda state, ctx: ctx.step("pay", calls.append, 1), name=name) for name in ("old", "new")}
    graph = chain(lambda state, ctx: ctx.run(children[names[-1]], {}) and {"value": ctx.ask("ship?")})
    [question] = rt.run(graph, {}).questions
    names.append("new")
    error = failure(rt.answer, question.id, "yes")
    assert isinstance(error.__cause__, ReplayMismatch)
    [question] = rt.resume(error.run.id).questions
    assert calls == [1]
    assert rt.answer(question.id, True).state.value == "yes"
    assert calls == [1, 1]


@pytest.mark.parametrize("before", ["idempotent step", "harmless failure", "child with no effect"])
def test_what_had_no_effect_to_repeat_may_be_replaced(rt, before):
    tries, child = [], chain(lambda state: None, name="child")

    def node(state, ctx):
        tries.append(1)
        if len(tries) > 1:
            return {"value": ctx.step("new", int)}
        if before == "idempotent step":
            ctx.step("old", int, idempotent=True)
        elif before == "harmless failure":
            ctx.step("old", lambda: 1 / 0, retry=Retry(attempts=1, on=ZeroDivisionError))
        else:
            ctx.run(child, {})
        raise OSError

    assert rt.run(chain(node, retry=AGAIN), {}).state.value == 0


def test_a_step_whose_arguments_were_corrected_does_not_hold_up_the_next(rt):
    def node(state, ctx):
        ctx.step("pay", lambda cents: 1 / cents, state.value, recover=lambda key: Outcome.retry())
        ctx.step("mail", int)

    assert rt.resume(failure(rt.run, chain(node), {"value": 0}).run.id, update={"value": 1}).status == "completed"


@pytest.mark.parametrize("plain", [True, False])
def test_a_step_that_cleaned_up_after_a_failure_is_not_missed_by_the_retry(rt, plain):
    calls = []

    def plain_node(state, ctx):
        try:
            ctx.step("pay", calls.append, f"pay {1 // len(calls)}")
        except ZeroDivisionError as error:
            ctx.step("warn", calls.append, "warn")
            raise OSError from error

    async def async_node(state, ctx):
        try:
            await ctx.step("pay", calls.append, f"pay {1 // len(calls)}")
        finally:
            await ctx.step("warn", calls.append, "warn")

    rt.run(chain(plain_node if plain else async_node, retry=AGAIN), {})
    assert calls == ["warn", "pay 1"]


def test_coroutines_may_take_a_lock_in_another_order(rt):
    calls = []

    async def node(state, ctx):
        lock = asyncio.Lock()

        async def branch(name):
            async with lock:
                await ctx.step(name, calls.append, name)

        if not calls:
            await asyncio.gather(branch("b"))
            raise OSError
        await asyncio.gather(branch("a"), branch("b"))

    rt.run(chain(node, retry=AGAIN), {})
    assert calls == ["b", "a"]


def test_a_node_cannot_swallow_the_mismatch(rt):
    names = iter(["pay", "charge"])

    def node(state, ctx):
        with suppress(ReplayMismatch):
            ctx.step(next(names), int)
            raise OSError

    assert isinstance(failure(rt.run, chain(node, retry=AGAIN), {}).__cause__, ReplayMismatch)


def billing(paid, name, call_id):
    def charge(who):
        paid.append(who)
        return f"receipt of {who}"

    def node(state, ctx):
        for who in ("ann", "bob", "cy"):
            ctx.step(name, charge, who, call_id=call_id and call_id.format(who))
        ctx.ask("Close?", bool)

    return chain(node)


@pytest.mark.parametrize(
    ("before", "after"),
    [(("pay", "{}"), ("pay", "{}-january")), (("pay", "{}"), ("charge", "{}")), (("pay", None), ("charge", None))],
    ids=["a new id", "a new name with the same id", "a new name"],
)
def test_a_loop_of_changed_calls_fails_once_and_each_question_quotes_its_own_result(workspace, before, after):
    paid = []
    with Runtime(workspace) as rt:
        run = rt.run(billing(paid, *before), {})
    with Runtime(workspace, [billing(paid, *after)]) as rt:
        assert isinstance(failure(rt.answer, run.questions[0].id, True).__cause__, ReplayMismatch)
        run = rt.resume(run.id)
        for who in ("ann", "bob", "cy"):
            [question] = run.questions
            assert f"with the result 'receipt of {who}'" in question.prompt
            run = rt.answer(question.id, Outcome.done(f"receipt of {who}"))
    assert (run.status, paid) == ("completed", ["ann", "bob", "cy"])
