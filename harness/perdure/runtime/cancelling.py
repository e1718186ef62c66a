"""`cancel(undo=True)`. It does not take the run from its owner, which can let the steps under way finish first."""

import asyncio

from perdure_checkpoint.codec import to_payload
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import UNFINISHED, RunRow
from perdure_graph.engine import POLL_SECONDS, Engine, left_to_undo, wait_for_run
from perdure_graph.progress import records

from .detaching import in_background


async def cancel_and_undo(engine: Engine, run_id: str, wait: float | None) -> None:
    tree = await engine.threads.run(engine.backend.tree, run_id)
    # A run that has completed is left as it is, but not what it has going on in the background.
    going_on = [row.id for row in tree.background if row.starter_id and row.status in (*UNFINISHED, "failed")]
    requested = [
        each for each in (going_on if tree.runs[0].status == "completed" else [run_id]) if await _request(engine, each)
    ]

    async def see_through() -> None:
        for each in requested:
            await _see_through(engine, each)

    await (see_through() if wait is None else in_background(engine, wait, see_through(), f"The undo of run {run_id}"))


async def _request(engine: Engine, run_id: str) -> bool:
    """False if there is nothing more to do."""
    threads, backend = engine.threads, engine.backend
    row, root = await threads.run(engine.catalog.row, run_id), await threads.run(engine.catalog.root_of, run_id)
    if row.status == "completed" or (row.status == "failed" and (await engine.fetch(run_id))._was_undone):
        return False
    may_go_on = row.status != "cancelled" and (not row.parent_id or root.status in UNFINISHED)
    payload = to_payload(records.UndoRequest())
    if may_go_on and await engine.committer.write(backend.request_undo, run_id, payload, engine.clock()):
        await engine.check_family_mail(row)
        return True
    row = await threads.run(engine.catalog.row, run_id)
    left = [] if row.status == "completed" else await threads.run(left_to_undo, backend, row)
    if left:
        raise InvalidInput(f"Run {row.id} cannot be undone, and nothing was changed: {_why_not(row)}")
    await engine.cancel(row)
    return False


def _why_not(row: RunRow) -> str:
    if row.status == "cancelled":
        return "it was cancelled before, which is final. Take its steps back yourself."
    if row.parent_id:
        return f"it is a child that is not going on. Undo its root, run {row.root_id}."
    return "another run follows it on its thread. Cancel that one if it is queued, or take the steps back yourself."


async def _see_through(engine: Engine, run_id: str) -> None:
    """Wait until no forward step can start any more, and then undo here if the code is here."""
    backend = engine.backend

    def look() -> tuple[RunRow, RunRow, bool]:
        is_unread = any(mail.kind == "undo" for mail in backend.mail(run_id))
        root = engine.catalog.root_of(run_id)
        return engine.catalog.row(run_id), root, is_unread

    while not engine.closing:
        row, root, is_unread = await engine.threads.run(look)
        if is_unread and root.status == "failed":  # just then, before its owner had read the request
            if not await _request(engine, run_id):
                return
        elif is_unread and row.status in UNFINISHED and await engine.threads.run(backend.is_alive, root.owner):
            await asyncio.sleep(POLL_SECONDS / 5)
        else:
            if root.graph in engine.catalog.graphs:
                await wait_for_run(engine, run_id, in_queue=True)
            return
