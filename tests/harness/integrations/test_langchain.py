"""What only LangChain has, and moving threads out of LangGraph."""

import asyncio
import operator
from contextlib import ExitStack
from typing import Annotated, TypedDict

import pytest

from perdure import START, Agent, AsyncRuntime, Context, Graph, GraphError, Outcome, workflow
from perdure.testing import ScriptedModel
from tests.provider_server import Fault, Reply
from tests.support import failure

from .kits import GO, PAY, LangChain, chat_with, replayed, then_asking


@pytest.mark.parametrize("place", ["before", "after"])
def test_its_own_retries_repeat_a_model_call_and_never_a_lost_payment(server, rt, paid, place):
    from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware

    def pay(cents: int) -> str:
        paid.append(cents)
        raise TimeoutError

    retries = [ModelRetryMiddleware(initial_delay=0, jitter=False), ToolRetryMiddleware(initial_delay=0, jitter=False)]
    server.script = [Fault(500), PAY, "Paid."]
    [question] = rt.run(chat_with(LangChain(server.url, [pay], **{place: retries})), GO).questions
    assert (rt.answer(question.id, Outcome.done("paid")).output, paid) == ("Paid.", [5])


def test_its_checkpointer_gets_each_message_once_and_commands_replay(server, rt, pay, paid):
    from langchain.agents import AgentState
    from langchain.agents.middleware import ModelCallLimitMiddleware, ToolCallLimitMiddleware
    from langchain.tools import ToolRuntime, tool
    from langchain_core.messages import ToolMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    class State(AgentState):
        seat: int
        fares: Annotated[int, operator.add]

    @tool(description="Chooses a seat.")
    def choose(runtime: ToolRuntime) -> Command:
        paid.append("chosen")
        told = ToolMessage("chosen", tool_call_id=runtime.tool_call_id)
        return Command(update={"seat": 7, "fares": 10, "messages": [told]})

    limits = [ModelCallLimitMiddleware(thread_limit=5), ToolCallLimitMiddleware(thread_limit=3)]  # just enough
    options = {"checkpointer": InMemorySaver(), "state_schema": State, "before": limits}
    agent = LangChain(server.url, [choose, pay], {"pay": {"approval": True}}, **options).agent

    @workflow
    def chat(prompt: str):
        state = agent.invoke({"messages": [("user", prompt)]}, {"configurable": {"thread_id": "1"}})
        return [state["seat"], state["fares"], [message.type for message in state["messages"]]]

    server.script = ["Hello.", Reply(calls=[("choose", {})]), PAY, PAY, "Paid."]
    agent.invoke({"messages": [("user", "Hello")]}, {"configurable": {"thread_id": "1"}})
    run = rt.run(chat, GO)
    for _ in range(2):
        run = rt.answer(run.questions[0].id, True)
    assert run.output == [7, 10, ["human", "ai", "human", *["ai", "tool"] * 3, "ai"]] and paid == ["chosen", 5, 5]


@pytest.fixture
def tally():
    """Makes an agent whose input, middleware and tool all add to the state. Its model needs no server."""
    from langchain.agents import AgentState, create_agent
    from langchain.agents.middleware import after_model, before_agent
    from langchain.tools import ToolRuntime, tool
    from langchain_core.language_models.fake_chat_models import FakeMessagesListChatModel
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    from perdure.integrations.langchain import PerdureMiddleware

    class State(AgentState):
        log: Annotated[list[str], operator.add]
        deltas: Annotated[list[str], DeltaChannel(add_all)]
        left: int

    class Model(FakeMessagesListChatModel):
        def bind_tools(self, *_, **__):
            return self

        def _generate(self, messages, *_, **__):
            calls = [{"name": "note", "args": {}, "id": "1"}] * (messages[-1].type == "human")
            if not calls and failures:
                raise failures.pop()
            return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])

    @tool(description="Notes.")
    def note(runtime: ToolRuntime) -> Command:
        return Command(update={"log": ["tool"], "messages": [ToolMessage("", tool_call_id=runtime.tool_call_id)]})

    @before_agent
    def greet(state, runtime):
        return {"log": ["before"]}

    @after_model(state_schema=State)
    def count(state, runtime):
        return {"deltas": ["model"], "left": state.get("left", 100) - 1}

    failures, middleware = [], [greet, count, PerdureMiddleware()]
    agent = create_agent(Model(responses=[]), [note], middleware=middleware, checkpointer=InMemorySaver())
    agent.failures = failures
    return agent


def turn(text):
    return {"messages": text, "log": [text], "deltas": [text]}


def fields(state):
    return [state["log"], state["deltas"], state["left"], len(state["messages"])]


@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_replay_and_a_retry_leave_each_field_as_one_run_does(rt, tally, durability):
    async def run():
        await tally.ainvoke(turn("a"), on("ours"), durability=durability)
        tally.failures[:] = [OSError()] * (not tries)
        tries.append(1)
        return fields(
            await tally.with_retry(wait_exponential_jitter=False).ainvoke(turn("b"), on("ours"), durability=durability)
        )

    tries, expected = [], [fields(tally.invoke(turn(text), on("bare"))) for text in "ab"][-1]
    assert replayed(rt, rt.run(then_asking(run), {})).output == expected


@pytest.mark.parametrize(
    "durability, said",
    [
        ("exit", lambda text: text),
        ("async", lambda text: [("user", "For example"), ("ai", "Like so"), ("user", text)]),
        ("async", lambda text: [{"role": "user", "content": text, "id": text}]),
    ],
    ids=["no history", "several messages", "ids of its own"],
)
def test_each_turn_of_a_replay_has_the_messages_that_it_had(rt, tally, durability, said):
    @workflow
    def chat(ctx: Context):
        states = [tally.invoke({"messages": said(text)}, on("1"), durability=durability) for text in "ab"]
        seen.append([[f"{each.type} {each.text}" for each in state["messages"]] for state in states])
        for _ in range(2):
            ctx.ask("Done?", bool)

    seen = []
    tally.invoke(turn("before"), on("1"))
    replayed(rt, replayed(rt, rt.run(chat, {})))
    assert seen == [seen[0]] * 3


@pytest.mark.parametrize("how", ["exit", "update_state"])
def test_a_replay_keeps_a_message_that_came_with_no_history(rt, tally, how):
    async def run():
        await tally.ainvoke(turn("ours"), on("1"))

    run_so_far = rt.run(then_asking(run), {})
    if how == "exit":
        tally.invoke(turn("theirs"), on("1"), durability="exit")
    else:
        tally.update_state(on("1"), {"messages": "theirs"})
    replayed(rt, run_so_far)
    assert [each.text for each in tally.get_state(on("1")).values["messages"] if each.text] == ["theirs", "ours"]


def test_a_field_of_the_input_says_whose_job_it_is(rt, tally):
    users = ["bob", "ann"]
    run = rt.run(then_asking(lambda: tally.ainvoke({"messages": "Pay", "log": [users.pop()]}, on("1"))), {})
    assert "input.log[0] = 'bob'" in str(failure(replayed, rt, run))


def test_a_replay_keeps_what_other_turns_added_to_the_thread(rt, tally):
    @workflow
    def chat(ctx: Context, text: str):
        tally.invoke(turn(text), on("1"))
        for _ in range(2):
            ctx.ask("Done?", bool)

    runs = [rt.run(chat, {"text": text}) for text in "ab"]
    tally.invoke(turn("c"), on("1"))
    for index in (0, 1, 1, 0):
        runs[index] = replayed(rt, runs[index])
    log, deltas, _, messages = fields(tally.get_state(on("1")).values)
    assert sorted(log) == sorted([*"abc", *["before", "tool"] * 3])
    assert (sorted(deltas), messages) == ([*"abc", *["model"] * 6], 12)


def test_its_own_interrupts_replay(server, rt, pay, paid):
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.types import Command

    async def run():
        options = {"before": [HumanInTheLoopMiddleware({"pay": True})], "checkpointer": InMemorySaver()}
        agent, config = LangChain(server.url, [pay], **options).agent, {"configurable": {"thread_id": "1"}}
        await agent.ainvoke({"messages": [("user", "Pay")]}, config)
        return (await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), config))["messages"][
            -1
        ].content

    server.script = [PAY, "Paid."]
    assert replayed(rt, rt.run(then_asking(run), {})).output == "Paid." and paid == [5]


def test_a_blocking_call_in_an_async_workflow_is_named(server, rt, pay):
    async def run():
        return LangChain(server.url, [pay]).run_sync("Pay")

    cause = failure(rt.run, then_asking(run), {}).__cause__
    assert isinstance(cause, GraphError) and "ainvoke" in str(cause)


class Notes(TypedDict, total=False):
    log: Annotated[list[str], operator.add]


@pytest.fixture(params=["sqlite", "postgres"])
def saver(request, tmp_path, schema):
    from langgraph.checkpoint.postgres import PostgresSaver
    from langgraph.checkpoint.sqlite import SqliteSaver

    with ExitStack() as stack:
        if request.param == "sqlite":
            saver = stack.enter_context(SqliteSaver.from_conn_string(str(tmp_path / "theirs.db")))
        else:
            saver = stack.enter_context(PostgresSaver.from_conn_string(request.getfixturevalue("postgres").url()))
            saver.conn.execute(f"CREATE SCHEMA {schema}")
            saver.conn.execute(f"SET search_path = {schema}")
        saver.setup()
        yield saver


def on(thread):
    return {"configurable": {"thread_id": thread}}


def test_idle_threads_move_and_the_others_are_left_with_the_reason(saver, rt):
    from langgraph.graph import StateGraph
    from langgraph.types import Command, interrupt

    from perdure.integrations.langgraph import import_threads

    def work(state):
        return {"log": [interrupt("Go on?") if state["log"][-1] == "ask" else str(1 // len(state["log"][-1]))]}

    theirs = StateGraph(Notes).add_node(work).add_edge("__start__", "work").compile(saver)
    theirs.invoke({"log": ["a"]}, on("idle"))
    theirs.invoke({"log": ["ask"]}, on("asking"))
    theirs.invoke({"log": ["a"]}, on("paused"), interrupt_before=["work"])
    with pytest.raises(ZeroDivisionError):
        theirs.invoke({"log": [""]}, on("failed"))

    ours = Graph("notes", Notes)
    ours.add_node("work", lambda state: {"log": ["here"]})
    ours.add_edge(START, "work")
    result = import_threads(rt, saver, ours, labels=lambda thread: {"user": thread})
    assert result.moved == ["idle"] and [reason.split(".")[0] for reason in result.left.values()] == [
        "It waits at an interrupt",
        "Its last run failed",
        "Its last run has not ended",
    ]
    run = rt.run(ours, {"log": ["b"]}, thread="idle")
    assert (run.state["log"], run.labels) == (["a", "1", "b", "here"], {"user": "idle"})

    theirs.invoke(Command(resume="yes"), on("asking"))
    again = import_threads(rt, saver, ours)
    assert again.moved == ["asking"] and "here already" in again.left["idle"] and rt.verify() == []


def test_a_conversation_moves_to_an_agent(server, workspace, pay, tmp_path):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    from perdure.integrations.langgraph import import_threads

    ours = Agent("support", ScriptedModel(lambda request: " ".join(each.content for each in request.messages)))

    async def main():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver, AsyncRuntime(workspace) as rt:
            await LangChain(server.url, [pay], checkpointer=saver).agent.ainvoke({"messages": "Pay"}, on("7"))
            assert (await import_threads(rt, saver, ours)).moved == ["7"]
            assert len(await rt.history.list_messages((await rt.runs())[0].id)) == 4
            return await rt.run(ours, "Thanks", thread="7")

    server.script = [PAY, "Paid."]
    assert asyncio.run(main()).output == "Pay  receipt 1 Paid. Thanks"


def add_all(state, updates):
    return [*(state or ()), *(each for update in updates for each in update)]


def test_a_delta_channel_needs_the_compiled_graph(rt):
    from langgraph.channels.delta import DeltaChannel
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import StateGraph

    from perdure.integrations.langgraph import import_threads

    state = TypedDict("State", {"log": Annotated[list[str], DeltaChannel(add_all)]})  # noqa: UP013
    builder = StateGraph(state).add_node("work", lambda state: {"log": ["b"]}).add_edge("__start__", "work")
    (theirs := builder.compile(InMemorySaver())).invoke({"log": ["a"]}, on("1"))
    ours = Graph("notes", Notes)
    ours.add_node("work", lambda state: None)
    ours.add_edge(START, "work")
    assert "compiled graph" in import_threads(rt, theirs.checkpointer, ours).left["1"]
    assert import_threads(rt, theirs, ours).moved == ["1"] and rt.runs()[0].state == {"log": ["a", "b"]}


def test_an_inner_agent_with_no_adapter_is_counted_and_watched(server, rt, pay, paid):
    def clerk() -> str:
        return LangChain(server.url, [pay], name="clerk", is_durable=False).run_sync("Pay it")

    server.script = [Reply(calls=[("clerk", {})]), PAY, Fault(400)]
    run = rt.run(chat_with(LangChain(server.url, [clerk])), GO)
    assert ([each.kind for each in run.questions], paid, run.usage.input_tokens) == (["unknown_outcome"], [5], 200)


def test_a_middlewares_own_call_of_a_model_is_counted(server, rt):
    from langchain.agents.middleware import wrap_model_call

    @wrap_model_call
    def summarize(request, handler):
        request.model.invoke("Sum it up")
        return handler(request)

    server.script = ["In short.", "Hello."]
    assert rt.run(chat_with(LangChain(server.url, before=[summarize]), sync=True), GO).usage.input_tokens == 200


def test_the_text_of_a_message_is_stored_as_a_string(rt):
    from langchain_core.messages import AIMessage

    @workflow
    def say(text: str) -> str:
        return AIMessage(text).text

    output = rt.get(rt.run(say, {"text": "Paid."}).id).output
    assert (type(output), output) == (str, "Paid.")
