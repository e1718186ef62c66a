"""Settles the work of processes that died and runs that ended, and leaves all other work alone."""

from ..database import Sql, stamp
from ..history import Sessions
from .records import AgentTeamTask, RecoveryReport
from .tasks import TASKS, Tasks, claims_of
from .teams import MEMBERS


class Recovery(Sessions, Tasks):
    def recover_orphans(self) -> RecoveryReport:
        """Interrupt the sessions and runs of owners that are gone, release their claims and idle those members."""
        with self._recovering() as con:
            claims = [TASKS.require(con, id) for id in self._ownership.orphans(con, TASKS.name)]
            report = RecoveryReport(
                sessions=self._interrupt_sessions(con),
                agent_runs=self._interrupt_runs(con, "agent_runs"),
                workflow_runs=self._interrupt_runs(con, "workflow_runs"),
                tasks=[self._release(con, task).id for task in claims],
                members=self._idle_claimants(con, claims),
            )
        self._liveness.tidy_up()
        return report

    def interrupt_orphaned_agent_runs(self) -> int:
        """Interrupt the pending and running agent runs of dead processes, and count them."""
        with self._recovering() as con:
            return len(self._interrupt_runs(con, "agent_runs"))

    def _interrupt_runs(self, con: Sql, table: str) -> list[str]:
        ids = self._ownership.orphans(con, table)
        now = stamp(self._clock())
        interrupt = f"UPDATE {table} SET status = 'interrupted', updated_at = ?1, completed_at = ?1 WHERE id = ?2"
        con.executemany(interrupt, [(now, id) for id in ids])
        return ids

    def _idle_claimants(self, con: Sql, released: list[AgentTeamTask]) -> list[str]:
        idled = []
        for team_id, member_id in dict.fromkeys((task.team_id, task.claimed_by_member_id) for task in released):
            for member in MEMBERS.select(con, "WHERE id = ? AND team_id = ?", (member_id, team_id)):
                live = [task.id for task in claims_of(con, team_id, member.id)]
                # A member may have been restarted, and be at work on another task in a living process.
                if member.member_status != "stopped" and member.current_task_id not in live:
                    idled.append(self._move_member(con, member, "idle", None).id)
        return idled
