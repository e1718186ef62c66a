"""Owns, loads and executes runs.

engine       starts and continues runs; `thread_loader` gets their threads, `inputs` makes their first records,
             `ownership` claims them, and `sums` adds up their completed children
execution    one run while it executes, with its `routing`, `mailbox` and `children`
loading      reads a stored journal; `upgrades` fits it to the present code, and `catalog` finds that code
"""

from .background import try_to_continue, wait_for_run
from .catalog import Catalog, plan_of
from .children import Children, copy_of_child
from .deps import Deps, DepsFor, DepsOfRun, RunInfo
from .engine import OWN_THREAD, Engine, new_id, was_undone
from .execution import Execution, Watch
from .inputs import fork_record, queued_input, queued_record, seed_record
from .loading import (
    Follower,
    Loaded,
    StateAt,
    as_record,
    descendants_of,
    left_to_undo,
    load,
    load_outline,
    merged_values,
    own_records,
    read_records,
    read_request,
    read_snapshot,
    replay,
    replay_outline,
    replay_run,
    status_after,
    undone_by_now,
    unknown_outcomes,
)
from .networkx_view import as_drawn, task_graph
from .ownership import POLL_SECONDS, Capped
from .routing import holds_calls
from .upgrades import Upgrade, fit

__all__ = [
    "OWN_THREAD",
    "POLL_SECONDS",
    "Capped",
    "Catalog",
    "Children",
    "Deps",
    "DepsFor",
    "DepsOfRun",
    "Engine",
    "Execution",
    "Follower",
    "Loaded",
    "RunInfo",
    "StateAt",
    "Upgrade",
    "Watch",
    "as_drawn",
    "as_record",
    "copy_of_child",
    "descendants_of",
    "fit",
    "fork_record",
    "holds_calls",
    "left_to_undo",
    "load",
    "load_outline",
    "merged_values",
    "new_id",
    "own_records",
    "plan_of",
    "queued_input",
    "queued_record",
    "read_records",
    "read_request",
    "read_snapshot",
    "replay",
    "replay_outline",
    "replay_run",
    "seed_record",
    "status_after",
    "task_graph",
    "try_to_continue",
    "undone_by_now",
    "unknown_outcomes",
    "wait_for_run",
    "was_undone",
]
