"""A long thread stays in memory between its turns, and is never used once it differs from its journal."""

import pytest

from perdure import CorruptJournal, InvalidInput, Runtime
from perdure_graph.engine.loading import warm
from tests.counting import counting, on_both
from tests.support import chain, failure, stored

TURNS = 10
FEW_ROWS = 30  # the thread has three times as many records


def reply(state, ctx):
    if state.value == "fail":
        raise ValueError("refused")
    return {"log": [ctx.ask("What?", str) if state.value == "ask" else len(state.log)]}


def submit_from_inside(state, ctx):
    if state.value == "submit":
        ctx.deps()


graph = chain(lambda state: {"total": 1}, reply, submit_from_inside)


@pytest.fixture(autouse=True)
def every_thread_is_heavy(monkeypatch):
    monkeypatch.setattr(warm, "_LEAST_BYTES", 0)


def turn(rt, value=None, thread="t"):
    return rt.run(graph, {"value": value}, thread=thread)


def long_thread(rt):
    for _ in range(TURNS):
        turn(rt)
    return list(range(TURNS))


def refused(start):
    with pytest.raises(InvalidInput):
        start(graph, {"unknown": 1}, thread="t")


def kept(rt):
    return rt._async._catalog.warm.threads()


@on_both
def test_no_kind_of_turn_loads_the_thread_again(workspace):
    queued = []
    with Runtime(workspace, deps=lambda: queued.append(rt.submit(graph, {"value": None}, thread="t"))) as rt:
        log = long_thread(rt)
        for action in (
            lambda: rt.answer(turn(rt, "ask").questions[0].id, "this"),
            lambda: rt.wait(rt.submit(graph, {"value": None}, thread="t").id),
            lambda: refused(rt.submit),
            lambda: refused(rt.run),
            lambda: rt.cancel(turn(rt, "ask").id),
            lambda: turn(rt, "submit"),
            lambda: rt.wait(queued[0].id),
            lambda: failure(turn, rt, "fail"),
            lambda: rt.run(chain(lambda state: {"total": 1}, reply, submit_from_inside), {"value": None}, thread="t"),
        ):
            with counting(rt) as count:
                action()
            assert count.rows < 2 * FEW_ROWS
        assert turn(rt).state.log == [*log, "this", *range(11, 16)]


@on_both
def test_it_reads_only_what_another_process_has_added(rt, workspace):
    log = long_thread(rt)
    with Runtime(workspace, [graph]) as other:
        other.answer(turn(rt, "ask").questions[0].id, "there")
        asking = turn(other, "ask")
        with counting(rt) as count:
            assert rt.answer(asking.questions[0].id, "here").state.log == [*log, "there", "here"]
        assert count.rows < 2 * FEW_ROWS
        assert turn(other).state.log == [*log, "there", "here", 12]


def test_it_is_right_after_another_process_has_pruned_forked_or_replaced_the_thread(rt, workspace):
    log = long_thread(rt)
    with Runtime(workspace, [graph]) as other:
        turn(other), turn(other)
        assert other.prune(keep_last=1)
        assert turn(rt).state.log == [*log, 10, 11, 12]
        other.fork(other.checkpoints("t")[-1].id, {"log": ["forked"]}, "u")
        assert turn(rt, thread="u").state.log == [*log, 10, 11, 12, "forked", 14]
        for turns_there in (1, 20):  # so that the new journal ends before the one in memory, and then after it
            other.delete_thread("t")
            other.run(graph, {"log": ["anew"]}, thread="t")
            for _ in range(turns_there):
                turn(other)
            assert turn(rt).state.log == ["anew", *range(1, turns_there + 3)]


def test_changing_the_state_that_a_caller_was_given_changes_no_later_turn(rt):
    given = {"log": [["given"]], "value": "ask"}
    run = rt.run(graph, given, thread="t")
    given["log"][0].append("changed")
    run.state.log[0].append("changed")
    done = rt.answer(run.questions[0].id, "answered")
    done.state.log.clear()
    assert turn(rt).state.log == [["given"], "answered", 2]


@pytest.mark.sqlite_only
def test_a_status_or_a_new_record_that_was_altered_is_noticed(rt, workspace):
    waiting = turn(rt, "ask")
    stored(workspace, "UPDATE runs SET status = 'completed' WHERE id = ?", waiting.id)
    with pytest.raises(CorruptJournal, match="the journal says waiting"):
        turn(rt)
    turn(rt, thread="u")
    with Runtime(workspace) as other:
        turn(other, "elsewhere", thread="u")
    stored(workspace, "UPDATE records SET body = CAST(replace(body, 'elsewhere', 'forged') AS BLOB)")
    with pytest.raises(CorruptJournal, match="a record was altered"):
        turn(rt, thread="u")


def test_memory_is_bounded_and_what_is_erased_leaves_it(rt, monkeypatch):
    monkeypatch.setattr(warm, "_MOST", 3)
    for name in "abcd":
        rt.run(graph, {}, thread=name, labels={"user": name})
    assert kept(rt) == ["b", "c", "d"]
    rt.erase(labels={"user": "c"})
    rt.delete_thread("d")
    assert kept(rt) == ["b"]
    monkeypatch.setattr(warm, "_MOST_BYTES", 10_000)
    turn(rt, "x" * 10_000, thread="e")
    assert kept(rt) == ["e"]
