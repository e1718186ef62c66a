"""The models behind an agent and a journal."""

import json

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    ContextOverflow,
    InvalidInput,
    Limits,
    ModelError,
    ModelRefused,
    Price,
    ReplyTruncated,
    Runtime,
    tool,
)
from tests.provider_server import Fault, Reply, overflow
from tests.support import eventually, failure


@tool(approval=True)
def refund(order: str, cents: int) -> str:
    """Pay money back."""
    return f"{cents} for {order}"


class Verdict(BaseModel):
    paid: bool


def test_thinking_and_typed_output_across_two_runtimes(workspace, server, api):
    server.script = [Reply("Paying.", [("refund", {"order": "A1", "cents": 5})], "They are owed it."), '{"paid": true}']
    agent = Agent("support", server.model(api, price=Price(1, 10)), "Be brief.", [refund], output=Verdict)
    with Runtime(workspace) as rt:
        (question,) = rt.run(agent, "Refund A1").questions
    eventually(lambda: not server.connections)
    with Runtime(workspace, [agent]) as rt:
        run = rt.answer(question.id, True)
    assert run.output == Verdict(paid=True)
    assert (run.usage.tokens, run.usage.cost_usd) == (240, pytest.approx(0.0006))
    assert all(text in json.dumps(server.bodies[1]) for text in ("They are owed it.", "5 for A1"))


def test_the_ways_to_fail_are_told_apart_and_can_be_resumed(rt, server, api):
    agent = Agent("support", server.model(api))
    ways = [Reply("No.", stop="refusal"), Reply("So", stop="truncated"), overflow(api), Fault(401)]
    for way, kind in zip(ways, (ModelRefused, ReplyTruncated, ContextOverflow, ModelError), strict=True):
        server.script = [way, "Fine."]
        error = failure(rt.run, agent, "Hello")
        assert type(error.__cause__) is kind
        assert rt.resume(error.run.id).output == "Fine."


def test_no_key_reaches_the_workspace(workspace, server, api):
    key = "hunter2-" + "0123456789"
    server.script = [Fault(401, f"Rejected the key {key}"), "Fine."]
    with Runtime(workspace) as rt:
        rt.resume(failure(rt.run, Agent("support", server.model(api, api_key=key)), "Hello").run.id)
        stored = b"".join(path.read_bytes() for path in workspace.rglob("*.db*") if not path.name.endswith("-shm"))
    assert b"Rejected the key [key]" in stored
    assert key.encode() not in stored


def test_a_run_that_could_not_work_writes_nothing(rt, server):
    with pytest.raises(InvalidInput, match="Did you mean 'openai'"):
        rt.run(Agent("typo", "opnai:gpt-5"), "Hello")
    with pytest.raises(InvalidInput, match="price"):
        rt.run(Agent("local", "openai-chat:local"), "Hello", limits=Limits(cost_usd=1))
    assert (rt.runs(), server.requests) == ([], [])
