"""`ctx.run`: a child run, which has its own thread and journal and is driven by its parent's task."""

from typing import Any

from perdure_checkpoint._errors import CorruptJournal, StorageError

from ._attempt import Attempt
from ._builder import Graph
from ._errors import GraphError, IncompatibleGraph, LimitExceeded, RunFailed
from ._run import Run

MAX_DEPTH = 50


async def run_child(attempt: Attempt, graph: Graph[Any], given: Any, thread: str | None) -> Run[Any]:
    parent = attempt.execution
    if not isinstance(graph, Graph):
        attempt.fail(GraphError(f"ctx.run takes a Graph or an Agent, not {graph!r:.60}."))
    if len(parent.threads) > MAX_DEPTH:
        attempt.fail(
            GraphError(f"Child runs may nest {MAX_DEPTH} deep, and {graph.name!r} would go deeper. Use a loop.")
        )
    key = attempt.key_for(f"ctx.run {graph.name}", [given, thread])
    await attempt.require_match(key)
    child_id, again = attempt.id_for(key)[:20], attempt.call(key).fatal
    if again or key not in attempt.task.calls:
        attempt.record("child", key, run=child_id)
        parent.journal.flush()  # so that it shares the transaction that creates the child
    while True:
        wakes = attempt.call(key).wakes
        try:
            run, cause, _ = await attempt.shielded(
                parent.engine.child(parent, attempt.address(key), child_id, graph, given, thread, again)
            )
        except (IncompatibleGraph, CorruptJournal, StorageError) as error:
            parent.stop(error)  # nothing that the node did, so the run does not fail
            attempt.suspend()
        again = False
        if run.status == "completed":
            return run
        if isinstance(cause, LimitExceeded):
            attempt.fail(cause)  # the limit is the whole tree's, so no parent may catch it and go on
        if run.status in ("failed", "cancelled"):
            raise attempt.raising(key, RunFailed(run)) from cause
        if run.status != "waiting":
            attempt.suspend()
        await attempt.park(lambda wakes=wakes: attempt.call(key).wakes != wakes, run._wake)  # type: ignore[misc]
        attempt.require_running()
