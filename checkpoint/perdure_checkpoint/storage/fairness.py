"""The queue by label, for workers that cap how many runs execute for each value of one."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .labels import decode_labels
from .queries import RUN
from .rows import Claimed, RunRow
from .transitions import FLEET_LOCK, Transitions

Label = tuple[str, str]  # a name and a value


class Fairness(Transitions):
    def executing(self) -> Counter[Label]:
        """For each label, how many root runs have a living owner."""
        rows = self._rows(
            "SELECT owner, labels FROM runs WHERE owner IS NOT NULL AND parent_id IS NULL AND labels IS NOT NULL"
        )
        living = {owner for owner in {owner for owner, _ in rows} if self.is_alive(owner)}
        return Counter(label for owner, labels in rows if owner in living for label in decode_labels(labels).items())

    def due_by_label(
        self,
        name: str,
        after: str | None,
        now: float,
        graphs: Mapping[str, int],
        skip: Collection[str],
        without: Collection[Label],
        limit: int,
    ) -> list[RunRow]:
        """As `due`, in order of this label's value, starting after one value. With None, the runs that lack the label.

        Runs that have any of the labels `without` are left out.
        """
        condition, values = self._can_go_on(now, graphs, skip)
        values = [*values, name, limit]

        def bound(value: Any) -> str:
            values.append(value)
            return f"?{len(values)}"

        lacks = "AND NOT EXISTS (SELECT 1 FROM run_labels other WHERE other.run = runs.n AND {})"
        if without:
            pairs = " OR ".join(
                f"other.name = {bound(other)} AND other.value = {bound(value)}" for other, value in without
            )
            condition += f" {lacks.format(f'({pairs})')}"
        if after is None:
            return self._runs(
                f"INDEXED BY runs_by_due WHERE {condition} {lacks.format('other.name = ?5')}"
                " ORDER BY priority DESC, due, n LIMIT ?6",
                *values,
            )
        rows = self._rows(
            f"SELECT {RUN} FROM run_labels INDEXED BY run_labels_due JOIN runs ON n = run_labels.run"
            f" WHERE name = ?5 AND value > {bound(after)} AND next_due <= ?1 AND {condition}"
            " ORDER BY value, rank DESC, next_due, run_labels.run LIMIT ?6",
            *values,
        )
        return [RunRow._make(row) for row in rows]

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
