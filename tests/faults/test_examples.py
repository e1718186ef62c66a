"""The crash matrix for each example, and for the demo."""

import os
import runpy
import shutil
import threading
from pathlib import Path

import pytest

from perdure.demo.workflow import COMPLAINT, Services
from perdure.demo.workflow import refund as demo
from perdure.testing import crash_matrix
from perdure_session import History
from tests.test_release_notes import make_repo, server  # noqa: F401

pytestmark = pytest.mark.sqlite_only

EXAMPLES = Path(__file__).parents[2] / "examples"
NO_MATRIX = {"search_by_meaning", "coding_agent"}  # one uses the store alone, and the other's own test kills it


def sample(stride):
    """The longer workflows crash at some of their commits, and at all of them with PERDURE_EVERY_COMMIT=1."""
    return None if os.environ.get("PERDURE_EVERY_COMMIT") else range(2, 200, stride)


def agent_as_tool(example, request):
    return crash_matrix(example["support"], "My teapot came broken.", answers={"issue_refund": True}, commits=sample(5))


def celery_orders(example, request):
    def logged(deps):
        lines = Path("orders.log").read_text().splitlines()
        Path("orders.log").unlink()
        return lines

    return crash_matrix(example["graph"], {"number": "A1"}, answers={"Ship": True}, effects=logged, commits=sample(3))


def checkout(example, request):
    given = {"order": "A1", "cents": 500, "to": "Leeds"}
    return crash_matrix(example["checkout"], given, signals={"packed": None}, deps=list, effects=list)


def critical_path(example, request):
    return crash_matrix(example["trip"], {"city": "Lisbon"}, commits=sample(2))


def handoff(example, request):
    return crash_matrix(
        example["triage"], "I was charged twice.", "Invoice 88.", "When do you open?", commits=sample(3)
    )


def message_to_agent(example, request):
    assert isinstance(example["interrupted"], threading.Event)
    example["interrupted"].set()
    return crash_matrix(example["planner"], "A train to Lyon.", signals={"message": "In the afternoon, please."})


def middleware(example, request):
    return crash_matrix(example["agent"], "Unsubscribe one@example.com", result=lambda run: run.output)


def parallel_agents(example, request):
    return crash_matrix(example["graph"], {"reviews": ["the lid was broken", "lovely tea"]})


def plan_execute(example, request):
    return crash_matrix(example["graph"], "Get me to Lyon today.", commits=sample(12))


def refund(example, request):
    given = {"complaint": "My teapot came broken."}
    return crash_matrix(example["refund"], given, answers={"Refund": True}, commits=sample(5))


def supervisor(example, request):
    return crash_matrix(example["graph"], "Where should we open a tea shop?", commits=sample(12))


def support_bot(example, request):
    inputs = "Call me Ada.", "A refund, please."
    return crash_matrix(example["support"], *inputs, answers={"issue_refund": True}, commits=sample(5))


def release_notes(example, request):
    make_repo("repo", ["one"])

    def written(deps):
        text = Path("notes.md").read_text()
        Path("notes.md").unlink()
        return text

    given = {"repo": "repo", "path": "notes.md"}
    return crash_matrix(
        example["graph"],
        given,
        answers={"Create": True},
        effects=written,
        repeatable=["list commits"],
        commits=sample(5),
    )


def team(example, request):
    folders = request.getfixturevalue("tmp_path_factory")

    with History(planned := folders.mktemp("planned")) as first:
        example["plan"](first)

    def board():
        with History(shutil.copytree(planned, folders.mktemp("board"), dirs_exist_ok=True), fsync=False) as board:
            yield board

    def tasks(board):
        return [(task.id, task.status, task.evidence) for task in board.list_agent_team_tasks("launch")]

    return crash_matrix(example["graph"], {"team": "launch"}, deps=board, effects=tasks, commits=sample(5))


MATRICES = {
    matrix.__name__: matrix
    for matrix in (agent_as_tool, checkout, handoff, message_to_agent, middleware, parallel_agents, release_notes, team)
} | {
    matrix.__name__: matrix for matrix in (celery_orders, critical_path, plan_execute, refund, supervisor, support_bot)
}


@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - NO_MATRIX))
def test_an_example_survives_a_crash_at_its_commits(name, request, monkeypatch):
    monkeypatch.delenv("MODEL", raising=False)
    assert name in MATRICES, f"Add a matrix for examples/{name}.py to this file."
    if name == "release_notes":
        request.getfixturevalue("server").quota = 10_000
    report = MATRICES[name](runpy.run_path(str(EXAMPLES / f"{name}.py")), request)
    assert report.findings == [] and len(report.crashes) >= 6


def test_the_demo_pays_once_wherever_it_crashes(tmp_path_factory):
    report = crash_matrix(
        demo,
        {"complaint": COMPLAINT},
        answers={"issue_refund": True},
        deps=lambda: Services.beside(tmp_path_factory.mktemp("demo")),
        effects=lambda services: services.bank.payments(),
        repeatable=["model"],  # which logs each call of a model, and a call that was cut short is made again
    )
    assert any("step 'issue_refund' completed" in crash for crash in report.crashes)
