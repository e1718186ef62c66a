"""What the run ledger holds and returns."""

from typing import Literal

from pydantic import JsonValue

from ..database import Cost, Count, Id, Time
from ..records import Record

AgentRunKind = Literal["subagent", "worker_thread", "background_agent", "team_member", "workflow_child"]
WorkflowRunStatus = Literal["pending", "running", "completed", "failed", "cancelled", "interrupted"]
AgentRunStatus = Literal[WorkflowRunStatus, "awaiting_user", "paused"]
TeamStatus = Literal["active", "closed"]
MemberStatus = Literal["pending", "active", "idle", "stopped"]
TaskStatus = Literal["todo", "ready", "in_progress", "blocked", "done"]
GateStatus = Literal["pending", "passed", "failed"]


class RunTelemetry(Record):
    """What a run has used so far. A `cost_usd` of None is unknown."""

    run_id: Id
    input_tokens: Count = 0
    output_tokens: Count = 0
    cached_input_tokens: Count = 0
    cost_usd: Cost | None = 0.0
    tool_count: Count = 0
    elapsed_ms: Count | None = None
    model: str | None = None
    provider: str | None = None
    error: str | None = None
    updated_at: Time


class AgentRun(Record):
    """One agent at work for a host or for another run."""

    id: Id
    kind: AgentRunKind
    status: AgentRunStatus = "pending"
    metadata: dict[str, JsonValue] = {}
    parent_run_id: str | None = None
    parent_thread_id: str | None = None
    agent_id: str | None = None
    prompt_ref: str | None = None
    worker_thread_id: str | None = None
    task_board_id: str | None = None
    task_card_id: str | None = None
    checkpoint_path: str | None = None
    checkpoint: JsonValue = None
    summary: str | None = None
    error: str | None = None
    telemetry: RunTelemetry | None = None
    started_at: Time
    updated_at: Time
    completed_at: Time | None = None


class WorkflowRun(Record):
    """One run of a workflow, whose phases and children are the host's to describe."""

    id: Id
    definition_id: str
    parent_thread_id: str | None = None
    input: JsonValue = {}
    phase_states: JsonValue = {}
    child_run_ids: list[str] = []
    status: WorkflowRunStatus = "pending"
    summary: str | None = None
    started_at: Time
    updated_at: Time
    completed_at: Time | None = None


class RunEvent(Record):
    """Something that happened in a run or a team. Its `sequence` counts from 1 and is never reused."""

    run_id: Id
    sequence: int
    event_type: str
    payload: JsonValue
    timestamp: Time


class AgentTeam(Record):
    """Agents that share a list of tasks."""

    id: Id
    parent_thread_id: str | None = None
    lead_agent_id: str
    status: TeamStatus = "active"
    summary: str | None = None
    created_at: Time
    updated_at: Time
    closed_at: Time | None = None


class AgentTeamMember(Record):
    """One agent of a team, with a name that is unique there."""

    id: Id
    team_id: str
    name: str
    agent_id: str | None = None
    member_status: MemberStatus = "pending"
    current_task_id: str | None = None
    worker_thread_id: str | None = None
    run_id: str | None = None
    created_at: Time
    updated_at: Time


class AgentTeamTask(Record):
    """A piece of a team's work, which one member at a time may claim."""

    id: Id
    team_id: str
    title: str
    objective: str | None = None
    status: TaskStatus = "todo"
    owner_member_id: str | None = None
    claimed_by_member_id: str | None = None
    claim_token: str | None = None
    depends_on: list[str] = []
    gate_status: GateStatus = "pending"
    gate_reason: str | None = None
    evidence: list[str] = []
    source_run_id: str | None = None
    order_index: int = 0
    created_at: Time
    updated_at: Time


class AgentRunPage(Record):
    """Some agent runs, and how many there are on all pages."""

    runs: list[AgentRun]
    total: int


class WorkflowRunPage(Record):
    """Some workflow runs, and how many there are on all pages."""

    runs: list[WorkflowRun]
    total: int


class AgentTeamPage(Record):
    """Some teams, and how many there are on all pages."""

    teams: list[AgentTeam]
    total: int


class RecoveryReport(Record):
    """The ids of what recovery interrupted, released and idled."""

    sessions: list[str]
    agent_runs: list[str]
    workflow_runs: list[str]
    tasks: list[str]
    members: list[str]

    @property
    def total(self) -> int:
        """How many rows were changed."""
        return sum(map(len, (self.sessions, self.agent_runs, self.workflow_runs, self.tasks, self.members)))
