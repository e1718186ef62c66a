"""An event loop's connection to one MCP server, made again when it is lost. It says what became of each request."""

import asyncio
import re
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import UrlElicitationRequiredError

from perdure_checkpoint.errors import PerdureError
from perdure_graph.errors import OutcomeUnknown
from perdure_graph.redaction import scrubbed

from ..conversation import Image, from_parts
from ..tools import InputRequest, ToolError
from .content import parts_in
from .session import OpenCall, Reply, Session, reason_for
from .target import Address, Program

# The SDK raises these codes itself when it could read no answer. Over HTTP there are two more, as for a proxy's 502.
_NO_ANSWER = {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR}
_NO_ANSWER_OVER_HTTP = _NO_ANSWER | {types.INTERNAL_ERROR, types.INVALID_REQUEST}
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# "See Other" follows a request that was carried out, and proxies use the other two when they stop waiting for one.
_NO_REFUSALS = {303, 408, 499}
_NO_BACK_CHANNEL = "'elicitation/create': this transport context has no back-channel"  # the Python SDK's words
_HELD_SECONDS = 3600  # how long a call is kept open for a person's answer


class ServerUnavailable(PerdureError):
    """An MCP server could not be reached, or turned a request away. The tool was not called."""


class Forgotten(Exception):
    """The server can no longer go on with a call that asked for input."""


class Paused(NamedTuple):
    """A call that has asked for input. `place` is plain JSON that says how to go on with it."""

    requests: list[InputRequest]
    place: dict[str, Any]


class Connection:
    def __init__(self, target: Program | Address, timeout: float, protocol: str) -> None:
        """A tool can ask in the middle of its call, as the SDK's `ctx.elicit` does, only in a session with a handshake.

        So a program gets one. A server over HTTP gets one only for such a tool, since the newest protocol lets any
        process answer the questions of the others. A program's would not outlive this process in either.
        """
        self._by_handshake = protocol == "handshake" or (protocol == "auto" and isinstance(target, Program))
        self._may_switch = protocol == "auto" and not self._by_handshake
        self._ask_midway: set[str] = set()
        self.name = target.name
        self._target, self._timeout = target, timeout
        self._current: dict[bool, Session] = {}  # by whether it began with a handshake
        self._open: set[Session] = set()
        self._tools: list[types.Tool] | None = None
        self._held: dict[str, tuple[OpenCall, asyncio.TimerHandle]] = {}

    async def tools(self) -> list[types.Tool]:
        """The latest list. It outlasts a dead server, so that a call in doubt can be asked about without one."""
        if self._tools is None:
            await self._connected(self._by_handshake)
        return self._tools or []

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        place: dict[str, Any],
        answers: list[dict[str, Any] | None],
        timeout: float | None,
        by_handshake: bool,
    ) -> list[str | Image] | Paused:
        """Make a call, or go on from the `place` where it paused. `timeout` runs only once the request is sent."""
        is_needed = (by_handshake or name in self._ask_midway) and "keys" not in place
        call = await self._send(name, arguments, place, answers, self._by_handshake or (self._may_switch and is_needed))
        try:
            async with asyncio.timeout(timeout):
                reply = await call.next()
        except (TimeoutError, asyncio.CancelledError):
            call.abandon()
            raise
        except Exception as error:
            failure = error
        else:
            return self._read(name, call, reply)
        # Outside the handler, so that the SDK's error is not chained to ours. It may quote a credential.
        if asked := _pages_to_open(failure):
            return Paused([self._request(name, each) for each in asked], {"refused": self._safe(str(failure))})
        raise self._error_for(name, failure, call.responses, has_state=place.get("state") is not None)

    async def close(self) -> None:
        for key in list(self._held):
            self._release(key).abandon()
        await asyncio.gather(*(session.close() for session in list(self._open)))

    async def _send(
        self,
        name: str,
        arguments: dict[str, Any],
        place: dict[str, Any],
        answers: list[dict[str, Any] | None],
        by_handshake: bool,
    ) -> OpenCall:
        if "refused" in place:  # the server had done nothing, and is called anew once the person has been to its page
            if None in answers:
                raise ToolError(f"{place['refused']}. The user declined.")
            place, answers = {}, []
        results = [_elicit_result(*each) for each in zip(answers, place.get("forms", ()), strict=True)]
        if "held" in place:
            if place["held"] not in self._held:
                raise Forgotten
            (call := self._release(place["held"])).answer(results[0])
            return call
        responses = dict(zip(place.get("keys", ()), results, strict=True)) or None
        session = await self._probed(by_handshake)
        return session.send(name, arguments, input_responses=responses, request_state=place.get("state"))

    def _read(self, name: str, call: OpenCall, reply: Reply | types.ElicitRequestParams) -> list[str | Image] | Paused:
        if isinstance(reply, types.CallToolResult):
            parts = parts_in(reply)
            if reply.is_error:
                raise ToolError(**from_parts(self._safe(part) if isinstance(part, str) else part for part in parts))
            return parts
        place: dict[str, Any]
        if isinstance(reply, types.InputRequiredResult):
            asked, requests = [], reply.input_requests or {}
            for request in requests.values():
                if not isinstance(request, types.ElicitRequest):
                    raise ToolError(f"The tool needs {request.method!r}, which this client does not offer.")
                asked.append(request.params)
            place = {"keys": list(requests), "state": reply.request_state}
        else:
            asked, place = [reply], {"held": self._hold(call)}
        place["forms"] = [isinstance(each, types.ElicitRequestFormParams) for each in asked]
        return Paused([self._request(name, each) for each in asked], place)

    def _request(self, name: str, asked: types.ElicitRequestParams) -> InputRequest:
        message = self._target.secrets.scrubbed(asked.message, only_credentials=True)
        prompt = f"The tool {name!r} of the MCP server {self.name!r} asks: {message}"
        if isinstance(asked, types.ElicitRequestFormParams):
            return InputRequest(prompt, dict(asked.requested_schema))
        # In the schema too, since a prompt is stored without any part of a URL that looks like a credential.
        return InputRequest(f"{prompt}\nOpen {asked.url} and then answer yes, or decline.", {"description": asked.url})

    def _hold(self, call: OpenCall) -> str:
        key = secrets.token_hex(16)
        self._held[key] = (
            call,
            asyncio.get_running_loop().call_later(_HELD_SECONDS, lambda: self._release(key).abandon()),
        )
        return key

    def _release(self, key: str) -> OpenCall:
        call, timer = self._held.pop(key)
        timer.cancel()
        return call

    def _error_for(self, name: str, error: Exception, responses: list[httpx2.Response], has_state: bool) -> Exception:
        # Any before the call's own response are redirects that were followed. Any after it are for other messages.
        response = next((each for each in responses if not each.is_redirect), responses[-1] if responses else None)
        status = response.status_code if response else 0
        if isinstance(error, MCPError) and _NO_BACK_CHANNEL in error.message:
            can_retry = self._may_switch and name not in self._ask_midway
            self._ask_midway.add(name)
            remedy = (
                "a retry can put its question" if can_retry else 'it needs protocol="handshake" and a stateful server'
            )
            return OutcomeUnknown(
                f"The tool {name!r} of the MCP server {self.name!r} stopped midway to ask for input, which this "
                f"connection cannot carry ({remedy})"
            )
        no_answer = _NO_ANSWER_OVER_HTTP if isinstance(self._target, Address) else _NO_ANSWER
        if isinstance(error, MCPError) and error.code not in no_answer and status not in (401, 403, 404, 429):
            if has_state and re.search(r"request.?state", f"{error.message} {error.data}", re.IGNORECASE):
                return Forgotten()
            return ToolError(self._safe(error.message))
        reason = self._safe(reason_for(error, response))[:300]
        if response is None and isinstance(error.__cause__, _NEVER_SENT):
            return self._unavailable(reason)
        if 300 <= status < 500 and status not in _NO_REFUSALS:
            return ServerUnavailable(
                f"The MCP server {self.name!r} turned the call away ({reason}), so it did not run."
            )
        return OutcomeUnknown(f"The call of {name!r} got no answer from the MCP server {self.name!r} ({reason})")

    async def _probed(self, by_handshake: bool) -> Session:
        """A session whose server has just answered."""
        for _ in range(2):
            if await (session := await self._connected(by_handshake)).answers():
                return session
        raise self._unavailable(session.failure)

    async def _connected(self, by_handshake: bool) -> Session:
        session = self._current.get(by_handshake)
        if session is None or not session.takes_calls:
            session = self._current[by_handshake] = Session(self._target, self._timeout, by_handshake)
            self._open.add(session)
            session.task.add_done_callback(lambda _: self._open.discard(session))
        if not await session.connected():
            raise self._unavailable(session.failure)
        self._tools = session.tools
        return session

    def _unavailable(self, failure: str) -> ServerUnavailable:
        remedy = "Check its URL and headers" if isinstance(self._target, Address) else "Its stderr may say why"
        failure = self._safe(failure)[:300]
        return ServerUnavailable(
            f"The MCP server {self.name!r} could not be reached ({failure}), so no tool was called. {remedy}."
        )

    def _safe(self, text: str) -> str:
        """Servers quote the credential that they reject, and the text of an error is stored."""
        return str(scrubbed(self._target.secrets.scrubbed(text, only_credentials=True)))


def _pages_to_open(error: Exception) -> list[types.ElicitRequestURLParams]:
    """With protocol 2025-11-25, a server may refuse a call until a person has been to some pages."""
    with suppress(AttributeError, TypeError, ValueError):  # any other error, or one whose data is malformed
        if isinstance(error, MCPError):
            return UrlElicitationRequiredError.from_error(error.error).elicitations
    return []


def _elicit_result(answer: dict[str, Any] | None, is_form: bool) -> types.ElicitResult:
    if answer is None:
        return types.ElicitResult(action="decline")
    return types.ElicitResult(action="accept", content=answer if is_form else None)
