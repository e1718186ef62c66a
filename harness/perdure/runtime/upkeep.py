"""Looking after a workspace: pruning, and checking stored runs against new code. All but `check` blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.errors import CorruptJournal, InvalidInput, NewerFormat, NotFound, PerdureError, StorageError
from perdure_checkpoint.journal import Position, Reading, log, make_snapshot
from perdure_checkpoint.storage import UNFINISHED, Backend, RunRow, Snapshot, Status
from perdure_graph.definition import Plan
from perdure_graph.engine import (
    Catalog,
    Engine,
    Loaded,
    load,
    queued_input,
    queued_record,
    read_request,
    read_snapshot,
    replay,
)
from perdure_graph.errors import summary
from perdure_graph.progress import Progress, capture
from perdure_graph.rehearsal import rehearse, waiting_tasks

from ..workers import request_of

PAGE = 500
_UNSETTLED: tuple[Status, ...] = (*UNFINISHED, "failed")


@dataclass(frozen=True)
class Problem:
    """Something that `check` or `verify` found. `thread` and `run_id` are None when it is not about one."""

    message: str
    thread: str | None = None
    run_id: str | None = None

    def __str__(self) -> str:
        return self.message


def cutoff(older_than: float | timedelta | datetime | None, keep_last: int | None, now: float) -> float:
    """The time before which checkpoints may go."""
    if older_than is None and keep_last is None:
        raise InvalidInput("prune needs older_than, keep_last or both, to know what may go.")
    if keep_last is not None and (not isinstance(keep_last, int) or keep_last < 1):
        raise InvalidInput(
            f"keep_last must be at least 1, since a thread goes on from its last checkpoint, not {keep_last!r}."
        )
    if isinstance(older_than, datetime):
        return older_than.timestamp()
    age = older_than.total_seconds() if isinstance(older_than, timedelta) else older_than
    if age is not None and not (isinstance(age, int | float) and age >= 0):
        raise InvalidInput(f"older_than is a timedelta, a datetime or seconds from 0 up, not {older_than!r}.")
    return float("inf") if age is None else now - age


def prune(backend: Backend, before: float, keep_last: int, up_to: float) -> int:
    """Drop old checkpoints, and count them. Records past the offset `up_to` stay."""
    dropped = 0
    for thread in threads_of(backend):
        try:
            base, count = _new_base(backend, thread, before, keep_last, up_to)
        except (CorruptJournal, NewerFormat, NotFound) as error:
            log.warning("Thread %r was not pruned. %s", thread, error)
            continue
        if base:
            backend.transact(partial(backend.prune, thread, base))
            dropped += count
    backend.shrink()
    return dropped


async def check(engine: Engine, *, replay: bool) -> list[Problem]:
    problems = []
    for run in await engine.threads.run(lambda: list(_unfinished(engine.backend))):
        try:
            await engine.threads.run(_require_fit, engine.backend, engine.catalog, run)
            found = await rehearse(engine, run, replay=replay) if run.head else []
            found += await _calls_that_cannot_run(engine, run)
        except NotFound as error:
            found = [f"Run {run.id} cannot go on. {error}"]
        except PerdureError as error:
            if isinstance(error, StorageError) and not isinstance(error, NewerFormat):
                raise
            found = [str(error)]
        problems += [Problem(message, run.thread, run.id) for message in found]
    return problems + await engine.threads.run(lambda: list(_check_schedules(engine.backend, engine.catalog)))


async def _calls_that_cannot_run(engine: Engine, row: RunRow) -> list[str]:
    """An agent would tell its model that such a call had failed, even one that a person has approved."""
    plan = (
        await engine.threads.run(engine.catalog.plan_for_edit, row) if row.parent_id else engine.catalog.find_for(row)
    )
    if not (row.head and plan and plan.shape.kind == "agent"):
        return []
    from ..agents import why_call_cannot_run

    problems = []
    for job, forms in await engine.threads.run(waiting_tasks, engine, row, plan):
        try:
            reasons = [await why_call_cannot_run(plan.graph, job, arguments) for arguments in forms]
        except Exception as error:
            return [f"Run {row.id} has a call that is waiting, and its tools cannot be listed. {summary(error)}"]
        if why := next(filter(None, reasons), None):
            problems.append(
                f"Run {row.id} has a call that is waiting or approved, and could no longer be made. {why} Keep the "
                "tool, with parameters that take the call, until it has been made; or deny the call."
            )
    return problems


def _check_schedules(backend: Backend, catalog: Catalog) -> Iterator[Problem]:
    for schedule in backend.schedules():
        run = RunRow("of its next tick", "", schedule.graph, schedule.signature, "", 0, 0, "pending")
        try:
            plan, request = catalog.plan(schedule.graph), request_of(schedule)
            request.scheduled_at = schedule.next_at
            queued_record(plan, Loaded(Progress(catalog.codec(plan)), Position.start("")), run, request)
        except PerdureError as error:
            yield Problem(f"The schedule {schedule.name!r} must be scheduled again, or removed. {error}")


def _require_fit(backend: Backend, catalog: Catalog, run: RunRow) -> None:
    plan = catalog.plan(run.graph)
    if run.head:
        catalog.require_fit([run], thorough=True)
    else:
        _check_request(backend, catalog, plan, run)


def threads_of(backend: Backend) -> Iterator[str]:
    page = backend.threads("", PAGE)
    while page:
        yield from page
        page = backend.threads(page[-1], PAGE) if len(page) == PAGE else []


def _unfinished(backend: Backend) -> Iterator[RunRow]:
    """Runs that may yet execute, which a failed one may until it is superseded."""
    for status in _UNSETTLED:
        page = backend.runs(statuses=[status], limit=PAGE)
        while page:
            yield from (run for run in page if status != "failed" or may_go_on(backend, run))
            page = backend.runs(statuses=[status], before=page[-1].id, limit=PAGE)


def may_go_on(backend: Backend, run: RunRow) -> bool:
    root = backend.run(run.root_id) or run
    return root.status in UNFINISHED or (root.status == "failed" and root == backend.last_started(root.thread))


def _new_base(
    backend: Backend, thread: str, before: float, keep_last: int, up_to: float
) -> tuple[Snapshot | None, int]:
    """A snapshot at the oldest checkpoint that stays, and how many checkpoints lie before it."""
    if (last := backend.last_started(thread)) is None:
        return None, 0
    # A parent that reruns reads its children's final states again, and after an upgrade their inputs too.
    runs = backend.runs(thread=thread)
    needed = [0 if run.id == thread else run.head for run in runs if run.parent_id and may_go_on(backend, run)]
    for run in (run for run in runs if run.starter_id and run.head):  # and a starter may join its child again
        if (starter := backend.run(run.starter_id or "")) and may_go_on(backend, starter):
            needed.append(run.head)
    reading, progress = Reading(backend, last.id, snapshot_at=0), Progress(Codec())
    earlier = 1 if reading.position.seq else 0  # the checkpoint that an earlier prune left as the base
    if earlier and read_snapshot(reading)["at"] >= before:
        return None, 0
    marks = [row for row, _ in replay(reading, progress) if progress.checkpoint]
    stays = min(len(marks) - keep_last, sum(mark.at < before for mark in marks))
    while stays >= 0 and (marks[stays].offset > up_to or any(marks[stays].seq > head for head in needed)):
        stays -= 1
    if stays < 0 or not stays + earlier:
        return None, 0
    mark = marks[stays]
    reading, progress = Reading(backend, mark.run_id, snapshot_at=mark.seq - 1), Progress(Codec())
    if not any(row.seq == mark.seq for row, _ in replay(reading, progress)):
        return None, 0  # another process has pruned it meanwhile
    return make_snapshot(mark.seq, mark.digest, capture(progress) | {"at": mark.at}, base=True), stays + earlier


def _check_request(backend: Backend, catalog: Catalog, plan: Plan, run: RunRow) -> None:
    codec, last, mail = catalog.codec(plan), backend.last_started(run.thread), backend.mail(run.id)
    if not mail or mail[0].kind != "request":  # it has started meanwhile
        return
    request = read_request(run, mail)
    loaded = (last and load(backend, last.id, codec)) or Loaded(Progress(codec), Position.start(run.thread))
    try:
        if last or request.opening or not backend.runs(thread=run.thread, before=run.id, limit=1):
            queued_record(plan, loaded, run, request)
        elif run.signature != plan.shape.signature:  # behind a thread's first run, there is no state yet to update
            queued_input(plan, codec, run, request)
    except Exception as error:
        if isinstance(error, PerdureError) and not isinstance(error, InvalidInput):
            raise
        raise InvalidInput(f"Run {run.id} is queued with an input that this code refuses. {summary(error)}") from error
