"""The queue by label, for workers that cap how many runs execute for each value of one."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .labels import decode_labels
from .rows import Claimed, RunRow
from .transitions import FLEET_LOCK, Transitions

Label = tuple[str, str]  # a name and a value

_LACKS = "AND NOT EXISTS (SELECT 1 FROM run_labels other WHERE other.run = runs.n AND {})"


class Wanted(NamedTuple):
    """Which runs a worker would take: as for `due`, and none that has any of the labels `without`."""

    now: float
    graphs: Mapping[str, int]
    skip: Collection[str]
    without: Collection[Label]


class Fairness(Transitions):
    def executing(self) -> Counter[Label]:
        """For each label, how many root runs have a living owner."""
        rows = self._rows(
            "SELECT owner, labels FROM runs WHERE owner IS NOT NULL AND parent_id IS NULL AND labels IS NOT NULL"
        )
        living = {owner for owner in {owner for owner, _ in rows} if self.is_alive(owner)}
        return Counter(label for owner, labels in rows if owner in living for label in decode_labels(labels).items())

    def values_due(self, name: str, now: float) -> list[str]:
        """The values of this label that some due run has. It jumps over backlogs, but reads past every sleeping run."""
        following = (
            "SELECT value FROM run_labels INDEXED BY run_labels_due"
            " WHERE name = ?1 AND next_due <= ?2 AND value > {} ORDER BY value LIMIT 1"
        )
        query = f"""WITH RECURSIVE found (one) AS (
            SELECT ({following.format("''")})
            UNION ALL SELECT ({following.format("one")}) FROM found WHERE one IS NOT NULL
        ) SELECT one FROM found WHERE one IS NOT NULL"""
        return [value for (value,) in self._rows(query, name, float(now))]

    def first_due(self, name: str, among: Sequence[str], wanted: Wanted) -> list[RunRow]:
        """The run that `due` would give first for each of these values of a label, in no order."""
        condition, values = self._eligible(name, wanted)
        given = ", ".join(f"(CAST(?{len(values) + place} AS text))" for place in range(1, len(among) + 1))
        first = (
            "SELECT run FROM run_labels INDEXED BY run_labels_due JOIN runs ON n = run_labels.run"
            f" WHERE name = ?5 AND value = given.column1 AND next_due <= ?1 AND {condition}"
            " ORDER BY rank DESC, next_due, run LIMIT 1"
        )
        return self._runs(f"WHERE n IN (SELECT ({first}) FROM (VALUES {given}) AS given)", *values, *among)

    def due_without(self, name: str, wanted: Wanted, limit: int) -> list[RunRow]:
        """As `due`, for the runs that lack this label. No index lists those, so it reads past every backlog."""
        condition, values = self._eligible(name, wanted)
        return self._runs(
            f"INDEXED BY runs_by_due WHERE {condition} {_LACKS.format('other.name = ?5')}"
            f" ORDER BY priority DESC, due, n LIMIT {limit:d}",
            *values,
        )

    def _eligible(self, name: str, wanted: Wanted) -> tuple[str, list[Any]]:
        """As `_can_go_on`, with the label's name as ?5."""
        condition, values = self._can_go_on(wanted.now, wanted.graphs, wanted.skip)
        pairs = [f"other.name = ?{6 + 2 * n} AND other.value = ?{7 + 2 * n}" for n in range(len(wanted.without))]
        if pairs:
            condition += " " + _LACKS.format(f"({' OR '.join(pairs)})")
        return condition, [*values, name, *(part for label in wanted.without for part in label)]

    def claim_within_caps(
        self,
        owner: str,
        now: float,
        graphs: Mapping[str, int],
        wanted: Sequence[str],
        caps: Mapping[str, int],
        limit: int,
    ) -> list[Claimed]:
        """Own the first of these runs that are still due, as long as no value of a label goes over its cap."""
        self._lock([FLEET_LOCK])  # so that two workers do not both fill a value's last place
        executing, chosen = self.executing(), list[str]()
        still_due = {run.id: run for run in self.due(now, graphs=graphs, among=wanted)}
        for run in (still_due[run_id] for run_id in wanted if run_id in still_due):
            capped = [label for label in decode_labels(run.labels).items() if label[0] in caps]
            if len(chosen) < limit and all(executing[label] < caps[label[0]] for label in capped):
                executing.update(capped)
                chosen.append(run.id)
        claimed = (
            {each.run.id: each for each in self.claim_due(owner, now, graphs, (), limit, chosen)} if chosen else {}
        )
        return [claimed[run_id] for run_id in chosen if run_id in claimed]
