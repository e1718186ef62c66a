"""The transitions that reach a run from outside: answers, signals, steering and other mail.

They follow the rules of `transitions.py`, which builds on them.
"""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import InvalidInput
from .checksums import (
    forwarded_checksum,
    listener_checksum,
    mail_checksum,
    require_listener,
    signal_checksum,
    signal_is_intact,
)
from .filters import Filters
from .labels import NO_LABELS, labels_for
from .queries import LISTENER, SIGNAL
from .rows import (
    JOINED,
    UNFINISHED,
    Batch,
    Listener,
    ListenerRow,
    RunRow,
    Signal,
    Steered,
    no_such_run,
)

ADD_MAIL = "INSERT INTO mail (run_id, address, kind, payload, checksum) SELECT ?1, ?2, ?3, ?4, ?5"
_AFTER_FAILURE = 2  # as a signal's `returned`, where 1 is for any other return


class Mailing(Filters):
    def post(self, run_id: str, address: str, kind: str, payload: bytes, now: float) -> None:
        """Leave mail that settles a call, withdrawing its question, and wake the run and its ancestors."""
        self._lock(runs=[run_id])
        self._stop_waiting(run_id, now, address)
        run = self.run(run_id)
        while run and run.status != "completed":
            self._execute(ADD_MAIL, run.id, address, kind, payload, mail_checksum(run.id, address, kind, payload))
            if run.parent_id is None or run.address is None:
                if run.status == "waiting":
                    self._execute("UPDATE runs SET due = ?1 WHERE id = ?2 AND (due IS NULL OR due > ?1)", now, run.id)
                    self._notify_workers()
                if run.starter_id:
                    self._wake_joiners(run.id, now)
                return
            address, kind, payload = run.address, "wake", b"null"
            run = self.run(run.parent_id)

    def answer(self, question_id: str, payload: bytes, by: str | None, now: float) -> bool:
        """Close an open question and post its answer. False if it was not open, or has expired."""
        self._lock(runs=[run_id for (run_id,) in self._rows("SELECT run_id FROM questions WHERE id = ?", question_id)])
        closed = self._rows(
            "UPDATE questions SET status = 'answered', answer = ?, answered_by = ? WHERE id = ? AND +status = 'open'"
            " AND (expires_at IS NULL OR expires_at > ?) RETURNING run_id, address",
            *(payload, by, question_id, float(now)),
        )
        for run_id, address in closed:
            self.post(run_id, address, "answer", payload, now)
        return bool(closed)

    def signal(self, thread: str, name: str, payload: bytes, now: float, labels: str | None = None) -> str | None:
        """Post a value to the call that has listened longest and return its run's id, or keep it for the next.

        A call only borrows its signal until a batch says that it is `spent`. If the run is cancelled or followed by
        another before that, the signal is returned, unless this is the second failed run to have read it.
        """
        self._lock([thread])
        labels = labels_for(thread, labels, self.labels_of(thread))
        return self._add_signal(thread, name, payload, now, returned=0, labels=labels)

    def steer(
        self, wanted: RunRow, name: str, payload: bytes, bell: bytes, now: float, to: RunRow | None = None
    ) -> Steered | None:
        """In place of the run `wanted`, keep a signal for its thread and post `bell` to the first unfinished run there.

        None if there is no such run, if it is delayed, or if `wanted` exists. One with a key steers only once. With
        `to`, the message is only for that run. If that was read as failed, it becomes due again, unless it has changed
        or been followed since.
        """
        self._lock([wanted.thread])
        if wanted.address and (earlier := self.steered_with(wanted.id)):
            return earlier
        run, failed = self.first_unfinished(wanted.thread), to is not None and to.status == "failed"
        if to and failed:
            last = self.last_started(wanted.thread)
            run = to if not run and last and last._replace(below=to.below) == to else None
        elif to:
            run = same if (same := self.run(to.id)) and same.status in UNFINISHED else None
        if run is None or run.is_delayed(now) or self.run(wanted.id):
            return None
        self._lock(runs=[run.id])
        labels = labels_for(run.thread, wanted.labels, run.labels or NO_LABELS)
        if run.graph != wanted.graph:
            raise InvalidInput(
                f"Thread {run.thread!r} belongs to graph {run.graph!r}. Run {wanted.graph!r} on another."
            )
        if failed:
            self._execute("UPDATE runs SET status = 'running', error = NULL, due = 0 WHERE id = ?", run.id)
            self._notify_workers()
        if wanted.address:
            self._execute("INSERT INTO steering_keys VALUES (?, ?, ?)", wanted.id, run.id, wanted.address)
        self._add_signal(run.thread, name, payload, now, returned=0, labels=labels)
        self.post(run.id, "0/", "record", bell, now)
        return Steered(run.id, self._rows("SELECT coalesce(max(id), 0) FROM records")[0][0])

    def steered_with(self, key_id: str) -> Steered | None:
        rows = self._rows("SELECT run_id, 0, request FROM steering_keys WHERE id = ?", key_id)
        return Steered._make(rows[0]) if rows else None

    def use_key(self, key_id: str, run_id: str) -> bool:
        """Keep a key for as long as a run is kept. False if it has been used before."""
        self._lock_run(run_id)
        add = "INSERT INTO steering_keys VALUES (?, ?, '') ON CONFLICT (id) DO NOTHING RETURNING 1"
        return bool(self._rows(add, key_id, run_id))

    def retract(self, wanted: RunRow, name: str, payload: bytes) -> bool:
        """Take back what `steer` left, unless a run has read it."""
        self._lock([wanted.thread])
        unread = "thread = ? AND name = ? AND payload = ? AND run_id IS NULL"
        if found := self._rows(f"DELETE FROM signals WHERE {unread} RETURNING 1", wanted.thread, name, payload):
            self._execute("DELETE FROM steering_keys WHERE id = ?", wanted.id)
        return bool(found)

    def index_question(self, question_id: str, terms: str) -> None:
        """Give terms to a question that format 1 stored."""
        self._execute("UPDATE questions SET terms = ? WHERE id = ?", terms, question_id)

    @abstractmethod
    def _execute(self, sql: str, *values: Any) -> None: ...

    def _lock(self, threads: Collection[str] = (), runs: Collection[str] = ()) -> None:
        """Hold these threads, and these runs' threads and their roots', until the transaction ends."""

    def _notify_workers(self) -> None:
        """Tell idle workers, after the commit, that a run may have become due."""

    def _wake_joiners(self, run_id: str, now: float) -> None:
        """A background run has been let go or has mail, so the calls that wait for it should look again."""
        self._lock([run_id])
        for joiner in self._rows("SELECT run_id, address FROM listeners WHERE thread = ? AND name = ?", run_id, JOINED):
            self.post(joiner[0], joiner[1], "wake", b"null", now)

    def _listen(self, run_id: str, listener: Listener) -> bool:
        """Give a call a waiting signal and return True, or else store it as a listener."""
        address, threads, name, until = listener
        self._lock(threads)
        early = self._rows(
            "UPDATE signals SET run_id = ?, address = ? WHERE n = (SELECT n FROM signals"
            f" WHERE thread IN ({', '.join('?' * len(threads))}) AND name = ? AND run_id IS NULL"
            f" ORDER BY returned = 0, n LIMIT 1) RETURNING {SIGNAL}",
            *(run_id, address, *threads, name),
        )
        if early:
            signal = Signal._make(early[0])
            self._execute(
                ADD_MAIL, run_id, address, "signal", signal.payload, forwarded_checksum(signal, run_id, address)
            )
            return True
        for thread in threads:
            self._execute(
                "INSERT INTO listeners (run_id, address, thread, name, until, checksum) VALUES (?, ?, ?, ?, ?, ?)",
                *(run_id, address, thread, name, until, listener_checksum(run_id, address, thread, name)),
            )
        return False

    def _stop_waiting(self, run_id: str, now: float, address: str | None = None) -> None:
        where = "run_id = ?" if address is None else "run_id = ? AND address = ?"
        values = (run_id,) if address is None else (run_id, address)
        self._execute(f"UPDATE questions SET status = 'withdrawn' WHERE {where} AND +status = 'open'", *values)
        self._execute(f"DELETE FROM listeners WHERE {where}", *values)
        self._execute(f"DELETE FROM notices WHERE {where} AND kind = 'expired' AND at > ?", *values, float(now))

    def _deliver_signal(self, thread: str, name: str, payload: bytes, now: float) -> tuple[str | None, str | None]:
        """Post a signal to the call that has listened longest, if there is one, and give its run and address."""
        self._lock([thread])
        locked: str | None = None
        while found := self._rows(
            f"SELECT {LISTENER} FROM listeners WHERE thread = ? AND name = ? AND (until IS NULL OR until > ?)"
            " ORDER BY n LIMIT 1",
            *(thread, name, now),
        ):
            listener = require_listener(ListenerRow._make(found[0]))
            if listener.run_id == locked:
                self.post(listener.run_id, listener.address, "signal", payload, now)
                return listener.run_id, listener.address
            # A signal to another of its threads may take this listener first, so lock its run and look again.
            self._lock(runs=[locked := listener.run_id])
        return None, None

    def _add_signal(
        self, thread: str, name: str, payload: bytes, now: float, *, returned: int, labels: str | None = None
    ) -> str | None:
        taker = self._deliver_signal(thread, name, payload, now)
        self._execute(
            "INSERT INTO signals (thread, name, payload, checksum, returned, run_id, address, labels)"
            " VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(thread, name, payload, signal_checksum(thread, name, payload), returned, *taker, labels),
        )
        return taker[0]

    def _return_signal(self, signal: Signal, now: float, *, returned: int) -> str | None:
        """Offer a borrowed signal to the next listener. It keeps its row, and so its place in the order sent."""
        taker = self._deliver_signal(signal.thread, signal.name, signal.payload, now)
        self._execute(
            "UPDATE signals SET returned = ?, run_id = ?, address = ? WHERE n = ?", returned, *taker, signal.n
        )
        return taker[0]

    def _take_signals_back(self, runs: Sequence[RunRow], now: float) -> None:
        back = []
        for run in runs:
            lent = self._borrowed_signals(run.id)
            unread = {mail.address for mail in self.mail(run.id)} if lent else ()
            for signal, address, returned in lent:
                # A signal that makes every run fail must not keep its thread from ever going on.
                has_failed_a_run = run.status == "failed" and address not in unread
                if signal_is_intact(signal) and not (has_failed_a_run and returned == _AFTER_FAILURE):
                    back.append((signal, _AFTER_FAILURE if has_failed_a_run else max(returned, 1)))
                else:
                    self._execute("DELETE FROM signals WHERE n = ?", signal.n)
        for signal, returned in sorted(back):
            self._return_signal(signal, now, returned=returned)

    def _settle_signals(self, batch: Batch, now: float) -> bool:
        """Drop the signals that a batch has spent, and pass on those that it returns. True if a call took one."""
        lent = {loan[1]: loan for loan in self._borrowed_signals(batch.run_id)} if batch.returned else {}
        back = {each.address: lent[each.address] for each in batch.returned if each.address in lent}
        for address in batch.spent:
            if address not in back:
                self._execute("DELETE FROM signals WHERE run_id = ? AND address = ?", batch.run_id, address)
        takers = [self._return_signal(signal, now, returned=max(was, 1)) for signal, _, was in sorted(back.values())]
        takers += [self._add_signal(*each[:3], now, returned=1) for each in batch.returned if each.address not in back]
        return any(takers)

    def _borrowed_signals(self, run_id: str) -> list[tuple[Signal, str, int]]:
        """The signals that a run has borrowed, each with the address of its call and its `returned`."""
        rows = self._rows(f"SELECT address, returned, {SIGNAL} FROM signals WHERE run_id = ?", run_id)
        return [(Signal._make(signal), address, returned) for address, returned, *signal in rows]

    def _lock_run(self, run_id: str) -> RunRow:
        self._lock(runs=[run_id])
        if run := self.run(run_id):
            return run
        raise no_such_run(run_id)
