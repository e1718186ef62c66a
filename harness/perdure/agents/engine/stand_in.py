"""What an agent uses in place of its model and its toolsets while a recording is replayed."""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from typing import Any, Protocol


class StandIn(Protocol):
    def model(self) -> Any:
        """The model for the task that is running."""

    def toolsets(self, toolsets: Sequence[Any], fixed: Collection[str]) -> Sequence[Any]:
        """The toolsets to list, for an agent that also has tools with the names in `fixed`."""


STAND_IN: ContextVar[StandIn | None] = ContextVar("perdure_stand_in", default=None)
