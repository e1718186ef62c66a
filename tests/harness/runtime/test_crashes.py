"""Real processes, killed with real signals."""

import signal

import pytest

from perdure import Outcome, Runtime
from tests.support import State, chain, eventually, failure, says, wired

PAYS = """
    def pay():
        effect(current_step().key)
        current_step().note_operation("op-7")
        die_once()
        return "paid"

    def node(state, ctx):
        return {{"log": [ctx.step("pay", pay, {options})]}}

    graph = one_node(node)
"""


def test_scenario_12_a_kill_after_an_effect_asks_and_does_not_repeat(app, rt):
    run = app(PAYS.format(options=""))
    run.killed("rt.run(graph, {})")
    assert run("[run.status for run in rt.recover()]") == ["waiting"]
    [question] = rt.questions()
    assert (question.kind, question.operation_id, [question.key]) == ("unknown_outcome", "op-7", run.effects)
    rt.answer(question.id, Outcome.done("found"))
    assert run("[run.state.log for run in rt.recover()]") == [["found"]]
    assert len(run.effects) == 1


def test_scenario_13_an_idempotent_step_is_called_again_with_the_same_key(app):
    run = app(PAYS.format(options="idempotent=True"))
    run.killed("rt.run(graph, {})")
    assert run("rt.recover()[0].state.log") == ["paid"]
    assert run.effects == [run.effects[0]] * 2


def test_recover_is_given_the_key_and_the_operation(app):
    run = app(PAYS.format(options="recover=lambda key, operation: Outcome.done([key, operation])"))
    run.killed("rt.run(graph, {})")
    assert run("rt.recover()[0].state.log") == [[*run.effects, "op-7"]]


BLOCKS = """
    def node(state):
        effect(state.value)
        if state.value != "quick":
            until(state.value)
        return {"log": [os.getpid()]}

    graph = one_node(node)
"""


def test_scenario_14_recover_takes_only_the_dead_owners_runs(app):
    run = app(BLOCKS)
    doomed, alive = (run.start(f"rt.run(graph, {{'value': {name!r}}}).state.log") for name in ("doomed", "alive"))
    eventually(lambda: len(run.effects) == 2)
    doomed.kill()
    doomed.wait()
    (run.folder / "doomed").touch()
    assert run("[(run.state.value, run.status) for run in rt.recover()]") == [["doomed", "completed"]]
    (run.folder / "alive").touch()
    assert run.result(alive) == [alive.pid]
    assert sorted(run.effects) == ["alive", "doomed", "doomed"]


def test_scenario_15_resume_runs_only_the_node_that_failed(rt):
    calls = []

    def node(name):
        def run(state):
            calls.append((name, list(state.log)))
            if len(calls) == 3:
                raise ValueError("once")
            return {"log": [name]}

        return run

    failed = failure(rt.run, wired("START>one>two>three", one=node(1), two=node(2), three=node(3)), {})
    assert (failed.run.status, failed.run.error, type(failed.__cause__)) == ("failed", "ValueError: once", ValueError)
    assert rt.recover() == []
    assert rt.resume(failed.run.id).state.log == [1, 2, 3]
    assert calls == [(1, []), (2, [1]), (3, [1, 2]), (3, [1, 2])]


def test_scenario_16_of_two_processes_resuming_one_executes(app):
    run = app("""
        def node(state):
            die_once()
            effect("ran")
            until("refused")

        def resume(rt):
            try:
                return rt.resume(rt.runs()[0].id).status
            except ThreadBusy:
                Path("refused").touch()
                return "busy"

        graph = one_node(node)
    """)
    run.killed("rt.run(graph, {})")
    assert sorted(map(run.result, [run.start("resume(rt)") for _ in range(2)])) == ["busy", "completed"]
    assert run.effects == ["ran"]


def test_scenario_17_eight_processes_share_a_workspace(app, workspace):
    run = app("graph = one_node(lambda state, ctx: {'log': [ctx.step('n', len, state.log)]})")
    writers = [run.start(f"[rt.run(graph, {{}}, thread='t{n}').status for _ in range(25)]") for n in range(8)]
    assert [run.result(writer) for writer in writers] == [["completed"] * 25] * 8
    with Runtime(workspace) as rt:
        assert [rt.runs(thread=f"t{n}")[0].state["log"] for n in range(8)] == [list(range(25))] * 8
        assert rt.verify() == []


def test_only_unfinished_tasks_run_again_after_a_kill(app):
    run = app("""
        def work(item):
            if item == 3:
                die_once()
            return {"log": [effect(item)]}

        graph = Graph("fan", State)
        graph.add_node("work", work)
        graph.add_conditional_edges(START, lambda state: [Send("work", i) for i in range(6)], ["work"])
    """)
    run.killed("rt.run(graph, {}, limits=Limits(concurrency=1))")
    assert run("rt.recover()[0].state.log") == list(range(6))
    assert run.effects == list("012345")


def test_the_retry_count_survives_a_kill(app):
    run = app("""
        def node(state):
            effect("try")
            if len(Path("effects").read_text().split()) == 3:
                die_once()
            raise OSError("down")

        graph = one_node(node, retry=Retry(attempts=3, delay=0.01))
    """)
    run.killed("rt.run(graph, {})")
    assert run("[run.status for run in rt.recover()]") == ["failed"]
    assert len(run.effects) == 4


def test_a_forked_child_does_not_keep_a_dead_owner_alive(app):
    run = app("""
        def node(state):
            if not os.path.exists("died") and os.fork() == 0:
                os.closerange(0, 3)
                Path("forked").touch()
                until("recovered")
                os._exit(0)
            until("forked")
            die_once()

        graph = one_node(node)
    """)
    try:
        run.killed("rt.run(graph, {})")
        assert run("[run.status for run in rt.recover()]") == ["completed"]
    finally:
        (run.folder / "recovered").touch()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
@pytest.mark.parametrize("call", ["rt.run(graph, {})", "asyncio.run(main())"], ids=["blocking", "async"])
def test_a_signal_lets_the_running_step_finish_and_starts_no_other(app, number, call):
    run = app(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def first():
            effect("first")
            while not current_step()._attempt.host.stopping:
                time.sleep(0.01)
            time.sleep(0.1)  # in which a process that did not wait would end

        async def node(state, ctx):
            await ctx.step("first", first)
            await ctx.step("second", effect, "second")

        async def main():
            async with AsyncRuntime("workspace") as rt:
                await rt.run(graph, {})

        graph = one_node(node)
    """,
        fresh=True,
    )
    process = run.start(call)
    eventually(lambda: run.effects)
    process.send_signal(number)
    assert process.wait(60) == -number
    assert run.effects == ["first"]
    run.fresh = False  # only the process that got the signal needs an interpreter's own way of exiting
    assert run("[run.status for run in rt.recover()]") == ["completed"]
    assert run.effects == ["first", "second"]


def test_a_failure_lets_running_tasks_commit_and_starts_nothing(rt):
    def slow(state, ctx):
        eventually(lambda: any(getattr(event, "status", "") == "failed" for event in _so_far(rt, ctx.run_id)))
        return {"log": [ctx.step("still", str, "slow")]}

    graph = wired("START>bad START>slow>next", bad=lambda state: 1 / state.total and None, slow=slow)
    failed = failure(rt.run, graph, {}, thread="t")
    assert failed.run.state.log == ["slow"]
    replacement = chain(says("new"), name="wired")
    assert rt.run(replacement, {}, thread="t").state == State(log=["slow", "new"])
    with pytest.raises(Exception, match="followed by another"):
        rt.resume(failed.run.id)


def _so_far(rt, run_id):
    for event in rt.events(run_id):
        yield event
        if getattr(event, "status", "") == "failed":
            return
