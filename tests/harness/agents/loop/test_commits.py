"""A model's reply is on disk before anything acts on it, and shares its commit with the tool's intent where it can."""

import json

import pytest

from perdure import Agent, Limits, Middleware, tool
from perdure.testing import ScriptedModel, call
from tests.support import stored

pytestmark = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


def on_disk(workspace):
    """Each record, with the time of its commit."""
    return [(json.loads(bytes(body)), at) for body, at in stored(workspace, "SELECT body, at FROM records ORDER BY id")]


def replies(workspace):
    return [at for record, at in on_disk(workspace) if (record["k"], record.get("node")) == ("done", "model")]


@pytest.mark.parametrize("calls", [1, 3])
def test_the_reply_and_the_intents_of_its_calls_are_one_commit(rt, workspace, calls):
    async def pay(who: int) -> str:
        return "paid"

    rt.run(Agent("a", ScriptedModel([[call(pay, who=n) for n in range(calls)], "done"]), tools=[pay]), "go")
    assert [at for record, at in on_disk(workspace) if record["k"] == "call"] == replies(workspace)[:1] * calls


@pytest.mark.parametrize("first", ["tool", "idempotent tool", "approval rule", "middleware", "toolset"])
@pytest.mark.parametrize("concurrency", [1, 256])
def test_the_reply_is_on_disk_before_the_users_code_runs(rt, workspace, first, concurrency):
    seen = {}

    def look(who):
        if model.requests:
            seen.setdefault(who, len(replies(workspace)))

    async def rule():
        look("approval rule")
        return False

    @tool(idempotent=first == "idempotent tool", approval=first == "approval rule" and rule)
    async def pay() -> str:
        look(first if first.endswith("tool") else "the tool")
        return "paid"

    class Layer(Middleware):
        async def tool(self, call, proceed, ctx):
            look("middleware")
            return await proceed(call)

    class Tools:
        async def list_tools(self):
            look("toolset")
            return [pay]

    model = ScriptedModel([call(pay), "done"])
    agent = Agent(
        "a", model, tools=[Tools() if first == "toolset" else pay], middleware=[Layer()] * (first == "middleware")
    )
    assert rt.run(agent, "go", limits=Limits(concurrency=concurrency)).output == "done"
    assert next(iter(seen.items())) == (first, 1)
