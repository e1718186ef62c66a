"""Schedules: storing one, reading it back, and queuing a run for each of its ticks."""

import asyncio
import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from perdure_checkpoint.codec import Codec, to_payload
from perdure_checkpoint.errors import CorruptJournal, InvalidInput, NewerFormat
from perdure_checkpoint.storage import NO_LABELS, Overlap, RunRow, ScheduleRow, decode_labels
from perdure_graph.definition import Plan
from perdure_graph.engine import Engine
from perdure_graph.errors import check_name
from perdure_graph.progress import records
from perdure_graph.runs import log

from .cron import Cron

_IN_ONE_COMMIT = 100  # ticks, since every tenant may have a schedule for the same minute


@dataclass(frozen=True)
class Schedule:
    """A stored schedule. `last_at` is its last tick, and `skipped` counts the ticks that found a run unfinished."""

    name: str
    graph: str
    input: Any
    cron: str
    tz: str
    overlap: Overlap
    labels: dict[str, str]
    context: Any
    next_at: datetime | None
    last_at: datetime | None
    last_run_id: str | None
    skipped: int


def new_schedule(
    engine: Engine,
    name: str,
    plan: Plan,
    request: records.Request,
    cron: str,
    tz: str,
    overlap: Overlap,
    labels: str | None,
) -> ScheduleRow:
    check_name("A schedule's name", name)
    if (first := Cron(cron, tz).after(now := engine.clock())) is None:
        raise InvalidInput(f"The cron line {cron!r} names no time that will come. Check its days and months.")
    stamp, labels = engine.catalog.keep_for_schedule(name, plan.graph), None if labels == NO_LABELS else labels
    definition = (name, plan.name, plan.shape.signature, stamp, cron, tz, overlap, labels, to_payload(request))
    return ScheduleRow(*definition, created_at=now, next_at=first)


async def store_schedule(engine: Engine, schedule: ScheduleRow) -> ScheduleRow:
    """A tick that is still queued follows the change, since the present code may be unable to run it as it is."""
    stored = await engine.committer.write(engine.backend.put_schedule, schedule)
    if stored.last_run_id:
        request = request_of(stored)
        request.scheduled_at = stored.last_at
        await engine.committer.write(engine.backend.renew_tick, stored, to_payload(request))
    return stored


def schedule_from(row: ScheduleRow, codec: Codec) -> Schedule:
    """A damaged one is listed too, with no input, so that it can be found and stored again."""
    request = request_of(row) if row.checksum == row.expected_checksum() else records.Request(None, {})
    next_at, last_at = (datetime.fromtimestamp(at, UTC) if at else None for at in (row.next_at, row.last_at))
    given, context = codec.decode_plainly(request.input), codec.decode_plainly(request.context)
    definition = (row.name, row.graph, given, row.cron, row.tz, row.overlap, decode_labels(row.labels), context)
    return Schedule(*definition, next_at, last_at, row.last_run_id, row.skipped)


def request_of(row: ScheduleRow) -> records.Request:
    if row.checksum != row.expected_checksum():
        raise CorruptJournal(f"The schedule {row.name!r} was altered, so it starts no runs. Schedule it again.")
    return records.decode_as(records.Request, row.request, row.name)


class Ticker:
    """Every worker has one. The database lets only the first of them fire a tick."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._reported: set[ScheduleRow] = set()

    async def fire_due(self) -> None:
        engine, now = self._engine, self._engine.clock()
        due = await engine.threads.run(engine.backend.schedules, now)
        for start in range(0, len(due), _IN_ONE_COMMIT):
            await asyncio.gather(*(self._fire_or_report(each, now) for each in due[start : start + _IN_ONE_COMMIT]))

    async def _fire_or_report(self, schedule: ScheduleRow, now: float) -> None:
        try:
            await self._fire(schedule, now)
        except (CorruptJournal, InvalidInput, NewerFormat) as error:
            if schedule not in self._reported:
                self._reported.add(schedule)
                log.error("The schedule %r was passed over. %s", schedule.name, error)

    async def _fire(self, schedule: ScheduleRow, now: float) -> None:
        request, cron, engine = request_of(schedule), Cron(schedule.cron, schedule.tz), self._engine
        assert schedule.next_at is not None
        request.scheduled_at = tick = cron.latest(schedule.next_at, now)
        # A restored backup gives a tick the id that the original gave it, and so the same idempotency keys.
        name = ascii((schedule.name, schedule.labels, schedule.created_at, tick))
        run_id = hashlib.blake2b(name.encode(), digest_size=10).hexdigest()
        run = RunRow(run_id, run_id, schedule.graph, schedule.signature, run_id, now, now, "pending")
        run = run._replace(stamp=schedule.stamp, labels=schedule.labels)
        fired = await engine.committer.write(
            engine.backend.fire, schedule, tick, cron.after(now), run, to_payload(request)
        )
        if fired and tick > schedule.next_at:
            since = datetime.fromtimestamp(schedule.next_at, UTC)
            log.warning("The schedule %r has missed ticks since %s. Only the latest counts.", schedule.name, since)
        if fired and fired.last_run_id != run_id:
            when = datetime.fromtimestamp(tick, UTC)
            log.warning(
                "The schedule %r skipped its tick of %s, since run %s is unfinished.",
                schedule.name,
                when,
                fired.last_run_id,
            )
