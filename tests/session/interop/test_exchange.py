import json
import shutil
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from perdure_session import (
    DamagedFile,
    FileSessionStore,
    History,
    InvalidInput,
    Message,
    NewerFormat,
    NotFound,
    Partial,
    SessionNotFound,
    TokenUsage,
    ToolRequest,
    TranscriptSession,
    adopt_legacy_transcripts,
    append_message,
    export_session,
    import_path,
    load_conversation,
    read_messages,
    read_transcript,
    render_markdown,
    rewrite_messages,
)
from tests.session.files_support import (
    FIRST,
    MAIN,
    SAMPLES,
    SECOND,
    VARIANTS,
    WORKER,
    assistant,
    contents,
    copy_sample,
    on_one_database,
    race,
    system,
    tree,
    user,
)


@pytest.fixture
def clock():
    """A real one, since a conversation is put in order by its times."""
    return lambda: datetime.now(UTC)


def added(summary):
    return summary.sessions, summary.messages, summary.tool_calls


def everything(history):
    return [
        (each.model_dump(exclude={"transcript_path"}), history.list_messages(each.id), history.list_tool_calls(each.id))
        for each in history.list_sessions().sessions
    ]


def outline(messages):
    return [
        (each.role, each.content, [(call.id, call.name, call.arguments) for call in each.tool_calls], each.tool_call_id)
        for each in messages
    ]


def asking(*ids):
    return assistant("", tool_calls=[ToolRequest(id=each, name="look", arguments="{}") for each in ids])


def answer(call_id, content):
    return Message(role="tool", content=content, tool_call_id=call_id)


def test_the_tars_sample(history):
    before, steps = tree(SAMPLES), []
    summary = import_path(history, SAMPLES / "tars", progress=lambda *step: steps.append(step))
    assert (added(summary), summary.session_ids, summary.skipped, summary.refused) == (
        (2, 12, 1),
        [MAIN, WORKER],
        [],
        [],
    )
    assert (steps[0], steps[-1]) == ((0, 2), (2, 2))
    session = history.get_session(MAIN)
    assert (session.agent_definition_name, session.turn_count, session.cost_usd) == ("main", 3, None)
    assert session.ended_at == datetime(2026, 3, 2, 9, 21, 4, 500_000, tzinfo=UTC)
    [call] = history.list_tool_calls(MAIN)
    assert (call.tool_name, call.tool_input, call.status) == ("read_file", '{"path":"stock.txt"}', "ok")
    assert [each.id for each in history.search_sessions(query="호밀빵").sessions] == [WORKER]
    assert outline(load_conversation(history, MAIN))[4:6] == [
        ("assistant", "", [("call_01", "read_file", '{"path":"stock.txt"}')], None),
        ("tool", "rye: 12 kg (minimum > 20 kg)", [], "call_01"),
    ]
    assert tree(SAMPLES) == before


def test_the_tinyagents_sample(history):
    summary = import_path(history, SAMPLES / "tinyagents")
    assert added(summary) == (2, 15, 2)
    assert [(each.path.stem, each.line) for each in summary.skipped] == [(FIRST, 9), (SECOND, 7)]
    session = history.get_session(FIRST)
    assert (session.agent_definition_id, session.thread_id, session.turn_count) == ("gardener", "thread-allotment", 3)
    assert (session.input_tokens, session.output_tokens, session.cached_input_tokens) == (400, 64, 128)
    assert [(line.key, line.cost_usd) for line in history.cost_by("agent")] == [("gardener", 0.75)]
    calls = [*history.list_tool_calls(FIRST), *history.list_tool_calls(SECOND)]
    assert [(call.tool_name, call.tool_output, call.status) for call in calls] == [
        ("frost_dates", "Last frost: 9 May", "ok"),
        ("watering_plan", "Unknown bed: north", "error"),
    ]
    assert history.list_messages(FIRST)[-1].content == "For tomatoes you would first"
    assert contents(load_conversation(history, FIRST)) == [
        "You help plan a small vegetable garden.",
        "When can I plant beans in Alderwick?",
        "Checking the frost dates.",
        "Last frost: 9 May",
        "Plant them after 9 May.",
        "Summary: beans go in after 9 May.",
        "And courgettes?",
        "A week later, around 16 May.",
        "Name this plan in two words.",
        "May Sowing",
    ]


@pytest.mark.parametrize("variant", VARIANTS)
@on_one_database
def test_a_variant_imports_the_same_and_then_adds_nothing(history, new_place, tmp_path, variant):
    with History(new_place(), fsync=False) as other:
        for name in ("tars", "tinyagents"):
            copy = copy_sample(name, tmp_path, variant)
            import_path(history, SAMPLES / name)
            import_path(other, copy)
            assert added(import_path(history, copy)) == (0, 0, 0)
        assert everything(other) == everything(history)


def test_other_scripts_import_the_same(history, tmp_path):
    folder = copy_sample("tinyagents", tmp_path / "庭 сад")
    path = folder / "session_raw" / f"{SECOND}.jsonl"
    path.write_bytes(
        path.read_bytes().replace(b"north", "север\u2028北 شمال".encode()).replace(b"gardener", "정원사".encode())
    )
    path.rename(path.with_name("정원사.jsonl"))
    assert added(import_path(history, folder)) == (2, 15, 2)
    assert history.list_tool_calls("정원사")[0].tool_output == "Unknown bed: север\u2028北 شمال"


@pytest.mark.parametrize(
    ("path", "ids"),
    [
        ("tars/sessions", [MAIN, WORKER]),
        ("tars/sessions/sessions.json", [MAIN, WORKER]),
        (f"tars/sessions/{WORKER}.jsonl", [WORKER]),
        ("tinyagents/session_raw", [FIRST, SECOND]),
        (f"tinyagents/session_raw/{SECOND}.jsonl", [SECOND]),
    ],
)
@on_one_database
def test_any_part_of_a_store_is_detected(place, path, ids):
    assert import_path(place, SAMPLES / path).session_ids == ids
    assert import_path(place, SAMPLES / path.split("/")[0]).sessions == 2 - len(ids)


def test_a_transcript_is_known_by_what_it_holds_and_not_by_its_name(history, tmp_path):
    def import_as(name, sample):
        return import_path(history, shutil.copy(SAMPLES / sample, tmp_path / name))

    samples = [f"tinyagents/session_raw/{each}.jsonl" for each in (FIRST, SECOND)]
    samples += [f"tars/sessions/{each}.jsonl" for each in (MAIN, WORKER)]
    ids = [import_as("chat.jsonl", sample).session_ids[0] for sample in samples]
    assert ids[0] == "chat" and len(set(ids)) == 4
    again = [import_as("renamed.txt", sample) for sample in samples]
    assert [(each.session_ids[0], added(each)) for each in again] == [(each, (0, 0, 0)) for each in ids]


def test_a_file_that_grew_or_was_rewritten_adds_only_what_is_new(history, tmp_path):
    tars, garden = copy_sample("tars", tmp_path), copy_sample("tinyagents", tmp_path)
    import_path(history, tars)
    import_path(history, garden)
    path = FileSessionStore(tars).transcript_path(WORKER)
    append_message(path, user(""))
    assert added(import_path(history, tars)) == (0, 1, 0)
    rewrite_messages(path, [system("[COMPACTION SUMMARY]"), *read_messages(path)[-2:]])
    assert added(import_path(history, tars)) == (0, 1, 0)

    session = TranscriptSession(garden, SECOND, agent="gardener")
    session.commit_turn([*session.history, asking("c")], tools=[], usage=TokenUsage(input=5))
    assert added(import_path(history, garden)) == (0, 1, 0)
    session.commit_turn([*session.history, answer("c", "A long result")], tools=[])
    assert added(import_path(history, garden)) == (0, 1, 1)
    session.commit_turn([system("Summary"), asking("c"), answer("c", "Shortened"), user("Thanks")], tools=[])
    assert added(import_path(history, garden)) == (0, 2, 0)
    assert history.get_session(SECOND).input_tokens == 155


def test_racing_imports_add_each_row_once(place):
    code = "print(import_path(sys.argv[1], sys.argv[2]).messages)"
    assert sum(map(int, race(code, 3, place, SAMPLES / "tars"))) == 12


@on_one_database
def test_generations_and_sub_agents_are_linked_and_paid_for_once(history, tmp_path):
    def reply(tokens):
        return assistant(f"Reply {tokens}", usage=TokenUsage(input=tokens, cost_usd=tokens))

    session = TranscriptSession(tmp_path, "chat", agent="lead")
    session.commit_turn([user("Hi"), reply(1)], tools=[])
    session.commit_turn([reply(1), reply(2)], tools=[])
    session.commit_turn([reply(2), reply(4)], tools=[])
    TranscriptSession(tmp_path, "chat__helper", agent="helper", identified=False).commit_turn([reply(8)], tools=[])
    import_path(history, session.path)
    import_path(history, tmp_path)
    root = history.get_session_tree("chat")
    nodes = [(depth, node.session.id, node.own.input_tokens) for depth, node in root.walk()]
    assert nodes == [(0, "chat", 1), (1, "chat.g1", 2), (2, "chat.g2", 4), (1, "chat__helper", 8)]
    assert root.total.cost_usd == 15


@on_one_database
def test_an_adopted_transcript_is_not_paid_for_again(history, tmp_path):
    garden = copy_sample("tinyagents", tmp_path)
    adopt_legacy_transcripts(garden, "chat", thread_id="thread-allotment", agent="gardener")
    assert import_path(history, garden).sessions == 3
    assert history.cost_by("agent")[0].cost_usd == 0.75


@pytest.mark.parametrize("parent_of_worker", [None, "gone", MAIN])
def test_parents_in_a_tars_index_land_even_if_missing_or_circular(history, tmp_path, parent_of_worker):
    index = copy_sample("tars", tmp_path) / "sessions" / "sessions.json"
    entries = json.loads(index.read_text())
    entries[MAIN]["parent_session_id"], entries[WORKER]["parent_session_id"] = WORKER, parent_of_worker
    index.write_text(json.dumps(entries))
    for _ in range(2):
        assert import_path(history, index).refused == []
        assert [history.get_session(each).parent_session_id for each in (MAIN, WORKER)] == [WORKER, None]


@on_one_database
def test_a_damaged_file_is_reported_and_the_rest_is_imported(history, tmp_path):
    sessions = copy_sample("tars", tmp_path) / "sessions"
    main, worker, index = sessions / f"{MAIN}.jsonl", sessions / f"{WORKER}.jsonl", sessions / "sessions.json"
    good = main.read_bytes()
    main.write_bytes(good.replace(b'"role":"tool"', b'"role":tool'))
    worker.write_bytes(worker.read_bytes() + b'{"role":"us')
    entries = json.loads(index.read_text())
    index.write_text(json.dumps(entries | {"../out": entries[MAIN] | {"id": "../out"}}))
    summary = import_path(history, sessions)
    assert summary.session_ids == [WORKER]
    assert [(each.path, each.line) for each in summary.skipped] == [(worker, 7)]
    assert [(each.path, each.line) for each in summary.refused] == [(main, 5), (index, None)]
    with pytest.raises(DamagedFile, match="line 5"):
        import_path(history, main)
    main.write_bytes(good)
    assert added(import_path(history, sessions)) == (1, 7, 1)


@on_one_database
def test_a_newer_transcript_is_refused(history, tmp_path):
    path = copy_sample("tinyagents", tmp_path) / "session_raw" / f"{FIRST}.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"version":1', b'"version":7'))
    summary = import_path(history, path.parent)
    assert summary.session_ids == [SECOND] and "version 7" in str(summary.refused[0])
    with pytest.raises(NewerFormat):
        import_path(history, path)


def test_a_path_with_nothing_to_import_creates_no_history(tmp_path):
    with pytest.raises(NotFound):
        import_path(tmp_path, tmp_path / "missing")
    with pytest.raises(InvalidInput, match="nothing to import"):
        import_path(tmp_path, tmp_path)
    assert not any(tmp_path.iterdir())


def test_calls_that_a_host_recorded_beside_its_messages_are_paired(history):
    history.record_session_start("s", "a", "A", "s")
    history.record_message("s", "user", "Go")
    history.record_tool_call("s", "look", '{"at":1}', "Nothing there", status="failed")
    asked = history.record_message("s", "assistant", "", tool_calls=[ToolRequest(id="c", name="pay", arguments="{}")])
    history.record_message("s", "assistant", "Done")
    history.record_tool_call("s", "pay", "{}", "Paid", message_id=asked)
    conversation = load_conversation(history, "s")
    assert outline(conversation) == [
        ("user", "Go", [], None),
        ("assistant", "", [("call_1", "look", '{"at":1}')], None),
        ("tool", "Nothing there", [], "call_1"),
        ("assistant", "", [("c", "pay", "{}")], None),
        ("tool", "Paid", [], "c"),
        ("assistant", "Done", [], None),
    ]
    assert [each.tool_is_error for each in conversation if each.role == "tool"] == [True, False]


def test_a_long_conversation_comes_back_whole(history):
    history.record_session_start("s", "a", "A", "s")
    with history.with_transaction():
        for number in range(2100):
            history.record_message("s", "user", str(number))
    assert contents(load_conversation(history, "s")) == [str(number) for number in range(2100)]
    with pytest.raises(SessionNotFound):
        load_conversation(history, "other")


@settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), st.lists(st.sampled_from("ab"), max_size=2))))
@on_one_database
def test_whatever_was_recorded_each_request_is_followed_by_its_result(history, script):
    session_id = f"s{history.list_sessions().total}"
    with history.with_transaction():
        history.record_session_start(session_id, "a", "A", "s")
        for number, (role, ids) in enumerate(script):
            links = {"tool_call_id": ids[0]} if role == "tool" and ids else {"tool_calls": asking(*ids).tool_calls}
            history.record_message(session_id, role, str(number), **links)
    conversation = load_conversation(history, session_id)
    owed, asked = [], []
    for message in conversation:
        assert (message.role == "tool") == bool(owed)
        if owed:
            assert message.tool_call_id == owed.pop(0) and not message.tool_calls
        owed += [call.id for call in message.tool_calls]
        asked += [call.id for call in message.tool_calls]
    assert not owed and len(asked) == len(set(asked))
    assert sorted(int(text) for text in contents(conversation) if text.isdigit()) == list(range(len(script)))


@pytest.mark.parametrize("format", ["tars", "tinyagents"])
@pytest.mark.parametrize("session_id", [MAIN, WORKER, FIRST, SECOND])
@on_one_database
def test_an_export_imports_as_the_same_conversation(history, new_place, tmp_path, session_id, format):
    def said(messages):
        return [(m.role, m.content, m.tool_name, m.tool_args, m.tool_is_error, m.usage) for m in messages if m.content]

    import_path(history, SAMPLES / "tars")
    import_path(history, SAMPLES / "tinyagents")
    path = export_session(history, session_id, tmp_path / "out", format)
    summary = import_path(again := new_place(), tmp_path / "out")
    assert (summary.session_ids, summary.skipped, summary.refused) == ([path.stem], [], [])
    assert said(load_conversation(again, path.stem)) == said(load_conversation(history, session_id))
    before = tree(tmp_path / "out")
    with pytest.raises(InvalidInput, match="already"):
        export_session(history, session_id, tmp_path / "out", format)
    assert tree(tmp_path / "out") == before


@on_one_database
def test_an_export_can_be_resumed_or_joins_a_store(history, tmp_path):
    import_path(history, SAMPLES / "tinyagents")
    path = export_session(history, FIRST, tmp_path, "tinyagents")
    assert isinstance(read_transcript(path).display[-1], Partial)
    session = TranscriptSession(tmp_path, FIRST, agent="gardener")
    assert (len(session.prefix), len(session.history), session.committed_turns) == (1, 9, 3)
    store = FileSessionStore(copy_sample("tars", tmp_path))
    path = export_session(history, FIRST, store.folder, "tars")
    assert [each.title for each in store.list()] == ["gardener", "main"]
    assert read_messages(path)[-1].content == "May Sowing"


@pytest.mark.parametrize("format", ["tars", "tinyagents"])
@on_one_database
def test_an_id_never_takes_an_export_out_of_its_folder(history, tmp_path, format):
    history.record_session_start("../../out", "a", "A", "key")
    assert export_session(history, "../../out", tmp_path / "to", format).resolve().parent.parent.name == "to"


@on_one_database
def test_markdown_keeps_what_was_said_as_text(history, tmp_path):
    said = "```\n# Heading <script>alert(1)</script> [link](x)\n````\n\x1b[2J"
    history.record_session_start("s", "a", "<b>*A*</b>\n# B", "s")
    history.record_message("s", "user", said)
    history.record_tool_call("s", "![x](y)", "{}", said, status="error")
    markdown = render_markdown(history, "s")
    html = MarkdownIt().render(markdown)
    assert not any(tag in html for tag in ("<script", "<b>", "<em>", "<a ", "<img", "\x1b"))
    assert (html.count("<h1>"), html.count("<h2>"), html.count("alert(1)")) == (1, 3, 2)
    assert "<h2>Error from ![x](y)</h2>" in html
    assert export_session(history, "s", tmp_path / "s.md", "markdown").read_text() == markdown
    with pytest.raises(InvalidInput, match="markdown"):
        export_session(history, "s", tmp_path / "t.md", "markdwn")


@on_one_database
def test_markdown_shows_a_reply_that_was_cut_off(history):
    import_path(history, SAMPLES / "tinyagents")
    ending = "## Assistant (incomplete)\n\n```text\nFor tomatoes you would first\n```\n"
    assert render_markdown(history, FIRST).endswith(ending)


@pytest.mark.parametrize("cost", [None, 0.0, 0.5])
def test_a_cost_that_is_unknown_or_zero_stays_so_through_a_tars_store(new_place, tmp_path, cost):
    used = {"input": 5} if cost is None else {"input": 5, "cost_usd": cost}
    with History(new_place(), fsync=False) as first, History(new_place(), fsync=False) as second:
        started = first.record_session_start("s", "agent", "Agent", "s")
        said = [Message(role="assistant", content="Hello", usage=TokenUsage(**used))]
        first.import_session(started.model_copy(update={"id": "copy"}), said)
        export_session(first, "copy", tmp_path / "store", "tars")
        [arrived] = import_path(second, tmp_path / "store").session_ids
        assert second.get_session(arrived).cost_usd == cost
        assert second.list_messages(arrived)[0].cost_usd == cost


def pay_for_turn(session, question):
    history = [*session.history, user(question), assistant("Noted.")]
    session.commit_turn(history, tools=[], usage=TokenUsage(input=10, cost_usd=1))


def test_an_older_copy_leaves_the_totals_alone(history, tmp_path):
    session = TranscriptSession(tmp_path / "live", "plot", agent="gardener")
    pay_for_turn(session, "Beans?")
    shutil.copytree(tmp_path / "live", tmp_path / "backup")
    pay_for_turn(session, "Peas?")
    import_path(history, tmp_path / "live")
    before = everything(history)
    assert added(import_path(history, tmp_path / "backup")) == (0, 0, 0)
    assert everything(history) == before
    assert history.get_session_tree("plot").total.cost_usd == 2


def test_conversations_with_one_name_and_start_stay_apart(history, tmp_path):
    meta = {"created": "2026-04-01T10:00:00Z"}
    for host in ("north", "south"):
        session = TranscriptSession(tmp_path / host, "1775037600_bot", agent="bot", identified=False, meta=meta)
        pay_for_turn(session, f"Frost in the {host}?")
        [session_id] = import_path(history, tmp_path / host).session_ids
        assert [each.content for each in history.list_messages(session_id)] == [f"Frost in the {host}?", "Noted."]
    assert added(import_path(history, tmp_path / "north")) == added(import_path(history, tmp_path / "south"))
    assert [(line.sessions, line.cost_usd) for line in history.cost_by("agent")] == [(2, 2)]


def test_a_transcript_imported_before_its_first_question_is_still_one_session(history, tmp_path):
    session = TranscriptSession(tmp_path / "live", "plot", agent="gardener", identified=False)
    session.commit_turn([assistant("Good morning.")], tools=[])
    import_path(history, tmp_path / "live")
    pay_for_turn(session, "Beans?")
    assert added(import_path(history, tmp_path / "live")) == (0, 2, 0)


@pytest.mark.parametrize("sample", ["tars", "tinyagents"])
@pytest.mark.parametrize("format", ["tars", "tinyagents"])
@on_one_database
def test_importing_an_export_leaves_its_original_alone(history, tmp_path, sample, format):
    def originals():
        return [(history.get_session_tree(each).own, history.list_messages(each)) for each in ids]

    ids = import_path(history, SAMPLES / sample).session_ids
    before = originals()
    for session_id in ids:
        export_session(history, session_id, tmp_path / "out", format)
    assert not import_path(history, tmp_path / "out").refused
    assert originals() == before


def test_an_export_that_was_continued_adds_only_its_new_turns(history, tmp_path):
    pay_for_turn(TranscriptSession(tmp_path / "live", "plot", agent="gardener"), "Beans?")
    import_path(history, tmp_path / "live")
    export_session(history, "plot", tmp_path / "out", "tinyagents")
    assert added(import_path(history, tmp_path / "out")) == (0, 0, 0)
    pay_for_turn(TranscriptSession(tmp_path / "out", "plot", agent="gardener"), "Beans?")
    assert added(import_path(history, tmp_path / "out")) == (0, 2, 0)
    assert [each.content for each in history.list_messages("plot")] == ["Beans?", "Noted."] * 2
