"""Takes deleted threads out of history, and then their bytes out of SQLite's files.

The journal notes a deletion in the transaction that makes it. Each later stage moves a cursor once it is done, so any
process finishes what a dead one began.

deleted       the last of the journal's deletions that history has followed
erasures      how many times rows have been erased
overwritten   how many of those the files were rewritten after
rewritten_at  when a process last began to rewrite them

A fleet also remembers which threads were deleted, since a machine may yet bring an old file with rows on them.

salt          random, and part of each digest
erased:DIGEST one for each name
"""

import secrets
import time
from collections.abc import Collection, Sequence
from hashlib import blake2b

from perdure_checkpoint.sqlite import rewrite
from perdure_checkpoint.storage import Backend, Deletion, Labels
from perdure_session.database import Charge
from perdure_session.mirror import Mirror

from .entries import moment, spent_in, usage_from
from .hint import DELETED, ERASURES, OVERWRITTEN, deletions_after, history_path

_REWRITTEN_AT, _SALT = "rewritten_at", "salt"
# A rewrite takes time in proportion to the files, and writers wait for it. So large files get a rest after each one.
SMALL_BYTES, _BYTES_PER_SECOND_OF_REST, _SHORTEST_REST = 32 * 1024 * 1024, 2 * 1024 * 1024, 5.0


class Eraser:
    def __init__(self, backend: Backend, history: Mirror) -> None:
        self._backend, self._history = backend, history

    def follow_journal(self) -> None:
        """Erase the runs that the journal has deleted since the last call."""
        if not deletions_after(self._backend, self._history.cursor(DELETED)):
            return
        with self._history.with_transaction():
            if deleted := deletions_after(self._backend, self._history.cursor(DELETED)):
                runs = [run for run in deleted if run.run_id]
                self._erase(runs, self._history.threads_of([run.run_id for run in runs]))
                self._count_erasure()
                self._history.set_cursors({DELETED: [deleted[-1].n, deleted[-1].run_id]})

    def erase_thread(self, thread: str) -> bool:
        """Erase what history has under this name that is no run of the journal's, and say whether there was any."""
        with self._history.with_transaction():
            if (found := self._erase([], {thread})) or not self._history.file:
                self._count_erasure()
            return found

    def erased_among(self, threads: Collection[str]) -> set[str]:
        """Those of these names that the fleet has deleted a thread under."""
        if not (salt := self._history.cursor(_SALT)):
            return set()
        erased = self._history.cursors_under("erased:")
        return {thread for thread in threads if _digest(salt, thread) in erased}

    def erase_labelled(self, labels: Labels) -> None:
        """Erase what has these labels and is no run of the journal's, and take the labels off what was spent.

        It always counts as an erasure, since the store's items and schedules leave no note of their deletion.
        """
        with self._history.with_transaction():
            self.follow_journal()
            found = self._history.labelled(labels)
            threads = {thread for thread in found.values() if thread is not None}
            spared = self._runs_on(threads)
            self._note_erased(self._history.erase_labelled(labels, found.keys() - spared, threads, spared), threads)
            self._count_erasure()

    def must_overwrite(self) -> bool:
        if not self._history.file:  # PostgreSQL's files are the server's to vacuum
            return False
        cursors = self._history.cursors([ERASURES, OVERWRITTEN])
        return bool(cursors[ERASURES] != cursors[OVERWRITTEN])

    def is_small(self) -> bool:
        return self._size() <= SMALL_BYTES

    def has_rested(self) -> bool:
        rest = max(_SHORTEST_REST, self._size() / _BYTES_PER_SECOND_OF_REST)
        return not 0 <= time.time() - (self._history.cursor(_REWRITTEN_AT) or 0) < rest

    def overwrite(self) -> bool:
        """Rewrite both files. False if a reader kept the old bytes of either alive."""
        assert self._history.file
        with self._history.with_transaction():
            erasures = self._history.cursor(ERASURES)
            self._history.set_cursors({_REWRITTEN_AT: time.time()})
            self._history.compact_index()
        if done := all([self._backend.overwrite_deleted(), rewrite(self._history.file)]):
            with self._history.with_transaction():
                self._history.set_cursors({OVERWRITTEN: erasures})
        return done

    def _erase(self, deleted: Sequence[Deletion], threads: set[str]) -> bool:
        cursors = self._history.cursors([f"run:{run.run_id}" for run in deleted])
        behind = [run for run in deleted if not _is_fully_copied(cursors[f"run:{run.run_id}"], run)]
        parents = {run.run_id: run.parent_id for run in deleted}
        gone = self._history.erase(parents, threads, self._runs_on(threads), map(_totals, behind))
        self._note_erased(gone, threads)
        return bool(gone)

    def _runs_on(self, threads: set[str]) -> set[str]:
        """The runs to spare, since a thread's name may have been taken again already."""
        return {run.id for thread in threads for run in self._backend.runs(thread=thread)}

    def _note_erased(self, gone: set[str], threads: set[str]) -> None:
        self._history.set_cursors({f"{kind}:{id}": None for id in gone for kind in ("run", "pending", "stuck")})
        if not self._history.file:
            salt = self._history.cursor(_SALT) or secrets.token_hex(16)
            self._history.set_cursors({_SALT: salt} | {f"erased:{_digest(salt, thread)}": 1 for thread in threads})

    def _count_erasure(self) -> None:
        self._history.set_cursors({ERASURES: (self._history.cursor(ERASURES) or 0) + 1})

    def _size(self) -> int:
        workspace = self._history.workspace
        files = (history_path(workspace), workspace / "checkpoints.db") if workspace else ()
        return sum(file.stat().st_size for file in files if file.exists())


def _digest(salt: str, thread: str) -> str:
    return blake2b(thread.encode(errors="surrogatepass"), key=salt.encode(), digest_size=16).hexdigest()


def _is_fully_copied(cursor: dict[str, object] | None, run: Deletion) -> bool:
    return bool(cursor and cursor["seq"] == run.head and cursor["status"] != "pending")


def _totals(run: Deletion) -> Charge:
    day = moment(run.created_at).date().isoformat()
    return Charge(run.run_id, run.graph, None, day, *spent_in(usage_from(run.usage)))
