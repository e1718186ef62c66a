"""What is asked of a thread, or of the queue, does not pass over the runs that wait there."""

from contextlib import closing

import apsw

from perdure_checkpoint.storage.queries import LAST_STARTED
from perdure_checkpoint.storage.rows import Release

from .driver import NOW, Driver, new_run

QUERY = f"SELECT id FROM runs WHERE {LAST_STARTED.format('?1')}"


def work_of_query(backend, workspace):
    """Steps of SQLite's machine, or the rows that PostgreSQL's plan looked at."""
    if backend.server:
        [(plan,)], nodes = backend.server.rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {QUERY}", "t"), []
        nodes.append(plan[0]["Plan"])
        for node in nodes:
            nodes += node.get("Plans", [])
        return sum(node["Actual Rows"] + node.get("Rows Removed by Filter", 0) for node in nodes)
    steps = []
    with closing(apsw.Connection(str(workspace / "checkpoints.db"))) as con:
        con.execute("SELECT 1 FROM runs").fetchall()
        con.set_progress_handler(lambda: bool(steps.append(1)), 1)
        con.execute(QUERY, ("t",)).fetchall()
    return len(steps)


def test_the_last_run_that_started_is_found_without_passing_the_queue(backend, workspace):
    with Driver(backend) as engine:
        engine.open("first", "t", release=Release("completed"))
        engine.open("second", "t")
        work = []
        for names in (range(2), range(2, 50)):
            engine.do(lambda names=names: [backend.enqueue(new_run(f"q{n}", "t", "pending"), b"") for n in names])
            work.append(work_of_query(backend, workspace))
        assert work[0] == work[1]
        engine.do(backend.cancel, "q0", NOW)
        assert backend.last_started("t").id == backend.first_unfinished("t").id == "second"
        engine.release("second", "completed")
        engine.claim("q1")
        assert backend.last_started("t").id == "second"
        engine.write("q1", b"begun")
        assert backend.last_started("t").id == "q1" and backend.started_before(engine.row("q1")).id == "second"


def test_queued_runs_that_end_with_no_record_are_listed_once(backend):
    with Driver(backend) as engine:
        for name in "abc":
            engine.enqueue(name)
        engine.open("started")
        unknown, mark = backend.dropped_after(None)
        assert unknown is None
        engine.do(backend.cancel, "started", NOW)
        engine.do(backend.cancel, "a", NOW)
        engine.claim("b")
        engine.release("b", "failed")
        dropped, mark = backend.dropped_after(mark)
        assert dropped == ["a", "b"] and backend.dropped_after(mark) == ([], mark)
        engine.do(backend.delete, "b", 2**62)
        engine.do(backend.cancel, "c", NOW)
        assert backend.dropped_after(mark)[0] is None  # its row is gone, so the reader must look at every run
