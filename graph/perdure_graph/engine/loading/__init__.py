"""Reads stored runs. All of it blocks.

journals     a thread's whole journal, folded into a `Progress`
outlines     one run from its own records, without the state that earlier runs left
contents     what a `Run` shows, read from one or the other when it is asked for
unsettled    the steps that may have taken effect, or have yet to be undone
lookups      what a `Run` shows of those steps, and of its questions
warm         the threads that are kept in memory between runs
"""

from .contents import StateAt, StoredContents, merged_values, state_of
from .journals import (
    Follower,
    Loaded,
    as_record,
    load,
    read_records,
    read_request,
    read_snapshot,
    replay,
    replay_run,
    status_after,
)
from .lookups import RunLookups
from .outlines import load_outline, own_records, replay_outline
from .unsettled import descendants_of, effects_left, left_to_undo, undone_by_now, unknown_outcomes, what_holds
from .warm import WarmThreads, are_alike

__all__ = [
    "Follower",
    "Loaded",
    "RunLookups",
    "StateAt",
    "StoredContents",
    "WarmThreads",
    "are_alike",
    "as_record",
    "descendants_of",
    "effects_left",
    "left_to_undo",
    "load",
    "load_outline",
    "merged_values",
    "own_records",
    "read_records",
    "read_request",
    "read_snapshot",
    "replay",
    "replay_outline",
    "replay_run",
    "state_of",
    "status_after",
    "undone_by_now",
    "unknown_outcomes",
    "what_holds",
]
