import pytest
from pydantic import BaseModel

from perdure import END, START, Graph, IncompatibleGraph, InvalidInput, NotFound, Runtime, Send, current_step
from tests.support import State, chain, eventually, failure, says, wired


def after(rt, thread, node):
    return next(checkpoint for checkpoint in rt.checkpoints(thread) if checkpoint.node == node)


def test_there_is_a_checkpoint_after_each_input_and_each_task(rt, workspace):
    graph = wired("START>a>b")
    first, second = (rt.run(graph, {"value": number}, thread="t") for number in (1, 2))
    found = rt.checkpoints("t")
    assert [(c.run_id, c.node, c.state.value, "".join(c.state.log)) for c in found] == [
        *((first.id, START, 1, ""), (first.id, "a", 1, "a"), (first.id, "b", 1, "ab")),
        *((second.id, START, 2, "ab"), (second.id, "a", 2, "aba"), (second.id, "b", 2, "abab")),
    ]
    with Runtime(workspace) as without_code:
        assert [(c.id, c.state) for c in without_code.checkpoints("t")] == [(c.id, dict(c.state)) for c in found]
        with pytest.raises(NotFound, match="not registered"):
            without_code.fork(found[0].id)
    with pytest.raises(NotFound, match="no thread"):
        rt.checkpoints("other")


def test_a_checkpoint_has_nothing_of_the_branches_beside_it(rt):
    rt.run(wired("START>a>join START>b>join"), {}, thread="t")
    states = {checkpoint.node: checkpoint.state.log for checkpoint in rt.checkpoints("t")}
    assert states == {START: [], "a": ["a"], "b": ["b"], "join": ["a", "b", "join"]}


def test_a_fork_runs_on_with_an_edit_new_keys_and_the_source_untouched(rt):
    keys = []

    def pay(state, ctx):
        ctx.step("pay", lambda: keys.append(current_step().key))
        return {"log": [f"paid {state.value}"]}

    source = rt.run(wired("START>check>pay", pay=pay), {"value": 1}, thread="t")
    before = list(rt.events(source.id))
    fork = rt.fork(after(rt, "t", "check").id, {"value": 2, "log": ["edited"]}, "what-if")
    assert (fork.thread, fork.state.log) == ("what-if", ["check", "edited", "paid 2"])
    assert len(set(keys)) == 2
    assert (rt.get(source.id).state, list(rt.events(source.id))) == (source.state, before)
    rt.delete_thread("t")
    assert [(c.node, c.state.value) for c in rt.checkpoints("what-if")] == [("check", 2), ("pay", 2)]
    assert rt.fork(rt.checkpoints("what-if")[0].id, {"value": 3}).state.log == ["check", "edited", "paid 3"]


def test_a_fork_from_any_checkpoint_ends_as_the_source_did(rt):
    graph = Graph("busy", State)
    graph.add_node("item", lambda number: {"log": [number], "value": "x" * 9000})
    for name in ("side", "aside", "join"):
        graph.add_node(name, says(name))
    graph.add_node("again", lambda state: {"total": 1, "value": str(state.total) * 20_000})
    graph.add_edge(START, "again")
    graph.add_conditional_edges("again", lambda state: [Send("item", n) for n in range(3)], ["item"])
    for a, b in (("again", "side"), ("side", "aside"), ("aside", "join"), ("item", "join")):
        graph.add_edge(a, b)
    graph.add_conditional_edges("join", lambda state: "again" if state.total < 3 else END, ["again", END])
    source = rt.run(graph, {}, thread="t")
    found = rt.checkpoints("t")
    assert len(found) == 22
    assert all(rt.fork(checkpoint.id).state == source.state for checkpoint in found)


def test_an_edit_steers_the_router_after_the_checkpoint(rt):
    graph = wired("START>check")
    for name in ("yes", "no"):
        graph.add_node(name, says(name))
    graph.add_conditional_edges("check", lambda state: state.value, ["yes", "no"])
    rt.run(graph, {"value": "yes"}, thread="t")
    assert rt.fork(after(rt, "t", "check").id, {"value": "no"}).state.log == ["check", "no"]


def test_a_branch_that_was_waiting_asks_anew_in_the_fork(rt):
    child = chain(lambda state, ctx: {"log": [ctx.ask("Word?")]})
    graph = wired("START>child>join START>b>join", child=child, b=lambda state: eventually(rt.questions) and None)
    source = rt.run(graph, {}, thread="t")
    fork = rt.fork(after(rt, "t", "b").id)
    assert fork.questions[0].run_id != source.questions[0].run_id
    assert rt.answer(fork.questions[0].id, "fork").state.log == ["fork", "join"]
    assert rt.questions() == source.questions


def test_a_failed_run_is_forked_from_before_its_failure(rt):
    run = failure(rt.run, chain(says("a"), lambda state: {"total": 6 // state.value}), {"value": 0}, thread="t").run
    assert rt.fork(rt.checkpoints("t")[-1].id, {"value": 2}).state.total == 3
    assert rt.get(run.id).status == "failed"


def test_a_bad_fork_is_refused_and_leaves_nothing(rt):
    run = rt.run(wired("START>a>b"), {}, thread="t")
    good = after(rt, "t", "a").id
    for bad in ("", "t", run.id, f"{run.id}:0", f"{run.id}:2", f"{run.id}:999", f"{run.id}:{'9' * 5000}"):
        with pytest.raises(NotFound, match="no checkpoint") as caught:
            rt.fork(bad)
        assert len(str(caught.value)) < 300
    with pytest.raises(InvalidInput):
        rt.fork(None)
    with pytest.raises(InvalidInput, match="total"):
        rt.fork(good, {"total": "many"})
    with pytest.raises(InvalidInput, match="exists already"):
        rt.fork(good, thread="t")
    assert len(rt.runs()) == 1


def test_a_fork_of_an_old_checkpoint_is_migrated(rt, workspace):
    class Renamed(BaseModel):
        words: list[str]

    rt.run(wired("START>a>b", name="chain"), {}, thread="t")
    checkpoint = after(rt, "t", "a")

    def last(state):
        return {"words": [*state.words, "last"]}

    graph = chain(lambda state: None, last, state=Renamed, version=2)
    with Runtime(workspace, [graph]) as upgraded:
        with pytest.raises(IncompatibleGraph, match=checkpoint.id):
            upgraded.fork(checkpoint.id)
        graph.add_migration(1, lambda state: {"words": state["log"]}, nodes={"a": "node0"})
        assert upgraded.fork(checkpoint.id).state == Renamed(words=["a", "last"])
