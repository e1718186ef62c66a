"""What the API and the inspector both do with the Runtime, within the labels of whoever calls."""

import asyncio
import copy
import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar

from fastapi import Depends, Request

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput, NotFound, did_you_mean
from perdure_checkpoint.storage import Labels, RunRow, Status, has_labels
from perdure_graph.definition import Graph
from perdure_graph.errors import Interrupted, check_name
from perdure_graph.runs import Limits, Question, QuestionKind, Run, RunFailed
from perdure_session import CostLine, SearchPage, Session, SessionMessage, SessionTree

from ...display import plain
from ...runtime import AsyncRuntime, Checkpoint
from ...store import Item
from .access import Access
from .activity import RunActivity, read_activity
from .answers import as_sent, first_answer
from .callers import ACTIONS_OF, Action, Caller, Role
from .internals import CheckpointMark, Internals
from .problems import Problem, RepeatedAnswer
from .requests import parse_json
from .shutdown import host_stopping
from .tasks import TaskDetail, read_task

T = TypeVar("T")

_NEWER = "newer:"  # begins the cursor of the page before, in a list that is paged both ways
_RUN_ID = re.compile("[0-9a-f]{20}")


class QuestionFilters(TypedDict, total=False):
    graph: str | None
    thread: str | None
    kind: QuestionKind | None
    text: str | None


class QuestionPage(NamedTuple):
    items: list[Question]
    previous: str | None
    next: str | None


class Address(NamedTuple):
    namespace: tuple[str, ...]
    key: str


class ItemPage(NamedTuple):
    items: list[Item]
    damaged: list[Address]  # those among them that cannot be read
    next: str | None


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
    """One server's Runtime and settings, with the operations that its API and its pages share.

    Each request has a copy that knows its caller. The ids in a path are checked before its route runs. Whatever else
    names a run, a thread or a session, and every list, must go through a method here and not straight to `rt`.
    """

    def __init__(self, rt: AsyncRuntime, access: Access, read_only: bool) -> None:
        self.rt, self.access, self.read_only = rt, access, read_only
        self.internals = Internals(rt)
        self.user: str | None = None
        self.role: Role | None = None  # None until a caller has been let in
        self.labels: Labels = {}

    def for_caller(self, caller: Caller | None) -> "Site":
        """None is whoever has the token, or this machine's user."""
        site = copy.copy(self)
        site.role = caller.role if caller else "admin"
        if caller:
            site.user, site.labels = caller.name, caller.labels or {}
        return site

    def has_right(self, action: Action) -> bool:
        return self.role is not None and action in ACTIONS_OF[self.role]

    def may(self, action: Action) -> bool:
        """Whether a page should offer this change."""
        return self.has_right(action) and not self.read_only

    def with_own(self, labels: Labels | None) -> dict[str, str]:
        """The caller's labels, and any more that were given."""
        for name, value in (labels or {}).items():
            if self.labels.get(name, value) != value:
                raise not_allowed(f"Your label {name!r} is {self.labels[name]!r}, and no other.", "Leave it out.")
        return {**(labels or {}), **self.labels}

    async def rows(self, *run_ids: str) -> dict[str, RunRow]:
        """The rows of those runs that exist and are the caller's."""
        rows = await self.internals.rows(*run_ids)
        return {run_id: row for run_id, row in rows.items() if self._owns(row)}

    async def row(self, run_id: str) -> RunRow:
        if not (rows := await self.rows(run_id)):
            raise NotFound(f"There is no run {run_id!r:.80}.")
        return rows[run_id]

    async def asker(self, question_id: str) -> RunRow:
        if not self._owns(row := await self.internals.asker(question_id)):
            raise NotFound(f"There is no question {question_id!r:.80}.")
        assert row
        return row

    async def run_of_checkpoint(self, checkpoint_id: str) -> RunRow:
        run_id = checkpoint_id.partition(":")[0]
        if not (rows := await self.rows(run_id)):
            raise _no_checkpoint(checkpoint_id)
        return rows[run_id]

    async def session(self, session_id: str) -> Session:
        with suppress(NotFound):
            found = await self.rt.history.get_session(session_id)
            if not self.labels or self.labels.items() <= found.labels.items():
                return found
        raise NotFound(f"There is no session {session_id!r:.80}.")

    def _owns(self, row: RunRow | None) -> bool:
        return row is not None and (not self.labels or has_labels(row.labels, self.labels))

    async def _labels_to_write(self, thread: str | None, given: Labels | None) -> Labels | None:
        """The labels to write to a thread with. The write checks them again, in case another has got there first."""
        if not self.labels:
            return given
        wanted = self.with_own(given)
        if thread is None:
            return wanted
        check_name("A thread's name", thread)
        existing = await self.internals.labels_of(thread)
        # A run with a key has an id that can be worked out beforehand, and may take it as the name of its thread.
        is_reserved = existing is None and _RUN_ID.fullmatch(thread)
        if is_reserved or (existing is not None and not self.labels.items() <= existing.items()):
            raise NotFound(f"You have no thread {thread!r:.80}, and cannot start one by that name. Choose another.")
        return existing if existing and wanted.items() <= existing.items() else wanted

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
        labels: Labels,
        children: bool,
        cursor: str | None,
        limit: int,
    ) -> tuple[list[Run[Any]], str | None]:
        if cursor and not await self.rows(cursor):
            raise stale_cursor()
        found = await self.rt.runs(
            status=status,
            graph=graph,
            thread=thread,
            labels=self.with_own(labels),
            children=children,
            before=cursor or None,
            limit=limit + 1,
        )
        return page_of(found, limit, lambda run: run.id)

    async def questions(self, labels: Labels, filters: QuestionFilters, cursor: str | None, limit: int) -> QuestionPage:
        find = partial(self.rt.questions, labels=self.with_own(labels), **filters)
        start = cursor.removeprefix(_NEWER) if cursor else None
        if start is not None and not self._owns(await self.internals.asker(start)):
            raise stale_cursor()
        if start and start != cursor:
            if len(found := await find(after=start, limit=limit + 1)) > limit:
                has_older = await find(before=found[-1].id, limit=1)
                return QuestionPage(found[1:], _NEWER + found[1].id, found[-1].id if has_older else None)
            start = None  # no more than a page is newer, so this is the first
        items, next_cursor = page_of(await find(before=start, limit=limit + 1), limit, lambda each: each.id)
        has_newer = start and await find(after=items[0].id if items else start, limit=1)
        return QuestionPage(items, f"{_NEWER}{items[0].id if items else start}" if has_newer else None, next_cursor)

    async def count_questions(self, labels: Labels, filters: QuestionFilters) -> int:
        return await self.rt.count_questions(labels=self.with_own(labels), **filters)

    async def search(self, query: str, labels: Labels, **options: Any) -> SearchPage:
        return await self.rt.history.search_sessions(query, labels=self.with_own(labels), **options)

    async def costs(self, by: Any, labels: Labels, since: date | None, until: date | None = None) -> list[CostLine]:
        return await self.rt.history.cost_by(by, labels=self.with_own(labels), since=since, until=until)

    async def spending_of(self, runs: Iterable[Run[Any]]) -> dict[str, SessionTree]:
        """For those whose cost is unknown, and for their descendants: history's figures, which say what is known."""
        found: dict[str, SessionTree] = {}
        for run in runs:
            if run.usage.cost_usd is None:
                with suppress(NotFound):
                    found |= {
                        node.session.id: node for _, node in (await self.rt.history.get_session_tree(run.id)).walk()
                    }
        return found

    async def items(
        self,
        namespace: list[str],
        cursor: str | None,
        limit: int,
        *,
        where: str | None,
        key: str | None,
        query: str | None = None,
    ) -> ItemPage:
        conditions: Any = parse_json(where, "The filter") if where else None
        if not isinstance(conditions, dict | None):
            raise InvalidInput('The filter is a JSON object, like {"total": {"$gt": 10}}.')
        parts = parse_key_cursor(cursor) if cursor else []
        after = (parts[:-1], parts[-1]) if parts else None
        damaged: dict[Address, None] = {}
        found = await self.rt.store.search(
            namespace,
            where=conditions,
            key=key,
            query=query,
            after=after,
            limit=limit + 1,
            plain=True,
            on_damage=lambda *address: damaged.setdefault(Address(*address)),
        )
        items, next_cursor = page_of(found, limit, lambda item: json.dumps([*item.namespace, item.key]))
        return ItemPage(items, list(damaged), next_cursor if query is None else None)

    async def namespaces(
        self, prefix: list[str], depth: int | None, cursor: str | None, limit: int
    ) -> tuple[list[tuple[str, ...]], str | None]:
        after = parse_key_cursor(cursor) if cursor else None
        found = await self.rt.store.namespaces(prefix, depth=depth, after=after, limit=limit + 1)
        return page_of(found, limit, json.dumps)

    async def messages(self, session_id: str, limit: int, offset: int) -> list[SessionMessage]:
        """A run has no session while it is queued, or after history's retention."""
        try:
            return await self.rt.history.list_messages(session_id, limit=limit, offset=offset)
        except NotFound:
            return []

    async def activity(self, run_id: str) -> RunActivity:
        """If the run's process has died, its tasks are shown as cut short, which its journal does not yet say."""
        internals = self.internals
        found = await asyncio.to_thread(
            lambda: read_activity(internals.replay(run_id), internals.undone_from_above(run_id))
        )
        if found.status == "running" and await internals.is_orphan(await internals.row(run_id)):
            found.record_outage(internals.now())
        return found

    async def task(self, run_id: str, task_id: int) -> TaskDetail:
        if found := await asyncio.to_thread(lambda: read_task(self.internals.replay(run_id, with_state=True), task_id)):
            return found
        raise NotFound(f"Run {run_id} has no task {task_id}, or that has been pruned.")

    async def checkpoints(self, row: RunRow) -> list[Checkpoint]:
        return [each for each in await self.rt.checkpoints(row.thread) if each.run_id == row.id]

    async def checkpoint_marks(self, row: RunRow) -> Sequence[CheckpointMark | Checkpoint]:
        """As `checkpoints`, for a list that shows no state."""
        return await asyncio.to_thread(self.internals.checkpoint_marks, row) or await self.checkpoints(row)

    async def checkpoint(self, checkpoint_id: str, among: list[Checkpoint] | None = None) -> CheckpointDetail:
        if among is None:
            among = await self.checkpoints(await self.run_of_checkpoint(checkpoint_id))
        for checkpoint in among:
            if checkpoint.id == checkpoint_id:
                return await asyncio.to_thread(self._detail, checkpoint)
        raise _no_checkpoint(checkpoint_id)

    def _detail(self, checkpoint: Checkpoint) -> CheckpointDetail:
        before, state = plain(self.internals.state_before(checkpoint)), plain(checkpoint.state)
        return CheckpointDetail(checkpoint, state, changes(before or {}, state))

    async def submit(
        self,
        name: str,
        given: Any,
        *,
        thread: str | None,
        key: str | None,
        wait: float,
        labels: Labels | None = None,
        context: Any = None,
        at: datetime | None = None,
        priority: int = 0,
        limits: Limits | None = None,
        on_busy: Literal["queue", "steer"] = "queue",
    ) -> Run[Any]:
        for what, is_asked in (
            ("give a context", context is not None),  # which the host's code trusts
            ("give a priority above 0", priority > 0),
            ("raise the default limits", limits and _is_above_default(limits)),
        ):
            if is_asked and not self.has_right("manage"):
                raise not_allowed(f"Only an admin may {what}.", "Leave it out.")
        graph, labels, own_key = self.graph(name), await self._labels_to_write(thread, labels), self._own_key(key)
        try:
            run = await self.rt.submit(
                graph,
                given,
                thread=thread,
                limits=limits,
                key=own_key,
                labels=labels,
                context=context,
                at=at,
                priority=priority,
                on_busy=on_busy,
            )
        except InvalidInput as error:
            if own_key == key:
                raise
            raise InvalidInput(str(error).replace(repr(own_key), f"{key!r:.80}")) from error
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

    def _own_key(self, key: str | None) -> str | None:
        """A key that no caller with other labels can name."""
        if key is None or not self.labels:
            return key
        check_name("A run's key", key)
        return hashlib.sha256(json.dumps([self.labels, key], sort_keys=True).encode()).hexdigest()

    async def cancel(self, run_id: str, undo: bool, wait: float) -> Run[Any]:
        """An undo can give money back, and a plain cancel abandons one halfway, so both are for an admin."""
        if not self.has_right("manage"):
            if undo:
                raise not_allowed("Only an admin may undo a run.", "Cancel it without undo, or ask someone who may.")
            if await self.internals.is_undoing(await self.rt.get(run_id)):
                raise not_allowed(f"Run {run_id} is being undone, and only an admin may abandon that.")
        return await self.rt.cancel(run_id, undo=undo, wait=wait)

    async def resume(self, run_id: str, limits: dict[str, Any], update: Any, wait: float) -> Run[Any]:
        """Limits that are not given stay as they were."""
        root = await self.internals.root(run_id)
        self._require_code(root.graph, "resume its runs")
        if limits and root.status == "pending":
            raise InvalidInput(f"Run {root.id} is still queued, with its own limits. Resume it without any.")
        raised = Limits(**limits) if limits else None
        return await even_if_failed(self.rt.resume(run_id, limits=raised, update=update, wait=wait))

    async def fork(self, checkpoint_id: str, update: Any, thread: str | None, wait: float) -> Run[Any]:
        self._require_code((await self.run_of_checkpoint(checkpoint_id)).graph, "fork its runs")
        await self._labels_to_write(thread, None)  # a fork takes its source's labels, so this only checks the name
        return await even_if_failed(self.rt.fork(checkpoint_id, update, thread, wait=wait))

    async def signal(self, thread: str, name: str, value: Any, labels: Labels | None, wait: float) -> Run[Any] | None:
        labels = await self._labels_to_write(thread, labels)
        return await even_if_failed(self.rt.signal(thread, name, value, wait=wait, labels=labels))

    async def answer(self, question_id: str, reply: Any, by: str | None, wait: float) -> Run[Any]:
        """`by` counts only if the caller has no name."""
        by = self.user or by
        try:
            return await even_if_failed(self.rt.answer(question_id, reply, by=by, wait=wait))
        except AlreadyAnswered as closed:
            if first_answer(closed) == as_sent(reply, by):
                raise RepeatedAnswer(closed) from None
            raise

    async def erase(self, labels: Labels, namespace: list[str] | None) -> int:
        if self.labels and namespace is not None:
            raise not_allowed("The store belongs to the whole workspace.", "Leave the namespace out.")
        # Empty labels are passed on, to be refused. With the caller's own they would erase all that the caller has.
        return await self.rt.erase(labels=labels and self.with_own(labels), namespace=namespace)

    def _require_code(self, graph: str, to: str) -> None:
        if not self.internals.has_code(graph):
            raise Problem("graph_not_loaded", f"This server has no code for graph {graph!r}, so it cannot {to}.")


def not_allowed(why: str, remedy: str = "Ask someone who may.") -> Problem:
    return Problem("forbidden", why, remedy)


def _no_checkpoint(checkpoint_id: str) -> NotFound:
    return NotFound(f"There is no checkpoint {checkpoint_id!r:.80}, or it has been pruned.")


def _is_above_default(limits: Limits) -> bool:
    usual = Limits()
    return limits.steps is None or limits.steps > (usual.steps or 0) or limits.concurrency > usual.concurrency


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


def site_of(request: Request) -> Site:
    """The caller's copy, once the guard has let them in."""
    site: Site = request.scope.get("perdure.site") or request.app.state.site
    return site


async def _site(request: Request) -> Site:  # FastAPI would call a plain function on a thread
    return site_of(request)


SiteDep = Annotated[Site, Depends(_site)]
