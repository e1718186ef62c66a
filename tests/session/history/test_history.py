import inspect
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import apsw
import pytest

import perdure_session as session
from perdure_session import History, InvalidInput, NewerFormat, SessionNotFound, StorageError, ToolRequest
from perdure_session.mirror.mirror import Mirror

from .history_support import T0, WithShortLeases, at, found, holding, ids, index_size, start


class TestDatabase:
    def test_is_created_on_first_use(self, tmp_path):
        path = session.db_path(tmp_path / "new")
        assert path == tmp_path / "new" / "session_db" / "sessions.db"
        assert not path.exists()
        with session.with_connection(tmp_path / "new") as con:
            assert (con.pragma("journal_mode"), con.pragma("foreign_keys")) == ("wal", 1)
        assert path.exists()

    def test_newer_schema_is_refused_untouched(self, tmp_path):
        session.record_session_start(tmp_path, "s", "a", "A", "s")
        with session.with_connection(tmp_path) as con:
            con.pragma("user_version", 99)
        before = session.db_path(tmp_path).read_bytes()
        with pytest.raises(NewerFormat, match=r"version 99.*version 2"):
            session.record_message(tmp_path, "s", "user", "hello")
        assert session.db_path(tmp_path).read_bytes() == before

    def test_with_connection_commits_each_statement(self, history, place):
        start(history, "s")
        with pytest.raises(KeyError), session.with_connection(place) as con:
            con.execute("UPDATE sessions SET model = 'kept'")
            raise KeyError
        assert history.get_session("s").model == "kept"

    def test_with_transaction_takes_the_write_lock_first(self, tmp_path):
        with session.with_transaction(tmp_path):
            other = apsw.Connection(str(session.db_path(tmp_path)))
            with pytest.raises(apsw.BusyError):
                other.execute("BEGIN IMMEDIATE")
            other.close()

    def test_functions_join_a_transaction_and_roll_back_with_it(self, place):
        with pytest.raises(KeyError), session.with_transaction(place):
            session.record_session_start(place, "s", "a", "A", "s")
            session.record_message(str(place), "s", "user", "fleeting")
            assert session.search_sessions(place, "fleeting").total == 1
            raise KeyError
        assert session.list_sessions(place).total == 0
        with History(place) as history:
            assert index_size(history) == 0

    def test_inner_block_rolls_back_alone(self, history):
        with history.with_transaction():
            start(history, "s", "before")
            with pytest.raises(KeyError), history.with_transaction():
                history.record_message("s", "user", "undone")
                assert found(history, "before undone") == ["s"]
                raise KeyError
            history.record_message("s", "user", "after")
        assert (found(history, "before after"), found(history, "undone"), index_size(history)) == (["s"], [], 3)

    def test_other_threads_do_not_see_or_wait_for_an_open_transaction(self, history):
        with history.with_transaction(), ThreadPoolExecutor() as pool:
            start(history, "s")
            assert pool.submit(history.list_sessions).result().total == 0

    def test_threads_share_a_handle(self, history):
        def work(n):
            start(history, f"s{n}", *(f"word{n}x{i}" for i in range(20)))
            return found(history, f"word{n}x0 word{n}x19")

        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [[f"s{n}"] for n in range(8)]

    def test_cursor_commits_with_its_rows_even_if_killed(self, history, place):
        start(history, "s")
        with holding(
            place,
            """
            from perdure_session.mirror.mirror import Mirror
            from perdure_session import History
            history = type("Both", (Mirror, History), {})(workspace)
            with history.with_transaction():
                history.record_message("s", "user", "first")
                history.set_cursors({"journal": 1})
            unfinished = history.with_transaction()
            unfinished.__enter__()
            history.record_message("s", "user", "second")
            history.set_cursors({"journal": 2})
            """,
        ):
            pass
        assert [message.content for message in history.list_messages("s")] == ["first"]
        with Mirror(place) as mirror:
            assert (mirror.cursor("journal"), index_size(history)) == (1, 2)

    def test_closed_handle_says_so(self, history):
        history.close()
        with pytest.raises(StorageError, match="closed"):
            history.list_sessions()

    def test_every_method_is_also_a_function(self):
        for name in {name for name in dir(History) if not name.startswith("_")} - {"close"}:
            method, function = (list(inspect.signature(getattr(on, name)).parameters) for on in (History, session))
            assert function == ["workspace", *method[1:]]
            assert name in session.__all__
            assert getattr(session, name).__doc__

    def test_import_builds_no_schema(self):
        code = "import perdure_session as s; assert not any(m.__pydantic_complete__ for m in (s.Session, s.AgentRun))"
        assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class TestSessions:
    def test_start_is_running_with_zero_totals(self, history):
        started = start(history, "s", thread_id="t", source_channel="cli", model="m", transcript_path="x.jsonl")
        assert started == history.get_session("s")
        assert (started.status, started.started_at, started.ended_at) == ("running", T0, None)
        totals = (started.turn_count, started.input_tokens, started.output_tokens, started.cached_input_tokens)
        assert (totals, started.cost_usd) == ((0, 0, 0, 0), 0)

    def test_duplicates_and_unknown_parents_raise(self, history):
        start(history, "s")
        with pytest.raises(InvalidInput, match="already exists"):
            start(history, "s")
        for parent in ("ghost", "child"):
            with pytest.raises(SessionNotFound, match=parent):
                start(history, "child", parent_session_id=parent)
        assert history.list_sessions().total == index_size(history) == 1

    @pytest.mark.parametrize(
        "call",
        [
            lambda h: h.get_session("ghost"),
            lambda h: h.record_message("ghost", "user", "hi"),
            lambda h: h.record_tool_call("ghost", "grep"),
            lambda h: h.record_session_end("ghost"),
            lambda h: h.reopen_session("ghost"),
            lambda h: h.get_session_tree("ghost"),
            lambda h: h.trim_session_messages("ghost", 1),
        ],
    )
    def test_unknown_session_raises(self, history, call):
        with pytest.raises(SessionNotFound, match="ghost"):
            call(history)

    def test_end_overwrites_status_and_totals(self, history, clock):
        start(history, "s")
        history.record_session_end(
            "s", "failed", turn_count=9, input_tokens=900, output_tokens=90, cached_input_tokens=9, cost_usd=9.0
        )
        clock.now = at(5)
        ended = history.record_session_end(
            "s", "completed", turn_count=2, input_tokens=100, output_tokens=20, cached_input_tokens=5, cost_usd=0.25
        )
        assert ended == history.get_session("s")
        assert (ended.status, ended.ended_at, ended.cost_usd) == ("completed", at(5), 0.25)
        assert (ended.turn_count, ended.input_tokens, ended.output_tokens, ended.cached_input_tokens) == (2, 100, 20, 5)

    def test_cannot_end_as_running(self, history):
        start(history, "s")
        with pytest.raises(InvalidInput, match="'running' is not a valid status"):
            history.record_session_end("s", "running")

    def test_running_totals_survive_ending_and_reopening(self, history):
        start(history, "s")
        assert (
            history.record_session_totals("s", turn_count=1, input_tokens=10, cost_usd=0.5, model="m").status
            == "running"
        )
        history.record_session_end("s", ended_at=at(9))
        again = history.reopen_session("s")
        assert (again.status, again.ended_at, again.model, again.cost_usd) == ("running", None, "m", 0.5)
        assert [history.list_sessions(status=status).total for status in ("running", "completed")] == [1, 0]

    def test_tokens_without_a_cost_are_not_free(self, history):
        start(history, "s")
        assert history.record_session_end("s", input_tokens=10).cost_usd is None

    def test_listing_is_newest_first_with_ties_by_insertion(self, history):
        for id, second in [("b", 5), ("z", 1), ("a", 5), ("c", 5)]:
            start(history, id, started_at=at(second))
        assert ids(history.list_sessions().sessions) == ["c", "a", "b", "z"]
        page = history.list_sessions(limit=2, offset=1)
        assert (ids(page.sessions), page.total) == (["a", "b"], 4)

    def test_listing_filters_and_children(self, history):
        start(history, "root")
        for id, second in [("late", 9), ("early", 1), ("tied", 1)]:
            start(history, id, parent_session_id="root", started_at=at(second))
        start(history, "grandchild", parent_session_id="late")
        for id in ("root", "early"):
            history.record_session_end(id, "failed")
        assert ids(history.list_children("root")) == ["early", "tied", "late"]
        for filters, expected in [
            ({"status": "failed"}, ["early", "root"]),
            ({"status": "completed"}, []),
            ({"parent_session_id": "root"}, ["late", "tied", "early"]),
            ({"parent_session_id": "root", "status": "failed"}, ["early"]),
        ]:
            page = history.list_sessions(**filters)
            assert (ids(page.sessions), page.total) == (expected, len(expected))

    def test_default_and_largest_pages(self, history):
        with history.with_transaction() as con:
            for n in range(501):
                start(history, f"s{n}")
            for rows in (
                "messages (session, created_at, role, content) VALUES (1, ?, 'user', 'hi')",
                "tool_calls (session, created_at, tool_name, status) VALUES (1, ?, 'grep', 'ok')",
            ):
                con.executemany(f"INSERT INTO {rows}", [(T0.isoformat(),)] * 1001)
        for pages in (history.list_sessions, lambda **how: history.search_sessions("helper", **how)):
            assert (len(pages().sessions), len(pages(limit=9999).sessions), pages().total) == (50, 500, 501)
        for rows in (history.list_messages, history.list_tool_calls):
            assert (len(rows("s0")), len(rows("s0", limit=9999))) == (200, 1000)
            assert ids(rows("s0", limit=2, offset=3)) == [4, 5]

    def test_times_are_stored_in_utc(self, history):
        start(history, "tokyo", started_at=datetime(2026, 3, 1, 20, tzinfo=timezone(timedelta(hours=9))))
        start(history, "london")
        assert ids(history.list_sessions().sessions) == ["london", "tokyo"]
        with history.with_connection() as con:
            assert con.execute("SELECT min(started_at) FROM sessions").get == "2026-03-01T11:00:00.000000+00:00"

    @pytest.mark.parametrize(
        ("call", "says"),
        [
            (lambda h: h.list_sessions(limit=-1), "limit"),
            (lambda h: h.list_sessions(offset=2**70), "cannot take"),
            (lambda h: h.list_sessions(status="complete"), "Did you mean 'completed'"),
            (lambda h: h.record_message("s", "user", "hi", created_at=datetime(2026, 1, 1)), "zone"),
            (lambda h: h.record_message("s", "user", {"text": "hi"}), "content must be text"),
            (lambda h: h.record_message("s", None, "hi"), "role"),
            (lambda h: h.record_message("s", "user", "hi", input_tokens=-1), "input_tokens"),
            (lambda h: h.record_message("s", "user", "hi", cost_usd=float("inf")), "cost_usd"),
            (lambda h: h.record_tool_call("s", "grep", message_id=7), "no message 7"),
            (lambda h: h.record_session_end("s", cost_usd=float("nan")), "cost_usd"),
            (lambda h: start(h, ""), "id"),
            (lambda h: start(h, "\ud800"), "id|surrogate"),
        ],
    )
    def test_bad_input_is_explained_and_changes_nothing(self, history, call, says):
        before = start(history, "s")
        with pytest.raises(InvalidInput, match=says):
            call(history)
        assert (history.list_sessions().sessions, index_size(history)) == ([before], 1)


class TestMessages:
    def test_fields_come_back(self, history):
        start(history, "s")
        request = ToolRequest(id="c1", name="grep", arguments="{")
        asked = history.record_message(
            "s", "assistant", "Looking", model="m", input_tokens=10, output_tokens=2, cost_usd=0.5, tool_calls=[request]
        )
        history.record_message("s", "tool", "none", tool_call_id="c1", created_at=at(3))
        history.record_tool_call("s", "grep", "{", "none", status="timed out", duration_ms=12, message_id=asked)
        ask, answer = history.list_messages("s")
        assert (ask.id, ask.session_id, ask.role, ask.content, ask.model) == (asked, "s", "assistant", "Looking", "m")
        assert (ask.input_tokens, ask.output_tokens, ask.cost_usd, ask.created_at) == (10, 2, 0.5, T0)
        assert (ask.to_message().tool_calls, ask.to_message().usage.input) == ((request,), 10)
        assert (answer.to_message().tool_call_id, answer.created_at, answer.cost_usd) == ("c1", at(3), None)
        (call,) = history.list_tool_calls("s")
        assert (call.message_id, call.tool_name, call.tool_input, call.tool_output) == (asked, "grep", "{", "none")
        assert (call.status, call.duration_ms, call.created_at) == ("timed out", 12, T0)

    def test_ids_increase_even_after_deletion(self, history):
        start(history, "s")
        first = (history.record_message("s", "user", "a"), history.record_tool_call("s", "t"))
        history.record_session_end("s")
        history.prune_sessions_before(at(1))
        start(history, "s")
        assert history.record_message("s", "user", "b") > first[0]
        assert history.record_tool_call("s", "t") > first[1]

    @pytest.mark.parametrize(
        ("output", "stored"),
        [
            ("x" * 32_768, "x" * 32_768),
            ("x" * 32_769, "x" * 32_768 + "\n...[truncated]"),
            ("語" * 11_000, "語" * 10_922 + "\n...[truncated]"),
        ],
        ids=["at the limit", "past it", "inside a character"],
    )
    def test_long_tool_output_is_cut(self, history, output, stored):
        start(history, "s")
        history.record_tool_call("s", "read", tool_output=output)
        assert history.list_tool_calls("s")[0].tool_output == stored

    def test_awkward_text_is_kept(self, history):
        id = "'; DROP TABLE sessions; --"
        start(history, id, "", "nul\0byte", "half \ud83d emoji")
        assert [message.content for message in history.list_messages(id)] == ["", "nul\0byte", "half \ufffd emoji"]
        assert found(history, "byte emoji") == [id]


class TestLiveness(WithShortLeases):
    def test_only_dead_processes_sessions_are_interrupted(self, history, place, clock):
        session.record_session_start(place, "mine", "a", "A", "k")
        with holding(
            place,
            """
            for id in ("orphan", "ended", "adopted", "handed back"):
                session.record_session_start(workspace, id, "a", "A", id)
            session.record_session_start(workspace, "waiting", "a", "A", "k", owned=False)
            session.record_session_end(workspace, "ended")
            session.reopen_session(workspace, "handed back", owned=False)
            """,
        ):
            assert history.mark_interrupted() == 0
        history.reopen_session("adopted")
        clock.now = datetime.now(UTC)
        assert (history.mark_interrupted(), history.mark_interrupted()) == (1, 0)
        (orphan,) = history.list_sessions(status="interrupted").sessions
        assert (orphan.id, orphan.ended_at) == ("orphan", clock.now)

    def test_session_lives_in_a_workspace_that_was_deleted_and_made_again(self, tmp_path):
        for _ in range(2):
            session.record_session_start(tmp_path / "w", "s", "a", "A", "s")
            assert session.mark_interrupted(tmp_path / "w") == 0
            shutil.rmtree(tmp_path / "w")

    @pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
    def test_forked_child_owns_its_own_sessions(self, history, place):
        with holding(
            place,
            """
            import os
            session.record_session_start(workspace, "parent", "a", "A", "k")
            if not os.fork():
                session.record_session_start(workspace, "child", "a", "A", "k")
                os._exit(0)
            os.wait()
            """,
        ):
            assert history.recover_orphans().sessions == ["child"]


def test_arguments_of_a_likely_wrong_shape_are_explained(place, tmp_path):
    with History(place, fsync=False) as history:
        history.record_session_start("s", "agent", "Agent", "s")
        with pytest.raises(InvalidInput, match="must be a ToolRequest"):
            history.record_message("s", "assistant", "", tool_calls=[{"id": "1", "name": "find"}])
        with pytest.raises(InvalidInput, match="not a valid group"):
            history.cost_by(None)
    with pytest.raises(InvalidInput, match="Give a list of folders"):
        session.FileSessionStore(tmp_path).set_work_dirs("s", tmp_path)
