import threading
from collections import Counter
from contextlib import suppress

import pytest

from perdure import Runtime, StorageError
from perdure_checkpoint.sqlite.schema import SCHEMA
from tests.faults.disk import faulty_disk, write_out
from tests.faults.disk_faults import FAULTS, one_round
from tests.support import chain, eventually, says

pytestmark = pytest.mark.sqlite_only


def test_a_power_cut_loses_nothing_that_was_acknowledged(tmp_path):
    assert one_round(tmp_path, "none", seed=0, cuts=4) == []


@pytest.mark.parametrize("fault", list(FAULTS)[1:])
def test_work_goes_on_once_a_fault_clears(tmp_path, fault):
    """In the same Runtime for some faults, and a new one for the others. The long run does both for each."""
    seed, counts = list(FAULTS).index(fault), Counter()
    assert one_round(tmp_path, fault, seed, restart=seed % 2, cuts=0, counts=counts) == []
    assert counts["spells of a fault"]


def test_without_the_fsync_a_power_cut_is_caught_losing_work(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(SCHEMA), "synchronous", "off")
    assert any(": lost: " in line for line in one_round(tmp_path, "none", seed=0, cuts=0))


def test_without_the_fsync_of_its_folder_a_new_workspace_is_caught_vanishing(tmp_path, monkeypatch):
    monkeypatch.setattr("perdure_checkpoint.sqlite.database.sync_folder", lambda folder: None)
    assert any(": repeated: " in line for line in one_round(tmp_path, "none", seed=0, cuts=0))


def test_a_backup_is_on_the_disk_when_it_returns(tmp_path):
    with faulty_disk(tmp_path, lambda *_: None) as disk, Runtime(tmp_path / "workspace") as rt:
        rt.run(chain(says("hello")), {})
        copy = rt.backup(tmp_path / "backups" / "monday")
    safe = {path.name: file for path, file in disk.safe_files.items() if path.is_relative_to(copy.parent)}
    assert {name for name, file in safe.items() if file.safe and not file.unsynced} == {"checkpoints.db", "sessions.db"}
    assert {copy, copy.parent} <= disk.safe_folders


def test_a_worker_outlasts_a_disk_that_cannot_be_read(tmp_path, caplog):
    broken, graph = threading.Event(), chain(says("hello"))

    def work():
        with suppress(StorageError):
            worker.work()

    with faulty_disk(tmp_path, lambda *_: broken.is_set() and "read error"), Runtime(tmp_path, [graph]) as worker:
        run = worker.submit(graph, {})
        broken.set()
        (thread := threading.Thread(target=work)).start()
        eventually(lambda: "disk I/O error" in caplog.text or not thread.is_alive())
        broken.clear()
        eventually(lambda: worker.get(run.id).status == "completed" or not thread.is_alive())
        assert thread.is_alive()
    thread.join()


def test_commits_behind_pages_that_a_failed_fsync_dropped_survive_a_power_cut(tmp_path):
    broken = threading.Event()
    (root := tmp_path / "disk").mkdir()
    with faulty_disk(root, lambda *_: broken.is_set() and "sync error, pages dropped") as disk:
        with Runtime(root) as rt:
            rt.store.put(("notes",), "first", 1)
            broken.set()
            with pytest.raises(StorageError):
                rt.store.put(("notes",), "refused", 2)
        broken.clear()
        with Runtime(root) as rt:
            rt.store.put(("notes",), "acknowledged", 3)
            files = disk.power_cut("lose", None)
    with Runtime(write_out(files, tmp_path / "after")) as rt:
        assert (rt.store.get(("notes",), "first"), rt.store.get(("notes",), "acknowledged")) == (1, 3)


def test_recover_says_so_while_the_disk_still_fails(tmp_path):
    broken, once = threading.Event(), [True]
    graph = chain(lambda state: broken.set() if once and once.pop() else {"total": 1})
    with faulty_disk(tmp_path, lambda *_: broken.is_set() and "write error"), Runtime(tmp_path) as rt:
        for call in (lambda: rt.run(graph, {}), rt.recover):
            with pytest.raises(StorageError, match="Check that the disk works"):
                call()
        broken.clear()
        assert [run.state.total for run in rt.recover()] == [1]
