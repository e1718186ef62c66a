"""Scenario 30: the tools and instructions that a thread has recorded, across restarts with changed code."""

import pytest
from pydantic import BaseModel

from perdure import IncompatibleGraph, InvalidInput, Runtime, tool
from perdure.testing import call
from tests.harness.agents.support import results, scripted, sent_tools
from tests.support import failure


def search() -> str:
    return "found"


def pay() -> str:
    return "paid"


@pytest.fixture
def turn(workspace):
    """One run on the thread, in a new Runtime. Gives the run, the last request and the recorded tools' names."""

    def take(*tools, given="go", reply="ok", **options):
        agent, model = scripted(
            lambda request: "ok" if request.messages[-1].role == "tool" else reply, *tools, **options
        )
        with Runtime(workspace) as rt:
            run = rt.run(agent, given, thread="t")
        recorded = run.state.tools
        return run, model.requests[-1], recorded and [tool["name"] for tool in recorded]

    return take


def test_tools_are_sorted_and_duplicates_collapse(turn):
    helper, _ = scripted([], name="a helper")
    _, request, recorded = turn(search, pay, search, helper, helper)
    assert sent_tools(request) == recorded == ["a_helper", "pay", "search"]


def test_by_default_the_present_tools_are_sent_and_recorded(turn):
    turn(search, pay)
    run, request, recorded = turn(search, reply=call(pay))
    assert sent_tools(request) == recorded == ["search"]
    assert "There is no tool 'pay'" in results(run)[0].content


def test_retained_tools_are_still_listed_and_the_agent_wins_a_clash(turn):
    turn(search, pay)
    for _ in range(2):
        run, request, recorded = turn(tool(search, description="New."), reply=call(pay), retain_recorded_tools=True)
        assert sent_tools(request) == recorded == ["pay", "search"]
        assert request.tools[1].description == "New."
        assert results(run)[-1].tool_is_error and "no longer available" in results(run)[-1].content


@pytest.mark.parametrize("exact", [[], ["search"]])
def test_an_exact_set_is_for_one_run_and_is_never_merged_or_recorded(turn, exact):
    turn(pay)
    given = {"messages": "go", "exact_tools": exact}
    run, request, recorded = turn(search, pay, given=given, reply=call(pay), retain_recorded_tools=True)
    assert (sent_tools(request), recorded) == (exact, ["pay"])
    assert results(run)[0].tool_is_error
    assert sent_tools(turn(retain_recorded_tools=True)[1]) == ["pay"]


def test_no_record_differs_from_an_empty_one(turn):
    assert turn(search, given={"messages": "go", "exact_tools": [search]})[2] is None
    assert turn()[2] == []


def test_an_exact_tool_that_the_agent_lacks_is_refused(turn):
    with pytest.raises(InvalidInput, match="Did you mean 'search'"):
        turn(search, given={"messages": "go", "exact_tools": ["serch"]})


def test_a_turn_that_fails_records_nothing(turn):
    turn(pay)
    failed = failure(turn, search, reply=RuntimeError("down")).run
    assert [tool["name"] for tool in failed.state.tools] == ["pay"]


def test_recorded_tools_and_instructions_carry_over_compaction(turn):
    turn(search, pay, given="long " * 400, instructions="Old.")
    run, request, recorded = turn(
        search,
        instructions="New.",
        on_new_instructions="keep",
        retain_recorded_tools=True,
        context_tokens=300,
        compact=True,
    )
    assert run.state.summary == "ok"
    assert (sent_tools(request), recorded, request.instructions) == (["pay", "search"], ["pay", "search"], "Old.")


def test_an_approved_call_whose_tool_is_gone_gets_an_error(workspace):
    with Runtime(workspace) as rt:
        (question,) = rt.run(scripted([call(pay)], tool(pay, approval=True))[0], "go").questions
    with Runtime(workspace, [scripted([call(pay), "sorry"])[0]]) as rt:
        run = rt.answer(question.id, True)
    assert run.output == "sorry" and "no longer available" in results(run)[0].content


def test_new_instructions_reach_an_old_thread_unless_the_agent_says_otherwise(turn, caplog):
    turn(instructions="Old.")
    assert not caplog.records
    assert turn(instructions="New.", on_new_instructions="keep")[1].instructions == "Old."
    assert "on_new_instructions" in caplog.text
    refused = failure(turn, instructions="New.", on_new_instructions="refuse")
    assert isinstance(refused.__cause__, InvalidInput) and len(refused.run.state.messages) == 4
    assert turn(instructions="New.")[1].instructions == "New."
    assert turn(instructions="New.", on_new_instructions="refuse")[1].instructions == "New."


def test_instructions_are_not_frozen_until_a_turn_is_committed(turn):
    failure(turn, instructions="Old.", reply=RuntimeError("down"))
    assert turn(instructions="New.", on_new_instructions="refuse")[1].instructions == "New."


def test_another_type_of_answer_needs_a_migration(turn, workspace):
    class Rating(BaseModel):
        stars: int

    turn()
    with pytest.raises(IncompatibleGraph, match="'output'"):
        turn(output=Rating)
    agent, _ = scripted(["ok", {"stars": 1}], output=Rating, version=2)
    agent.add_migration(1, lambda state: state | {"output": None})
    with Runtime(workspace) as rt:
        assert rt.run(agent, "rate it", thread="t").output == Rating(stars=1)


def test_a_waiting_run_goes_on_when_its_agent_gains_or_loses_an_inbox(workspace):
    script, gated = [call(pay), call(pay), "done"], tool(pay, approval=True)
    with Runtime(workspace) as rt:
        run = rt.run(scripted(script, gated)[0], "go")
    for inbox in ("note", None):
        with Runtime(workspace, [scripted(script, gated, inbox=inbox)[0]]) as rt:
            run = rt.answer(run.questions[0].id, True)
    assert run.output == "done"
