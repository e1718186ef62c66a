"""Tokens and cost, rolled up a session's tree or grouped by agent, model or day.

Usage is recorded twice, on messages and as a session's totals, and a host may give either or both. A session is
counted by its messages when they account for its totals. Otherwise it is counted by its totals, under its own model
and the day on which it started.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, Literal, NamedTuple

import apsw

from perdure_checkpoint._errors import InvalidInput

from ._records import CostLine, SessionTree, Spending
from ._sessions import by_number, number_of
from ._store import Store
from ._values import require_choice

CostGroup = Literal["agent", "model", "day"]

_DESCENDANTS = """
WITH RECURSIVE tree (number, id, depth, started_at) AS (
    SELECT number, id, 0, started_at FROM sessions WHERE number = ?
    UNION ALL
    SELECT child.number, child.id, depth + 1, child.started_at
    FROM tree JOIN sessions AS child ON child.parent_session_id = tree.id
)
SELECT number FROM tree ORDER BY depth DESC, started_at, number
"""
_TOTALS = """
SELECT number, id, agent_definition_id, model, substr(started_at, 1, 10), input_tokens, output_tokens, cost_usd
FROM sessions
"""
_BY_MESSAGES = """
SELECT coalesce(model, ?), substr(created_at, 1, 10), sum(coalesce(input_tokens, 0)), sum(coalesce(output_tokens, 0)),
    sum(cost_usd)
FROM messages WHERE session = ? AND (input_tokens > 0 OR output_tokens > 0 OR cost_usd IS NOT NULL)
GROUP BY 1, 2, cost_usd IS NULL
"""


class _Charge(NamedTuple):
    session: str
    agent: str
    model: str | None
    day: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None


class Costs(Store):
    def get_session_tree(self, id: str) -> SessionTree:
        """A session and all below it, children oldest first, with tokens and cost rolled up."""
        charges = defaultdict(list)
        with self._read() as con:
            numbers = [number for (number,) in con.execute(_DESCENDANTS, (number_of(con, id),))]
            deepest_first = by_number(con, numbers)
            for charge in _charges(con, "WHERE number IN (SELECT value FROM json_each(?))", (json.dumps(numbers),)):
                charges[charge.session].append(charge)
        below: dict[str | None, list[SessionTree]] = defaultdict(list)
        for session in deepest_first:
            own, children = Spending(**_sum(charges[session.id])), below[session.id]
            total = _combined([own, *(child.total for child in children)])
            tree = SessionTree(session=session, own=own, total=total, children=children)
            below[session.parent_session_id].append(tree)
        return tree

    def cost_by(self, group: CostGroup, *, since: date | None = None, until: date | None = None) -> list[CostLine]:
        """Spending by agent, model or UTC day, from `since` through `until`. Days ascend; the rest go dearest first."""
        require_choice(group or "", CostGroup, "group")
        first, last = _day(since or date.min), _day(until or date.max)
        groups = defaultdict(list)
        with self._read() as con:
            for charge in _charges(con):
                if first <= charge.day <= last:
                    groups[getattr(charge, group)].append(charge)
        lines = [CostLine(key=key, **_sum(charges)) for key, charges in groups.items()]
        return sorted(lines, key=lambda line: (0 if group == "day" else -line.known_cost_usd, line.key or ""))


def _charges(con: apsw.Connection, where: str = "", values: Sequence[str] = ()) -> Iterator[_Charge]:
    for number, id, agent, *totals in con.execute(f"{_TOTALS} {where}", values):
        whole = _Charge(id, agent, *totals)
        parts = [_Charge(id, agent, *row) for row in con.execute(_BY_MESSAGES, (whole.model, number))]
        yield from parts if parts and _account_for(parts, whole) else [whole]


def _account_for(parts: list[_Charge], whole: _Charge) -> bool:
    summed = _sum(parts)
    return bool(
        summed["input_tokens"] >= whole.input_tokens
        and summed["output_tokens"] >= whole.output_tokens
        and summed["known_cost_usd"] >= (whole.cost_usd or 0) - 1e-9
    )


def _sum(charges: list[_Charge]) -> dict[str, Any]:
    known = math.fsum(charge.cost_usd or 0 for charge in charges)
    return {
        "sessions": len({charge.session for charge in charges}),
        "input_tokens": sum(charge.input_tokens for charge in charges),
        "output_tokens": sum(charge.output_tokens for charge in charges),
        "cost_usd": None if any(charge.cost_usd is None for charge in charges) else known,
        "known_cost_usd": known,
    }


def _combined(parts: list[Spending]) -> Spending:
    known = math.fsum(part.known_cost_usd for part in parts)
    return Spending(
        sessions=sum(part.sessions for part in parts),
        input_tokens=sum(part.input_tokens for part in parts),
        output_tokens=sum(part.output_tokens for part in parts),
        cost_usd=None if any(part.cost_usd is None for part in parts) else known,
        known_cost_usd=known,
    )


def _day(day: date) -> str:
    if type(day) is not date:
        raise InvalidInput(f"Costs are counted in whole UTC days, and {day!r} is not one. Give a datetime.date.")
    return day.isoformat()
