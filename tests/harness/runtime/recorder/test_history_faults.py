"""History through kills, other processes, locks, damage, deletion and restored backups."""

import shutil
from datetime import timedelta

import pytest

import perdure_session as session
from perdure import NewerFormat, Runtime, StorageError, ThreadBusy
from perdure.runtime.recorder import recorder
from perdure.runtime.recorder.entries import Cursor
from perdure_checkpoint.storage.rows import RecordRow, checksum
from perdure_session import db_path
from tests.support import chain, eventually

from .history_support import TALK, clerk, contents, on_both, place, refund, roles, sql, warnings, whole, write_locked

CLERK = """
    from tests.harness.runtime.recorder.history_support import clerk
    graph = clerk()
"""


@pytest.fixture
def clerks(app, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    return lambda source="": app(CLERK + source)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(recorder, "_TRIES", 1)
    monkeypatch.setattr(recorder, "_TRIES_WHEN_HURRIED", 1)


def family():
    return chain(clerk().as_node(prompt=lambda state: "Go", output="value"), name="family")


def overwrite_page(workspace, table, holding=b""):
    path = db_path(workspace)
    data, (size,) = bytearray(path.read_bytes()), sql(path, "PRAGMA page_size")[0]
    ((root,),) = sql(path, "SELECT rootpage FROM sqlite_schema WHERE name = ?", table)
    start = data.index(holding) // size * size if holding else (root - 1) * size
    data[start : start + size] = b"\xa5" * size
    path.write_bytes(data)


class TestKills:
    def test_between_the_journals_commit_and_historys_write(self, clerks, workspace, database_kind):
        process = clerks("    from perdure.runtime.recorder import recorder\n    recorder.BATCH_SECONDS = 600")
        process.killed("(rt.run(graph, 'one'), rt.history.list_sessions(), rt.run(graph, 'two'), die_once())")
        assert session.list_sessions(place(workspace)).total == 1
        with Runtime(workspace) as rt:
            runs = rt.runs()
            if database_kind == "postgres":  # where a process that only reads runs leaves history to the workers
                rt.work(until_idle=True)
        with session.History(place(workspace)) as history:
            assert [whole(history, run.id) for run in runs] == [True, True]

    @on_both
    @pytest.mark.parametrize("moment", ["journal", "newest"])
    def test_inside_historys_transaction(self, clerks, rt, moment):
        dying = f"""
    from perdure_session.mirror.mirror import Mirror
    def set_cursors(self, positions, real=Mirror.set_cursors):
        real(self, positions)
        if {moment!r} in positions:
            die_once()
    Mirror.set_cursors = set_cursors
    from perdure.runtime.recorder import recorder
    recorder.BATCH_SECONDS = 600
"""
        clerks(dying).killed("rt.run(graph, 'one').id")
        (run,) = rt.runs()
        assert whole(rt.history, run.id)

    def test_in_a_tool_with_half_the_run_already_copied(self, clerks, rt):
        process = clerks("""
    @tool(idempotent=True)
    def look(order: str) -> str:
        "Find an order."
        rt.history.list_sessions()
        die_once()
        return "found"
    graph = clerk(look)
""")
        process.killed("rt.run(graph, 'one')")
        (run,) = rt.runs()
        assert roles(rt.history, run.id) == TALK[:2]
        process("len(rt.recover())")
        assert roles(rt.history, run.id) == TALK
        assert rt.history.list_tool_calls(run.id)[0].tool_input == '{"order": "A1"}'


@on_both
def test_several_processes_write_each_row_once(clerks, workspace):
    process = clerks("    from perdure.runtime.recorder import recorder\n    recorder.BATCH_SECONDS = 0.001")
    work = "[rt.history.get_session(rt.run(graph, 'hi', thread=f'{os.getpid()}-{n % 3}').id).id for n in range(10)]"
    ids = [run_id for started in [process.start(work) for _ in range(3)] for run_id in process.result(started)]
    with session.History(place(workspace)) as history:
        assert history.list_sessions().total == 30
        assert all(whole(history, run_id) for run_id in ids)


@pytest.mark.sqlite_only
@pytest.mark.usefixtures("impatient")
class TestLocked:
    def test_runs_go_on_with_one_warning_and_history_catches_up(self, rt, workspace, caplog, monkeypatch):
        monkeypatch.setattr(recorder, "_RETRY_SECONDS", 0.01)
        history = rt.history
        with write_locked(workspace):
            runs = [rt.run(clerk(), "one")]
            eventually(lambda: warnings(caplog))
            runs.append(rt.run(clerk(), "two"))
            assert rt.recover() == []
            with pytest.raises(StorageError, match="write lock"):
                history.list_sessions()
        eventually(lambda: session.list_sessions(workspace, status="completed").total == 2)
        assert all(whole(history, run.id) for run in runs)
        assert len(warnings(caplog)) == 1

    def test_no_run_waits_for_the_recorder(self, rt):
        with rt._async._open.recorder._lock:
            assert [rt.run(clerk(), "hi").status for _ in range(3)] == ["completed"] * 3

    def test_closing_gives_up_and_the_next_runtime_catches_up(self, workspace, caplog):
        session.list_sessions(workspace)
        with write_locked(workspace), Runtime(workspace) as rt:
            run = rt.run(clerk(), "one")
        assert len(warnings(caplog)) == 1
        with Runtime(workspace) as rt:
            assert whole(rt.history, run.id)

    def test_pruning_and_deleting_never_pass_the_cursor(self, rt, workspace):
        copied, other = rt.run(clerk(), "one", thread="copied"), rt.run(clerk(), "one", thread="other")
        rt.history.list_sessions()
        with write_locked(workspace):
            behind = rt.run(clerk(), "two", thread="behind")
            before = len(rt.checkpoints("behind"))
            assert rt.prune(keep_last=1) > 0
            assert (len(rt.checkpoints("copied")), len(rt.checkpoints("behind"))) == (1, before)
            with pytest.raises(StorageError, match="was not deleted"):
                rt.delete_thread("behind")
            with pytest.raises(StorageError, match="was deleted, but its history stays"):
                rt.delete_thread(other.thread)
        assert whole(rt.history, copied.id) and whole(rt.history, behind.id)
        assert rt.history.list_sessions().total == 2


@on_both
def test_pruning_and_deleting_catch_up_first(rt, monkeypatch):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
    pruned = rt.run(clerk(), "one")
    assert rt.prune(keep_last=1) > 0
    deleted, waiting = rt.run(family(), {}), rt.run(clerk(refund), "one")
    assert rt.delete_thread(deleted.thread) == 2
    with pytest.raises(ThreadBusy):
        rt.delete_thread(waiting.thread)
    assert whole(rt.history, pruned.id) and rt.history.list_sessions().total == 2
    assert [line.sessions for line in rt.history.cost_by("agent")] == [3, 1]


@pytest.mark.sqlite_only
class TestDeleted:
    @pytest.mark.parametrize("remove", [lambda path: path.unlink(), lambda path: shutil.rmtree(path.parent)])
    def test_while_in_use(self, rt, workspace, caplog, remove):
        history = rt.history
        first = rt.run(clerk(), "one")
        assert whole(history, first.id)
        remove(db_path(workspace))
        second = rt.run(clerk(), "two")
        assert whole(history, first.id) and whole(history, second.id)
        assert session.list_sessions(workspace).total == 2
        assert len(warnings(caplog)) == 1 and rt.verify() == []

    def test_all_comes_back_as_it_was(self, workspace):
        with Runtime(workspace) as rt:
            rt.run(family(), {}, thread="t"), rt.run(family(), {}, thread="t"), rt.run(clerk(refund), "wait")
            rt.cancel(rt.run(clerk(refund), "drop").id), rt.submit(family(), {})
        before = contents(workspace)
        shutil.rmtree(db_path(workspace).parent)
        with Runtime(workspace) as rt:
            assert rt.rebuild_history() == 7
        assert contents(workspace) == before

    def test_pruned_runs_come_back_with_their_cost_and_lineage(self, workspace, caplog):
        with Runtime(workspace) as rt:
            runs = [rt.run(family(), {}, thread="t") for _ in range(2)]
            rt.run(clerk(), "one", thread="chat")
            rt.prune(keep_last=1)
            last = rt.run(clerk(), "two", thread="chat")
        shutil.rmtree(db_path(workspace).parent)
        with Runtime(workspace) as rt:
            for run in runs:
                tree = rt.history.get_session_tree(run.id)
                assert (tree.session.status, tree.total.cost_usd) == ("completed", run.usage.cost_usd)
                assert rt.history.get_agent_run(tree.children[0].session.id).kind == "workflow_child"
            assert whole(rt.history, last.id)
        assert warnings(caplog) == []


@pytest.mark.sqlite_only
class TestDamagedHistory:
    def test_runs_go_on_and_nothing_is_pruned_until_it_is_rebuilt(self, workspace, caplog):
        db_path(workspace).parent.mkdir(parents=True)
        db_path(workspace).write_bytes(junk := b"not a database" * 500)
        with Runtime(workspace) as rt:
            runs = [rt.run(clerk(), "hi") for _ in range(2)]
            assert (rt.prune(keep_last=1), rt.recover()) == (0, [])
            assert len(warnings(caplog)) == 1
            assert "rebuild-history" in rt.verify()[0].message
            with pytest.raises(StorageError, match="rebuild-history"):
                rt.history.list_sessions()
            assert rt.rebuild_history() == 2
            assert all(whole(rt.history, run.id) for run in runs) and rt.verify() == []
        assert db_path(workspace).with_name("damaged-1.db").read_bytes() == junk

    @pytest.mark.parametrize(
        ("table", "holding"),
        [("cursors", b""), ("messages_by_session", b""), ("messages", b"note20 "), ("tool_calls", b"")],
    )
    def test_what_can_be_read_is_kept(self, workspace, table, holding):
        with Runtime(workspace) as rt:
            run = rt.run(clerk(), "hi")
            rt.history.record_session_start("mine", "me", "Me", "mine")
            for number in range(40):
                rt.history.record_message("mine", "user", f"note{number} " + "x" * 3000)
            rt.history.upsert_agent_team("crew", lead_agent_id="me")
        overwrite_page(workspace, table, holding)
        with Runtime(workspace) as rt:
            assert rt.verify()
            rt.rebuild_history()
            assert rt.verify() == [] and whole(rt.history, run.id) and rt.history.get_agent_team("crew")
            assert len(rt.history.list_messages("mine")) >= (39 if holding else 40)
            assert rt.history.search_sessions("note39").sessions[0].id == "mine"

    def test_another_runtime_moves_on_to_the_rebuilt_file(self, rt, workspace):
        with Runtime(workspace) as other:
            first = other.run(clerk(), "hi")
        overwrite_page(workspace, "teams")
        history = rt.history
        assert whole(history, first.id)
        with Runtime(workspace) as other:
            other.rebuild_history()
        second = rt.run(clerk(), "hi")
        assert whole(history, second.id) and session.list_sessions(workspace).total == 2

    def test_a_newer_format_is_left_untouched(self, workspace, caplog):
        session.list_sessions(workspace)
        sql(db_path(workspace), "PRAGMA user_version = 99")
        before = db_path(workspace).read_bytes()
        with Runtime(workspace) as rt:
            assert rt.run(clerk(), "hi").status == "completed"
            with pytest.raises(NewerFormat):
                rt.rebuild_history()
        assert db_path(workspace).read_bytes() == before and len(warnings(caplog)) == 1


@on_both
def test_rebuilding_a_sound_file_restores_what_is_missing_and_keeps_the_rest(rt, workspace):
    trimmed, pruned, gone = (rt.run(clerk(), "hi") for _ in range(3))
    rt.history.record_session_start("mine", "me", "Me", "mine", parent_session_id=trimmed.id)
    rt.history.record_message(gone.id, "note", "by hand")
    rt.delete_thread(gone.thread)
    before = contents(workspace)
    rt.history.trim_session_messages(trimmed.id, 1)
    with rt.history.with_connection() as con:
        con.execute("DELETE FROM sessions WHERE id = ?", (pruned.id,))
    assert rt.rebuild_history() == rt.rebuild_history() == 2
    assert contents(workspace) == before


def test_what_retention_removed_stays_removed(workspace):
    with Runtime(workspace) as rt:
        rt.run(clerk(), "old")
        rt.delete_thread(rt.run(clerk(), "last").thread)  # so that the next Runtime reads the journal from its start
        assert rt.history.apply_retention(timedelta(0)).sessions == 1
    with Runtime(workspace) as rt:
        assert rt.history.list_sessions().total == 0


@pytest.mark.parametrize("later", [b'{"k":"done","task":2,"format":3}', b'{"k":"started","id":3}'])
def test_copying_stops_at_a_record_of_a_later_format_even_if_it_would_give_no_row(later):
    rows, digest = [], b""
    for seq, body in enumerate([b'{"k":"start","id":2}', b'{"k":"done","format":2}', later], 1):
        rows.append(RecordRow(seq, "run", seq, 0.0, body, digest := checksum(digest, body)))
    assert ((cursor := Cursor()).advance(rows), cursor.seq) == ([], 2)


@pytest.mark.sqlite_only
class TestDamagedJournal:
    @pytest.mark.parametrize(
        "damage",
        [
            "UPDATE records SET body = CAST(replace(body, 'marmalade', 'nightshade') AS BLOB) WHERE id = ?",
            "DELETE FROM records WHERE id = ?",
        ],
    )
    def test_nothing_is_copied_past_it_and_other_threads_go_on(self, workspace, caplog, damage):
        with Runtime(workspace) as rt:
            bad, later = rt.run(clerk(), "one", thread="bad"), rt.run(clerk(), "two", thread="bad")
            good = rt.run(clerk(), "three")
        shutil.rmtree(db_path(workspace).parent)
        journal = workspace / "checkpoints.db"
        sound = journal.read_bytes()
        ((offset,),) = sql(journal, "SELECT min(id) FROM records WHERE instr(body, 'marmalade')")
        sql(journal, damage, offset)
        with Runtime(workspace) as rt:
            assert whole(rt.history, good.id) and roles(rt.history, bad.id) == TALK[:2]
            assert roles(rt.history, later.id) == [] and rt.history.search_sessions("nightshade").total == 0
        assert len(warnings(caplog)) == 1 and "'bad'" in warnings(caplog)[0]
        journal.write_bytes(sound)
        with Runtime(workspace) as rt:
            assert whole(rt.history, bad.id) and whole(rt.history, later.id)

    def test_what_no_checksum_covers_does_not_stop_history(self, workspace):
        with Runtime(workspace) as rt:
            run = rt.run(clerk(), "one")
        shutil.rmtree(db_path(workspace).parent)
        sql(workspace / "checkpoints.db", "UPDATE records SET at = 1e300; UPDATE runs SET usage = '{', status = 'c?'")
        with Runtime(workspace) as rt:
            assert whole(rt.history, run.id) and rt.history.get_session(run.id).cost_usd is None

    def test_a_damaged_thread_can_be_deleted(self, workspace, caplog):
        with Runtime(workspace) as rt:
            run = rt.run(clerk(), "one", thread="bad")
        shutil.rmtree(db_path(workspace).parent)
        sql(workspace / "checkpoints.db", "DELETE FROM records WHERE instr(body, 'marmalade')")
        with Runtime(workspace) as rt:
            assert rt.delete_thread("bad") == 1
        with Runtime(workspace) as rt:
            assert rt.history.list_sessions().total == 0
            assert rt.history.cost_by("agent")[0].cost_usd == run.usage.cost_usd
        assert len(warnings(caplog)) == 1


@pytest.mark.sqlite_only
class TestAnotherJournal:
    @pytest.mark.parametrize("runs_before_history_looks", [0, 3])
    def test_restored_from_an_older_backup(self, workspace, tmp_path, monkeypatch, runs_before_history_looks):
        agent = clerk(refund)
        with Runtime(workspace) as rt:
            kept, redone = rt.run(clerk(), "one"), rt.run(agent, "two")
            rt.backup(tmp_path / "backup")
            rt.answer(redone.questions[0].id, True)
            lost, lost_waiting = rt.run(clerk(), "three"), rt.run(agent, "four")
        shutil.copy(tmp_path / "backup" / "checkpoints.db", workspace)
        monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
        with Runtime(workspace, [agent]) as rt:
            if not runs_before_history_looks:
                assert rt.history.get_session(redone.id).status == "running"
            rt.answer(redone.questions[0].id, False)
            new = [rt.run(clerk(name="other"), "five") for _ in range(runs_before_history_looks)]
            assert all(whole(rt.history, run.id) for run in (kept, lost, *new))
            assert rt.history.get_session(lost_waiting.id).status == "interrupted"
            # The refund was really paid, though the journal has forgotten it.
            assert [made.status for made in rt.history.list_tool_calls(redone.id)] == ["ok", "error"]
            assert roles(rt.history, redone.id) == [*TALK, *TALK[2:]]

    def test_a_new_one_beside_an_old_history(self, workspace):
        with Runtime(workspace) as rt:
            old = [rt.run(clerk(), "hi", thread="t") for _ in range(2)]
        (workspace / "checkpoints.db").unlink()
        with Runtime(workspace) as rt:
            new = rt.run(clerk(), "hi", thread="t")
            assert all(whole(rt.history, run.id) for run in (*old, new))


@pytest.mark.sqlite_only
class TestBackup:
    def test_has_history_too(self, rt, tmp_path):
        rt.history.record_session_start("mine", "me", "Me", "mine")
        run = rt.run(clerk(), "hi")
        with session.History(rt.backup(tmp_path / "copy")) as history:
            assert whole(history, run.id) and history.get_session("mine")

    def test_a_run_between_the_two_copies_is_caught_up(self, rt, tmp_path, monkeypatch):
        backend, runs = rt._async._open.backend, []
        copy = backend.backup
        monkeypatch.setattr(backend, "backup", lambda path: (runs.append(rt.run(clerk(), "hi")), copy(path)))
        rt.backup(tmp_path / "copy")
        assert session.list_sessions(tmp_path / "copy").total == 0
        with Runtime(tmp_path / "copy") as restored:
            assert whole(restored.history, runs[0].id)

    def test_is_still_made_when_history_cannot_be_read(self, workspace, tmp_path, caplog):
        db_path(workspace).parent.mkdir(parents=True)
        db_path(workspace).write_bytes(b"not a database" * 500)
        with Runtime(workspace) as rt:
            run = rt.run(clerk(), "hi")
            rt.backup(tmp_path / "copy")
        assert "The backup has no history" in warnings(caplog)[-1]
        with Runtime(tmp_path / "copy") as restored:
            assert whole(restored.history, run.id)


@on_both
def test_a_run_whose_rows_are_refused_stops_no_other_and_can_be_rebuilt(rt, workspace, caplog, monkeypatch):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
    with rt.history.with_connection() as con:
        con.execute("CREATE UNIQUE INDEX picky ON messages (content) WHERE content = 'refused'")
    agent = clerk()
    first, refused, later = (rt.run(agent, text, thread="t") for text in ("refused", "refused", "fine"))
    other = rt.run(agent, "fine")
    assert [whole(rt.history, run.id) for run in (first, refused, later, other)] == [True, False, True, True]
    assert rt.history.get_session(refused.id).cost_usd == refused.usage.cost_usd
    [warning] = warnings(caplog)
    assert refused.id in warning
    with rt.history.with_connection() as con:
        con.execute("DROP INDEX picky")
    assert rt.rebuild_history() == 4
    assert all(whole(rt.history, run.id) for run in (first, refused, later, other))
