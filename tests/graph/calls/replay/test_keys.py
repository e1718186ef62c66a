"""A step that a service may have seen never comes back under another idempotency key."""

import pytest

from perdure import Retry
from tests.support import chain, failure

from .kit import AT_ONCE, finish, mismatch


@pytest.mark.parametrize("change", ["arguments", "name"])
def test_a_failed_step_that_used_its_key_may_not_change(rt, world, change):
    def node(state, ctx):
        tried = len(world.keys)
        name, cents = ("pay", 500 + tried) if change == "arguments" else (f"pay {tried}", 500)
        ctx.step(name, world.keyed, "pay", cents, idempotent=True)

    world.outages = 1
    mismatch(rt.run, chain(node, retry=AT_ONCE), {})
    assert (len(world.keys), world.done) == (1, [])


def test_a_failed_step_that_never_read_its_key_may_change(rt, world):
    def node(state, ctx):
        return {"value": ctx.step("fetch", world.flaky, "fetch", world.outages, idempotent=True)}

    world.outages = 1
    assert rt.run(chain(node, retry=AT_ONCE), {}).state.value == "fetch 0"


def test_an_unchanged_step_has_one_key_for_all_its_tries(boot, world):
    def node(state, ctx):
        ctx.step("pay", world.keyed, "pay", idempotent=True, retry=Retry(attempts=2, delay=0, on=ConnectionError))

    world.outages = 2
    with boot() as rt:
        run = failure(rt.run, chain(node), {}).run
    with boot(chain(node)) as rt:
        rt.resume(run.id)
    assert (world.keys, world.done) == ([world.keys[0]] * 3, ["pay"])


def test_a_call_that_an_update_corrects_goes_ahead_with_the_same_key(boot, world):
    def node(state, ctx):
        receipt = ctx.step("pay", world.keyed, "pay", state.value, idempotent=True)
        return {"log": [receipt, ctx.ask("Go on?")]}

    world.outages = 2
    with boot() as rt:
        run = failure(rt.run, chain(node), {"value": "wrong"}).run
    with boot(chain(node)) as rt:
        failure(rt.resume, run.id, update={"value": "still wrong"})
        assert finish(rt, rt.resume(run.id, update={"value": "right"})).state.log == ["pay right", "ok"]
    assert (world.keys, world.done) == ([world.keys[0]] * 3, ["pay right"])


def test_a_step_that_follows_a_failure_which_was_handled_has_its_own_key(rt, world):
    def node(state, ctx):
        try:
            ctx.step("pay", world.keyed, "card", idempotent=True)
        except ConnectionError:
            ctx.step("pay", world.keyed, "transfer", idempotent=True)
        ctx.ask("Go on?")

    world.outages = 1
    finish(rt, rt.run(chain(node), {}))
    assert (len(set(world.keys)), world.done) == (2, ["transfer"])


@pytest.mark.parametrize("change", ["arguments", "name", "nothing"])
def test_a_step_that_was_killed_after_it_read_its_key(app, change):
    bank = app(f"""
        def pay(cents):
            effect(current_step().key)
            die_once()

        def node(state, ctx):
            again = os.path.exists("died")
            name = "charge" if again and {change == "name"} else "pay"
            ctx.step(name, pay, 500 + (again and {change == "arguments"}), idempotent=True)

        graph = one_node(node)
    """)
    bank.killed("rt.run(graph, {})")
    [error] = bank("[run.error for run in rt.recover()]")
    if change == "nothing":
        assert (error, bank.effects) == (None, [bank.effects[0]] * 2)
    else:
        assert ((error or "").partition(":")[0], len(bank.effects)) == ("ReplayMismatch", 1)
