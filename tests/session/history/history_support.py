"""What the tests of history and the ledger share."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

LEASE = 1
T0 = datetime(2026, 3, 1, 12, tzinfo=UTC)


def at(seconds):
    return T0 + timedelta(seconds=seconds)


class Clock:
    def __init__(self):
        self.now = T0

    def __call__(self):
        return self.now


class WithShortLeases:
    """For tests that wait until a killed process is known to be dead."""

    @pytest.fixture
    def place(self, new_place):
        return new_place(lease=LEASE)


def start(history, id, *texts, agent="helper", name="Helper", **more):
    session = history.record_session_start(id, agent, name, id, **more)
    for text in texts:
        history.record_message(id, "user", text)
    return session


def ids(records):
    return [record.id for record in records]


def found(history, query=None, **filters):
    return ids(history.search_sessions(query, **filters).sessions)


def index_size(history):
    with history.with_connection() as con:
        if history.workspace:
            con.execute("INSERT INTO search (search) VALUES ('integrity-check')")
        return con.execute("SELECT count(*) FROM search").get


@contextmanager
def process(workspace, code, *args):
    """A real process that runs the code with `session`, `workspace` and `args` defined. It is killed at the end."""
    script = "import sys\nimport perdure_session as session\nworkspace, *args = sys.argv[1:]\n" + textwrap.dedent(code)
    command = [sys.executable, "-u", "-c", script, str(workspace), *args]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def holding(workspace, code, *args):
    """A process that has run the code and stays alive. It dies by SIGKILL when the block ends."""
    with process(workspace, textwrap.dedent(code) + "\nprint('ready')\ninput()", *args) as child:
        assert child.stdout.readline() == "ready\n"
        yield child
