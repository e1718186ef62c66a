"""The API's routes for history and the key-value store."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, Query

from perdure_checkpoint.errors import NotFound
from perdure_session import SessionStatus

from ..core import (
    NO_NUL,
    Cursor,
    Filter,
    Id,
    LabelFilter,
    Namespace,
    Ordinal,
    Site,
    SiteDep,
    model_call_of,
    needs,
    next_offset,
    page_of,
    parse_offset,
)
from . import models as m

if TYPE_CHECKING:
    from ...agents import ModelCall

router = APIRouter(prefix="/api")

_CONFLICT = m.failures(409)


@router.get("/runs/{run_id}/messages", tags=["history"])
@needs("read")
async def list_messages(site: SiteDep, run_id: Id, cursor: Cursor = None, limit: m.Limit = 50) -> m.Page[m.Message]:
    """What was said in a run, oldest first."""
    await site.internals.row(run_id)
    return await _messages(site, run_id, cursor, limit)


@router.get("/session/messages", tags=["history"])
@needs("read")
async def list_session_messages(
    site: SiteDep, id: Annotated[str, Query(pattern=NO_NUL)], cursor: Cursor = None, limit: m.Limit = 50
) -> m.Page[m.Message]:
    """What was said in any session of history, such as an imported one."""
    await site.session(id)
    return await _messages(site, id, cursor, limit)


async def _messages(site: Site, session_id: str, cursor: str | None, limit: int) -> m.Page[m.Message]:
    offset = parse_offset(cursor)
    items, next_cursor = page_of(
        await site.messages(session_id, limit + 1, offset), limit, lambda _: str(offset + limit)
    )
    return m.Page(items=[m.Message.model_validate(each.to_message()) for each in items], next=next_cursor)


@router.get("/runs/{run_id}/model-calls", tags=["history"])
@needs("read")
async def list_model_calls(
    site: SiteDep, run_id: Id, cursor: Cursor = None, limit: m.Limit = 50
) -> m.TwoWayPage[m.ListedModelCall]:
    """The model calls of a run and its children, oldest first, without their requests."""
    calls = list(enumerate(await site.rt.model_calls(run_id), 1))
    return m.page_at(cursor, limit, calls, lambda each: m.ListedModelCall(**_about(*each)))


@router.get("/runs/{run_id}/model-calls/{number}", tags=["history"])
@needs("read")
async def get_model_call(site: SiteDep, run_id: Id, number: Ordinal) -> m.ModelCall:
    """One model call, with its request as it was sent."""
    call, _ = await model_call_of(site, run_id, number)
    sent = {name: getattr(call.request, name) for name in ("instructions", "messages", "output_schema")}
    return m.ModelCall(
        **_about(number, call), request=m.ModelRequest(**sent, tools=[each.to_json() for each in call.request.tools])
    )


def _about(number: int, call: "ModelCall") -> dict[str, Any]:
    same = {name: getattr(call, name) for name in ("run_id", "task_id", "agent", "model", "at", "usage", "error")}
    return same | {
        "number": number,
        "is_summary": call.request.turn is None,
        "reply": call.reply and call.reply.message,
    }


@router.get("/search", tags=["history"])
@needs("read")
async def search(
    site: SiteDep,
    labels: LabelFilter,
    query: Annotated[str, Query(max_length=1000, description="Plain words, which must all be in the session.")] = "",
    agent: Filter = None,
    tool: Filter = None,
    thread: Filter = None,
    status: SessionStatus | None = None,
    imported: Annotated[m.Flag | None, Query(description="Only imported sessions, or with false only others.")] = None,
    order: Literal["relevance", "newest"] = "relevance",
    cursor: Cursor = None,
    limit: m.Limit = 20,
) -> m.Page[m.Match]:
    """Search what was said and called, in runs and imported sessions."""
    offset = parse_offset(cursor)
    page = await site.search(
        query,
        labels,
        agent_id=agent,
        tool_name=tool,
        thread_id=thread,
        status=status,
        imported=imported,
        order=order,
        limit=limit,
        offset=offset,
    )
    items = [
        m.Match(
            id=session.id,
            agent=session.agent_definition_id,
            thread=session.thread_id,
            labels=session.labels,
            status=session.status,
            started_at=session.started_at,
            snippets=[m.Snippet.model_validate(snippet) for snippet in page.snippets[session.id]],
        )
        for session in page.sessions
    ]
    return m.Page(items=items, next=next_offset(offset, limit, page.total))


@router.get("/costs", tags=["history"])
@needs("read")
async def list_costs(
    site: SiteDep,
    labels: LabelFilter,
    by: Annotated[
        str, Query(pattern=r"^(agent|model|day|label:[^\x00]+)$", description="agent, model, day or label:NAME.")
    ] = "agent",
    since: m.Day = None,
    until: m.Day = None,
) -> m.Page[m.Cost]:
    """Spending from one UTC day through another."""
    lines = await site.costs(by, labels, since, until)
    return m.Page(items=[m.Cost.model_validate(line) for line in lines], next=None)


@router.get("/store/items", tags=["store"])
@needs("read", shared=True)
async def list_items(
    site: SiteDep,
    namespace: Namespace,
    where: Annotated[str | None, Query(description='Conditions on fields, as JSON: {"total": {"$gt": 10}}')] = None,
    query: Annotated[str | None, Query(description="Rank by meaning, with the app's embeddings. One page.")] = None,
    key: Annotated[str | None, Query(description="Only the items that have this key.")] = None,
    cursor: Cursor = None,
    limit: m.Limit = 50,
) -> m.ItemPage:
    """The items at or under a namespace, in order."""
    return m.ItemPage.model_validate(await site.items(namespace, cursor, limit, where=where, key=key, query=query))


@router.get("/store/namespaces", tags=["store"])
@needs("read", shared=True)
async def list_namespaces(
    site: SiteDep,
    namespace: Namespace,
    depth: Annotated[int | None, Query(ge=0, le=32, description="Cut each to so many parts.")] = None,
    cursor: Cursor = None,
    limit: m.Limit = 50,
) -> m.Page[list[str]]:
    """The namespaces at or under one that hold items, in order."""
    items, next_cursor = await site.namespaces(namespace, depth, cursor, limit)
    return m.Page(items=[list(parts) for parts in items], next=next_cursor)


@router.get("/store/item", tags=["store"])
@needs("read", shared=True)
async def get_item(site: SiteDep, namespace: Namespace, key: str) -> m.Item:
    """One item, as plain JSON."""
    if item := await site.rt.store.item(namespace, key, plain=True):
        return m.Item.model_validate(item)
    raise NotFound(f"There is no item {key!r:.80} in the namespace {namespace!r:.200}.")


@router.put("/store/item", tags=["store"], responses=_CONFLICT)
@needs("manage", shared=True)
async def put_item(site: SiteDep, namespace: Namespace, key: str, body: m.Put) -> m.Stored:
    """Store a value."""
    return m.Stored(
        version=await site.rt.store.put(namespace, key, body.value, ttl=body.ttl, if_version=body.if_version)
    )


@router.delete("/store/item", tags=["store"], responses=_CONFLICT)
@needs("manage", shared=True)
async def delete_item(
    site: SiteDep, namespace: Namespace, key: str, if_version: Annotated[int | None, Query(ge=0, le=2**53)] = None
) -> m.Deleted:
    """Remove an item, and say whether there was one."""
    return m.Deleted(deleted=await site.rt.store.delete(namespace, key, if_version=if_version))
