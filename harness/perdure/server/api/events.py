"""A run's events as server-sent events. An event's id is its offset, so a reader continues from `Last-Event-ID`."""

import json

from fastapi import Response

from ...display import plain
from ..core import Site, server_sent


async def event_stream(site: Site, run_id: str, after: int, through_waits: bool) -> Response:
    # A browser reconnects to every stream that ends, until it is told 204.
    if await site.internals.has_no_more_events(run_id, after, through_waits):
        return Response(status_code=204)
    events = site.rt.events(run_id, after=after, through_waits=through_waits)
    return server_sent(
        f"id: {event.offset}\nevent: {event.kind}\ndata: {json.dumps(plain(event))}\n\n" async for event in events
    )
