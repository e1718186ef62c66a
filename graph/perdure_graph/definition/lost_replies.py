"""Tells a request whose reply was lost, and which may have taken effect, from one that failed.

No client library is imported. One that has raised is loaded already, so its classes are taken from `sys.modules`.
"""

import functools
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

from pydantic import ValidationError

from ..current import is_our_module
from ..errors import message_of
from ..introspection import names_used

_Names = Mapping[str, tuple[str, ...]]  # by module

_LOST: _Names = {
    "builtins": ("TimeoutError", "ConnectionError"),
    "asyncio": ("IncompleteReadError",),
    "http.client": ("BadStatusLine", "IncompleteRead"),
    "smtplib": ("SMTPServerDisconnected",),
    "ssl": ("SSLEOFError", "SSLSyscallError", "SSLZeroReturnError"),
    "subprocess": ("TimeoutExpired",),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "aiohttp.http_exceptions": ("HttpProcessingError",),
    "requests.exceptions": ("ChunkedEncodingError", "ConnectionError", "ContentDecodingError", "Timeout"),
    "urllib3.exceptions": ("DecodeError", "ProtocolError", "TimeoutError"),
    **dict.fromkeys(("httpx", "httpx2"), ("DecodingError", "NetworkError", "RemoteProtocolError", "TimeoutException")),
}
_UNSENT: _Names = {
    "builtins": ("ConnectionRefusedError",),
    "socket": ("gaierror",),
    "ssl": ("SSLCertVerificationError",),
    "aiohttp": ("ClientConnectorError", "ConnectionTimeoutError", "ServerFingerprintMismatch"),
    "requests.exceptions": ("ConnectTimeout",),
    "urllib3.exceptions": ("ConnectTimeoutError", "NewConnectionError"),
    **dict.fromkeys(("httpx", "httpx2"), ("ConnectError", "ConnectTimeout", "PoolTimeout")),
}
# The standard library raises the same classes while it connects as later on. Only the traceback tells them apart.
_CONNECTING: _Names = {"socket": ("create_connection",), "ssl": ("SSLSocket.do_handshake",)}
_WITH_STATUS: _Names = {
    "urllib.error": ("HTTPError",),
    "aiohttp": ("ClientResponseError",),
    "requests.exceptions": ("HTTPError",),
    **dict.fromkeys(("httpx", "httpx2"), ("HTTPStatusError",)),
}
_OUT_OF_RETRIES: _Names = {"urllib3.exceptions": ("ResponseError",)}  # the status is only in its message
_OF_MCP: _Names = {"mcp": ("MCPError",)}  # of another framework's client
_MCP_LOST = (-32000, -32001)  # its codes for a connection that closed, and for a timeout
_UNREADABLE: _Names = {
    "builtins": ("UnicodeDecodeError",),
    "json": ("JSONDecodeError",),
    "aiohttp": ("ContentTypeError",),
    "requests.exceptions": ("JSONDecodeError",),
}
_SENDERS_AND_BODIES = [
    ({"httpx", "httpx2", "requests", "request", "post", "put", "patch", "delete"}, {"text", "content"}),
    ({"urlopen", "getresponse"}, {"read"}),
]
_RESPONSES: _Names = {
    "http.client": ("HTTPResponse",),
    "aiohttp": ("ClientResponse",),
    "urllib3.response": ("HTTPResponse",),
    **dict.fromkeys(("httpx", "httpx2", "requests"), ("Response",)),
}


def lost_reply(error: BaseException, unrelated: BaseException | None = None) -> BaseException | None:
    """The lost reply behind an error, if any. `unrelated` is an exception that was being handled before the call.

    An error and those that it wraps describe one event, so any of them can prove that nothing was sent. One that was
    only being handled is an event of its own: a refused second try does not make up for a first that timed out.
    """
    events: list[BaseException | None] = [error]
    seen = {id(None), id(unrelated)}
    for event in events:
        layers = []
        while event is not None and id(event) not in seen:
            seen.add(id(event))
            layers.append(event)
            event = _wrapped(event)
        if not any(map(_was_not_sent, layers)):
            if lost := [layer for layer in layers if _was_lost(layer)]:
                return lost[0]
            events += [member for each in layers if isinstance(each, BaseExceptionGroup) for member in each.exceptions]
        events += [layer.__context__ for layer in layers]
    return None


def _wrapped(error: BaseException) -> BaseException | None:
    replaced = error.__context__ if error.__suppress_context__ else None  # by `raise ... from None`
    return next((each for each in (error.__cause__, *error.args, replaced) if isinstance(each, BaseException)), None)


def _was_not_sent(error: BaseException) -> bool:
    connecting = {getattr(function, "__code__", None) for function in _loaded(_CONNECTING)}
    frames = traceback.walk_tb(error.__traceback__)
    return _is_one_of(error, _UNSENT) or any(frame.f_code in connecting for frame, _ in frames)


def _was_lost(error: BaseException) -> bool:
    if _is_unreadable(error):
        if responses := _responses_at(error):
            return any(not 400 <= _status(response) < 500 for response in responses)
        return _reads_a_reply(error)
    if _is_one_of(error, _WITH_STATUS):
        return (_status(error) or _status(getattr(error, "response", None))) >= 500
    if _is_one_of(error, _OUT_OF_RETRIES):
        return bool(re.search(r"\b5\d\d\b", message_of(error)))
    if _is_one_of(error, _OF_MCP):
        return getattr(error, "code", None) in _MCP_LOST
    return _is_one_of(error, _LOST)


def _is_unreadable(error: BaseException) -> bool:
    if isinstance(error, ValidationError):
        return any(line["type"] == "json_invalid" for line in error.errors())
    return _is_one_of(error, _UNREADABLE)


def _responses_at(error: BaseException) -> list[object]:
    """The responses of the innermost frame that holds any: `self` in `response.json()`, or a variable of the tool's."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if responses := [value for value in list(frame.f_locals.values()) if _is_one_of(value, _RESPONSES)]:
            return responses
    return []


def _reads_a_reply(error: BaseException) -> bool:
    """Whether the code that failed, or a function that it names, sends a request and takes the body of the reply.

    After `json.loads(client.post(url).text)` no variable has the response, so only the code's names can tell.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if is_our_module(frame.f_globals.get("__name__")):
            continue
        names, owner = set(names_used(frame.f_code)), type(frame.f_locals.get("self"))
        for helper in [frame.f_globals.get(name) or getattr(owner, name, None) for name in names]:
            if isinstance(helper, FunctionType):
                names.update(names_used(helper.__code__))
        if any(names & senders and names & bodies for senders, bodies in _SENDERS_AND_BODIES):
            return True
    return False


def _status(holder: object) -> int:
    status = getattr(holder, "status", None) or getattr(holder, "status_code", None)
    return status if isinstance(status, int) else 0


def _is_one_of(value: object, names: _Names) -> bool:
    return any(isinstance(cls, type) and issubclass(type(value), cls) for cls in _loaded(names))


def _loaded(names: _Names) -> Iterator[Any]:
    """What each name stands for, or None where its module is not loaded or is of a version that lacks it."""
    for module, paths in names.items():
        for path in paths:
            yield functools.reduce(lambda at, name: getattr(at, name, None), path.split("."), sys.modules.get(module))
