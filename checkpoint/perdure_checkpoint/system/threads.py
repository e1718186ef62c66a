"""Runs blocking code for an event loop."""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..errors import PerdureError

T = TypeVar("T")

_IDLE_SECONDS = 5
_QUICK_SECONDS, _SKIPPED_WAITS = 0.001, 20
_PATIENCE_SECONDS = 1  # for a thread to come free, when the system will start no more
_NO_THREAD = (
    "The system will start no more threads, and each plain node holds one. Make the nodes that wait for children "
    "async, or lower Limits(concurrency=...)."
)


def shield(work: asyncio.Future[T]) -> asyncio.Future[T]:
    """As `asyncio.shield`. From Python 3.14 that logs an error which comes after the wait was cancelled."""
    if work.done():
        return work
    waiter: asyncio.Future[T] = work.get_loop().create_future()

    def pass_on(_: object) -> None:
        if work.cancelled():
            waiter.cancel()
        elif (error := work.exception()) is not None and not waiter.done():
            waiter.set_exception(error)
        elif not waiter.done():
            waiter.set_result(work.result())

    work.add_done_callback(pass_on)
    waiter.add_done_callback(lambda _: work.remove_done_callback(pass_on))
    return waiter


def settle(future: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    """Complete a future, unless its waiter has given up."""
    if future.done():
        return
    if error is None:
        future.set_result(value)
    elif isinstance(error, StopIteration):  # which a future refuses to carry
        replacement = RuntimeError("the function raised StopIteration")
        replacement.__cause__ = error
        future.set_exception(replacement)
    else:
        future.set_exception(error)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    """Call into a loop from any thread. If the loop has closed, nobody is left to care."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Job(asyncio.Future[T]):
    """A future of the running loop, for a function that some other thread will `call`."""

    def __init__(self, fn: Callable[..., T], *args: Any) -> None:
        super().__init__()
        self._work: Callable[[], T] | None = partial(contextvars.copy_context().run, fn, *args)
        self._on_over: Callable[[], None] | None = None
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._late_future: asyncio.Future[T] | None = None
        # While the loop's thread waits in `wait`, for whichever side takes it out first.
        self._direct: list[SimpleQueue[tuple[Any, BaseException | None]]] = []

    @property
    def is_over(self) -> bool:
        """Whether the function has returned. Cancelling the future does not end it."""
        return self._work is None or self._outcome is not None

    def call(self) -> None:
        self.report(*self.attempt())

    def attempt(self) -> tuple[Any, BaseException | None]:
        assert self._work
        try:
            return self._work(), None
        except BaseException as error:
            return None, error

    def report(self, value: Any, error: BaseException | None) -> None:
        if direct := self._take_direct():
            direct.put((value, error))
        else:
            call_soon(self.get_loop(), self._settle, value, error)
        self._work = None
        if self._on_over:
            self._on_over()

    def wait(self, start: Callable[[], object], seconds: float) -> None:
        """Call `start`, and block the loop for a moment. A quick outcome then skips the slow way back into the loop."""
        direct: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._direct.append(direct)
        start()
        try:
            self._settle(*direct.get(timeout=seconds))
        except Empty:
            if not self._take_direct():
                self._settle(*direct.get())

    def _take_direct(self) -> "SimpleQueue[tuple[Any, BaseException | None]] | None":
        try:
            return self._direct.pop()
        except IndexError:
            return None

    def refuse(self, error: Exception) -> None:
        """Fail in place of the call."""
        self.report(None, error)

    def late(self) -> asyncio.Future[T]:
        """A future of the same outcome, for when this one was cancelled and the function went on."""
        self._late_future = self.get_loop().create_future()
        if self._outcome:
            settle(self._late_future, *self._outcome)
        return self._late_future

    def when_over(self, callback: Callable[[], None]) -> None:
        """Call back, perhaps twice, once the function has returned. This works after the loop has closed."""
        self._on_over = callback
        if self.is_over:
            callback()

    def _settle(self, value: Any, error: BaseException | None) -> None:
        self._outcome = value, error
        settle(self._late_future or self, value, error)


class Threads:
    """A pool that differs from `ThreadPoolExecutor` in two ways that plain nodes need.

    It has no size, since a node that waits for a child run holds its thread, and a full pool would deadlock. And its
    threads are daemons, so one that is stuck past its timeout does not keep the process from exiting.
    """

    def __init__(self) -> None:
        self._work: deque[Job[Any]] = deque()
        self._lock = threading.Lock()
        self._idle: dict[threading.Lock, threading.Thread] = {}  # each sleeps on a lock of its own
        self._waking = False
        self._closed = False
        self._waits_to_skip = 0

    def run(self, fn: Callable[..., T], *args: Any) -> Job[T]:
        """Call `fn` with the caller's context variables. Cancelling the future does not stop it."""
        self._queue(job := Job(fn, *args))
        return job

    def run_while_idle(self, fn: Callable[..., T], *args: Any) -> Job[T]:
        """As `run`, on a loop that has nothing else to do, and so may wait a moment for a quick call."""
        if self._waits_to_skip:
            self._waits_to_skip -= 1
            return self.run(fn, *args)
        job = Job(fn, *args)
        job.wait(partial(self._queue, job), _QUICK_SECONDS)
        if not job.done():  # it may need the loop, so the next ones are not waited for
            self._waits_to_skip = _SKIPPED_WAITS
        return job

    def _queue(self, job: Job[Any]) -> None:
        with self._lock:
            self._work.append(job)
            self._wake_thread()

    def close(self) -> None:
        """End the idle threads now, and the others when they finish."""
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, {}
        for wakeup, thread in idle.items():
            wakeup.release()
            thread.join(1)

    def _wake_thread(self) -> None:
        # One at a time: each thread wakes the next as it takes work, so a burst of quick calls needs only a few.
        if self._work and not self._waking:
            if self._idle:
                self._idle.popitem()[0].release()
            else:
                try:
                    threading.Thread(target=self._serve, name="perdure-call", daemon=True).start()
                except RuntimeError:
                    loop = self._work[0].get_loop()
                    call_soon(loop, loop.call_later, _PATIENCE_SECONDS, self._refuse_if_stuck, self._work[0])
                    return
            self._waking = True

    def _refuse_if_stuck(self, first: Job[Any]) -> None:
        """If no thread has come free, all may be waiting for the jobs that are queued, and that would be a deadlock."""
        with self._lock:
            if self._work and self._work[0] is first:
                while self._work:
                    self._work.popleft().refuse(PerdureError(_NO_THREAD))

    def _serve(self) -> None:
        me, wakeup, woken = threading.current_thread(), threading.Lock(), True
        wakeup.acquire()
        report: Callable[[], None] | None = None
        while True:
            with self._lock:
                self._waking = self._waking and not woken
                if job := self._work.popleft() if self._work else None:
                    self._wake_thread()
                elif not (is_closed := self._closed):
                    self._idle[wakeup] = me
            if report:  # only now, so that a job that follows from this outcome finds this thread free
                report()
            woken, report = job is None, None
            if job:
                report = partial(job.report, *job.attempt())
                del job
            elif is_closed:
                return
            elif not wakeup.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if self._idle.pop(wakeup, None):
                        return
                wakeup.acquire()  # it was woken just as it gave up
