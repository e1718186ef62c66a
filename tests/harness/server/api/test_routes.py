import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

import pytest

from perdure import Runtime
from perdure.cli.views import run_json
from tests.harness.server import shop
from tests.harness.server.support import every_page, once, refusal, serving, start
from tests.support import chain, eventually, failure


def answer(http, run, wait=30, **body):
    return http.post(f"/api/questions/{run['questions'][0]['id']}/answer", params={"wait": wait}, json=body)


def events(lines):
    event = {}
    for line in lines:
        if line:
            name, _, value = line.partition(": ")
            event[name] = value
        elif "data" in event:
            yield event | {"data": json.loads(event["data"])}
            event = {}


def test_a_submitted_run_is_worked_from_the_queue_and_approved_with_edits(shared, rt):
    queued = start(shared, "order", wait=0, item="kettle", cents=900)
    assert (queued["status"], queued["state"]) == ("pending", None)
    run = once(shared, queued, "waiting")
    explaining = {"answers", "forked_from", "plan", "spending", "waiting_for", "why_not_resumable"}
    assert run.keys() - explaining == run_json(rt.run(chain(lambda state: None), {})).keys() - explaining
    assert run["usage"]["cost_usd"] > 0 and run["questions"][0]["arguments"] == {"item": "kettle", "cents": 900}
    assert shared.get(f"/api/runs/{run['id']}/graph").json()["statuses"] == {
        "__start__": "completed",
        "gated": "completed",
        "consult": "completed",
        "pay": "waiting",
        "__end__": "idle",
    }
    done = answer(shared, run, action="approve", arguments={"item": "kettle", "cents": 450}).json()
    assert (done["status"], done["state"]["notes"][-1]) == ("completed", {"item": "kettle", "cents": 450})


def test_racing_submits_with_one_key_make_one_run(shared):
    body = {"graph": "division", "input": {"cents": 5}, "thread": "keyed"}
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: shared.post("/api/runs", json=body | {"key": "k"}).json()["id"], range(8)))
    ids.add(shared.post("/api/runs", json=body, headers={"idempotency-key": "k"}).json()["id"])
    assert [run["id"] for run in every_page(shared, "/api/runs", thread="keyed")] == list(ids)
    other = shared.post("/api/runs", json=body | {"key": "k", "input": {"cents": 6}})
    assert "other input" in refusal(other, 422, "invalid_input")


def test_the_second_answer_hears_who_was_first_and_what_they_said(shared):
    run = start(shared, "approval")
    assert answer(shared, run, action="deny", reason="too dear", by="day desk").json()["state"]["notes"] == [
        "denied: too dear"
    ]
    second = answer(shared, run, action="approve", by="night desk")
    assert "by day desk, who denied it" in refusal(second, 409, "already_answered")
    assert second.json()["error"]["first_answer"] == {"action": "deny", "reason": "too dear", "by": "day desk"}


def test_an_answer_that_does_not_fit_leaves_the_question_open(shared):
    run, approval = start(shared, "delivery"), start(shared, "approval")
    for asked, body, complaint in [
        (run, {"value": {"street": 1}}, "not of type 'string'"),
        (run, {"value": {"street": "Nowhere"}}, "we do not deliver there"),
        (run, {}, "needs a `value`"),
        (run, {"action": "approve"}, 'send {"value": ...}'),
        (approval, {"value": False}, "'approve' or 'deny'"),
        (approval, {"action": "approve", "value": False}, "`value` does not go with"),
    ]:
        assert complaint in refusal(answer(shared, asked, **body), 422, "invalid_input")
    assert answer(shared, run, value={"street": "Elm"}).json()["state"]["notes"] == [{"street": "Elm", "floor": 0}]
    assert shared.get(f"/api/runs/{approval['id']}").json()["questions"] == approval["questions"]


@pytest.mark.parametrize(
    ("body", "note"),
    [
        ({"action": "done", "value": "ch_1"}, "ch_1"),
        ({"action": "failed", "reason": "no funds"}, "no funds"),
        ({"action": "retry"}, "second try"),
    ],
    ids=["done", "failed", "retry"],
)
def test_an_unknown_outcome_is_settled(shared, body, note):
    run = start(shared, "billing")
    assert run["questions"][0]["kind"] == "unknown_outcome"
    assert note in answer(shared, run, **body).json()["state"]["notes"][0]


def test_no_request_stays_for_as_long_as_its_run(shared, gate):
    asked, listening = (start(shared, graph, wait=0, gate=str(gate)) for graph in ("approval", "listener"))
    asked, listening = once(shared, asked, "waiting"), once(shared, listening, "waiting")
    failed = start(shared, "division", gate=str(gate))
    assert "ZeroDivisionError" in failed["error"]
    first = shared.get(f"/api/runs/{failed['id']}/checkpoints").json()["items"][0]
    runs = [
        start(shared, "division", wait=0.05, cents=1, gate=str(gate)),
        answer(shared, asked, wait=0, action="approve").json(),
        shared.post("/api/signals?wait=0", json={"thread": listening["thread"], "name": "paid", "value": 7}).json()[
            "run"
        ],
        shared.post(f"/api/checkpoints/{first['id']}/fork?wait=0", json={"update": {"cents": 2}}).json(),
        shared.post(f"/api/runs/{failed['id']}/resume?wait=0", json={"update": {"cents": 4}}).json(),
    ]
    assert {run["status"] for run in runs} <= {"pending", "running", "waiting"}
    refusal(shared.post(f"/api/runs/{failed['id']}/resume"), 409, "busy")
    gate.touch()
    notes = [once(shared, run, "completed")["state"]["notes"] for run in runs]
    assert notes == [[100], [{"item": "", "cents": 0}], [7], [50], [25]]


def test_a_run_goes_on_when_its_client_hangs_up(workspace, gate):
    with serving(workspace, shop.graphs, work=False) as http:  # so that only the request can have set it going
        body = json.dumps({"graph": "division", "input": {"cents": 1, "gate": str(gate)}})
        with socket.create_connection((http.base_url.host, http.base_url.port)) as client:
            head = "POST /api/runs?wait=60 HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
            client.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            [run] = eventually(lambda: http.get("/api/runs?status=running").json()["items"])
        assert http.get(f"/api/runs/{run['id']}").json()["status"] == "running"
        gate.touch()
        once(http, run, "completed")


def test_cancelling_withdraws_the_question_and_is_final(shared):
    run = start(shared, "approval")
    assert shared.post(f"/api/runs/{run['id']}/cancel").json()["status"] == "cancelled"
    late = answer(shared, run, action="approve")
    assert "withdrawn" in refusal(late, 409, "already_answered") and "first_answer" not in late.json()["error"]
    assert "final" in refusal(shared.post(f"/api/runs/{run['id']}/resume"), 422, "invalid_input")


def test_an_update_to_a_completed_run_is_refused_and_not_dropped(shared):
    run = shared.post("/api/runs?wait=30", json={"graph": "division", "input": {"cents": 1}}).json()
    late = shared.post(f"/api/runs/{run['id']}/resume", json={"update": {"cents": 4}})
    assert "has completed" in refusal(late, 422, "invalid_input")


def test_resuming_keeps_the_limits_that_are_not_given(shared):
    body = {"graph": "order", "limits": {"steps": 1, "tokens": 1}}
    run = shared.post("/api/runs?wait=30", json=body).json()
    assert "steps" in run["error"] and run["limits"]["tokens"] == 1
    assert (
        "tokens"
        in shared.post(f"/api/runs/{run['id']}/resume?wait=30", json={"limits": {"steps": None}}).json()["error"]
    )


def test_events_continue_from_the_last_event_id(shared, monkeypatch):
    monkeypatch.setattr("perdure.server.core.streaming.HEARTBEAT_SECONDS", 0.01)
    run = start(shared, "order")
    path = f"/api/runs/{run['id']}/events"
    before = list(events(shared.get(path).iter_lines()))
    assert len({event["data"]["run_id"] for event in before}) == 2 and before[-1]["data"]["status"] == "waiting"
    assert all(
        (event["event"], int(event["id"])) == (event["data"]["kind"], event["data"]["offset"]) for event in before
    )
    assert shared.get(path, headers={"last-event-id": before[-1]["id"]}).status_code == 204
    with shared.stream(
        "GET", f"{path}?through_waits=true&after=0", headers={"last-event-id": before[2]["id"]}
    ) as stream:
        lines = stream.iter_lines()
        heard = events(lines)
        assert [next(heard)["data"] for _ in before[3:]] == [event["data"] for event in before[3:]]
        assert next(lines).startswith(":")
        answer(shared, run, action="approve")
        assert [event["data"]["status"] for event in heard] == ["running", "completed", "completed"]


def test_without_the_code_all_is_readable_and_what_needs_it_says_so(workspace):
    with Runtime(workspace) as rt:
        asked, listening = rt.run(shop.order, {"item": "tea"}), rt.run(shop.listener, {})
        failed = failure(rt.run, shop.division, {}).run
    with serving(workspace) as http:
        run = http.get(f"/api/runs/{asked.id}").json()
        assert run["state"]["notes"] == ["One zeppelin is in stock."]
        checkpoints = every_page(http, f"/api/runs/{asked.id}/checkpoints", limit=2)
        assert [each["node"] for each in checkpoints] == ["__start__", "gated", "consult"]
        assert http.get(f"/api/checkpoints/{checkpoints[-1]['id']}").json()["changes"] == [
            {"path": ["notes"], "kind": "appended", "before": None, "after": run["state"]["notes"]}
        ]
        assert http.get("/api/graphs").json()["items"] == []
        for response in (
            http.post("/api/runs", json={"graph": "order"}),
            http.post(f"/api/runs/{failed.id}/resume"),
            http.post(f"/api/checkpoints/{checkpoints[0]['id']}/fork"),
        ):
            assert "no code for" in refusal(response, 409, "graph_not_loaded") and "--app" in response.text
        assert answer(http, run, action="approve").json()["questions"] == []
        signal = {"thread": listening.thread, "name": "paid", "value": 1}
        assert [bool(http.post("/api/signals", json=signal).json()["run"]) for _ in range(2)] == [True, False]
    with Runtime(workspace, shop.graphs) as rt:
        assert [run.status for run in rt.recover()] == ["completed", "completed"]


def test_only_the_graphs_that_were_registered_are_taken(shared):
    assert [graph["name"] for graph in shared.get("/api/graphs").json()["items"]] == sorted(
        each.name for each in shop.graphs
    )
    refusal(shared.post("/api/runs", json={"graph": "clerk", "input": "Hello"}), 409, "graph_not_loaded")
    assert "Did you mean 'order'" in refusal(shared.post("/api/runs", json={"graph": "ordr"}), 409, "graph_not_loaded")


def test_an_input_is_a_change_to_what_its_thread_had(shared):
    start(shared, "division", thread="twice", cents=1, item="tea")
    run = start(shared, "division", thread="twice", cents=2)
    first = shared.get(f"/api/runs/{run['id']}/checkpoints").json()["items"][0]
    changes = shared.get(f"/api/checkpoints/{first['id']}").json()["changes"]
    assert changes == [{"path": ["cents"], "kind": "replaced", "before": 1, "after": 2}]


def test_lists_are_paged_filtered_and_searched(workspace):
    with Runtime(workspace) as rt:
        orders = [rt.run(shop.order, {"item": f"sku{n}"}) for n in range(5)][::-1]
        other = rt.run(shop.division, {"cents": 1}, thread="a/b c")
    with serving(workspace) as http:

        def ids(path="/api/runs", **params):
            return [item["id"] for item in every_page(http, path, limit=2, **params)]

        assert ids() == [other.id, *ids(graph="order")] == [other.id, *(run.id for run in orders)]
        assert ids(status="completed") == ids(thread="a/b c") == [other.id]
        assert ids("/api/questions") == [run.questions[0].id for run in orders]
        clerks = ids(children=True, graph="clerk")
        assert ids("/api/search", query="zeppelin", order="newest") == clerks and len(clerks) == 5
        [match] = http.get("/api/search", params={"query": 'sku4 "*', "agent": "clerk"}).json()["items"]
        [asked] = http.get("/api/search", params={"query": "sku4", "agent": "order"}).json()["items"]
        assert [each["source"] for each in asked["snippets"]] == ["question"]
        [(begin, end)] = match["snippets"][0]["matches"]
        assert (match["id"], match["snippets"][0]["text"][begin:end]) == (clerks[0], "sku4")
        messages = every_page(http, f"/api/runs/{clerks[0]}/messages", limit=2)
        assert [each["role"] for each in messages] == ["user", "assistant", "tool", "tool", "assistant"]
        dearest = http.get("/api/costs?by=agent").json()["items"][0]
        assert (dearest["key"], dearest["cost_usd"]) == (
            "clerk",
            pytest.approx(sum(run.usage.cost_usd for run in orders)),
        )
        for path in ("/api/runs", "/api/questions", "/api/search", "/api/store/items"):
            assert "cursor" in refusal(http.get(path, params={"cursor": "x"}), 422, "invalid_input")


def test_the_store(shared):
    def item(method, key, namespace=("people", "a/b"), params=None, **options):
        return shared.request(
            method, "/api/store/item", params={"namespace": namespace, "key": key, **(params or {})}, **options
        )

    versions = [item("PUT", f"k{n}", json={"value": {"n": n}, "if_version": 0}).json()["version"] for n in range(3)]
    item("PUT", "top", ["people"], json={"value": None, "ttl": 600})
    refusal(item("PUT", "k0", json={"value": 1, "if_version": 0}), 409, "version_conflict")
    assert item("GET", "k1").json()["value"] == {"n": 1} and item("GET", "top", ["people"]).json()["expires_at"]
    found = every_page(shared, "/api/store/items", namespace="people", where='{"n": {"$gt": 0}}', limit=1)
    assert [(each["namespace"], each["key"]) for each in found] == [(["people", "a/b"], f"k{n}") for n in (1, 2)]
    assert every_page(shared, "/api/store/namespaces", namespace="people", limit=1) == [["people"], ["people", "a/b"]]
    refusal(item("DELETE", "k2", params={"if_version": versions[2] + 1}), 409, "version_conflict")
    assert [item("DELETE", "k2").json()["deleted"] for _ in range(2)] == [True, False]
    refusal(item("GET", "k2"), 404, "not_found")


def test_values_that_json_lacks_are_still_shown(workspace):
    odd = [b"\xff", float("nan"), Decimal("1.10"), date(2030, 1, 2), {(1, 2): {3}}, "half \ud83d", 10**5000]
    with Runtime(workspace) as rt:
        graph = chain(lambda state, ctx: ctx.emit(odd) or {"value": odd})
        run = rt.run(graph, {})
    for graphs in ([], [graph]):
        with serving(workspace, graphs) as http:
            shown = http.get(f"/api/runs/{run.id}").json()["state"]["value"]
            assert shown[:6] == ["_w==", "NaN", "1.10", "2030-01-02", {"[1, 2]": [3]}, "half \\ud83d"]
            assert "1.10" in http.get(f"/api/runs/{run.id}/events").text
            assert "1.10" in http.get(f"/runs/{run.id}").text


def test_mistakes_get_the_same_kind_of_error(shared):
    assert "no run 'x'" in refusal(shared.get("/api/runs/x/events"), 404, "not_found")
    refusal(shared.get("/api/nothing"), 404, "not_found")
    refusal(shared.post("/api/checkpoints/x:1/fork"), 404, "not_found")
    wrong = shared.delete("/api/runs")
    assert refusal(wrong, 405, "method_not_allowed") and wrong.headers["allow"] == "GET, POST"
    assert "query.status" in refusal(shared.get("/api/runs?status=done"), 422, "invalid_input")
    assert "like 2030-12-31" in refusal(shared.get("/api/costs?until=0"), 422, "invalid_input")
    assert "stauts" in refusal(shared.get("/api/runs?stauts=failed"), 422, "invalid_input")
    assert "body.inptu" in refusal(shared.post("/api/runs", json={"graph": "order", "inptu": {}}), 422, "invalid_input")
    assert "cents" in refusal(
        shared.post("/api/runs", json={"graph": "order", "input": {"cents": "x"}}), 422, "invalid_input"
    )
