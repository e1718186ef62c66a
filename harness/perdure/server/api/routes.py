"""Gathers the API's routes."""

from fastapi import Depends, FastAPI, Request

from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..agui import agui_router
from ..core import Access
from . import data, health, runs, schedules
from .models import failures

API_ROUTERS = [runs.router, data.router, schedules.router, agui_router, health.router]


def add_api(app: FastAPI, access: Access) -> None:
    checks = [Depends(_no_unknown_parameters), *access.security_schemes()]
    usual_failures = failures(401, 403, 404, 413, 422, 500, 503)
    for router in API_ROUTERS:
        if router is health.router:
            app.include_router(router)
        else:
            conflict = failures(409) if router is agui_router else {}  # its folder does not know the API's models
            app.include_router(router, dependencies=checks, responses=usual_failures | conflict)


async def _no_unknown_parameters(request: Request) -> None:
    """A mistyped filter would otherwise list everything, and a mistyped `if_version` delete any version."""
    route = request.scope["route"].dependant
    known = [parameter.alias for each in (route, *route.dependencies) for parameter in each.query_params]
    for name in request.query_params.keys() - known:
        raise InvalidInput(f"This route has no parameter {name!r:.60}. {did_you_mean(name, known)}")
