import runpy
from pathlib import Path

import pytest

from perdure_session import History

EXAMPLES = Path(__file__).parents[3] / "examples"

PRINTED = {
    "agent_as_tool": ["billing asks: Allow issue_refund(order='A1', cents=1200)?", "1200 cents refunded on A1."],
    "coding_agent": ["edit_file: done", 'Mended: print("Hello")'],
    "handoff": ["billing: Which invoice?", "billing: I have voided", "triage: We open at nine."],
    "parallel_agents": ["To look into: the lid was broken; a broken spout", "4 child runs"],
    "message_to_agent": ["user: In the afternoon, please.\nassistant: Take the 14:40."],
    "team": ["[done] Write the post: done from 2 inputs", "[done] List the rivals: done from 0 inputs"],
    "middleware": ["Unsubscribe [hidden] please (2", "Unsubscribe [hidden] please (0 tokens)"],
}


@pytest.mark.parametrize("name", PRINTED)
def test_the_example_runs(name, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert [text for text in PRINTED[name] if text not in printed] == [], printed


@pytest.mark.parametrize("release", ["0", "board.recover_orphans().total"])
def test_the_team_finishes_after_a_kill_and_does_no_task_twice(app, workspace, release):
    source = f"""
        sys.path.insert(0, {str(EXAMPLES)!r})
        import team
        from team import History, graph

        class Dies(Middleware):
            async def model(self, request, proceed, ctx):
                if request.messages[0].content.startswith("Write"):
                    die_once()
                effect(request.messages[0].content.splitlines()[0])
                return await proceed(request)

        team.MEMBERS |= {{name: Agent(name, team.ScriptedModel(team.do), middleware=[Dies()]) for name in team.MEMBERS}}
        board = History("workspace")
    """
    run = app(source, runtime="Runtime('workspace', [graph], deps=board)")
    run.killed("[team.plan(board), rt.run(graph, {'team': 'launch'})]")
    assert run(f"[{release}, rt.recover()[0].status]")[1] == "completed"
    assert sorted(run.effects) == ["Collect our prices", "List the rivals", "Write the post"]
    with History(workspace) as board:
        assert [task.status for task in board.list_agent_team_tasks("launch")] == ["done"] * 3
