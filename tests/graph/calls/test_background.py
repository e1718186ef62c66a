"""Scenario 30: children that `ctx.start` runs in the background, and `ctx.join`."""

import asyncio
import threading
from contextlib import suppress

import pytest

from perdure import (
    Context,
    InvalidInput,
    LimitExceeded,
    Limits,
    NotFound,
    Outcome,
    Retry,
    RunFailed,
    Runtime,
    ThreadBusy,
    Usage,
    step,
    workflow,
)
from perdure_checkpoint.codec import to_payload
from perdure_graph.progress import records
from tests.support import eventually, failure

done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@step(undo=lambda what: done.append(f"undo {what}"))
async def do(what: str) -> str:
    done.append(what)
    return what


@workflow
async def errand(what: str, ctx: Context, asks: bool = False) -> str:
    ctx.spend(Usage(cost_usd=1))
    await do(what)
    return await ctx.ask("What else?") if asks else f"{what} for {ctx.labels} in {ctx.context}"


@workflow
async def leaves(ctx: Context, asks: bool = True) -> str:
    return await ctx.start(errand, {"what": "a", "asks": asks})


@workflow
async def joins(ctx: Context, asks: bool = False) -> list[str]:
    started = [await ctx.start(errand, {"what": what, "asks": asks and what == "b"}) for what in "ab"]
    return [(await ctx.join(run_id)).output for run_id in started]


def test_a_child_is_in_its_starters_lineage_and_has_its_labels_and_context(rt):
    run = rt.run(joins, {}, labels={"tenant": "acme"}, context="June")
    assert run.output == [f"{what} for {{'tenant': 'acme'}} in June" for what in "ab"]
    assert [child.parent_id for child in rt.runs(graph="errand")] == [run.id] * 2
    assert (run.usage.cost_usd, run.usage.steps, rt.verify()) == (2, 3, [])
    assert (len(rt.to_networkx(run.id).edges), rt.runs(children=False)) == (2, [run])


def test_a_plain_workflow_starts_and_joins(rt):
    @workflow
    def plain(ctx) -> str:
        return ctx.join(ctx.start(errand, {"what": "a"})).output

    assert rt.run(plain, {}).output == "a for {} in None"


def test_its_question_holds_up_only_itself_and_it_outlives_its_starter(rt):
    run = rt.run(leaves, {})
    [question] = rt.wait(run.output).questions
    assert (rt.get(run.id).status, rt.get(run.id).questions, rt.questions()) == ("completed", [], [question])
    assert rt.answer(question.id, "tea").output == "tea"
    assert [answer.value for answer in rt.get(run.id).answers] == ["tea"]


def test_an_answer_after_a_restart_continues_the_child_and_the_run_that_joined_it(workspace):
    with Runtime(workspace) as rt:
        run = rt.run(joins, {"asks": True})
    assert run.status == "waiting"
    with Runtime(workspace, [joins]) as rt:
        assert (rt.verify(), rt.check(replay=True)) == ([], [])
        finished = rt.answer(run.questions[0].id, "tea")
    assert (finished.id, finished.output[1], sorted(done)) == (run.id, "tea", ["a", "b"])


def test_a_worker_wakes_a_joiner_when_the_child_was_answered_without_code(workspace):
    with Runtime(workspace) as rt:
        run = rt.run(joins, {"asks": True})
    with Runtime(workspace) as rt:
        rt.answer(run.questions[0].id, "tea")
    with Runtime(workspace, [joins]) as rt:
        rt.work(1, until_idle=True)
        assert rt.get(run.id).output[1] == "tea"


def test_a_worker_is_not_idle_while_a_child_that_it_began_is_at_work(rt):
    @workflow
    async def slow() -> str:
        await asyncio.sleep(0.2)
        return "late"

    @workflow
    async def starts(ctx: Context) -> str:
        return await ctx.start(slow, {})

    run = rt.submit(starts, {})
    rt.work(until_idle=True)
    assert rt.get(rt.get(run.id).output).output == "late"


def test_a_join_wakes_for_the_sleep_of_its_child(rt):
    @workflow
    async def naps(ctx: Context) -> str:
        await ctx.sleep(0.2)
        return "rested"

    @workflow
    async def waits(ctx: Context) -> str:
        return (await ctx.join(await ctx.start(naps, {}))).output

    assert rt.wait(rt.run(waits, {}).id).output == "rested"


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_join_that_timed_out_does_so_on_every_replay(rt, timeout):
    go = threading.Event()

    @workflow
    def slow() -> str:
        go.wait(10)
        return "late"

    @workflow
    async def impatient(ctx: Context) -> list[str]:
        run_id = await ctx.start(slow, {})
        try:
            first = (await ctx.join(run_id, timeout)).output
        except TimeoutError:
            first = "timed out"
        go.set()
        second = (await ctx.join(run_id)).output
        await ctx.ask("Go on?")
        return [first, second]

    assert rt.answer(rt.run(impatient, {}).questions[0].id, "yes").output == ["timed out", "late"]


def test_a_childs_failure_is_raised_and_resuming_the_joiner_resumes_the_child(rt):
    faults = [ValueError("no")]

    @workflow
    async def flaky() -> str:
        await do("a")
        if faults:
            raise faults.pop()
        return "fine"

    @workflow
    async def waits(ctx: Context) -> str:
        return (await ctx.join(await ctx.start(flaky, {}))).output

    failed = failure(rt.run, waits, {}).run
    assert "ValueError: no" in failed.error
    assert (rt.resume(failed.id).output, done) == ("fine", ["a"])


def test_a_failure_that_was_caught_replays_though_the_child_was_resumed_since(rt):
    faults = [ValueError("no")]

    @workflow
    async def flaky() -> None:
        if faults:
            raise faults.pop()

    @workflow
    async def waits(ctx: Context) -> None:
        try:
            await ctx.join(await ctx.start(flaky, {}))
            await do("thank")
        except RunFailed:
            await do("apologize")
        await ctx.ask("Go on?")

    run = rt.run(waits, {})
    assert rt.resume(rt.runs(graph="flaky")[0].id).status == "completed"
    assert (rt.answer(run.questions[0].id, "yes").status, done) == ("completed", ["apologize"])


@workflow
async def spender(ctx: Context, depth: int = 0) -> None:
    if depth:
        await ctx.start(spender, {"depth": depth - 1})
    for number in range(0 if depth else 8):
        await do(str(number))
        ctx.spend(Usage(cost_usd=1))


def test_children_spend_from_one_limit_after_their_starter_has_completed(rt):
    run = rt.run(spender, {"depth": 2}, limits=Limits(cost_usd=3))
    eventually(lambda: rt.runs(status="failed"))
    assert (rt.get(run.id).usage.cost_usd, done) == (3, ["0", "1", "2"])


def test_a_limit_that_a_child_meets_fails_its_joiner_and_raising_it_continues_both(rt):
    @workflow
    async def waits(ctx: Context) -> None:
        try:
            await ctx.join(await ctx.start(spender, {}))
        except Exception:
            await do("caught")

    error = failure(rt.run, waits, {}, limits=Limits(cost_usd=3))
    assert isinstance(error.__cause__, LimitExceeded)
    assert (rt.resume(error.run.id, limits=Limits(cost_usd=20)).usage.cost_usd, done) == (8, list("01234567"))


def test_what_a_child_spends_in_another_process_counts_before_the_next_step(workspace):
    go = threading.Event()

    @workflow
    async def asks(ctx: Context) -> None:
        await ctx.ask("Spend?")
        ctx.spend(Usage(cost_usd=5))

    @workflow
    async def works(ctx: Context) -> None:
        await ctx.start(asks, {})
        await ctx.step("wait", go.wait, 10)
        await do("too much")

    with Runtime(workspace) as rt, Runtime(workspace, [asks]) as other:
        run = rt.submit(works, {}, limits=Limits(cost_usd=3))
        rt.recover(wait=0)
        eventually(rt.questions)
        other.wait(other.answer(rt.questions()[0].id, "yes").id)
        go.set()
        assert ("LimitExceeded" in rt.wait(run.id).error, done) == (True, [])


def test_a_chain_of_children_ends_at_the_limit_on_steps(rt):
    run = rt.run(spender, {"depth": 100}, limits=Limits(steps=5))
    eventually(lambda: rt.runs(status="failed"))
    assert rt.get(run.id).usage.steps == 5


def test_cancelling_a_completed_run_stops_its_descendants_and_lists_their_steps(rt):
    @workflow
    async def hangs(ctx: Context, depth: int) -> None:
        if depth:
            await ctx.start(hangs, {"depth": depth - 1})
        else:
            await ctx.step("pay", pay)

    async def pay():
        done.append("began")
        await asyncio.sleep(60)

    run = rt.run(hangs, {"depth": 2})
    eventually(lambda: done and len(rt.runs(status="completed")) == 2)
    cancelled = rt.cancel(run.id)
    assert [each.status for each in rt.runs()] == ["cancelled", "completed", "completed"]
    assert [doubt.step for doubt in cancelled.unknown_outcomes] == ["pay"]


def test_cancelling_a_child_raises_in_its_joiner(rt):
    run = rt.run(joins, {"asks": True})
    rt.cancel(run.questions[0].run_id)
    assert "was cancelled" in rt.wait(run.id).error


def test_an_undo_takes_back_the_steps_of_finished_and_unfinished_children(rt):
    @workflow
    async def order(ctx: Context) -> None:
        await do("first")
        await ctx.join(await ctx.start(errand, {"what": "joined"}))
        await do("after")
        await ctx.join(await ctx.start(errand, {"what": "waiting", "asks": True}))

    run = rt.cancel(rt.run(order, {}).id, undo=True)
    assert done[4:] == ["undo waiting", "undo after", "undo joined", "undo first"]
    assert (run.status, run.undone, rt.questions()) == ("cancelled", ["do"] * 4, [])


def test_undoing_a_completed_run_undoes_only_what_is_still_going_on(rt):
    run = rt.run(leaves, {})
    rt.wait(run.output)
    assert (rt.cancel(run.id, undo=True).status, done) == ("completed", ["a", "undo a"])


def test_a_bad_input_starts_nothing_and_a_foreign_run_cannot_be_joined(rt):
    @workflow
    async def careless(other: str, ctx: Context) -> None:
        with pytest.raises(InvalidInput):
            await ctx.start(errand, {})
        with pytest.raises(NotFound):
            await ctx.join(other)

    other = rt.run(leaves, {"asks": False}, labels={"tenant": "other"}).output
    assert rt.run(careless, {"other": other}).status == "completed"
    assert len(rt.runs(graph="errand")) == 1


def test_a_thread_is_deleted_with_its_background_children_once_they_have_ended(rt):
    run = rt.run(leaves, {})
    rt.wait(run.output)
    with pytest.raises(ThreadBusy):
        rt.delete_thread(run.thread)
    rt.cancel(run.id)
    assert (rt.delete_thread(run.thread), rt.runs()) == (2, [])


def test_recover_brings_back_a_child_whose_starter_has_completed(app):
    program = app("""
        from perdure import step, workflow

        @step
        def pay():
            effect("paid")

        @workflow
        def child() -> str:
            pay()
            until("started")
            die_once()
            return "done"

        @workflow
        def graph(ctx) -> str:
            return ctx.start(child, {})
    """)
    program.killed("rt.wait([rt.run(graph, {}).output, open('started', 'w')][0])")
    assert (program("[run.output for run in rt.recover()]"), program.effects) == (["done"], ["paid"])


def test_an_undo_waits_through_each_question_of_a_childs_undo(rt):
    pay = step(name="pay", undo=lambda: 1 / 0)(lambda: None)
    child = workflow(name="child")(lambda ctx: [pay(), ctx.ask("Go on?")])
    run = rt.run(workflow(name="parent")(lambda ctx: ctx.join(ctx.start(child, {}))), {})
    run = rt.cancel(run.id, undo=True)
    for outcome in (Outcome.retry(), Outcome.retry(), Outcome.done()):
        run = rt.answer(run.questions[0].id, outcome)
    assert (run.graph, run.status, run.undone) == ("parent", "cancelled", ["pay"])


def test_an_undo_stops_a_child_from_before_continue_as_new(rt):
    @workflow(on_failure="undo")
    async def rounds(ctx: Context, is_last: bool = False) -> None:
        if is_last:
            raise ValueError
        with suppress(TimeoutError):
            await ctx.join(await ctx.start(errand, {"what": "a", "asks": True}), 0)
        await ctx.continue_as_new({"is_last": True})

    failure(rt.run, rounds, {})
    assert (rt.runs(graph="errand")[0].status, done in ([], ["a", "undo a"])) == ("cancelled", True)


def test_a_retry_starts_anew_a_child_that_has_undone_itself(rt):
    faults = [ValueError()]

    @workflow(on_failure="undo")
    async def flaky() -> None:
        await do("a")
        if faults:
            raise faults.pop()

    @workflow(retry=Retry(delay=0))
    async def waits(ctx: Context) -> None:
        await ctx.join(await ctx.start(flaky, {}))

    assert (rt.run(waits, {}).status, done) == ("completed", ["a", "undo a", "a"])


@pytest.mark.parametrize("from_a_child", [False, True])
def test_a_child_that_is_queued_just_after_a_request_to_undo_never_begins(rt, monkeypatch, from_a_child):
    backend = rt._async._backend
    enqueue, statuses = backend.enqueue, []

    def after_a_request(run, *args):
        backend.request_undo(backend.run(run.starter_id).root_id, to_payload(records.UndoRequest()), run.created_at)
        enqueue(run, *args)
        statuses.append(backend.run(run.id).status)

    @workflow
    async def above(ctx: Context) -> None:
        await ctx.run(joins, {})

    monkeypatch.setattr(backend, "enqueue", after_a_request)
    with suppress(RunFailed):
        rt.run(above if from_a_child else joins, {})
    assert (set(statuses), done, rt.verify()) == ({"cancelled"}, [], [])
