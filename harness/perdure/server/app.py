"""Puts the API, the inspector and their guard together."""

from collections.abc import Iterable
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from perdure_checkpoint.errors import InvalidInput, PerdureError

from ..runtime import AsyncRuntime
from .api import API_ROUTERS, add_api
from .core import MAX_BODY, Access, Authenticate, Permissions, Problem, Site
from .guard import Guard, respond_to
from .inspector import PAGE_ROUTERS, add_inspector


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

    Only this user on this machine is served, unless there is a `token`, or an `authenticate(request)` that returns a
    `Caller`, an admin's name, or None. `hosts` are the names that the server goes by beyond `localhost` and
    IP addresses.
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
    add_api(app, site.access)
    add_inspector(app)
    for kind in (Problem, PerdureError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond_to)
    app.add_middleware(Guard, site=site, permissions=Permissions([*API_ROUTERS, *PAGE_ROUTERS]), max_body=max_body)
    return app
