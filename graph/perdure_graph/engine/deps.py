"""A tree's `ctx.deps`: the Runtime's own, or what `deps_for` gives for as long as the tree has work here."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncContextDecorator,
    ContextDecorator,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass
from typing import Any, TypeAlias

from perdure_checkpoint.system import call_soon, settle, shield

from ..calls import Process
from ..definition import is_async
from ..redaction import SECRETS, Secrets


@dataclass(frozen=True)
class RunInfo:
    """What `deps_for` is told about a root run."""

    id: str
    thread: str
    graph: str
    labels: dict[str, str]
    context: Any


DepsFor: TypeAlias = Callable[[RunInfo], Any]


class Deps:
    """The same value for every run, with the secrets that it holds."""

    must_open = must_close = False

    def __init__(self, value: Any) -> None:
        self.value, self.secrets = value, Secrets(value)

    async def open(self, context: contextvars.Context) -> None:
        """Get the value. Context variables that this sets are set in `context` too."""

    async def close(self) -> None: ...

    def abandon(self) -> None:
        """Close, with nobody waiting for it."""


class DepsOfRun(Deps):
    """One asyncio task holds the value from start to end, since a cancel scope must be left where it was entered."""

    def __init__(self, deps_for: DepsFor, run: RunInfo, process: Process) -> None:
        super().__init__(None)
        self._deps_for, self._run, self._process = deps_for, run, process
        self._holder: asyncio.Task[None] | None = None
        self._done = asyncio.Event()
        self.must_open = True

    async def open(self, context: contextvars.Context) -> None:
        opened: asyncio.Future[contextvars.Context] = self._process.loop.create_future()
        self._done = asyncio.Event()
        self._holder = context.copy().run(self._process.spawn, self._hold(opened, self._done))
        try:
            variables = await opened
        except asyncio.CancelledError:
            self._holder.cancel()
            self._done.set()  # in case `deps_for` ignores that, and goes on to yield
            raise
        for variable, value in [*variables.items(), (SECRETS, self.secrets)]:
            context.run(variable.set, value)
        self.must_open, self.must_close = False, True

    async def close(self) -> None:
        assert self._holder
        self.abandon()
        await shield(self._holder)

    def abandon(self) -> None:
        self.must_open, self.must_close = True, False
        self._done.set()

    async def _hold(self, opened: asyncio.Future[contextvars.Context], done: asyncio.Event) -> None:
        try:
            async with await self._manager() as value:
                self.value, self.secrets = value, Secrets(value)
                settle(opened, contextvars.copy_context(), None)
                await done.wait()
        except BaseException as error:
            if opened.done():
                raise
            settle(opened, None, error)

    async def _manager(self) -> AbstractAsyncContextManager[Any]:
        """Only what yields is entered. A client that is returned may be a context manager too, and is left alone."""
        fn = self._deps_for
        made = fn(self._run) if is_async(fn) else await self._process.threads.run(fn, self._run)
        if inspect.iscoroutine(made):
            return nullcontext(await made)
        if inspect.isasyncgen(made):
            return asynccontextmanager(lambda: made)()
        if inspect.isgenerator(made):
            return _on_one_thread(contextmanager(lambda: made)(), self._process.threads.run)
        if isinstance(made, AsyncContextDecorator) and isinstance(made, AbstractAsyncContextManager):
            return made
        if isinstance(made, ContextDecorator) and isinstance(made, AbstractContextManager):
            return _on_one_thread(made, self._process.threads.run)
        return nullcontext(made)


@asynccontextmanager
async def _on_one_thread(
    manager: AbstractContextManager[Any], in_thread: Callable[[Callable[[], None]], Awaitable[None]]
) -> AsyncIterator[Any]:
    """Enter and leave a blocking context manager on the same thread, as a lock or a connection may require."""
    loop, done = asyncio.get_running_loop(), threading.Event()
    entered: asyncio.Future[tuple[Any, contextvars.Context]] = loop.create_future()

    def hold() -> None:
        with manager as value:
            call_soon(loop, settle, entered, (value, contextvars.copy_context()), None)
            done.wait()

    holding = asyncio.ensure_future(in_thread(hold))
    try:
        await asyncio.wait([entered, holding], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        if not entered.done():
            await holding  # which raises
        value, variables = entered.result()
        for variable, its_value in variables.items():
            variable.set(its_value)
        yield value
    finally:
        done.set()
    await holding
