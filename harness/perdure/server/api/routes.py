"""Gathers the API's routes."""

from fastapi import Depends, FastAPI, Request

from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..core import Access
from . import data, health, runs
from .models import failures


def add_api(app: FastAPI, access: Access) -> None:
    checks = [Depends(_no_unknown_parameters), *access.security_schemes()]
    usual_failures = failures(401, 403, 404, 413, 422, 500, 503)
    for module in (runs, data):
        app.include_router(module.router, prefix="/api", dependencies=checks, responses=usual_failures)
    app.include_router(health.router)


async def _no_unknown_parameters(request: Request) -> None:
    """A mistyped filter would otherwise list everything, and a mistyped `if_version` delete any version."""
    known = [parameter.alias for parameter in request.scope["route"].dependant.query_params]
    for name in request.query_params.keys() - known:
        raise InvalidInput(f"This route has no parameter {name!r:.60}. {did_you_mean(name, known)}")
