import functools
import itertools
from typing import Annotated, Any

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from perdure import Approve, Deny, GraphError, InvalidInput, Runtime, Tool, tool
from perdure.testing import Clock, call
from tests.harness.agents.support import AGENT_PRELUDE, results, scripted
from tests.support import failure


def not_round(cents):
    if cents == 1000:
        raise ValueError("that is too round")
    return cents


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    def refund(order: str, cents: Annotated[int, AfterValidator(not_round)] = 100) -> str:
        paid.append((order, cents))
        return f"refunded {order}"

    return refund


def test_only_the_reviewed_arguments_run_though_the_model_would_choose_others(app):
    """Scenario 3."""
    run = app(
        AGENT_PRELUDE
        + """
@tool(approval=True)
def refund(cents: int) -> str:
    return effect(cents)

def reply(request):
    return "done" if request.messages[-1].role == "tool" else call(refund, cents=os.getpid())

graph = Agent("support", model=ScriptedModel(reply), tools=[refund])
"""
    )
    reviewed = run("rt.run(graph, 'refund').questions[0].arguments")
    assert run.effects == []
    assert run("rt.answer(rt.questions()[0].id, True).output") == "done"
    assert run.effects == [str(reviewed["cents"])]


def test_an_approval_is_used_once(rt, refund, paid):
    """Scenario 4."""
    asking = call(refund, order="A1").model_copy(update={"id": "same"})
    agent, _ = scripted([asking, "done", "sunny", asking], tool(refund, approval=True))
    (first,) = rt.run(agent, "refund A1", thread="t").questions
    rt.answer(first.id, True)
    assert rt.run(agent, "how is the weather?", thread="t").output == "sunny"
    (second,) = rt.run(agent, "refund it again", thread="t").questions
    assert second.id != first.id and paid == [("A1", 100)]


def test_three_gated_calls_are_answered_out_of_order(workspace, refund, paid):
    """Scenario 5."""
    agent, _ = scripted([[call(refund, order=order) for order in "ABC"], "done"], tool(refund, approval=True))
    with Runtime(workspace) as rt:
        ids = {question.arguments["order"]: question.id for question in rt.run(agent, "go").questions}
    assert len(set(ids.values())) == 3
    for order, answer in [("C", True), ("A", Deny("fraud")), ("B", True)]:
        with Runtime(workspace, [agent]) as rt:
            assert {question.arguments["order"]: question.id for question in rt.questions()} == ids
            run = rt.answer(ids.pop(order), answer)
    assert paid == [("C", 100), ("B", 100)]
    denied, *others = results(run)
    assert denied.tool_is_error and "fraud" in denied.content
    assert [result.content for result in others] == ["refunded B", "refunded C"]


def test_the_arguments_decide_whether_to_ask(rt, refund, paid):
    calls = [call(refund, order="A"), call(refund, order="B", cents="9000")]
    run = rt.run(scripted([calls, "done"], tool(refund, approval=lambda cents: cents > 5000))[0], "go")
    assert [question.arguments["order"] for question in run.questions] == ["B"]
    assert paid == [("A", 100)]


@pytest.mark.parametrize("before", [True, lambda cents: True])
def test_a_denial_holds_though_the_rule_has_been_relaxed(workspace, refund, paid, before):
    script = [call(refund, order="A"), "done"]
    with Runtime(workspace) as rt:
        (question,) = rt.run(scripted(script, tool(refund, approval=before))[0], "go").questions
    with Runtime(workspace, [scripted(script, refund)[0]]) as rt:
        assert "denied" in results(rt.answer(question.id, False))[0].content
    assert paid == []


def test_a_rule_that_raises_runs_nothing(rt, refund, paid):
    agent, _ = scripted([call(refund, order="A")], tool(refund, approval=lambda cents: cents / 0))
    assert isinstance(failure(rt.run, agent, "go").__cause__, ZeroDivisionError)
    assert paid == []


def test_bad_arguments_go_back_to_the_model_and_not_to_a_person(rt, refund):
    run = rt.run(scripted([call(refund), "done"], tool(refund, approval=True))[0], "go")
    assert run.output == "done" and results(run)[0].tool_is_error


def test_edited_arguments_run_and_the_model_is_told(rt, refund, paid):
    agent, model = scripted([call(refund, order="A", cents=900), "done"], tool(refund, approval=True))
    (question,) = rt.run(agent, "go").questions
    with pytest.raises(InvalidInput, match="cents"):
        rt.answer(question.id, Approve(arguments={"order": "A", "cents": "all"}))
    (result,) = results(rt.answer(question.id, Approve(arguments={"order": "A", "cents": 300})))
    assert paid == [("A", 300)]
    assert (result.content, result.tool_args) == ("refunded A", '{"order": "A", "cents": 300}')
    assert '"cents": 300' in model.requests[-1].messages[-1].content


class Sum(BaseModel):
    cents: int = 999
    currency: str = "USD"


def test_an_approver_sees_the_defaults_and_an_edit_falls_back_on_one_only_on_purpose(rt, paid):
    @tool(approval=True)
    def pay(to: str, sums: list[Sum], fee: int = 7, urgent: bool = False, note: str | None = None):
        paid.append((to, sums, fee))

    [question] = rt.run(scripted([call(pay, to="a", sums=[{"cents": 5}], fee=0), "done"], pay)[0], "go").questions
    assert question.prompt.endswith("fee=0)? It will use the defaults urgent=False, sums.0.currency='USD'.")
    with pytest.raises(InvalidInput, match=r"leaves out 'fee', 'sums\.0\.cents'"):
        rt.answer(question.id, Approve({"to": "b", "sums": [{"currency": "JPY"}]}))
    rt.answer(question.id, Approve({"to": "b", "sums": [{"cents": 5}]}, replace=True))
    assert paid == [("b", [Sum(cents=5)], 7)]


def test_edited_arguments_meet_the_tools_own_validators(rt, refund, paid):
    agent, _ = scripted([call(refund, order="A"), "done"], tool(refund, approval=True))
    [question] = rt.run(agent, "go").questions
    with pytest.raises(InvalidInput, match="too round"):
        rt.answer(question.id, Approve(arguments={"order": "A", "cents": 1000}))
    assert (paid, [still.id for still in rt.questions()]) == ([], [question.id])
    assert rt.answer(question.id, Approve(arguments={"order": "A", "cents": 999})).output == "done"
    assert paid == [("A", 999)]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: tool(inner, timeout=30),
        lambda inner: Tool(inner, timeout=30),
        lambda inner: functools.partial(inner, cents=100),
        lambda inner: functools.wraps(inner)(lambda **arguments: inner(**arguments)),
    ],
    ids=["tool", "class", "partial", "decorator"],
)
def test_wrapping_a_tool_does_not_lose_its_approval(rt, refund, paid, wrap):
    run = rt.run(scripted([call("pay", order="A"), "done"], wrap(tool(refund, name="pay", approval=True)))[0], "go")
    assert paid == []
    assert rt.answer(run.questions[0].id, True).output == "done" and paid == [("A", 100)]


FORCE = {"type": "object", "properties": {"force": {"type": "boolean", "default": True}, "depth": {"type": "integer"}}}


@pytest.mark.parametrize(
    "rule",
    [
        lambda force: force,
        lambda **arguments: arguments["force"],
        lambda depth=9: depth > 5,
        lambda depth: depth is None,
        lambda ctx, **arguments: ctx.thread == "guarded",
        functools.partial(lambda force, always: force and always, always=True),
    ],
    ids=["schema default", "keywords", "own default", "no default", "ctx and keywords", "partial"],
)
def test_a_rule_sees_what_the_model_left_out(rt, paid, rule):
    wipe = Tool.from_schema(paid.append, name="wipe", parameters=FORCE, approval=rule)
    run = rt.run(scripted([call(wipe), "done"], wipe)[0], "go", thread="guarded")
    assert (run.status, paid) == ("waiting", [])
    rt.answer(run.questions[0].id, True)
    assert paid == [{}]


def test_edited_arguments_may_have_a_pattern_that_only_pydantic_reads(rt):
    @tool(approval=True)
    def greet(name: Annotated[str, Field(pattern=r"^\p{L}+$")]) -> str:
        return name

    run = rt.run(scripted([call(greet, name="Ada"), "done"], greet)[0], "go")
    assert results(rt.answer(run.questions[0].id, Approve({"name": "Zoë"})))[0].content == "Zoë"


@pytest.mark.parametrize("rule", [lambda cents: cents > 50, lambda **arguments: arguments.get("cents", 0) > 50])
def test_a_rule_sees_what_a_partial_fixed(rt, rule):
    @tool(approval=rule)
    def pay(order: str, cents: int) -> None: ...

    for cents, status in ((900, "waiting"), (1, "completed")):
        agent, _ = scripted([call(pay, order="A"), "done"], functools.partial(pay, cents=cents))
        assert rt.run(agent, "go").status == status


def test_a_rule_takes_an_aliased_argument_by_the_name_of_its_parameter(rt):
    def pay(cents: int = Field(1, alias="amount")) -> None: ...

    agent, _ = scripted([call(pay, amount=900), "done"], tool(pay, approval=lambda cents: cents > 50))
    assert rt.run(agent, "go").status == "waiting"
    with pytest.raises(GraphError, match=r"takes 'amount'.*'cents'"):
        scripted([], tool(pay, approval=lambda amount: amount > 50))


def test_an_agents_call_that_nobody_approves_in_time_is_denied(workspace):
    scout, model = scripted(["found"], name="scout")
    boss, _ = scripted([call(scout, task="look"), "done"], scout.as_tool(approval=True, approval_timeout=60))
    with Runtime(workspace, clock=(clock := Clock())) as rt:
        run = rt.run(boss, "go")
        clock.advance(61)
        (result,) = results(rt.wait(run.id))
    assert (result.tool_is_error, model.requests) == (True, [])
    assert (
        result.content == "The call was denied, and the tool did not run. The reason given: Nobody approved it in time."
    )


def test_a_default_that_json_cannot_carry_hides_no_other(rt, paid):
    numbers = itertools.count(1)

    class Order(BaseModel):
        serial: int = Field(default_factory=lambda: next(numbers))
        token: SecretStr = Field(default_factory=lambda: SecretStr("hunter2"))
        lock: Any = Field(default_factory=object)
        pin: Annotated[SecretStr, AfterValidator(only_digits)] = Field(default_factory=lambda: SecretStr("1234"))

    @tool(approval=True)
    def place(order: Order) -> None:
        paid.append((order.serial, order.token.get_secret_value()))

    [question] = rt.run(scripted([call(place, order={}), "Done."], place)[0], "Go").questions
    shown = question.schema["x-defaults"]
    rt.answer(question.id, True)
    assert (list(shown), paid) == (["order.serial"], [(shown["order.serial"], "hunter2")])


def only_digits(secret):
    int(secret.get_secret_value())
    return secret
