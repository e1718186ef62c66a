"""A step that ends after its run was cancelled is reported."""

import asyncio
import pickle
from decimal import Decimal

import pytest

from perdure import LateOutcome, current_step
from tests.support import chain, eventually, failure, wired

from .kit import Gate, doubts, meanwhile, parent_of


def slow_payment(gate, outcome, *, plain=False):
    def pay():
        gate.pass_through(current_step().key)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def settle(state, ctx):
        await ctx.step("pay", pay)
        await ctx.step("ship", gate.pass_through, "shipped")

    def settle_plainly(state, ctx):
        ctx.step("pay", pay)
        ctx.step("ship", gate.pass_through, "shipped")

    return chain(settle_plainly if plain else settle, name="slow")


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("from_elsewhere", [False, True])
def test_a_step_in_doubt_becomes_a_late_outcome(rt, boot, plain, from_elsewhere):
    gate, receipt = Gate(), {"paid": Decimal("19.99")}
    with boot() as other, meanwhile(gate, rt.run, slow_payment(gate, receipt, plain=plain), {}) as running:
        run = (other if from_elsewhere else rt).cancel(rt.runs()[0].id)
        assert (doubts(run), run.late_outcomes) == ([("pay", gate.arrived[0])], [])
        gate.open()
        eventually(lambda: other.get(run.id).late_outcomes)
        for seen in (other.get(run.id), pickle.loads(pickle.dumps(rt.runs()[0]))):
            assert seen.late_outcomes == [LateOutcome(run.id, "pay", gate.arrived[0], receipt)]
            assert (seen.status, seen.unknown_outcomes) == ("cancelled", [])
    assert (running.result().status, len(gate.arrived)) == ("cancelled", 1)


def test_a_late_error_in_a_child_shows_on_the_replaced_root(rt):
    gate = Gate()
    with meanwhile(gate, rt.run, parent_of(slow_payment(gate, ValueError("declined"))), {}, thread="t"):
        child, root = rt.runs()
        assert rt.run(chain(lambda state: {}, name="parent"), {}, thread="t", on_busy="replace").status == "completed"
    late = eventually(lambda: rt.get(root.id).late_outcomes)
    assert late == [LateOutcome(child.id, "pay", gate.arrived[0], error="ValueError: declined")]
    assert (rt.get(root.id).unknown_outcomes, rt.verify()) == ([], [])


def test_a_late_outcome_of_a_failed_child_shows_on_the_cancelled_root(rt):
    gate = Gate()

    async def pay(state, ctx):
        await ctx.step("pay", lambda: gate.pass_through(current_step().key), timeout=0.05)

    def fail(state):
        gate.await_arrivals()
        raise ValueError("no such customer")

    root = failure(rt.run, parent_of(wired("START>pay START>fail", pay=pay, fail=fail)), {}).run
    rt.cancel(root.id)
    gate.open()
    child, [key] = rt.runs()[0], gate.arrived
    assert eventually(lambda: rt.get(root.id).late_outcomes, 10) == [LateOutcome(child.id, "pay", key, key)]
    assert (child.status, rt.get(root.id).unknown_outcomes) == ("failed", [])


def test_a_late_outcome_outlives_later_runs_pruning_and_a_restart(boot):
    gate = Gate()
    with boot() as rt:
        with meanwhile(gate, rt.run, slow_payment(gate, None), {}, thread="t"):
            run = rt.cancel(rt.runs()[0].id)
        eventually(lambda: rt.get(run.id).late_outcomes)
        rt.run(chain(lambda state: {}, name="slow"), {}, thread="t")
        rt.prune(keep_last=1)
    with boot() as rt:
        assert rt.get(run.id).late_outcomes == [LateOutcome(run.id, "pay", gate.arrived[0])]


def test_an_async_step_is_stopped_and_stays_in_doubt(rt):
    gate = Gate()

    async def pay():
        gate.arrived.append(current_step().key)
        await asyncio.Event().wait()

    async def settle(state, ctx):
        await ctx.step("pay", pay)

    with meanwhile(gate, rt.run, chain(settle), {}) as running:
        rt.cancel(rt.runs()[0].id)
    assert (doubts(running.result()), running.result().late_outcomes) == ([("pay", gate.arrived[0])], [])
