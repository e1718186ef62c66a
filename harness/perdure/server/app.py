"""Puts the API, the inspector and their guard together."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from perdure_checkpoint.errors import InvalidInput, PerdureError, did_you_mean

from ..runtime import AsyncRuntime
from . import api_data, api_runs, question_pages, run_pages
from . import pages as _pages
from .access import Access, Authenticate
from .bodies import MAX_BODY
from .guard import Guard
from .problems import Problem
from .rendering import respond_to
from .site import Site


def create_app(
    runtime: AsyncRuntime,
    *,
    token: str | None = None,
    authenticate: Authenticate | None = None,
    hosts: Iterable[str] = (),
    read_only: bool = False,
    max_body: int = MAX_BODY,
) -> FastAPI:
    """The API and the inspector for a Runtime, to serve or to mount under any prefix. The Runtime stays the caller's.

    Only this user on this machine is served, unless there is a `token`, or an `authenticate(request)` that returns the
    caller's name or None. `hosts` are the names that the server goes by beyond `localhost` and IP addresses.
    """
    if not isinstance(runtime, AsyncRuntime):
        raise InvalidInput(f"create_app takes an AsyncRuntime, not {runtime!r:.60}.")
    if type(max_body) is not int or max_body < 1:
        raise InvalidInput(f"max_body is a number of bytes from 1 up, not {max_body!r:.60}.")
    site = Site(runtime, Access(token, authenticate, hosts), read_only)
    app = FastAPI(
        title="Perdure",
        summary="Submit, follow and steer durable runs.",
        version=version("perdure"),
        docs_url=None,  # these two pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.site = site
    for api in (api_runs, api_data):
        app.include_router(
            api.router, prefix="/api", dependencies=[Depends(_no_unknown_parameters), *site.access.declared()]
        )
    for pages in (_pages, run_pages, question_pages):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (Problem, PerdureError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond_to)
    app.add_middleware(Guard, site=site, max_body=max_body)
    return app


async def _no_unknown_parameters(request: Request) -> None:
    """A mistyped filter would otherwise list everything, and a mistyped `if_version` delete any version."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params.keys() - known:
        raise InvalidInput(f"This route has no parameter {name!r:.60}. {did_you_mean(name, known)}")
