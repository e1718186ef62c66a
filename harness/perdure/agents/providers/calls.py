"""Puts a reply's tool calls together from streamed pieces, so that each runs once and with all of its arguments.

Servers differ in how they tell one call from the next. Some give every call the same index or id, or none. Some give
each piece a new one, repeat a call's header or the whole call, or send all of the arguments so far in every piece.
"""

import json
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from ..conversation import ToolCall
from .failures import Failure
from .pieces import add_piece
from .wire import Json, as_object

CALL_ENDINGS = {"tool_calls", "tool_call", "tool_use", "function_call"}


def without_repeats(calls: Iterable[ToolCall]) -> list[ToolCall]:
    """A call that has the id, name and arguments of an earlier one is that call again. Without an id it is another."""
    kept: list[ToolCall] = []
    for call in calls:
        twins = (each for each in kept if call.id and (each.id, each.name) == (call.id, call.name))
        if not any(_says_the_same(each.arguments, call.arguments) for each in twins):
            kept.append(call)
    return kept


def require_calls(endings: Iterable[str], calls: Collection[object]) -> None:
    """A reply that ends for the sake of its calls and has none has lost them, and its text is no answer."""
    if not calls and any(word.lower() in CALL_ENDINGS for word in endings):
        raise Failure("the server ended the reply for a tool call, but sent none", transient=True)


def whole_text(pieces: list[str]) -> str:
    """The pieces joined, or the last one if each has all that came before it."""
    is_cumulative = len(set(pieces)) > 1 and all(later.startswith(earlier) for earlier, later in pairwise(pieces))
    return pieces[-1] if is_cumulative else "".join(pieces)


def whole_arguments(pieces: list[str]) -> str:
    """The one object that the pieces give. Failing that they are only joined, and the model is told what is wrong."""
    joined = "".join(pieces)
    if _is_object(joined):
        return joined
    if _is_object(last := whole_text(pieces)):
        return last
    objects, rest = [], joined.strip()
    with suppress(ValueError, RecursionError):
        while rest:
            end = json.JSONDecoder().raw_decode(rest)[1]
            objects.append(rest[:end])
            rest = rest[end:].lstrip()
    real = [each for each in objects if not is_empty(each)] or objects
    return real[0] if real and not rest and all(_says_the_same(real[0], each) for each in real) else joined


def is_empty(arguments: str) -> bool:
    return "".join(arguments.split()) in ("", "{}")


@dataclass
class StreamedCall:
    """`id` and `index` are as the server gave them."""

    id: str | None
    index: int | None
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    additions: Json = field(default_factory=dict)  # such as Gemini's signature

    @property
    def arguments(self) -> str:
        return whole_arguments(self.pieces)

    @property
    def is_complete(self) -> bool:
        return bool(self.pieces) and self.pieces[-1].rstrip()[-1:] in ("}", "") and _is_object(self.arguments)

    def as_call(self) -> ToolCall:
        return ToolCall(id=self.id or f"call_{uuid.uuid4().hex[:24]}", name=self.name, arguments=self.arguments or "{}")

    def is_repeated_by(self, other: "StreamedCall") -> bool:
        """Whether the other is this same call, and says all that this one does."""
        same_place = self.index is not None and self.index == other.index
        is_same = self.id == other.id if self.id and other.id else same_place
        if self.name != other.name:
            return False
        if not self.pieces:  # a bare header, which may have had an id of its own
            return is_same or (same_place and bool(other.pieces))
        return is_same and (
            _says_the_same(self.arguments, other.arguments) or (is_empty(self.arguments) and bool(other.pieces))
        )


class StreamedCalls:
    """The calls in a stream of Chat Completions."""

    def __init__(self) -> None:
        self._calls: list[StreamedCall] = []
        self._open: dict[int | None, StreamedCall] = {}

    def add(self, piece: Json) -> None:
        function, index = piece.get("function") or {}, piece.get("index")
        name, arguments = function.get("name") or "", function.get("arguments")
        call = self._open.get(index)
        if call is None or (name and _begins_another(call, name, piece.get("id"))):
            call = self._open[index] = StreamedCall(piece.get("id"), index)
            self._calls.append(call)
        call.name = call.name or name
        if arguments or arguments == {}:
            call.pieces.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        inner = {key: value for key, value in function.items() if value and key not in ("name", "arguments")}
        outer = piece | {"function": inner}
        add_piece(call.additions, {k: v for k, v in outer.items() if v and k not in ("index", "id", "type")})

    def whole(self) -> list[StreamedCall]:
        """Each call once. It is asked at the stream's end, when it is known which pieces never got a name."""
        calls: list[StreamedCall] = []
        for call in self._calls:
            if calls and _is_rest_of(calls[-1], call):
                owner = next((each for each in reversed(calls) if call.id and each.id == call.id), calls[-1])
                owner.pieces += call.pieces
                add_piece(owner.additions, call.additions)
            else:
                calls.append(call)
        kept: list[StreamedCall] = []
        for call in calls:
            first = next((each for each in kept if call.is_repeated_by(each) or each.is_repeated_by(call)), None)
            if first is None:
                kept.append(call)
                continue
            if not call.is_repeated_by(first):
                first.pieces = call.pieces
            first.additions = call.additions | first.additions
        return kept


def _begins_another(call: StreamedCall, name: str, call_id: str | None) -> bool:
    """For a piece that has a name, at the index of an open call. `whole` finds out if it only repeats that call."""
    if not call.name:
        return False
    has_new_id = bool(call_id) and call_id != call.id
    if name != call.name:
        return has_new_id or call.is_complete or not call.pieces
    return call.is_complete if call.pieces else has_new_id


def _is_rest_of(last: StreamedCall, call: StreamedCall) -> bool:
    """Whether what came at a new index only goes on with the arguments before it."""
    if not call.name:
        return True
    is_fragment = bool(call.pieces) and not call.pieces[0].lstrip().startswith("{")
    return call.name == last.name and is_fragment and bool(last.pieces) and not last.is_complete


def _is_object(text: str) -> bool:
    return as_object(text) is not None


def _says_the_same(first: str, second: str) -> bool:
    """Spaces and the order of keys aside."""
    with suppress(ValueError, RecursionError):
        one, other = (json.dumps(json.loads(text, parse_float=str), sort_keys=True) for text in (first, second))
        return one == other
    return first == second
