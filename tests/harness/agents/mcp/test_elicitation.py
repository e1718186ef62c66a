"""A tool that asks for input, in both protocols and over both transports. The servers are built on the SDK."""

import pytest

from perdure import START, Graph, InvalidInput, MCPTools, Outcome, Retry, Runtime
from perdure.testing import Clock, call

from .support import clerk, lines, results

BOOKED = [("Row 7, aisle False.", False)]


@pytest.fixture(params=["stdio", "http"])
def connect(request, bank, serve):
    """Given a server's arguments, a function that makes its `MCPTools`."""

    def prepare(*arguments):
        if request.param == "stdio":
            return lambda **options: bank(protocol="newest" if "new" in arguments else "auto", **options)
        url = serve(*arguments)
        return lambda **options: MCPTools(url, **options)

    return prepare


def answered(rt, run, value, kind="ask"):
    (question,) = run.questions
    assert question.kind == kind, question.prompt
    return rt.answer(question.id, value)


@pytest.mark.parametrize("protocol", ["new", "old"])
def test_each_form_is_a_question_and_the_call_is_made_and_undone_once(rt, connect, tmp_path, protocol):
    undone = []
    options = {"retry": Retry(3, delay=0), "undo": lambda result: undone.append(result)}
    tools = connect(protocol)(per_tool={"book": options, "freeze": {"approval": True}})
    agent = clerk(tools, call("book"))
    run = rt.run(agent, "Go.")
    assert run.questions[0].prompt.endswith("asks: Which seat?") and "'book'" in run.questions[0].prompt
    with pytest.raises(InvalidInput, match="row"):
        answered(rt, run, {"row": "seven"})
    run = answered(rt, run, {"row": 7})
    assert run.questions[0].schema == {"type": "boolean"}
    assert (results(answered(rt, run, True)), lines(tmp_path / "effects")) == (BOOKED, ["booked 7"])

    run = rt.run(clerk(tools, call("book"), call("freeze"), name="undone"), "Go.")
    for answer in ({"row": 8}, True):
        run = rt.answer(next(each.id for each in run.questions if each.kind == "ask"), answer)
    assert (rt.cancel(run.id, undo=True).undone, undone) == (["book"], ["Row 8, aisle False."])


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_server_that_has_lost_its_state_is_given_the_same_answers_once_that_is_allowed(
    workspace, bank, tmp_path, idempotent
):
    with Runtime(workspace) as rt:
        run = answered(
            rt, rt.run(clerk(bank(idempotent=idempotent, protocol="newest"), call("book")), "Go."), {"row": 7}
        )
    with Runtime(workspace, [clerk(bank(idempotent=idempotent, protocol="newest"), call("book"))]) as rt:
        run = answered(rt, run, True)
        if not idempotent:
            assert lines(tmp_path / "effects") == []
            run = answered(rt, run, Outcome.retry(), "unknown_outcome")
    assert (results(run), lines(tmp_path / "effects")) == (BOOKED, ["booked 7"])


def test_an_open_call_that_a_restart_ended_is_not_made_again_on_a_guess(workspace, connect, tmp_path):
    tools, run, effects = connect("old"), None, []
    for answer, kind in [(None, ""), ({"row": 7}, "ask"), (Outcome.retry(), "unknown_outcome")]:
        with Runtime(workspace, [agent := clerk(tools(), call("hold_and_book", who="Ada"))]) as rt:
            run = answered(rt, run, answer, kind) if run else rt.run(agent, "Go.")
        effects.append(len(lines(tmp_path / "effects")))
    assert (results(run), effects) == ([("Ada has row 7.", False)], [1, 1, 2])


def test_a_tool_that_asks_midway_over_the_newest_protocol_is_called_by_handshake_from_then_on(rt, url, tmp_path):
    agent = clerk(MCPTools(url), call("hold_and_book", who="Ada"))
    run = answered(rt, rt.run(agent, "Go."), Outcome.retry(), "unknown_outcome")
    for each in (run, rt.run(agent, "Go.")):
        assert results(answered(rt, each, {"row": 7})) == [("Ada has row 7.", False)]
    assert len(lines(tmp_path / "effects")) == 3


def test_a_question_goes_to_the_call_that_asked_it(rt, connect):
    tools = connect("old")()
    ada = rt.run(clerk(tools, call("wait_for_hold"), call("hold_and_book", who="Ada")), "Go.")
    bob = rt.run(clerk(tools, call("hold_and_book", who="Bob"), name="other"), "Go.")
    assert ada.questions[0].prompt.startswith("The tool 'hold_and_book'") and "for Bob" in bob.questions[0].prompt
    assert results(answered(rt, bob, {"row": 2})) == [("Bob has row 2.", False)]
    assert results(answered(rt, ada, {"row": 1})) == [("Held.", False), ("Ada has row 1.", False)]


def test_two_calls_that_ask_at_once_never_get_each_others_answer(rt, connect):
    run = rt.run(clerk(connect("old")(), *(call("hold_and_book", who=who) for who in ("Ada", "Bob"))), "Go.")
    rows = {"Ada": 1, "Bob": 2}
    assert run.questions
    for question in run.questions:
        run = rt.answer(question.id, {"row": rows[question.prompt[-4:-1]]})
    for (who, row), (text, failed) in zip(rows.items(), results(run), strict=True):
        assert "cannot tell which call" in text if failed else text == f"{who} has row {row}."


def test_a_question_that_nobody_answers_in_time_is_declined(workspace, bank):
    with Runtime(workspace, clock=(clock := Clock())) as rt:
        run = rt.run(clerk(bank(approval_timeout=60), call("hold_and_book", who="Ada")), "Go.")
        clock.advance(61)
        assert results(rt.resume(run.id)) == [("Ada: decline.", False)]


def test_a_page_that_must_be_opened_first_is_a_question_with_its_whole_address(rt, bank, tmp_path):
    agent = clerk(bank(), call("statement"))
    ((told, failed),) = results(answered(rt, rt.run(agent, "Go."), False))
    assert failed and "declined" in told
    run = rt.run(agent, "Go.")
    assert run.questions[0].schema["description"] == "https://bank.test/connect?token=aB3dE6gH9jK2mN5pQ8sT1vW4"
    (tmp_path / "signed-in").touch()
    assert results(answered(rt, run, True)) == [("All is well.", False)]


def test_a_tool_that_is_called_from_inside_another_cannot_ask(rt, bank):
    tools = bank(only=["book"])

    async def travel():
        return await (await tools.list_tools())[0]({})

    ((told, failed),) = results(rt.run(clerk(travel, call(travel)), "Go."))
    assert failed and "asks for input" in told


NODE_APP = """
import asyncio
from typing import Any, TypedDict
class Trip(TypedDict, total=False):
    seat: Any
(book,) = asyncio.run(MCPTools("URL", only=["book"]).list_tools())
graph = Graph("trip", Trip)
graph.add_node("book", book.as_node(output="seat"))
graph.add_edge(START, "book")
"""


def test_a_tool_node_asks_too_and_another_process_can_take_the_answer(app, rt, url, tmp_path):
    source = NODE_APP.replace("URL", url)
    exec(source, here := {"Graph": Graph, "MCPTools": MCPTools, "START": START})
    first = rt.run(here["graph"], {}).questions[0].id
    second = app(source)(f"rt.answer({first!r}, dict(row=7)).questions[0].id")
    assert (rt.answer(second, True).state["seat"], lines(tmp_path / "effects")) == (BOOKED[0][0], ["booked 7"])
