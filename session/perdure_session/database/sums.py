"""Keeps all spending added up by day, agent and model, so that a report reads no session.

Triggers put a session in `uncounted` whenever its charges may have changed. Counting it takes the charges that
`counted` has for it out of `spending_sums`, and puts the present ones in. Writers count many sessions at a time, and a
report allows for those that are still waiting, so it is always exact.

A charge is added to one row for each way in which it can be asked for:

    name, value  labels
    ''           NULL    all spending
    a label      NULL    the spending that has this label
    a label      all     the same, apart for each set of several labels

A report also says how many sessions spent, and one session may have many charges. So a row is further keyed by the day
of the session's last charge before it, or '' for none. Of a session's charges in a period, only the first has that day
before the period. `last_day_of_agent` and `last_day_of_model` do the same among the charges of one agent or model.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from hashlib import blake2b
from itertools import chain
from typing import Any, NamedTuple

from perdure_checkpoint.storage import Labels, decode_labels

from .charges import Charge, charges_of, deleted_charges
from .filters import shortest
from .index import word_index
from .sql import NUMBERS, TEXTS, Listed, Sql, insert_rows
from .values import to_json

# Counting reads all of a session's usage, which is too much to do for each message that a host records.
MOST_UNCOUNTED = 50
COUNT_UNCOUNTED = f"SELECT count(*) FROM (SELECT 1 FROM uncounted ORDER BY session LIMIT {MOST_UNCOUNTED + 1}) AS few"
_PAGE = 2000
# Floats, which cannot overflow. Whole picodollars add and subtract exactly up to $9,000, and to 16 digits beyond.
_AMOUNTS = ("charges", "unpriced_charges", "input_tokens", "output_tokens", "unpriced_tokens", "picodollars")
_PICO, _DEAREST = 1e12, 1e100
_ADD = "ON CONFLICT (digest) DO UPDATE SET " + ", ".join(f"{n} = spending_sums.{n} + excluded.{n}" for n in _AMOUNTS)
_LAST_DAY = {"agent": "last_day_of_agent", "model": "last_day_of_model"}

_Amounts = Sequence[float]


class _Key(NamedTuple):
    name: str
    value: str
    labels: str | None
    day: str
    agent: str
    model: str | None
    last_day: str
    last_day_of_agent: str
    last_day_of_model: str


def update_sums(con: Sql) -> None:
    """Count every session that is waiting."""
    while ids := [id for (id,) in con.execute(f"SELECT session FROM uncounted ORDER BY session LIMIT {_PAGE}")]:
        present, changes = _changes(con, ids)
        rows = {blake2b(to_json(key).encode(), digest_size=16).hexdigest(): key for key in changes}
        columns = ("digest", *_Key._fields, *_AMOUNTS)
        insert_rows(con, "spending_sums", columns, [(name, *key, *changes[key]) for name, key in rows.items()], _ADD)
        if lessened := [name for name, key in rows.items() if changes[key][0] < 0]:
            con.execute(f"DELETE FROM spending_sums WHERE digest IN {TEXTS} AND charges = 0", [Listed(lessened)])
        for table in ("counted", "uncounted"):
            con.execute(f"DELETE FROM {table} WHERE session IN {TEXTS}", [Listed(ids)])
        counted = [(id, to_json([charge[1:] for charge in charges])) for id, charges in present.items()]
        insert_rows(con, "counted", ("session", "charges"), counted)
        if len(ids) < _PAGE:
            return


def count_later(con: Sql, sessions: Iterable[int]) -> None:
    query = f"INSERT INTO uncounted SELECT id FROM sessions WHERE number IN {NUMBERS} ON CONFLICT DO NOTHING"
    con.execute(query, [Listed(sessions)])


def reindex(con: Sql) -> int:
    """Make the word index again, and count its entries. That leaves no old rows, so their sessions are counted too."""
    if (index := word_index(con)).has_old_rows():
        count_later(con, [number for (number,) in con.execute("SELECT number FROM sessions")])
    return index.rebuild()


def spending_by(con: Sql, group: str, first: str, last: str, labels: Labels) -> dict[str | None, dict[str, Any]]:
    """The fields of a `Spending` for each agent, model, day or value of `label:NAME`, from one day through another."""
    report = _Report(con, first, last)
    if not group.startswith("label:"):
        lines = report.lines(group, labels)
    else:
        lines = report.lines_by_label(group.removeprefix("label:"), labels)
        # What lacks the label is what is left of the whole.
        for whole in report.lines("name", labels).values():
            lines[None] = [total - sum(parts) for total, *parts in zip(whole, *lines.values(), strict=True)]
    return {key: _spending(*sums) for key, sums in lines.items() if sums[0]}


class _Report:
    """Reads the sums of a period. A line is a count of sessions, and then the `_AMOUNTS`."""

    def __init__(self, con: Sql, first: str, last: str) -> None:
        self._con, self._first, self._last = con, first, last
        waiting = [id for (id,) in con.execute("SELECT session FROM uncounted ORDER BY session")]
        self._changes = _changes(con, waiting)[1] if waiting else {}

    def lines(self, column: str, labels: Labels) -> dict[str | None, _Amounts]:
        """By a column of the sums, of the spending that has all of these labels."""
        if len(labels) > 1:
            return _added((key, sums) for key, _, sums in self._of_sets(column, labels))
        name, value = next(iter(labels.items()), ("", ""))
        return _added((key, sums) for key, _, sums in self._rows(column, False, name=name, value=value))

    def lines_by_label(self, name: str, labels: Labels) -> dict[str | None, _Amounts]:
        if not labels:
            return _added((key, sums) for key, _, sums in self._rows("value", False, name=name))
        if name in labels:
            return _added((labels[name], sums) for sums in self.lines("name", labels).values())
        return _added((own[name], sums) for _, own, sums in self._of_sets("name", labels) if name in own)

    def _of_sets(self, column: str, labels: Labels) -> Iterator[tuple[str | None, Labels, _Amounts]]:
        """The rows of the sets that include these labels, found through the rarest."""
        rows = "spending_sums WHERE labels IS NOT NULL AND name = ? AND value = ? AND day BETWEEN ? AND ?"
        choices = list(labels.items())
        name, value = choices[shortest(self._con, [(rows, [*label, self._first, self._last]) for label in choices])]
        for key, stored, sums in self._rows(column, True, name=name, value=value):
            if labels.items() <= (own := decode_labels(stored)).items():
                yield key, own, sums

    def _rows(self, column: str, of_sets: bool, **equal: str) -> Iterator[tuple[str | None, str | None, _Amounts]]:
        """The column's value, the labels and the line of each group of rows, and then of each change to come."""
        last_day, by_day = _LAST_DAY.get(column, "last_day"), column == "day"
        conditions = "".join(f" AND {name} = ?{number}" for number, name in enumerate(equal, 3))
        query = f"""
            SELECT {column}, labels, sum(CASE WHEN {last_day} < {"day" if by_day else "?1"} THEN charges ELSE 0 END),
                {", ".join(f"sum({name})" for name in _AMOUNTS)}
            FROM spending_sums WHERE labels IS {"NOT" * of_sets} NULL AND day BETWEEN ?1 AND ?2 {conditions}
            GROUP BY 1, 2
        """
        for value, labels, *sums in self._con.execute(query, (self._first, self._last, *equal.values())):
            yield value, labels, sums
        for key, amounts in self._changes.items():
            is_wanted = bool(key.labels) == of_sets and all(getattr(key, name) == equal[name] for name in equal)
            if is_wanted and self._first <= key.day <= self._last:
                is_first = getattr(key, last_day) < (key.day if by_day else self._first)
                yield getattr(key, column), key.labels, (amounts[0] * is_first, *amounts)


def _changes(con: Sql, ids: Sequence[str]) -> tuple[dict[str, list[Charge]], dict[_Key, _Amounts]]:
    """The present charges of these sessions, and what counting them again adds to each row of the sums."""
    counted = con.execute(f"SELECT session, charges FROM counted WHERE session IN {TEXTS}", [Listed(ids)])
    present = defaultdict(list)
    for charge in chain(charges_of(con, ids), (charge for _, charge in deleted_charges(con, "session", ids))):
        present[charge.session].append(charge)
    before = (_keyed([Charge(id, *charge) for charge in json.loads(charges)], -1) for id, charges in counted)
    by_labels = _added(chain(*before, *(_keyed(charges, 1) for charges in present.values())))
    scopes = cache(_scopes)
    changes = _added(
        (_Key(*scope, *rest), sums) for (labels, *rest), sums in by_labels.items() for scope in scopes(labels)
    )
    return present, {key: amounts for key, amounts in changes.items() if any(amounts)}


def _keyed(charges: list[Charge], sign: int) -> Iterator[tuple[tuple[Any, ...], _Amounts]]:
    """The amounts of each of one session's charges, after its labels and the part of its `_Key` that follows those."""
    last_day, of_agent, of_model = "", dict[str, str](), dict[str | None, str]()
    for _, agent, model, day, input, output, cost, labels in sorted(charges, key=lambda charge: charge.day):
        is_unpriced, picodollars = cost is None, round(min(cost or 0, _DEAREST) * _PICO)
        amounts = (1, is_unpriced, input, output, (input + output) * is_unpriced, picodollars)
        key = (labels, day, agent, model, last_day, of_agent.get(agent, ""), of_model.get(model, ""))
        yield key, [float(sign * amount) for amount in amounts]
        last_day = of_agent[agent] = of_model[model] = day


def _scopes(stored: str | None) -> list[tuple[str, str, str | None]]:
    """The `name`, `value` and `labels` of each row that a charge with these labels is added to."""
    labels = decode_labels(stored)
    sets = [None, stored] if len(labels) > 1 else [None]
    return [("", "", None), *((name, value, each) for name, value in labels.items() for each in sets)]


def _added(rows: Iterable[tuple[Any, _Amounts]]) -> dict[Any, _Amounts]:
    groups = defaultdict(list)
    for key, amounts in rows:
        groups[key].append(amounts)
    return {key: [sum(column) for column in zip(*group, strict=True)] for key, group in groups.items()}


def _spending(*line: float) -> dict[str, Any]:
    sessions, _, unpriced, input, output, unpriced_tokens, picodollars = (max(round(amount), 0) for amount in line)
    return {
        "sessions": sessions,
        "input_tokens": input,
        "output_tokens": output,
        "cost_usd": None if unpriced else picodollars / _PICO,
        "known_cost_usd": picodollars / _PICO,
        "unpriced_tokens": unpriced_tokens,
    }
