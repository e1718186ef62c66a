"""A client repeats a request that got 503, so none that was stored may get it."""

import asyncio

import httpx2

from perdure import AsyncRuntime
from perdure.server import create_app
from tests.harness.server import shop


async def stop_during_requests(workspace, gate):
    held = {"cents": 1, "gate": str(gate)}
    async with AsyncRuntime(workspace, shop.graphs, grace=0) as rt:
        first, second = [await rt.run(shop.listener, held) for _ in range(2)]
        [start, *_] = await rt.checkpoints((await rt.run(shop.division, {"cents": 1})).thread)
        transport = httpx2.ASGITransport(create_app(rt))
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost", params={"wait": 60}) as http:
            waiting = asyncio.gather(
                http.post("/api/runs", json={"graph": "division", "input": held}),
                http.post(f"/api/checkpoints/{start.id}/fork", json={"update": held}),
                http.post("/api/signals", json={"thread": first.thread, "name": "paid"}),
            )
            while len(await rt.runs(status="running")) < 3:
                await asyncio.sleep(0.01)
            await rt._open.engine.drain()
            late = await http.post("/api/signals", json={"thread": second.thread, "name": "paid"})
            assert [response.status_code for response in (*await waiting, late)] == [202, 202, 200, 200]
    gate.touch()
    async with AsyncRuntime(workspace, shop.graphs) as rt:
        assert [run.status for run in await rt.recover()] == ["completed"] * 4


def test_what_was_stored_is_reported_as_stored_when_the_server_stops(workspace, gate):
    asyncio.run(stop_during_requests(workspace, gate))
