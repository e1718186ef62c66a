"""A team's tasks. Each change of state holds the write lock from its first read, so a race has one winner."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, TypedDict, Unpack

from perdure_checkpoint.errors import InvalidInput

from ..database import TEXTS, Listed, Sql, Table, require_fields
from .outcomes import (
    AlreadyClaimed,
    Blocked,
    Claimed,
    ClaimOutcome,
    Completed,
    CompletionOutcome,
    GateFailed,
    NotClaimed,
    UnknownTask,
)
from .records import AgentTeamTask, GateStatus, TaskStatus
from .teams import Teams, require_member, require_team

TASKS = Table("team_tasks", AgentTeamTask, "task", as_json=("depends_on", "evidence"))

_IN_ORDER = "ORDER BY order_index, created_at, number"
_NO_CLAIM = {"claimed_by_member_id": None, "claim_token": None}
_FRESH_GATE = {"gate_status": "pending", "gate_reason": None}


class TaskFields(TypedDict, total=False):
    team_id: str
    title: str
    objective: str | None
    status: TaskStatus
    owner_member_id: str | None
    depends_on: Sequence[str]
    gate_status: GateStatus
    gate_reason: str | None
    evidence: Sequence[str]
    source_run_id: str | None
    order_index: int
    created_at: datetime
    updated_at: datetime


class Tasks(Teams):
    def upsert_agent_team_task(self, id: str, **fields: Unpack[TaskFields]) -> AgentTeamTask:
        """Create a task, which needs a `team_id` and a `title`, or change the given fields.

        A change of status drops the claim. Dependencies may name tasks that come later, but may not form a cycle.
        """
        require_fields(fields, TaskFields)
        with self._write() as con:
            old = TASKS.get(con, id)
            require_team(con, old, fields)
            if old and fields.get("status", old.status) != old.status:
                task = TASKS.upsert(con, id, old, {**fields, **_NO_CLAIM}, self._clock(), owner=None)
            elif old is None and (caller := self._ownership.caller(con)):
                task = TASKS.upsert(con, id, old, fields, self._clock(), created_by_run=caller.run_id)
            else:
                task = TASKS.upsert(con, id, old, fields, self._clock())
            if "depends_on" in fields and _needs_itself(con, task):
                raise InvalidInput(
                    f"Task {id!r} cannot depend on {task.depends_on}: that forms a cycle. Remove one of its links."
                )
            return task

    def get_agent_team_task(self, id: str) -> AgentTeamTask | None:
        """The task, or None."""
        with self._read() as con:
            return TASKS.get(con, id)

    def list_agent_team_tasks(self, team_id: str) -> list[AgentTeamTask]:
        """A team's tasks, by `order_index` and then oldest first."""
        with self._read() as con:
            return TASKS.select(con, f"WHERE team_id = ? {_IN_ORDER}", (team_id,))

    def claim_agent_team_task(self, team_id: str, task_id: str, member_id: str, token: str) -> ClaimOutcome:
        """Take a task for a member, for as long as this run or process lasts. Completing it needs the same `token`."""
        with self._write() as con:
            if (task := _team_task(con, team_id, task_id)) is None:
                return UnknownTask()
            if unmet := _unmet(con, task):
                return Blocked(unmet)
            if task.status == "done" or (task.status == "in_progress" and not self._is_repeat(con, task, member_id)):
                return AlreadyClaimed()
            claim = {"status": "in_progress", "claimed_by_member_id": member_id, "claim_token": token}
            return Claimed(self._change_task(con, task, claim, owner=self._owner(con)))

    def complete_agent_team_task(
        self,
        team_id: str,
        task_id: str,
        member_id: str,
        token: str,
        evidence: Iterable[str] = (),
        require_evidence: bool = False,
    ) -> CompletionOutcome:
        """Finish a claimed task, if it passes its gates. The evidence is kept whether it does or not."""
        evidence = evidence if isinstance(evidence, str) else list(evidence)
        if isinstance(evidence, str) or not all(isinstance(item, str) for item in evidence):
            raise InvalidInput(f"evidence must be a list of strings, such as ['tests pass'], not {evidence!r}.")
        with self._write() as con:
            if (task := _team_task(con, team_id, task_id)) is None:
                return UnknownTask()
            if (task.status, task.claimed_by_member_id, task.claim_token) != ("in_progress", member_id, token):
                return NotClaimed()
            gathered = [item for item in dict.fromkeys([*task.evidence, *evidence]) if item.strip()]
            reasons = [f"dependency {unmet!r} is not done" for unmet in _unmet(con, task)]
            if task.owner_member_id not in (None, member_id):
                reasons.append(f"the task's owner is {task.owner_member_id!r}, not {member_id!r}")
            if require_evidence and not gathered:
                reasons.append("evidence is required")
            if reasons:
                failure = {"evidence": gathered, "gate_status": "failed", "gate_reason": "; ".join(reasons)}
                self._change_task(con, task, failure)
                return GateFailed(reasons)
            success = {"evidence": gathered, "gate_status": "passed", "gate_reason": None, "status": "done"}
            return Completed(self._change_task(con, task, success, owner=None))

    def release_agent_team_task(self, team_id: str, task_id: str) -> AgentTeamTask:
        """Return an in-progress task to `todo`, with no claim and a fresh gate. Any other is left as it is."""
        with self._write() as con:
            if (task := _team_task(con, team_id, task_id)) is None:
                raise TASKS.not_found(task_id, f"team {team_id!r}")
            return self._release(con, task) if task.status == "in_progress" else task

    def shutdown_agent_team_member(self, team_id: str, member_id: str) -> list[str]:
        """Stop a member and release its tasks, whose ids are returned."""
        with self._write() as con:
            self._move_member(con, require_member(con, team_id, member_id), "stopped", None)
            return [self._release(con, task).id for task in claims_of(con, team_id, member_id)]

    def _is_repeat(self, con: Sql, task: AgentTeamTask, member_id: str) -> bool:
        """Whether an earlier try of the calling step or node made this claim, and so may never have learnt of it."""
        if task.claimed_by_member_id != member_id or not (caller := self._ownership.caller(con)):
            return False
        return caller.repeats(con.execute("SELECT owner FROM team_tasks WHERE id = ?", (task.id,)).get)

    def _release(self, con: Sql, task: AgentTeamTask) -> AgentTeamTask:
        return self._change_task(con, task, {"status": "todo", **_NO_CLAIM, **_FRESH_GATE}, owner=None)

    def _change_task(
        self, con: Sql, task: AgentTeamTask, changes: dict[str, Any], **hidden: str | None
    ) -> AgentTeamTask:
        return TASKS.update(con, task, changes | {"updated_at": self._clock()}, **hidden)


def claims_of(con: Sql, team_id: str, member_id: str) -> list[AgentTeamTask]:
    claimed = "status = 'in_progress' AND claimed_by_member_id = ? AND +team_id = ?"
    return TASKS.select(con, f"WHERE {claimed} {_IN_ORDER}", (member_id, team_id))


def _team_task(con: Sql, team_id: str, task_id: str) -> AgentTeamTask | None:
    task = TASKS.get(con, task_id)
    return task if task and task.team_id == team_id else None


def _needs_itself(con: Sql, task: AgentTeamTask) -> bool:
    needed, newest = set(task.depends_on), set(task.depends_on)
    while newest and task.id not in needed:
        query = f"SELECT depends_on FROM team_tasks WHERE id IN {TEXTS} AND +team_id = ?"
        rows = con.execute(query, (Listed(newest), task.team_id))
        newest = {id for (depends_on,) in rows for id in json.loads(depends_on)} - needed
        needed |= newest
    return task.id in needed


def _unmet(con: Sql, task: AgentTeamTask) -> list[str]:
    done = "SELECT 1 FROM team_tasks WHERE id = ? AND team_id = ? AND status = 'done'"
    return [id for id in dict.fromkeys(task.depends_on) if not con.execute(done, (id, task.team_id)).get]
