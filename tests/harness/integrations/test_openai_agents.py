"""What only the OpenAI Agents SDK has."""

import asyncio
from contextlib import suppress

import pytest

from perdure import ModelError, Outcome
from tests.provider_server import Fault, Reply
from tests.support import failure

from .kits import GO, MODEL, PAY, OpenAIAgents, chat_with, openai_client, replayed, results_in, then_asking

APPROVED = {"pay": {"approval": True}}


@pytest.mark.parametrize("wrapped", [False, True], ids=["agent", "handoff"])
def test_the_agents_that_it_hands_off_to_are_covered(server, rt, pay, paid, wrapped, caplog):
    from agents import handoff

    billing = OpenAIAgents.plain(server.url, [pay], name="billing")
    kit = OpenAIAgents(server.url, tools=APPROVED, handoffs=[handoff(billing) if wrapped else billing])
    server.script = [Reply(calls=[("transfer_to_billing", {})]), PAY, "Paid."]
    run = rt.answer(rt.run(chat_with(kit), GO).questions[0].id, True)
    assert (run.output, paid) == ("Paid.", [5])
    assert {line.key for line in rt.history.cost_by("agent")} == {"support", "billing"} and "tools=" not in caplog.text


def test_an_agent_as_a_tool_asks_and_is_resumed_and_not_started_again(server, rt, pay, paid):
    clerk = OpenAIAgents.plain(server.url, [pay], name="clerk").as_tool("clerk", "Pays.")
    server.script = [Reply(calls=[("clerk", {"input": "Pay"})]), PAY, Fault(500), "I paid.", "Paid."]
    [question] = rt.run(chat_with(OpenAIAgents(server.url, [clerk], APPROVED)), GO).questions
    stopped = failure(rt.answer, question.id, True)
    assert isinstance(stopped.__cause__, ModelError)
    assert (rt.resume(stopped.run.id).output, paid) == ("Paid.", [5])


@pytest.mark.parametrize("given", ["model", "model_provider"])
def test_a_model_from_the_run_config_and_a_session_are_covered(server, rt, pay, paid, given):
    from agents import OpenAIChatCompletionsModel, OpenAIProvider, RunConfig, Runner, SQLiteSession

    client = openai_client(server.url)
    config = {
        "model": OpenAIChatCompletionsModel(MODEL, client),
        "model_provider": OpenAIProvider(openai_client=client),
    }
    agent, lasting, lengths = OpenAIAgents(server.url, [pay], model=MODEL).agent, SQLiteSession("kept"), []

    async def run():
        session = lasting if given == "model" else SQLiteSession("lost with each try")
        for prompt in ("Pay", "Thanks"):
            await Runner.run(agent, prompt, session=session, run_config=RunConfig(**{given: config[given]}))
        lengths.append(len(await session.get_items()))

    server.script = [PAY, "Paid.", "Goodbye."]
    replayed(rt, rt.run(then_asking(run), {}))
    assert (paid, lengths) == ([5], [6, 6])


@pytest.mark.parametrize("kind", ["kept", "lost with each try", "cleared before each retry"])
def test_a_retry_takes_over_what_the_failed_run_left_in_the_session(server, rt, pay, paid, kind):
    from agents import Runner, SQLiteSession

    async def run():
        session = lasting if kind == "kept" else SQLiteSession("1")
        for _ in range(3):
            with suppress(Exception):
                await Runner.run(agent, "Pay", session=session)
                return [item.get("role") or item["type"] for item in await session.get_items()]
            if kind.startswith("cleared"):
                await session.clear_session()

    agent, lasting = OpenAIAgents(server.url, [pay]).agent, SQLiteSession("1")
    server.script = [PAY, Fault(400), PAY, Fault(400), "Paid."]
    items = replayed(rt, rt.run(then_asking(run), {})).output
    assert (items, paid) == (["user", *["function_call", "function_call_output"] * 2, "assistant"], [5, 5])
    assert len(server.bodies[-1]["input"]) == 5


def test_its_own_approvals_and_guardrails_replay(server, rt, pay, paid):
    from agents import GuardrailFunctionOutput, Runner, RunState, function_tool, input_guardrail

    @input_guardrail(run_in_parallel=False)
    async def polite(context, agent, said):
        return GuardrailFunctionOutput(None, (await Runner.run(judge, said)).final_output != "Fine.")

    judge = OpenAIAgents.plain(server.url, [pay], name="judge")
    agent = OpenAIAgents(server.url, [function_tool(pay, needs_approval=True)], input_guardrails=[polite]).agent

    async def run():
        state = await RunState.from_json(agent, (await Runner.run(agent, "Pay")).to_state().to_json())
        state.approve(state.get_interruptions()[0])
        return (await Runner.run(agent, state)).final_output

    server.script = ["Fine.", PAY, "Paid."]
    assert replayed(rt, rt.run(then_asking(run), {})).output == "Paid." and paid == [5]


def test_its_own_timeout_is_a_doubt_and_an_ordinary_error_is_told(server, rt, paid):
    from agents import function_tool

    async def pay(cents: int) -> str:
        await asyncio.Event().wait()

    def check() -> str:
        paid.append("checked")
        raise ValueError("no such order")

    tools = [
        function_tool(pay, timeout=0.01),
        function_tool(check, failure_error_function=lambda _, error: repr(error)),
    ]
    server.script = [Reply(calls=[("check", {})]), PAY, "Paid."]
    [question] = rt.run(chat_with(OpenAIAgents(server.url, tools)), GO).questions
    assert rt.answer(question.id, Outcome.done("paid")).output == "Paid." and paid == ["checked"]
    assert results_in(server.bodies[-1]) == ["ValueError('no such order')", "paid"]


def test_mcp_and_local_tools_are_called_once(rt, paid):
    from agents import Agent, CustomTool, Runner, ShellTool
    from agents.mcp import MCPServer
    from agents.testing import ScriptedModel, assistant_message, function_call
    from mcp import Client
    from mcp.server.mcpserver import MCPServer as Served

    from perdure.integrations.openai_agents import durable

    bank = Served("bank")

    @bank.tool()
    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    class InProcess(MCPServer):
        name, connect, cleanup, list_prompts, get_prompt = "bank", None, None, None, None

        async def list_tools(self, *args):
            async with Client(bank) as client:
                return (await client.list_tools()).tools

        async def call_tool(self, name, arguments):
            async with Client(bank) as client:
                return await client.call_tool(name, arguments)

    calls = [
        function_call("pay", {"cents": 5}, call_id="1"),
        {"type": "shell_call", "id": "2", "call_id": "2", "status": "completed", "action": {"commands": ["ls"]}},
        {"type": "custom_tool_call", "call_id": "3", "name": "note", "input": "hello"},
    ]
    tools = [
        ShellTool(lambda request: paid.append(request.data.action.commands[0]) or "files"),
        CustomTool("note", "Notes.", lambda context, text: paid.append(text) or "noted"),
    ]
    model = ScriptedModel([calls, [assistant_message("Done.")]])
    agent = durable(Agent("clerk", model=model, tools=tools, mcp_servers=[InProcess()]))

    async def run():
        return (await Runner.run(agent, "Go")).final_output

    assert replayed(rt, rt.run(then_asking(run), {})).output == "Done." and sorted(map(str, paid)) == [
        "5",
        "hello",
        "ls",
    ]


def test_a_plain_agent_may_hand_off_to_a_durable_one_that_a_deploy_renames(server, rt, pay, paid):
    from agents import Runner

    async def run():
        billing = OpenAIAgents(server.url, [pay], name=names.pop()).agent
        triage = OpenAIAgents.plain(server.url, name="triage", handoffs=[billing])
        return (await Runner.run(triage, "Pay")).final_output

    server.script, names = [Reply(calls=[("transfer_to_billing", {})]), PAY, "Paid."], ["refunds", "billing"]
    assert (replayed(rt, rt.run(then_asking(run), {})).output, paid) == ("Paid.", [5])


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("on_replay", ["resp_al", "its own", "resp_bo"])
def test_a_previous_response_id_must_lead_back_to_the_recorded_one(server, rt, pay, on_replay, is_streamed):
    from agents import Runner

    async def run():
        if is_streamed:
            result = Runner.run_streamed(agent, "Hello", previous_response_id=ids[-1])
            [_ async for _ in result.stream_events()]
        else:
            result = await Runner.run(agent, "Hello", previous_response_id=ids[-1])
        ids.append(result.last_response_id if on_replay == "its own" else on_replay)
        return result.final_output

    server.script, agent, ids = ["Hello, Al."], OpenAIAgents(server.url, [pay]).agent, ["resp_al"]
    first = rt.run(then_asking(run), {})
    if on_replay == "resp_bo":
        assert "earlier messages that differ" in str(failure(replayed, rt, first))
    else:
        assert replayed(rt, first).output == "Hello, Al."
