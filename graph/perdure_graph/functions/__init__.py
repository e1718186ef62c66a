"""`@workflow` and `@step`: plain functions as a graph of one node, and as its recorded calls."""

from .steps import StepFunction, step
from .threads import calling_attempt, follow_threads
from .workflows import Workflow, workflow

__all__ = ["StepFunction", "Workflow", "calling_attempt", "follow_threads", "step", "workflow"]
