from datetime import timedelta

import pytest

from perdure_session import InvalidInput, RetentionReport

from .history_support import T0, at, found, ids, index_size, start

JUST_AFTER = T0 + timedelta(microseconds=1)


def ended(history, id, when=T0, **more):
    start(history, id, f"{id}text", **more)
    history.record_tool_call(id, f"{id}tool")
    history.record_session_end(id, ended_at=when)


def observed(history, run_id):
    history.append_run_event(run_id, "tick")
    history.upsert_run_telemetry(run_id, tool_count=1)


class TestRetention:
    def test_sessions_go_with_their_rows_and_index_entries(self, history):
        ended(history, "old")
        ended(history, "child", at(60), parent_session_id="old")
        start(history, "running", started_at=at(-999))
        assert history.prune_sessions_before(T0) == 0
        assert history.prune_sessions_before(JUST_AFTER) == 1
        page = history.list_sessions()
        assert (ids(page.sessions), page.total) == (["child", "running"], 2)
        assert history.get_session("child").parent_session_id is None
        with history.with_connection() as con:
            assert con.execute("SELECT (SELECT count(*) FROM messages), (SELECT count(*) FROM tool_calls)").get == (
                1,
                1,
            )
        assert (index_size(history), found(history, "oldtext"), found(history, "childtext")) == (4, [], ["child"])

    def test_parent_and_child_are_both_counted(self, history):
        ended(history, "parent")
        ended(history, "child", parent_session_id="parent")
        assert (history.prune_sessions_before(at(1)), index_size(history)) == (2, 0)

    def test_tool_calls_of_running_sessions_are_spared(self, history):
        ended(history, "old")
        start(history, "running")
        history.record_tool_call("running", "oldtool")
        assert [history.prune_tool_calls_before(cutoff) for cutoff in (T0, JUST_AFTER)] == [0, 1]
        assert (found(history, "oldtool"), found(history, "oldtext")) == (["running"], ["old"])

    def test_events_and_telemetry_of_unfinished_runs_are_spared(self, history):
        spared = ["pending", "running", "awaiting_user", "paused"]
        terminal = ["completed", "failed", "cancelled", "interrupted"]
        for status in spared + terminal:
            history.upsert_agent_run(status, kind="subagent", status=status)
        history.upsert_workflow_run("flow", definition_id="d", status="running")
        history.upsert_workflow_run("done flow", definition_id="d", status="completed")
        history.upsert_agent_team("team", lead_agent_id="lead")
        history.upsert_agent_team("closed team", lead_agent_id="lead", status="closed")
        spared += ["flow", "team"]
        runs = [*spared, *terminal, "done flow", "closed team", "unlisted"]
        for run in runs:
            observed(history, run)
        for prune in (history.prune_run_events_before, history.prune_run_telemetry_before):
            assert [prune(cutoff) for cutoff in (T0, JUST_AFTER)] == [0, 7]
        assert [run for run in runs if history.list_recent_run_events(run)] == spared
        assert [run for run in runs if history.get_run_telemetry(run)] == spared

    def test_trim_drops_the_oldest_and_unlinks_their_calls(self, history):
        start(history, "other", "one")
        start(history, "s", "one", "two", "three")
        for message in history.list_messages("s"):
            history.record_tool_call("s", "tool", message_id=message.id)
        assert [history.trim_session_messages("s", keep) for keep in (9, 1, 1)] == [0, 2, 0]
        (kept,) = history.list_messages("s")
        assert [call.message_id for call in history.list_tool_calls("s")] == [None, None, kept.id]
        assert (found(history, "one"), found(history, "three")) == (["other"], ["s"])

    def test_rows_deleted_in_the_transaction_that_added_them(self, history):
        with history.with_transaction():
            start(history, "s", "one", "two")
            history.trim_session_messages("s", 1)
        assert (found(history, "one"), found(history, "two"), index_size(history)) == ([], ["s"], 2)

    def test_apply_retention_counts_no_cascaded_row(self, history, clock):
        ended(history, "old")
        ended(history, "recent", at(100))
        observed(history, "run")
        clock.now = at(100)
        report = history.apply_retention(timedelta(seconds=50))
        assert report == RetentionReport(sessions=1, messages=0, tool_calls=1, run_events=1, run_telemetry=1)
        assert (report.total, history.apply_retention(at(50)).total) == (4, 0)

    def test_apply_retention_is_one_transaction(self, history):
        ended(history, "old")
        observed(history, "run")
        with history.with_connection() as con:
            con.execute("CREATE TABLE pinned (run_id TEXT REFERENCES run_telemetry (run_id))")
            con.execute("INSERT INTO pinned VALUES ('run')")
        with pytest.raises(InvalidInput, match=r"(?i)foreign key"):
            history.apply_retention(at(1))
        with history.with_connection() as con:
            con.execute("DROP TABLE pinned")
        assert found(history, "oldtext") == ["old"]

    def test_slips_that_would_delete_too_much_are_refused(self, history):
        ended(history, "s")
        for cutoff in (timedelta(days=-30), at(9).replace(tzinfo=None), 30):
            with pytest.raises(InvalidInput):
                history.apply_retention(cutoff)
        with pytest.raises(InvalidInput, match="keep_last"):
            history.trim_session_messages("s", -1)
        assert index_size(history) == 3
