"""A run's events as server-sent events. An event's id is its offset, so a reader continues from `Last-Event-ID`."""

import asyncio
import json
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.responses import StreamingResponse

from perdure_graph.progress import Event

from ...display import plain
from ..core import Site, host_stopping

HEARTBEAT_SECONDS = 15.0
_READ_AHEAD = 256


async def event_stream(site: Site, run_id: str, after: int, through_waits: bool) -> Response:
    # A browser reconnects to every stream that ends, until it is told 204.
    if await site.internals.has_no_more_events(run_id, after, through_waits):
        return Response(status_code=204)
    events = site.rt.events(run_id, after=after, through_waits=through_waits)
    return StreamingResponse(_chunks(events), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


async def _chunks(events: AsyncIterator[Event]) -> AsyncIterator[str]:
    ready: asyncio.Queue[str | None] = asyncio.Queue()
    room = asyncio.Semaphore(_READ_AHEAD)

    async def read() -> None:
        async for event in events:
            await room.acquire()
            ready.put_nowait(f"id: {event.offset}\nevent: {event.kind}\ndata: {json.dumps(plain(event))}\n\n")

    reader, stopping = asyncio.create_task(read()), asyncio.create_task(host_stopping())
    for task in (reader, stopping):
        task.add_done_callback(lambda _: ready.put_nowait(None))
    try:
        yield "retry: 1000\n\n"
        while True:
            try:
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    chunk = await ready.get()
            except TimeoutError:
                yield ": still here\n\n"  # keeps proxies from hanging up, and finds out if the reader has left
                continue
            if chunk is None:
                (reader if reader.done() else stopping).result()
                return
            room.release()
            yield chunk
    finally:
        reader.cancel()
        stopping.cancel()
