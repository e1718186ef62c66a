"""Sessions, from start to end."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import Labels, checked_labels

from ..database import Listed, Sql, Store, Table, require_choice, stamp
from ..errors import SessionNotFound
from .records import Session

SESSIONS = Table("sessions", Session, "session", missing=SessionNotFound)

EndStatus = Literal["completed", "failed", "interrupted"]

_ANCESTORS = """
WITH RECURSIVE line (id) AS (
    SELECT parent_session_id FROM sessions WHERE id = ?1
    UNION SELECT parent_session_id FROM sessions JOIN line USING (id)
)
SELECT 1 FROM line WHERE id = ?2
"""
_EARLIER = """
WHERE (thread_id, session_key) = (SELECT thread_id, session_key FROM sessions WHERE id = ?1)
    AND (started_at, number) < (SELECT started_at, number FROM sessions WHERE id = ?1)
ORDER BY started_at, number
"""


def number_of(con: Sql, session_id: str) -> int:
    """The small key by which other tables know a session."""
    number: int | None = con.execute("SELECT number FROM sessions WHERE id = ?", (session_id,)).get
    if number is None:
        raise SESSIONS.not_found(session_id)
    return number


def by_number(con: Sql, numbers: Iterable[int]) -> list[Session]:
    """The sessions with these numbers, in the same order."""
    wanted = "(SELECT key AS place, CAST(value AS BIGINT) AS number FROM json_each(?)) AS wanted"
    return SESSIONS.select(con, f"JOIN {wanted} USING (number) ORDER BY place", [Listed(numbers)])


def descends_from(con: Sql, session_id: str | None, ancestor: str) -> bool:
    """Whether a session is `ancestor` itself or lies below it."""
    return session_id == ancestor or bool(con.execute(_ANCESTORS, (session_id, ancestor)).get)


def earlier_sessions(con: Sql, session_id: str) -> list[Session]:
    """The sessions before this one that have its thread and key, oldest first."""
    return SESSIONS.select(con, _EARLIER, (session_id,))


def add_session(con: Sql, session: Session, owner: str | None) -> None:
    if con.execute("SELECT 1 FROM sessions WHERE id = ?", (session.id,)).get:
        raise InvalidInput(f"Session {session.id!r} already exists. Choose another id.")
    if session.parent_session_id is not None:
        number_of(con, session.parent_session_id)
    SESSIONS.insert(con, session, owner=owner)


class Sessions(Store):
    def record_session_start(
        self,
        id: str,
        agent_definition_id: str,
        agent_definition_name: str,
        session_key: str,
        *,
        parent_session_id: str | None = None,
        thread_id: str | None = None,
        source_channel: str | None = None,
        model: str | None = None,
        transcript_path: str | None = None,
        started_at: datetime | None = None,
        labels: Labels | None = None,
        owned: bool = True,
    ) -> Session:
        """Start a session that belongs to this process. One that is not `owned` is never taken for an orphan."""
        session = SESSIONS.build(
            {
                "id": id,
                "agent_definition_id": agent_definition_id,
                "agent_definition_name": agent_definition_name,
                "session_key": session_key,
                "parent_session_id": parent_session_id,
                "thread_id": thread_id,
                "source_channel": source_channel,
                "status": "running",
                "model": model,
                "cost_usd": 0.0,
                "transcript_path": transcript_path,
                "started_at": started_at or self._clock(),
                "labels": {} if labels is None else checked_labels(labels),
            }
        )
        with self._write(one_statement=True) as con:
            add_session(con, session, self._owner(con, owned))
        return session

    def record_session_totals(
        self,
        id: str,
        *,
        turn_count: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_input_tokens: int | None = None,
        cost_usd: float | None = None,
        model: str | None = None,
    ) -> Session:
        """Overwrite the totals that are given. Tokens given without a cost make the cost unknown."""
        totals = _totals(turn_count, input_tokens, output_tokens, cached_input_tokens, cost_usd)
        return self._change_session(id, totals if model is None else totals | {"model": model})

    def record_session_end(
        self,
        id: str,
        status: EndStatus = "completed",
        *,
        turn_count: int | None = None,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_input_tokens: int | None = None,
        cost_usd: float | None = None,
        ended_at: datetime | None = None,
    ) -> Session:
        """End a session, and overwrite the totals that are given. Tokens without a cost make the cost unknown."""
        require_choice(status, EndStatus, "status for an ended session")
        totals = _totals(turn_count, input_tokens, output_tokens, cached_input_tokens, cost_usd)
        return self._change_session(id, totals | {"status": status, "ended_at": ended_at or self._clock()})

    def reopen_session(self, id: str, *, owned: bool = True) -> Session:
        """Make a session `running`, with its totals kept. It passes to this process or, if not `owned`, to none."""
        with self._write(one_statement=True) as con:
            changes = {"status": "running", "ended_at": None}
            return SESSIONS.update(con, SESSIONS.require(con, id), changes, owner=self._owner(con, owned))

    def get_session(self, id: str) -> Session:
        """The session, or `SessionNotFound`."""
        with self._read() as con:
            return SESSIONS.require(con, id)

    def list_children(self, id: str) -> list[Session]:
        """The sessions directly below this one, oldest first."""
        with self._read() as con:
            return SESSIONS.select(con, "WHERE parent_session_id = ? ORDER BY started_at, number", (id,))

    def mark_interrupted(self) -> int:
        """End the running sessions of processes that have died, and count them."""
        with self._recovering() as con:
            return len(self._interrupt_sessions(con))

    def _interrupt_sessions(self, con: Sql) -> list[str]:
        ids = self._ownership.orphans(con, "sessions")
        now = stamp(self._clock())
        con.executemany(
            "UPDATE sessions SET status = 'interrupted', ended_at = ? WHERE id = ?", [(now, i) for i in ids]
        )
        return ids

    def _change_session(self, id: str, changes: dict[str, Any]) -> Session:
        with self._write(one_statement=True) as con:
            return SESSIONS.update(con, SESSIONS.require(con, id), changes)


def _totals(
    turns: int | None, input: int | None, output: int | None, cached: int | None, cost: float | None
) -> dict[str, Any]:
    counts = {"turn_count": turns, "input_tokens": input, "output_tokens": output, "cached_input_tokens": cached}
    totals: dict[str, Any] = {name: count for name, count in counts.items() if count is not None}
    if cost is not None or input or output or cached:
        totals["cost_usd"] = cost
    return totals
