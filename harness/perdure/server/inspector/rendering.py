"""Renders templates and builds links. Every value in a template is escaped, its control characters included."""

import asyncio
import hashlib
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from markupsafe import Markup

from perdure_checkpoint.errors import StorageError
from perdure_graph.definition import START
from perdure_graph.progress import UNDO_NODE

from ...display import (
    WHY_HOLDING,
    counted,
    defaults_of,
    one_line,
    plain,
    revealed,
    revealed_prose,
    safe,
    split_at_matches,
)
from ...runtime import EDIT
from ..core import Site, site_of
from . import formats
from .conversation import split_at_words

PAGE = 50
BRIEF_WAIT = 0.5  # seconds that a form waits for its run, so that the next page can show how a quick one ended
_MAX_COUNTED = 99
STATIC = Path(__file__).with_name("static")


def _static_version() -> str:
    """It is in the address of each static file, so that a browser may keep those without asking on every page."""
    contents = b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))
    return hashlib.blake2b(contents, digest_size=6).hexdigest()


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
    "pairs": formats.pairs,
    "parsed": formats.parsed,
    "plain": plain,
    "revealed": revealed,
    "revealed_prose": revealed_prose,
}
_templates.globals |= {
    "EDIT": EDIT,
    "LONGEST_SHOWN": formats.LONGEST_SHOWN,
    "START": START,
    "STATIC_VERSION": _static_version(),
    "UNDO_NODE": UNDO_NODE,
    "WHY_HOLDING": WHY_HOLDING,
    "defaults_of": defaults_of,
    "split_at_matches": split_at_matches,
    "split_at_words": split_at_words,
}


def link(request: Request, *parts: str, **query: Any) -> str:
    """An address in the inspector. Query values that are false or empty are left out."""
    given = {name: value for name, value in query.items() if value}
    path = "/".join([quote(request.scope.get("root_path", "")), *(quote(part, safe="") for part in parts or [""])])
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}".removesuffix("?")


def redirect(request: Request, *parts: str, **query: Any) -> Response:
    return RedirectResponse(link(request, *parts, **query), 303)


async def render(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    site = site_of(request)
    admitted = site.role is not None
    common = {
        "link": partial(link, request),
        "site": site,
        "now": site.internals.now(),
        "repeatable": request.method == "GET" and status == 200,
        "admitted": admitted,
        "user": site.user,
        "inbox": await _inbox_count(site) if admitted else "",
    }
    return HTMLResponse(await asyncio.to_thread(_templates.get_template(template).render, common | values), status)


async def _inbox_count(site: Site) -> str:
    try:
        count = await (
            site.count_questions({}, {}) if site.labels else site.internals.count_open_questions(_MAX_COUNTED + 1)
        )
    except StorageError:  # the page that reports this very error must still render
        return ""
    return f"{_MAX_COUNTED}+" if count > _MAX_COUNTED else str(count or "")
