"""Records a turn's model calls. Each request is stored as a change to the thread's last, so storage stays linear.

A call is a `Spend` record. Its reply, and any tools that the thread has yet to record, are normally stored as the task
ends. Whichever of them is not gets a further `Spend`, of nothing.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from perdure_checkpoint.codec import KEEP, Codec, Json, Op, Patch, diff
from perdure_graph.errors import summary
from perdure_graph.redaction import texts_in
from perdure_graph.runs import Usage
from perdure_session.tools import ToolSnapshot, ToolSpec

from ...context import Context
from ..conversation import Message, ModelRequest, TokenUsage
from ..engine import last_request, record_model_call, with_secrets_hidden, without_secrets
from ..tools import plain
from .pieces import checksum_of, messages_from, text_pieces

_CODEC = Codec()


class Sources(NamedTuple):
    """What is stored anyway, and a request may point into.

    `parent_field` has the first messages in the parent's state. `new_tools` says that `tools` are in the turn's update.
    """

    messages: Sequence[Message] = ()
    instructions: str = ""
    tools: tuple[ToolSpec, ...] = ()
    new_tools: bool = False
    parent_field: str | None = None


class _Piece(NamedTuple):
    stored: Json
    messages: list[Message]


@dataclass
class LastRequest:
    """The thread's last request as this process knows it, which saves rebuilding its messages at each turn."""

    view: object = None  # the journal's account of the same request
    pieces: list[_Piece] = field(default_factory=list)
    stored: dict[str, Json] = field(default_factory=dict)  # its other fields
    made_from: dict[str, object] = field(default_factory=dict)


class CallLog:
    """The model calls of one try of a task."""

    def __init__(self, ctx: Context, agent: str, last: LastRequest) -> None:
        self._ctx, self._agent, self._last = ctx, agent, last
        self._replies: list[Message] = []
        self._new_tools: tuple[ToolSpec, ...] | None = None

    @property
    def has_replies(self) -> bool:
        return bool(self._replies)

    def add(
        self, given: ModelRequest, sent: ModelRequest, sources: Sources, model: object, outcome: Message | Exception
    ) -> None:
        """`given` is the request before middleware, and `outcome` the reply as the conversation would hold it."""
        ctx, patch = self._ctx, None
        call: dict[str, Json] = {"turn": sent.turn}
        if given.turn is None:  # a summary's request has nothing in common with a turn's
            call["request"] = _Change(ctx, LastRequest(), given, sent, Sources()).patch()
        else:
            self._catch_up(sources)
            patch = _Change(ctx, self._last, given, sent, sources).patch()
            call |= {"parent": sources.parent_field} if sources.parent_field else {}
            if sources.new_tools:
                call["new_tools"], self._new_tools = True, sources.tools
        if isinstance(outcome, Message):
            self._replies.append(outcome)
            usage, name, call["reply"] = _spent(outcome.usage or TokenUsage()), outcome.model, checksum_of(outcome)
        else:
            usage, name, call["error"] = None, None, without_secrets(ctx, summary(outcome))
            call["model"] = known if isinstance(known := getattr(model, "name", None), str) else None
        record_model_call(ctx, usage, name, self._agent, call, patch)
        if patch is not None:
            self._last.view = last_request(ctx)

    def add_failed_attempt(self, model: str, used: TokenUsage) -> None:
        """Count what was billed for an attempt that gave no reply."""
        record_model_call(self._ctx, _spent(used), model, self._agent, None, None)

    def close(self, kept: Message | None, update: Mapping[str, Any]) -> None:
        """Store what the task's own records will not have. They will have the reply `kept`, and this `update`."""
        left: dict[str, Json] = {}
        if others := [reply for reply in self._replies if reply != kept]:
            known = _text_of(kept) if kept else update.get("summary", "")
            left["replies"] = [
                [checksum_of(reply), _encoded(with_secrets_hidden(self._ctx, _fields_of(reply), known))]
                for reply in others
            ]
        if self._new_tools is not None and "tools" not in update:
            left["tools"] = _encoded(ToolSnapshot(self._new_tools).to_json())
        if left:
            record_model_call(self._ctx, None, None, self._agent, left, None)

    def _catch_up(self, sources: Sources) -> None:
        if (view := last_request(self._ctx)) is not self._last.view:
            self._last.stored, self._last.made_from = dict(view.values), {}
            self._last.pieces = [_rebuilt(piece, sources.messages) for piece in self._last.stored.pop("messages", ())]


class _Change:
    """From one request to the next. Making the `patch` brings `last` up to date."""

    def __init__(
        self, ctx: Context, last: LastRequest, given: ModelRequest, sent: ModelRequest, sources: Sources
    ) -> None:
        self._ctx, self._last, self._given, self._sent, self._sources = ctx, last, given, sent, sources
        self._indexes: dict[int, int] = {}  # in the conversation, by identity, for the messages from `_indexed` on
        self._indexed = len(sources.messages)
        self._next = 0  # in the conversation, after the last message that a piece pointed to

    def patch(self) -> Patch:
        sent, sources = self._sent, self._sources
        ops = {
            "messages": self._messages_op(),
            "instructions": self._op("instructions", (sent.instructions, sources.instructions), self._instructions),
            "tools": self._op("tools", (tuple(sent.tools), sources.tools), self._tools),
            "schema": self._op("schema", sent.output_schema, self._schema),
        }
        return {name: op for name, op in ops.items() if op is not KEEP}

    def _op(self, name: str, made_from: object, make: Callable[[], Json]) -> Op:
        last = self._last
        if name in last.made_from and last.made_from[name] == made_from:
            return KEEP
        old, last.stored[name], last.made_from[name] = last.stored.get(name), make(), made_from
        return diff(_CODEC, old, last.stored[name], name)

    def _instructions(self) -> Json:
        text = self._hidden(self._sent.instructions, self._given.instructions)
        return text_pieces(text, self._sources.instructions)

    def _tools(self) -> Json:
        if tuple(self._sent.tools) == self._sources.tools and self._sources.tools:
            return None
        recorded, given = set(self._sources.tools), set(self._given.tools)
        return [
            spec.name if spec in recorded else spec.to_json() if spec in given else self._hidden(spec.to_json())
            for spec in self._sent.tools
        ]

    def _schema(self) -> Json:
        schema = self._sent.output_schema
        return schema if schema is self._given.output_schema else self._hidden(plain(schema))

    def _hidden(self, data: Json, known: str = "") -> Json:
        return with_secrets_hidden(self._ctx, data, known)

    def _messages_op(self) -> Op:
        pieces: list[_Piece] = []
        parts: list[Op] = []
        for number, piece in self._pieces():
            if number is None and pieces and _follows(pieces[-1].stored, piece.stored):
                earlier = pieces.pop()
                _drop_last(parts)
                earlier.messages.extend(piece.messages)
                piece = _Piece([earlier.stored[0], piece.stored[1]], earlier.messages)
            pieces.append(piece)
            if number is None:
                parts.append(["new", [_encoded(piece.stored)]])
            elif parts and parts[-1][0] == "keep" and parts[-1][2] == number:
                parts[-1][2] += 1
            else:
                parts.append(["keep", number, number + 1])
        self._last.pieces = pieces
        if any(part[0] == "keep" for part in parts):
            return ["list", parts]
        return ["set", [part[1][0] for part in parts]]

    def _pieces(self) -> Iterator[tuple[int | None, _Piece]]:
        """The pieces of the new request, each with its number in the last one if it is from there."""
        messages, old = list(self._sent.messages), self._last.pieces
        at = expected = 0
        others: dict[object, int] | None = None

        def fits(number: int) -> bool:
            piece = old[number].messages if number < len(old) else []
            return bool(piece) and _are_equal(messages[at : at + len(piece)], piece)

        while at < len(messages):
            if not (is_old := fits(number := expected)):
                if others is None:
                    unused = reversed(range(expected, len(old)))
                    others = {_outline(old[each].messages[0]): each for each in unused if old[each].messages}
                is_old = fits(number := others.get(_outline(messages[at]), len(old)))
            if is_old:
                piece, expected = old[number], number + 1
            else:
                piece = _Piece(self._stored(messages[at]), [messages[at]])
            at += len(piece.messages)
            if isinstance(stored := piece.stored, list) or "of" in stored:
                self._next = stored[1] if isinstance(stored, list) else stored["of"] + 1
            # A copy, since the next message may be added to it, and the request may have this piece twice.
            yield (number, _Piece(stored, piece.messages[:])) if is_old else (None, piece)

    def _stored(self, message: Message) -> Json:
        if (index := self._index_of(message)) is not None:
            return [index, index + 1]
        is_ours = id(message) in map(id, self._given.messages)
        opening = self._given.messages[0].content  # any summary, or the text to summarize
        if (index := self._original_of(message)) is None:
            return _fields_of(message) if is_ours else self._hidden(_fields_of(message), opening)
        original = self._sources.messages[index]
        if not (names := {name for name, value in message if value != getattr(original, name)}):
            return [index, index + 1]
        changed = plain(message.model_dump(include=names))
        changed = changed if is_ours else self._hidden(changed, f"{_text_of(original)}\n{opening}")
        if "content" in changed:
            changed["content"] = text_pieces(changed["content"], original.content)
        return {"of": index} | changed

    def _index_of(self, message: Message) -> int | None:
        """The messages that are sent are near the end, so the search starts there, and does not go much further."""
        earliest = max(len(self._sources.messages) - 2 * len(self._given.messages) - 64, 0)
        while id(message) not in self._indexes and self._indexed > earliest:
            self._indexed -= 1
            self._indexes[id(self._sources.messages[self._indexed])] = self._indexed
        return self._indexes.get(id(message))

    def _original_of(self, message: Message) -> int | None:
        """A message of the conversation that this one may be a changed copy of. A wrong guess only takes more room."""
        conversation, kind = self._sources.messages, _kind_of(message)
        # The results of parallel calls may be sent in another order than they were stored.
        start = max(self._next - 32, 0) if message.role == "tool" else self._next
        return next((at for at in range(start, len(conversation)) if _kind_of(conversation[at]) == kind), None)


def _are_equal(new: list[Message], old: list[Message]) -> bool:
    """Lists of the same objects compare at once. For copies, pydantic's `==` is much slower than that of dicts."""
    return new == old if new[0] is old[0] else list(map(vars, new)) == list(map(vars, old))


def _kind_of(message: Message) -> object:
    return message.role, message.tool_call_id, [call.id for call in message.tool_calls], message.images


def _outline(message: Message) -> object:
    return message.role, message.content, message.tool_call_id, message.tool_calls, message.images


def _follows(earlier: Json, later: Json) -> bool:
    return isinstance(earlier, list) and isinstance(later, list) and earlier[1] == later[0]


def _drop_last(parts: list[Op]) -> None:
    """Take the last piece out of the parts of a list operation."""
    if parts[-1][0] == "keep" and parts[-1][2] - parts[-1][1] > 1:
        parts[-1][2] -= 1
    else:
        parts.pop()


def _rebuilt(stored: Json, conversation: Sequence[Message]) -> _Piece:
    """With no messages if a migration or an edit has changed the conversation so that the piece does not fit it."""
    try:
        messages = messages_from(stored, conversation)
    except (IndexError, ValueError):
        messages = []
    return _Piece(stored, messages if isinstance(stored, dict) or len(messages) == stored[1] - stored[0] else [])


def _fields_of(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = plain(message.model_dump(exclude_defaults=True))
    return fields


def _text_of(message: Message) -> str:
    return "\n".join(texts_in(_fields_of(message)))


def _encoded(data: Json) -> Json:
    return _CODEC.encode(data, limit=math.inf)


def _spent(used: TokenUsage) -> Usage:
    return Usage(0, used.input, used.output, used.cached_input, used.cost_usd)
