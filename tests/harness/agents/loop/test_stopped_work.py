"""What a model is told of the work of a run that stopped short."""

from contextlib import suppress

import pytest

from perdure import (
    Approve,
    Limits,
    Message,
    Middleware,
    ModelError,
    ModelRefused,
    OutcomeUnknown,
    ReplyTruncated,
    RunFailed,
    Runtime,
    tool,
)
from perdure.testing import call
from tests.harness.agents.support import results, scripted
from tests.support import failure

HEADING = "Its tool calls were not rolled back, so do not have a completed one made again:"
REFUNDED = '- billing called refund({"cents": 900}), which completed: receipt 900'
IN_DOUBT = "which may or may not have taken effect. Do not have it made again until that has been checked."


def refund(cents: int) -> str:
    return f"receipt {cents}"


def wire(cents: int) -> str:
    raise OutcomeUnknown("The bank did not reply.")


def billing(ending, **options):
    return scripted([call(refund, cents=900), ending], refund, name="billing", **options)[0]


def above(child, ending="done", name="boss", **options):
    return scripted([call(child, task="refund"), ending], child, name=name, **options)[0]


def told(run):
    """The lines of the last result, after the one that says what became of the child."""
    return results(run)[-1].content.splitlines()[1:]


class Redacting(Middleware):
    async def tool(self, call, proceed, ctx):
        result = await proceed(call)
        return result.model_copy(update={"content": result.content.replace("receipt", "***")})


class Broken(Middleware):
    async def tool(self, call, proceed, ctx):
        await proceed(call)
        raise RuntimeError("the audit log is down")


@pytest.mark.parametrize("error", [ReplyTruncated("cut"), ModelRefused("no")], ids=repr)
def test_a_child_without_an_answer_is_reported_with_its_calls(rt, error):
    assert told(rt.run(above(billing(error)), "go")) == [HEADING, REFUNDED]


def test_a_child_that_called_nothing_says_so(rt):
    child, _ = scripted([ModelRefused("no")], name="billing")
    assert told(rt.run(above(child), "go")) == ["It made no tool calls."]


def test_the_calls_of_descendants_and_of_agents_that_took_over_are_listed(rt):
    triage, _ = scripted([call("transfer_to_billing")], name="triage", handoffs=[billing("refunded")])
    assert told(rt.run(above(above(triage, ReplyTruncated("cut"), name="desk")), "go")) == [
        HEADING,
        '- desk called triage({"task": "refund"}), which completed: refunded',
        "- triage called transfer_to_billing({}), which completed: billing has the conversation now.",
        REFUNDED,
    ]


@pytest.mark.parametrize("is_handed_over", [False, True])
def test_the_next_turn_after_an_outage_hears_what_the_child_did(workspace, is_handed_over):
    agent = above(above(billing(ModelError("503")), name="desk"))
    if is_handed_over:
        agent, _ = scripted([call("transfer_to_boss")], name="front", handoffs=[agent])
    with Runtime(workspace) as rt:
        failure(rt.run, agent, "go", thread="t")
    with Runtime(workspace, [agent]) as rt:
        rt.cancel(rt.submit(agent, "never mind", thread="t").id)
        run = rt.wait(rt.submit(agent, "any news?", thread="t").id)
    assert (run.output, told(run)) == ("done", [HEADING, REFUNDED])


def test_the_next_turn_after_a_cancel_hears_of_doubts_with_the_arguments_that_ran(rt):
    script = [[call(refund, cents=900), call(wire, cents=5)]]
    agent = above(scripted(script, refund, tool(wire, approval=True), name="billing")[0])
    run = rt.answer(rt.run(agent, "go", thread="t").questions[0].id, Approve(arguments={"cents": 4}))
    rt.cancel(run.id)
    expected = [HEADING, REFUNDED, f'- billing called wire({{"cents": 4}}), {IN_DOUBT}']
    assert told(rt.run(agent, "any news?", thread="t")) == expected


def test_a_child_that_fails_with_a_step_in_doubt_fails_its_caller_and_holds_the_thread(rt):
    clerk, _ = scripted([call(wire, cents=5)], wire, name="clerk")
    run = rt.run(above(above(clerk, ReplyTruncated("cut"), name="desk")), "go")
    rt.cancel(run.questions[0].run_id)
    failed = failure(rt.resume, run.id).run
    assert (failed.holds, results(failed)) == ("unknown_outcome", [])


def test_a_long_list_is_cut_and_keeps_the_rare_call(rt):
    def look(page: int) -> str:
        return "x" * 10_000

    script = [call(refund, cents=900), [call(look, page=page) for page in range(50)], ReplyTruncated("cut")]
    lines = told(rt.run(above(scripted(script, refund, look, name="billing")[0]), "go"))
    assert (lines[1], lines[-1]) == (REFUNDED, "- Calls of look that are not listed: 11.")
    assert len("\n".join(lines)) < 20_000


def test_no_result_gets_around_a_middleware(rt):
    agent = above(billing(ReplyTruncated("cut")), middleware=[Redacting()])
    assert told(rt.run(agent, "go")) == [HEADING, REFUNDED.replace("receipt", "***")]
    for agent in (
        above(billing(ModelError("503")), middleware=[Redacting()]),
        above(billing("", middleware=[Broken()])),
    ):
        thread = failure(rt.run, agent, "go").run.thread
        assert told(rt.run(agent, "any news?", thread=thread)) == [HEADING, REFUNDED.replace(": receipt 900", ".")]


def test_the_next_turn_hears_that_its_own_tool_ran(rt):
    agent = billing("done", middleware=[Broken()])
    failure(rt.run, agent, "go", thread="t")
    (result,) = results(rt.run(billing("done"), Message(role="user", content="any news?"), thread="t"))
    assert (result.content, result.tool_is_error) == ("receipt 900", False)


@pytest.mark.parametrize(
    ("options", "steps", "answer", "told"),
    [
        ({"approval": True}, None, None, "before anyone had approved this call, so the tool did not run"),
        ({"approval": True, "idempotent": True}, None, False, "was denied, and the tool did not run"),
        ({"approval": True}, None, True, "before this call began, so the tool did not run"),
        ({"approval": True, "idempotent": True}, None, True, "may or may not have run"),
        ({"idempotent": True}, 2, None, "before this call began, so the tool did not run"),
    ],
)
def test_a_call_that_never_began_is_not_said_to_have_maybe_run(workspace, options, steps, answer, told):
    agent, _ = scripted([call("act"), "ok"], tool(lambda: "done", name="act", **options))
    with Runtime(workspace) as rt, suppress(RunFailed):
        rt.run(agent, "Go", thread="t", limits=Limits(steps=steps))
    with Runtime(workspace) as rt:  # which lacks the agent, so an answer does not move the run
        if answer is not None:
            rt.answer(rt.questions()[0].id, answer)
        rt.cancel(rt.runs()[0].id)
        assert told in results(rt.run(agent, "Well?", thread="t"))[0].content
