"""The line reader and the lock that both file formats share, tested through those formats."""

import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_session import (
    DamagedFile,
    Message,
    NotStorable,
    PerdureError,
    StorageError,
    TokenUsage,
    ToolRequest,
    TranscriptSession,
    append_message,
    atomic,
    import_path,
    load_conversation,
    read_messages,
    read_transcript,
    rewrite_messages,
)
from perdure_session.jsonl.lines import MAX_DEPTH, MAX_LINE_BYTES
from tests.session.files_support import FIRST, MAIN, SAMPLES, contents, kill, race, release, start, user

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
TINYAGENTS = (SAMPLES / "tinyagents" / "session_raw" / f"{FIRST}.jsonl").read_bytes()
TARS = (SAMPLES / "tars" / "sessions" / f"{MAIN}.jsonl").read_bytes()

text = st.text(st.sampled_from('ab "\\{}\n\r\0\x85\u2028\ufeffé호🙂'), max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | text,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(text, inner, max_size=2),
    max_leaves=4,
)
messages = st.builds(
    Message,
    role=st.sampled_from(["system", "user", "assistant", "tool"]),
    content=text,
    id=st.none() | st.just("m1"),
    tool_calls=st.lists(st.builds(ToolRequest, id=text, name=text, arguments=text), max_size=2),
    tool_call_id=st.none() | text,
    tool_name=st.none() | text,
    tool_is_error=st.booleans(),
    usage=st.none() | st.builds(TokenUsage, input=st.integers(0, 99)),
    extra=st.dictionaries(text, values, max_size=2),
)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@seeded
@given(st.lists(messages, max_size=5))
def test_any_messages_come_back_from_both_formats(given_messages):
    with tempfile.TemporaryDirectory() as folder:
        stored = rewrite_messages(path := Path(folder, "t.jsonl"), given_messages)
        assert read_messages(path) == stored
        session = TranscriptSession(folder, "t", agent="a")
        session.commit_turn(given_messages, tools=[])
        assert list(read_transcript(session.path).messages) == given_messages


@seeded
@given(st.lists(messages, min_size=1, max_size=3), st.floats(0, 1), st.sampled_from([b"", b"\0" * 9]))
def test_a_file_cut_anywhere_keeps_its_whole_messages_and_takes_more(given_messages, share, zeros):
    with tempfile.TemporaryDirectory() as folder:
        stored = rewrite_messages(path := Path(folder, "t.jsonl"), given_messages)
        data = path.read_bytes()
        cut = round(len(data) * share)
        path.write_bytes(data[:cut] + zeros)
        whole = stored[: data[: cut + 1].count(b"\n")]
        assert read_messages(path) == whole
        added = append_message(path, user("next"))
        assert read_messages(path) == [*whole, added]


def test_a_line_cut_at_any_byte_is_torn(tmp_path):
    line = '{"role":"user","content":"é🙂\\ud83d\\ude42\\n","x":[-1.5e-3,true,null,{}]}'.encode()
    for cut in range(len(line)):
        (path := tmp_path / "t.jsonl").write_bytes(TARS + line[:cut])
        assert len(read_messages(path)) == 7


def mutations(value):
    """The value with each part of it in turn removed, or replaced by something of another type."""
    yield from (None, -1, 1e300, 10**30, "x", [], [7], {})
    if isinstance(value, dict):
        for key, inner in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: changed} for changed in mutations(inner))
    elif isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in mutations(value[0]))


@settings(seeded, max_examples=150)
@given(st.sampled_from([TINYAGENTS, TARS]), st.randoms(use_true_random=False), st.binary(max_size=4), st.booleans())
def test_damage_anywhere_is_read_or_reported_and_never_crashes(data, chance, noise, well_formed):
    lines = [line for line in data.split(b"\n") if line]
    at = chance.randrange(len(lines))
    if well_formed:
        lines[at] = json.dumps(chance.choice(list(mutations(json.loads(lines[at]))))).encode()
    else:
        cut = chance.randrange(len(lines[at]))
        lines[at] = lines[at][:cut] + noise.translate(None, b"\r\n") + lines[at][cut + 1 :]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "t.jsonl")).write_bytes(b"\n".join(lines) + b"\n")
        try:
            summary = import_path(folder, path)
        except DamagedFile as error:
            assert (error.path, error.line) == (path, at + 1)
        except PerdureError as error:
            assert "format version" in str(error) or "Cannot store" in str(error) or "cannot take" in str(error)
        else:
            assert len(load_conversation(folder, summary.session_ids[0])) >= 7


@pytest.mark.parametrize(("read", "data"), [(read_transcript, TINYAGENTS), (read_messages, TARS)], ids=["tiny", "tars"])
@pytest.mark.parametrize("kind", ["long", "deep", "very deep"])
def test_a_line_past_a_limit_is_refused(tmp_path, read, data, kind):
    line = {"long": b"x" * (MAX_LINE_BYTES + 1), "deep": b"[" * 101 + b"]" * 101, "very deep": b'{"a":' * 10**5}[kind]
    (path := tmp_path / "t.jsonl").write_bytes(data + line)
    with pytest.raises(DamagedFile, match=r"longer than|nested more than") as raised:
        read(path)
    assert raised.value.line == data.count(b"\n") + 1


def test_what_is_past_a_limit_is_never_written(tmp_path):
    stored = append_message(path := tmp_path / "t.jsonl", user("", extra={"x": nested(MAX_DEPTH - 1)}))
    for message in (user("", extra={"x": nested(MAX_DEPTH)}), user("x" * MAX_LINE_BYTES)):
        with pytest.raises(NotStorable):
            append_message(path, message)
    assert read_messages(path) == [stored]


def test_utf16_is_named_and_left_alone(tmp_path):
    (path := tmp_path / "t.jsonl").write_bytes(wide := TARS.decode().encode("utf-16"))
    for call in (lambda: read_messages(path), lambda: append_message(path, user("hi"))):
        with pytest.raises(DamagedFile, match="UTF-16"):
            call()
    assert path.read_bytes() == wide


def test_a_live_holder_keeps_writers_out_and_a_dead_one_does_not(tmp_path, monkeypatch):
    code = """
        from pathlib import Path
        from perdure_session.atomic import locked
        with locked(Path(sys.argv[1])):
            print(flush=True)
            input()
    """
    monkeypatch.setattr(atomic, "LOCK_SECONDS", 0.1)
    release(holder := start(code, path := tmp_path / "t.jsonl"))
    try:
        holder.stdout.readline()
        with pytest.raises(StorageError, match="Another writer has held"):
            append_message(path, user("early"))
    finally:
        kill(holder)
    append_message(path, user("late"))
    assert contents(read_messages(path)) == ["late"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_keep_its_dead_parents_lock(tmp_path):
    code = """
        import os
        from pathlib import Path
        from perdure_session import atomic
        atomic.LOCK_SECONDS = 5
        with atomic.locked(Path(sys.argv[1])):
            if os.fork():
                os._exit(0)
            print(append_message(sys.argv[1], Message(role="user", content="from the child")).content)
    """
    assert race(code, 1, tmp_path / "t.jsonl") == ["from the child"]
