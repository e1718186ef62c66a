"""Every change of a run's stored state: one method for each, with its invariant beside its SQL.

Where writers run side by side, one rule orders them. A transition that changes a run, or its mail, questions or
listeners, first locks the run's thread and its root's thread, and only then reads what it decides on. So the commit
that releases a run sees its new mail, or the sender sees that the run was released. Likewise a signal finds its
listener, or the listener finds the signal.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import InvalidInput, NotFound, PerdureError, ThreadBusy, ThreadMoved
from .checksums import (
    forwarded_checksum,
    listener_checksum,
    mail_checksum,
    require_listener,
    signal_checksum,
    signal_is_intact,
    with_checksums,
)
from .filters import Filters
from .labels import NO_LABELS, labels_for
from .queries import LISTENER, SIGNAL
from .rows import (
    CANCELLED,
    JOINED,
    UNFINISHED,
    Appended,
    Batch,
    Claimed,
    Listener,
    ListenerRow,
    Mail,
    Release,
    RunRow,
    Signal,
    Snapshot,
    Status,
    Steered,
    busy,
    checksum,
    fenced,
    no_such_run,
)

ADD_RUN = f"INSERT INTO runs ({', '.join(RunRow._fields)}, due) VALUES ({'?, ' * len(RunRow._fields)}"
_ADD_MAIL = "INSERT INTO mail (run_id, address, kind, payload, checksum) SELECT ?1, ?2, ?3, ?4, ?5"
_UNFINISHED = "INDEXED BY runs_unfinished WHERE thread = ? AND status IN ('pending', 'running', 'waiting')"
_ADD_DELETION = "INSERT INTO deletions SELECT (SELECT coalesce(max(n), 0) + 1 FROM deletions),"
# No thread has this name. Its lock orders deletions, changes of schedules, and claims that are subject to a cap.
FLEET_LOCK = ""
_AFTER_FAILURE = 2  # as a signal's `returned`, where 1 is for any other return
_IS_HELD = "EXISTS (SELECT 1 FROM runs INDEXED BY runs_holding WHERE thread = ? AND holds IS NOT NULL)"
_OF_RUN = "run = (SELECT n FROM runs WHERE id = ?)"


def require_labels(run: RunRow, existing: str | None) -> None:
    """The thread may have got its labels since the caller looked. It then looks again, and explains."""
    if existing is not None and existing != (run.labels or NO_LABELS):
        raise ThreadMoved


def require_can_open(run: RunRow, unfinished: RunRow | None, last: RunRow | None, follows: RunRow | None) -> None:
    is_held = last and last.holds == "unknown_outcome" and not _are_siblings_in_task(run, last)
    if in_the_way := last if is_held else unfinished:
        raise busy(in_the_way, for_child=run.parent_id is not None)
    if (last and last.digest) != (follows and follows.digest):
        raise ThreadMoved


def _are_siblings_in_task(run: RunRow, other: RunRow) -> bool:
    """Whether one task started both. A node that catches its child's failure may start another on that thread."""
    task, other_task = ((each.parent_id, (each.address or "").partition("/")[0]) for each in (run, other))
    return run.parent_id is not None and task == other_task


def due_after(release: Release, now: float, *, has_mail: bool) -> float | None:
    """When a released root run is next due. None if only an outside event can make it so."""
    return {"pending": release.wake_at or now, "running": 0, "waiting": now if has_mail else release.wake_at}.get(
        release.status
    )


class Transitions(Filters):
    """Each transition is called inside `Backend.transact`, and many share one transaction.

    So a transition that refuses (with any `PerdureError` but `StorageError`) must do so before it writes anything.
    """

    def enqueue(self, run: RunRow, request: bytes, owner: str | None = None) -> None:
        """Add a pending run, unless one has its id already. `request` becomes its first mail.

        A background run is `Fenced` unless `owner` has the run that starts it, so none begins after a cancel.
        """
        self._lock([run.thread])
        if run.starter_id and self._lock_run(run.starter_id).owner != owner:
            raise fenced(run.starter_id)
        if run.thread != run.id or run.address:
            require_labels(run, self.labels_of(run.thread))
        self._execute(
            f"{ADD_RUN}CASE WHEN NOT EXISTS (SELECT 1 FROM runs {_UNFINISHED})"
            f" AND NOT {_IS_HELD} THEN ? END) ON CONFLICT (id) DO NOTHING",
            *(*with_checksums(run), run.thread, run.thread, run.wake_at or run.created_at),
        )
        if run.address:  # it has a key, which may have steered a run, or lost its own, since this id was chosen
            self._execute(
                "DELETE FROM runs WHERE id = ?1 AND (EXISTS (SELECT 1 FROM deletions WHERE run_id = ?1)"
                " OR EXISTS (SELECT 1 FROM steering_keys WHERE id = ?1))",
                run.id,
            )
        # A run that had this id already has its request, or has started, or is on a thread that is not ours to touch.
        self._execute(
            f"{_ADD_MAIL} FROM runs WHERE id = ?1 AND +thread = ?6 AND +status = 'pending'"
            " AND NOT EXISTS (SELECT 1 FROM mail WHERE run_id = ?1)",
            *(run.id, "", "request", request, mail_checksum(run.id, "", "request", request), run.thread),
        )
        self._notify_workers()

    def claim(self, run_id: str, owner: str, statuses: Collection[Status]) -> Claimed | None:
        """Own a run if it has one of these statuses and is next on its thread. `ThreadBusy` if a live owner has it.

        A failed run can be claimed until another run follows it. While it `holds` its thread, no queued run can be.
        Nor can a child whose parent has completed or was cancelled.
        """
        run = self._lock_run(run_id)
        if run.owner != owner and self.is_alive(run.owner):
            raise ThreadBusy(f"Run {run_id} is executing in another process. Wait for it, or cancel it.")
        parent = self.run(run.parent_id) if run.parent_id else None
        if run.status not in statuses or (parent and parent.status in ("completed", "cancelled")):
            return None
        if parent and not self.is_alive(owner):  # nothing would ever let the child go again
            raise fenced(parent.id)
        return self._claim(run, owner)

    def claim_due(
        self,
        owner: str,
        now: float,
        graphs: Mapping[str, int],
        skip: Collection[str],
        limit: int,
        among: Sequence[str] | None = None,
    ) -> list[Claimed]:
        """Own some of the runs that `due` would return. Those that another worker is claiming are passed over."""
        due = self.due(now, graphs=graphs, skip=skip, among=among, limit=limit)
        return [claimed for run in due if (claimed := self._claim(run, owner))]

    @abstractmethod
    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[Appended | PerdureError]:
        """Write batches of different runs, and return for each its outcome or its refusal.

        A batch is `Fenced` unless `owner` has its run, or the parent of the run that it opens. An opening meets
        `ThreadBusy` if the thread has an unfinished run or one with an unknown outcome, and `ThreadMoved` if another
        has come and gone. A child with an unknown outcome does not keep out another child of the same task.
        """

    def post(self, run_id: str, address: str, kind: str, payload: bytes, now: float) -> None:
        """Leave mail that settles a call, withdrawing its question, and wake the run and its ancestors."""
        self._lock(runs=[run_id])
        self._stop_waiting(run_id, now, address)
        run = self.run(run_id)
        while run and run.status != "completed":
            self._execute(_ADD_MAIL, run.id, address, kind, payload, mail_checksum(run.id, address, kind, payload))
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

    def steer(self, wanted: RunRow, name: str, payload: bytes, bell: bytes, now: float) -> Steered | None:
        """In place of the run `wanted`, keep a signal for its thread and post `bell` to the unfinished run there.

        None if there is no such run, or if `wanted` exists. One with a key steers only once.
        """
        self._lock([wanted.thread])
        if wanted.address and (earlier := self.steered_with(wanted.id)):
            return earlier
        if (run := self._first_unfinished(wanted.thread)) is None or self.run(wanted.id):
            return None
        self._lock(runs=[run.id])
        labels = labels_for(run.thread, wanted.labels, run.labels or NO_LABELS)
        if run.graph != wanted.graph:
            raise InvalidInput(
                f"Thread {run.thread!r} belongs to graph {run.graph!r}. Run {wanted.graph!r} on another."
            )
        if wanted.address:
            self._execute("INSERT INTO steering_keys VALUES (?, ?, ?)", wanted.id, run.id, wanted.address)
        self._add_signal(run.thread, name, payload, now, returned=0, labels=labels)
        self.post(run.id, "0/", "record", bell, now)
        return Steered(run.id, self._rows("SELECT coalesce(max(id), 0) FROM records")[0][0])

    def steered_with(self, key_id: str) -> Steered | None:
        rows = self._rows("SELECT run_id, 0, request FROM steering_keys WHERE id = ?", key_id)
        return Steered._make(rows[0]) if rows else None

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

    def hold_thread(self, run_id: str) -> None:
        """Make a failed run hold its thread for an unknown outcome, unless another has started since.

        A queued run that has been claimed, and has no record yet, goes back to the queue.
        """
        run = self._lock_run(run_id)
        if run.status == "failed" and run == self.last_started(run.thread):
            self._execute("UPDATE runs SET holds = 'unknown_outcome' WHERE id = ?", run_id)
            self._execute(
                "UPDATE runs SET status = 'pending', owner = NULL, due = NULL"
                f" WHERE n IN (SELECT n FROM runs {_UNFINISHED})",
                run.thread,
            )

    def cancel(self, run_id: str, now: float) -> None:
        """End a run and its unfinished descendants for good, fencing out their owner.

        Each gets the record `CANCELLED`, unless it has not started, or a later run on its thread has been claimed.
        A failed descendant stays failed and loses its hold, as it does when its call is abandoned or its root followed.
        The runs that it started in the background are cancelled even if it has completed.
        """
        run = self._lock_run(run_id)
        if run.status in ("completed", "cancelled"):
            self._cancel_background(run_id, now)
            return
        self._cancel_tree(run_id, now, with_root=True)
        if run.parent_id and run.address:
            self.post(run.parent_id, run.address, "wake", b"null", now)

    def request_undo(self, run_id: str, payload: bytes, now: float) -> bool:
        """Leave mail that has a run undone, making a failed root due again. False if that run cannot go on."""
        run = self._lock_run(run_id)
        if run.status == "pending":
            self.cancel(run_id, now)
            return True
        if run.status == "failed" and run.head and not run.parent_id and self._claim(run, ""):
            self._release(run_id, Release("running"), now, has_mail=True)
        elif run.status not in UNFINISHED:
            return False
        if not any(mail.kind == "undo" for mail in self.mail(run_id)):
            self.post(run_id, "0/", "undo", payload, now)
        for child in self._background_roots(run_id):
            if child.status in UNFINISHED and not any(mail.kind == "undo" for mail in self.mail(child.id)):
                self.request_undo(child.id, payload, now)
        return True

    def confirm_restore(self, run_id: str | None) -> int:
        """Clear `restored` on a run, or on all, and count them."""
        if run_id is None:
            self._execute("UPDATE schedules SET restored = 0 WHERE restored = 1")
        where, values = ("", ()) if run_id is None else (" AND id = ?", (run_id,))
        return len(self._rows(f"UPDATE runs SET restored = 0 WHERE restored = 1{where} RETURNING 1", *values))

    def prune(self, thread: str, base: Snapshot) -> None:
        """Replace a thread's records up to `base.seq` by that snapshot."""
        self._lock([thread])
        ours = "run IN (SELECT n FROM runs WHERE thread = ?)"
        # There is none if another process has pruned as far already.
        for (run_id,) in self._rows(
            "SELECT runs.id FROM runs JOIN records ON run = n WHERE thread = ? AND seq = ?", thread, base.seq
        ):
            self._execute("DELETE FROM snapshots WHERE thread = ? AND seq <= ?", thread, base.seq)
            self._add_snapshot(run_id, base)
            self._delete_records(f"{ours} AND seq <= ?", thread, base.seq)

    def delete(self, thread: str, up_to: int) -> int | None:
        """Remove a thread's runs and their descendants' threads, and count the runs. `ThreadBusy` if any is needed.

        If they have a record past the offset `up_to`, remove nothing and return None.
        """
        threads, included, runs, kept_children = [thread], {thread}, list[RunRow](), list[RunRow]()
        self._lock([FLEET_LOCK])
        for name in threads:
            self._lock([name])
            members = self.runs(thread=name)
            self._lock(runs=[run.id for run in members])
            runs += members
            for child in (child for run in members for child in self.tree(run.id).everyone[1:]):
                # A thread that the user named may hold other runs too, and is theirs to delete.
                if child.thread == child.id and child.thread not in included:
                    included.add(child.thread)
                    threads.append(child.thread)
                elif child.thread not in included:
                    kept_children.append(child)
        if not runs and not self._rows("SELECT 1 FROM signals WHERE thread = ? LIMIT 1", thread):
            raise NotFound(f"There is no thread {thread!r} in this workspace. `perdure runs` lists them.")
        for run in runs:
            starter = self.run(run.starter_id) if run.starter_id else None  # which may yet join it
            for root in (self.run(each.root_id) or each for each in filter(None, (run, starter))):
                if root.status in UNFINISHED or (root.status == "failed" and root.thread not in included):
                    raise ThreadBusy(
                        f"The {root.status} run {root.id} needs thread {run.thread!r}. Cancel that run first."
                    )
        for child in kept_children:
            if child.status in UNFINISHED:  # under a failed parent, and nothing else could ever continue it
                raise ThreadBusy(
                    f"The {child.status} run {child.id} on thread {child.thread!r} needs its parent, which would be "
                    f"deleted with thread {thread!r}. Cancel run {child.root_id} first."
                )
        if any(self._rows(f"SELECT 1 FROM records WHERE {_OF_RUN} AND id > ? LIMIT 1", run.id, up_to) for run in runs):
            return None
        for run in runs:
            self._delete_records(_OF_RUN, run.id)
            for table in ("questions", "mail", "listeners", "notices", "steering_keys"):
                self._execute(f"DELETE FROM {table} WHERE run_id = ?", run.id)
            self._execute(
                f"{_ADD_DELETION} id, parent_id, graph, created_at, head, usage FROM runs WHERE id = ?", run.id
            )
        if not runs:
            self._execute(f"{_ADD_DELETION} '', NULL, '', 0, 0, ''")
        for name in threads:
            self._delete_thread(name)
        return len(runs)

    @abstractmethod
    def _execute(self, sql: str, *values: Any) -> None: ...

    def _lock(self, threads: Collection[str] = (), runs: Collection[str] = ()) -> None:
        """Hold these threads, and these runs' threads and their roots', until the transaction ends."""

    def _notify_workers(self) -> None:
        """Tell idle workers, after the commit, that a run may have become due."""

    def _claim(self, run: RunRow, owner: str) -> Claimed | None:
        if run.status in ("pending", "failed"):
            first, last = self._first_unfinished(run.thread), self.last_started(run.thread)
            if run.status == "failed" and ((first and not run.holds) or last != run):
                return None
            if run.status == "pending":
                if first != run or (last and last.holds):
                    return None
                self._supersede(last, run.created_at)
        elif run.owner not in (None, owner) and not run.parent_id:
            # The last owner may only seem dead. Under a name that was never alive, its children are fenced too.
            for child in self.tree(run.id).runs[1:]:
                if child.owner == run.owner:
                    self._execute("UPDATE runs SET owner = ? WHERE id = ?", f"{run.owner}-replaced", child.id)
        self._execute(
            "UPDATE runs SET owner = ?, status = 'running', wake_at = NULL, error = NULL, holds = NULL,"
            " due = CASE WHEN parent_id IS NULL THEN 0 END WHERE id = ?",
            *(owner, run.id),
        )
        return Claimed(run, self.mail(run.id))

    def _release(self, run_id: str, release: Release, now: float, *, has_mail: bool) -> None:
        [(thread, starter_id)] = self._rows(
            "UPDATE runs SET owner = NULL, status = ?, wake_at = ?, error = ?, holds = ?,"
            " due = CASE WHEN parent_id IS NULL THEN CAST(? AS DOUBLE PRECISION) END WHERE id = ?"
            " RETURNING thread, starter_id",
            *(*release, due_after(release, now, has_mail=has_mail), run_id),
        )
        if release.status == "completed" and has_mail:
            self._execute("DELETE FROM mail WHERE run_id = ?", run_id)
        if release.status not in UNFINISHED:
            self._execute(
                f"UPDATE runs SET due = coalesce(wake_at, created_at)"
                f" WHERE n = (SELECT n FROM runs {_UNFINISHED} ORDER BY n LIMIT 1)"
                f" AND +status = 'pending' AND NOT {_IS_HELD}",
                *(thread, thread),
            )
        if starter_id:
            self._wake_joiners(run_id, now)
        self._notify_workers()

    def _undo_if_requested(self, batch: Batch, mail: Sequence[Mail], now: float) -> None:
        """A run that fails before its owner has read such a request is due again, for whoever will undo it."""
        if batch.release and batch.release.status == "failed":
            for request in (each for each in mail if each.kind == "undo"):
                self.request_undo(batch.run_id, request.payload, now)

    def _wake_joiners(self, run_id: str, now: float) -> None:
        """A background run has been let go or has mail, so the calls that wait for it should look again."""
        self._lock([run_id])
        for joiner in self._rows("SELECT run_id, address FROM listeners WHERE thread = ? AND name = ?", run_id, JOINED):
            self.post(joiner[0], joiner[1], "wake", b"null", now)

    def _background_roots(self, run_id: str) -> list[RunRow]:
        """Those below a run, at any depth. They are locked, so they start no others."""
        locked = set[str]()
        while True:
            roots = [run for run in self.tree(run_id).background if run.starter_id]
            if not (new := {run.thread for run in roots} - locked):
                return roots
            self._lock(new)
            locked |= new

    def _cancel_background(self, run_id: str, now: float) -> None:
        for run in self._background_roots(run_id):
            if run.status not in ("completed", "cancelled"):
                self._end_tree(run.id, now, with_root=True)

    def _change_waits(self, batch: Batch, now: float) -> bool:
        """Apply a batch's signals, listeners and abandoned calls. True if that delivered a signal as mail."""
        delivered = bool(batch.spent or batch.returned) and self._settle_signals(batch, now)
        for listener in batch.listeners:
            delivered |= self._listen(batch.run_id, listener)
        for address in batch.abandoned:
            self._abandon(batch.run_id, address, now)
        if batch.release and batch.release.status == "cancelled":  # after an undo
            self._take_signals_back(self.tree(batch.run_id).runs[:1], now)
        return delivered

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
                _ADD_MAIL, run_id, address, "signal", signal.payload, forwarded_checksum(signal, run_id, address)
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

    def _abandon(self, run_id: str, address: str, now: float) -> None:
        self._stop_waiting(run_id, now, address)
        for child in self._runs("WHERE parent_id = ? AND address = ?", run_id, address):
            self._cancel_tree(child.id, now, with_root=child.status in UNFINISHED)

    def _supersede(self, previous: RunRow | None, now: float) -> None:
        """The next run is starting, so a failed one can no longer be resumed. Cancel what it was waiting for."""
        if previous and previous.status == "failed":
            self._lock(runs=[previous.id])
            self._cancel_tree(previous.id, now, with_root=False)

    def _cancel_tree(self, run_id: str, now: float, *, with_root: bool) -> None:
        self._end_tree(run_id, now, with_root=with_root)
        if with_root:
            self._cancel_background(run_id, now)

    def _end_tree(self, run_id: str, now: float, *, with_root: bool) -> None:
        members = self.tree(run_id).runs
        self._lock([run.thread for run in members])
        for run in reversed(members):
            self._stop_waiting(run.id, now)
            if not (with_root if run.id == run_id else run.status in UNFINISHED):
                if run.holds:
                    self._release(run.id, Release("failed", error=run.error), now, has_mail=False)
                continue
            if self._can_append_to(run):
                end = (run.head + 1, now, checksum(run.digest, CANCELLED))
                self._execute("UPDATE runs SET head = ?, updated_at = ?, digest = ? WHERE id = ?", *end, run.id)
                self._execute(
                    "INSERT INTO records (seq, at, digest, body, run) SELECT ?, ?, ?, ?, n FROM runs WHERE id = ?",
                    *(*end, CANCELLED, run.id),
                )
            self._release(run.id, Release("cancelled", error=run.error), now, has_mail=False)
        self._take_signals_back([run for run in members if run.status != "completed"], now)

    def _can_append_to(self, run: RunRow) -> bool:
        """Whether a record may be added to a run. A queued run builds on the last record from when it is claimed."""
        following = self._first_unfinished(run.thread) if run.status == "failed" else None
        return run == self.last_started(run.thread) and not (following and following.status == "running")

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

    def _add_snapshot(self, run_id: str, snapshot: Snapshot) -> None:
        self._execute(
            "DELETE FROM snapshots WHERE thread = (SELECT thread FROM runs WHERE id = ?) AND seq = ?",
            *(run_id, snapshot.seq),
        )
        self._execute(
            "INSERT INTO snapshots (thread, run, record, seq, digest, body, checksum, base) SELECT thread, n,"
            " (SELECT id FROM records WHERE run = n AND seq = ?2 ORDER BY id DESC LIMIT 1), ?2, ?3, ?4, ?5, ?6"
            " FROM runs WHERE id = ?1",
            *(run_id, *snapshot),
        )

    def _delete_records(self, where: str, *values: Any) -> None:
        self._execute(f"DELETE FROM records WHERE {where}", *values)

    def _delete_thread(self, thread: str) -> None:
        for table in ("runs", "snapshots", "signals"):
            self._execute(f"DELETE FROM {table} WHERE thread = ?", thread)

    def _first_unfinished(self, thread: str) -> RunRow | None:
        return next(iter(self._runs(f"{_UNFINISHED} ORDER BY n LIMIT 1", thread)), None)

    def _lock_run(self, run_id: str) -> RunRow:
        self._lock(runs=[run_id])
        if run := self.run(run_id):
            return run
        raise no_such_run(run_id)
