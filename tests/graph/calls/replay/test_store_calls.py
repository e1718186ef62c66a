"""A node's store calls and spending are recorded and replayed. Inside a step they are live."""

import asyncio
import contextlib
import threading
from decimal import Decimal

import pytest

from perdure import Agent, Context, Limits, Outcome, OutcomeUnknown, RunFailed, Usage
from perdure.store import Batch, VersionConflict
from perdure.testing import ScriptedModel, call, crash_matrix
from tests.support import chain, failure

from .kit import AT_ONCE, HOUR, finish, reply, turn

BANK = ("bank",)


def test_each_kind_of_write_is_made_once_and_gives_the_same_result(boot):
    tries = []

    def node(state, ctx):
        tries.append(
            [
                ctx.store.put(BANK, "ann", 1, if_version=0),
                ctx.store.increment(BANK, "bob", Decimal("1.5")),
                ctx.store.increment(BANK, "bob", Decimal("1.5")),
                ctx.store.delete(BANK, "cy"),
                ctx.store.apply(Batch().increment(BANK, "di", 2).put(BANK, "ed", (1, 2))),
            ]
        )
        ctx.ask("Go on?")

    with boot() as rt:
        rt.store.put(BANK, "cy", "old")
        run = rt.run(chain(node), {})
        rt.store.put(BANK, "cy", "new")
        before = rt.store.search(BANK)
    with boot(chain(node)) as rt:
        finish(rt, run)
        assert rt.store.search(BANK) == before
    assert [item.value for item in before] == [1, 3, "new", 2, (1, 2)]
    assert tries == [tries[0]] * 2 and tries[0][1:4] == [Decimal("1.5"), 3, True]


def test_each_kind_of_read_gives_what_it_gave(rt, clock):
    tries = []

    async def node(state, ctx):
        store = ctx.store
        tries.append(
            [
                await store.get(BANK, "ann"),
                await store.get(BANK, "bob", default="nothing"),
                await store.get(BANK, "ann", plain=True),
                await store.item(BANK, "ann"),
                await store.items(BANK, ["ann", "bob"]),
                await store.keys(BANK),
                await store.namespaces(),
                await store.search(BANK, where={"cents": {"$gt": 1}}),
            ]
        )
        await ctx.ask("Go on?")

    rt.store.put(BANK, "ann", {"cents": Decimal("1.10")}, ttl=HOUR)
    item = rt.store.item(BANK, "ann")
    run = rt.run(chain(node), {})
    clock.advance(2 * HOUR)
    rt.store.put(BANK, "bob", {"cents": 9})
    rt.store.put(("other",), "x", 1)
    finish(rt, run)
    assert tries == [[item.value, "nothing", {"cents": "1.10"}, item, {"ann": item}, ["ann"], [BANK], [item]]] * 2


def test_a_value_that_the_node_changes_is_replayed_as_it_was_read(rt):
    def node(state, ctx):
        team = ctx.store.get(BANK, "team")
        team.append("bob")
        ctx.store.put(BANK, "team", team)
        ctx.ask("Go on?")
        return {"log": team}

    rt.store.put(BANK, "team", ["ann"])
    assert finish(rt, rt.run(chain(node), {})).state.log == rt.store.get(BANK, "team") == ["ann", "bob"]


def test_a_conflict_that_was_caught_is_raised_again(boot):
    def node(state, ctx):
        try:
            ctx.store.put(BANK, "lock", "mine", if_version=0)
        except VersionConflict as conflict:
            ctx.ask("Taken. Go on?")
            return {"log": [conflict.namespace, conflict.key, conflict.expected, conflict.actual]}

    with boot() as rt:
        version = rt.store.put(BANK, "lock", "theirs")
        run = rt.run(chain(node), {})
        rt.store.delete(BANK, "lock")
    with boot(chain(node)) as rt:
        assert (finish(rt, run).state.log, rt.store.get(BANK, "lock")) == ([BANK, "lock", 0, version], None)


def test_a_read_after_the_last_wait_is_fresh(rt):
    def node(state, ctx):
        log = []
        while (light := ctx.store.get(BANK, "light")) != "green":
            log.append(light)
            ctx.ask("Look again?")
        return {"log": log}

    run = rt.run(chain(node), {})
    for light in ("red", "amber", "green"):
        rt.store.put(BANK, "light", light)
        run = reply(rt, run)
    assert run.state.log == [None, "red", "amber"]


def test_equal_increments_of_coroutines_and_children_each_count_once(rt):
    tries = []

    def count(state, ctx):
        ctx.store.increment(BANK, "children")
        ctx.ask("Child?")

    async def node(state, ctx):
        async def draw(name):
            await turn(name, order)
            return await ctx.store.increment(BANK, "tickets")

        tries.append(await asyncio.gather(*map(draw, "abc")))
        order.reverse()
        await asyncio.gather(*(ctx.run(chain(count, name="child"), {}) for _ in range(2)))

    order = list("abc")
    finish(rt, rt.run(chain(node), {}))
    assert tries == [tries[0]] * 3 and sorted(tries[0]) == [1, 2, 3]
    assert (rt.store.get(BANK, "tickets"), rt.store.get(BANK, "children")) == (3, 2)


def test_an_increment_is_made_once_by_a_node_that_is_retried(rt, world):
    def node(state, ctx):
        total = ctx.store.increment(BANK, "ann", 500)
        world.flaky("check")
        return {"total": total}

    world.outages = 2
    assert rt.run(chain(node, retry=AT_ONCE), {}).state.total == rt.store.get(BANK, "ann") == 500


def test_an_increment_and_spending_count_once_after_a_kill(app):
    bank = app("""
        def credit(state, ctx):
            ctx.spend(Usage(cost_usd=0.5))
            total = ctx.store.increment(("bank",), "ann", 500)
            die_once()
            return {"value": total}

        graph = one_node(credit)
    """)
    bank.killed("rt.run(graph, {})")
    found = "[[run.state.value, run.usage.cost_usd, rt.store.get(('bank',), 'ann')] for run in rt.recover()]"
    assert bank(found) == [[500, 0.5, 500]]


def test_what_a_failed_try_spends_after_its_retry_has_finished_counts_once(rt):
    leftovers, may_go_on = [], asyncio.Event()

    async def spend(ctx):
        if len(leftovers) == 1:
            await may_go_on.wait()
        await ctx.spend(Usage(input_tokens=1))

    async def node(state, ctx):
        leftovers.append(asyncio.create_task(spend(ctx)))
        await asyncio.sleep(0)
        if len(leftovers) == 1:
            raise ConnectionError

    async def after(state):
        may_go_on.set()
        await asyncio.wait(leftovers)

    assert rt.run(chain(node, after, retry=AT_ONCE), {}).usage.input_tokens == 1


def test_a_run_that_was_cancelled_writes_nothing_more(rt):
    reached, cancelled, ended = (threading.Event() for _ in range(3))

    def node(state, ctx):
        try:
            reached.set()
            cancelled.wait(30)
            ctx.store.increment(BANK, "ann", 500)
        finally:
            ended.set()

    run = rt.submit(chain(node), {})
    with contextlib.suppress(TimeoutError):
        rt.wait(run.id, timeout=0.05)
    assert reached.wait(30)
    rt.cancel(run.id)
    cancelled.set()
    assert ended.wait(30) and rt.store.get(BANK, "ann") is None


def test_the_store_is_live_inside_a_step(rt):
    def node(state, ctx):
        def count():
            if ctx.store.increment(BANK, "tries") < 3:
                raise ConnectionError
            return ctx.store.get(BANK, "tries")

        return {"log": [ctx.step("count", count, idempotent=True), ctx.ask("Go on?")]}

    assert finish(rt, rt.run(chain(node, retry=AT_ONCE), {})).state.log == [3, "ok"]
    assert rt.store.get(BANK, "tries") == 3


def test_the_store_is_live_inside_a_tool(rt):
    async def count(ctx: Context) -> int:
        """Count twice."""
        await ctx.store.increment(BANK, "calls")
        return await ctx.store.increment(BANK, "calls")

    model = ScriptedModel(lambda sent: sent.messages[-1].content if sent.messages[-1].role == "tool" else call(count))
    assert rt.run(Agent("desk", model, tools=[count]), "Count").output == "2"


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_the_store_is_live_inside_a_recover_function(rt, kind):
    def plain(state, ctx):
        def pay() -> str:
            ctx.store.put(BANK, "receipt", "r1")
            raise OutcomeUnknown("no reply")

        assert ctx.store.get(BANK, "receipt") is None
        return {"value": ctx.step("pay", pay, recover=lambda key: Outcome.done(ctx.store.get(BANK, "receipt")))}

    async def awaiting(state, ctx):
        async def pay() -> str:
            await ctx.store.put(BANK, "receipt", "r1")
            raise OutcomeUnknown("no reply")

        async def recover(key):
            return Outcome.done(await ctx.store.get(BANK, "receipt"))

        assert await ctx.store.get(BANK, "receipt") is None
        return {"value": await ctx.step("pay", pay, recover=recover)}

    assert rt.run(chain(plain if kind == "plain" else awaiting), {}).state.value == "r1"


def test_a_node_may_fail_until_a_flag_is_set(rt, world):
    def node(state, ctx):
        ctx.step("prepare", world.do, "prepare")
        if not ctx.store.get(BANK, "ready"):
            raise RuntimeError("not yet")

    run = failure(rt.run, chain(node), {}).run
    failure(rt.resume, run.id)
    rt.store.put(BANK, "ready", True)
    assert (rt.resume(run.id).status, world.done) == ("completed", ["prepare"])


@pytest.mark.parametrize("by", ["the node's retry", "a loop"])
def test_a_conflict_is_mended_by_reading_again(rt, by):
    rivals = ["bob"]

    def join(state, ctx):
        item = ctx.store.item(BANK, "team")
        if rivals:
            rt.store.put(BANK, "team", [*item.value, rivals.pop()])
        ctx.store.put(BANK, "team", [*item.value, "cy"], if_version=item.version)
        ctx.ask("Go on?")

    def looping(state, ctx):
        while True:
            with contextlib.suppress(VersionConflict):
                return join(state, ctx)

    rt.store.put(BANK, "team", ["ann"])
    finish(rt, rt.run(chain(looping) if by == "a loop" else chain(join, retry=AT_ONCE), {}))
    assert rt.store.get(BANK, "team") == ["ann", "bob", "cy"]


def test_a_read_stands_once_a_step_with_a_call_id_has_given_out_its_key(rt, world):
    async def node(state, ctx):
        async def pay(price):
            world.keyed("pay", price)
            if len(world.done) == 1:
                rt.store.put(("shop",), "price", 2)
                ctx._attempt.timer.reschedule(0)
                await asyncio.sleep(HOUR)

        price = await ctx.store.get(("shop",), "price", default=1)
        await ctx.step("pay", pay, price, idempotent=True, call_id=f"at {price}")

    rt.run(chain(node, timeout=HOUR, retry=AT_ONCE), {})
    assert (world.done, len(set(world.keys))) == (["pay 1", "pay 1"], 1)


def test_a_read_that_an_effect_followed_stands_after_a_failure(rt, world):
    def node(state, ctx):
        price = ctx.store.get(BANK, "price")
        ctx.step("charge", world.do, "charge", price)
        world.flaky("check")
        return {"total": price}

    rt.store.put(BANK, "price", 5)
    world.outages = 1
    run = failure(rt.run, chain(node), {}).run
    rt.store.put(BANK, "price", 9)
    assert (rt.resume(run.id).state.total, world.done) == (5, ["charge 5", "check"])


@pytest.mark.parametrize(("outages", "stock"), [(1, 9), (2, 9), (3, 10)])
def test_a_write_that_a_failing_node_took_back_is_made_again(rt, world, outages, stock):
    def node(state, ctx):
        ctx.store.increment(BANK, "orders")
        ctx.store.increment(BANK, "stock", -1)
        try:
            world.flaky("ship")
        except ConnectionError:
            ctx.store.increment(BANK, "stock", 1)
            raise

    rt.store.put(BANK, "stock", 10)
    world.outages = outages
    with contextlib.suppress(RunFailed):
        rt.run(chain(node, retry=AT_ONCE), {})
    assert (rt.store.get(BANK, "stock"), rt.store.get(BANK, "orders")) == (stock, 1)


def test_a_lock_that_a_failing_node_let_go_is_taken_again(rt, world):
    held = []

    async def node(state, ctx):
        await ctx.store.put(BANK, "lock", "mine", if_version=0)
        try:
            held.append(await asyncio.to_thread(rt.store.get, BANK, "lock"))
            world.flaky("work")
        finally:
            await ctx.store.delete(BANK, "lock")

    world.outages = 1
    rt.run(chain(node, retry=AT_ONCE), {})
    assert (held, rt.store.get(BANK, "lock")) == (["mine", "mine"], None)


def test_a_write_made_for_an_exception_that_was_handled_is_made_once(rt, world):
    def node(state, ctx):
        try:
            ctx.step("ship", world.flaky, "ship")
        except ConnectionError:
            ctx.store.increment(BANK, "failures")
        ctx.ask("Go on?")

    world.outages = 1
    finish(rt, rt.run(chain(node), {}))
    assert rt.store.get(BANK, "failures") == 1


def test_spending_in_a_node_counts_once_and_equal_amounts_each_count(boot):
    async def node(state, ctx):
        for number in range(3):
            ctx.spend(Usage(input_tokens=10, cost_usd=0.25), model="abacus")
            await ctx.ask(f"After {number}?")

    with boot() as rt:
        run = rt.run(chain(node), {}, limits=Limits(cost_usd=0.8))
    with boot(chain(node)) as rt:
        usage = finish(rt, run).usage
    assert (usage.input_tokens, usage.cost_usd) == (30, 0.75)


def test_spending_in_a_step_counts_for_each_try_of_it(rt, world):
    def node(state, ctx):
        def generate():
            ctx.spend(Usage(cost_usd=0.25))
            return world.flaky("generate")

        ctx.step("generate", generate, idempotent=True)
        ctx.ask("Go on?")

    world.outages = 2
    assert finish(rt, rt.run(chain(node, retry=AT_ONCE), {})).usage.cost_usd == 0.75


def test_a_childs_spending_counts_once_for_its_root(rt):
    def child(state, ctx):
        ctx.spend(Usage(cost_usd=0.5))
        ctx.ask("Child?")

    def parent(state, ctx):
        ctx.run(chain(child, name="child"), {})
        ctx.ask("Parent?")

    assert finish(rt, rt.run(chain(parent), {})).usage.cost_usd == 0.5


def test_a_crash_at_any_commit_leaves_each_write_made_once():
    def node(state, ctx):
        return {"total": ctx.store.increment(BANK, "ann", 500)}

    assert crash_matrix(chain(node), {}).findings == []


def test_a_read_stands_if_a_step_that_followed_it_outlives_its_node_and_then_fails(rt, world):
    timed_out = threading.Event()

    async def node(state, ctx):
        def pay(price):
            if not world.done:
                loop.call_soon_threadsafe(ctx._attempt.timer.reschedule, 0)
                timed_out.wait(5)
            world.keyed("pay", price)
            raise ConnectionError("the reply was lost")

        loop = asyncio.get_running_loop()
        await ctx.step("pay", pay, await ctx.store.get(BANK, "price", default=1), idempotent=True)

    run = failure(rt.run, chain(node, timeout=HOUR), {}).run
    timed_out.set()
    rt.store.put(BANK, "price", 2)
    for _ in range(3):
        failure(rt.resume, run.id)
    assert (set(world.done), len(set(world.keys))) == ({"pay 1"}, 1)
