"""A workspace's files are private, and other code in the process may open them without harm."""

import gc
import os
import shutil
import sqlite3
import stat
import sys
from contextlib import closing

import pytest

from perdure import Runtime
from perdure_checkpoint.sqlite.database import Database, Schema
from perdure_checkpoint.system.liveness import Owners
from perdure_session import History
from tests.support import chain, says

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX locks and permissions")

NOTES = Schema("notebook", 7, ["CREATE TABLE notes (text)"])
PEEKING = """
    import fcntl, shutil, sqlite3, subprocess
    from contextlib import closing
    from perdure_checkpoint.sqlite.database import Database, Schema

    graph = one_node(lambda state: None)
    FILES = ["workspace/checkpoints.db", "workspace/session_db/sessions.db"]

    def peek(path):
        with closing(sqlite3.connect(path)) as con:
            return con.execute("SELECT count(*) FROM sqlite_master").fetchall()

    def copy(path):
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(path + suffix, "copy")
        elsewhere(path, "SELECT count(*) FROM sqlite_master")

    def elsewhere(path, statement):
        code = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1], timeout=0); c.execute(sys.argv[2]); c.close()"
        return subprocess.run([sys.executable, "-ISc", code, path, statement], capture_output=True, text=True).stderr

    def runs_around(disturb):
        rt.run(graph, {"value": "before"})
        rt.history.list_sessions()
        for path in FILES:
            disturb(path)
        rt.run(graph, {"value": "after"})
        rt.history.record_session_start("by hand", "a", "A", "k")
        die_once()

    def after_a_second_runtime(path):
        Runtime("workspace").close()
        peek(path)

    def after_a_fork_and_a_backup(path):
        if not os.fork():
            Runtime("workspace").close()
            os._exit(0)
        os.wait()
        rt.backup(Path(path).stem)
        peek(path)
"""
NO_DESCRIPTOR_LOCKS = "    del fcntl.F_OFD_SETLK\n"
KEPT = "[[run.state.value for run in rt.runs()], rt.history.get_session('by hand').status, rt.verify()]"


@pytest.mark.parametrize(
    ("disturb", "system"),
    [
        ("peek", ""),
        ("peek", NO_DESCRIPTOR_LOCKS),
        ("copy", ""),
        ("after_a_second_runtime", ""),
        ("after_a_fork_and_a_backup", ""),
    ],
)
def test_commits_outlive_a_kill_after_other_code_has_opened_the_files(app, disturb, system):
    run = app(PEEKING + system, fresh=False)
    run.killed(f"runs_around({disturb})")
    assert run(KEPT) == [["after", "before"], "running", []]


def test_a_read_with_sqlite3_does_not_let_another_process_into_a_transaction(app):
    run = app(
        PEEKING
        + """
    def main():
        with rt.history.with_transaction():
            peek(FILES[1])
            return elsewhere(FILES[1], "BEGIN IMMEDIATE").splitlines()[-1:]
    """,
        fresh=False,
    )
    assert run("main()") == ["sqlite3.OperationalError: database is locked"]


def test_a_read_with_sqlite3_does_not_let_another_process_change_what_a_backup_reads(app):
    run = app(
        PEEKING
        + """
    def main():
        database = Database(Path("notes.db"), Schema("notebook", 7, ["CREATE TABLE notes (text)"]))
        with database._long_snapshot() as con:
            con.execute("SELECT * FROM sqlite_schema").fetchall()
            peek("notes.db")
            for statement in ("CREATE TABLE other (text)", "PRAGMA wal_checkpoint"):
                elsewhere("notes.db", statement)
            folded = b"other" in Path("notes.db").read_bytes()
        elsewhere("notes.db", "PRAGMA wal_checkpoint")
        return folded, b"other" in Path("notes.db").read_bytes()
    """,
        fresh=False,
    )
    assert run("main()") == [False, True]


def test_a_connection_that_was_opened_first_may_be_closed_later(tmp_path):
    Database(path := tmp_path / "notes.db", NOTES).close()
    with closing(sqlite3.connect(path)) as early, closing(Database(path, NOTES)) as database:
        assert early.execute("SELECT * FROM notes").fetchall() == []
        early.close()
        with database.transaction() as con:
            con.execute("INSERT INTO notes VALUES ('kept')")
        with closing(sqlite3.connect(path)) as late:
            assert late.execute("SELECT * FROM notes").fetchall() == [("kept",)]


@pytest.mark.parametrize("closed", [True, False])
def test_the_last_to_let_go_leaves_one_file_and_no_descriptor(tmp_path, closed):
    def open_files():
        links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        return [link for link in links if link.startswith(str(tmp_path))]

    first, second = (Database(tmp_path / "a ?#%.db", NOTES) for _ in range(2))
    first.close()
    assert len(os.listdir(tmp_path)) == 3
    if closed:
        second.close()
    del second
    gc.collect()
    assert (os.listdir(tmp_path), open_files()) == (["a ?#%.db"], [])


def modes(folder):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*") if path.suffix != ".lock"}


@pytest.fixture
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def test_all_that_a_workspace_creates_is_private(tmp_path, no_umask):
    with History(tmp_path / "above" / "history") as history, Runtime(tmp_path / "new" / "workspace") as rt:
        history.list_sessions()
        rt.run(chain(says("hello")), {})
        assert modes(tmp_path / "above") | modes(tmp_path / "new") == {(True, 0o700), (False, 0o600)}
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o700}


def test_permissions_that_the_owner_chose_are_kept_and_passed_on(tmp_path):
    Database(path := tmp_path / "notes.db", NOTES).close()
    path.chmod(0o660)
    (tmp_path / "owners").mkdir()
    (tmp_path / "owners").chmod(0o770)
    token = (owners := Owners(tmp_path / "owners")).register()
    with closing(Database(path, NOTES)):
        assert modes(tmp_path) == {(True, 0o770), (False, 0o660)}
    owners.unregister(token)


def test_a_workspace_opens_after_a_kill_just_as_its_file_was_put_in_wal_mode(tmp_path):
    (workspace := tmp_path / "workspace").mkdir()
    with closing(sqlite3.connect(tmp_path / "first.db", isolation_level=None)) as con:
        con.executescript("PRAGMA cache_size = 1; BEGIN; CREATE TABLE t (x); INSERT INTO t VALUES (zeroblob(100000));")
        shutil.copy(tmp_path / "first.db-journal", workspace / "checkpoints.db-journal")
    # The header is written, and the rollback journal that would undo it has not been removed.
    (workspace / "checkpoints.db").write_bytes(b"SQLite format 3\0\x10\0\2\2".ljust(4096, b"\0"))
    with Runtime(workspace) as rt:
        assert (rt.runs(), rt.verify()) == ([], [])
