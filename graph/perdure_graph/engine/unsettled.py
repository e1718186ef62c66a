"""Finds the steps of a failed or cancelled run that may have taken effect. These read stored runs, and block."""

from collections.abc import Iterator

from msgspec import UNSET

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.storage import Backend, Holds, RunRow

from ..progress import CallState, Progress, call_id, name_in, records
from ..runs import LateOutcome, StepInDoubt
from .loading import Follower, as_record, load


def steps_in_doubt(run_id: str, progress: Progress) -> list[StepInDoubt]:
    return [
        StepInDoubt(run_id, name_in(key), call.identity or call_id(run_id, task.id, key), call.operation)
        for task in progress.tasks.values()
        for key, call in task.calls.items()
        if call.is_in_doubt
    ]


def unknown_outcomes(backend: Backend, rows: list[RunRow]) -> list[StepInDoubt]:
    """The steps in doubt in these runs, and in the children that their unfinished tasks still need."""
    ids = {row.id for row in rows}
    tops = _unsettled(backend, [row for row in rows if row.parent_id not in ids])
    return [step for top in tops for each in _with_children(backend, *top) for step in steps_in_doubt(*each)]


def late_outcomes(backend: Backend, rows: list[RunRow], codec: Codec) -> Iterator[LateOutcome]:
    """The outcomes that came after a run was cancelled. Its tree's journals are closed, so they stay as mail."""
    members: dict[str, RunRow] = {}
    for row in rows:
        if row.status == "cancelled" and row.id not in members:
            members |= {member.id: member for member in backend.tree(row.id).runs if member.status != "completed"}
    for row in members.values():
        posted = [as_record(row, mail) for mail in backend.mail(row.id) if mail.kind == "late"]
        loaded = load(backend, row.id, Codec()) if posted else None
        for record in (each for each in posted if isinstance(each, records.Late)):
            task, key = loaded and loaded.progress.tasks.get(record.task), record.key
            identity = task and key in task.calls and task.calls[key].identity
            step = row.id, name_in(key), identity or call_id(row.id, record.task, key)
            if record.value is not UNSET:
                yield LateOutcome(*step, value=codec.decode_plainly(record.value))
            elif error := record.error:
                yield LateOutcome(*step, error=f"{error['type'].rpartition('.')[2]}: {error['message']}")


def what_holds(backend: Backend, row: RunRow, progress: Progress) -> Holds | None:
    """Why a run that has just failed should keep its thread. Its records are on disk."""
    unsettled = _with_children(backend, row.id, progress)
    if any(steps_in_doubt(*each) for each in unsettled):
        return "unknown_outcome"
    # An agent's next turn sees what its tools did, but a graph's next input would repeat those effects.
    if row.parent_id or progress.shape.kind == "agent":
        return None
    needs_its_key = any(call.needs_its_key for _, each in unsettled for call in _calls(each))
    return "effects" if needs_its_key or _took_effects(backend, row.id) else None


def _unsettled(backend: Backend, rows: list[RunRow]) -> Iterator[tuple[str, Progress]]:
    """The id and progress of each run that has not completed, with its mail applied."""
    for row in rows:
        if row.status != "completed" and row.head and (loaded := load(backend, row.id, Codec())):
            for mail in backend.mail(row.id):
                loaded.progress.apply(as_record(row, mail))
            yield row.id, loaded.progress


def _with_children(backend: Backend, run_id: str, progress: Progress) -> list[tuple[str, Progress]]:
    """A run and the descendants of its unfinished tasks. A finished task has handled any child that failed."""
    ids = [call.child for call in _calls(progress) if call.child and not call.inherited and not call.result]
    found = backend.runs_by_id(ids) if ids else {}
    below = [row for child in ids if child in found for row in backend.tree(child).runs]
    return [(run_id, progress), *_unsettled(backend, below)]


def _calls(progress: Progress) -> Iterator[CallState]:
    return (call for task in progress.tasks.values() for call in task.calls.values())


def _took_effects(backend: Backend, run_id: str) -> bool:
    return any(map(_is_effect, _records_and_mail(backend, run_id)))


def _is_effect(record: records.Record) -> bool:
    if not isinstance(record, records.Result | records.Late) or record.value is UNSET:
        return False
    return not record.key.startswith("ctx.") or (isinstance(record, records.Result) and record.write)


def _records_and_mail(backend: Backend, run_id: str) -> Iterator[records.Record]:
    """The records and mail of a whole tree, since a late result or a write to the store may still be mail."""
    yield from (record for _, record in Follower(backend, run_id))
    for row in backend.tree(run_id).runs:
        if row.status != "completed":
            yield from (as_record(row, mail) for mail in backend.mail(row.id) if mail.kind in ("late", "record"))
