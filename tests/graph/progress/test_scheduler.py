"""What the scheduler looks at to choose a node. `test_joins.py` has what it chooses."""

from perdure_graph.progress import scheduler
from tests.support import wired


def test_choosing_a_node_does_not_compare_it_with_every_other_branch(rt, monkeypatch):
    comparisons, can_reach = [], scheduler._can_reach
    monkeypatch.setattr(scheduler, "_can_reach", lambda *args: comparisons.append(1) or can_reach(*args))
    run = rt.run(wired(" ".join(f"START>a{n}>b{n}>join" for n in range(40))), {})
    assert len(run.state.log) == 81 and run.state.log[-1] == "join"
    assert len(comparisons) < 3 * 81
