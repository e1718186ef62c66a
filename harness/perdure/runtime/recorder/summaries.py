"""A run as history and the ledger show it: one session, one workflow run, its telemetry, and an agent's run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_session.database import stamp
from perdure_session.mirror import Entry, Mirror

from .entries import Cursor, amount, cost, moment, usage_from

_SESSION_STATUS = {"waiting": "running", "cancelled": "interrupted"}
_TOKENS = ("input_tokens", "output_tokens", "cached_input_tokens")


class RunState(NamedTuple):
    """What is known of a run beyond its row."""

    cursor: Cursor
    at: float  # of the last change
    under_agent: bool
    asks: bool


def parent_of(row: RunRow) -> str | None:
    """To the engine, a run that was started in the background is a root. In history it is its starter's child."""
    return row.parent_id or row.starter_id


def write_run(history: Mirror, row: RunRow, state: RunState, entries: Sequence[Entry]) -> None:
    cursor, status, parent = state.cursor, state.cursor.status, parent_of(row)
    started, updated = stamp(moment(row.created_at)), stamp(moment(state.at))
    ended = None if status in UNFINISHED else updated
    times = {"started_at": started, "updated_at": updated, "completed_at": ended}
    in_ledger = {"id": row.id, "parent_thread_id": row.thread, **times}
    history.put(
        "workflow_runs",
        in_ledger
        | {"definition_id": row.graph, "status": "running" if status == "waiting" else status, "labels": row.labels},
    )
    if status == "pending":
        return
    usage = usage_from(row.usage)
    spent: dict[str, Any] = {name: amount(usage.get(name, 0)) for name in _TOKENS}
    spent["cost_usd"] = cost(usage.get("cost_usd", 0.0))
    # Costs are counted by each spend's own model. This one only describes the session.
    spent["model"] = cursor.models[0] if len(cursor.models) == 1 or (cursor.agent and cursor.models) else None
    was_known = history.has_session(row.id)
    history.put(
        "sessions",
        {
            "id": row.id,
            **spent,
            "agent_definition_id": row.graph,
            "agent_definition_name": row.graph,
            "session_key": row.thread,
            "thread_id": row.thread,
            "parent_session_id": parent if parent and history.has_session(parent) else None,
            "source_channel": "perdure",
            "status": _SESSION_STATUS.get(status, status),
            "turn_count": int(cursor.agent),
            "started_at": started,
            "ended_at": ended,
            "labels": row.labels,
        },
    )
    error = row.error if ended else None
    history.put(
        "run_telemetry",
        {
            "run_id": row.id,
            **spent,
            "elapsed_ms": amount(usage.get("seconds", 0) * 1000),
            "error": error,
            "updated_at": updated,
        },
    )
    if was_known:  # its telemetry may have been pruned, and so be new
        history.count_tool_calls(row.id)
        if cursor.has_failed:
            history.index_error(row.id)
    history.add(row.id, entries)
    if cursor.agent:
        below = "subagent" if state.under_agent else "workflow_child"
        waits = "awaiting_user" if state.asks else "paused"
        history.put(
            "agent_runs",
            in_ledger
            | {
                "kind": below if row.parent_id else "background_agent",
                "status": waits if status == "waiting" else status,
                "agent_id": row.graph,
                "parent_run_id": parent,
                "error": error,
            },
        )
