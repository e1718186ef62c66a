"""Tests of what a failed, cancelled or restored run leaves behind."""

import pytest

from perdure_checkpoint.errors import ThreadBusy
from perdure_checkpoint.storage.backend import Backend
from perdure_checkpoint.storage.checksums import signal_is_intact
from perdure_checkpoint.storage.rows import Holds, Listener, Opening, Release, Returned
from perdure_session.testing.suite import TEXT

from .driver import NOW, Driver, ids


def _fail(engine: Driver, run_id: str, holds: Holds | None) -> None:
    engine.write(run_id, release=Release("failed", holds=holds))


def _send(engine: Driver, *payloads: bytes) -> None:
    for payload in payloads:
        engine.do(engine.backend.signal, "t", "go", payload, NOW)


def _listen(engine: Driver, run_id: str, count: int, *, read: bool = True) -> list[bytes]:
    """The kept signals that so many calls are given."""
    listeners = [Listener(f"1/{n}", ["t"], "go", None) for n in range(count)]
    mail = engine.write(run_id, listeners=listeners, wants_mail=True).mail
    if read:
        engine.write(run_id, delivered=[item.id for item in mail])
    return [item.payload for item in mail]


def _kept(backend: Backend) -> list[bytes]:
    return [signal.payload for signal in backend.signals(0, 100)]


def test_no_queued_run_goes_on_while_a_failed_one_holds_the_thread(backend):
    reasons: tuple[Holds, ...] = ("unknown_outcome", "effects")
    with Driver(backend) as engine:
        for why in reasons:
            engine.open(why)
            engine.enqueue(f"before {why}", why)
            _fail(engine, why, why)
            engine.do(backend.cancel, f"before {why}", NOW)
            engine.enqueue(f"after {why}", why)
            engine.enqueue(f"last {why}", why)
            engine.do(backend.cancel, f"after {why}", NOW)
            assert engine.row(why).holds == why, "why it holds"
            assert (engine.due(), engine.claim_due(), engine.claim(f"last {why}")) == ([], [], None), "the queue"


def test_a_hold_ends_when_its_run_is_claimed_or_cancelled(backend):
    with Driver(backend) as engine:
        for thread in ("resumed", "cancelled"):
            engine.open(thread)
            engine.enqueue(f"after {thread}", thread)
            _fail(engine, thread, "unknown_outcome")
        claimed = engine.claim("resumed", ["failed"])
        holds = claimed and claimed.run.holds, engine.row("resumed").holds
        assert (holds, engine.due()) == (("unknown_outcome", None), []), "the hold before and after a claim"
        engine.release("resumed", "completed")
        engine.do(backend.cancel, "cancelled", NOW)
        assert engine.row("cancelled").holds is None, "a cancelled run's hold"
        assert sorted(engine.due()) == ["after cancelled", "after resumed"], "what is due"


def test_only_an_unknown_outcome_refuses_an_opening(backend):
    with Driver(backend) as engine:
        engine.open("doubt", release=Release("failed", holds="unknown_outcome"))
        engine.open("effects", release=Release("failed", holds="effects"))
        with pytest.raises(ThreadBusy):
            engine.open("refused", "doubt")
        engine.open("next", "effects", release=Release("completed"))
        engine.enqueue("queued", "effects")
        assert (engine.row("effects").holds, engine.due()) == (None, ["queued"]), "a hold that was followed"


def test_a_hold_that_is_found_late_puts_a_claimed_run_back_in_the_queue(backend):
    with Driver(backend) as engine:
        for thread in ("claimed", "followed"):
            engine.open(thread, release=Release("failed"))
            engine.enqueue(f"after {thread}", thread)
            engine.claim(f"after {thread}")
        engine.write("after followed", b"1")
        for thread in ("claimed", "followed"):
            engine.do(backend.hold_thread, thread)
        rows = [engine.row(run_id) for run_id in ("claimed", "after claimed", "followed", "after followed")]
        assert [row.holds for row in rows[::2]] == ["unknown_outcome", None], "the holds"
        owners = [(row.status, row.owner) for row in rows[1::2]]
        assert (owners, engine.due()) == ([("pending", None), ("running", engine.owner)], []), "the later runs"


def test_a_child_holds_its_thread_for_as_long_as_its_parent_needs_it(backend):
    with Driver(backend) as engine:
        for thread in ("abandoned", "cancelled"):
            engine.open(parent := f"{thread} parent")
            engine.open(thread, parent=parent, release=Release("failed", holds="unknown_outcome"))
            engine.enqueue(f"after {thread}", thread)
        assert engine.due() == [], "what is due meanwhile"
        engine.write("abandoned parent", abandoned=["1/abandoned"])
        engine.do(backend.cancel, "cancelled parent", NOW)
        ends = [(row.status, row.holds) for row in map(engine.row, ("abandoned", "cancelled"))]
        assert ends == [("failed", None)] * 2, "the children"
        assert sorted(engine.due()) == ["after abandoned", "after cancelled"], "what is due"


def test_returned_signals_keep_the_order_in_which_they_were_sent(backend):
    with Driver(backend) as engine:
        _send(engine, b"1", b"2", b"3", b"4")
        engine.open("first", "t")
        _listen(engine, "first", 3)
        engine.write("first", spent=["1/1"], returned=[Returned("t", "go", b"2", "1/1")])
        engine.do(backend.cancel, "first", NOW)
        engine.open("next", "t")
        assert _listen(engine, "next", 5) == [b"1", b"2", b"3", b"4"], "what the next run hears"


def test_a_cancel_adds_no_record_once_the_next_run_has_been_claimed(backend):
    with Driver(backend) as engine:
        engine.open("failed", "t", release=Release("failed"))
        engine.enqueue("next", "t")
        engine.claim("next")
        first = engine.batch("next", b"first")
        engine.do(backend.cancel, "failed", NOW)
        engine.commit(first)
        records = [(record.seq, record.body) for record in backend.read("next").records]
        assert records == [(1, b"failed"), (2, b"first")], "the thread's journal"
        assert engine.row("failed").status == "cancelled", "the earlier run's status"


def test_a_failed_child_is_not_claimed_once_its_parent_has_ended(backend):
    with Driver(backend) as engine:
        for parent in ("cancelled", "completed", "running"):
            engine.open(parent)
            engine.open(f"of {parent}", parent=parent, release=Release("failed"))
        engine.do(backend.cancel, "cancelled", NOW)
        engine.release("completed", "completed")
        claims = [bool(engine.claim(f"of {each}", ["failed"])) for each in ("cancelled", "completed", "running")]
        assert claims == [False, False, True], "which are claimed"


def test_a_cancelled_tree_returns_the_signals_that_it_has_not_spent(backend):
    with Driver(backend) as engine:
        _send(engine, b"spent", b"first", b"second", b"kept")
        engine.open("root", "t")
        engine.open("child", parent="root")
        assert _listen(engine, "child", 3) == [b"spent", b"first", b"second"], "what was lent"
        assert _kept(backend) == [b"kept"], "what is kept meanwhile"
        engine.write("child", spent=["1/0"])
        for _ in range(2):
            engine.do(backend.cancel, "root", NOW)
        assert [signal_is_intact(signal) for signal in backend.signals(0, 9)] == [True] * 3, "their checksums"
        engine.open("next", "t")
        assert _listen(engine, "next", 5) == [b"first", b"second", b"kept"], "what the next run hears"


def test_a_signal_that_was_posted_to_a_listener_is_only_lent_too(backend):
    with Driver(backend) as engine:
        for run_id, thread in (("a", "t"), ("b", "u")):
            engine.open(run_id, thread, listeners=[Listener("1/0", ["t"], "go", None)])
        _send(engine, b"1")
        engine.do(backend.cancel, "a", NOW)
        assert (engine.mail("b"), _kept(backend)) == ([("1/0", "signal", b"1")], []), "where it goes next"
        engine.write("b", b"acted", spent=["1/0"])
        engine.do(backend.cancel, "b", NOW)
        assert _kept(backend) == [], "what is kept once it is spent"


def test_a_signal_is_dropped_after_two_failed_runs_have_read_it(backend):
    with Driver(backend) as engine:
        _send(engine, b"bad", b"good")
        heard = []
        for number, read in enumerate((False, False, True, True, True)):
            engine.open(run_id := str(number), "t")
            heard += _listen(engine, run_id, 1, read=read)
            _fail(engine, run_id, None)
        assert heard == [b"bad"] * 4 + [b"good"], "what each run was given"
        assert _kept(backend) == [], "what is kept while the last can be resumed"
        engine.enqueue("queued", "t")
        engine.claim("queued")
        engine.write("queued", b"1", supersedes=backend.last_started("t"))
        assert _kept(backend) == [b"good"], "what is kept once a queued run follows"


def test_a_restore_is_confirmed_for_one_run_or_for_all(backend):
    with Driver(backend) as engine:
        for run_id in "abc":
            engine.enqueue(run_id, restored=1)
        engine.enqueue("new")
        engine.claim("b")
        engine.write("b", b"1", release=Release("waiting"))
        counts = [engine.do(backend.confirm_restore, run_id) for run_id in ("a", "a", "new", "nothing")]
        restored = ids([run for run in backend.runs() if run.restored])
        assert (counts, restored) == ([1, 0, 0, 0], ["c", "b"]), "the counts, and what is still restored"
        counts = [engine.do(backend.confirm_restore, None) for _ in range(2)]
        assert (counts, [run.restored for run in backend.runs()]) == ([2, 0], [0] * 4), "the same, for all"


def test_a_run_keeps_its_stamp(backend):
    with Driver(backend) as engine:
        batch = engine.opening("opened", release=Release("waiting"))
        assert batch.opens
        batch.opens = Opening(batch.opens.run._replace(stamp=TEXT), None)
        tree = engine.commit(batch).tree
        engine.enqueue("queued", stamp="digest:object")
        [due], [claimed] = backend.due(NOW), engine.claim_due()
        engine.write("queued", b"1", signature="2-other", release=Release("failed"))
        engine.open("plain")
        stamps = tree and tree.runs[0].stamp, due.stamp, claimed.run.stamp
        assert stamps == (TEXT, "digest:object", "digest:object"), "the stamps that an owner is given"
        assert [run.stamp for run in backend.runs()] == [None, "digest:object", TEXT], "those that are listed"
