"""The rules of a transcript session. Those of tool snapshots alone are tested in tests/session/test_tools.py."""

import errno
import os

import pytest

from perdure_session import (
    Compaction,
    DamagedFile,
    InvalidInput,
    InvalidSessionState,
    NotStorable,
    Partial,
    SessionNotFound,
    StaleTranscript,
    StorageError,
    TokenUsage,
    ToolSnapshot,
    ToolSpec,
    TranscriptSession,
    adopt_legacy_transcripts,
    read_transcript,
)
from tests.session.files_support import (
    FIRST,
    SECOND,
    assistant,
    contents,
    copy_sample,
    kill,
    race,
    release,
    rows,
    start,
    system,
    tree,
    user,
)

A, B, C = (ToolSpec(name, f"Does {name}.") for name in "abc")
PREFIX = [system("Be brief.")]


def opened(workspace, stem="chat", **options):
    return TranscriptSession(workspace, stem, agent="gardener", **options)


def say(session, text, tools=(), **options):
    session.commit_turn([*session.history, user(text)], tools=tools, **options)


def kinds(path):
    return ["meta" if "_meta" in row else row.get("kind") or row["role"] for row in rows(path)]


def adopt(workspace, stem="chat"):
    return adopt_legacy_transcripts(workspace, stem, thread_id="thread-allotment", agent="gardener")


@pytest.fixture
def garden(tmp_path):
    return copy_sample("tinyagents", tmp_path)


@pytest.fixture(params=["file", "memory"])
def anywhere(request, tmp_path):
    return tmp_path if request.param == "file" else None


class TestATurnIsOneWrite:
    def test_the_order_of_its_lines(self, tmp_path):
        session = opened(tmp_path, prefix=PREFIX)
        assert not any(tmp_path.iterdir())
        say(session, "one", [A], usage=TokenUsage(input=5, cost_usd=0.5))
        before = session.path.read_bytes()
        session.commit_turn([*session.history, assistant("two", usage=TokenUsage(input=2))], tools=[A], partial="thr")
        assert kinds(session.path) == ["meta", "system", "user", "tools", "assistant", "meta", "assistant", "tools"]
        assert session.path.read_bytes().startswith(before)
        meta = read_transcript(session.path).meta
        assert (meta.turn_count, meta.input_tokens, meta.charged_amount_usd) == (2, 7, 0.5)
        assert list(tree(tmp_path)) == [session.path]

    def test_a_crash_at_any_byte_leaves_the_whole_turn_or_none(self, tmp_path):
        say(session := opened(tmp_path), "one", [A])
        path, before, old = session.path, session.path.read_bytes(), read_transcript(session.path)
        session.commit_turn([*session.history, user("塩\n}"), assistant("two")], tools=[B])
        whole = path.read_bytes()
        for cut in range(len(before), len(whole) - 1):
            path.write_bytes(whole[:cut])
            found = read_transcript(path)
            assert (found.meta, found.messages, found.tools) == (old.meta, old.messages, old.tools)
            if b"\n" in whole[cut - 2 : cut + 2]:
                say(opened(tmp_path), "again")
                assert contents(opened(tmp_path).history) == ["one", "again"]
        path.write_bytes(whole[:-1])
        say(opened(tmp_path), "again")
        assert contents(opened(tmp_path).history) == ["one", "塩\n}", "two", "again"]

    def test_a_torn_tail_is_ended_first(self, garden):
        session = opened(garden, SECOND)
        before = session.path.read_bytes()
        say(session, "again")
        assert session.path.read_bytes().startswith(before + b"\n")
        transcript = read_transcript(session.path)
        assert (transcript.messages[-1].content, [each.line for each in transcript.skipped]) == ("again", [7])

    @pytest.mark.parametrize("turns", [0, 1])
    def test_a_stale_writer_raises_until_it_resumes(self, tmp_path, turns):
        for _ in range(turns):
            say(opened(tmp_path), "start")
        one, other = opened(tmp_path), opened(tmp_path)
        say(one, "one")
        before = tree(tmp_path)
        with pytest.raises(StaleTranscript):
            say(other, "other")
        assert tree(tmp_path) == before
        other.resume()
        say(other, "other")
        assert contents(opened(tmp_path).history)[turns:] == ["one", "other"]

    @pytest.mark.parametrize("identified", [True, False])
    def test_racing_processes_that_also_compact_lose_no_turn(self, tmp_path, identified):
        code = f"""
            session = TranscriptSession(sys.argv[1], "chat", agent="a", identified={identified})
            for turn in range(12):
                while True:
                    history = [*session.history, Message(role=sys.argv[2], content=str(turn))]
                    if turn % 5 == 4:
                        history[0] = history[0].model_copy(update={{"id": sys.argv[2] + str(turn)}})
                    try:
                        session.commit_turn(history, tools=[], usage=TokenUsage(input=1))
                        break
                    except StaleTranscript:
                        session.resume()
        """
        race(code, 4, tmp_path)
        transcript = read_transcript(opened(tmp_path).path)
        assert (transcript.meta.turn_count, transcript.meta.input_tokens, transcript.skipped) == (48, 48, ())
        for writer in "0123":
            assert [int(each.content) for each in transcript.messages if each.role == writer] == list(range(12))
        assert len(tree(tmp_path)) == (9 if identified else 1)

    def test_a_killed_writer_leaves_every_turn_it_reported_and_no_lock(self, tmp_path):
        code = """
            session = TranscriptSession(sys.argv[1], "chat", agent="a")
            while True:
                session.commit_turn([*session.history, Message(role="user", content="x" * 100_000)], tools=[])
                print(session.committed_turns, flush=True)
        """
        release(writer := start(code, tmp_path))
        reported = [int(writer.stdout.readline()) for _ in range(5)][-1]
        kill(writer)
        session = opened(tmp_path)
        assert session.committed_turns >= reported
        say(session, "after")
        assert set(contents(read_transcript(session.path).messages)) == {"x" * 100_000, "after"}

    @pytest.mark.parametrize("stem", ["../out", "a/b", "a\\b", "/abs", "..", "", "C:x", "a\0b", "x" * 201, "chat.g1"])
    def test_a_stem_cannot_leave_the_folder(self, tmp_path, stem):
        with pytest.raises(InvalidInput):
            opened(tmp_path, stem)


class TestOrdinaryTurnsRecordTheirTools:
    def test_even_when_unchanged(self, tmp_path):
        session = opened(tmp_path)
        assert session.recorded_tools is None
        say(session, "one", [B, A, A])
        say(session, "two", [A, B])
        assert [row["tools"] for row in rows(session.path) if "tools" in row] == [[A.to_json(), B.to_json()]] * 2

    @pytest.mark.parametrize("history", [[user("one"), user("two")], [user("summary")]])
    def test_a_failed_write_changes_nothing(self, tmp_path, monkeypatch, history):
        def full(fd):
            raise OSError(errno.ENOSPC, "No space left on device")

        say(session := opened(tmp_path), "one", [A])
        before = tree(tmp_path)
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
            patch.setattr(os, "fsync", full)
            session.commit_turn(history, tools=[B])
        assert (session.recorded_tools.names, session.committed_turns, tree(tmp_path)) == (("a",), 1, before)
        session.commit_turn(history, tools=[B])
        assert opened(tmp_path).recorded_tools.names == ("b",)

    @pytest.mark.parametrize(
        "extra", [{"x": object()}, {"x": (1,)}, {"x": "\ud800"}, {"_meta": {}}, {"interrupted": True}, {"usage": 3}]
    )
    def test_a_message_that_would_not_come_back_is_refused(self, anywhere, extra):
        session = opened(anywhere)
        with pytest.raises(NotStorable):
            session.commit_turn([user("hi", extra=extra)], tools=[A])
        assert (session.recorded_tools, session.history) == (None, ())


class TestResumeRestoresTools:
    def test_in_another_process(self, tmp_path):
        race(
            'TranscriptSession(sys.argv[1], "chat", agent="a").commit_turn([], tools=[ToolSpec("a", "Does a.")])',
            1,
            tmp_path,
        )
        assert opened(tmp_path).recorded_tools == ToolSnapshot([A])

    def test_from_the_file_being_written_when_history_comes_from_another(self, garden):
        other = garden / "session_raw" / f"{SECOND}.jsonl"
        session = opened(garden, identified=False)
        session.resume(history_from=other)
        assert (len(session.history), session.recorded_tools) == (4, None)
        say(session, "more", [A])
        session = opened(garden)
        session.resume(history_from=other)
        assert (len(session.history), session.recorded_tools.names) == (4, ("a",))


class TestRetention:
    def test_the_first_sample(self, garden):
        offered = [ToolSpec("watering_plan")]
        assert opened(garden, FIRST).tools_for_turn(offered).names == ("watering_plan",)
        sent = opened(garden, FIRST, retain_recorded_tools=True).tools_for_turn(offered)
        assert sent.names == ("frost_dates", "seed_stock", "watering_plan")
        assert sent.retained == ("frost_dates", "seed_stock")

    @pytest.mark.parametrize("retain", [False, True])
    def test_what_is_sent_is_recorded(self, anywhere, retain):
        session, new_b = opened(anywhere, retain_recorded_tools=retain), ToolSpec("b", "Does b better.")
        say(session, "one", [A, B])
        say(session, "two", session.tools_for_turn([new_b]))
        session.resume()
        assert session.recorded_tools.tools == ((A, new_b) if retain else (new_b,))


class TestExactSets:
    @pytest.mark.parametrize("tools", [[], [C]])
    def test_are_never_merged_recorded_or_carried_forward(self, anywhere, tools):
        session, exact = opened(anywhere, retain_recorded_tools=True), ToolSnapshot(tools, exact=True)
        say(session, "zero", exact)
        assert session.recorded_tools is None
        say(session, "one", [A])
        assert session.tools_for_turn(exact) is exact
        say(session, "two", exact)
        assert session.tools_for_turn([B]).names == ("a", "b")
        if anywhere:
            assert kinds(session.path).count("tools") == 1


class TestCompaction:
    def test_an_identified_session_starts_a_generation(self, tmp_path):
        session = opened(tmp_path, prefix=PREFIX)
        say(session, "one", [A], usage=TokenUsage(input=3))
        first, before = session.path, session.path.read_bytes()
        session.commit_turn([system("Summary")], tools=[B])
        assert (session.path.name, first.read_bytes()) == ("chat.g1.jsonl", before)
        assert kinds(session.path) == ["meta", "system", "system", "tools"]
        session.commit_turn([user("Shorter")], tools=[C])
        first.unlink()
        resumed = opened(tmp_path)
        meta = read_transcript(resumed.path).meta
        assert (meta.session_id, meta.parent_session_id, meta.input_tokens) == ("chat.g2", "chat.g1", 3)
        assert (contents(resumed.messages), resumed.committed_turns) == (["Be brief.", "Shorter"], 3)
        assert resumed.recorded_tools.names == ("c",)

    @pytest.mark.parametrize("changed", [user("two"), assistant("one"), user("one", id="m")])
    def test_any_other_appends_a_record(self, tmp_path, changed):
        say(session := opened(tmp_path, identified=False), "one")
        session.commit_turn([changed], tools=[])
        transcript = read_transcript(tmp_path / "session_raw" / "chat.jsonl")
        assert transcript.messages == (changed,) and isinstance(transcript.display[-1], Compaction)

    def test_only_role_content_and_id_are_compared(self, tmp_path):
        say(session := opened(tmp_path), "one")
        session.commit_turn([user("one", model="other"), user("two")], tools=[])
        assert session.path.name == "chat.jsonl" and "compaction" not in kinds(session.path)

    def test_kept_messages_are_not_paid_for_twice(self, tmp_path):
        old, new = assistant("old", usage=TokenUsage(input=1)), assistant("new", usage=TokenUsage(input=10))
        (session := opened(tmp_path)).commit_turn([user("hi"), old], tools=[])
        session.commit_turn([old, new], tools=[])
        assert read_transcript(session.path).meta.input_tokens == 11

    def test_after_an_exact_turn_the_successor_gets_the_newest_tools_on_disk(self, tmp_path):
        say(session := opened(tmp_path), "one", [A])
        code = """
            session = TranscriptSession(sys.argv[1], "chat", agent="a")
            session.commit_turn(session.history, tools=[ToolSpec("b", "Does b.")])
        """
        race(code, 1, tmp_path)
        session.commit_turn([user("Summary")], tools=ToolSnapshot([C], exact=True))
        assert session.path.name == "chat.g1.jsonl"
        assert read_transcript(session.path).tools == session.recorded_tools == ToolSnapshot([B])

    def test_a_writer_left_on_the_old_generation_is_stale(self, tmp_path):
        say(one := opened(tmp_path), "one")
        other = opened(tmp_path)
        one.commit_turn([user("Summary")], tools=[])
        other.append_partial("late")
        with pytest.raises(StaleTranscript):
            say(other, "two")
        assert isinstance(read_transcript(one.path).display[-1], Partial)


class TestTheFrozenPrefix:
    def test_the_first_sample_is_resumed_without_repeating_it(self, garden):
        session = opened(garden, FIRST)
        assert (len(session.prefix), len(session.history), session.committed_turns) == (1, 5, 3)
        say(opened(garden, FIRST, prefix=[system(session.prefix[0].content)]), "more")
        assert contents(opened(garden, FIRST).messages) == [*contents(session.messages), "more"]

    def test_without_a_count_it_is_the_leading_system_messages(self, garden):
        path = garden / "session_raw" / f"{FIRST}.jsonl"
        path.write_bytes(path.read_bytes().replace(b'"prefix_message_count":1,', b""))
        assert len(opened(garden, FIRST).prefix) == 2

    def test_a_summary_never_joins_an_empty_prefix(self, tmp_path):
        opened(tmp_path).commit_turn([system("Summary")], tools=[])
        assert opened(tmp_path).prefix == ()

    def test_it_may_change_until_a_turn_is_committed(self, anywhere):
        session = opened(anywhere, prefix=[system("Draft")])
        session.set_prefix(PREFIX)
        say(session, "one")
        for other in ([], [system("Be long.")], PREFIX * 2):
            with pytest.raises(InvalidSessionState):
                session.set_prefix(other)
        assert list(session.prefix) == PREFIX

    def test_it_stays_frozen_after_a_restart(self, tmp_path):
        early = opened(tmp_path, prefix=PREFIX)
        race('TranscriptSession(sys.argv[1], "chat", agent="a").commit_turn([], tools=[])', 1, tmp_path)
        with pytest.raises(InvalidSessionState, match="prefix cannot change"):
            opened(tmp_path, prefix=PREFIX)
        with pytest.raises(InvalidSessionState, match="prefix cannot change"):
            say(early, "one")

    def test_resuming_never_swaps_the_hosts_prefix_for_another(self, tmp_path):
        early = opened(tmp_path, prefix=[system("Be long.")])
        say(opened(tmp_path, prefix=PREFIX), "one")
        with pytest.raises(InvalidSessionState, match="prefix cannot change"):
            early.resume()

    def test_a_history_that_repeats_it_is_refused(self, tmp_path):
        session = opened(tmp_path, prefix=PREFIX)
        with pytest.raises(InvalidInput, match="starts with the prefix"):
            session.commit_turn([*session.messages, user("one")], tools=[])


class TestPartials:
    def test_are_shown_but_never_replayed(self, tmp_path):
        say(session := opened(tmp_path), "one")
        opened(tmp_path).append_partial("I was say", request_id="r2")
        say(session, "two")
        transcript = read_transcript(session.path)
        partial = transcript.display[1].message
        assert (partial.role, partial.content, partial.extra) == ("assistant", "I was say", {"request_id": "r2"})
        assert contents(transcript.messages) == ["one", "two"]

    def test_need_a_transcript_unless_empty(self, tmp_path):
        session = opened(tmp_path)
        session.append_partial("")
        with pytest.raises(SessionNotFound):
            session.append_partial("text")
        assert not any(tmp_path.iterdir())


class TestAdoption:
    def test_the_samples(self, garden):
        raw = garden / "session_raw"
        (raw / f"{FIRST}.jsonl").rename(raw / "z_but_older.jsonl")
        before = tree(garden)
        adopted = adopt(garden)
        assert adopted == read_transcript(raw / "chat.jsonl")
        meta = adopted.meta
        assert (len(adopted.messages), adopted.messages[5].content, meta.session_id) == (10, "May Sowing", "chat")
        assert (meta.turn_count, meta.input_tokens, meta.output_tokens, meta.cached_input_tokens) == (4, 550, 94, 128)
        assert (meta.charged_amount_usd, meta.prefix_message_count) == (0.75, 1)
        assert adopted.tools.names == ("seed_stock", "watering_plan")
        assert tree(garden).items() > before.items()

    def test_leaves_out_sub_agents_other_threads_other_agents_and_identified_files(self, garden):
        raw = garden / "session_raw"
        data = (raw / f"{SECOND}.jsonl").read_bytes()
        (raw / f"{SECOND}__helper.jsonl").write_bytes(data)
        (raw / "thread.jsonl").write_bytes(data.replace(b"thread-allotment", b"other"))
        (raw / "agent.jsonl").write_bytes(data.replace(b"gardener", b"cook"))
        (raw / "named.jsonl").write_bytes(data.replace(b'"version":1', b'"session_id":"named"'))
        (raw / "notes.md").write_text("Not a transcript.")
        assert len(adopt(garden).messages) == 10

    def test_never_overwrites(self, garden):
        say(opened(garden), "mine")
        before = tree(garden)
        assert adopt(garden) is None and tree(garden) == before

    def test_nothing_to_adopt_writes_nothing(self, tmp_path):
        assert adopt(tmp_path) is None and not any(tmp_path.iterdir())

    def test_an_unreadable_candidate_aborts_it(self, garden):
        (garden / "session_raw" / "1775200000_gardener.jsonl").write_bytes(b'{"_meta":{"age')
        before = tree(garden)
        with pytest.raises(DamagedFile, match="1775200000_gardener"):
            adopt(garden)
        assert tree(garden) == before

    def test_of_racing_processes_one_adopts(self, garden):
        code = """
            adopted = adopt_legacy_transcripts(sys.argv[1], "chat", thread_id="thread-allotment", agent="gardener")
            print(adopted is not None)
        """
        assert sorted(race(code, 3, garden)) == ["False", "False", "True"]
        assert len(opened(garden).messages) == 10
