"""Conformance suites, which check that a store of your own keeps to its protocol. They need no test framework.

Under pytest, subclass a suite and give it a fixture named `store`. Elsewhere, call its `run`.
"""

from .events import EventStoreSuite
from .messages import MessageStoreSuite, SimpleMessageStoreSuite
from .state import StateStoreSuite, ToolExecutionStoreSuite
from .suite import IDS as IDS
from .suite import TEXT as TEXT
from .suite import WRITERS as WRITERS
from .suite import Suite as Suite
from .suite import at_once as at_once
from .suite import expect as expect
from .suite import refused as refused

__all__ = [
    "EventStoreSuite",
    "MessageStoreSuite",
    "SimpleMessageStoreSuite",
    "StateStoreSuite",
    "ToolExecutionStoreSuite",
]
