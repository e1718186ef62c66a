"""`cancel(undo=True)` and `on_busy="replace"`.

An undo does not take the run from its owner, which can let the steps under way finish first.
"""

import asyncio
from contextlib import suppress

from perdure_checkpoint.codec import Codec, to_payload
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import UNFINISHED, Backend, QuestionRow, RunRow
from perdure_graph.definition import Plan
from perdure_graph.engine import POLL_SECONDS, Engine, left_to_undo, load, wait_for_run
from perdure_graph.progress import records, task_at

from .detaching import in_background


async def cancel_and_undo(engine: Engine, run_id: str, wait: float | None) -> None:
    tree = await engine.threads.run(engine.backend.tree, run_id)
    # A run that has completed is left as it is, but not what it has going on in the background.
    going_on = [row.id for row in tree.background if row.starter_id and row.status in (*UNFINISHED, "failed")]
    has_completed = tree.runs[0].status == "completed"
    requested = [each for each in (going_on if has_completed else [run_id]) if await _request(engine, each)]

    async def see_through() -> None:
        for each in requested:
            await _see_through(engine, each)
            await _outlast_background(engine, each)
        # It may have completed before it read the request, and have started others just before that.
        for each in going_on if has_completed else [run_id]:
            if not engine.closing and (await engine.threads.run(engine.catalog.row, each)).status == "completed":
                await cancel_and_undo(engine, each, None)

    await (see_through() if wait is None else in_background(engine, wait, see_through(), f"The undo of run {run_id}"))


async def cancel_runs_ahead(engine: Engine, plan: Plan, queued: RunRow) -> None:
    """Cancel the runs that keep a queued one from starting, newest first.

    A graph that undoes on failure wants no half-done run to stand, so its runs are undone. So is a run whose undo has
    been asked for or has begun, since a plain cancel would abandon that.
    """
    backend = engine.backend

    def runs_ahead() -> list[RunRow]:
        ahead = backend.runs(thread=queued.thread, statuses=UNFINISHED, before=queued.id)
        last = backend.last_started(queued.thread)
        return [*ahead, last] if last and last.holds else ahead

    for row in await engine.threads.run(runs_ahead):
        if plan.undoes_on_failure or await engine.threads.run(_is_undoing, backend, row):
            with suppress(InvalidInput):  # someone else has cancelled it meanwhile
                # Detached, since the run is someone else's and must not see this caller's context variables.
                await engine.background.detached(cancel_and_undo(engine, row.id, None))
        else:
            await engine.cancel(row)


def _is_undoing(backend: Backend, row: RunRow) -> bool:
    if row.status not in ("running", "waiting"):
        return False
    # The mail is read first, since it moves from there into the journal.
    is_requested = _is_unread(backend, row.id)
    return is_requested or bool(row.head and (loaded := load(backend, row.id, Codec())) and loaded.progress.undoing)


def _forward_questions(backend: Backend, run_id: str) -> list[QuestionRow]:
    """The open questions of a run and its descendants, except those of an undo that will go on."""
    tree, found = backend.tree(run_id), list[QuestionRow]()
    # A background run undoes itself. Any other child is cancelled, along with an undo of its own.
    for each in [tree, *(backend.tree(row.id) for row in tree.background if row.starter_id)]:
        top, members = each.runs[0].id, {row.id for row in each.runs}
        asked = [question for question in each.questions if question.run_id in members]
        undos = loaded.progress.undos if asked and (loaded := load(backend, top, Codec())) else {}
        found += [question for question in asked if question.run_id != top or task_at(question.address) not in undos]
    return found


async def _request(engine: Engine, run_id: str) -> bool:
    """False if there is nothing more to do."""
    threads, backend = engine.threads, engine.backend
    row, root = await threads.run(engine.catalog.row, run_id), await threads.run(engine.catalog.root_of, run_id)
    if row.status == "completed" or (row.status == "failed" and (await engine.fetch(run_id))._was_undone):
        return False
    may_go_on = row.status != "cancelled" and (not row.parent_id or root.status in UNFINISHED)
    payload = to_payload(records.UndoRequest())
    if may_go_on:
        pointless = await threads.run(_forward_questions, backend, run_id)
        if await engine.committer.write(backend.request_undo, run_id, payload, engine.clock(), pointless):
            await engine.check_family_mail(row)
            return True
    row = await threads.run(engine.catalog.row, run_id)
    if row.status == "completed":
        return False
    if await threads.run(left_to_undo, backend, row):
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
        is_unread = _is_unread(backend, run_id)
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


async def _outlast_background(engine: Engine, run_id: str) -> None:
    """A run's own undo waits for its background children, but it may have been put off, or be in another process."""
    backend = engine.backend

    def is_any_at_work() -> bool:
        below = (row for row in backend.brief_tree(run_id).background if row.starter_id and row.status == "running")
        return any(_is_unread(backend, row.id) and backend.is_alive(row.owner) for row in below)

    while not engine.closing and await engine.threads.run(is_any_at_work):
        await asyncio.sleep(POLL_SECONDS / 5)


def _is_unread(backend: Backend, run_id: str) -> bool:
    """A request to undo stays in a run's mail until its forward work has stopped."""
    return any(mail.kind == "undo" for mail in backend.mail(run_id))
