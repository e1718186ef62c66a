"""Stands before every route: checks who is calling and what they sent, and marks what goes back."""

from fastapi import Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .bodies import parse_json, read_body
from .problems import Problem
from .rendering import is_api, respond_to, route_path
from .site import Site

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # with no-referrer, browsers would post our own forms with `Origin: null`
    "cross-origin-resource-policy": "same-origin",
}
_OF_SESSIONS = ("/sign-in", "/sign-out")


class Guard:
    def __init__(self, app: ASGIApp, site: Site, max_body: int) -> None:
        self._app, self._site, self._max_body = app, site, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started = Request(scope, receive), False
        static = route_path(request).startswith("/static/")

        async def send_marked(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                MutableHeaders(scope=message).update(HEADERS | {"cache-control": "no-cache" if static else "no-store"})
            await send(message)

        try:
            unread = [{"type": "http.request", "body": await self._admit(request, static)}]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, receive_again, send_marked)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await (await respond_to(request, error))(scope, receive, send_marked)

    async def _admit(self, request: Request, static: bool) -> bytes:
        access = self._site.access
        access.check_source(request)
        if not static and route_path(request) not in _OF_SESSIONS:
            request.scope["perdure.user"] = await access.identify(request)
            if self._site.read_only and request.method not in ("GET", "HEAD"):
                raise Problem("read_only", "This server is read-only.")
        body = await read_body(request, self._max_body)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if body and is_api(request):
            if media_type != "application/json":
                raise Problem(
                    "invalid_input", "The body is not marked as JSON.", "Add `Content-Type: application/json`."
                )
            parse_json(body, "The request's body")
        return body
