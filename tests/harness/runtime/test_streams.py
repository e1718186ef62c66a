import asyncio
import threading
from decimal import Decimal

import pytest

from perdure import START, AsyncRuntime, Graph, InvalidInput, NotFound, Retry, RunFailed, Runtime, Send
from tests.support import State, chain, eventually, says, wired


def brief(event):
    match event.kind:
        case "run":
            return f"run {event.status}"
        case "task":
            return f"{event.node} {event.status}"
        case "step":
            return f"step {event.name} {event.status}"
        case "question":
            return event.question.prompt
    return event.value


def values(events):
    return [event.value for event in events if event.kind == "custom"]


def test_a_stream_tells_the_whole_tree_in_order(rt):
    def inner(state, ctx):
        ctx.emit(Decimal("1.5"))
        ctx.step("pay", str)
        return {"value": ctx.ask("Word?")}

    events = list(rt.stream(wired("START>first>child", child=chain(inner)), {}))
    child, root = rt.runs()
    assert [(brief(event), event.run_id) for event in events] == [
        *((text, root.id) for text in ("run running", "first started", "first completed", "child started")),
        *((text, child.id) for text in ("run running", "inner started", Decimal("1.5"), "step pay started")),
        *((text, child.id) for text in ("step pay completed", "Word?", "inner waiting", "run waiting")),
        *((text, root.id) for text in ("child waiting", "run waiting")),
    ]
    assert (events[2].fields, events[9].question.id) == (("log",), root.questions[0].id)
    rt.answer(root.questions[0].id, "word")
    assert [brief(event) for event in rt.events(root.id, after=events[-1].offset)] == [
        *("run running", "run running", "inner completed", "run completed", "child completed", "run completed")
    ]
    assert {event.run_id for event in rt.events(child.id)} == {child.id}


def test_a_failure_is_streamed_and_then_raised(rt):
    def divide(state, ctx):
        ctx.step("divide", divmod, 1, 0, idempotent=True)

    events = []
    with pytest.raises(RunFailed):
        for event in rt.stream(chain(divide, retry=Retry(2, 0)), {}):
            events.append(event)
    assert [brief(event) for event in events[2:]] == [
        *("step divide failed", "divide retrying", "step divide failed", "divide failed", "run failed")
    ]
    assert events[-2].error.startswith("ZeroDivisionError")


def test_bad_arguments_are_raised_to_the_reader(rt):
    with pytest.raises(InvalidInput, match="nonsense"):
        list(rt.stream(chain(says("a")), {"nonsense": 1}))
    with pytest.raises(NotFound):
        list(rt.events("nothing"))
    for after in ("12", -1, 2**90):
        with pytest.raises(InvalidInput, match="offset"):
            list(rt.events(rt.run(chain(says("a")), {}).id, after=after))


def test_a_reader_goes_on_from_any_offset_and_misses_nothing(rt):
    graph = Graph("fan", State)
    graph.add_node("item", lambda number: {"total": number})
    graph.add_conditional_edges(START, lambda state: [Send("item", n) for n in range(state.value)], ["item"])
    for count, stride in ((4, 1), (700, 233)):
        events = list(rt.stream(graph, {"value": count}))
        offsets = [event.offset for event in events]
        assert (len(events), offsets) == (2 * count + 2, sorted(set(offsets)))
        for index in range(0, len(events), stride):
            assert list(rt.events(events[0].run_id, after=offsets[index])) == events[index + 1 :]


def test_another_process_follows_a_run_through_a_kill_and_a_wait(app, rt):
    writer = app("""
        async def work(state, ctx):
            ctx.emit("before")
            await ctx.step("gate", until, "followed", idempotent=True)
            die_once()
            ctx.emit(await ctx.ask("Word?"))

        graph = one_node(work)
    """)
    process = writer.start("rt.run(graph, {})")
    [run], seen = eventually(rt.runs), []
    for event in rt.events(run.id, through_waits=True):
        seen.append(event)
        if brief(event) == "before":
            (writer.folder / "followed").touch()
            assert process.wait(60) == -9
            writer.start("rt.work()")
        elif event.kind == "question":
            rt.answer(event.question.id, "after")
    assert values(seen) == ["before", "after"]
    assert seen == list(rt.events(run.id))
    assert brief(seen[-1]) == "run completed"


def test_a_slow_reader_never_stalls_the_run_and_loses_only_old_live_events(rt):
    async def chatter(state, ctx):
        await ctx.wait_for("go")
        for number in range(12_000):
            ctx.emit(number, store=number % 1000 == 0)

    async def hold(state):
        while not done.is_set():
            await asyncio.sleep(0.005)

    done = threading.Event()
    stream = rt.stream(wired("START>chatter START>hold", chatter=chatter, hold=hold), {}, thread="t")
    run_id = next(stream).run_id
    rt.signal("t", "go")
    eventually(lambda: rt.get(run_id).status == "running" and len(rt.checkpoints("t")) == 2)
    done.set()
    assert rt.wait(run_id, 30).status == "completed"
    numbers = values(stream)
    assert numbers == sorted(numbers)
    assert (numbers[:2], len(numbers), numbers[-1]) == ([0, 1000], 10_012, 11_999)


def test_a_run_goes_on_when_its_reader_leaves(rt):
    left = threading.Event()
    for event in rt.stream(chain(lambda state: {"value": left.wait(30)}, says("after")), {}):
        run_id = event.run_id
        break
    left.set()
    eventually(lambda: rt.get(run_id).status == "completed")
    assert rt.get(run_id).state == State(log=["after"], value=True)


@pytest.mark.parametrize("pause", [None, 0, 0.002])
def test_stored_and_live_events_come_in_the_order_emitted(rt, pause):
    async def mix(state, ctx):
        for number in range(60):
            ctx.emit(number, store=number % 3 == 0)
            if pause is not None:
                await asyncio.sleep(pause)

    events = list(rt.stream(chain(mix), {}))
    assert [brief(event) for event in events[1:-1]] == ["mix started", *range(60), "mix completed"]
    assert [event.offset for event in events] == sorted(event.offset for event in events)
    assert values(rt.events(events[0].run_id)) == list(range(0, 60, 3))


def test_live_events_of_two_children_arrive_while_they_run_each_with_its_run(workspace):
    heard = {name: asyncio.Event() for name in "ab"}

    async def talk(state, ctx):
        await ctx.sleep(0)  # leaves a record that nothing has committed yet
        ctx.emit(state.value, store=False)
        await asyncio.wait_for(asyncio.gather(*(event.wait() for event in heard.values())), 30)

    child = chain(talk, name="child")

    async def both(state, ctx):
        await asyncio.gather(*(ctx.run(child, {"value": name}) for name in "ab"))

    async def main():
        async with AsyncRuntime(workspace) as rt:
            async for event in rt.stream(chain(both), {}):
                if event.kind == "custom":
                    assert (await rt.get(event.run_id)).state.value == event.value
                    heard[event.value].set()
            return event.status

    assert asyncio.run(main()) == "completed"


def test_a_stream_has_nothing_of_other_runs_on_its_thread(rt):
    graph = chain(lambda state, ctx: ctx.emit(state.value))
    rt.run(graph, {"value": "earlier"}, thread="t")
    assert values(rt.stream(graph, {"value": "mine"}, thread="t")) == ["mine"]


def test_a_follower_sees_a_cancel_and_may_outlive_its_runtime(workspace, rt):
    run = rt.run(chain(lambda state, ctx: ctx.ask("Word?")), {})
    with Runtime(workspace) as other:
        abandoned = other.events(run.id, through_waits=True)
        next(abandoned)
    abandoned.close()
    for event in rt.events(run.id, through_waits=True):
        if brief(event) == "run waiting":
            rt.cancel(run.id)
    assert brief(event) == "run cancelled"


def test_an_unstored_event_shows_its_value_as_it_was_when_emitted(rt):
    async def count(state, ctx):
        progress = {"done": []}
        for number in range(2):
            progress["done"].append(number)
            ctx.emit(progress, store=False)

    values = [event.value for event in rt.stream(chain(count), {}) if event.kind == "custom"]
    assert values == [{"done": [0]}, {"done": [0, 1]}]
