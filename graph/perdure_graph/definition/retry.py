"""When to try again."""

from dataclasses import dataclass

from perdure_checkpoint.codec import name_of
from perdure_checkpoint.errors import InvalidInput

from ..errors import StepFailed


@dataclass(frozen=True)
class Retry:
    """Up to `attempts` tries in all. The wait starts near `delay` seconds and doubles, up to `max_delay`."""

    attempts: int = 3
    delay: float = 0.5
    on: type[Exception] | tuple[type[Exception], ...] = Exception
    max_delay: float = 60.0

    def __post_init__(self) -> None:
        if self.attempts < 1 or self.delay < 0 or self.max_delay < 0:
            raise InvalidInput(f"{self!r} needs at least one attempt, and no negative delay.")
        if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in _classes(self)):
            raise InvalidInput(f"Retry's `on` takes an exception class or a tuple of them, not {self.on!r}.")


def covers(retry: Retry | None, error: BaseException) -> bool:
    """Whether the policy names this exception, or the one that a `StepFailed` stands for."""
    if retry is None:
        return False
    if isinstance(error, StepFailed) and any(name_of(cls) in error._bases for cls in _classes(retry)):
        return True
    return isinstance(error, _classes(retry))


def names(retry: Retry | None, error: BaseException) -> bool:
    """As `covers`, but a class that takes any exception, as the default does, says nothing about this one."""
    return retry is not None and covers(
        Retry(on=tuple(c for c in _classes(retry) if not issubclass(Exception, c))), error
    )


def retry_at(retry: Retry | None, error: BaseException, failures: int, now: float, jitter: float) -> float | None:
    """When to try again after so many failures, if at all. `jitter` is a random number from 0 to 1."""
    if retry is None or failures >= retry.attempts or not covers(retry, error):
        return None
    wait = min(retry.delay * 2.0 ** min(failures - 1, 64), max(retry.max_delay, retry.delay))
    return now + wait * (1 + jitter / 4)


def _classes(retry: Retry) -> tuple[type[Exception], ...]:
    return (retry.on,) if isinstance(retry.on, type) else tuple(retry.on)
