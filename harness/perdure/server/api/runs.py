"""The API's routes for graphs, runs, checkpoints, questions and signals."""

import asyncio
import bisect
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response

from perdure_checkpoint.errors import InvalidInput, NotFound
from perdure_checkpoint.storage import Status
from perdure_graph.definition import Shape
from perdure_graph.runs import Limits, QuestionKind, Run

from ...display import shape_json
from ..core import (
    Answer,
    Cursor,
    Filter,
    Id,
    LabelFilter,
    Ordinal,
    QuestionFilters,
    SiteDep,
    TaskStatus,
    checklist_of,
    closed_questions,
    input_schema,
    needs,
    parse_offset,
    reply_to,
    shape_of,
)
from . import models as m
from .events import event_stream

router = APIRouter(prefix="/api")

_CONFLICT = m.failures(409)
_MAX_OFFSET = 2**63 - 1


@router.get("/graphs", tags=["graphs"])
@needs("read")
async def list_graphs(site: SiteDep) -> m.Page[m.ServedGraph]:
    """The graphs that this server has the code for, and so takes runs of."""
    graphs = site.internals.graphs().values()
    items = [m.ServedGraph(**_shape(shape_of(graph)), input_schema=input_schema(graph)) for graph in graphs]
    return m.Page(items=items, next=None)


@router.post("/runs", tags=["runs"], status_code=202, responses=_CONFLICT)
@needs("submit")
async def submit_run(
    site: SiteDep,
    body: m.Submit,
    wait: m.Wait = 0,
    idempotency_key: Annotated[str | None, Header(description="Stands for the body's `key`.")] = None,
) -> m.Run:
    """Queue a run. With a key, repeating the request returns the same run."""
    if body.key and idempotency_key and body.key != idempotency_key:
        raise InvalidInput("The body's key and the Idempotency-Key header differ. Send one of them.")
    limits = Limits(**body.limits.model_dump()) if body.limits else None
    options = body.model_dump(include={"thread", "labels", "context", "at", "priority", "on_busy"})
    return await _run_response(
        await site.submit(body.graph, body.input, limits=limits, key=body.key or idempotency_key, wait=wait, **options)
    )


@router.get("/runs", tags=["runs"])
@needs("read")
async def list_runs(
    site: SiteDep,
    labels: LabelFilter,
    status: Status | None = None,
    graph: Filter = None,
    thread: Filter = None,
    children: Annotated[m.Flag, Query(description="Child runs too.")] = False,
    cursor: Cursor = None,
    limit: m.Limit = 50,
) -> m.Page[m.ListedRun]:
    """Runs, newest first."""
    runs, next_cursor = await site.runs(status, graph, thread, labels, children, cursor, limit)
    return m.Page(items=await _listed_runs(runs), next=next_cursor)


@router.get("/runs/{run_id}", tags=["runs"])
@needs("read")
async def get_run(site: SiteDep, run_id: Id) -> m.RunInFull:
    """A run, with its state and what explains it."""
    run, row = await site.rt.get(run_id), await site.internals.row(run_id)
    return m.RunInFull(
        **dict(await _run_response(run)),
        answers=[m.ClosedQuestion.model_validate(each) for each in await asyncio.to_thread(closed_questions, run)],
        spending=m.Spending.model_validate(tree.total)
        if (tree := (await site.spending_of([run])).get(run_id))
        else None,
        plan=m.Plan.model_validate(plan) if (plan := await checklist_of(run)) else None,
        forked_from=await site.internals.forked_from(row),
        why_not_resumable=await site.internals.why_not_resumable(row) if run.status == "failed" else None,
    )


@router.post("/runs/{run_id}/cancel", tags=["runs"])
@needs("cancel")
async def cancel_run(
    site: SiteDep,
    run_id: Id,
    body: m.Cancel | None = None,
    # Were it ignored here, a mistake in where to put it would cancel the run, which can then never be undone.
    undo: Annotated[m.Flag, Query(description="Stands for the body's `undo`.")] = False,
    wait: m.Wait = 1,
) -> m.Run:
    """End a run and its children for good. `unknown_outcomes` has the steps that may have taken effect."""
    return await _run_response(await site.cancel(run_id, undo or bool(body and body.undo), wait))


@router.post("/runs/{run_id}/resume", tags=["runs"], responses=_CONFLICT)
@needs("manage")
async def resume_run(site: SiteDep, run_id: Id, body: m.Resume | None = None, wait: m.Wait = 1) -> m.Run:
    """Continue a failed or orphaned run. A child's id continues its root, and `update` then changes the child."""
    limits = body.limits.model_dump(exclude_unset=True) if body and body.limits else {}
    return await _run_response(await site.resume(run_id, limits, body and body.update, wait))


@router.post("/recover", tags=["runs"])
@needs("manage", shared=True)
async def recover_runs(site: SiteDep, wait: m.Wait = 1) -> m.Page[m.ListedRun]:
    """Continue every run that can go on and has no living owner, and list those that stop within `wait`."""
    return m.Page(items=await _listed_runs(await site.rt.recover(wait=wait)), next=None)


@router.post("/confirm-restore", tags=["runs"])
@needs("manage", shared=True)
async def confirm_restore(site: SiteDep) -> m.Confirmed:
    """In a restored backup, say that the original never went on, so that its runs need not ask."""
    return m.Confirmed(runs=await site.rt.confirm_restore())


@router.get(
    "/runs/{run_id}/events",
    tags=["runs"],
    response_class=Response,
    responses={
        200: {"description": "Server-sent events.", "content": {"text/event-stream": {}}},
        204: {"description": "The run has stopped, and has no later events."},
    },
)
@needs("read")
async def follow_run(
    site: SiteDep,
    run_id: Id,
    after: Annotated[int, Query(ge=0, le=_MAX_OFFSET, description="Start after the event with this id.")] = 0,
    through_waits: Annotated[m.Flag, Query(description="Stay open while the run waits.")] = False,
    last_event_id: Annotated[int | None, Header(ge=0, le=_MAX_OFFSET, description="Overrides `after`.")] = None,
) -> Response:
    """The events of a run and its children, until it ends or waits."""
    return await event_stream(site, run_id, after if last_event_id is None else last_event_id, through_waits)


@router.get("/runs/{run_id}/graph", tags=["runs"])
@needs("read")
async def get_run_graph(site: SiteDep, run_id: Id) -> m.RunGraph:
    """The graph as the run recorded it, with each node's status."""
    activity = await site.activity(run_id)
    if activity.shape is None:
        raise NotFound(f"Run {run_id} has no graph to show: it has not started, or has been pruned.")
    return m.RunGraph(
        **_shape(activity.shape), statuses={node: status for node, (status, _) in activity.nodes().items()}
    )


@router.get("/runs/{run_id}/tasks", tags=["runs"])
@needs("read")
async def list_tasks(
    site: SiteDep,
    run_id: Id,
    node: Filter = None,
    status: TaskStatus | None = None,
    cursor: Cursor = None,
    limit: m.Limit = 50,
) -> m.TwoWayPage[m.ListedTask]:
    """A run's own tasks, in the order in which they were scheduled."""
    return m.page_at(cursor, limit, (await site.activity(run_id)).matching(node, status), m.ListedTask.model_validate)


@router.get("/runs/{run_id}/tasks/{task_id}", tags=["runs"])
@needs("read")
async def get_task(site: SiteDep, run_id: Id, task_id: Ordinal) -> m.Task:
    """What a task was given, each step and child that it called, and how it failed."""
    return m.Task.model_validate(await site.task(run_id, task_id))


@router.get("/runs/{run_id}/checkpoints", tags=["checkpoints"])
@needs("read")
async def list_checkpoints(
    site: SiteDep, run_id: Id, cursor: Cursor = None, limit: m.Limit = 50
) -> m.TwoWayPage[m.ListedCheckpoint]:
    """A run's checkpoints, oldest first."""
    after, found = parse_offset(cursor), await site.checkpoint_marks(await site.internals.row(run_id))
    positions = [0, *(int(each.id.rpartition(":")[2]) for each in found)]  # a cursor is the position before its page
    first = bisect.bisect(positions, after) - 1
    return m.TwoWayPage(
        items=[m.ListedCheckpoint.model_validate(each) for each in found[first : first + limit]],
        previous=str(positions[max(first - limit, 0)]) if first else None,
        next=str(positions[first + limit]) if first + limit < len(found) else None,
    )


@router.get("/checkpoints/{checkpoint_id}", tags=["checkpoints"])
@needs("read")
async def get_checkpoint(site: SiteDep, checkpoint_id: Id) -> m.Checkpoint:
    """The state at a checkpoint, and what changed there."""
    checkpoint, state, changes = await site.checkpoint(checkpoint_id)
    listed = m.ListedCheckpoint.model_validate(checkpoint)
    return m.Checkpoint(**dict(listed), state=state, changes=[m.Change(**change._asdict()) for change in changes])


@router.post("/checkpoints/{checkpoint_id}/fork", tags=["checkpoints"], status_code=202, responses=_CONFLICT)
@needs("manage")
async def fork_checkpoint(site: SiteDep, checkpoint_id: Id, body: m.Fork | None = None, wait: m.Wait = 1) -> m.Run:
    """Run on from a checkpoint on a new thread. Every effect from there on happens anew."""
    body = body or m.Fork()
    return await _run_response(await site.fork(checkpoint_id, body.update, body.thread, wait))


async def _question_filters(
    graph: Filter = None,
    thread: Filter = None,
    kind: QuestionKind | None = None,
    text: Annotated[
        str | None, Query(max_length=1000, description="Beginnings of words in the prompt, tool, arguments or thread.")
    ] = None,
) -> QuestionFilters:
    return {"graph": graph, "thread": thread, "kind": kind, "text": text}


_Filters = Annotated[QuestionFilters, Depends(_question_filters)]


@router.get("/questions", tags=["questions"])
@needs("read")
async def list_questions(
    site: SiteDep, labels: LabelFilter, filters: _Filters, cursor: Cursor = None, limit: m.Limit = 50
) -> m.TwoWayPage[m.Question]:
    """Open questions, newest first."""
    return m.TwoWayPage[m.Question].model_validate(await site.questions(labels, filters, cursor, limit))


@router.get("/questions/count", tags=["questions"])
@needs("read")
async def count_questions(site: SiteDep, labels: LabelFilter, filters: _Filters) -> m.Counted:
    """How many open questions match."""
    return m.Counted(count=await site.count_questions(labels, filters))


@router.get("/questions/{question_id}", tags=["questions"], responses=_CONFLICT)
@needs("read")
async def get_question(site: SiteDep, question_id: Id) -> m.Question:
    """An open question. For one that is closed, the error says who answered and how."""
    return m.Question.model_validate(await site.rt.question(question_id))


@router.post("/questions/{question_id}/answer", tags=["questions"], responses=_CONFLICT)
@needs("answer")
async def answer_question(site: SiteDep, question_id: Id, body: Answer, wait: m.Wait = 1) -> m.Run:
    """Store an answer and return the root run, which goes on if this server has its code."""
    question, closed = await site.internals.question(question_id)
    try:
        reply = reply_to(question, body)
    except InvalidInput as error:
        raise closed or error from None
    return await _run_response(await site.answer(question_id, reply, body.by, wait))


@router.post("/signals", tags=["signals"], responses=_CONFLICT)
@needs("signal")
async def send_signal(site: SiteDep, body: m.Signal, wait: m.Wait = 1) -> m.Delivery:
    """Deliver a value to one `wait_for` on a thread, now or later."""
    run = await site.signal(body.thread, body.name, body.value, body.labels, wait)
    return m.Delivery(run=await _run_response(run) if run else None)


@router.post("/erase", tags=["runs"], responses=_CONFLICT)
@needs("manage")
async def erase(site: SiteDep, body: m.Erase) -> m.Erased:
    """Cancel and delete all that has these labels, and the store's items under a namespace. It cannot be undone."""
    return m.Erased(runs=await site.erase(body.labels, body.namespace))


async def _run_response(run: Run[Any]) -> m.Run:
    return await asyncio.to_thread(m.Run.model_validate, run)  # in a thread, since this may read its journal


async def _listed_runs(runs: list[Run[Any]]) -> list[m.ListedRun]:
    return await asyncio.to_thread(lambda: [m.ListedRun.model_validate(run) for run in runs])  # `held_by` is a query


def _shape(shape: Shape) -> dict[str, Any]:
    return shape_json(shape) | {"kind": shape.kind}
