"""What the API and the inspector both do with the Runtime."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from fastapi import Depends, Request

from perdure_checkpoint.errors import InvalidInput, NotFound, did_you_mean
from perdure_checkpoint.storage import RunRow, Status
from perdure_graph.definition import Graph
from perdure_graph.errors import Interrupted
from perdure_graph.runs import Limits, Question, Run, RunFailed
from perdure_session import SessionMessage

from ...display import plain
from ...runtime import AsyncRuntime, Checkpoint
from ...store import Item
from .access import Access
from .activity import RunActivity, read_activity
from .internals import Internals
from .problems import Problem
from .requests import parse_json
from .shutdown import host_stopping

T = TypeVar("T")


class Change(NamedTuple):
    """For `appended`, `after` holds only the new items."""

    path: list[str]
    kind: Literal["added", "removed", "replaced", "appended"]
    before: Any
    after: Any


class CheckpointDetail(NamedTuple):
    """A checkpoint, with its state as JSON and what changed there."""

    checkpoint: Checkpoint
    state: Any
    changes: list[Change]


class Site:
    """One server's Runtime and settings, with the operations that its API and its pages share."""

    def __init__(self, rt: AsyncRuntime, access: Access, read_only: bool) -> None:
        self.rt, self.access, self.read_only = rt, access, read_only
        self.internals = Internals(rt)

    def graph(self, name: str) -> Graph[Any]:
        if name not in (graphs := self.internals.graphs()):
            hint = f" {did_you_mean(name, graphs)}" if graphs else ""
            raise Problem("graph_not_loaded", f"This server has no code for a graph named {name!r:.80}.{hint}")
        return graphs[name]

    async def runs(
        self,
        status: Status | None,
        graph: str | None,
        thread: str | None,
        children: bool,
        cursor: str | None,
        limit: int,
    ) -> tuple[list[Run[Any]], str | None]:
        if cursor and not await self.internals.rows(cursor):
            raise stale_cursor()
        found = await self.rt.runs(
            status=status, graph=graph, thread=thread, children=children, before=cursor or None, limit=limit + 1
        )
        return page_of(found, limit, lambda run: run.id)

    async def questions(self, cursor: str | None, limit: int) -> tuple[list[Question], str | None]:
        if cursor and not await self.internals.has_question(cursor):
            raise stale_cursor()
        return page_of(await self.rt.questions(before=cursor or None, limit=limit + 1), limit, lambda each: each.id)

    async def items(
        self, namespace: list[str], where: str | None, query: str | None, cursor: str | None, limit: int
    ) -> tuple[list[Item], str | None]:
        conditions: Any = parse_json(where, "The filter") if where else None
        if not isinstance(conditions, dict | None):
            raise InvalidInput('The filter is a JSON object, like {"total": {"$gt": 10}}.')
        parts = parse_key_cursor(cursor) if cursor else []
        after = (parts[:-1], parts[-1]) if parts else None
        found = await self.rt.store.search(
            namespace, where=conditions, query=query, after=after, limit=limit + 1, plain=True
        )
        items, next_cursor = page_of(found, limit, lambda item: json.dumps([*item.namespace, item.key]))
        return items, next_cursor if query is None else None

    async def messages(self, session_id: str, limit: int, offset: int) -> list[SessionMessage]:
        """A run has no session while it is queued, or after history's retention."""
        try:
            return await self.rt.history.list_messages(session_id, limit=limit, offset=offset)
        except NotFound:
            return []

    async def activity(self, run_id: str) -> RunActivity:
        return await asyncio.to_thread(lambda: read_activity(self.internals.replay(run_id)))

    async def checkpoints(self, row: RunRow) -> list[Checkpoint]:
        return [each for each in await self.rt.checkpoints(row.thread) if each.run_id == row.id]

    async def checkpoint(self, checkpoint_id: str, among: list[Checkpoint] | None = None) -> CheckpointDetail:
        if among is None:
            row = await self._run_of(checkpoint_id)
            among = await self.checkpoints(row) if row else []
        for checkpoint in among:
            if checkpoint.id == checkpoint_id:
                return await asyncio.to_thread(self._detail, checkpoint)
        raise NotFound(f"There is no checkpoint {checkpoint_id!r:.80}, or it has been pruned.")

    def _detail(self, checkpoint: Checkpoint) -> CheckpointDetail:
        before, state = plain(self.internals.state_before(checkpoint)), plain(checkpoint.state)
        return CheckpointDetail(checkpoint, state, changes(before or {}, state))

    async def _run_of(self, checkpoint_id: str) -> RunRow | None:
        run_id = checkpoint_id.partition(":")[0]
        return (await self.internals.rows(run_id)).get(run_id)

    async def submit(
        self, name: str, given: Any, thread: str | None, limits: Limits | None, key: str | None, wait: float
    ) -> Run[Any]:
        run = await self.rt.submit(self.graph(name), given, thread=thread, limits=limits, key=key)
        if not wait:
            return run
        waiting, stopping = asyncio.create_task(self.rt.wait(run.id, wait)), asyncio.create_task(host_stopping())
        try:
            await asyncio.wait([waiting, stopping], return_when=asyncio.FIRST_COMPLETED)
            with suppress(TimeoutError, Interrupted):  # after an error, the client would queue a second run
                if waiting.done():
                    return waiting.result()
        finally:
            waiting.cancel()
            stopping.cancel()
        return await self.rt.get(run.id)

    async def resume(self, run_id: str, limits: dict[str, Any], update: Any, wait: float) -> Run[Any]:
        """Limits that are not given stay as they were."""
        root = await self.internals.root(run_id)
        self._require_code(root.graph, "resume its runs")
        if limits and root.status == "pending":
            raise InvalidInput(f"Run {root.id} is still queued, with its own limits. Resume it without any.")
        raised = Limits(**limits) if limits else None
        return await even_if_failed(self.rt.resume(run_id, limits=raised, update=update, wait=wait))

    async def fork(self, checkpoint_id: str, update: Any, thread: str | None, wait: float) -> Run[Any]:
        if row := await self._run_of(checkpoint_id):
            self._require_code(row.graph, "fork its runs")
        return await even_if_failed(self.rt.fork(checkpoint_id, update, thread, wait=wait))

    def _require_code(self, graph: str, to: str) -> None:
        if not self.internals.has_code(graph):
            raise Problem("graph_not_loaded", f"This server has no code for graph {graph!r}, so it cannot {to}.")


def changes(before: Any, after: Any, path: tuple[str, ...] = ()) -> list[Change]:
    """The differences between two values that are plain JSON."""
    if isinstance(before, dict) and isinstance(after, dict):
        found = [Change([*path, key], "removed", value, None) for key, value in before.items() if key not in after]
        for key, value in after.items():
            found += (
                changes(before[key], value, (*path, key))
                if key in before
                else [Change([*path, key], "added", None, value)]
            )
        return found
    if type(before) is type(after) and before == after:
        return []
    if isinstance(before, list) and isinstance(after, list) and after[: len(before)] == before:
        return [Change(list(path), "appended", None, after[len(before) :])]
    return [Change(list(path), "replaced", before, after)]


async def even_if_failed(work: Awaitable[T]) -> T | Run[Any]:
    """Return a failed run rather than raise, since the request that started it did succeed."""
    try:
        return await work
    except RunFailed as failure:
        return failure.run


def page_of(found: list[T], limit: int, cursor_of: Callable[[T], str]) -> tuple[list[T], str | None]:
    """A page and the next one's cursor. Fetch `limit + 1` items, since the extra one shows that there are more."""
    return found[:limit], cursor_of(found[limit - 1]) if len(found) > limit else None


def next_offset(offset: int, limit: int, total: int) -> str | None:
    """The next page's cursor, in a list that is paged by position."""
    return str(offset + limit) if offset + limit < total else None


def stale_cursor() -> Problem:
    return Problem(
        "invalid_input", "The cursor is not one of this list's, or its item is gone.", "Start from the first page."
    )


def parse_offset(cursor: str | None) -> int:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise stale_cursor()
    return int(cursor or 0)


def parse_key_cursor(cursor: str) -> list[str]:
    try:
        parts = parse_json(cursor, "The cursor")
    except InvalidInput:
        raise stale_cursor() from None
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise stale_cursor()
    return parts


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


SiteDep = Annotated[Site, Depends(_site)]
