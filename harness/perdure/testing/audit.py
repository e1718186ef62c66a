"""Uses Python's audit events to notice effects that a node takes outside any step."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from perdure_graph.calls import Attempt
from perdure_graph.current import CURRENT, INSIDE_STEP

from ..agents import Agent
from .steps import Place

# For each event: what it does, and which of its arguments says to what.
_FILES = {
    "open": ("writes to", 0),
    "os.remove": ("removes", 0),
    "shutil.rmtree": ("removes", 0),
    "os.rename": ("renames a file to", 1),
}
_CALLS = {
    "socket.connect": ("connects to", 1),
    "socket.sendto": ("sends to", 1),
    "subprocess.Popen": ("runs", 0),
    "os.system": ("runs", 0),
}
_EVENTS = _FILES | _CALLS
_WRITING = os.O_WRONLY | os.O_RDWR
_HARMLESS = ("importlib", "logging", "tempfile")  # packages whose writes nobody minds repeating

_watching: dict[object, "Audit"] = {}  # by engine


class UnrecordedEffect(NamedTuple):
    place: Place
    what: str
    line: str


class Audit:
    def __init__(self, workspace: Path) -> None:
        self.repeated: set[UnrecordedEffect] = set()
        self._workspace = workspace
        self._first: dict[tuple[str, int, str], Attempt] = {}

    @contextmanager
    def watching(self, engine: object) -> Iterator[None]:
        _install()
        _watching[engine] = self
        try:
            yield
        finally:
            del _watching[engine]

    def note(self, attempt: Attempt, event: str, args: tuple[Any, ...]) -> None:
        verb, index = _EVENTS[event]
        target, host = args[index], attempt.host
        if isinstance(target, int) or (event == "open" and not args[2] & _WRITING):
            return
        if event == "os.remove" and sys._getframe(2).f_globals.get("__name__") == "shutil" and args[1] != -1:
            return  # `rmtree` names each file without its folder, and has an event of its own
        if event in _CALLS and isinstance(host.plan.graph, Agent):
            return  # which is how an agent reaches its model and its MCP servers
        name = ":".join(map(str, target[:2])) if isinstance(target, tuple) else os.fsdecode(target)
        if name == os.devnull or name.startswith(str(self._workspace)):
            return
        what = f"{verb} {name}"
        first = self._first.setdefault((host.row.id, attempt.task.id, what), attempt)
        if first is not attempt and (line := _line_to_blame()) is not None:
            self.repeated.add(UnrecordedEffect(Place.of(attempt), what, line))


@functools.cache
def _install() -> None:
    """An audit hook cannot be removed, so there is one, which does next to nothing between trials."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        attempt = _watching and event in _EVENTS and not INSIDE_STEP.get() and CURRENT.get()
        if attempt and (audit := _watching.get(attempt.process)):
            with suppress(TypeError):  # a target of an odd kind must not fail the call that is being watched
                audit.note(attempt, event, args)

    sys.addaudithook(hook)


def _line_to_blame() -> str | None:
    """The innermost line of the user's own code, if any is on the stack. None if the effect is harmless."""
    libraries = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "purelib", "platlib"))
    frame: FrameType | None = sys._getframe()
    line = ""
    while frame:
        package, file = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
        if package in _HARMLESS:
            return None
        if package == "perdure_graph":  # which called the node
            break
        if not line and file != __file__ and not file.startswith((*libraries, "<frozen")):
            line = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return line
