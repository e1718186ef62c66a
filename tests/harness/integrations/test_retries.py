"""How a run of an agent is known again, by a replay and by a retry. The framework here is a few lines on `AgentRun`."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from perdure import Message, Outcome, ReplayMismatch, current_context
from perdure.integrations import AgentRun, Call, Reply, Result, ToolSettings
from perdure.integrations.timestamps import without_readings
from tests.support import failure

from .kits import replayed, then_asking


@pytest.fixture
def clerk(paid):
    """An agent whose model pays with these arguments. `then` is an error with which the run fails after that."""

    async def clerk(prompt, arguments, *, context=None, then=None, options=None, is_lost=False):
        async def ask_model():
            return Reply(arguments, Message(role="assistant", content="I will pay."))

        async def pay(edited):
            paid.append(arguments)
            if is_lost:
                raise TimeoutError("no reply from the bank")
            return Result(f"receipt {len(paid)} for {context}")

        run = AgentRun.begin("clerk", prompt, prompt, ToolSettings({"pay": options or {}}), context)
        try:
            result = await run.tool(Call("call_1", "pay", await run.model(ask_model)), pay)
            if then:
                raise then
        except BaseException:
            run.fail()
            raise
        return result.text

    return clerk


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S.%f", "%Y-%m-%dT%H:%M", "%a %b %e %H:%M:%S %Y", "%H:%M:%S", "%s"])
def test_only_a_timestamp_that_the_clock_has_just_shown_is_a_reading(form):
    now = datetime(2027, 1, 1, 0, 0, 5).timestamp()
    recent, old = (f"At {datetime.fromtimestamp(now - ago):{form}}." for ago in (10, 1000))
    assert [without_readings(text, now - 60, now) for text in (recent, old)] == ["At @.", old]


def test_a_timestamp_that_is_data_tells_runs_apart_on_a_replay(rt, clerk, paid):
    charges = [datetime.fromtimestamp(time.time() - 5, UTC), datetime(2020, 1, 1, tzinfo=UTC)]
    run = rt.run(then_asking(lambda: clerk(f"Refund the charge of {charges[-1]}", {})), {})
    charges.pop()
    assert isinstance(failure(replayed, rt, run).__cause__, ReplayMismatch) and len(paid) == 1


def test_runs_side_by_side_with_the_time_in_their_prompts_keep_their_own_records(rt, clerk, paid):
    async def pay_for(who, prompt):
        for _ in range(delays.pop()):
            await asyncio.sleep(0)
        return await clerk(prompt, {}, context=who)

    async def run():
        return await asyncio.gather(*(pay_for(who, f"Pay. It is {time.time_ns()}.") for who in ("ann", "bob")))

    delays = [3, 0, 0, 3]  # so that the replay begins them in the other order
    receipts = replayed(rt, rt.run(then_asking(run), {})).output
    assert ([each.split()[-1] for each in receipts], len(paid)) == (["ann", "bob"], 2)


def test_a_retry_does_on_a_replay_what_it_did_though_the_clock_now_reads_the_same_twice(rt, clerk, paid):
    async def run():
        tries.append(first := time.time_ns())
        with suppress(OSError):
            await clerk(f"Pay at {first}", {"cents": 5}, then=OSError())
        return await clerk(f"Pay at {first + (len(tries) == 1)}", {"cents": 7})

    tries = []
    [question] = rt.run(then_asking(run), {}).questions
    assert (replayed(rt, rt.answer(question.id, True)).output, len(paid)) == ("receipt 2 for None", 2)


JOBS = {
    "another order": ("Refund {}", lambda it: {"order": it, "cents": 5, "reason": "broken"}, False),
    "the same amount": ("Refund {}: 5 USD", lambda it: {"order": it, "amount": 5, "currency": "USD"}, False),
    "another order, with a note": ("Refund {}", lambda it: {"orders": [it], "note": f"as asked for {it}"}, False),
    "a try in a note": ("Request {}", lambda it: {"cents": 5, "customerNote": it}, True),
    "a try in a phrase": ("Request {}", lambda it: {"cents": 5, "about": f"Request {it}"}, True),
    "an order in both prompts": ("Request {}. Refund 17", lambda it: {"order": 17, "ref": it}, True),
    "two spellings": ("Request {}. Refund 17", lambda it: {"order": {"a1": 17}.get(it, "#17"), "ref": it}, True),
    "an order that was looked up": ("Request {}", lambda it: {"order": "Z9", "ref": it}, True),
    "an id that was looked up": ("Request {}", lambda it: {"order_id": 17, "ref": it}, True),
}  # fmt: skip


@pytest.mark.parametrize("prompt, arguments, asks", JOBS.values(), ids=JOBS)
def test_a_call_after_a_failed_run_needs_an_approval_unless_it_is_plainly_another_job(
    rt, clerk, paid, prompt, arguments, asks
):
    async def run():
        for it in ("a1", "b2"):
            with suppress(OSError):
                await clerk(prompt.format(it), arguments(it), then=OSError())

    [question] = rt.run(then_asking(run), {}).questions
    assert (question.kind, len(paid)) == (("approval", 1) if asks else ("ask", 2))


def test_allowing_one_job_lets_the_others_through_but_not_a_retry(rt, clerk, paid):
    async def run():
        for attempt, who in [(1, "ann"), (1, "bob"), (1, "cy"), (2, "ann")]:
            with suppress(OSError):
                await clerk(f"Attempt {attempt}. Pay", {}, context=who, then=OSError() if who == "ann" else None)

    [question] = rt.answer(rt.run(then_asking(run), {}).questions[0].id, True).questions
    assert (question.kind, len(paid)) == ("approval", 3)


def test_a_step_in_which_a_reply_was_lost_lets_no_later_agent_pay(rt, clerk, paid):
    async def insist():
        for _ in range(3):
            with suppress(Exception):
                return await clerk("Pay", {}, is_lost=True)
        return await clerk("Pay", {})

    [question] = rt.run(then_asking(lambda: current_context().step("insist", insist)), {}).questions
    assert (question.kind, question.prompt.count("may have taken effect"), len(paid)) == ("unknown_outcome", 1, 1)


@pytest.mark.parametrize("answer", [True, Outcome.done("receipt 1 for None")], ids=["approval", "unknown outcome"])
def test_a_timeout_that_comes_due_while_a_person_is_asked_does_not_expire(rt, clerk, paid, answer):
    async def run():
        how = {"options": {"approval": True}} if answer is True else {"is_lost": True}
        task, attempt = asyncio.create_task(clerk("Pay", {}, **how)), current_context()._attempt
        while not (task.done() or attempt.pacer.outlasts_timeouts(attempt.lanes.main)):  # so that load cannot expire it
            await asyncio.sleep(0)
        return await asyncio.wait_for(task, 0.001)

    [question] = rt.run(then_asking(run), {}).questions
    assert (replayed(rt, rt.answer(question.id, answer)).output, len(paid)) == ("receipt 1 for None", 1)
