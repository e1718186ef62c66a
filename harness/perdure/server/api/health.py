"""The route that load balancers and orchestrators poll. Anybody may call it, so it says only yes or no."""

from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel

from ..core import SiteDep, needs

HEALTH_PATH = "/health"

router = APIRouter()


class Health(BaseModel):
    status: Literal["ok", "unavailable"]


@router.head(HEALTH_PATH, include_in_schema=False)
@router.get(HEALTH_PATH, responses={503: {"model": Health, "description": "It is stopping, or its database is away."}})
@needs("nothing")
async def health(site: SiteDep, response: Response) -> Health:
    """Whether this process is serving and can reach its database. It needs no token."""
    if await site.internals.is_healthy():
        return Health(status="ok")
    response.status_code = 503
    return Health(status="unavailable")
