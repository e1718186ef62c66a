"""Teams and their members."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict, Unpack

from perdure_checkpoint.errors import InvalidInput

from ..database import DEFAULT_PAGE, Sql, Store, Table, require_choice, require_fields
from .records import AgentTeam, AgentTeamMember, AgentTeamPage, AgentTeamTask, MemberStatus, TeamStatus

TEAMS = Table("teams", AgentTeam, "team")
MEMBERS = Table("team_members", AgentTeamMember, "team member")


class TeamFields(TypedDict, total=False):
    parent_thread_id: str | None
    lead_agent_id: str
    status: TeamStatus
    summary: str | None
    created_at: datetime
    updated_at: datetime
    closed_at: datetime | None


class MemberFields(TypedDict, total=False):
    team_id: str
    name: str
    agent_id: str | None
    member_status: MemberStatus
    current_task_id: str | None
    worker_thread_id: str | None
    run_id: str | None
    created_at: datetime
    updated_at: datetime


def require_team(con: Sql, old: AgentTeamMember | AgentTeamTask | None, fields: Mapping[str, Any]) -> None:
    """A member or task joins a team that exists, and stays there."""
    if "team_id" not in fields:
        return
    if old is None:
        TEAMS.require(con, fields["team_id"])
    elif old.team_id != fields["team_id"]:
        raise InvalidInput(f"{old.id!r} belongs to team {old.team_id!r}, and ids span all teams. Choose another id.")


def require_member(con: Sql, team_id: str, member_id: str) -> AgentTeamMember:
    member = MEMBERS.get(con, member_id)
    if member is None or member.team_id != team_id:
        raise MEMBERS.not_found(member_id, f"team {team_id!r}")
    return member


class Teams(Store):
    def upsert_agent_team(self, id: str, **fields: Unpack[TeamFields]) -> AgentTeam:
        """Create a team, which needs a `lead_agent_id`, or change the given fields."""
        require_fields(fields, TeamFields)
        with self._write() as con:
            return TEAMS.upsert(con, id, TEAMS.get(con, id), fields, self._clock())

    def get_agent_team(self, id: str) -> AgentTeam | None:
        """The team, or None."""
        with self._read() as con:
            return TEAMS.get(con, id)

    def list_agent_teams(
        self,
        *,
        limit: int = DEFAULT_PAGE,
        offset: int = 0,
        status: TeamStatus | None = None,
        parent_thread_id: str | None = None,
    ) -> AgentTeamPage:
        """Teams, latest update first, and 500 at most."""
        require_choice(status, TeamStatus, "status")
        with self._read() as con:
            teams, total = TEAMS.page(con, limit, offset, status=status, parent_thread_id=parent_thread_id)
            return AgentTeamPage(teams=teams, total=total)

    def upsert_agent_team_member(self, id: str, **fields: Unpack[MemberFields]) -> AgentTeamMember:
        """Create a member, which needs a `team_id` and a `name`, or change the given fields."""
        require_fields(fields, MemberFields)
        with self._write() as con:
            old = MEMBERS.get(con, id)
            require_team(con, old, fields)
            team_id, name = old.team_id if old else fields.get("team_id"), fields.get("name")
            if MEMBERS.select(con, "WHERE team_id = ? AND name = ? AND id != ?", (team_id, name, id)):
                raise InvalidInput(f"Team {team_id!r} already has a member named {name!r}. Choose another name.")
            return MEMBERS.upsert(con, id, old, fields, self._clock())

    def get_agent_team_member(self, id: str) -> AgentTeamMember | None:
        """The member, or None."""
        with self._read() as con:
            return MEMBERS.get(con, id)

    def list_agent_team_members(self, team_id: str) -> list[AgentTeamMember]:
        """A team's members, oldest first."""
        with self._read() as con:
            return MEMBERS.select(con, "WHERE team_id = ? ORDER BY created_at, number", (team_id,))

    def mark_agent_team_member_running(
        self,
        team_id: str,
        member_id: str,
        task_id: str,
        *,
        worker_thread_id: str | None = None,
        run_id: str | None = None,
    ) -> AgentTeamMember:
        """Make a member `active` on a task, and note where it runs."""
        given = {"worker_thread_id": worker_thread_id, "run_id": run_id}
        where = {name: value for name, value in given.items() if value is not None}
        with self._write() as con:
            return self._move_member(con, require_member(con, team_id, member_id), "active", task_id, **where)

    def mark_agent_team_member_idle(self, team_id: str, member_id: str) -> AgentTeamMember:
        """Make a member `idle`, with no current task."""
        with self._write() as con:
            return self._move_member(con, require_member(con, team_id, member_id), "idle", None)

    def _move_member(
        self, con: Sql, member: AgentTeamMember, status: MemberStatus, task_id: str | None, **more: str
    ) -> AgentTeamMember:
        changes = {"member_status": status, "current_task_id": task_id, "updated_at": self._clock(), **more}
        return MEMBERS.update(con, member, changes)
