"""Every change of a run's stored state: one method for each, with its invariant beside its SQL.

Where writers run side by side, one rule orders them. A transition that changes a run, or its mail, questions or
listeners, first locks the run's thread and its root's thread, and only then reads what it decides on. So the commit
that releases a run sees its new mail, or the sender sees that the run was released. Likewise a signal finds its
listener, or the listener finds the signal.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from itertools import dropwhile

from ..errors import PerdureError, ThreadBusy, ThreadMoved
from .checksums import (
    mail_checksum,
    with_checksums,
)
from .labels import NO_LABELS
from .mail import ADD_MAIL, Mailing
from .queries import UNFINISHED_OF_THREAD
from .rows import (
    CANCELLED,
    UNFINISHED,
    Appended,
    Batch,
    Claimed,
    Mail,
    QuestionRow,
    Release,
    RunRow,
    Snapshot,
    Status,
    busy,
    checksum,
    fenced,
)

ADD_RUN = f"INSERT INTO runs ({', '.join(RunRow._fields)}, due) VALUES ({'?, ' * len(RunRow._fields)}"
# No thread has this name. Its lock orders deletions, changes of schedules, and claims that are subject to a cap.
FLEET_LOCK = ""
_IS_HELD = "EXISTS (SELECT 1 FROM runs INDEXED BY runs_holding WHERE thread = ? AND holds IS NOT NULL)"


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


_REPLACED = "-replaced"


class Transitions(Mailing):
    """Each transition is called inside `Backend.transact`, and many share one transaction.

    So a transition that refuses (with any `PerdureError` but `StorageError`) must do so before it writes anything.
    """

    def enqueue(self, run: RunRow, request: bytes, owner: str | None = None, passes_delayed: bool = False) -> None:
        """Add a pending run, unless one has its id already. `request` becomes its first mail.

        A background run is `Fenced` unless `owner` has the run that starts it, so none begins after a cancel.
        It is cancelled at once if that owner has yet to act on a request to undo.
        With `passes_delayed`, it goes ahead of the thread's first delayed run, and of all that wait behind that.
        """
        self._lock([run.thread])
        if run.starter_id and self._lock_run(run.starter_id).owner != owner:
            raise fenced(run.starter_id)
        if run.thread != run.id or run.address:
            require_labels(run, self.labels_of(run.thread))
        passed = self._take_out_delayed(run.thread, run.created_at) if passes_delayed else []
        self._add_to_queue(with_checksums(run))
        if run.address:  # it has a key, which may have steered a run, or lost its own, since this id was chosen
            self._execute(
                "DELETE FROM runs WHERE id = ?1 AND (EXISTS (SELECT 1 FROM deletions WHERE run_id = ?1)"
                " OR EXISTS (SELECT 1 FROM steering_keys WHERE id = ?1))",
                run.id,
            )
        for other in passed:
            self._add_to_queue(other)
        # A run that had this id already has its request, or has started, or is on a thread that is not ours to touch.
        self._execute(
            f"{ADD_MAIL} FROM runs WHERE id = ?1 AND +thread = ?6 AND +status = 'pending'"
            " AND NOT EXISTS (SELECT 1 FROM mail WHERE run_id = ?1)",
            *(run.id, "", "request", request, mail_checksum(run.id, "", "request", request), run.thread),
        )
        if undo := self._unread_undo_above(run):
            self.request_undo(run.id, undo.payload, run.created_at)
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

    def hold_thread(self, run_id: str) -> None:
        """Make a failed run hold its thread for an unknown outcome, unless another has started since.

        A queued run that has been claimed, and has no record yet, goes back to the queue.
        """
        run = self._lock_run(run_id)
        if run.status == "failed" and run == self.last_started(run.thread):
            self._execute("UPDATE runs SET holds = 'unknown_outcome' WHERE id = ?", run_id)
            self._execute(
                "UPDATE runs SET status = 'pending', owner = NULL, due = NULL"
                f" WHERE n IN (SELECT n FROM runs {UNFINISHED_OF_THREAD})",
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

    def request_undo(self, run_id: str, payload: bytes, now: float, withdraw: Sequence[QuestionRow] = ()) -> bool:
        """Leave mail that has a run undone, making a failed root due again. False if that run cannot go on.

        `withdraw` has the questions that the undo makes pointless, so that none stays open until the mail is read.
        """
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
        self._request_undo_in_background(run_id, payload, now)
        for question in withdraw:
            self._stop_waiting(question.run_id, now, question.address)
        return True

    def confirm_restore(self, run_id: str | None) -> int:
        """Clear `restored` on a run, or on all, and count them."""
        if run_id is None:
            self._execute("UPDATE schedules SET restored = 0 WHERE restored = 1")
        where, values = ("", ()) if run_id is None else (" AND id = ?", (run_id,))
        return len(self._rows(f"UPDATE runs SET restored = 0 WHERE restored = 1{where} RETURNING 1", *values))

    def _add_to_queue(self, run: RunRow) -> None:
        self._execute(
            f"{ADD_RUN}CASE WHEN NOT EXISTS (SELECT 1 FROM runs {UNFINISHED_OF_THREAD})"
            f" AND NOT {_IS_HELD} THEN ? END) ON CONFLICT (id) DO NOTHING",
            *(*run, run.thread, run.thread, run.wake_at or run.created_at),
        )

    def _take_out_delayed(self, thread: str, now: float) -> list[RunRow]:
        """Remove the rows from a thread's first delayed run on, to add them again: `n` is a run's place in line.

        None of them has begun, so no record refers to its `n`. Its request stays, as mail for its id.
        """
        queue = self._runs(f"{UNFINISHED_OF_THREAD} ORDER BY n", thread)
        taken = list(dropwhile(lambda run: not run.is_delayed(now), queue))
        for run in taken:
            self._execute("DELETE FROM runs WHERE id = ?", run.id)
        return taken

    def _claim(self, run: RunRow, owner: str) -> Claimed | None:
        if run.status in ("pending", "failed"):
            first, last = self.first_unfinished(run.thread), self.last_started(run.thread)
            if run.status == "failed" and ((first and not run.holds) or last != run):
                return None
            if run.status == "pending" and (first != run or (last and last.holds)):
                return None
        elif run.owner not in (None, owner) and not run.parent_id:
            self._depose(run)
        self._execute(
            "UPDATE runs SET owner = ?, status = 'running', wake_at = NULL, error = NULL, holds = NULL,"
            " due = CASE WHEN parent_id IS NULL THEN 0 END WHERE id = ?",
            *(owner, run.id),
        )
        return Claimed(run, self.mail(run.id))

    def depose(self, run_id: str, owner: str) -> None:
        """Refuse any more of this owner's commits to a root run, without taking the run over."""
        if (run := self._lock_run(run_id)).owner == owner:
            self._depose(run)

    def _depose(self, root: RunRow) -> None:
        """Its owner may only seem dead. So the runs that it has in this tree pass to a name that was never alive."""
        replaced = f"{root.owner}".removesuffix(_REPLACED) + _REPLACED
        for run in self.tree(root.id).runs:
            if run.owner == root.owner:
                self._execute("UPDATE runs SET owner = ? WHERE id = ?", replaced, run.id)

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
                f" WHERE n = (SELECT n FROM runs {UNFINISHED_OF_THREAD} ORDER BY n LIMIT 1)"
                f" AND +status = 'pending' AND NOT {_IS_HELD}",
                *(thread, thread),
            )
        if starter_id:
            self._wake_joiners(run_id, now)
        self._notify_workers()

    def _undo_if_requested(self, batch: Batch, mail: Sequence[Mail], now: float) -> None:
        """For a run that ends before its owner has read such a request.

        One that has failed is due again, for whoever will undo it. One that has completed stays as it is, but the
        request goes on to what it has started in the background.
        """
        for request in (each for each in mail if each.kind == "undo"):
            if batch.release and batch.release.status == "failed":
                self.request_undo(batch.run_id, request.payload, now)
            elif batch.release and batch.release.status == "completed":
                self._request_undo_in_background(batch.run_id, request.payload, now)

    def _unread_undo_above(self, run: RunRow) -> Mail | None:
        """A request to undo the run that starts this one in the background, or a parent of that."""
        above = self.run(run.starter_id) if run.starter_id else None
        while above:
            if request := next((mail for mail in self.mail(above.id) if mail.kind == "undo"), None):
                return request
            above = self.run(above.parent_id) if above.parent_id else None
        return None

    def _request_undo_in_background(self, run_id: str, payload: bytes, now: float) -> None:
        for child in self._background_roots(run_id):
            if child.status in UNFINISHED and not any(mail.kind == "undo" for mail in self.mail(child.id)):
                self.request_undo(child.id, payload, now)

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
        following = self.first_unfinished(run.thread) if run.status == "failed" else None
        return run == self.last_started(run.thread) and not (following and following.status == "running")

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
