"""Reads stored runs. All of it blocks.

journals     a thread's whole journal, folded into a `Progress`
outlines     one run from its own records, without the state that earlier runs left
contents     what a `Run` shows, read from one or the other when it is asked for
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
from .outlines import load_outline, own_records, replay_outline
from .warm import WarmThreads, are_alike

__all__ = [
    "Follower",
    "Loaded",
    "StateAt",
    "StoredContents",
    "WarmThreads",
    "are_alike",
    "as_record",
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
]
