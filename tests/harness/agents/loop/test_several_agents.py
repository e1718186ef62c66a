import asyncio
import threading
from typing import TypedDict

import pytest
from pydantic import BaseModel

from perdure import (
    START,
    Agent,
    Command,
    Delta,
    Deny,
    Graph,
    GraphError,
    Message,
    Middleware,
    ModelError,
    ModelReply,
    OutcomeUnknown,
    Runtime,
    tool,
)
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import AGENT_PRELUDE, Chat, assert_valid, results, said, scripted, sent_tools, size_of
from tests.support import State, chain, failure


class Receipt(BaseModel):
    cents: int


@tool(approval=True)
def refund(cents: int) -> Receipt:
    return Receipt(cents=cents)


def user(text):
    return {"messages": [Message(role="user", content=text)]}


def test_an_agent_is_a_tool_and_its_questions_surface_on_the_root(workspace):
    child, its_model = scripted([call(refund, cents=5), {"cents": 5}], refund, name="billing", output=Receipt)
    parent, _ = scripted([call(child, task="refund 5"), "done"], child)
    with Runtime(workspace) as rt:
        (question,) = rt.run(parent, "a secret").questions
    with Runtime(workspace, [parent]) as rt:
        assert said(rt.get(question.run_id).state.messages) == ["refund 5", ""]
        assert said(results(rt.answer(question.id, True))) == ['{"cents": 5}']
    assert said(its_model.requests[0].messages) == ["refund 5"]


def test_a_child_at_work_is_not_abandoned_when_its_tool_is_removed(workspace):
    child, _ = scripted([call(refund, cents=5), "refunded"], refund, name="billing")
    script = [call(child, task="refund 5"), "done"]
    with Runtime(workspace) as rt:
        (question,) = rt.run(scripted(script, child)[0], "go").questions
    with Runtime(workspace, [scripted(script)[0]]) as rt:
        failed = failure(rt.answer, question.id, True)
        assert "Restore that tool" in str(failed)
    with Runtime(workspace, [scripted(script, child)[0]]) as rt:
        assert said(results(rt.resume(failed.run.id))) == ["refunded"]


def test_an_agent_as_a_tool_can_be_renamed_and_gated(rt):
    child, _ = scripted(["hi"], name="child")
    parent, _ = scripted([call("greet", task="wave"), "done"], child.as_tool(name="greet", approval=True))
    assert said(results(rt.answer(rt.run(parent, "go").questions[0].id, True))) == ["hi"]


def test_a_childs_outage_fails_its_caller_and_resume_continues_the_same_child(rt):
    acted, outages = [], [ModelError("503")]
    act = tool(lambda: acted.append(1), name="act")
    child, _ = scripted([call(act), lambda request: outages.pop() if outages else "acted"], act, name="child")
    failed = failure(rt.run, scripted([call(child, task="act"), "done"], child)[0], "go")
    assert said(results(rt.resume(failed.run.id))) == ["acted"] and acted == [1]


def test_a_childs_refusal_is_told_to_its_caller(rt):
    child, _ = scripted([ModelReply(Message(role="assistant", content="No."), stop_reason="refusal")], name="child")
    (result,) = results(rt.run(scripted([call(child, task="act"), "done"], child)[0], "go"))
    assert result.tool_is_error and "No." in result.content


def test_a_childs_spending_lasts_and_counts_against_the_parents_limit(app):
    """Scenario 26."""
    run = app(
        AGENT_PRELUDE
        + """
def costing(reply):
    message = Message(role="assistant", **reply)
    return ModelReply(message, TokenUsage(input=90, output=10, cost_usd=0.25))

work = tool(lambda: die_once(), name="work", idempotent=True)
replies = [*[costing({"tool_calls": [call(work)]})] * 4, costing({"content": "worked"})]
child = Agent("child", ScriptedModel(replies), tools=[work])
replies = [costing({"tool_calls": [call(child, task="work")]}), costing({"content": "done"})]
graph = Agent("parent", ScriptedModel(replies), tools=[child])

def facts(run):
    return run.status, run.usage.tokens, run.usage.cost_usd, (run.error or "").partition(":")[0]
"""
    )
    run.killed("rt.run(graph, 'go', thread='t', limits=Limits(tokens=400))")
    assert run("[facts(rt.runs(thread='t')[0]), facts(rt.recover()[0])]") == [
        ["running", 200, 0.5, ""],
        ["failed", 400, 1.0, "LimitExceeded"],
    ]
    assert run("facts(rt.resume(rt.runs(thread='t')[0].id, limits=Limits(tokens=1000)))") == [
        "completed",
        700,
        1.75,
        "",
    ]


def test_two_children_stream_at_once_and_each_event_names_its_run(rt):
    """Scenario 27."""
    both_seen = threading.Event()

    async def talk(request):
        request.on_delta(Delta(f"about {request.messages[0].content}"))
        assert await asyncio.to_thread(both_seen.wait, 30)
        return "enough"

    child, _ = scripted(talk, name="child")
    parent, _ = scripted([[call(child, task="cats"), call(child, task="dogs")], "done"], child)
    first = {}
    for event in rt.stream(parent, "go"):
        if event.kind == "custom" and isinstance(event.value, Delta) and not both_seen.is_set():
            first[event.run_id] = event.value.text
            if len(first) == 2:
                both_seen.set()
    assert sorted(first.values()) == ["about cats", "about dogs"]
    assert all(text == f"about {rt.get(run_id).state.messages[0].content}" for run_id, text in first.items())


def test_a_handoff_lasts_across_restarts_and_can_be_handed_back(workspace):
    seen = []

    class Watch(Middleware):
        async def model(self, request, proceed, ctx):
            seen.append(request.instructions)
            return await proceed(request)

    script = [call(refund, cents=5), "refunded", "welcome", call("transfer_to_triage")]
    billing, its_model = scripted(script, refund, name="billing", instructions="Bill.")
    other, _ = scripted([], name="other")
    script = [[call("transfer_to_billing"), call("transfer_to_other")], "back"]
    triage, model = scripted(
        script, name="triage", instructions="Sort.", handoffs=[billing, other], middleware=[Watch()]
    )
    billing.add_handoff(triage)
    with Runtime(workspace) as rt:
        (question,) = rt.run(triage, "refund me", thread="t").questions
    with Runtime(workspace, [triage]) as rt:
        run = rt.answer(question.id, True)
        assert (run.output, run.state.agent) == ("refunded", "billing")
        assert [result.tool_is_error for result in results(run)] == [False, True, False]
        assert [rt.run(triage, text, thread="t").output for text in ("thanks", "another thing")] == ["welcome", "back"]
    assert seen == ["Sort.", *["Bill."] * 4, "Sort."]
    assert sent_tools(its_model.requests[0]) == ["refund", "transfer_to_triage"]
    assert_valid(model.requests[-1].messages)


def test_a_message_to_a_running_agent_is_seen_once_at_its_next_turn(rt):
    def work():
        for value in ("use metric", "and hurry"):
            rt.signal("t", "note", value)

    agent, model = scripted([call(work), call("nothing"), "done"], work, inbox="note")
    run = rt.run(agent, "go", thread="t")
    assert said(model.requests[1].messages)[2:] == ["null", "use metric", "and hurry"]
    assert said(run.state.messages).count("use metric") == 1


def test_an_agent_and_a_tool_are_nodes_with_no_types_registered(workspace):
    agent, _ = scripted([{"cents": 5}], output=Receipt)
    graph = Graph("flow", State)
    graph.add_node("decide", agent.as_node(prompt=lambda state: "how much?", output="value"))
    graph.add_node("pay", refund.as_node(lambda s: {"cents": s.value.cents}, output=lambda paid: {"log": [paid]}))
    graph.add_edge(START, "decide")
    graph.add_edge("decide", "pay")
    with Runtime(workspace) as rt:
        (question,) = rt.run(graph, {}).questions
    assert (question.tool, question.arguments) == ("refund", {"cents": 5})
    with Runtime(workspace, [graph]) as rt:
        assert rt.answer(question.id, True).state.log == [Receipt(cents=5)]


class Order(TypedDict, total=False):
    cents: int
    receipt: Receipt
    note: str


def shipped(state):
    return {"note": state.get("note", "shipped")}


def test_a_tool_node_takes_the_fields_of_its_names_and_needs_no_return_type(rt):
    pay = tool(lambda cents: Receipt(cents=cents), name="pay")
    assert rt.run(chain(pay.as_node(output="receipt"), state=Order), {"cents": 5}).state["receipt"] == Receipt(cents=5)


@pytest.mark.parametrize(("denied", "note"), [(None, None), (lambda denial: {"note": denial.reason}, "fraud")])
def test_a_denied_tool_node_ends_its_branch_unless_told_how_to_go_on(rt, denied, note):
    run = rt.run(chain(refund.as_node(output="receipt", denied=denied), shipped, state=Order), {"cents": 5})
    run = rt.answer(run.questions[0].id, Deny("fraud"))
    assert (run.status, run.state.get("note"), run.state.get("receipt")) == ("completed", note, None)


def test_agents_share_a_conversation_in_a_graphs_state_across_a_restart(workspace):
    writer, _ = scripted(["draft", "second draft"], name="writer")
    critic, model = scripted([call(refund, cents=1), "good", "better"], refund, name="critic")
    graph = Graph("studio", Chat)
    graph.add_node("write", writer)
    graph.add_node("judge", critic.as_node(messages="messages", output=lambda run: Command({"value": run.output})))
    graph.add_edge(START, "write")
    graph.add_edge("write", "judge")
    with Runtime(workspace) as rt:
        (question,) = rt.run(graph, user("a poem"), thread="t").questions
    with Runtime(workspace, [graph]) as rt:
        assert rt.answer(question.id, True).state.value == "good"
        run = rt.run(graph, user("again"), thread="t")
    whole = ["a poem", "draft", "", '{"cents": 1}', "good", "again", "second draft", "better"]
    assert said(run.state.messages) == whole
    assert said(model.requests[-1].messages) == [*whole[:-1], "Continue."]


def test_a_conversation_may_be_in_a_plain_list_and_grow_by_a_prompt(rt):
    class Notes(BaseModel):
        talk: list = []

    node = scripted(["hello"])[0].as_node(messages="talk", prompt=lambda state: "and you?")
    run = rt.run(chain(node, state=Notes), {"talk": [{"role": "user", "content": "hi"}]})
    assert run.state.talk[0]["content"] == "hi" and said(run.state.talk[1:]) == ["and you?", "hello"]


def test_a_shared_conversation_takes_linear_storage_and_is_summarized_once(workspace):
    summarizer = ScriptedModel(lambda request: "summary")
    agent, model = scripted(lambda request: "x" * 1000, context_tokens=4000, compact=summarizer)
    graph = chain(agent.as_node(messages="messages"), state=Chat)
    with Runtime(workspace) as rt:
        for turn in range(60):
            rt.run(graph, user(f"turn {turn} ".ljust(1000, "x")), thread="t")
    assert size_of(workspace) < 1_500_000  # a copy for each turn would alone take 3.6 MB
    seen = "".join(m.content for request in [*summarizer.requests, model.requests[-1]] for m in request.messages)
    assert [seen.count(f"turn {turn} ") for turn in range(60)] == [1] * 60


def test_an_agent_node_must_have_something_to_answer(rt):
    agent, _ = scripted([])
    with pytest.raises(GraphError, match="prompt="):
        agent.as_node(output="value")
    with pytest.raises(GraphError, match="as_node"):
        Graph("flow", State).add_node("agent", agent)
    assert "is empty" in str(failure(rt.run, chain(agent.as_node(messages="messages"), state=Chat), {}))
    assert "needs a field" in str(failure(rt.run, chain(agent.as_node(messages="mesages"), state=Chat), {}))


def test_the_caller_of_a_cancelled_child_is_told_that_its_tools_may_have_run(rt):
    def pay() -> str:
        raise OutcomeUnknown("The bank did not reply.")

    clerk = Agent("clerk", ScriptedModel([call(pay)]), tools=[pay])
    run = rt.run(Agent("boss", ScriptedModel([call(clerk, task="Pay"), "Stopped."]), tools=[clerk]), "Go")
    child = rt.cancel(run.questions[0].run_id)
    [result] = results(rt.resume(run.id))
    assert result.tool_is_error
    assert result.content.startswith(f"Run {child.id} of 'clerk' was cancelled.\n")
    assert "- clerk called pay({}), which may or may not have taken effect." in result.content
