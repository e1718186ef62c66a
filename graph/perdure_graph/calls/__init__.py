"""A node's `ctx` calls: how each is recorded, and how a node that runs again does what it did before.

host         the interface through which these modules use their run
tasks        runs a task until it finishes, waits or fails; each try is an `attempt`
context      a node's `ctx`; `active_call` is one call in progress, and `from_thread` makes one for plain code
steps, children, questions, waits, store     the kinds of call
matching/    which record is a call's own; `mismatches` handles a call that could repeat another's
pacing       when a call may return, so that outcomes keep their order; and when the task suspends
loop_hooks   learns of the node's coroutines, timers and threads
failures     what a failure means for the next try
"""

from .active_call import ActiveCall, needs_replay
from .attempt import Attempt
from .awaiting import must_await, tracked
from .context import BaseContext, BaseSyncContext, ContinuedAsNew
from .exceptions import describe, rebuild
from .failures import step_arguments
from .from_thread import Runner, on_loop
from .host import UNOBSERVED, Host, LateReport, Observation, Process
from .loop_hooks import TASK_OBSERVER, LoopHooks, watch_tasks
from .matching import Fingerprints, Lane, Matcher, RecordQuery, State, agree, digest, is_credential, named_stem
from .mismatches import Naming, require_leave_to_go_on
from .questions import approve, ask
from .step_info import StepInfo, current_step
from .steps import (
    LOST,
    VARIABLE,
    Change,
    Changes,
    Declared,
    Options,
    Recover,
    Step,
    call_step,
    follow,
    note_made_here,
    with_declared,
)
from .store import NodeStoreCalls
from .tasks import postpone_undo, run_task

__all__ = [
    "LOST",
    "TASK_OBSERVER",
    "UNOBSERVED",
    "VARIABLE",
    "ActiveCall",
    "Attempt",
    "BaseContext",
    "BaseSyncContext",
    "Change",
    "Changes",
    "ContinuedAsNew",
    "Declared",
    "Fingerprints",
    "Host",
    "Lane",
    "LateReport",
    "LoopHooks",
    "Matcher",
    "Naming",
    "NodeStoreCalls",
    "Observation",
    "Options",
    "Process",
    "RecordQuery",
    "Recover",
    "Runner",
    "State",
    "Step",
    "StepInfo",
    "agree",
    "approve",
    "ask",
    "call_step",
    "current_step",
    "describe",
    "digest",
    "follow",
    "is_credential",
    "must_await",
    "named_stem",
    "needs_replay",
    "note_made_here",
    "on_loop",
    "postpone_undo",
    "rebuild",
    "require_leave_to_go_on",
    "run_task",
    "step_arguments",
    "tracked",
    "watch_tasks",
    "with_declared",
]
