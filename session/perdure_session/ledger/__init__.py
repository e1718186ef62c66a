"""The run ledger: runs, events, telemetry, teams, claims, and recovery after a process dies."""

from .events import Events
from .outcomes import AlreadyClaimed, Blocked, Claimed, Completed, GateFailed, NotClaimed, UnknownTask
from .records import (
    AgentRun,
    AgentRunPage,
    AgentTeam,
    AgentTeamMember,
    AgentTeamPage,
    AgentTeamTask,
    RecoveryReport,
    RunEvent,
    RunTelemetry,
    WorkflowRun,
    WorkflowRunPage,
)
from .recovery import Recovery
from .runs import Runs

__all__ = [
    "AgentRun",
    "AgentRunPage",
    "AgentTeam",
    "AgentTeamMember",
    "AgentTeamPage",
    "AgentTeamTask",
    "AlreadyClaimed",
    "Blocked",
    "Claimed",
    "Completed",
    "Events",
    "GateFailed",
    "NotClaimed",
    "Recovery",
    "RecoveryReport",
    "RunEvent",
    "RunTelemetry",
    "Runs",
    "UnknownTask",
    "WorkflowRun",
    "WorkflowRunPage",
]
