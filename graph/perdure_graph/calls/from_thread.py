"""How plain code on a thread makes a call on the event loop."""

import asyncio
import queue
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from perdure_checkpoint.system import Job

from ..errors import Suspended
from .attempt import Attempt

T = TypeVar("T")

Runner = Callable[..., Job[Any]]  # calls a function on the thread that waits


def on_loop(attempt: Attempt, begin: Callable[[Runner], Awaitable[T]]) -> T:
    """Wait for a call. Meanwhile this thread runs what the call hands back to it."""
    inbox: queue.SimpleQueue[Callable[[], None] | tuple[Any, BaseException | None]] = queue.SimpleQueue()
    thread, handling = threading.get_ident(), sys.exception()

    def runner(fn: Callable[..., Any], *args: Any) -> Job[Any]:
        job = Job(fn, *args)
        inbox.put(job.call)
        return job

    async def call() -> None:
        try:
            if not attempt.is_inside_step:
                attempt.call_for_thread(thread, handling)
            inbox.put((await begin(runner), None))
        except BaseException as error:
            inbox.put((None, Suspended() if isinstance(error, asyncio.CancelledError) else error))

    try:
        attempt.loop.call_soon_threadsafe(lambda: attempt.process.spawn(call()))
    except RuntimeError:  # the loop has closed
        raise Suspended from None
    while callable(item := inbox.get()):
        item()
    if item[1] is not None:
        raise item[1]
    value: T = item[0]
    return value
