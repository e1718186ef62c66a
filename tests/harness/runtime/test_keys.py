import asyncio

import pytest

from perdure import AsyncRuntime, InvalidInput, Runtime, current_step
from perdure.runtime import asynchronous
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
    for n in range(0, 20, 4):  # some of the keys have been used before
        rt.delete_thread(rt.cancel(rt.submit(chain(says("a")), {}, key=f"order {n}").id).thread)
    racers = app(RACER)
    processes = [racers.start("race(rt, 'ready')") for _ in range(2)]
    eventually(lambda: len(racers.effects) == 2)
    (racers.folder / "go").touch()
    first, second = map(racers.result, processes)
    assert first == second and len(set(first)) == len(rt.runs()) == 20
    racers("rt.work(until_idle=True)")
    assert sorted(map(int, racers.effects[2:])) == list(range(20))


def test_each_use_of_a_key_is_a_new_run_with_new_effects_and_children(rt):
    child = chain(says("below"), name="child")

    def work(state, ctx):
        paid = ctx.step("pay", lambda: current_step().key)
        return {"value": paid, "log": ctx.run(child, {}, thread="named").state.log}

    graph, runs = chain(work), []
    for use in range(1, 7):
        runs.append(run := rt.wait(rt.submit(graph, {}, key="k").id))
        assert (rt.submit(graph, {}, key="k").id, run.error, run.state.log) == (run.id, None, ["below"] * use)
        rt.delete_thread(run.thread)
    assert len({run.id for run in runs}) == len({run.state.value for run in runs}) == 6


def test_a_key_whose_run_comes_and_goes_during_a_submit_gives_a_new_run(rt, workspace, monkeypatch):
    graph, gone = chain(says("a")), []

    def find(backend, key, real=asynchronous.find_key):
        found = real(backend, key)
        monkeypatch.setattr(asynchronous, "find_key", real)
        with Runtime(workspace) as other:
            gone.append(other.wait(other.submit(graph, {}, thread="ann", key=key).id).id)
            other.delete_thread("ann")
        return found

    monkeypatch.setattr(asynchronous, "find_key", find)
    run = rt.submit(graph, {}, thread="bob", key="k")
    assert rt.runs() == [run] and run.id != gone[0] and rt.verify() == []


@pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)
def test_a_key_gives_other_ids_in_another_workspace_and_the_same_in_a_backup(tmp_path):
    graph = chain(lambda state: {})
    with Runtime(tmp_path / "one") as one, Runtime(tmp_path / "two") as two:
        one.backup(tmp_path / "copy")
        ids = [rt.submit(graph, {}, key="invoice-1").id for rt in (one, two)]
    with Runtime(tmp_path / "copy") as copy:
        assert copy.submit(graph, {}, key="invoice-1").id == ids[0] != ids[1]
