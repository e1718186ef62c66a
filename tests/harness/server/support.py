"""Real servers and a real browser."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2
import uvicorn
from fastapi import FastAPI

from perdure import AsyncRuntime
from perdure.cli.web_server import listen
from perdure.server import create_app
from tests.support import eventually

ROOT = Path(__file__).parents[3]
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
# These halve what a page costs, since the browser then draws no windows of its own and starts fewer processes.
LEAN = [
    *("--disable-gpu", "--in-process-gpu", "--disable-software-rasterizer", "--disable-gpu-compositing"),
    *("--disable-quic", "--disable-site-isolation-trials", "--renderer-process-limit=1"),
    "--disable-features=AutofillServerCommunication,BackForwardCache,HttpsUpgrades,InitialWebUI,MediaRouter,"
    "OptimizationHints,PaintHolding,PreloadTopChromeWebUI,RenderDocument,SpareRendererForSitePerProcess,Translate,"
    "WebUIOmniboxAimPopup,WebUIOmniboxPopup,WebUIReloadButton",
]
TOKEN = "correct-horse-battery"


@contextmanager
def serving(workspace, graphs=(), *, prefix="", work=True, database=None, clock=time.time, deps=None, **options):
    """An httpx2 client of uvicorn on a thread. With a prefix, the app is mounted inside another."""
    rt = AsyncRuntime(workspace, graphs, database=database, clock=clock, deps=deps, grace=0.2)
    app = create_app(rt, **options)
    if prefix:
        app, inner = FastAPI(), app
        app.mount(prefix, inner)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", timeout_graceful_shutdown=1))

    async def main():
        async with rt:
            worker = asyncio.create_task(rt.work()) if work and graphs else None
            await server.serve([listener])
        if worker:
            await worker

    with listen("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{prefix}"
        thread = threading.Thread(target=asyncio.run, args=(main(),))
        thread.start()
        try:
            with client_of(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(url):
    return httpx2.Client(base_url=url, timeout=60, trust_env=False, verify=False)  # no TLS here, so no certificates


def environment():
    """For a process that imports the tests' own modules."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


class Served:
    """`perdure serve` in a process of its own. It comes back on the same port."""

    def __init__(self, folder, *arguments, env=None):
        self.folder, self.arguments, self.port = Path(folder), arguments, 0
        self.env = environment() | (env or {})
        self.log = self.folder / "serve.log"

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        command = [sys.executable, "-m", "perdure", "serve", "--port", str(self.port), *map(str, self.arguments)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, stderr=log)

        def address():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"at http://\S+:(\d+)\n", self.log.read_text())

        self.port = int(eventually(address)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    @property
    def link(self):
        """What it prints when it was given no token."""
        return eventually(lambda: re.search(r"To sign in, open (\S+)\n", self.log.read_text()))[1]

    def client(self):
        http = client_of(self.url)
        http.headers["authorization"] = f"Bearer {self.link.partition('token=')[2]}"
        return http

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=LEAN)
        yield browser
        browser.close()


def start(http, graph, wait=30, thread=None, **fields):
    response = http.post("/api/runs", params={"wait": wait}, json={"graph": graph, "input": fields, "thread": thread})
    assert response.status_code == 202, response.text
    return response.json()


def once(http, run, status):
    """The run, when it has this status."""
    return eventually(lambda: (now := http.get(f"/api/runs/{run['id']}").json())["status"] == status and now)


def refusal(response, status, code):
    """The message of an error, which must have the form that all have."""
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (status, code), error
    assert error["message"] and error["remedy"]
    return error["message"]


def every_page(http, path, **params):
    items = []
    while True:
        page = http.get(path, params=params).json()
        items += page["items"]
        if page["next"] is None:
            return items
        params["cursor"] = page["next"]
