"""Group commit: all that is ready shares one transaction, and so one fsync. Nothing waits on a timer."""

import asyncio
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ._backend import Backend
from ._errors import PerdureError, StorageError, WouldWait
from ._threads import call_soon, settle

T = TypeVar("T")
Write = Callable[[], Any]
Outcome = tuple[Any, BaseException | None]


class _Entry(NamedTuple):
    prepare: Callable[[], Write]
    done: Callable[[Any, BaseException | None], None]


class Committer:
    """Writes on a thread of its own, so that a slow disk or a held lock never stalls the event loop.

    One transaction is under way at a time. What arrives meanwhile makes up the next.

    On a loop that is Perdure's own (`own_loop`), a lone write that finds the lock free is made right there. Crossing to
    the thread and back costs about as much as the fsync, and no host is kept waiting.
    """

    def __init__(self, backend: Backend, *, own_loop: bool = False) -> None:
        self._backend = backend
        self._own_loop = own_loop
        self._loop = asyncio.get_running_loop()
        self.listeners: set[Callable[[], object]] = set()  # called on the loop after each transaction
        self._waiting: list[_Entry] = []
        self._busy = False
        self._closed = False
        self._groups: queue.SimpleQueue[tuple[list[_Entry], list[Write]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="perdure-commit", daemon=True)
        self._thread.start()

    def write(self, transition: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Call one of the backend's transitions. The future has its result once that is on disk."""
        future: asyncio.Future[T] = self._loop.create_future()
        self.join(lambda: partial(transition, *args), partial(settle, future))
        return future

    def join(self, prepare: Callable[[], Write], done: Callable[[Any, BaseException | None], None]) -> None:
        """Take part in the next transaction. `prepare` is called at the last moment, so it can gather the most."""
        if self._closed:
            self._loop.call_soon(done, None, StorageError("The Runtime has been closed. Open a new one."))
            return
        self._waiting.append(_Entry(prepare, done))
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._send)

    async def close(self) -> None:
        """Finish what was asked for, then stop."""
        self._closed = True
        while self._busy:
            await asyncio.sleep(0.001)
        self._groups.put(None)
        self._thread.join()

    def _send(self) -> None:
        entries, self._waiting = self._waiting, []
        try:
            writes = [entry.prepare() for entry in entries]
        except Exception as error:
            self._finish(entries, [(None, error)] * len(entries))
            return
        if self._own_loop and len(writes) == 1 and (outcomes := self._commit(writes, wait=False)):
            self._finish(entries, outcomes)
        else:
            self._groups.put((entries, writes))

    def _serve(self) -> None:
        while group := self._groups.get():
            call_soon(self._loop, self._finish, group[0], self._commit(group[1]))
            del group

    def _commit(self, writes: list[Write], *, wait: bool = True) -> list[Outcome]:
        outcomes: list[Outcome] = []
        try:
            with self._backend.transaction(wait=wait):
                for write in writes:
                    try:
                        outcomes.append((write(), None))
                    except StorageError:
                        raise
                    except PerdureError as refusal:
                        outcomes.append((None, refusal))
        except WouldWait:
            return []
        except BaseException as error:
            return [(None, error)] * len(writes)
        return outcomes

    def _finish(self, entries: list[_Entry], outcomes: list[Outcome]) -> None:
        try:
            for entry, outcome in zip(entries, outcomes, strict=True):
                entry.done(*outcome)
            for listener in list(self.listeners):
                listener()
        finally:
            self._busy = bool(self._waiting)
            if self._busy:
                self._loop.call_soon(self._send)
