"""SIGTERM still ends the process, but only after running steps have had their grace period.

A program that has its own handler keeps it, and closes its Runtime itself.
"""

import asyncio
import os
import signal
import threading
from types import FrameType

from perdure_checkpoint._os import in_forked_child
from perdure_checkpoint._threads import call_soon
from perdure_graph._engine import Engine

_engines: set[Engine] = set()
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
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # so a second one ends the process at once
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


def _start_afresh_in_child() -> None:
    global _users, under_way
    _users, under_way = 0, False
    _engines.clear()
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


in_forked_child(_start_afresh_in_child)
