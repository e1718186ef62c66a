"""What only pydantic-ai has, and its own suite for durable engines."""

import asyncio
from contextlib import suppress

import pytest

from perdure import Agent, Delta, Image, InvalidInput, Limits, Message, ModelError, Outcome, tool
from tests.bench import frameworks
from tests.provider_server import Fault, Reply, overflow
from tests.support import failure

from .kits import GO, PAY, PydanticAI, Seat, chat_with, replayed, results_in, then_asking


def test_an_agent_needs_no_name_model_or_toolset_ids(server, rt, pay, paid):
    from pydantic_ai import Agent as Theirs
    from pydantic_ai import FunctionToolset

    from perdure.integrations.pydantic_ai import PerdureDurability

    def look_up() -> str:
        paid.append("looked")
        return "found"

    async def run():
        return (await agent.run("Pay", model=PydanticAI.model(server.url), toolsets=[FunctionToolset([pay])])).output

    agent = Theirs(toolsets=[lambda ctx: FunctionToolset([look_up])], capabilities=[PerdureDurability()])
    server.script = [Reply(calls=[("look_up", {})]), PAY, "Paid."]
    assert replayed(rt, rt.run(then_asking(run), {})).output == "Paid." and paid == ["looked", 5]


def test_its_own_approvals_go_to_the_inbox_and_its_retries_replay(server, rt, paid):
    from pydantic_ai import ModelRetry

    kit = PydanticAI(server.url)

    @kit.agent.tool_plain(requires_approval=True)
    def pay(cents: int) -> str:
        paid.append(cents)
        if len(paid) == 1:
            raise ModelRetry("Once more.")
        return "paid"

    server.script = [PAY, PAY, "Paid."]
    run = rt.run(chat_with(kit), GO)
    for _ in range(2):
        run = rt.answer(run.questions[0].id, True)
    assert (run.output, paid) == ("Paid.", [5, 5]) and "Once more." in results_in(server.bodies[-1])[0]


def test_an_output_function_is_called_once_unless_it_makes_steps_of_its_own(server, rt, pay, paid):
    from pydantic_ai import ModelRetry

    def book(row: int):
        paid.append(row)
        if row == 13:
            raise ModelRetry("It is taken.")
        return [Seat(row=row)]

    async def hand_over(task: str) -> str:
        return await clerk.run(task)

    async def run():
        return [repr(await PydanticAI(server.url, output=fn).run("Go")) for fn in (book, hand_over)]

    clerk = PydanticAI(server.url, [pay], {"pay": {"approval": True}}, name="clerk")
    answers = [Reply(calls=[("final_result", each)]) for each in ({"row": 13}, {"row": 7}, {"task": "Pay"})]
    server.script = [*answers, PAY, "Paid."]
    [question] = rt.run(then_asking(run), {}).questions
    assert (replayed(rt, rt.answer(question.id, True)).output, paid) == (["[Seat(row=7)]", "'Paid.'"], [13, 7, 5])


def test_its_own_timeout_does_not_tell_the_model_to_try_again(server, rt):
    async def pay(cents: int) -> str:
        await asyncio.Event().wait()

    server.script = [PAY, "Paid."]
    [question] = rt.run(chat_with(PydanticAI(server.url, [pay], tool_timeout=0.01)), GO).questions
    assert question.kind == "unknown_outcome" and rt.answer(question.id, Outcome.done("paid")).output == "Paid."


def test_an_mcp_tool_is_called_once(server, rt, paid):
    from mcp.server.mcpserver import MCPServer
    from pydantic_ai.mcp import MCPToolset

    bank = MCPServer("bank")

    @bank.tool()
    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    server.script, kit = [PAY, "Paid."], PydanticAI(server.url, toolsets=[MCPToolset(bank)])
    assert replayed(rt, rt.run(then_asking(lambda: kit.run("Pay")), {})).output == "Paid." and paid == [5]


def test_its_models_serve_our_agent(server, rt, pay, paid, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.script = [Reply(calls=[("pay", {"cents": 5})], thinking="I should pay."), '{"row": 7}']
    agent = Agent("clerk", "pydantic-ai:anthropic:claude-sonnet-5-5", "Be brief.", tools=[tool(pay)], output=Seat)
    prompt = Message(role="user", content="Pay", images=[Image.from_bytes(PNG, "image/png")])
    events = list(rt.stream(agent, prompt, limits=Limits(cost_usd=1)))
    run = rt.get(events[0].run_id)
    assert (run.output, paid, run.usage.tokens) == (Seat(row=7), [5], 240) and run.usage.cost_usd > 0
    deltas = [event.value for event in events if isinstance(getattr(event, "value", None), Delta)]
    assert "".join(delta.text for delta in deltas) == 'I should pay.{"row": 7}'
    sent = server.bodies[-1]
    assert (
        "Be brief." in str(sent["system"])
        and "signed-" in str(sent["messages"][1])
        and "image" in str(sent["messages"][0])
    )


PNG = b"\x89PNG\r\n\x1a\n"


def test_its_models_fail_as_ours_do(server, rt):
    from perdure.integrations.pydantic_ai import PydanticAIModel

    agent = Agent("clerk", PydanticAIModel(PydanticAI.model(server.url)))
    cases = [
        (overflow("openai"), "ContextOverflow"),
        (Fault(500), "ModelError"),
        (Reply("Ha", stop="truncated"), "ReplyTruncated"),
    ]
    for entry, kind in cases:
        server.script = [entry]
        cause = failure(rt.run, agent, "Hello").__cause__
        assert isinstance(cause, ModelError) and type(cause).__name__ == kind
    with pytest.raises(InvalidInput, match="cannot make the model"):
        rt.run(Agent("lost", "pydantic-ai:nobody:nothing"), "Hello")


def test_the_benchmark_runs():
    assert frameworks.measure("perdure", 3)["bytes"] > frameworks.measure("bare", 3)["bytes"] == 0


def test_options_follow_a_tool_that_is_prefixed_or_renamed(server, rt, pay, paid):
    from pydantic_ai import FunctionToolset

    toolsets = [FunctionToolset([pay]).renamed({"send": "pay"}).prefixed("bank")]
    server.script = [Reply(calls=[("bank_send", {"cents": 5})])]
    run = rt.run(chat_with(PydanticAI(server.url, tools={"pay": {"approval": True}}, toolsets=toolsets)), GO)
    assert ([each.tool for each in run.questions], paid) == (["bank_send"], [])


def test_a_run_that_takes_the_place_of_an_earlier_one_asks_before_each_effect(server, rt, pay, paid):
    server.script, agent, prompts = [PAY, "Paid.", PAY, "Paid again."], PydanticAI(server.url, [pay]), ["Pay"]
    run = rt.run(then_asking(lambda: agent.run(prompts[-1])), {})
    prompts.append("Pay now")
    [question] = rt.resume(failure(replayed, rt, run).run.id).questions
    [question] = rt.answer(question.id, False).questions
    assert (question.kind, paid) == ("approval", [5])
    assert (rt.answer(question.id, True).output, paid) == ("Paid again.", [5, 5])


def test_inner_agents_with_no_adapter_may_overlap(server, rt, paid):
    has_paid, has_begun = asyncio.Event(), asyncio.Event()

    async def pay(cents: int) -> str:
        paid.append(cents)
        (has_begun if has_paid.is_set() else has_paid).set()
        await has_begun.wait()
        return "paid"

    async def both() -> str:
        first = asyncio.create_task(clerk.run("Pay"))
        await has_paid.wait()
        return await clerk.run("Pay") + await first

    clerk = PydanticAI(server.url, [pay], is_durable=False)
    server.script = [Reply(calls=[("both", {})]), PAY, PAY, "I paid.", "I paid.", "Paid."]
    assert (rt.run(chat_with(PydanticAI(server.url, [both])), GO).output, paid) == ("Paid.", [5, 5])


def test_inner_agents_with_no_adapter_are_counted_side_by_side_and_on_any_loop(server, rt, pay, paid):
    from pydantic_ai import RunContext

    clerk, outer = PydanticAI(server.url, [pay], output=Seat, is_durable=False), PydanticAI(server.url)

    @outer.agent.tool
    async def both(ctx: RunContext) -> str:
        await asyncio.gather(clerk.agent.run("Pay", usage=ctx.usage), clerk.agent.run("Pay"))
        return "done"

    @outer.agent.tool_plain
    def apart() -> str:
        return str(asyncio.run(clerk.run("Pay")))

    def reply(body):
        if "apart" in str(body["tools"]):
            return "Paid." if results_in(body) else Reply(calls=[("both", {}), ("apart", {})])
        return Reply(calls=[("final_result", {"row": 7})]) if results_in(body) else PAY

    server.default = reply
    run = rt.run(chat_with(outer, sync=True), GO)
    assert (run.output, paid, run.usage.input_tokens) == ("Paid.", [5, 5, 5], 800)


def test_an_inner_agent_with_no_adapter_does_not_call_again_after_a_timeout(server, rt, paid):
    async def pay(cents: int) -> None:
        paid.append(cents)
        await asyncio.Event().wait()

    async def delegate() -> str:
        return await PydanticAI(server.url, [pay], tool_timeout=0.01, is_durable=False).run("Pay")

    server.script, server.default = [Reply(calls=[("delegate", {})])], PAY
    [question] = rt.run(chat_with(PydanticAI(server.url, [delegate])), GO).questions
    assert (question.tool, paid) == ("delegate", [5]) and "'pay', which timed out" in question.prompt


def scripted(*parts, **options):
    """An agent whose model gives these in turn, and then the last again."""
    from pydantic_ai import Agent as Theirs
    from pydantic_ai import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    async def reply(messages, _):
        part = parts[min(len(messages) // 2, len(parts) - 1)]
        return ModelResponse([TextPart(part) if isinstance(part, str) else ToolCallPart(*part)])

    return Theirs(FunctionModel(reply), **options)


@pytest.mark.parametrize("case", ["then an adapter", "own loop", "own loop, approval"])
def test_an_inner_agent_with_no_adapter_is_stopped_on_any_loop_and_stops_the_next(rt, pay, paid, case):
    from pydantic_ai import ModelRetry

    from perdure.integrations.pydantic_ai import PerdureDurability

    def reject(answer: str) -> str:
        raise ModelRetry("No.")

    async def insist() -> str:
        for capabilities in ([], [PerdureDurability()] * (case == "then an adapter")):
            clerk = scripted(("pay", {"cents": 5}), "Paid.", tools=[pay], capabilities=capabilities)
            clerk.output_validator(reject)  # a failure that the messages do not show
            with suppress(Exception):
                await clerk.run("Pay")
        return "It failed."

    def apart() -> str:
        return asyncio.run(insist())

    delegate, asks = apart if "own loop" in case else insist, "approval" in case
    adapter = PerdureDurability(tools={"pay": {"approval": asks}})
    desk = scripted((delegate.__name__, {}), "Done.", tools=[delegate], capabilities=[adapter])
    chat = then_asking(lambda: desk.run("Pay"))
    if asks:
        assert "nobody can be asked to approve 'pay'" in str(failure(rt.run, chat, {})) and not paid
    else:
        assert ([each.kind for each in rt.run(chat, {}).questions], paid) == (["unknown_outcome"], [5])
