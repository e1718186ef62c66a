"""Moves an event loop's clock forward, so that a node's `asyncio.sleep` takes no time in a replay."""

from collections.abc import Iterator

from perdure_graph.calls import Attempt, State
from perdure_graph.engine import Engine

_SECONDS_BETWEEN_LOOKS = 0.005


def skip_sleeps(engine: Engine) -> None:
    """For as long as the loop lasts, so that must be the replay's own."""
    loop, real_time, skipped = engine.loop, engine.loop.time, 0.0
    vars(loop)["time"] = lambda: real_time() + skipped

    def look() -> None:
        nonlocal skipped
        now = loop.time()
        attempts = (attempt for each in engine.ownership.executions() for attempt in each.attempts.values())
        skipped += min((until for attempt in attempts for until in _idle_until(attempt, now)), default=now) - now
        loop.call_later(_SECONDS_BETWEEN_LOOKS, look)

    look()


def _idle_until(attempt: Attempt, now: float) -> Iterator[float]:
    """When each of a node's sleeps ends. Anything that is at work, or could time out, keeps the clock where it is."""
    if attempt.timer:
        yield now
    for lane in attempt.lanes.living:
        if lane.timeouts:
            yield now
        elif lane.sleeps_until > now:
            yield lane.sleeps_until
        elif lane.state is State.RUNNING and not lane.children:
            yield now
