"""What a run may spend and has spent, across its children and restarts."""

import json
import time
from dataclasses import dataclass, replace
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.errors import InvalidInput

from ..errors import LimitExceeded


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


def total_usage(stored: list[str]) -> Usage:
    """The sum for a run and its descendants. Their working time lies within its own, so it is not added."""
    own, *others = (Usage(**json.loads(text)) for text in stored)
    return replace(sum(others, own), seconds=own.seconds) if others else own


class Meter:
    """Counts spending as it happens, on top of what was stored."""

    def __init__(self, stored: Usage) -> None:
        self.spent = stored
        self.steps = stored.steps
        self._since = time.monotonic() - stored.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since

    def now(self) -> dict[str, object]:
        return vars(self.spent) | {"steps": self.steps, "seconds": round(self.seconds, 6)}


class Budget(Meter):
    """One is shared by a root run and all its descendants."""

    def __init__(self, stored: Usage, limits: Limits) -> None:
        super().__init__(stored)
        self.limits, self.steps_before = limits, 0

    def check(self, more_steps: int = 0) -> None:
        limits, cost = self.limits, self.spent.cost_usd
        if (
            limits.steps is not None
            and more_steps
            and (needed := self.steps - self.steps_before + more_steps) > limits.steps
        ):
            raise _exceeded("steps", f"needs {needed:,} steps or more", limits.steps)
        if limits.tokens is not None and self.spent.tokens >= limits.tokens:
            raise _exceeded("tokens", f"has used {self.spent.tokens:,} tokens", limits.tokens)
        if limits.cost_usd is not None and (cost is None or cost >= limits.cost_usd):
            spent = "used a model whose price is unknown" if cost is None else f"has cost ${cost:.4f}"
            raise _exceeded("cost_usd", spent, limits.cost_usd)
        if limits.seconds is not None and self.seconds >= limits.seconds:
            raise _exceeded("seconds", f"has worked for {self.seconds:.1f} seconds", limits.seconds)


def _exceeded(name: str, spent: str, limit: float) -> LimitExceeded:
    error = LimitExceeded(f"The run {spent}, and its limit is {limit:,}. To go on, resume it with Limits({name}=...).")
    error.limit = name
    return error
