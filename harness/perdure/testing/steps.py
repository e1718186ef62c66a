"""Tracks the outcome of every step of a trial, even when a crash kept that from the journal."""

import inspect
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from perdure_graph.calls import Attempt, StepInfo
from perdure_graph.definition import is_async
from perdure_graph.errors import Suspended
from perdure_graph.progress import UNDO_STEP
from perdure_graph.runs import Outcome

_PATIENCE_SECONDS = 5.0


class Place(NamedTuple):
    graph: str
    node: str

    @staticmethod
    def of(attempt: Attempt) -> "Place":
        return Place(attempt.host.row.graph, attempt.task.activation.node)

    def __str__(self) -> str:
        return f"node {self.node!r} of {self.graph!r}"


class Steps:
    """Steps are known by their idempotency keys."""

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self.repeated: set[tuple[Place, str]] = set()  # steps that returned more than once, by place and name
        self.redone: set[str] = set()  # the names of idempotent ones that did, as they may
        self._seen: dict[str, str] = {}  # the name of each step that has returned
        self._outcomes: dict[str, Callable[[], Any] | None] = {}  # of each last call; None if it has not ended
        self._settled: set[str] = set()
        self._changed = threading.Condition()
        self._running = 0
        self._frozen = False

    def wrap(self, step: StepInfo, fn: Any, idempotent: bool) -> Any:
        """What the engine calls in place of `fn`."""
        key, place = step._key, Place.of(step._attempt)
        self.keys.add(key)
        if key in self._settled and (outcome := self._outcomes.get(key)):
            self._settled.remove(key)
            return lambda *_: outcome()
        self._settled.discard(key)
        self._outcomes.pop(key, None)

        def note(value: Any) -> Any:
            with self._changed:
                self._outcomes[key] = lambda: value
                if key in self._seen and idempotent:
                    self.redone.add(step.name)
                elif key in self._seen:
                    self.repeated.add((place, step.name))
                self._seen[key] = step.name
            return value

        async def finish(begun: Awaitable[Any]) -> Any:
            with self._calling(key, begun=True):
                return note(await begun)

        async def call_async(*args: Any) -> Any:
            with self._calling(key):
                return note(await fn(*args))

        def call(*args: Any) -> Any:
            with self._calling(key):
                value = fn(*args)
                return finish(value) if inspect.isawaitable(value) else note(value)

        return call_async if is_async(fn) else call

    def freeze(self) -> None:
        """Let no step start, and wait for those under way. So the crash leaves each either done or not begun."""
        with self._changed:
            self._frozen = True
            self._changed.wait_for(lambda: not self._running, _PATIENCE_SECONDS)

    def thaw(self) -> None:
        self._frozen = False

    def settle(self, key: str) -> bool:
        """Have the next call of a step return what the last one did, if any. False if that one never ended."""
        if key in self._outcomes and self._outcomes[key] is None:
            return False
        self._settled.add(key)
        return True

    def truth_about(self, key: str) -> Outcome | None:
        """Whether a step took effect. None if it raised or never ended, since only its service then knows."""
        if key not in self._outcomes:
            return Outcome.failed("It never began.")
        with suppress(Exception):
            if outcome := self._outcomes[key]:
                return Outcome.done(outcome())
        return None

    @property
    def undone(self) -> set[str]:
        """The names of the steps whose undo has returned."""
        return {name.removeprefix(UNDO_STEP) for name in self._seen.values() if name.startswith(UNDO_STEP)}

    def standing(self, name: str) -> int:
        """How many steps of this name have returned, less the undos that have."""
        returned = Counter(self._seen.values())
        return returned[name] - returned[f"{UNDO_STEP}{name}"]

    @contextmanager
    def _calling(self, key: str, *, begun: bool = False) -> Iterator[None]:
        with self._changed:
            if self._frozen and not begun:
                raise Suspended
            self._running += 1
            self._outcomes[key] = None
        try:
            yield
        except Exception as error:
            self._outcomes[key] = _raising(error)
            raise
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()


def _raising(error: Exception) -> Callable[[], Any]:
    def again() -> Any:
        raise error

    return again
