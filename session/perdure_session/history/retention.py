"""Deletes old rows, when asked to. Foreign keys and triggers remove what depends on them."""

from datetime import datetime, timedelta

from perdure_checkpoint.errors import InvalidInput

from ..database import Store, anonymous_names, keep_spending, require_count, stamp, update_sums, word_index
from .records import RetentionReport
from .sessions import number_of

Cutoff = datetime | timedelta

_OF_A_FINISHED_RUN = """NOT EXISTS (
    SELECT 1 FROM agent_runs WHERE id = run_id AND +status IN ('pending', 'running', 'awaiting_user', 'paused')
    UNION ALL SELECT 1 FROM workflow_runs WHERE id = run_id AND +status IN ('pending', 'running')
    UNION ALL SELECT 1 FROM teams WHERE id = run_id AND status = 'active'
)"""
_OF_AN_ENDED_SESSION = "(SELECT status FROM sessions WHERE number = session) != 'running'"


class Retention(Store):
    def prune_sessions_before(self, cutoff: Cutoff) -> int:
        """Delete the sessions that ended before a time or an age, with their messages and tool calls.

        What those with labels spent stays in `cost_by`, since someone may yet be billed for it.
        """
        rows, moment = "sessions WHERE +status != 'running' AND ended_at < ?", self._moment(cutoff)
        with self._write() as con:
            labelled = [id for (id,) in con.execute(f"SELECT id FROM {rows} AND labels IS NOT NULL", (stamp(moment),))]
            if labelled:
                keep_spending(con, labelled, {}, (), anonymous_names(con, labelled))
            count = self._prune(rows, moment)
            update_sums(con)  # now, since until then the sessions' ids stay in the database
            return count

    def prune_tool_calls_before(self, cutoff: Cutoff) -> int:
        """Delete the tool calls made before a time or an age, except those of running sessions."""
        return self._prune(f"tool_calls WHERE created_at < ? AND {_OF_AN_ENDED_SESSION}", cutoff)

    def prune_run_events_before(self, cutoff: Cutoff) -> int:
        """Delete the events from before a time or an age, except those of unfinished runs and active teams."""
        return self._prune(f"run_events WHERE timestamp < ? AND {_OF_A_FINISHED_RUN}", cutoff)

    def prune_run_telemetry_before(self, cutoff: Cutoff) -> int:
        """Delete the telemetry last updated before a time or an age, except that of unfinished runs."""
        return self._prune(f"run_telemetry WHERE updated_at < ? AND {_OF_A_FINISHED_RUN}", cutoff)

    def apply_retention(self, older_than: Cutoff) -> RetentionReport:
        """All four prunes, in one transaction."""
        cutoff = self._moment(older_than)
        with self._write():
            return RetentionReport(
                sessions=self.prune_sessions_before(cutoff),
                tool_calls=self.prune_tool_calls_before(cutoff),
                run_events=self.prune_run_events_before(cutoff),
                run_telemetry=self.prune_run_telemetry_before(cutoff),
            )

    def trim_session_messages(self, id: str, keep_last: int) -> int:
        """Delete all but a session's last messages. Their tool calls stay, with no `message_id`."""
        with self._write() as con, word_index(con).deleting():
            older = "SELECT id FROM messages WHERE session = ? ORDER BY id DESC LIMIT -1 OFFSET ?"
            values = (number_of(con, id), require_count(keep_last, "keep_last"))
            con.execute(f"DELETE FROM messages WHERE id IN ({older})", values)
            return con.changes()

    def _prune(self, rows: str, cutoff: Cutoff) -> int:
        with self._write() as con, word_index(con).deleting():
            con.execute(f"DELETE FROM {rows}", (stamp(self._moment(cutoff)),))
            return con.changes()

    def _moment(self, cutoff: Cutoff) -> datetime:
        if not isinstance(cutoff, timedelta):
            return cutoff
        if cutoff < timedelta(0):
            raise InvalidInput(f"An age of {cutoff} lies in the future, and would delete everything. Drop the sign.")
        return self._clock() - cutoff
