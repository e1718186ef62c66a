"""Agents' messages, tool calls and cost in history."""

import asyncio
import random
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import BaseModel

import perdure_session as session
from perdure import Agent, Approve, Message, ModelReply, ToolCall, append
from perdure.agents.conversation.messages import TokenUsage
from perdure.agents.conversation.model import Delta
from perdure.testing import ScriptedModel, call
from tests.support import chain, eventually, failure

from .history_support import TALK, clerk, look, on_both, refund, roles, sql

SAMPLES = Path(__file__).parents[3] / "session" / "samples"


def spent(history):
    return sum(line.cost_usd for line in history.cost_by("agent"))


@on_both
def test_messages_tool_calls_and_cost(rt):
    run = rt.run(clerk(), "Where is my parcel?")
    history = rt.history
    messages, (made,) = history.list_messages(run.id), history.list_tool_calls(run.id)
    assert [message.role for message in messages] == TALK
    assert (made.tool_name, made.tool_input, made.tool_output) == ("look", '{"order": "A1"}', "A1 holds marmalade")
    assert (made.message_id, made.status) == (messages[1].id, "ok")
    assert sum(message.cost_usd or 0 for message in messages) == pytest.approx(run.usage.cost_usd) != 0
    assert [(line.key, line.input_tokens) for line in history.cost_by("model")] == [
        ("scripted", run.usage.input_tokens)
    ]
    assert history.search_sessions("parcel marmalade", tool_name="look").sessions[0].id == run.id
    ledger = history.get_agent_run(run.id)
    assert (ledger.kind, ledger.status, ledger.telemetry.tool_count) == ("background_agent", "completed", 1)


def test_a_call_that_waited_for_approval_has_the_arguments_that_ran(rt):
    run = rt.run(clerk(refund), "Refund me")
    assert (rt.history.get_agent_run(run.id).status, roles(rt.history, run.id)) == ("awaiting_user", TALK[:2])
    rt.answer(run.questions[0].id, Approve(arguments={"order": "B2"}))
    denied = rt.run(clerk(refund), "Refund me")
    rt.answer(denied.questions[0].id, False)
    (made,), (refused,) = rt.history.list_tool_calls(run.id), rt.history.list_tool_calls(denied.id)
    assert (made.tool_input, made.tool_output, made.status) == ('{"order": "B2"}', "refunded B2", "ok")
    assert (refused.tool_input, refused.status) == ('{"order": "A1"}', "error")


def test_an_agent_as_a_tool_or_a_node_is_a_child(rt):
    boss = Agent("boss", ScriptedModel([call("clerk", task="Find A1"), "Found."], price=1000), tools=[clerk()])
    run = rt.run(chain(boss.as_node(prompt=lambda state: "Go", output="value")), {})
    tree = rt.history.get_session_tree(run.id)
    kinds = [rt.history.get_agent_run(node.session.id).kind for depth, node in tree.walk() if depth]
    assert kinds == ["workflow_child", "subagent"]
    assert tree.total.cost_usd == pytest.approx(run.usage.cost_usd) == spent(rt.history)


def test_a_tool_as_a_node_is_a_tool_call(rt):
    run = rt.run(chain(refund.as_node(lambda state: {"order": "A1"}, output="value")), {})
    rt.answer(run.questions[0].id, True)
    (made,) = rt.history.list_tool_calls(run.id)
    assert (made.tool_name, made.tool_input, made.tool_output) == ("refund", '{"order": "A1"}', "refunded A1")
    assert rt.history.get_run_telemetry(run.id).tool_count == 1


@on_both
def test_each_turn_of_a_thread_has_its_own_messages_and_cost(rt):
    agent = clerk()
    runs = [rt.run(agent, text, thread="t") for text in ("one", "two")]
    assert [roles(rt.history, run.id) for run in runs] == [TALK, TALK]
    assert spent(rt.history) == pytest.approx(sum(run.usage.cost_usd for run in runs))
    both = session.load_conversation(rt.history, runs[1].id, earlier=True)
    assert [message.content for message in both] == [message.content for message in runs[1].state.messages]
    assert len(session.load_conversation(rt.history, runs[0].id, earlier=True)) == 4


def test_messages_given_as_input_are_not_paid_for_again(rt):
    first = rt.run(clerk(), "one")
    second = rt.run(clerk(), [*first.state.messages, "two"])
    assert (roles(rt.history, second.id), len(rt.history.list_tool_calls(second.id))) == (TALK * 2, 1)
    assert spent(rt.history) == pytest.approx(first.usage.cost_usd + second.usage.cost_usd)


def test_a_conversation_kept_by_a_graph_is_not_paid_for_again(rt):
    class Chat(BaseModel):
        messages: Annotated[list[Message], append] = []

    graph = chain(clerk().as_node(messages="messages", prompt=lambda state: "more"), state=Chat)
    runs = [rt.run(graph, {}, thread="t") for _ in range(3)]
    assert len(runs[-1].state.messages) == 12
    assert spent(rt.history) == pytest.approx(sum(run.usage.cost_usd for run in runs))


@on_both
def test_a_fork_has_the_conversation_so_far_and_only_its_own_cost(rt):
    run = rt.run(clerk(), "one", thread="t")
    fork = rt.fork(next(point.id for point in rt.checkpoints("t") if point.node == "tool"))
    assert (roles(rt.history, fork.id), rt.history.list_tool_calls(fork.id)) == (TALK, [])
    assert 0 < fork.usage.cost_usd < run.usage.cost_usd
    assert spent(rt.history) == pytest.approx(run.usage.cost_usd + fork.usage.cost_usd)


@pytest.mark.parametrize("source", ["tars", "tinyagents"])
def test_an_agent_continues_each_imported_conversation(rt, source):
    for session_id in session.import_path(rt.history, SAMPLES / source).session_ids:
        before = rt.history.get_session_tree(session_id).total
        earlier = session.load_conversation(rt.history, session_id)
        model = ScriptedModel(lambda request: "Still here.", price=1000)
        run = rt.run(Agent("heir", model, tools=[look]), [*earlier, "And now?"])
        sent = [message.content for message in model.requests[0].messages]
        said = [message.content for message in earlier if message.role != "system" and message.content]
        assert [text for text in sent if text in said] == said != []
        assert (sent[-1], run.output) == ("And now?", "Still here.")
        assert rt.history.get_session_tree(run.id).total.cost_usd == pytest.approx(run.usage.cost_usd)
        assert rt.history.get_session_tree(session_id).total == before
        assert rt.history.list_tool_calls(run.id) == []


@pytest.mark.sqlite_only
def test_a_reply_that_was_cut_off_is_kept_but_not_continued(rt):
    async def stall(request):
        request.on_delta(Delta("The parcel is in"))
        await asyncio.sleep(60)

    run = rt.submit(Agent("slow", ScriptedModel(stall)), "Where?")
    with pytest.raises(TimeoutError):
        rt.wait(run.id, timeout=0.2)
    eventually(lambda: sql(rt.workspace / "checkpoints.db", "SELECT 1 FROM records WHERE instr(body, 'parcel is')"))
    rt.cancel(run.id)
    assert [message.content for message in rt.history.list_messages(run.id)] == ["Where?", "The parcel is in"]
    assert [message.content for message in session.load_conversation(rt.history, run.id)] == ["Where?"]


def test_a_rejected_reply_is_kept_with_its_cost(rt):
    reply = ModelReply(
        Message(role="assistant", content="I would"), TokenUsage(input=5, cost_usd=2), stop_reason="truncated"
    )
    run = failure(rt.run, Agent("terse", ScriptedModel([reply])), "Explain").run
    last = rt.history.list_messages(run.id)[-1]
    assert (last.content, last.cost_usd, last.details["extra"]) == ("I would", 2, {"interrupted": True})
    assert spent(rt.history) == 2


@on_both
def test_text_that_utf8_cannot_carry_does_not_stop_history(rt):
    run = rt.run(clerk(), "caf\udce9 \x00 order")
    assert rt.history.list_messages(run.id)[0].content == "caf\ufffd \x00 order"


@on_both
def test_a_long_word_and_a_long_name_for_a_tool_do_not_stop_history(rt, caplog):
    word = random.Random(0).randbytes(3000).hex()
    run = rt.run(Agent("odd", ScriptedModel([call(word), word]), tools=[look]), word)
    assert (roles(rt.history, run.id), caplog.text) == (TALK, "")
    assert [made.tool_name for made in rt.history.list_tool_calls(run.id)] == [word]


@on_both
def test_calls_that_share_an_id_each_belong_to_their_own_request(rt):
    def asks(order):
        return Message(
            role="assistant", tool_calls=[ToolCall(id="same", name="look", arguments=f'{{"order":"{order}"}}')]
        )

    run = rt.run(
        Agent("twice", ScriptedModel([ModelReply(asks("A1")), ModelReply(asks("B2")), "Done."]), tools=[look]), "Hi"
    )
    requests = [message.id for message in rt.history.list_messages(run.id) if message.role == "assistant"]
    assert [made.message_id for made in rt.history.list_tool_calls(run.id)] == requests[:2]
