import asyncio
import random
import threading
from typing import Annotated

import networkx
import pytest
from pydantic import BaseModel

from perdure import END, START, Command, ConflictingUpdate, Graph, LimitExceeded, Limits, Send, merge
from perdure_graph.definition.shape import Shape
from tests.support import State, failure, says, wired


def sets(value):
    return lambda state: {"value": value}


def sees(state):
    return {"log": [list(state.log)]}


def fan_out(work, items, state=State, after=sees):
    graph = Graph("fan", state)
    graph.add_node("work", work)
    graph.add_node("after", after)
    graph.add_conditional_edges(START, lambda state: [Send("work", item) for item in items], ["work"])
    graph.add_edge("work", "after")
    return graph


def test_scenario_7_an_uneven_join_runs_once_with_both_results(rt):
    graph = wired("START>a>join START>b1>b2>b3>join", join=sees)
    assert rt.run(graph, {}).state.log == ["a", "b1", "b2", "b3", ["a", "b1", "b2", "b3"]]


@pytest.mark.parametrize("choice", ["a", "b"])
def test_scenario_8_a_branch_not_taken_is_not_waited_for(rt, choice):
    graph = wired("a>join b>join")
    graph.add_conditional_edges(START, lambda state: choice, ["a", "b"])
    assert rt.run(graph, {}).state.log == [choice, "join"]


def test_scenario_9_a_join_waits_across_a_restart(app):
    run = app("""
        graph = Graph("join", State)
        graph.add_node("a", lambda state: {"log": [effect("a")]})
        graph.add_node("b", lambda state, ctx: {"log": [ctx.ask("b?")]})
        graph.add_node("join", lambda state: {"log": [effect("join")]})
        for node in "ab":
            graph.add_edge(START, node)
            graph.add_edge(node, "join")
    """)
    assert run("rt.run(graph, {}).state.log") == ["a"]
    assert run("rt.answer(rt.questions()[0].id, 'b').state.log") == ["a", "b", "join"]
    assert run.effects == ["a", "join"]


def test_scenario_10_branches_do_not_move_in_lockstep(rt):
    third = threading.Event()
    graph = wired(
        "START>slow START>b1>b2>b3",
        slow=lambda state: {"log": [third.wait(60), list(state.log)]},
        b3=lambda state: third.set(),
    )
    assert rt.run(graph, {}).state.log == [True, [], "b1", "b2"]


def test_scenario_11_sends_merge_in_the_order_sent(rt):
    order = random.Random(11).sample(range(100), 100)
    finished = []

    async def work(item):
        while order[len(finished)] != item:
            await asyncio.sleep(0)
        finished.append(item)
        return {"log": [item]}

    assert rt.run(fan_out(work, range(100)), {}).state.log == [*range(100), list(range(100))]
    assert finished == order


def test_arrivals_merge_in_the_order_of_the_joins_edges(rt):
    assert rt.run(wired("START>a START>b b>join a>join"), {}).state.log == ["b", "a", "join"]


def test_a_shared_ancestor_counts_once(rt):
    graph = wired("START>a>c>join START>b>d>join a>d b>c")
    assert rt.run(graph, {}).state.log == ["a", "b", "c", "d", "join"]


def test_an_empty_list_of_sends_goes_on(rt):
    assert rt.run(fan_out(says("never"), []), {}).state.log == [[]]


def test_gotos_of_one_activation_are_pooled(rt):
    graph = Graph("pooled", State)
    graph.add_node("work", lambda item: Command({"log": [item]}, goto=item), to=["x", "y"])
    graph.add_node("x", sees)
    graph.add_node("y", says("once"))
    graph.add_conditional_edges(START, lambda state: [Send("work", item) for item in "xyx"], ["work"])
    assert rt.run(graph, {}).state.log == ["x", "y", "x", ["x", "y", "x"], "once"]


def test_a_join_in_a_loop_runs_once_each_time_round(rt):
    graph = wired("START>top>a>join top>b1>b2>join")
    graph.add_conditional_edges("join", lambda state: "top" if len(state.log) < 15 else END, ["top"])
    assert rt.run(graph, {}).state.log == ["top", "a", "b1", "b2", "join"] * 3


def test_arrivals_that_wait_only_on_each_other_start_with_the_node_added_first(rt):
    graph = wired("START>a START>b")
    graph.add_conditional_edges("a", lambda state: "b", ["b"])
    graph.add_conditional_edges("b", lambda state: END, ["a"])
    assert rt.run(graph, {}).state.log == ["a", "b"]


@pytest.mark.parametrize("edges", ["START>a>join START>b>join", "START>a START>b"])
def test_concurrent_writes_conflict_and_an_update_settles_them(rt, edges):
    failed = failure(rt.run, wired(edges, a=sets(1), b=sets(2)), {})
    assert isinstance(failed.__cause__, ConflictingUpdate)
    assert "'a' and 'b' ran in parallel and set 'value'" in str(failed)
    assert rt.resume(failed.run.id, update={"value": 3}).state.value == 3


def test_a_later_write_supersedes_its_ancestors_and_equal_writes_agree(rt):
    assert rt.run(wired("START>a>b>join a>c>join", a=sets(1), c=sets(2)), {}).state.value == 2
    assert rt.run(wired("START>a>join START>b>c>join", a=sets(1), b=sets(2), c=sets(1)), {}).state.value == 1


def test_writing_the_old_value_is_still_a_write(rt):
    cause = failure(rt.run, wired("START>a START>b", a=sets(0), b=sets(1)), {"value": 0}).__cause__
    assert isinstance(cause, ConflictingUpdate)


class Reduced(BaseModel):
    digits: Annotated[int, lambda old, new: old * 10 + new] = 9
    table: Annotated[dict[str, int], merge] = {"kept": 0}


def test_custom_reducers_see_each_update_once_in_order(rt):
    graph = fan_out(lambda n: {"digits": n, "table": {"last": n}}, [1, 2, 3], Reduced, lambda state: {"digits": 4})
    run = rt.run(graph, {})
    assert run.state == rt.get(run.id).state == Reduced(digits=91234, table={"kept": 0, "last": 3})


def test_concurrency_is_capped(rt):
    running, most = set(), []

    async def work(item):
        running.add(item)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(item)

    rt.run(fan_out(work, range(20)), {}, limits=Limits(concurrency=3))
    assert (len(most), max(most)) == (20, 3)


def test_plain_nodes_really_run_side_by_side(rt):
    barrier = threading.Barrier(100)
    assert rt.run(fan_out(lambda item: {"total": barrier.wait(60)}, range(100)), {}).state.total == sum(range(100))


def test_the_step_limit_stops_a_loop_and_can_be_raised(rt):
    graph = wired("START>a", a=lambda state: {"total": 1})
    graph.add_conditional_edges("a", lambda state: "a" if state.total < 8 else END, ["a"])
    failed = failure(rt.run, graph, {}, limits=Limits(steps=5))
    assert isinstance(failed.__cause__, LimitExceeded)
    assert failed.run.state.total == failed.run.usage.steps == 5
    assert failure(rt.resume, failed.run.id).run.state.total == 5
    assert rt.resume(failed.run.id, limits=Limits(steps=8)).state.total == 8


def test_forks_are_the_immediate_dominators():
    for seed in range(500):
        rng = random.Random(seed)
        nodes = list("abcdefghijkl"[: rng.randint(1, 12)])
        edges = [(rng.choice([START, *nodes[:index]]), node) for index, node in enumerate(nodes)]
        edges += [(rng.choice(nodes), rng.choice(nodes)) for _ in range(rng.randint(0, 12))]
        rng.shuffle(edges)
        expected = networkx.immediate_dominators(networkx.DiGraph(edges), START)
        shape = Shape("random", 1, nodes, [[*edge, "router"] for edge in edges], {}, {})
        assert {node: shape.join(node).fork for node in nodes} == {node: expected[node] for node in nodes}, seed
