"""The API's routes for schedules."""

from fastapi import APIRouter

from ..core import Id, SiteDep, needs
from . import models as m

router = APIRouter(prefix="/api", tags=["schedules"])


@router.get("/schedules")
@needs("read", shared=True)
async def list_schedules(site: SiteDep) -> m.Page[m.Schedule]:
    """Every schedule, in order of name."""
    return m.Page(items=[m.Schedule.model_validate(each) for each in await site.rt.schedules()], next=None)


@router.put("/schedules/{name:path}", responses=m.failures(409))
@needs("manage", shared=True)
async def put_schedule(site: SiteDep, name: Id, body: m.PutSchedule) -> m.Schedule:
    """Create a schedule, or replace the one that has this name."""
    options = body.model_dump(exclude={"graph", "input"})
    return m.Schedule.model_validate(await site.rt.schedule(name, site.graph(body.graph), body.input, **options))


@router.delete("/schedules/{name:path}")
@needs("manage", shared=True)
async def delete_schedule(site: SiteDep, name: Id) -> m.Deleted:
    """Remove a schedule, and say whether there was one. The runs that it has submitted go on."""
    return m.Deleted(deleted=await site.rt.unschedule(name))
