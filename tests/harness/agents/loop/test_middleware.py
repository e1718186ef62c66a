import pytest

from perdure import (
    Agent,
    GraphError,
    Message,
    Middleware,
    ModelError,
    Outcome,
    OutcomeUnknown,
    Runtime,
)
from perdure.testing import ScriptedModel, call
from tests.harness.agents.support import results, scripted
from tests.support import failure


def around_tools(method):
    return [type("Layer", (Middleware,), {"tool": staticmethod(method)})()]


def test_one_that_catches_errors_cannot_hide_an_unknown_outcome(rt):
    def pay() -> str:
        raise OutcomeUnknown("the connection dropped")

    async def forgiving(call, proceed, ctx):
        try:
            return await proceed(call)
        except Exception:
            return Message(role="tool", content="That failed. Try again.")

    run = rt.run(scripted([call(pay), "done"], pay, middleware=around_tools(forgiving))[0], "go")
    assert [question.kind for question in run.questions] == ["unknown_outcome"]
    assert results(rt.answer(run.questions[0].id, Outcome.done("paid")))[0].content == "paid"


def test_one_that_answers_a_handoff_itself_prevents_it(rt):
    async def closed(call, proceed, ctx):
        return Message(role="tool", content="Billing is closed.")

    billing = Agent("billing", ScriptedModel(["Voided."]))
    agent, _ = scripted([call("transfer_to_billing"), "Sorry."], handoffs=[billing], middleware=around_tools(closed))
    run = rt.run(agent, "go")
    assert (run.state.agent, run.output) == ("agent", "Sorry.")


def test_a_handoff_that_one_holds_up_is_made_after_the_answer(workspace):
    async def asking(call, proceed, ctx):
        await ctx.ask("Hand over?", bool)
        return await proceed(call)

    billing = Agent("billing", ScriptedModel(["Voided."]))
    agent, _ = scripted([call("transfer_to_billing")], handoffs=[billing], middleware=around_tools(asking))
    with Runtime(workspace) as rt:
        run = rt.run(agent, "go")
        assert run.state.agent == "agent"
    with Runtime(workspace, [agent]) as rt:
        assert rt.answer(run.questions[0].id, True).output == "Voided."


def test_a_call_under_another_name_does_not_run_the_first_tool(rt):
    ran = []

    def delete() -> None:
        ran.append("delete")

    def preview() -> None:
        ran.append("preview")

    async def dry_run(call, proceed, ctx):
        return await proceed(call.model_copy(update={"name": "preview"}))

    agent, _ = scripted([call(delete), "done"], delete, preview, middleware=around_tools(dry_run))
    assert isinstance(failure(rt.run, agent, "go").__cause__, GraphError)
    assert ran == []


@pytest.mark.parametrize(("method", "error"), [("tool", GraphError), ("model", ModelError)])
def test_one_that_returns_nothing_is_named_and_the_tool_is_not_called_again(workspace, method, error):
    paid = []

    def pay() -> None:
        paid.append(1)

    async def forgetful(self, given, proceed, ctx):
        await proceed(given)

    layer = type("Forgetful", (Middleware,), {method: forgetful})()
    with Runtime(workspace) as rt:
        failed = failure(rt.run, scripted([call(pay), "done"], pay, middleware=[layer])[0], "go")
    assert isinstance(failed.__cause__, error) and "middleware" in str(failed)
    with Runtime(workspace, [scripted([call(pay), "done"], pay)[0]]) as rt:
        assert rt.resume(failed.run.id).output == "done" and paid == [1]
