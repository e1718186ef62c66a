"""Reads one run from its own records, at a cost that does not depend on how long its thread is.

A run's *outline* is its `Progress` without the state: its tasks, calls, limits and failure. Every record is checked
against the checksum in the run's row. If anything does not fit, the thread's whole journal is read instead, which
either explains that, as after a prune, or says what is damaged.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from perdure_checkpoint.codec import Codec, Patch
from perdure_checkpoint.journal import require_row, require_status
from perdure_checkpoint.storage import UNREAD, Backend, RecordRow, RunRow, checksum, no_such_run

from ...definition import Shape
from ...progress import Progress, fold, records
from ...state import DERIVED
from .journals import decoded, load, replay_run, start_of, status_after

OwnRecords = list[tuple[RecordRow, records.Record]]

_MOST_OWN = 1000  # records. A longer run is likely to have a snapshot, and is quicker to load from that.
_MOST_CHECKED, _LONGEST_CHECKED = 64, 32 * 1024  # records, and the bytes of each
_MOST_SHAPES = 256
_WITH_PATCH = (records.Run, records.Start, records.Done, records.Route, records.Status)

_shapes: dict[str, Shape] = {}  # by signature, which is a digest of the shape and so means the same in any workspace


def is_chain(seq: int, digest: bytes, rows: Sequence[RecordRow], run: RunRow) -> bool:
    """Whether these records lead from that position to the end of the run. An `UNREAD` body is not checked."""
    for row in rows:
        if row.seq != seq + 1 or (row.body is not UNREAD and row.digest != checksum(digest, row.body)):
            return False
        seq, digest = row.seq, row.digest
    return (seq, digest) == (run.head, run.digest)


def ends_soundly(backend: Backend, run: RunRow) -> bool:
    """Whether a run's last records are those that its row names. If so, they must also confirm its status."""
    rows = backend.last_records(run, _MOST_CHECKED + 1, longest=_LONGEST_CHECKED)
    if len(rows) > _MOST_CHECKED:
        start, rows = (rows[0].seq, rows[0].digest), rows[1:]
    else:
        start = start_of(backend, run)
    if not (rows and rows[-1].body is not UNREAD and isinstance(start[0], int) and is_chain(*start, rows, run)):
        return False
    require_status(run, status_after(decoded(run, rows[-1])))
    return True


def own_records(backend: Backend, run: RunRow, most: int | None = None) -> OwnRecords | None:
    """All the records of a run. None if it has more than `most`, or if some are pruned or damaged."""
    seq, digest = start_of(backend, require_row(run))
    if not isinstance(seq, int) or (most is not None and run.head - seq > most):
        return None
    if not ((rows := backend.last_records(run, None)) and is_chain(seq, digest, rows, run)):
        return None
    own = [(row, decoded(run, row)) for row in rows]
    require_status(run, status_after(own[-1][1]))
    return own


def replay_outline(backend: Backend, run: RunRow, progress: Progress) -> Iterator[tuple[RecordRow, records.Record]]:
    """As `replay_run`, for a reader that does not look at the state in `progress`."""
    if not (run.head and (own := own_records(backend, run)) and _prepare(backend, run, own, progress)):
        yield from replay_run(backend, run.id, progress)
        return
    for row, record in own:
        fold(progress, _only(None, record))
        yield row, record


def load_outline(backend: Backend, run: RunRow) -> Progress | None:
    """The outline of a run as it is now, which may be further than this row says. None if it has been pruned."""
    if run.thread != run.id:
        if not (latest := backend.run(run.id)):
            raise no_such_run(run.id)
        if latest.head and (found := outline_with_output(backend, latest, Codec(), None)):
            return found[0]
    loaded = load(backend, run.id, Codec())
    return loaded.progress if loaded else None


def outline_with_output(
    backend: Backend, run: RunRow, codec: Codec, shape: Shape | None
) -> tuple[Progress, bool] | None:
    """A run's outline, and whether its final state has the value of the output field. None if `load` is the way.

    The value is missing if the run left it as it was, or wrote only how it differs from that of an earlier run.
    `shape` is one that the run may have.
    """
    progress = Progress(codec)
    if not ((own := own_records(backend, run, _MOST_OWN)) and _prepare(backend, run, own, progress, shape)):
        return None
    first = own[0][1]
    field = first.shape.get("output") if isinstance(first, records.Run) and first.shape else progress.shape.output
    is_known = False  # on every branch
    for _, record in own:
        if isinstance(record, records.Reset):  # which has the whole state, and perhaps another output field
            field, is_known = record.to["shape"].get("output"), True
        elif not is_known and field and (kinds := _operations_on(field, record)):
            task = progress.tasks.get(record.task) if isinstance(record, records.Done) else None
            is_on_every_branch = isinstance(record, records.Run) or bool(task and progress.is_alone(task.activation))
            if kinds[0] == "set":
                is_known = is_on_every_branch
            elif is_on_every_branch and kinds == ["keep"]:
                record = _only(None, record)
            else:
                field = None
        fold(progress, _only(field, record))
    return progress, field is not None and field in progress.final.values


def _prepare(backend: Backend, run: RunRow, own: OwnRecords, progress: Progress, shape: Shape | None = None) -> bool:
    """Give `progress` the two things that a run takes over from earlier ones, if they can be found."""
    first = own[0][1]
    if own[0][0].seq == 1:
        return True
    if not isinstance(first, records.Run):
        return False
    if not first.shape:
        if not (shape := shape if shape and shape.signature == run.signature else _shape_of(backend, run)):
            return False
        progress.shape = shape
    # The input is an activation with the thread's next free id, which the first move away from it gives.
    moves = (record for _, record in own if isinstance(record, records.Start | records.Route))
    if move := next(moves, None):
        progress.next_id = (move.after or 0) if isinstance(move, records.Start) else move.id
    return True


def _shape_of(backend: Backend, run: RunRow) -> Shape | None:
    """A shape is recorded only when it changes, so it is looked for where its signature first appears."""
    if shape := _shapes.get(run.signature):
        return shape
    if (first := backend.first_with_signature(run)) and (row := backend.first_record(first)):
        with suppress(ValueError, TypeError):  # the signature is all that checks this record
            record = records.decode(row.body, run.thread)
            shape = Shape(**record.shape) if isinstance(record, records.Run) else None
            shape = shape if shape and shape.signature == run.signature else None
    if not shape and (loaded := load(backend, run.id, Codec())):
        shape = loaded.progress.shape
    if not shape or shape.signature != run.signature:
        return None
    if len(_shapes) >= _MOST_SHAPES:
        _shapes.clear()
    return _shapes.setdefault(run.signature, shape)


def _operations_on(field: str, record: records.Record) -> list[str]:
    patches = [record.carry] if isinstance(record, records.Run) else []
    patches += [record.patch] if isinstance(record, _WITH_PATCH) else []
    return [patch[field][0] for patch in patches if patch and field in patch]


def _only(field: str | None, record: records.Record) -> records.Record:
    """The record without its changes to any other field of the state. Branches merge each field by itself."""

    def part(patch: Patch | None) -> dict[str, Any]:
        return {field: patch[field]} if patch and field is not None and field in patch else {}

    if isinstance(record, records.Run):
        return replace(record, patch=part(record.patch), carry=part(record.carry))
    if isinstance(record, records.Spend):  # its request is a patch on the thread's last
        return replace(record, request=None)
    if isinstance(record, records.Done):
        derived = part(record.deltas.get(DERIVED))
        deltas = part(record.deltas) | ({DERIVED: derived} if derived else {})
        return replace(record, patch=part(record.patch), deltas=deltas)
    return replace(record, patch=part(record.patch)) if isinstance(record, _WITH_PATCH) and record.patch else record
