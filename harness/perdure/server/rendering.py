"""Turns pages and errors into responses. Every value in a template is escaped, and shown rather than obeyed."""

import asyncio
import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from markupsafe import Markup
from starlette.routing import compile_path

from perdure_checkpoint.errors import AlreadyAnswered, StorageError
from perdure_graph import START, summary

from ..display import counted, one_line, plain, revealed, revealed_prose, safe
from . import formats
from .models import Error, Failure
from .problems import problem_of
from .replies import first_answer
from .site import Site

log = logging.getLogger("perdure")

_MOST_COUNTED = 99


def _finalize(value: Any) -> Any:
    return safe(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_finalize,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters |= {
    "abridged": formats.abridged,
    "age": formats.age,
    "as_json": formats.as_json,
    "counted": counted,
    "dollars": formats.dollars,
    "duration": formats.duration,
    "line": one_line,
    "number": "{:,}".format,
    "parsed": formats.parsed,
    "plain": plain,
    "revealed": revealed,
    "revealed_prose": revealed_prose,
}
_templates.globals["START"] = START


def route_path(request: Request) -> str:
    """The path below the prefix that the app is mounted at."""
    path: str = request.scope["path"]
    root = request.scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def is_api(request: Request) -> bool:
    return f"{route_path(request)}/".startswith(("/api/", "/openapi.json/"))


def link(request: Request, *parts: str, **query: Any) -> str:
    """An address in the inspector. Query values that are false or empty are left out."""
    given = {name: value for name, value in query.items() if value}
    path = "/".join([quote(request.scope.get("root_path", "")), *(quote(part, safe="") for part in parts or [""])])
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}".removesuffix("?")


def redirect(request: Request, *parts: str, **query: Any) -> Response:
    return RedirectResponse(link(request, *parts, **query), 303)


async def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    site: Site = request.app.state.site
    admitted = "perdure.user" in request.scope
    common = {
        "link": partial(link, request),
        "site": site,
        "now": site.now(),
        "repeatable": request.method == "GET" and status == 200,
        "admitted": admitted,
        "user": request.scope.get("perdure.user"),
        "inbox": await _inbox_count(site) if admitted else "",
    }
    return HTMLResponse(await asyncio.to_thread(_templates.get_template(template).render, common | values), status)


async def _inbox_count(site: Site) -> str:
    try:
        count = await site.open_questions(_MOST_COUNTED + 1)
    except StorageError:  # the page may be about just that
        return ""
    return f"{_MOST_COUNTED}+" if count > _MOST_COUNTED else str(count or "")


async def respond_to(request: Request, error: Exception) -> Response:
    problem = problem_of(error)
    if problem.code == "internal":
        log.error("%s %r failed. %s", request.method, request.scope["path"], summary(error), exc_info=error)
    headers: Mapping[str, str] = getattr(error, "headers", None) or {}
    if is_api(request):
        if problem.status == 405:  # the router names only the methods of the first route with this path
            headers = {"allow": ", ".join(_methods(request))}
        details = Error(code=problem.code, message=problem.message, remedy=problem.remedy)
        if isinstance(error, AlreadyAnswered):
            details.first_answer, details.expired = first_answer(error), error.expired
        headers = {"www-authenticate": "Bearer"} if problem.status == 401 else headers
        return JSONResponse(Failure(error=details).model_dump(exclude_none=True), problem.status, headers)
    if problem.status == 401 and request.app.state.site.access.token:
        query = request.scope["query_string"].decode("latin-1")
        here = f"{quote(route_path(request))}?{query}".removesuffix("?")
        return redirect(request, "sign-in", next=here if request.method == "GET" and here != "/" else None)
    if problem.code == "forbidden":  # its styles would be refused too
        return Response(f"{problem.message} {problem.remedy}\n", problem.status, media_type="text/plain")
    response = await page(request, "problem.html", problem.status, problem=problem)
    response.headers.update(headers)
    return response


def _methods(request: Request) -> list[str]:
    paths: dict[str, Any] = request.app.openapi()["paths"]
    found = (paths[path] for path in paths if compile_path(path)[0].match(route_path(request)))
    return sorted(method.upper() for method in next(found, ["get"]))
