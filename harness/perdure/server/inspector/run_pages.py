"""The inspector's pages about one run."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import APIRouter, Request, Response

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.progress import UNDO_NODE
from perdure_graph.runs import Run, Usage, total_usage

from ..core import (
    BY_URGENCY,
    Cursor,
    Form,
    Id,
    Site,
    SiteDep,
    needs,
    next_offset,
    parse_offset,
    was_undone,
)
from .conversation import conversation_of
from .forms import MISSING, form_for, given_in
from .layout import lay_out
from .question_pages import card_for
from .rendering import BRIEF_WAIT, PAGE, page, redirect
from .timeline import timeline_of, times_of

router = APIRouter(prefix="/runs/{run_id}")

_TASKS, _MAX_CONVERSATIONS, _FAMILY = 20, 10, 200
_UPDATE = form_for({"type": "object"}, "The update", required=False)
_LIMIT_NAMES = ("steps", "tokens", "cost_usd", "seconds")
_LIMITS = form_for({"type": "object", "properties": {name: {"type": "number"} for name in _LIMIT_NAMES}}, "Limits")


class Member(NamedTuple):
    depth: int
    row: RunRow
    own: Usage
    total: Usage


async def _tab(
    site: Site, request: Request, run_id: str, tab: str, read: Callable[[list[RunRow]], Awaitable[dict[str, Any]]]
) -> Response:
    """One tab of a run's page. `read` gives its values, unless the browser's copy is still current."""
    version = await asyncio.to_thread(site.internals.etag, run_id)
    if request.headers.get("if-none-match") == version:
        return Response(status_code=304)
    response = await _render(site, request, run_id, tab, 200, await read(await site.internals.family(run_id)))
    response.headers["etag"] = version
    return response


async def _render(site: Site, request: Request, run_id: str, tab: str, status: int, values: dict[str, Any]) -> Response:
    run, family = await site.internals.run_with_family(run_id)
    root = await site.internals.root(run_id)
    values |= {
        "run": run,
        "root": root,
        "tab": tab,
        "limits": _LIMITS,
        "kept": request.query_params.get("kept"),
        "descendants": len(family) - 1,
        "undoing": await site.internals.is_undoing(run),
        "undone": await asyncio.to_thread(was_undone, run),
        "may_resume": not await _is_past_resuming(site, run if root.id == run.id else await site.rt.get(root.id)),
        "orphan": await site.internals.is_orphan(family[0]),
        "cards": [card_for(request, question) for question in run.questions[:5]],
    }
    return await page(request, f"run_{tab}.html", status, **values)


async def _is_past_resuming(site: Site, root: Run[Any]) -> bool:
    return await site.internals.is_undoing(root) or await asyncio.to_thread(was_undone, root)


@router.get("")
@needs("read")
async def overview(
    site: SiteDep, request: Request, run_id: Id, node: str | None = None, cursor: Cursor = None
) -> Response:
    offset = parse_offset(cursor)

    async def read(family: list[RunRow]) -> dict[str, Any]:
        activity = await site.activity(run_id)
        end = site.internals.now() if family[0].status in UNFINISHED else activity.last
        if activity.status == "running" and await site.internals.is_orphan(await site.internals.row(run_id)):
            activity.record_outage(end)
        tasks = [task for task in activity.tasks.values() if node in (None, task.node)]
        if len(tasks) > _TASKS:  # so that failures and retries are on the first page
            tasks.sort(key=lambda task: (BY_URGENCY.index(task.status), not task.retries))
        nodes, edges = activity.shape.outline() if activity.shape else ([], [])
        return {
            "activity": activity,
            "UNDO_NODE": UNDO_NODE,
            "drawing": await asyncio.to_thread(lay_out, tuple(nodes), tuple(edges)) if nodes else None,
            "timeline": await asyncio.to_thread(timeline_of, activity, end),
            "tasks": [(task, *times_of(task, end)) for task in tasks[offset : offset + _TASKS]],
            "task_count": len(tasks),
            "node": node,
            "cursor": cursor,
            "next_cursor": next_offset(offset, _TASKS, len(tasks)),
        }

    return await _tab(site, request, run_id, "overview", read)


@router.get("/conversation")
@needs("read")
async def conversation(site: SiteDep, request: Request, run_id: Id, cursor: Cursor = None) -> Response:
    async def read(family: list[RunRow]) -> dict[str, Any]:
        talks = [(family[0], await conversation_of(site, run_id, parse_offset(cursor)))]
        # A graph has no messages of its own, so those of its agents, which are child runs, are shown.
        others = [] if cursor or any(turn.message for turn in talks[0][1].turns) else family[1:]
        talks += [(row, await conversation_of(site, row.id, 0)) for row in others[:_MAX_CONVERSATIONS]]
        talks = [(row, talk) for row, talk in talks if talk.turns]
        return {"talks": talks, "cursor": cursor, "unshown": len(others[_MAX_CONVERSATIONS:])}

    return await _tab(site, request, run_id, "conversation", read)


@router.get("/children")
@needs("read")
async def children(site: SiteDep, request: Request, run_id: Id, cursor: Cursor = None) -> Response:
    offset = parse_offset(cursor)

    async def read(family: list[RunRow]) -> dict[str, Any]:
        next_cursor = next_offset(offset, _FAMILY, len(family))
        members = await asyncio.to_thread(_lineage, family)
        return {"members": members[offset : offset + _FAMILY], "cursor": cursor, "next_cursor": next_cursor}

    return await _tab(site, request, run_id, "children", read)


def _lineage(family: list[RunRow]) -> list[Member]:
    """Each run before its children, with what it and all below it have spent."""
    below = defaultdict(list)
    for row in sorted(family[1:], key=lambda row: row.created_at):
        below[row.parent_id].append(row)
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
async def checkpoints(site: SiteDep, request: Request, run_id: Id, at: str | None = None) -> Response:
    return await _tab(site, request, run_id, "checkpoints", lambda family: _checkpoints(site, family[0], at))


async def _checkpoints(site: Site, row: RunRow, at: str | None) -> dict[str, Any]:
    found = await site.checkpoints(row)
    detail = await site.checkpoint(at or found[0].id, found) if found or at else None
    first = found.index(detail.checkpoint) // PAGE * PAGE if detail else 0
    return {"checkpoints": found, "first": first, "size": PAGE, "detail": detail, "typed": {}, "error": None}


@router.post("/fork")
@needs("manage")
async def fork(site: SiteDep, request: Request, run_id: Id, at: str, form: Form) -> Response:
    try:
        run = await site.fork(at, _given(_UPDATE.read(form)), form.get("thread") or None, BRIEF_WAIT)
    except InvalidInput as error:
        values = await _checkpoints(site, await site.internals.row(run_id), at) | {"typed": form, "error": str(error)}
        return await _render(site, request, run_id, "checkpoints", 422, values)
    return redirect(request, "runs", run.id)


@router.post("/cancel")
@needs("cancel")
async def cancel(site: SiteDep, request: Request, run_id: Id, undo: bool = False) -> Response:
    await site.cancel(run_id, undo, BRIEF_WAIT)
    return redirect(request, "runs", run_id)


@router.post("/resume")
@needs("manage")
async def resume(site: SiteDep, request: Request, run_id: Id, form: Form) -> Response:
    await site.resume(run_id, _LIMITS.read(form), _given(_UPDATE.read(form)), BRIEF_WAIT)
    return redirect(request, "runs", run_id)


@router.post("/signal")
@needs("signal")
async def signal(site: SiteDep, request: Request, run_id: Id, form: Form) -> Response:
    thread, value = (await site.internals.row(run_id)).thread, given_in(form, "v", "The value")
    taken = await site.signal(thread, form.get("name", ""), value, None, BRIEF_WAIT)
    return redirect(request, "runs", run_id, kept=None if taken else form["name"])


def _given(value: Any) -> Any:
    return None if value is MISSING else value
