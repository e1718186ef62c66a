import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

from perdure import GraphError, InvalidInput, NotStorable, Runtime
from tests.support import chain, failure, wired


class Clock:
    now = 1_000_000.0

    def __call__(self):
        return self.now


class Payment(BaseModel):
    amount: Decimal


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def timed(workspace, clock):
    with Runtime(workspace, clock=clock) as rt:
        yield rt


def listener(timeout=None, name="listener", **options):
    async def listen(state, ctx):
        try:
            return {"log": [await ctx.wait_for("go", timeout, **options)]}
        except TimeoutError:
            return {"log": ["timed out"]}

    return chain(listen, name=name)


def test_a_sleeping_run_waits_until_it_is_due(timed, clock):
    run = timed.run(chain(lambda state, ctx: ctx.sleep(3600), lambda state: {"value": "woke"}), {})
    assert (run.status, run.wake_at) == ("waiting", datetime.fromtimestamp(clock.now + 3600, UTC))
    clock.now += 3599
    assert timed.recover() == []
    assert timed.resume(run.id).status == "waiting"
    clock.now += 1
    [woken] = timed.recover()
    assert (woken.id, woken.state.value, woken.wake_at) == (run.id, "woke", None)


def test_each_sleep_counts_from_when_it_was_reached(timed, clock):
    async def naps(state, ctx):
        await ctx.sleep(10)
        await ctx.sleep(10)

    timed.run(chain(naps), {})
    clock.now += 15
    assert timed.recover()[0].wake_at.timestamp() == clock.now + 10


def test_the_earliest_timer_in_a_tree_wakes_the_root(timed, clock):
    child = chain(lambda state, ctx: ctx.sleep(state.value), name="child")

    async def both(state, ctx):
        await asyncio.gather(ctx.run(child, {"value": 30}), ctx.run(child, {"value": 10}))

    start = clock.now
    run = timed.run(wired("START>both START>own", both=both, own=lambda state, ctx: ctx.sleep(20)), {})
    wakes = []
    while run.status == "waiting":
        clock.now = run.wake_at.timestamp()
        wakes.append(clock.now - start)
        [run] = timed.recover()
    assert (wakes, run.status) == ([10, 20, 30], "completed")


def test_a_timer_fires_while_another_branch_works(rt):
    woke = threading.Event()

    def nap(state, ctx):
        ctx.sleep(0.05)
        woke.set()

    assert rt.run(wired("START>nap START>work", nap=nap, work=lambda state: {"value": woke.wait(30)}), {}).state.value


def test_wait_wakes_a_sleeping_run(rt):
    run = rt.run(chain(lambda state, ctx: ctx.sleep(0.2)), {})
    assert rt.wait(run.id, 30).status == "completed"
    assert time.time() >= run.created_at.timestamp() + 0.2


@pytest.mark.parametrize("seconds", ["soon", float("nan"), float("inf"), None])
def test_a_sleep_needs_a_number_of_seconds(rt, seconds):
    assert isinstance(failure(rt.run, chain(lambda state, ctx: ctx.sleep(seconds)), {}).__cause__, GraphError)


def test_a_waiting_run_holds_nothing_in_memory(rt):
    held = []

    async def hold(state, ctx):
        payment = Payment(amount=1)
        held.extend(map(weakref.ref, (payment, ctx._attempt.host)))
        await ctx.wait_for("go")

    assert rt.run(chain(hold), {}, thread="t").status == "waiting"
    rt.questions()
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_a_timer_survives_a_kill_and_does_not_start_over(app, tmp_path):
    source = """
        async def nap(state, ctx):
            await ctx.step("before", effect, "before")
            # The second step starts after the commit that holds the timer.
            await asyncio.gather(ctx.sleep(3600), crash(ctx))
            await ctx.step("after", effect, "after")

        async def crash(ctx):
            await ctx.now()
            await ctx.step("die", die_once, idempotent=True)

        graph = one_node(nap)
    """
    timer = app(source, runtime="Runtime('workspace', [graph], clock=lambda: float(Path('now').read_text()))")
    (tmp_path / "now").write_text("1000")
    timer.killed("rt.run(graph, {})")
    (tmp_path / "now").write_text("4599")
    assert timer("[(run.status, run.wake_at.timestamp()) for run in rt.recover()]") == [["waiting", 4600]]
    (tmp_path / "now").write_text("4600")
    assert timer("[run.status for run in rt.recover()]") == ["completed"]
    assert timer.effects == ["before", "after"]


def test_a_signal_survives_a_kill_and_is_used_once(app, rt):
    receiver = app("""
        async def listen(state, ctx):
            first = await ctx.wait_for("go")
            die_once("died holding the signal")
            await ctx.step("use", effect, first)
            return {"log": [first, await ctx.wait_for("go")]}

        graph = one_node(listen)
    """)
    receiver.killed("[rt.run(graph, {}, thread='t').status, die_once()]")
    receiver.killed("rt.signal('t', 'go', 'one')")
    assert receiver("[run.status for run in rt.recover()]") == ["waiting"]
    assert rt.signal("t", "go", "two").status == "waiting"  # this process lacks the code
    assert receiver("[run.state.log for run in rt.recover()]") == [["one", "two"]]
    assert receiver.effects == ["one"]


def test_early_signals_are_kept_in_order_and_each_is_used_once(rt):
    assert [rt.signal("t", "go", value) for value in (1, 2)] == [None, None]
    rt.signal("t", "other", 0)
    rt.signal("elsewhere", "go", 0)
    runs = [rt.run(listener(), {}, thread="t") for _ in range(3)]
    assert [run.status for run in runs] == ["completed", "completed", "waiting"]
    assert rt.signal("t", "go").state.log == [1, 2, None]


def test_one_signal_reaches_one_of_two_listeners(rt):
    def listen(state, ctx):
        return {"log": [ctx.wait_for("go")]}

    rt.run(wired("START>a START>b", a=listen, b=listen), {}, thread="t")
    run = rt.signal("t", "go", 1)
    assert (run.status, run.state.log) == ("waiting", [1])
    assert sorted(rt.signal("t", "go", 2).state.log) == [1, 2]


@pytest.mark.parametrize("early", [False, True])
def test_a_signal_to_an_ancestors_thread_reaches_a_descendant(rt, early):
    graph = wired("START>middle", middle=wired("START>leaf", name="middle", leaf=listener()))
    if early:
        rt.signal("t", "go", "hello")
    run = rt.run(graph, {}, thread="t")
    assert (run if early else rt.signal("t", "go", "hello")).state.log == ["hello"]


def test_a_signal_is_given_the_type_that_the_node_asked_for(rt):
    rt.signal("t", "go", {"amount": "1.50"})
    graph = chain(lambda state, ctx: {"value": ctx.wait_for("go", type=Payment).amount})
    assert rt.run(graph, {}, thread="t").state.value == Decimal("1.50")
    rt.signal("t", "go", {"amount": "lots"})
    assert rt.run(graph, {}, thread="t").status == "waiting"
    assert rt.signal("t", "go", {"amount": "2"}).state.value == Decimal(2)


def test_a_bad_signal_is_refused(rt):
    with pytest.raises(NotStorable, match="the signal's value"):
        rt.signal("t", "go", threading.Lock())
    with pytest.raises(InvalidInput, match="signal's name"):
        rt.signal("t", "")


def test_a_signal_before_the_timeout_counts_however_late_the_run_wakes(timed, workspace, clock):
    timed.run(listener(60), {}, thread="t")
    clock.now += 59
    with Runtime(workspace, clock=clock) as without_code:
        without_code.signal("t", "go", "in time")
    clock.now += 1000
    assert timed.recover()[0].state.log == ["in time"]


def test_a_signal_after_the_timeout_is_kept_for_the_next_wait(timed, clock):
    assert timed.run(listener(60), {}, thread="t").wake_at.timestamp() == clock.now + 60
    clock.now += 60
    assert timed.signal("t", "go", "late") is None
    assert timed.recover()[0].state.log == ["timed out"]
    assert timed.run(listener(0), {}, thread="t").state.log == ["timed out", "late"]


def test_a_signal_that_races_the_timeout_is_neither_lost_nor_doubled(rt):
    racing, looking = listener(0.03), listener(0)

    def race(number):
        run = rt.run(racing, {}, thread=f"t{number}")
        waiter = pool.submit(rt.wait, run.id, 30)
        time.sleep(number * 0.002)
        rt.signal(run.thread, "go", "signal")
        waiter.result()
        return sorted(rt.run(looking, {}, thread=run.thread).state.log)

    with ThreadPoolExecutor(60) as pool:
        assert list(pool.map(race, range(30))) == [["signal", "timed out"]] * 30


def test_a_cancelled_run_takes_no_signal(rt):
    rt.cancel(rt.run(listener(), {}, thread="t").id)
    assert rt.signal("t", "go", "kept") is None
    assert rt.run(listener(), {}, thread="t").state.log == ["kept"]


def test_a_run_says_what_it_waits_for_and_who_answered(rt):
    async def node(state, ctx):
        await ctx.approve("refund", {"cents": 5})
        await asyncio.gather(ctx.wait_for("paid"), ctx.wait_for("packed"), ctx.ask("More?"))

    [approval] = rt.run(chain(node), {}, thread="t").questions
    run = rt.answer(approval.id, True, by="ops")
    assert run.waiting_for == ["packed", "paid"]
    assert rt.signal("t", "paid").waiting_for == ["packed"]
    cancelled = rt.cancel(run.id)
    answered, withdrawn = cancelled.answers
    assert (answered.question, bool(answered.value), answered.by) == (approval, True, "ops")
    assert (answered.at >= approval.created_at, withdrawn.status, cancelled.waiting_for) == (True, "withdrawn", [])


def test_text_with_an_underscore_is_no_number(rt):
    for number, (kind, value) in enumerate([(int, "1_0"), (float | None, "1_0.5"), (Payment, {"amount": "1_0"})]):
        rt.run(listener(type=kind, name=f"of {number}"), {}, thread=f"t{number}")
        with pytest.raises(InvalidInput, match=r"'1_0.*' is not a number"):
            rt.signal(f"t{number}", "go", value)
    assert rt.signal("t0", "go", "10").state.log == [10]
    rt.run(listener(type=int | str), {}, thread="text")
    assert rt.signal("text", "go", "1_0").state.log == ["1_0"]
