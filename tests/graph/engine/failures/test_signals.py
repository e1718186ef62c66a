"""A signal outlives a run that did not act on it, and one of the wrong type does no harm."""

import pytest

from perdure import InvalidInput
from tests.graph.calls.replay.kit import reply
from tests.support import chain, failure, wired

from .kit import parent_of


async def read(state, ctx):
    """The state says how many signals to read, and what to do before it waits for an answer."""
    count, then = state.value
    heard = [await ctx.wait_for("paid") for _ in range(count)]
    if then == "fail":
        raise ValueError(f"cannot take {heard}")
    if then == "step":
        await ctx.step("book", len, heard)
    elif then == "idempotent step":
        await ctx.step("book", len, heard, idempotent=True)
    elif then == "store":
        await ctx.store.put(("paid",), "last", {"heard": heard})
    elif then == "child":
        await ctx.run(chain(lambda state: {}, name="child"), {})
    await ctx.ask("Go on?")


async def drain(state, ctx):
    heard = []
    while True:
        try:
            heard.append(await ctx.wait_for("paid", timeout=0))
        except TimeoutError:
            return {"value": heard}


async def count(state, ctx):
    return {"log": [await ctx.wait_for("paid", type=int)]}


reader = chain(read, name="reader")


def reads(how_many, then=None):
    return {"value": [how_many, then]}


def send(rt, *values):
    for value in values:
        rt.signal("t", "paid", value)


def kept(rt):
    """The signals that the thread's next run finds."""
    return rt.run(chain(drain, name=rt.runs(thread="t")[0].graph), {}, thread="t").state.value


@pytest.mark.parametrize("graph", [reader, parent_of(reader)], ids=["root", "child"])
@pytest.mark.parametrize("early", [True, False])
def test_signals_outlive_a_cancelled_run_in_order_and_once(rt, boot, graph, early):
    send(rt, *[1, 2, 3] * early)
    run = rt.run(graph, reads(2), thread="t")
    send(rt, *[1, 2, 3] * (not early))
    with boot() as blind:
        blind.cancel(run.id)
        blind.cancel(run.id)
    assert (kept(rt), kept(rt), rt.verify()) == ([1, 2, 3], [], [])


def test_signals_keep_their_order_through_several_cancelled_runs(rt):
    send(rt, 1, 2, 3)
    for how_many in (2, 1):
        rt.cancel(rt.run(reader, reads(how_many), thread="t").id)
    assert kept(rt) == [1, 2, 3]


def test_signals_keep_their_order_when_a_parent_and_its_child_had_one_each(rt):
    async def both(state, ctx):
        await ctx.wait_for("paid")
        await ctx.ask("Go on?")

    async def delegate(state, ctx):
        await ctx.wait_for("begin")
        await ctx.run(reader, reads(1))

    run = rt.run(wired("START>both START>delegate", both=both, delegate=delegate), {}, thread="t")
    send(rt, 1)
    rt.signal("t", "begin")
    send(rt, 2)
    rt.cancel(run.id)
    assert kept(rt) == [1, 2]


def test_a_signal_that_its_run_never_woke_for_goes_to_the_run_that_replaces_it(rt, boot):
    rt.run(chain(count), {}, thread="t")
    with boot() as blind:
        assert blind.signal("t", "paid", 7).status == "waiting"
    assert rt.run(chain(count), {}, thread="t", on_busy="replace").state.log == [7]
    assert kept(rt) == []


@pytest.mark.parametrize("act", ["step", "idempotent step", "store", "child"])
def test_a_signal_that_was_acted_on_is_not_given_again(rt, act):
    send(rt, 1, 2)
    rt.cancel(rt.run(reader, reads(1, act), thread="t").id)
    assert kept(rt) == [2]


def test_a_signal_is_used_up_when_its_node_finishes(rt):
    send(rt, 1, 2, 3)
    rt.cancel(rt.run(chain(count, read), reads(1), thread="t").id)
    assert kept(rt) == [2, 3]


def test_a_signal_read_after_the_last_effect_is_kept(rt):
    async def two(state, ctx):
        await ctx.step("book", str, await ctx.wait_for("paid"))
        await ctx.wait_for("paid")
        await ctx.ask("Once?")
        await ctx.ask("Twice?")

    send(rt, 1, 2)
    rt.cancel(reply(rt, rt.run(chain(two), {}, thread="t")).id)
    assert kept(rt) == [2]


def test_a_signal_that_is_acted_on_after_a_restart_is_used_up(boot):
    async def later(state, ctx):
        paid = await ctx.wait_for("paid")
        await ctx.ask("Book it?")
        await ctx.step("book", str, paid)
        await ctx.ask("Go on?")

    with boot() as rt:
        send(rt, 1, 2)
        run = rt.run(chain(later), {}, thread="t")
    with boot(chain(later)) as rt:
        rt.cancel(reply(rt, run).id)
        assert kept(rt) == [2]


@pytest.mark.parametrize("graph", [reader, parent_of(reader)], ids=["root", "child"])
def test_signals_of_a_failed_run_go_to_the_queued_run_that_follows(rt, graph):
    send(rt, 1, 2, 3)
    rt.submit(graph, reads(2, "fail"), thread="t")
    follower = rt.submit(chain(drain, name=graph.name), {}, thread="t")
    assert (rt.wait(follower.id).state.value, kept(rt)) == ([1, 2, 3], [])


def test_a_failed_run_that_is_resumed_has_its_signal_still(rt):
    send(rt, 1, 2)
    failed = failure(rt.run, reader, reads(1, "fail"), thread="t").run
    assert failure(rt.resume, failed.id).run.error == "ValueError: cannot take [1]"
    assert reply(rt, rt.resume(failed.id, update=reads(1))).status == "completed"
    assert kept(rt) == [2]


def test_a_signal_is_dropped_once_it_has_failed_two_runs(rt):
    send(rt, "bad", "good")
    errors = [failure(rt.run, reader, reads(1, "fail"), thread="t").run.error for _ in range(2)]
    assert (errors, kept(rt)) == (["ValueError: cannot take ['bad']"] * 2, ["good"])


def test_a_signal_sent_to_a_failed_run_goes_to_the_next(rt):
    async def fail(state, ctx):
        raise ValueError(await ctx.wait_for("fail"))

    graph = wired("START>count START>fail", count=count, fail=fail)
    rt.run(graph, {}, thread="t")
    failure(rt.signal, "t", "fail", "now")
    send(rt, 7)
    assert kept(rt) == [7]


def test_a_fork_gives_no_signal_back_to_anyone(rt):
    send(rt, 1)
    rt.run(chain(count, read), reads(0), thread="t")
    rt.cancel(rt.fork(rt.checkpoints("t")[-1].id).id)
    rt.cancel(rt.runs(thread="t")[0].id)
    assert kept(rt) == []


@pytest.mark.parametrize("graph", [chain(count), parent_of(chain(count))], ids=["root", "child"])
def test_the_sender_of_a_wrong_type_is_told_and_the_run_waits_on(rt, graph):
    run = rt.run(graph, {}, thread="t")
    with pytest.raises(InvalidInput, match=r"The signal 'paid' was set aside, and run \w+ goes on waiting"):
        rt.signal("t", "paid", "a lot")
    assert rt.get(run.id).status == "waiting"
    assert (rt.signal("t", "paid", 7).state.log, kept(rt)) == ([7], [])


def test_kept_signals_of_a_wrong_type_are_logged_and_never_come_back(rt, caplog):
    send(rt, "a lot", [1])
    rt.cancel(rt.run(chain(count), {}, thread="t").id)
    send(rt, None, 7, 8)
    assert (rt.run(chain(count), {}, thread="t").state.log, kept(rt)) == ([7], [8])
    assert caplog.text.count("The signal 'paid' was set aside") == 3


def test_a_wrong_type_does_not_put_off_the_timeout(rt, clock):
    async def patient(state, ctx):
        try:
            await ctx.wait_for("paid", timeout=100, type=int)
        except TimeoutError:
            return {"value": "gave up"}

    run = rt.run(chain(patient), {}, thread="t")
    clock.advance(60)
    with pytest.raises(InvalidInput):
        send(rt, "a lot")
    assert rt.get(run.id).wake_at == run.wake_at
    clock.advance(41)
    assert [run.state.value for run in rt.recover()] == ["gave up"]


def test_a_good_signal_behind_a_wrong_one_counts_however_late_the_run_wakes(rt, boot, clock):
    async def patient(state, ctx):
        return {"value": await ctx.wait_for("paid", timeout=100, type=int)}

    rt.run(chain(patient), {}, thread="t")
    with boot() as blind:
        send(blind, "a lot", 7)
    clock.advance(200)
    assert [run.state.value for run in rt.recover()] == [7]


def test_a_signal_after_the_timeout_does_not_count_for_coming_behind_a_wrong_one(rt, boot, clock):
    async def patient(state, ctx):
        try:
            return {"value": await ctx.wait_for("paid", timeout=100, type=int)}
        except TimeoutError:
            return {"value": "gave up"}

    rt.run(chain(patient), {}, thread="t")
    with boot() as blind:
        send(blind, "a lot")
        clock.advance(200)
        send(blind, 7)
    assert ([run.state.value for run in rt.recover()], kept(rt)) == (["gave up"], [7])
