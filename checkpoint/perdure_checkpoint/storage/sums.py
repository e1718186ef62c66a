"""Totals of completed child runs, which their parent's row keeps so that a reader need not visit each of them."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .checksums import checksum_at, identity_checksum, usage_checksum
from .rows import BriefTree, RunRow, Tree

_COUNTS = ("steps", "input_tokens", "output_tokens", "cached_input_tokens")
_PLAIN_USAGE = {*_COUNTS, "cost_usd", "seconds"}


class Sum(NamedTuple):
    """How many runs there are, how many of them asked a question, what their `head`s add up to, and their usage.

    The cost is the sum of `cost_parts`, or unknown if that is None. The second part is what rounding took from the
    first, so a total has the same last digit whenever its runs were added up.
    """

    runs: int = 0
    askers: int = 0
    heads: int = 0
    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cost_parts: list[float] | None = []

    @staticmethod
    def below(run: RunRow) -> "Sum | None":
        """The sum that a run's row keeps. None if that is damaged."""
        if run.below is None:
            return Sum()
        seal, _, text = str(run.below).partition(" ")
        return Sum(**json.loads(text)) if seal == _seal(text, run.id) else None

    @staticmethod
    def of(run: RunRow, *, has_asked: bool) -> "Sum | None":
        """Of a run and all that is `below` it. None if its row is damaged, or its usage says more than a sum keeps."""
        is_intact = (run.checksum, run.usage_checksum) == (identity_checksum(run), usage_checksum(run.id, run.usage))
        if not (is_intact and isinstance(run.head, int) and (below := Sum.below(run))):
            return None
        if not (usage := json.loads(run.usage)).keys() <= _PLAIN_USAGE:
            return None
        own = Sum.spending(usage)._replace(runs=1, askers=int(has_asked), heads=run.head)
        return Sum.total([own, below]) if below.runs else own

    @staticmethod
    def spending(usage: Mapping[str, Any]) -> "Sum":
        """From the fields of a `Usage`."""
        counts, cost = {name: usage.get(name, 0) for name in _COUNTS}, usage.get("cost_usd", 0.0)
        return Sum(cost_parts=None if cost is None else [cost], **counts)

    @staticmethod
    def left_out_of(tree: Tree) -> "Sum":
        """Of the runs that a brief tree does not list."""
        runs = tree.everyone if isinstance(tree, BriefTree) else ()
        sums = [each for run in runs if run.below and (each := Sum.below(run))]
        return Sum.total(sums) if sums else Sum()

    @staticmethod
    def total(sums: Iterable["Sum"]) -> "Sum":
        *counts, costs = zip(*sums, strict=True)
        total = Sum._make([*map(sum, counts), []])
        if None in costs:
            return total._replace(cost_parts=None)
        parts = [part for each in costs for part in each]
        if not math.isfinite(rough := sum(parts)):  # at which `fsum` would raise
            return total._replace(cost_parts=[rough])
        rounded = math.fsum(parts)
        return total._replace(cost_parts=[rounded, math.fsum([*parts, -rounded])])

    def sealed(self, run_id: str) -> str:
        """As the `below` of that run."""
        text = json.dumps(self._asdict(), separators=(",", ":"))
        return f"{_seal(text, run_id)} {text}"


def _seal(text: str, run_id: str) -> str:
    return checksum_at(text.encode(errors="surrogatepass"), run_id).hex()
