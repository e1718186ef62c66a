"""A node that retries a step or a child by itself pays once, and a timeout does not expire around a doubt."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar

import pytest

from perdure import Outcome, OutcomeUnknown, RunFailed, current_step, step
from tests.support import chain, failure

from .kit import AT_ONCE, HOUR, finish, question, reply


class SlowBank:
    """Its first payment takes effect, and then outlasts the timeout around it."""

    def __init__(self, world, ending=None):
        self._given_up = None

        async def pay(who: str = "ann") -> str:
            world.keys.append(current_step().key)
            receipt = world.take(f"pay {who}")
            if len(world.done) == 1:
                await self._given_up.wait()
                if ending:
                    raise ending
            return receipt

        self.pay = pay

    async def too_slow(self, call):
        self._given_up = asyncio.Event()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await call
        self._given_up.set()


def retrying(bank, between=None, **options):
    pay = step(name="pay", **options)(bank.pay)

    async def node(state, ctx):
        await bank.too_slow(pay("ann"))
        if between:
            await between(ctx)
        return {"log": [await pay("ann"), await ctx.ask("Go on?")]}

    return chain(node)


def test_the_retry_gets_the_result_of_the_step_that_timed_out(boot, world):
    graph = retrying(SlowBank(world))
    with boot() as rt:
        run = rt.run(graph, {})
    with boot(graph) as rt:
        run = finish(rt, run)
        assert (run.state.log[0], world.done, run.late_outcomes, rt.verify()) == ("pay ann 1", ["pay ann 1"], [], [])


@pytest.mark.parametrize("call_id", [None, "order 7"])
def test_a_loop_waits_for_the_one_call_through_several_timeouts(rt, world, call_id):
    async def node(state, ctx):
        may_end = asyncio.Event()

        async def pay(who):
            await may_end.wait()
            return world.take(who)

        timeouts = 0
        while True:
            try:
                receipt = await asyncio.wait_for(ctx.step("pay", pay, "ann", call_id=call_id), 0.02)
                return {"log": [receipt, await ctx.ask("Go on?")]}
            except TimeoutError:
                if (timeouts := timeouts + 1) >= 3:
                    may_end.set()

    run = finish(rt, rt.run(chain(node), {}))
    assert (run.state.log[0], world.done, run.late_outcomes) == ("ann 1", ["ann 1"], [])


def test_only_the_first_equal_call_is_a_retry_and_another_payee_is_none(rt, world):
    bank = SlowBank(world)

    async def node(state, ctx):
        await bank.too_slow(ctx.step("pay", bank.pay, "ann"))
        return {"log": [await ctx.step("pay", bank.pay, who) for who in ("bob", "ann", "ann")]}

    assert rt.run(chain(node), {}).state.log == ["pay bob 1", "pay ann 1", "pay ann 2"]


@pytest.mark.parametrize("ending", [OutcomeUnknown("no reply"), TimeoutError("the reply was lost")])
def test_the_retry_of_a_step_in_doubt_asks_about_its_key(rt, world, ending):
    run = rt.run(retrying(SlowBank(world, ending)), {})
    assert [question(run, "Did it?").key] == [each.key for each in run.unknown_outcomes] == world.keys
    run = finish(rt, reply(rt, run, Outcome.done("found")))
    assert (run.state.log[0], world.done, run.unknown_outcomes) == ("found", ["pay ann 1"], [])


def test_the_retry_raises_the_refusal_that_the_node_missed(rt, world):
    failed = failure(rt.run, retrying(SlowBank(world, ValueError("declined"))), {})
    assert (failed.run.error, world.done) == ("ValueError: declined", ["pay ann 1"])


def test_an_idempotent_step_is_sent_again_under_the_same_key(rt, world):
    finish(rt, rt.run(retrying(SlowBank(world), idempotent=True), {}))
    assert len(world.keys) == 2 and len(set(world.keys)) == 1


@pytest.mark.parametrize("idempotent", [False, True])
def test_the_effect_is_undone_once(rt, world, idempotent):
    def refund(who):
        world.do("refund", who)

    run = rt.run(retrying(SlowBank(world), undo=refund, idempotent=idempotent), {})
    assert rt.cancel(run.id, undo=True).undone == ["pay"] and world.done == ["pay ann 1", "refund ann"]


def test_a_call_after_an_undo_is_new(rt, world):
    def refund(who):
        world.do("refund", who)

    finish(rt, rt.run(retrying(SlowBank(world), lambda ctx: ctx.undo(), undo=refund), {}))
    assert world.done == ["pay ann 1", "refund ann", "pay ann 2"] and len(set(world.keys)) == 2


@pytest.mark.parametrize(("answer", "receipt"), [(Outcome.done(), "pay ann 1"), (Outcome.retry(), "pay ann 2")])
def test_a_person_says_whether_a_clean_up_took_the_first_call_back(rt, world, answer, receipt):
    run = rt.run(retrying(SlowBank(world), lambda ctx: ctx.step("void", world.do, "void")), {})
    run = finish(rt, reply(rt, run, answer, to="called 'void'"))
    assert run.state.log[0] == receipt and len(set(world.keys)) == len(world.keys) == int(receipt[-1])


def test_a_step_that_undoes_nothing_leaves_no_doubt(rt, world):
    graph = retrying(SlowBank(world), lambda ctx: ctx.step("log", world.do, "log", undoes_nothing=True))
    assert finish(rt, rt.run(graph, {})).state.log[0] == "pay ann 1"


def test_a_call_under_another_context_variable_is_not_taken_for_a_retry(rt, world):
    bank, customer = SlowBank(world), ContextVar("customer")

    async def node(state, ctx):
        customer.set("ann")
        await bank.too_slow(ctx.step("pay", bank.pay))
        customer.set("bob")
        return {"log": [await ctx.step("pay", bank.pay)]}

    run = reply(rt, rt.run(chain(node), {}), Outcome.retry(), to="may be a retry")
    assert (run.state.log, [late.value for late in run.late_outcomes]) == (["pay ann 2"], ["pay ann 1"])


class Client:
    def __init__(self, bank):
        self.bank, self.customer = bank.pay, "ann"

    async def pay(self):
        return await self.bank(self.customer)


def test_a_call_of_an_object_that_the_node_has_changed_is_not_taken_for_a_retry(rt, world):
    bank = SlowBank(world)

    async def node(state, ctx):
        client = Client(bank)
        await bank.too_slow(ctx.step("pay", client.pay))
        client.customer = "bob"
        return {"log": [await ctx.step("pay", client.pay)]}

    assert reply(rt, rt.run(chain(node), {}), Outcome.retry(), to="may be a retry").state.log == ["pay bob 1"]


def test_a_closure_over_another_payee_is_no_retry(rt, world):
    bank = SlowBank(world)

    async def node(state, ctx):
        async def pay():
            return await bank.pay(who)

        who = "ann"
        await bank.too_slow(ctx.step("pay", pay))
        who = "bob"
        return {"log": [await ctx.step("pay", pay)]}

    assert rt.run(chain(node), {}).state.log == ["pay bob 1"]


def test_a_step_that_marks_its_argument_is_known_again(rt, world):
    bank = SlowBank(world)

    async def pay(order):
        order["status"] = "sent"
        return await bank.pay(order["who"])

    async def node(state, ctx):
        await bank.too_slow(ctx.step("pay", pay, order := {"who": "ann"}))
        return {"log": [await ctx.step("pay", pay, order)]}

    rt.run(chain(node), {})  # which asks, if the machine is so busy that the step begins after its timeout
    assert world.done == ["pay ann 1"]


@pytest.mark.parametrize(("answer", "receipt"), [(Outcome.done(), "pay ann 1"), (Outcome.retry(), "pay ann 2")])
def test_after_a_wait_a_person_says_whether_it_is_the_next_payment(rt, world, answer, receipt):
    run = reply(rt, rt.run(retrying(SlowBank(world), lambda ctx: ctx.ask("Next month?")), {}))
    assert finish(rt, reply(rt, run, answer, to="may be a retry")).state.log[0] == receipt


def test_a_wait_in_the_handler_comes_before_a_retry(rt, world):
    bank = SlowBank(world)

    async def node(state, ctx):
        try:
            await bank.too_slow(ctx.step("pay", bank.pay))
            raise TimeoutError
        except TimeoutError:
            await ctx.ask("Try again?")
        return {"log": [await ctx.step("pay", bank.pay)]}

    assert finish(rt, rt.run(chain(node), {})).state.log == world.done == ["pay ann 1"]


@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_retry_right_after_a_cancel_is_known(rt, world, in_a_task):
    async def node(state, ctx):
        cancelled = asyncio.Event()

        async def pay():
            await cancelled.wait()
            return world.take("pay")

        async def call():
            return await ctx.step("pay", pay)

        await asyncio.wait([task := asyncio.create_task(call())], timeout=0.02)
        task.cancel()
        cancelled.set()
        return {"log": [await (asyncio.create_task(call()) if in_a_task else call()), await ctx.ask("Go on?")]}

    assert (finish(rt, rt.run(chain(node), {})).state.log[0], world.done) == ("pay 1", ["pay 1"])


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_a_call_that_a_timeout_could_not_cancel_is_asked_about(rt, world, in_a_thread):
    began, timed_out = threading.Event(), threading.Event()

    @step
    def pay() -> str:
        began.set()
        timed_out.wait()
        return world.take("pay")

    def call():
        return asyncio.to_thread(pay) if in_a_thread else asyncio.shield(pay.aio())

    async def node(state, ctx):
        first = asyncio.ensure_future(call())
        await asyncio.to_thread(began.wait)
        with suppress(TimeoutError):
            await asyncio.wait_for(first, 0.05)
        timed_out.set()
        return {"log": [await call()]}

    run = reply(rt, rt.run(chain(node), {}), Outcome.done(), to="may be a retry")
    assert run.state.log == world.done == ["pay 1"]


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_step_keeps_its_key_when_the_node_catches_a_lost_reply(rt, world, idempotent):
    def pay():
        world.keys.append(current_step().key)
        if len(world.keys) < 3:
            raise TimeoutError

    async def node(state, ctx):
        for _ in range(4):  # the last is a new payment
            with suppress(TimeoutError):
                await ctx.step("pay", pay, idempotent=idempotent)
        await ctx.ask("Go on?")

    finish(rt, rt.run(chain(node), {}))
    assert [key == world.keys[0] for key in world.keys] == [True, True, True, False]


@pytest.mark.parametrize("raises_the_first", [False, True])
def test_a_lost_reply_is_looked_up_before_the_node_tries_again(rt, world, raises_the_first):
    tries = []

    def pay():
        world.keyed("pay")
        raise TimeoutError

    async def node(state, ctx):
        tries.append(None)
        options = {"recover": lambda key: Outcome.done("found") if key in world.keys else Outcome.retry()}
        try:
            receipt = await ctx.step("pay", pay, **options)
        except TimeoutError:
            receipt = await ctx.step("pay", pay, **options)
            if raises_the_first:
                raise
        return {"value": receipt}

    run = rt.run(chain(node, retry=AT_ONCE), {})
    assert (run.state.value, world.done, len(tries)) == ("found", ["pay"], 1 + raises_the_first)


async def under_timeout(call, seconds):
    return await asyncio.wait_for(call, seconds)


async def beside_sleep(call, seconds):
    task, sleep = asyncio.ensure_future(call), asyncio.create_task(asyncio.sleep(seconds))
    await asyncio.wait([task, sleep], return_when=asyncio.FIRST_COMPLETED)
    sleep.cancel()
    if not task.done():
        raise TimeoutError
    return task.result()


@pytest.mark.parametrize(
    ("limited", "in_child"), [(under_timeout, False), (under_timeout, True), (beside_sleep, False)]
)
def test_a_run_waits_for_a_person_under_a_timeout(rt, world, limited, in_child):
    def pay():
        world.do("card")
        raise OutcomeUnknown("no reply")

    async def pays(state, ctx):
        await ctx.step("pay", pay)

    child = chain(pays, name="pays")

    async def node(state, ctx):
        await limited(ctx.run(child, {}) if in_child else pays(state, ctx), HOUR)

    run = rt.run(chain(node), {})
    assert (reply(rt, run, Outcome.done(), to="Did it?").status, world.done) == ("completed", ["card"])


def test_a_timeout_does_not_expire_while_a_step_is_looked_up(rt, world):
    def pay():
        world.do("card")
        raise OutcomeUnknown("no reply")

    async def look_up(key):
        await asyncio.sleep(0.3)
        return Outcome.done("found")

    async def node(state, ctx):
        try:
            async with asyncio.timeout(0.2):
                return {"value": await ctx.step("pay", pay, recover=look_up)}
        except TimeoutError:
            await ctx.step("wire", world.do, "wire")

    assert (rt.run(chain(node), {}).state.value, world.done) == ("found", ["card"])


def paying_child(world, then):
    async def pay(state, ctx):
        return {"log": [await ctx.step("pay", world.take, "pay")]}

    return chain(pay, then, name="child")


def retrying_child(child, errors, between=None, **options):
    async def node(state, ctx):
        for _ in range(4):
            try:
                run = await ctx.run(child, {}, **options)
            except RunFailed as failed:
                errors.append(failed.run.error)
                if between:
                    await between(ctx)
            else:
                return {"log": [*run.state.log, await ctx.ask("Go on?")]}

    return chain(node)


@pytest.mark.parametrize("options", [{}, {"thread": "ticket 7"}, {"call_id": "order 7"}])
def test_the_retry_of_a_failed_child_resumes_it_and_a_replay_still_sees_it_fail(boot, world, options):
    async def report(state, ctx):
        world.flaky("report")
        await ctx.ask("Sent?")

    world.outages, errors = 2, []
    graph = retrying_child(paying_child(world, report), errors, **options)
    with boot() as rt:
        run = rt.run(graph, {})
    with boot(graph) as rt:
        run = finish(rt, run)
        assert (run.state.log[0], len(rt.runs()), rt.verify()) == ("pay 1", 2, [])
    assert world.done.count("pay 1") == 1 and "pay 2" not in world.done
    assert errors == ["ConnectionError: the service is down"] * 6


def test_a_failed_child_that_had_no_effect_starts_afresh(rt, world):
    world.outages = 1
    finish(rt, rt.run(retrying_child(chain(lambda state: {"log": [world.flaky("report")]}, name="child"), []), {}))
    assert sorted(run.status for run in rt.runs()) == ["completed", "completed", "failed"]


@pytest.mark.parametrize(("stands", "receipt"), [(True, "pay 1"), (False, "pay 2")])
def test_a_person_says_whether_a_clean_up_took_a_child_back(rt, world, stands, receipt):
    world.outages = 1
    child = paying_child(world, lambda state: world.flaky("report") and None)
    run = rt.run(retrying_child(child, [], lambda ctx: ctx.step("void", world.do, "void")), {})
    assert finish(rt, reply(rt, run, stands, to="called 'void'")).state.log[0] == receipt


def test_the_retry_of_a_child_that_timed_out_goes_on_with_it(rt, world):
    bank = SlowBank(world)

    async def pay(state, ctx):
        return {"log": [await ctx.step("pay", bank.pay), await ctx.ask("Sent?")]}

    child = chain(pay, name="child")

    async def node(state, ctx):
        await bank.too_slow(ctx.run(child, {}))
        return {"log": (await ctx.run(child, {})).state.log}

    assert (finish(rt, rt.run(chain(node), {})).state.log, world.done) == (["pay ann 1", "ok"], ["pay ann 1"])


@pytest.mark.parametrize("from_a_queue", [True, False])
def test_another_worker_may_make_the_retry(rt, world, from_a_queue):
    bank = SlowBank(world)

    async def node(state, ctx):
        jobs, receipts, handed_on = asyncio.Queue(), [], asyncio.Event()

        async def pay(who, is_first):
            if is_first:
                await bank.too_slow(ctx.step("pay", bank.pay, who))
                jobs.put_nowait(who)
                handed_on.set()
            else:
                receipts.append(await ctx.step("pay", bank.pay, who))

        async def worker(is_first):
            await pay(await jobs.get(), is_first)
            jobs.task_done()

        async def stand_by():
            await handed_on.wait()
            await pay("ann", False)

        jobs.put_nowait("ann")
        await asyncio.gather(worker(True), worker(False) if from_a_queue else stand_by())
        return {"log": receipts}

    run = rt.run(chain(node), {})
    run = run if from_a_queue else reply(rt, run, Outcome.done(), to="may be a retry")
    assert run.state.log == world.done == ["pay ann 1"]


def test_a_plain_node_that_stops_waiting_for_a_future_and_submits_it_again_pays_once(rt, world):
    began, retried = threading.Event(), threading.Event()

    @step
    def pay(who: str) -> str:
        began.set()
        retried.wait(5)
        return world.take(f"pay {who}")

    def node(state, ctx):
        with ThreadPoolExecutor() as pool:
            for _ in range(2):
                future = pool.submit(pay, "ann")
                began.wait(0 if world.done else 5)
                with suppress(TimeoutError):
                    return {"value": future.result(timeout=5 if world.done else 0.01)}
                threading.Timer(0.2, retried.set).start()

    run = rt.run(chain(node), {})
    run = reply(rt, run, Outcome.done(), to="may be a retry")
    assert (run.status, run.state.value, world.done) == ("completed", "pay ann 1", ["pay ann 1"])


def test_a_replay_that_does_not_give_the_first_call_up_cannot_count_its_payment_twice(rt, world, monkeypatch):
    monkeypatch.setattr("perdure_graph.calls.pacing.PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 0.1)
    events = []

    async def pay(who):
        events[0].set()
        await events[1].wait()
        return world.take(f"pay {who}")

    async def node(state, ctx):
        is_first_try = not events
        events.extend([asyncio.Event(), asyncio.Event()])
        first = asyncio.ensure_future(ctx.step("pay", pay, "ann"))
        if is_first_try:
            await events[0].wait()
            first.cancel()
        await asyncio.wait([first])
        events[1].set()
        return {"log": [await ctx.step("pay", pay, "ann"), await ctx.ask("Go on?")]}

    failed = failure(reply, rt, rt.run(chain(node), {}))
    assert "made one call serve for both" in failed.run.error and world.done == ["pay ann 1"]
