"""Tokens and cost, rolled up a session's tree or grouped by agent, model or day."""

import math
from collections import defaultdict
from datetime import date
from itertools import chain
from typing import Literal

from perdure_checkpoint.errors import InvalidInput

from ..database import TEXTS, Charge, Listed, Store, charges_of, require_choice, sum_charges
from .records import CostLine, SessionTree, Spending
from .sessions import by_number, number_of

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
# A journal that is restored from a backup can bring a deleted run back, which then counts for itself again.
_OF_DELETED = """
SELECT ancestor, session, agent, model, day, input_tokens, output_tokens, cost_usd FROM deleted_spending
WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE id = session)
"""


class Costs(Store):
    def get_session_tree(self, id: str) -> SessionTree:
        """A session and all below it, children oldest first, with tokens and cost rolled up."""
        charges, deleted = defaultdict(list), defaultdict(list)
        with self._read() as con:
            numbers = [number for (number,) in con.execute(_DESCENDANTS, (number_of(con, id),))]
            deepest_first = by_number(con, numbers)
            ids = [session.id for session in deepest_first]
            for charge in charges_of(con, ids):
                charges[charge.session].append(charge)
            for ancestor, *row in con.execute(f"{_OF_DELETED} AND ancestor IN {TEXTS}", [Listed(ids)]):
                deleted[ancestor].append(Charge(*row))
        below: dict[str | None, list[SessionTree]] = defaultdict(list)
        for session in deepest_first:
            own, children = Spending(**sum_charges(charges[session.id])), below[session.id]
            total = _combined([own, Spending(**sum_charges(deleted[session.id])), *(child.total for child in children)])
            tree = SessionTree(session=session, own=own, total=total, children=children)
            below[session.parent_session_id].append(tree)
        return tree

    def cost_by(self, group: CostGroup, *, since: date | None = None, until: date | None = None) -> list[CostLine]:
        """Spending by agent, model or UTC day, from `since` through `until`. Days ascend; the rest go dearest first."""
        require_choice(group or "", CostGroup, "group")
        first, last = _day(since or date.min), _day(until or date.max)
        groups = defaultdict(list)
        with self._read() as con:
            for charge in chain(charges_of(con), (Charge(*row) for _, *row in con.execute(_OF_DELETED))):
                if first <= charge.day <= last:
                    groups[getattr(charge, group)].append(charge)
        lines = [CostLine(key=key, **sum_charges(charges)) for key, charges in groups.items()]
        return sorted(lines, key=lambda line: (0 if group == "day" else -line.known_cost_usd, line.key or ""))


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
