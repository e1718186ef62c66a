"""Nothing that an agent is given is lost, or changes its role, on the way to the model."""

from dataclasses import replace
from typing import Annotated, Any

import pytest
from pydantic import BaseModel

from perdure import Agent, InvalidInput, Limits, Message, Middleware, ModelReply, Runtime, append, tool
from perdure.testing import call
from tests.harness.agents.support import Chat, assert_valid, said, scripted
from tests.provider_server import APIS, ProviderServer
from tests.support import failure, wired


def heard(model):
    request = model.requests[-1]
    assert_valid(request.messages)
    return request.instructions.split("\n\n"), said(request.messages)


def agreeing(**options):
    return scripted(lambda request: "ok", **{"instructions": "Own."} | options)


@pytest.mark.parametrize("policy", ["replace", "keep", "refuse"])
def test_system_messages_follow_the_agents_instructions_for_the_whole_thread(rt, policy):
    agent, model = agreeing(on_new_instructions=policy)
    rt.run(agent, "a", thread="t")
    given = [("system", "One."), {"role": "developer", "content": "Two."}, "b", Message(role="system", content="Late.")]
    rt.wait(rt.submit(agent, given, thread="t").id)
    assert heard(model) == (["Own.", "One.", "Two.", "Late."], ["a", "ok", "b"])
    rt.run(agent, "c", thread="t")
    assert heard(model)[0] == ["Own.", "One.", "Two.", "Late."]
    run = rt.run(agent, [("system", "Three."), "d"], thread="t")
    assert heard(model)[0] == ["Own.", "Three.", "Late."]
    assert [message.content for message in run.state.messages if message.role == "system"] == ["Late."]


def test_a_system_message_is_in_history(rt):
    run = rt.run(agreeing()[0], ["a", ("system", "Late.")])
    assert [message.role for message in rt.history.list_messages(run.id)] == ["user", "system", "assistant"]


def test_a_repeated_system_message_is_sent_once_where_it_came_last(rt):
    agent, model = agreeing()
    rt.run(agent, [("system", "Own."), "a", ("system", "Stop."), ("system", "Go."), ("system", "Stop.")])
    assert heard(model)[0] == ["Own.", "Go.", "Stop."]


def test_system_messages_outlast_a_handoff_a_trim_and_a_fork(rt):
    billing, model = agreeing(name="billing", instructions="Billing.", context_tokens=200)
    triage, _ = scripted([call("transfer_to_billing")], handoffs=[billing], instructions="Triage.")
    rt.run(triage, [("system", "One."), "long " * 200, ("system", "Late.")], thread="t")
    fork = rt.fork(rt.checkpoints("t")[-1].id)
    rt.run(triage, "b", thread=fork.thread)
    instructions, messages = heard(model)
    assert instructions == ["Billing.", "One.", "Late."] and "long" not in "".join(messages)


class Loose(BaseModel):
    messages: Annotated[list[Any], append] = []


@pytest.mark.parametrize("state", [Chat, Loose])
def test_shared_system_messages_reach_every_agent_and_a_prompts_only_its_own(rt, state):
    (first, one), (second, other) = agreeing(name="first"), agreeing(name="second")
    mine = first.as_node(messages="messages", prompt=lambda state: ("system", "Mine."))
    given = [{"role": "system", "content": "Shared."}, {"role": "user", "content": "a"}]
    rt.run(wired("START>first>second", state=state, first=mine, second=second), {"messages": given})
    assert heard(one) == (["Own.", "Mine.", "Shared."], ["a"])
    assert heard(other) == (["Own.", "Shared."], ["a", "ok", "Continue."])


def test_a_system_message_may_come_to_the_inbox(rt):
    agent, model = agreeing(inbox="note")
    rt.signal("t", "note", {"role": "system", "content": "Alone."})
    rt.signal("t", "note", [{"role": "system", "content": "Leading."}, "b"])
    rt.run(agent, "a", thread="t")
    assert heard(model) == (["Own.", "Alone.", "Leading."], ["a", "b"])


@pytest.mark.parametrize("api", APIS)
def test_a_middlewares_system_message_reaches_a_provider_as_instructions(rt, api):
    class Remind(Middleware):
        async def model(self, request, proceed, ctx):
            return await proceed(
                replace(request, messages=[*request.messages, Message(role="system", content="Late.")])
            )

    with ProviderServer("ok") as server:
        rt.run(Agent("agent", server.model(api), "Own.", middleware=[Remind()]), "a")
    sent = str(server.bodies[0])
    assert sent.count("Late.") == sent.count(r"Own.\n\nLate.") == 1


def test_instructions_alone_or_with_a_picture_are_refused(rt):
    with pytest.raises(InvalidInput, match="only instructions"):
        rt.run(agreeing()[0], [("system", "One.")])
    with pytest.raises(InvalidInput, match="only text"):
        rt.run(agreeing()[0], [{"role": "system", "content": [{"image_url": {"url": "data:,"}}]}, "a"])


def test_the_input_of_a_run_that_was_stopped_before_its_first_task_joins_the_next(workspace):
    def pay() -> str:
        return "paid"

    agent, model = scripted([call(pay), "ok", "ok"], tool(pay, approval=True))
    with Runtime(workspace) as rt:
        rt.cancel(rt.run(agent, "a", thread="t").id)
        for text in "bc":
            rt.cancel(failure(rt.run, agent, text, thread="t", limits=Limits(steps=0)).run.id)
    with Runtime(workspace) as rt:
        rt.run(agent, "d", thread="t")
        run = rt.run(agent, "e", thread="t")
    assert_valid(run.state.messages[:-1])
    assert ([m.content for m in run.state.messages if m.role == "user"], run.state.incoming) == ([*"abcde"], [])
    assert heard(model)[1][-5:] == ["b", "c", "d", "ok", "e"]


def test_a_model_that_counts_no_tokens_still_meets_a_limit(rt):
    class Mute:
        async def complete(self, request):
            return ModelReply(Message(role="assistant", content="word " * 80, tool_calls=[call("look")]))

    usage = failure(rt.run, Agent("agent", Mute(), "Be brief"), "go on", limits=Limits(tokens=100)).run.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (8, 106, None)
