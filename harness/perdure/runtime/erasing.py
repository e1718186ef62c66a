"""Erases all that the journal and the store have of one user. Each stage can be repeated, and finds what is left."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from functools import partial

from perdure_checkpoint.errors import CorruptJournal, NotFound, ThreadBusy
from perdure_checkpoint.storage import UNFINISHED, Labels, RunRow, Status, has_labels
from perdure_graph.engine import Engine

from ..store import Batch, Namespace, Store
from .recorder import Recorder

log = logging.getLogger("perdure")

_PAGE = 100
_TRIES = 5  # since the user may start a run meanwhile


async def erase_threads(
    engine: Engine,
    recorder: Recorder,
    labels: Labels,
    delete: Callable[[list[str]], Awaitable[list[int | BaseException]]],
) -> int:
    """Count the runs that went. `delete` gives each thread's count, or what deleting it raised."""
    backend, count = engine.backend, 0
    for schedule in await engine.threads.run(backend.schedules):
        if has_labels(schedule.labels, labels):
            await engine.committer.write(backend.delete_schedule, schedule.name)
    for _ in range(_TRIES):
        # Newest first, so that no queued run starts because the one ahead of it was cancelled.
        async for rows in _pages(engine, labels, [*UNFINISHED, "failed"]):
            await asyncio.gather(*(_cancel(engine, row) for row in rows if not row.parent_id))
        await engine.threads.run(recorder.erase_tasks, labels)
        outcomes = await delete(await engine.threads.run(backend.signalled_threads, labels))
        async for rows in _pages(engine, labels, ()):
            outcomes += await delete(list(dict.fromkeys(row.thread for row in reversed(rows))))
        count += sum(outcome for outcome in outcomes if isinstance(outcome, int))
        for outcome in outcomes:
            if not isinstance(outcome, int | NotFound | ThreadBusy):
                raise outcome
        if not outcomes:
            return count
    raise ThreadBusy(f"Runs with the labels {dict(labels)} keep starting. Stop what starts them, and erase again.")


def erase_items(store: Store, prefix: Namespace) -> None:
    """It blocks."""
    while namespaces := store.namespaces(prefix, limit=_PAGE):
        for namespace in namespaces:
            batch = Batch()
            for key in store.keys(namespace, limit=_PAGE):
                batch.delete(namespace, key)
            store.apply(batch)
    store.sweep()  # an expired item is in no list, and still has its bytes


async def _pages(engine: Engine, labels: Labels, statuses: Collection[Status]) -> AsyncIterator[list[RunRow]]:
    """A page is read before the one before it is handed over, which may delete the run that it starts from."""
    read = partial(engine.backend.runs, labels=labels, statuses=statuses, limit=_PAGE)
    page = await engine.threads.run(read)
    while page:
        following = await engine.threads.run(partial(read, before=page[-1].id))
        yield page
        page = following


async def _cancel(engine: Engine, row: RunRow) -> None:
    try:
        await engine.cancel(row)
        tree = await engine.threads.run(engine.backend.tree, row.id)
        in_doubt = await engine.threads.run(lambda: engine.catalog.listed(tree).unknown_outcomes)
    except (NotFound, CorruptJournal):  # another process is erasing too, or there is nothing to read
        return
    for step in in_doubt:
        log.warning(
            "Run %s is erased, and its step %r may have taken effect. Its key is %s.", step.run_id, step.step, step.key
        )
