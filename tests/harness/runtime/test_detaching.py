import threading

import pytest

from perdure import AlreadyAnswered, Approve, Deny, InvalidInput, RunFailed, ThreadBusy
from tests.support import chain, failure, says


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def held_by(gate):
    def held(state):
        gate.wait()
        return {"log": ["through"]}

    return held


def test_an_answer_or_a_signal_returns_while_its_run_goes_on(rt, gate):
    asked = rt.run(chain(lambda state, ctx: {"value": ctx.ask("Word?")}, held_by(gate)), {})
    listening = rt.run(chain(lambda state, ctx: {"value": ctx.wait_for("go")}, held_by(gate), name="listens"), {})
    runs = [rt.answer(asked.questions[0].id, "a", wait=0), rt.signal(listening.thread, "go", "b", wait=0)]
    assert [run.status for run in runs] == ["running", "running"]
    gate.set()
    assert [rt.wait(run.id).state.value for run in runs] == ["a", "b"]


def test_a_resume_or_a_fork_returns_with_its_update_stored(rt, gate):
    graph = chain(lambda state: {"total": 1 // state.value}, held_by(gate))
    failed = failure(rt.run, graph, {"value": 0}).run
    with pytest.raises(RunFailed):
        rt.resume(failed.id, wait=60)
    forked = rt.fork(rt.checkpoints(failed.thread)[0].id, {"value": -1}, wait=0)
    resumed = rt.resume(failed.id, update={"value": 1}, wait=0)
    assert [(run.status, run.state.value) for run in (forked, resumed)] == [("running", -1), ("running", 1)]
    with pytest.raises(ThreadBusy):
        rt.resume(failed.id, update={"value": 2}, wait=0)
    with pytest.raises(InvalidInput, match="exists already"):
        rt.fork(rt.checkpoints(failed.thread)[0].id, thread=failed.thread, wait=0)
    gate.set()
    assert [rt.wait(run.id).state.total for run in (forked, resumed)] == [-1, 1]


def test_a_bad_wait_uses_up_no_answer(rt):
    [question] = rt.run(chain(lambda state, ctx: {"value": ctx.ask("Word?")}), {}).questions
    with pytest.raises(InvalidInput, match="number of seconds"):
        rt.answer(question.id, "a", wait=-1)
    assert rt.answer(question.id, "b", wait=60).state.value == "b"


@pytest.mark.parametrize(
    ("first", "words"),
    [(Approve({"n": 2}), "approved it with the arguments {'n': 2}"), (Deny("no"), "denied it with the reason 'no'")],
)
def test_a_second_answer_hears_who_was_first_and_what_they_said(rt, first, words):
    def pay(state, ctx):
        decision = ctx.approve("pay", {"n": 1})
        return {"value": decision.arguments if decision else None}

    [question] = rt.run(chain(pay), {}).questions
    rt.answer(question.id, first, by="night desk")
    with pytest.raises(AlreadyAnswered) as caught:
        rt.answer(question.id, True)
    assert (caught.value.by, caught.value.answer) == ("night desk", first)
    assert f"by night desk, who {words}." in str(caught.value)


def test_runs_are_listed_by_graph(rt):
    a, b, c = (rt.run(chain(says("x"), name=name), {}, thread=thread) for name, thread in ("a1", "b2", "a3"))
    queued = rt.submit(chain(says("x"), name="a"), {})
    assert rt.runs(graph="a") == [queued, c, a]
    assert rt.runs(graph="a", status="completed", before=c.id) == rt.runs(graph="a", thread="1") == [a]
    assert rt.runs(graph="b", limit=1) == [b]
