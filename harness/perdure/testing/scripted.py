"""A model for tests, whose replies are written beforehand."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from perdure_checkpoint.codec import to_plain_json
from perdure_checkpoint.errors import InvalidInput

from ..agents import Delta, Message, ModelError, ModelReply, ModelRequest, TokenUsage, ToolCall, name_of_tool, tokens_in

_WORD = re.compile(r"\S+\s*|\s+")


def call(tool: Any, /, **arguments: Any) -> ToolCall:
    """A reply, or part of one, that calls a tool. `tool` is the tool or its name."""
    return ToolCall(id="", name=name_of_tool(tool), arguments=json.dumps(to_plain_json(arguments), ensure_ascii=False))


class ScriptedModel:
    """Replies from a list, or from a function of the `ModelRequest`, plain or async.

    A reply is text, a `call(...)`, a list of those, a dict or model for a typed answer, a `Message`, a `ModelReply`,
    or an exception to raise. The list's nth item is the agent's nth reply on a thread. That is read from the
    conversation, so a script goes on where it was after a restart, and starts over on each thread.

    Tokens are estimated, and cost `price` dollars a million; None makes the price unknown. `requests` has what this
    process asked.
    """

    def __init__(
        self, replies: Sequence[Any] | Callable[[ModelRequest], Any], *, name: str = "scripted", price: float | None = 0
    ) -> None:
        if not callable(replies) and not isinstance(replies, list | tuple):
            raise InvalidInput(f"A ScriptedModel takes a list of replies or a function, not {replies!r:.60}.")
        self.name = name
        self.requests: list[ModelRequest] = []
        self._replies, self._price = replies, price

    def has_price(self) -> bool:
        return self._price is not None

    async def complete(self, request: ModelRequest) -> ModelReply:
        self.requests.append(request)
        turn = (
            sum(message.role == "assistant" for message in request.messages) if request.turn is None else request.turn
        )
        reply = self._replies if callable(self._replies) else self._listed(self._replies, turn, request)
        reply = reply(request) if callable(reply) else reply
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, ModelReply):
            return reply
        message = reply if isinstance(reply, Message) else self._message(reply, turn)
        if request.on_delta:
            for word in _WORD.findall(message.content):
                request.on_delta(Delta(word))
        # Rough and quick, so that a long script does not spend its time counting.
        characters = len(request.instructions) + sum(map(len, map(attrgetter("content"), request.messages)))
        read, written = characters // 4 + 4 * len(request.messages), tokens_in([message])
        cost = None if self._price is None else (read + written) * self._price / 1e6
        usage = TokenUsage(input=read, output=written, cost_usd=cost)
        return ModelReply(message, usage, stop_reason="tool_calls" if message.tool_calls else "end")

    def _listed(self, replies: Sequence[Any], turn: int, request: ModelRequest) -> Any:
        if turn >= len(replies):
            last = request.messages[-1].content if request.messages else ""
            raise ModelError(f"The script has no reply {turn + 1}, which would follow {last!r:.300}. Add it.")
        return replies[turn]

    def _message(self, reply: Any, turn: int) -> Message:
        texts, calls = [], list[ToolCall]()
        for part in reply if isinstance(reply, list | tuple) else [reply]:
            if isinstance(part, ToolCall):
                calls.append(part.model_copy(update={"id": part.id or f"call_{turn}_{len(calls)}"}))
            else:
                texts.append(part if isinstance(part, str) else json.dumps(to_plain_json(part), ensure_ascii=False))
        return Message(role="assistant", content="".join(texts), tool_calls=tuple(calls), model=self.name)
