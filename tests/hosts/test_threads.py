import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import AlreadyAnswered, Interrupted, Runtime, StorageError
from tests.support import chain, eventually, says


def asks(state, ctx):
    return {"log": [state.value, ctx.ask("Sure?")]}


def test_many_threads_share_every_part_of_one_runtime(rt):
    graph, counter = chain(asks), chain(lambda state: {"total": 1}, name="counter")
    shared, start = rt.run(graph, {"value": "shared"}), threading.Barrier(12)

    def client(number):
        start.wait()
        try:
            rt.answer(shared.questions[0].id, str(number))
        except AlreadyAnswered:
            won = []
        else:
            won = [str(number)]
        [question] = [event.question for event in rt.stream(graph, {"value": number}) if event.kind == "question"]
        run = rt.answer(question.id, "yes")
        rt.store.put(("runs",), run.id, number)
        rt.run(counter, {}, thread="counter", on_busy="queue")
        assert (run.state.log, rt.history.get_session(run.id).status) == ([number, "yes"], "completed")
        return won

    with ThreadPoolExecutor(12) as pool:
        winners = [name for won in pool.map(client, range(12)) for name in won]
    assert rt.get(shared.id).state.log == ["shared", *winners]
    assert sorted(item.value for item in rt.store.search(("runs",))) == list(range(12))
    assert rt.checkpoints("counter")[-1].state.total == 12


def test_closing_under_other_threads_loses_no_run_that_they_were_told_of(workspace):
    rt, graph, told = Runtime(workspace), chain(says("a"), says("b")), []

    def client(_):
        with pytest.raises((Interrupted, StorageError), match="clos"):
            while True:
                told.append(rt.run(graph, {}).id)
                rt.store.get(("a",), "b")

    with ThreadPoolExecutor(8) as pool:
        clients = pool.map(client, range(6))
        eventually(lambda: len(told) > 20)
        list(pool.map(lambda _: rt.close(), range(2)))
        list(clients)
    with Runtime(workspace, [graph]) as again:
        again.recover()
        assert {(run.status, *run.state.log) for run in again.runs()} == {("completed", "a", "b")}
        assert set(told) <= {run.id for run in again.runs()}


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")
def test_no_thread_or_descriptor_of_any_kind_outlasts_closing(app):
    run = app("""
        import gc, threading
        gc.disable()  # so that nothing is closed by luck

        def child(state, ctx):
            return {"value": ctx.step("echo", str, 1)}

        async def parent(state, ctx):
            await ctx.store.put(("a",), "b", await ctx.step("echo", str, 2))
            await ctx.run(graph, {})
            await ctx.sleep(60)

        graph, outer = one_node(child), one_node(parent, "outer")

        def blocking():
            with Runtime("other") as rt:
                events = rt.stream(outer, {})
                rt.history.get_session(next(events).run_id)  # and the stream is left unfinished
                rt.submit(graph, {})
                rt.work(until_idle=True)
                rt.verify()
            return events

        async def awaiting():
            async with AsyncRuntime("other") as rt:
                await rt.history.get_session((await rt.run(outer, {})).id)

        def census():
            return sorted(thread.name for thread in threading.enumerate()), len(os.listdir("/dev/fd"))

        def leaks(use):
            before, kept, deadline = census(), use(), time.monotonic() + 3
            while census() != before and time.monotonic() < deadline:
                time.sleep(0.01)
            return census() != before and [before, census()]
    """)
    assert run("[leaks(blocking), leaks(lambda: asyncio.run(awaiting()))]") == [False, False]


def test_a_program_that_forgets_to_close_still_exits_and_keeps_its_runs(app, rt):
    run = app(
        "import contextlib\ngraph = one_node(lambda state: {'value': 1})",
        runtime="contextlib.nullcontext(Runtime('workspace'))",
    )
    assert rt.history.get_session(run("rt.run(graph, {}).id")).status == "completed"


def test_a_second_ctrl_c_does_not_wait_out_the_grace_period(app):
    run = app(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def stuck():
            os.kill(os.getpid(), signal.SIGINT)
            while not current_step()._attempt.host.stopping:
                time.sleep(0.01)
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(600)

        graph = one_node(lambda state, ctx: ctx.step("stuck", stuck))
        """,
        runtime="Runtime('workspace', [graph], grace=600)",
    )
    assert run.start("rt.run(graph, {})").wait(30) == -2
    assert run("[question.kind for run in rt.recover() for question in run.questions]") == ["unknown_outcome"]
