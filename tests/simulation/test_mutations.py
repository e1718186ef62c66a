"""The simulation can fail: each test takes one mechanism out of the engine, and the seeds that pass with it do not."""

import asyncio
import re

import pytest

from perdure.runtime import asynchronous
from perdure_checkpoint.sqlite.backend import SqliteBackend
from perdure_graph.calls import retries
from perdure_graph.calls.attempt import Attempt
from perdure_graph.calls.matching.matcher import Matcher
from perdure_graph.calls.pacing import Pacer
from perdure_graph.engine import execution, undoing
from perdure_graph.engine.deps import DepsOfRun
from perdure_graph.progress import records, scheduler

from .busy_threads import BusyThreads
from .equal_calls import EqualCalls
from .simulate import ONLY, kind_of, simulate
from .single_run import SingleRun
from .undone_runs import UndoneRuns


def first_failure(complaint, kind=SingleRun, start=0):
    """The first failure of this kind. Others may come before it, since a broken engine goes wrong in many ways.

    The search wraps around, so `start` only saves time where a failure is rare.
    """
    only = next((name for name, each in ONLY.items() if each is kind), None)
    for seed in (seed for seed in [*range(start, 1080), *range(start)] if only or kind_of(seed) is kind):
        for failure in simulate([seed], only=only).failures:
            if re.search(complaint, failure):
                return seed, failure
    pytest.fail(f"no history failed with {complaint!r}")


def test_without_the_fence_an_effect_is_repeated(monkeypatch):
    append = SqliteBackend.append

    def unfenced(backend, owner, batches, now):
        for batch in batches:
            if batch.records and (run := backend.run(batch.run_id)) and run.owner != owner:
                backend._execute("UPDATE runs SET owner = ?, head = ? WHERE id = ?", owner, batch.after, run.id)
        return append(backend, owner, batches, now)

    monkeypatch.setattr(SqliteBackend, "append", unfenced)
    first_failure("happened twice")


def test_without_the_intent_record_an_effect_is_repeated(monkeypatch):
    record = Attempt.record
    monkeypatch.setattr(
        Attempt, "record", lambda self, key, what: type(what) is records.Call or record(self, key, what)
    )
    first_failure("happened twice")


def test_a_join_that_does_not_wait_gives_another_state(monkeypatch):
    monkeypatch.setattr(scheduler, "_can_reach", lambda *_: False)
    first_failure("the run ended with")


def test_merging_in_order_of_arrival_gives_another_state_and_the_failure_replays(monkeypatch):
    monkeypatch.setattr(scheduler, "in_merge_order", lambda shape, arrivals: list(arrivals))
    seed, failure = first_failure("the run ended with")
    assert failure.endswith(f"python -m tests.simulation.simulate 1 --first {seed} --trace")
    assert simulate([seed]).failures == [failure]


def test_without_the_hold_on_a_failed_run_a_queued_one_buries_its_work(monkeypatch):
    monkeypatch.setattr(execution, "what_holds", lambda *_: None)
    first_failure("started behind the failed run .* despite its unknown_outcome", BusyThreads, start=269)
    first_failure("started behind the failed run .* despite its effects", BusyThreads, start=176)


def test_without_the_return_of_signals_a_cancel_loses_one(monkeypatch):
    monkeypatch.setattr(SqliteBackend, "_take_signals_back", lambda *_: None)
    first_failure("is lost, though no node acted on it", BusyThreads, start=107)


def test_deps_that_are_never_left_are_noticed(monkeypatch):
    monkeypatch.setattr(DepsOfRun, "close", lambda self: asyncio.sleep(0, setattr(self, "must_close", False)))
    first_failure("entered and never left")


def test_deps_that_are_left_too_soon_are_noticed(monkeypatch):
    hold = DepsOfRun._hold

    def leave_at_once(self, opened, done):
        done.set()
        return hold(self, opened, done)

    monkeypatch.setattr(DepsOfRun, "_hold", leave_at_once)
    first_failure("left while a task was using it")


def test_a_delay_or_a_priority_that_is_dropped_is_noticed(monkeypatch):
    monkeypatch.setattr(asynchronous, "not_before", lambda *_: None)
    first_failure("began before its time", BusyThreads)
    monkeypatch.setattr(asynchronous, "checked_priority", lambda priority: -priority)
    first_failure("passed over a run of a higher priority", BusyThreads, start=128)


def test_labels_that_are_dropped_are_noticed(monkeypatch):
    monkeypatch.setattr(asynchronous, "encode_labels", lambda _: None)
    first_failure("was given the labels")


def test_undoing_the_oldest_step_first_is_noticed(monkeypatch):
    effects_left = undoing.effects_left
    monkeypatch.setattr(undoing, "effects_left", lambda *args: effects_left(*args)[::-1])
    first_failure("was undone before .*, which followed it", UndoneRuns)


def test_an_undo_that_leaves_out_the_children_is_noticed(monkeypatch):
    monkeypatch.setattr(undoing, "descendants_of", lambda *_, **options: [])
    first_failure("was undone, and .* still stands", UndoneRuns)


def test_a_parent_that_forgets_what_its_children_undid_undoes_it_twice(monkeypatch):
    descendants_of = undoing.descendants_of

    def forgetful(*args, **options):
        for _, progress in (below := descendants_of(*args, **options)):
            progress.undone.clear()
        return below

    monkeypatch.setattr(undoing, "descendants_of", forgetful)
    first_failure("was undone twice", UndoneRuns)


def test_a_timeout_that_does_not_wait_for_a_slow_replay_pays_again(monkeypatch):
    monkeypatch.setattr(Pacer, "waits_for_replay", lambda *_: False)
    monkeypatch.setattr(Matcher, "_equals_a_recorded_effect", lambda *_: False)
    first_failure("paid by a replay", EqualCalls)


def test_a_retry_that_does_not_know_the_call_it_retries_pays_twice(monkeypatch):
    monkeypatch.setattr(retries, "_follows", lambda *_: False)
    first_failure("a retry loop made the payments", EqualCalls)
