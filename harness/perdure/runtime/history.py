"""`rt.history`: the operations of `History`, each of which first waits for history to catch up with the journal."""

import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import apsw

from perdure_checkpoint.system import Threads
from perdure_session import History
from perdure_session.mirror import ReopeningStore

P = ParamSpec("P")
T = TypeVar("T")


class CurrentHistory(ReopeningStore, History):
    """A `History` that has all that the workspace's runs had committed when each operation began."""

    def __init__(self, workspace: Path, catch_up: Callable[[], None], clock: Callable[[], float]) -> None:
        super().__init__(workspace, clock=lambda: datetime.fromtimestamp(clock(), UTC))
        self._catch_up = catch_up
        self._reopening = threading.Lock()
        self._inside = threading.local()

    def with_connection(self) -> AbstractContextManager[apsw.Connection]:
        return self._current(super().with_connection)

    def with_transaction(self) -> AbstractContextManager[apsw.Connection]:  # type: ignore[override]
        return self._current(super().with_transaction)

    def _read(self) -> AbstractContextManager[apsw.Connection]:  # type: ignore[override]
        return self._current(super()._read)

    @contextmanager
    def _current(self, use: Callable[[], AbstractContextManager[apsw.Connection]]) -> Iterator[apsw.Connection]:
        # Inside a block, this thread may hold the lock that catching up would wait for.
        nested = getattr(self._inside, "block", False)
        if not nested:
            self._catch_up()
            with self._reopening:
                if self.is_stale():
                    self._db.close()
                    self._db = self._connect()
        self._inside.block = True
        try:
            with use() as con:
                yield con
        finally:
            self._inside.block = nested


def _awaitable(
    method: Callable[Concatenate[History, P], T],
) -> Callable[Concatenate["AsyncHistory", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncHistory", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._threads.run(lambda: method(self.blocking, *args, **kwargs))

    return call


# The operations are written out because a type checker cannot follow names that a loop defines.
class AsyncHistory:
    """The operations of `History`, awaitable. Each runs on a thread, so cancelling one does not stop its write."""

    def __init__(self, blocking: Callable[[], History], threads: Threads) -> None:
        self._blocking, self._threads = blocking, threads

    @property
    def blocking(self) -> History:
        """The same history for code on another thread, as a transaction or an import needs."""
        return self._blocking()

    append_run_event = _awaitable(History.append_run_event)
    apply_retention = _awaitable(History.apply_retention)
    claim_agent_team_task = _awaitable(History.claim_agent_team_task)
    complete_agent_team_task = _awaitable(History.complete_agent_team_task)
    cost_by = _awaitable(History.cost_by)
    fts_snippet_bytes = _awaitable(History.fts_snippet_bytes)
    get_agent_run = _awaitable(History.get_agent_run)
    get_agent_team = _awaitable(History.get_agent_team)
    get_agent_team_member = _awaitable(History.get_agent_team_member)
    get_agent_team_task = _awaitable(History.get_agent_team_task)
    get_run_telemetry = _awaitable(History.get_run_telemetry)
    get_session = _awaitable(History.get_session)
    get_session_tree = _awaitable(History.get_session_tree)
    get_workflow_run = _awaitable(History.get_workflow_run)
    import_session = _awaitable(History.import_session)
    interrupt_orphaned_agent_runs = _awaitable(History.interrupt_orphaned_agent_runs)
    list_agent_runs = _awaitable(History.list_agent_runs)
    list_agent_team_members = _awaitable(History.list_agent_team_members)
    list_agent_team_messages = _awaitable(History.list_agent_team_messages)
    list_agent_team_tasks = _awaitable(History.list_agent_team_tasks)
    list_agent_teams = _awaitable(History.list_agent_teams)
    list_children = _awaitable(History.list_children)
    list_messages = _awaitable(History.list_messages)
    list_recent_run_events = _awaitable(History.list_recent_run_events)
    list_sessions = _awaitable(History.list_sessions)
    list_tool_calls = _awaitable(History.list_tool_calls)
    list_workflow_runs = _awaitable(History.list_workflow_runs)
    mark_agent_team_member_idle = _awaitable(History.mark_agent_team_member_idle)
    mark_agent_team_member_running = _awaitable(History.mark_agent_team_member_running)
    mark_interrupted = _awaitable(History.mark_interrupted)
    prune_run_events_before = _awaitable(History.prune_run_events_before)
    prune_run_telemetry_before = _awaitable(History.prune_run_telemetry_before)
    prune_sessions_before = _awaitable(History.prune_sessions_before)
    prune_tool_calls_before = _awaitable(History.prune_tool_calls_before)
    record_message = _awaitable(History.record_message)
    record_session_end = _awaitable(History.record_session_end)
    record_session_start = _awaitable(History.record_session_start)
    record_session_totals = _awaitable(History.record_session_totals)
    record_tool_call = _awaitable(History.record_tool_call)
    recover_orphans = _awaitable(History.recover_orphans)
    reindex_fts = _awaitable(History.reindex_fts)
    release_agent_team_task = _awaitable(History.release_agent_team_task)
    reopen_session = _awaitable(History.reopen_session)
    search_sessions = _awaitable(History.search_sessions)
    send_agent_team_message = _awaitable(History.send_agent_team_message)
    set_fts_snippet_bytes = _awaitable(History.set_fts_snippet_bytes)
    shutdown_agent_team_member = _awaitable(History.shutdown_agent_team_member)
    transition_agent_run_status = _awaitable(History.transition_agent_run_status)
    trim_session_messages = _awaitable(History.trim_session_messages)
    upsert_agent_run = _awaitable(History.upsert_agent_run)
    upsert_agent_team = _awaitable(History.upsert_agent_team)
    upsert_agent_team_member = _awaitable(History.upsert_agent_team_member)
    upsert_agent_team_task = _awaitable(History.upsert_agent_team_task)
    upsert_run_telemetry = _awaitable(History.upsert_run_telemetry)
    upsert_workflow_run = _awaitable(History.upsert_workflow_run)
