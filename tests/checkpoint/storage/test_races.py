"""Tests that race transitions on several threads. They can miss a fault, but never report one that is not there."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from perdure_checkpoint.storage.rows import CANCELLED, Appended, Listener, RecordRow, Release
from perdure_session.testing.suite import WRITERS, at_once

from .driver import NOW, Driver, ids, question

_ROUNDS = 12


def race(*calls: Callable[[], Any]) -> list[Any]:
    return at_once(lambda number: calls[number]() if number < len(calls) else None)[: len(calls)]


def test_of_racing_openings_and_answers_one_wins(backend):
    with Driver(backend) as engine:
        for thread in map(str, range(_ROUNDS)):
            names = [f"{thread}-{number}" for number in range(WRITERS)]
            openings = [engine.opening(name, thread, asked=[question(thread, name)]) for name in names]
            outcomes = race(*(partial(engine.send, batch) for batch in openings))
            assert sum(isinstance(outcome, Appended) for [outcome] in outcomes) == 1, "the number of openings"
            taken = race(*[partial(engine.do, backend.answer, thread, b"1", None, NOW)] * WRITERS)
            [run] = backend.runs(thread=thread)
            assert (sum(taken), len(engine.mail(run.id))) == (1, 1), "the number of answers"


def test_of_racing_submits_of_one_id_one_is_queued(backend):
    with Driver(backend) as engine:
        for run_id in map(str, range(_ROUNDS)):
            race(*(partial(engine.enqueue, run_id, thread) for thread in "aabc"))
            assert len(engine.mail(run_id)) == 1, "the number of requests"


def test_racing_workers_claim_each_run_once(backend):
    with ExitStack() as stack:
        workers = [stack.enter_context(Driver(backend)) for _ in range(WRITERS)]
        for run_id in (queued := [f"{number:02}" for number in range(4 * _ROUNDS)]):
            workers[0].enqueue(run_id)

        def drain(number: int) -> list[str]:
            taken: list[str] = []
            while claimed := workers[number].claim_due(2):
                taken += (run.id for run, _ in claimed)
            return taken

        assert sorted(run_id for taken in at_once(drain) for run_id in taken) == queued, "the claims"


def test_no_wake_up_is_lost_to_a_release(backend):
    with Driver(backend) as engine:
        for root in (roots := [f"{number:02}" for number in range(_ROUNDS)]):
            engine.open(root)
            engine.open(child := f"child {root}", parent=root, asked=[question(root, child)])
            engine.release(child, "waiting")
            waits = engine.batch(root, release=Release("waiting"))
            race(partial(engine.send, waits), partial(engine.do, backend.answer, root, b"1", None, NOW))
        assert sorted(engine.due()) == roots, "the runs that were answered"


def test_no_signal_slips_past_a_listener(backend):
    with Driver(backend) as engine:
        for run_id in map(str, range(_ROUNDS)):
            engine.open(run_id)
            listener = Listener("1/wait", [run_id, f"above {run_id}"], "go", None)
            listens = engine.batch(run_id, listeners=[listener], release=Release("waiting"))
            signals = [partial(engine.do, backend.signal, to, "go", b"1", NOW) for to in listener.threads]
            race(partial(engine.send, listens), *signals)
            assert len(engine.mail(run_id)) == 1, "the signals that one call took"
        assert (len(engine.due()), len(backend.signals(0, 100))) == (_ROUNDS, _ROUNDS), "the woken and the kept"


def test_no_queued_run_is_left_behind_one_that_ends(backend):
    with Driver(backend) as engine:
        for thread in map(str, range(_ROUNDS)):
            engine.open(thread)
            ends = engine.batch(thread, release=Release("completed"))
            race(partial(engine.send, ends), partial(engine.enqueue, f"after {thread}", thread))
        assert len(engine.due()) == _ROUNDS, "the queued runs that are due"


def test_nothing_outlives_a_cancellation_that_it_races(backend):
    with Driver(backend) as engine:
        for root in map(str, range(_ROUNDS)):
            engine.open(root)
            engine.open(child := f"child {root}", parent=root)
            race(
                partial(engine.do, backend.cancel, root, NOW),
                partial(engine.send, engine.batch(child, b"more")),
                partial(backend.extend, engine.owner, engine.batch(child, b"other"), NOW),
                partial(engine.send, engine.opening(f"leaf {root}", parent=child)),
            )
            records = backend.read(child).records
            assert [record.seq for record in records] == [*range(1, len(records) + 1)], "the child's positions"
            assert records[-1].body == CANCELLED, "the child's last record"
        assert ids(backend.runs(statuses=["running"])) == [], "the survivors"


def test_groups_that_touch_threads_in_any_order_all_commit(backend):
    def signal_all(number: int) -> None:
        for thread in "abcd"[number:] + "abcd"[:number]:
            backend.signal(thread, "go", b"1", NOW)

    at_once(lambda number: [backend.transact(partial(signal_all, number)) for _ in range(3)])
    assert len(backend.signals(0, 1000)) == 3 * 4 * WRITERS, "the number of signals"


def test_a_follower_skips_nothing_while_others_write(backend):
    seen, over = list[RecordRow](), threading.Event()

    def follow() -> None:
        last_look = False
        while not last_look:
            last_look = over.wait(0.001)
            seen.extend(backend.follow(seen[-1].offset if seen else 0, 10_000))

    with Driver(backend) as engine, ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            at_once(lambda n: [engine.open(f"{n}-{i}", release=Release("completed")) for i in range(_ROUNDS)])
        finally:
            over.set()
        following.result()
    assert (len(seen), seen) == (WRITERS * _ROUNDS, backend.follow(0, 10_000)), "what the follower saw"
