"""Keeps `fork()` from giving a child work that it cannot finish, or signals that were meant for its parent."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable

_FORK_WAITS_SECONDS = 10


class _ForkGate:
    """Makes `fork()` wait for work that a child could neither finish nor undo, such as a transaction or an import.

    `with no_fork:` nests, and never waits for anything but a fork.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._depths: dict[int, int] = {}
        self.interrupted = False  # in a child: whether the fork came in the middle of such work after all

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *exception: object) -> None:
        self.leave(threading.get_ident())

    def enter(self) -> int:
        """Return the thread to pass to `leave`. A generator needs this, since another thread may finish it."""
        thread = threading.get_ident()
        if depth := self._depths.get(thread):
            self._depths[thread] = depth + 1
        else:
            with self._lock:
                self._depths[thread] = 1
        return thread

    def leave(self, thread: int) -> None:
        if (depth := self._depths.get(thread, 0)) > 1:
            self._depths[thread] = depth - 1
        else:
            self._depths.pop(thread, None)

    def before_fork(self) -> None:
        self._lock.acquire()
        deadline = time.monotonic() + _FORK_WAITS_SECONDS
        while self._depths and threading.get_ident() not in self._depths and time.monotonic() < deadline:
            time.sleep(0.0005)

    def after_in_parent(self) -> None:
        self._lock.release()

    def after_in_child(self) -> None:
        self.interrupted = bool(self._depths)
        self._lock, self._depths = threading.RLock(), {}


no_fork = _ForkGate()
if sys.platform != "win32":
    os.register_at_fork(
        before=no_fork.before_fork, after_in_parent=no_fork.after_in_parent, after_in_child=no_fork.after_in_child
    )


def in_forked_child(callback: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=callback)


def reset_signals_in_forked_child(numbers: set[signal.Signals], reset: Callable[[], object]) -> None:
    """Block these signals in a child until `reset` has run. Python would drop one that arrived earlier."""
    if sys.platform == "win32":
        return
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers - vars(forking).pop("mask", numbers))

    os.register_at_fork(after_in_child=reset)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)
