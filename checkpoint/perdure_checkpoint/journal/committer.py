"""Group commit: all that is ready shares one transaction, and so one fsync. Nothing waits on a timer."""

import asyncio
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ..errors import PerdureError, StorageError, WouldWait
from ..storage import Appended, Backend, Batch
from ..system import call_soon, settle

T = TypeVar("T")
Done = Callable[[Any, BaseException | None], None]
Outcome = tuple[Done, Any, BaseException | None]


class Group(NamedTuple):
    """What one transaction writes, each with whom to tell."""

    batches: list[tuple[Batch, Done]]
    transitions: list[tuple[Callable[[], Any], Done]]
    extension: Batch | None = None  # the only batch, if the backend's shortcut is to be tried for it


class Committer:
    """Writes on a thread of its own, so that a slow disk or a held lock never stalls the event loop.

    One transaction is under way at a time. What arrives meanwhile makes up the next.

    On a loop that is Perdure's own (`own_loop`), a lone write that finds the lock free is made right there. Crossing to
    the thread and back costs about as much as the fsync, and no host is kept waiting. On any loop, a lone batch
    that only adds records is sent from right there if the backend can do so without blocking, as PostgreSQL's can.
    """

    def __init__(self, backend: Backend, owner: str, clock: Callable[[], float], *, own_loop: bool = False) -> None:
        self._backend, self.owner, self._clock = backend, owner, clock
        self.own_loop = own_loop
        self._loop = asyncio.get_running_loop()
        self.listeners: set[Callable[[], object]] = set()  # called on the loop after each transaction
        self._journals: list[tuple[Callable[[], Batch | None], Done]] = []
        self._transitions: list[tuple[Callable[[], Any], Done]] = []
        self._busy = False
        self._closed = False
        self._groups: queue.SimpleQueue[Group | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="perdure-commit", daemon=True)
        self._thread.start()

    def write(self, transition: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Call one of the backend's transitions. The future has its result once that is on disk."""
        future: asyncio.Future[T] = self._loop.create_future()
        if self._admits(done := partial(settle, future)):
            self._transitions.append((partial(transition, *args), done))
        return future

    def join(self, take_batch: Callable[[], Batch | None], done: Done) -> None:
        """Append a batch in the next transaction. It is taken at the last moment, so that it can gather the most."""
        if self._admits(done):
            self._journals.append((take_batch, done))

    async def close(self) -> None:
        """Finish what was asked for, then stop."""
        self._closed = True
        while self._busy:
            await asyncio.sleep(0.001)
        self._groups.put(None)
        self._thread.join()

    def _admits(self, done: Done) -> bool:
        if self._closed:
            self._loop.call_soon(done, None, StorageError("The Runtime has been closed. Open a new one."))
        elif not self._busy:
            self._busy = True
            self._loop.call_soon(self._send)
        return not self._closed

    def _send(self) -> None:
        journals, group = self._journals, Group([], self._transitions)
        self._journals, self._transitions = [], []
        for take_batch, done in journals:
            try:
                if batch := take_batch():
                    group.batches.append((batch, done))
                else:
                    self._loop.call_soon(done, None, None)
            except Exception as error:
                self._loop.call_soon(done, None, error)
        size = len(group.batches) + len(group.transitions)
        if size == 1 and group.batches and (lone := group.batches[0][0]).only_extends:
            if self._backend.start_extending(self.owner, lone, self._clock(), partial(self._extended, group)):
                return
            group = Group(group.batches, [], lone)
        if not size:
            self._finish([])
        elif self.own_loop and size == 1 and (outcomes := self._commit(group, wait=False)):
            self._finish(outcomes)
        else:
            self._groups.put(group)

    def _extended(self, group: Group, is_on_disk: bool) -> None:
        if is_on_disk:
            self._finish([(group.batches[0][1], Appended(), None)])
        else:
            self._groups.put(group)

    def _serve(self) -> None:
        while group := self._groups.get():
            call_soon(self._loop, self._finish, self._commit(group))
            del group

    def _commit(self, group: Group, *, wait: bool = True) -> list[Outcome]:
        try:
            if wait and group.extension and self._backend.extend(self.owner, group.extension, self._clock()):
                return [(group.batches[0][1], Appended(), None)]
            return self._backend.transact(partial(self._write, group), wait=wait)
        except WouldWait:
            return []
        except BaseException as error:
            return [(done, None, error) for _, done in (*group.batches, *group.transitions)]

    def _write(self, group: Group) -> list[Outcome]:
        outcomes: list[Outcome] = []
        if group.batches:
            batches, dones = zip(*group.batches, strict=True)
            for done, result in zip(dones, self._backend.append(self.owner, batches, self._clock()), strict=True):
                outcomes.append((done, result, None) if isinstance(result, Appended) else (done, None, result))
        for transition, done in group.transitions:
            try:
                outcomes.append((done, transition(), None))
            except StorageError:
                raise
            except PerdureError as refusal:
                outcomes.append((done, None, refusal))
        return outcomes

    def _finish(self, outcomes: list[Outcome]) -> None:
        try:
            for done, value, error in outcomes:
                done(value, error)
            for listener in list(self.listeners):
                listener()
        finally:
            self._busy = bool(self._journals or self._transitions)
            if self._busy:
                self._loop.call_soon(self._send)
