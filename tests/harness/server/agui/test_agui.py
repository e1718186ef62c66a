"""The AG-UI endpoint, driven by the official client and by bare requests."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from perdure import Agent, Context, Delta, Message, ModelError, ModelReply, ToolCall, tool, workflow
from perdure.server import Caller
from perdure.testing import ScriptedModel, call
from tests.harness.server.support import refusal, serving

HERE = Path(__file__).parent

refunds = []


@tool(approval=True)
def refund(cents: int) -> str:
    refunds.append(cents)
    return f"refunded {cents}"


@workflow
async def survey(topic: str, ctx: Context) -> str:
    ctx.emit({"message": {"role": "assistant", "content": f"So, {topic}."}})
    return f"{await ctx.ask('How many stars?', int)} stars"


class Gated:
    """Stops in the middle of its first reply until a file exists."""

    def __init__(self, gate):
        self.gate, self.calls = gate, 0

    async def complete(self, request):
        self.calls += 1
        if request.turn:
            return ModelReply(Message(role="assistant", content=["It is refunded.", "Goodbye."][request.turn - 1]))
        request.on_delta(Delta("One "))
        while not self.gate.exists():
            await asyncio.sleep(0.01)
        calls = [ToolCall(id="c1", name="refund", arguments='{"cents": 500}')]
        return ModelReply(Message(role="assistant", content="One moment.", tool_calls=calls))


def test_the_official_client_holds_a_conversation_with_an_approval(workspace, gate):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("node and npm are not installed")
    if not (HERE / "node_modules").exists():
        install = ["npm", "install", "--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts"]
        subprocess.run(install, cwd=HERE, check=True, capture_output=True)
    refunds.clear()
    example = (HERE.parents[3] / "docs" / "frameworks.md").read_text().split("```js\n")[1].split("```")[0]
    with serving(workspace, [Agent("support", model := Gated(gate), tools=[refund]), survey], work=False) as http:
        done = subprocess.run(
            ["node", HERE / "client.mjs", f"{http.base_url}/".rstrip("/") + "/", gate, example], capture_output=True
        )
    assert done.returncode == 0, done.stderr.decode()
    seen = json.loads(done.stdout.splitlines()[-1])

    assert (seen["beforeTheDrop"], seen["text"]) == ("One ", "One moment.")
    assert (seen["interrupt"]["reason"], seen["interrupt"]["toolCallId"]) == ("tool_call", seen["callId"])
    assert seen["afterReload"] == [["user", "Refund A1"], ["assistant", "One moment."]]
    assert seen["conversation"][2:] == [
        ["tool", "refunded 400"],
        ["assistant", "It is refunded."],
        ["user", "Thanks"],
        ["assistant", "Goodbye."],
    ]
    assert (seen["result"], refunds, model.calls) == ("It is refunded.", [400, 500], 3 + 2)  # with the example's
    assert seen["workflow"] == [["user", "tea"], ["assistant", "So, tea."], ["assistant", "4 stars"]]


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    def authenticate(request):
        role, tenant = request.headers["x-caller"].split()
        return Caller(role, role=role, labels={"tenant": tenant})

    def reply(request):
        said = request.messages[-1]
        if said.content == "Fail":
            return ModelError("The model is down.")
        return call(refund, cents=5) if said.content == "Refund" else f"{len(said.images)} {said.content}"

    graphs = [Agent("support", ScriptedModel(reply), tools=[refund]), survey]
    with serving(tmp_path_factory.mktemp("agui"), graphs, authenticate=authenticate) as client:
        yield client


def post(http, thread, said=None, caller="user acme", graph="support", **more):
    messages = [{"id": str(said)[:50], "role": "user", "content": said}] if said else []
    body = {"threadId": thread, "runId": "r", "messages": messages, **more}
    return http.post(f"/api/agui/{graph}", json=body, headers={"x-caller": caller})


def events(response):
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]


def resolved(ending, payload=None, status="resolved"):
    return [{"interruptId": ending["outcome"]["interrupts"][0]["id"], "status": status, "payload": payload}]


def test_an_approval_is_for_those_who_may_give_it(http):
    refunds.clear()
    waiting = events(post(http, "roles", "Refund"))[-1]
    refusal(post(http, "roles", resume=resolved(waiting, True)), 403, "forbidden")
    refusal(post(http, "roles", caller="admin globex", resume=resolved(waiting, True)), 404, "not_found")
    refusal(post(http, "other", caller="admin acme", resume=resolved(waiting, True)), 404, "not_found")
    misspelt = resolved(waiting, {"approved": True, "editedArguments": {"cents": 1}})
    refusal(post(http, "roles", caller="approver acme", resume=misspelt), 422, "invalid_input")
    assert events(post(http, "roles", resume=resolved(waiting, status="cancelled")))[-1] == waiting
    assert [event["type"] for event in events(post(http, "roles", caller="admin globex"))] == [
        "RUN_STARTED",
        "RUN_FINISHED",
    ]
    assert not refunds

    for _ in range(2):  # the second is a client that did not hear the end of the first
        ending = events(post(http, "roles", caller="approver acme", resume=resolved(waiting, True)))[-1]
        assert (ending["result"], refunds) == ("0 refunded 5", [5])


def test_a_message_while_an_approval_waits_is_answered(http):
    waiting = events(post(http, "steered", "Refund"))[-1]
    *_, snapshot, ending = events(post(http, "steered", "Hello"))
    assert (snapshot["messages"][-1]["content"], ending) == ("0 Hello", waiting | {"outcome": ending["outcome"]})
    assert ending["outcome"]["interrupts"][0]["id"] == waiting["outcome"]["interrupts"][0]["id"]


def test_pictures_failures_and_abandoned_questions(http):
    picture = {"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}}
    *_, snapshot, ending = events(post(http, "seen", [picture, {"type": "text", "text": "What?"}]))
    assert (snapshot["messages"][0]["content"][0], ending["result"]) == (picture, "1 What?")
    refusal(post(http, "seen", [{"type": "audio"}]), 422, "invalid_input")

    ending = events(post(http, "failing", "Fail"))[-1]
    assert ending["type"] == "RUN_ERROR" and "The model is down." in ending["message"]

    waiting = events(post(http, "left", "tea", graph="survey"))[-1]
    ending = events(post(http, "left", graph="survey", resume=resolved(waiting, status="cancelled")))[-1]
    assert ending["outcome"] == {"type": "cancelled"}
