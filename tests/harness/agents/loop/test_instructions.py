"""Instructions that a function writes for each run."""

import itertools

import pytest
from pydantic import BaseModel

import perdure_session as session
from perdure import Agent, GraphError, Image, Message, RunFailed, tool
from perdure.testing import ScriptedModel, call, crash_matrix
from perdure_session.message import as_message
from tests.harness.agents.support import AGENT_PRELUDE, Chat, scripted
from tests.support import chain


def numbered(word):
    numbers = itertools.count(1)
    return lambda ctx: f"{word} {next(numbers)}"


def echo(request):
    return request.instructions


def sent(model):
    return [request.instructions for request in model.requests]


@tool(approval=True)
def pay() -> str:
    return "paid"


def plain(ctx):
    return f"{ctx.labels['tenant']} {ctx.context} {ctx.store.get(('tone',), 'all')}"


async def awaited(ctx):
    return f"{ctx.labels['tenant']} {ctx.context} {await ctx.store.get(('tone',), 'all')}"


@pytest.mark.parametrize("fn", [plain, awaited, lambda ctx: awaited(ctx)])
def test_it_reads_labels_context_and_the_store_in_a_root_a_tool_and_a_node(rt, fn):
    rt.store.put(("tone",), "all", "dry")
    inner, model = scripted(echo, name="inner", instructions=fn)
    outer, _ = scripted([call("inner", task="go"), "done"], inner)
    graph = chain(inner.as_node(prompt=lambda state: "go", messages="messages"), state=Chat)
    for root, given in [(inner, "go"), (outer, "go"), (graph, {})]:
        rt.run(root, given, labels={"tenant": "acme"}, context="fr")
    assert sent(model) == ["acme fr dry"] * 3


def test_a_wait_and_a_fork_keep_the_text_and_the_next_run_gets_a_new_one(rt):
    agent, model = scripted([call(pay), "Paid.", "Again."], pay, instructions=numbered("text"))
    rt.answer(rt.run(agent, "Pay", thread="t").questions[0].id, True)
    rt.fork(next(each for each in rt.checkpoints("t") if each.node == "tool").id)
    assert rt.run(agent, "More", thread="t").state.instructions == "text 2"
    assert sent(model) == ["text 1", "text 1", "text 1", "text 2"]


def test_each_agent_of_a_team_is_asked_once_in_a_run(rt):
    to_back, to_front = call("transfer_to_back"), call("transfer_to_front")
    back, back_model = scripted([to_front, "One.", to_front], name="back", instructions=numbered("back"))
    front, model = scripted([to_back, to_back, "Two."], name="front", instructions=numbered("front"), handoffs=[back])
    back.add_handoff(front)
    assert [rt.run(front, "Hi", thread="t").output for _ in range(2)] == ["One.", "Two."]
    assert sent(model) == ["front 1", "front 1", "front 2"]
    assert sent(back_model) == ["back 1", "back 1", "back 2"]


def test_compaction_keeps_the_text(rt):
    def read() -> str:
        return "word " * 150

    options = {"context_tokens": 600, "compact": ScriptedModel(lambda request: "So far.")}
    agent, model = scripted([*[call(read)] * 6, "Done."], read, instructions=numbered("text"), **options)
    assert rt.run(agent, "Read").state.summary == "So far."
    assert sent(model) == ["text 1"] * 7


@pytest.mark.parametrize("after_a_handoff", [False, True])
@pytest.mark.parametrize(("first", "said"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: None, "returned None")])
@pytest.mark.parametrize("then", ["resume", "run"])
def test_a_function_that_fails_fails_the_run_and_is_called_again(rt, first, said, after_a_handoff, then):
    tries = iter([first, lambda: "mended"])
    agent, model = scripted(echo, name="back", instructions=lambda ctx: next(tries)(), on_new_instructions="refuse")
    if after_a_handoff:
        agent, _ = scripted([call("transfer_to_back")], handoffs=[agent], instructions="front")
    with pytest.raises(RunFailed, match=said) as failed:
        rt.run(agent, "Hi", thread="t")
    run = rt.resume(failed.value.run.id) if then == "resume" else rt.run(agent, "Hello?", thread="t")
    assert (run.output, sent(model), run.state.messages[0].content) == ("mended", ["mended"], "Hi")


def test_a_function_must_take_the_context():
    with pytest.raises(GraphError, match="takes one argument"):
        scripted(echo, instructions=lambda: "text")


def test_text_instructions_store_nothing_of_this(rt):
    back, _ = scripted(echo, name="back", instructions="back")
    run = rt.run(scripted([call("transfer_to_back")], handoffs=[back], instructions="front")[0], "Hi")
    assert run.output == "back" and not [key for key in run.state.internal if "instructions" in key]


def test_a_new_process_goes_on_with_the_recorded_text(app):
    source = """
def stop() -> str:
    die_once()
    return "ok"

def agent_for(user):
    model = ScriptedModel([call(stop), lambda request: request.instructions])
    return Agent("agent", model, lambda ctx: effect(f"{user} {os.getpid()}"), [tool(idempotent=True)(stop)])

graph = agent_for("ada")
"""
    program = app(AGENT_PRELUDE + source, fresh=True)
    program.killed("rt.run(agent_for('ada'), 'Hi')")
    assert program("[run.output for run in rt.recover()]") == program.effects
    assert len(program.effects) == 1


@pytest.mark.sqlite_only
def test_no_crash_changes_the_outcome():
    back, _ = scripted(echo, name="back", instructions=lambda ctx: ctx.context)
    front, _ = scripted([call("transfer_to_back")], handoffs=[back], instructions=lambda ctx: "front")
    assert crash_matrix(front, "Hi", context="fr").crashes


def test_an_agent_takes_the_type_of_its_answer_as_a_parameter(rt):
    class Answer(BaseModel):
        number: int

    def ask(agent: Agent[Answer]) -> Answer:
        return rt.run(agent, "Hi").output

    assert ask(Agent[Answer]("agent", ScriptedModel([{"number": 1}]), output=Answer)) == Answer(number=1)


def test_a_session_message_keeps_its_pictures_and_its_agent(rt):
    talk = [
        Message(role="user", content="What is this?", images=[Image(url="https://example.com/a.png")]),
        Message(role="assistant", content="A teapot.", agent="seer", stop_reason="end"),
    ]
    stored = [session.Message.model_validate_json(as_message(message).model_dump_json()) for message in talk]
    assert rt.run(scripted(echo)[0], [*stored, "Its colour?"]).state.messages[:2] == talk
