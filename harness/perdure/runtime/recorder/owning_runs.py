"""Tells the ledger which run is calling it, and which runs have ended and so hold their work no longer."""

import secrets
from collections.abc import Collection
from hashlib import blake2b
from weakref import WeakKeyDictionary

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.errors import CorruptJournal, NewerFormat, NotFound
from perdure_checkpoint.journal import Reading
from perdure_checkpoint.storage import UNFINISHED, Backend, RunRow
from perdure_graph.calls import Attempt
from perdure_graph.current import CURRENT, INSIDE_STEP
from perdure_graph.engine import replay
from perdure_graph.progress import Progress
from perdure_session.journals import OPEN, Caller


class OwningRuns:
    """The `Journal` that every `History` in this process can consult, until it is closed."""

    def __init__(self, place: object, backend: Backend) -> None:
        self.place, self._backend = place, backend
        self._attempts: WeakKeyDictionary[Attempt, str] = WeakKeyDictionary()
        self._not_undone: set[tuple[str, int]] = set()  # the ids and heads of failed runs that need not be read again
        OPEN.add(self)

    def close(self) -> None:
        OPEN.discard(self)

    def caller(self) -> Caller | None:
        attempt = CURRENT.get()
        # A thread or task that has outlived the node which started it is no part of the run.
        if attempt is None or attempt.closed or attempt.process.backend is not self._backend:
            return None
        row = attempt.host.row
        # A step's repr has its key. Reading `key` itself would count as handing it to a service.
        call = repr((row.id, attempt.task.id, INSIDE_STEP.get() if attempt.is_inside_step else None))
        digest = blake2b(call.encode(), digest_size=8).hexdigest()
        return Caller(row.id, row.root_id, digest, self._attempts.setdefault(attempt, secrets.token_hex(8)))

    def ended(self, root_ids: Collection[str]) -> set[str]:
        rows = self._backend.runs_by_id(list(root_ids)).values()
        resumable = [row for row in rows if row.status == "failed" and self._can_be_resumed(row)]
        self._not_undone = {(row.id, row.head) for row in resumable} | {
            known for known in self._not_undone if known[0] not in root_ids
        }
        return {*root_ids} - {row.id for row in rows if row.status in UNFINISHED} - {row.id for row in resumable}

    def _can_be_resumed(self, failed: RunRow) -> bool:
        last = self._backend.last_started(failed.thread)
        if last is None or last.id != failed.id:
            return False
        if (failed.id, failed.head) in self._not_undone:
            return True
        progress = Progress(Codec())
        try:
            for _ in replay(Reading(self._backend, failed.id), progress):
                pass
        except (CorruptJournal, NewerFormat, NotFound):  # nothing shows that it has ended
            return True
        # An undo that began after the row was read still needs the run's work.
        return not progress.undoing or self._backend.run(failed.id) != failed
