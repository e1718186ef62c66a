"""Notices that have yet to be delivered. `triggers.py` adds each in the commit that it tells of."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from .transitions import Transitions

NoticeKind: TypeAlias = Literal["asked", "expired", "failed"]

_ADD = "INSERT INTO notices (run_id, address, question_id, kind, at, due) SELECT"
_RECENT_SECONDS = 86_400


class NoticeRow(NamedTuple):
    n: int
    run_id: str
    question_id: str | None
    kind: NoticeKind
    at: float
    tries: int
    owner: str | None  # who is delivering it


class Outbox(Transitions):
    def is_subscribed(self) -> bool:
        return self._rows("SELECT caught_up FROM subscription") == [(1,)]

    def subscribe(self) -> None:
        """From now on, keep notices until they are delivered. `add_earlier_notices` follows, in its own transaction."""
        self._execute("INSERT INTO subscription VALUES (1, 0) ON CONFLICT DO NOTHING")

    def add_earlier_notices(self, now: float) -> None:
        """Once: for the questions that are open, and for the runs that failed within a day."""
        for table in ("questions", "runs"):
            self._wait_for_writers(table)  # which may have begun before the subscription
        if self._rows("UPDATE subscription SET caught_up = 1 WHERE caught_up = 0 RETURNING 1"):
            self._execute("DELETE FROM notices WHERE owner IS NULL")
            questions = "FROM questions WHERE status = 'open'"
            self._execute(f"{_ADD} run_id, address, id, 'asked', created_at, 0 {questions} ORDER BY n")
            self._execute(
                f"{_ADD} run_id, address, id, 'expired', expires_at, expires_at {questions} AND expires_at IS NOT NULL"
            )
            self._execute(
                f"{_ADD} id, '', NULL, 'failed', updated_at, 0 FROM runs"
                " WHERE status = 'failed' AND parent_id IS NULL AND updated_at > ? ORDER BY n",
                float(now - _RECENT_SECONDS),
            )

    def due_notices(self, now: float, real_now: float, limit: int) -> list[NoticeRow]:
        """Those that nobody alive is delivering. Deadlines go by the Runtime's clock, and retries by the real one."""
        owners = self._rows("SELECT DISTINCT owner FROM notices WHERE owner IS NOT NULL")
        dead = [owner for (owner,) in owners if not self.is_alive(owner)]
        rows = self._rows(
            f"SELECT {', '.join(NoticeRow._fields)} FROM notices WHERE due <= ? AND retry_at <= ?"
            f" AND coalesce(owner, '') IN ({', '.join('?' * (len(dead) + 1))}) ORDER BY due, n LIMIT ?",
            *(float(now), float(real_now), "", *dead, limit),
        )
        return [NoticeRow._make(row) for row in rows]

    def claim_notices(self, owner: str, notices: Sequence[NoticeRow]) -> list[NoticeRow]:
        """Take those that are still as they were read."""
        take = "UPDATE notices SET owner = ? WHERE n = ? AND run_id = ? AND kind = ? AND tries = ?"
        take += " AND coalesce(owner, '') = ? RETURNING 1"
        return [
            notice._replace(owner=owner)
            for notice in sorted(notices)
            if self._rows(take, owner, notice.n, notice.run_id, notice.kind, notice.tries, notice.owner or "")
        ]

    def settle_notice(self, notice: NoticeRow, retry_at: float | None) -> None:
        """Forget a notice that was delivered, or give it back for another try."""
        ours = "WHERE n = ? AND run_id = ? AND owner = ?", notice.n, notice.run_id, notice.owner
        if retry_at is None:
            self._execute(f"DELETE FROM notices {ours[0]}", *ours[1:])
        else:
            self._execute(
                f"UPDATE notices SET owner = NULL, tries = tries + 1, retry_at = ? {ours[0]}", retry_at, *ours[1:]
            )
