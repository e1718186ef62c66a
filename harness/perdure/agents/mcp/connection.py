"""An event loop's connection to one MCP server, made again when it is lost."""

import asyncio
import contextvars
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from mcp import Client, MCPError, types
from mcp.shared.exceptions import SessionNotFoundError

from perdure_checkpoint.errors import PerdureError
from perdure_graph.errors import OutcomeUnknown
from perdure_graph.redaction import scrubbed

from .target import Address, Program

# The SDK raises these codes itself when it could read no answer. Over HTTP there are two more, as for a proxy's 502.
_NO_ANSWER = {types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR}
_NO_ANSWER_OVER_HTTP = _NO_ANSWER | {types.INTERNAL_ERROR, types.INVALID_REQUEST}


class ServerUnavailable(PerdureError):
    """An MCP server could not be reached, and nothing was asked of it."""


class ToolError(PerdureError):
    """An MCP server answered that a call failed."""


class Session:
    """One connection. It has a task of its own, as the SDK's client must be closed by the task that opened it."""

    def __init__(self, target: Program | Address, timeout: float) -> None:
        self.client: Client | None = None
        self.tools: list[types.Tool] = []
        self.failure = "it was stopped"
        self.calls = 0
        self.ready, self._stop = asyncio.Event(), asyncio.Event()
        # In an empty context, since it outlives the step that happened to start it.
        self.task = asyncio.create_task(self._run(target, timeout), context=contextvars.Context())
        self.task.add_done_callback(lambda _: self.ready.set())

    async def _run(self, target: Program | Address, timeout: float) -> None:
        try:
            # A result that breaks the tool's output schema still reports a call that worked, so it is not checked.
            async with (
                asyncio.timeout(timeout) as timer,
                Client(target.transport(), validate_tool_results=False, cache=None) as client,
            ):
                self.tools = await _all_tools(client)
                timer.reschedule(None)
                self.client = client
                self.ready.set()
                await self._stop.wait()
        except Exception as error:
            self.failure = f"no answer in {timeout:g} seconds" if timer.expired() else _reason(error)

    async def close(self) -> None:
        self._stop.set()
        await asyncio.wait([self.task])


class Connection:
    def __init__(self, target: Program | Address, timeout: float) -> None:
        self._target, self._timeout = target, timeout
        self._current: Session | None = None
        self._open: set[Session] = set()
        self._tools: list[types.Tool] | None = None

    async def tools(self) -> list[types.Tool]:
        """The latest list. It outlasts a dead server, so that a call in doubt can be asked about without one."""
        if self._tools is None:
            await self._connected()
        return self._tools or []

    async def call(self, name: str, arguments: dict[str, Any], *, repeatable: bool) -> str:
        try:
            return await self._call_once(name, arguments)
        except OutcomeUnknown:
            if repeatable:
                with suppress(ServerUnavailable):  # its message would say that nothing was called
                    return await self._call_once(name, arguments)
            raise

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in list(self._open)))

    async def _call_once(self, name: str, arguments: dict[str, Any]) -> str:
        async with self._probed_client() as client:
            try:
                result = await client.call_tool(name, arguments)
            except Exception as error:
                no_answer = _NO_ANSWER_OVER_HTTP if isinstance(self._target, Address) else _NO_ANSWER
                if isinstance(error, MCPError) and (
                    isinstance(error, SessionNotFoundError) or error.code not in no_answer
                ):
                    raise ToolError(self._without_secrets(error.message)) from None
                reason = self._without_secrets(_reason(error))[:300]
                raise OutcomeUnknown(
                    f"The MCP server {self._target.name!r} gave no answer to {name!r} ({reason}), "
                    "so the call may or may not have taken effect"
                ) from None
        if result.is_error:
            raise ToolError(self._without_secrets(_text(result)))
        return _text(result)

    @asynccontextmanager
    async def _probed_client(self) -> AsyncIterator[Client]:
        """A client whose server has just answered.

        The SDK raises one error whether a connection died before a call or during it, and only the second is a
        matter for a person. The probe is a listing, because the protocol no longer has a ping.
        """
        for _ in range(2):
            session, client = await self._connected()
            session.calls += 1
            try:
                try:
                    await client.list_tools()
                except Exception as error:
                    failure = _reason(error)
                    if self._current is session:
                        self._current = None
                else:
                    yield client
                    return
            finally:
                session.calls -= 1
                if session is not self._current and not session.calls:
                    await session.close()
        raise self._unavailable(failure)

    async def _connected(self) -> tuple[Session, Client]:
        session = self._current
        if session is None or session.task.done():
            session = self._current = Session(self._target, self._timeout)
            self._open.add(session)
            session.task.add_done_callback(lambda _: self._open.discard(session))
        await session.ready.wait()
        if session.client is None:
            raise self._unavailable(session.failure)
        self._tools = session.tools
        return session, session.client

    def _unavailable(self, failure: str) -> ServerUnavailable:
        remedy = "Check its URL and headers" if isinstance(self._target, Address) else "Its stderr may say why"
        failure = self._without_secrets(failure)[:300]
        return ServerUnavailable(
            f"The MCP server {self._target.name!r} could not be reached ({failure}), so no tool was called. {remedy}."
        )

    def _without_secrets(self, text: str) -> str:
        """Servers quote the credential that they reject, and the text of an error is stored."""
        return str(scrubbed(self._target.secrets.scrubbed(text, only_credentials=True)))


async def _all_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}]({block.uri})"
        case types.EmbeddedResource():
            return f"[binary data at {block.resource.uri}, not shown]"
    return f"[{block.mime_type} data, not shown]"


def _reason(error: BaseException) -> str:
    """The first error inside the SDK's nested groups. An HTTP client's is only named, as it may quote a header."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) if isinstance(error, MCPError | OSError) else type(error).__name__
