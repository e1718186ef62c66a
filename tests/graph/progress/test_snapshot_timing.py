from contextlib import closing

import pytest

from perdure import START, Graph, Send
from perdure_checkpoint.opening import open_backend
from tests.support import State, stored


@pytest.mark.sqlite_only
def test_a_fan_out_gets_its_snapshot_once_its_branches_are_merged(rt, workspace):
    async def work(number):
        return {"total": 1}

    graph = Graph("wide", State)
    graph.add_node("work", work)
    graph.add_node("join", lambda state, ctx: {"value": ctx.ask("Go on?", bool)})
    graph.add_conditional_edges(START, lambda state: [Send("work", n) for n in range(700)], ["work"])
    graph.add_edge("work", "join")
    run = rt.run(graph, {})
    assert stored(workspace, "SELECT count(*) FROM snapshots") == [(1,)]
    with closing(open_backend(workspace)) as backend:
        assert len(backend.read(run.id).records) < 10
    assert rt.answer(run.questions[0].id, True).state.total == 700
