"""What would go wrong with one stored run: an undo that is not found, or a task that does not replay."""

import contextvars
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from perdure_checkpoint.codec import Json, to_plain_json
from perdure_checkpoint.journal import intact_questions
from perdure_checkpoint.storage import RunRow, decode_labels

from ..calls import needs_replay
from ..definition import Graph, Plan, RecordedUndo, find_undo
from ..engine import Deps, DepsOfRun, Engine, RunInfo, as_record, fit, left_to_undo, load
from ..errors import RESUMABLE, IncompatibleGraph, summary
from ..progress import APPROVE, Progress, Task, address_of, is_denial, name_in, records
from ..redaction import SECRETS
from ..runs import question_from
from .host import Rehearsal


async def rehearse(engine: Engine, row: RunRow, *, replay: bool) -> list[str]:
    """What would go wrong with a run that fits its graph. A root answers for the undos of its whole tree."""
    problems = [] if row.parent_id else await _missing_undos(engine, row)
    if replay and (found := await engine.threads.run(_to_replay, engine, row)):
        plan, progress, tasks, own_error = found
        async with tree_of(engine, row) as (deps, given_context, context):
            for task in tasks:
                rehearsal = Rehearsal(engine, row, plan, progress, deps, given_context)
                problem = await rehearsal.replay(task, context.copy())
                if problem and not (own_error and problem.endswith(own_error)):
                    problems.append(problem)
    return problems


async def _missing_undos(engine: Engine, root: RunRow) -> list[str]:
    catalog = engine.catalog

    def steps_to_undo() -> list[tuple[Graph[Any] | None, RecordedUndo]]:
        stored = {(e.run_id, RecordedUndo.of(e.call.undo)) for e in left_to_undo(engine.backend, root)}
        plans = {run_id: catalog.find_for(catalog.row(run_id)) for run_id, _ in stored}
        graphs = {run_id: plan.graph for run_id, plan in plans.items() if plan}
        return [(graphs.get(run_id), undo) for run_id, undo in sorted(stored)]

    steps = await engine.threads.run(steps_to_undo)
    missing = [step for step in steps if not find_undo(step[0], engine.deps.value, step[1])]
    if missing and engine.deps_for:
        async with tree_of(engine, root) as (deps, _, _):
            missing = [step for step in missing if not find_undo(step[0], deps.value, step[1])]
    return [
        f"Run {root.id} could not be undone: this code has no undo for its step {name!r}. Keep that step, with its "
        "undo=, in its module, which must be imported at start-up, until the run has ended."
        for name in dict.fromkeys(undo.step for _, undo in missing)
    ]


def waiting_tasks(engine: Engine, row: RunRow, plan: Plan) -> list[tuple[Any, list[Json]]]:
    """The argument of each sent task that has begun, has not been denied, and has yet to finish its step. It blocks.

    With each come the arguments that it asked approval for and those that a person put in their place, or else None.
    """
    backend, codec = engine.backend, engine.catalog.codec(plan)
    if not (progress := _as_next_owner_has_it(engine, row, plan)):
        return []
    questions = [*backend.tree(row.id).questions, *backend.closed_questions(row.id, engine.clock())]
    asked = {
        each.address: question_from(each).arguments for each in intact_questions(questions) if each.run_id == row.id
    }
    found = []
    for task in progress.tasks.values():
        last_key, last = next((each for each in reversed(task.calls.items()) if needs_replay(*each)), ("", None))
        if not (task.arg and last) or is_denial(last_key, last) or (last.tries and last.has_outcome):
            continue
        forms = []
        for key, call in task.calls.items():
            if name_in(key) == APPROVE:
                edited = (call.result or call.answer or [{}])[0].get("arguments")
                forms += [asked.get(address_of(task.id, key))]
                forms += [] if edited is None else [to_plain_json(codec.decode_plainly(edited))]
        found.append((codec.decode(task.arg[0]), forms or [None]))
    return found


def _as_next_owner_has_it(engine: Engine, row: RunRow, plan: Plan) -> Progress | None:
    """A run with its mail taken in. None if it will never run a node again."""
    catalog, backend = engine.catalog, engine.backend
    if catalog.is_left_behind(row):
        return None
    mail = backend.mail(row.id)  # first, since it moves from there into the journal
    loaded = load(backend, row.id, catalog.codec(plan))
    if not loaded or loaded.progress.undoing or any(each.kind == "undo" for each in mail):
        return None
    fit(loaded, plan, f"Run {row.id}")
    for each in mail:
        if each.kind != "request":
            loaded.progress.apply(as_record(row, each))
    return loaded.progress


def _to_replay(engine: Engine, row: RunRow) -> tuple[Plan, Progress, list[Task], str | None] | None:
    """A run, and those of its tasks that have something to replay. It blocks.

    Last comes the error with which its own work failed it. Meeting that again says nothing about the new code.
    """
    plan = engine.catalog.find_for(row)
    # An agent's nodes call their model outside any step, and their records do not depend on the user's code.
    if not plan or plan.shape.kind == "agent" or not (progress := _as_next_owner_has_it(engine, row, plan)):
        return None
    has_failed = progress.failure is not None
    own_error = None if RESUMABLE in progress.failure_types else progress.failure
    if has_failed:
        progress.apply(records.Resume(progress.limits))
    unfinished = (task for task in progress.tasks.values() if not (task.result or task.undoes or task.afresh))
    tasks = [task for task in unfinished if any(map(needs_replay, task.calls, task.calls.values()))]
    for task in tasks:
        task.waiting, task.until, task.lingering = False, None, None
        for call in task.calls.values() if has_failed else ():
            call.missed = False  # so that a mismatch which has failed the run is reported for as long as it lasts
    return (plan, progress, tasks, own_error) if tasks else None


@asynccontextmanager
async def tree_of(engine: Engine, row: RunRow) -> AsyncIterator[tuple[Deps, Any, contextvars.Context]]:
    """The `deps` and `context` of a run's tree, and the context variables that its nodes would see."""
    catalog = engine.catalog

    def describe_root() -> RunInfo:
        root = catalog.root_of(row.id)
        loaded = load(engine.backend, root.id, catalog.codec(None))
        stored = loaded.progress.context if loaded else None
        given = None if stored is None else catalog.context_for_nodes(root, stored)
        return RunInfo(root.id, root.thread, root.graph, decode_labels(root.labels), given)

    info, context = await engine.threads.run(describe_root), contextvars.copy_context()
    deps = DepsOfRun(engine.deps_for, info, engine) if engine.deps_for else engine.deps
    context.run(SECRETS.set, deps.secrets)
    try:
        await deps.open(context)
    except Exception as error:
        raise IncompatibleGraph(f"Run {row.id} cannot go on: deps_for raised {summary(error)}") from error
    try:
        yield deps, info.context, context
    finally:
        await deps.close()
