"""examples/release_notes.py, with a real repository, the real SDK and a real kill. Only the replies are scripted."""

import io
import json
import os
import runpy
import subprocess
import sys
import threading
from collections import Counter
from contextlib import chdir
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

import pytest

from perdure import Runtime
from perdure.cli.app import main
from tests.support import eventually

EXAMPLE = str(Path(__file__).parents[1] / "examples" / "release_notes.py")
SUBJECTS = ["one", "two", "three <b>", "four é", "five", "six"]


class Server(ThreadingHTTPServer):
    """Speaks Chat Completions. After `quota` replies, requests hang until `released` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.asked, self.quota, self.lock, self.released = [], 100, threading.Lock(), threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject = request["messages"][-1]["content"].partition("\n")[0]
        with self.server.lock:
            self.server.asked.append(subject)
            held = len(self.server.asked) > self.server.quota
        if held:
            self.server.released.wait()
            return
        choice = {"index": 0, "delta": {"content": f"Adds {subject}. And then it"}, "finish_reason": "length"}
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.chdir(tmp_path)
        for name in [name for name in os.environ if name.startswith(("PERDURE_", "OPENAI_", "GIT_"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.delenv("SSL_CERT_FILE", raising=False)  # nothing here uses TLS, and certificates are slow to load
        monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
        monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
        yield server
        server.released.set()
        server.shutdown()


def make_repo(name, subjects):
    subprocess.run(["git", "init", "-q", name], check=True)
    for subject in subjects:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", "-C", name, *identity, "commit", "-q", "--allow-empty", "-m", subject], check=True)


class Done(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


@pytest.fixture
def example(server, monkeypatch, capsys):
    """Runs the example as a script, in this process, which has imported the SDK already."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", [EXAMPLE, *args])
        monkeypatch.setattr(sys, "stdin", io.StringIO())
        with pytest.raises(SystemExit) as end:
            runpy.run_path(EXAMPLE, run_name="__main__")
        return Done(end.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def perdure(server, monkeypatch, capsys):
    """Runs a command in the repository's folder, which is not where the example began."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*args):
        options = ["--workspace", str(Path(".perdure").absolute()), "--app", EXAMPLE]
        with chdir("repo"):
            status = main([*options, *args])
        del sys.modules["release_notes"]
        return Done(status, *capsys.readouterr())

    return run


def test_killed_midway_it_finishes_without_asking_again_for_a_finished_summary(server, perdure):
    make_repo("repo", SUBJECTS)
    server.quota = 3
    with subprocess.Popen([sys.executable, EXAMPLE, "repo"]) as process:
        try:
            eventually(lambda: len(server.asked) == len(SUBJECTS) or process.poll() is not None)
            with Runtime(".perdure") as rt:
                eventually(lambda: len(rt.runs(status="completed")) == 3)
        finally:
            process.kill()
    finished, unfinished = server.asked[:3], server.asked[3:]
    server.quota = 100

    recovered = perdure("recover", "--json")
    assert recovered.returncode == 3, recovered.stderr
    assert Counter(server.asked) == dict.fromkeys(finished, 1) | dict.fromkeys(unfinished, 2)
    assert not Path("RELEASE_NOTES.md").exists()

    [question] = json.loads(recovered.stdout)[0]["questions"]
    assert perdure("answer", question["id"], "yes").returncode == 0
    title, _, *lines = Path("RELEASE_NOTES.md").read_text(encoding="utf-8").splitlines()
    assert title == "# Release notes for repo"
    expected = [f"- Adds {subject}.".replace("<", "\\<") for subject in reversed(SUBJECTS)]
    assert [line.rpartition(" (")[0] for line in lines] == expected
    assert len(server.asked) == 9


def test_notes_that_are_declined_replace_nothing(server, example, perdure):
    make_repo("repo", SUBJECTS[:3])
    Path("NOTES.md").write_text("mine")
    asked = example("repo", "--revisions", "HEAD~1..HEAD", "--path", "NOTES.md")
    assert asked.returncode == 3, asked.stderr
    assert asked.stdout.startswith("Replace ") and server.asked == ["three <b>"]
    assert "Nothing was written" in perdure("answer", asked.stdout.split()[-2], "no").stdout
    assert Path("NOTES.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["missing"], "No such file"),
        (["."], "not a git repository"),
        (["empty"], "no commits yet"),
        (["repo", "--revisions=--output=written"], "git cannot read"),
        (["repo", "--revisions", "HEAD..HEAD"], "no commits in"),
        (["repo", "--path", "missing/notes.md"], "cannot be written"),
    ],
)
def test_a_bad_request_gets_one_line_and_changes_nothing(example, monkeypatch, args, words):
    monkeypatch.setenv("LC_ALL", "C")
    make_repo("repo", ["one"])
    make_repo("empty", [])
    result = example(*args)
    assert result.returncode == 2
    assert words in result.stderr and result.stderr.count("\n") == 1
    assert sorted(os.listdir()) == ["empty", "repo"] and os.listdir("repo") == [".git"]
