"""An MCP server's tools as an agent's."""

import copy
import hashlib
import importlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Unpack

from perdure_checkpoint.errors import InvalidInput, MissingExtra, did_you_mean
from perdure_checkpoint.system import per_loop

from ...context import Context
from ..engine import step_is_repeated
from ..tools import TOOL_NAME, FromSchema, InputRequired, Resumed, Tool, ToolError, ToolOptions, option_error
from .target import StrPath, target_of

if TYPE_CHECKING:
    from mcp import types

    from .connection import Connection


class MCPTools:
    """The tools of an MCP server, for an agent's `tools`. `server` is a URL, or a command as a list.

    The options of `@tool` apply to every tool, and those in `per_tool` to one, by the server's name for it. With
    `trust_hints`, a tool that the server calls read-only or idempotent may be repeated, and a read-only one is
    exempt from the general `approval`. Each event loop connects on first use, and disconnects when it ends.
    `protocol` chooses between MCP's newest version and those with a handshake, which matters to tools that ask.
    """

    def __init__(
        self,
        server: str | Sequence[StrPath],
        *,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        headers: Mapping[str, str] | None = None,
        only: Iterable[str] | None = None,
        prefix: str = "",
        trust_hints: bool = False,
        per_tool: Mapping[str, ToolOptions] | None = None,
        connect_timeout: float = 60.0,
        protocol: Literal["auto", "handshake", "newest"] = "auto",
        **options: Unpack[ToolOptions],
    ) -> None:
        self._target = target_of(server, env, cwd, headers)
        if isinstance(only, str):
            raise InvalidInput(f"only= takes a list of names: only=[{only!r}].")
        if not (isinstance(connect_timeout, int | float) and 0 < connect_timeout < math.inf):
            raise InvalidInput(f"connect_timeout must be a number of seconds above 0, not {connect_timeout!r}.")
        if protocol not in ("auto", "handshake", "newest"):
            raise InvalidInput(f"protocol is 'auto', 'handshake' or 'newest', not {protocol!r:.60}.")
        self._protocol = protocol
        self._only = None if only is None else list(only)
        self._prefix, self._trust_hints, self._connect_timeout = prefix, trust_hints, connect_timeout
        self._options, self._per_tool = options, dict(per_tool or {})
        for given in (options, *self._per_tool.values()):
            if not isinstance(given, Mapping):
                raise InvalidInput(f'per_tool takes options, as in {{"pay": {{"approval": True}}}}, not {given!r}.')
            if wrong := option_error(given):
                raise InvalidInput(f"In MCPTools, {wrong}")
        if options.get("undo"):
            raise InvalidInput('An undo belongs to one tool, as in per_tool={"book": {"undo": cancel_booking}}.')
        # Made now, so that a process finds their undos without asking the server for its tools.
        self._undoable = {name: self._unlisted(name) for name, given in self._per_tool.items() if given.get("undo")}
        self._made: tuple[object, list[Tool[..., Any]]] = None, []

    def __repr__(self) -> str:
        return f"<MCPTools of {self._target.name!r}>"

    def check(self) -> None:
        """Raise if the `mcp` extra or the server's program is missing. Nothing is started."""
        try:
            importlib.import_module("mcp")
        except ImportError as error:
            raise MissingExtra("MCPTools", "mcp") from error
        self._target.check()

    async def list_tools(self) -> Sequence[Tool[..., Any]]:
        """The server's tools, as it listed them when this event loop connected."""
        listed, made = await (await self._connection()).tools(), self._made
        if listed is not made[0]:
            names = [tool.name for tool in listed]
            # A misspelt name must not pass: it may be the one that was meant to need approval.
            for name in (*(self._only or ()), *self._per_tool):
                if name not in names:
                    hint = did_you_mean(name, names)
                    raise InvalidInput(f"The MCP server {self._target.name!r} has no tool {name!r}. {hint}")
            chosen = [tool for tool in listed if self._only is None or tool.name in self._only]
            made = self._made = listed, [self._tool(tool) for tool in chosen]
        return made[1]

    async def _connection(self) -> "Connection":
        def make() -> "Connection":
            self.check()
            from .connection import Connection

            return Connection(self._target, self._connect_timeout, self._protocol)

        return await per_loop(self, make, lambda connection: connection.close())

    def _tool(self, listed: "types.Tool") -> Tool[..., Any]:
        hinted: ToolOptions = {}
        if self._trust_hints and (hints := listed.annotations):
            if (hints.read_only_hint or hints.idempotent_hint) and "idempotent" not in self._options:
                hinted["idempotent"] = True
            if hints.read_only_hint:
                hinted["approval"] = False
        own = self._per_tool.get(listed.name, {})
        tool = self._undoable.get(listed.name) or self._unlisted(listed.name)
        return tool.as_listed(listed, {key: value for key, value in hinted.items() if key not in own})

    def _unlisted(self, name: str) -> "ServerTool":
        options = self._options | self._per_tool.get(name, {})
        return ServerTool(self._connection, name, _portable_name(self._prefix + name), options)


class ServerTool(Tool[..., Any]):
    """One tool of a server. `own_name` is the server's name for it."""

    # The call applies `timeout` itself, from when it is sent. One that is still connecting has had no effect.
    _applies_timeout = True

    def __init__(
        self, connect: "Callable[[], Awaitable[Connection]]", own_name: str, name: str, options: ToolOptions
    ) -> None:
        async def call(arguments: dict[str, Any]) -> Any:
            # For code that calls the tool as a function, and so has no way to come back with an answer.
            with suppress(InputRequired):
                return await self._call_server(arguments, None, False)
            raise ToolError(f"The tool {own_name!r} asks for input, which it cannot do from inside another tool.")

        self._connect, self._own_name = connect, own_name
        super().__init__(call, name=name, **options)

    def as_listed(self, listed: "types.Tool", options: Mapping[str, Any]) -> "ServerTool":
        made = copy.copy(self)
        made._change(None, None, options)
        schema = {"type": "object", "properties": {}} | listed.input_schema  # OpenAI insists on both
        made._parameters = FromSchema(self.fn, listed.description or listed.title or "", schema, fn_checks=True)
        return made

    def _invoke(self, values: Mapping[str, Any], ctx: Context, resumed: Resumed | None) -> Any:
        return self._call_server(dict(values), resumed, step_is_repeated())

    async def _call_server(self, arguments: dict[str, Any], resumed: Resumed | None, is_repeated: bool) -> Any:
        connection = await self._connect()  # which checks that the `mcp` package is there
        from .calls import Call

        call = Call(connection, self._own_name, arguments, idempotent=self.idempotent, timeout=self.timeout)
        return await call.make(resumed, is_repeated)


def _portable_name(name: str) -> str:
    """MCP allows dots and longer names than providers do. A digest keeps altered names apart."""
    if TOOL_NAME.fullmatch(name):
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{hashlib.sha256(ascii(name).encode()).hexdigest()[:6]}"
