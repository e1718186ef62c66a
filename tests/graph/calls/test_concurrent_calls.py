"""Nodes that make `ctx` calls from several coroutines or threads at once."""

import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import NotStorable, Outcome, ReplayMismatch, Retry, Runtime, Usage
from tests.support import chain, failure


def twice(body):
    """A node that fails once after `body`, which is told whether this is the replay."""
    tries = []

    async def node(state, ctx):
        tries.append(await body(ctx, bool(tries)))
        if len(tries) == 1:
            raise OSError("flaky")
        return {"log": tries}

    return chain(node, retry=Retry(delay=0))


@pytest.mark.parametrize("call", ["step", "uuid"])
def test_equal_calls_keep_their_own_records_when_coroutines_swap_places(rt, call):
    paid = []

    async def body(ctx, replay):
        async def branch(name):
            await asyncio.sleep(0.05 if (name == "a") == replay else 0)
            return await (ctx.uuid() if call == "uuid" else ctx.step("pay", lambda: paid.append(name) or name))

        return await asyncio.gather(branch("a"), branch("b"))

    first, second = rt.run(twice(body), {}).state.log
    assert first == second
    assert sorted(paid) == (["a", "b"] if call == "step" else [])


def test_a_coroutine_whose_arguments_change_still_finds_its_record(rt):
    paid = []

    async def body(ctx, replay):
        async def branch(started):
            await ctx.step("pay", paid.append, 5)

        await asyncio.gather(branch(time.time()))

    rt.run(twice(body), {})
    assert paid == [5]


def test_steps_behind_a_semaphore_replay(rt):
    calls, room = [], {}

    def work(text):
        calls.append(text)
        if len(calls) == 6:
            raise OSError("down")
        return text + "!"

    async def node(state, ctx):
        room["now"] = asyncio.Semaphore(2)

        async def branch(text):
            for _ in range(2):
                async with room["now"]:
                    text = await ctx.step("work", work, text, idempotent=True)
            return text

        return {"log": await asyncio.gather(*map(branch, "abcdefgh"))}

    assert rt.resume(failure(rt.run, chain(node), {}).run.id).state.log == [f"{c}!!" for c in "abcdefgh"]


def test_one_resume_repeats_every_step_that_failed_together(rt):
    down = [True]

    async def fetch(n):
        await asyncio.sleep(0.01)
        if down:
            raise OSError("down")
        return n

    async def node(state, ctx):
        return {"log": await asyncio.gather(*(ctx.step("fetch", fetch, n, idempotent=True) for n in range(4)))}

    run = failure(rt.run, chain(node), {}).run
    down.clear()
    assert rt.resume(run.id).state.log == [0, 1, 2, 3]


def test_a_plain_nodes_own_threads_get_time_to_replay(rt):
    replay = []

    def node(state, ctx):
        def branch(n):
            time.sleep(0.8 if replay and n else 0)
            return [ctx.step("work", str, n + more) for more in ((0, 10) if replay else (0,))]

        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(branch, range(2)))
        replay.append(True)
        return {"log": results} if len(replay) > 1 else 1 / 0

    assert rt.run(chain(node, retry=Retry(delay=0)), {}).state.log == [["0", "10"], ["1", "11"]]


def test_plain_steps_may_emit_and_spend_from_their_threads(rt):
    async def node(state, ctx):
        def chatter(n):
            for i in range(50):
                ctx.emit(f"{n} {i} " * 500)
                ctx.spend(Usage(input_tokens=1))

        await asyncio.gather(*(ctx.step("chatter", chatter, n) for n in range(4)))

    run = rt.run(chain(node), {})
    assert sum(event.kind == "custom" for event in rt.events(run.id)) == run.usage.input_tokens == 200
    assert rt.verify() == []


def test_a_node_that_waits_on_its_suspended_workers_is_unwound(rt):
    async def node(state, ctx):
        finished = asyncio.Event()

        async def worker():
            await ctx.ask("go on?")
            finished.set()

        task = asyncio.create_task(worker())
        task.add_done_callback(asyncio.Task.exception)
        await finished.wait()

    assert rt.answer(rt.run(chain(node), {}).questions[0].id, "yes").status == "completed"


def test_a_loop_that_swallows_exceptions_cannot_outlast_a_fatal_one(rt):
    async def node(state, ctx):
        while True:
            try:
                return await ctx.step("get", object)
            except Exception:
                continue

    assert isinstance(failure(rt.run, chain(node), {}).__cause__, NotStorable)


def test_a_sibling_gets_time_to_set_its_timer_before_the_task_suspends(rt):
    async def node(state, ctx):
        async def deadline():
            await asyncio.sleep(0.05)
            await ctx.sleep(60)

        await asyncio.gather(ctx.ask("go on?"), deadline())

    assert rt.run(chain(node), {}).wake_at


def test_a_coroutine_that_only_waits_for_waiting_ones_does_not_hold_up_the_task(rt, monkeypatch):
    monkeypatch.setattr("perdure_graph.calls.pacing.PATIENCE_SECONDS", 60)

    async def node(state, ctx):
        async def both():
            await asyncio.gather(ctx.ask("this?"), ctx.ask("that?"))

        await asyncio.gather(both())

    assert len(rt.run(chain(node, timeout=10), {}).questions) == 2


def test_an_async_node_may_be_behind_a_lambda(rt):
    async def work(state, ctx, word):
        await ctx.store.put(("words",), word, 1)
        return {"log": [await ctx.step("say", str.upper, word)]}

    assert rt.run(chain(lambda state, ctx: work(state, ctx, "a")), {}).state.log == ["A"]


def test_an_argument_that_contains_itself_hides_no_other(rt):
    client, amounts = [], iter([5, 6])
    client.append(client)

    async def body(ctx, replay):
        await ctx.step("pay", lambda client, amount: None, client, next(amounts))

    assert isinstance(failure(rt.run, twice(body), {}).__cause__, ReplayMismatch)


@dataclasses.dataclass
class Deps:
    key: str


def test_deps_given_to_a_step_are_neither_stored_nor_compared(workspace):
    graph = chain(lambda state, ctx: ctx.step("pay", lambda deps, cents: 1 / 0, ctx.deps, 5), retry=Retry(delay=0))
    with Runtime(workspace, deps=Deps("first secret")) as rt:
        [question] = rt.run(graph, {}).questions
    assert question.arguments == {"cents": 5}
    with Runtime(workspace, [graph], deps=Deps("second secret")) as rt:
        assert rt.answer(question.id, Outcome.done(None)).status == "completed"
    assert not any(b"secret" in path.read_bytes() for path in workspace.rglob("*.db"))


def test_a_child_that_has_paid_is_not_started_anew_with_another_input(rt):
    paid = []
    child = chain(
        lambda state, ctx: ctx.step("pay", paid.append, 5), lambda state: {"total": 1 // state.value}, name="c"
    )
    run = failure(rt.run, chain(lambda state, ctx: ctx.run(child, {"value": state.value}) and None), {"value": 0}).run
    assert isinstance(failure(rt.resume, run.id, update={"value": 1}).__cause__, ReplayMismatch)
    assert paid == [5]
