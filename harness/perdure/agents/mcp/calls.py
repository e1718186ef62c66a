"""One step of an MCP tool's call: it goes on until there is a result, or a question for a person."""

import asyncio
import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from perdure_graph.errors import OutcomeUnknown

from ..conversation import Image, from_parts
from ..tools import InputRequired, Resumed, ToolError
from .connection import Connection, Forgotten, Paused, ServerUnavailable

# A busy server may ask for nothing, and only want to be called again with its state.
_POLL_SECONDS, _MOST_POLLS = 0.25, 1200
# What servers answer for an exception that a tool did not mean to raise. The Python SDK gives no more than the names of
# the tools and the resource that it passed through, where a deliberate error has its own text. The rest is FastMCP's.
_CRASH = re.compile(
    r"(Error executing tool \S+: )*Error executing tool [^\s:]+"
    r"|(Error executing tool \S+: )+Error (reading resource|creating resource from template) \S+"
    r"|Error calling tool '[^']+'(: .*)?|Upstream request timed out, please retry",
    re.DOTALL,
)


class Call:
    def __init__(
        self, connection: Connection, name: str, arguments: dict[str, Any], *, idempotent: bool, timeout: float | None
    ) -> None:
        self._connection, self._name, self._arguments = connection, name, arguments
        self._idempotent, self._timeout = idempotent, timeout
        self._by_handshake = self._is_repeated = False

    async def make(self, resumed: Resumed | None, is_repeated: bool) -> str | list[str | Image]:
        """The result, as text if it has no pictures. `is_repeated` says that its step has been tried before."""
        # Another process may have found that the tool asks in the middle of its call.
        self._by_handshake = "held" in resumed.state["place"] if resumed else is_repeated
        self._is_repeated = is_repeated
        try:
            parts = await self._make_or_repeat(resumed)
        except TimeoutError:
            late = f"The call of {self._name!r} got no answer in time from the MCP server {self._connection.name!r}"
            if self._idempotent:
                raise TimeoutError(late) from None
            raise OutcomeUnknown(late) from None
        except ToolError as error:
            if self._idempotent or not _CRASH.fullmatch(str(error)):
                raise
            crash = f"The tool {self._name!r} crashed in the MCP server {self._connection.name!r} ({error!s:.300})"
            raise OutcomeUnknown(crash) from None
        return parts if any(isinstance(part, Image) for part in parts) else str(from_parts(parts)["content"])

    async def _make_or_repeat(self, resumed: Resumed | None) -> list[str | Image]:
        try:
            return await self._make_once(resumed)
        except OutcomeUnknown:
            if self._idempotent:
                with suppress(ServerUnavailable):  # its message would say that nothing was called
                    return await self._make_once(resumed)
            raise

    async def _make_once(self, resumed: Resumed | None) -> list[str | Image]:
        """The state between steps has the call's place, the questions just asked, and all the earlier answers."""
        state, answers = resumed or ({"place": {}, "asked": [], "answered": []}, [])
        answered = [*state["answered"], *zip(state["asked"], answers, strict=True)]
        try:
            return await self._go_on(state["place"], answers, answered, reusable={})
        except Forgotten:
            pass
        # The server may have done part of its work before it asked, and would do that part again.
        if resumed and (self._idempotent or self._is_repeated):
            times = Counter(question for question, _ in answered)  # of two answers to one question, neither is chosen
            with suppress(Forgotten):
                return await self._go_on({}, [], answered, {key: it for key, it in answered if times[key] == 1})
        raise OutcomeUnknown(
            f"The call of {self._name!r} was forgotten by the MCP server {self._connection.name!r} while it waited for "
            "input (a retry starts it anew and repeats the answers)"
        )

    async def _go_on(
        self, place: dict[str, Any], answers: list[Any], answered: list[Any], reusable: dict[str, Any]
    ) -> list[str | Image]:
        """An answer in `reusable` is given, once, if the server asks the very same question again."""
        for _ in range(_MOST_POLLS):
            reply = await self._connection.call(
                self._name, self._arguments, place, answers, self._timeout, self._by_handshake
            )
            if not isinstance(reply, Paused):
                return reply
            place, asked = reply.place, [json.dumps(request, sort_keys=True) for request in reply.requests]
            if not reusable.keys() >= set(asked) or len(set(asked)) < len(asked):
                raise InputRequired(reply.requests, {"place": place, "asked": asked, "answered": answered})
            answers = [reusable.pop(question) for question in asked]
            if not asked:
                await asyncio.sleep(_POLL_SECONDS)
        raise TimeoutError
