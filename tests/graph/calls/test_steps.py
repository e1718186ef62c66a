import asyncio
import enum
import json
import sqlite3
import threading

import pytest
from pydantic import BaseModel

from perdure import (
    GraphError,
    InvalidInput,
    NotStorable,
    Outcome,
    OutcomeUnknown,
    ReplayMismatch,
    Retry,
    Runtime,
    current_step,
)
from tests.support import chain, eventually, failure, wired

AGAIN = Retry(attempts=3, delay=0)


class Bank:
    """Raises each of `errors` in turn, then pays."""

    def __init__(self, *errors):
        self.errors, self.calls, self.keys = list(errors), [], set()

    def pay(self, amount):
        self.calls.append(amount)
        self.keys.add(current_step().key)
        if self.errors:
            raise self.errors.pop(0)
        return f"paid {amount}"


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


def paying(bank, node_retry=None, **options):
    return chain(lambda state, ctx: {"log": [ctx.step("pay", bank.pay, state.value, **options)]}, retry=node_retry)


def test_a_finished_step_is_replayed_on_a_retry(rt):
    bank, seen = Bank(), []

    async def node(state, ctx):
        seen.append((await ctx.step("pay", bank.pay, 5), await ctx.now(), await ctx.uuid(), await ctx.uuid()))
        if len(seen) < 3:
            raise OSError("flaky")

    rt.run(chain(node, retry=AGAIN), {})
    assert bank.calls == [5]
    assert seen == [seen[0]] * 3
    assert seen[0][1].tzinfo and seen[0][2] != seen[0][3]


def test_equal_calls_are_separate_steps_with_their_own_keys(rt):
    bank = Bank()
    graph = chain(*[lambda state, ctx: {"log": [ctx.step("pay", bank.pay, 5) for _ in range(2)]}] * 2)
    rt.run(graph, {})
    rt.run(graph, {})
    assert len(bank.keys) == 8


@pytest.mark.parametrize("registered", [False, True])
def test_a_caught_exception_is_raised_again_in_the_same_form(workspace, registered):
    bank, seen = Bank(Declined(51), FileNotFoundError(2, "No such file", "a.txt")), []

    def node(state, ctx):
        for amount in (1, 2):
            try:
                ctx.step("pay", bank.pay, amount)
            except Exception as error:
                seen.append((type(error), str(error), getattr(error, "code", None)))
        ctx.ask("go on?")

    with Runtime(workspace, types=[Declined] if registered else []) as rt:
        rt.answer(rt.run(chain(node), {}).questions[0].id, "yes")
    declined = (Declined, "code 51", 51)
    assert seen == [declined, (FileNotFoundError, "[Errno 2] No such file: 'a.txt'", None)] * 2
    assert bank.calls == [1, 2]


def test_a_step_that_failed_its_task_is_not_repeated_on_a_guess(rt):
    bank = Bank(TimeoutError("read timed out"))
    [question] = rt.run(paying(bank, AGAIN), {"value": 5}).questions
    assert (question.kind, question.tool, question.arguments) == ("unknown_outcome", "pay", {"amount": 5})
    assert {question.key} == bank.keys
    assert "read timed out" in question.prompt
    assert rt.answer(question.id, Outcome.retry()).state.log == ["paid 5"]
    assert (bank.calls, len(bank.keys)) == ([5, 5], 1)


def test_wrapping_a_steps_exception_still_counts_as_failing_by_it(rt):
    bank = Bank(OSError())

    def node(state, ctx):
        try:
            ctx.step("pay", bank.pay, 5)
        except OSError as error:
            raise RuntimeError("could not pay") from error

    [question] = rt.resume(failure(rt.run, chain(node), {}).run.id).questions
    failed = failure(rt.answer, question.id, Outcome.failed("the bank says no"))
    assert str(failed.__cause__) == "Failed: the bank says no"
    assert bank.calls == [5]


def test_a_caught_exception_stays_caught_when_its_handlers_step_fails(rt):
    bank, mail = Bank(Declined(51)), Bank(OSError())

    def node(state, ctx):
        try:
            ctx.step("pay", bank.pay, 5)
        except Declined:
            return {"log": [ctx.step("apologise", mail.pay, 0, idempotent=True)]}

    assert rt.run(chain(node, retry=AGAIN), {}).state.log == ["paid 0"]
    assert bank.calls == [5]


@pytest.mark.parametrize(
    "options",
    [
        {"idempotent": True},
        {"recover": lambda key, operation: Outcome.retry()},
        {"retry": Retry(attempts=1, on=Declined)},
    ],
    ids=["idempotent", "recover", "retry"],
)
def test_a_failed_step_that_may_be_repeated_is_and_can_be_corrected(rt, options):
    bank = Bank(Declined(1), Declined(2))
    run = failure(rt.run, paying(bank, **options), {"value": -5}).run
    assert failure(rt.resume, run.id).run.error == "Declined: code 2"
    assert rt.resume(run.id, update={"value": 5}).state.log == ["paid 5"]
    assert bank.calls == [-5, -5, 5]


def test_a_failed_step_in_doubt_cannot_be_swapped_for_another(rt):
    bank = Bank(OSError())
    run = failure(rt.run, paying(bank), {"value": 5}).run
    assert isinstance(failure(rt.resume, run.id, update={"value": 6}).__cause__, ReplayMismatch)
    assert bank.calls == [5]


def test_a_steps_own_retry_keeps_the_key_and_heeds_its_exceptions(rt):
    bank = Bank(Declined(1), Declined(2))
    assert rt.run(paying(bank, retry=Retry(delay=0.001, on=Declined)), {"value": 5}).state.log == ["paid 5"]
    assert (len(bank.calls), len(bank.keys)) == (3, 1)
    bank = Bank(OSError())
    failure(rt.run, paying(bank, retry=Retry(delay=0, on=Declined)), {})
    assert len(bank.calls) == 1


def test_a_recover_function_that_fails_leads_to_a_question(rt):
    bank = Bank(OSError())
    [question] = rt.run(paying(bank, AGAIN, recover=lambda key: 1 / 0), {}).questions
    assert "recover function raised ZeroDivisionError" in question.prompt


def test_changed_arguments_are_a_mismatch_that_cannot_be_swallowed(rt):
    bank, amounts = Bank(), iter(range(10))

    async def node(state, ctx):
        try:
            await ctx.step("pay", bank.pay, next(amounts))
        except Exception:
            return None
        await ctx.ask("go on?")

    run = rt.run(chain(node, retry=AGAIN), {})
    assert isinstance(failure(rt.answer, run.questions[0].id, "yes").__cause__, ReplayMismatch)
    assert bank.calls == [0]


def test_concurrent_steps_replay_in_any_order(rt):
    bank, delays = Bank(), {1: 0, 2: 0}

    async def node(state, ctx):
        async def branch(amount):
            await asyncio.sleep(delays[amount])
            receipt = await ctx.step("pay", bank.pay, amount)
            if amount == 2:
                await ctx.ask("more?")
                return receipt + await ctx.step("pay", bank.pay, 3)  # new, while the record of 1 is unconsumed
            return receipt

        return {"log": await asyncio.gather(branch(1), branch(2))}

    run = rt.run(chain(node), {})
    delays[1] = 0.7
    assert rt.answer(run.questions[0].id, "yes").state.log == ["paid 1", "paid 2paid 3"]
    assert sorted(bank.calls) == [1, 2, 3]


@pytest.mark.parametrize("style", ["gather", "swallow", "group"])
def test_a_started_step_is_recorded_before_its_task_suspends(rt, style):
    calls = []

    async def slow():
        await asyncio.sleep(0.05)
        calls.append("slow")
        return "done"

    async def node(state, ctx):
        work = [ctx.ask("go on?"), ctx.step("slow", slow)]
        if style == "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(item) for item in work]
            return {"log": [task.result() for task in tasks]}
        results = await asyncio.gather(*work, return_exceptions=style == "swallow")
        await ctx.step("after", calls.append, "after")
        return {"log": results}

    run = rt.run(chain(node), {})
    assert (run.status, calls) == ("waiting", ["slow"])
    assert rt.answer(run.questions[0].id, "yes").state.log == ["yes", "done"]
    assert calls.count("slow") == 1


class Receipt(BaseModel):
    cents: int


def test_a_result_has_the_type_of_its_annotation_or_returns(rt):
    seen = []

    def annotated() -> list[Receipt]:
        return [Receipt(cents=1)]

    def node(state, ctx):
        seen.append([*ctx.step("a", annotated), ctx.step("b", lambda: Receipt(cents=2), returns=Receipt)])
        ctx.ask("go on?")

    rt.answer(rt.run(chain(node), {}).questions[0].id, "yes")
    assert seen == [[Receipt(cents=1), Receipt(cents=2)]] * 2


def test_a_result_that_cannot_be_stored_is_asked_for_and_leaves_no_doubt(rt):
    graph = chain(lambda state, ctx: {"total": ctx.step("pay", object, returns=Receipt).cents})
    failed = failure(rt.run, graph, {})
    assert isinstance(failed.__cause__, NotStorable)
    assert failed.run.unknown_outcomes == []
    [question] = rt.resume(failed.run.id).questions
    assert (question.kind, rt.get(failed.run.id).unknown_outcomes) == ("ask", [])
    for wrong in (True, Outcome.retry(), {"cents": "many"}):
        with pytest.raises(InvalidInput):
            rt.answer(question.id, wrong)
    assert rt.answer(question.id, {"cents": 7}).state.total == 7


def test_a_plain_nodes_steps_run_on_its_thread(rt):
    def node(state, ctx):
        con = sqlite3.connect(":memory:")
        return {"total": ctx.step("query", lambda: con.execute("select 3").fetchone()[0])}

    assert rt.run(chain(node), {}).state.total == 3


def test_ctx_is_refused_inside_a_step_and_current_step_outside(rt):
    cause = failure(rt.run, chain(lambda state, ctx: ctx.step("outer", ctx.now)), {}).__cause__
    assert isinstance(cause, GraphError)
    assert "Step 'outer' used ctx" in str(cause)
    with pytest.raises(GraphError, match="only inside"):
        current_step()


def test_a_node_that_exits_fails_only_its_own_run(rt):
    def leave(*_):
        raise SystemExit(3)

    assert "SystemExit" in str(failure(rt.run, chain(leave), {}))
    assert "SystemExit" in str(failure(rt.run, chain(lambda state, ctx: ctx.step("leave", leave)), {}))
    assert rt.run(wired("START>a"), {}).status == "completed"


@pytest.mark.parametrize("plain", [True, False])
def test_a_step_that_raises_cancelled_error_is_named(rt, plain):
    def pay():
        raise asyncio.CancelledError

    async def async_pay():
        pay()

    graph = chain(lambda state, ctx: ctx.step("pay", pay if plain else async_pay))
    assert "Step 'pay' raised CancelledError. Raise an Exception instead." in str(failure(rt.run, graph, {}))


def test_a_node_that_times_out_is_retried_and_then_fails(rt):
    tries = []

    async def node(state):
        tries.append(1)
        await asyncio.Event().wait()

    cause = failure(rt.run, chain(node, timeout=0.02, retry=AGAIN), {}).__cause__
    assert isinstance(cause, TimeoutError)
    assert len(tries) == 3


@pytest.mark.parametrize("where", ["node", "step"])
@pytest.mark.parametrize("recovers", [False, True])
def test_a_timeout_during_a_step_asks_or_recovers(rt, where, recovers):
    calls = []

    async def pay():
        calls.append(1)
        await current_step().note_operation("op-1")
        await asyncio.Event().wait()

    async def node(state, ctx):
        recover = (lambda key, operation: Outcome.done(operation)) if recovers else None
        return {"log": [await ctx.step("pay", pay, recover=recover, timeout=0.5 if where == "step" else None)]}

    run = rt.run(chain(node, timeout=0.5 if where == "node" else None), {})
    if not recovers:
        run = rt.answer(run.questions[0].id, Outcome.done(run.questions[0].operation_id))
    assert (run.state.log, calls) == (["op-1"], [1])


@pytest.mark.parametrize("where", ["node", "step"])
def test_a_late_result_is_recorded_and_withdraws_the_question(rt, where):
    release, calls = threading.Event(), []

    def node(state, ctx):
        late = ctx.step(
            "pay", lambda: calls.append("pay") or release.wait(60), timeout=0.5 if where == "step" else None
        )
        ctx.step("next", calls.append, "next")
        return {"log": [late]}

    run = rt.run(chain(node, timeout=0.5 if where == "node" else None), {})
    assert [question.kind for question in run.questions] == ["unknown_outcome"]
    release.set()
    eventually(lambda: not rt.questions())
    assert calls == ["pay"]
    assert rt.resume(run.id).state.log == [True]
    assert calls == ["pay", "next"]


def test_a_late_result_beats_an_answer_to_retry(rt):
    release, calls = threading.Event(), []
    graph = chain(
        lambda state, ctx: {"log": [ctx.step("pay", lambda: calls.append(1) or release.wait(60), timeout=0.1)]}
    )
    [question] = rt.run(graph, {}).questions
    threading.Timer(0.3, release.set).start()
    assert rt.answer(question.id, Outcome.retry()).state.log == [True]
    assert calls == [1]


def test_no_retry_starts_while_the_timed_out_thread_lives(rt):
    events = []

    def node(state):
        events.append("start")
        if len(events) == 1:
            threading.Event().wait(1)
        events.append("end")

    rt.run(chain(node, timeout=0.5, retry=AGAIN), {})
    assert events == ["start", "end", "start", "end"]


def test_a_step_that_says_its_outcome_is_unknown_is_asked_about_and_the_node_cannot_catch_that(rt):
    def pay() -> str:
        raise OutcomeUnknown("the reply was lost")

    async def node(state, ctx):
        try:
            return {"value": await ctx.step("pay", pay)}
        except Exception:
            return {"value": "unpaid"}

    (question,) = rt.run(chain(node), {}).questions
    assert question.kind == "unknown_outcome" and "the reply was lost" in question.prompt
    assert rt.answer(question.id, Outcome.done("paid")).state.value == "paid"


class Currency(enum.Enum):
    EUR = "eur"


def test_an_enum_member_counts_as_an_argument_even_if_deps_holds_it(tmp_path):
    def pay(currency):
        raise OutcomeUnknown("no reply")

    with Runtime(tmp_path, deps={"default": Currency.EUR}) as rt:
        run = rt.run(chain(lambda state, ctx: ctx.step("pay", pay, Currency.EUR)), {})
    assert run.questions[0].arguments == {"currency": "eur"}


def test_a_failure_keeps_the_arguments_of_its_steps_without_secrets(workspace):
    def pay(cents, client, api_key, note):
        raise KeyError("cents")

    deps = {"client": threading.Lock(), "token": "a-very-private-word"}

    def node(state, ctx):
        ctx.step("pay", pay, 5, deps["client"], "from the environment", f"{deps['token']} {'x' * 5000}")

    with Runtime(workspace, deps=deps) as rt:
        run_id = failure(rt.run, chain(node), {}).run.id
        records = [json.loads(row.body) for row in rt._async._backend.follow(0, 100, run_id)]
    [[shown]] = [record["arguments"].values() for record in records if record["k"] == "fail"]
    assert shown == {"cents": 5, "api_key": "***", "note": f"*** {'x' * 1996}… (5,004 characters in all)"}


def test_an_edit_is_a_checkpoint_that_can_be_forked(rt):
    graph = chain(lambda state: {"total": 10 // state.total})
    failed = failure(rt.run, graph, {"total": 0}).run
    rt.resume(failed.id, update={"total": 2})
    _, edit, _ = rt.checkpoints(failed.thread)
    assert (edit.node, edit.state.total) == ("__edit__", 2)
    assert [rt.fork(edit.id, update).state.total for update in (None, {"total": 1})] == [7, 6]  # it adds
