"""A user's own FastAPI app under uvicorn, with each kind of Runtime behind each kind of route."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from http.client import HTTPConnection

import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from perdure import AsyncRuntime, Runtime
from tests.support import chain, eventually


def confirm(state, ctx):
    return {"log": [state.value, ctx.ask("Sure?")]}


async def stall(state, ctx):
    await ctx.step("stall", ctx.deps.wait, idempotent=True)


asking, stalling = chain(confirm, name="asking"), chain(stall, name="stalling")


def application(workspace, release):
    @asynccontextmanager
    async def lifespan(app):
        async with AsyncRuntime(workspace, [asking, stalling], deps=release, grace=0) as app.state.rt:
            with Runtime(workspace, [asking]) as app.state.blocking:
                await app.state.rt.recover()
                yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/ask/{value}")
    async def ask(value: int):
        return (await app.state.rt.run(asking, {"value": value})).questions[0].id

    @app.post("/answer/{question}")
    def answer(question: str):
        return app.state.blocking.wait(app.state.blocking.answer(question, "yes").id).state

    @app.post("/stream")
    async def stream():
        return StreamingResponse(f"{event.run_id}\n" async for event in app.state.rt.stream(stalling, {}))

    return app


@contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, loop="asyncio", ws="none"))
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])))
        thread.start()

        def post(path):
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", path, headers={"Connection": "close"})
            return connection.getresponse()

        try:
            yield post
        finally:
            server.should_exit = True
            thread.join()


def test_async_and_plain_routes_serve_many_requests_at_once(workspace):
    with serving(application(workspace, None)) as post, ThreadPoolExecutor(8) as pool:
        states = pool.map(lambda n: json.load(post(f"/answer/{json.load(post(f'/ask/{n}'))}")), range(24))
        assert [state["log"] for state in states] == [[n, "yes"] for n in range(24)]


def test_a_run_outlives_its_client_and_then_its_server(workspace, rt):
    release = threading.Event()
    with serving(application(workspace, release)) as post:
        with post("/stream") as response:
            run_id = response.readline().decode().strip()
        assert post("/ask/1").status == 200
    assert rt.get(run_id).status == "running"
    release.set()
    with serving(application(workspace, release)):
        eventually(lambda: rt.get(run_id).status == "completed")
