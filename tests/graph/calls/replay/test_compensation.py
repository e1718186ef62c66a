"""After a node has cleaned up and failed, its next try does not assume that its earlier effects still stand."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Outcome, current_step
from tests.support import chain, failure

from .kit import AT_ONCE, finish, question, reply


def checkout(world, **cleanup):
    def charge() -> str:
        world.keys.append(current_step().key)
        return world.take("charge")

    def node(state, ctx):
        receipt = ctx.step("charge", charge)
        try:
            ctx.step("ship", world.flaky, "ship", idempotent=True)
        except ConnectionError:
            ctx.step("refund", world.do, "refund", receipt, **cleanup)
            raise
        return {"log": [receipt, ctx.ask("Close?")]}

    return node


def doubt(run, step="charge"):
    asked = question(run)
    assert (asked.kind, asked.tool, "may have undone" in asked.prompt) == ("unknown_outcome", step, True)
    return asked


@pytest.mark.parametrize("again", ["retry", "resume", "worker"])
def test_a_step_that_was_undone_is_made_anew_with_a_new_key(boot, world, again):
    graph = chain(checkout(world), retry=None if again == "resume" else AT_ONCE)
    world.outages = 1
    with boot(graph) as rt:
        run = rt.submit(graph, {}) if again == "worker" else None
        if again == "worker":
            rt.work(until_idle=True)
        else:
            run = failure(rt.run, graph, {}).run if again == "resume" else rt.run(graph, {})
    with boot(graph) as rt:
        asked = doubt(rt.resume(run.id))
        assert (asked.key, world.done) == (world.keys[0], ["charge 1", "refund charge 1"])
        assert finish(rt, rt.answer(asked.id, Outcome.retry())).state.log == ["charge 2", "ok"]
    assert (world.done, len(set(world.keys))) == (["charge 1", "refund charge 1", "charge 2", "ship"], 2)


def test_a_step_that_still_stands_keeps_its_recorded_result(rt, world):
    world.outages = 1
    asked = doubt(rt.run(chain(checkout(world), retry=AT_ONCE), {}))
    assert finish(rt, rt.answer(asked.id, Outcome.done())).state.log == ["charge 1", "ok"]
    assert world.done == ["charge 1", "refund charge 1", "ship"]


@pytest.mark.parametrize("refund", ["names the receipt", "is the same call"])
def test_a_second_failure_is_cleaned_up_and_asked_about_again(rt, world, refund):
    def node(state, ctx):
        receipt = ctx.step("charge", world.take, "charge")
        try:
            ctx.step("ship", world.flaky, "ship", idempotent=True)
        except ConnectionError:
            ctx.step("refund", world.do, "refund", *[receipt][: refund == "names the receipt"])
            raise

    world.outages = 2
    run = rt.run(chain(node, retry=AT_ONCE), {})
    for _ in range(2):
        run = rt.answer(doubt(run).id, Outcome.retry())
    assert run.status == "completed"
    assert [done.split()[0] for done in world.done] == ["charge", "refund", "charge", "refund", "charge", "ship"]


def test_each_earlier_step_is_asked_about(rt, world):
    async def node(state, ctx):
        log = [await ctx.step(name, world.take, name) for name in ("flight", "hotel")]
        try:
            await ctx.step("car", world.flaky, "car", idempotent=True)
        except ConnectionError as error:
            await ctx.step("cancel hotel", world.do, "cancel hotel")
            raise RuntimeError("no trip") from error
        return {"log": log}

    world.outages = 1
    run = rt.run(chain(node, retry=AT_ONCE), {})
    asked = {each.tool: each for each in run.questions}
    assert [(step, "may have undone" in each.prompt) for step, each in sorted(asked.items())] == [
        ("flight", True),
        ("hotel", True),
    ]
    run = rt.answer(asked["flight"].id, Outcome.done())
    run = rt.answer(doubt(run, "hotel").id, Outcome.retry())
    assert run.state.log == ["flight 1", "hotel 2"]
    assert world.done == ["flight 1", "hotel 1", "cancel hotel", "hotel 2", "car"]


@pytest.mark.parametrize("how", ["finally", "gather", "exit stack", "child"])
def test_other_ways_to_clean_up_count_too(rt, world, how):
    refunding = chain(lambda state, ctx: {"value": ctx.step("refund", world.do, "refund")}, name="refunding")

    async def node(state, ctx):
        def refund():
            return ctx.step("refund", world.do, "refund")

        async def undo():
            await refund()

        await ctx.step("charge", world.do, "charge")
        if how == "finally":
            try:
                world.flaky("ship")
            finally:
                await refund()
        elif how == "exit stack":
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback(undo)
                world.flaky("ship")
        else:
            try:
                world.flaky("ship")
            except ConnectionError:
                await (asyncio.gather(undo()) if how == "gather" else ctx.run(refunding, {}))
                raise

    world.outages = 1
    doubt(rt.run(chain(node, retry=AT_ONCE), {}))
    assert world.done == ["charge", "refund"]


@pytest.mark.parametrize(("stands", "bookings"), [(True, 1), (False, 2)])
def test_a_child_that_may_have_been_undone_is_asked_about(rt, world, stands, bookings):
    booking = chain(lambda state, ctx: {"value": ctx.step("book", world.take, "booking")}, name="booking")

    def node(state, ctx):
        booked = ctx.run(booking, {}).state.value
        try:
            ctx.step("pay", world.flaky, "pay", idempotent=True)
        except ConnectionError:
            ctx.step("cancel", world.do, "cancel")
            raise
        return {"log": [booked, ctx.ask("Close?")]}

    world.outages = 1
    asked = question(run := rt.run(chain(node, retry=AT_ONCE), {}))
    assert (asked.kind, asked.schema) == ("ask", {"type": "boolean"})
    assert finish(rt, reply(rt, run, stands)).state.log == [f"booking {bookings}", "ok"]
    assert world.done == ["booking 1", "cancel", *["booking 2"][: bookings - 1], "pay"]


def test_a_step_that_undoes_nothing_leads_to_no_question(rt, world):
    world.outages = 1
    run = rt.run(chain(checkout(world, undoes_nothing=True), retry=AT_ONCE), {})
    assert finish(rt, run).state.log == ["charge 1", "ok"]
    assert world.done == ["charge 1", "refund charge 1", "ship"]


def test_one_step_that_may_undo_is_enough(rt, world):
    def node(state, ctx):
        ctx.step("charge", world.do, "charge")
        try:
            world.flaky("ship")
        except ConnectionError:
            ctx.step("alert", world.do, "alert", undoes_nothing=True)
            ctx.step("refund", world.do, "refund")
            raise

    world.outages = 1
    doubt(rt.run(chain(node, retry=AT_ONCE), {}))


def test_a_fallback_for_an_exception_that_was_handled_is_no_clean_up(rt, world):
    def node(state, ctx):
        ctx.step("charge", world.do, "charge")
        try:
            ctx.step("courier", world.flaky, "courier")
        except ConnectionError:
            ctx.step("post", world.do, "post")
        world.flaky("file")

    world.outages = 2
    assert (rt.run(chain(node, retry=AT_ONCE), {}).status, world.done) == ("completed", ["charge", "post", "file"])


def test_a_failure_with_no_clean_up_leads_to_no_question(rt, world):
    def node(state, ctx):
        ctx.step("charge", world.do, "charge")
        ctx.step("ship", world.flaky, "ship", idempotent=True)

    world.outages = 2
    assert (rt.run(chain(node, retry=AT_ONCE), {}).status, world.done) == ("completed", ["charge", "ship"])


def test_the_question_is_withdrawn_when_the_run_is_cancelled(rt, world):
    world.outages = 1
    run = rt.cancel(rt.run(chain(checkout(world), retry=AT_ONCE), {}).id)
    assert (run.status, rt.questions(), world.done) == ("cancelled", [], ["charge 1", "refund charge 1"])


def test_a_kill_between_the_refund_and_the_failure_ships_nothing_for_free(app):
    shop = app("""
        def ship():
            if not os.path.exists("died"):
                raise ConnectionError
            effect("ship")

        def checkout(state, ctx):
            ctx.step("charge", effect, "charge")
            try:
                ctx.step("ship", ship, idempotent=True)
            except ConnectionError:
                ctx.step("refund", effect, "refund")
                die_once()
                raise

        graph = one_node(checkout, retry=Retry(delay=0))
    """)
    shop.killed("rt.run(graph, {})")
    assert shop("rt.answer(rt.recover()[0].questions[0].id, Outcome.retry()).status") == "completed"
    assert shop.effects == ["charge", "refund", "charge", "ship"]


def test_a_clean_up_in_except_star_counts(rt, world):
    async def node(state, ctx):
        await ctx.step("charge", world.take, "charge")
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.step("ship", world.flaky, "ship", idempotent=True))
        except* ConnectionError:
            await ctx.step("refund", world.do, "refund")
            raise

    world.outages = 1
    rt.answer(doubt(rt.run(chain(node, retry=AT_ONCE), {})).id, Outcome.retry())
    assert world.done == ["charge 1", "refund", "charge 2", "ship"]


def test_a_clean_up_on_a_pools_thread_counts(rt, world):
    def node(state, ctx):
        ctx.step("charge", world.take, "charge")
        try:
            ctx.step("ship", world.flaky, "ship", idempotent=True)
        except ConnectionError:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(ctx.step, "refund", world.do, "refund").result()
            raise

    world.outages = 1
    rt.answer(doubt(rt.run(chain(node, retry=AT_ONCE), {})).id, Outcome.retry())
    assert world.done == ["charge 1", "refund", "charge 2", "ship"]


def test_a_step_between_hearing_of_a_failure_and_raising_it_may_be_a_clean_up(rt, world):
    async def node(state, ctx):
        charging = ctx.step("charge", world.take, "charge")
        shipping = ctx.step("ship", world.flaky, "ship", idempotent=True)
        receipt, shipped = await asyncio.gather(charging, shipping, return_exceptions=True)
        if isinstance(shipped, Exception):
            await ctx.step("refund", world.do, "refund")
            raise shipped
        return {"log": [receipt]}

    world.outages = 1
    run = rt.run(chain(node, retry=AT_ONCE), {})
    asked = {each.tool: each.id for each in run.questions}
    assert (sorted(asked), world.done) == (["charge", "refund"], ["charge 1", "refund"])
    rt.answer(asked["refund"], Outcome.done())
    assert rt.answer(asked["charge"], Outcome.retry()).state.log == ["charge 2"]
    assert sorted(world.done) == ["charge 1", "charge 2", "refund", "ship"]


def test_a_loop_that_goes_on_after_a_failure_and_raises_it_at_the_end_is_no_clean_up(rt, world):
    def node(state, ctx):
        errors = []
        ctx.step("open", world.do, "open")
        for who in ("ann", "bob"):
            try:
                ctx.step("pay", world.flaky, "pay", who, idempotent=True)
            except ConnectionError as error:
                errors.append(error)
        if errors:
            raise errors[0]

    world.outages = 1
    assert (rt.run(chain(node, retry=AT_ONCE), {}).status, world.done) == ("completed", ["open", "pay bob", "pay ann"])


def test_a_node_that_died_in_its_clean_up_does_not_complete_as_if_it_had_made_none(app):
    shop = app("""
        def checkout(state, ctx):
            ctx.step("charge", effect, "charge")
            try:
                if "refund" not in Path("effects").read_text():
                    raise ConnectionError
            except ConnectionError:
                ctx.step("refund", effect, "refund")
                die_once()
                raise

        graph = one_node(checkout)
    """)
    shop.killed("rt.run(graph, {})")
    [error] = shop("[run.error for run in rt.recover()]")
    assert error.startswith("ReplayMismatch") and "'refund'" in error
    assert (shop("rt.resume(rt.runs()[0].id).status"), shop.effects) == ("completed", ["charge", "refund"])
