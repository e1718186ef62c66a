"""`check` looks for undos, and with `replay` runs each unfinished task against its records."""

import asyncio
import threading
from typing import Annotated

import apsw
import pytest
from pydantic import Field

from perdure import Agent, Approve, Middleware, RunFailed, Runtime, step, tool, workflow
from perdure.testing import ScriptedModel, call
from perdure_graph.rehearsal import host

on_sqlite = pytest.mark.parametrize("database_kind", ["sqlite"], indirect=True)


def rows_of(workspace):
    database = apsw.Connection(str(workspace / "checkpoints.db"))
    tables = [name for (name,) in database.execute("select name from sqlite_master where type = 'table'")]
    return {name: list(database.execute(f'select * from "{name}"')) for name in tables}


def checkout(log, change=None, *, undo=True):
    @step(undo=(lambda: log.append("refund")) if undo else None)
    async def charge(cents):
        log.append("charge")

    @step
    async def screen():
        log.append("screen")

    @step(idempotent=True)
    async def look():
        log.append("look")

    @workflow
    async def checkout(ctx):
        await ctx.store.put(("orders",), "A1", {"seen": True})
        if change == "added" or (change == "patched" and await ctx.patched("screen")):
            await screen()
        elif change == "look":
            await look()
        elif change == "write":
            await ctx.store.put(("orders",), "B2", {})
        elif change == "raises":
            raise KeyError("cents")
        await asyncio.gather(charge(6 if change == "arguments" else 5), ctx.now())
        await ctx.ask("Ship it?", bool)
        log.append("past the records")

    return checkout


def as_a_child(child):
    @workflow
    def parent(ctx):
        ctx.run(child, {})

    return parent, {}


def as_a_tool(child):
    return Agent("desk", ScriptedModel([call("checkout"), "Done."]), tools=[child]), "Go"


@on_sqlite
@pytest.mark.parametrize(
    ("change", "told"),
    [
        (None, None),
        ("patched", None),
        ("look", None),
        ("write", None),
        ("added", "ReplayMismatch"),
        ("arguments", "other arguments"),
        ("raises", "KeyError"),
    ],
)
def test_a_replay_reports_a_change_and_calls_and_writes_nothing(tmp_path, change, told):
    with Runtime(tmp_path) as rt:
        run = rt.run(checkout([]), {})
    before, log = rows_of(tmp_path), []
    with Runtime(tmp_path, [checkout(log, change)]) as rt:
        assert rt.check() == []
        problems = rt.check(replay=True)
    assert [(each.run_id, told in each.message) for each in problems] == ([(run.id, True)] if told else [])
    assert log == [] and rows_of(tmp_path) == before


@pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize("within", [as_a_child, as_a_tool])
def test_children_are_replayed(tmp_path, within):
    with Runtime(tmp_path) as rt:
        [question] = rt.run(*within(checkout([]))).questions
    for change, expected in [("added", [question.run_id]), ("patched", [])]:
        with Runtime(tmp_path, [within(checkout([], change))[0]]) as rt:
            assert [each.run_id for each in rt.check(replay=True)] == expected


def test_a_run_that_a_mismatch_has_failed_is_reported_until_the_code_is_mended(tmp_path):
    with Runtime(tmp_path) as rt:
        run = rt.run(checkout([]), {})
    with Runtime(tmp_path, [checkout([], "added")]) as rt:
        with pytest.raises(RunFailed):
            rt.answer(run.questions[0].id, True)
        assert len(rt.check(replay=True)) == 1
    with Runtime(tmp_path, [checkout(log := [], "patched")]) as rt:
        assert rt.check(replay=True) == [] == log


def test_the_error_that_a_run_has_already_failed_with_is_no_problem(tmp_path):
    @workflow
    async def flow(ctx):
        async def fail():
            await ctx.now()
            raise ValueError("no")

        await asyncio.gather(fail(), ctx.step("wait", asyncio.sleep, 0.05))

    with Runtime(tmp_path) as rt:
        with pytest.raises(RunFailed):
            rt.run(flow, {})
        assert rt.check(replay=True) == []


def test_a_replay_has_the_deps_of_its_run_and_calls_no_recover(tmp_path):
    log = []

    def deps_for(run):
        log.append("open")
        yield run.context
        log.append("close")

    @step(recover=lambda key: log.append("recover"))
    def pay(cents):
        raise ConnectionError("down")

    @workflow
    def flow(ctx):
        log.append(ctx.deps)
        pay(1)

    with Runtime(tmp_path, deps_for=deps_for) as rt:
        with pytest.raises(RunFailed):
            rt.run(flow, {}, context="acme")
        log.clear()
        assert rt.check(replay=True) == [] and log == ["open", "acme", "close"]


def test_a_task_that_hangs_is_reported_as_not_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "SECONDS_FOR_A_TASK", 0.05)
    (may_go := threading.Event()).set()

    @workflow
    def flow(ctx):
        may_go.wait()
        ctx.ask("Go on?")

    with Runtime(tmp_path) as rt:
        rt.run(flow, {})
        may_go.clear()
        [problem] = rt.check(replay=True)
        may_go.set()
    assert "was not checked" in problem.message


@pytest.mark.parametrize("within", [lambda flow: (flow, {}), as_a_child])
def test_a_step_whose_undo_is_gone_is_reported(tmp_path, within):
    with Runtime(tmp_path) as rt:
        run = rt.run(*within(checkout([])))
    with Runtime(tmp_path, [within(checkout([], undo=False))[0]]) as rt:
        [problem] = rt.check()
        assert problem.run_id == run.id and "no undo for its step 'charge'" in problem.message
        rt.cancel(run.id)
        assert rt.check() == []


def support(*tools, middleware=()):
    """The call is made by an agent two runs down, after a handoff."""
    billing = Agent("billing", ScriptedModel([call("refund", cents=90), "Done."]), tools=tools, middleware=middleware)
    clerk = Agent("clerk", ScriptedModel([call("transfer_to_billing")]), handoffs=[billing])
    front = Agent("front", ScriptedModel([call(clerk, task="Refund"), "Done."]), tools=[clerk])

    @workflow
    async def desk(ctx) -> str:
        return (await ctx.join(await ctx.start(front, "Refund me"))).output

    return desk


def refund_of(fn):
    return tool(fn, name="refund", approval=True)


def problems_under(workspace, graph):
    with Runtime(workspace, [graph]) as rt:
        return "".join(problem.message for problem in rt.check())


@pytest.mark.parametrize("answer", [None, True, Approve({"cents": 5000}), False], ids=repr)
def test_a_waiting_or_approved_call_that_could_no_longer_be_made(workspace, answer):
    def old(cents: int): ...
    def with_reason(cents: int, reason: str): ...
    def capped(cents: Annotated[int, Field(le=100)], reason: str = ""): ...

    with Runtime(workspace) as rt:
        rt.run(support(refund_of(old)), {})
    with Runtime(workspace) as rt:  # which has no code, so an answer stays in the mail
        [question] = rt.questions()
        if answer is not None:
            rt.answer(question.id, answer)
    assert problems_under(workspace, support(refund_of(old))) == ""
    changed, gone, lower = (
        problems_under(workspace, support(*tools)) for tools in ([refund_of(with_reason)], [], [refund_of(capped)])
    )
    if answer is False:
        assert changed == gone == ""
    else:
        assert question.run_id in changed and "do not fit tool 'refund': reason" in changed
        assert "Agent 'billing' no longer has the tool 'refund'" in gone
    assert bool(lower) == isinstance(answer, Approve)


def test_the_arguments_that_are_checked_are_those_that_a_middleware_passed_on(workspace):
    class Signing(Middleware):
        async def tool(self, call, proceed, ctx):
            return await proceed(call.model_copy(update={"arguments": '{"cents": 90, "by": "ada"}'}))

    def signed(cents: int, by: str): ...

    with Runtime(workspace) as rt:
        rt.run(graph := support(refund_of(signed), middleware=[Signing()]), {})
    assert problems_under(workspace, graph) == ""
