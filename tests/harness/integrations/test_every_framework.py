"""What holds for an agent of any framework."""

import asyncio
import multiprocessing
import os
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import count, product
from uuid import uuid4

import pytest

from perdure import (
    Approve,
    Deny,
    GraphError,
    LimitExceeded,
    Limits,
    Outcome,
    ReplayMismatch,
    Retry,
    Runtime,
    current_context,
    current_step,
    workflow,
)
from perdure.testing import record, replay
from tests import forked
from tests.postgres import switch
from tests.provider_server import Fault, Reply
from tests.support import eventually, failure, stored

from .kits import GO, KITS, PAY, Seat, chat_with, replayed, results_in, serve_kills, shop, then_asking

either_way = pytest.mark.parametrize("sync", [False, True], ids=["async", "sync"])


@pytest.fixture(scope="module")
def killer():
    ours, theirs = multiprocessing.Pipe()
    process = forked.context.Process(target=serve_kills, args=[theirs])
    process.start()
    yield ours
    ours.send(None)
    process.join()


def test_scenario_1_an_approval_survives_a_restart_and_a_kill_repeats_nothing(framework, server, killer, tmp_path):
    server.script = [
        Reply(calls=[("look_up", {"order": "A1"})]),
        Reply(calls=[("pay", {"order": "A1", "cents": 500})]),
        "It is paid.",
    ]
    chat, workspace = shop(framework, server.url, tmp_path), tmp_path / "workspace"
    with Runtime(workspace, [chat]) as rt:
        [question] = rt.run(chat, {"prompt": "Pay for A1"}).questions
        assert (question.kind, question.tool, question.arguments) == ("approval", "pay", {"order": "A1", "cents": 500})

    killer.send((framework, server.url, tmp_path, dict(os.environ)))
    pid, status = killer.recv()
    assert status == -9
    switch.bury(pid, workspace)

    with Runtime(workspace, [chat]) as rt:
        [run] = rt.recover()
        [question] = run.questions
        assert (question.kind, question.tool, question.arguments["cents"]) == ("unknown_outcome", "pay", 500)
        run = rt.answer(question.id, Outcome.done("the bank has it"))
    assert (run.output, (tmp_path / "payments").read_text()) == ("It is paid.", "A1 500\n")
    assert len(server.requests) == 3 and results_in(server.bodies[-1]) == ["A1 costs 500", "the bank has it"]
    assert (run.usage.input_tokens, run.usage.output_tokens) == (300, 60)


def test_outside_a_node_the_agent_works_as_it_did(make, server, pay, paid):
    server.script = [PAY, "Paid."]
    assert asyncio.run(make([pay], {"pay": {"approval": True}}).run("Pay")) == "Paid." and paid == [5]


@either_way
def test_equal_calls_are_each_made_once_and_keep_their_own_answers(make, server, rt, pay, paid, sync):
    server.script = [PAY, Reply(calls=[("pay", {"cents": 5})] * 3), "Paid."]
    run = rt.run(chat_with(make([pay], {"pay": {"approval": True}}), sync), GO)
    for answer in (True, True, Deny("Enough."), True):
        run = rt.answer(run.questions[-1].id, answer)
    assert (run.output, paid, len(server.requests)) == ("Paid.", [5, 5, 5], 3)
    denial = "The call was denied, and the tool did not run. The reason given: Enough."
    results = [denial if denial in result else result for result in results_in(server.bodies[-1])]
    assert sorted(results) == [denial, "receipt 1", "receipt 2", "receipt 3"]


def test_an_approval_has_a_rule_and_may_edit_the_arguments(make, server, rt, pay, paid):
    server.script = [PAY, Reply(calls=[("pay", {"cents": "900"})]), "Paid."]  # the rule gets it as a number
    [question] = rt.run(chat_with(make([pay], {"pay": {"approval": lambda cents: cents > 100}})), GO).questions
    assert rt.answer(question.id, Approve(arguments={"cents": 90})).output == "Paid." and paid == [5, 90]
    assert '{"cents": 90}\nreceipt 2' in results_in(server.bodies[-1])[-1]


def test_runs_in_turn_and_side_by_side_keep_their_own_records(make, server, rt):
    paid = []

    def pay(context, cents: int) -> str:
        paid.append(context["who"])
        return context["who"]

    def reply(body):
        return results[-1] if (results := results_in(body)) else PAY

    async def pay_for(who):
        await asyncio.sleep(delays.pop())  # so that the replay starts them in the other order
        return await agent.run("Pay", {"who": who})

    async def run():
        return [await agent.run("Pay", {"who": "ann"}), *await asyncio.gather(pay_for("bob"), pay_for("cy"))]

    server.default, agent, delays = reply, make([pay]), [0, 0.02, 0.02, 0]
    assert replayed(rt, rt.run(then_asking(run), {})).output == ["ann", "bob", "cy"]
    assert (sorted(paid), len(server.requests)) == (["ann", "bob", "cy"], 6)


def test_a_retry_of_the_node_repeats_only_the_model_call_that_failed(make, server, rt, pay, paid):
    server.script = [PAY, Fault(500), "Paid."]

    async def run():
        return await make([pay], instructions=f"The time is {time.time_ns()}.").run("Pay")

    assert replayed(rt, rt.run(then_asking(run, retry=Retry(delay=0)), {})).output == "Paid."
    assert (paid, len(server.requests)) == ([5], 3)


def test_a_prompt_that_differs_on_a_replay_pays_nothing_and_can_go_on(make, server, rt, pay, paid, monkeypatch):
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 3600)  # the mismatch must not wait for it
    server.script, agent, tries = [PAY, "Paid."], make([pay], {"pay": {"approval": True}}), count(1)
    run = rt.run(then_asking(lambda: asyncio.wait_for(agent.run(f"Pay, request {next(tries)}"), 3600)), {})
    stopped = failure(rt.answer, run.questions[0].id, True)
    assert isinstance(stopped.__cause__, ReplayMismatch) and not paid
    assert "'Pay, request 2', where an earlier try had the prompt 'Pay, request 1'" in str(stopped)
    [question] = rt.resume(run.id).questions
    assert "Are they the same job?" in question.prompt
    assert (replayed(rt, rt.answer(question.id, True)).output, paid) == ("Paid.", [5])


def test_the_time_in_a_prompt_and_a_timeout_around_the_run_let_it_wait(make, server, rt, paid, caplog):
    def pay(cents: int) -> str:
        paid.append(cents)
        raise TimeoutError("no reply from the bank")

    async def run():
        prompt = f"Pay. It is {datetime.now()}, and you were asked at {await current_context().now()}."
        return await asyncio.wait_for(agent.run(prompt), 3600)

    server.script, agent = [PAY, "Paid."], make([pay], {"pay": {"approval": True}})
    run_so_far = rt.run(then_asking(run), {})
    for answer in (True, Outcome.done("receipt"), True):
        run_so_far = rt.answer(run_so_far.questions[0].id, answer)
    assert (run_so_far.output, paid) == ("Paid.", [5]) and "fatal exception" not in caplog.text


@either_way
def test_a_lost_reply_is_not_for_the_model_to_guess_about(make, server, rt, paid, sync):
    def pay(cents: int) -> str:
        paid.append(current_step().key)
        raise TimeoutError("no reply from the bank")

    server.script = [PAY, "It failed."]
    [question] = rt.run(chat_with(make([pay]), sync), GO).questions
    assert (question.kind, [question.key], len(server.requests)) == ("unknown_outcome", paid, 1)
    assert rt.answer(question.id, Outcome.failed("The card was declined.")).output == "It failed." and len(paid) == 1
    assert "The card was declined." in results_in(server.bodies[-1])[0]


cancelled = []


def cancel(room: int, result):
    cancelled.append((room, result))


def test_the_options_of_a_tool_apply(make, server, rt, paid):
    async def pay(cents: int) -> str:
        paid.append(cents)
        await asyncio.Event().wait()

    def book(room: int) -> dict:
        return {"room": room}

    cancelled.clear()
    options = {"pay": {"timeout": 0.01, "recover": lambda key: Outcome.done("found")}, "book": {"undo": cancel}}
    server.script, agent = (
        [Reply(calls=[("pay", {"cents": 5}), ("book", {"room": 7})]), "Done."],
        make([pay, book], options),
    )
    run = rt.run(then_asking(lambda: agent.run("Go")), {})
    assert results_in(server.bodies[-1])[0] == "found"
    run = rt.cancel(run.id, undo=True)
    assert (run.questions, run.undone) == ([], ["book"])
    assert paid == [5] and cancelled in ([(7, {"room": 7})], [(7, '{"room": 7}')])  # LangChain keeps only text


@dataclass
class Trip:
    seat: Seat | None = None
    notes: list[str] = field(default_factory=list)
    api_key: str = ""
    client: object = None


def test_what_tools_change_in_the_context_is_there_on_a_replay(make, server, rt, workspace):
    def choose(context, row: int) -> str:
        context.seat, context.api_key, context.client = Seat(row=row), "hunter2", object()
        context.notes.append(f"row {row}")
        return "chosen"

    async def run():
        for trip in (Trip(), shared):
            await agent.run("Choose", trip)
            yield [trip.seat.row, list(trip.notes)]

    async def both():
        return [each async for each in run()]

    server.script = [Reply(calls=[("choose", {"row": 1})]), Reply(calls=[("choose", {"row": 2})]), "Done."] * 2
    agent, shared = make([choose]), Trip()
    run_so_far = rt.run(then_asking(both), {})
    shared.notes.append("later")
    assert replayed(rt, run_so_far).output == [[2, ["row 1", "row 2"]], [2, ["row 1", "row 2", "later"]]]
    assert not any(b"hunter2" in bytes(body) for (body,) in stored(workspace, "SELECT body FROM records"))


def test_a_typed_answer_and_a_stream_replay(framework, make, server, rt, pay, paid):
    async def run():
        return [repr(await typed.run("Which seat?")), await streaming.stream("Pay")]

    answer = Reply(calls=[("final_result", {"row": 7})]) if framework == "pydantic_ai" else '{"row": 7}'
    server.script, typed, streaming = [answer, PAY, "It is paid."], make([pay], output=Seat), make([pay])
    assert replayed(rt, rt.run(then_asking(run), {})).output == ["Seat(row=7)", "It is paid."] and paid == [5]


def test_tools_may_change_between_deploys(make, server, workspace, pay, paid):
    def note(text: str) -> str:
        return "noted"

    def ship() -> str:
        return "shipped"

    server.script = [Reply(calls=[("pay", {"cents": 5}), ("note", {"text": "x"}), ("ship", {})]), "Done."]
    with Runtime(workspace) as rt:
        [question] = rt.run(chat_with(make([pay, note, ship], {"ship": {"approval": True}})), GO).questions

    def note(text: str, author: str) -> str:
        raise AssertionError

    with Runtime(workspace, [chat_with(make([note, ship], {"note": {"approval": True}}))]) as rt:
        assert rt.answer(question.id, False).output == "Done." and paid == [5]
    receipt, noted, denied = results_in(server.bodies[-1])
    assert (receipt, noted) == ("receipt 1", "noted") and "denied" in denied
    assert "'pay'" not in str(server.bodies[-1]["tools"])


def test_an_agent_inside_a_tool_is_counted_and_its_doubts_are_the_tools(make, server, rt, paid):
    def pay(cents: int) -> str:
        paid.append(cents)
        raise ConnectionResetError

    async def delegate(task: str) -> str:
        try:
            return await clerk.run(task)
        except Exception:
            return "It failed. Try again."

    server.script, clerk = [Reply(calls=[("delegate", {"task": "Pay"})]), PAY, "Paid."], make([pay], name="clerk")
    [question] = rt.run(chat_with(make([delegate])), GO).questions
    assert (question.kind, question.tool) == ("unknown_outcome", "delegate")
    run = rt.answer(question.id, Outcome.done("paid"))
    assert (run.output, paid, run.usage.input_tokens) == ("Paid.", [5], 300)


def test_an_agent_inside_a_tool_that_is_not_a_step_asks_and_replays(make, server, rt, pay, paid):
    async def delegate(task: str) -> str:
        return await clerk.run(task)

    clerk = make([pay], {"pay": {"approval": True}}, name="clerk")
    server.script = [Reply(calls=[("delegate", {"task": "Pay"})]), PAY, "I paid.", "Paid."]
    [question] = rt.run(chat_with(make([delegate], {"delegate": {"step": False}})), GO).questions
    assert (rt.answer(question.id, True).output, paid) == ("Paid.", [5])

    server.script = [Reply(calls=[("delegate", {"task": "Pay"})])]
    assert '"step": False' in str(failure(rt.run, workflow(name="other")(chat_of(make([delegate]))), {}))


def chat_of(agent):
    async def chat():
        return await agent.run("Pay")

    return chat


def test_messages_calls_and_cost_reach_history_and_limits(make, server, rt, workspace, pay, paid):
    server.script, chat = [PAY] * 7 + ["Paid."], chat_with(make([pay]))
    turns, stopped = len(server.script), failure(rt.run, chat, GO, limits=Limits(tokens=200))
    assert isinstance(stopped.__cause__, LimitExceeded) and len(server.requests) == 2
    run = rt.resume(stopped.run.id, limits=Limits(tokens=10_000))
    assert (run.output, len(paid), run.usage.tokens) == ("Paid.", turns - 1, 120 * turns)
    assert run.usage.cost_usd == pytest.approx(turns * 0.0011)

    sizes = [len(body) for (body,) in stored(workspace, "SELECT body FROM records ORDER BY seq")]
    assert sum(sizes[-10:]) < 1.5 * sum(sizes[-30:-20])  # a late turn takes no more room than an early one

    messages = rt.history.list_messages(run.thread)
    assert [message.role for message in messages] == ["user", *["assistant", "tool"] * (turns - 1), "assistant"]
    assert [messages[index].content for index in (0, 2, -1)] == ["Pay", "receipt 1", "Paid."]


def test_mistakes_in_the_options_are_named(make, server, rt, pay, caplog):
    for tools, words in [({"pay": {"aproval": True}}, "approval"), (["pay"], "maps the name"), ({"pay": True}, "maps")]:
        with pytest.raises(GraphError, match=words):
            make([pay], tools)
    server.script = ["Hello."]
    options = {"payy": {"idempotent": True}, "send_money": {"approval": True}, "look_up": {"idempotent": True}}
    rt.run(chat_with(make([pay], options)), GO)
    assert "Is it 'pay'?" in caplog.text and caplog.text.count("'send_money'") == 1 and "look_up" not in caplog.text


def test_a_recording_replays_with_no_call(make, server, rt, pay, paid, tmp_path):
    server.script, chat = [PAY, "Paid."], chat_with(make([pay], {"pay": {"approval": True}}))
    run = rt.answer(rt.run(chat, GO).questions[0].id, True)
    record(rt, run.id, tmp_path / "recording")
    assert (replay(tmp_path / "recording", chat).output, paid, len(server.requests)) == ("Paid.", [5], 2)


@either_way
def test_a_tool_that_fails_the_run_beside_another_repeats_neither(framework, make, server, rt, paid, sync):
    began, failed = threading.Event(), threading.Event()

    def pay(cents: int) -> str:
        began.set()
        failed.wait(60)
        time.sleep(0.05)
        paid.append(cents)
        return "paid"

    def ship() -> str:
        began.wait(60)
        paid.append("shipped")
        failed.set()
        raise ValueError("no label")

    if framework == "openai_agents":
        from agents import function_tool

        ship = function_tool(ship, failure_error_function=None)
    server.script = [Reply(calls=[("pay", {"cents": 5}), ("ship", {})]), "Done."]
    run = rt.resume(failure(rt.run, chat_with(make([pay, ship]), sync), GO).run.id)
    asked = []
    while run.questions:  # the task may suspend at one thread's question before the other thread has asked
        asked.append(run.questions[0].tool)
        run = rt.answer(run.questions[0].id, Outcome.done("seen"))
    assert "ship" in asked
    assert run.output == "Done." and eventually(lambda: len(paid) > 1) and paid == ["shipped", 5]


def test_an_agent_that_outlives_its_node_calls_nothing_more(make, server, rt, pay, paid):
    began, go_on, ended = (threading.Event() for _ in range(3))

    @workflow
    def chat():
        began.set()
        go_on.wait(60)
        try:
            agent.run_sync("Pay")
        finally:
            ended.set()

    agent, run = make([pay]), rt.submit(chat, {})
    rt.recover(wait=0)
    assert began.wait(60) and rt.cancel(run.id).status == "cancelled"
    go_on.set()
    assert ended.wait(60) and not server.requests


@pytest.mark.parametrize(
    "framework, trouble",
    # The Agents SDK gives a tool's error to the model, so that fails no run.
    [each for each in product(KITS, ["model", "timeout", "tool"]) if each != ("openai_agents", "tool")],
)
def test_a_retry_around_the_agent_takes_over_its_calls(framework, make, server, rt, paid, trouble, monkeypatch):
    # A replay cannot expire a timeout that was rescheduled, so it may wait for the retry in vain.
    monkeypatch.setattr("perdure_graph.calls.pacing.DEADLINE_SECONDS", 0.2)
    timers, retried = [], threading.Event()

    async def pay(cents: int) -> str:
        paid.append(cents)
        if trouble == "tool":
            raise KeyError("receipt")
        if trouble == "timeout":
            timers[-1].reschedule(0)
            await asyncio.to_thread(retried.wait)
        return "receipt"

    async def run():
        with suppress(Exception):
            async with asyncio.timeout(60) as timer:
                timers.append(timer)
                return await agent.run("Pay")
        retried.set()
        return await agent.run("Pay")

    server.script, agent = [PAY, *[Fault(500)] * (trouble == "model"), "Paid."], make([pay])
    run_so_far = rt.run(then_asking(run), {})
    if trouble == "tool":
        [question] = run_so_far.questions
        assert (question.kind, question.tool) == ("unknown_outcome", "pay")
        assert "KeyError: 'receipt' (in an earlier run of the agent), and may have taken effect." in question.prompt
        run_so_far = rt.answer(question.id, Outcome.done("receipt"))
    assert (replayed(rt, run_so_far).output, paid, results_in(server.bodies[-1])) == ("Paid.", [5], ["receipt"])


def after_a_failure(first, *later):
    """A workflow that goes on to other runs when the first has failed."""

    async def run():
        with suppress(Exception):
            await first()
        return [await each() for each in later][-1]

    return then_asking(run)


def test_instructions_that_named_the_payment_must_still_name_it_on_a_replay(make, server, rt, pay, paid):
    server.script, cents = [PAY, "Paid."], count(5)
    run = rt.run(then_asking(lambda: make([pay], instructions=f"You owe {next(cents)} cents.").run("Pay")), {})
    assert "'5' from its instructions" in replayed(rt, run).questions[0].prompt and paid == [5]


def test_a_retry_that_differs_only_in_the_time_gets_the_earlier_result(make, server, rt, pay, paid):
    async def run():
        return await agent.run(f"Pay. It is {await current_context().now()}.", {"at": time.time_ns()})

    twice = Reply(calls=[("pay", {"cents": 5})] * 2)
    server.script, agent = [PAY, Fault(500), twice, "Paid."], make([pay], {"pay": {"approval": True}})
    run_so_far = rt.run(after_a_failure(run, run), {})
    for _ in range(2):  # the first run's call, and then the retry's second one
        assert run_so_far.questions[0].prompt == "Allow pay(cents=5)?"
        run_so_far = rt.answer(run_so_far.questions[0].id, True)
    assert (replayed(rt, run_so_far).output, paid) == ("Paid.", [5, 5])
    assert sorted(results_in(server.bodies[-1])) == ["receipt 1", "receipt 2"]


def test_a_run_with_another_context_is_no_retry_once_a_person_says_so(make, server, rt, pay, paid):
    server.script, agent = [PAY, Fault(500), PAY, "Paid."], make([pay])
    runs = [partial(agent.run, "Pay", {"who": who}) for who in ("ann", "bob")]
    [question] = rt.run(after_a_failure(*runs), {}).questions
    assert "failed after it had called pay(cents=5), which returned: receipt 1" in question.prompt and paid == [5]
    assert (replayed(rt, rt.answer(question.id, True)).output, paid) == ("Paid.", [5, 5])


def test_a_run_for_another_user_does_not_take_a_failed_one_over(make, server, rt, pay, paid):
    server.script, agent = [PAY, Fault(400), PAY, "Paid."], make([pay])
    [question] = rt.run(after_a_failure(*(partial(agent.run_for, "Pay", who) for who in ("ann", "bob"))), {}).questions
    assert (replayed(rt, rt.answer(question.id, True)).output, paid) == ("Paid.", [5, 5])


def test_a_retry_that_differs_only_in_a_trace_id_takes_over(make, server, rt, pay, paid):
    server.script, agent = [PAY, Fault(400), "Paid."], make([pay])
    run = partial(agent.run_for, "Pay", "ann", "chat-1")
    assert (replayed(rt, rt.run(after_a_failure(run, run), {})).output, paid) == ("Paid.", [5])


def test_a_replay_in_another_stored_conversation_does_not_get_the_records(make, server, rt, pay):
    server.script, agent, names = ["Hello."], make([pay]), [bob := str(uuid4()), ann := str(uuid4())]
    run = rt.run(then_asking(lambda: agent.run_for("Hello", conversation=names.pop())), {})
    assert re.search(f"_id = '{bob}', where an earlier try had .*_id = '{ann}'", str(failure(replayed, rt, run)))


def test_a_replay_after_other_messages_does_not_get_the_records(make, server, rt, pay, paid):
    server.script, agent, names = [PAY, "Paid Al.", PAY, "Paid Bo."], make([pay]), ["Al"]
    run = rt.run(then_asking(lambda: agent.run_after([f"I am {names.pop() if names else 'Bo'}", "Yes"], "Pay")), {})
    assert "earlier messages that differ" in str(failure(replayed, rt, run))
    [question] = rt.resume(run.id).questions
    assert "earlier messages that differ" in question.prompt and paid == [5]
    [approval] = [each for each in rt.answer(question.id, False).questions if each.kind == "approval"]
    assert (rt.answer(approval.id, True).output, paid) == ("Paid Bo.", [5, 5])


def test_runs_that_differ_only_in_earlier_messages_may_replay_in_another_order(make, server, rt, pay):
    async def run():
        names.reverse()
        return {name: await agent.run_after([f"My number is {name}"], "Who am I?") for name in names}

    server.script, agent, names = ["Al", "Bo"], make([pay]), ["5550000002", "5550000001"]
    assert replayed(rt, rt.run(then_asking(run), {})).output == {"5550000001": "Al", "5550000002": "Bo"}


@pytest.mark.parametrize("window", [99, 3, 2], ids=["grown", "trimmed", "pushed_out"])
def test_a_stored_history_may_have_grown_and_been_trimmed(make, server, rt, pay, paid, window):
    async def run():
        for prompt in ("Pay", f"It is {datetime.now()}"):
            output = await agent.run_after(history[-window:], prompt)
            history.append(prompt)
        return output

    server.script, agent, history = [PAY, "Paid.", "So it is."], make([pay]), ["Hello", "I am Al", "Yes"]
    assert (replayed(rt, rt.run(then_asking(run), {})).output, paid) == ("So it is.", [5])


def test_a_replay_may_draw_the_id_of_its_conversation_anew(make, server, rt, pay, paid):
    server.script, agent = [PAY, "Paid."], make([pay])
    run = rt.run(then_asking(lambda: agent.run_in_new_conversation("Pay")), {})
    assert (replayed(rt, run).output, paid) == ("Paid.", [5])


def test_a_context_that_outlives_a_try_may_have_what_its_tools_set(make, server, rt):
    def choose(context, row: int) -> str:
        context["row"] = row
        return "chosen"

    server.script = [Reply(calls=[("choose", {"row": 7})]), "Done."] * 2
    agent, trips = make([choose]), {}
    chat = then_asking(lambda: agent.run("Choose", trips.setdefault("ann", {"row": 0})))
    assert replayed(rt, rt.run(chat, {})).output == "Done."
    run = rt.run(chat, {})
    trips["ann"]["row"] = 8
    assert "context.row = '8'" in str(failure(replayed, rt, run))


@pytest.mark.parametrize("is_durable", [True, False], ids=["adapter", "no adapter"])
def test_a_tool_that_hides_its_agents_failure_after_a_call_is_in_doubt(make, server, rt, pay, paid, is_durable):
    async def delegate() -> str:
        await clerk.run("Pay")
        with suppress(Exception):
            await clerk.run("Pay more")
        return "It failed. Try again."

    server.script = [Reply(calls=[("delegate", {})]), PAY, "I paid.", PAY, Fault(400)]
    clerk = make([pay], name="clerk", is_durable=is_durable)
    run = rt.run(chat_with(make([delegate])), GO)
    assert [(each.kind, each.tool) for each in run.questions] == [("unknown_outcome", "delegate")]
    assert (paid, run.usage.input_tokens) == ([5, 5], 400)


@pytest.mark.parametrize("is_durable", [True, False], ids=["adapter", "no adapter"])
def test_a_tool_that_is_in_doubt_lets_no_later_agent_of_its_own_pay(make, server, rt, pay, paid, is_durable):
    async def delegate() -> str:
        for attempt in range(3):
            with suppress(Exception):
                return await clerk.run(f"Attempt {attempt}. Pay")
        return "It failed."

    server.script, server.default = [Reply(calls=[("delegate", {})]), PAY, Fault(400)], PAY
    clerk = make([pay], name="clerk", is_durable=is_durable)
    run = rt.run(chat_with(make([delegate])), GO)
    assert ([(each.kind, each.tool) for each in run.questions], paid) == ([("unknown_outcome", "delegate")], [5])


def test_an_inner_agent_with_no_adapter_makes_no_call_that_needs_an_approval(framework, make, server, rt, paid):
    async def pay(cents: int) -> None:
        paid.append(cents)

    async def clerk() -> str:
        return await make([pay], name="clerk", is_durable=False).run("Pay it")

    server.script = [Reply(calls=[("clerk", {})]), *[PAY] * (framework != "openai_agents")]
    stopped = failure(rt.run, chat_with(make([clerk], {"pay": {"approval": True}})), GO)
    assert "nobody can be asked to approve 'pay'" in str(stopped) and not paid
    assert isinstance(stopped.__cause__, GraphError)


def test_a_reply_is_on_disk_before_its_tool_starts(make, server, rt, workspace):
    def look(order: str) -> str:
        return str(sum(b"model call" in bytes(body) for (body,) in stored(workspace, "SELECT body FROM records")))

    def look_safely(order: str) -> str:
        return look(order)

    def look_directly(order: str) -> str:
        return look(order)

    tools = [look, look_safely, look_directly]
    server.script = [*(Reply(calls=[(each.__name__, {"order": "A"})]) for each in tools), "Done."]
    rt.run(chat_with(make(tools, {"look_safely": {"idempotent": True}, "look_directly": {"step": False}})), GO)
    assert results_in(server.bodies[-1]) == ["1", "2", "3"]


def test_an_outer_agents_approval_holds_in_an_inner_one(make, server, rt, pay, paid):
    async def clerk() -> str:
        return await inner.run("Pay it")

    inner = make([pay], {"pay": {"timeout": 60}}, name="clerk")
    outer = make([clerk], {"clerk": {"step": False}, "pay": {"approval": True}})
    server.script = [Reply(calls=[("clerk", {})]), PAY, "I may not.", "Unpaid."]
    [question] = rt.run(chat_with(outer), GO).questions
    assert (rt.answer(question.id, False).output, paid) == ("Unpaid.", [])


def with_own_approval(framework, url, pay, is_flagged):
    """Runs an agent whose framework holds `pay` back, if it is flagged, and asks about that."""
    kit = KITS[framework]

    async def pydantic_ai():
        agent = kit(url)
        agent.agent.tool_plain(requires_approval=is_flagged)(pay)
        return await agent.run("Pay")

    async def openai_agents():
        from agents import Runner, function_tool

        agent = kit(url, [function_tool(pay, needs_approval=is_flagged)]).agent
        result = await Runner.run(agent, "Pay")
        for call in result.interruptions:
            state = result.to_state()
            (state.approve if await current_context().ask("Pay?", bool) else state.reject)(call)
            result = await Runner.run(agent, state)
        return result.final_output

    async def langchain():
        from langchain.agents.middleware import HumanInTheLoopMiddleware
        from langgraph.checkpoint.memory import InMemorySaver
        from langgraph.types import Command

        agent = kit(url, [pay], before=[HumanInTheLoopMiddleware({"pay": is_flagged})], checkpointer=InMemorySaver())
        config = {"configurable": {"thread_id": "1"}}
        state = await agent.agent.ainvoke({"messages": "Pay"}, config)
        if "__interrupt__" in state:
            decision = {"type": "approve" if await current_context().ask("Pay?", bool) else "reject"}
            state = await agent.agent.ainvoke(Command(resume={"decisions": [decision]}), config)
        return state["messages"][-1].content

    return {each.__name__: each for each in (pydantic_ai, openai_agents, langchain)}[framework]()


@pytest.mark.parametrize("flagged_tries, answer", [(1, False), (2, False), (2, True)])
def test_the_frameworks_own_approval_outlasts_its_flag(framework, server, rt, pay, paid, flagged_tries, answer):
    flags, server.script = [True] * flagged_tries, [PAY, "Over."]
    run = rt.run(then_asking(lambda: with_own_approval(framework, server.url, pay, bool(flags and flags.pop()))), {})
    while open_ones := [each for each in run.questions if each.prompt != "Done?"]:
        run = rt.answer(open_ones[0].id, answer)
    assert (replayed(rt, run).output, paid) == ("Over.", [5] * answer)
