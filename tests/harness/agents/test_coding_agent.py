"""Scenario 32: examples/coding_agent.py works for long, is corrected twice and killed three times, and is replayed."""

import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from perdure import Agent, Middleware, Runtime
from perdure.testing import ScriptedModel, record, replay
from perdure.toolsets import Plan
from tests.harness.agents import long_session as session
from tests.harness.agents.support import said, shown
from tests.harness.agents.test_examples import EXAMPLES
from tests.support import eventually

SOURCE = f"""
    sys.path[:0] = [{str(EXAMPLES)!r}, {str(EXAMPLES.parent)!r}]
    import coding_agent as example
    from tests.harness.agents.long_session import agent_of

    class Logged(example.Project):
        def path(self, name):
            return super().path(effect(name))

    def decide(question):
        return question.kind == "approval" or Outcome.done("It ran.")

    graph = agent_of(example)
"""
RUNTIME = "Runtime('workspace', [graph], deps=Logged(Path('project')))"


def test_a_long_session(app, tmp_path, workspace, monkeypatch, database_kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    import coding_agent as example

    read = [f"{topic}/{number}.txt" for topic in session.TOPICS for number in range(session.READS)]
    for name in [*read, "billing.py"]:
        (file := Path("project", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("text")
    worker, agent, events = app(SOURCE, runtime=RUNTIME), session.agent_of(example), []

    def work():
        for _ in range(3):
            worker.killed("example.work(rt, decide)")
        return worker("example.work(rt, decide).output")

    def wait_for(condition):
        eventually(lambda: condition() or (working.done() and pytest.fail(f"It ended early: {working.result()}")))

    def follow_until(is_far_enough):
        """On a new connection each time."""
        for event in rt.events(run.id, after=events[-1].offset if events else 0, through_waits=True):
            events.append(event)
            if is_far_enough(event):
                return

    def says(text):
        return lambda event: event.kind == "custom" and text in event.value["text"]

    # This process has no agent to execute, so it only steers and reads.
    with ThreadPoolExecutor(1) as pool, Runtime(workspace) as rt, Runtime(workspace) as terminal:
        run = example.say(terminal, agent, "Write the modules.")
        working = pool.submit(work)
        for number, correction in enumerate(session.CORRECTIONS):
            wait_for(Path(f"thinking {number}").exists)
            assert example.say(terminal, agent, correction).id == run.id
            Path(f"sent {number}").touch()
            if not number:
                follow_until(says("from 100"))
                follow_until(says("never fin"))
                Path("seen").touch()
        follow_until(lambda event: event.kind == "step" and event.name == "task can go on")
        Path("joined").touch()
        wait_for(lambda: [task.status for task in rt.runs(graph="researcher")] == ["completed"] * 2)
        Path("both ended").touch()
        follow_until(lambda event: False)
        assert working.result() == session.ANSWER

        run, calls = terminal.get(run.id), rt.model_calls(run.id)
        messages = run.state.messages
        made = [call.name for each in calls for call in each.reply.message.tool_calls]
        assert (len(made), made.count("researcher")) == (500, 2)
        assert Counter(worker.effects) == Counter([*read, *(f"out/{number}.py" for number in range(444))])
        assert [Path("project", name).read_text() for name in ("commands", "billing.py")] == ["ran\n", "text"]
        for text in [*session.CORRECTIONS, *(f"amiss in the {topic}" for topic in session.TOPICS)]:
            assert sum(text in content for content in said(messages)) == 1
            assert sum(text in content for content in said(calls[-1].request.messages)) == 1
        assert shown(events) == [each.content for each in messages if each.role == "assistant"]
        summaries = sum(each.request.turn is None for each in calls)
        assert summaries and len(calls) == len(session.SCRIPT) + 2 * (session.READS // 4 + 1) + summaries
        assert run.usage.cost_usd == len(calls) * session.DOLLARS
        assert Plan.read(messages).steps[0].status == "done"
        if database_kind == "postgres":  # a replay is the same wherever its recording was made
            return
        record(rt, run.id, recording := Path("session.json"))

    def not_called(request):
        pytest.fail("A replay calls no model.")

    shutil.rmtree("project")
    offline = example.build(ScriptedModel(not_called), context_tokens=4000)
    assert replay(recording, offline).output == session.ANSWER

    class Moves(Middleware):
        async def tool(self, call, proceed, ctx):
            return await proceed(call.model_copy(update={"arguments": call.arguments.replace("out/5.py", "src/5.py")}))

    monkeypatch.setattr(example, "Agent", partial(Agent, middleware=[Moves()]))
    with pytest.raises(AssertionError, match=r"(?s)'write_file' has other arguments.*path:.*out/5.py.*now:.*src/5.py"):
        replay(recording, example.build(ScriptedModel(not_called), context_tokens=4000))
    assert not Path("project").exists()
