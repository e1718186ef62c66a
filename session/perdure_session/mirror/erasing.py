"""Deletes all that history and the ledger have of some threads, apart from what they spent."""

import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import apsw

from ..database import Charge, charges_of, to_json

_THREADS = "(SELECT value FROM json_each(:threads))"
_SPARED = "(SELECT value FROM json_each(:spared))"
_IDS = "(SELECT value FROM json_each(?))"


def _with_descendants(table: str, thread: str, children: str) -> str:
    """The ids of a table's rows that go. A child that is on a named thread belongs to that thread, and stays."""
    return f"""
    WITH RECURSIVE deleted (id) AS (
        SELECT value FROM json_each(:runs)
        UNION SELECT id FROM {table} WHERE {thread} IN {_THREADS} AND id NOT IN {_SPARED}
        UNION SELECT child.id FROM deleted {children} WHERE coalesce(child.{thread}, child.id) = child.id
    )
    SELECT id FROM deleted
    """


_WORKFLOW_RUNS = _with_descendants(
    "workflow_runs",
    "parent_thread_id",
    "JOIN workflow_runs AS parent ON parent.id = deleted.id JOIN json_each(parent.child_run_ids) AS listed"
    " JOIN workflow_runs AS child ON child.id = listed.value",
)
_AGENT_RUNS = _with_descendants(
    "agent_runs", "parent_thread_id", "JOIN agent_runs AS child ON child.parent_run_id = deleted.id"
)
_SESSIONS = _with_descendants("sessions", "thread_id", "JOIN sessions AS child ON child.parent_session_id = deleted.id")
_TEAMS = f"SELECT id FROM teams WHERE parent_thread_id IN {_THREADS}"


def threads_of(con: apsw.Connection, runs: Collection[str]) -> set[str]:
    query = f"SELECT parent_thread_id FROM workflow_runs WHERE id IN {_IDS} AND parent_thread_id IS NOT NULL"
    return {thread for (thread,) in con.execute(query, (to_json(list(runs)),))}


def erase(
    con: apsw.Connection,
    runs: Mapping[str, str | None],
    threads: Collection[str],
    spared: Collection[str],
    totals: Iterable[Charge],
) -> set[str]:
    """Delete these runs, and every row on these threads but those of the `spared` runs. Return the ids that went.

    `runs` gives each run's parent. `totals` is the spending of those that history has not copied in full.
    """
    named = {"runs": to_json(list(runs)), "threads": to_json(list(threads)), "spared": to_json(list(spared))}
    workflows, agents, sessions, teams = (
        [id for (id,) in con.execute(query, named)] for query in (_WORKFLOW_RUNS, _AGENT_RUNS, _SESSIONS, _TEAMS)
    )
    _keep_spending(con, sessions, runs, totals)
    event_sources = [*workflows, *agents, *teams]
    for rows, ids in (
        ("sessions WHERE id", sessions),  # foreign keys and triggers remove its messages, tool calls and words
        ("workflow_runs WHERE id", workflows),
        ("agent_runs WHERE id", agents),
        ("run_events WHERE run_id", event_sources),
        ("run_sequences WHERE run_id", event_sources),
        ("run_telemetry WHERE run_id", event_sources),
        ("team_tasks WHERE team_id", teams),
        ("team_members WHERE team_id", teams),
        ("teams WHERE id", teams),
    ):
        con.execute(f"DELETE FROM {rows} IN {_IDS}", (to_json(ids),))
    return {*sessions, *event_sources}


def _keep_spending(
    con: apsw.Connection, sessions: list[str], runs: Mapping[str, str | None], totals: Iterable[Charge]
) -> None:
    """Copy the charges of sessions that are about to go, each under its nearest ancestor that stays."""
    query = f"SELECT id, parent_session_id FROM sessions WHERE id IN {_IDS}"
    stored: dict[str, str | None] = dict(con.execute(query, (to_json(sessions),)))
    charges = []
    for total in totals:
        if total.session in stored:
            con.execute(
                "UPDATE sessions SET input_tokens = ?, output_tokens = ?, cost_usd = ? WHERE id = ?",
                (total.input_tokens, total.output_tokens, total.cost_usd, total.session),
            )
        elif not con.execute("SELECT 1 FROM deleted_spending WHERE session = ? LIMIT 1", (total.session,)).get:
            charges.append(total)
    charges += charges_of(con, list(stored))
    parents = {**stored, **runs}
    # An id that a host chose is replaced, because it may identify a person, and may be used again.
    names = {id: id if id in runs else secrets.token_hex(10) for id in parents}

    def survivor(id: str | None) -> str | None:
        while id in parents:
            id = parents[id]
        return id

    rows: list[tuple[Any, ...]] = [(names[charge.session], *charge[1:], survivor(charge.session)) for charge in charges]
    con.execute(f"DELETE FROM deleted_spending WHERE session IN {_IDS}", (to_json(list(stored)),))
    con.executemany(
        "UPDATE deleted_spending SET ancestor = ? WHERE ancestor = ?", [(survivor(id), id) for id in parents]
    )
    con.executemany("INSERT INTO deleted_spending VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
