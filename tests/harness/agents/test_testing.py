import subprocess
import sys

from perdure import ModelError, Runtime
from tests.harness.agents.support import scripted
from tests.support import failure

USERS_TEST = """
from datetime import timedelta
import pytest
from pydantic import BaseModel
from perdure import START, Graph

pytest_plugins = ["perdure.testing.plugin"]

class State(BaseModel):
    sent: str = ""

@pytest.fixture
def perdure_deps():
    return "a reminder"

async def remind(state, ctx):
    await ctx.sleep(7 * 86400)
    return {"sent": ctx.deps}

def test_a_week_passes(perdure_runtime, perdure_clock):
    graph = Graph("reminder", State)
    graph.add_node("remind", remind)
    graph.add_edge(START, "remind")
    perdure_runtime.run(graph, {})
    perdure_clock.advance(timedelta(days=6))
    assert perdure_runtime.recover() == []
    perdure_clock.advance(86400)
    assert perdure_runtime.recover()[0].state.sent == "a reminder"
"""


def test_the_fixtures_work_in_a_users_project(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_mine.py").write_text(USERS_TEST)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


def test_a_script_goes_on_after_a_restart_and_starts_over_on_each_thread(workspace):
    def answer(thread):
        with Runtime(workspace) as rt:
            return rt.run(scripted(["one", "two"])[0], "next", thread=thread).output

    assert [answer("a"), answer("b"), answer("a")] == ["one", "one", "two"]
    assert isinstance(failure(answer, "a").__cause__, ModelError)
