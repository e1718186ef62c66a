"""Booting, a worker's seats, rolling deploys, and what a failure leaves for whoever has to mend it."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from perdure import AsyncRuntime, InvalidInput, Retry, Runtime, ThreadBusy
from tests.graph.calls.replay.kit import HOUR, reply
from tests.support import chain, eventually, failure, says

from .kit import Gate, parent_of

IN_AN_HOUR = Retry(attempts=2, delay=HOUR, max_delay=HOUR)


@contextmanager
def working(rt, concurrency):
    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(rt.work, concurrency)
        try:
            yield
        finally:
            rt.close()
        worker.result()


def await_status(rt, run, status):
    eventually(lambda: rt.get(run.id).status == status)


def test_recover_with_no_wait_returns_while_its_runs_go_on(rt):
    gate = Gate()
    graph = chain(lambda state: {"log": [gate.pass_through(state.value)]})
    runs = [rt.submit(graph, {"value": number}, thread="t") for number in range(2)]
    assert rt.recover(wait=0) == []
    gate.await_arrivals()
    assert ([run.status for run in rt.runs()], rt.recover(wait=0)) == (["pending", "running"], [])
    gate.open()
    await_status(rt, runs[1], "completed")
    assert (rt.get(runs[1].id).state.log, gate.arrived) == ([0, 1], [0, 1])
    with pytest.raises(InvalidInput, match="wait is a number of seconds"):
        rt.recover(wait=-1)


@pytest.mark.parametrize("has_begun", [False, True])
def test_closing_during_a_recovery_leaves_the_run_for_the_next(workspace, caplog, has_begun):
    async def main():
        began, go = asyncio.Event(), asyncio.Event()

        async def linger(state):
            began.set()
            await go.wait()

        async with AsyncRuntime(workspace, grace=0) as rt:
            run = await rt.submit(graph := chain(linger), {})
            assert await rt.recover(wait=0) == []
            if has_begun:
                await began.wait()
        go.set()
        async with AsyncRuntime(workspace, [graph]) as rt:
            assert [(each.id, each.status) for each in await rt.recover(wait=30)] == [(run.id, "completed")]

    asyncio.run(main())
    assert caplog.text == ""


@pytest.mark.parametrize("retried", ["node", "step", "child"])
def test_runs_that_wait_to_retry_free_their_seats_and_take_turns_for_them_again(rt, clock, retried):
    tried, inside, crowds = [], set(), []

    async def flaky(number):
        tried.append(number)
        if tried.count(number) == 1 and number < 3:
            raise ConnectionError
        inside.add(number)
        await asyncio.sleep(0.02)
        crowds.append(len(inside))
        inside.remove(number)

    async def node(state, ctx):
        await (ctx.step("call", flaky, state.value, retry=IN_AN_HOUR) if retried == "step" else flaky(state.value))

    graph = parent_of(chain(node, retry=IN_AN_HOUR)) if retried == "child" else chain(node, retry=IN_AN_HOUR)
    runs = [rt.submit(graph, {"value": number}) for number in range(4)]
    with working(rt, 1):
        await_status(rt, runs[3], "completed")
        assert sorted(tried) == [0, 1, 2, 3]
        clock.advance(2 * HOUR)
        for run in runs:
            await_status(rt, run, "completed")
    assert crowds == [1] * 4


def test_a_run_keeps_its_seat_while_one_step_waits_to_retry_and_another_works(rt, world):
    inside, crowds, world.outages = set(), [], 1

    async def work(number):
        inside.add(number)
        await asyncio.sleep(0.2 if number == 0 else 0)
        crowds.append(len(inside))
        inside.remove(number)

    async def node(state, ctx):
        await asyncio.gather(ctx.step("call", world.flaky, retry=IN_AN_HOUR), ctx.step("work", work, state.value))

    graph = chain(node)
    for number in range(2):
        rt.submit(graph, {"value": number})
    with working(rt, 1):
        eventually(lambda: len(crowds) == 2)
    assert crowds == [1, 1]


def test_cancelling_a_run_that_waits_to_retry_neither_loses_nor_adds_a_seat(rt):
    gate, tried = Gate(), []

    def node(state):
        tried.append(state.value)
        if state.value == "flaky":
            raise ConnectionError
        gate.pass_through(state.value)

    graph = chain(node, retry=IN_AN_HOUR)
    flaky, first, second = (rt.submit(graph, {"value": value}) for value in ("flaky", "first", "second"))
    with working(rt, 1):
        gate.await_arrivals()
        assert (rt.cancel(flaky.id).status, rt.get(second.id).status) == ("cancelled", "pending")
        gate.open()
        await_status(rt, second, "completed")
        assert (rt.get(first.id).status, tried) == ("completed", ["flaky", "first", "second"])


def test_old_code_submits_to_a_thread_that_new_code_has_used(boot):
    old, new = chain(says("old")), chain(says("new"), version=2)
    with boot(old) as web, boot(new) as worker:
        worker.run(new, {}, thread="t")
        run = web.submit(old, {"value": 7}, thread="t")
        worker.work(until_idle=True)
        state = worker.get(run.id).state
        assert (state.log, state.value) == (["new", "new"], 7)


def test_a_bad_input_from_old_code_does_not_block_its_thread(boot):
    old, new = chain(says("old")), chain(says("new"), version=2)
    with boot(old) as web, boot(new) as worker:
        worker.run(new, {}, thread="t")
        with suppress(InvalidInput):
            web.submit(old, {"total": "many"}, thread="t")
        good = web.submit(old, {}, thread="t")
        web.work(until_idle=True)
        worker.work(until_idle=True)
        assert worker.get(good.id).status == "completed"


def test_an_old_worker_leaves_what_old_code_queued_on_a_new_thread_for_a_new_worker(boot):
    old, new = chain(says("old")), chain(says("new"), version=2)
    with boot(old) as web, boot(new) as worker:
        worker.run(new, {}, thread="t")
        run = web.submit(old, {}, thread="t")
        web.work(until_idle=True)
        assert (web.get(run.id).status, worker.wait(run.id).state.log) == ("pending", ["new", "new"])


@pytest.mark.parametrize("limit", [None, 2])
def test_a_list_of_runs_leaves_out_one_that_is_deleted_meanwhile(rt, workspace, limit):
    def list_then_delete(**options):
        rows = rt._async._backend.runs(**options)
        if any(row.thread == "b" for row in rows):
            rt.delete_thread("b")
        return rows

    for thread in "abc":
        rt.run(chain(says(thread)), {}, thread=thread)
    with Runtime(workspace) as reader:
        reader._async._backend.runs = list_then_delete
        assert [run.thread for run in reader.runs(limit=limit)] == ["c", "a"]


def test_the_remedy_for_a_busy_thread_is_one_that_the_call_has(rt):
    async def ask(state, ctx):
        await ctx.ask("Go on?")

    child = chain(ask)
    ahead = rt.run(child, {}, thread="t")
    busy = f"Thread 't' already has the waiting run {ahead.id}. Answer, resume or cancel that run, or "
    with pytest.raises(ThreadBusy) as caught:
        rt.run(child, {}, thread="t")
    assert str(caught.value) == busy + 'pass on_busy="queue" or "replace".'
    run = failure(rt.run, parent_of(child, thread="t"), {}).run
    assert run.error == f"ThreadBusy: {busy}give the child another thread."
    reply(rt, ahead)
    assert reply(rt, rt.resume(run.id)).status == "completed"


def divide(state):
    private = "a local value"[::-1]
    return {"value": len(private) / state.total}


def frames(run):
    return [line.rpartition(" in ")[2] for line in run.traceback.splitlines() if line.startswith("  File ")]


def test_a_traceback_has_the_users_frames_alone_and_lasts_until_the_run_is_resumed(rt, boot):
    run = failure(rt.run, chain(divide), {}).run
    assert frames(run) == ["divide"]
    assert run.traceback.endswith(f"ZeroDivisionError: division by zero\nin node 'divide' of run {run.id}\n")
    assert "eulav" not in run.traceback
    rt.prune(keep_last=1)
    with boot() as blind:
        assert blind.get(run.id).traceback == pickle.loads(pickle.dumps(run)).traceback == run.traceback
    assert rt.resume(run.id, update={"total": 1}).traceback is rt.get(run.id).traceback is None


def test_a_traceback_leads_into_a_step_and_into_a_child(rt):
    def pay(state, ctx):
        ctx.step("divide", divide, state)

    run = failure(rt.run, parent_of(chain(pay)), {}).run
    assert (frames(rt.runs(graph="chain")[0]), frames(run)) == (["divide", "pay"], ["divide", "pay", "delegate"])


def test_each_failed_run_of_a_thread_has_its_own_traceback(rt):
    def refuse(state):
        raise ValueError(state.value)

    for value in ("first", "second"):
        failure(rt.run, chain(refuse), {"value": value}, thread="t")
    rt.submit(chain(refuse), {}, thread="other"), rt.submit(chain(refuse), {"total": "many"}, thread="other")
    rt.recover()
    assert [run.traceback.splitlines()[-2] for run in rt.runs(thread="t")] == [
        "ValueError: second",
        "ValueError: first",
    ]
    assert (rt.runs()[0].status, rt.runs()[0].traceback) == ("failed", None)


@pytest.mark.parametrize("serve", [lambda rt: rt.work(until_idle=True), lambda rt: rt.recover()])
def test_a_worker_logs_a_failure_once_with_its_traceback(rt, caplog, serve):
    run = rt.submit(chain(divide), {})
    serve(rt), serve(rt)
    trace = rt.get(run.id).traceback.rstrip()
    assert caplog.messages == [f"Run {run.id} of 'chain' failed. ZeroDivisionError: division by zero\n{trace}"]
