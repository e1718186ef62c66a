import shutil
from datetime import timedelta

import pytest

from perdure import Runtime
from perdure.runtime.recorder.moving import move_workspace
from perdure_session import db_path
from tests.support import chain

from .history_support import clerk, on_both

ACME = {"tenant": "acme"}


def serve(rt):
    """Returns a run of one tenant that has a child and a fork, beside runs of others."""

    async def delegates(state, ctx):
        await ctx.run(clerk(), "Where is A1?")

    run = rt.run(chain(delegates), {}, labels=ACME)
    rt.fork(rt.checkpoints(run.thread)[-1].id)
    rt.run(clerk(), "Where is A1?", labels={"tenant": "zenith"})
    rt.run(clerk(), "Where is A1?")
    return run


def bill(rt):
    return [(line.key, line.input_tokens, line.cost_usd) for line in rt.history.cost_by("label:tenant")]


def seen(rt):
    listed, found = rt.history.list_sessions(labels=ACME), rt.history.search_sessions("marmalade", labels=ACME)
    return listed.sessions, found.sessions, rt.history.cost_by("agent", labels=ACME), bill(rt)


@on_both
def test_children_and_forks_have_the_labels_and_a_backup_keeps_them(rt, tmp_path):
    serve(rt)
    listed, found, _, billed = before = seen(rt)
    assert {each.id: each.labels for each in listed} == {run.id: ACME for run in rt.runs(labels=ACME)}
    assert found and all(each.parent_session_id and each in listed for each in found)
    assert {key for key, tokens, _ in billed if tokens} == {"acme", "zenith", None}
    rt.prune(keep_last=1)
    with Runtime(rt.backup(tmp_path / "backup")) as restored:
        assert seen(restored) == seen(rt) == before


@on_both
def test_a_bill_outlasts_deletion_and_retention_and_counts_nothing_twice(rt):
    run = serve(rt)
    before = bill(rt)
    rt.history.apply_retention(timedelta(0))
    assert bill(rt) == [line for line in before if line[0]]
    rt.rebuild_history()
    assert bill(rt) == before
    rt.delete_thread(run.thread)
    assert bill(rt) == before
    rt.history.apply_retention(timedelta(0))
    for thread in {each.thread for each in rt.runs(labels=ACME) if not each.parent_id}:
        rt.delete_thread(thread)
    assert bill(rt) == [line for line in before if line[0]]


@pytest.mark.sqlite_only
def test_a_rebuilt_history_has_the_labels_of_pruned_runs(workspace):
    with Runtime(workspace) as rt:
        serve(rt)
        rt.prune(keep_last=1)
        before = {each.id for each in seen(rt)[0]}, bill(rt)
    shutil.rmtree(db_path(workspace).parent)
    with Runtime(workspace) as rt:
        rt.rebuild_history()
        assert ({each.id for each in seen(rt)[0]}, bill(rt)) == before


@pytest.mark.sqlite_only
def test_copy_keeps_them(workspace, tmp_path, postgres):
    with Runtime(workspace) as rt:
        rt.delete_thread(serve(rt).thread)
        before = seen(rt)
    move_workspace(workspace, url := postgres.url(schema="copied_labels"))
    with Runtime(tmp_path / "machine", database=url) as rt:
        assert seen(rt) == before


@pytest.mark.sqlite_only
def test_erasing_takes_the_runs_that_a_restored_journal_lacks(workspace, tmp_path):
    with Runtime(workspace) as rt:
        rt.backup(tmp_path / "backup")
        rt.run(clerk(), "Hello", thread="pruned acme", labels=ACME)
        rt.history.apply_retention(timedelta(0))
        rt.run(clerk(), "I am acme", labels=ACME)
        rt.submit(clerk(), "Hello", thread="queued acme", labels=ACME)
        [(_, *spent)] = bill(rt)
    for file in workspace.glob("checkpoints.db*"):
        file.unlink()
    (tmp_path / "backup" / "checkpoints.db").rename(workspace / "checkpoints.db")
    with Runtime(workspace) as rt:
        assert (rt.erase(labels=ACME), bill(rt)) == (0, [(None, *spent)])
        assert not [path for path in workspace.rglob("*") if path.is_file() and b"acme" in path.read_bytes()]
