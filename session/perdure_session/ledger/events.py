"""The numbered events of a run, and the messages of a team, which are events under its id."""

from datetime import datetime
from typing import Any

from ..database import TAKE_SEQUENCES, Store, Table, require_count, window
from .records import RunEvent
from .teams import TEAMS

EVENTS = Table("run_events", RunEvent, "event of run", key="run_id", as_json=("payload",))

_DEFAULT_EVENTS, _MOST_EVENTS = 100, 1000

_NEXT_SEQUENCE = f"{TAKE_SEQUENCES} RETURNING last"


class Events(Store):
    def append_run_event(
        self, run_id: str, event_type: str, payload: Any = None, *, timestamp: datetime | None = None
    ) -> RunEvent:
        """Add an event with the run's next sequence number. The payload is any JSON value."""
        with self._write() as con:
            sequence = con.execute(_NEXT_SEQUENCE, (run_id, 1)).get
            fields = {"run_id": run_id, "sequence": sequence, "event_type": event_type, "payload": payload}
            event = EVENTS.build(fields | {"timestamp": timestamp or self._clock()})
            EVENTS.insert(con, event)
            return event

    def list_recent_run_events(
        self, run_id: str, after_sequence: int = 0, limit: int = _DEFAULT_EVENTS
    ) -> list[RunEvent]:
        """The run's events that follow a sequence number, ascending, and 1,000 at most."""
        return self._events(run_id, after_sequence, limit, "true")

    def send_agent_team_message(self, team_id: str, sender: str, content: str, *, to: str | None = None) -> RunEvent:
        """Send a message to one member or, with no recipient, to the whole team."""
        payload = {"from": sender, "content": content} if to is None else {"from": sender, "to": to, "content": content}
        with self._write() as con:
            TEAMS.require(con, team_id)
            return self.append_run_event(team_id, "team_message", payload)

    def list_agent_team_messages(
        self, team_id: str, after_sequence: int = 0, limit: int = _DEFAULT_EVENTS, *, to: str | None = None
    ) -> list[RunEvent]:
        """A team's messages, paged as events are. With `to`, just those for that member or for everyone."""
        found: list[RunEvent] = []
        with self._read():
            # The recipient is not matched in SQL, since PostgreSQL cannot read JSON that has U+0000 anywhere in it.
            while page := self._events(team_id, after_sequence, limit, "event_type = 'team_message'"):
                found += (event for event in page if to is None or _recipient(event) in (None, to))
                if len(found) >= (most := min(limit, _MOST_EVENTS)) or len(page) < most:
                    return found[:most]
                after_sequence = page[-1].sequence
        return found

    def _events(self, run_id: str, after: int, limit: int, wanted: str) -> list[RunEvent]:
        limit, _ = window(limit, 0, _MOST_EVENTS)
        clauses = f"WHERE run_id = ? AND sequence > ? AND {wanted} ORDER BY sequence LIMIT ?"
        with self._read() as con:
            return EVENTS.select(con, clauses, (run_id, require_count(after, "after_sequence"), limit))


def _recipient(message: RunEvent) -> Any:
    return message.payload.get("to") if isinstance(message.payload, dict) else None
