import asyncio
import signal
import socket
import subprocess
import sys
import zipfile
from collections import Counter

import pytest

from perdure import Runtime
from perdure.cli.app import main
from tests.bench import run_list
from tests.harness.server import shop
from tests.harness.server.support import ROOT, TOKEN, Served, client_of, once, refusal, start


def test_serve_works_the_queue_and_stops_gracefully_with_a_stream_open(tmp_path, gate):
    with Runtime(tmp_path / ".perdure") as rt:
        queued = rt.submit(shop.approval, {})
    with Served(tmp_path, "--app", shop.__name__, "--grace", "0.1s") as server, server.client() as http:
        assert "at http://127.0.0.1:" in server.log.read_text()
        once(http, {"id": queued.id}, "waiting")
        busy = once(http, start(http, "division", wait=0, cents=1, gate=str(gate)), "running")
        with http.stream("GET", f"/api/runs/{queued.id}/events?through_waits=true") as stream:
            server.process.send_signal(signal.SIGTERM)
            assert b"waiting" in stream.read()
        assert server.process.wait() == 0 and server.log.read_text().splitlines()[3:] == ["Stopped."]
    gate.touch()
    with Runtime(tmp_path / ".perdure", shop.graphs) as rt:
        assert [(run.id, run.status) for run in rt.recover()] == [(busy["id"], "completed")]


def test_with_no_token_serve_makes_a_new_one_and_prints_a_link_that_signs_in(tmp_path):
    with Runtime(tmp_path / ".perdure") as rt:
        path = f"/api/questions/{rt.run(shop.approval, {}).questions[0].id}"
    with Served(tmp_path) as server, client_of(server.url) as http:
        refusal(http.post(f"{path}/answer", json={"action": "approve"}), 401, "unauthorized")
        assert http.get(server.link[:-1]).status_code == 401 and not http.cookies
        assert http.get(first := server.link).headers["location"] == "/"
        assert http.get(path).json()["kind"] == "approval"
        server.kill()
        server.start()
        assert (server.link != first, http.get(first).status_code, http.get(path).status_code) == (True, 401, 401)


def test_read_only_works_no_queue_and_takes_its_token_from_a_file(tmp_path):
    with Runtime(tmp_path / ".perdure") as rt:
        queued = rt.submit(shop.approval, {})
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    options = ["--app", shop.__name__, "--read-only", "--token", "@token", "--allow-host", "runs.example"]
    with Served(tmp_path, *options) as server, client_of(server.url) as http:
        refusal(http.get("/api/runs"), 401, "unauthorized")
        http.headers.update({"authorization": f"Bearer {TOKEN}", "host": "runs.example"})
        refusal(http.post(f"/api/runs/{queued.id}/cancel"), 403, "read_only")
        assert "Queued" in http.get(f"/runs/{queued.id}").text
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait() == 0 and TOKEN not in server.log.read_text()
    with Runtime(tmp_path / ".perdure") as rt:
        assert rt.get(queued.id).status == "pending"


def test_serve_on_postgresql_sees_and_steers_another_workspaces_run(postgres, tmp_path):
    url = postgres.url(schema="served")
    with Runtime(tmp_path / "elsewhere", database=url) as rt:
        run = rt.run(shop.order, {"item": "tea"})
    with Served(tmp_path, "--database", url, "--app", shop.__name__) as server, server.client() as http:
        assert [each["id"] for each in http.get("/api/runs?graph=order&status=waiting").json()["items"]] == [run.id]
        for path in (
            "/",
            "/inbox",
            "/store",
            "/costs",
            *(f"/runs/{run.id}{tab}" for tab in ("", "/checkpoints", "/children")),
        ):
            assert http.get(path).status_code == 200
        assert "zeppelin" in http.get(f"/runs/{run.id}/conversation").text
        assert len(http.get("/api/search?query=zeppelin").json()["items"]) == 1
        http.post(f"/api/questions/{run.questions[0].id}/answer", json={"action": "approve"})
        once(http, {"id": run.id}, "completed")
        assert once(http, start(http, "division", wait=0, cents=4), "completed")["state"]["notes"] == [25]
        assert url not in server.log.read_text()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--token", ""], "16 or more"),
        (["--token", "short"], "16 or more"),
        (["--allow-host", "https://runs.example"], "no scheme or path"),
        (["--workspace", "missing"], "no workspace"),
        ([], "Address already in use"),
    ],
)
def test_serve_refuses_to_start(rt, tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PERDURE_TOKEN", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert main(["--workspace", str(rt.workspace), "serve", "--port", port, *arguments]) == 2
    assert complaint in capsys.readouterr().err


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['fastapi'] = None; from perdure.cli.app import main; sys.exit(main(['serve']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and "`server` extra" in done.stderr


def test_the_wheel_has_the_templates_and_static_files(tmp_path):
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    inspector = ROOT / "harness/perdure/server/inspector"
    files = [path for folder in ("templates", "static") for path in (inspector / folder).iterdir()]
    assert files and {path.relative_to(ROOT / "harness").as_posix() for path in files} <= set(
        zipfile.ZipFile(wheel).namelist()
    )


def test_the_run_list_benchmark_works(tmp_path, monkeypatch):
    monkeypatch.setattr(run_list, "RARE", 2)
    asyncio.run(run_list.fill(tmp_path, 30))
    assert len(asyncio.run(run_list.compare(tmp_path, tmp_path, rounds=1))) == 28
    with Runtime(tmp_path) as rt:
        assert Counter(run.status for run in rt.runs(children=False)) == {"completed": 26, "failed": 2, "waiting": 2}
