"""Graphs and runs as networkx graphs, and where networkx is loaded."""

import runpy
from pathlib import Path

import networkx
import pytest

from perdure import END, START, Command, Graph, GraphError, InvalidInput, NotFound, Runtime, Send
from perdure.testing import Clock
from tests.support import State, chain, failure, says


def led_to(tasks):
    return sorted((tasks.nodes[a]["node"], tasks.nodes[b]["node"]) for a, b in tasks.edges)


def by_node(tasks, attribute):
    return {data["node"]: data[attribute] for _, data in tasks.nodes(data=True)}


def wired(name, nodes, *edges):
    graph = Graph(name, State)
    for node, fn in nodes.items():
        graph.add_node(node, fn)
    for edge in edges:
        graph.add_edge(*edge)
    return graph


def test_a_graph_has_its_nodes_and_the_kind_of_each_edge():
    graph = wired("g", {"a": says("a"), "c": says("c")}, (START, "a"))
    graph.add_node("b", lambda state: Command(goto="c"), to=["c"])
    graph.add_conditional_edges("a", lambda state: "b", ["b", END])
    drawn = graph.to_networkx()
    assert list(drawn) == [START, "a", "c", "b", END]
    assert networkx.get_edge_attributes(drawn, "kind") == {
        (START, "a"): "always",
        ("a", "b"): "router",
        ("a", END): "router",
        ("b", "c"): "goto",
        ("c", END): "always",
    }
    drawn.clear()
    graph.check()
    assert len(graph.to_networkx()) == 5


def test_a_run_has_a_task_for_each_send_and_each_round_without_the_code(workspace):
    graph = wired("g", {"work": lambda n: {"total": 1}, "skipped": says("no"), "sum": says("sum")}, ("work", "skipped"))
    graph.add_conditional_edges(START, lambda state: [Send("work", 1), Send("work", 2)], ["work"])
    graph.add_node("none", says("none"))
    graph.add_conditional_edges("skipped", lambda state: [], ["none"])
    graph.add_edge("none", "sum")
    graph.add_conditional_edges("sum", lambda state: "sum" if state.log.count("sum") < 2 else END, ["sum", END])
    with Runtime(workspace) as rt:
        rt.run(graph, {}, thread="t")
        second = rt.run(graph, {}, thread="t")
        first = rt.runs()[1]
    with Runtime(workspace) as blind:
        tasks = blind.to_networkx(first.id)
        assert led_to(tasks) == [("skipped", "sum"), ("sum", "sum"), ("work", "skipped"), ("work", "skipped")]
        assert {(data["run_id"], data["status"]) for _, data in tasks.nodes(data=True)} == {(first.id, "completed")}
        assert networkx.is_directed_acyclic_graph(tasks) and len(tasks) == 5
        assert len(blind.to_networkx(second.id)) == 4
        with pytest.raises(NotFound):
            blind.to_networkx("nothing")
        with pytest.raises(InvalidInput):
            blind.to_networkx(first)


def test_a_path_goes_through_child_runs_and_counts_no_second_twice(workspace):
    clock = Clock()

    def taking(seconds):
        return lambda state: clock.advance(seconds)

    def parent(state, ctx):
        clock.advance(1)
        ctx.run(wired("one", {"x": taking(10), "y": taking(20)}, (START, "x"), ("x", "y")), {})
        ctx.run(wired("two", {"z": taking(100)}, (START, "z")), {})

    graph = wired("g", {"parent": parent, "last": taking(5)}, (START, "parent"), ("parent", "last"))
    with Runtime(workspace, clock=clock) as rt:
        tasks = rt.to_networkx(rt.run(graph, {}).id)
    assert by_node(tasks, "seconds") == {"parent": 1, "x": 10, "y": 20, "z": 100, "last": 5}
    assert [tasks.nodes[task]["node"] for task in networkx.dag_longest_path(tasks)] == ["parent", "x", "y", "z", "last"]
    assert len(set(by_node(tasks, "run_id").values())) == 3


def test_unfinished_tasks_say_how_they_stand_in_a_run_and_in_its_fork(rt):
    def asks(state, ctx):
        return {"value": 1 / int(ctx.ask("How many?"))}

    run = rt.run(wired("g", {"a": says("a"), "asks": asks}, (START, "a"), ("a", "asks")), {}, thread="t")
    assert by_node(rt.to_networkx(run.id), "status") == {"a": "completed", "asks": "waiting"}
    fork = rt.fork(rt.checkpoints("t")[-1].id)
    assert by_node(rt.to_networkx(fork.id), "status") == {"asks": "waiting"}
    assert by_node(rt.to_networkx(rt.cancel(fork.id).id), "status") == {"asks": "cancelled"}
    failure(rt.answer, run.questions[0].id, "0")
    assert by_node(rt.to_networkx(run.id), "status") == {"a": "completed", "asks": "failed"}
    assert len(rt.to_networkx(rt.submit(chain(says("a")), {}).id)) == 0


def test_the_example_finds_the_critical_path(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "critical_path.py"), run_name="__main__")
    assert capsys.readouterr().out.split()[::3] == ["hotel", "search", "reserve", "itinerary"]


def test_a_malformed_graph_is_refused_before_anything_runs(workspace):
    lost = wired("g", {"a": says("a"), "b": says("b")}, (START, "a"))
    with pytest.raises(GraphError, match="never reach 'b'"), Runtime(workspace, [lost]):
        pass
    rt = Runtime(workspace, [lost])
    for use in (rt.recover, lambda: rt.work(until_idle=True), lambda: rt.run(lost, {}), lambda: rt.submit(lost, {})):
        with pytest.raises(GraphError, match="never reach 'b'"):
            use()
    assert rt.runs() == []
    rt.close()


def test_networkx_is_loaded_off_the_event_loop_and_only_to_execute(app):
    source = """
        import threading
        from perdure import AsyncRuntime

        loaded_on = []
        sys.addaudithook(lambda event, args: event == "import" and args[0] == "networkx.lazy_imports" and
                         loaded_on.append(threading.current_thread()))
        graph = Graph("g", State)
        graph.add_node("a", lambda state: None)
        graph.add_edge(START, "a")

        async def main():
            other = AsyncRuntime("other", [graph])
            await other.runs()
            assert "networkx" not in sys.modules
            await other.run(graph, {})
            await other.close()
            return [thread is threading.main_thread() for thread in loaded_on]

    """
    assert app(source, runtime="open(os.devnull)", fresh=True)("asyncio.run(main())") == [False]
