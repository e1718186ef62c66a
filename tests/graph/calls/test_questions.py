import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from perdure import START, AlreadyAnswered, Approve, AsyncRuntime, Deny, Graph, InvalidInput, NotFound, Runtime, Send
from tests.support import State, chain, eventually, wired


def test_scenario_1_resuming_with_no_answer_leaves_the_second_question(rt):
    graph = chain(lambda state, ctx: {"log": [ctx.ask("same?"), ctx.ask("same?")]})
    [first] = rt.run(graph, {}).questions
    run = rt.answer(first.id, "one")
    resumed = rt.resume(run.id)
    assert (resumed.status, resumed.questions) == ("waiting", run.questions)
    assert run.questions[0].id != first.id
    assert rt.answer(run.questions[0].id, "two").state.log == ["one", "two"]


def test_scenario_2_a_step_runs_once_across_two_questions_and_restarts(app):
    run = app("""
        async def node(state, ctx):
            return {"log": [await ctx.step("pay", effect, "paid"), await ctx.ask("a?"), await ctx.ask("b?", int)]}
        graph = one_node(node)
    """)
    first = run("rt.run(graph, {}).questions[0].id")
    second = run(f"rt.answer({first!r}, 'a').questions[0].id")
    assert run(f"rt.answer({second!r}, 2).state.log") == ["paid", "a", 2]
    assert run.effects == ["paid"]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_scenario_6_catching_exceptions_does_not_defeat_a_wait(rt, caught):
    async def node(state, ctx):
        try:
            answer = await ctx.ask("sure?")
        except caught:
            answer = "swallowed"
        return {"log": [answer]}

    run = rt.run(chain(node), {})
    assert (run.status, run.state.log) == ("waiting", [])
    assert rt.answer(run.questions[0].id, "yes").state.log == ["yes"]


class Slot(BaseModel):
    day: date
    seats: int

    @field_validator("seats")
    @classmethod
    def even(cls, seats):
        if seats % 2:
            raise ValueError("seats come in pairs")
        return seats


@pytest.mark.parametrize("good", [Slot(day="2027-01-02", seats=2), {"day": "2027-01-02", "seats": 2}])
def test_an_answer_must_fit_its_type(rt, good):
    run = rt.run(chain(lambda state, ctx: {"value": ctx.ask("when?", Slot).day}), {})
    [question] = run.questions
    for wrong, message in [
        (True, "not of type 'object'"),
        ({"day": "soon", "seats": 2}, "day: 'soon' is not a 'date'"),
        ({"day": "2027-01-02", "seats": 3}, "seats come in pairs"),
        (Approve(), "takes a plain value"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            rt.answer(question.id, wrong)
        assert [open.id for open in rt.questions()] == [question.id]
    assert rt.answer(question.id, good).state.value == date(2027, 1, 2)


def test_text_is_not_taken_for_a_yes(rt):
    [question] = rt.run(chain(lambda state, ctx: {"value": ctx.ask("pay?", bool)}), {}).questions
    for wrong in ("no", 1, None):
        with pytest.raises(InvalidInput, match="boolean"):
            rt.answer(question.id, wrong)


def test_of_racing_answers_one_wins_and_the_others_hear_who(workspace):
    paid, barrier = [], threading.Barrier(4)
    graph = chain(lambda state, ctx: ctx.step("pay", paid.append, ctx.ask("how much?", int)))
    with Runtime(workspace) as rt:
        [question] = rt.run(graph, {}).questions

    def answer(amount):
        with Runtime(workspace, [graph]) as rt:
            barrier.wait()
            try:
                return rt.answer(question.id, amount, by=f"desk {amount}").status
            except AlreadyAnswered as error:
                return str(error)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(answer, range(4)))
    [winner] = paid
    assert outcomes.pop(winner) == "completed"
    assert all(f"by desk {winner}, who said {winner}." in outcome for outcome in outcomes)


def test_parallel_tasks_have_their_own_questions(rt):
    graph = Graph("many", State)
    graph.add_node("ask", lambda item, ctx: {"log": [ctx.ask("same?")]})
    graph.add_conditional_edges(START, lambda state: [Send("ask", None)] * 5, ["ask"])
    run = rt.run(graph, {})
    assert rt.questions() == run.questions[::-1]
    assert rt.questions(before=run.questions[3].id, limit=2) == run.questions[2:0:-1]
    for question in run.questions:
        run = rt.answer(question.id, question.id)
    assert len(set(run.state.log)) == 5


def test_an_answer_reaches_a_run_that_is_executing_elsewhere(rt, workspace):
    answered = threading.Event()
    graph = wired(
        "START>busy START>asks>then",
        busy=lambda state: {"log": [answered.wait(60)]},
        asks=lambda state, ctx: {"log": [ctx.ask("word?")]},
        then=lambda state: answered.set(),
    )
    with ThreadPoolExecutor(1) as pool, Runtime(workspace, [graph]) as other:
        running = pool.submit(rt.run, graph, {})
        other.answer(eventually(other.questions)[0].id, "here")
        assert running.result().state.log == [True, "here"]


def test_a_question_that_its_task_gave_up_on_is_withdrawn(rt):
    async def node(state, ctx):
        asking = asyncio.ensure_future(ctx.ask("never?"))
        await ctx.step("wait", asyncio.sleep, 0.05)
        asking.cancel()

    assert rt.run(chain(node), {}).status == "completed"
    assert rt.questions() == []


def test_an_answer_in_the_commit_that_lets_its_run_go_still_continues_it(workspace):
    async def main():
        async with AsyncRuntime(workspace) as rt:
            engine = rt._open.engine
            committer, send = engine.committer, engine.committer._send

            def send_release_with_answer():
                if not any(
                    execution and execution.journal.batch.release for execution in engine.ownership.active.values()
                ):
                    return send()
                releasing.set()
                if not committer._transitions:
                    return engine.loop.call_later(0.001, send_release_with_answer)
                committer._send = send
                return send()

            committer._send, releasing = send_release_with_answer, asyncio.Event()
            running = asyncio.create_task(rt.run(chain(lambda state, ctx: {"value": ctx.ask("Word?")}), {}))
            await releasing.wait()
            answered = await rt.answer((await rt.questions())[0].id, "now")
            await running
            return answered.status

    assert asyncio.run(main()) == "completed"


def test_editing_one_argument_leaves_the_others_as_the_node_gave_them(rt):
    given = {"to": "a", "file": b"%PDF", "when": {"on": date(2030, 1, 2), "at": 9}, "copies": 1}

    def node(state, ctx):
        return {"value": repr(ctx.approve("send", given).arguments)}

    [question] = rt.run(chain(node), {}).questions
    edits = {"to": "b", "copies": 2}
    assert rt.answer(question.id, Approve(question.arguments | edits)).state.value == repr(given | edits)


def test_an_approval_covers_exactly_the_arguments_shown(rt):
    amounts = iter([5, 500, 500, 7, 7])
    schema = {"properties": {"cents": {"type": "integer"}}}

    def node(state, ctx):
        decision = ctx.approve("refund", {"cents": next(amounts)}, schema=schema)
        return {"value": decision.arguments if decision else decision.reason}

    [first] = rt.run(chain(node), {}).questions
    [second] = rt.answer(first.id, True).questions
    assert (first.arguments, second.arguments) == ({"cents": 5}, {"cents": 500})
    for wrong in ("yes", Approve({"cents": "all"})):
        with pytest.raises(InvalidInput):
            rt.answer(second.id, wrong)
    assert rt.answer(second.id, Approve({"cents": 50})).state.value == {"cents": 50}
    assert rt.answer(rt.run(chain(node), {}).questions[0].id, Deny("no")).state.value == "no"


def test_an_unknown_question_is_named(rt):
    with pytest.raises(NotFound, match="no question 'abc'"):
        rt.answer("abc", True)


@pytest.mark.parametrize("pays_in_the_node", [True, False])
def test_an_edit_that_the_node_would_ignore_is_refused(rt, pays_in_the_node):
    paid = []

    def node(state, ctx):
        if ctx.approve("pay", {"cents": 1000}) and pays_in_the_node:
            ctx.step("pay", paid.append, 1000)

    [question] = rt.run(chain(node), {}).questions
    with pytest.raises(InvalidInput, match="does not use edited arguments"):
        rt.answer(question.id, Approve({"cents": 400}))
    assert paid == []
    assert (rt.answer(question.id, True).status, paid) == ("completed", [1000] * pays_in_the_node)


def test_an_edit_may_be_read_after_another_step(rt):
    def node(state, ctx):
        decision = ctx.approve("pay", {"order": "A1", "cents": 1000})
        ctx.step("notify", str, "A1")
        return {"total": ctx.step("pay", int, decision.arguments["cents"])}

    [question] = rt.run(chain(node), {}).questions
    assert rt.answer(question.id, Approve({"order": "A1", "cents": 400})).state.total == 400
