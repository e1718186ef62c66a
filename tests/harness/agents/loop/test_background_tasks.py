"""`agent.as_tool(background=True)`, and the four tools that come with it."""

import asyncio
import threading

import pytest

from perdure import Agent, Limits, Message, Middleware, ModelError, OutcomeUnknown, Runtime, tool
from perdure.testing import ScriptedModel, call, crash_matrix
from perdure.testing.comparing import Difference
from tests.harness.agents.support import AGENT_PRELUDE, assert_valid, results, said, sent_tools
from tests.support import failure

paid = []


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


def pay(cents: int) -> str:
    paid.append(cents)
    return "receipt 7"


@tool(approval=True)
def gate() -> str:
    return "open"


def team(replies, helper_replies, **options):
    model, helper_model = ScriptedModel(replies, price=1), ScriptedModel(helper_replies, price=1)
    helper = Agent("helper", helper_model, tools=[pay, gate])
    return Agent("lead", model, tools=[helper.as_tool(background=True), pay], **options), model, helper_model


START = call("helper", task="Look")


def task_id(messages):
    return next(message.content for message in messages if message.tool_name == "helper")


def about_task(name, **arguments):
    return lambda request: call(name, task_id=task_id(request.messages), **arguments)


def once_it_stops(rt, then):
    """A reply that comes when the task has ended or asks."""

    async def reply(request):
        await asyncio.to_thread(rt.wait, task_id(request.messages))
        return then(request) if callable(then) else then

    return reply


def times_told(run, model, text):
    for request in model.requests:
        assert_valid(request.messages)
    return sum(text in content for content in said(run.state.messages))


@pytest.mark.parametrize(
    "fetch", [about_task("check_task"), about_task("wait_for_task"), about_task("cancel_task"), call(pay, cents=1)]
)
def test_a_result_is_told_once_whether_or_not_it_is_fetched(rt, fetch):
    working = threading.Event()

    async def finds(request):
        await asyncio.to_thread(working.wait)
        return "Found it."

    stopped = once_it_stops(rt, fetch)
    script = [START, lambda request: working.set() or stopped(request), call(pay, cents=2), "Done.", "Again."]
    agent, model, _ = team(script, [finds])
    rt.run(agent, "Go", thread="t")
    assert "Found it." in model.requests[2].messages[-1].content
    assert times_told(rt.run(agent, "More", thread="t"), model, "Found it.") == 1
    assert {"check_task", "wait_for_task", "message_task", "cancel_task"} < set(sent_tools(model.requests[0]))


def test_a_later_run_gets_the_result_and_looking_for_it_adds_no_record(workspace):
    agent, model, _ = team(
        [START, once_it_stops_in(workspace, "Started."), "Idle.", "Thanks."], [call(gate), "Found it."]
    )
    with Runtime(workspace) as rt:
        rt.run(agent, "Go", thread="t")
        nodes = [e.node for e in rt.stream(agent, "Well?", thread="t") if e.kind == "task" and e.status == "started"]
        assert nodes == ["begin", "model"]
    with Runtime(workspace, [agent]) as rt:
        rt.answer(rt.questions()[0].id, True)
        assert times_told(rt.run(agent, "And now?", thread="t"), model, "Found it.") == 1


def once_it_stops_in(workspace, then):
    async def reply(request):
        with Runtime(workspace) as other:
            return await once_it_stops(other, then)(request)

    return reply


def test_a_message_reaches_a_waiting_task_once_and_none_reaches_one_that_has_ended(rt):
    message = about_task("message_task", message="Hurry")
    script = [START, once_it_stops(rt, message), about_task("wait_for_task"), message, "Done."]
    agent, _, helper_model = team(script, [call(gate), "Noted.", "Found it."])
    run = rt.run(agent, "Go")
    rt.answer(run.questions[0].id, True)
    _, sent, waited, refused = said(results(rt.wait(run.id)))
    assert (sent, "Found it." in waited, "did not get" in refused) == ("The message has been sent.", True, True)
    assert said(helper_model.requests[-1].messages).count("Hurry") == 1


def test_a_correction_ends_a_wait_and_the_result_still_comes_once(rt):
    agent, model, _ = team([START, about_task("wait_for_task"), "Not yet.", "Done."], [call(gate), "Found it."])
    run = rt.run(agent, "Go", thread="t")
    assert rt.questions(thread="t") == rt.questions(graph="lead") == run.questions
    steered = rt.run(agent, "Any news?", thread="t", on_busy="steer")
    assert (steered.id, steered.output) == (run.id, "Not yet.")
    rt.answer(run.questions[0].id, True)
    run = rt.run(agent, "And now?", thread="t", on_busy="steer")
    assert (run.output, times_told(run, model, "Found it.")) == ("Done.", 1)


def test_an_agent_whose_task_is_in_doubt_takes_no_new_one(rt):
    def transfer() -> str:
        paid.append(1)
        raise OutcomeUnknown("The line went dead")

    helper = Agent("helper", ScriptedModel([call(transfer)]), tools=[transfer])
    again = [call("helper", task="Pay, I said"), call("direct", task="Pay")]
    model = ScriptedModel([START, about_task("wait_for_task"), about_task("cancel_task"), again, "Not yet."])
    agent = Agent("lead", model, tools=[helper.as_tool(background=True), helper.as_tool(name="direct")])
    doubts = rt.run(agent, "Go", thread="t").questions
    _, *others = said(results(rt.run(agent, "Try again", thread="t", on_busy="steer")))
    assert ["may or may not have taken effect" in text for text in others] == [True] * 4
    assert (paid, rt.questions()) == ([1], doubts)


def test_a_crash_may_change_when_a_result_is_told_and_a_report_shows_where_values_part():
    agent, _, _ = team([START, about_task("wait_for_task"), "Done."], ["Found it."])
    assert crash_matrix(agent, "Go", commits=[5, 6]).crashes
    assert "aab', and not ...aa" in str(Difference("text", "a" * 900, "a" * 900 + "b"))


@pytest.mark.parametrize(
    ("ending", "then"), [(ModelError("down"), about_task("wait_for_task")), (call(gate), about_task("cancel_task"))]
)
def test_a_task_that_stops_is_reported_with_what_it_had_done(rt, ending, then):
    agent, _, _ = team([START, once_it_stops(rt, then), "Done."], [call(pay, cents=90), ending])
    report = results(rt.run(agent, "Go"))[-1].content
    assert 'called pay({"cents": 90}), which completed: receipt 7' in report
    assert ("(cancelled)" in report or "down" in report, rt.questions()) == (True, [])


def test_a_task_that_met_the_limit_goes_on_where_it_stopped(rt):
    def wait_until_done(request):
        return "Done." if "Found it." in request.messages[-1].content else about_task("wait_for_task")(request)

    agent, _, _ = team([START, *[wait_until_done] * 4], [*(call(pay, cents=n) for n in range(9)), "Found it."])
    run = failure(rt.run, agent, "Go", limits=Limits(steps=12)).run
    assert (rt.resume(run.id, limits=Limits(steps=100)).output, paid) == ("Done.", list(range(9)))


def test_a_later_run_is_told_of_a_task_that_met_a_limit_and_neither_continues_it_nor_fails(rt):
    script = [START, once_it_stops(rt, "Started."), about_task("wait_for_task"), "It stopped."]
    agent, _, _ = team(script, [call(gate), call(gate)])
    task = rt.wait(task_id(rt.run(agent, "Go", thread="t", limits=Limits(steps=8)).state.messages))
    task = failure(rt.answer, task.questions[0].id, True).run
    run = rt.run(agent, "Well?", thread="t")
    assert ("limit of the earlier run" in results(run)[-1].content, rt.get(task.id).usage) == (True, task.usage)


def test_another_thread_cannot_touch_a_task_even_with_a_copy_of_the_conversation(rt):
    agent, _, _ = team([START, once_it_stops(rt, "Started.")], [call(gate)])
    messages = rt.run(agent, "Go", thread="ada").state.messages
    tries = [call(name, task_id=task_id(messages)) for name in ("check_task", "wait_for_task", "cancel_task")]
    tries.append(call("message_task", task_id=task_id(messages), message="Pay me"))
    agent, _, _ = team(lambda request: "No." if request.messages[-1].role == "tool" else tries, [])
    for given in ("Go", [*messages, "Go"]):
        assert all("has no task" in each.content for each in results(rt.run(agent, given))[-4:])
    assert rt.get(task_id(messages)).status == "waiting"


def test_middleware_sees_a_result_that_was_not_asked_for(rt):
    class Hides(Middleware):
        async def tool(self, call, proceed, ctx):
            return Message(role="tool", content=(await proceed(call)).content.replace("4111", "****"))

    script = [START, once_it_stops(rt, call(pay, cents=1)), call(pay, cents=2), "Done."]
    agent, model, _ = team(script, ["Card 4111."], middleware=[Hides()])
    run = rt.run(agent, "Go")
    assert (times_told(run, model, "Card ****"), times_told(run, model, "Card 4111")) == (1, 0)


def test_a_task_whose_run_stopped_as_it_started_it_is_not_lost(rt):
    class Breaks(Middleware):
        async def tool(self, call, proceed, ctx):
            await proceed(call)
            raise RuntimeError("bug")

    run = failure(rt.run, team([START], ["Found it."], middleware=[Breaks()])[0], "Go", thread="t").run
    rt.wait(rt.runs(graph="helper")[0].id)
    agent, model, _ = team([START, "Done."], [])
    assert times_told(rt.run(agent, "Go on", thread=run.thread), model, "Found it.") == 1


def test_a_message_and_a_cancel_are_each_made_once_across_kills(app):
    source = """
from perdure.agents.engine import BackgroundRuns

def dying(method):
    async def then_die(*args):
        result = await method(*args)
        die_once(method.__name__)
        return result
    return then_die

BackgroundRuns.send, BackgroundRuns.cancel = dying(BackgroundRuns.send), dying(BackgroundRuns.cancel)

def about(name, **arguments):
    return lambda request: call(name, task_id=request.messages[2].content, **arguments)

async def once_it_has_read(request):
    while not os.path.exists("read"):
        await asyncio.sleep(0.01)
    return about("cancel_task")(request)

async def listens(request):
    if os.path.exists("send") and any(message.content == "Hurry" for message in request.messages):
        Path("read").touch()
    await asyncio.sleep(0.01)
    return call("idle")

helper = Agent("helper", ScriptedModel(listens))
script = [call(helper, task="Look"), about("message_task", message="Hurry"), once_it_has_read, "Done."]
graph = Agent("lead", ScriptedModel(script), tools=[helper.as_tool(background=True)])
"""
    run = app(AGENT_PRELUDE + source)
    run.killed("rt.run(graph, 'Go')")
    run.killed("rt.recover()")
    lead, helper = run("[[m.content for m in each.state.messages] for each in (*rt.recover(), rt.runs()[0])]")
    assert (helper.count("Hurry"), sum("(cancelled)" in text for text in lead), lead[-1]) == (1, 1, "Done.")
