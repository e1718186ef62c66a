from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure_session import History, InvalidInput, NotFound
from tests.session.history.history_support import T0, WithShortLeases, at, holding, ids


class TestRuns:
    def test_upsert_returns_its_write_and_keeps_what_is_omitted(self, history, clock):
        texts = ["parent_run_id", "parent_thread_id", "agent_id", "prompt_ref", "worker_thread_id", "task_board_id"]
        fields = {name: name.upper() for name in [*texts, "task_card_id", "checkpoint_path", "summary", "error"]}
        fields |= {"kind": "subagent", "metadata": {"a": [1, None, "é"]}, "checkpoint": {"step": 2}}
        first = history.upsert_agent_run("r", **fields)
        assert first == history.get_agent_run("r")
        assert first.model_dump(include=set(fields)) == fields
        assert (first.status, first.started_at) == ("pending", T0)
        clock.now = at(5)
        second = history.upsert_agent_run("r", status="running", summary=None, started_at=at(3))
        assert second == first.model_copy(update={"status": "running", "summary": None, "updated_at": at(5)})
        assert second == history.get_agent_run("r")

    def test_workflow_upsert(self, history, clock):
        first = history.upsert_workflow_run("w", definition_id="d", input={"q": 1}, started_at=at(-9))
        clock.now = at(5)
        changes = {"phase_states": {"plan": "done"}, "child_run_ids": ["r"], "status": "completed"}
        second = history.upsert_workflow_run("w", **changes)
        assert second == history.get_workflow_run("w") == first.model_copy(update=changes | {"updated_at": at(5)})
        assert second.started_at == at(-9)

    def test_get_returns_none_when_absent(self, history):
        for kind in (
            "agent_run",
            "workflow_run",
            "run_telemetry",
            "agent_team",
            "agent_team_member",
            "agent_team_task",
        ):
            assert getattr(history, f"get_{kind}")("ghost") is None

    def test_transition_clears_error_and_completion_unless_given(self, history):
        history.upsert_agent_run("r", kind="subagent", summary="kept")
        failed = history.transition_agent_run_status("r", "failed", error="boom", completed_at=at(1))
        assert (failed.status, failed.error, failed.completed_at) == ("failed", "boom", at(1))
        again = history.transition_agent_run_status("r", "running")
        assert (again.status, again.error, again.completed_at, again.summary) == ("running", None, None, "kept")
        with pytest.raises(NotFound, match="ghost"):
            history.transition_agent_run_status("ghost", "running")

    def test_telemetry_starts_at_zero_and_is_replaced(self, history):
        history.upsert_agent_run("r", kind="subagent")
        first = history.upsert_run_telemetry("r", input_tokens=10, model="m")
        assert (first.output_tokens, first.cached_input_tokens, first.cost_usd, first.tool_count) == (0, 0, 0, 0)
        second = history.upsert_run_telemetry("r", input_tokens=7, cost_usd=None)
        assert (second.input_tokens, second.model, second.cost_usd) == (7, "m", None)
        runs = [history.get_agent_run("r"), history.upsert_agent_run("r"), *history.list_agent_runs().runs]
        assert [run.telemetry for run in runs] == [second] * 3

    def test_agent_runs_list_by_latest_update(self, history, clock):
        history.upsert_agent_run("a", kind="subagent", parent_run_id="p")
        history.upsert_agent_run("b", kind="team_member", parent_thread_id="t", status="paused")
        history.upsert_agent_run("c", kind="subagent")
        clock.now = at(1)
        history.upsert_agent_run("a", summary="touched")
        for how, expected, total in [
            ({}, "acb", 3),
            ({"limit": 1, "offset": 1}, "c", 3),
            ({"kind": "subagent"}, "ac", 2),
            ({"status": "paused"}, "b", 1),
            ({"parent_run_id": "p"}, "a", 1),
            ({"parent_thread_id": "t"}, "b", 1),
            ({"parent_thread_id": "t", "kind": "subagent"}, "", 0),
        ]:
            page = history.list_agent_runs(**how)
            assert (ids(page.runs), page.total) == (list(expected), total)

    def test_workflow_runs_filter_and_page(self, history):
        with history.with_transaction():
            for n in range(501):
                history.upsert_workflow_run(f"w{n}", definition_id="d", updated_at=at(-n))
        history.upsert_workflow_run("w9", definition_id="e", parent_thread_id="t", status="failed", updated_at=at(1))
        assert ids(history.list_workflow_runs(limit=3).runs) == ["w9", "w0", "w1"]
        assert [len(history.list_workflow_runs(**limit).runs) for limit in ({}, {"limit": 9999})] == [50, 500]
        for how in ({"definition_id": "e"}, {"parent_thread_id": "t"}, {"status": "failed"}):
            assert ids(history.list_workflow_runs(**how).runs) == ["w9"]

    @pytest.mark.parametrize(
        ("call", "says"),
        [
            (lambda h: h.upsert_agent_run("r"), "kind: Field required"),
            (lambda h: h.upsert_agent_run("r", kind="robot"), "kind"),
            (lambda h: h.upsert_agent_run("r", kind="subagent", sumary="x"), "Did you mean 'summary'"),
            (lambda h: h.upsert_agent_run("r", kind="subagent", metadata={"x": {1}}), "metadata.x"),
            (lambda h: h.upsert_workflow_run("r", definition_id="d", status="paused"), "status"),
            (lambda h: h.upsert_run_telemetry("r", tool_count=-1), "tool_count"),
            (lambda h: h.list_agent_runs(kind="robot"), "kind"),
        ],
    )
    def test_bad_input(self, history, call, says):
        with pytest.raises(InvalidInput, match=says):
            call(history)
        assert history.list_agent_runs().total == history.list_workflow_runs().total == 0


class TestEvents:
    def test_sequences_are_per_run_and_never_reused(self, history):
        events = [history.append_run_event(run, "tick", {"n": n}) for n, run in enumerate("aaba")]
        assert [event.sequence for event in events] == [1, 2, 1, 3]
        assert history.list_recent_run_events("a", after_sequence=1) == [events[1], events[3]]
        assert history.prune_run_events_before(at(1)) == 4
        assert history.append_run_event("a", "tick").sequence == 4

    def test_refused_event_takes_no_number(self, history):
        deep = []
        for _ in range(5000):
            deep = [deep]
        with history.with_transaction():
            for payload in (object(), deep):
                with pytest.raises(InvalidInput, match="payload"):
                    history.append_run_event("r", "tick", payload)
            assert history.append_run_event("r", "tick").sequence == 1

    def test_racing_writers_and_page_sizes(self, history, place):
        def write(_):
            with History(place, fsync=False) as own:
                return [own.append_run_event("r", "tick").sequence for _ in range(251)]

        with ThreadPoolExecutor(4) as pool:
            assert sorted(n for taken in pool.map(write, range(4)) for n in taken) == list(range(1, 1005))
        assert [event.sequence for event in history.list_recent_run_events("r")] == list(range(1, 101))
        assert len(history.list_recent_run_events("r", limit=9999)) == 1000


WORK = """
(who,) = args
session.record_session_start(workspace, who, "a", "A", who)
for status in ("pending", "running", "awaiting_user", "paused", "completed"):
    session.upsert_agent_run(workspace, f"{who} {status}", kind="subagent", status=status)
for status in ("pending", "running", "failed"):
    session.upsert_workflow_run(workspace, f"{who} flow {status}", definition_id="d", status=status)
"""


class TestRecovery(WithShortLeases):
    def test_interrupts_the_dead_and_spares_the_living(self, history, place, clock):
        with holding(place, WORK, "live"):
            with holding(place, WORK, "dead"):
                assert history.recover_orphans().total == 0
            clock.now = at(7)
            report = history.recover_orphans()
            assert history.recover_orphans().total == 0
            if history.workspace:
                assert len(list((place / "owners").iterdir())) == 1
            else:
                with history.with_connection() as con:
                    assert con.execute("SELECT count(*) FROM owners").get == 1
        assert (report.sessions, report.agent_runs) == (["dead"], ["dead pending", "dead running"])
        assert (report.workflow_runs, report.total) == (["dead flow pending", "dead flow running"], 5)
        runs = (
            history.list_agent_runs(status="interrupted").runs + history.list_workflow_runs(status="interrupted").runs
        )
        assert [run.completed_at for run in runs] == [history.get_session("dead").ended_at] * 4 == [at(7)] * 4

    def test_agent_runs_alone(self, history, place):
        with holding(place, WORK, "dead"):
            pass
        assert (history.interrupt_orphaned_agent_runs(), history.interrupt_orphaned_agent_runs()) == (2, 0)
        assert history.get_session("dead").status == history.get_workflow_run("dead flow running").status == "running"

    def test_setting_the_status_takes_a_run_unless_it_is_unowned(self, history, place):
        for id in ("annotated", "taken", "reclaimed"):
            history.upsert_agent_run(id, kind="subagent", status="paused" if id == "taken" else "running")
        history.upsert_agent_run("reclaimed", owned=False)
        with holding(
            place,
            """
            session.upsert_agent_run(workspace, "annotated", summary="seen")
            session.transition_agent_run_status(workspace, "taken", "running")
            session.upsert_agent_run(workspace, "reclaimed", owned=True)
            session.upsert_workflow_run(workspace, "unowned", definition_id="d", owned=False)
            session.upsert_workflow_run(workspace, "unowned", status="running")
            """,
        ):
            pass
        report = history.recover_orphans()
        assert (report.agent_runs, report.workflow_runs) == (["taken", "reclaimed"], [])
