"""A run's status, output and failure come from its own records, and are what its whole thread would give."""

from typing import Annotated, Any

import pytest
from pydantic import BaseModel

from perdure import START, CorruptJournal, Graph, Limits, NotFound, OutcomeUnknown, RunFailed, Runtime, append
from perdure_graph.engine.loading import contents
from tests.counting import counting, on_both
from tests.support import chain, failure, stored

TURNS = 12
OWN_ROWS = 25  # more than one turn has, and less than half of what the thread has


@pytest.fixture(autouse=True)
def every_thread_is_long(monkeypatch):
    monkeypatch.setattr(contents, "_SHORT", 0)


def longest(old, new):
    return max(old, new, key=len)


class Talk(BaseModel):
    said: Annotated[list[Any], append] = []
    left: Any = None
    right: Any = None
    answer: Any = None
    best: Annotated[str, longest] = ""


def talk(output="answer", version=1):
    """Two branches, each of which writes what the input tells it to."""
    graph = Graph("talk", Talk, version, output=output)
    graph.add_node("begin", lambda state: {"said": [len(state.said)]})
    graph.add_node("one", lambda state: state.left)
    graph.add_node("other", lambda state: state.right)
    graph.add_node("end", lambda state, ctx: 1 / 0 if ctx.context == "fail" else None)
    graph.add_edge(START, "begin")
    for branch in ("one", "other"):
        graph.add_edge("begin", branch)
        graph.add_edge(branch, "end")
    return graph


def turns(rt, graph, count=TURNS):
    return [rt.run(graph, {"left": {"answer": f"reply {n}"}}, thread="t", context=n) for n in range(count)]


@on_both
def test_a_turn_is_read_without_its_thread_even_by_a_process_that_lacks_its_code(rt, workspace):
    graph = talk()
    ran = turns(rt, graph)
    failed = failure(rt.run, graph, {}, thread="t", context="fail", limits=Limits(steps=77)).run
    with Runtime(workspace) as other:
        for reader in (rt, other):
            with counting(reader) as count:
                assert reader.get(ran[-1].id).status == "completed"
            assert count.rows < OWN_ROWS
            with counting(reader) as count:
                last = reader.runs(before=failed.id, limit=3)
                assert [(run.output, run.context) for run in last] == [(f"reply {n}", n) for n in (11, 10, 9)]
            assert count.rows < 3 * OWN_ROWS
            with counting(reader) as count:
                run = reader.get(failed.id)
                assert "ZeroDivisionError" in run.traceback and run.limits.steps == 77
                assert run.unknown_outcomes == run.undone == []
            assert count.rows < 4 * OWN_ROWS
        events = list(rt.events(ran[-1].id))
        for read in (lambda: rt.to_networkx(ran[-1].id), lambda: list(rt.events(ran[-1].id, after=events[1].offset))):
            with counting(rt) as count:
                assert len(read()) >= 4
            assert count.rows < OWN_ROWS
        assert other.get(ran[3].id).state["said"] == [0, 1, 2, 3]


TEXT = "a long answer, which is stored as what it adds to the one before it: " * 2


@pytest.mark.parametrize("output", ["answer", "best", "said", None])
def test_an_output_is_right_however_it_depends_on_earlier_runs(rt, output):
    inputs = [
        {"left": {"answer": TEXT, "best": "a"}},
        {"left": {"answer": TEXT + "more", "best": "bb"}, "right": {"best": "ccc"}},
        {"left": {"answer": TEXT + "more"}, "right": None},
        {"left": None},
        {"answer": "given", "right": {"best": "d"}},
        {"answer": "given", "right": {"answer": {"a": 1, "b": [1]}, "best": "eeee"}},
        {"right": {"answer": {"a": 1, "b": [1, 2]}}, "left": {"best": "fffff"}},
        {"answer": [1], "right": {"answer": [1, 2]}},
        {"left": {"answer": 5}, "right": {"answer": 5}},
    ]
    graph = talk(output)
    ran = [rt.run(graph, given, thread="t") for given in inputs]
    assert [rt.get(run.id).output for run in ran] == [run.output for run in ran]
    assert len({repr(run.output) for run in ran}) >= (4 if output else 1)


def test_outputs_are_right_after_an_upgrade_an_edit_a_fork_and_a_prune(rt, workspace):
    ran = turns(rt, talk(), 3)
    with pytest.raises(RunFailed) as caught:
        rt.run(talk(), {"left": {"answer": "one"}, "right": {"answer": "two"}}, thread="t")
    ran.append(rt.resume(caught.value.run.id, update={"answer": "edited"}))
    ran += [rt.run(talk("best", 2), {"left": {"best": "x" * n}, "right": None}, thread="t") for n in (1, 2)]
    ran.append(rt.fork(rt.checkpoints("t")[-4].id, {"left": {"best": "forked"}}, "u"))
    ran.append(rt.run(talk("best", 2), {"left": {"best": "forked again"}}, thread="u"))
    expected = ["reply 0", "reply 1", "reply 2", "edited", "x", "xx", "forked", "forked again"]
    with Runtime(workspace) as other:
        assert [other.get(run.id).output for run in ran] == [run.output for run in ran] == expected
        assert other.prune(keep_last=7)
        assert [other.get(run.id).output for run in ran] == [None] * 4 + expected[4:]


def test_a_state_that_is_read_late_is_as_it_was_when_the_run_was_fetched(rt):
    def ask(state, ctx):
        return {"log": [ctx.ask("Which?", str)]}

    run = rt.run(chain(lambda state: {"log": ["before"]}, ask), {})
    fetched, [listed] = rt.get(run.id), rt.runs()
    assert rt.answer(run.questions[0].id, "after").state.log == ["before", "after"]
    assert fetched.state.log == listed.state.log == ["before"]


OWN = "run = (SELECT n FROM runs WHERE id = ?)"


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (f"UPDATE records SET body = CAST(replace(body, 'reply', 'forged') AS BLOB) WHERE {OWN}", "was altered"),
        (f"UPDATE records SET body = x'' WHERE {OWN} AND instr(body, 'reply')", "was altered"),
        (f"DELETE FROM records WHERE {OWN} AND instr(body, 'reply')", "is missing"),
        (f"DELETE FROM records WHERE id = (SELECT max(id) FROM records WHERE {OWN})", "are missing"),
        ("UPDATE runs SET status = 'cancelled' WHERE id = ?", "the journal says completed"),
    ],
    ids=["altered", "emptied", "first", "last", "status"],
)
def test_damage_to_a_run_is_raised_when_it_is_fetched_and_when_its_output_is_read(rt, workspace, statement, message):
    first, damaged, last = turns(rt, talk(), 3)
    stored(workspace, statement, damaged.id)
    with pytest.raises(CorruptJournal, match=message):
        rt.get(damaged.id)
    with pytest.raises(CorruptJournal, match=message):
        _ = (listed := rt.runs()[1]).output, listed.context
    assert rt.get(first.id).state.said == [0]
    if "records" in statement:
        with pytest.raises(CorruptJournal):
            _ = rt.get(last.id).state


@on_both
def test_a_short_thread_is_loaded_with_the_run_unless_it_is_heavy(rt, monkeypatch):
    monkeypatch.setattr(contents, "_SHORT", 100)
    light, _, heavy = (rt.run(talk(), {"answer": text}, thread="t") for text in ("a", "b" * 40_000, "c"))
    light, heavy = rt.get(light.id), rt.get(heavy.id)
    for run, is_loaded in ((light, True), (heavy, False)):
        with counting(rt) as count:
            assert run.state.said
        assert (count.rows == 0) == is_loaded


@pytest.mark.sqlite_only
def test_a_record_too_long_to_check_with_the_status_is_checked_when_it_is_read(rt, workspace):
    run = rt.run(talk(), {"left": {"answer": "reply" * 10_000}})
    stored(workspace, "UPDATE records SET body = CAST(replace(body, 'reply', 'forge') AS BLOB)")
    with pytest.raises(CorruptJournal, match="was altered"):
        _ = rt.get(run.id).output


@pytest.mark.parametrize("drop", [lambda rt: rt.prune(keep_last=1), lambda rt: rt.delete_thread("t")])
def test_a_fetched_run_keeps_its_state_when_its_runtime_drops_the_records(rt, drop):
    graph = chain(lambda state: {"log": ["x" * 40_000]})
    first, _, _ = (rt.run(graph, {}, thread="t") for _ in range(3))
    fetched = rt.get(first.id)
    assert drop(rt)
    assert fetched.state == first.state


def cancelled_in_doubt(rt, padding):
    def lose_reply():
        raise OutcomeUnknown("no reply")

    def node(state, ctx):
        if state.value == "pay":
            ctx.step("refund", lose_reply)
        return {"log": ["x" * padding]}

    rt.run(graph := chain(node), {}, thread="t")
    cancelled = rt.cancel(rt.run(graph, {"value": "pay"}, thread="t").id)
    rt.run(graph, {"value": "next"}, thread="t")
    return cancelled


def test_a_run_keeps_its_doubts_and_its_output_when_its_runtime_prunes(rt):
    cancelled = cancelled_in_doubt(rt, 1)
    for answer in ("first", "second"):
        rt.run(talk(), {"left": {"answer": answer}}, thread="talk")
    fetched, listed = rt.get(cancelled.id), rt.runs(thread="talk")
    outputs = [rt.get(run.id).output for run in listed]
    assert rt.prune(keep_last=1) and rt.get(cancelled.id).unknown_outcomes == []
    assert [each.step for run in (cancelled, fetched) for each in run.unknown_outcomes] == ["refund"] * 2
    assert [run.output for run in listed] == outputs == ["second", "first"]


@pytest.mark.parametrize(("padding", "part"), [(1, "unknown_outcomes"), (40_000, "late_outcomes"), (40_000, "state")])
def test_what_another_process_has_pruned_since_does_not_pass_for_empty(rt, workspace, padding, part):
    with Runtime(workspace) as other:
        fetched = rt.get(cancelled_in_doubt(rt, padding).id)
        assert other.prune(keep_last=1)
        with pytest.raises(NotFound, match="pruned after it was fetched"):
            getattr(fetched, part)


def test_a_run_does_not_show_an_answer_that_came_after_it_was_fetched(rt):
    waiting = rt.run(chain(lambda state, ctx: {"log": [ctx.ask(word, str) for word in ("One?", "Two?")]}), {})
    halfway = rt.answer(waiting.questions[0].id, "1")
    done = rt.answer(halfway.questions[0].id, "2")
    assert [[each.value for each in run.answers] for run in (waiting, halfway, done)] == [[], ["1"], ["1", "2"]]
