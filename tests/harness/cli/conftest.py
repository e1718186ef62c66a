import functools
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import typer.main

from perdure.cli.app import main

SHOP = Path(__file__).with_name("shop.py")
# Typer builds every command anew for each call, which would be most of the cost of these tests.
get_command = functools.cache(typer.main.get_command)


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def is_refusal(self, *words, status=2):
        """One line on stderr that has all these words, and nothing else."""
        assert (self.status, self.out) == (status, ""), self
        assert self.err.startswith("error: ") and self.err.count("\n") == 1, self.err
        return all(word in self.err for word in words)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.main, "get_command", get_command)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in os.environ if name.startswith(("PERDURE_", "FORCE_COLOR", "TTY_"))]:
        monkeypatch.delenv(name)

    def run(*args, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        known = set(sys.modules)
        status = main([str(arg) for arg in args])
        for name in sys.modules.keys() - known:  # each command imports the app anew, as a process would
            if str(getattr(sys.modules[name], "__file__", None)).startswith(str(tmp_path)):
                del sys.modules[name]
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def shop(cli, tmp_path):
    """As `cli`, with shop.py as the app."""
    (tmp_path / "shop.py").write_text(SHOP.read_text())
    return lambda *args, **options: cli("--app", "shop.py", *args, **options)


@pytest.fixture
def spawn(shop, tmp_path):
    """Starts a command in a real process, with shop.py as the app."""
    processes = []

    def start(*args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen([sys.executable, "-m", "perdure", "--app", "shop.py", *args], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
