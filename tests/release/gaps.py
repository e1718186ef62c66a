"""Finds what today's code can store and a kept workspace lacks. The lists come from the source, so they cannot rot."""

import json
import tempfile
from contextlib import closing
from pathlib import Path

import apsw

from perdure import Runtime
from perdure_graph.progress import records

JOURNAL, HISTORY = "checkpoints.db", "session_db/sessions.db"
MAIL = {"answer", "late", "record", "request", "signal", "undo", "wake"}

# What the kept program does not leave, each with the reason.
EXCUSED = {"snapshot alone": "The run that is tried alone dies before a snapshot is due."}


def tables_in(path):
    """Each table's columns, with their defaults as SQL."""
    query = (
        "SELECT t.name, c.name, c.dflt_value FROM pragma_table_list t, pragma_table_info(t.name) c"
        " WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%'"
    )
    tables = {}
    with closing(apsw.Connection(str(path))) as con:
        for table, column, default in con.execute(query):
            tables.setdefault(table, {})[column] = default
    return tables


def todays_tables():
    with tempfile.TemporaryDirectory() as folder:
        with Runtime(folder) as rt:
            rt.history.list_sessions()
        return tables_in(Path(folder, JOURNAL)), tables_in(Path(folder, HISTORY))


def gaps_in_journal(select):
    """`select` gives the rows of a query, on either database."""
    bodies = [json.loads(body) for [body] in select("SELECT body FROM records WHERE length(body) > 0")]
    kinds = {kind.__struct_config__.tag for kind in records.Record.__args__}
    gaps = {f"record {kind}" for kind in kinds - {body["k"] for body in bodies}}
    gaps |= {f"mail {kind}" for kind in MAIL - {kind for [kind] in select("SELECT kind FROM mail")}}

    snapshots = [json.loads(body) for [body] in select("SELECT body FROM snapshots")]
    snapshots += [body["to"] for body in bodies if body["k"] == "reset"]
    snapshots += [{f"undo.{key}": value for key, value in each["undo"].items()} for each in snapshots]
    items = [item for each in snapshots for item in each.items()]
    gaps |= {f"snapshot {key}" for key in {key for key, _ in items} - {key for key, value in items if value}}

    for table, columns in todays_tables()[0].items():
        for column, default in columns.items():
            if not select(f'SELECT 1 FROM {table} WHERE "{column}" IS DISTINCT FROM {default or "NULL"} LIMIT 1'):
                gaps.add(f"column {table}.{column}")
    return gaps - EXCUSED.keys()


def gaps_in_workspace(folder):
    journal, history = todays_tables()
    if (tables_in(folder / JOURNAL), tables_in(folder / HISTORY)) != (journal, history):
        return {"today's tables"}
    with closing(apsw.Connection(str(folder / HISTORY))) as con:
        gaps = {f"history {table}" for table in history if not con.execute(f"SELECT count(*) FROM {table}").get}
    with closing(apsw.Connection(str(folder / JOURNAL))) as con:
        return gaps - EXCUSED.keys() | gaps_in_journal(lambda query: con.execute(query).fetchall())
