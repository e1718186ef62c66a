"""From SQLite to PostgreSQL with `perdure copy`, and back with a backup."""

import json

import pytest

from perdure import Runtime, StorageError
from perdure.cli.app import main
from perdure.store import Embeddings, Store
from perdure.testing import Clock
from perdure_checkpoint.postgres import copy as _copy
from tests.support import chain, says

pytestmark = pytest.mark.sqlite_only

asks = chain(says("before"), lambda state, ctx: {"log": [ctx.ask("which?")]}, name="asks")
parent = chain(lambda state, ctx: {"log": ctx.run(asks, {}).state.log}, name="parent")
sleeps = chain(lambda state, ctx: ctx.sleep(3600), name="sleeps")
listens = chain(lambda state, ctx: {"value": ctx.wait_for("go")}, name="listens")
GRAPHS = [asks, parent, sleeps, listens]
EMBEDDINGS = Embeddings(lambda texts: [[text.count("a"), text.count("b") / 3] for text in texts])


@pytest.fixture
def copy(workspace, url):
    return lambda source=workspace: main(["--workspace", str(source), "copy", url(), "--json"])


def fill(rt):
    rt.run(parent, {}, thread="asks")
    rt.run(sleeps, {}, thread="sleeps")
    rt.run(listens, {}, thread="listens")
    rt.submit(listens, {}, thread="listens")
    rt.submit(listens, {}, thread="queued")
    rt.signal("queued", "go", "kept")
    rt.prune(keep_last=1)
    rt.run(chain(says("deleted")), {}, thread="deleted")
    rt.delete_thread("deleted")
    for text in ("aaa", "bbb", "gone", "gone"):
        rt.store.put(("notes",), text, text)
    rt.store.delete(("notes",), "gone")
    return [(run.id, run.status, list(rt.events(run.id))) for run in rt.runs(status="waiting")]


def finish(rt, clock, before):
    assert [(run.id, run.status, list(rt.events(run.id))) for run in rt.runs(status="waiting")] == before
    assert rt.answer(rt.questions()[0].id, "this").state.log == ["before", "this"]
    assert rt.signal("listens", "go", "sent").state.value == "sent"
    rt.signal("listens", "go", "for the next in line")
    clock.advance(3600)
    rt.recover()
    assert ({run.status for run in rt.runs()}, rt.runs(thread="queued")[0].state.value) == ({"completed"}, "kept")
    assert [item.key for item in rt.store.search(query="b")] == ["bbb", "aaa"]
    assert rt.store.put(("notes",), "gone", "again") == 3
    assert (rt.history.list_sessions(status="completed").total, rt.verify()) == (6, [])


def test_everything_goes_on_after_a_copy(pgvector, workspace, url, copy, capsys):
    options = {"clock": (clock := Clock()), "embeddings": EMBEDDINGS}
    with Runtime(workspace, GRAPHS, **options) as rt:
        before = fill(rt)
    assert (copy(), json.loads(capsys.readouterr().out)) == (0, {"runs": 6, "items": 2})
    assert (copy(), "was copied already" in capsys.readouterr().err) == (2, True)
    for stale in (Runtime, Store):
        with pytest.raises(StorageError, match="were copied to PostgreSQL"):
            stale(workspace)
    with Runtime(workspace, GRAPHS, database=url(), **options) as rt:
        assert rt._async._backend.store.scan(b"", clock(), bool, without_vector=True) == []
        finish(rt, clock, before)


def test_a_backup_of_postgresql_opens_as_a_workspace(pgvector, workspace, url, tmp_path):
    options = {"clock": (clock := Clock()), "embeddings": EMBEDDINGS}
    with Runtime(workspace, GRAPHS, database=url(), **options) as rt:
        before = fill(rt)
        rt.backup(tmp_path / "backup")
    with Runtime(tmp_path / "backup", GRAPHS, **options) as rt:
        finish(rt, clock, before)


@pytest.mark.parametrize("restored", [False, True])
def test_a_backup_gives_out_no_offset_again(workspace, url, copy, tmp_path, restored):
    talks = chain(says("a"), says("b"))
    with Runtime(workspace, database=url(schema=f"{url.keywords['schema']}_source")) as rt:
        last = list(rt.events(rt.run(talks, {}, thread="t").id))[-1].offset
        rt.delete_thread("t")
        rt.backup(tmp_path / "backup")
    assert not restored or copy(tmp_path / "backup") == 0
    with Runtime(tmp_path / "backup", database=url() if restored else None) as rt:
        run = rt.run(talks, {}, thread="t")
        assert (next(iter(rt.events(run.id))).offset > last, rt.verify()) == (True, [])


class TestRefusals:
    @pytest.fixture(autouse=True)
    def source(self, workspace):
        with Runtime(workspace) as rt:
            rt.run(asks, {})
        yield
        with Runtime(workspace, [asks]) as rt:
            assert rt.answer(rt.questions()[0].id, "still here").status == "completed"

    def test_a_source_that_is_open(self, workspace, copy, capsys):
        with Runtime(workspace):
            assert (copy(), "Stop all that use it" in capsys.readouterr().err) == (1, True)

    def test_a_source_that_is_not_there(self, copy, tmp_path):
        assert (copy(tmp_path / "nothing"), (tmp_path / "nothing").exists()) == (2, False)

    def test_a_target_that_is_in_use(self, tmp_path, url, copy, capsys):
        with Runtime(tmp_path / "other", database=url()) as rt:
            rt.store.put(("a",), "b", 1)
            assert (copy(), "needs an empty one" in capsys.readouterr().err, rt.runs()) == (2, True, [])

    def test_a_copy_that_fails_midway_leaves_nothing(self, tmp_path, url, copy, monkeypatch):
        def load(con, transaction, table, load=_copy._load_table):
            return transaction.rows("SELECT 1 / 0") if table == "mail" else load(con, transaction, table)

        monkeypatch.setattr(_copy, "_load_table", load)
        assert copy() == 1
        with Runtime(tmp_path / "other", database=url()) as rt:
            assert rt.runs() == []


def test_a_backup_of_postgresql_knows_what_was_deleted(workspace, url, tmp_path):
    graph = chain(says("a"))
    with Runtime(workspace, database=url()) as rt:
        old = rt.wait(rt.submit(graph, {}, key="k").id)
        rt.delete_thread(old.thread)
        new = rt.submit(graph, {}, key="k")
        rt.backup(tmp_path / "copy")
    with Runtime(tmp_path / "copy") as rt:
        assert rt.submit(graph, {}, key="k").id == new.id != old.id
