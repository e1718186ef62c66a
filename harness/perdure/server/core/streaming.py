"""A response of server-sent events, which keeps its connection alive and ends when the host stops."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Response
from fastapi.responses import StreamingResponse

from .shutdown import host_stopping

HEARTBEAT_SECONDS = 15.0
_READ_AHEAD = 256


def server_sent(chunks: AsyncIterator[str]) -> Response:
    return StreamingResponse(_kept_alive(chunks), media_type="text/event-stream", headers={"x-accel-buffering": "no"})


async def _kept_alive(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    ready: asyncio.Queue[str | None] = asyncio.Queue()
    room = asyncio.Semaphore(_READ_AHEAD)

    async def read() -> None:
        async for chunk in chunks:
            await room.acquire()
            ready.put_nowait(chunk)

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
