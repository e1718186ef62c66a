"""What the scheduler looks at to choose a node. `test_joins.py` has what it chooses."""

from typing import TypedDict

from perdure import START, Graph
from perdure_checkpoint.codec.values import Codec
from perdure_graph.definition.shape import Shape
from perdure_graph.progress import scheduler, views
from perdure_graph.progress.views import View, merge
from tests.support import wired


def test_choosing_a_node_does_not_compare_it_with_every_other_branch(rt, monkeypatch):
    comparisons, can_reach = [], scheduler._can_reach
    monkeypatch.setattr(scheduler, "_can_reach", lambda *args: comparisons.append(1) or can_reach(*args))
    run = rt.run(wired(" ".join(f"START>a{n}>b{n}>join" for n in range(40))), {})
    assert len(run.state.log) == 81 and run.state.log[-1] == "join"
    assert len(comparisons) < 3 * 81


def test_a_round_of_a_loop_does_not_look_at_all_that_earlier_rounds_left_waiting(rt, monkeypatch):
    class State(TypedDict, total=False):
        rounds: int
        reports: int

    graph = Graph("loop", State)
    graph.add_node("work", lambda state: {"rounds": state.get("rounds", 0) + 1})
    graph.add_node("report", lambda state: {"reports": state.get("reports", 0) + 1})
    graph.add_edge(START, "work")
    graph.add_edge(START, "report")
    graph.add_conditional_edges("work", lambda state: ["work", "report"][state["rounds"] == 100 :], ["work", "report"])
    lookups, join = [], Shape.join
    monkeypatch.setattr(Shape, "join", lambda *args: lookups.append(1) or join(*args))
    assert rt.run(graph, {}).state == {"rounds": 100, "reports": 1}
    assert len(lookups) < 20 * 100


def test_a_merge_reads_each_write_once_though_every_round_sent_its_own_view(monkeypatch):
    chain = [View(Codec(), {"round": 0})]
    for number in range(1, 101):
        chain.append(chain[-1].written(number, "work", {"round": ["set", number]}, {}))
    read, computed = [], views._computed_fields
    monkeypatch.setattr(views, "_computed_fields", lambda writes: read.extend(writes) or computed(writes))
    assert merge(chain, strict=True).view.values == {"round": 100}
    assert len(read) == 100
