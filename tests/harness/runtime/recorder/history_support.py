"""Agents and readings that the tests of the Runtime's history share."""

import os
from contextlib import closing, contextmanager

import apsw
import pytest

from perdure import Agent, tool
from perdure.testing import ScriptedModel, call
from perdure_session import db_path
from perdure_session.database.schema import SCHEMA
from perdure_session.mirror.copying import stored_tables
from tests.postgres import switch

TALK = ["user", "assistant", "tool", "assistant"]
on_both = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


def place(workspace):
    """Where the session package finds the history of a Runtime that was given this workspace."""
    return f"{os.environ[switch.VARIABLE]}&schema={switch.schema_of(workspace)}" if switch.is_on() else workspace


def look(order: str) -> str:
    """Find an order."""
    return f"{order} holds marmalade"


@tool(approval=True)
def refund(order: str) -> str:
    """Pay an order back."""
    return f"refunded {order}"


def clerk(using=look, name="clerk", **options):
    """Calls its tool once and then answers, however often it is asked."""

    def reply(request):
        return "All done." if request.messages[-1].role == "tool" else call(using, order="A1")

    return Agent(name, ScriptedModel(reply, price=1000), tools=[using], **options)


def roles(history, run_id):
    return [message.role for message in history.list_messages(run_id)]


def events(history, run_id):
    return [event.event_type for event in history.list_recent_run_events(run_id)]


def whole(history, run_id):
    """Whether history has each row of a clerk's run exactly once."""
    found = history.get_session(run_id).status, roles(history, run_id), len(history.list_tool_calls(run_id))
    return found == ("completed", TALK, 1) and events(history, run_id) == ["running", "completed"]


def sql(path, statement, *values):
    with closing(apsw.Connection(str(path))) as con:
        con.set_busy_timeout(10_000)
        return con.execute(statement, values).fetchall()


def contents(workspace):
    """Every row, without the numbers that depend on the order of writing."""
    queries = [
        "SELECT id, parent_session_id, status, input_tokens, cost_usd, started_at, ended_at FROM sessions ORDER BY id",
        "SELECT s.id, role, content, m.cost_usd FROM messages m JOIN sessions s ON session = number ORDER BY 1, m.id",
        "SELECT s.id, tool_name, tool_input FROM tool_calls t JOIN sessions s ON session = number ORDER BY 1, t.id",
        "SELECT run_id, event_type, timestamp FROM run_events ORDER BY run_id, sequence",
        "SELECT id, status, child_run_ids FROM workflow_runs ORDER BY id",
        "SELECT id, status, kind FROM agent_runs ORDER BY id",
        "SELECT run_id, input_tokens, tool_count FROM run_telemetry ORDER BY run_id",
    ]
    return [switch.sql(workspace, query) if switch.is_on() else sql(db_path(workspace), query) for query in queries]


def as_released(workspace):
    """Leaves the history file only the tables and columns that the release had."""
    new = db_path(workspace).rename(workspace / "new.db")
    with closing(apsw.Connection(str(db_path(workspace)))) as con:
        con.execute(f"{SCHEMA.migrations[0]}; ATTACH ? AS new", (str(new),)).fetchall()
        for table in stored_tables():
            if columns := ", ".join(name for _, name, *_ in con.execute(f"PRAGMA main.table_info({table})")):
                con.execute(f"INSERT OR REPLACE INTO main.{table} SELECT {columns} FROM new.{table}")
        con.execute("DELETE FROM main.settings WHERE name = 'session_questions' OR name LIKE 'old_%'")
        con.execute("UPDATE main.cursors SET position = json_remove(position, '$.speaker')")
        con.execute(f"PRAGMA application_id = {SCHEMA.application_id}; PRAGMA user_version = 1")
    new.unlink()


@contextmanager
def write_locked(workspace):
    with closing(apsw.Connection(str(db_path(workspace)))) as con:
        con.set_busy_timeout(10_000)
        con.execute("BEGIN IMMEDIATE")
        yield


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
