import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from perdure import MCPTools
from tests.support import eventually

from .support import lines

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def command():
    """The command of a server that is built on the SDK."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/forks"
        with subprocess.Popen([sys.executable, HERE / "mcp_server.py", address], stdout=subprocess.PIPE) as parent:
            try:
                parent.stdout.readline()
                yield [sys.executable, "-IS", HERE / "launch.py", address]
            finally:
                parent.kill()


@pytest.fixture
def bank(command, tmp_path):
    return lambda *arguments, **options: MCPTools([*command, *arguments], cwd=tmp_path, **options)


@pytest.fixture
def serve(command, tmp_path):
    """Starts that server over HTTP, and returns its URL."""
    started = []

    def start(*arguments):
        started.append(subprocess.Popen([*command, "http", *arguments], cwd=tmp_path, env={}))
        return f"http://127.0.0.1:{eventually(lambda: lines(tmp_path / 'port'))[0]}/mcp"

    yield start
    for launcher in started:
        if launcher.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(int(lines(tmp_path / "port")[1]), signal.SIGKILL)
        launcher.wait()


@pytest.fixture
def url(serve):
    return serve()
