"""Which node and which step the running code belongs to. Tasks and threads that it starts inherit these."""

from contextvars import ContextVar
from typing import Any

__all__ = ["CURRENT", "INSIDE_STEP", "is_our_module"]

CURRENT: ContextVar[Any] = ContextVar("perdure_attempt", default=None)  # an `Attempt`
INSIDE_STEP: ContextVar[Any] = ContextVar("perdure_step", default=None)  # a `StepInfo`


def is_our_module(name: object) -> bool:
    return str(name).partition(".")[0] in ("perdure", "perdure_graph", "perdure_checkpoint", "perdure_session")
