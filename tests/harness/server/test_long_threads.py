"""The pages and routes of one turn read that turn, and not the thread that it is in."""

from fastapi.testclient import TestClient

from perdure import Agent, AsyncRuntime
from perdure.server import create_app
from perdure.server.core import internals
from perdure.testing import ScriptedModel, call
from perdure.toolsets import Plan
from perdure_graph.engine.loading import contents
from tests.counting import counting
from tests.harness.server.support import TOKEN


def test_a_turn_is_shown_from_its_own_records(rt, workspace, monkeypatch):
    def reply(request):
        said = request.messages[-1].content
        return call("update_plan", goal="Tidy the attic", steps=[]) if said == "Plan" else f"Heard {said}"

    agent = Agent("chat", ScriptedModel(reply), tools=[Plan()])
    for said in ["the first words", *["more"] * 8, "Plan", "the last words"]:
        run = rt.run(agent, said, thread="t")
    rt.history.list_sessions()
    served, url = AsyncRuntime(workspace), f"/runs/{run.id}"
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with TestClient(create_app(served, token=TOKEN), "http://localhost", headers=headers) as client:
        with counting(served) as count:
            assert client.get(f"/api{url}").json()["state"]["messages"][0]["content"] == "the first words"
        thread_rows = count.rows
        monkeypatch.setattr(internals, "_LONG_PAST", 20)
        monkeypatch.setattr(internals, "_RECENT_RUNS", 2)
        monkeypatch.setattr(contents, "_SHORT", 0)
        with counting(served) as count:
            listed = client.get(f"/api{url}/checkpoints").json()["items"]
            statuses = client.get(f"/api{url}/graph").json()["statuses"]
        assert count.rows < thread_rows / 2
        own = [each for each in rt.checkpoints("t") if each.run_id == run.id]
        assert [(each["id"], each["node"]) for each in listed] == [(each.id, each.node) for each in own]
        assert (statuses["model"], statuses["tool"]) == ("completed", "idle")
        with counting(served) as count:
            page = client.get(url).text
        assert count.rows < thread_rows * 2 / 3
        assert "Heard the last words" in page and "Tidy the attic" in page and "the first words" not in page
        assert "the first words" in client.get(url, params={"state": "true"}).text
        client.portal.call(served.close)
