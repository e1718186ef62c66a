import asyncio
import threading
from typing import Annotated

import pytest
from pydantic import AfterValidator

from perdure import Agent, CustomEvent, Delta, ModelError, Outcome, Runtime, incomplete_reply, tool
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import AGENT_PRELUDE, assert_valid, results, said, scripted
from tests.provider_server import APIS, ProviderServer, Reply
from tests.support import failure

PAYS_AND_DIES = (
    AGENT_PRELUDE
    + """
def pay(order: str, cents: int) -> str:
    effect(current_step().key)
    die_once()
    return "paid"

def reply(request):
    effect("model")
    return "done" if request.messages[-1].role == "tool" else call(pay, order="A1", cents=500)

graph = Agent("agent", model=ScriptedModel(reply), tools=[tool(pay, OPTIONS)])
"""
)


def test_a_kill_after_the_effect_asks_about_that_call(app):
    run = app(PAYS_AND_DIES.replace("OPTIONS", ""))
    run.killed("rt.run(graph, 'pay')")
    shown = run("[(q.kind, q.tool, q.arguments, q.key) for q in rt.recover()[0].questions]")
    assert shown == [["unknown_outcome", "pay", {"order": "A1", "cents": 500}, run.effects[1]]]
    answered = "rt.answer(rt.questions()[0].id, Outcome.done('receipt'))"
    assert run(f"[m.content for m in {answered}.state.messages]") == ["pay", "", "receipt", "done"]
    assert run.effects == ["model", shown[0][3], "model"]


@pytest.mark.parametrize(
    ("options", "calls"), [("idempotent=True", 2), ("recover=lambda key, operation: Outcome.done('paid')", 1)]
)
def test_a_kill_needs_no_question_if_the_tool_says_what_to_do(app, options, calls):
    run = app(PAYS_AND_DIES.replace("OPTIONS", options))
    run.killed("rt.run(graph, 'pay')")
    assert run("rt.recover()[0].output") == "done"
    assert run.effects == ["model", *[run.effects[1]] * calls, "model"]


def test_a_call_in_doubt_is_asked_about_even_when_its_tool_is_gone(app, workspace):
    app(PAYS_AND_DIES.replace("OPTIONS", "")).killed("rt.run(graph, 'pay')")
    with Runtime(workspace, [scripted([None, "done"])[0]]) as rt:
        (question,) = rt.recover()[0].questions
        assert (question.kind, question.tool) == ("unknown_outcome", "pay")
        assert "no longer available" in results(rt.answer(question.id, Outcome.retry()))[0].content


def test_a_call_in_doubt_is_asked_about_even_when_its_arguments_no_longer_fit(workspace):
    paid = []

    def unpaid(order):
        assert order not in paid, "it is paid already"
        return order

    @tool(timeout=0.01)
    async def pay(order: Annotated[str, AfterValidator(unpaid)]) -> str:
        paid.append(order)
        await asyncio.sleep(60)

    with Runtime(workspace) as rt:
        (question,) = rt.run(scripted([call(pay, order="A1"), "done"], pay)[0], "go").questions
        assert said(results(rt.answer(question.id, Outcome.done("receipt")))) == ["receipt"]


@pytest.mark.parametrize("api", APIS)
def test_a_new_message_after_a_kill_during_a_tool_is_accepted(app, workspace, api, monkeypatch):
    """Scenario 25."""
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
    app(PAYS_AND_DIES.replace("OPTIONS", "")).killed("rt.run(graph, 'pay', thread='t')")
    with ProviderServer("hello") as server, Runtime(workspace) as rt:
        run = rt.run(Agent("agent", model=server.model(api)), "never mind", thread="t", on_busy="replace")
    assert run.output == "hello"
    assert_valid(run.state.messages[:-1])
    assert "may or may not have run" in results(run)[0].content


@pytest.mark.parametrize("api", APIS)
def test_a_new_message_after_a_cancel_during_a_tool_is_accepted(rt, api, monkeypatch):
    """Scenario 25."""
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")

    async def slow():
        await asyncio.sleep(60)

    def quick():
        return "ready"

    with ProviderServer(Reply(calls=[("slow", {}), ("quick", {})], thinking="Both."), "hello") as server:
        agent = Agent("agent", model=server.model(api), tools=[slow, quick])
        for event in rt.stream(agent, "go", thread="t"):
            if (event.kind, getattr(event, "node", None), getattr(event, "status", None)) == (
                "task",
                "tool",
                "completed",
            ):
                rt.cancel(event.run_id)
        run = rt.run(agent, "never mind", thread="t")
    assert run.output == "hello"
    assert [m.role for m in run.state.messages] == ["user", "assistant", "tool", "tool", "user", "assistant"]
    assert {result.tool_name: result.tool_is_error for result in results(run)} == {"slow": True, "quick": False}


async def stalling(request):
    if request.messages[-1].content != "tell a story":
        return "hello"
    for delta in [Delta("Twice"), Delta(kind="restart"), Delta("hm", kind="thinking"), Delta("Once "), Delta("upon")]:
        request.on_delta(delta)
    await asyncio.sleep(60)


def test_a_reply_cancelled_midway_is_shown_as_incomplete_and_never_sent(workspace):
    """Scenario 29."""
    agent, model = scripted(stalling)
    with Runtime(workspace) as rt:
        for event in rt.stream(agent, "tell a story", thread="t"):
            if isinstance(event, CustomEvent) and isinstance(event.value, dict):
                cancelled = rt.cancel(event.run_id)
    with Runtime(workspace) as rt:
        partial = incomplete_reply(rt.events(cancelled.id))
        assert (partial.content, partial.stop_reason) == ("Once upon", "incomplete")
        run = rt.run(agent, [partial, "say hello"], thread="t")
        assert said(model.requests[-1].messages) == ["tell a story", "say hello"]
        assert incomplete_reply(rt.events(run.id)) is None


def test_a_reply_that_fails_midway_is_incomplete_until_the_run_is_resumed(rt):
    failed = threading.Event()

    def reply(request):
        if failed.is_set():
            return "Once more."
        failed.set()
        request.on_delta(Delta("Once "))
        raise ModelError("the stream ended")

    run = failure(rt.run, scripted(reply)[0], "go").run
    assert incomplete_reply(rt.events(run.id)).content == "Once "
    assert said(rt.resume(run.id).state.messages) == ["go", "Once more."]
    assert incomplete_reply(rt.events(run.id)) is None


def test_deltas_appear_in_the_stream(rt):
    events = list(rt.stream(Agent("agent", ScriptedModel(["one two three"])), "count"))
    *deltas, draft = [event.value for event in events if event.kind == "custom"]
    assert (deltas, draft["text"]) == ([Delta("one "), Delta("two "), Delta("three")], "one two three")
