"""What runs leave in history and the ledger."""

import asyncio
import inspect
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta

import pytest

import perdure_session as session
from perdure import END, Agent, AsyncRuntime, Runtime, StorageError, Usage
from perdure.runtime.recorder import recorder
from perdure.testing import Clock, ScriptedModel, call
from perdure_session import functions
from tests.support import chain, eventually, failure, says, stored

from .history_support import TALK, clerk, events, on_both, place, refund, roles, warnings


def asks(state, ctx):
    return {"value": ctx.ask("Ship it?", bool)}


def spends(cost, model="small", tokens=10):
    return lambda state, ctx: ctx.spend(Usage(input_tokens=tokens, output_tokens=2, cost_usd=cost), model=model)


def test_a_run_is_a_session_and_a_workflow_run(workspace):
    noon = datetime(2030, 1, 1, 12, tzinfo=UTC)
    clock = Clock(noon)
    with Runtime(workspace, clock=clock) as rt:
        run = rt.run(chain(spends(0.25), lambda state: clock.advance(60), name="ship"), {}, thread="t")
        found, flow = rt.history.get_session(run.id), rt.history.get_workflow_run(run.id)
        assert (found.agent_definition_id, found.thread_id, found.status) == ("ship", "t", "completed")
        assert (found.model, found.input_tokens, found.output_tokens, found.cost_usd) == ("small", 10, 2, 0.25)
        assert (found.started_at, found.ended_at) == (noon, noon + timedelta(minutes=1))
        assert (flow.definition_id, flow.status, flow.completed_at) == ("ship", "completed", found.ended_at)
        assert rt.history.get_run_telemetry(run.id).cost_usd == 0.25
        assert rt.history.get_agent_run(run.id) is None
        assert events(rt.history, run.id) == ["running", "completed"]


@on_both
def test_children_nest_and_their_cost_is_counted_once(rt):
    leaf = chain(spends(0.5), name="leaf")

    def middle(state, ctx):
        ctx.run(leaf, {})

    def top(state, ctx):
        ctx.run(chain(middle, spends(0.25), name="middle"), {})
        ctx.run(leaf, {})

    run = rt.run(chain(top, spends(1), name="top"), {})
    tree = rt.history.get_session_tree(run.id)
    shape = [(depth, node.session.agent_definition_id, node.total.cost_usd) for depth, node in tree.walk()]
    assert shape == [(0, "top", 2.25), (1, "middle", 0.75), (2, "leaf", 0.5), (1, "leaf", 0.5)]
    assert tree.total.cost_usd == run.usage.cost_usd
    assert rt.history.get_workflow_run(run.id).child_run_ids == [child.session.id for child in tree.children]


@pytest.mark.parametrize("cost", [None, -1.0, float("inf")])
def test_a_cost_that_is_unknown_or_absurd_is_unknown(rt, cost):
    run = rt.run(chain(spends(cost, tokens=-5)), {})
    assert (rt.history.get_session(run.id).cost_usd, rt.history.get_session(run.id).status) == (None, "completed")


def test_each_spend_of_a_graph_is_under_its_own_model(rt):
    rt.run(chain(spends(1, "small"), spends(2, "large")), {})
    assert [(line.key, line.cost_usd) for line in rt.history.cost_by("model")] == [("large", 2), ("small", 1)]


@on_both
def test_a_background_run_is_the_child_of_its_starter_and_may_outlive_it(rt):
    run = rt.run(chain(lambda state, ctx: {"value": ctx.start(clerk(refund), "Hi")}, spends(1)), {})
    child = rt.wait(run.state.value)
    rt.recover()
    entry = rt.history.get_agent_run(child.id)
    assert (entry.kind, entry.parent_run_id, entry.status) == ("background_agent", run.id, "awaiting_user")
    assert rt.history.get_workflow_run(run.id).child_run_ids == [child.id]
    rt.answer(child.questions[0].id, True)
    total = 1 + rt.wait(child.id).usage.cost_usd
    tree = rt.history.get_session_tree(run.id)
    assert ([each.session.id for each in tree.children], tree.total.cost_usd) == ([child.id], pytest.approx(total))
    rt.delete_thread(child.thread)
    assert rt.history.get_session_tree(run.id).total.cost_usd == pytest.approx(total)


@on_both
def test_questions_and_the_results_of_tool_nodes_are_found_until_their_thread_is_deleted(rt):
    def node(state, ctx):
        ctx.emit({"tool_call": {"name": "look", "arguments": {"city": "Łódź"}, "result": {"holds": "one\nquince"}}})
        ctx.ask("Ship the damsons?")

    asking, approving = rt.run(chain(node), {}), rt.run(clerk(refund), "Hi")
    assert rt.history.search_sessions("lodz quince").total == 1
    for run, words in ((asking, "damsons"), (approving, "A1")):
        hits = rt.history.search_sessions(words).snippets[run.id]
        assert [hit.question_id for hit in hits if hit.source == "question"] == [run.questions[0].id]
        rt.cancel(run.id)
        rt.delete_thread(run.thread)
    with rt.history.with_connection() as con:
        assert con.execute("SELECT count(*) FROM search").get == 0


@on_both
def test_a_run_is_found_by_its_error_while_it_is_failed(rt):
    errors = ["no quince", "no damson"]

    def node(state, ctx):
        ctx.ask("Go on?")
        if errors:
            raise ValueError(errors.pop())

    def found():
        return [rt.history.search_sessions(word).total for word in ("damson", "quince")]

    run = rt.run(chain(node), {})
    assert found() == [0, 0]
    failure(rt.answer, run.questions[0].id, "Yes")
    assert found() == [1, 0]
    failure(rt.resume, run.id)
    assert found() == [0, 1]
    rt.resume(run.id)
    assert found() == [0, 0]


def test_a_call_that_an_agent_went_on_without_is_recorded_once_it_has_its_result(rt):
    agent = Agent("clerk", ScriptedModel([call(refund, order="A1"), "Still waiting.", "Paid."]), tools=[refund])
    run = rt.run(agent, "Refund me", thread="t")
    rt.run(agent, "Any news?", thread="t", on_busy="steer")
    assert (rt.history.search_sessions("news").total, rt.history.list_tool_calls(run.id)) == (1, [])
    rt.answer(run.questions[0].id, True)
    [made] = rt.history.list_tool_calls(run.id)
    assert (made.tool_name, made.tool_input, made.status) == ("refund", '{"order": "A1"}', "ok")
    assert made.tool_output.endswith("refunded A1")


def test_any_run_may_give_history_its_messages_as_events(rt):
    reply = {"role": "assistant", "model": "m", "usage": {"input": 10, "output": 2, "cost_usd": 1}}
    reply["tool_calls"] = [{"id": "c", "name": "look", "arguments": "{}"}]
    result = {"role": "tool", "tool_call_id": "c", "tool_name": "look", "content": "found"}

    def node(state, ctx):
        for fields in (reply, {"role": "user", "content": 7}, {"role": "user", "tool_calls": 7}, result):
            ctx.emit({"message": fields})

    run = rt.run(chain(node, spends(1, "m")), {})
    assert roles(rt.history, run.id) == ["assistant", "tool"]
    assert [(each.tool_input, each.tool_output) for each in rt.history.list_tool_calls(run.id)] == [("{}", "found")]
    assert [(line.key, line.cost_usd) for line in rt.history.cost_by("model")] == [("m", 1)]


def test_a_waiting_run_stays_running_after_its_process_has_gone(app, rt):
    source = "def asks(state, ctx):\n    ctx.ask('Ship it?')\ngraph = one_node(asks)"
    run_id = app(source)("rt.run(graph, {}).id")
    assert rt.history.mark_interrupted() == rt.history.recover_orphans().total == 0
    assert rt.history.get_session(run_id).status == rt.history.get_workflow_run(run_id).status == "running"
    question = rt.history.list_recent_run_events(run_id)[1]
    assert question.payload == {"id": rt.questions()[0].id, "kind": "ask", "prompt": "Ship it?"}


def test_resuming_reopens_a_failed_session(rt):
    broken = [True]

    def flaky(state):
        assert not broken, "out of stamps"

    run = failure(rt.run, chain(flaky, asks), {}).run
    assert rt.history.get_session(run.id).status == "failed"
    assert "out of stamps" in rt.history.get_run_telemetry(run.id).error
    broken.clear()
    run = rt.resume(run.id)
    assert (rt.history.get_session(run.id).status, rt.history.get_session(run.id).ended_at) == ("running", None)
    assert rt.history.get_run_telemetry(run.id).error is None
    rt.answer(run.questions[0].id, True)
    assert events(rt.history, run.id) == ["running", "failed", "running", "question", "waiting", "running", "completed"]


@on_both
def test_a_cancelled_run_and_its_child_are_interrupted(rt):
    run = rt.run(chain(lambda state, ctx: ctx.run(chain(asks, name="child"), {})), {})
    assert rt.history.list_sessions(status="running").total == 2
    rt.cancel(run.id)
    assert rt.history.list_sessions(status="interrupted").total == 2
    assert rt.history.list_workflow_runs(status="cancelled").total == 2


@on_both
def test_a_queued_run_is_in_the_ledger_and_has_a_session_once_it_starts_or_ends(rt):
    graph = chain(says("hi"))
    served, dropped = rt.submit(graph, {}), rt.submit(graph, {})
    assert (rt.history.list_workflow_runs(status="pending").total, rt.history.list_sessions().total) == (2, 0)
    unseen = rt.cancel(rt.submit(graph, {}).id)
    rt.cancel(dropped.id)
    rt.wait(served.id)
    statuses = {found.id: found.status for found in rt.history.list_sessions().sessions}
    assert statuses == {served.id: "completed", dropped.id: "interrupted", unseen.id: "interrupted"}
    assert rt.history.list_workflow_runs(status="pending").total == 0


def test_a_reference_kept_from_earlier_is_current(rt, app):
    history, other = rt.history, app("def work(state): pass\ngraph = one_node(work)")
    assert history.list_sessions().total == 0
    rt.run(chain(says("hi")), {})
    assert history.list_sessions().total == 1
    other.killed("(rt.run(graph, {}), die_once())")
    with history.with_connection() as con:
        assert con.execute("SELECT count(*) FROM sessions").get == 2


@on_both
def test_it_is_current_inside_a_node_and_takes_writes(rt):
    def annotate(state, ctx):
        with rt.history.with_transaction():
            rt.history.record_message(ctx.run_id, "note", "looked at by hand")
            return {"value": rt.history.get_session(ctx.run_id).status}

    run = rt.run(chain(annotate), {})
    assert run.state.value == "running"
    assert [found.id for found in rt.history.search_sessions("hand").sessions] == [run.id]


@on_both
def test_it_is_written_with_nobody_reading_and_closing_flushes(workspace):
    with Runtime(workspace) as rt:
        rt.run(chain(says("hi")), {})
        eventually(lambda: session.list_sessions(place(workspace), status="completed").total == 1)
        history = rt.history
        rt.run(chain(says("hi")), {})
    assert session.list_sessions(place(workspace), status="completed").total == 2
    with pytest.raises(StorageError, match="closed"):
        history.list_sessions()


@on_both
def test_closing_the_handle_does_not_close_the_runtimes_history(rt):
    with rt.history as history:
        assert history.list_sessions().total == 0
    assert history.get_session(rt.run(chain(says("hi")), {}).id).status == "completed"


def test_a_run_copied_in_several_batches_adds_no_row_for_its_tasks(rt, workspace):
    def count(state, ctx):
        if state.total % 100 == 0:
            assert rt.history.get_session(ctx.run_id).status == "running"
        return {"total": 1}

    graph = chain(count)
    graph.add_conditional_edges("count", lambda state: "count" if state.total < 400 else END, ["count", END])
    run = rt.run(graph, {})
    assert stored(workspace, "SELECT count(*) FROM records")[0][0] > 800
    assert events(rt.history, run.id) == ["running", "completed"]


def test_the_async_runtime_has_every_operation_awaitable(workspace):
    async def main():
        async with AsyncRuntime(workspace) as rt:
            history = rt.history
            run = await rt.run(chain(says("hi")), {})
            assert (await history.get_session(run.id)).status == "completed"
            assert await rt.rebuild_history() == history.blocking.list_sessions().total == 1
            operations = functions.__all__
            assert all(inspect.iscoroutinefunction(getattr(history, name)) for name in operations)
            await rt.run(chain(says("hi")), {})

    asyncio.run(main())
    assert session.list_sessions(place(workspace)).total == 2


def test_recover_also_settles_the_ledger(app, workspace):
    source = """
        def work(state):
            rt.history.upsert_agent_run("helper", kind="subagent", status="running")
            die_once()
        graph = one_node(work)
    """
    app(source).killed("rt.run(graph, {})")
    session.upsert_agent_run(place(workspace), "alive", kind="subagent", status="running")
    app("def work(state): pass\ngraph = one_node(work)").killed("(rt.recover(), die_once('again'))")
    assert [flow.status for flow in session.list_workflow_runs(place(workspace)).runs] == ["completed"]
    assert session.get_agent_run(place(workspace), "helper").status == "interrupted"
    assert session.get_agent_run(place(workspace), "alive").status == "running"


@pytest.mark.sqlite_only
def test_a_process_that_only_reads_runs_never_imports_the_session_package(workspace):
    with Runtime(workspace) as rt:
        rt.run(chain(says("hi")), {})
    code = f"""
import sys, perdure
with perdure.Runtime({str(workspace)!r}) as rt:
    assert len(rt.runs()) == 1
assert "perdure_session" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


class TestReadDuringTheWork:
    """History reads the journal in several queries, and runs go on between any two of them."""

    @staticmethod
    def once_after(monkeypatch, rt, method, work):
        backend = rt._async._open.backend
        real, left = getattr(backend, method), [work]

        def read(*args, **kwargs):
            found = real(*args, **kwargs)
            if left and threading.current_thread() is threading.main_thread():
                left.pop()()
            return found

        monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
        monkeypatch.setattr(backend, method, read)

    @on_both
    def test_queued_turns_that_execute_meanwhile_keep_their_messages_and_children(self, rt, monkeypatch, caplog):
        def reply(request):
            return call("clerk", task="Look") if request.messages[-1].role == "user" else "Here it is."

        monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
        agent = Agent("desk", ScriptedModel(reply), tools=[clerk()])
        runs = [rt.submit(agent, "Hi", thread="t") for _ in range(8)]
        rt.cancel(runs.pop(3).id)
        rt.history.list_sessions()
        self.once_after(monkeypatch, rt, "follow", lambda: rt.wait(runs[-1].id))
        rt.history.list_sessions()
        assert rt.history.list_sessions(status="completed").total >= 7
        for run in runs:
            [child] = rt.history.list_children(run.id)
            assert roles(rt.history, run.id) == roles(rt.history, child.id) == TALK
            assert rt.history.get_workflow_run(run.id).child_run_ids == [child.id]
        assert warnings(caplog) == []

    def test_a_read_beside_a_backlog_looks_only_at_the_queued_run_that_ended(self, rt, monkeypatch):
        monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
        runs = [rt.submit(chain(says("hi")), {}) for _ in range(12)]
        rt.history.list_sessions()
        rt.cancel(runs[3].id)
        backend, read = rt._async._backend, []

        def noted(*args, real=backend._rows):
            read.extend(rows := real(*args))
            return rows

        monkeypatch.setattr(backend, "_rows", noted)
        assert rt.history.get_workflow_run(runs[3].id).status == "cancelled"
        assert [run for run in runs[:-1] if run.id in repr(read)] == [runs[3]]

    def test_a_child_that_is_met_before_its_queued_parent_has_that_parent(self, rt, monkeypatch):
        monkeypatch.setattr(recorder, "BATCH_SECONDS", 600)
        run = rt.submit(chain(clerk().as_node(prompt=lambda state: "Go", output="value")), {})
        rt.history.list_sessions()
        copier = rt._async._open.recorder._copier
        rt.wait(run.id)
        child = rt.runs()[0]
        copier._recopy_all([child.id])
        assert [found.id for found in rt.history.list_children(run.id)] == [child.id]

    def test_a_run_that_ends_between_its_row_and_its_records_has_all_its_cost(self, rt, monkeypatch):
        run = rt.run(clerk(refund), "Hi")
        rt.history.list_sessions()
        self.once_after(monkeypatch, rt, "run", lambda: rt.answer(run.questions[0].id, True))
        rt._async._open.recorder.rebuild()
        assert rt.get(run.id).status == "completed"
        assert rt.history.get_session(run.id).cost_usd == rt.get(run.id).usage.cost_usd > run.usage.cost_usd
