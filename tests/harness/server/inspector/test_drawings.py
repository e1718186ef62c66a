"""The graph's layout, and what the timeline makes of a journal."""

import asyncio
import random
import re
from itertools import combinations, pairwise

import pytest

from perdure import END, START, Graph, Retry, Runtime
from perdure.server.core.activity import read_activity
from perdure.server.core.internals import Internals
from perdure.server.inspector.layout import lay_out
from perdure.server.inspector.timeline import timeline_of
from perdure.testing import Clock
from tests.support import State, chain, failure, says, wired


def activity_of(rt, run_id):
    return read_activity(Internals(rt._async).replay(run_id))


def spans(activity):
    return {task.node: [span.kind for span in task.spans] for task in activity.tasks.values()}


@pytest.mark.parametrize("seed", range(25))
def test_nodes_never_overlap_and_edges_go_round_them(seed):
    rng = random.Random(seed)
    nodes = [START, *(f"{n}{'x' * rng.randrange(30)}" for n in range(rng.randint(1, 30))), END]
    edges = [(rng.choice(nodes[:index]), node, False) for index, node in enumerate(nodes) if index]
    edges += [(rng.choice(nodes[:-1]), rng.choice(nodes[1:]), True) for _ in range(len(nodes) // 2)]
    drawing = lay_out(tuple(nodes), tuple(edges))
    boxes = {box.node: box for box in drawing.boxes}
    assert boxes.keys() == set(nodes) and {line[:2] for line in drawing.lines} == {edge[:2] for edge in edges}
    assert (drawing.boxes[0].node, drawing.boxes[-1].node) == (START, END)

    def within(box, x, y, margin):
        return box.x - margin < x < box.x + box.width + margin and box.y - margin < y < box.y + box.height + margin

    for a, b in combinations(drawing.boxes, 2):
        assert a.y != b.y or a.x + a.width < b.x
    for line in (line for line in drawing.lines if line.source != line.target):
        points = [(int(x), int(y)) for x, y in re.findall(r"(\d+) (\d+)(?=[Cl])", line.path)]
        assert within(boxes[line.source], *points[0], 1) and within(boxes[line.target], *points[-1], 8)
        for (x0, y0), (x1, y1) in pairwise(points):
            assert 0 < x1 < drawing.width and not any(
                within(box, (x0 + x1) / 2, (y0 + y1) / 2, 0) for box in drawing.boxes
            )


def test_edges_that_need_not_cross_do_not():
    edges = [(START, "a"), (START, "b"), (START, "c"), ("a", "x"), ("a", "y"), ("b", "z"), ("c", "x")]
    drawing = lay_out((START, *"abcxyz"), tuple((*edge, False) for edge in edges))
    x = {box.node: box.x for box in drawing.boxes}
    assert all((x[a] - x[c]) * (x[b] - x[d]) >= 0 for (a, b), (c, d) in combinations(edges[3:], 2))


def test_the_edges_that_were_taken_are_known(rt):
    graph = Graph("loop", State)
    for name in ("again", "left", "right"):
        graph.add_node(name, lambda state: {"total": 1})
    graph.add_edge(START, "again")
    graph.add_conditional_edges(
        "again", lambda state: "again" if state.total < 3 else "left", ["again", "left", "right"]
    )
    activity = activity_of(rt, rt.run(graph, {}).id)
    assert activity.taken == {(START, "again"), ("again", "again"), ("again", "left"), ("left", END)}
    assert [(status, counts.total()) for status, counts in activity.nodes().values()][1:4] == [
        ("completed", 3),
        ("completed", 1),
        ("idle", 0),
    ]


def test_retries_failures_and_waits_are_told_apart_and_a_long_wait_is_squeezed(workspace):
    tries, clock = [], Clock()

    async def flaky(state, ctx):
        tries.append(clock.advance(1))
        if len(tries) < 3:
            raise ConnectionError("down")
        await ctx.ask("Go on?", bool)

    with Runtime(workspace, clock=clock) as rt:
        graph = chain(flaky, retry=Retry(attempts=2, delay=0))
        run = failure(rt.run, graph, {}).run
        assert activity_of(rt, run.id).nodes()["flaky"][0] == "failed"
        [question] = rt.resume(run.id).questions
        clock.advance(7 * 86400)
        rt.answer(question.id, True)
        activity = activity_of(rt, run.id)
    assert spans(activity) == {"flaky": ["failed", "backoff", "failed", "completed", "waiting", "completed"]}
    timeline = timeline_of(activity, activity.last)
    assert [text for _, text, _ in timeline.labels] == ["3 s", "7 d", "1 s"] and not activity.outages
    assert [bar.width < 15 for bar in timeline.rows[0].bars if bar.kind == "waiting"] == [True]


def test_parallel_tasks_overlap_and_a_fork_has_those_it_took_over(rt):
    both = asyncio.Barrier(2)

    async def meet(state):
        await both.wait()

    run = rt.run(wired("START>a>join START>b>join", a=meet, b=meet), {})
    a, b, join = (task.spans[0] for task in activity_of(rt, run.id).tasks.values())
    assert max(a.start, b.start) < min(a.end, b.end) and max(a.end, b.end) <= join.start
    run = rt.run(wired("START>a START>b", a=lambda state, ctx: {"value": ctx.ask("?")}, b=says("b")), {})
    assert spans(activity_of(rt, rt.fork(rt.checkpoints(run.thread)[-1].id).id)) == {"a": ["completed", "waiting"]}


def test_a_kill_shows_as_an_outage(app, rt):
    crashing = app("graph = one_node(lambda state: die_once())")
    crashing.killed("rt.run(graph, {})")
    crashing("[run.status for run in rt.recover()]")
    activity = activity_of(rt, rt.runs()[0].id)
    assert list(spans(activity).values()) == [["interrupted", "completed"]]
    assert [stretch.kind for stretch in timeline_of(activity, activity.last).stretches] == ["busy", "outage", "busy"]
