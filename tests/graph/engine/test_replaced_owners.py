"""A process that is losing a run may go on for a while with its child runs and its steps."""

import asyncio
import threading
from contextlib import suppress

import msgspec
import pytest

from perdure import AsyncRuntime, Interrupted, Outcome, Retry, Runtime, ThreadBusy, current_step
from perdure_graph.progress import records
from tests.support import chain, eventually, stored


def parent_of(child):
    return chain(lambda state, ctx: {"log": ctx.run(child, {}).state.log})


def hand_children_to(rt, owner):
    rt._async._backend.is_alive(owner)  # by when a new token has been stored
    stored(rt.workspace, "UPDATE runs SET owner = ? WHERE parent_id IS NOT NULL", owner)


ASKING = chain(lambda state, ctx: {"log": [ctx.ask("go on?")]}, name="child")


@pytest.mark.sqlite_only
def test_a_parent_waits_until_its_last_owner_lets_go_of_the_child(rt, monkeypatch):
    [question] = rt.run(parent_of(ASKING), {}).questions
    backend, refusals = rt._async._open.backend, []
    hand_children_to(rt, other := backend.register_owner())

    def claim(*args, claim=backend.claim):
        try:
            return claim(*args)
        except ThreadBusy as error:
            refusals.append(error)
            backend.unregister_owner(other)
            raise

    monkeypatch.setattr(backend, "claim", claim)
    assert rt.answer(question.id, "yes").state.log == ["yes"]
    assert refusals


def test_a_child_that_was_let_go_just_after_it_was_read_still_gets_its_answer(rt, monkeypatch):
    [question] = rt.run(parent_of(ASKING), {}).questions
    backend, stale = rt._async._open.backend, []

    def claim(run_id, *args, claim=backend.claim):
        if run_id == question.run_id and not stale:
            return stale.append(run_id)  # as when its status is no longer the one that was read
        return claim(run_id, *args)

    def run(run_id, run=backend.run):
        row = run(run_id)
        return row._replace(status="running") if row.parent_id and backend.mail(run_id) and not stale else row

    monkeypatch.setattr(backend, "claim", claim)
    monkeypatch.setattr(backend, "run", run)
    assert rt.answer(question.id, "yes").state.log == ["yes"]
    assert stale


@pytest.mark.sqlite_only
def test_a_child_that_a_dead_owner_took_is_taken_back(rt):
    tries = []

    def work(state):
        tries.append(len(tries))
        if tries == [0]:
            hand_children_to(rt, "dead")
        return {"log": tries}

    assert rt.run(parent_of(chain(work, name="child")), {}).state.log == [0, 1]


def post_late(step, outcome):
    """As a process does that made the call, and then could not commit its outcome."""
    return step._attempt.host.mailbox.post_late(
        step._attempt.address(step._call), msgspec.convert(outcome, records.Late)
    )


def test_the_late_error_of_one_try_does_not_settle_the_next(rt):
    tries, declined = [], {"type": "Declined", "message": "", "bases": [], "repeatable": True}

    async def pay():
        tries.append(current_step())
        if len(tries) == 2:
            await post_late(tries[0], {"error": declined, "try": 1})
        await asyncio.Event().wait()

    run = rt.run(chain(lambda state, ctx: ctx.step("pay", pay, timeout=0.2), retry=Retry(delay=0)), {})
    [question] = rt.answer(run.questions[0].id, Outcome.retry()).questions
    assert question.kind == "unknown_outcome"
    assert len(tries) == 2


def test_the_late_result_of_an_idempotent_step_does_not_change_its_key(rt):
    steps = []

    async def fetch():
        steps.append(current_step())
        await asyncio.sleep(60 if len(steps) == 1 else 0)

    async def node(state, ctx):
        if steps:
            await post_late(steps[0], {"value": None, "try": 0})
            ctx._attempt.host.tick(look_for_mail=True)
            await ctx.now()
        await ctx.step("fetch", fetch, idempotent=True)

    rt.run(chain(node, retry=Retry(delay=0), timeout=1), {})
    assert steps[0].key == steps[1].key


def test_a_late_result_withdraws_a_question_that_was_asked_while_it_was_on_its_way(rt):
    steps = []

    async def pay():
        steps.append(current_step())
        await asyncio.Event().wait()

    async def recover(key):
        await post_late(steps[0], {"value": "paid", "try": 1})

    run = rt.run(chain(lambda state, ctx: {"value": ctx.step("pay", pay, timeout=0.01, recover=recover)}), {})
    assert (run.state.value, rt.questions()) == ("paid", [])


def test_so_does_a_late_error(rt):
    steps, error = [], {"type": "builtins.ValueError", "bases": [], "message": "no", "args": [], "attributes": {}}

    async def pay():
        steps.append(current_step())
        await asyncio.Event().wait()

    async def recover(key):
        await post_late(steps[0], {"error": error, "try": 1})

    def node(state, ctx):
        with suppress(ValueError):
            ctx.step("pay", pay, timeout=0.01, recover=recover)
        return {"value": "not paid"}

    assert (rt.run(chain(node), {}).state.value, rt.questions()) == ("not paid", [])


def test_closing_just_before_a_child_starts_leaves_the_run_recoverable(workspace):
    closing, child = [], chain(lambda state: {"log": ["child"]}, name="child")

    async def node(state, ctx):
        if not closing:
            closing.append(asyncio.create_task(ctx.deps["rt"].close()))
        return {"log": (await ctx.run(child, {})).state.log}

    async def main(deps):
        deps["rt"] = AsyncRuntime(workspace, deps=deps)
        with pytest.raises(Interrupted):
            await deps["rt"].run(graph, {})
        await closing[0]

    graph = chain(node)
    asyncio.run(main({}))
    with Runtime(workspace, [graph]) as rt:
        assert [run.state.log for run in rt.recover()] == [["child"]]


def test_a_task_is_retried_only_once_its_last_try_is_on_disk(rt):
    heads = []

    async def node(state, ctx):
        heads.append(rt._async._open.backend.run(ctx.run_id).head)
        return None if heads[1:] else 1 / 0

    rt.run(chain(node, retry=Retry(delay=0)), {})
    assert heads[0] < heads[1]


def outrun(rt, **options):
    """A run whose step timed out and then failed, and the question that was still being written when it did."""
    calls, go = [], threading.Event()

    def pay():
        calls.append(1)
        if len(calls) == 1:
            go.wait()
            raise ConnectionError

    graph = chain(lambda state, ctx: ctx.step("pay", pay, timeout=0.5, **options), retry=Retry(2, delay=0))
    [question] = rt.run(graph, {}).questions
    go.set()
    eventually(lambda: not rt.questions())
    stored(rt.workspace, "UPDATE questions SET status = 'open'")
    return calls, question


def test_an_answer_to_an_outrun_question_is_not_taken_for_the_next_ones(rt):
    calls, old = outrun(rt)
    [asked] = rt.answer(old.id, Outcome.retry()).questions
    assert asked.id != old.id and rt.questions() == [asked]
    assert (rt.answer(asked.id, Outcome.done()).status, calls) == ("completed", [1])


def test_a_coroutine_that_a_step_made_too_late_is_not_taken_for_its_result(rt):
    go, made, paid = threading.Event(), [], []

    async def pay():
        paid.append(1)

    def begin():
        go.wait()
        made.append(pay())
        return made[-1]

    run = rt.run(chain(lambda state, ctx: ctx.step("pay", begin, timeout=0.05)), {})
    go.set()
    eventually(lambda: made and made[0].cr_frame is None)
    [question] = rt.resume(run.id).questions
    assert (question.kind, paid) == ("unknown_outcome", [])


def test_an_outrun_question_closes_with_its_task(rt):
    calls, old = outrun(rt, retry=Retry(1, on=ConnectionError))
    assert (rt.resume(old.run_id).status, calls, rt.questions()) == ("completed", [1, 1], [])
