"""What each session spent.

Usage is recorded twice, on messages and as a session's totals, and a host may give either or both. A session is
counted by its messages when they account for its totals. Otherwise it is counted by its totals, under its own model
and the day on which it started.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .filters import Clause
from .sql import TEXTS, Listed, Sql

_TOTALS = """
SELECT number, id, agent_definition_id, model, substr(started_at, 1, 10), input_tokens, output_tokens, cost_usd, labels
FROM sessions
"""
_BY_MESSAGES = """
SELECT session, coalesce(messages.model, sessions.model), substr(created_at, 1, 10),
    sum(coalesce(messages.input_tokens, 0)), sum(coalesce(messages.output_tokens, 0)), sum(messages.cost_usd)
FROM sessions JOIN messages ON session = number
WHERE (messages.input_tokens > 0 OR messages.output_tokens > 0 OR messages.cost_usd IS NOT NULL) AND {which}
GROUP BY 1, 2, 3, messages.cost_usd IS NULL
"""
_CHARGE = "session, agent, model, day, input_tokens, output_tokens, cost_usd, labels"
# A journal that is restored from a backup can bring a deleted run back, which then counts for itself again.
_OF_DELETED = f"""
SELECT ancestor, {_CHARGE} FROM deleted_spending WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = session)
"""


class Charge(NamedTuple):
    """What one session spent on one model on one day."""

    session: str
    agent: str
    model: str | None
    day: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    labels: str | None = None  # as they are stored


def among(ids: Iterable[str]) -> Clause:
    return f"sessions.id IN {TEXTS}", [Listed(ids)]


def charges_of(con: Sql, sessions: Clause) -> Iterator[Charge]:
    """The charges of the sessions that meet a condition."""
    which, values = sessions
    by_messages = defaultdict(list)
    for number, *part in con.execute(_BY_MESSAGES.format(which=which), values):
        by_messages[number].append(part)
    for number, id, agent, *totals in con.execute(f"{_TOTALS} WHERE {which}", values):
        whole = Charge(id, agent, *totals)
        parts = [Charge._make((id, agent, *part, whole.labels)) for part in by_messages.get(number, ())]
        yield from parts if parts and _account_for(parts, whole) else [whole]


def deleted_charges(con: Sql, rows: Clause) -> Iterator[tuple[str | None, Charge]]:
    """The deleted sessions' charges that meet a condition, each after its nearest ancestor that stays."""
    for ancestor, *row in con.execute(f"{_OF_DELETED} AND {rows[0]}", rows[1]):
        yield ancestor, Charge(*row)


def keep_spending(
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
    charges += charges_of(con, among(stored))
    parents = {**stored, **runs}
    names = {id: rename(id) for id in parents}

    def survivor(id: str | None) -> str | None:
        while id in parents:
            id = parents[id]
        return id

    rows = [(names[charge.session], *charge[1:], survivor(charge.session)) for charge in charges]
    con.execute(f"DELETE FROM deleted_spending WHERE session IN {TEXTS}", [Listed(stored)])
    con.executemany(
        "UPDATE deleted_spending SET ancestor = ? WHERE ancestor = ?", [(survivor(id), id) for id in parents]
    )
    con.executemany(f"INSERT INTO deleted_spending ({_CHARGE}, ancestor) VALUES ({'?, ' * 8}?)", rows)


def anonymous_names(con: Sql, ids: Collection[str]) -> Callable[[str], str]:
    """A `rename` for labelled sessions. A run keeps its id, so that it is not counted twice if it comes back."""
    query = f"SELECT id FROM workflow_runs WHERE id IN {TEXTS} AND labels IS NOT NULL"
    runs = {id for (id,) in con.execute(query, [Listed(ids)])}
    return lambda id: id if id in runs else secrets.token_hex(10)


def _account_for(parts: list[Charge], whole: Charge) -> bool:
    summed = sum_charges(parts)
    return bool(
        summed["input_tokens"] >= whole.input_tokens
        and summed["output_tokens"] >= whole.output_tokens
        and summed["known_cost_usd"] >= (whole.cost_usd or 0) - 1e-9
    )


def sum_charges(charges: list[Charge]) -> dict[str, Any]:
    known = math.fsum(charge.cost_usd or 0 for charge in charges)
    return {
        "sessions": len({charge.session for charge in charges}),
        "input_tokens": sum(charge.input_tokens for charge in charges),
        "output_tokens": sum(charge.output_tokens for charge in charges),
        "cost_usd": None if any(charge.cost_usd is None for charge in charges) else known,
        "known_cost_usd": known,
    }
