"""`rt.history`: the operations of `History`, each of which first waits for history to catch up with the journal."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from typing import Any

from perdure_checkpoint.system import Threads, awaitable
from perdure_session import History
from perdure_session.database import Place
from perdure_session.mirror import ReopeningStore


class CurrentHistory(ReopeningStore, History):
    """A `History` that has all that the workspace's runs had committed when each operation began."""

    def __init__(self, place: Place, catch_up: Callable[[], None], clock: Callable[[], float]) -> None:
        super().__init__(place, clock=lambda: datetime.fromtimestamp(clock(), UTC))
        self._catch_up = catch_up
        self._reopening = threading.Lock()
        self._inside = threading.local()

    def close(self) -> None:
        """The next operation opens it again. In PostgreSQL its connections are the Runtime's, and so stay open."""
        if self.file:
            super().close()
        else:
            self._liveness.close()

    def with_connection(self) -> AbstractContextManager[Any]:
        return self._current(super().with_connection)

    def with_transaction(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self._current(super().with_transaction)

    def _read(self) -> AbstractContextManager[Any]:  # type: ignore[override]
        return self._current(super()._read)

    @contextmanager
    def _current(self, use: Callable[[], AbstractContextManager[Any]]) -> Iterator[Any]:
        # Inside a block, this thread may hold the lock that catching up would wait for.
        nested = getattr(self._inside, "block", False)
        if not nested:
            self._catch_up()
            with self._reopening:
                self.reopen_if_stale()
        self._inside.block = True
        try:
            with use() as con:
                yield con
        finally:
            self._inside.block = nested


# The operations are written out because a type checker cannot follow names that a loop defines.
class AsyncHistory:
    """The operations of `History`, awaitable. Each runs on a thread, so cancelling one does not stop its write."""

    def __init__(self, blocking: Callable[[], History], threads: Threads) -> None:
        self._blocking, self._threads = blocking, threads

    @property
    def blocking(self) -> History:
        """The same history for code on another thread, as a transaction or an import needs."""
        return self._blocking()

    def _bridge(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Awaitable[Any]:
        return self._threads.run(lambda: getattr(self.blocking, name)(*args, **kwargs))

    append_run_event = awaitable(History.append_run_event)
    apply_retention = awaitable(History.apply_retention)
    claim_agent_team_task = awaitable(History.claim_agent_team_task)
    complete_agent_team_task = awaitable(History.complete_agent_team_task)
    cost_by = awaitable(History.cost_by)
    fts_snippet_bytes = awaitable(History.fts_snippet_bytes)
    get_agent_run = awaitable(History.get_agent_run)
    get_agent_team = awaitable(History.get_agent_team)
    get_agent_team_member = awaitable(History.get_agent_team_member)
    get_agent_team_task = awaitable(History.get_agent_team_task)
    get_import_details = awaitable(History.get_import_details)
    get_message = awaitable(History.get_message)
    get_run_telemetry = awaitable(History.get_run_telemetry)
    get_session = awaitable(History.get_session)
    get_session_tree = awaitable(History.get_session_tree)
    get_workflow_run = awaitable(History.get_workflow_run)
    import_session = awaitable(History.import_session)
    interrupt_orphaned_agent_runs = awaitable(History.interrupt_orphaned_agent_runs)
    list_agent_runs = awaitable(History.list_agent_runs)
    list_agent_team_members = awaitable(History.list_agent_team_members)
    list_agent_team_messages = awaitable(History.list_agent_team_messages)
    list_agent_team_tasks = awaitable(History.list_agent_team_tasks)
    list_agent_teams = awaitable(History.list_agent_teams)
    list_children = awaitable(History.list_children)
    list_messages = awaitable(History.list_messages)
    list_recent_run_events = awaitable(History.list_recent_run_events)
    list_sessions = awaitable(History.list_sessions)
    list_tool_calls = awaitable(History.list_tool_calls)
    list_workflow_runs = awaitable(History.list_workflow_runs)
    mark_agent_team_member_idle = awaitable(History.mark_agent_team_member_idle)
    mark_agent_team_member_running = awaitable(History.mark_agent_team_member_running)
    mark_interrupted = awaitable(History.mark_interrupted)
    prune_run_events_before = awaitable(History.prune_run_events_before)
    prune_run_telemetry_before = awaitable(History.prune_run_telemetry_before)
    prune_sessions_before = awaitable(History.prune_sessions_before)
    prune_tool_calls_before = awaitable(History.prune_tool_calls_before)
    record_message = awaitable(History.record_message)
    record_session_end = awaitable(History.record_session_end)
    record_session_start = awaitable(History.record_session_start)
    record_session_totals = awaitable(History.record_session_totals)
    record_tool_call = awaitable(History.record_tool_call)
    recover_orphans = awaitable(History.recover_orphans)
    reindex_fts = awaitable(History.reindex_fts)
    release_agent_team_task = awaitable(History.release_agent_team_task)
    reopen_session = awaitable(History.reopen_session)
    search_sessions = awaitable(History.search_sessions)
    send_agent_team_message = awaitable(History.send_agent_team_message)
    set_fts_snippet_bytes = awaitable(History.set_fts_snippet_bytes)
    shutdown_agent_team_member = awaitable(History.shutdown_agent_team_member)
    transition_agent_run_status = awaitable(History.transition_agent_run_status)
    trim_session_messages = awaitable(History.trim_session_messages)
    upsert_agent_run = awaitable(History.upsert_agent_run)
    upsert_agent_team = awaitable(History.upsert_agent_team)
    upsert_agent_team_member = awaitable(History.upsert_agent_team_member)
    upsert_agent_team_task = awaitable(History.upsert_agent_team_task)
    upsert_run_telemetry = awaitable(History.upsert_run_telemetry)
    upsert_workflow_run = awaitable(History.upsert_workflow_run)
