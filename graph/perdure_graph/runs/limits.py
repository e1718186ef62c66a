"""What a run may spend and has spent, across its children and restarts."""

import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.codec import dumps
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import RunRow, Sum

from ..errors import LimitExceeded

# Counts that a run's row keeps with its usage, unless they are 0.
_UNCOUNTED = "uncounted"  # the steps of its tree that `Limits.steps` no longer counts
_ABANDONED = "abandoned"  # the steps whose outcomes their finished tasks never saw
_UNDONE = "undone"  # the steps that it has undone, or has given up undoing


@dataclass(frozen=True)
class Limits:
    """Bounds on a run together with its children. `steps` counts tasks, and `seconds` leaves out time spent waiting.

    `concurrency` is how many tasks of each run may execute at once. Given to `resume`, it changes only the limits that
    it names.
    """

    __slots__ = ("__dict__", "_named")

    steps: int | None = 10_000
    tokens: int | None = None
    cost_usd: float | None = None
    seconds: float | None = None
    concurrency: int = 256

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **named: Any) -> "Limits":
            limits = super().__new__(cls)
            object.__setattr__(limits, "_named", {*list(cls.__dataclass_fields__)[: len(args)], *named})
            return limits

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Limits, **self._given()), ()

    def _given(self) -> dict[str, Any]:
        """The limits that were named. One that came out of storage names them all."""
        return {name: value for name, value in vars(self).items() if name in getattr(self, "_named", vars(self))}

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < float("inf")):
                raise InvalidInput(f"Limits({name}={value!r}) must be a number from 0 up, or None for no limit.")
        if not self.concurrency or self.concurrency < 1:
            raise InvalidInput("Limits(concurrency=...) must be at least 1.")


update_wrapper(Limits.__new__, Limits.__init__)  # so that `help` and the reference show the fields


@dataclass(frozen=True)
class Usage:
    """What was spent. `cost_usd` is None when some of it has no known price."""

    steps: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cost_usd: float | None = 0.0
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.steps + other.steps,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            None if self.cost_usd is None or other.cost_usd is None else self.cost_usd + other.cost_usd,
            self.seconds + other.seconds,
        )


def total_usage(stored: list[str], left_out: Sum | None = None) -> Usage:
    """The sum for a run and its descendants. Their working time lies within its own, so it is not added.

    `left_out` has the descendants that are not among `stored`.
    """
    own, *others = (_read(text)[0] for text in stored)
    if not others and not (left_out and left_out.runs):
        return own
    total = Sum.total([left_out or Sum(), *(Sum.spending(vars(each)) for each in (own, *others))])
    cost = None if total.cost_parts is None else total.cost_parts[0]
    return Usage(total.steps, total.input_tokens, total.output_tokens, total.cached_input_tokens, cost, own.seconds)


def _read(stored: str) -> tuple[Usage, int]:
    """A run's usage, and how many of its tree's steps `Limits.steps` no longer counts."""
    fields = json.loads(stored)
    uncounted, _, _ = fields.pop(_UNCOUNTED, 0), fields.pop(_ABANDONED, 0), fields.pop(_UNDONE, 0)
    return Usage(**fields), uncounted


def has_abandoned_steps(row: RunRow) -> bool:
    return _ABANDONED in row.usage


def has_undone_steps(row: RunRow) -> bool:
    return _UNDONE in row.usage


class Meter:
    """Counts spending as it happens, on top of what was stored."""

    def __init__(self, stored: Usage) -> None:
        self.spent = stored
        self.steps = stored.steps
        self._since = time.monotonic() - stored.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def to_store(self, uncounted: int, abandoned: int, undone: int) -> str:
        fields = vars(self.spent) | {"steps": self.steps, "seconds": round(self.seconds, 6)}
        if uncounted:
            fields[_UNCOUNTED] = uncounted
        if abandoned:
            fields[_ABANDONED] = abandoned
        if undone:
            fields[_UNDONE] = undone
        return dumps(fields).decode()


class Pool:
    """What a run and all its descendants have spent. Those in the background may be spending in other processes."""

    def __init__(self, stored: Usage) -> None:
        self.spent, self.steps = stored, stored.steps
        self.steps_before = 0  # that `Limits.steps` no longer counts
        self.order = 0  # the last number that was given to an effect, so that effects can be undone newest first
        self.meters: dict[str, Meter] = {}  # of the runs that this process has executed
        self.starters: dict[str, list[RunRow]] = {}  # the ancestors of those that are in the background, nearest first
        self.catch_up: Callable[[], Awaitable[None]] | None = None  # with other processes, once it has background runs

    def number_effects_above(self, rows: Sequence[RunRow], heads_left_out: int = 0) -> None:
        """No record has more than one such number, so none that is stored is above the count of records."""
        self.order = max(self.order, sum(row.head for row in rows) + heads_left_out)

    def recount(self, rows: Sequence[RunRow]) -> None:
        """Spending only grows, so of a run's row and its meter here, the greater is the newer."""
        latest = {run_id: replace(meter.spent, steps=meter.steps) for run_id, meter in self.meters.items()}
        for row in rows:
            stored, uncounted = _read(row.usage)
            latest[row.id] = max(stored, latest.get(row.id, stored), key=_size)
            self.steps_before = max(self.steps_before, uncounted)
        self.spent = sum(latest.values(), Usage())
        self.steps = self.spent.steps
        self.number_effects_above(rows)


def _size(usage: Usage) -> tuple[int, int, bool, float]:
    return usage.steps, usage.tokens, usage.cost_usd is None, usage.cost_usd or 0


class Budget(Meter):
    """A root run's limits and working time. It shares them with the children that execute within it."""

    def __init__(self, stored: Usage, limits: Limits, pool: Pool | None = None) -> None:
        super().__init__(stored)
        self.limits, self.pool = limits, pool or Pool(stored)

    def check(self, more_steps: int = 0) -> None:
        limits, pool = self.limits, self.pool
        cost, needed = pool.spent.cost_usd, pool.steps - pool.steps_before + more_steps
        if limits.steps is not None and more_steps and needed > limits.steps:
            raise _exceeded("steps", f"needs {needed:,} steps or more", limits.steps)
        if limits.tokens is not None and pool.spent.tokens >= limits.tokens:
            raise _exceeded("tokens", f"has used {pool.spent.tokens:,} tokens", limits.tokens)
        if limits.cost_usd is not None and (cost is None or cost >= limits.cost_usd):
            spent = "used a model whose price is unknown" if cost is None else f"has cost ${cost:.4f}"
            raise _exceeded("cost_usd", spent, limits.cost_usd)
        if limits.seconds is not None and self.seconds >= limits.seconds:
            raise _exceeded("seconds", f"has worked for {self.seconds:.1f} seconds", limits.seconds)


def _exceeded(name: str, spent: str, limit: float) -> LimitExceeded:
    error = LimitExceeded(f"The run {spent}, and its limit is {limit:,}. To go on, resume it with Limits({name}=...).")
    error.limit = name
    return error
