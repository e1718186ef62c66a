"""Who owns the ledger's work, who settles it, and which tasks go with a run."""

import asyncio
import contextvars

import pytest

from perdure import START, AsyncRuntime, Graph, Runtime
from perdure.runtime.recorder import recorder
from perdure_session import Blocked, History
from tests.support import State, chain, eventually, failure

from .history_support import on_both, place

pytestmark = on_both

SOURCE = """
from perdure_session import History
from tests.support import chain

def claim(token):
    with History(PLACE) as board:
        claimed = bool(board.claim_agent_team_task("team", "refund", "clerk", token))
    if os.path.exists("dies"):
        die_once()
    return claimed

def pay(token):
    effect("paid")
    with History(PLACE) as board:
        assert board.complete_agent_team_task("team", "refund", "clerk", token)

def work(state, ctx):
    if ctx.step("claim", claim, ctx.run_id, idempotent=True) and ctx.ask("Pay?", bool):
        ctx.step("pay", pay, ctx.run_id)

graph = chain(work)
"""


@pytest.fixture
def board(rt):
    rt.history.upsert_agent_team("team", lead_agent_id="lead")
    rt.history.upsert_agent_team_member("clerk", team_id="team", name="clerk")
    rt.history.upsert_agent_team_task("refund", team_id="team", title="Refund")
    yield rt.history
    rt.history.release_agent_team_task("team", "refund")  # or this process would keep a lease


@pytest.fixture
def shop(app, workspace, board):
    return app(f"PLACE = {str(place(workspace))!r}\n{SOURCE}")


def claim(board, member="clerk"):
    return bool(board.claim_agent_team_task("team", "refund", member, "token"))


def status(board):
    return board.get_agent_team_task("refund").status


def test_a_claim_outlasts_the_process_of_a_waiting_run(shop, board):
    assert shop("rt.run(graph, {}).status") == "waiting"
    assert shop("[rt.recover(), rt.run(graph, {}).status][1]") == "completed"
    assert shop("[rt.answer(question.id, True).status for question in rt.questions()]") == ["completed"]
    assert (shop.effects, status(board)) == (["paid"], "done")


def test_a_step_that_crashed_after_its_claim_gets_it_again(shop, board, tmp_path):
    (tmp_path / "dies").touch()
    shop.killed("rt.run(graph, {})")
    assert board.recover_orphans().total == 0
    assert shop("[run.status for run in rt.recover()]") == ["waiting"]


def test_no_other_part_of_the_run_gets_its_claim(rt, board):
    def node(state, ctx):
        got = [ctx.step("claim", lambda: [claim(board), claim(board)])]
        ctx.ask("Go on?", bool)
        return {"value": [*got, ctx.step("claim", lambda: claim(board)), claim(board)]}

    rt.run(chain(node), {})
    assert rt.answer(rt.questions()[0].id, True).state.value == [[True, False], False, False]


@pytest.mark.parametrize("ending", ["completed", "cancelled", "undone", "followed", "deleted"])
def test_a_tree_holds_its_work_until_its_root_can_no_longer_go_on(rt, board, workspace, ending):
    def begin(state):
        claim(board)
        board.upsert_agent_run("helper", kind="subagent")
        board.record_session_start("talk", "agent", "Agent", "key")

    child, broken = chain(begin, name="child"), [True]

    def parent(state, ctx):
        ctx.run(child, {})
        assert not broken

    graph = chain(parent)
    run = failure(rt.run, graph, {}, thread="t").run
    assert board.recover_orphans().total == 0
    broken.clear()
    {
        "completed": lambda: rt.resume(run.id),
        "cancelled": lambda: rt.cancel(run.id),
        "undone": lambda: rt.cancel(run.id, undo=True),
        "followed": lambda: rt.run(chain(lambda state: None), {}, thread="t"),
        "deleted": lambda: rt.delete_thread("t"),
    }[ending]()
    report = board.recover_orphans()
    assert (report.tasks, report.agent_runs, report.sessions) == (["refund"], ["helper"], ["talk"])


def test_a_run_that_undid_itself_holds_nothing(rt, board):
    def node(state, ctx):
        ctx.step("claim", lambda: claim(board))
        raise ValueError

    graph = Graph("undoes", State, on_failure="undo")
    graph.add_node("node", node)
    graph.add_edge(START, "node")
    assert failure(rt.run, graph, {}).run.status == "failed"
    assert board.recover_orphans().tasks == ["refund"]


def test_a_history_that_cannot_see_a_run_leaves_its_claim(workspace):
    with History(place(workspace)) as board:
        board.upsert_agent_team("team", lead_agent_id="lead")
        board.upsert_agent_team_task("refund", team_id="team", title="Refund")
        with Runtime(workspace) as rt:
            rt.run(chain(lambda state: {"value": claim(board)}), {})
        assert board.recover_orphans().total == 0
        with Runtime(workspace) as rt:
            rt.recover()
        assert status(board) == "todo"


def test_code_that_outlives_its_node_claims_for_the_process(rt, board):
    contexts = []
    rt.run(chain(lambda state: contexts.append(contextvars.copy_context())), {})
    assert contexts[0].run(claim, board)
    assert board.recover_orphans().total == 0


def test_a_worker_releases_the_claim_of_a_process_that_dies(shop, board, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "BATCH_SECONDS", 0.01)
    monkeypatch.setattr(recorder, "_IDLE_SECONDS", 0.05)
    (tmp_path / "dies").touch()
    claimant = shop.start("[until('go'), claim('token')]")

    async def main():
        async with AsyncRuntime(workspace, [chain(lambda state: None)]) as worker:
            working = asyncio.create_task(worker.work())
            before = board.get_agent_team_task("refund")
            (tmp_path / "go").touch()
            await asyncio.to_thread(claimant.communicate)
            await asyncio.to_thread(eventually, lambda: status(board) == "todo")
            assert board.get_agent_team_task("refund").updated_at > before.updated_at
            working.cancel()

    asyncio.run(main())


def test_a_worker_that_stops_when_idle_releases_claims_too(shop, board):
    assert shop("rt.cancel(rt.run(graph, {}).id).status") == "cancelled"
    assert status(board) == "in_progress"
    shop("rt.work(until_idle=True)")
    assert status(board) == "todo"


def test_erasing_a_run_takes_the_tasks_that_came_from_it(rt, board, workspace):
    def plans(state):
        board.upsert_agent_team_task("made", team_id="team", title="Write to Lovelace", status="done")
        board.upsert_agent_team_task("refund", order_index=1)

    run = rt.run(chain(plans), {}, labels={"user": "ada"})
    board.upsert_agent_team_task("Lovelace", team_id="team", title="Call Lovelace", source_run_id=run.id)
    board.mark_agent_team_member_running("team", "clerk", "Lovelace")
    board.upsert_agent_team_task("refund", depends_on=["made"])
    board.upsert_agent_team_task("report", team_id="team", title="Report", depends_on=["Lovelace"])
    rt.erase(labels={"user": "ada"})
    assert {task.id for task in board.list_agent_team_tasks("team")} == {"refund", "report"}
    member = board.get_agent_team_member("clerk")
    assert (member.member_status, member.current_task_id) == ("idle", None)
    assert claim(board)
    assert board.claim_agent_team_task("team", "report", "clerk", "token") == Blocked(["(deleted)"])
    assert not [file for file in workspace.rglob("*.db*") if b"Lovelace" in file.read_bytes()]


def test_deleting_a_thread_leaves_the_tasks_that_it_put_on_a_shared_board(rt, board):
    def plans(state):
        board.upsert_agent_team_task("call", team_id="team", title="Call back")

    rt.delete_thread(rt.run(chain(plans), {}).thread)
    assert {task.id for task in board.list_agent_team_tasks("team")} == {"refund", "call"}
