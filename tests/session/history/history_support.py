"""What the tests of history and the ledger share."""

import os
import textwrap
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest

from tests.forked import Piped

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


def script(workspace, code, *args):
    given = [str(each) for each in (workspace, *args)]
    return f"import sys\nimport perdure_session as session\nworkspace, *args = {given!r}\n" + textwrap.dedent(code)


@contextmanager
def process(workspace, code, *args):
    """A real process that runs the code with `session`, `workspace` and `args` defined. It is killed at the end."""
    with Piped(script(workspace, code, *args), os.getcwd()) as child:
        try:
            yield child
        finally:
            child.kill()  # before its input ends, which would let it exit by itself


@contextmanager
def holding(workspace, code, *args):
    """A process that has run the code and stays alive. It dies by SIGKILL when the block ends."""
    with process(workspace, textwrap.dedent(code) + "\nprint('ready')\ninput()", *args) as child:
        assert child.stdout.readline() == "ready\n"
        yield child


def add_messages(history, said):
    """A user's message for each session id and text. For thousands, this is far quicker than `record_message`."""
    add = "INSERT INTO messages (session, role, created_at, content) SELECT number, 'user', started_at, ?2"
    with history.with_transaction() as con:
        con.executemany(f"{add} FROM sessions WHERE id = ?1", said)
