"""How a server is reached. Arguments, variables, headers and a URL's path may be secret, so messages show none."""

import os
import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO, cast
from urllib.parse import parse_qsl, urlsplit

from perdure_checkpoint.codec import MAX_RECORD_BYTES
from perdure_checkpoint.errors import InvalidInput
from perdure_graph.redaction import Secrets

StrPath = str | os.PathLike[str]

# The SDK's errors leave out the HTTP status. So a sender puts a list here, for the responses to its POSTs.
RESPONSES: ContextVar[list[Any] | None] = ContextVar("mcp_responses", default=None)
_GOODBYE_SECONDS = 2  # for the request that ends a session


class Program:
    def __init__(self, command: Sequence[StrPath], env: Mapping[str, str] | None, cwd: StrPath | None) -> None:
        self._program, *self._arguments = (os.fspath(part) for part in command)
        self._env, self._cwd = _texts("env", env), None if cwd is None else Path(cwd)
        self.name = Path(self._program).name
        self.secrets = Secrets(self._env)

    def check(self) -> None:
        if self._cwd and not self._cwd.is_dir():
            raise InvalidInput(f"The MCP server {self.name!r} is to run in {self._cwd}, which is not a folder.")
        program = os.path.join(self._cwd or "", self._program) if os.path.dirname(self._program) else self._program
        if not shutil.which(program, path=self._env.get("PATH")):
            raise InvalidInput(f"There is no program {self._program!r} to start as an MCP server. Install it.")

    def transport(self) -> Any:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        parameters = StdioServerParameters(command=self._program, args=self._arguments, env=self._env, cwd=self._cwd)
        return stdio_client(parameters, cast(TextIO, sys.__stderr__))  # a notebook's sys.stderr is not a real file


class Address:
    def __init__(self, url: str, headers: Mapping[str, str] | None) -> None:
        self._url = url
        self._headers = {name: value.strip() for name, value in _texts("headers", headers).items()}
        self.name = ""
        with suppress(ValueError):
            self.name = urlsplit(url).netloc.rpartition("@")[2]
        if not self.name:
            raise InvalidInput("The URL of an MCP server needs a host, as in https://example.com/mcp.")
        parts = urlsplit(url)
        # A server may quote a token without the "Bearer" before it.
        tokens = {name: [value, value.rpartition(" ")[2]] for name, value in self._headers.items()}
        self.secrets = Secrets([tokens, dict(parse_qsl(parts.query)), {"password": parts.password}])

    def check(self) -> None:
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise InvalidInput(f"The header {name!r} for MCP server {self.name!r} must be one line of ASCII.")

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        async def limit_goodbye(request: httpx2.Request) -> None:
            if request.method == "DELETE":
                request.extensions["timeout"] = httpx2.Timeout(_GOODBYE_SECONDS).as_dict()

        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST" and (responses := RESPONSES.get()) is not None:
                responses.append(response)

        hooks: dict[str, list[Any]] = {"request": [limit_goodbye], "response": [note]}
        async with (
            httpx2.AsyncClient(headers=self._headers, timeout=httpx2.Timeout(30, read=300), event_hooks=hooks) as http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=MAX_RECORD_BYTES,
                keep_open_on_network_error=True,  # so that one request's network error does not end the calls beside it
            ) as streams,
        ):
            yield streams


def target_of(
    server: object, env: Mapping[str, str] | None, cwd: StrPath | None, headers: Mapping[str, str] | None
) -> Program | Address:
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        if env or cwd:
            raise InvalidInput("env= and cwd= are for an MCP server that is a command. A URL takes headers=.")
        return Address(server, headers)
    if isinstance(server, list | tuple) and server and all(isinstance(part, str | os.PathLike) for part in server):
        if headers:
            raise InvalidInput("headers= is for an MCP server that is a URL. A command takes env=.")
        return Program(server, env, cwd)
    raise InvalidInput('MCPTools takes a URL, or a command as a list of text: ["mcp-server-git", "--repository", "."].')


def _texts(option: str, values: Mapping[str, str] | None) -> dict[str, str]:
    for name, value in (values or {}).items():
        if not isinstance(value, str):
            raise InvalidInput(f"In MCPTools({option}=...), {name!r} must be text, not {type(value).__name__}.")
    return dict(values or {})
