"""How a run of an agent is known again, by a replay and by a retry. The framework here is a few lines on `AgentRun`."""

import asyncio
import json
import time
import uuid
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from perdure import Message, Outcome, ReplayMismatch, RunFailed, ToolCall, current_context, workflow
from perdure.integrations import AgentRun, Call, Reply, Result, ToolSettings
from perdure.integrations.timestamps import without_readings
from tests.support import failure

from .kits import replayed, then_asking


@pytest.fixture
def clerk(paid):
    """An agent whose model pays with these arguments. `then` is an error with which the run fails after that."""

    async def clerk(prompt, arguments, *, context=None, then=None, options=None, is_lost=False, told="", **more):
        async def ask_model():
            calls = [ToolCall(id="call_1", name="pay", arguments=json.dumps(arguments))]
            return Reply(arguments, Message(role="assistant", content="I will pay.", tool_calls=calls))

        async def pay(edited):
            paid.append(arguments)
            if is_lost:
                raise TimeoutError("no reply from the bank")
            return Result(f"receipt {len(paid)} for {context}")

        run = AgentRun.begin("clerk", prompt, prompt, ToolSettings({"pay": options or {}}), context=context, **more)
        try:
            result = await run.tool(Call("call_1", "pay", await run.model(ask_model, told)), pay)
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


@pytest.mark.parametrize("context", [str, lambda order: {"order_id": int(order[1]), "shop": {"name": "main"}}])
def test_runs_with_one_prompt_are_told_apart_by_their_contexts(rt, clerk, paid, context):
    async def run():
        orders.reverse()
        return {order: await clerk("Refund it", {}, context=context(order)) for order in orders}

    orders = ["B2", "A1"]
    receipts = replayed(rt, rt.run(then_asking(run), {})).output
    assert (receipts["A1"][:9], receipts["B2"][:9], len(paid)) == ("receipt 1", "receipt 2", 2)


def test_a_replay_may_have_other_amounts_states_and_ids_of_a_try_in_its_context_but_no_other_order(rt, clerk, paid):
    def run():
        now = {"request_id": uuid.uuid4(), "balance": len(paid), "status": f"paid {len(paid)}", "at": datetime.now()}
        return clerk("Refund it", {}, context={"order": orders[0], **now})

    orders = ["A1"]
    same, other = (rt.run(then_asking(run), {}) for _ in range(2))
    assert replayed(rt, same).status == "completed"
    orders[0] = "B2"
    assert isinstance(failure(replayed, rt, other).__cause__, ReplayMismatch) and len(paid) == 2


STORED_IDS = ["0b9f6c1e-52d3-4c7a-9e10-7f3a2b1c4d5e", "7d2e4a90-13bc-4f68-8a21-c5e6f7a8b9c0"]


class Row:
    """As a database library's, which cannot be stored."""

    def __init__(self, number):
        self.id, self.reads = number, time.time_ns()


OTHER_JOBS = {
    "a number": lambda n: {"member": 1001 + n},
    "a number like a time": lambda n: {"phone": 2125550100 + n},
    "a decimal": lambda n: {"card": Decimal(n)},
    "a date": lambda n: {"day": date(2020, 1, 1 + n)},
    "a text with a date": lambda n: {"payroll": f"pay-2020-01-0{1 + n}"},
    "a stored session": lambda n: {"session_id": STORED_IDS[n], "shop": "main"},
    "a kind of request": lambda n: {"refund_request_id": STORED_IDS[n], "shop": "main"},
    "a numbered request": lambda n: {"request_id": n, "shop": "main"},
    "like a state": lambda n: {"statement": "ab"[n]},
    "within a state": lambda n: {"state": {"who": "ab"[n]}},
    "after many others": lambda n: {"seen": list(range(200)), "who": "ab"[n]},
    "an object that cannot be stored": lambda n: {"rows": [Row(n)]},
}


@pytest.mark.parametrize("values", OTHER_JOBS.values(), ids=OTHER_JOBS)
def test_a_value_is_compared_unless_it_is_surely_no_name(rt, clerk, paid, values):
    def run():
        given = values(len(paid) % 2) | {"trace_id": uuid.uuid4().hex}
        return clerk("Pay", {}, **{where: given if where == "context" else {"metadata": given}})

    for where in ("context", "ids"):
        paid.clear()
        assert isinstance(failure(replayed, rt, rt.run(then_asking(run), {})).__cause__, ReplayMismatch), where
        assert len(paid) == 1


def test_a_replay_may_have_other_times_counts_and_deploys_in_its_ids(rt, clerk, paid):
    def run():
        ids = {"chat": f"chat_{time.time_ns()}", "release": f"v{len(paid)}", "traceId": uuid.uuid4(), "row": Row(1)}
        return clerk("Pay", {}, ids={"metadata": ids | {"retry_count": len(paid), "load": len(paid) + 0.5}})

    assert (replayed(rt, rt.run(then_asking(run), {})).status, len(paid)) == ("completed", 1)


def test_a_fresh_id_fits_only_the_record_of_another_fresh_one(rt, clerk, paid):
    def run():
        return clerk("Pay", {}, ids={"thread_id": STORED_IDS[len(paid)]}, fresh=["thread_id"] * len(paid))

    assert STORED_IDS[0] in str(failure(replayed, rt, rt.run(then_asking(run), {})))


def test_a_fresh_id_stays_fresh_in_later_turns(rt, clerk, paid):
    async def run():
        ids = {"thread_id": uuid.uuid4()}
        return [await clerk("Pay", {}, ids=ids, fresh=fresh) for fresh in (["thread_id"], [])]

    assert (replayed(rt, rt.run(then_asking(run), {})).status, len(paid)) == ("completed", 2)


def test_a_retry_of_several_runs_in_new_threads_asks_before_one_that_had_worked_pays_again(rt, clerk, paid):
    def in_a_new_thread():
        return {"conversation": (thread := uuid.uuid4().hex[:6]), "ids": {"thread": thread}, "fresh": ["thread"]}

    async def run():
        for _ in range(2):
            await clerk("Refund B2", {}, **in_a_new_thread())
            AgentRun.begin("clerk", "Refund A1", "Refund A1", ToolSettings()).fail()

    [question] = rt.run(then_asking(run), {}).questions
    assert "It may be a repeat." in question.prompt and len(paid) == 1


def test_a_question_about_a_repeat_shows_both_jobs_and_promises_only_what_an_answer_does(rt, clerk):
    async def run():
        for who, cents in (("al", 5), ("bo", 5), ("cy", 7)):
            with suppress(OSError):
                context = {"who": who, "db": f"postgres://u:pw{who}@db/x"}
                await clerk("Pay", {"cents": cents}, context=context, then=OSError() if who == "al" else None)

    [equal] = rt.run(then_asking(run), {}).questions
    assert equal.prompt.endswith(
        "This run has context.who = 'bo' and context.db = (hidden), "
        "where that one had context.who = 'al' and context.db = (hidden)."
    )
    assert "Allowing it also allows" in rt.answer(equal.id, True).questions[0].prompt


def test_a_denied_repeat_is_not_told_as_a_failure_or_with_the_earlier_result(rt, clerk):
    async def run():
        with suppress(OSError):
            await clerk("Pay", {}, context="al", then=OSError())
        return await clerk("Pay", {}, context="bo")

    told = replayed(rt, rt.answer(rt.run(then_asking(run), {}).questions[0].id, False)).output
    assert "may have been done already" in told and "receipt" not in told and "did not run" not in told


def test_a_question_says_what_differs_in_the_context_and_shows_no_secret(rt, clerk):
    def run():
        who = users[0]
        return clerk("Pay", {}, context={"user": who, "note": f"{who} is ill", "db": f"postgres://u:pw{who}@db/x"})

    users = ["ann"]
    run_so_far = rt.run(then_asking(run), {})
    users[0] = "bob"
    [question] = rt.resume(failure(replayed, rt, run_so_far).run.id).questions
    assert "context.user = 'bob' and context.note = 'bob is ill' and context.db = (hidden)" in question.prompt
    assert "had context.user = 'ann' and another context.note and another context.db." in question.prompt


@pytest.mark.parametrize("is_same", [True, False])
def test_a_person_is_asked_if_the_instructions_no_longer_name_what_was_paid_for(rt, clerk, paid, is_same):
    told = ["You handle order A1."]
    chat = then_asking(lambda: clerk("Refund it", {"order": "A1"}, told=told[0]))
    reworded, other = rt.run(chat, {}), rt.run(chat, {})
    told[0] = "Be brief about A1."
    assert replayed(rt, reworded).status == "completed"
    told[0] = "You handle order A12."
    [question] = replayed(rt, other).questions
    assert "'A1' from its instructions" in question.prompt
    if is_same:
        assert rt.answer(question.id, True).status == "completed"
    else:
        assert isinstance(failure(rt.answer, question.id, False).__cause__, ReplayMismatch)
    assert len(paid) == 2


@pytest.mark.parametrize("differs", ["told", "owner"])
def test_another_agent_with_the_same_name_and_prompt_does_not_take_a_failed_run_over(rt, clerk, paid, differs):
    async def run():
        with suppress(OSError):
            await clerk("Refund it", {}, then=OSError(), **{differs: "for Ann"})
        return await clerk("Refund it", {}, **{differs: "for Bob"})

    [question] = rt.run(then_asking(run), {}).questions
    assert replayed(rt, rt.answer(question.id, True)).output == "receipt 2 for None"


def test_a_retry_of_several_runs_asks_before_one_that_had_worked_pays_again(rt, clerk, paid):
    async def run():
        for error in (OSError(), None):
            with suppress(OSError):
                await clerk("Refund B2", {"order": "B2"})
                await clerk("Refund A1", {"order": "A1"}, then=error)

    [question] = rt.run(then_asking(run), {}).questions
    assert "Allow pay(order='B2')? It may be a repeat." in question.prompt
    assert (replayed(rt, rt.answer(question.id, False)).status, len(paid)) == ("completed", 2)


def test_a_run_that_only_a_replay_comes_to_asks_before_it_pays(rt, clerk, paid):
    async def run():
        tries.append(len(tries))
        for _ in range(1 + (len(tries) > 1)):  # as when the workflow's own work fails, and it tries again
            await clerk("Refund A1", {"order": "A1"})

    tries = []
    [question] = replayed(rt, rt.run(then_asking(run), {})).questions
    assert "It may be a repeat." in question.prompt and len(paid) == 1


def job(prompt, context=None, **arguments):
    return prompt, arguments, context


A1, B2, C3 = (job(f"Refund {order}", order=order, cents=5) for order in ("A1", "B2", "C3"))
# The first job fails after it has paid. Then come the others, and the numbers of those that a person is asked about.
BATCHES = {
    "a try's id in an argument": ([job(f"Try {it}", ref=it) for it in ("r1", "r2")], [1]),
    "other orders, and then other words": ([A1, B2, C3, job("Settle the first", order="#a1", cents=4)], [1, 3]),
    "the job in the context": ([job(f"Try {i}", who, ref=i) for i, who in enumerate(["al", "bo", "cy", "al"])], [1, 3]),
    "equal calls": ([job(f"Try {it}", it, cents=5) for it in ("r1", "r2", "r3")], [1, 2]),
    "the same words in other arguments": (
        [job(f"r{i}", order=it[0], cents=it[1], ref=f"r{i}") for i, it in enumerate(["15", "51", "15"])],
        [1, 2],
    ),
    "two answers that leave only a try's id": (
        [job(f"r{i}", order=it[0], cents=it[1], ref=f"r{i}") for i, it in enumerate(["A5", "A1", "B5", "A5"])],
        [1, 2, 3],
    ),
}  # fmt: skip


@pytest.mark.parametrize("jobs, expected", BATCHES.values(), ids=BATCHES)
def test_after_a_failed_run_only_a_person_tells_another_job_from_a_retry(rt, clerk, paid, jobs, expected):
    async def batch():
        for index, (prompt, arguments, context) in enumerate(jobs):
            with suppress(OSError):
                await clerk(prompt, arguments, context=context, then=None if index else OSError())

    run, asked = rt.run(workflow(name="batch")(batch), {}), []
    while run.questions:
        asked.append(len(paid))
        run = rt.answer(run.questions[0].id, True)
    assert (asked, paid) == (expected, [arguments for _, arguments, _ in jobs])


def test_a_denial_lets_nothing_through_and_a_question_shows_the_closest_call(rt, clerk, paid):
    async def batch():
        for prompt, arguments, _ in (A1, B2, job("Settle the second", order="B2"), job("Settle it", order="B2")):
            with suppress(OSError):
                await clerk(prompt, arguments, then=OSError())

    run = rt.run(workflow(name="batch")(batch), {})
    [question] = rt.answer(run.questions[0].id, True).questions
    assert "had called pay(order='B2', cents=5)" in question.prompt
    [question] = rt.answer(question.id, False).questions
    assert (rt.answer(question.id, False).status, len(paid)) == ("completed", 2)


def test_a_job_in_a_child_run_is_not_held_up_by_the_failure_of_another(rt, clerk, paid):
    @workflow
    async def refund(order: str):
        await clerk(f"Refund {order}", {"order": order}, then=OSError() if order == "A1" else None)

    @workflow
    async def batch():
        for order in ("A1", "B2"):
            with suppress(RunFailed):
                await current_context().run(refund, {"order": order})

    assert (rt.run(batch, {}).status, paid) == ("completed", [{"order": "A1"}, {"order": "B2"}])


@pytest.mark.parametrize("in_steps", [(1, 1, 1), (0, 1, 1), (1, 1, 0)])
def test_a_step_does_not_hide_a_retry(rt, clerk, paid, in_steps):
    async def attempt(number):
        with suppress(Exception):
            await clerk(f"Try {number}", {"ref": number}, then=OSError())

    @workflow
    async def insist():
        for number, in_step in enumerate(in_steps):
            await (current_context().step("attempt", attempt, number) if in_step else attempt(number))

    assert (len(rt.run(insist, {}).questions), len(paid)) == (1 - in_steps[-1], 1)


@pytest.mark.parametrize("goes_on", [False, True], ids=["given up", "retried again"])
def test_a_call_that_retries_have_waited_for_is_listed_once(rt, paid, goes_on):
    may_end, is_waiting = asyncio.Event(), asyncio.Event()

    async def pay(edited):
        paid.append(5)
        is_waiting.set()
        await may_end.wait()
        return Result("receipt")

    async def attempt():
        run = AgentRun.begin("clerk", "Pay", "Pay", ToolSettings())
        try:
            return (await run.tool(Call("call_1", "pay", {}), pay)).text
        except BaseException:
            run.fail()
            raise

    @workflow
    async def insist():
        ctx = current_context()
        for tries in (1, 2, 3):
            task = asyncio.create_task(attempt())
            await is_waiting.wait()
            while sum(made.key.startswith(("pay", "earlier")) for made in ctx._attempt.calls_made) < tries:
                await asyncio.sleep(0)
            await ctx.step("commit", list)  # so that what the retry has begun is on record
            task.cancel()
            await asyncio.wait([task])
        may_end.set()
        if goes_on:
            return await attempt()

    run = rt.run(insist, {})
    assert (run.output, paid) == ("receipt" if goes_on else None, [5])
    assert len([*run.unknown_outcomes, *run.late_outcomes]) == 1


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
