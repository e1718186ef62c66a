"""Tokens and cost, rolled up a session's tree or grouped by agent, model, day or a label."""

import math
from collections import defaultdict
from datetime import date
from typing import Literal

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import Labels, checked_labels

from ..database import Store, charges_of, deleted_charges, require_choice, spending_by, sum_charges
from .records import CostLine, SessionTree, Spending
from .sessions import by_number, number_of

CostGroup = Literal["agent", "model", "day", "label:NAME"]

_DESCENDANTS = """
WITH RECURSIVE tree (number, id, depth, started_at) AS (
    SELECT number, id, 0, started_at FROM sessions WHERE number = ?
    UNION ALL
    SELECT child.number, child.id, depth + 1, child.started_at
    FROM tree JOIN sessions AS child ON child.parent_session_id = tree.id
)
SELECT number FROM tree ORDER BY depth DESC, started_at, number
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
            for ancestor, charge in deleted_charges(con, "ancestor", ids):
                deleted[ancestor].append(charge)
        below: dict[str | None, list[SessionTree]] = defaultdict(list)
        for session in deepest_first:
            own, children = Spending(**sum_charges(charges[session.id])), below[session.id]
            total = _combined([own, Spending(**sum_charges(deleted[session.id])), *(child.total for child in children)])
            tree = SessionTree(session=session, own=own, total=total, children=children)
            below[session.parent_session_id].append(tree)
        return tree

    def cost_by(
        self, group: str, *, since: date | None = None, until: date | None = None, labels: Labels | None = None
    ) -> list[CostLine]:
        """Spending by `agent`, `model`, UTC `day` or `label:NAME`, from `since` through `until`.

        With `labels`, only that of the sessions that have all of them. Days ascend; the rest go dearest first.
        """
        if isinstance(group, str) and group.startswith("label:"):
            checked_labels({group.removeprefix("label:"): "any"})
        else:
            require_choice(group or "", CostGroup, "group")
        first, last = _day(since or date.min), _day(until or date.max)
        having = {} if labels is None else checked_labels(labels)
        with self._read_upgraded() as con:
            lines = [CostLine(key=key, **sums) for key, sums in spending_by(con, group, first, last, having).items()]
        return sorted(lines, key=lambda line: (0 if group == "day" else -line.known_cost_usd, line.key or ""))


def _combined(parts: list[Spending]) -> Spending:
    known = math.fsum(part.known_cost_usd for part in parts)
    return Spending(
        sessions=sum(part.sessions for part in parts),
        input_tokens=sum(part.input_tokens for part in parts),
        output_tokens=sum(part.output_tokens for part in parts),
        cost_usd=None if any(part.cost_usd is None for part in parts) else known,
        known_cost_usd=known,
        unpriced_tokens=sum(part.unpriced_tokens for part in parts),
    )


def _day(day: date) -> str:
    if type(day) is not date:
        raise InvalidInput(f"Costs are counted in whole UTC days, and {day!r} is not one. Give a datetime.date.")
    return day.isoformat()
