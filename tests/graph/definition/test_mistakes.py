"""The mistakes that a newcomer makes. Each is refused, as early as it can be, with what to write instead."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated, TypedDict

import pytest

from perdure import END, START, Agent, Graph, GraphError, InvalidInput, Message, NotFound, Runtime, Send, append, tool
from perdure.testing import ScriptedModel
from tests.support import State, chain, failure


class Notes(TypedDict):
    log: Annotated[list[str], append]
    title: str


@tool(approval=True)
def pay(value) -> str:
    return "paid"


def agent(*replies, **options):
    return Agent("agent", ScriptedModel(replies), **options)


def added(node):
    graph = Graph("graph", State)
    graph.add_node("node", node)
    graph.add_edge(START, "node")
    graph.check()
    return graph


def quoted_end():
    graph = added(lambda state: None)
    graph.add_edge("node", "END")
    graph.check()


BEFORE_A_RUN = {
    "a tool as a node": (lambda: added(pay), "as_node"),
    "a node with config": (lambda: added(lambda state, config: None), "ctx.thread"),
    "a node with a store": (lambda: added(lambda state, *, store: None), "ctx.store"),
    "a router with ctx": (
        lambda: Graph("graph", State).add_conditional_edges(START, lambda state, ctx: END, [END]),
        "only the state",
    ),
    "END in quotes": (quoted_end, "without quotes"),
    "text as a prompt": (lambda: agent().as_node(prompt="Hello"), "prompt=lambda state: 'Hello'"),
    "a dict as a tool's arguments": (lambda: pay.as_node({"value": 1}), "arguments=lambda"),
    "a type as a node's output": (lambda: agent().as_node(prompt=str, output=["log"]), "a field's name"),
    "an agent's unknown field": (lambda: added(agent().as_node(prompt=str, output="valu")), "mean 'value'"),
    "a conversation's unknown field": (lambda: added(agent().as_node(messages="log", output="valu")), "mean 'value'"),
    "a tool's unknown field": (lambda: added(pay.as_node(output="valu")), "mean 'value'"),
    "a list as instructions": (lambda: agent(instructions=["Be brief."]), "instructions"),
    "a tool's name in place of it": (lambda: tool("search"), r"@tool\(name='search'\)"),
}


@pytest.mark.parametrize("mistake", BEFORE_A_RUN)
def test_a_mistake_in_building_is_refused_before_any_run(mistake):
    build, advice = BEFORE_A_RUN[mistake]
    with pytest.raises(GraphError, match=advice):
        build()


@pytest.mark.parametrize(
    ("state", "node", "advice"),
    [
        (State, lambda state: state, "only the fields to change"),
        (Notes, lambda state: {**state, "title": "new"}, "only the new items"),
        (State, lambda state: [Send("node0", 1)], "Command(goto=...)"),
        (State, lambda state: END, "Command(goto=...)"),
    ],
    ids=["the model", "the dict", "sends", "a target"],
)
def test_a_node_that_returns_no_update_changes_nothing(rt, state, node, advice):
    given = {"log": ["once"]} | ({"title": ""} if state is Notes else {})
    failed = failure(rt.run, chain(node, state=state), given)
    assert isinstance(failed.__cause__, InvalidInput) and advice in str(failed)
    assert dict(failed.run.state)["log"] == ["once"]


def test_the_names_of_langgraph_say_what_to_use(rt):
    with pytest.raises(ImportError, match=r"ctx\.ask"):
        from perdure import interrupt  # noqa: F401
    graph = chain(lambda state: None)
    for owner, name, advice in [(graph, "compile", "nothing to compile"), (agent(), "invoke", r"rt\.run")]:
        with pytest.raises(AttributeError, match=advice):
            getattr(owner, name)
    with pytest.raises(AttributeError, match=r"no attribute 'add_nod'$"):
        graph.add_nod  # noqa: B018
    with pytest.raises(TypeError, match=r"run\.state"):
        rt.run(graph, {})["log"]


def test_one_result_is_an_item_of_a_field_that_appends(rt):
    graph = chain(agent("one").as_node(prompt=lambda state: "Go", output="log"))
    assert rt.run(graph, {"log": ["none"]}).state.log == ["none", "one"]

    several = agent({"value": ["two", "three"]}, output=list[str])
    assert rt.run(chain(several.as_node(prompt=lambda state: "Go", output="log")), {}).state.log == ["two", "three"]
    assert rt.run(chain(tool(pay, approval=False).as_node(output="log")), {}).state.log == ["paid"]

    graph = chain(agent("four").as_node(messages="value", prompt=lambda state: "Go", output="log"))
    assert rt.run(graph, {"value": []}).state.log == ["four"]


@pytest.mark.parametrize("given", [("user", "Hi"), [("human", "Hi")], {"messages": [("user", "Hi")]}], ids=str)
def test_a_role_and_its_text_are_one_message(rt, given):
    assert rt.run(agent("Hello"), given).state.messages[:-1] == [Message(role="user", content="Hi")]


def test_a_script_that_runs_out_shows_what_it_had_no_reply_to(rt):
    assert "does not fit the schema" in str(failure(rt.run, agent(["a", "b"], output=list[str]), "Go"))


def test_a_runtime_says_which_argument_is_wrong(rt, workspace):
    graph = chain(lambda state, ctx: {"value": ctx.ask("Go?", bool)})
    run = rt.run(graph, {})
    for mistake, advice in [
        (lambda: Runtime(graph), "folder first"),
        (lambda: Runtime("postgresql://shop:secret@db/shop"), r"^(?!.*secret).*database="),
        (lambda: Runtime(workspace, graph), r"graphs=\[graph\]"),
        (lambda: rt.run(graph, {}, limits={"steps": 3}), r"Limits\(steps"),
        (lambda: rt.resume(run.id, limits=3), r"Limits\(steps"),
        (lambda: rt.answer(run.questions[0], True), r"question\.id"),
        (lambda: rt.fork(rt.checkpoints(run.thread)[0]), r"checkpoint\.id"),
        *((partial(method, run), r"run\.id") for method in (rt.get, rt.resume, rt.cancel, rt.wait)),
    ]:
        with pytest.raises(InvalidInput, match=advice):
            mistake()
    with pytest.raises(NotFound, match="is a run"):
        rt.answer(run.id, True)
    assert rt.runs() == [run]


FORGETFUL = {
    "ask": lambda ctx: ctx.ask("Pay?", bool) and None,
    "approve": lambda ctx: not ctx.approve("pay", {}),
    "ask, compared": lambda ctx: ctx.ask("Pay?") != "no",
    "now": lambda ctx: f"{ctx.now()}",
    "uuid": lambda ctx: str(ctx.uuid()),
    "store.get": lambda ctx: bool(ctx.store.get(("users",), "ada")),
    "store.put": lambda ctx: ctx.store.put(("users",), "ada", 1),
    "step": lambda ctx: ctx.step("check", print),
    "sleep": lambda ctx: ctx.sleep(60),
    "wait_for": lambda ctx: ctx.wait_for("go"),
    "run": lambda ctx: ctx.run(agent("Yes"), "Pay?"),
}


@pytest.mark.parametrize(("call", "pays"), [*((call, True) for call in FORGETFUL), ("ask", False), ("step", False)])
def test_a_forgotten_await_fails_the_node_before_its_next_effect(rt, call, pays):
    payments = []

    async def node(state, ctx):
        with suppress(GraphError):
            FORGETFUL[call](ctx)
        if pays:
            await ctx.step("pay", payments.append, 1)

    cause = failure(rt.run, chain(node), {}).__cause__
    assert isinstance(cause, GraphError) and f"`await ctx.{call.partition(',')[0]}(...)`" in str(cause)
    assert payments == []


def test_a_result_that_was_not_awaited_says_so(rt):
    async def node(state, ctx):
        return {"total": ctx.step("count", int)}

    assert "<ctx.step(...) without await>" in str(failure(rt.run, chain(node), {}))


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_calls_may_be_awaited_later_or_given_up(rt):
    async def node(state, ctx):
        later, closed, cancelled = ctx.step("a", str, 1), ctx.ask("Never"), asyncio.create_task(ctx.sleep(60))
        closed.close()
        cancelled.cancel()
        async with asyncio.TaskGroup() as group:
            task = group.create_task(ctx.step("b", str, 2))
        batch = [ctx.step("c", int, "x"), ctx.step("d", str, 0)]
        with suppress(ValueError):
            await batch[0]
        batch.clear()
        assert await ctx.step("count", ctx.store.increment, ("counts",), "calls") == 1
        return {"log": [await later, task.result(), *await asyncio.gather(ctx.step("e", str, 3))]}

    assert rt.run(chain(node), {}).state.log == ["1", "2", "3"]


def test_a_nodes_own_error_is_not_hidden_by_the_calls_that_it_cut_off(rt):
    async def node(state, ctx):
        await asyncio.gather(*[ctx.step("share", str, 1 / parts) for parts in (1, 0)])

    assert isinstance(failure(rt.run, chain(node), {}).__cause__, ZeroDivisionError)


def test_none_does_not_start_a_used_thread_over(rt):
    paid = []
    graph = added(lambda state, ctx: ctx.step("pay", paid.append, 1))
    first = rt.run(graph, None, thread="t")
    with pytest.raises(InvalidInput, match=f"resume.'{first.id}'"):
        rt.run(graph, None, thread="t")
    assert (paid, rt.runs()) == ([1], [first])
    rt.run(graph, {}, thread="t")
    assert paid == [1, 1]


def test_an_update_to_a_completed_run_is_refused(rt):
    run = rt.run(added(lambda state: None), {})
    with pytest.raises(InvalidInput, match="has completed"):
        rt.resume(run.id, update={"total": 1})
    assert rt.resume(run.id) == run
