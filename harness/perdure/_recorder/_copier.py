"""Copies a journal into history. Any number of processes may do so at once, since cursors move with their rows.

run:ID       how far that run has been copied. These alone decide what is new.
journal      a hint: the last record before which all has been copied
newest       a hint: the last run that was looked for in history, since a queued or pruned one has no records
pending:ID   a queued run, which may end without ever having a record
stuck:ID     a run whose records could not all be read
"""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from perdure_checkpoint._backend import UNFINISHED, Backend, Record, RunRow
from perdure_checkpoint._codec import loads
from perdure_checkpoint._journal import Position
from perdure_checkpoint._reading import is_intact
from perdure_session._mirror import Entry, Mirror

from ._entries import Cursor, is_agent
from ._hint import HINT, hint_for, is_in
from ._summaries import Standing, write_lost, write_run

log = logging.getLogger("perdure")

_PAGE = 1000
_LONGEST_TRANSACTION = 0.25  # seconds, after which other writers get a turn


class Copier:
    def __init__(self, backend: Backend, history: Mirror, clock: Callable[[], float], warned: set[str]) -> None:
        self.history = history
        self._backend, self._clock, self._warned = backend, clock, warned
        self._checked = False
        self._stuck: set[str] = set()
        self._children: dict[str, list[str]] = defaultdict(list)

    def offset(self) -> int:
        """The offset up to which history has this journal on disk."""
        hint = self.history.cursor(HINT)
        return hint[0] if hint and (self._checked or is_in(self._backend, hint)) else 0

    def catch_up(self, *, thorough: bool = True) -> None:
        """Copy all that has been committed. Only a `thorough` pass looks again at every queued run."""
        if not self._checked:
            self._check_journal()
        arrived = self._runs_after(self.history.cursor("newest"))
        while records := self._backend.follow(self.offset(), _PAGE):
            self._copy_page(records)
            if len(records) < _PAGE:
                break
        if arrived:
            unknown = self.history.without_cursor("run:", arrived)
            self._recopy_all(unknown, lambda: self.history.set_cursor("newest", arrived[-1]))
        if thorough and (queued := self.history.cursors_under("pending:")):
            still = {row.id for row in self._backend.runs(statuses=["pending"])}
            if moved := [run_id for run_id in queued if run_id not in still]:
                self._recopy_all(moved)

    def rebuild(self) -> int:
        """Compare every run with its records, add what history lacks, and count the runs."""
        self._stuck.clear()
        self._warned.clear()
        runs = self._runs_after(None)
        self._recopy_all(runs)
        self.catch_up()
        return len(runs)

    def _check_journal(self) -> None:
        """Find out whether this is the journal that history was copied from, or an older copy of it, or another."""
        if (hint := self.history.cursor(HINT)) and not is_in(self._backend, hint):

            def forget_hints() -> None:
                self.history.set_cursor(HINT, None)
                self.history.set_cursor("newest", None)

            known = self.history.cursors_under("run:")
            unfinished = [run_id for run_id, cursor in known.items() if cursor["status"] in UNFINISHED]
            self._recopy_all([run_id for run_id in unfinished if not self._backend.run(run_id)], forget_hints)
        if stuck := self.history.cursors_under("stuck:"):
            self._recopy_all(sorted(stuck, key=lambda run_id: stuck[run_id]))
        self._checked = True

    def _runs_after(self, known: str | None) -> list[str]:
        """The ids of the runs that were added since one, oldest first."""
        found: list[str] = []
        while page := self._backend.runs(before=found[-1] if found else None, limit=min(1 + len(found), _PAGE)):
            for row in page:
                if row.id == known:
                    return found[::-1]
                found.append(row.id)
        return found[::-1]

    def _copy_page(self, records: Sequence[Record]) -> None:
        by_run: dict[str, list[Record]] = defaultdict(list)
        for record in records:
            by_run[record.run_id].append(record)

        def move_hint() -> None:
            if self.offset() < records[-1].offset:
                self.history.set_cursor(HINT, hint_for(records[-1]))

        self._in_turns(by_run, lambda run_id: self._copy(run_id, by_run[run_id]), move_hint)

    def _recopy_all(self, runs: Iterable[str], then: Callable[[], None] = lambda: None) -> None:
        self._in_turns(runs, self._recopy, then)

    def _in_turns(self, runs: Iterable[str], copy: Callable[[str], None], then: Callable[[], None]) -> None:
        """Copy runs in order, in as few transactions as other writers can bear. `then` is part of the last."""
        left = deque(runs)
        while True:
            self._children.clear()
            with self.history.with_transaction():
                deadline = time.monotonic() + _LONGEST_TRANSACTION
                while left:
                    if (run_id := left.popleft()) not in self._stuck:
                        copy(run_id)
                    if time.monotonic() > deadline:
                        break
                for parent_id, children in self._children.items():
                    self.history.add_children(parent_id, children)
                if not left:
                    return then()
            time.sleep(0.005)

    def _copy(self, run_id: str, records: Sequence[Record]) -> None:
        """The usual way, for some records of a run that follow or overlap what history has."""
        cursor = self._run_cursor(run_id)
        if cursor and cursor.is_at(records[-1]):
            return
        if (row := self._backend.run(run_id)) is None:  # deleted meanwhile
            return
        start = cursor
        if not cursor or not cursor.seq:
            start = None if self.history.origins(run_id) else self._start_of(row, records[0].seq - 1)
        elif records[-1].seq < cursor.seq <= row.head:
            return  # a later page will tell whether the two agree
        elif (index := cursor.seq - records[0].seq) >= 0:
            start = cursor if index < len(records) and cursor.is_at(records[index]) else None
            records = records[index + 1 :]
        if start and records:
            entries = start.advance(records)
            if start.is_at(records[-1]):
                return self._write(row, start, records[-1].at, entries, first=start is not cursor)
        self._recopy(run_id)

    def _recopy(self, run_id: str) -> None:
        """The way that trusts no cursor: read all that is left of a run, and add the rows that history lacks."""
        old = self._run_cursor(run_id)
        self.history.set_cursor(f"stuck:{run_id}", None)
        if (row := self._backend.run(run_id)) is None:
            if old and old.status in UNFINISHED:
                write_lost(self.history, run_id, self._clock())
            self.history.set_cursor(f"run:{run_id}", None)
            return self.history.set_cursor(f"pending:{run_id}", None)
        if not row.head:
            return self._write(row, Cursor(), row.updated_at, [], first=True)
        records = self._records(run_id)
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

    def _records(self, run_id: str) -> list[Record]:
        records, after = list[Record](), 0
        while page := self._backend.follow(after, _PAGE, run_id):
            records += (record for record in page if record.run_id == run_id)
            after = page[-1].offset
        return records

    def _start_of(self, row: RunRow, seq: int) -> Cursor | None:
        """A cursor for a run whose records come after position `seq`, if what leads up to there can be trusted."""
        if not seq:
            return Cursor(0, Position.start(row.thread).digest.hex())
        before = row
        while found := self._backend.runs(thread=row.thread, before=before.id, limit=1):
            if (before := found[0]).head:
                if (last := self._run_cursor(before.id)) and (last.seq, last.digest) == (seq, before.digest.hex()):
                    return Cursor(seq, last.digest, last.agent)
                break
        base = self._base(row.thread)
        return base if base and base.seq == seq else None

    def _pruned(self, row: RunRow) -> Cursor | None:
        base = self._base(row.thread)
        return Cursor(row.head, row.digest.hex(), base.agent, "running") if base and base.seq >= row.head else None

    def _base(self, thread: str) -> Cursor | None:
        """Where a pruned thread's records begin."""
        for snapshot in self._backend.snapshots(thread):
            if snapshot.base and is_intact(snapshot):
                return Cursor(snapshot.seq, snapshot.digest.hex(), is_agent(loads(snapshot.body)["shape"]), "running")
        return None

    def _write(self, row: RunRow, cursor: Cursor, at: float, entries: Sequence[Entry], *, first: bool) -> None:
        # A row turns "running" before the record that says so, and may turn back with none.
        if cursor.seq == row.head and row.status != "running":
            cursor.status = row.status
        parent = None
        if row.parent_id and (first or cursor.agent):
            # Once a parent's first records have been pruned, its children's come before all that is left of it.
            if not (parent := self._run_cursor(row.parent_id)) and row.parent_id not in self._stuck:
                self._recopy(row.parent_id)
                parent = self._run_cursor(row.parent_id)
            if first:
                self._children[row.parent_id].append(row.id)
        asks = cursor.agent and cursor.status == "waiting" and bool(self._backend.tree(row.id).questions)
        write_run(self.history, row, Standing(cursor, at, bool(parent and parent.agent), asks), entries)
        self.history.set_cursor(f"run:{row.id}", vars(cursor))
        if first:
            self.history.set_cursor(f"pending:{row.id}", True if cursor.status == "pending" else None)

    def _give_up(self, row: RunRow) -> None:
        """Leave a run until the workspace is next opened, or history is rebuilt."""
        self.history.set_cursor(f"stuck:{row.id}", row.head)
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
        stored = self.history.cursor(f"run:{run_id}")
        return Cursor(**stored) if stored else None
