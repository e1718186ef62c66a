"""Finds the steps of a run that may have taken effect, or that have yet to be undone. These block."""

from collections.abc import Iterable, Iterator

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.storage import UNFINISHED, Backend, Holds, RunRow, Tree

from ...progress import (
    START_CHILD,
    WHOLE_RUN,
    CallState,
    Effect,
    Progress,
    call_id,
    effects_of,
    name_in,
    records,
    task_at,
    undos_begun,
)
from ...runs import LateOutcome, StepInDoubt, has_undone_steps
from .journals import Follower, as_record
from .outlines import load_outline


def steps_in_doubt(run_id: str, progress: Progress) -> list[StepInDoubt]:
    return [
        StepInDoubt(run_id, name_in(key), call.identity or call_id(run_id, task.id, key), call.operation)
        for task in progress.tasks.values()
        for key, call in task.calls.items()
        if call.is_in_doubt
    ]


def has_stopped_short(tree: Tree) -> list[RunRow]:
    """The runs whose open steps are in doubt, and not just under way. One in the background counts once cancelled."""
    own = tree.runs if tree.runs[0].status in ("waiting", "failed", "cancelled") else []
    cancelled = {row.id for row in tree.background if row.starter_id and row.status == "cancelled"}
    return [*own, *(row for row in tree.background if row.root_id in cancelled)]


def unknown_outcomes(backend: Backend, rows: list[RunRow]) -> list[StepInDoubt]:
    """The steps in doubt in these runs, and in the children that their unfinished tasks still need."""
    ids = {row.id for row in rows}
    tops = _unsettled(backend, [row for row in rows if row.parent_id not in ids])
    found = [each for top in tops for each in _with_children(backend, *top)]
    settled = {identity for _, progress in found for identity in (*progress.settled, *progress.undone)}
    in_doubt = [step for each in found for step in steps_in_doubt(*each) if step.key not in settled]
    return in_doubt + [step for each in found for step in _given_up(backend, *each)]


def _given_up(backend: Backend, run_id: str, progress: Progress) -> Iterator[StepInDoubt]:
    """The steps whose undo a person said had failed. Their effect stands, unless that person has taken it back."""
    if given_up := {identity for identity, (_, step) in progress.undone.items() if step is None}:
        below = [(row.id, each) for row, each in descendants_of(backend, run_id, progress.first_task)]
        for effect in (effect for each in [(run_id, progress), *below] for effect in effects_of(*each)):
            if effect.identity in given_up:
                yield StepInDoubt(effect.run_id, effect.name, effect.identity, effect.call.operation)


def late_outcomes(backend: Backend, rows: list[RunRow], codec: Codec) -> Iterator[LateOutcome]:
    """The outcomes that came after a run was cancelled. Its tree's journals are closed, so they stay as mail."""
    members: dict[str, RunRow] = {}
    for row in rows:
        if row.status == "cancelled" and row.id not in members:
            members |= {member.id: member for member in backend.tree(row.id).runs if member.status != "completed"}
    for row in members.values():
        posted = [as_record(row, mail) for mail in backend.mail(row.id) if mail.kind == "late"]
        outline = load_outline(backend, row) if posted else None
        for record in (each for each in posted if isinstance(each, records.Late)):
            task, key = outline and outline.tasks.get(record.task), record.key
            identity = task and key in task.calls and task.calls[key].identity
            step = row.id, name_in(key), identity or call_id(row.id, record.task, key)
            if record.value is not UNSET:
                yield LateOutcome(*step, value=codec.decode_plainly(record.value))
            elif record.error:
                yield LateOutcome(*step, error=_in_words(record.error))


def abandoned_steps(backend: Backend, rows: list[RunRow], codec: Codec) -> Iterator[StepInDoubt | LateOutcome]:
    """The steps that a node stopped waiting for, and then finished without. Those that were undone are left out."""
    for row in rows:
        progress = _with_mail(backend, row)
        for address, call in progress.abandoned.items():
            effect = Effect(row.id, address, call)
            step = row.id, effect.name, effect.identity
            if effect.identity in progress.undone or effect.identity in progress.settled:
                continue
            if call.child:
                of_child = () if call.inherited else _steps_of_abandoned_child(backend, call.child, codec)
                yield from (each for each in of_child if each.key not in progress.undone)
            elif call.is_in_doubt:
                yield StepInDoubt(*step, call.operation)
            elif call.result:
                yield LateOutcome(*step, value=codec.decode_plainly(call.result[0]))
            elif call.error:
                yield LateOutcome(*step, error=_in_words(call.error))


def _steps_of_abandoned_child(backend: Backend, run_id: str, codec: Codec) -> Iterator[StepInDoubt | LateOutcome]:
    """The node saw none of them. Those that the child's own tasks gave up are listed with their own runs."""
    if not backend.run(run_id):
        return
    rows = backend.tree(run_id).runs
    outlines = [_with_mail(backend, row) for row in rows]
    left_out = {identity for outline in outlines for identity in outline.undone}
    left_out |= {
        Effect(row.id, *each).identity
        for row, outline in zip(rows, outlines, strict=True)
        for each in outline.abandoned.items()
    }
    identities, made = dict[tuple[str, int, str], str](), dict[str, LateOutcome]()
    has_intent = set[tuple[str, int, str]]()  # as an idempotent step has not
    for stored, record in Follower(backend, run_id):
        if not isinstance(record, records.OfCall):
            continue
        call = stored.run_id, record.task, record.key
        identity = identities[call] = record.identity or identities.get(call) or call_id(*call)
        if isinstance(record, records.Call):
            has_intent.add(call)
        elif isinstance(record, records.Result | records.Late) and record.value is not UNSET and call in has_intent:
            made[identity] = LateOutcome(
                stored.run_id, name_in(record.key), identity, codec.decode_plainly(record.value)
            )
    yield from (outcome for identity, outcome in made.items() if identity not in left_out)
    yield from unknown_outcomes(backend, rows)


def _in_words(error: Json) -> str:
    return f"{error['type'].rpartition('.')[2]}: {error['message']}"


def what_holds(backend: Backend, row: RunRow, progress: Progress) -> Holds | None:
    """Why a run that has just failed should keep its thread. Its records are on disk."""
    unsettled = _with_children(backend, row.id, progress)
    settled = {identity for _, each in unsettled for identity in (*each.settled, *each.undone)}
    if any(step.key not in settled for each in unsettled for step in steps_in_doubt(*each)):
        return "unknown_outcome"
    # An agent's next turn sees what its tools did, but a graph's next input would repeat those effects.
    if row.parent_id or progress.shape.kind == "agent":
        return None
    needs_its_key = any(call.needs_its_key for _, each in unsettled for call in _calls(each))
    return "effects" if needs_its_key or _took_effects(backend, row.id) else None


def _unsettled(backend: Backend, rows: list[RunRow]) -> Iterator[tuple[str, Progress]]:
    """The id and progress of each run that has not completed, with its mail applied."""
    for row in rows:
        if row.status != "completed" and row.head and (outline := load_outline(backend, row)):
            for mail in backend.mail(row.id):
                outline.apply(as_record(row, mail))
            yield row.id, outline


def _with_children(backend: Backend, run_id: str, progress: Progress) -> list[tuple[str, Progress]]:
    """A run and the descendants of its unfinished tasks. A finished task has handled any child that failed."""
    calls = (call for call in _calls(progress) if not (call.inherited or call.result or call.successor))
    ids = [call.child for call in calls if call.child]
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
    is_write = isinstance(record, records.Result) and record.write
    return is_write or not record.key.startswith("ctx.") or record.key.startswith(START_CHILD)


def _records_and_mail(backend: Backend, run_id: str) -> Iterator[records.Record]:
    """The records and mail of a whole tree, since a late result or a write to the store may still be mail."""
    yield from (record for _, record in Follower(backend, run_id))
    for row in backend.tree(run_id).runs:
        if row.status != "completed":
            yield from (as_record(row, mail) for mail in backend.mail(row.id) if mail.kind in ("late", "record"))


def left_to_undo(backend: Backend, row: RunRow) -> list[Effect]:
    """For a stored run and its descendants. It blocks."""
    progress = _with_mail(backend, row)
    return effects_left(row.id, progress, descendants_of(backend, row.id, progress.first_task), WHOLE_RUN)


def undone_by_now(backend: Backend, run_ids: Iterable[str]) -> set[str]:
    """The effects that these runs or their ancestors have undone, or are about to. A deleted run has none."""
    undone, seen, pending = set[str](), set[str](), set(run_ids)
    while pending:
        seen.add(run_id := pending.pop())
        if not (row := backend.run(run_id)):
            continue
        is_requested = any(mail.kind == "undo" for mail in backend.mail(row.id))
        progress = _with_mail(backend, row)
        undone.update(progress.undone, (identity for identity, _, _ in undos_begun(progress)))
        if row.status in UNFINISHED and (is_requested or progress.undoing):
            below = descendants_of(backend, row.id, progress.first_task)
            undone.update(effect.identity for effect in effects_left(row.id, progress, below, WHOLE_RUN))
        if (above := row.parent_id or row.starter_id) and above not in seen:
            pending.add(above)
    return undone


def undone_steps(backend: Backend, rows: list[RunRow]) -> list[str]:
    """The names of the steps that these runs undid, in the order in which they did. It blocks."""
    everyone = [_with_mail(backend, row) for row in rows if row.status != "completed" or has_undone_steps(row)]
    # A run may have been cancelled after an undo had ended, and before it recorded that step as undone.
    begun = (each for progress in everyone for each in undos_begun(progress))
    marks: dict[str, list[Json]] = {identity: [call.order, name] for identity, name, call in begun if call.result}
    for progress in everyone:
        marks |= progress.undone
    return [name for _, name in sorted(mark for mark in marks.values() if mark[1])]


def effects_left(run_id: str, own: Progress, below: list[tuple[RunRow, Progress]], scope: int) -> list[Effect]:
    """Newest first."""
    everyone = [own, *(progress for _, progress in below)]
    settled = {identity: result for progress in everyone for identity, result in progress.settled.items()}
    begun = [each for progress in everyone[1:] for each in undos_begun(progress)]
    over = {identity for progress in everyone for identity in progress.undone}
    over |= {identity for identity, _, call in begun if call.result}
    in_doubt = {identity for identity, _, _ in begun}
    found = [
        *effects_of(run_id, own, scope),
        *(each for row, progress in below for each in effects_of(row.id, progress)),
    ]
    # The undo of a step covers the steps inside it, unless it took no effect as a whole.
    covering = {effect.identity for effect in found if settled.get(effect.identity, True)}
    left = [
        effect._replace(settled=settled.get(identity), undo_began=identity in in_doubt)
        for effect in found
        if (identity := effect.identity) not in over
        and settled.get(identity, True)
        and covering.isdisjoint(effect.call.undo.get("within", ()))
    ]
    return sorted(left, key=lambda effect: effect.call.order, reverse=True)


def descendants_of(
    backend: Backend, run_id: str, first_task: int, scope: int = WHOLE_RUN, *, all_rounds: bool = False
) -> list[tuple[RunRow, Progress]]:
    """The children from before a `continue_as_new` are left out, unless `all_rounds`."""
    found, first_tasks = [], {run_id: first_task}
    for row in backend.tree(run_id).everyone[1:]:
        task, parent_id = task_at(row.address), row.parent_id or row.starter_id
        is_in_scope = parent_id != run_id or scope in (WHOLE_RUN, task)
        if is_in_scope and parent_id in first_tasks and task >= first_tasks[parent_id]:
            found.append((row, progress := _with_mail(backend, row)))
            first_tasks[row.id] = 0 if all_rounds else progress.first_task
    return found


def _with_mail(backend: Backend, row: RunRow) -> Progress:
    """The run's outline, which has no state."""
    mail = backend.mail(row.id)  # first, since it moves from there into the journal
    if not row.head or not (outline := load_outline(backend, row)):
        return Progress(Codec())
    for each in mail:
        if each.kind != "request":
            outline.apply(as_record(row, each))
    return outline
