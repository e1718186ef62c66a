"""A parent's row keeps the total of its completed children, so what is asked of the parent does not visit them."""

import asyncio

import pytest

from perdure import END, START, Graph, Limits, Runtime, Usage, step
from perdure_graph.engine import sums
from perdure_graph.engine.loading import warm
from tests.counting import counting, on_both
from tests.support import State, chain, failure, stored

COUNT = 24


@pytest.fixture(autouse=True)
def summed_early(monkeypatch):
    monkeypatch.setattr(sums, "_AT_ONCE", 2)


async def unbook():
    pass


@step(undo=unbook)
async def book():
    pass


async def work(state, ctx):
    await ctx.spend(Usage(input_tokens=1, cost_usd=0.1 * state.total))
    if state.value == "nest":
        await ctx.run(child, {"total": 1})
    elif state.value == "ask":
        await ctx.ask("Go on?", bool)
    elif state.value == "undo":
        await book()
        await ctx.undo()


child = chain(work, name="child")


async def serve(state, ctx):
    match await ctx.wait_for("next"):
        case ["run", values]:
            await asyncio.gather(*(ctx.run(child, {"total": n, "value": v}) for n, v in enumerate(values)))
        case ["start", values]:
            for run_id in [await ctx.start(child, {"total": n, "value": v}) for n, v in enumerate(values)]:
                await ctx.join(run_id)
        case ["named", thread]:
            await ctx.run(child, {"total": 1}, thread=thread)
        case "end":
            return {"value": "end"}


parent = Graph("parent", State)
parent.add_node("serve", serve)
parent.add_edge(START, "serve")
parent.add_conditional_edges("serve", lambda state: END if state.value else "serve", ["serve", END])


def send(rt, *message):
    run = rt.signal("t", "next", list(message) if message[1:] else message[0])
    rt.unschedule("none")  # a commit of its own, which comes after any sum that was asked for
    return run


@on_both
def test_listing_and_waking_a_parent_do_not_visit_its_completed_children(rt, workspace, monkeypatch):
    monkeypatch.setattr(warm, "_LEAST_BYTES", 0)  # so that the parent's own records are not read again either
    rt.run(parent, {}, thread="t")
    send(rt, "start", [None] * 4)
    usage = send(rt, "run", [None] * COUNT + ["nest"]).usage
    assert usage.input_tokens == COUNT + 6
    with Runtime(workspace, [parent]) as restarted:
        with counting(restarted) as count:
            [listed] = restarted.runs(children=False)
            assert listed.usage == usage and listed.answers == []
        assert count.rows < COUNT / 2
        send(restarted, "run", [None])
        with counting(restarted) as count:
            assert send(restarted, "run", [None]).usage.input_tokens == COUNT + 8
        assert count.rows < COUNT
        assert len(restarted.runs()) == COUNT + 9 and restarted.verify() == []


def test_a_wait_reads_the_tree_of_a_run_that_stands_still_only_once(rt, monkeypatch):
    async def asleep(state, ctx):
        await ctx.sleep(1000)

    run, backend, trees, looks = rt.run(chain(asleep), {}), rt._async._backend, [], []
    brief_tree, mail = backend.brief_tree, backend.mail

    def look(run_id):
        if len(looks) == 3:
            raise LookupError("which ends the wait")
        looks.append(run_id)
        return mail(run_id)

    monkeypatch.setattr(backend, "brief_tree", lambda run_id: trees.append(run_id) or brief_tree(run_id))
    monkeypatch.setattr(backend, "mail", look)
    with pytest.raises(LookupError):
        rt.wait(run.id)
    assert trees == [run.id]


def test_limits_count_the_children_that_were_summed(rt, workspace):
    rt.run(parent, {}, thread="t", limits=Limits(tokens=7))
    send(rt, "run", [None] * 4)
    send(rt, "start", [None] * 2)
    with Runtime(workspace, [parent]) as restarted:
        assert "has used 7 tokens" in str(failure(send, restarted, "run", [None]))


def test_answers_undos_and_open_questions_of_children_are_still_found(rt):
    run = rt.run(parent, {}, thread="t")
    rt.answer(send(rt, "run", ["ask", "undo", None, None]).questions[0].id, True)
    send(rt, "run", [None] * 2)
    [question] = send(rt, "run", [None, None, "ask"]).questions
    fetched = rt.get(run.id)
    assert fetched.questions == [question] and [each.value for each in fetched.answers] == [True]
    assert fetched.undone == ["book"]
    cancelled = rt.cancel(run.id)
    assert cancelled.usage == fetched.usage and rt.questions() == [] and rt.verify() == []


@on_both
def test_a_deleted_child_leaves_the_total(rt):
    run = rt.run(parent, {}, thread="t")
    send(rt, "named", "kept apart")
    send(rt, "run", [None, "nest", None])
    assert send(rt, "end").usage.input_tokens == 5
    rt.delete_thread("kept apart")
    assert rt.get(run.id).usage.input_tokens == 4
    [grandchild] = [each for each in rt.runs() if each.parent_id not in (None, run.id)]
    rt.delete_thread(grandchild.thread)
    assert rt.get(run.id).usage.input_tokens == 3 and rt.verify() == []


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("statement", "tokens"),
    [
        ("""UPDATE runs SET below = replace(below, '"input_tokens":4', '"input_tokens":9')""", 4),
        ("DELETE FROM runs WHERE n = (SELECT max(n) FROM runs)", 4),
        ("UPDATE runs SET below = NULL", None),
        ("UPDATE runs SET summed = 0", None),
    ],
    ids=["altered", "a missing child", "missing", "counted twice"],
)
def test_verify_names_a_total_that_is_wrong_and_an_altered_one_is_not_used(rt, workspace, statement, tokens):
    run = rt.run(parent, {}, thread="t")
    send(rt, "run", [None] * 4)
    stored(workspace, statement)
    assert any("keeps of its completed children" in problem.message for problem in rt.verify())
    assert tokens is None or rt.get(run.id).usage.input_tokens == tokens
