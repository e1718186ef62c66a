"""A node's `ctx` calls: how each is recorded, and how a node that runs again does what it did before.

context      what a node is given
attempt      one try at a task; `calling` is one call within it
lanes        the node's coroutines; `loop_hooks` tells it of their births, timers and threads
identity     fingerprints of a call's arguments; `captures` has those of what a step closes over
             (`functions` reads its code, and `leaves` its values)
matching     which record is a call's own; `mismatches` handles a call that could repeat another's
pacing       when a call may return, so that outcomes and `timers` keep their order; and when the task suspends
steps, children, questions, waits, store     the kinds of call
failures     what a failure means for the next try
"""

from .attempt import Attempt
from .awaiting import must_await
from .children import copy_of_child
from .context import Context, SyncContext, context_of, current_context
from .current import CURRENT, INSIDE_STEP, is_our_module
from .failures import ask_about_doubts, prepare_next_try
from .loop_hooks import LoopHooks
from .mismatches import require_no_skipped_cleanup
from .step_info import StepInfo, current_step
from .steps import Options, Recover
from .store import NodeStoreCalls
from .waits import in_order_sent, receive_mail, sent_signal, stop_listening

__all__ = [
    "CURRENT",
    "INSIDE_STEP",
    "Attempt",
    "Context",
    "LoopHooks",
    "NodeStoreCalls",
    "Options",
    "Recover",
    "StepInfo",
    "SyncContext",
    "ask_about_doubts",
    "context_of",
    "copy_of_child",
    "current_context",
    "current_step",
    "in_order_sent",
    "is_our_module",
    "must_await",
    "prepare_next_try",
    "receive_mail",
    "require_no_skipped_cleanup",
    "sent_signal",
    "stop_listening",
]
