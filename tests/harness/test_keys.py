import asyncio

import pytest

from perdure import AsyncRuntime, InvalidInput
from tests.support import chain, eventually, says

RACER = """
graph = one_node(lambda state: {"log": [effect(state.value)]})

def race(rt, name):
    effect(name)
    until("go")
    return [rt.submit(graph, {"value": n}, key=f"order {n}").id for n in range(20)]
"""


def test_a_key_gives_the_same_run_at_every_stage(rt):
    graph = chain(lambda state, ctx: {"log": [ctx.ask("Word?")]})

    def submit():
        return rt.submit(graph, {"total": 1, "value": {"a": 1, "b": 2}}, thread="t", key="k")

    first = submit()
    assert (submit().id, submit().status) == (first.id, "pending")
    [question] = rt.wait(first.id).questions
    assert submit().questions == [question]
    rt.answer(question.id, "yes")
    reordered = rt.submit(graph, {"value": {"b": 2, "a": 1}, "total": 1}, thread="t", key="k")
    assert (reordered.id, reordered.status, reordered.state.total) == (first.id, "completed", 1)
    assert len(rt.runs()) == 1 and not rt.verify()


@pytest.mark.parametrize(
    ("name", "given", "thread", "complaint"),
    [
        ("other", {"value": 1}, None, "graph 'chain'"),
        ("chain", {"value": 1}, "t", "another thread"),
        ("chain", {"value": 2}, None, "other input"),
    ],
)
def test_a_key_refuses_another_request(rt, name, given, thread, complaint):
    first = rt.submit(chain(says("a")), {"value": 1}, key="k")
    with pytest.raises(InvalidInput, match=f"run {first.id}, which was submitted with {complaint}"):
        rt.submit(chain(says("a"), name=name), given, thread=thread, key="k")
    assert rt.runs() == [first]


def test_a_refused_input_or_a_deleted_thread_leaves_the_key_free(rt):
    graph = chain(says("a"))
    with pytest.raises(InvalidInput):
        rt.submit(graph, {"total": "many"}, key="k")
    with pytest.raises(InvalidInput, match="key must be text"):
        rt.submit(graph, {}, key="")
    rt.delete_thread(rt.wait(rt.submit(graph, {"total": 1}, key="k").id).thread)
    run = rt.wait(rt.submit(graph, {"total": 2}, key="k").id)
    assert run.state.total == 2 and rt.history.get_session(run.id).status == "completed"


def test_racing_tasks_get_one_run_or_hear_that_their_input_differs(workspace):
    graph = chain(says("a"))

    async def main():
        async with AsyncRuntime(workspace) as rt:
            submits = [rt.submit(graph, {"value": n % 2}, key="k") for n in range(10)]
            outcomes = await asyncio.gather(*submits, return_exceptions=True)
            [run] = await rt.runs()
            won = (await rt.wait(run.id)).state.value
            assert outcomes[won::2] == [run] * 5
            assert all(isinstance(outcome, InvalidInput) for outcome in outcomes[1 - won :: 2])

    asyncio.run(main())


def test_racing_processes_get_the_same_runs(app, rt):
    racers = app(RACER)
    processes = [racers.start("race(rt, 'ready')") for _ in range(2)]
    eventually(lambda: len(racers.effects) == 2)
    (racers.folder / "go").touch()
    first, second = map(racers.result, processes)
    assert first == second and len(set(first)) == len(rt.runs()) == 20
    racers("rt.work(until_idle=True)")
    assert sorted(map(int, racers.effects[2:])) == list(range(20))
