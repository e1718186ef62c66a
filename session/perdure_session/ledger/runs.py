"""Agent runs, workflow runs and their telemetry."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict, Unpack

from ..database import DEFAULT_PAGE, R, Sql, Store, Table, require_choice, require_fields
from .records import (
    AgentRun,
    AgentRunKind,
    AgentRunPage,
    AgentRunStatus,
    RunTelemetry,
    WorkflowRun,
    WorkflowRunPage,
    WorkflowRunStatus,
)

AGENT_RUNS = Table("agent_runs", AgentRun, "agent run", as_json=("metadata", "checkpoint"), elsewhere=("telemetry",))
WORKFLOW_RUNS = Table("workflow_runs", WorkflowRun, "workflow run", as_json=("input", "phase_states", "child_run_ids"))
TELEMETRY = Table("run_telemetry", RunTelemetry, "telemetry of run", key="run_id")


class AgentRunFields(TypedDict, total=False):
    kind: AgentRunKind
    status: AgentRunStatus
    metadata: Mapping[str, Any]
    parent_run_id: str | None
    parent_thread_id: str | None
    agent_id: str | None
    prompt_ref: str | None
    worker_thread_id: str | None
    task_board_id: str | None
    task_card_id: str | None
    checkpoint_path: str | None
    checkpoint: Any
    summary: str | None
    error: str | None
    started_at: datetime
    updated_at: datetime
    completed_at: datetime | None


class WorkflowRunFields(TypedDict, total=False):
    definition_id: str
    parent_thread_id: str | None
    input: Any
    phase_states: Any
    child_run_ids: Sequence[str]
    status: WorkflowRunStatus
    summary: str | None
    started_at: datetime
    updated_at: datetime
    completed_at: datetime | None


class TelemetryFields(TypedDict, total=False):
    input_tokens: int
    output_tokens: int
    cached_input_tokens: int
    cost_usd: float | None
    tool_count: int
    elapsed_ms: int | None
    model: str | None
    provider: str | None
    error: str | None
    updated_at: datetime


class Runs(Store):
    def upsert_agent_run(self, id: str, *, owned: bool | None = None, **fields: Unpack[AgentRunFields]) -> AgentRun:
        """Create a run, which needs a `kind`, or change the given fields.

        A run belongs to the process that created it or last set its status. With `owned=False` it belongs to none,
        and recovery leaves it alone, until a call with `owned=True`.
        """
        require_fields(fields, AgentRunFields)
        with self._write(one_statement=True) as con:
            return _with_telemetry(con, self._upsert_run(con, AGENT_RUNS, id, fields, owned))

    def transition_agent_run_status(
        self, id: str, status: AgentRunStatus, *, error: str | None = None, completed_at: datetime | None = None
    ) -> AgentRun:
        """Set an existing run's status, and clear `error` and `completed_at` unless they are given."""
        with self._write() as con:
            AGENT_RUNS.require(con, id)
            return self.upsert_agent_run(id, status=status, error=error, completed_at=completed_at)

    def get_agent_run(self, id: str) -> AgentRun | None:
        """The run with its telemetry, or None."""
        with self._read() as con:
            run = AGENT_RUNS.get(con, id)
            return run and _with_telemetry(con, run)

    def list_agent_runs(
        self,
        *,
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
        status: AgentRunStatus | None = None,
        kind: AgentRunKind | None = None,
        parent_run_id: str | None = None,
        parent_thread_id: str | None = None,
    ) -> AgentRunPage:
        """Agent runs, latest update first, and 500 at most."""
        require_choice(status, AgentRunStatus, "status")
        require_choice(kind, AgentRunKind, "kind")
        parents = {"parent_run_id": parent_run_id, "parent_thread_id": parent_thread_id}
        with self._read() as con:
            runs, total = AGENT_RUNS.page(con, limit, offset, status=status, kind=kind, **parents)
            return AgentRunPage(runs=[_with_telemetry(con, run) for run in runs], total=total)

    def upsert_workflow_run(
        self, id: str, *, owned: bool | None = None, **fields: Unpack[WorkflowRunFields]
    ) -> WorkflowRun:
        """Create a run, which needs a `definition_id`, or change the given fields. It is owned as an agent run is."""
        require_fields(fields, WorkflowRunFields)
        with self._write(one_statement=True) as con:
            return self._upsert_run(con, WORKFLOW_RUNS, id, fields, owned)

    def get_workflow_run(self, id: str) -> WorkflowRun | None:
        """The run, or None."""
        with self._read() as con:
            return WORKFLOW_RUNS.get(con, id)

    def list_workflow_runs(
        self,
        *,
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
        status: WorkflowRunStatus | None = None,
        definition_id: str | None = None,
        parent_thread_id: str | None = None,
    ) -> WorkflowRunPage:
        """Workflow runs, latest update first, and 500 at most."""
        require_choice(status, WorkflowRunStatus, "status")
        with self._read() as con:
            runs, total = WORKFLOW_RUNS.page(
                con, limit, offset, status=status, definition_id=definition_id, parent_thread_id=parent_thread_id
            )
            return WorkflowRunPage(runs=runs, total=total)

    def upsert_run_telemetry(self, run_id: str, **fields: Unpack[TelemetryFields]) -> RunTelemetry:
        """Replace the given counters of a run, which start at zero. Give `cost_usd=None` for an unknown cost."""
        require_fields(fields, TelemetryFields)
        with self._write(one_statement=True) as con:
            return TELEMETRY.upsert(con, run_id, TELEMETRY.get(con, run_id), fields, self._clock())

    def get_run_telemetry(self, run_id: str) -> RunTelemetry | None:
        """The run's telemetry, or None."""
        with self._read() as con:
            return TELEMETRY.get(con, run_id)

    def _upsert_run(self, con: Sql, table: Table[R], id: str, fields: Mapping[str, Any], owned: bool | None) -> R:
        old = table.get(con, id)
        if owned is None and old is None:
            owned = True
        elif owned is None and "status" in fields:
            owned = con.execute(f"SELECT owner FROM {table.name} WHERE id = ?", (id,)).get is not None
        ownership = {} if owned is None else {"owner": self._owner(con, owned)}
        return table.upsert(con, id, old, fields, self._clock(), **ownership)


def _with_telemetry(con: Sql, run: AgentRun) -> AgentRun:
    telemetry = TELEMETRY.get(con, run.id)
    return run.model_copy(update={"telemetry": telemetry}) if telemetry else run
