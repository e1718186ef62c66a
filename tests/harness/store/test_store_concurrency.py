import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from perdure.store import Batch, Store, VersionConflict
from perdure_checkpoint.codec.values import Codec
from perdure_checkpoint.errors import StorageError
from perdure_checkpoint.sqlite.database import Database
from perdure_checkpoint.sqlite.schema import SCHEMA
from perdure_checkpoint.sqlite.store import SqliteStore

NS = ("shared",)
PRELUDE = """
import json, os, sys
from perdure.store import Batch, Store, VersionConflict
NS = ("shared",)
"""
# One process imports, and its children all open the store and call `work` when it closes the gate's pipe.
RACE = """
gate, opener = os.pipe()
for me in range(int(sys.argv[2])):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        with Store(sys.argv[1]) as store, open(f"{sys.argv[1]}/result-{me}", "w") as file:
            json.dump(work(store, me), file)
        os._exit(0)
os.close(opener)
sys.exit(any([os.wait()[1] for _ in range(int(sys.argv[2]))]))
"""


def in_processes(folder, count, work):
    subprocess.run([sys.executable, "-c", PRELUDE + work + RACE, folder, str(count)], check=True)
    return [json.loads((folder / f"result-{me}").read_text()) for me in range(count)]


def test_eight_processes_incrementing_one_key_lose_no_update(tmp_path):
    totals = in_processes(tmp_path, 8, "def work(store, me): return [store.increment(NS, 'n') for _ in range(100)]")
    assert sorted(total for some in totals for total in some) == list(range(1, 801))
    with Store(tmp_path) as store:
        assert store.get(NS, "n") == 800


def test_racing_processes_have_one_winner_for_each_swap(tmp_path):
    work = """
def work(store, me):
    won = []
    for n in range(40):
        for version in (0, 1):
            try:
                store.put(NS, str(n), me, if_version=version)
                won.append((n, version))
            except VersionConflict:
                pass
    return won
"""
    wins = [(n, version, who) for who, won in enumerate(in_processes(tmp_path, 4, work)) for n, version in won]
    assert sorted(win[:2] for win in wins) == [(n, version) for n in range(40) for version in (0, 1)]
    with Store(tmp_path) as store:
        assert {item.key: item.value for item in store.search()} == {str(n): who for n, v, who in wins if v == 1}


def test_batches_are_whole_to_readers_and_after_a_kill(tmp_path):
    code = """
store = Store(sys.argv[1])
while True:
    print(store.apply(Batch().increment(NS, "a", -1).put((), "pad", "x" * 50_000).increment(NS, "b"))[2], flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", PRELUDE + code, tmp_path], stdout=subprocess.PIPE) as process:
        try:
            with Store(tmp_path) as store:
                for _ in range(50):
                    told = int(process.stdout.readline())
                    assert sum(item.value for item in store.items(NS, ["a", "b"]).values()) == 0
        finally:
            process.kill()
        told = max([told, *map(int, process.stdout.read().split())])
    with Store(tmp_path) as store:
        assert -store.get(NS, "a") == store.get(NS, "b") >= told
        assert store.verify() == []


def test_racing_threads_have_one_winner_and_losers_leave_no_trace(tmp_path):
    barrier = threading.Barrier(16)

    def race(me):
        barrier.wait()
        try:
            store.apply(Batch().put(("tried",), str(me), 1).put(NS, "k", me, if_version=version))
        except VersionConflict:
            return False
        return True

    with Store(tmp_path) as store, ThreadPoolExecutor(16) as pool:
        for _ in range(10):
            version = store.put(NS, "k", None)
            (winner,) = [me for me, won in enumerate(pool.map(race, range(16))) if won]
            assert store.get(NS, "k") == winner
            assert store.keys(("tried",)) == [str(winner)]
            store.delete(("tried",), str(winner))


@pytest.fixture
def attached(tmp_path):
    with closing(Database(tmp_path / "checkpoints.db", SCHEMA)) as database:
        yield database, Store._attach(SqliteStore(database), Codec, time.time, None)


def put_together(database, store, values):
    """Holds the lock until all the puts are under way."""
    with ThreadPoolExecutor(len(values)) as pool, database.connection():
        puts = [pool.submit(store.put, NS, str(n), value) for n, value in enumerate(values)]
        time.sleep(0.3)
    return puts


def test_threads_share_commits(attached):
    database, store = attached
    commits = []
    with database.connection() as con:
        con.set_commit_hook(lambda: commits.append(1) or False)
    assert [put.result() for put in put_together(database, store, range(20))] == [1] * 20
    assert 0 < len(commits) < 20


def test_when_the_disk_is_full_only_the_writes_that_returned_are_kept(attached):
    database, store = attached
    with database.connection() as con:
        con.pragma("max_page_count", con.pragma("page_count") + 5)
    puts = put_together(database, store, [0, 1, "x" * 500_000, 3])
    assert isinstance(puts[2].exception(), StorageError)
    assert "disk space" in str(puts[2].exception())
    assert store.keys(NS) == [str(n) for n, put in enumerate(puts) if not put.exception()]
    assert store.put(NS, "next", 1) == 1
