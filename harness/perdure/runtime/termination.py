"""SIGTERM still ends the process, but only after running steps have had their grace period.

A program that has its own handler keeps it, and closes its Runtime itself.
"""

import asyncio
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from perdure_checkpoint.system import call_soon, reset_signals_in_forked_child
from perdure_graph.engine import Engine

_STOPPING = {signal.SIGINT, signal.SIGTERM}
_engines: set[Engine] = set()
_for_children: list[dict[signal.Signals, Any]] = []  # the handlers from before each `own_handlers`
_users = 0
under_way = False


def acquire() -> None:
    global _users
    _users += 1
    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def release() -> None:
    global _users
    _users -= 1
    ours = signal.getsignal(signal.SIGTERM) is _on_sigterm
    if ours and not _users and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def own_handlers() -> Iterator[None]:
    """The handlers that the body installs are for this process alone. Forked children get those from before.

    A child that took SIGTERM for a request to stop the parent's work would outlive `terminate()`, and hang its pool.
    """
    _for_children.append({number: signal.getsignal(number) for number in _STOPPING})
    try:
        yield
    finally:
        del _for_children[-1:]


def watch(engine: Engine) -> None:
    _engines.add(engine)


def forget(engine: Engine) -> None:
    _engines.discard(engine)


async def hold() -> None:
    """Keep a caller from going on, since the process is about to end."""
    if under_way:
        await asyncio.Event().wait()


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global under_way
    under_way = True
    # A second one ends the process at once.
    signal.signal(signal.SIGTERM, _exit if os.getpid() == 1 else signal.SIG_DFL)
    threading.Thread(target=_drain_and_die, args=(list(_engines),), name="perdure-terminate").start()


def _drain_and_die(engines: list[Engine]) -> None:
    drained = {engine: threading.Event() for engine in engines if engine.loop.is_running()}

    def drain(engine: Engine) -> None:
        engine.spawn(engine.drain()).add_done_callback(lambda _: drained[engine].set())

    for engine in drained:
        call_soon(engine.loop, drain, engine)
    for engine, done in drained.items():
        done.wait(engine.grace + 2)
    os.kill(os.getpid(), signal.SIGTERM)
    _exit()


def _exit(*_: object) -> NoReturn:
    """The system does not let SIGTERM end a container's first process, so that exits with the status a shell gives."""
    os._exit(128 + signal.SIGTERM)


def _start_afresh_in_child() -> None:
    global _users, under_way
    _users, under_way = 0, False
    _engines.clear()
    while _for_children:
        for number, handler in _for_children.pop().items():
            signal.signal(number, handler or signal.SIG_DFL)
    if signal.getsignal(signal.SIGTERM) in (_on_sigterm, _exit):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


reset_signals_in_forked_child(_STOPPING, _start_afresh_in_child)
