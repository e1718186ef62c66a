"""Says in a few lines how a call differs from the recorded one."""

import difflib
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from perdure_checkpoint.codec import Codec, Json, canonical_bytes
from perdure_graph.calls import digest
from perdure_graph.progress import APPROVE, ASK, READ, WAIT_FOR, WRITE
from perdure_graph.redaction import HIDDEN

from . import format

_WIDTH, _MOST_LINES = 160, 12
_MOST_GUESSES = 20_000
RULE = " needs approval? "  # in the name of the step that applies a tool's rule
_KINDS = {ASK: "the question", APPROVE: "the approval", WAIT_FOR: "a wait for a signal", WRITE: "a write to the store"}


class Difference(Exception):
    """The present code has left the recording. Its first argument says how, and any others are lines of detail."""


def name_of_call(name: str, prompt: str | None = None) -> str:
    if name.startswith(READ):
        return f"ctx.store.{name.removeprefix(f'{READ} ')}"
    if name in _KINDS:
        return _KINDS[name] + (f" {shown(prompt)}" if prompt else "")
    if RULE in name:
        return f"the approval rule of {name.partition(RULE)[0]!r}"
    kind, _, graph = name.partition(" ")
    if name.startswith("ctx."):
        return f"{kind} of {graph!r}" if graph else name
    return f"step {name!r}"


def shown(value: Any, start: int = 0) -> str:
    text = repr(value)[start:]
    return "..." * bool(start) + (text if len(text) <= _WIDTH else f"{text[:_WIDTH]}...")


def compared(recorded: Any, present: Any) -> list[str]:
    """Two lines, which begin a little before the place where the values part."""
    common = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, repr(recorded), repr(present))))
    start = common - _WIDTH // 4 if common > _WIDTH * 3 // 4 else 0
    return [f"recorded: {shown(recorded, start)}", f"now:      {shown(present, start)}"]


def is_same_text(recorded: str, present: str) -> bool:
    """But for dates and times, and for whatever is in the place of a hidden secret."""
    if recorded == present:
        return True
    first, *others = format.TIME.sub("", recorded).split(HIDDEN)
    text = format.TIME.sub("", present)
    if not others or not text.startswith(first):
        return text == first
    at = len(first)
    for piece in others[:-1]:
        if (at := text.find(piece, at)) < 0:
            return False
        at += len(piece)
    return text[at:].endswith(others[-1])


def changed_lines(recorded: str, present: str) -> list[str]:
    """For texts, which may be long. Only the lines that differ are given."""
    old, new = recorded.splitlines(), present.splitlines()
    lines = [line for line in list(difflib.unified_diff(old, new, n=0, lineterm=""))[2:] if not line.startswith("@@")]
    if [line[0] for line in lines] == ["-", "+"]:
        return compared(lines[0][1:], lines[1][1:])
    clipped = [f"{line[0]} {line[1:_WIDTH]}" for line in lines[:_MOST_LINES]] or compared(recorded, present)
    return clipped + [f"and {len(lines) - _MOST_LINES} more lines"] * (len(lines) > _MOST_LINES)


def changed_fields(recorded: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    lines = []
    for name in dict.fromkeys([*recorded, *present]):
        if name not in present:
            lines += [f"{name} is gone; it was {shown(recorded[name])}"]
        elif name not in recorded:
            lines += [f"{name} is new: {shown(present[name])}"]
        elif recorded[name] != present[name]:
            lines += [f"{name}:", *(f"  {line}" for line in compared(recorded[name], present[name]))]
    return lines[: 3 * _MOST_LINES]


def recorded_arguments(
    serialized: Sequence[bytes], fingerprint: str, recording: format.Recording
) -> tuple[int, list[Any]] | None:
    """Work out which one argument changed, since a recording has only a fingerprint of them all.

    An argument is usually a value that the run was given or that a call returned, so each of those is tried in each
    place. This returns the place and a list of the value that it had, which is empty if the argument is new.
    """
    for index in range(len(serialized)):
        if digest([*serialized[:index], *serialized[index + 1 :]]) == fingerprint:
            return index, []
    codec = Codec()
    for data in itertools.islice(_guesses(recording), _MOST_GUESSES):
        guess = canonical_bytes(value := codec.decode_plainly(data))
        for index in range(len(serialized)):
            if digest([*serialized[:index], guess, *serialized[index + 1 :]]) == fingerprint:
                return index, [value]
    return None


def _guesses(recording: format.Recording) -> Iterator[Json]:
    yield from (None, True, False, "", *range(101))
    for run in recording.runs:
        outcomes = [call.returned for task in run.tasks for call in task.calls if call.has_outcome and not call.raised]
        yield from _parts([run.input, run.state, run.context, run.labels, outcomes])
    yield from range(101, 10_001)


def _parts(data: Json) -> Iterator[Json]:
    if isinstance(data, dict) and "@" in data:
        yield from _parts(data.get("v"))
    elif isinstance(data, dict | list) and "$" not in (data if isinstance(data, dict) else ()):
        for item in data.values() if isinstance(data, dict) else data:
            if isinstance(item, dict | list | str | int | float):
                yield item
                yield from _parts(item)
