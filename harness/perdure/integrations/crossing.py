"""Carries a call from where a framework runs to the Runtime's event loop, and the call's body back again.

A framework runs on that loop in an async node. In a plain node it runs on threads, or on a loop of its own. The body of
a model's or tool's call belongs there, with the framework's connections and context variables.
"""

import asyncio
import contextvars
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from perdure_checkpoint.system import call_soon
from perdure_graph.errors import GraphError, OutcomeUnknown

from ..agents import CallingNode

T = TypeVar("T")

Back: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]  # runs a body where the framework is
Work: TypeAlias = Callable[[Back], Coroutine[Any, Any, T]]

_CHECK_SECONDS = 0.2


async def from_coroutine(node: CallingNode, work: Work[T]) -> T:
    """For bodies that are async."""
    if node.is_on_loop or node.is_inside_step:
        return await work(lambda body: body())
    home = asyncio.get_running_loop()
    outcome: Future[T] = Future()
    tasks: list[Any] = []

    async def back(body: Callable[[], Any]) -> Any:
        running = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(body(), home))
        try:
            while not (await asyncio.wait([running], timeout=_CHECK_SECONDS))[0]:
                if not home.is_running():  # as when `run_sync` has raised another call's error
                    raise OutcomeUnknown("The agent's event loop stopped during the call.")
            return running.result()
        finally:
            running.cancel()

    async def begin(_: object) -> T:
        tasks.append(asyncio.current_task())
        return await work(back)

    def wait() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(node.wait_on_loop(begin))
            except BaseException as error:
                outcome.set_exception(error)

    # Not a pool's thread: calls that wait for approvals could take them all.
    threading.Thread(target=contextvars.copy_context().run, args=[wait], daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        for task in tasks:
            call_soon(task.get_loop(), task.cancel)
        raise


def from_thread(node: CallingNode, work: Work[T], *, may_time_out: bool = False) -> T:
    """For bodies that block. They run on the calling thread, unless a timeout may have to abandon them."""
    if node.is_inside_step:
        return at_once(work(_directly))  # nothing is recorded there, so it awaits nothing but its body
    if node.is_on_loop:
        raise GraphError("A blocking call of an agent would stop an async node. Await its async form, such as ainvoke.")
    return node.wait_on_loop(lambda runner: work(asyncio.to_thread if may_time_out else runner))


async def _directly(body: Callable[[], Any]) -> Any:
    return body()


def at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of a coroutine that never waits, and so needs no loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        value: T = end.value
    return value
