"""How an attempt to claim or complete a task can end. Only success is true, so `if claim(...)` means what it says."""

from dataclasses import dataclass

from .records import AgentTeamTask


class _Refusal:
    def __bool__(self) -> bool:
        return False


@dataclass(frozen=True)
class Claimed:
    """The task is now the member's, and in progress."""

    task: AgentTeamTask


@dataclass(frozen=True)
class Completed:
    """The task passed its gates, and is done."""

    task: AgentTeamTask


@dataclass(frozen=True)
class UnknownTask(_Refusal):
    """The team has no such task."""


@dataclass(frozen=True)
class Blocked(_Refusal):
    """These dependencies are missing or not done."""

    unmet: list[str]


@dataclass(frozen=True)
class AlreadyClaimed(_Refusal):
    """The task is in progress or done."""


@dataclass(frozen=True)
class NotClaimed(_Refusal):
    """The task is not in progress under that member and token."""


@dataclass(frozen=True)
class GateFailed(_Refusal):
    """The task cannot be done yet, for these reasons. The claim stands."""

    reasons: list[str]


ClaimOutcome = Claimed | UnknownTask | Blocked | AlreadyClaimed
CompletionOutcome = Completed | UnknownTask | NotClaimed | GateFailed
