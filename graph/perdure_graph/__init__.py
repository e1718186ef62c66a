"""The graph engine of Perdure. Nothing here is public: import from `perdure`."""

from .cached import cached_property
from .calls.attempt import Attempt
from .calls.awaiting import must_await
from .calls.children import copy_of_child
from .calls.context import Context, SyncContext, current_context
from .calls.current import CURRENT, INSIDE_STEP
from .calls.secrets import Secrets, scrubbed
from .calls.step_info import StepInfo, current_step
from .calls.steps import Options, Recover
from .calls.store import NodeStoreCalls
from .calls.waits import sent_signal
from .definition.builder import Graph, NodeFunction, Update
from .definition.langgraph_hints import OF_THE_PACKAGE
from .definition.limits import Limits, Usage, total_usage
from .definition.outputs import into, writing
from .definition.plan import Plan, is_async, unwrapped
from .definition.retry import Retry, covers, retry_at
from .definition.routing import END, START, Command, Send
from .definition.shape import Shape
from .engine.catalog import Catalog
from .engine.engine import OWN_THREAD, Engine, new_id, none_as_input
from .engine.execution import Execution
from .engine.inputs import fork_record, input_record, queued_input, queued_record
from .engine.loading import Loaded, StateAt, as_record, load, merged_values, replay
from .engine.observing import UNOBSERVED, Observation, Observing
from .engine.ownership import POLL_SECONDS
from .engine.seats import Seats
from .engine.unsettled import unknown_outcomes
from .engine.upgrades import fit
from .errors import (
    MAX_NAME,
    ConflictingUpdate,
    CrashLimit,
    GraphError,
    IncompatibleGraph,
    Interrupted,
    LimitExceeded,
    OutcomeUnknown,
    ReplayMismatch,
    RunFailed,
    StepFailed,
    Suspended,
    check_name,
    explain,
    message_of,
    storable_text,
    summary,
)
from .progress.call_fold import APPROVE, is_step_or_child, name_in
from .progress.events import OFFSET_BITS, CustomEvent, Event, QuestionEvent, RunEvent, StepEvent, TaskEvent, events_of
from .progress.fold import Progress, Task
from .progress.snapshots import capture, restore
from .questions import Approve, Deny, Outcome, Question, encode_answer, question_from, refused, schema_of
from .run import LateOutcome, Result, Resume, Run, StepInDoubt
from .state.fields import fields_of, for_pydantic
from .state.json_schema import misfit
from .state.reducers import add, append, merge
from .state.schema import Validated

__all__ = [
    "APPROVE",
    "CURRENT",
    "END",
    "INSIDE_STEP",
    "MAX_NAME",
    "OFFSET_BITS",
    "OF_THE_PACKAGE",
    "OWN_THREAD",
    "POLL_SECONDS",
    "START",
    "UNOBSERVED",
    "Approve",
    "Attempt",
    "Catalog",
    "Command",
    "ConflictingUpdate",
    "Context",
    "CrashLimit",
    "CustomEvent",
    "Deny",
    "Engine",
    "Event",
    "Execution",
    "Graph",
    "GraphError",
    "IncompatibleGraph",
    "Interrupted",
    "LateOutcome",
    "LimitExceeded",
    "Limits",
    "Loaded",
    "NodeFunction",
    "NodeStoreCalls",
    "Observation",
    "Observing",
    "Options",
    "Outcome",
    "OutcomeUnknown",
    "Plan",
    "Progress",
    "Question",
    "QuestionEvent",
    "Recover",
    "ReplayMismatch",
    "Result",
    "Resume",
    "Retry",
    "Run",
    "RunEvent",
    "RunFailed",
    "Seats",
    "Secrets",
    "Send",
    "Shape",
    "StateAt",
    "StepEvent",
    "StepFailed",
    "StepInDoubt",
    "StepInfo",
    "Suspended",
    "SyncContext",
    "Task",
    "TaskEvent",
    "Update",
    "Usage",
    "Validated",
    "add",
    "append",
    "as_record",
    "cached_property",
    "capture",
    "check_name",
    "copy_of_child",
    "covers",
    "current_context",
    "current_step",
    "encode_answer",
    "events_of",
    "explain",
    "fields_of",
    "fit",
    "for_pydantic",
    "fork_record",
    "input_record",
    "into",
    "is_async",
    "is_step_or_child",
    "load",
    "merge",
    "merged_values",
    "message_of",
    "misfit",
    "must_await",
    "name_in",
    "new_id",
    "none_as_input",
    "question_from",
    "queued_input",
    "queued_record",
    "refused",
    "replay",
    "restore",
    "retry_at",
    "schema_of",
    "scrubbed",
    "sent_signal",
    "storable_text",
    "summary",
    "total_usage",
    "unknown_outcomes",
    "unwrapped",
    "writing",
]
