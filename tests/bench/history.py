"""How history scales: `python -m tests.bench.history [SESSIONS] [--postgres]`.

Imports sessions of 20 messages into one workspace, and a tenth as many into another, then times the same calls on
both, turn about, and prints medians. Words follow Zipf's law. The rare word is in 20 sessions at either size, so a
selective search has the same answer to give. The files are in the OS's cache, and every commit is fsynced.

With `--postgres` it then copies those rows to two schemas of a server of its own, has history index them, and times the
calls there: first with no statistics and no vacuum, and again after ANALYZE.
"""

import argparse
import random
import statistics
import string
import tempfile
import time
from datetime import UTC, datetime, timedelta
from itertools import accumulate, islice
from pathlib import Path

import perdure_session
from perdure_session import History, Message, Session, TokenUsage, ToolRequest
from tests.postgres.servers import Postgres

MESSAGES_EACH = 20
SESSIONS_PER_COMMIT = 100
TREE_SIZE = 10
RARE_SESSIONS = 20
RARE, COMMON = "zanzibar", "the"
START = datetime(2026, 1, 1, tzinfo=UTC)


def corpus(sessions):
    rng = random.Random(0)
    words = [COMMON, *("".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 7))) for _ in range(50_000))]
    weights = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    rare = set(rng.sample(range(sessions), RARE_SESSIONS))
    for n in range(sessions):
        began = START + timedelta(minutes=n)
        session = Session(
            id=f"s{n}",
            agent_definition_id=f"agent{n % 8}",
            agent_definition_name=f"Agent {n % 8}",
            session_key=f"s{n}",
            parent_session_id=f"s{n - n % TREE_SIZE + (n % TREE_SIZE - 1) // 3}" if n % TREE_SIZE else None,
            thread_id=f"thread{n // TREE_SIZE}",
            status="failed" if n % 7 == 0 else "completed",
            model=f"model{n % 3}",
            started_at=began,
            ended_at=began + timedelta(seconds=MESSAGES_EACH),
        )
        texts = [" ".join(rng.choices(words, cum_weights=weights, k=rng.randint(10, 50))) for _ in range(MESSAGES_EACH)]
        if n in rare:
            texts[0] += f" {COMMON} {RARE}"
        yield session, [message(turn, text, began) for turn, text in enumerate(texts)]


def message(turn, text, began):
    when = began + timedelta(seconds=turn)
    if turn == 2:
        return Message(role="tool", content=text, timestamp=when, tool_call_id="call")
    if turn % 2 == 0:
        return Message(role="user", content=text, timestamp=when)
    calls = (ToolRequest(id="call", name="read_file", arguments="{}"),) if turn == 1 else ()
    usage = TokenUsage(input=500, output=40, cost_usd=0.001)
    return Message(role="assistant", content=text, timestamp=when, usage=usage, tool_calls=calls)


def load(history, sessions):
    """Messages a second, not counting the time to invent them."""
    source, spent = corpus(sessions), 0.0
    while batch := list(islice(source, SESSIONS_PER_COMMIT)):
        began = time.perf_counter()
        with history.with_transaction():
            for session, messages in batch:
                history.import_session(session, messages)
        spent += time.perf_counter() - began
    return sessions * MESSAGES_EACH / spent


def copy(source, server, schema):
    """COPY is several times quicker than importing again. The tables' triggers fire, and history makes the index."""
    history = History(server.url(schema=schema))
    with source.with_connection() as con, server.connect() as target:
        for table, key in (("sessions", "number"), ("messages", "id"), ("tool_calls", "id")):
            with target.cursor().copy(f"COPY {schema}.{table} FROM STDIN") as stream:
                for row in con.execute(f"SELECT * FROM {table}"):
                    stream.write_row(row)
            last = f"SELECT max({key}) FROM {schema}.{table}"
            target.execute(f"SELECT setval(pg_get_serial_sequence('{schema}.{table}', '{key}'), ({last}))")
    with history.with_transaction():
        return history


def megabytes(history):
    with history.with_connection() as con:
        return con.pragma("page_count") * con.pragma("page_size") / 1e6


def record_batch(history):
    with history.with_transaction():
        for n in range(1000):
            history.record_message(f"s{n % 50}", "user", "please read the report and say what changed since last week")


# Each is a name, the number of times to run it, and the call.
CALLS = [
    ("search: rare word", 41, lambda h: h.search_sessions(RARE)),
    ("search: rare word, status", 41, lambda h: h.search_sessions(RARE, status="completed")),
    ("search: rare and common words", 41, lambda h: h.search_sessions(f"{COMMON} {RARE}")),
    ("search: rare and common, status", 41, lambda h: h.search_sessions(f"{COMMON} {RARE}", status="completed")),
    ("search: phrase", 41, lambda h: h.search_sessions(f"{COMMON}-{RARE}")),
    ("search: common word, one thread", 41, lambda h: h.search_sessions(COMMON, thread_id="thread7")),
    ("search: common word (every session)", 5, lambda h: h.search_sessions(COMMON)),
    ("list: first page and total", 41, lambda h: h.list_sessions()),
    ("list: the same, by status", 41, lambda h: h.list_sessions(status="failed")),
    ("list: by parent", 41, lambda h: h.list_sessions(parent_session_id="s70")),
    ("list: by parent and status", 41, lambda h: h.list_sessions(parent_session_id="s70", status="completed")),
    ("list: by thread", 41, lambda h: h.search_sessions(thread_id="thread7")),
    ("list: by thread and tool", 41, lambda h: h.search_sessions(thread_id="thread7", tool_name="read_file")),
    ("list: by an unused tool", 41, lambda h: h.search_sessions(tool_name="write_file")),
    ("list: by agent (1 session in 8)", 41, lambda h: h.search_sessions(agent_id="agent3")),
    (f"tree of {TREE_SIZE} sessions, with cost", 41, lambda h: h.get_session_tree("s70")),
    ("cost by day (every session)", 3, lambda h: h.cost_by("day")),
    ("record 1 message, one commit", 41, lambda h: h.record_message("s1", "user", "what changed since last week?")),
    ("record 1,000 messages, one commit", 11, record_batch),
]


WITH_NO_HANDLE = ("list: first page, with no handle", 41, lambda h: perdure_session.list_sessions(h.workspace))


def milliseconds(call, history):
    began = time.perf_counter()
    call(history)
    return (time.perf_counter() - began) * 1000


def report(name, small, large, digits):
    print(f"{name:<44}{small:>12,.{digits}f}{large:>12,.{digits}f}{large / small:>8.2f}", flush=True)


def compare(small, large, sessions, calls):
    for history, size in ((small, sessions // 10), (large, sessions)):
        for query in (f"{COMMON} {RARE}", f"{COMMON}-{RARE}"):
            assert history.search_sessions(query).total == RARE_SESSIONS
        assert history.list_sessions().total == size
        assert history.get_session_tree("s70").total.sessions == TREE_SIZE
    for name, repeats, call in calls:
        pairs = [(milliseconds(call, small), milliseconds(call, large)) for _ in range(repeats)]
        report(f"{name} (ms)", *map(statistics.median, zip(*pairs, strict=True)), 2)


def on_postgres(a, b, sessions):
    with Postgres(fsync=True) as server:
        server.sql("ALTER SYSTEM SET autovacuum = off")
        server.sql("SELECT pg_reload_conf()")
        with copy(a, server, "small") as small, copy(b, server, "large") as large:
            print("PostgreSQL, just loaded")
            compare(small, large, sessions, CALLS)
            server.sql("ANALYZE")
            print("PostgreSQL, after ANALYZE")
            compare(small, large, sessions, CALLS)


def main(sessions, postgres):
    with tempfile.TemporaryDirectory() as folder, History(Path(folder, "a")) as a, History(Path(folder, "b")) as b:
        tenth = sessions // 10
        print(f"{'':<44}{'small':>12}{'large':>12}{'ratio':>8}")
        report("sessions", tenth, sessions, 0)
        report("messages", tenth * MESSAGES_EACH, sessions * MESSAGES_EACH, 0)
        report("import (messages/s)", load(a, tenth), load(b, sessions), 0)
        report("database (MB)", megabytes(a), megabytes(b), 0)
        compare(a, b, sessions, [WITH_NO_HANDLE, *CALLS])
        if postgres:
            on_postgres(a, b, sessions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("sessions", nargs="?", type=int, default=50_000)
    parser.add_argument("--postgres", action="store_true")
    main(**vars(parser.parse_args()))
