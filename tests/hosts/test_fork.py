"""A forked child inherits SQLite's idea of which locks it holds, but not the locks, and none of the threads."""

import os

import pytest

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

FORKING = """
    import faulthandler, multiprocessing, threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, since Python 3.12
    forking = multiprocessing.get_context("fork")

    def node(state, ctx):
        return {"log": [ctx.step("echo", str, state.value)]}

    graph = one_node(node)

    def refusal(call):
        try:
            call()
        except PerdureError as error:
            return str(error)
"""


def test_a_child_keeps_its_commits_when_the_parent_closes_first(app, workspace):
    """Unaware of the child, the parent would delete the log that the child goes on to write to."""
    run = app(
        FORKING
        + """
    def child():
        own = Runtime("workspace")
        own.run(graph, {"value": "early"})
        Path("opened").touch()
        until("closed")
        own.run(graph, {"value": "late"})
        os.kill(os.getpid(), signal.SIGKILL)

    def main():
        rt.run(graph, {"value": "parent"})
        (process := forking.Process(target=child)).start()
        until("opened")
        rt.close()
        Path("closed").touch()
        process.join()
        with Runtime("workspace") as again:
            return [run.state["value"] for run in again.runs()], again.verify()
    """
    )
    assert run("main()") == [["late", "early", "parent"], []]


def test_children_forked_amid_runs_open_their_own_runtime(app):
    run = app(
        FORKING
        + """
    def child(number):
        faulthandler.dump_traceback_later(60, exit=True)
        with Runtime("workspace") as own:
            assert own.history.get_session(own.run(graph, {"value": number}).id).status == "completed"

    def main():
        enough, done = threading.Event(), []

        def busy():
            while not enough.wait(0.002):
                done.append(rt.run(graph, {"value": "parent"}))
                rt.store.put(("busy",), "count", len(done))
                rt.history.list_sessions()

        threads = [threading.Thread(target=busy) for _ in range(2)]
        children = [forking.Process(target=child, args=(number,)) for number in range(6)]
        for each in threads + children:
            each.start()
            time.sleep(0.02)
        for process in children:
            process.join()
        enough.set()
        for thread in threads:
            thread.join()
        others = sorted(run.state.value for run in rt.runs(status="completed") if run not in done)
        return [process.exitcode for process in children], others, rt.verify()
    """
    )
    assert run("main()") == [[0] * 6, list(range(6)), []]


def test_what_a_child_inherits_refuses_work_and_closes_quietly(app):
    run = app(
        FORKING
        + """
    def main():
        waiting = rt.run(one_node(lambda state, ctx: {"value": ctx.ask("Go?")}, "asks"), {})
        store, history = rt.store, rt.history
        if not os.fork():
            for call in (rt.runs, lambda: store.put(("a",), "b", 1), history.list_sessions):
                effect(refusal(call))
            effect(signal.getsignal(signal.SIGTERM).name)
            sys.exit()  # through `with Runtime(...)`, and the interpreter's own cleaning up
        return os.wait()[1], rt.answer(waiting.questions[0].id, "yes").state.value, rt.verify()
    """
    )
    assert run("main()") == [0, "yes", []]
    assert ["before the process forked" in line for line in run.effects[:3]] == [True] * 3
    assert run.effects[3] == "SIG_DFL"


def test_a_node_may_use_a_pool_of_forked_processes(app):
    run = app(
        FORKING
        + """
    def pooled(state):
        with forking.Pool(2) as pool:
            return {"log": pool.map(abs, [-1, -2])}
    """
    )
    assert run("[rt.run(one_node(pooled), {}).state.log, rt.verify()]") == [[1, 2], []]


def test_a_child_forked_inside_a_transaction_leaves_the_file_alone(app):
    run = app(
        FORKING
        + """
    import perdure_session as session

    def main():
        with session.History("workspace") as history:
            with history.with_transaction():
                history.record_session_start("s", "a", "A", "k")
                child = forking.Process(target=lambda: effect(refusal(lambda: session.History("workspace"))))
                child.start()
                child.join()
            return history.get_session("s").status, rt.verify()
    """
    )
    assert run("main()") == ["running", []]
    assert "was in use when this process was forked" in run.effects[0]
