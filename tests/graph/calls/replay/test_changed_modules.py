"""A restart loses what a step did to a module's objects. That must not pass for work that was never done."""

from types import SimpleNamespace

import pytest

from perdure import Outcome
from perdure_graph.calls.steps import long_lived
from tests.support import chain

from .kit import finish, question, reply

SEEN = []


@pytest.mark.parametrize(("after_restart", "paid"), [(100, ["pay 90"]), (90, ["pay 90"]), (70, [])])
def test_a_restart_does_not_silently_lose_a_change_to_an_argument_that_a_module_holds(rt, world, after_restart, paid):
    def deduct(seller):
        seller.cents -= 10

    def node(state, ctx):
        ctx.step("deduct", deduct, seller := SEEN[-1], call_id="deduct")
        ctx.ask("Pay?", str)
        ctx.step("pay", world.do, "pay", seller.cents)

    SEEN.append(SimpleNamespace(cents=100))
    run = rt.run(chain(node), {})
    SEEN[-1] = SimpleNamespace(cents=after_restart)
    long_lived._made_here.clear()
    run = reply(rt, run)
    assert world.done == paid and ["may have changed 'cents'" in each.prompt for each in run.questions] == [True] * (
        not paid
    )


PAID = set()


class Billing:
    paid = PAID

    def charge(self, pay):
        self.paid.add(pay())


def charge(pay):
    PAID.add(pay())


@pytest.mark.parametrize("fn", [charge, Billing().charge])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_restart_that_empties_a_modules_list_of_payments_does_not_pay_again_unasked(rt, world, fn, restarts):
    def node(state, ctx):
        for _ in range(2):
            if not (PAID or Billing.paid):
                ctx.step("charge", fn, lambda: world.take("pay"))
            ctx.ask("Go on?", str)

    PAID.clear()
    run = rt.run(chain(node), {})
    if restarts:
        PAID.clear()
        long_lived._made_here.clear()
    asked = question(run := reply(rt, run))
    assert ("in a module's or a class's variable" in asked.prompt) == restarts
    run = rt.answer(asked.id, Outcome.done()) if restarts else run
    assert (finish(rt, run).status, world.done) == ("completed", ["pay 1"])


def charge_once(pay):
    if not PAID:
        PAID.add(pay())


@pytest.mark.parametrize(("fn", "payments"), [(charge_once, 1), (charge, 2)])
def test_a_modules_variable_raises_a_question_after_a_restart_only_if_it_decides_something(rt, world, fn, payments):
    def node(state, ctx):
        for _ in range(2):
            ctx.step("charge", fn, lambda: world.take("pay"))
            ctx.ask("Go on?", str)
        return {"value": str(len(PAID))}

    PAID.clear()
    run = rt.run(chain(node), {})
    PAID.clear()
    long_lived._made_here.clear()
    assert ("may be a retry" in question(reply(rt, run)).prompt, len(world.done)) == (payments == 1, payments)
