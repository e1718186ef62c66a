"""Scenario 31: messages for an agent that is at work, with `on_busy="steer"` or through its inbox."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from perdure import Agent, Context, Deny, InvalidInput, Limits, Outcome, OutcomeUnknown, Runtime, tool
from perdure.testing import Clock, ScriptedModel, call, record, replay
from tests.harness.agents.support import assert_valid, sent_tools
from tests.support import chain, failure, says

done = []


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@pytest.fixture
def other(workspace):
    with Runtime(workspace) as runtime:
        yield runtime


def delete(path: str) -> str:
    done.append(f"deleted {path}")
    return "gone"


@tool(approval=True)
def refund(cents: int = 90) -> str:
    done.append(f"refunded {cents}")
    return "receipt 7"


def agent_of(*replies, **options):
    model = ScriptedModel(list(replies))
    return Agent("clerk", model, tools=[delete, refund, *options.pop("tools", ())], **options), model


def told(model):
    """What the user had said by the last request. Every request must be one that providers take."""
    for request in model.requests:
        assert_valid(request.messages)
    return [message.content for message in model.requests[-1].messages if message.role == "user"]


def while_thinking(send, reply):
    async def think(request):
        await asyncio.to_thread(send)
        return reply

    return think


def test_on_an_idle_thread_it_is_an_ordinary_run(rt):
    agent, _ = agent_of("One", "Two", "Three")
    assert rt.run(agent, "Hi", thread="t", on_busy="steer").output == "One"
    assert rt.wait(rt.submit(agent, "Hi", thread="t", on_busy="steer").id).output == "Two"
    assert list(rt.stream(agent, "Hi", thread="t", on_busy="steer"))[-1].status == "completed"


@pytest.mark.parametrize("reply", [call(delete, path="billing"), "All done."], ids=["call", "answer"])
def test_a_correction_sent_while_the_model_thinks_is_read_before_a_tool_or_the_end(rt, other, reply):
    steered = []

    def send():
        steered.append(other.submit(agent, "Not billing!", thread="t", on_busy="steer"))

    agent, model = agent_of(while_thinking(send, reply), "Understood.")
    run = rt.run(agent, "Tidy up", thread="t")
    assert (run.output, done, told(model)) == ("Understood.", [], ["Tidy up", "Not billing!"])
    assert [run.id] == [each.id for each in steered] == [each.id for each in rt.runs()]


def test_a_correction_is_read_even_if_its_mail_has_not_been_seen(rt, other, monkeypatch):
    monkeypatch.setattr("perdure.runtime.steering._SECONDS_FOR_OWNER", 0)

    def blocks_the_loop(request):
        other.submit(agent, "Not billing!", thread="t", on_busy="steer")
        return call(delete, path="billing")

    agent, _ = agent_of(blocks_the_loop, "Understood.")
    assert (rt.run(agent, "Tidy up", thread="t").output, done) == ("Understood.", [])


@pytest.mark.parametrize(("decision", "result"), [(True, "receipt 7"), (Deny("too much"), "too much")])
def test_the_agent_replies_while_an_approval_stays_open(workspace, decision, result):
    agent, model = agent_of(call(refund, cents=90), "Still waiting.", "Not yet.", "It is settled.")
    with Runtime(workspace) as rt:
        first = rt.run(agent, "Refund me", thread="t")
        second = rt.run(agent, "Any news?", thread="t", on_busy="steer")
        assert (second.id, second.status, second.questions) == (first.id, "waiting", first.questions)
        assert second.state.messages[-1].content == "Still waiting."
        events = list(rt.stream(agent, "And now?", thread="t", on_busy="steer"))
        assert [e.node for e in events if e.kind == "task" and e.status == "completed"] == ["inbox", "model"]
        rt.prune(keep_last=1)
    with Runtime(workspace, [agent]) as rt:
        assert (rt.verify(), rt.check(replay=True)) == ([], [])
        assert rt.answer(first.questions[0].id, decision).output == "It is settled."
    *asked, late = told(model)
    assert (asked, result in late) == (["Refund me", "Any news?", "And now?"], True)
    assert done == ["refunded 90"] * bool(decision)


def test_the_model_cannot_repeat_a_call_that_is_still_waiting_however_it_writes_it(rt):
    again = [call(refund, cents=90), call(refund, cents="90"), call(refund)]
    agent, _ = agent_of(call(refund, cents=90), again, "Still waiting.")
    first = rt.run(agent, "Refund me", thread="t")
    assert rt.run(agent, "Any news?", thread="t", on_busy="steer").questions == first.questions


def withdraws(request):
    return call("withdraw_call", handle=request.messages[2].content.split()[-1])


@pytest.mark.parametrize("approved", [None, "with no worker", "while it thinks"])
def test_a_call_that_has_not_begun_can_be_withdrawn_even_once_it_is_approved(rt, other, approved, tmp_path):
    async def think(request):
        if approved == "while it thinks":
            await asyncio.to_thread(other.answer, question.id, True)
        return [withdraws(request), call(delete, path="draft")]

    agent, model = agent_of(call(refund), think, "Withdrawn.")
    [question] = rt.run(agent, "Refund me", thread="t").questions
    run = rt.submit(agent, "STOP", thread="t", on_busy="steer")
    if approved == "with no worker":
        other.answer(question.id, True)
    run = rt.resume(run.id)
    assert (run.output, done, rt.questions(), told(model)) == (
        "Withdrawn.",
        ["deleted draft"],
        [],
        ["Refund me", "STOP"],
    )
    assert ["withdraw_call" in sent_tools(request) for request in model.requests] == [False, True, False]
    if approved == "with no worker":
        assert replay(record(rt, run.id, tmp_path / "run.json"), agent).output == "Withdrawn."


@pytest.mark.parametrize("stops", [False, True])
def test_a_sub_agents_approved_call_is_held_for_the_models_turn(rt, other, stops):
    def think(request):
        done.append("read")
        return withdraws(request) if stops else "Soon."

    helper = Agent("helper", ScriptedModel([call(refund), "Paid."]), tools=[refund])
    agent, _ = agent_of(call(helper, task="Refund"), think, "Done.", "Done.", tools=[helper])
    run = rt.run(agent, "Refund me", thread="t")
    rt.submit(agent, "Well?", thread="t", on_busy="steer")
    other.answer(run.questions[0].id, True)
    assert (rt.resume(run.id).output, done) == ("Done.", ["read"] + ["refunded 90"] * (not stops))


def test_a_call_that_has_begun_is_not_withdrawn(rt):
    @tool(approval=True)
    def pay() -> str:
        raise OutcomeUnknown("The line went dead")

    agent, model = agent_of(call(pay), "Soon.", withdraws, "Too late.", tools=[pay])
    run = rt.run(agent, "Pay", thread="t")
    rt.run(agent, "Any news?", thread="t", on_busy="steer")
    doubts = rt.answer(run.questions[0].id, True).questions
    assert rt.run(agent, "STOP", thread="t", on_busy="steer").questions == doubts
    assert "cannot be withdrawn" in model.requests[-1].messages[-1].content


@pytest.mark.parametrize("on_busy", ["steer", "queue"])
def test_an_approval_given_during_an_outage_is_acted_on_or_told(rt, on_busy):
    replies = iter([call(refund), ConnectionError("outage"), "Hello.", "Refunded."])
    agent = Agent("clerk", model := ScriptedModel(lambda request: next(replies)), tools=[refund])
    run = rt.run(agent, "Refund me", thread="t")
    failure(rt.run, agent, "Any news?", thread="t", on_busy="steer")
    rt.answer(run.questions[0].id, True)
    last = rt.wait(rt.submit(agent, "Hello?", thread="t", on_busy=on_busy).id)
    if on_busy == "steer":
        assert (last.id, last.output, done, rt.verify()) == (run.id, "Refunded.", ["refunded 90"], [])
    else:
        assert ("did not run. It had been approved" in told(model)[2], done) == (True, [])


def note(ctx: Context) -> str:
    done.append((ctx.context["user"], ctx.deps))
    return "ok"


@pytest.fixture
def per_user(workspace):
    with Runtime(workspace, deps_for=lambda run: f"token of {run.context['user']}") as runtime:
        yield runtime


ADA, BOB = {"user": "ada", "language": "en"}, {"user": "bob"}


@pytest.mark.parametrize("context", [None, dict(reversed(ADA.items()))])
def test_a_message_with_the_runs_context_or_none_joins_it_and_tightens_its_limits(per_user, context, tmp_path):
    agent, _ = agent_of(call(refund), call(note), "Noted.", "Done.", tools=[note])
    run = per_user.run(agent, "One", thread="t", context=ADA, limits=Limits(steps=50))
    limits = Limits(steps=99, tokens=9999)
    assert per_user.run(agent, "Two", thread="t", on_busy="steer", context=context, limits=limits).id == run.id
    run = per_user.answer(run.questions[0].id, True)
    assert (done, run.limits) == ([("ada", "token of ada"), "refunded 90"], Limits(steps=50, tokens=9999))


def test_a_message_with_another_context_has_a_run_of_its_own(per_user, other):
    def bob_writes():
        sent.extend(other.submit(agent, text, thread="t", on_busy="steer", context=BOB) for text in ("Mine", "Too"))

    agent, model = agent_of(while_thinking(bob_writes, call(note)), "Done.", call(note), "Done.", tools=[note])
    sent = []
    first = per_user.run(agent, "One", thread="t", context=ADA)
    assert (told(model), sent[0].id == sent[1].id != first.id) == (["One"], True)
    per_user.wait(sent[0].id)
    assert (told(model), done) == (["One", "Mine", "Too"], [("ada", "token of ada"), ("bob", "token of bob")])


def test_an_unread_message_waits_for_a_run_with_its_context(rt):
    agent, model = agent_of("For Bob.", "For Ada.")
    first = rt.submit(agent, "One", thread="t", context=ADA)
    rt.cancel(rt.submit(agent, "Pay my bill", thread="t", on_busy="steer", context=ADA).id)
    assert rt.get(first.id).status == "cancelled"
    rt.run(agent, "Hi", thread="t", context=BOB)
    assert told(model) == ["Hi"]
    rt.run(agent, "Well?", thread="t", context=ADA)
    assert told(model) == ["Hi", "Pay my bill", "Well?"]


def test_a_message_goes_ahead_of_a_delayed_run(workspace):
    agent, model = agent_of("A", "B", "C", "D")
    with Runtime(workspace, [agent], clock=(clock := Clock())) as rt:
        for text, at in (("Follow up", timedelta(days=1)), ("After that", None)):
            rt.submit(agent, text, thread="t", at=at, labels={"user": "ada"})
        assert rt.run(agent, "Now", thread="t", on_busy="steer").output == "A"
        keyed = {rt.submit(agent, "Again", thread="t", on_busy="steer", key="k").id for _ in range(2)}
        assert [run.id for run in rt.recover()] == list(keyed)
        clock.advance(86_401)
        rt.recover()
        assert told(model) == ["Now", "Again", "Follow up", "After that"]
        assert (len(rt.runs(labels={"user": "ada"})), rt.verify()) == (4, [])


def test_the_model_does_not_go_on_past_a_call_that_may_have_taken_effect(rt):
    def pay() -> str:
        raise OutcomeUnknown("The line went dead")

    agent, model = agent_of(call(pay), "Paid.", tools=[pay])
    first = rt.run(agent, "Pay", thread="t")
    assert (rt.run(agent, "Any news?", thread="t", on_busy="steer").questions, len(model.requests)) == (
        first.questions,
        1,
    )
    assert (rt.answer(first.questions[0].id, Outcome.done("ok")).output, told(model)) == ("Paid.", ["Pay", "Any news?"])


def test_the_next_run_hears_what_became_of_a_waiting_call_and_an_unread_message(rt):
    agent, model = agent_of(call(refund, cents=90), "Still waiting.", "Hello again.")
    run = rt.run(agent, "Refund me", thread="t")
    rt.run(agent, "Any news?", thread="t", on_busy="steer")
    rt.submit(agent, "Unread", thread="t", on_busy="steer")
    rt.cancel(run.id)
    rt.run(agent, "New", thread="t")
    _, _, late, *rest = told(model)
    assert (late.startswith("(The call refund("), rest, done) == (True, ["Unread", "New"], [])


def test_a_key_delivers_once_even_after_the_run_has_ended(rt):
    agent, model = agent_of("Done.")
    run = rt.submit(agent, "Task", thread="t")
    for _ in range(2):
        assert rt.submit(agent, "More", thread="t", on_busy="steer", key="m1").id == run.id
        rt.wait(run.id)
    assert rt.submit(agent, "More", thread="t", key="m1").id == run.id
    assert (told(model), len(rt.runs())) == (["Task", "More"], 1)
    with pytest.raises(InvalidInput, match="other input"):
        rt.submit(agent, "Else", thread="t", on_busy="steer", key="m1")


def test_each_of_many_racing_messages_is_read_once_by_the_run_that_is_returned(rt, other):
    agent = Agent("clerk", ScriptedModel(lambda request: "Noted."))

    def say(number):
        run = (rt, other)[number % 2].run(agent, str(number), thread="t", on_busy="steer")
        return [message.content for message in run.state.messages].count(str(number))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(say, range(12))) == [1] * 12
    assert sum(message.role == "user" for message in rt.runs(limit=1)[0].state.messages) == 12


def test_a_sub_agent_does_not_take_its_parents_message(rt, other):
    def send():
        other.submit(agent, "Hurry", thread="t", on_busy="steer")

    helper_model = ScriptedModel([while_thinking(send, "Found.")])
    agent, model = agent_of(call("helper", task="Look"), "Done.", tools=[Agent("helper", helper_model)])
    rt.run(agent, "Task", thread="t")
    assert (told(helper_model), told(model)) == (["Look"], ["Task", "Hurry"])


def test_a_message_that_cannot_be_delivered_is_refused(rt):
    agent, _ = agent_of(call(refund, cents=90), inbox="note")
    rt.run(agent, "Refund me", thread="t", labels={"user": "a"})
    for send, complaint in [
        (lambda: rt.run(agent, "", thread="t", on_busy="steer"), "empty"),
        (lambda: rt.submit(agent, "Hi", thread="t", on_busy="steer", labels={"user": "b"}), "labels"),
        (lambda: rt.submit(Agent("b", ScriptedModel([])), "Hi", thread="t", on_busy="steer"), "belongs to"),
        (lambda: rt.run(chain(says("x")), {}, on_busy="steer"), "for an agent"),
        (lambda: rt.signal("t", "note", {"text": "Do not pay"}), "no 'text'"),
    ]:
        with pytest.raises(InvalidInput, match=complaint):
            send()


def test_notes_and_waiting_calls_outlast_trimming_and_a_note_that_is_no_message_is_read_as_text(rt):
    def read(page: int) -> str:
        return "x" * 2000

    reads = [call(read, page=n) for n in range(4)]
    agent, model = agent_of(call(refund), *reads, "Soon.", tools=[read], inbox="note", context_tokens=2000)
    rt.signal("t", "note", {"text": "Spare billing"})
    rt.run(agent, "Refactor", thread="t")
    rt.run(agent, "Go on", thread="t", on_busy="steer")
    reminder, *others = told(model)
    assert ("- refund({})" in reminder, others) == (True, ["Refactor", '{"text": "Spare billing"}', "Go on"])


def test_an_empty_inbox_adds_no_record(rt):
    def events_with(inbox):
        agent, _ = agent_of(call(delete, path="a"), "Done.", inbox=inbox)
        return rt._async._backend.run(rt.run(agent, "Tidy up").id).head

    assert events_with("note") == events_with(None)


def test_the_model_does_not_have_a_sub_agents_work_done_again_while_it_is_in_doubt(rt):
    @tool(approval=lambda cents: cents > 50)
    def pay(cents: int) -> str:
        raise OutcomeUnknown("The line went dead")

    def team(cents, *replies):
        helper = Agent("helper", ScriptedModel([call(pay, cents=cents), "Paid."]), tools=[pay])
        return agent_of(call("helper", task="Pay"), *replies, tools=[helper])

    agent, model = team(10)
    run = rt.run(agent, "Pay", thread="a")
    assert (rt.run(agent, "Any news?", thread="a", on_busy="steer").questions, len(model.requests)) == (
        run.questions,
        1,
    )
    rt.cancel(run.id)

    agent, model = team(90, "Not yet.", call("helper", task="Pay, I said"), "Still not.")
    run = rt.run(agent, "Pay", thread="b")
    rt.run(agent, "Any news?", thread="b", on_busy="steer")
    [doubt] = rt.answer(run.questions[0].id, True).questions
    assert rt.run(agent, "Try again", thread="b", on_busy="steer").questions == [doubt]
    assert "was not made" in model.requests[-1].messages[-1].content


def test_a_call_that_a_stopped_sub_agent_was_waiting_for_is_not_listed_as_made(rt):
    helper, _ = agent_of(call(refund, cents=90), "Still waiting.")
    script = [call("clerk", task="Refund"), "Started.", lambda request: request.messages[-1].content]
    agent = Agent("lead", ScriptedModel(script), tools=[helper.as_tool(background=True)])
    task = rt.wait(rt.run(agent, "Go", thread="t").state.messages[2].content)
    rt.run(helper, "Any news?", thread=task.thread, on_busy="steer")
    rt.cancel(task.id)
    assert rt.run(agent, "Well?", thread="t").output.endswith("It made no tool calls.")
