"""Recordings of workflows and graphs."""

import asyncio
import json
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from perdure import (
    Approve,
    AsyncRuntime,
    InvalidInput,
    Limits,
    NewerFormat,
    NotFound,
    Retry,
    RunFailed,
    Runtime,
    Send,
    Usage,
    step,
    workflow,
)
from perdure.testing import Clock, record, replay
from tests.harness.testing.support import did, world
from tests.support import chain, failure, says, wired

KEY = "k3y-Abcdefgh-0123456789"


@dataclass
class Receipt:
    text: str


class Bank:
    api_key = KEY

    def pay(self, order: str) -> Receipt:
        return Receipt(did(f"paid {order} with {KEY}"))


@step(undo=lambda order: did(f"refunded {order}"))
async def charge(order: str, cents: int) -> str:
    return did(f"charged {order} {cents}")


@step
async def ship(order: str) -> str:
    return did(f"shipped {order}")


@step(retry=Retry(3, delay=0))
async def flaky() -> str:
    if world.count(did("tried")) < 3:
        raise ConnectionError("down")
    return "up"


@step
async def broken() -> None:
    raise KeyError(did("broke"))


def checkout(*, extra=0, question="Ship {order}?", steps=("charge", "ship"), kept="A1", signal="packed"):
    @workflow(name="checkout")
    async def fn(order: str, cents: int, ctx) -> list:
        seen = [await ctx.now(), await ctx.uuid(), await ctx.store.get(("shop",), "stock")]
        await ctx.store.put(("shop",), "last", kept)
        await ctx.store.put(("shop",), "at", time.time())
        for name in steps:
            seen.append(await (charge(order, cents + extra) if name == "charge" else ship(order)))
        await ctx.sleep(86400)
        seen += [await ctx.wait_for(signal), await ctx.ask(question.format(order=order), bool)]
        return [*seen, ctx.labels, ctx.context]

    return fn


def test_scenario_32_a_workflow_replays_and_each_change_to_it_is_told(workspace, replayed, difference):
    with Runtime(workspace, clock=(clock := Clock())) as rt:
        rt.store.put(("shop",), "stock", 3)
        run = rt.run(checkout(), {"order": "A1", "cents": 1999}, thread="t", labels={"user": "u"}, context={"a": 1})
        assert replayed(rt, run, checkout()).status == "waiting"
        clock.advance(86400)
        rt.recover()
        assert replayed(rt, run, checkout()).waiting_for == ["packed"]
        run = rt.signal("t", "packed", {"box": 2})
        assert replayed(rt, run, checkout()).questions[0].prompt == "Ship A1?"
        assert "another question" in difference(checkout(question="Send it?"))
        run = rt.answer(run.questions[0].id, True)
        assert replayed(rt, run, checkout()).output == run.output
    for change, told in [
        ({"extra": 1}, "Step 'charge' has other arguments.\n  cents:\n    recorded: 1999\n    now:      2000"),
        ({"steps": ["ship"]}, "It skips step 'charge', and goes on to step 'ship'."),
        ({"steps": ["ship", "charge"]}, "It skips step 'charge'"),
        ({"steps": ["charge"]}, "step 'ship'"),
        ({"steps": ["charge", "ship", "ship"]}, "It comes to step 'ship', where the recording has ctx.sleep."),
        ({"question": "Send {order}?"}, "recorded: 'Ship A1?'\n  now:      'Send A1?'"),
        ({"kept": "B2"}, "It writes another value to the store.\n  now: 'B2'"),
        ({"signal": "boxed"}, "'boxed'"),
    ]:
        assert told in difference(checkout(**change))


def test_a_changed_argument_that_cannot_be_worked_out_is_shown_as_it_is_now(rt, replayed, difference):
    def greeting(word, call_id=None):
        return workflow(name="greet")(lambda ctx: ctx.step("say", lambda what: did("said"), word, call_id=call_id))

    def closure(word):
        async def fn(ctx):
            text = word
            return await ctx.step("say", lambda: did(text))

        return workflow(fn)

    for call_id in (None, "only"):
        replayed(rt, rt.run(greeting("hello", call_id), {}), greeting("hello", call_id))
        assert "only their fingerprint. Now they are:\n    what = 'bye'" in difference(greeting("bye", call_id))
    replayed(rt, rt.run(closure("hello"), {}), closure("hello"))
    assert "text has changed, to 'bye'" in difference(closure("bye"))


def test_races_and_timeouts_end_as_they_did_and_nothing_is_waited_for(rt, replayed):
    async def slow(name, seconds):
        await asyncio.sleep(seconds)
        return did(name)

    @workflow
    async def races(ctx) -> list:
        calls = [ctx.step("slow", slow, name, seconds) for name, seconds in [("a", 0.05), ("b", 0), ("c", 0.02)]]
        seen = [await each for each in asyncio.as_completed(calls)]
        try:
            await asyncio.wait_for(ctx.step("slow", slow, "d", 0.1), 0.01)
        except TimeoutError:
            seen.append("late")
        for wait in (ctx.wait_for("never", timeout=0), ctx.ask("Quick?", timeout=0)):
            try:
                await wait
            except TimeoutError:
                seen.append("nothing")
        racers = [asyncio.ensure_future(each) for each in (ctx.sleep(3600), ship("A1"))]
        done, _ = await asyncio.wait(racers, return_when="FIRST_COMPLETED")
        racers[0].cancel()
        return [*seen, done.pop().result()]

    assert replayed(rt, rt.run(races, {}), races).output[-4:] == ["late", "nothing", "nothing", "shipped A1"]


def test_a_nodes_own_sleep_takes_no_time(rt, path):
    def polling(seconds):
        async def poll() -> list:
            await asyncio.gather(asyncio.sleep(seconds), ship("A1"))
            return [await asyncio.sleep(seconds), await ship("B2")]

        return workflow(poll)

    assert replay(record(rt, rt.run(polling(0), {}).id, path), polling(86400)).output == [None, "shipped B2"]


def fan_out(order=(3, 1, 2), edges=""):
    async def work(number, ctx):
        await asyncio.sleep(number / 200)
        return {"log": [await ctx.step("work", did, number)]}

    graph = wired(f"START>a>a2>join START>b>join {edges}", a=lambda state, ctx: {"log": [ctx.step("a", did, "a")]})
    graph.add_node("work", work)
    graph.add_conditional_edges("join", lambda state: [Send("work", number) for number in order], ["work"])
    return graph


def test_parallel_branches_give_the_same_file_and_may_be_sent_in_another_order(rt, path, replayed, difference):
    texts = []
    for run in (rt.run(fan_out(), {}) for _ in range(2)):
        replayed(rt, run, fan_out())
        texts.append(path.read_text().replace(run.id, ""))
    assert texts[0] == texts[1]
    assert replay(path, fan_out(order=(1, 2, 3), edges="b>pure>join")).state.log[-3:] == [1, 2, 3]
    assert "does not come to node 'work'" in difference(fan_out(order=(3, 1)))
    assert "in node 'work' of 'wired'" in difference(fan_out(order=(3, 1, 2, 4)))


def test_errors_retries_and_a_resumed_failure(rt, replayed):
    async def shaky(state, ctx):
        seen = [await flaky()]
        try:
            await broken()
        except KeyError as error:
            seen.append(error.args[0])
        return {"log": [*seen, await ctx.step("third", lambda: 1 / (world.count(did("x")) > 2), idempotent=True)]}

    graph = chain(shaky, retry=Retry(2, delay=0))
    run = failure(rt.run, graph, {}).run
    assert replayed(rt, run, graph).error == run.error
    assert replayed(rt, rt.resume(run.id), graph).state.log == ["up", "broke", 1]


def test_a_failed_run_fails_again_until_its_fault_is_mended(rt, path, replayed, difference):
    def build(divisor, then=None):
        async def a(state):
            text = await ship("A1")
            return {"log": [text, 1 / divisor, then and await then("B2")]}

        return wired("START>a START>b>b2", a=a, b2=lambda state, ctx: {"log": [ctx.step("b2", did, "b2")]})

    run = failure(rt.run, build(0), {}).run
    assert "ZeroDivisionError" in replayed(rt, run, build(0)).error
    assert "shipped A1" in replay(path, build(1)).state.log
    assert "The recorded task failed here: ZeroDivisionError" in difference(build(1, ship))
    assert "It fails with TypeError" in difference(build("1"))
    replayed(rt, rt.run(build(1), {}), build(1))
    assert "It fails with ZeroDivisionError" in difference(build(0))


def test_a_run_that_a_limit_stopped_and_one_that_was_edited(rt, replayed):
    async def spend(state, ctx):
        await ctx.step("buy", lambda: ctx.spend(Usage(cost_usd=1)))

    graph = chain(spend, says("a"), lambda state: {"log": [1 / state.value]})
    run = failure(rt.run, graph, {"value": 0}, limits=Limits(cost_usd=0.5)).run
    again = replayed(rt, run, graph)
    assert (again.error, again.usage.cost_usd) == (run.error, 1)
    failure(rt.resume, run.id, limits=Limits(cost_usd=2))
    assert replayed(rt, rt.resume(run.id, update={"value": 2}), graph).state.log == ["a", 0.5]


def test_parallel_nodes_that_wait_for_each_other_and_whose_conflict_an_update_settled(rt, replayed):
    both = threading.Barrier(2, timeout=30)
    graph = wired(
        "START>a>join START>b>join",
        a=lambda s: {"value": [both.wait()] and 1},
        b=lambda s: {"value": [both.wait()] and 2},
    )
    run = failure(rt.run, graph, {}).run
    assert replayed(rt, rt.resume(run.id, update={"value": 3}), graph).state.value == 3


def test_undos_are_as_recorded_and_are_not_called(rt, replayed, difference):
    def build(on_failure="undo", pay=charge):
        @workflow(name="order", on_failure=on_failure)
        async def fn(how: str, ctx) -> None:
            await pay("A1", 5)
            if how == "itself":
                await ctx.undo()
            elif how == "fails":
                raise ValueError("out of stock")
            else:
                await ctx.wait_for("never")

        return fn

    graph = build()
    assert replayed(rt, rt.run(graph, {"how": "itself"}), graph).undone == ["charge"]
    assert replayed(rt, rt.cancel(rt.run(graph, {"how": "waits"}).id, undo=True), graph).undone == ["charge"]
    assert replayed(rt, failure(rt.run, graph, {"how": "fails"}).run, graph).undone == ["charge"]
    assert "no longer undoes its steps" in difference(build("stop"))
    assert "has no undo" in difference(build(pay=step(charge.__wrapped__)))


def family(order="A1"):
    @workflow
    async def child(order: str, ctx) -> str:
        decision = await ctx.approve("ship", {"order": order})
        return await ship(decision.arguments["order"]) if decision else await broken()

    diary = chain(lambda state, ctx: {"log": [ctx.step("note", did, len(state.log))]}, name="diary")

    @workflow
    async def parent(ctx) -> list:
        background = await ctx.start(diary, {})
        seen = [(await ctx.run(diary, {}, thread="diary")).state.log for _ in range(2)]
        seen.append((await ctx.run(child, {"order": order})).output)
        try:
            await ctx.run(child, {"order": "B2"})
        except RunFailed as error:
            seen.append(error.run.error)
        return [*seen, (await ctx.join(background)).state.log]

    return parent


def test_children_in_the_foreground_in_the_background_and_on_a_thread_with_a_past(rt, replayed, difference):
    for _ in range(2):
        run = rt.run(family(), {})
        assert len(replayed(rt, run, family()).questions) == 1
        run = rt.answer(run.questions[0].id, Approve({"order": "A9"}))
        run = rt.answer(run.questions[0].id, False)
        again = replayed(rt, run, family())
    assert again.output == [[0, 1, 2], [0, 1, 2, 3], "shipped A9", "KeyError: 'broke'", [0]]
    assert "The input of ctx.run of 'child' differs.\n  order:\n    recorded: 'A1'" in difference(family("C3"))


def test_a_later_turn_joins_the_child_of_an_earlier_one_and_a_fork_starts_midway(rt, replayed):
    helper = chain(lambda state, ctx: {"value": ctx.step("help", did, "helped")}, name="helper")

    async def turn(state, ctx):
        if state.value is None:
            return {"value": await ctx.start(helper, {})}
        return {"log": [(await ctx.join(state.value)).state.value]}

    graph = chain(turn, says("end"))
    rt.run(graph, {}, thread="t")
    assert replayed(rt, rt.run(graph, {"log": ["again"]}, thread="t"), graph).state.log[1:] == [
        "again",
        "helped",
        "end",
    ]
    assert replayed(rt, rt.fork(rt.checkpoints("t")[-3].id), graph).state.log[-2:] == ["helped", "end"]
    rt.prune(keep_last=1)
    with pytest.raises(InvalidInput, match="pruned"):
        replayed(rt, rt.runs(thread="t")[0], graph)


def test_a_recording_of_an_earlier_version_is_migrated(rt, path):
    record(rt, rt.run(chain(says("a")), {"value": 2}).id, path)
    graph = chain(says("a"), version=2)
    graph.add_migration(1, lambda state: state | {"total": state["value"]})
    assert replay(path, graph).state.total == 2


def test_scenario_32_a_run_that_was_killed_and_recovered(app, rt, path):
    source = """
    @workflow
    def graph(ctx) -> list:
        return [ctx.step("a", effect, "a"), ctx.step("b", lambda: die_once()), ctx.step("c", effect, "c")]
    """
    program = app(source)
    program.killed("rt.run(graph, {})")
    record(rt, run_id := rt.runs()[0].id, path)
    replaying = f"__import__('perdure.testing').testing.replay({str(path)!r}, graph)"
    finished = "rt.answer(rt.recover()[0].questions[0].id, Outcome.done('found')).status"
    assert program(f"[{replaying}.status, {finished}]") == ["waiting", "completed"]
    record(rt, run_id, path)
    assert (program(f"{replaying}.output"), program.effects) == (["a", "found", "c"], ["a", "c"])


@pytest.mark.parametrize("option", ["deps", "deps_for"])
def test_no_secret_of_deps_is_written_and_a_replay_needs_none(workspace, path, difference, option):
    deps = SimpleNamespace(bank=Bank(), api_key=KEY, limit=5)

    @workflow
    async def pay(ctx) -> str:
        receipt = await ctx.step("pay", ctx.deps.bank.pay, "A1")
        await ctx.step("sign", lambda key: did(key).encode(), ctx.deps.api_key)
        return await ship(receipt.text)

    with Runtime(workspace, **{option: deps if option == "deps" else lambda run: deps}) as rt:
        record(rt, rt.run(pay, {}).id, path)
    assert KEY not in path.read_text() and '"v": "Kioq"' in path.read_text()
    for given in (..., SimpleNamespace(bank=Bank(), api_key="fake")):
        assert replay(path, pay, deps=given).output == "shipped paid A1 with ***"
    assert len(world) == 3
    assert "uses ctx.deps.limit outside a step" in difference(workflow(name="pay")(lambda ctx: ctx.deps.limit > 1))


def test_an_argument_from_deps_hides_no_change_of_another(workspace, path, difference):
    def build(part, other):
        return workflow(name="pay")(lambda ctx: ctx.step("pay", lambda part, other: did("paid"), ctx.deps[part], other))

    deps = {"api_key": KEY, "bank": SimpleNamespace(api_key=KEY), "currency": "EUR"}
    with Runtime(workspace, deps=deps) as rt:
        record(rt, rt.run(build("api_key", 5), {}).id, path)
        assert "other:\n    recorded: 5\n    now:      6" in difference(build("api_key", 6), deps=deps)
        record(rt, rt.run(build("bank", "Ada"), {}).id, path)
        for given in (..., deps):
            assert replay(path, build("bank", "Ada"), deps=given).output == "paid"
            assert "other = 'Bob'" in difference(build("bank", "Bob"), deps=given)
        record(rt, rt.run(build("currency", 5), {}).id, path)
        assert "ctx.deps['currency'] outside a step, pass deps=" in difference(build("currency", 5))


def test_on_an_event_loop(workspace, path):
    async def main():
        async with AsyncRuntime(workspace) as rt:
            run = await rt.run(graph := chain(says("a")), {})
            return replay(await record(rt, run.id, path), graph).state.log

    assert asyncio.run(main()) == ["a"]


def test_what_cannot_be_recorded_or_read_is_refused(rt, path):
    graph = chain(says("a"))
    with pytest.raises(NotFound):
        record(rt, "nope", path)
    with pytest.raises(InvalidInput, match="has not begun"):
        record(rt, rt.submit(graph, {}).id, path)
    with pytest.raises(NotFound, match="perdure record"):
        replay(path, graph)
    data = json.loads(record(rt, rt.run(graph, {}).id, path).read_text())
    for text, error in [
        (json.dumps(data | {"perdure_recording": 3, "runs": "other"}), NewerFormat),
        (json.dumps(data | {"runs": []}), InvalidInput),
        ("<<<<<<< HEAD", InvalidInput),
    ]:
        path.write_text(text)
        with pytest.raises(error):
            replay(path, graph)
