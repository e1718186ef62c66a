"""Transcripts as tinyagents itself writes them, which differ from those that Perdure writes."""

import json

import pytest

from perdure import Image
from perdure.agents.conversation.foreign import as_messages
from perdure_session import (
    FileSessionStore,
    Message,
    export_session,
    import_path,
    load_conversation,
    read_transcript,
)
from perdure_session.message import as_message
from tests.session.files_support import FIRST, SAMPLES, on_one_database

URL = "data:image/png;base64,AAAA"
RYE = {"id": "c1", "name": "stock", "arguments": '{"item": "rye"}'}
OATS = {"id": "c2", "name": "price", "arguments": '{"item": "oats"}'}
WRITTEN = (
    'Looking.<tool_call>{"name": "stock", "arguments": {"item": "rye"}}</tool_call>\n'
    '<tool_call>\n{"name": "price", "arguments": {"item": "oats"}}\n</tool_call>'
)


@pytest.fixture
def write(tmp_path):
    def transcript(stem, *rows, at="06:00", **meta):
        head = {"version": 1, "agent": "main", "dispatcher": "xml", "thread_id": "t", "turn_count": 1}
        head |= {"created": "2026-10-01T06:00:00Z", "updated": f"2026-10-01T{at}:00Z"}
        head |= dict.fromkeys(["input_tokens", "output_tokens", "cached_input_tokens", "charged_amount_usd"], 0)
        path = tmp_path / "in" / "session_raw" / f"{stem}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in [{"_meta": head | meta}, *rows]))
        return path

    return transcript


def row(role, content, **more):
    return {"role": role, "content": content, **more}


def paid(content, request, tokens):
    usage = {"input": tokens, "output": 2, "cached_input": 1, "context_window": 0, "cost_usd": 0.25}
    return row("assistant", content, usage=usage, model="m" if tokens == 1 else "", request_id=request)


def results(first, second, **more):
    blocks = (
        f"<tool_result{first}>\n12 &lt;/tool_result> &lt; 13\n</tool_result>\n<tool_result{second}>\n</tool_result>"
    )
    return row("user", f"[Tool results]\n{blocks}\n", **more)


@on_one_database
def test_spend_in_the_rows_is_counted_once_across_compactions_and_generations(history, write):
    compaction = {"kind": "compaction", "replacement": [paid("Short", "r1", 1), paid("Two", "r2", 10)]}
    write("s", row("user", "Hi"), paid("A long reply", "r1", 1), compaction, session_id="s")
    path = write("s.g1", paid("2", "r2", 10), paid("Three", "r3", 100), session_id="s.g1", parent_session_id="s")
    import_path(history, path.parent)
    first, second = history.get_session("s"), history.get_session("s.g1")
    assert (first.input_tokens, first.output_tokens, first.cached_input_tokens, first.cost_usd) == (11, 4, 2, 0.5)
    assert (first.model, second.input_tokens, history.get_session_tree("s").total.cost_usd) == ("m", 100, 0.75)


FAILED = {"extra_metadata": {"openhuman_tool_failures": {"c2": {"detail": "None"}}}}
BY_ID = results(' id="c1"', ' id="c2"', **FAILED)
BY_NAME = results(' name="stock" status="ok"', ' name="price" status="error"')


@pytest.mark.parametrize(
    ("on_reply", "given_back", "on_answer"),
    [
        ([RYE, OATS], BY_ID, []),
        ([RYE, OATS], BY_NAME, [RYE, OATS]),
        ([], BY_ID, [OATS, RYE]),
        ([], BY_NAME, [RYE, OATS]),
        ([], BY_ID, []),
        ([], BY_NAME, []),
    ],
)
@on_one_database
def test_results_in_text_answer_their_calls_wherever_those_were_recorded(
    history, write, on_reply, given_back, on_answer
):
    asking, answer = row("assistant", WRITTEN, tool_calls=on_reply), row("assistant", "Yes.", tool_calls=on_answer)
    path = write("s", *[row("user", "Any rye?"), asking, given_back, answer] * 2)
    assert (import_path(history, path).tool_calls, import_path(history, path).messages) == (4, 0)
    output = "12 </tool_result> &lt; 13"
    assert [
        (each.tool_name, each.tool_input, each.tool_output, each.status) for each in history.list_tool_calls("s")
    ] == [
        ("stock", RYE["arguments"], output, "ok"),
        ("price", OATS["arguments"], "", "error"),
    ] * 2
    assert [(each.role, each.content, len(each.tool_calls)) for each in load_conversation(history, "s")] == [
        ("user", "Any rye?", 0),
        ("assistant", WRITTEN, 2),
        ("tool", output, 0),
        ("tool", "", 0),
        ("assistant", "Yes.", 0),
    ] * 2


ROWS = [row("user", f"Any of this?[OH_IMAGE:{URL}]"), row("assistant", WRITTEN), BY_NAME]


@on_one_database
def test_a_turn_in_a_text_dialect_is_imported_once_as_it_grows(history, write):
    rows = [*ROWS, row("assistant", "Yes.", tool_calls=[RYE, OATS])] * 2
    added = [import_path(history, write("s", *rows[:count])).messages for count in range(1, len(rows) + 1)]
    assert (added, len(history.list_tool_calls("s"))) == ([1, 1, 2, 1] * 2, 4)


@on_one_database
def test_rows_that_format_1_imported_as_they_were_written_are_not_imported_again(history, write):
    import_path(history, write("s", session_id="s"))
    history.import_session(history.get_session("s"), [Message(**each) for each in ROWS])
    assert import_path(history, write("s", *ROWS, row("assistant", "Yes."), session_id="s")).messages == 1


@on_one_database
def test_what_stands_beside_results_in_text_is_kept(history, write):
    given_back = row("user", f"[Tool results]\n<tool_result>\nShot\n</tool_result>\nBe brief.[OH_IMAGE:{URL}]")
    asking, quoted = row("assistant", "<tool_call>shoot[left|2]</tool_call>"), row("user", "[Tool results] means what?")
    import_path(history, write("s", asking, given_back, quoted))
    reply, result, beside, question = as_messages(load_conversation(history, "s"))
    assert (reply.tool_calls[0].arguments, result.tool_name, result.content) == ("[left|2]", "shoot", "Shot")
    assert (beside.content, beside.images, question.content) == (
        "Be brief.",
        (Image(url=URL, at=9),),
        quoted["content"],
    )


def test_calls_in_an_envelope_need_no_text_beside_them(write):
    envelope = json.dumps({"tool_calls": [RYE | {"arguments": {"item": "rye"}}]})
    own_text = '{"tool_calls": [1]}'
    asking, other = read_transcript(write("s", row("assistant", envelope), row("assistant", own_text))).messages
    assert (asking.content, asking.tool_calls[0].model_dump(), other.content) == ("", RYE, own_text)


@on_one_database
def test_sub_agents_are_found_by_thread_under_the_generation_that_called_them(history, write):
    def child(stem, created, thread):
        return write(stem, row("user", stem), agent="scout", created=f"2026-10-01T{created}:00Z", thread_id=thread)

    write("t.another", agent="another", session_id="t.another", at="06:01")
    write("t.main", session_id="t.main")
    write("t.main.g1", session_id="t.main.g1", parent_session_id="t.main", at="07:00")
    callers = {
        child("1_main__2_scout", "06:30", "t"): "t.main",
        child("1_main__2_scout__3_scout", "06:31", "t"): "1_main__2_scout",
        child("4_main__5_scout", "07:30", "t-subagent-r1"): "t.main.g1",
        child("4_main__6_scout", "07:31", "a worker's"): "t.main.g1",
        child("7_main__8_scout", "07:32", "elsewhere"): None,
    }
    import_path(history, next(iter(callers)).parent)
    assert {path: history.get_session(path.stem).parent_session_id for path in callers} == callers


@on_one_database
def test_pictures_keep_their_places_and_other_media_are_named(history, write):
    parts = [{"type": "text", "text": "Is "}, {"type": "image", "url": URL}, {"type": "text", "text": " rye?"}]
    sound = {"type": "audio", "source": {"type": "path", "path": "notes/1.ogg"}, "mime_type": "audio/ogg"}
    path = write(
        "s",
        row("user", "Is  rye?", v=2, shape="user_parts", parts=parts),
        row("user", f"Is [OH_IMAGE:{URL}] rye?"),
        row("user", json.dumps({"_tinyagents_media_parts": [*parts, sound]})),
        row("user", "[OH_IMAGE:uploads/a.png]"),
        row("user", "See", v=2, shape="user_parts", parts=parts[1:2]),
    )
    import_path(history, path)
    picture = (Image(url=URL, at=3),)
    for messages in (read_transcript(path).messages, load_conversation(history, "s")):
        assert [(each.content, each.images) for each in as_messages(messages)] == [
            ("Is  rye?", picture),
            ("Is  rye?", picture),
            ("Is  rye?[AUDIO:notes/1.ogg]", picture),
            ("[IMAGE:uploads/a.png]", ()),
            ("See", picture),
        ]


@on_one_database
def test_an_agents_picture_is_exported_as_a_part(history, tmp_path):
    [said] = as_messages([{"role": "user", "content": ["Is", Image(url=URL), "rye?"]}])
    started = history.record_session_start("s", "a", "A", "s")
    history.import_session(started.model_copy(update={"id": "copy"}), [as_message(said)])
    [exported] = read_transcript(export_session(history, "copy", tmp_path / "out", "tinyagents")).messages
    assert [part["type"] for part in exported.extra["parts"]] == ["text", "image", "text"]
    assert as_messages([exported]) == [said]


def test_recorded_tools_are_kept_and_exported(history, tmp_path):
    import_path(history, SAMPLES / "tinyagents")
    recorded = read_transcript(SAMPLES / "tinyagents" / "session_raw" / f"{FIRST}.jsonl").tools
    assert history.get_import_details(FIRST) == {"tools": recorded.to_json()}
    assert read_transcript(export_session(history, FIRST, tmp_path / "out", "tinyagents")).tools == recorded


def test_a_tars_goal_and_plan_are_kept_and_the_goal_is_exported(history, tmp_path):
    store = FileSessionStore(tmp_path / "in")
    chat = store.set_goal(store.create("Bake").id, "Forty loaves")
    plan = {"plan": {"goal": "Order rye"}, "tasks": []}
    store.transcript_path(chat.id).with_suffix(".tasks.json").write_text(json.dumps(plan))
    import_path(history, store.folder)
    details = history.get_import_details(chat.id)
    assert (details["goal"]["description"], details["tasks"]) == ("Forty loaves", plan)
    export_session(history, chat.id, tmp_path / "out", "tars")
    assert FileSessionStore(tmp_path / "out").get(chat.id).goal == chat.goal
    store.clear_goal(chat.id)
    import_path(history, store.folder)
    assert "goal" not in history.get_import_details(chat.id)
