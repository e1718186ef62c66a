"""The inspector's pages about one run."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.engine import new_id
from perdure_graph.runs import Run, Usage, total_usage
from perdure_session.message import from_agent_fields

from ...display import plain
from ..core import (
    BY_URGENCY,
    Form,
    Id,
    Ordinal,
    Site,
    SiteDep,
    TaskStatus,
    checklist_of,
    closed_questions,
    is_agent,
    model_call_of,
    needs,
    recent_checklist_of,
    reply_so_far,
    runs_by_tool_call,
    was_undone,
)
from .conversation import Conversation, Place, PlaceDep, conversation_of, turns_of
from .drafts import REFUSALS, Draft, refused
from .fields import Field
from .forms import form_for
from .layout import lay_out
from .paging import PageNumber, Paging
from .question_pages import card_for
from .rendering import BRIEF_WAIT, PAGE, redirect, render
from .sent_forms import send_once
from .timeline import timeline_of, times_of

router = APIRouter(prefix="/runs/{run_id}")

_IN_ORDER, _MAX_CONVERSATIONS, _FAMILY = 20, 10, 200
_UPDATE = Field("v", "Change the state", "json", placeholder='{"field": "value"}')
_NEW_THREAD = Field("thread", "New thread", "text")
_SIGNAL, _VALUE = Field("name", "Name", "text", required=True, suggestions="signals"), Field("v", "Value")
_MOST = {"steps": "Most tasks", "tokens": "Most tokens", "cost_usd": "Most dollars", "seconds": "Most seconds"}
_LIMITS = form_for(
    {"type": "object", "properties": {key: {"type": "number", "minimum": 0, "title": _MOST[key]} for key in _MOST}},
    "Limits",
)
_MESSAGE = Field("message", "Message", "lines", required=True)
_FIELDS = {
    "update": _UPDATE,
    "message": _MESSAGE,
    "limits": _LIMITS,
    "new_thread": _NEW_THREAD,
    "signal": _SIGNAL,
    "value": _VALUE,
}


class Member(NamedTuple):
    depth: int
    row: RunRow
    own: Usage
    total: Usage


class Talk(NamedTuple):
    row: RunRow
    conversation: Conversation
    draft: str | None
    runs_by_call: dict[str, list[RunRow]]


async def _tab(
    site: Site, request: Request, run_id: str, tab: str, read: Callable[[list[RunRow]], Awaitable[dict[str, Any]]]
) -> Response:
    """One tab of a run's page. `read` gives its values, unless the browser's copy is still current."""
    version = await asyncio.to_thread(site.internals.etag, run_id)
    if request.headers.get("if-none-match") == version:
        return Response(status_code=304)
    response = await _render(site, request, run_id, tab, await read(await site.internals.family(run_id)))
    response.headers["etag"] = version
    return response


async def _render(
    site: Site, request: Request, run_id: str, tab: str, values: dict[str, Any], **refusals: Draft
) -> Response:
    """`refusals` has the form that was just sent, by its name, if that was refused."""
    run, family, descendants = await site.internals.run_with_descendants(run_id)
    root, orphan = await site.internals.root(run_id), await site.internals.is_orphan(family[0])
    has_stopped, source = run.status == "failed" or orphan, await site.internals.forked_from(family[0])
    waiting_for = await asyncio.to_thread(lambda: run.waiting_for)
    shows_state = "state" in request.query_params or not await site.internals.has_long_past(family[0])
    plan = None
    if tab in ("overview", "conversation"):
        plan = await (checklist_of(run) if shows_state else recent_checklist_of(site, family[0]))
    blank = dict.fromkeys(("resume", "steer", "fork"), Draft()) | {
        "signal": Draft({"name": next(iter(waiting_for), "")})
    }
    values |= {
        "run": run,
        "root": root,
        "tab": tab,
        "fields": _FIELDS,
        "drafts": blank | refusals,
        "reducers": site.internals.reducers(run.graph),
        "news": request.query_params.keys() & {"kept", "took", "sent"},  # of the form that led here
        "descendants": descendants,
        "undoing": await site.internals.is_undoing(run),
        "undone": await asyncio.to_thread(was_undone, run),
        "may_undo": not await _has_begun_undoing(site, run if root.id == run.id else await site.rt.get(root.id)),
        "orphan": orphan,
        "plan": plan,
        "shows_state": shows_state,
        "answers": await asyncio.to_thread(closed_questions, run) if tab == "overview" else [],
        "spending": await site.spending_of([run]),
        "parent": (await site.rows(run.parent_id)).get(run.parent_id) if run.parent_id else None,
        "waiting_for": waiting_for,
        "in_background": [row for row in family[1:] if row.starter_id],
        "may_steer": _may_steer(site, run),
        "form_keys": {name: new_id() for name in blank},
        "has_stopped": has_stopped,
        "why_not_resumable": await site.internals.why_not_resumable(family[0]) if has_stopped else None,
        "source": source,
        "source_run": next(iter((await site.rows(source.partition(":")[0])).values()), None) if source else None,
        "cards": [await card_for(site, request, question) for question in run.questions[:5]],
    }
    status = max((draft.status for draft in refusals.values()), default=200)
    return await render(request, f"run_{tab}.html", status, **values)


def _may_steer(site: Site, run: Run[Any]) -> bool:
    graph = site.internals.graphs().get(run.graph)
    return graph is not None and is_agent(graph) and run.status in UNFINISHED and site.may("submit")


async def _has_begun_undoing(site: Site, root: Run[Any]) -> bool:
    return await site.internals.is_undoing(root) or await asyncio.to_thread(was_undone, root)


@router.get("")
@needs("read")
async def overview(
    site: SiteDep,
    request: Request,
    run_id: Id,
    node: str | None = None,
    status: TaskStatus | None = None,
    page: PageNumber = 1,
) -> Response:
    return await _tab(site, request, run_id, "overview", lambda family: _overview(site, family[0], node, status, page))


async def _overview(
    site: Site, row: RunRow, node: str | None = None, status: str | None = None, page: int = 1
) -> dict[str, Any]:
    activity = await site.activity(row.id)
    end = site.internals.now() if row.status in UNFINISHED else activity.last
    tasks, failed = activity.matching(node, status), activity.matching(None, "failed")
    if len(tasks) > _IN_ORDER:  # so that failures and retries are at the top
        tasks.sort(key=lambda task: (BY_URGENCY.index(task.status), not task.retries))
    nodes, edges = activity.shape.outline() if activity.shape else ([], [])
    paging = Paging(page, PAGE, len(tasks))
    return {
        "activity": activity,
        "drawing": await asyncio.to_thread(lay_out, tuple(nodes), tuple(edges)) if nodes else None,
        "timeline": await asyncio.to_thread(timeline_of, activity, end),
        "tasks": [(task, *times_of(task, end)) for task in paging.of(tasks)],
        "counts": Counter(task.status for task in activity.matching(node, None)),
        "node": node,
        "status": status,
        "paging": paging,
        "failed_count": len(failed),
        **(await _task(site, row.id, failed[0].id) if failed and row.status == "failed" else {"task": None}),
    }


@router.get("/tasks/{task_id}")
@needs("read")
async def task(site: SiteDep, request: Request, run_id: Id, task_id: Ordinal, page: PageNumber = 1) -> Response:
    async def read(_family: list[RunRow]) -> dict[str, Any]:
        values = await _task(site, run_id, task_id, page)
        return values | {"activity": await site.activity(run_id)}

    return await _tab(site, request, run_id, "task", read)


async def _task(site: Site, run_id: str, task_id: int, page: int | None = None) -> dict[str, Any]:
    """With no page, it is the last, which has the calls that led up to a failure."""
    detail = await site.task(run_id, task_id)
    paging = Paging(page or len(detail.calls) + 1, PAGE, len(detail.calls))
    children = await site.rows(*(call.run_id for call in paging.of(detail.calls) if call.run_id))
    return {"task": detail, "call_paging": paging, "child_rows": children}


@router.get("/conversation")
@needs("read")
async def conversation(site: SiteDep, request: Request, run_id: Id, place: PlaceDep) -> Response:
    async def read(family: list[RunRow]) -> dict[str, Any]:
        talks = [await _talk(site, family[0], place, family)]
        # A graph has no messages of its own, so those of its agents, which are child runs, are shown.
        others = [] if place.offset or any(turn.message for turn in talks[0].conversation.turns) else family[1:]
        talks += [await _talk(site, row, Place(latest=place.latest), family) for row in others[:_MAX_CONVERSATIONS]]
        return {
            "talks": [each for each in talks if each.conversation.turns or each.draft],
            "unshown": len(others[_MAX_CONVERSATIONS:]),
        }

    return await _tab(site, request, run_id, "conversation", read)


async def _talk(site: Site, row: RunRow, place: Place, family: list[RunRow]) -> Talk:
    # The draft is read first, so that a reply which ends meanwhile is in both, and never in neither.
    draft, found = await reply_so_far(site, row), await conversation_of(site, row.id, place)
    last = found.turns[-1].message if found.turns else None
    if found.next or (draft and last and last.role == "assistant" and last.content.startswith(draft)):
        draft = None
    return Talk(row, found, draft, await runs_by_tool_call(site, row.id, family))


@router.get("/model-calls")
@needs("read")
async def model_calls(site: SiteDep, request: Request, run_id: Id, page: PageNumber = 1) -> Response:
    async def read(_family: list[RunRow]) -> dict[str, Any]:
        calls = await site.rt.model_calls(run_id)
        return {"calls": calls, "paging": Paging(page, PAGE, len(calls))}

    return await _tab(site, request, run_id, "model_calls", read)


@router.get("/model-calls/{number}")
@needs("read")
async def model_call(site: SiteDep, request: Request, run_id: Id, number: Ordinal) -> Response:
    async def read(family: list[RunRow]) -> dict[str, Any]:
        call, count = await model_call_of(site, run_id, number)
        sent, replies = (
            turns_of([from_agent_fields(plain(each)) for each in messages])
            for messages in (call.request.messages, [call.reply.message] if call.reply else [])
        )
        started = await runs_by_tool_call(site, call.run_id, family)
        return {
            "call": call,
            "number": number,
            "count": count,
            "sent": sent,
            "replies": replies,
            "runs_by_call": started,
        }

    return await _tab(site, request, run_id, "model_call", read)


@router.get("/children")
@needs("read")
async def children(site: SiteDep, request: Request, run_id: Id, page: PageNumber = 1) -> Response:
    async def read(family: list[RunRow]) -> dict[str, Any]:
        paging = Paging(page, _FAMILY, len(family))
        return {"members": paging.of(await asyncio.to_thread(_lineage, family)), "paging": paging}

    return await _tab(site, request, run_id, "children", read)


def _lineage(family: list[RunRow]) -> list[Member]:
    """Each run before its children, with what it and all below it have spent."""
    below = defaultdict(list)
    for row in sorted(family[1:], key=lambda row: row.created_at):
        below[row.parent_id or row.starter_id].append(row)
    ordered, stack = [], [(0, family[0])]
    while stack:
        ordered.append(top := stack.pop())
        stack += [(top[0] + 1, child) for child in reversed(below[top[1].id])]
    members: dict[str, Member] = {}
    for depth, row in reversed(ordered):
        own = total_usage([row.usage])
        members[row.id] = Member(depth, row, own, sum((members[child.id].total for child in below[row.id]), own))
    return [*members.values()][::-1]


@router.get("/checkpoints")
@needs("read")
async def checkpoints(
    site: SiteDep, request: Request, run_id: Id, at: str | None = None, page: PageNumber = 1
) -> Response:
    return await _tab(site, request, run_id, "checkpoints", lambda family: _checkpoints(site, family[0], at, page))


async def _checkpoints(site: Site, row: RunRow, at: str | None, page: int = 1) -> dict[str, Any]:
    """The checkpoint `at` with the page that it is on, or else a page with its first."""
    found = await site.checkpoints(row)
    paging = Paging(page, PAGE, len(found))
    detail = await site.checkpoint(at or found[paging.offset].id, found) if found or at else None
    if detail:
        paging = paging._replace(wanted=found.index(detail.checkpoint) // PAGE + 1)
    return {"checkpoints": found, "paging": paging, "detail": detail}


@router.post("/fork")
@needs("manage")
async def fork(site: SiteDep, request: Request, run_id: Id, at: str, form: Form) -> Response:
    try:
        await send_once(site, run_id, form)
        run = await site.fork(at, _UPDATE.read(form, None), _NEW_THREAD.read(form, None), BRIEF_WAIT)
    except REFUSALS as error:
        values = await _checkpoints(site, await site.internals.row(run_id), at)
        return await _render(site, request, run_id, "checkpoints", values, fork=refused(form, error, _UPDATE))
    return redirect(request, "runs", run.id)


@router.post("/cancel")
@needs("cancel")
async def cancel(site: SiteDep, request: Request, run_id: Id, undo: bool = False) -> Response:
    await site.cancel(run_id, undo, BRIEF_WAIT)
    return redirect(request, "runs", run_id)


@router.post("/resume")
@needs("manage")
async def resume(site: SiteDep, request: Request, run_id: Id, form: Form) -> Response:
    try:
        await send_once(site, run_id, form)
        await site.resume(run_id, _LIMITS.read(form), _UPDATE.read(form, None), BRIEF_WAIT)
    except REFUSALS as error:
        values = await _overview(site, await site.internals.row(run_id))
        return await _render(site, request, run_id, "overview", values, resume=refused(form, error, _UPDATE, _LIMITS))
    return redirect(request, "runs", run_id)


@router.post("/signal")
@needs("signal")
async def signal(site: SiteDep, request: Request, run_id: Id, form: Form) -> Response:
    thread = (await site.internals.row(run_id)).thread
    try:
        await send_once(site, run_id, form)
        taker = await site.signal(thread, name := _SIGNAL.read(form), _VALUE.read(form, None), None, BRIEF_WAIT)
    except REFUSALS as error:
        values = await _overview(site, await site.internals.row(run_id))
        return await _render(site, request, run_id, "overview", values, signal=refused(form, error, _SIGNAL, _VALUE))
    if taker is None:
        return redirect(request, "runs", run_id, kept=name)
    # A later run of the thread may have taken it, and is then the one to look at.
    is_ours = taker.id == (await site.internals.root(run_id)).id
    return redirect(request, "runs", run_id) if is_ours else redirect(request, "runs", taker.id, took=name)


@router.post("/steer")
@needs("submit")
async def steer(site: SiteDep, request: Request, run_id: Id, form: Form) -> Response:
    """If the run has just ended, the message starts the next on its thread."""
    row, key = await site.internals.row(run_id), form.get("key") or None  # which makes a double click send one
    try:
        run = await site.submit(
            row.graph, _MESSAGE.read(form), thread=row.thread, key=key, on_busy="steer", wait=BRIEF_WAIT
        )
    except REFUSALS as error:
        values = await _overview(site, row)
        return await _render(site, request, run_id, "overview", values, steer=refused(form, error, _MESSAGE))
    return redirect(request, "runs", run.id, "conversation", latest=True, sent=run.id == run_id)
