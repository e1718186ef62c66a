"""History, events, task graphs and upkeep, for runs that undo, start afresh or continue as new."""

import networkx
import pytest

from perdure import Outcome, Runtime
from tests.harness import checkout as app
from tests.support import failure

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


def tasks_of(rt, run):
    graph = rt.to_networkx(run.id)
    assert networkx.is_weakly_connected(graph)
    return [f"{graph.nodes[each]['node']} {graph.nodes[each]['status']}" for each in networkx.topological_sort(graph)]


def history_of(rt, run):
    return [event.event_type for event in rt.history.list_recent_run_events(run.id)]


def assert_whole(rt, run, tmp_path):
    """It verifies, and is the same run in a backup and after pruning."""
    facts = run.status, run.undone
    assert rt.verify() == [] and rt.checkpoints(run.thread)[-1].state
    with Runtime(rt.backup(tmp_path / "backup"), database=None) as copy:
        assert (copy.verify(), (copy.get(run.id).status, copy.get(run.id).undone)) == ([], facts)
    rt.prune(keep_last=1)
    assert (rt.verify(), (rt.get(run.id).status, rt.get(run.id).undone)) == ([], facts)
    assert rt.to_networkx(run.id)


def test_an_undo_on_failure_that_waits_through_a_restart(workspace, tmp_path):
    with Runtime(workspace) as rt:
        run = rt.answer(rt.run(app.checkout, {"order": "stuck"}).questions[0].id, "")
        assert (run.status, rt.verify()) == ("waiting", [])
        assert tasks_of(rt, run) == ["checkout failed", "__undo__ waiting"]
        assert list(rt.events(run.id))[-1].status == "waiting"
    with Runtime(workspace, app.graphs) as rt:
        run = failure(rt.answer, run.questions[0].id, Outcome.done(None)).run
        assert tasks_of(rt, run) == ["checkout failed", "__undo__ completed"]
        assert history_of(rt, run)[-3:] == ["undone", "undone", "failed"]
        assert_whole(rt, run, tmp_path)


@pytest.mark.parametrize("order", ["A1", "stuck"])
def test_a_cancel_of_a_run_that_slept_and_listened(workspace, tmp_path, order):
    with Runtime(workspace) as rt:
        run = rt.run(app.sleeper, {"order": order})
    with Runtime(workspace) as rt:
        assert (rt.cancel(run.id, undo=True).undone, rt.verify()) == ([], [])
    with Runtime(workspace, app.graphs) as rt:
        (run,) = rt.recover()
        assert tasks_of(rt, run) == ["sleeper cancelled", "__undo__ " + ("completed" if order == "A1" else "waiting")]
        assert_whole(rt, run, tmp_path)


def test_a_cancel_of_a_parent_and_of_a_failed_run(rt, tmp_path):
    run = rt.cancel(rt.run(app.basket, {}).id, undo=True)
    assert tasks_of(rt, run) == ["basket cancelled", "checkout cancelled", "__undo__ completed"]
    steps = [each.name for each in rt.events(run.id) if each.kind == "step" and each.status == "completed"]
    assert steps[3:] == ["undo charge", "undo reserve", "undo reserve"]
    assert_whole(rt, run, tmp_path)
    run = rt.cancel(failure(rt.run, app.careless, {"order": "A1"}).run.id, undo=True)
    assert tasks_of(rt, run) == ["careless failed", "__undo__ completed"]
    assert history_of(rt, run) == ["running", "failed", "running", "undone", "cancelled"]


def test_ctx_undo_and_a_fresh_start(rt, tmp_path):
    run = rt.run(app.regret, {"order": "stuck"})
    assert (tasks_of(rt, run), rt.verify()) == (["regret waiting", "__undo__ waiting"], [])
    assert tasks_of(rt, rt.answer(run.questions[0].id, Outcome.done(None))) == [
        "regret completed",
        "__undo__ completed",
    ]
    run = failure(rt.run, app.regret, {"order": "A1", "fail": True}).run
    assert run.undone == ["charge"] * 2 == ["charge"] * history_of(rt, run).count("undone")
    assert tasks_of(rt, run)[0] == "regret failed"
    assert_whole(rt, run, tmp_path)


def test_continuing_as_new(rt, tmp_path):
    run = rt.run(app.rounds, {"left": 2})
    assert tasks_of(rt, run) == ["rounds completed", "rounds completed", "rounds waiting"]
    checkpoints = rt.checkpoints(run.thread)
    assert [each.state.left for each in checkpoints] == [2, 1, 0]
    assert rt.cancel(rt.fork(checkpoints[1].id).id, undo=True).undone == ["reserve"]
    assert_whole(rt, run, tmp_path)
    assert rt.cancel(run.id, undo=True).undone == ["reserve"]
