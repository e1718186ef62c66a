"""What each session spent.

A run's session is counted by its spends, each under its own agent, model and day. Any other session, and the part of
a run whose records were pruned before history had spends, is counted by its messages when they account for its totals.
Otherwise it is counted by its totals, under its own model and the day on which it started.
"""

import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from .sql import TEXTS, Listed, Sql

_TOTALS = f"""
SELECT number, id, agent_definition_id, model, substr(started_at, 1, 10), input_tokens, output_tokens, cost_usd, labels
FROM sessions WHERE id IN {TEXTS}
"""
# Floats, and a cap, so that no figure that a user reports can make a sum overflow.
_SUMS = """
sum(CAST(coalesce(part.input_tokens, 0) AS FLOAT)), sum(CAST(coalesce(part.output_tokens, 0) AS FLOAT)),
sum(CASE WHEN part.cost_usd > 1e100 THEN 1e100 ELSE part.cost_usd END)
"""
_BY_SPENDS = f"""
SELECT session, agent, part.model, substr(created_at, 1, 10), {_SUMS}
FROM sessions JOIN spends AS part ON session = number WHERE sessions.id IN {TEXTS}
GROUP BY 1, 2, 3, 4, part.cost_usd IS NULL
"""
# A message that follows a spend was paid for by one.
_BY_MESSAGES = f"""
SELECT session, agent_definition_id, coalesce(part.model, sessions.model), substr(created_at, 1, 10), {_SUMS}
FROM sessions JOIN messages AS part ON session = number
WHERE (part.input_tokens > 0 OR part.output_tokens > 0 OR part.cost_usd IS NOT NULL) AND sessions.id IN {TEXTS}
    AND (SELECT 1 FROM spends WHERE session = part.session AND created_at <= part.created_at LIMIT 1) IS NULL
GROUP BY 1, 2, 3, 4, part.cost_usd IS NULL
"""
_CHARGE = "session, agent, model, day, input_tokens, output_tokens, cost_usd, labels"
# A journal that is restored from a backup can bring a deleted run back, which then counts for itself again.
_OF_DELETED = f"""
SELECT ancestor, {_CHARGE} FROM deleted_spending WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = session)
"""


class Charge(NamedTuple):
    """What one session spent through one agent, on one model, on one day."""

    session: str
    agent: str
    model: str | None
    day: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    labels: str | None = None  # as they are stored


def charges_of(con: Sql, sessions: Iterable[str]) -> Iterator[Charge]:
    """The charges of the sessions with these ids. Each has at least one, even if it spent nothing."""
    ids = [Listed(sessions)]
    *itemized, totals = (con.execute(query, ids) for query in (_BY_SPENDS, _BY_MESSAGES, _TOTALS))
    wholes = {number: Charge(*total) for number, *total in totals}
    spends, messages = defaultdict[int, list[Charge]](list), defaultdict[int, list[Charge]](list)
    for rows, parts in zip(itemized, (spends, messages), strict=True):
        for number, agent, model, day, input, output, cost in rows:
            whole = wholes[number]
            parts[number].append(Charge(whole.session, agent, model, day, int(input), int(output), cost, whole.labels))
    for number, whole in wholes.items():
        yield from spends[number]
        if rest := _unaccounted(whole, spends[number]):
            yield from [rest] if _unaccounted(rest, messages[number]) else messages[number]


def deleted_charges(con: Sql, column: str, ids: Iterable[str]) -> Iterator[tuple[str | None, Charge]]:
    """The deleted charges whose `session` or `ancestor` is one of these, each after its nearest ancestor that stays."""
    for ancestor, *row in con.execute(f"{_OF_DELETED} AND {column} IN {TEXTS}", [Listed(ids)]):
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
    charges += charges_of(con, stored)
    parents = stored | {id: parent or stored.get(id) for id, parent in runs.items()}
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


def _unaccounted(whole: Charge, parts: list[Charge]) -> Charge | None:
    """What is left of a total when these parts are taken from it. None if they add up to at least that."""
    if not parts:
        return whole
    input = max(whole.input_tokens - sum(part.input_tokens for part in parts), 0)
    output = max(whole.output_tokens - sum(part.output_tokens for part in parts), 0)
    total = whole.cost_usd or 0
    cost = total - math.fsum(part.cost_usd or 0 for part in parts)
    if cost <= 1e-9 * max(total, 1):  # the two were added up in different orders
        cost = 0
    if not (input or output or cost):
        return None
    return whole._replace(input_tokens=input, output_tokens=output, cost_usd=None if whole.cost_usd is None else cost)


def sum_charges(charges: list[Charge]) -> dict[str, Any]:
    known = math.fsum(charge.cost_usd or 0 for charge in charges)
    return {
        "sessions": len({charge.session for charge in charges}),
        "input_tokens": sum(charge.input_tokens for charge in charges),
        "output_tokens": sum(charge.output_tokens for charge in charges),
        "cost_usd": None if any(charge.cost_usd is None for charge in charges) else known,
        "known_cost_usd": known,
        "unpriced_tokens": sum(each.input_tokens + each.output_tokens for each in charges if each.cost_usd is None),
    }
