"""A question's deadline is shown with it, and a late answer is told that it was late."""

import json
from datetime import UTC, datetime

from perdure import Runtime
from perdure.cli.app import main
from tests.harness.server.support import refusal, serving
from tests.support import chain

DEADLINE = datetime(2100, 1, 1, 12, 1, tzinfo=UTC)
graph = chain(lambda state, ctx: {"value": ctx.ask("Ship it?", bool, timeout=60)})


def asked(workspace, deadline):
    with Runtime(workspace, clock=lambda: deadline.timestamp() - 60) as rt:
        return rt.run(graph, {}).questions[0]


def test_the_server_shows_a_deadline_and_tells_a_late_answer(workspace):
    path, now = f"/questions/{asked(workspace, DEADLINE).id}", [DEADLINE.timestamp() - 1]
    with serving(workspace, clock=lambda: now[0]) as http:
        assert http.get(f"/api{path}").json()["expires_at"] == "2100-01-01T12:01:00Z"
        assert "2100-01-01 12:01:00 UTC" in http.get("/inbox").text and "Expires" in http.get("/").text
        now[0] += 1
        late = http.post(f"/api{path}/answer", json={"value": True})
        assert "expired at 2100-01-01 12:01:00" in refusal(late, 409, "already_answered")
        assert late.json()["error"]["expired"] is True and "first_answer" not in late.json()["error"]
        page = http.post(path, data={"v": "yes"})
        assert page.status_code == 409 and "Your answer was not used. This question expired at" in page.text


def test_the_command_line_shows_a_deadline_and_tells_a_late_answer(workspace, capsys):
    def perdure(*arguments):
        return main(["--workspace", str(workspace), *arguments]), *capsys.readouterr()

    missed, shown = asked(workspace, DEADLINE.replace(year=2000)), f"{DEADLINE.astimezone():%Y-%m-%d %H:%M:%S}"
    asked(workspace, DEADLINE)
    assert f"expires    {shown}\n" in perdure("questions")[1] and f"(expires {shown})" in perdure("runs")[1]
    assert [each["expires_at"] for each in json.loads(perdure("questions", "--json")[1])] == ["2100-01-01T12:01:00Z"]
    status, _, complaint = perdure("answer", missed.id, "yes")
    assert status == 1 and "expired at 2000-01-01 12:01:00 UTC" in complaint
