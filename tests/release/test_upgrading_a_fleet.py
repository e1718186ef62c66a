"""What the first release wrote opens whole on PostgreSQL, with its history."""

import lzma
import shutil

import pytest

from perdure.cli.app import main
from perdure_session import import_path
from tests.postgres.test_migration import everything

from .test_kept_v1 import KEPT, files  # noqa: F401
from .v1 import program

pytestmark = [pytest.mark.sqlite_only, pytest.mark.usefixtures("files", "pgvector")]


def test_the_kept_workspace_is_copied_with_its_history(workspace, tmp_path, postgres, schema):
    with program.runtime(shutil.copytree(workspace, tmp_path / "twin")) as rt:
        before = everything(rt.history)
    url = postgres.url(schema=schema)
    assert main(["--workspace", str(workspace), "copy", url]) == 0
    with program.runtime(tmp_path / "new", url) as rt:
        assert (everything(rt.history), rt.verify()) == (before, [])
        report = rt.history.recover_orphans()
        assert (report.sessions, report.agent_runs, report.tasks) == (["own"], ["job"], ["bake"])


def test_the_kept_schema_takes_the_kept_file(workspace, tmp_path, postgres):
    """The file's runs are of another journal, and so are taken for deleted ones. Its other rows are a user's."""
    postgres.sql("DROP SCHEMA IF EXISTS kept CASCADE")
    postgres.sql(lzma.decompress((KEPT / "postgres.sql.xz").read_bytes()).decode())
    for file in workspace.glob("checkpoints.db*"):
        file.unlink()
    with program.runtime(workspace, postgres.url(schema="kept")) as rt:
        assert [found.id for found in rt.history.search_sessions("creme 漢").sessions] == ["own"]
        again = import_path(rt.history, workspace / "session_raw")
        assert (bool(again.session_ids), again.sessions, again.messages) == (True, 0, 0)
        assert rt.history.search_sessions("marmalade", thread_id="agent").total == 1
        assert rt.history.list_workflow_runs().total == len(rt.runs(limit=500))
        assert rt.history.append_run_event("job", "seen").sequence == 2
        assert (rt.history.recover_orphans().tasks, rt.verify()) == (["bake"], [])


def test_runs_that_a_workspace_has_in_a_journal_of_its_own_are_not_taken_for_deleted(workspace, postgres, schema):
    with program.runtime(workspace, postgres.url(schema=schema)) as rt:
        assert (rt.runs(), rt.history.search_sessions("marmalade", thread_id="agent").total) == ([], 1)
