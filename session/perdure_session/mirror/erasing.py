"""Deletes all that history and the ledger have of some threads, apart from what they spent."""

import json
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ..database import TEXTS, Charge, Listed, Sql, charges_of


def _with_descendants(con: Sql, table: str, runs: Collection[str], threads: Listed, spared: Listed) -> list[str]:
    """The ids of a table's rows that go. A child that is on a named thread belongs to that thread, and stays."""
    thread = "thread_id" if table == "sessions" else "parent_thread_id"
    on_threads = con.execute(
        f"SELECT id FROM {table} WHERE {thread} IN {TEXTS} AND id NOT IN {TEXTS}", (threads, spared)
    )
    found = newest = {*runs, *(id for (id,) in on_threads)}
    while newest:
        if table == "workflow_runs":
            lists = con.execute(f"SELECT child_run_ids FROM workflow_runs WHERE id IN {TEXTS}", [Listed(newest)])
            column, values = "id", {id for (children,) in lists for id in json.loads(children)}
        else:
            column, values = "parent_session_id" if table == "sessions" else "parent_run_id", newest
        query = f"SELECT id FROM {table} WHERE {column} IN {TEXTS} AND coalesce({thread}, id) = id"
        newest = {id for (id,) in con.execute(query, [Listed(values)])} - found
        found = found | newest
    return list(found)


def threads_of(con: Sql, runs: Collection[str]) -> set[str]:
    query = f"SELECT parent_thread_id FROM workflow_runs WHERE id IN {TEXTS} AND parent_thread_id IS NOT NULL"
    return {thread for (thread,) in con.execute(query, [Listed(runs)])}


def erase(
    con: Sql,
    runs: Mapping[str, str | None],
    threads: Collection[str],
    spared: Collection[str],
    totals: Iterable[Charge],
    rename: Callable[[str], str] | None = None,
) -> set[str]:
    """Delete these runs, and every row on these threads but those with the `spared` ids. Return the ids that went.

    `runs` gives each run's parent. `totals` is the spending of those that history has not copied in full. `rename`
    gives the name to keep a session's spending under.
    """
    workflows, agents, sessions = (
        _with_descendants(con, table, runs, Listed(threads), Listed(spared))
        for table in ("workflow_runs", "agent_runs", "sessions")
    )
    on_threads = f"SELECT id FROM teams WHERE parent_thread_id IN {TEXTS} AND id NOT IN {TEXTS}"
    teams = [id for (id,) in con.execute(on_threads, [Listed(threads), Listed(spared)])]
    # An id that a host chose is replaced, because it may identify a person, and may be used again.
    _keep_spending(con, sessions, runs, totals, rename or (lambda id: id if id in runs else secrets.token_hex(10)))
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
        con.execute(f"DELETE FROM {rows} IN {TEXTS}", [Listed(ids)])
    return {*sessions, *event_sources}


def _keep_spending(
    con: Sql,
    sessions: list[str],
    runs: Mapping[str, str | None],
    totals: Iterable[Charge],
    rename: Callable[[str], str],
) -> None:
    """Copy the charges of sessions that are about to go, each under its nearest ancestor that stays."""
    query = f"SELECT id, parent_session_id FROM sessions WHERE id IN {TEXTS}"
    stored: dict[str, str | None] = dict(con.execute(query, [Listed(sessions)]).fetchall())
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
    names = {id: rename(id) for id in parents}

    def survivor(id: str | None) -> str | None:
        while id in parents:
            id = parents[id]
        return id

    rows: list[tuple[Any, ...]] = [(names[charge.session], *charge[1:], survivor(charge.session)) for charge in charges]
    con.execute(f"DELETE FROM deleted_spending WHERE session IN {TEXTS}", [Listed(stored)])
    con.executemany(
        "UPDATE deleted_spending SET ancestor = ? WHERE ancestor = ?", [(survivor(id), id) for id in parents]
    )
    con.executemany("INSERT INTO deleted_spending VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
