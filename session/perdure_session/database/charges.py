"""What each session spent.

Usage is recorded twice, on messages and as a session's totals, and a host may give either or both. A session is
counted by its messages when they account for its totals. Otherwise it is counted by its totals, under its own model
and the day on which it started.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .sql import TEXTS, Listed, Sql

_TOTALS = """
SELECT number, id, agent_definition_id, model, substr(started_at, 1, 10), input_tokens, output_tokens, cost_usd
FROM sessions
"""
_BY_MESSAGES = """
SELECT session, coalesce(messages.model, sessions.model), substr(created_at, 1, 10),
    sum(coalesce(messages.input_tokens, 0)), sum(coalesce(messages.output_tokens, 0)), sum(messages.cost_usd)
FROM sessions JOIN messages ON session = number
WHERE (messages.input_tokens > 0 OR messages.output_tokens > 0 OR messages.cost_usd IS NOT NULL) AND {which}
GROUP BY 1, 2, 3, messages.cost_usd IS NULL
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


def charges_of(con: Sql, sessions: Sequence[str] | None = None) -> Iterator[Charge]:
    """The charges of these sessions, or of all."""
    which, values = ("true", []) if sessions is None else (f"sessions.id IN {TEXTS}", [Listed(sessions)])
    by_messages = defaultdict(list)
    for number, *part in con.execute(_BY_MESSAGES.format(which=which), values):
        by_messages[number].append(part)
    for number, id, agent, *totals in con.execute(f"{_TOTALS} WHERE {which}", values):
        whole, parts = Charge(id, agent, *totals), [Charge(id, agent, *part) for part in by_messages.get(number, ())]
        yield from parts if parts and _account_for(parts, whole) else [whole]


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
