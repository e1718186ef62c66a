"""Middleware around every route: checks the caller and the body, adds security headers, and reports errors."""

import logging
from collections.abc import Mapping
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure_checkpoint.errors import AlreadyAnswered
from perdure_graph.errors import summary

from .api import HEALTH_PATH, Error, Failure
from .core import (
    Permissions,
    Problem,
    RepeatedAnswer,
    Site,
    authorize,
    first_answer,
    parse_json,
    problem_of,
    read_body,
    site_of,
)
from .inspector import redirect, render

log = logging.getLogger("perdure")

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # with no-referrer, browsers would post our own forms with `Origin: null`
    "cross-origin-resource-policy": "same-origin",
}


class Guard:
    def __init__(self, app: ASGIApp, site: Site, permissions: Permissions, max_body: int) -> None:
        self._app, self._site, self._permissions, self._max_body = app, site, permissions, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, started = Request(scope, receive), False
        static = route_path(request).startswith("/static/")

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                is_lasting = scope["query_string"].startswith(b"v=") and message["status"] == 200
                kept = "no-store" if not static else "max-age=86400, immutable" if is_lasting else "no-cache"
                MutableHeaders(scope=message).update(HEADERS | {"cache-control": kept})
            await send(message)

        try:
            unread = [{"type": "http.request", "body": await self._admit(request, static)}]

            async def receive_again() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, receive_again, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            await (await respond_to(request, error))(scope, receive, send_with_headers)

    async def _admit(self, request: Request, static: bool) -> bytes:
        if route_path(request) == HEALTH_PATH and request.method in ("GET", "HEAD"):
            return b""  # a probe has no token, and may send any Host or none
        access = self._site.access
        access.check_source(request)
        target = self._permissions.target(request.method, route_path(request))
        request.scope["perdure.methods"] = target.methods
        if not static and not (target.rule and target.rule.action == "nothing"):
            request.scope["perdure.site"] = site = self._site.for_caller(await access.identify(request))
            if self._site.read_only and request.method not in ("GET", "HEAD"):
                raise Problem("read_only", "This server is read-only.")
            await authorize(site, target)
        body = await read_body(request, self._max_body)
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if body and is_api(request):
            if media_type != "application/json":
                raise Problem(
                    "invalid_input", "The body is not marked as JSON.", "Add `Content-Type: application/json`."
                )
            parse_json(body, "The request's body")
        return body


def route_path(request: Request) -> str:
    """The path below the prefix that the app is mounted at."""
    path: str = request.scope["path"]
    root = request.scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def is_api(request: Request) -> bool:
    return f"{route_path(request)}/".startswith(("/api/", "/openapi.json/"))


async def respond_to(request: Request, error: Exception) -> Response:
    problem = problem_of(error)
    if problem.code == "internal":
        log.error("%s %r failed. %s", request.method, request.scope["path"], summary(error), exc_info=error)
    headers: Mapping[str, str] = getattr(error, "headers", None) or {}
    if problem.status == 405:  # the router names only the methods of the first route with this path
        headers = {"allow": ", ".join(request.scope.get("perdure.methods") or ["GET"])}
    if is_api(request):
        details = Error(code=problem.code, message=problem.message, remedy=problem.remedy)
        if isinstance(error, AlreadyAnswered):
            details.first_answer, details.expired = first_answer(error), error.expired
            details.repeated = isinstance(error, RepeatedAnswer) or None
        headers = {"www-authenticate": "Bearer"} if problem.status == 401 else headers
        return JSONResponse(Failure(error=details).model_dump(exclude_none=True), problem.status, headers)
    if problem.status == 401 and request.app.state.site.access.token:
        query = request.scope["query_string"].decode("latin-1")
        here = f"{quote(route_path(request))}?{query}".removesuffix("?")
        return redirect(request, "sign-in", next=here if request.method == "GET" and here != "/" else None)
    if problem.code == "forbidden" and not site_of(request).role:  # a page's stylesheets might be refused too
        return Response(f"{problem.message} {problem.remedy}\n", problem.status, media_type="text/plain")
    response = await render(request, "problem.html", problem.status, problem=problem)
    response.headers.update(headers)
    return response
