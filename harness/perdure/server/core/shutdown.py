"""Notices that the web server which runs the app has been told to stop.

ASGI tells an app only once all its requests have ended, and by default uvicorn waits for them without limit. So a
request that could last for days has to find out for itself. Other servers cut their requests short after a while.
"""

import asyncio
import sys
from collections.abc import Iterator
from typing import Any

_POLL_SECONDS = 0.2


async def host_stopping() -> None:
    """Return once the host is stopping. Under any other server than uvicorn, that is never."""
    await asyncio.sleep(_POLL_SECONDS)  # so that a short request pays nothing for the search
    servers = list(_uvicorn_servers())
    while not any(server.should_exit for server in servers):
        await asyncio.sleep(_POLL_SECONDS)


def _uvicorn_servers() -> Iterator[Any]:
    """The servers on this event loop, found in its tasks' frames, since a request has no reference to its server."""
    if (uvicorn := sys.modules.get("uvicorn")) is None:
        return
    for task in asyncio.all_tasks():
        coroutine: Any = task.get_coro()
        while frame := getattr(coroutine, "cr_frame", None):
            if frame.f_code.co_name == "serve" and isinstance(server := frame.f_locals.get("self"), uvicorn.Server):
                yield server
            coroutine = coroutine.cr_await
