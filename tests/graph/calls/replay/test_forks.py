"""A fork keeps what the tasks beside its checkpoint had finished by then, and does the rest anew."""

from perdure import Usage
from tests.support import chain, wired

from .kit import finish, first_of, prompts, question, reply


def beside(node):
    """`node`, and a branch that makes a checkpoint when it is sent the signal `mark`."""

    def marker(state, ctx):
        ctx.wait_for("mark")

    return wired("START>work START>marker", work=node, marker=marker)


def mark(rt, thread="t"):
    rt.signal(thread, "mark")
    return [point for point in rt.checkpoints(thread) if point.node == "marker"][-1].id


def test_steps_before_the_checkpoint_are_kept_and_later_ones_are_made_anew(boot, world):
    def node(state, ctx):
        log = [ctx.step("pay", world.take, "payment"), ctx.uuid(), ctx.ask("Mail it?")]
        return {"log": [*log, ctx.step("mail", world.keyed, "mail")]}

    with boot() as rt:
        source = rt.run(beside(node), {}, thread="t")
        point = mark(rt)
        source = reply(rt, source, "yes")
    with boot(beside(node)) as rt:
        fork = rt.fork(point)
        assert (prompts(fork), question(fork).run_id) == (["Mail it?"], fork.id)
        assert reply(rt, fork, "no").state.log == ["payment 1", source.state.log[1], "no", "mail"]
        assert rt.verify() == []
    assert (world.done, len(set(world.keys))) == (["payment 1", "mail", "mail"], 2)


def test_an_open_question_is_asked_of_the_fork_and_of_its_source_apart(rt):
    source = rt.run(beside(lambda state, ctx: {"value": ctx.ask("Which?")}), {}, thread="t")
    fork = rt.fork(mark(rt))
    assert question(fork).id != question(source).id
    assert (reply(rt, fork, "left").state.value, reply(rt, source, "right").state.value) == ("left", "right")


def test_answers_signals_and_caught_errors_are_kept(rt, world):
    def node(state, ctx):
        log = [ctx.ask("Who?"), bool(ctx.approve("refund", {})), ctx.wait_for("paid")]
        try:
            ctx.step("courier", world.flaky, "courier")
        except ConnectionError:
            log.append(ctx.step("post", world.do, "post"))
        return {"log": [*log, ctx.ask("Close?")]}

    world.outages = 1
    reply(rt, reply(rt, rt.run(beside(node), {}, thread="t"), "ann"), False)
    rt.signal("t", "paid", 5)
    fork = rt.fork(mark(rt))
    assert prompts(fork) == ["Close?"]
    assert (finish(rt, fork).state.log, world.done) == (["ann", False, 5, "post", "ok"], ["post"])


def forked_after_a_child(rt, world):
    child = chain(lambda state, ctx: {"value": ctx.step("book", world.take, "booking")}, name="child")

    def node(state, ctx):
        return {"log": [ctx.run(child, {}).state.value, ctx.ask("Close?")]}

    source = rt.run(beside(node), {}, thread="t")
    return source, rt.fork(mark(rt))


def test_a_completed_child_is_kept(rt, world):
    _, fork = forked_after_a_child(rt, world)
    assert (finish(rt, fork).state.log, world.done, rt.verify()) == (["booking 1", "ok"], ["booking 1"], [])


def test_an_unfinished_child_is_the_forks_own(rt):
    child = chain(lambda state, ctx: {"value": ctx.ask("Which?")}, name="child")
    source = rt.run(beside(lambda state, ctx: {"value": ctx.run(child, {}).state.value}), {}, thread="t")
    fork = rt.fork(mark(rt))
    assert question(fork).run_id != question(source).run_id
    assert (reply(rt, fork, "left").state.value, reply(rt, source, "right").state.value) == ("left", "right")


def test_a_store_write_is_not_made_again_and_usage_starts_at_zero(rt):
    def node(state, ctx):
        ctx.spend(Usage(cost_usd=0.5))
        return {"log": [ctx.store.increment(("bank",), "ann", 500), ctx.ask("Close?")]}

    rt.run(beside(node), {}, thread="t")
    fork = finish(rt, rt.fork(mark(rt)))
    assert (fork.state.log, rt.store.get(("bank",), "ann"), fork.usage.cost_usd) == ([500, "ok"], 500, 0)


def test_a_race_stays_decided_in_a_fork_and_in_a_fork_of_that(rt, world):
    async def node(state, ctx):
        winner, _ = await first_of(lead=ctx.ask("Lead?"), cancelled=ctx.wait_for("cancelled"))
        return {"log": [await ctx.step(winner, world.do, winner), await ctx.ask("Close?")]}

    def marker(state, ctx):
        ctx.wait_for("mark")

    rt.run(wired("START>work START>marker>after", work=node, marker=marker), {}, thread="t")
    rt.signal("t", "cancelled")
    rt.fork(mark(rt), thread="fork")
    again = rt.fork(rt.checkpoints("fork")[-1].id)
    assert prompts(again) == ["Close?"]
    assert (sorted(finish(rt, again).state.log), world.done) == (["after", "cancelled", "ok"], ["cancelled"])


def test_a_fork_from_before_a_task_began_makes_all_its_steps_anew(rt, world):
    def node(state, ctx):
        return {"log": [ctx.step("pay", world.take, "payment"), ctx.ask("Close?")]}

    rt.run(chain(node), {}, thread="t")
    assert finish(rt, rt.fork(rt.checkpoints("t")[0].id)).state.log == ["payment 2", "ok"]


def test_a_completed_child_is_kept_when_the_source_is_deleted(rt, world):
    source, fork = forked_after_a_child(rt, world)
    rt.cancel(source.id)
    rt.delete_thread("t")
    fork = reply(rt, fork)
    assert (prompts(fork), fork.state.log, world.done) == ([], ["booking 1", "ok"], ["booking 1"])
