import asyncio
import threading
from typing import Annotated, Any

import pytest
from pydantic import BaseModel

from perdure import (
    END,
    START,
    AsyncRuntime,
    Graph,
    GraphError,
    LimitExceeded,
    Limits,
    Outcome,
    ReplayMismatch,
    Retry,
    RunFailed,
    Runtime,
    ThreadBusy,
    Usage,
    add,
    append,
    merge,
)
from tests.support import State, chain, failure, says, wired

THREE_DEEP = """
async def leaf(state, ctx):
    await ctx.step("before", effect, "leaf before")
    answer = await ctx.ask("Go?", int)
    await ctx.step("after", effect, "leaf after")
    return {"value": answer}

def above(child, name):
    async def call(state, ctx):
        await ctx.step("before", effect, f"{name} before")
        run = await ctx.run(child, {})
        if name == "middle":
            die_once("died in the middle")
        return {"value": run.state.value + 1}
    return one_node(call, name)

graph = above(above(above(one_node(leaf, "leaf"), "lower"), "middle"), "root")
"""


def doubler():
    return chain(lambda state: {"value": state.value * 2}, name="double")


def asker(name="asker"):
    async def ask(state, ctx):
        return {"value": await ctx.ask(f"{state.value}?")}

    return chain(ask, name=name)


def caller(child, name="caller", **options):
    async def call(state, ctx):
        return {"value": (await ctx.run(child, {"value": state.value})).state.value}

    return chain(call, name=name, **options)


def test_a_child_has_its_own_thread_and_counts_in_its_parents_usage(rt):
    run = rt.run(caller(doubler()), {"value": 21})
    child, root = rt.runs()
    assert (run.state.value, run.usage.steps) == (42, 2)
    assert (root.id, child.parent_id, child.status, child.state.value) == (run.id, run.id, "completed", 42)
    assert child.thread != run.thread
    assert [listed.id for listed in rt.runs(children=False)] == [run.id]


def test_a_plain_node_runs_a_child_that_asks(rt):
    child = asker()
    run = rt.run(chain(lambda state, ctx: {"value": ctx.run(child, {"value": "who"}).state.value}), {})
    assert rt.answer(run.questions[0].id, "me").state.value == "me"


def test_children_run_side_by_side(rt):
    everyone = threading.Barrier(20)

    def meet(state):
        everyone.wait(30)
        return {"value": -state.value}

    child = chain(meet, name="child")

    async def fan(state, ctx):
        runs = await asyncio.gather(*(ctx.run(child, {"value": n}) for n in range(20)))
        return {"log": [run.state.value for run in runs]}

    assert rt.run(chain(fan), {}).state.log == [-n for n in range(20)]


def test_the_questions_of_equal_parallel_children_each_reach_their_own(rt):
    child = asker()

    async def fan(state, ctx):
        runs = await asyncio.gather(*(ctx.run(child, {"value": value}) for value in "aab"))
        return {"log": [run.state.value for run in runs]}

    run = rt.run(chain(fan), {})
    questions = run.questions
    assert len({question.id for question in questions}) == len({question.run_id for question in questions}) == 3
    for left, question in reversed(list(enumerate(questions))):
        run = rt.answer(question.id, f"{question.prompt}{left}")
        assert len(run.questions) == left
    assert [answer[0] for answer in run.state.log] == list("aab")
    assert len(set(run.state.log)) == 3
    assert len(rt.runs()) == 4


def test_an_answer_reaches_a_child_while_its_sibling_works(rt):
    answered, child = threading.Event(), asker()

    async def ask(state, ctx):
        value = (await ctx.run(child, {})).state.value
        answered.set()
        return {"log": [value]}

    graph = wired("START>ask START>work", ask=ask, work=lambda state: {"log": [answered.wait(30)]})
    for event in rt.stream(graph, {}, thread="t"):
        if event.kind == "question":
            rt.answer(event.question.id, "yes")
    assert rt.runs(thread="t")[0].state.log == ["yes", True]


def test_children_nest_fifty_deep_and_no_deeper(rt):
    async def descend(state, ctx):
        if state.value:
            return {"total": (await ctx.run(graph, {"value": state.value - 1})).state.total + 1}
        return {"total": await ctx.ask("From?", int)}

    graph = chain(descend)
    run = rt.run(graph, {"value": 50})
    assert rt.answer(run.questions[0].id, 100).state.total == 150
    error = failure(rt.run, graph, {"value": 51})
    assert "may nest 50 deep" in str(error)
    while isinstance(error, RunFailed):
        error = error.__cause__
    assert isinstance(error, GraphError)


def test_a_three_deep_question_and_the_tree_above_it_survive_kills(app):
    tree = app(THREE_DEEP)
    tree.killed("[rt.run(graph, {}, thread='t').status, die_once()]")
    [(root_id, [[question_id, asker_id]])] = tree(
        "[(run.id, [(q.id, q.run_id) for q in run.questions]) for run in rt.runs(thread='t')]"
    )
    assert asker_id != root_id
    tree.killed(f"rt.answer({question_id!r}, 10)")
    assert tree("[(run.id, run.status, run.state.value) for run in rt.recover()]") == [[root_id, "completed", 13]]
    assert tree.effects == ["root before", "middle before", "lower before", "leaf before", "leaf after"]


def test_a_step_cut_short_in_a_child_asks_on_the_root(app, rt):
    tree = app("""
        def pay():
            effect("paid")
            die_once()

        child = one_node(lambda state, ctx: {"value": ctx.step("pay", pay)}, "child")
        graph = one_node(lambda state, ctx: {"value": ctx.run(child, {}).state.value})
    """)
    tree.killed("rt.run(graph, {})")
    assert tree("[[q.kind for q in run.questions] for run in rt.recover()]") == [["unknown_outcome"]]
    assert rt.answer(rt.questions()[0].id, Outcome.done("receipt")).status == "waiting"  # this process lacks the code
    assert tree("[run.state.value for run in rt.recover()]") == ["receipt"]
    assert tree.effects == ["paid"]


def flaky(calls, failures=1):
    def first(state):
        calls.append("first")

    def second(state):
        calls.append("second")
        if calls.count("second") <= failures:
            raise ValueError("not yet")
        return {"value": "done"}

    return chain(first, second, name="flaky")


def test_resuming_a_parent_resumes_its_failed_child(rt):
    calls = []
    error = failure(rt.run, caller(flaky(calls)), {})
    assert isinstance(error.__cause__.__cause__, ValueError)
    assert rt.resume(error.__cause__.run.id).state.value == "done"
    assert calls == ["first", "second", "second"]
    assert [run.status for run in rt.runs()] == ["completed", "completed"]


def test_a_nodes_retry_continues_the_same_child(rt):
    calls = []
    assert rt.run(caller(flaky(calls, 2), retry=Retry(3, 0)), {}).state.value == "done"
    assert calls == ["first", "second", "second", "second"]


def test_a_failure_that_the_parent_caught_is_replayed(rt):
    calls = []
    child = flaky(calls)

    async def careful(state, ctx):
        try:
            await ctx.run(child, {})
        except RunFailed as error:
            return {"value": await ctx.ask(error.run.error)}

    run = rt.run(chain(careful), {})
    assert run.questions[0].prompt == "ValueError: not yet"
    assert rt.answer(run.questions[0].id, "never mind").state.value == "never mind"
    assert calls == ["first", "second"]


def test_a_failed_child_is_started_anew_when_its_input_is_corrected(rt):
    run = failure(rt.run, caller(doubler()), {"value": None}).run
    assert rt.resume(run.id, update={"value": 4}).state.value == 8


def test_an_input_that_changes_on_replay_starts_no_second_child(rt):
    child, numbers = asker(), iter(range(9))

    async def call(state, ctx):
        await ctx.run(child, {"value": next(numbers)})

    run = rt.run(chain(call), {})
    assert isinstance(failure(rt.answer, run.questions[0].id, "x").__cause__, ReplayMismatch)
    assert len(rt.runs()) == 2


def test_a_child_that_its_parent_stopped_waiting_for_is_cancelled(rt):
    child = asker()

    async def race(state, ctx):
        calls = [asyncio.ensure_future(call) for call in (ctx.run(child, {}), ctx.wait_for("enough"))]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    assert len(rt.run(chain(race), {}, thread="t").questions) == 1
    assert rt.signal("t", "enough").status == "completed"
    assert (rt.runs()[0].status, rt.questions()) == ("cancelled", [])


def test_a_nodes_timeout_stops_its_child_which_a_resume_continues(rt):
    async def hang(state, ctx):
        await ctx.step("hang", asyncio.sleep, 3600)

    run = failure(rt.run, caller(chain(hang), timeout=2), {}).run
    assert run.error.startswith("TimeoutError")
    [outcome] = run.unknown_outcomes
    assert [(question.run_id, question.key) for question in rt.resume(run.id).questions] == [
        (outcome.run_id, outcome.key)
    ]


def test_children_on_a_named_thread_share_its_state_and_take_turns(rt):
    memory = chain(says("seen"), name="memory")
    graph = chain(lambda state, ctx: {"log": ctx.run(memory, {}, thread="shared").state.log})
    assert [rt.run(graph, {}).state.log for _ in range(2)] == [["seen"], ["seen", "seen"]]
    own_thread = chain(lambda state, ctx: ctx.run(memory, {}, thread=ctx.thread), name="own")
    assert isinstance(failure(rt.run, own_thread, {}).__cause__, ThreadBusy)


class Outer(BaseModel):
    log: Annotated[list[str], append] = []
    total: Annotated[int, add] = 0
    facts: Annotated[dict[str, int], merge] = {}
    value: Any = None
    private: str = "mine"


class Inner(BaseModel):
    log: Annotated[list[str], append] = []
    total: Annotated[int, add] = 0
    facts: Annotated[dict[str, int], merge] = {}
    value: Any = None
    scratch: int = 0


def test_a_graph_as_a_node_adds_only_what_it_changed(rt):
    async def work(state, ctx):
        return {"log": [await ctx.ask("Word?")], "total": 5, "facts": {"b": 2}, "scratch": 1}

    graph = wired(
        "START>inner>join START>beside>join",
        state=Outer,
        inner=chain(work, name="inner", state=Inner),
        beside=lambda state: {"value": "beside", "total": 100, "facts": {"a": 9}},
    )
    run = rt.run(graph, {"log": ["given"], "total": 1, "facts": {"a": 1}})
    assert rt.answer(run.questions[0].id, "word").state == Outer(
        log=["given", "word", "join"], total=106, facts={"a": 9, "b": 2}, value="beside"
    )


def test_a_graph_with_nothing_in_common_points_to_as_node():
    class Other(BaseModel):
        other: int = 0

    with pytest.raises(GraphError, match=r"other\.as_node"):
        Graph("parent", State).add_node("child", Graph("other", Other))


def test_as_node_maps_the_input_and_the_output(rt):
    named = Graph("named", State, output="value")
    named.add_node("shout", lambda state: {"value": state.value.upper()})
    named.add_edge(START, "shout")
    graph = wired(
        "START>field>function",
        field=named.as_node(input=lambda state: {"value": state.log[0]}, output="value"),
        function=doubler().as_node(
            input=lambda state: {"value": state.value}, output=lambda run: {"log": [run.state.value]}
        ),
    )
    assert rt.run(graph, {"log": ["a"]}).state == State(log=["a", "AA"], value="A")


def test_the_step_limit_spans_the_tree_and_no_parent_can_catch_it(rt):
    loop = Graph("loop", State)
    loop.add_node("turn", lambda state: {"total": 1})
    loop.add_edge(START, "turn")
    loop.add_conditional_edges("turn", lambda state: "turn" if state.total < 10 else END, ["turn", END])

    async def careless(state, ctx):
        runs = await asyncio.gather(ctx.run(loop, {}), ctx.run(loop, {}), return_exceptions=True)
        return {"log": [getattr(run, "status", "swallowed") for run in runs]}

    error = failure(rt.run, chain(careless), {}, limits=Limits(steps=8))
    assert isinstance(error.__cause__, LimitExceeded)
    assert error.run.usage.steps == 8
    run = rt.resume(error.run.id, limits=Limits(steps=21))
    assert (run.state.log, run.usage.steps) == (["completed", "completed"], 21)


def test_what_children_spent_before_a_restart_counts_against_the_limit(workspace):
    def spend(state, ctx):
        ctx.spend(Usage(input_tokens=60, cost_usd=0.25))

    child = chain(lambda state, ctx: spend(state, ctx), lambda state, ctx: {"value": ctx.ask("More?")}, name="child")
    graph = wired("START>one>two>three", one=child, two=spend)
    with Runtime(workspace) as rt:
        run = rt.run(graph, {}, limits=Limits(tokens=100))
    with Runtime(workspace, [graph]) as rt:
        error = failure(rt.answer, run.questions[0].id, "yes")
    assert isinstance(error.__cause__, LimitExceeded)
    assert (error.run.usage.tokens, error.run.usage.cost_usd, error.run.state.log) == (120, 0.5, [])


def test_both_kinds_of_node_in_a_child_reach_the_store_and_the_deps(workspace):
    def plain(state, ctx):
        ctx.store.put(("seen",), "plain", [ctx.deps["word"], State(total=1)])
        return {"value": ctx.step("count", ctx.store.increment, ("seen",), "count")}

    async def awaiting(state, ctx):
        await ctx.store.put(("seen",), "async", [ctx.deps["word"], await ctx.store.get(("seen",), "given")])
        count = await ctx.step("count", ctx.store.increment, ("seen",), "count")
        await ctx.ask("Again?")
        return {"value": count}

    graph, deps = caller(chain(plain, awaiting, name="child")), {"word": "hello", "lock": threading.Lock()}
    with Runtime(workspace, deps=deps) as rt:
        rt.store.put(("seen",), "given", 7)
        question = rt.run(graph, {}).questions[0]

    async def finish():
        async with AsyncRuntime(workspace, [graph], deps={"word": "later"}) as rt:
            assert (await rt.answer(question.id, "no")).state.value == 2
            return {item.key: item.value for item in await rt.store.search(("seen",))}

    assert asyncio.run(finish()) == {"given": 7, "plain": ["hello", State(total=1)], "async": ["hello", 7], "count": 2}
