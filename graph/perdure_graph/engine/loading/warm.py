"""Keeps threads in memory between stretches of execution, so that a turn of a long one does not load all of it."""

import threading
from collections.abc import Iterable

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.journal import Position, require_row, require_status
from perdure_checkpoint.storage import Backend, RecordRow, RunRow, Status

from ...progress import fold
from .journals import Loaded, decoded, load, status_after
from .outlines import is_chain

_MOST, _MOST_BYTES = 128, 64 * 1024 * 1024  # threads, and the bytes of journal that they stand for
_LEAST_BYTES = 16 * 1024  # a lighter thread loads in about a millisecond
_MOST_RUNS_BEHIND = 100  # each costs two queries to catch up with


class WarmThreads:
    """Whoever gets a thread from here has it alone, and may change it. It is gone until they `keep` it again.

    Nothing has to tell this of a change in the database. A thread is used only if its checksum is the one in its
    run's row, or if the stored records lead from the one to the other. Any thread may call these methods.
    """

    def __init__(self) -> None:
        self._kept: dict[str, tuple[Status, Loaded]] = {}  # the least recently used first
        self._weight = 0
        self._lock = threading.Lock()

    def keep(self, run: RunRow, loaded: Loaded) -> None:
        """Keep a thread that is just as its journal says, if another stretch is likely to want it.

        A run that waits is kept only if it is dear to load. Many small ones would push the long threads out.
        """
        if run.status == "completed":
            is_wanted = run.thread != run.id
        else:
            is_wanted = loaded.position.weight >= _LEAST_BYTES and not loaded.progress.undoing
        if not is_wanted:
            return
        with self._lock:
            self._pop(run.thread)
            self._kept[run.thread] = run.status, loaded
            self._weight += loaded.position.weight
            while len(self._kept) > _MOST or (self._weight > _MOST_BYTES and len(self._kept) > 1):
                self._pop(next(iter(self._kept)))

    def forget(self, threads: Iterable[str]) -> None:
        with self._lock:
            for thread in threads:
                self._pop(thread)

    def threads(self) -> list[str]:
        with self._lock:
            return list(self._kept)

    def take(self, run: RunRow, codec: Codec) -> Loaded | None:
        """The thread, if it is here just as this run left it. This does not block."""
        return self._take(run, codec, even_if_behind=False)

    def load(self, backend: Backend, run: RunRow, codec: Codec) -> Loaded | None:
        """As `load`, but if the thread is here, it reads only what others have added since."""
        kept = self._take(run, codec, even_if_behind=True)
        return (kept and _caught_up(backend, kept, run)) or load(backend, run.id, codec)

    def _take(self, run: RunRow, codec: Codec, *, even_if_behind: bool) -> Loaded | None:
        with self._lock:
            status, kept = self._kept.get(run.thread, (None, None))
            if not kept or not are_alike(kept.progress.codec, codec):
                return None
            # A status that has changed with no record may be damage, which only the journal can tell.
            is_current = (status, *kept.position[:2]) == (require_row(run).status, run.head, run.digest)
            return self._pop(run.thread) if is_current or (even_if_behind and kept.position.seq < run.head) else None

    def _pop(self, thread: str) -> Loaded | None:
        _, loaded = self._kept.pop(thread, (None, None))
        self._weight -= loaded.position.weight if loaded else 0
        return loaded


def are_alike(codec: Codec, other: Codec) -> bool:
    """Whether they know the same classes, as do those of a graph that is built anew for each request."""
    return codec is other or codec.types.annotated() == other.types.annotated()


def _caught_up(backend: Backend, kept: Loaded, run: RunRow) -> Loaded | None:
    """None if the journal does not go on from there: it was pruned, damaged, or deleted and begun again."""
    progress, (seq, digest, weight, weigh_at), is_suspect = kept
    rows = _records_after(backend, run, seq)
    if not is_chain(seq, digest, rows, run):
        return None
    unknowns = progress.codec.unknowns
    for row in rows:
        fold(progress, record := decoded(run, row))
        weight += len(row.body)
    if rows:
        require_status(run, status_after(record))
    for view in progress.views():
        _ = view.values
    position = Position(run.head, run.digest, weight, weigh_at)
    return Loaded(progress, position, is_suspect or progress.codec.unknowns != unknowns)


def _records_after(backend: Backend, last: RunRow, seq: int) -> list[RecordRow]:
    """A thread's records from this position to the end of a run, or else as many of the last as were cheap to find."""
    rows: list[RecordRow] = []
    run: RunRow | None = last
    for _ in range(_MOST_RUNS_BEHIND):
        if not (run and run.head > seq and (own := backend.last_records(run, run.head - seq))):
            break
        rows[:0] = own
        run = backend.started_before(run) if own[0].seq > seq + 1 else None
    return rows
