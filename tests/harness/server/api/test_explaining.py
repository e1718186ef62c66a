"""The API's routes that say why a run stands as it does."""

import pytest

from tests.harness.server.inspector import desk
from tests.harness.server.support import once, refusal, serving, start


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("desk"), desk.graphs, deps=desk.deps) as client:
        yield client


def test_a_failed_task_has_its_argument_its_steps_and_its_traceback(http):
    body = {"graph": "books", "input": {"invoices": [{"cents": 1}, {}, {"cents": 3}]}, "limits": {"concurrency": 1}}
    path = f"/api/runs/{http.post('/api/runs?wait=30', json=body).json()['id']}"
    assert [each["status"] for each in http.get(f"{path}/tasks").json()["items"]] == [
        "completed",
        "failed",
        "unstarted",
    ]
    [failed] = http.get(f"{path}/tasks?status=failed").json()["items"]
    response = http.get(f"{path}/tasks/{failed['id']}")
    task = response.json()
    assert (task["is_sent"], task["argument"], task["state"]["invoices"]) == (True, {}, body["input"]["invoices"])
    rate, convert = task["calls"]
    assert (rate["arguments"]["currency"], rate["result"]) == ("EUR", 2) and desk.SECRET not in response.text
    assert (convert["arguments"], convert["error"]) == ({"invoice": {}, "times": 2}, "KeyError: 'cents'")
    assert 'invoice["cents"]' in task["failures"][0]["traceback"]
    refusal(http.get(f"{path}/tasks/99"), 404, "not_found")

    fork = http.post(f"/api/checkpoints/{task['scheduled_at']}/fork", json={"update": {"invoices": []}}).json()
    assert http.get(f"/api/runs/{fork['id']}").json()["forked_from"] == task["scheduled_at"]


@pytest.mark.parametrize("listing", ["tasks", "checkpoints"])
def test_tasks_and_checkpoints_are_paged_both_ways(http, listing):
    run = start(http, "books", invoices=[{"cents": n} for n in range(5)])

    def walk(page, way):
        pages = [page]
        while cursor := pages[-1][way]:
            pages.append(http.get(f"/api/runs/{run['id']}/{listing}", params={"limit": 2, "cursor": cursor}).json())
        return pages

    forwards = walk(http.get(f"/api/runs/{run['id']}/{listing}?limit=2").json(), "next")
    assert len(forwards) == 3 and walk(forwards[-1], "previous") == forwards[::-1]


def test_an_agent_is_steered_and_its_run_says_who_answered(http):
    body = {"graph": "helper", "thread": "steered", "on_busy": "steer"}
    run, again = (http.post("/api/runs?wait=30", json=body | {"input": text}).json() for text in ("Refund.", "News?"))
    assert (again["id"], again["questions"]) == (run["id"], run["questions"])
    assert again["state"]["messages"][-1]["content"] == "It waits for approval."
    refusal(http.post("/api/runs", json=body | {"graph": "books"}), 422, "invalid_input")

    path = f"/api/questions/{run['questions'][0]['id']}/answer"
    first, *others = (
        http.post(path, json={"action": action, "by": by})
        for action, by in [("approve", "Ada"), ("approve", "Ada"), ("approve", "Bo"), ("deny", "Ada")]
    )
    assert first.status_code == 200 and {each.status_code for each in others} == {409}
    assert [each.json()["error"].get("repeated") for each in others] == [True, None, None]
    [closed] = once(http, run, "completed")["answers"]
    assert (closed["answer"]["action"], closed["answer"]["by"], closed["status"]) == ("approve", "Ada", "answered")
