"""Conformance suites, which check that a store of your own keeps to its protocol. They need no test framework.

Under pytest, subclass a suite and give it a fixture named `store`. Elsewhere, call its `run`.
"""

from .events import EventStoreSuite
from .messages import MessageStoreSuite, SimpleMessageStoreSuite
from .state import StateStoreSuite, ToolExecutionStoreSuite

__all__ = [
    "EventStoreSuite",
    "MessageStoreSuite",
    "SimpleMessageStoreSuite",
    "StateStoreSuite",
    "ToolExecutionStoreSuite",
]
