"""Recordings of agents."""

import asyncio
import json
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    Approve,
    ContextOverflow,
    Deny,
    MCPTools,
    Message,
    Middleware,
    ModelError,
    ModelReply,
    OutcomeUnknown,
    Runtime,
    Tool,
    tool,
)
from perdure.testing import ScriptedModel, call, record, replay
from tests.harness.testing.support import did, world
from tests.support import chain, eventually, failure


def read(page: int) -> str:
    """Read a page."""
    return did(f"page {page} ") * 40


@tool(approval=True)
def refund(cents: int) -> str:
    return did(f"refunded {cents}")


def scripted(*replies):
    """A model that leaves a trace of each call."""
    return ScriptedModel([lambda request, reply=reply: did("model") and reply for reply in replies], price=1)


def clerk(*replies, instructions="Be brief.\nBe kind.", tools=(read, refund), **options):
    """With no replies, it has a provider for which there is no key."""
    return Agent("clerk", scripted(*replies) if replies else "openai:gpt-5.5", instructions, tools, **options)


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9")


class Doubling(Middleware):
    async def tool(self, call, proceed, ctx):
        arguments = {name: 2 * value for name, value in json.loads(call.arguments).items()}
        return await proceed(call.model_copy(update={"arguments": json.dumps(arguments)}))


def test_scenario_32_an_agent_replays_with_its_approvals_and_each_change_to_it_is_told(rt, path, replayed, difference):
    calls = [call(read, page=1), call(read, page=2), call("missing")], call(refund, cents=90), call(refund, cents=5)
    run = rt.run(clerk(*calls, "Done."), "Refund me")
    assert replayed(rt, run, clerk()).questions[0].arguments == {"cents": 90}
    run = rt.answer(run.questions[0].id, Approve({"cents": 50}))
    run = rt.answer(run.questions[0].id, Deny("enough"))
    assert replayed(rt, run, clerk()).usage.cost_usd == pytest.approx(run.usage.cost_usd)

    def renamed(number: int) -> str: ...

    other_read, ignoring = tool(renamed, name="read"), {"check_prompts": False}
    for change, options, told in [
        ({"middleware": [Doubling()]}, {}, "'read' has other arguments.\n  page:\n    recorded: 1\n    now:      2"),
        ({"instructions": "Be brief.\nBe firm."}, {}, "instructions.\n  recorded: 'Be kind.'\n  now:      'Be firm.'"),
        ({"tools": [tool(read, description="Look."), refund]}, {}, "read.description:\n    recorded: 'Read a page.'"),
        ({"tools": [read]}, {}, "tool 'refund' is gone"),
        ({"tools": [read]}, ignoring, "It ends without the approval 'Allow refund(cents=90)?'"),
        ({"tools": [other_read, refund]}, ignoring, "The arguments do not fit tool 'read'"),
        ({"tools": [read, tool(refund, approval=False)]}, {}, "'refund'"),
        ({"tools": [tool(read, approval=True), refund]}, {}, "It comes to the approval 'read', where the recording"),
    ]:
        assert told in difference(clerk(**change), **options)
    assert replay(path, clerk(instructions="Be firm."), check_prompts=False).output == "Done."
    path.write_text(path.read_text().replace(r"{\"page\": 2}", r"{\"page\": 7}"))
    assert "recorded: 2\n    now:      7" in difference(clerk())


def test_an_instructions_function_and_an_approval_rule_are_compared(rt, replayed, difference):
    def build(text="Today is 2027-01-01.", most=100):
        tools = [tool(refund, approval=lambda cents: cents > most)]
        return clerk(call(refund, cents=90), "Done.", instructions=lambda ctx: text, tools=tools)

    replayed(rt, rt.run(build(), "Refund me"), build("Today is 2031-05-06."))
    assert "now:      'Be firm.'" in difference(build("Be firm."))
    assert "the approval rule of 'refund' gives True, and it gave False" in difference(build(most=50))
    rt.store.put(("prompts",), "clerk", "From the store.")
    agent = clerk("Hi.", instructions=lambda ctx: ctx.store.get(("prompts",), "clerk", default=""))
    assert replayed(rt, rt.run(agent, "Hi"), agent).state.instructions == "From the store."


def test_what_a_middleware_makes_of_a_request_a_reply_and_an_error(rt, replayed, difference):
    class Wrapping(Middleware):
        def __init__(self, rule):
            self.rule = rule

        async def model(self, request, proceed, ctx):
            request = replace(request, instructions=f"{self.rule} It is {datetime.now()}.")
            with suppress(ModelError):
                await proceed(request)
            reply = await proceed(request)
            return replace(reply, message=reply.message.model_copy(update={"content": f"<{reply.message.content}>"}))

    replies = iter([ModelError("Busy."), "Hello."])
    run = rt.run(Agent("clerk", ScriptedModel(lambda request: next(replies)), middleware=[Wrapping("Be kind.")]), "Hi")
    assert replayed(rt, run, clerk(tools=[], instructions="", middleware=[Wrapping("Be kind.")])).output == "<Hello.>"
    assert "now:      'Be firm. It is" in difference(clerk(tools=[], middleware=[Wrapping("Be firm.")]))


def test_handoffs_sub_agents_and_a_repaired_answer(rt, replayed):
    class Verdict(BaseModel):
        fair: bool

    helper = Agent("helper", scripted(call(read, page=3), "Found."), tools=[read])
    billing = Agent("billing", scripted(call(helper, task="Look"), "yes", {"fair": True}), "Bill.", [helper])
    agent = clerk(call("transfer_to_billing"), handoffs=[billing], output=Verdict)
    assert replayed(rt, rt.run(agent, "Is it fair?"), agent).output == Verdict(fair=True)


def test_a_prompt_that_a_node_gives_an_agent(rt, path, replayed, difference):
    def build(prompt):
        return chain(clerk("Fine.").as_node(prompt=lambda state: prompt, output="value"))

    replayed(rt, rt.run(build("Judge this."), {}), build("Judge this."))
    assert "recorded: 'Judge this.'\n  now:      'Rate this.'" in difference(build("Rate this."))
    assert replay(path, build("Rate this."), check_prompts=False).state.value == "Fine."


@pytest.mark.parametrize("compact", [False, True], ids=["trimmed", "summarized"])
def test_a_long_conversation_is_shortened_at_the_same_turns_and_its_file_is_linear(rt, path, replayed, compact):
    def build(turns, context_tokens=900):
        def reply(request):
            if request.turn == 3 and did("overflow") and world.count("overflow") == 1:
                raise ContextOverflow("too long")
            return "A summary." if request.turn is None else call(read, page=1) if request.turn < turns else "Done."

        return Agent("clerk", ScriptedModel(reply), tools=[read], context_tokens=context_tokens, compact=compact)

    sizes = []
    for turns in (8, 20):
        run = replayed(rt, rt.run(build(turns), "Read"), build(0))
        sizes.append(path.stat().st_size)
    assert run.state.internal["sent_from"] and sizes[1] < 2.9 * sizes[0]
    assert replay(path, build(0, 600), check_prompts=False).output == "Done."
    with pytest.raises(AssertionError, match="check_prompts=False"):
        replay(path, build(0, 600))


def test_a_later_turn_after_one_that_was_left_waiting(rt, replayed):
    agent = clerk("Hello.", call(refund, cents=9), "Still waiting.", "As you wish.", call(refund, cents=1), "Fine.")
    rt.run(agent, "Hi", thread="t")
    rt.run(agent, "Refund me", thread="t")
    rt.run(agent, "Any news?", thread="t", on_busy="steer")
    assert replayed(rt, rt.run(agent, "Never mind", thread="t", on_busy="replace"), clerk()).output == "As you wish."
    cancelled = rt.run(agent, "Refund a cent", thread="t")
    assert replayed(rt, rt.run(agent, "No", thread="t", on_busy="replace"), clerk()).output == "Fine."
    assert replayed(rt, cancelled, clerk()).status == "cancelled"


def test_a_models_error_and_its_refusal(rt, replayed):
    refusal = ModelReply(Message(role="assistant", content="No."), stop_reason="refusal")
    for last in (ModelError("The provider is down."), refusal):
        run = failure(rt.run, clerk(call(read, page=1), last), "Read").run
        assert replayed(rt, run, clerk()).error == run.error


def test_corrections_reach_the_model_where_they_did(rt, workspace, replayed):
    def steering(text, reply):
        async def think(request):
            await asyncio.to_thread(other.submit, agent, text, thread="t", on_busy="steer")
            return reply

        return think

    replies = [steering("Not page 1!", call(read, page=1)), call(read, page=2), steering("And pay", "Done.")]
    replies += [[call(refund, cents=9), call(read, page=3)], call(refund, cents=9), "Still waiting.", "Paid."]
    agent = Agent("clerk", ScriptedModel(replies), tools=[read, refund], inbox="note")
    same = clerk(instructions="", inbox="note")
    with Runtime(workspace) as other:
        rt.signal("t", "note", "Be quick")
        rt.run(agent, "Read", thread="t")
    run = rt.run(agent, "Any news?", thread="t", on_busy="steer")
    assert len(replayed(rt, run, same).questions) == 1
    again = replayed(rt, rt.answer(run.questions[0].id, True), same)
    said = [message.content for message in again.state.messages if message.role == "user"]
    assert (said[:5], again.output) == (["Read", "Be quick", "Not page 1!", "And pay", "Any news?"], "Paid.")


def test_a_background_agents_result_comes_where_it_did_even_in_a_later_turn(rt, replayed):
    def team(*replies):
        helper = Agent(
            "helper", scripted(call(refund, cents=9), "Paid.") if replies else "openai:gpt-5.5", tools=[refund]
        )
        return clerk(*replies, tools=[helper.as_tool(background=True)])

    agent = team(call("helper", task="Pay"), call("check_task", task_id="nonsense"), "Begun.", "It is paid.")
    first = rt.run(agent, "Pay", thread="t")
    [question] = eventually(rt.questions)
    assert replayed(rt, first, team()).output == "Begun."
    rt.answer(question.id, True)
    again = replayed(rt, rt.run(agent, "Well?", thread="t"), team())
    assert "Paid." in again.state.messages[-2].content


def test_a_call_that_was_refused_because_another_was_in_doubt(rt, replayed):
    @tool(approval=True)
    def pay() -> str:
        raise OutcomeUnknown("The line went dead")

    helper = Agent("helper", scripted(call(pay)), tools=[pay])
    agent = clerk(call(helper, task="Pay"), "Not yet.", call(helper, task="Pay now"), "Still not.", tools=[helper])
    rt.run(agent, "Pay", thread="t")
    rt.answer(rt.run(agent, "Any news?", thread="t", on_busy="steer").questions[0].id, True)
    run = replayed(rt, rt.run(agent, "Try again", thread="t", on_busy="steer"), agent)
    assert [question.kind for question in run.questions] == ["unknown_outcome"]


def test_no_mcp_server_is_started(rt, path):
    class Listed:
        """What a server would list. A recording does not say where a tool came from."""

        async def list_tools(self):
            schema = {"type": "object", "properties": {"cents": {"type": "integer"}}}
            return [Tool.from_schema(str, name="pay", description="Pay.", parameters=schema, approval=True)]

    run = rt.run(clerk(call("pay", cents=5), call(read, page=1), "Paid.", tools=[read, Listed()]), "Pay")
    record(rt, rt.answer(run.questions[0].id, True).id, path)
    assert replay(path, clerk(tools=[read, MCPTools(["no-such-program"])])).output == "Paid."
