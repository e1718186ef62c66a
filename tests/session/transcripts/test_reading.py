import json

import pytest

from perdure_session import (
    Compaction,
    DamagedFile,
    Message,
    NewerFormat,
    Partial,
    SessionNotFound,
    TranscriptSession,
    read_transcript,
)
from tests.session.files_support import FIRST, SAMPLES, SECOND, VARIANTS, contents, copy_sample, rows, tree, user

META = (SAMPLES / "tinyagents" / "session_raw" / f"{SECOND}.jsonl").read_bytes().split(b"\n")[0]


@pytest.fixture(params=VARIANTS)
def raw(request, tmp_path):
    return copy_sample("tinyagents", tmp_path, request.param) / "session_raw"


def written(tmp_path, *lines):
    path = tmp_path / "session_raw" / "t.jsonl"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(
        b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)
    )
    return path


def totals(meta):
    return meta.turn_count, meta.input_tokens, meta.output_tokens, meta.cached_input_tokens, meta.charged_amount_usd


def test_the_first_sample(raw, caplog):
    transcript = read_transcript(raw / f"{FIRST}.jsonl")
    assert (transcript.meta.agent, transcript.meta.thread_id) == ("gardener", "thread-allotment")
    assert [each.role for each in transcript.messages] == ["system", "system", "user", "assistant", "user", "assistant"]
    assert transcript.messages[-1].content == "May Sowing"
    assert transcript.tools.names == ("frost_dates", "seed_stock")
    assert [type(each) for each in transcript.display] == [*[Message] * 5, Compaction, Message, Message, Partial]
    assert transcript.display[-1].message.content == "For tomatoes you would first"
    assert [(each.line, "unknown" in each.problem) for each in transcript.skipped] == [(9, True)]
    assert [f"{FIRST}.jsonl, line 9" in message for message in caplog.messages] == [True]
    assert totals(transcript.meta) == (3, 400, 64, 128, 0.5)
    assert contents(transcript.prefix) == ["You help plan a small vegetable garden."]
    assert transcript.history[0].content == "Summary: beans go in after 9 May."
    asked, answered = transcript.display[2:4]
    assert [(call.id, call.name, call.arguments) for call in asked.tool_calls] == [
        ("call-1", "frost_dates", '{"town":"Alderwick"}')
    ]
    assert contents([asked, answered]) == ["Checking the frost dates.", "Last frost: 9 May"]
    assert answered.tool_call_id == "call-1"
    assert not any(each.tool_calls for each in transcript.messages)


def test_the_second_sample(raw):
    transcript = read_transcript(raw / f"{SECOND}.jsonl")
    assert (transcript.meta.agent, transcript.meta.thread_id) == ("gardener", "thread-allotment")
    assert [each.role for each in transcript.messages] == ["user", "assistant", "tool", "assistant"]
    assert transcript.messages[-1].content == "I have no bed with that name."
    assert transcript.tools.names == ("seed_stock", "watering_plan")
    assert transcript.display == transcript.messages
    assert [(each.line, each.problem) for each in transcript.skipped] == [(7, "the line is cut short")]
    assert totals(transcript.meta) == (1, 150, 30, 0, 0.25)
    assert transcript.prefix == ()
    asked, answered = transcript.messages[1:3]
    assert [(call.id, call.name) for call in asked.tool_calls] == [("call-2", "watering_plan")]
    assert (answered.tool_call_id, answered.tool_is_error) == ("call-2", True)


def test_the_second_sample_is_still_invalid_utf8():
    with pytest.raises(UnicodeDecodeError):
        (SAMPLES / "tinyagents" / "session_raw" / f"{SECOND}.jsonl").read_bytes().decode()


def test_no_tools_record_differs_from_an_empty_one(tmp_path):
    assert read_transcript(written(tmp_path, META)).tools is None
    assert read_transcript(written(tmp_path, META, {"kind": "tools", "tools": []})).tools.names == ()


@pytest.mark.parametrize("first", [b"", b"{", b"[]", b'{"role":"user","content":"hi"}', b'{"_meta":{"agent":"a"}}'])
def test_a_file_must_start_with_metadata(tmp_path, first):
    with pytest.raises(DamagedFile, match=r"t\.jsonl, line \d: a transcript starts with its metadata") as raised:
        read_transcript(written(tmp_path, b"", first))
    assert raised.value.line == (2 if first else 1)


def test_a_missing_file_raises(tmp_path):
    with pytest.raises(SessionNotFound):
        read_transcript(tmp_path / "none.jsonl")


@pytest.mark.parametrize(
    "bad",
    [
        b"{nonsense}",
        b"7",
        b'{"role":"user","content":"caf\xe9"}',
        {"role": "user"},
        {"role": "user", "content": 5},
        {"role": ["user"], "content": ""},
        {"role": "assistant", "content": "", "tool_calls": [{}]},
        {"_meta": 3},
        {"kind": "compaction", "replacement": [{"role": "user"}]},
        {"kind": "tools", "tools": [{"name": "a"}, {"name": "a", "description": "other"}]},
    ],
)
def test_a_bad_line_is_skipped_and_the_rest_is_read(tmp_path, bad):
    said = {"role": "user", "content": "hi"}
    transcript = read_transcript(written(tmp_path, META, said, bad, said))
    assert contents(transcript.messages) == ["hi", "hi"]
    assert [each.line for each in transcript.skipped] == [3]


@pytest.mark.parametrize("newer", [META.replace(b'"version":1', b'"version":2'), {"role": "user", "v": 3}])
def test_a_newer_format_is_refused_untouched(tmp_path, newer):
    written(tmp_path, META, newer)
    before = tree(tmp_path)
    with pytest.raises(NewerFormat, match=r"line 2 has format version \d, and this Perdure reads up to version \d"):
        TranscriptSession(tmp_path, "t", agent="gardener")
    assert tree(tmp_path) == before


def test_unknown_fields_survive_a_turn_and_a_compaction(tmp_path):
    meta = json.loads(META)
    meta["_meta"]["colour"] = "green"
    del meta["_meta"]["version"]
    picture = {"role": "user", "content": "see", "v": 2, "shape": "user_parts", "parts": [{"type": "image"}]}
    odd = {"role": "assistant", "content": "ok", "ts": "yesterday", "tool_args": {"a": 1}, "kind": "note", "x": [1]}
    path = written(tmp_path, meta, picture, odd)
    assert read_transcript(path).meta.version == 0
    session = TranscriptSession(tmp_path, "t", agent="gardener")
    session.commit_turn([user("summary"), *session.history], tools=[])
    assert rows(path)[3]["replacement"][1:] == [picture, odd]
    assert rows(path)[4]["_meta"]["colour"] == "green"


def test_text_that_resembles_the_older_form_stays_text(tmp_path):
    text = '{"content":"x","tool_call_id":"1"}'
    session = TranscriptSession(tmp_path, "t", agent="a")
    session.commit_turn([Message(role="tool", content=text), user(text)], tools=[])
    assert contents(read_transcript(session.path).messages) == [text, text]
