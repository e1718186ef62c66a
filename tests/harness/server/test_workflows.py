"""Workflows and undo, in the API and on the inspector's pages."""

import re

import pytest

from perdure import Runtime, step, workflow
from perdure.server import Caller
from perdure.server.core.activity import Span, read_activity
from perdure.server.core.internals import Internals
from tests.harness import checkout
from tests.harness.server.support import once, refusal, serving, start


def authenticate(request):
    return Caller("someone", role=request.headers.get("x-role", "admin"))


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("workflows"), checkout.graphs, authenticate=authenticate) as client:
        yield client


def cancel(http, run, **options):
    return http.post(f"/api/runs/{run['id']}/cancel?wait=30", json={"undo": True}, **options).json()


def page_of(http, run):
    response = http.get(f"/runs/{run['id']}")
    assert response.status_code == 200, response.text
    return response.text


def rows_in(page):
    """The timeline's rows, each with the kinds of its bars."""
    lanes = re.findall(r'<div class="lane.*?<span>(.*?)</span>(.*?)</div>', page, re.DOTALL)
    return {name: re.findall(r'<rect class="(\w+)"', bars) for name, bars in lanes}


def test_a_workflows_input_is_its_parameters(http):
    graph = next(each for each in http.get("/api/graphs").json()["items"] if each["name"] == "checkout")
    defaults = {name: field.get("default") for name, field in graph["input_schema"]["properties"].items()}
    assert (defaults, graph["input_schema"]["required"]) == ({"order": None, "cents": 500, "notes": []}, ["order"])
    assert [edge["source"] for edge in graph["edges"]] == ["__start__"]
    assert "Cents" in (form := http.get("/start?graph=checkout").text) and "Output" not in form
    for name, fields in (("checkout", {"v.0": "A1"}), ("basket", {})):
        assert http.post(f"/start?graph={name}", data=fields).status_code == 303


def test_a_cancel_with_undo_marks_the_steps_of_the_run_and_of_its_child(http):
    run = start(http, "basket")
    child = {"id": run["questions"][0]["run_id"]}
    assert "Cancel with undo" in page_of(http, run)
    assert "Cancel with undo" not in http.get(f"/runs/{run['id']}", headers={"x-role": "user"}).text
    assert cancel(http, run)["undone"] == ["charge", "reserve", "reserve"]
    rows = rows_in(page_of(http, run))
    assert list(rows) == ["basket", "reserve", "Undo", "undo charge", "undo reserve"]
    assert (rows["reserve"], rows["undo reserve"]) == (["undone"], ["completed"] * 2)
    assert rows_in(page_of(http, child))["charge"] == ["undone"]
    assert http.get(f"/api/runs/{run['id']}/graph").json()["statuses"]["basket"] == "stopped"


def test_a_failed_run_can_be_undone_and_an_undone_one_offers_nothing(http):
    run = start(http, "careless", order="A1")
    assert "Resume" in (page := page_of(http, run)) and "Cancel with undo" in page
    http.post(f"/runs/{run['id']}/cancel?undo=true")
    assert once(http, run, "cancelled")["undone"] == ["charge"]
    assert rows_in(page_of(http, run))["careless"] == ["failed"]
    run = start(http, "checkout", order="A1")
    http.post(f"/api/questions/{run['questions'][0]['id']}/answer", json={"value": ""})
    page = page_of(http, once(http, run, "failed"))
    assert "Undone, in this order" in page and "Resume" not in page and "Cancel" not in page
    assert "undone" in refusal(http.post(f"/api/runs/{run['id']}/resume"), 422, "invalid_input")


def test_a_run_that_is_undoing_says_so_and_a_user_cannot_abandon_that(http):
    run = cancel(http, once(http, start(http, "sleeper", wait=0, order="stuck"), "waiting"))
    page = page_of(http, run)
    assert run["status"] == "waiting" and "is being undone" in page and "Cancel with undo" not in page
    assert (rows_in(page)["charge"], rows_in(page)["undo charge"]) == (["completed"], ["failed"])
    assert "abandon" in refusal(
        http.post(f"/api/runs/{run['id']}/cancel", headers={"x-role": "user"}), 403, "forbidden"
    )


def test_steps_of_every_round_share_a_row(http):
    assert rows_in(page_of(http, start(http, "regret", order="A1", fail=True)))["charge"] == ["undone"] * 2
    assert rows_in(page_of(http, start(http, "rounds", left=2)))["reserve"] == ["completed"] * 3


def test_a_server_without_the_code_leaves_the_undo_to_a_worker(workspace):
    with Runtime(workspace) as rt, serving(workspace) as http:
        run = cancel(http, {"id": rt.run(checkout.checkout, {"order": "A1"}).id})
        assert run["undone"] == [] and "takes a worker" in page_of(http, run)
        assert [each.undone for each in rt.recover()] == [["charge", "reserve"]]


def test_the_time_that_a_process_was_down_is_not_put_down_to_the_step_that_it_died_in(app, workspace):
    app(
        """
        import os
        from perdure import Runtime, step, workflow

        @step
        def die():
            os.kill(os.getpid(), 9)

        @workflow
        def flow():
            die()
        """,
        runtime="Runtime('workspace', clock=lambda: 1000.0)",
    ).killed("rt.run(flow, {})")

    @step
    def die(): ...

    @workflow
    def flow():
        die()

    with Runtime(workspace, [flow], clock=lambda: 1060.0) as rt:
        (run,) = rt.recover()
        activity = read_activity(Internals(rt._async).replay(run.id))
    assert activity.outages == [(1000, 1060)]
    assert [each.span for each in activity.tasks[2].steps] == [Span("interrupted", 1000, 1000)]
