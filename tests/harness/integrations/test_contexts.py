"""What a run's tools read and change beside their arguments: its context, and the variables that they close over."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from types import SimpleNamespace

import pytest

from perdure import Outcome, ReplayMismatch, current_context, workflow
from perdure_graph.calls.steps import long_lived
from tests.provider_server import Fault, Reply
from tests.support import failure

from .kits import PAY, replayed, results_in, then_asking

APPROVED = {"pay": {"approval": True}}
CARTS = {}
LOOK_UP = Reply(calls=[("look_up", {"who": "bob"})])


@dataclass
class Batch:
    spent: int = 0
    names: list[str] = field(default_factory=list)
    claim: object = None


class Claim:
    def __init__(self, name):
        self.name = name


class Row(SimpleNamespace):
    """It builds on a library's class, as a database's row does, and so cannot be stored."""


def paying_what_the_prompt_says(body):
    items = body.get("messages") or body["input"]
    prompt = next(item["content"] for item in items if item.get("role") == "user")
    return results[-1] if (results := results_in(body)) else Reply(calls=[("pay", {"cents": int(prompt)})])


def answered(rt, run, *answers):
    """The run after these answers, and the prompts that they were given to."""
    prompts = []
    for answer in answers:
        prompts.append(run.questions[0].prompt)
        run = rt.answer(run.questions[0].id, answer)
    return run, prompts


@pytest.mark.parametrize("options", [None, APPROVED], ids=["at once", "each approved"])
def test_runs_side_by_side_that_share_a_context_all_have_their_changes_on_a_replay(make, server, rt, paid, options):
    def pay(context, cents: int) -> str:
        paid.append(cents)
        context.names.append(str(cents))
        setattr(context, f"paid_{cents}", True)
        context.spent = sum(map(int, context.names))
        return "paid"

    async def run():
        batch = Batch()
        await asyncio.gather(*(agent.run(cents, batch) for cents in ("1", "2", "4")))
        return [sorted(batch.names), batch.paid_1, batch.paid_2, batch.paid_4]

    server.default, agent = paying_what_the_prompt_says, make([pay], options)
    done, prompts = answered(rt, rt.run(then_asking(run), {}), *[True] * (4 if options else 1))
    assert (done.output, sorted(paid)) == ([["1", "2", "4"], True, True, True], [1, 2, 4])
    assert not any("context" in each for each in prompts)


def test_what_a_tool_changes_in_the_workflows_variables_is_there_on_a_replay(make, server, rt, paid):
    async def run():
        receipts, total = [], 0

        def pay(cents: int) -> str:
            nonlocal total
            paid.append(cents)
            receipts.append(cents)
            total += cents
            return "paid"

        agent = make([pay], APPROVED)
        for cents in ("1", "2"):
            await agent.run(cents)
        return [receipts, total]

    server.default = paying_what_the_prompt_says
    done, prompts = answered(rt, rt.run(then_asking(run), {}), True, True, True)
    assert (done.output, paid) == ([[1, 2], 3], [1, 2])
    assert prompts == ["Allow pay(cents=1)?", "Allow pay(cents=2)?", "Done?"]


def test_the_variables_of_a_tool_that_was_made_before_the_node_are_left_alone(make, server, rt):
    totals = {"paid": 0}

    def pay(cents: int) -> str:
        totals["paid"] += cents
        return "paid"

    server.script, agent = [PAY, "Paid."], make([pay])
    run = rt.run(then_asking(lambda: agent.run("Pay")), {})
    totals["paid"] = 100
    assert (replayed(rt, run).output, totals) == ("Paid.", {"paid": 100})


def test_what_a_tool_changed_before_it_raised_is_there_on_a_replay(make, server, rt):
    def pay(context, cents: int) -> str:
        context.names.append("declined")
        raise ValueError("declined")

    async def run():
        with suppress(Exception):
            await agent.run("Pay", batch := Batch())
        return batch.names

    server.script, server.default, agent = [PAY], "It failed.", make([pay])
    assert replayed(rt, rt.run(then_asking(run), {})).output == ["declined"]


@pytest.mark.parametrize("is_new", [False, True], ids=["the same context", "a new one"])
def test_a_retry_has_the_changes_of_the_run_that_it_takes_over_once(make, server, rt, paid, is_new):
    def pay(context, cents: int) -> str:
        paid.append(cents)
        context.spent += cents
        context.names.append("paid")
        return "paid"

    async def run():
        with suppress(Exception):
            await agent.run("Pay", batch := Batch())
        await agent.run("Pay", batch := Batch() if is_new else batch)
        return [batch.spent, batch.names]

    server.script, agent = [PAY, Fault(400), "Paid."], make([pay])
    assert (replayed(rt, rt.run(then_asking(run), {})).output, paid) == ([5, ["paid"]], [5])


@pytest.fixture
def claims(make, server, rt, paid):
    """Starts a run whose context has Alice's claim. It looks Bob's up, and waits for an approval to pay that."""

    def start(kind, look_up_options, *, finds=lambda: "found"):
        def look_up(context, who: str) -> str:
            context.claim = kind(name=who)
            return finds()

        def pay(context, cents: int) -> str:
            paid.append(context.claim.name)
            return "paid"

        server.script, agent = [LOOK_UP, PAY, "Over."], make([look_up, pay], APPROVED | {"look_up": look_up_options})
        return rt.run(then_asking(lambda: agent.run("Pay Bob", Batch(claim=kind(name="alice")))), {})

    return start


@pytest.mark.parametrize("kind, options", [(Claim, {}), (Row, {"idempotent": True})], ids=["stored", "looked up again"])
def test_an_object_that_a_tool_put_in_the_context_is_there_after_an_approval(rt, claims, paid, kind, options):
    done, prompts = answered(rt, claims(kind, options), True, True)
    assert (done.output, paid, prompts) == ("Over.", ["bob"], ["Allow pay(cents=5)?", "Done?"])


@pytest.mark.parametrize("is_idempotent", [False, True], ids=["not called again", "it finds something else"])
def test_a_person_is_told_before_a_tool_runs_on_a_context_that_lacks_a_change(rt, claims, paid, is_idempotent):
    calls = count()
    run = claims(Row, {"idempotent": is_idempotent}, finds=lambda: f"version {next(calls)}")
    done, prompts = answered(rt, run, True, False, True)
    assert ("context.claim.name is 'alice'" in prompts[1]) != is_idempotent
    assert "what 'look_up' put in context.claim could not be recorded" in prompts[1]
    assert (done.output, paid, next(calls) > 1) == ("Over.", [], is_idempotent)


def test_a_person_is_told_once_that_a_call_which_they_settled_has_not_changed_the_context(make, server, rt, paid):
    def pay(context, cents: int) -> str:
        paid.append(cents)
        if cents == 1:
            raise TimeoutError("no reply from the bank")
        context.spent += cents
        return "paid"

    async def run():
        batch = Batch()
        return [await agent.run(cents, batch) for cents in ("1", "2", "4")]

    server.default, agent = paying_what_the_prompt_says, make([pay])
    run_so_far, _ = answered(rt, rt.run(then_asking(run), {}), Outcome.done("seen"))
    assert paid == [1]
    done, prompts = answered(rt, run_so_far, True, True)
    assert prompts[0].startswith("Allow pay(cents=2)? Its context may be out of date: what 'pay' changed in it")
    assert (done.output, paid) == (["seen", "paid", "paid"], [1, 2, 4])


@pytest.fixture
def paying_the_amount(make, server, paid):
    def pay(context, cents: int) -> str:
        paid.append(context["amount"])
        return "paid"

    server.script = [PAY, "Over."]
    return make([pay], APPROVED)


@pytest.mark.parametrize("answer", [True, False])
def test_an_approval_does_not_cover_a_context_that_has_changed(rt, paying_the_amount, paid, answer):
    claim = {"employee": "alice", "amount": 100}
    run = rt.run(then_asking(lambda: paying_the_amount.run("Pay", dict(claim))), {})
    claim["amount"] = 9000
    [question] = rt.answer(run.questions[0].id, True).questions
    assert question.prompt.endswith("its context has changed: context.amount is '9000', and was '100'.") and not paid
    run = rt.answer(question.id, answer)
    claim["amount"] = 0
    assert (replayed(rt, run).output, paid) == ("Over.", [9000] * answer)


def test_a_value_that_is_new_on_every_try_does_not_keep_an_approval_from_ending(rt, paying_the_amount, paid):
    tries = count()
    chat = then_asking(lambda: paying_the_amount.run("Pay", {"user": "al", "amount": 100, "attempt": next(tries)}))
    done, prompts = answered(rt, rt.run(chat, {}), True, True, True, True)
    assert prompts[2].endswith("context.attempt changes on every try, so this allows the call with any value there.")
    assert (done.output, paid) == ("Over.", [100])


@pytest.mark.parametrize("others", [{}, {"shop": "main"}], ids=["no name", "one name for all"])
def test_a_replay_asks_if_only_an_amount_could_say_whose_job_it_is(make, server, rt, pay, paid, others):
    async def run():
        return [await agent.run("Pay", {"amount": amount} | others) for amount in amounts]

    server.script, agent, amounts = [PAY, "Paid 100.", PAY, "Paid 200."], make([pay]), [100, 200]
    run_so_far = rt.run(then_asking(run), {})
    amounts.remove(100)
    [question] = replayed(rt, run_so_far).questions
    assert question.prompt.endswith("context.amount is '200', and was '100'. Is it still the same job?")
    assert isinstance(failure(rt.answer, question.id, False).__cause__, ReplayMismatch) and paid == [5, 5]


def paying(who, ledger):
    def pay(cents: int) -> str:
        ledger.append(who)
        return f"paid {who}"

    return pay


def test_a_replay_asks_if_the_tools_close_over_other_values(make, server, rt, paid):
    server.script, names = [PAY, "Paid Alice."], ["alice"]
    run = rt.run(then_asking(lambda: make([paying(names[0], paid)]).run("Pay my claim")), {})
    names[0] = "bob"
    [question] = replayed(rt, run).questions
    assert question.prompt.endswith("who is 'bob', and had another value. Is it still the same job?")
    assert isinstance(failure(rt.answer, question.id, False).__cause__, ReplayMismatch) and paid == ["alice"]


def test_an_agent_that_is_built_again_takes_the_failed_run_over(make, server, rt, paid):
    async def run():
        for _ in range(2):
            with suppress(Exception):
                return await make([paying("alice", paid)]).run("Pay")

    server.script = [PAY, Fault(400), "Paid."]
    assert (replayed(rt, rt.run(then_asking(run), {})).output, paid) == ("Paid.", ["alice"])


def test_an_agent_whose_tools_close_over_another_value_does_not(make, server, rt, paid):
    async def run():
        for who in ("alice", "bob"):
            with suppress(Exception):
                return await make([paying(who, paid)]).run("Pay")

    server.script = [PAY, Fault(400), PAY, "Paid."]
    done, prompts = answered(rt, rt.run(then_asking(run), {}), True, True)
    assert prompts[0].endswith("its agent's tools close over another value of 'who'.")
    assert (done.output, paid) == ("Paid.", ["alice", "bob"])


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents"])
def test_nor_does_one_whose_instructions_come_from_a_function_with_another_value(
    framework, make, server, rt, pay, paid
):
    def serving(who):
        return (lambda: who) if framework == "pydantic_ai" else (lambda context, agent: who)

    async def run():
        for who in ("alice", "bob"):
            with suppress(Exception):
                return await make([pay], instructions=serving(who)).run("Pay")

    server.script = [PAY, Fault(400), PAY]
    [question] = rt.run(then_asking(run), {}).questions
    assert "another value of 'who'" in question.prompt and paid == [5]


@pytest.mark.parametrize("what", ["step", "child"])
def test_a_loop_that_retries_an_agent_with_what_failed_after_it_asks_before_it_pays(make, server, rt, paid, what):
    def pay(context, cents: int) -> str:
        paid.append(cents)
        context.spent += cents
        return "paid"

    async def mail(attempt: int):
        if not attempt:
            raise ValueError("mailbox busy")

    async def run():
        ctx, batch = current_context(), Batch()
        for attempt in range(2):
            with suppress(Exception):
                output = await agent.run("Pay", batch)
                await (ctx.step("mail", mail, attempt) if what == "step" else ctx.run(child, {"attempt": attempt}))
                return output

    server.script, agent, child = [PAY, "Paid.", PAY, "It was paid."], make([pay]), workflow(name="mail")(mail)
    done, prompts = answered(rt, rt.run(then_asking(run), {}), False, True)
    assert prompts[0].startswith("Allow pay(cents=5)? It may be a repeat.")
    assert (done.output, paid) == ("It was paid.", [5])


def test_a_list_that_a_module_holds_has_a_tools_change_once_and_again_after_a_restart(make, server, rt):
    def pay(context, cents: int) -> str:
        context.names.append("ann")
        return "paid"

    async def run():
        await agent.run("Pay", batch := Batch(names=CARTS["ann"]))
        return batch.names

    server.default, agent = lambda body: "Paid." if results_in(body) else PAY, make([pay])
    for restarts in (False, True):
        CARTS["ann"] = []
        waiting = rt.run(then_asking(run), {})
        if restarts:
            CARTS["ann"] = []
            long_lived._made_here.clear()
        assert replayed(rt, waiting).output == ["ann"]


def test_a_person_is_told_before_the_workflow_reads_what_a_settled_call_would_have_changed(make, server, rt, paid):
    def pay(context, cents: int) -> str:
        paid.append(cents)
        if paid:
            raise TimeoutError("no reply from the bank")
        context.spent += cents
        return "paid"

    async def run():
        await agent.run("1", batch := Batch())
        return batch.spent

    server.default, agent = paying_what_the_prompt_says, make([pay])
    done, prompts = answered(rt, rt.run(then_asking(run), {}), Outcome.done("seen"), True, True)
    assert "'pay' may have changed 'spent'" in prompts[1] and (done.output, paid) == (0, [1])
