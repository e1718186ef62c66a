import pytest

from perdure import END, START, Command, Graph, GraphError, Retry, Runtime, Send
from tests.support import State, chain, failure, says, wired


def test_an_unknown_node_gets_a_suggestion():
    graph = wired("START>triage")
    graph.add_edge("triage", "traige")
    with pytest.raises(GraphError, match=r"unknown node 'traige'\. Did you mean 'triage'"):
        graph.check()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ("START>a b>c", "can never reach 'b', 'c'"),
        ("a>b", "nowhere to begin"),
        ("START>a>b>a b>c", "loop with no exit: '.' -> '.' -> '.'"),
        ("START>a>a", "loop with no exit"),
    ],
)
def test_a_malformed_graph_is_refused_before_anything_is_written(rt, edges, message):
    with pytest.raises(GraphError, match=message):
        rt.run(wired(edges), {})
    assert rt.runs() == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.add_node("a", says(1)), "already has a node 'a'"),
        (lambda g: g.add_node("b", "text"), "must be a function"),
        (lambda g: g.add_node("b", lambda: None), r"must take \(state\) or \(state, ctx\)"),
        (lambda g: g.add_node("b", lambda a, b, c: None), "must take"),
        (lambda g: g.add_node("b", says(1), retry=3), "must be a Retry"),
        (lambda g: g.add_node("b", says(1), timeout=0), "above 0"),
        (lambda g: g.add_node("x" * 501, says(1)), "1 to 500 characters"),
        (lambda g: g.add_edge(["a", "b"], "c"), "one edge for each pair"),
        (lambda g: g.add_conditional_edges("a", says(1), []), "no targets"),
        (lambda g: (g.add_edge(END, "a"), g.check()), "lead from START and to END"),
        (lambda g: Graph("g", int).check(), "none of them"),
        (lambda g: Graph("g", State, output="lgo").check(), "Did you mean 'log'"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(GraphError, match=message):
        mistake(wired("START>a"))


def test_two_graphs_cannot_share_a_name(workspace):
    with pytest.raises(GraphError, match="Two graphs are named 'wired'"):
        Runtime(workspace, [wired("START>a"), wired("START>b")])
    assert not workspace.exists()


def test_nodes_may_be_any_callable(rt):
    class Callable:
        async def __call__(self, state, ctx):
            return {"log": [await ctx.step("s", str, "object")]}

    async def later(word):
        return {"log": [word]}

    graph = wired(
        "START>a>b>c>d",
        a=Callable(),
        b=lambda state, i="default": {"log": [i]},
        c=lambda state: later("awaited"),
        d=lambda state, *, ctx: {"log": [ctx.thread]},
    )
    assert rt.run(graph, {}, thread="t").state.log == ["object", "default", "awaited", "t"]


def test_routers_may_be_async_use_aliases_and_end(rt):
    async def route(state):
        return state.total < 3

    graph = chain(lambda state: {"total": 1})
    graph.add_conditional_edges("node0", route, {True: "node0", False: END})
    assert rt.run(graph, {}).state.total == 3


def test_goto_replaces_the_edges(rt):
    graph = Graph("goto", State)
    graph.add_node("a", lambda state: Command({"log": ["a"]}, goto=state.value), to=["b", "c"])
    for name in "bcd":
        graph.add_node(name, lambda state, name=name: {"log": [name if isinstance(state, State) else state]})
    graph.add_edge(START, "a")
    graph.add_edge("a", "d")
    for goto, log in [("b", "ab"), (["c", "b"], "abc"), (END, "a"), (None, "ad")]:
        assert "".join(rt.run(graph, {"value": goto}).state.log) == log
    cause = failure(rt.run, graph, {"value": "d"}).__cause__
    assert isinstance(cause, GraphError)
    assert "chose 'd', which is not among its targets" in str(cause)


def test_a_router_that_fails_keeps_the_nodes_result(rt):
    calls, choice = [], ["bb"]
    graph = chain(lambda state: calls.append(1) or {"log": ["a"]}, retry=Retry(delay=0))
    graph.add_node("b", says("b"))
    graph.add_conditional_edges("node0", lambda state: choice[0], ["b"])
    failed = failure(rt.run, graph, {})
    assert "Did you mean 'b'" in str(failed)
    choice[0] = Send("b", 1)
    assert rt.resume(failed.run.id).state.log == ["a", "b"]
    assert calls == [1]
