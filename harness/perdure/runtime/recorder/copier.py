"""Copies a journal into history. Any number of processes may do so at once, since cursors move with their rows.

run:ID       how far that run has been copied. These alone decide what is new.
journal      a hint: the last record before which all has been copied
written_in   in PostgreSQL, the tables in which that hint was written, since `copy` brings one from elsewhere
newest       a hint: the last run that was looked for in history, since a queued or pruned one has no records
old_runs     there are runs that format 1 copied, whose spends and questions are yet to be read
dropped      a hint: how far the journal's list of queued runs that ended with no record has been read
pending:ID   a queued run, which may end without ever having a record
stuck:ID     a run whose records could not all be read, or whose rows the database refused
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from perdure_checkpoint.codec import from_payload
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.journal import Position, is_intact
from perdure_checkpoint.storage import UNFINISHED, Backend, RecordRow, RunRow
from perdure_session.mirror import Entry, Mirror

from .entries import Cursor, moment
from .eraser import Eraser
from .hint import DELETED, HINT, deletions_after, hint_for, journal_has
from .summaries import RunState, parent_of, write_run

log = logging.getLogger("perdure")

_PAGE, _LONGEST_PAGE, _PART_BYTES = 1000, 16_000, 4 * 1024 * 1024
_AT_REST = ("pending", "waiting", "completed", "failed", "cancelled")
_LONGEST_TRANSACTION = 0.25  # seconds, after which other writers get a turn


class Copier:
    def __init__(self, backend: Backend, history: Mirror, clock: Callable[[], float], warned: set[str]) -> None:
        self.history, self.eraser = history, Eraser(backend, history)
        self._backend, self._clock, self._warned = backend, clock, warned
        self._checked = False
        self._tables = history.identity()
        self._stuck: set[str] = set()
        self._part = _PAGE  # how many records to read at once
        # The state of the transaction that is under way. Cursors are read and written many to a statement.
        self._cursors: dict[str, Any] = {}
        self._rows: dict[str, RunRow] = {}
        self._with_rows: set[str] = set()
        self._newest_on: dict[str, str] = {}  # of each thread, the run that probably came last
        self._is_careful = False
        self._moved: dict[str, Any] = {}
        self._children: dict[str, list[str]] = defaultdict(list)

    def offset(self) -> int:
        """The offset up to which history has this journal on disk."""
        return self._offset_of(self.history.cursor(HINT))

    def _offset_of(self, hint: list[Any] | None) -> int:
        return hint[0] if hint and (self._checked or journal_has(self._backend, hint)) else 0

    def catch_up(self, must_stop: Callable[[], bool] = bool) -> None:
        """Copy all that has been committed.

        Once it `must_stop`, it finishes its page of records, and leaves any others to the next pass.
        """
        if not self._checked:
            self.eraser.follow_journal()
            self._upgrade_old_runs()
            self._check_journal()
        known = self.history.cursors([DELETED, HINT, "newest", "dropped"])
        if deletions_after(self._backend, known[DELETED]):
            self.eraser.follow_journal()
        arrived, has_newest = self._runs_after(known["newest"])
        if not self._follow(self._offset_of(known[HINT]), arrived, must_stop):
            return
        dropped, mark = self._backend.dropped_after(known["dropped"])
        if dropped is None or (known["newest"] and not has_newest):  # it may be another journal
            still = {row.id for row in self._backend.runs(statuses=["pending"])}
            dropped = [run_id for run_id in self.history.cursors_under("pending:") if run_id not in still]
        if dropped or mark != known["dropped"]:
            self._recopy_all(dropped, {"dropped": mark}, must_stop)

    def _follow(self, offset: int, arrived: Sequence[str], must_stop: Callable[[], bool]) -> bool:
        """Copy the records after an offset, and the new runs that have none. False if it had to stop first."""
        unseen, newest = dict.fromkeys(arrived), {"newest": arrived[-1]} if arrived else {}
        while True:
            records, is_last = self._read_page(offset, must_stop)
            for run_id in {record.run_id for record in records}:
                unseen.pop(run_id, None)
            if records and is_last and not unseen:  # as is usual, so one transaction is enough for the whole pass
                self._copy_page(records, newest)
                return True
            if records:
                self._copy_page(records, {})
            if is_last:
                break
            if must_stop():
                return False
            offset = self.offset()  # which another process may have moved further
        if arrived:
            self._recopy_all(self._unknown([*unseen]), newest, must_stop)
        return True

    def _read_page(self, after: int, must_stop: Callable[[], bool]) -> tuple[list[RecordRow], bool]:
        """The next records, and whether they are the last.

        Runs that execute side by side are each written once a page, so pages are as long as memory allows. Only reading
        shows how large records are, so a page is read in parts, each sized by the one before.
        """
        page, weight = list[RecordRow](), 0
        while True:
            page += (part := self._backend.follow(after, limit := self._part))
            if not part:
                return page, True
            weight += (added := sum(len(record.body or b"") for record in part) + 1)
            self._part = max(10, min(len(part) * _PART_BYTES // added, 4 * limit, _LONGEST_PAGE))
            if len(part) < limit or weight >= _PART_BYTES or len(page) >= _LONGEST_PAGE or must_stop():
                return page, len(part) < limit
            after = part[-1].offset

    def rebuild(self) -> int:
        """Compare every run with its records, add what history lacks, and count the runs."""
        self._stuck.clear()
        self._warned.clear()
        self._upgrade_old_runs()
        runs, _ = self._runs_after(None)
        self._recopy_all(runs)
        self.catch_up()
        return len(runs)

    def _upgrade_old_runs(self) -> None:
        """Add the spends and questions of the runs that format 1 copied. A run that lacks records keeps its figures."""
        if self.history.cursor("old_runs"):
            self._copy_in_batches(self._runs_after(None)[0], self._upgrade, {"old_runs": None})

    def _upgrade(self, run_id: str) -> None:
        """Unlike copying the run again, this brings back nothing that retention has removed."""
        row, old = self._rows.get(run_id), self._run_cursor(run_id)
        if not row or not old or "speaker" in self._cursors[f"run:{run_id}"]:  # which format 1's cursors lack
            return
        records = [record for record in self._records(row) if record.seq <= old.seq]
        if cursor := self._start_of(row, records[0].seq - 1) if records else self._pruned(row):
            entries = cursor.advance(records)
            if (cursor.seq, cursor.digest) == (old.seq, old.digest) and self.history.has_session(run_id):
                self.history.add_to_old_run(run_id, entries)
            old.speaker = cursor.speaker
        self._set_run_cursor(run_id, old)

    def _check_journal(self) -> None:
        """Find out whether this is the journal that history was copied from, or an older copy of it, or another."""
        # Where one database has both, a hint that was written there is true even if its record has been deleted.
        is_own = self._tables and self._tables == self.history.cursor("written_in")
        if not is_own and (hint := self.history.cursor(HINT)) and not journal_has(self._backend, hint):
            known = self.history.cursors_under("run:")
            unfinished = [run_id for run_id, cursor in known.items() if cursor["status"] in UNFINISHED]
            self._recopy_all(
                [run_id for run_id in unfinished if not self._backend.run(run_id)], {HINT: None, "newest": None}
            )
        if stuck := self.history.cursors_under("stuck:"):
            self._recopy_all(sorted(stuck, key=lambda run_id: stuck[run_id]))
        self._checked = True

    def _runs_after(self, known: str | None) -> tuple[list[str], bool]:
        """The ids of the runs that were added since one, oldest first, and whether the journal has that one."""
        found: list[str] = []
        while True:
            page = self._backend.runs(before=found[-1] if found else None, limit=min(1 + 15 * len(found), _PAGE))
            if not page:
                if not found or self._backend.run(found[-1]):
                    return found[::-1], False
                found.pop()  # it was deleted meanwhile, and so marks no place to go on from
            for row in page:
                if row.id == known:
                    return found[::-1], True
                found.append(row.id)

    def _unknown(self, runs: Sequence[str]) -> Iterator[str]:
        for start in range(0, len(runs), _PAGE):
            cursors = self.history.cursors([f"run:{run_id}" for run_id in runs[start : start + _PAGE]])
            yield from (name.removeprefix("run:") for name, cursor in cursors.items() if cursor is None)

    def _copy_page(self, records: Sequence[RecordRow], hints: Mapping[str, Any]) -> None:
        by_run: dict[str, list[RecordRow]] = defaultdict(list)
        for record in records:
            by_run[record.run_id].append(record)
        continuing = {run_id for run_id, own in by_run.items() if own[0].seq > 1}
        hints = {HINT: hint_for(records[-1]), **hints}
        self._copy_in_batches(by_run, lambda run_id: self._copy(run_id, by_run[run_id]), hints, continuing)

    def _recopy_all(
        self, runs: Iterable[str], hints: Mapping[str, Any] | None = None, must_stop: Callable[[], bool] = bool
    ) -> None:
        def recopy(run_id: str) -> None:
            row, cursor = self._rows.get(run_id), self._run_cursor(run_id)
            if row and not row.head and not (cursor and cursor.seq):  # a queued run has nothing more to read
                self._copy_whole(row)
            else:
                self._recopy(run_id)

        self._copy_in_batches(runs, recopy, hints or {}, must_stop=must_stop)

    def _copy_in_batches(
        self,
        runs: Iterable[str],
        copy: Callable[[str], None],
        hints: Mapping[str, Any],
        continuing: Collection[str] = (),
        must_stop: Callable[[], bool] = bool,
    ) -> None:
        """Copy runs in order, in transactions short enough to let other writers in. The last also sets `hints`."""
        left, self._is_careful = deque(runs), False
        while True:
            batch, stuck, done = list(islice(left, _PAGE)), set(self._stuck), 0
            try:
                with self.history.batch():
                    self._look_up(batch, continuing)
                    deadline = time.monotonic() + _LONGEST_TRANSACTION
                    for run_id in batch:
                        if run_id not in self._stuck:
                            copy(run_id)
                        done += 1
                        if time.monotonic() > deadline:
                            break
                    self._finish_batch(hints if done == len(left) else {})
            except Exception as error:
                self._stuck = stuck  # since the cursors that name the others were rolled back
                if self._is_careful or not isinstance(error, InvalidInput):
                    raise
                self._is_careful = True  # to find out whose row was refused
                continue
            for _ in range(done):
                left.popleft()
            if not left or must_stop():
                return
            time.sleep(0.005)

    def _look_up(self, batch: Sequence[str], continuing: Collection[str]) -> None:
        """Read at once what copying these runs will need. Those that are `continuing` may follow an earlier run."""
        self._moved, self._children = {}, defaultdict(list)
        # Read under history's lock, so that a run which another process has just deleted is not written again.
        self._rows = self._backend.runs_by_id(batch)
        rows = self._rows.values()
        self._newest_on = self.history.newest_sessions({row.thread for row in rows if row.id in continuing})
        related = {*batch, *filter(None, map(parent_of, rows))}
        names = [f"run:{run_id}" for run_id in {*related, *self._newest_on.values()}]
        self._cursors = self.history.cursors([HINT, *names])
        self._with_rows = self.history.look_up(related)

    def _finish_batch(self, hints: Mapping[str, Any]) -> None:
        self.history.add_children(self._children)
        self._moved |= hints
        if hints.get(HINT) and self._tables:
            self._moved["written_in"] = self._tables
        if hints.get(HINT) and hints[HINT][0] < self._offset_of(
            self._cursors[HINT]
        ):  # another process has come further
            del self._moved[HINT]
        self.history.set_cursors(self._moved)

    def _copy(self, run_id: str, records: Sequence[RecordRow]) -> None:
        """Copy records that follow or overlap what history has of a run. If they do not fit, copy the run again."""
        cursor = self._run_cursor(run_id)
        if cursor and cursor.is_at(records[-1]):
            return
        if (row := self._rows.get(run_id)) is None:  # deleted meanwhile
            return
        start = cursor
        if not cursor or not cursor.seq:
            if run_id in self._with_rows and self.history.origins(run_id):
                return self._recopy(run_id)
            start = self._after_newest(row, records[0].seq - 1) or self._start_of(row, records[0].seq - 1)
        elif records[-1].seq < cursor.seq <= row.head:
            return  # a later page will tell whether the two agree
        elif (index := cursor.seq - records[0].seq) >= 0:
            start = cursor if index < len(records) and cursor.is_at(records[index]) else None
            records = records[index + 1 :]
        if start and records:
            entries = start.advance(records)
            if start.is_at(records[-1]):
                if start is cursor and not entries:
                    return self._set_run_cursor(run_id, cursor)
                return self._write(row, start, records[-1].at, entries, first=start is not cursor)
        self._recopy(run_id)

    def _recopy(self, run_id: str) -> None:
        """Read all of a run that the journal still has, and add the rows that history lacks. It trusts no cursor."""
        if row := self._backend.run(run_id):
            # A run's chain starts where the one before it ended, and runs may be met in any order.
            behind = list(takewhile(self._is_behind, self._started_before(row))) if row.head else []
            for run in (*reversed(behind), row):
                self._copy_whole(run)
            return
        if (old := self._run_cursor(run_id)) and old.status in UNFINISHED:
            self.history.end_lost(run_id, moment(self._clock()))
        self._moved[f"stuck:{run_id}"] = self._moved[f"pending:{run_id}"] = None
        self._set_run_cursor(run_id, None)

    def _copy_whole(self, row: RunRow) -> None:
        run_id, old = row.id, self._run_cursor(row.id)
        self._moved[f"stuck:{run_id}"] = None
        if not row.head:
            return self._write(row, Cursor(), row.updated_at, [], first=True)
        records = self._records(row)
        cursor = self._start_of(row, records[0].seq - 1) if records else self._pruned(row)
        if cursor is None:
            return self._give_up(row)
        entries = cursor.advance(records)
        whole = cursor.seq >= row.head
        if cursor.status != "pending" and (whole or not old or old.seq < cursor.seq):
            cursor.models = [*dict.fromkeys([*(old.models if old else ()), *cursor.models])]
            at = next((record.at for record in reversed(records) if cursor.is_at(record)), row.updated_at)
            self._write(row, cursor, at, self.history.make_room(run_id, entries), first=True)
        if not whole:
            self._give_up(row)

    def _records(self, row: RunRow) -> list[RecordRow]:
        """The records that the row accounts for. Later ones wait for a row that has their usage."""
        records, after = list[RecordRow](), 0
        while page := self._backend.follow(after, _PAGE, row.id):
            records += (record for record in page if record.run_id == row.id and record.seq <= row.head)
            after = page[-1].offset
        return records

    def _started_before(self, row: RunRow) -> Iterator[RunRow]:
        """The earlier runs of its thread that have records, newest first."""
        while found := self._backend.runs(thread=row.thread, before=row.id, limit=1):
            if (row := found[0]).head:
                yield row

    def _is_behind(self, row: RunRow) -> bool:
        """Whether history lacks some of a run, and has not given up on it."""
        cursor = self._run_cursor(row.id)
        return row.id not in self._stuck and not (cursor and cursor.digest == row.digest.hex())

    def _after_newest(self, row: RunRow, seq: int) -> Cursor | None:
        """A guess at `_start_of` that needs no query. If it is wrong, the checksum of the next record shows that."""
        last = self._run_cursor(self._newest_on[row.thread]) if row.thread in self._newest_on else None
        return Cursor.after(last) if seq and last and last.seq == seq else None

    def _start_of(self, row: RunRow, seq: int) -> Cursor | None:
        """A cursor for a run whose records come after position `seq`, if what leads up to there can be trusted."""
        if not seq:
            return Cursor(0, Position.start(row.thread).digest.hex())
        before = next(self._started_before(row), None)
        if before and (last := self._run_cursor(before.id)) and (last.seq, last.digest) == (seq, before.digest.hex()):
            return Cursor.after(last)
        base = self._base(row.thread)
        return base if base and base.seq == seq else None

    def _pruned(self, row: RunRow) -> Cursor | None:
        base = self._base(row.thread)
        return replace(base, seq=row.head, digest=row.digest.hex()) if base and base.seq >= row.head else None

    def _base(self, thread: str) -> Cursor | None:
        """Where a pruned thread's records begin."""
        for snapshot in self._backend.snapshots(thread):
            if snapshot.base and is_intact(snapshot):
                return Cursor.at_snapshot(snapshot.seq, snapshot.digest, from_payload(snapshot.body))
        return None

    def _write(self, row: RunRow, cursor: Cursor, at: float, entries: Sequence[Entry], *, first: bool) -> None:
        # A row turns "running" before the record that says so, and may turn back with none.
        if cursor.seq == row.head and row.status in _AT_REST:
            cursor.status = row.status
        parent = None
        if (parent_id := parent_of(row)) and (first or cursor.agent):
            # Once a parent's first records have been pruned, its children's come before all that is left of it.
            # And history may know the parent only as a queued run, which has no session to belong to.
            parent = self._run_cursor(parent_id)
            if not (parent and parent.seq) and parent_id not in self._stuck:
                self._recopy(parent_id)
                parent = self._run_cursor(parent_id)
            if first:
                self._children[parent_id].append(row.id)
        asks = cursor.agent and cursor.status == "waiting" and bool(self._backend.brief_tree(row.id).questions)
        state = RunState(cursor, at, bool(parent and parent.agent), asks)
        if self._is_careful:
            self._write_what_is_taken(row, state, entries)
        else:
            write_run(self.history, row, state, entries)
        if cursor.seq:
            self._newest_on[row.thread] = row.id
        self._set_run_cursor(row.id, cursor)
        if first:
            self._moved[f"pending:{row.id}"] = 1 if cursor.status == "pending" else None

    def _write_what_is_taken(self, row: RunRow, state: RunState, entries: Sequence[Entry]) -> None:
        """If the database refuses a run's rows, keep its totals at least. Its cursor moves, so its thread goes on."""
        try:
            with self.history.batch():
                write_run(self.history, row, state, entries)
        except InvalidInput as error:
            with suppress(InvalidInput), self.history.batch():
                write_run(self.history, row, state, [])
            self._moved[f"stuck:{row.id}"] = row.head
            if row.id not in self._warned:
                self._warned.add(row.id)
                log.warning(
                    "History lacks rows of run %s, because the database refused them: %s "
                    "`perdure rebuild-history` tries again, for as long as the run has not been pruned.",
                    row.id,
                    error.__cause__ or error,
                )

    def _give_up(self, row: RunRow) -> None:
        """Stop copying a damaged run until the workspace is next opened, or history is rebuilt."""
        if not self._backend.run(row.id):  # its records are missing because it was deleted meanwhile
            return
        self._moved[f"stuck:{row.id}"] = row.head
        self._stuck.add(row.id)
        if row.thread not in self._warned:
            self._warned.add(row.thread)
            log.warning(
                "History lacks the rest of thread %r, from run %s on, because its journal cannot be read. "
                "`perdure verify` says where it is damaged.",
                row.thread,
                row.id,
            )

    def _run_cursor(self, run_id: str) -> Cursor | None:
        if (name := f"run:{run_id}") not in self._cursors:
            self._cursors[name] = self.history.cursor(name)
        return Cursor(**stored) if (stored := self._cursors[name]) else None

    def _set_run_cursor(self, run_id: str, cursor: Cursor | None) -> None:
        self._cursors[f"run:{run_id}"] = self._moved[f"run:{run_id}"] = cursor and vars(cursor)
