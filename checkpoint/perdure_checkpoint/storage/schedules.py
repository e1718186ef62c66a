"""Stored schedules. A tick is fired by moving `next_at` and queuing the run in one transaction, so it fires once."""

from typing import Literal, NamedTuple, TypeAlias

from ..errors import InvalidInput
from .checksums import checksum_at, mail_checksum
from .rows import UNFINISHED, RunRow
from .transitions import FLEET_LOCK, Transitions

Overlap: TypeAlias = Literal["skip", "allow"]


class ScheduleRow(NamedTuple):
    name: str
    graph: str
    signature: str
    stamp: str
    cron: str
    tz: str
    overlap: Overlap
    labels: str | None
    request: bytes  # that each of its runs is queued with
    checksum: bytes = b""  # of all the above
    created_at: float = 0
    next_at: float | None = None  # None if it never fires again
    last_at: float = 0  # the last tick, whether or not it was skipped
    last_run_id: str | None = None
    skipped: int = 0
    restored: int = 0  # 1 in a backup, whose original may have fired its next tick

    def expected_checksum(self) -> bytes:
        return checksum_at(self.request, *self[:8])


_DEFINITION = ScheduleRow._fields[:10]
_COLUMNS = ", ".join("CAST(request AS BLOB)" if name == "request" else name for name in ScheduleRow._fields)


class Schedules(Transitions):
    def schedules(self, due_by: float | None = None) -> list[ScheduleRow]:
        where, values = ("", []) if due_by is None else ("WHERE next_at <= ?", [float(due_by)])
        return sorted(map(ScheduleRow._make, self._rows(f"SELECT {_COLUMNS} FROM schedules {where}", *values)))

    def schedule(self, name: str) -> ScheduleRow | None:
        return next(map(ScheduleRow._make, self._rows(f"SELECT {_COLUMNS} FROM schedules WHERE name = ?", name)), None)

    def put_schedule(self, schedule: ScheduleRow) -> ScheduleRow:
        """Add a schedule or change its definition. A tick that is overdue still fires."""
        self._lock([FLEET_LOCK])
        schedule = schedule._replace(checksum=schedule.expected_checksum())
        if old := self.schedule(schedule.name):
            if old.labels != schedule.labels and old.checksum == old.expected_checksum():
                raise InvalidInput(
                    f"The schedule {schedule.name!r} has other labels, and may be another user's. Put the user's name "
                    "in the schedule's, or unschedule that one first."
                )
            is_overdue = old.next_at is not None and old.next_at <= schedule.created_at
            has_same_times = (old.cron, old.tz) == (schedule.cron, schedule.tz)
            next_at = old.next_at if is_overdue or has_same_times else schedule.next_at
            schedule = old._replace(**{name: getattr(schedule, name) for name in _DEFINITION})._replace(next_at=next_at)
        self._store(schedule)
        return schedule

    def renew_tick(self, schedule: ScheduleRow, request: bytes) -> None:
        """Give a schedule's last run its present definition, if other code queued that run and it has not started."""
        self._lock([run_id := schedule.last_run_id or ""])
        if self._rows(
            "UPDATE runs SET signature = ?1, stamp = ?2"
            " WHERE id = ?3 AND +graph = ?4 AND +status = 'pending' AND signature != ?1 RETURNING 1",
            *(schedule.signature, schedule.stamp, run_id, schedule.graph),
        ):
            self._execute(
                "UPDATE mail SET payload = ?, checksum = ? WHERE run_id = ? AND kind = 'request'",
                *(request, mail_checksum(run_id, "", "request", request), run_id),
            )
            self._notify_workers()

    def delete_schedule(self, name: str) -> bool:
        self._lock([FLEET_LOCK])
        return bool(self._rows("DELETE FROM schedules WHERE name = ? RETURNING 1", name))

    def fire(
        self, schedule: ScheduleRow, tick: float, next_at: float | None, run: RunRow, request: bytes
    ) -> ScheduleRow | None:
        """Queue a tick's run, or count the tick as skipped. None if the schedule has changed since it was read."""
        self._lock([FLEET_LOCK])
        if self.schedule(schedule.name) != schedule:
            return None
        last = self.run(schedule.last_run_id) if schedule.last_run_id and schedule.overlap == "skip" else None
        if last and last.status in UNFINISHED:
            schedule = schedule._replace(skipped=schedule.skipped + 1)
        else:
            self.enqueue(run._replace(restored=schedule.restored), request)
            schedule = schedule._replace(last_run_id=run.id)
        self._store(schedule := schedule._replace(next_at=next_at, last_at=tick, restored=0))
        return schedule

    def _store(self, schedule: ScheduleRow) -> None:
        self._execute("DELETE FROM schedules WHERE name = ?", schedule.name)
        self._execute(f"INSERT INTO schedules VALUES ({', '.join('?' * len(schedule))})", *schedule)
