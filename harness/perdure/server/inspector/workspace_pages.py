"""The inspector's pages about the whole workspace."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from perdure_checkpoint.errors import InvalidInput, NotFound
from perdure_checkpoint.storage import Status
from perdure_session import CostLine

from ..core import (
    Cursor,
    Filter,
    Form,
    LabelFilter,
    Namespace,
    SiteDep,
    needs,
)
from .conversation import PlaceDep, conversation_of
from .formats import pairs
from .paging import PageNumber, Paging
from .rendering import PAGE, link, redirect, render

router = APIRouter()

_MATCHES, _NAMESPACES, _MAX_DAYS = 20, 60, 366


@router.get("/")
@needs("read")
async def runs(
    site: SiteDep,
    request: Request,
    labels: LabelFilter,
    status: Status | Literal[""] = "",
    graph: Filter = "",
    thread: Filter = "",
    children: bool = False,
    cursor: Cursor = None,
) -> Response:
    found, next_cursor = await site.runs(status or None, graph or None, thread or None, labels, children, cursor, PAGE)
    filters = {"status": status, "graph": graph, "thread": thread, "label": pairs(labels), "children": children}
    names = sorted({*site.internals.graphs(), *(run.graph for run in found)})
    values: dict[str, Any] = {"filters": filters, "statuses": get_args(Status), "names": names, "cursor": cursor}
    values["spending"] = await site.spending_of(found)
    return await render(request, "runs.html", runs=found, next_cursor=next_cursor, **values)


@router.post("/confirm-restore")
@needs("manage", shared=True)
async def confirm_restore(site: SiteDep, request: Request) -> Response:
    await site.rt.confirm_restore()
    return redirect(request)


@router.get("/search")
@needs("read")
async def search(
    site: SiteDep,
    request: Request,
    labels: LabelFilter,
    query: Annotated[str, Query(max_length=1000)] = "",
    thread: Filter = "",
    imported: bool = False,
    page: PageNumber = 1,
) -> Response:
    query, found = query.replace("\0", " ").strip(), None
    filters = {"query": query, "label": pairs(labels), "thread": thread, "imported": imported}
    if any(filters.values()):
        options = {
            "thread_id": thread or None,
            "imported": imported or None,
            "order": "relevance" if query else "newest",
        }
        found = await site.search(query, labels, limit=_MATCHES, offset=(page - 1) * _MATCHES, **options)
    holders = {each.session_id for snippets in found.snippets.values() for each in snippets} if found else ()
    runs = await site.rows(*{*holders, *(session.id for session in found.sessions)}) if found else {}
    # History knows nothing of a queued run, so a thread's name and a run's id are also looked up here.
    on_thread, _ = await site.runs(None, None, query, labels, True, None, 1)
    named = [*on_thread, *(await site.rows(query)).values()]
    values = {"runs": runs, "named": named[0] if named and query not in runs else None, "filters": filters}
    paging = Paging(page, _MATCHES, found.total if found else 0)
    return await render(request, "search.html", query=query, found=found, paging=paging, **values)


@router.get("/session")
@needs("read")
async def session(site: SiteDep, request: Request, id: str, place: PlaceDep) -> Response:
    """A conversation that has no run here: it was imported, or recorded by hand."""
    found, tree = await site.session(id), await site.rt.history.get_session_tree(id)
    talk = await conversation_of(site, id, place)
    return await render(request, "session.html", session=found, spending=tree.own, talk=talk)


@router.get("/store")
@needs("read", shared=True)
async def store(
    site: SiteDep,
    request: Request,
    namespace: Namespace,
    where: str = "",
    key: str = "",
    cursor: Cursor = None,
    after: Cursor = None,
) -> Response:
    """`cursor` pages the items, and `after` the namespaces below this one."""
    below, more = await site.namespaces(namespace, len(namespace) + 1, after, _NAMESPACES)
    found, complaint = None, None
    try:
        found = await site.items(namespace, cursor, PAGE, where=where.strip(), key=key or None)
        if key:  # which may also be the name of a namespace that is on a later page
            below, more = await site.namespaces([*namespace, key], len(namespace) + 1, None, 1)
    except InvalidInput as error:
        complaint = str(error)
    below = [each for each in below if len(each) > len(namespace)]
    values = {"namespace": namespace, "where": where, "key": key, "cursor": cursor, "after": after, "more": more}
    return await render(
        request, "store.html", 200 if found else 422, found=found, below=below, error=complaint, **values
    )


@router.get("/costs")
@needs("read")
async def costs(
    site: SiteDep,
    request: Request,
    labels: LabelFilter,
    days: Annotated[int, Query(ge=1, le=_MAX_DAYS)] = 30,
    group: Filter = "",
) -> Response:
    today = datetime.fromtimestamp(site.internals.now(), UTC).date()
    since = today - timedelta(days - 1)

    async def spent_by(by: str) -> list[CostLine]:
        return [line for line in await site.costs(by, labels, since) if _is_spent(line)]

    spent = await spent_by("day")
    values = {"agents": await spent_by("agent"), "models": await spent_by("model"), "spent": spent}
    values["groups"] = await spent_by(f"label:{group}") if group else []
    by_day: dict[str | None, CostLine | None] = {str(since + timedelta(n)): None for n in range(days)}
    by_day |= {line.key: line for line in spent}
    return await render(request, "costs.html", days=days, group=group, label=pairs(labels), by_day=by_day, **values)


def _is_spent(line: CostLine) -> bool:
    return bool(line.input_tokens or line.output_tokens or line.known_cost_usd)


@router.get("/sign-in")
@needs("nothing")
async def sign_in_form(site: SiteDep, request: Request, next: str = "/", token: str | None = None) -> Response:
    """With a `token`, this is the link that `perdure serve` prints."""
    if not site.access.token:
        raise NotFound("This server has no token to sign in with.")
    if token is not None:
        return await sign_in(site, request, {"token": token, "next": next})
    return await render(request, "sign_in.html", next=next, wrong=False)


@router.post("/sign-in")
@needs("nothing")
async def sign_in(site: SiteDep, request: Request, form: Form) -> Response:
    target = form.get("next", "/")
    if not site.access.is_token(form.get("token", "").strip()):
        return await render(request, "sign_in.html", 401, next=target, wrong=True)
    # Only ever to a page of ours: browsers read `//host` and `/\host` as another site.
    ours = re.fullmatch(r"/[a-z?][!-~]*", target)
    response = RedirectResponse(link(request) + (quote(target[1:], safe="/?&=%+") if ours else ""), 303)
    site.access.sign_in(request, response)
    return response


@router.post("/sign-out")
@needs("nothing")
async def sign_out(site: SiteDep, request: Request) -> Response:
    site.access.sign_out(request, response := redirect(request))
    return response
