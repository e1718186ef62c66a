"""SIGTERM ends every host, and every child that a step forks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from perdure import Runtime
from tests.harness.server.support import Served, client_of, environment, once, start
from tests.support import PRELUDE, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and PID namespaces")

WORKER = """
from threading import Thread

def pay():
    Path("began").touch()
    until("go")
    effect("paid")

def node(state, ctx):
    ctx.step("pay", pay)
    ctx.step("ship", effect, "shipped")

graph = one_node(node)
with Runtime("workspace", [graph], grace=600) as rt:
    rt.submit(graph, {})


    def report():
        while not rt._async._open._engine.closing:
            time.sleep(0.01)
        Path("stopping").touch()

    Thread(target=report, daemon=True).start()
    rt.work()
"""


@pytest.mark.parametrize("twice", [False, True])
def test_a_containers_first_process_ends_after_its_step_or_at_a_second_signal(tmp_path, twice):
    container = ["unshare", *(["--map-root-user"] if os.getuid() else []), "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("needs unshare and PID namespaces")
    with subprocess.Popen([*container, sys.executable, "-c", PRELUDE + WORKER], cwd=tmp_path) as outer:
        try:
            eventually((tmp_path / "began").exists)
            first = int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())
            os.kill(first, signal.SIGTERM)
            eventually((tmp_path / "stopping").exists)
            if twice:
                os.kill(first, signal.SIGTERM)
            else:
                (tmp_path / "go").touch()
            assert outer.wait(60) == 143
        finally:
            outer.kill()
    assert [path.read_text() for path in tmp_path.glob("effects")] == ([] if twice else ["paid\n"])


FORKS = """
import multiprocessing

def handlers():
    return [signal.getsignal(signal.SIGTERM) is signal.SIG_DFL, signal.getsignal(2) is signal.default_int_handler]

def children():
    forking = multiprocessing.get_context("fork")
    statuses = set()
    for _ in range(10):
        (child := forking.Process(target=time.sleep, args=(5,))).start()
        child.terminate()
        child.join()
        statuses.add(child.exitcode)
    with forking.Pool(1) as pool:
        return [*statuses, pool.apply(handlers)]

graph = one_node(lambda state, ctx: {"value": ctx.step("children", children)})
"""


@pytest.mark.parametrize("command", ["run", "worker", "serve"])
def test_a_steps_children_inherit_no_handler_and_end_when_told(tmp_path, command):
    def perdure(*arguments):
        return subprocess.check_output([sys.executable, "-m", "perdure", "--app", "app.py", *arguments], cwd=tmp_path)

    (tmp_path / "app.py").write_text(PRELUDE + "signal.signal(2, signal.default_int_handler)" + FORKS)
    if command == "serve":
        with Served(tmp_path, "--app", "app.py") as server, server.client() as http:
            run = start(http, "graph")
    elif command == "worker":
        perdure("submit", "graph", "--thread", "t")
        perdure("worker", "--until-idle")
        run = json.loads(perdure("show", "t", "--json"))
    else:
        run = json.loads(perdure("run", "graph", "--json"))
    assert run["state"]["value"] == [-signal.SIGTERM, [True, True]]


HOST = """
import asyncio, socket, sys
from contextlib import asynccontextmanager
import uvicorn
from fastapi import FastAPI
from perdure import AsyncRuntime
from perdure.server import create_app
from tests.harness.server import shop

rt = AsyncRuntime("workspace", shop.graphs, grace=0)

@asynccontextmanager
async def lifespan(app):
    async with rt:
        worker = asyncio.create_task(rt.work())
        yield
    await worker
    print("closed", flush=True)

app = FastAPI(lifespan=lifespan)
app.mount("/perdure", create_app(rt))
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
"""


def test_a_mounted_app_lets_its_host_stop_while_clients_follow_and_wait(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/perdure"
        command = [sys.executable, "-c", HOST, str(listener.fileno())]
        env = environment()
        host = subprocess.Popen(command, cwd=tmp_path, env=env, pass_fds=[listener.fileno()], stdout=subprocess.PIPE)
    with host, client_of(url) as http, ThreadPoolExecutor() as pool:
        try:
            asking = once(http, start(http, "approval"), "waiting")
            waited = pool.submit(start, http, "listener", wait=60)
            eventually(lambda: http.get("/api/runs?graph=listener&status=waiting").json()["items"])
            with http.stream("GET", f"/api/runs/{asking['id']}/events?through_waits=true") as stream:
                host.terminate()
                assert b"event: question" in stream.read()
            assert (waited.result(30)["status"], host.communicate(timeout=30)[0]) == ("waiting", b"closed\n")
        finally:
            host.kill()
    with Runtime(tmp_path / "workspace") as rt:
        assert [run.status for run in rt.runs()] == ["waiting", "waiting"]
