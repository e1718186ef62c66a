"""Deletes all that history and the ledger have of some threads, apart from what they spent."""

import json
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from perdure_checkpoint.storage import Labels, encode_labels, has_labels

from ..database import (
    TEXTS,
    Charge,
    Listed,
    SessionFilter,
    Sql,
    anonymous_names,
    keep_spending,
    to_json,
)

_DELETED_TASK = "(deleted)"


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


def erase_tasks(con: Sql, labels: Labels) -> None:
    """Delete the tasks that came from runs with these labels, and their ids wherever a team that stays has them."""
    runs = Listed(labelled(con, labels))
    query = " UNION ".join(
        f"SELECT id, team_id, status FROM team_tasks WHERE {column} IN {TEXTS}"
        for column in ("source_run_id", "created_by_run")
    )
    if not (tasks := con.execute(query, (runs, runs)).fetchall()):
        return
    ids, teams = Listed(id for id, _, _ in tasks), Listed({team for _, team, _ in tasks})
    con.execute(f"DELETE FROM team_tasks WHERE id IN {TEXTS}", [ids])
    con.execute(
        "UPDATE team_members SET current_task_id = NULL,"
        " member_status = CASE member_status WHEN 'active' THEN 'idle' ELSE member_status END"
        f" WHERE team_id IN {TEXTS} AND current_task_id IN {TEXTS}",
        (teams, ids),
    )
    # A dependency that was met stays met, and one that was not still blocks.
    instead = {id: [] if status == "done" else [_DELETED_TASK] for id, _, status in tasks}
    for id, stored in con.execute(
        f"SELECT id, depends_on FROM team_tasks WHERE team_id IN {TEXTS}", [teams]
    ).fetchall():
        if instead.keys() & (needs := json.loads(stored)):
            kept = [each for need in needs for each in instead.get(need, [need])]
            con.execute("UPDATE team_tasks SET depends_on = ? WHERE id = ?", (to_json(kept), id))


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
    keep_spending(con, sessions, runs, totals, rename or (lambda id: id if id in runs else secrets.token_hex(10)))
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


def labelled(con: Sql, labels: Labels) -> dict[str, str | None]:
    """The thread of each session and run that has these labels. A queued run has no session, nor has a pruned one."""
    rows, values = SessionFilter(con, labels).rows()
    found = dict(con.execute(f"SELECT id, thread_id FROM {rows}", values).fetchall())
    return found | dict(_having(con, "id, parent_thread_id", "workflow_runs", labels))


def _having(con: Sql, columns: str, table: str, labels: Labels) -> list[Any]:
    """The rows that have these labels."""
    # As text, a label is in the JSON of every row that has it. Erasing is too rare to be worth another index.
    parts = [str(encode_labels({name: value}))[1:-1] for name, value in labels.items()]
    query = f"SELECT {columns}, labels FROM {table} WHERE " + " AND ".join(["instr(labels, ?) > 0"] * len(parts))
    return [row for *row, stored in con.execute(query, parts) if has_labels(stored, labels)]


def erase_labelled(
    con: Sql, labels: Labels, ids: Collection[str], threads: Collection[str], spared: Collection[str]
) -> set[str]:
    """Erase these labelled rows and their threads, and then take all labels off the spending that has `labels`."""
    # A thread's name may have served another user too.
    others = f"""SELECT id FROM sessions WHERE thread_id IN {TEXTS} AND labels IS NOT NULL
        UNION SELECT id FROM workflow_runs WHERE parent_thread_id IN {TEXTS} AND labels IS NOT NULL"""
    spared = {*spared, *(id for (id,) in con.execute(others, [Listed(threads)] * 2))} - {*ids}
    parents = con.execute(f"SELECT id, parent_session_id FROM sessions WHERE id IN {TEXTS}", [Listed(ids)]).fetchall()
    gone = erase(con, dict.fromkeys(ids) | dict(parents), threads, spared, (), anonymous_names(con, ids))
    spenders = Listed({id for (id,) in _having(con, "session", "deleted_spending", labels)})
    con.execute(f"UPDATE deleted_spending SET labels = NULL WHERE session IN {TEXTS}", [spenders])
    return gone
