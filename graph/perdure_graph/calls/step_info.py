"""What a step's function can know and do about its own call."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import suppress
from typing import Any

from perdure_checkpoint.system import Job, running_loop

from ..current import INSIDE_STEP
from ..errors import GraphError, Suspended, storable_text
from ..progress import records
from .attempt import Attempt
from .from_thread import on_loop


class NothingToAwait:
    """An awaitable that does nothing. A call returns it when awaiting the call is optional."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class StepInfo:
    """The step that is executing."""

    def __init__(self, name: str, attempt: Attempt, call: str, key: str | None = None) -> None:
        self.name = name
        self._attempt, self._call, self._key = attempt, call, key or attempt.id_for(call)
        self._threads: list[Job[Any]] = []  # the threads that it has started
        self._nested: dict[str, Iterator[int]] = {}  # numbers this try's equal calls of other steps
        self._is_looked_up = False  # it has a `recover` function
        self._key_was_read = False
        self._before_key_is_read: Callable[[], None] | None = None

    def __repr__(self) -> str:
        return f"StepInfo(name={self.name!r}, key={self._key!r})"

    @property
    def key(self) -> str:
        """Its idempotency key: the same on every try, and no other step's."""
        if self._before_key_is_read and not self._key_was_read:
            self._before_key_is_read()
        self._key_was_read = True
        return self._key

    def note_operation(self, operation_id: str) -> Awaitable[None]:
        """Store the id that a service gave this call, for `recover`. Plain code blocks until it is on disk."""
        attempt = self._attempt

        async def note() -> None:
            with suppress(Suspended):
                await attempt.commit()

        def begin(_: object = None) -> asyncio.Task[None]:
            attempt.record(self._call, records.Note(storable_text(str(operation_id))))
            return attempt.process.spawn(note())

        if running_loop() is attempt.loop:
            return begin()
        on_loop(attempt, begin)
        return NothingToAwait()


def current_step() -> StepInfo:
    """The step that this code is running in."""
    step: StepInfo | None = INSIDE_STEP.get()
    if step is None:
        raise GraphError("current_step() works only inside a tool, or a function given to ctx.step(...).")
    return step
