"""Steps that a node stops waiting for. Its run still tells what became of each, even if it completes."""

import asyncio

import pytest

from perdure import OutcomeUnknown, Runtime, current_step
from tests.support import chain


def giving_up(ending, keys, **options):
    """A node that cancels its step once that has begun, and returns. The step then comes to this ending."""

    async def node(state, ctx):
        began, given_up = asyncio.Event(), asyncio.Event()

        async def pay():
            keys.append(current_step().key)
            began.set()
            await given_up.wait()
            if isinstance(ending, Exception):
                raise ending
            return ending

        paying = asyncio.ensure_future(ctx.step("pay", pay, **options))
        await began.wait()
        paying.cancel()
        await asyncio.wait([paying])
        given_up.set()
        return {"value": "gave up"}

    return node


@pytest.mark.parametrize("in_child", [False, True])
def test_one_whose_outcome_never_came_is_unknown(rt, workspace, in_child):
    keys = []
    graph = chain(giving_up(OutcomeUnknown("no reply"), keys), name="pays")

    async def parent(state, ctx):
        await ctx.run(graph, {})

    run = rt.run(chain(parent) if in_child else graph, {}, thread="t")
    with Runtime(workspace) as other:
        for seen in (run, other.get(run.id)):
            assert (seen.status, seen.late_outcomes) == ("completed", [])
            assert [(step.step, step.key) for step in seen.unknown_outcomes] == [("pay", *keys)]
    assert rt.run(chain(lambda state: None, name=run.graph), {}, thread="t").unknown_outcomes == []
    assert rt.verify() == []


@pytest.mark.parametrize(
    ("ending", "outcome"), [("receipt", ("receipt", None)), (OSError("reset"), (None, "OSError: reset"))]
)
def test_one_that_ended_afterwards_is_late(rt, ending, outcome):
    keys = []
    run = rt.run(chain(giving_up(ending, keys)), {})
    assert (run.status, run.unknown_outcomes) == ("completed", [])
    assert [(late.key, late.value, late.error) for late in run.late_outcomes] == [(*keys, *outcome)]


def test_one_that_is_safe_to_repeat_is_not_listed(rt):
    run = rt.run(chain(giving_up("page", [], idempotent=True)), {})
    assert (run.status, run.unknown_outcomes, run.late_outcomes) == ("completed", [], [])


def test_a_later_wait_lists_it_and_a_fork_does_not(rt):
    async def ask(state, ctx):
        await ctx.ask("Go on?", bool)

    run = rt.run(chain(giving_up(OutcomeUnknown("no reply"), []), ask), {})
    assert (run.status, len(run.unknown_outcomes)) == ("waiting", 1)
    assert rt.fork(rt.checkpoints(run.id)[-1].id).unknown_outcomes == []
    assert len(rt.answer(run.questions[0].id, True).unknown_outcomes) == 1


@pytest.mark.parametrize("then", ["completes", "asks", "loses a reply"])
def test_the_steps_of_a_child_that_was_given_up_are_listed_by_its_parent(rt, then):
    keys, events = [], []

    async def pay():
        keys.append(current_step().key)
        events[0].set()
        await events[1].wait()
        if then == "loses a reply":
            raise OutcomeUnknown("no reply")
        return "paid"

    async def child(state, ctx):
        await ctx.step("look", lambda: "found", idempotent=True)
        await ctx.step("pay", pay)
        if then == "asks":
            await ctx.ask("Ship it?", bool)

    async def parent(state, ctx):
        events.extend([asyncio.Event(), asyncio.Event()])
        paying = asyncio.ensure_future(ctx.run(chain(child, name="child"), {}))
        await events[0].wait()
        paying.cancel()
        await asyncio.wait([paying])
        events[1].set()

    run = rt.run(chain(parent), {})
    late, unknown = (
        [(each.step, each.key, each.value) for each in run.late_outcomes],
        [each.key for each in run.unknown_outcomes],
    )
    assert (late, unknown) == (([], keys) if then == "loses a reply" else ([("pay", keys[0], "paid")], []))
    assert run.status == "completed"
