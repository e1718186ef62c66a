import pytest

from perdure import GraphError, Runtime
from perdure.store import Embeddings
from perdure.testing import call
from perdure.toolsets import Memory, Plan
from tests.harness.agents.support import AGENT_PRELUDE, assert_valid, results, said, scripted


def plan(status):
    return call("update_plan", goal="Ship it", steps=[{"text": "Read", "status": status}, {"text": "Write"}])


def read(page: int) -> str:
    return "x" * 1000


def test_the_latest_plan_outlasts_trimming_and_a_restart(workspace):
    script = [
        plan("doing"),
        plan("done"),
        plan("no such status"),
        *(call(read, page=n) for n in range(5)),
        "Done.",
        "Hi.",
    ]
    for text in ("Go", "Hello"):
        agent, model = scripted(script, Plan(), read, context_tokens=1200)
        with Runtime(workspace) as rt:
            run = rt.run(agent, text, thread="t")
        assert_valid(last := model.requests[-1].messages)
        assert last[0].content.endswith("Goal: Ship it\n- [done] Read\n- [todo] Write")
    with Runtime(workspace) as rt:
        assert Plan.read(rt.get(run.id).state["messages"]).steps[0].status == "done"
    assert Plan.read(run.state.messages[:2]) is None


def told(rt, user, *calls):
    agent, _ = scripted([*calls, "Done."], Memory(lambda ctx: ("memories", *ctx.labels["user"].split("/"))))
    return said(results(rt.run(agent, "Go", labels={"user": user} if user else None)))


def embed(texts):
    return [[1, "dog" in text or "pet" in text] for text in texts]


@pytest.mark.parametrize(("embeddings", "query"), [(None, "any DOG?"), (Embeddings(embed), "pets")])
def test_each_user_recalls_only_their_own(workspace, embeddings, query):
    with Runtime(workspace, embeddings=embeddings) as rt:
        told(rt, "ada", call("remember", name="home", text="Has a dog"), call("remember", name="food", text="Nuts"))
        told(rt, "ada/junior", call("remember", name="toy", text="A toy dog"))
        recall, forget = call("recall", query=query), call("forget", name="home")
        assert told(rt, "bo", recall, forget) == ["Nothing was found.", "There is no memory of that name."]
        found, *rest = told(rt, "ada", recall, forget, call("recall"))
        assert (found.startswith('{"home": "Has a dog"'), "toy" in found) == (True, False)
        assert rest == ["Forgotten.", '{"food": "Nuts"}']
        for user in (None, "/"):
            assert told(rt, user, call("remember", name="a", text="b")) != ["Remembered."]
    with pytest.raises(GraphError, match="tuple of texts"):
        Memory(())


def test_a_write_that_a_crash_interrupts_does_not_undo_a_later_one(app):
    source = """
from perdure.toolsets import Memory, memory

write_once = memory._write_once

async def write_and_die(*args):
    result = await write_once(*args)
    die_once()
    return result

memory._write_once = write_and_die
graph = Agent("a", ScriptedModel([call("remember", name="pet", text="dog"), "Done."]), tools=[Memory(("ada",))])
"""
    run = app(AGENT_PRELUDE + source)
    run.killed("rt.run(graph, 'Go')")
    later = "rt.store.get(('ada',), 'pet'), rt.store.delete(('ada',), 'pet')"
    expiries = "[each.expires_at for each in rt.store.search(('perdure', 'memory receipts'))]"
    found = run(f"[{later}, rt.recover()[0].output, rt.store.keys(('ada',)), {expiries}]")
    assert found == [{"text": "dog"}, True, "Done.", [], [None]]
