"""What the API and the inspector both do with the Runtime. Only this module looks behind its public operations."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Depends, Request

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput, NotFound, did_you_mean
from perdure_checkpoint.storage import UNFINISHED, RunRow, Status
from perdure_graph import OFFSET_BITS, Graph, Interrupted, Limits, Question, Run, RunFailed, question_from
from perdure_session import SessionMessage

from ..display import plain
from ..runtime import AsyncRuntime, Checkpoint, open_question
from .access import Access
from .changes import Change, changes
from .host import host_stopping
from .problems import Problem
from .story import Story, read_story

T = TypeVar("T")


class Moment(NamedTuple):
    """A checkpoint, with its state as JSON and what changed there."""

    checkpoint: Checkpoint
    state: Any
    changes: list[Change]


class Site:
    def __init__(self, rt: AsyncRuntime, access: Access, read_only: bool) -> None:
        self.rt, self.access, self.read_only = rt, access, read_only
        self._backend, self._catalog = rt._backend, rt._catalog

    def now(self) -> float:
        return self.rt._open.clock()

    def graphs(self) -> dict[str, Graph[Any]]:
        """Those that may be submitted. One that is only some graph's child may count on its parent's checks."""
        return self._catalog.chosen()

    def has_code(self, graph: str) -> bool:
        return graph in self._catalog.graphs

    def graph(self, name: str) -> Graph[Any]:
        if name not in (graphs := self.graphs()):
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
        if cursor and not await asyncio.to_thread(self._backend.run, cursor):
            raise stale_cursor()
        found = await self.rt.runs(
            status=status, graph=graph, thread=thread, children=children, before=cursor or None, limit=limit + 1
        )
        return page_of(found, limit, lambda run: run.id)

    async def require_question(self, cursor: str | None) -> None:
        if cursor and not await asyncio.to_thread(self._backend.question, cursor):
            raise stale_cursor()

    async def row(self, run_id: str) -> RunRow:
        return await asyncio.to_thread(self._catalog.row, run_id)

    async def rows(self, run_ids: list[str]) -> dict[str, RunRow]:
        """Those that exist."""
        return await asyncio.to_thread(lambda: {row.id: row for row in map(self._backend.run, run_ids) if row})

    async def root(self, run_id: str) -> RunRow:
        return await asyncio.to_thread(self._catalog.root_of, run_id)

    async def listed(self, run_id: str) -> tuple[Run[Any], list[RunRow]]:
        """A run whose state is read only if it is used, and its family."""
        tree = await asyncio.to_thread(self._backend.tree, run_id)
        return await asyncio.to_thread(self._catalog.listed, tree), tree.runs

    async def open_questions(self, most: int) -> int:
        return len(await asyncio.to_thread(lambda: self._backend.questions(now=self.now(), limit=most)))

    async def question(self, question_id: str) -> tuple[Question, AlreadyAnswered | None]:
        """A question that need not be open, and what closed it."""
        row = await asyncio.to_thread(self._backend.question, question_id)
        try:
            return question_from(open_question(row, question_id, self.now())), None
        except AlreadyAnswered as closed:
            assert row
            return question_from(row), closed

    async def family(self, run_id: str) -> list[RunRow]:
        """A run, followed by its descendants."""
        return (await asyncio.to_thread(self._backend.tree, run_id)).runs

    async def is_orphan(self, row: RunRow) -> bool:
        return row.status == "running" and not await asyncio.to_thread(self._backend.is_alive, row.owner)

    async def version(self, run_id: str) -> str:
        """Differs whenever a run's pages may, and costs no reading of its journal."""
        facts = await asyncio.to_thread(self._changing_facts, run_id)
        return hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()

    def _changing_facts(self, run_id: str) -> list[Any]:
        tree = self._backend.tree(run_id).at(self.now())
        run = tree.runs[0]
        pace = 2 if run.status == "running" else 30  # since ages and open bars move with the clock
        ahead = self._backend.last_started(run.thread) if run.status == "pending" else None
        return [
            [(row.head, row.status, row.holds, row.restored) for row in tree.runs],
            [each.id for each in tree.questions],
            [len(self._backend.mail(row.id)) for row in tree.runs if row.status == "cancelled"],  # late outcomes
            ahead and ahead.holds,
            self.now() // pace,
        ]

    async def has_stopped(self, run_id: str, after: int, through_waits: bool) -> bool:
        """Whether `events` would end at once with nothing."""
        row = await self.row(run_id)
        waits = row.status == "waiting" and not through_waits
        if row.status in UNFINISHED and not (waits and not await asyncio.to_thread(self.rt._open.engine.is_due, row)):
            return False
        records = await asyncio.to_thread(self._backend.follow, after >> OFFSET_BITS, 1, run_id)
        return not records

    async def messages(self, session_id: str, limit: int, offset: int) -> list[SessionMessage]:
        """A run has no session while it is queued, or after history's retention."""
        try:
            return await self.rt.history.list_messages(session_id, limit=limit, offset=offset)
        except NotFound:
            return []

    async def story(self, run_id: str) -> Story:
        return await asyncio.to_thread(read_story, self._backend, run_id)

    async def checkpoints(self, row: RunRow) -> list[Checkpoint]:
        return [each for each in await self.rt.checkpoints(row.thread) if each.run_id == row.id]

    async def moment(self, checkpoint_id: str, among: list[Checkpoint] | None = None) -> Moment:
        if among is None:
            row = await asyncio.to_thread(self._backend.run, checkpoint_id.partition(":")[0])
            among = await self.checkpoints(row) if row else []
        for checkpoint in among:
            if checkpoint.id == checkpoint_id:
                return await asyncio.to_thread(self._moment, checkpoint)
        raise NotFound(f"There is no checkpoint {checkpoint_id!r:.80}, or it has been pruned.")

    def _moment(self, checkpoint: Checkpoint) -> Moment:
        before = checkpoint._state_before()
        if before is None:  # an input, which follows what the thread's last run left
            earlier = self._backend.runs(thread=checkpoint.thread, before=checkpoint.run_id)
            before = next((self._catalog.get(row.id).state for row in earlier if row.head), None)
        state = plain(checkpoint.state)
        return Moment(checkpoint, state, changes(plain(before) or {}, state))

    async def submit(
        self, name: str, given: Any, thread: str | None, limits: Limits | None, key: str | None, wait: float
    ) -> Run[Any]:
        run = await self.rt.submit(self.graph(name), given, thread=thread, limits=limits, key=key)
        if not wait:
            return run
        waiting, stopping = asyncio.create_task(self.rt.wait(run.id, wait)), asyncio.create_task(host_stopping())
        try:
            await asyncio.wait([waiting, stopping], return_when=asyncio.FIRST_COMPLETED)
            with suppress(TimeoutError, Interrupted):  # it is queued, so an error would have the client queue another
                if waiting.done():
                    return waiting.result()
        finally:
            waiting.cancel()
            stopping.cancel()
        return await self.rt.get(run.id)

    async def resume(self, run_id: str, limits: dict[str, Any], update: Any, wait: float) -> Run[Any]:
        """Limits that are not given stay as they were."""
        root = await self.root(run_id)
        self._require_code(root.graph, "resume its runs")
        if limits and root.status == "pending":
            raise InvalidInput(f"Run {root.id} is still queued, with its own limits. Resume it without any.")
        raised = Limits(**limits) if limits else None
        return await even_if_failed(self.rt.resume(run_id, limits=raised, update=update, wait=wait))

    async def fork(self, checkpoint_id: str, update: Any, thread: str | None, wait: float) -> Run[Any]:
        if row := await asyncio.to_thread(self._backend.run, checkpoint_id.partition(":")[0]):
            self._require_code(row.graph, "fork its runs")
        return await even_if_failed(self.rt.fork(checkpoint_id, update, thread, wait=wait))

    def _require_code(self, graph: str, to: str) -> None:
        if not self.has_code(graph):
            raise Problem("graph_not_loaded", f"This server has no code for graph {graph!r}, so it cannot {to}.")


async def even_if_failed(work: Awaitable[T]) -> T | Run[Any]:
    """A run that fails is no fault of the request that set it going."""
    try:
        return await work
    except RunFailed as failure:
        return failure.run


def page_of(found: list[T], limit: int, cursor_of: Callable[[T], str]) -> tuple[list[T], str | None]:
    """`found` was asked for with a limit one higher."""
    return found[:limit], cursor_of(found[limit - 1]) if len(found) > limit else None


def stale_cursor() -> Problem:
    return Problem(
        "invalid_input", "The cursor is not one of this list's, or its item is gone.", "Start from the first page."
    )


def offset_in(cursor: str | None) -> int:
    if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise stale_cursor()
    return int(cursor or 0)


async def _site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


TheSite = Annotated[Site, Depends(_site)]
