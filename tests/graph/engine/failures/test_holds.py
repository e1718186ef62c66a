"""A failed run lists its steps in doubt, and keeps its thread while a new run would bury them."""

import asyncio
import pickle

import pytest

from perdure import (
    Agent,
    AsyncRuntime,
    InvalidInput,
    ModelError,
    Outcome,
    RunFailed,
    StepInDoubt,
    ThreadBusy,
    current_step,
    tool,
)
from perdure.testing import ScriptedModel, call
from tests.graph.calls.replay.kit import reply
from tests.support import chain, eventually, failure, stored, wired

from .kit import Gate, doubts, parent_of, paying

LOST, ANN, BOB = ({"value": who} for who in ("lost", "ann", "bob"))


def fails_for_ann(state):
    if state.value == "ann":
        raise ValueError("no such customer")


def pays_then_fails(world):
    return chain(lambda state, ctx: {"log": [ctx.step("pay", world.do, "paid", state.value)]}, fails_for_ann)


def test_a_failed_run_lists_its_step_in_doubt_in_any_process(rt, boot):
    keys = []

    def wire():
        keys.append(current_step().key)
        current_step().note_operation("op-7")
        raise TimeoutError("no reply")

    run = failure(rt.run, chain(lambda state, ctx: ctx.step("wire", wire)), {}).run
    with boot() as blind:
        for seen in (run, blind.get(run.id), *blind.runs(status="failed"), pickle.loads(pickle.dumps(run))):
            assert seen.unknown_outcomes == [StepInDoubt(run.id, "wire", keys[0], "op-7")]
            assert (seen.holds, seen.held_by, seen.error) == ("unknown_outcome", None, "TimeoutError: no reply")


def test_no_run_starts_on_a_thread_with_a_step_in_doubt(rt, boot, world):
    graph = paying(world)
    before = rt.submit(graph, LOST, thread="t"), rt.submit(graph, ANN, thread="t")
    failed = rt.wait(before[0].id)
    with pytest.raises(ThreadBusy, match=f"held by the failed run {failed.id}.*Resume or cancel it"):
        rt.run(graph, BOB, thread="t")
    queued = [rt.wait(before[1].id), rt.run(graph, BOB, thread="t", on_busy="queue"), rt.submit(graph, BOB, thread="t")]
    with boot(graph) as later:
        later.work(until_idle=True)
        assert later.recover() == []
        assert later.resume(queued[0].id).status == "pending"
        queued += [later.get(queued[0].id), pickle.loads(pickle.dumps(later.get(queued[1].id)))]
    assert [(run.status, run.held_by) for run in queued] == [("pending", failed.id)] * 5
    assert world.done == ["paid lost"]


def test_resuming_settles_the_doubt_and_then_the_queue_goes_on(rt, world):
    graph = paying(world)
    failed = failure(rt.run, graph, LOST, thread="t").run
    queued = [rt.submit(graph, given, thread="t") for given in (ANN, BOB)]
    run = rt.resume(failed.id)
    assert [(asked.kind, asked.key) for asked in run.questions] == [("unknown_outcome", world.keys[0])]
    assert (run.holds, rt.recover(), rt.get(queued[0].id).held_by) == (None, [], None)
    assert reply(rt, run, Outcome.done("found")).unknown_outcomes == []
    rt.work(until_idle=True)
    assert rt.get(queued[1].id).state.log == ["found", "paid ann", "paid bob"]
    assert world.done == ["paid lost", "paid ann", "paid bob"]


def test_a_step_that_a_person_calls_failed_is_no_longer_in_doubt(rt, world):
    graph = paying(world)
    run = rt.resume(failure(rt.run, graph, LOST, thread="t").run.id)
    run = failure(reply, rt, run, Outcome.failed("declined")).run
    assert (run.holds, run.unknown_outcomes) == (None, [])
    assert rt.wait(rt.submit(graph, ANN, thread="t").id).state.log == ["paid ann"]


def test_a_refused_resume_leaves_the_hold(rt, world):
    graph = paying(world)
    failed = failure(rt.run, graph, LOST, thread="t").run
    queued = rt.submit(graph, ANN, thread="t")
    with pytest.raises(InvalidInput):
        rt.resume(failed.id, update={"total": "many"})
    assert (rt.recover(), rt.get(failed.id).holds, rt.get(queued.id).held_by) == ([], "unknown_outcome", failed.id)


def test_cancelling_frees_the_thread_and_still_lists_the_doubt(rt, boot, world):
    graph = paying(world)
    failed = failure(rt.run, graph, LOST, thread="t").run
    withdrawn, queued = (rt.submit(graph, given, thread="t") for given in (ANN, BOB))
    with boot() as blind:
        blind.cancel(withdrawn.id)
        assert rt.recover() == []
        run = blind.cancel(failed.id)
    assert (run.status, run.holds, doubts(run)) == ("cancelled", None, [("pay", world.keys[0])])
    assert [(run.id, run.state.log) for run in rt.recover()] == [(queued.id, ["paid bob"])]


def test_replacing_cancels_the_holder_and_its_queue_unless_the_input_is_bad(rt, world):
    graph = paying(world)
    ahead = failure(rt.run, graph, LOST, thread="t").run, rt.submit(graph, ANN, thread="t")
    with pytest.raises(InvalidInput):
        rt.run(graph, {"total": "many"}, thread="t", on_busy="replace")
    assert [rt.get(run.id).status for run in ahead] == ["failed", "pending"]
    assert rt.run(graph, BOB, thread="t", on_busy="replace").state.log == ["paid bob"]
    assert [rt.get(run.id).status for run in ahead] == ["cancelled", "cancelled"]
    assert doubts(rt.get(ahead[0].id)) == [("pay", world.keys[0])]


def test_a_doubt_two_children_down_holds_the_roots_thread(rt, world):
    graph = parent_of(parent_of(paying(world), "middle"))
    failed = failure(rt.run, graph, LOST, thread="t").run
    [child] = rt.runs(graph="paying")
    assert failed.holds == "unknown_outcome"
    assert failed.unknown_outcomes == child.unknown_outcomes == [StepInDoubt(child.id, "pay", world.keys[0], None)]
    queued = rt.wait(rt.submit(graph, ANN, thread="t").id)
    assert queued.held_by == failed.id
    reply(rt, rt.resume(child.id), Outcome.done("found"))
    assert rt.wait(queued.id).state.log == ["found", "paid ann"]


def test_a_doubt_in_a_child_holds_the_childs_own_thread(rt, world):
    child = paying(world)
    failed = failure(rt.run, parent_of(child, thread="account"), LOST).run
    with pytest.raises(ThreadBusy):
        rt.run(child, ANN, thread="account")
    assert reply(rt, rt.resume(failed.id), Outcome.done("found")).state.log == ["found"]


@pytest.mark.parametrize("cancelled", ["parent", "paying"])
def test_a_cancel_frees_the_thread_that_a_child_holds(rt, world, cancelled):
    child = paying(world)
    failure(rt.run, parent_of(child, thread="account"), LOST)
    [holder], queued = rt.runs(graph="paying"), rt.submit(child, ANN, thread="account")
    assert (holder.holds, rt.recover(), rt.get(queued.id).held_by) == ("unknown_outcome", [], holder.id)
    rt.cancel(rt.runs(graph=cancelled, status="failed")[0].id)
    assert [(run.id, run.status) for run in rt.recover()] == [(queued.id, "completed")]


@pytest.mark.parametrize("tries_again", [False, True])
def test_a_child_whose_failure_was_caught_does_not_hold_its_thread(rt, world, tries_again):
    child = paying(world)

    async def shrug(state, ctx):
        with pytest.raises(RunFailed):
            await ctx.run(child, LOST, thread="account")
        if tries_again:
            await ctx.run(child, BOB, thread="account")

    rt.run(chain(shrug), {})
    assert rt.run(child, ANN, thread="account").state.log == ["paid bob"] * tries_again + ["paid ann"]


def test_a_doubt_in_a_child_that_waits_beside_the_failure_holds_the_thread(rt, world):
    async def unsure(state, ctx):
        await ctx.step("pay", asyncio.sleep, 30, timeout=0.01)

    async def delegate(state, ctx):
        await ctx.run(chain(unsure, name="child"), {})

    async def fail(state, ctx):
        raise ValueError(await ctx.wait_for("fail"))

    rt.run(wired("START>delegate START>fail", delegate=delegate, fail=fail), {}, thread="t")
    run = failure(rt.signal, "t", "fail", "now").run
    assert (run.holds, [doubt.step for doubt in run.unknown_outcomes]) == ("unknown_outcome", ["pay"])


def test_a_failure_that_the_node_caught_is_no_doubt(rt, world):
    async def settle(state, ctx):
        with pytest.raises(ConnectionError):
            await ctx.step("pay", world.flaky, "paid")

    world.outages = 1
    run = failure(rt.run, chain(settle, fails_for_ann), ANN).run
    assert (run.holds, run.unknown_outcomes) == (None, [])


def test_a_run_holds_a_thread_only_for_a_doubt_that_it_lists(rt, world):
    child = paying(world)

    async def shrug(state, ctx):
        with pytest.raises(RunFailed):
            await ctx.run(child, LOST)

    run = failure(rt.run, chain(shrug, fails_for_ann), ANN).run
    assert (run.holds, run.unknown_outcomes) == (None, [])
    assert doubts(rt.runs(graph="paying")[0]) == [("pay", world.keys[0])]


@pytest.mark.parametrize("effect", ["step", "store", "child"])
def test_queued_runs_wait_behind_a_failed_run_that_took_effects(rt, world, effect):
    child = paying(world)

    async def act(state, ctx):
        if effect == "step":
            await ctx.step("pay", world.do, "paid")
        elif effect == "store":
            await ctx.store.put(("orders",), "last", {"who": state.value})
        else:
            await ctx.run(child, BOB)

    graph = chain(act, fails_for_ann)
    first, second = (rt.submit(graph, given, thread="t") for given in (ANN, BOB))
    rt.work(until_idle=True)
    assert (rt.get(first.id).holds, rt.get(first.id).unknown_outcomes) == ("effects", [])
    assert rt.get(second.id).held_by == first.id
    with pytest.raises(ThreadBusy):
        rt.run(graph, BOB, thread="t")
    assert rt.resume(first.id, update={"value": "cy"}).status == rt.wait(second.id).status == "completed"


def test_a_shutdown_that_cuts_a_failing_run_short_does_not_lose_its_hold(boot, world):
    gate = Gate()

    async def linger(state):
        gate.arrived.append("linger")
        await asyncio.Event().wait()

    def pay(state, ctx):
        gate.await_arrivals()
        ctx.step("pay", world.do, "paid")
        fails_for_ann(state)

    graph = wired("START>pay START>linger", pay=pay, linger=linger)
    with boot(graph) as rt:
        first, second = (rt.submit(graph, given, thread="t") for given in (ANN, BOB))
        rt.recover(wait=0)
        eventually(lambda: world.done)
    with boot(graph) as rt:
        assert [(run.id, run.status, run.holds) for run in rt.recover()] == [(first.id, "failed", "effects")]
        assert (rt.get(second.id).held_by, world.done) == (first.id, ["paid"])


def test_a_run_whose_branches_clash_at_the_end_holds_for_its_effects(rt, world):
    def pay(state, ctx):
        return {"value": ctx.step("pay", world.do, "paid")}

    graph = wired("START>pay START>other", pay=pay, other=lambda state: {"value": "other"})
    assert failure(rt.run, graph, {}).run.holds == "effects"


@pytest.mark.parametrize("in_child", [False, True])
@pytest.mark.parametrize("reads_key", [False, True])
def test_a_failed_idempotent_step_holds_the_queue_if_it_gave_out_its_key(rt, world, reads_key, in_child):
    def pay(who):
        world.keys.append(current_step().key if reads_key else None)
        if len(world.keys) == 1:
            raise ConnectionError("no reply")
        return who

    graph = chain(lambda state, ctx: {"log": [ctx.step("pay", pay, state.value, idempotent=True)]})
    graph = parent_of(graph) if in_child else graph
    first, second = (rt.submit(graph, given, thread="t") for given in (ANN, BOB))
    rt.work(until_idle=True)
    seen = rt.get(first.id).holds, rt.get(second.id).status
    assert seen == (("effects", "pending") if reads_key else (None, "completed"))
    if reads_key:
        assert (rt.resume(first.id).state.log, world.keys) == (["ann"], world.keys[:1] * 2)
        assert rt.wait(second.id).state.log == ["ann", "bob"]


def test_a_result_that_came_late_is_an_effect(rt):
    gate = Gate()

    async def pay(state, ctx):
        await ctx.step("pay", gate.pass_through, timeout=0.05)

    run = rt.run(chain(pay, fails_for_ann), ANN)
    gate.open()
    eventually(lambda: not rt.questions())
    assert rt.wait(run.id).holds == "effects"


def test_a_direct_run_follows_one_that_only_took_effects(rt, world):
    graph = pays_then_fails(world)
    failed = failure(rt.run, graph, ANN, thread="t").run
    assert rt.run(graph, BOB, thread="t").state.log == ["paid ann", "paid bob"]
    assert (failed.holds, rt.get(failed.id).holds) == ("effects", None)
    assert rt.wait(rt.submit(graph, BOB, thread="t").id).status == "completed"


def test_a_failed_run_with_no_effects_of_its_own_holds_nothing(rt, world):
    def look(state, ctx):
        ctx.now(), ctx.uuid(), ctx.store.get(("orders",), "last"), ctx.emit("looked")
        fails_for_ann(state)
        ctx.step("pay", world.do, "paid", state.value)

    runs = [rt.submit(chain(look), given, thread="t") for given in (BOB, ANN, BOB)]
    rt.work(until_idle=True)
    ends = [(run.status, run.holds) for run in map(rt.get, (run.id for run in runs))]
    assert ends == [("completed", None), ("failed", None), ("completed", None)]


def test_a_chats_next_turn_goes_on_after_a_failed_one(rt, world):
    @tool
    def refund() -> str:
        """Refund the order."""
        return world.do("refunded")

    def answer(request):
        last = request.messages[-1]
        return ModelError("overloaded") if last.role == "tool" else {"Refund": call(refund)}.get(last.content, "Done.")

    agent = Agent("support", ScriptedModel(answer), tools=[refund])
    first, second = (rt.submit(agent, text, thread="chat") for text in ("Refund", "Well?"))
    rt.work(until_idle=True)
    assert (rt.get(first.id).status, rt.get(first.id).holds) == ("failed", None)
    said = [message.content for message in rt.get(second.id).state.messages]
    assert (said, world.done) == (["Refund", "", "refunded", "Well?", "Done."], ["refunded"])


def test_a_fork_holds_its_own_thread_and_leaves_the_sources_hold(rt, world):
    source = failure(rt.run, paying(world), LOST, thread="t").run
    [start] = rt.checkpoints("t")
    assert rt.fork(start.id, ANN).state.log == ["paid ann"]
    fork = failure(rt.fork, start.id, thread="again").run
    assert [(run.holds, doubts(run)) for run in (rt.get(source.id), fork)] == [
        ("unknown_outcome", [("pay", world.keys[index])]) for index in (0, 2)
    ]


def test_pruning_keeps_the_doubt(rt, world):
    graph = paying(world)
    rt.run(graph, ANN, thread="t")
    failed = failure(rt.run, graph, LOST, thread="t").run
    rt.prune(keep_last=1)
    assert doubts(rt.get(failed.id)) == [("pay", world.keys[1])]
    assert reply(rt, rt.resume(failed.id), Outcome.done("found")).state.log == ["paid ann", "found"]


def test_the_async_runtime_holds_and_replaces_alike(workspace, world):
    async def main():
        graph = paying(world)
        async with AsyncRuntime(workspace) as rt:
            with pytest.raises(RunFailed) as caught:
                await rt.run(graph, LOST, thread="t")
            queued = await rt.run(graph, ANN, thread="t", on_busy="queue")
            assert queued.held_by == caught.value.run.id
            assert (await rt.run(graph, BOB, thread="t", on_busy="replace")).state.log == ["paid bob"]
        return caught.value

    assert doubts(pickle.loads(pickle.dumps(asyncio.run(main()))).run) == [("pay", world.keys[0])]


@pytest.fixture(params=["in the root", "in a child"])
def unmarked(request, rt, workspace, world):
    """A graph, and its failed run as format 1 left it, which had no column for a hold."""
    graph = paying(world) if request.param == "in the root" else parent_of(paying(world))
    failed = failure(rt.run, graph, LOST, thread="t").run
    stored(workspace, "UPDATE runs SET holds = NULL, stamp = NULL")
    return graph, failed


def test_a_doubt_from_format_1_refuses_a_new_run(rt, world, unmarked):
    graph, failed = unmarked
    with pytest.raises(ThreadBusy, match=f"held by the failed run {failed.id}"):
        rt.run(graph, ANN, thread="t")
    assert doubts(rt.cancel(failed.id)) == [("pay", world.keys[0])]
    assert rt.run(graph, ANN, thread="t").state.log == ["paid ann"]


def test_a_doubt_from_format_1_holds_up_a_queued_run(rt, unmarked):
    graph, failed = unmarked
    queued = rt.wait(rt.submit(graph, ANN, thread="t").id)
    assert (queued.status, queued.held_by) == ("pending", failed.id)


@pytest.mark.parametrize("serve", ["work", "recover", "wait"])
def test_a_doubt_from_format_1_holds_up_a_run_that_was_queued_then(rt, workspace, world, unmarked, serve):
    graph, failed = unmarked
    queued = rt.submit(graph, ANN, thread="t")
    stored(workspace, "UPDATE runs SET holds = NULL, due = CASE WHEN status = 'pending' THEN created_at END")
    {"work": lambda: rt.work(until_idle=True), "recover": rt.recover, "wait": lambda: rt.wait(queued.id)}[serve]()
    assert (rt.get(queued.id).status, rt.get(queued.id).held_by) == ("pending", failed.id)
    reply(rt, rt.resume(failed.id), Outcome.done("found"))
    assert (rt.wait(queued.id).state.log, rt.verify()) == (["found", "paid ann"], [])


@pytest.mark.parametrize("earlier", ["completed", "failed", "queued"])
def test_none_is_not_queued_on_a_used_thread(rt, world, earlier):
    graph = paying(world)
    first = rt.submit(graph, LOST if earlier == "failed" else ANN, thread="t")
    if earlier != "queued":
        rt.wait(first.id)
    for send in (rt.submit, lambda *args, thread: rt.run(*args, thread=thread, on_busy="replace")):
        with pytest.raises(InvalidInput, match=rf"None does not continue thread 't'. Use resume\('{first.id}'\)"):
            send(graph, None, thread="t")
    assert [(run.id, run.status) for run in rt.runs()] == [(first.id, earlier.replace("queued", "pending"))]


def test_none_starts_a_new_thread_and_may_be_submitted_again_under_its_key(rt, world):
    graph = paying(world)
    first = rt.submit(graph, None, thread="t", key="once")
    assert rt.submit(graph, None, thread="t", key="once").id == rt.wait(first.id).id
    assert (rt.submit(graph, None, thread="t", key="once").status, world.done) == ("completed", ["paid None"])
