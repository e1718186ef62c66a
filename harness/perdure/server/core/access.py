"""Who may use the server, and under which names."""

import asyncio
import hashlib
import hmac
import inspect
import ipaddress
import re
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from fastapi import Request, Response, Security
from fastapi.security import HTTPBearer

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import is_another_user

from .callers import Caller
from .problems import Problem

Authenticate: TypeAlias = Callable[[Request], Caller | str | Awaitable[Caller | str | None] | None]

SESSION_SECONDS = 14 * 86400
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::(?P<port>[0-9]{1,5}))?")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip")


class Access:
    def __init__(self, token: str | None, authenticate: Authenticate | None, hosts: Iterable[str]) -> None:
        if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]{16,}", token)):
            raise InvalidInput(
                "A token is 16 or more ASCII characters with no space. To make one: "
                'python -c "import secrets; print(secrets.token_urlsafe())"'
            )
        if token and authenticate:
            raise InvalidInput("Give either a token or authenticate, not both.")
        self.token, self._authenticate = token, authenticate
        self._protected = bool(token or authenticate)
        self._hosts = {host.lower() for host in ([hosts] if isinstance(hosts, str) else hosts)}
        for host in self._hosts:
            if not _HOST.fullmatch(host):
                raise InvalidInput(f"A host is a name like runs.example.com, with no scheme or path, not {host!r:.80}.")
        if self._hosts and not self._protected:
            raise InvalidInput("A server that goes by other names needs a token. Give one, or leave the hosts out.")

    def security_schemes(self) -> list[Any]:
        """For the OpenAPI document alone. The guard does the checking."""
        return [Security(HTTPBearer(scheme_name="token", auto_error=False))] if self.token else []

    def check_source(self, request: Request) -> None:
        """Refuse what another site's page could have made a browser send, and strangers if there is no token."""
        headers = request.headers
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            raise Problem(
                "forbidden",
                f"This server does not go by the name {host!r:.80}.",
                "Use its own address, or give it a token and name the host with --allow-host.",
            )
        if not self._protected and _may_be_remote(request):
            raise Problem(
                "forbidden", "This server has no token, so it serves only its own machine.", "Start it with a token."
            )
        origin = headers.get("origin")
        foreign = origin is not None and origin.lower().partition("://")[2] not in (host, *self._hosts)
        elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        followed_a_link = request.method == "GET" and headers.get("sec-fetch-mode") == "navigate"
        if foreign or (elsewhere and not followed_a_link):
            raise Problem(
                "forbidden",
                "The request came from a page of another site.",
                "Use the inspector, or call the API from a program. Behind a proxy, name its host with --allow-host.",
            )

    async def identify(self, request: Request) -> Caller | None:
        """Refuse a caller who may not come in. Return whom `authenticate` names, or None for an admin with no name."""
        if self._authenticate:
            # In a thread, since a plain function may block and runs share this event loop.
            found = await asyncio.to_thread(self._authenticate, request)
            found = await found if inspect.isawaitable(found) else found
            if not found or not isinstance(found, Caller | str):
                raise Problem("unauthorized", "You are not signed in.", "Sign in to the app that this is part of.")
            return found if isinstance(found, Caller) else Caller(found, role="admin")
        if self.token:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if not (self.is_token(given.strip()) if scheme.lower() == "bearer" else self._has_session(request)):
                raise Problem("unauthorized", "The token is missing or wrong.")
        elif await asyncio.to_thread(_is_another_user, request):
            raise Problem(
                "forbidden",
                "This server has no token, so it serves only the user who runs it.",
                "Start it with a token.",
            )
        return None

    def is_token(self, given: str) -> bool:
        return self.token is not None and _same(given, self.token)

    def sign_in(self, request: Request, response: Response) -> None:
        """The cookie holds a signed expiry and not the token. It outlives a restart, but not a new token."""
        session = self._signed(str(int(time.time()) + SESSION_SECONDS))
        set_cookie(request, response, _session_cookie(request), session, SESSION_SECONDS)

    def sign_out(self, request: Request, response: Response) -> None:
        set_cookie(request, response, _session_cookie(request), "", 0)

    def _has_session(self, request: Request) -> bool:
        session = request.cookies.get(_session_cookie(request), "")
        expiry = session.partition(".")[0]
        return _same(session, self._signed(expiry)) and int(expiry) > time.time()

    def _signed(self, expiry: str) -> str:
        assert self.token
        return f"{expiry}.{hmac.new(self.token.encode(), _bytes(f'session until {expiry}'), 'sha256').hexdigest()}"

    def _is_ours(self, host: str) -> bool:
        if not (found := _HOST.fullmatch(host)):
            return False
        name = found["v6"] or found["name"]
        # DNS rebinding needs a name, so a bare address is safe.
        return is_loopback(name) or name in self._hosts or host in self._hosts or (self._protected and _is_ip(name))


def is_loopback(host: str) -> bool:
    host = host.removeprefix("::ffff:")
    return host == "localhost" or (_is_ip(host) and ipaddress.ip_address(host).is_loopback)


def _may_be_remote(request: Request) -> bool:
    """A proxy may add no header, but still give itself away by a Unix socket, or by HTTP/1.0 as nginx does."""
    if request.client is None or not is_loopback(request.client.host):
        return True
    return request.scope.get("http_version") == "1.0" or any(name in request.headers for name in _PROXY_HEADERS)


def _is_another_user(request: Request) -> bool:
    _, port = request.scope.get("server") or (None, None)
    return bool(port and request.client and is_another_user(request.client.port, port))


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: int) -> None:
    # Lax, so that a link to a question opens signed in. The Origin check is what stops forged posts.
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    path = request.scope.get("root_path") or "/"
    response.set_cookie(name, value, seconds, path=path, secure=secure, httponly=True, samesite="lax")


def _session_cookie(request: Request) -> str:
    """Cookies ignore ports, so two servers on one machine need two names."""
    port = request.headers["host"].rpartition(":")[2]
    return f"perdure_session{port if port.isdigit() else ''}"


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _same(a: str, b: str) -> bool:
    """Compare in constant time, so that timing reveals neither a secret's content nor its length."""
    return hmac.compare_digest(hashlib.sha256(_bytes(a)).digest(), hashlib.sha256(_bytes(b)).digest())


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
