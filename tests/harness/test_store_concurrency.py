import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from perdure.store import Batch, Store, VersionConflict
from perdure_checkpoint._codec import Codec
from perdure_checkpoint._database import Database
from perdure_checkpoint._errors import StorageError
from perdure_checkpoint._sqlite_schema import SCHEMA
from perdure_checkpoint._sqlite_store import SqliteStore

NS = ("shared",)
PRELUDE = """
import json, sys
from perdure.store import Batch, Store, VersionConflict
NS, me = ("shared",), int(sys.argv[2])
print("ready", flush=True)
input()
store = Store(sys.argv[1])
"""


@pytest.fixture
def start(tmp_path):
    """Starts processes that all open the store, and run some code, at the same moment."""
    with ExitStack() as stack:

        def start(count, code):
            processes = []
            for n in range(count):
                command = [sys.executable, "-c", PRELUDE + code, str(tmp_path), str(n)]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
                processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            for process in processes:
                assert process.stdout.readline() == "ready\n"
            for process in processes:
                print(file=process.stdin, flush=True)
            return processes

        yield start


def outputs(processes):
    printed = [process.stdout.read() for process in processes]
    assert [process.wait() for process in processes] == [0] * len(processes)
    return [json.loads(text) for text in printed]


def test_eight_processes_incrementing_one_key_lose_no_update(start, tmp_path):
    totals = outputs(start(8, "print([store.increment(NS, 'n') for _ in range(100)])"))
    assert sorted(total for some in totals for total in some) == list(range(1, 801))
    with Store(tmp_path) as store:
        assert store.get(NS, "n") == 800


def test_racing_processes_have_one_winner_for_each_swap(start, tmp_path):
    code = """
won = []
for n in range(40):
    for version in (0, 1):
        try:
            store.put(NS, str(n), me, if_version=version)
            won.append((n, version))
        except VersionConflict:
            pass
print(json.dumps(won))
"""
    wins = [(n, version, who) for who, won in enumerate(outputs(start(4, code))) for n, version in won]
    assert sorted(win[:2] for win in wins) == [(n, version) for n in range(40) for version in (0, 1)]
    with Store(tmp_path) as store:
        assert {item.key: item.value for item in store.search()} == {str(n): who for n, v, who in wins if v == 1}


def test_batches_are_whole_to_readers_and_after_a_kill(start, tmp_path):
    code = """
while True:
    print(store.apply(Batch().increment(NS, "a", -1).put((), "pad", "x" * 50_000).increment(NS, "b"))[2], flush=True)
"""
    (process,) = start(1, code)
    with Store(tmp_path) as store:
        for _ in range(50):
            told = int(process.stdout.readline())
            assert sum(item.value for item in store.items(NS, ["a", "b"]).values()) == 0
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
