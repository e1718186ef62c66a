"""`@workflow` and `@step`: plain functions as a graph of one node, and as its recorded calls."""

from .steps import StepFunction, step
from .workflows import Workflow, workflow

__all__ = ["StepFunction", "Workflow", "step", "workflow"]
