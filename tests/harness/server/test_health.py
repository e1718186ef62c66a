import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from perdure import AsyncRuntime
from perdure.server import create_app
from tests.harness.server.support import TOKEN, serving
from tests.postgres.servers import Postgres
from tests.support import eventually

OK, UNAVAILABLE = (200, {"status": "ok"}), (503, {"status": "unavailable"})


def said(response):
    return response.status_code, response.json()


@pytest.mark.parametrize("token", [None, TOKEN])
def test_a_probe_needs_no_token_and_may_send_any_host(workspace, token):
    with serving(workspace, token=token, prefix="/p") as http:
        probe = {"host": "192.0.2.7:8000"}
        assert said(http.get("/health", headers=probe)) == OK
        assert http.head("/health", headers=probe).status_code == 200
        assert http.get("/api/runs", headers=probe).status_code == (401 if token else 403)
        paths = http.get("/openapi.json", headers={"authorization": f"Bearer {token}"}).json()["paths"]
        assert paths["/health"]["get"]["responses"].keys() == {"200", "503"}
        assert "security" not in paths["/health"]["get"]


@pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)
def test_it_is_unavailable_while_draining_and_once_closed(workspace):
    async def main():
        rt = AsyncRuntime(workspace)
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(rt)), base_url="http://x") as http:
            async with rt:
                assert said(await http.get("/health")) == OK
                await rt._open.engine.drain()
                assert said(await http.get("/health")) == UNAVAILABLE
            assert said(await http.get("/health")) == UNAVAILABLE

    asyncio.run(main())


def test_probes_share_one_thread_while_the_database_is_away(workspace, installed):
    with installed(Postgres) as server, serving(workspace, database=server.url(patience=600)) as http:
        assert said(http.get("/health")) == OK
        server.stop()
        try:
            with ThreadPoolExecutor(10) as probes:
                assert [said(each) for each in probes.map(http.get, ["/health"] * 10)] == [UNAVAILABLE] * 10
            assert sum(thread.name == "perdure-monitor" for thread in threading.enumerate()) == 1
        finally:
            server.start()
        eventually(lambda: said(http.get("/health")) == OK)
