"""A team of agents works through the ledger's task board. The agents know nothing of it: the graph does the wiring.

    python examples/team.py

In each round, every member claims one task whose dependencies are done, and all work at once. An answer becomes its
task's evidence, which the tasks that depend on it are given.

The models are scripted, so it needs no key. For a real one, pass model="anthropic:claude-sonnet-5-5" or the like.
"""

import tempfile
from dataclasses import dataclass

from perdure import END, START, Agent, Command, Graph, ModelRequest, Runtime, Send, SyncContext
from perdure.testing import ScriptedModel
from perdure_session import History


@dataclass
class Project:
    team: str


@dataclass
class Assignment:
    team: str
    member: str
    task: str
    token: str
    prompt: str


def do(request: ModelRequest) -> str:
    title, *inputs = request.messages[-1].content.splitlines()
    return f"{title}: done from {len(inputs)} inputs"


MEMBERS = {name: Agent(name, ScriptedModel(do), "Do the task, and report in a line.") for name in ("first", "second")}


def claim_round(board: History, team: str, token: str) -> list[Assignment]:
    """Safe to repeat: a task that was claimed with this token before a crash stays with its member."""
    tasks = {task.id: task for task in board.list_agent_team_tasks(team)}
    held = {task.claimed_by_member_id: task for task in tasks.values() if task.claim_token == token}
    assignments = []
    for member in MEMBERS:
        claims = (task for task in tasks.values() if board.claim_agent_team_task(team, task.id, member, token))
        if task := held.get(member) or next(claims, None):
            inputs = [line for other in task.depends_on for line in tasks[other].evidence]
            assignments.append(Assignment(team, member, task.id, token, "\n".join([task.title, *inputs])))
            board.mark_agent_team_member_running(team, member, task.id)
    return assignments


def hand_in(board: History, job: Assignment, answer: str) -> None:
    """Safe to repeat. It claims again first, in case the board is kept apart from the run and has released it."""
    board.claim_agent_team_task(job.team, job.task, job.member, job.token)
    board.complete_agent_team_task(job.team, job.task, job.member, job.token, [answer])
    board.mark_agent_team_member_idle(job.team, job.member)


def assign(state: Project, ctx: SyncContext) -> Command:
    assignments = ctx.step("claim", claim_round, ctx.deps, state.team, str(ctx.uuid()), idempotent=True)
    return Command(goto=[Send("work", assignment) for assignment in assignments] or END)


def work(job: Assignment, ctx: SyncContext) -> None:
    answer = ctx.run(MEMBERS[job.member], job.prompt).output
    ctx.step("hand in", hand_in, ctx.deps, job, answer, idempotent=True)


graph = Graph("team", Project)
graph.add_node("assign", assign, to=["work", END])
graph.add_node("work", work)
graph.add_edge(START, "assign")
graph.add_edge("work", "assign")


def plan(board: History) -> None:
    board.upsert_agent_team("launch", lead_agent_id="team")
    for name in MEMBERS:
        board.upsert_agent_team_member(name, team_id="launch", name=name)
    board.upsert_agent_team_task("post", team_id="launch", title="Write the post", depends_on=["prices", "rivals"])
    board.upsert_agent_team_task("prices", team_id="launch", title="Collect our prices")
    board.upsert_agent_team_task("rivals", team_id="launch", title="List the rivals")


def main(workspace: str) -> None:
    with History(workspace) as board, Runtime(workspace, deps=board) as rt:
        plan(board)
        rt.run(graph, {"team": "launch"})
        for task in board.list_agent_team_tasks("launch"):
            print(f"[{task.status}] {task.evidence[0]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
