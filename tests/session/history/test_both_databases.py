"""The same calls on SQLite and on PostgreSQL give the same answers."""

import random

import pytest

from perdure_session import History, InvalidInput, Message, PerdureError, Session

from .history_support import T0, found, start

SAMPLE = f"""
the order refund Café cafe\u0301 STRASSE Straße C++ foo-bar it's a\\b x:* 1.5 &|! Привет мир Σίσυφος
مرحبا שלום किताब 서울 東京 京都 行きます カタカナ ข้าว ສະບາຍດີ ខ្មែរ မြန်မာ ﬁne ＡＢＣ ½ ﷺ 🦀
nul\0byte \uffff0 \uffff half\ud83d {"x" * 70} {"é" * 70}
"""
WORDS = SAMPLE.split()


@pytest.fixture
def both(tmp_path, new_url, clock):
    with History(tmp_path, clock=clock, fsync=False) as sqlite, History(new_url(), clock=clock) as postgres:
        yield sqlite, postgres


def agreed(both, operation, *args, **kwargs):
    answers = []
    for history in both:
        try:
            answers.append(getattr(history, operation)(*args, **kwargs))
        except PerdureError as error:
            answers.append(type(error))
    assert answers[0] == answers[1], (operation, args, kwargs)
    return answers[0]


@pytest.mark.parametrize("size", [61, 10**9])
def test_searches_have_the_same_results_ranking_and_snippets(both, size):
    def text(rng, length):
        return "".join(word + rng.choice([" ", " ", "", ", "]) for word in rng.choices(WORDS, k=length))

    for history in both:
        rng = random.Random(size)
        with history.with_transaction():
            history.set_fts_snippet_bytes(size)
            for n in range(20):
                start(history, f"s{n}", *(text(rng, rng.randrange(20)) for _ in range(4)), thread_id=f"t{n % 3}")
            history.record_message("s0", "user", text(rng, 2500))
    totals = []
    for _ in range(80):
        how = {"order": rng.choice(["newest", "relevance"]), "thread_id": rng.choice([None, "t0"]), "limit": 4}
        totals.append(agreed(both, "search_sessions", text(rng, rng.randint(1, 3)), **how).total)
    assert sum(map(bool, totals)) > 25


def test_a_word_weighs_the_same_when_it_is_recent_or_in_long_messages(both):
    for history in both:
        with history.with_transaction():
            start(history, "long", *["long " * 2100] * 2)
        with history.with_transaction():
            start(history, "s")
            with history.with_connection() as con:
                con.executemany(
                    "INSERT INTO messages (session, role, created_at, content) VALUES (2, 'user', ?, ?)",
                    [(T0.isoformat(), text) for text in ["old"] * 4000 + ["long"] * 997 + ["recent"] * 500],
                )
    for query in ("recent", "long", "old", "old recent"):
        assert agreed(both, "search_sessions", query).total


def test_every_character_finds_itself(both):
    codes = [*range(0x80, 0x3400), *range(0xA000, 0xAC00), *range(0xF900, 0x10000), *range(0x1D400, 0x1F300)]
    lines = [" ".join(map(chr, codes[at : at + 700])) for at in range(0, len(codes), 700)]
    for history in both:
        with history.with_transaction():
            start(history, "s", *(f"anchor {line}" for line in lines))
    for line in lines:
        assert agreed(both, "search_sessions", "anchor-" + line.replace(" ", "-"), limit=0).total == 1


@pytest.mark.parametrize("odd", ["a\0b", "\uffff", "\uffff0", "\0\uffff1\uffff", "a\ud800"])
def test_awkward_characters_in_every_id_and_text(both, odd):
    texts = dict.fromkeys(["thread_id", "source_channel", "model", "transcript_path"], odd)
    session = Session(
        id="in", agent_definition_id="a", agent_definition_name="A", session_key="k", status="failed", started_at=T0
    )
    agreed(both, "record_session_start", "a", "a", "A", "k")
    agreed(both, "record_session_start", odd, odd, odd, odd, **texts)
    agreed(both, "record_session_start", "child", "a", "A", "k", parent_session_id=odd)
    agreed(both, "record_message", odd, odd, odd, model=odd, tool_call_id=odd, input_tokens=1)
    agreed(both, "record_message", "a", "user", odd)
    agreed(both, "record_tool_call", odd, odd, odd, odd, status=odd)
    agreed(both, "record_tool_call", "a", "tool", odd, odd)
    agreed(both, "import_session", session, [Message.model_construct(role="user", content=odd)])
    agreed(both, "upsert_agent_run", odd, kind="subagent", parent_thread_id=odd, summary=odd, metadata={odd: odd})
    agreed(both, "upsert_workflow_run", odd, definition_id=odd, input=odd, child_run_ids=[odd])
    agreed(both, "upsert_run_telemetry", odd, model=odd, error=odd)
    agreed(both, "upsert_agent_team", odd, lead_agent_id=odd)
    agreed(both, "upsert_agent_team_member", odd, team_id=odd, name=odd)
    agreed(both, "upsert_agent_team_task", "first", team_id=odd, title=odd, depends_on=[odd])
    agreed(both, "upsert_agent_team_task", odd, team_id=odd, title=odd, depends_on=["first"])
    agreed(both, "upsert_agent_team_task", odd, team_id=odd, title=odd)
    agreed(both, "claim_agent_team_task", odd, odd, odd, odd)
    agreed(both, "complete_agent_team_task", odd, odd, odd, odd, [odd])
    agreed(both, "append_run_event", "a", "event", {odd: odd})
    agreed(both, "send_agent_team_message", odd, odd, odd, to=odd)
    agreed(both, "list_agent_team_messages", odd, to=odd)
    agreed(both, "search_sessions", odd, agent_id=odd, tool_name=odd, thread_id=odd, source_channel=odd)
    agreed(both, "cost_by", "model")
    for read in ("session", "session_tree", "agent_run", "workflow_run", "agent_team_member", "agent_team_task"):
        agreed(both, f"get_{read}", odd)
    for read in ("messages", "tool_calls", "children", "recent_run_events", "agent_team_tasks"):
        for id in (odd, "a"):
            agreed(both, f"list_{read}", id)
    if odd == "a\ud800":
        assert agreed(both, "get_session", odd) is InvalidInput
    else:
        assert both[1].list_messages(odd)[0].content == both[1].get_session(odd).id == odd


def test_a_message_of_megabytes_is_searched_to_its_end(history):
    start(history, "s", " ".join(f"word{n}" for n in range(150_000)))
    for first in (1_999, 16_383, 149_936):
        assert found(history, "-".join(f"word{n}" for n in range(first, first + 64))) == ["s"]
    assert found(history, "word20001-word20000") == []


def test_each_nul_counts_as_one_byte_of_what_is_indexed(history):
    history.set_fts_snippet_bytes(2000)
    start(history, "s", "\0" * 1993 + "inside outside")
    assert (found(history, "inside"), found(history, "outside")) == (["s"], [])


def test_your_own_sql_arrives_as_written(history):
    start(history, "s\0")
    texts = ["why?", "a +status", "instr(x) LIMIT -1", "json_each(?) \\ AS BLOB", "-- it's $$"]
    quoted = ", ".join("'" + text.replace("'", "''") + "'" for text in texts)
    for block in (history.with_connection, history.with_transaction):
        with block() as con:
            query = f"""SELECT {quoted}, /* who's? */ id, 1 +turn_count AS "what?" FROM sessions -- really?
                WHERE id = ?"""
            assert con.execute(query, ["s\0"]).fetchone() == (*texts, "s\0", 1)
            assert con.execute("SELECT sum(turn_count), avg(turn_count + 0.5) FROM sessions").get == (0, 0.5)


def test_a_transaction_goes_on_after_an_operation_that_the_database_refused(history):
    with history.with_transaction() as con:
        start(history, "s", "before")
        with pytest.raises(InvalidInput, match="input_tokens"):
            history.record_message("s", "user", "refused", input_tokens=-1)
        with pytest.raises(Exception, match="missing"), history.with_transaction():
            history.record_message("s", "user", "undone")
            con.execute("SELECT missing FROM sessions")
        history.record_message("s", "user", "after")
    assert [message.content for message in history.list_messages("s")] == ["before", "after"]
