"""examples/support_service, as real servers: its README's commands, and two processes of which one is killed."""

import json
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.forked import Forked
from tests.support import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "support_service"
DAY = 86400

pytestmark = pytest.mark.sqlite_only  # since the example chooses its own database

MAIN = f"""
import runpy, sys
sys.path.insert(0, {str(EXAMPLE)!r})
runpy.run_path({str(EXAMPLE / "app.py")!r}, run_name="__main__")
"""
# Its clock is a second ahead for each byte of the file `ahead`. The first to pay dies before it can record that.
TROUBLED = f"""
import functools, os, signal, sys, time
from pathlib import Path
import perdure

sys.path.insert(0, {str(EXAMPLE)!r})
from outside import Bank

def pay_and_die(*args, pay=Bank.pay, **options):
    pay(*args, **options)
    if not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)

class Runtime(perdure.AsyncRuntime):
    __init__ = functools.partialmethod(
        perdure.AsyncRuntime.__init__, clock=lambda: time.time() + Path("ahead").stat().st_size
    )

Bank.pay, perdure.AsyncRuntime = pay_and_die, Runtime
{MAIN}
"""


class Server:
    def __init__(self, source, folder, monkeypatch):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        monkeypatch.setenv("PORT", str(self.port))
        self.process = Forked(source, folder)
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=60)

    def __call__(self, user, method, path, **body):
        return self.client.request(method, path, json=body or None, headers={"Cookie": f"user={user}"})

    def is_up(self):
        assert self.process.poll() is None, self.process.communicate()[1]
        with suppress(httpx.ConnectError):
            return self.client.get("/staff/health").is_success

    def questions(self, user):
        return self(user, "GET", "/staff/api/questions").json()["items"]

    def approve(self, user, question):
        return self(user, "POST", f"/staff/api/questions/{question['id']}/answer?wait=30", action="approve")

    def tickets(self, user):
        return [each["ticket"] for each in self(user, "GET", "/tickets").json() if each["status"] == "completed"]


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(source, count):
        servers.extend(Server(source, tmp_path, monkeypatch) for _ in range(count))
        eventually(lambda: all(server.is_up() for server in servers))
        return servers

    servers = []
    for name in ("DATABASE_URL", "ESCALATE_AFTER"):
        monkeypatch.delenv(name, raising=False)
    yield start
    for server in servers:
        server.client.close()
        server.process.kill()
        server.process.communicate()


@pytest.fixture
def lines(tmp_path):
    def read(name):
        path = tmp_path / ".perdure" / name
        return path.read_text().splitlines() if path.exists() else []

    return read


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="the README uses curl and jq")
def test_the_readmes_commands_work(start, lines, tmp_path):
    def run(block):
        script = block.replace("localhost:8000", f"127.0.0.1:{server.port}").replace("curl ", "curl --noproxy '*' ")
        return subprocess.check_output(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, text=True)

    [server] = start(MAIN, 1)
    opening, looking, approving, erasing = re.findall(r"```sh\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S)
    assert run(opening).count('"id"') == 2
    eventually(lambda: len(lines("chat.log")) == 2)
    assert run(looking).splitlines()[2:] == ['"Refund 1200 cents on A1?"']
    assert re.match(r'"completed"\n.*"outcome":"refunded".*"account": "acme"', run(approving))
    assert run(erasing) == '{"erased":2}'
    assert "Désolé" in server("remy", "GET", "/tickets").text
    page = server.client.get("/sign-in/kim", follow_redirects=True)
    assert page.is_success and "text/html" in page.headers["content-type"]
    server.process.terminate()
    assert "Traceback" not in server.process.communicate(60)[1]


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_an_escalated_refund_is_paid_once_though_its_process_is_killed(
    start, lines, tmp_path, database, schema, request, monkeypatch
):
    def told(channel, words):
        return any(line.startswith(f"#{channel} ") and words in line for line in lines("chat.log"))

    if database == "postgres":
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("postgres").url(schema=schema, lease=2))
    (tmp_path / "ahead").touch()
    servers = one, two = start(TROUBLED, 2)

    one("ada", "POST", "/tickets", message="My quokkateapot, order A1, came broken.")
    two("remy", "POST", "/tickets", message="La tasse G7 est cassée.", language="French")
    eventually(lambda: told("acme-support", "A1") and told("globex-support", "G7"))
    [first] = two.questions("lee")
    assert [one.approve(user, first).status_code for user in ("kim", "ada")] == [404, 401]
    assert len(one.questions("root")) == 2

    (tmp_path / "ahead").write_bytes(bytes(DAY + 3600))  # which is longer than any day
    eventually(lambda: told("acme-managers", "Escalated") and told("globex-managers", "Escalated"))
    eventually(lambda: told("acme-managers", ": 0 cents") and told("globex-managers", ": 0 cents"))
    assert one.approve("lee", first).json()["error"]["expired"]

    with suppress(httpx.TransportError):
        one.approve("lee", *one.questions("lee"))
    eventually(lambda: any(server.process.poll() == -9 for server in servers))
    [survivor] = (server for server in servers if server.process.poll() is None)
    assert [ticket["outcome"] for ticket in eventually(lambda: survivor.tickets("ada"))] == ["refunded"]
    survivor.approve("kim", *survivor.questions("kim"))
    assert [ticket["reply"]["text"] for ticket in eventually(lambda: survivor.tickets("remy"))] == ["Désolé."]

    survivor("ada", "POST", "/tickets", message="Refund A1 again.")
    eventually(lambda: len(survivor.tickets("ada")) == 2)
    payments = [json.loads(line) for line in lines("bank.log")]
    assert [(each["account"], each["order"]) for each in payments] == [("acme", "A1"), ("globex", "G7")]

    assert survivor("ada", "DELETE", "/me").json() == {"erased": 4}
    assert (survivor.tickets("ada"), len(survivor.tickets("remy"))) == ([], 1)
    namespaces = survivor("root", "GET", "/staff/api/store/namespaces").text
    assert "remy" in namespaces and "ada" not in namespaces
    kept = b"".join(path.read_bytes() for path in (tmp_path / ".perdure" / "support").rglob("*") if path.is_file())
    assert b"quokkateapot" not in kept and b"sk-globex" not in kept
