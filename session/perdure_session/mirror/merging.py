"""Adds to a fleet's history what only one machine's old file has.

Rows go in batches. Each session, ledger row and list of events leaves a *receipt* in its batch's transaction: a cursor
with a digest of every row that any file has offered for it. A row with a receipt is never taken again. So a merge can
go on after a kill, and a copy of the file brings nothing twice, nor anything that the fleet has changed or pruned.
"""

import heapq
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any

from ..database import DEFAULT_FTS_SNIPPET_BYTES, NOTE_IMPORT, NUMBERS, TEXTS, Listed, Sql, reindex, to_json, word_index
from .batch import COUNT_CALLS
from .copying import stored_tables
from .mirror import Mirror
from .old_file import OldFile

Row = dict[str, Any]
Step = Callable[[Sql, Sequence[str]], None]  # it merges the rows that have these ids

_DIGITS = 16  # of a row's digest
_LOCAL = ("number", "id", "session", "message_id", "sequence", "key")  # which differ between two copies of one row
# When two rows have one id, the one that loses still gives these where the other has none.
_FILLED = (
    *("summary", "objective", "model", "provider", "transcript_path", "source_run_id", "input"),
    *("prompt_ref", "task_board_id", "task_card_id", "worker_thread_id", "checkpoint_path", "checkpoint"),
)
_COPIED = ("spends", "session_questions")  # which only a journal gives, in no order, and only go with their session
_UNITED = ("metadata", "phase_states", "child_run_ids", "evidence")
_REFERENCES = {"owner_member_id": "team_members", "claimed_by_member_id": "team_members"}
_REFERENCES |= {"current_task_id": "team_tasks"}
_PARENTS_FIRST = """
WITH RECURSIVE tree (id, number, depth) AS (
    SELECT id, number, 0 FROM sessions WHERE parent_session_id IS NULL UNION ALL
    SELECT child.id, child.number, depth + 1 FROM tree JOIN sessions AS child ON child.parent_session_id = tree.id
)
SELECT id FROM tree ORDER BY depth, number
"""


class Merge:
    """Its steps are called inside the fleet's `with_transaction`."""

    def __init__(self, old: OldFile, fleet: Mirror, runs: Collection[str]) -> None:
        """`runs` are the file's runs that the fleet's journal has, which the fleet has copied by now."""
        self._old, self._fleet, self._runs = old.con, fleet, runs

    def steps(self) -> Iterator[tuple[Step, list[str]]]:
        """Each step and its ids, which are read once the step before it is done."""
        steps: list[tuple[Step, str]] = [
            (self._snippet_size, "SELECT name FROM settings WHERE name = 'snippet_bytes'"),
            (self._teams, "SELECT id FROM teams ORDER BY number"),
            (partial(self._ledger, "workflow_runs"), "SELECT id FROM workflow_runs ORDER BY number"),
            (partial(self._ledger, "agent_runs"), "SELECT id FROM agent_runs ORDER BY number"),
            (partial(self._ledger, "run_telemetry"), "SELECT run_id FROM run_telemetry"),
            (self._events, "SELECT run_id FROM run_sequences UNION SELECT run_id FROM run_events"),
            (self._sessions, _PARENTS_FIRST),
            (self._spending, "SELECT DISTINCT session FROM deleted_spending"),
        ]
        for step, query in steps:
            yield step, [id for (id,) in self._old.execute(query)]

    def _snippet_size(self, con: Sql, _: Sequence[str]) -> None:
        size, index = word_index(self._old).snippet_bytes(), word_index(con)
        if size == DEFAULT_FTS_SNIPPET_BYTES or any(
            self._exchange({f"snippet_bytes {size}": [_digest(size)]}).values()
        ):
            return
        if (before := index.snippet_bytes()) == DEFAULT_FTS_SNIPPET_BYTES or before < size:
            index.set_snippet_bytes(size)
            reindex(con)

    def _teams(self, con: Sql, ids: Sequence[str]) -> None:
        self._ledger("teams", con, ids)
        rows = {table: _select(self._old, table, "team_id", ids) for table in ("team_members", "team_tasks")}
        renamed: dict[tuple[str, str], str] = {}
        for table, own in rows.items():
            teams = {row["id"]: row["team_id"] for row in _select(con, table, "id", [row["id"] for row in own])}
            for row in own:
                if teams.get(id := row["id"], row["team_id"]) != row["team_id"]:
                    renamed[table, id] = row["id"] = _other_id(row["id"], row["team_id"])
        names = {(row["team_id"], row["name"]): row["id"] for row in _select(con, "team_members", "team_id", ids)}
        for table, own in rows.items():
            for row in own:
                row |= {
                    name: renamed.get((of, row[name]), row[name]) for name, of in _REFERENCES.items() if name in row
                }
                if table == "team_tasks":
                    row["depends_on"] = to_json([renamed.get((table, id), id) for id in json.loads(row["depends_on"])])
                elif names.get((row["team_id"], row["name"]), row["id"]) != row["id"]:
                    row["name"] = _other_id(row["name"], row["id"])
            self._put_ledger(con, table, own)

    def _ledger(self, table: str, con: Sql, ids: Sequence[str]) -> None:
        self._put_ledger(con, table, _select(self._old, table, _key_of(table), ids))

    def _put_ledger(self, con: Sql, table: str, rows: list[Row]) -> None:
        key = _key_of(table)
        ids = [row[key] for row in rows]
        stored, current = {row[key]: row for row in _select(con, table, key, ids)}, self._copied_runs(ids)
        seen = self._exchange({f"{table} {row[key]}": [_digest_of(row)] for row in rows})
        for row in rows:
            if _digest_of(row) in seen[f"{table} {(id := row[key])}"]:
                continue
            if id in stored:
                _update(con, table, stored[id], _combined(stored[id], row, is_current=current.get(id, True)))
            elif not (table == "run_telemetry" and id in current):  # which the fleet's retention has removed
                _insert(con, table, row)

    def _events(self, con: Sql, ids: Sequence[str]) -> None:
        old, stored = (_lists(_select(side, "run_events", "run_id", ids), "run_id") for side in (self._old, con))
        taken = dict(
            self._old.execute(f"SELECT run_id, last FROM run_sequences WHERE run_id IN {TEXTS}", [Listed(ids)])
        )
        seen = self._exchange({f"events {id}": [row["key"] for row in old[id]] for id in ids})
        for id in ids:
            merged, last = _interleaved(old[id], stored[id], seen[f"events {id}"], "timestamp"), 0
            if len(merged) > len(stored[id]):
                # No event's number goes down, so whoever follows a run by its numbers misses nothing.
                numbers = {row["key"]: row["sequence"] for row in old[id]}
                con.execute("DELETE FROM run_events WHERE run_id = ?", (id,))
                for row in merged:
                    last = max(last + 1, row["sequence"], numbers.get(row["key"], 0))
                    _insert(con, "run_events", row | {"sequence": last})
            con.execute(
                "INSERT INTO run_sequences VALUES (?1, ?2) ON CONFLICT (run_id) DO UPDATE SET last = ?2"
                " WHERE run_sequences.last < ?2",
                (id, max(last, taken.get(id, 0))),
            )

    def _sessions(self, con: Sql, ids: Sequence[str]) -> None:
        by_id = {row["id"]: row for row in _select(self._old, "sessions", "id", ids)}
        rows = [by_id[id] for id in ids if id in by_id]
        parents = [row["parent_session_id"] for row in rows if row["parent_session_id"]]
        related = by_id | {row["id"]: row for row in _select(self._old, "sessions", "id", parents)}
        others = {id: _other_id(id, row["started_at"]) for id, row in related.items()}
        stored = {row["id"]: row for row in _select(con, "sessions", "id", [*others, *others.values()])}

        def find(id: str | None) -> Row | None:
            """The fleet's row for the session that has this id in the file."""
            found = (stored[name] for name in (id, others[id]) if name in stored) if id else ()
            return next((row for row in found if id and row["started_at"] == related[id]["started_at"]), None)

        old, new = _Conversations(self._old, rows), _Conversations(con, [*filter(None, map(find, by_id))])
        current = self._copied_runs(ids)
        seen = self._exchange({_session_name(row): [_digest_of(row), *old.keys(row["number"])] for row in rows})
        for row in rows:
            id, number, receipt = row["id"], row["number"], seen[_session_name(row)]
            parent = find(row["parent_session_id"])
            offered = row | {"parent_session_id": parent and parent["id"]}
            if target := find(id):
                if _digest_of(row) not in receipt:
                    offered |= {"id": target["id"]}
                    _update(con, "sessions", target, _combined(target, offered, is_current=current.get(id, True)))
            elif receipt or id in current:  # the fleet had it, and has pruned it
                continue
            else:
                target = offered | {"id": others[id] if id in stored else id}
                target["number"] = _insert(con, "sessions", target, "RETURNING number").get
                stored[target["id"]] = target
            if new.merge(target["number"], old, number, receipt) and id in self._runs:
                con.execute(COUNT_CALLS, [Listed([id])])

    def _spending(self, con: Sql, ids: Sequence[str]) -> None:
        old, stored = defaultdict[str, list[Row]](list), defaultdict[str, list[Row]](list)
        for side, charges in ((self._old, old), (con, stored)):
            for row in _select(side, "deleted_spending", "session", ids):
                charges[row["session"]].append(row)
        # A session that has a receipt came in before its thread was deleted, and the fleet has counted it.
        counted = self._fleet.cursors([f"merged:{id}" for id in ids])
        for id, rows in old.items():
            if not counted[f"merged:{id}"] and (not stored[id] or _spent(rows) > _spent(stored[id])):
                con.execute("DELETE FROM deleted_spending WHERE session = ?", (id,))
                con.executemany(
                    f"INSERT INTO deleted_spending VALUES ({'?, ' * 8}?)", [[*row.values()] for row in rows]
                )

    def _copied_runs(self, ids: Sequence[str]) -> dict[str, bool]:
        """For those of the ids that the fleet has copied from its journal, whether the file had come as far."""
        names = [f"run:{id}" for id in ids if id in self._runs]
        old = {row["source"]: json.loads(row["position"]) for row in _select(self._old, "cursors", "source", names)}
        return {
            name.removeprefix("run:"): all(old.get(name, {}).get(part) == cursor[part] for part in ("seq", "status"))
            for name, cursor in self._fleet.cursors(names).items()
            if cursor
        }

    def _exchange(self, offered: dict[str, list[str]]) -> dict[str, set[str]]:
        """Add digests to the receipts that have these names, and return those that each had before."""
        cursors = {name: f"merged:{_receipt_id(name)}" for name in offered}
        stored = self._fleet.cursors([*cursors.values()])
        seen = {}
        for name, cursor in cursors.items():
            text = stored[cursor] or ""
            seen[name] = {text[at : at + _DIGITS] for at in range(0, len(text), _DIGITS)}
        more = {name: keys for name, keys in offered.items() if not seen[name].issuperset(keys)}
        self._fleet.set_cursors({cursors[name]: "".join(seen[name].union(keys)) for name, keys in more.items()})
        return seen


class _Conversations:
    """The messages, tool calls, spends, questions and imports of some sessions, by the session's number."""

    def __init__(self, con: Sql, sessions: list[Row]) -> None:
        self._con, numbers = con, [row["number"] for row in sessions]
        self.messages = _lists(_select(con, "messages", "session", numbers), "session")
        self.calls = _lists(_select(con, "tool_calls", "session", numbers), "session")
        self.copied = {table: _lists(_select(con, table, "session", numbers), "session") for table in _COPIED}
        imports = _select(con, "imports", "session", numbers)
        self.imports = {row["session"]: json.loads(row["message_ids"]) for row in imports}
        self.details = {row["session"]: row["details"] for row in imports}

    def keys(self, session: int) -> list[str]:
        return [row["key"] for row in (*self.messages[session], *self.calls[session])]

    def merge(self, session: int, old: "_Conversations", old_session: int, seen: set[str]) -> bool:
        """Add the rows that only a session of the file has, and say whether there were any tool calls among them."""
        old_messages, old_calls = old.messages[old_session], old.calls[old_session]
        stored_messages, stored_calls = self.messages[session], self.calls[session]
        messages = _interleaved(old_messages, stored_messages, seen, "created_at")
        ids = self._write("messages", session, stored_messages, messages)
        from_old, from_stored = (
            {row["id"]: ids.get(row["key"]) for row in rows} for rows in (old_messages, stored_messages)
        )

        old_calls = [row | {"message_id": from_old.get(row["message_id"])} for row in old_calls]
        twins = {row["key"]: row for row in old_calls}
        for row in stored_calls:
            # A call that was copied after its request had been pruned lacks that message, and its arguments.
            twin, before = twins.get(row["key"], {}), dict(row)
            row["message_id"] = from_stored.get(row["message_id"]) or twin.get("message_id")
            row["tool_input"] = twin.get("tool_input") if row["tool_input"] is None else row["tool_input"]
            _update(self._con, "tool_calls", before, row)
        calls = _interleaved(old_calls, stored_calls, seen, "created_at")
        self._write("tool_calls", session, stored_calls, calls)

        for table in _COPIED:
            origins = {row["origin"] for row in self.copied[table][session]}
            for row in old.copied[table][old_session]:
                if row["origin"] not in origins:
                    _insert(self._con, table, row | {"session": session})

        if old_session in old.imports or session in self.imports:
            imported = {key: from_old.get(id) or 0 for key, id in old.imports.get(old_session, {}).items()}
            imported |= {key: from_stored.get(id) or 0 for key, id in self.imports.get(session, {}).items()}
            details = self.details.get(session) or old.details.get(old_session)
            self._con.execute(NOTE_IMPORT, (session, to_json(imported), details))
        return len(calls) > len(stored_calls)

    def _write(self, table: str, session: int, stored: list[Row], merged: list[Row]) -> dict[str, int]:
        """Return each row's id by its key. Ids give the order, so the rows behind a new one are written again."""
        kept = next((at for at, row in enumerate(stored) if row is not merged[at]), len(stored))
        if kept < len(stored):
            self._con.execute(f"DELETE FROM {table} WHERE session = ? AND id >= ?", (session, stored[kept]["id"]))
        added = {
            row["key"]: _insert(self._con, table, row | {"session": session}, "RETURNING id") for row in merged[kept:]
        }
        return {row["key"]: row["id"] for row in stored[:kept]} | {key: result.get for key, result in added.items()}


def deleted_name(old: OldFile, id: str) -> str:
    """What to keep a deleted session's spending under, so that every machine with that session chooses the same."""
    started_at = old.con.execute("SELECT started_at FROM sessions WHERE id = ?", (id,)).get
    return _receipt_id(_session_name({"id": id, "started_at": started_at}))


def _digest(*values: object) -> str:
    return blake2b(ascii(values).encode(), digest_size=_DIGITS // 2).hexdigest()


def _receipt_id(name: str) -> str:
    """A receipt is kept under a digest, since an id that a user chose may identify a person."""
    return blake2b(name.encode(), digest_size=16).hexdigest()


def _session_name(row: Row) -> str:
    """Two sessions that have one id are the same if they began at the same time."""
    return f"sessions {row['id']} {row['started_at']}"


def _other_id(id: str, difference: str) -> str:
    return f"{id}~{_digest(difference)[:8]}"


def _digest_of(row: Row) -> str:
    return _digest(row.get("origin") or [value for name, value in row.items() if name not in _LOCAL])


def _lists(rows: list[Row], owner: str) -> defaultdict[Any, list[Row]]:
    """Each owner's rows in order, with a `key` that is the same in every history that has the row."""
    lists, counts = defaultdict(list), Counter[tuple[Any, str]]()
    for row in sorted(rows, key=lambda row: row.get("id") or row["sequence"]):
        counts[row[owner], (content := _digest_of(row))] += 1
        lists[row[owner]].append(row | {"key": _digest(content, "tool_name" in row, counts[row[owner], content])})
    return lists


def _interleaved(old: list[Row], stored: list[Row], seen: set[str], time: str) -> list[Row]:
    """The stored rows and the new ones. Each list keeps its order, and between shared rows time decides."""
    shared = {row["key"] for row in stored}
    new_before, new = {}, list[Row]()
    for row in old:
        if row["key"] in shared:
            new_before[row["key"]], new = new, []
        elif row["key"] not in seen:
            new.append(row)
    merged, own = list[Row](), list[Row]()
    for row in stored:
        if row["key"] in new_before:
            merged += [*heapq.merge(new_before[row["key"]], own, key=lambda row: row[time]), row]
            own = []
        else:
            own.append(row)
    return [*merged, *heapq.merge(new, own, key=lambda row: row[time])]


def _combined(stored: Row, offered: Row, *, is_current: bool) -> Row:
    """One row from two that have the same id. A run's row that is behind the journal never wins."""
    winner, loser = (offered, stored) if is_current and _rank(offered) > _rank(stored) else (stored, offered)
    row = dict(winner)
    for name in row:
        if name in _FILLED and row[name] in (None, "{}") and (is_current or name != "model"):
            row[name] = loser[name] or row[name]
        elif name in _UNITED and row[name] != loser[name]:
            match json.loads(row[name] or "null"), json.loads(loser[name] or "null"):
                case dict(first), dict(second):
                    row[name] = to_json(second | first)
                case list(first), list(second):
                    row[name] = to_json(first + [item for item in second if item not in first])
                case first, _ if not first:
                    row[name] = loser[name] or row[name]
    return row


def _rank(row: Row) -> tuple[Any, ...]:
    if "updated_at" not in row:  # a session, which recovery may have interrupted in one history alone
        has_ended = row["status"] in ("completed", "failed")
        return has_ended, row["turn_count"], row["input_tokens"] + row["output_tokens"], row["ended_at"] or ""
    return row.get("status") == "done", row["updated_at"]


def _spent(charges: list[Row]) -> tuple[int, float]:
    tokens = sum(row["input_tokens"] + row["output_tokens"] for row in charges)
    return tokens, round(sum(row["cost_usd"] or 0 for row in charges), 9)


def _key_of(table: str) -> str:
    return "run_id" if table == "run_telemetry" else "id"


def _select(con: Sql, table: str, column: str, values: Sequence[Any]) -> list[Row]:
    if not values:
        return []
    names = stored_tables()[table]
    among = NUMBERS if isinstance(values[0], int) else TEXTS
    rows = con.execute(f"SELECT {', '.join(names)} FROM {table} WHERE {column} IN {among}", [Listed(values)])
    return sorted((dict(zip(names, row, strict=True)) for row in rows), key=lambda row: row.get("number", 0))


def _insert(con: Sql, table: str, row: Row, returning: str = "") -> Any:
    """Add a row, under a new number."""
    number = "id" if table in ("messages", "tool_calls", *_COPIED) else "number"
    names = [name for name in stored_tables()[table] if name != number]
    insert = f"INSERT INTO {table} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))}) {returning}"
    return con.execute(insert, [row[name] for name in names])


def _update(con: Sql, table: str, stored: Row, row: Row) -> None:
    if changes := {name: value for name, value in row.items() if name != "number" and value != stored[name]}:
        assignments, key = ", ".join(f"{name} = ?" for name in changes), _key_of(table)
        con.execute(f"UPDATE {table} SET {assignments} WHERE {key} = ?", [*changes.values(), stored[key]])
