"""Whatever takes this package's `Message` takes an agent's too, and the other way round."""

from datetime import UTC, datetime

import pytest

import perdure
import perdure_session as session
from perdure.testing import ScriptedModel, call
from perdure_session.message import as_message, known_cost, to_agent_fields

PICTURE = perdure.Image(url="data:image/png;base64,AAAA")
TALK = [
    perdure.Message(role="user", content="What is this?", images=[PICTURE]),
    perdure.Message(
        role="assistant",
        tool_calls=[perdure.ToolCall(id="c", name="look")],
        agent="seer",
        model="m",
        usage=perdure.TokenUsage(input=9, output=2, cached_input=1, cost_usd=0.5),
        stop_reason="tool_calls",
        raw=perdure.RawBlocks(provider="p", blocks=[{"type": "thinking"}]),
    ),
    perdure.Message(role="tool", content="no", tool_call_id="c", tool_name="look", tool_is_error=True, duration_ms=3),
]


def through_appending(folder, messages):
    for message in messages:
        session.append_message(folder / "m.jsonl", message)
    return session.read_messages(folder / "m.jsonl")


def through_rewriting(folder, messages):
    session.rewrite_messages(folder / "m.jsonl", messages)
    return session.read_messages(folder / "m.jsonl")


def through_a_transcript(folder, messages):
    session.TranscriptSession(folder, "t", agent="a", prefix=messages[:1]).commit_turn(messages[1:], tools=[])
    return session.TranscriptSession(folder, "t", agent="a").messages


def through_history(folder, messages):
    names = dict.fromkeys(["id", "agent_definition_id", "agent_definition_name", "session_key"], "s")
    session.import_session(folder, session.Session(**names, status="completed", started_at=datetime.now(UTC)), messages)
    return [row.to_message() for row in session.list_messages(folder, "s")]


def through_a_message_store(folder, messages):
    store = session.MemoryStores().messages
    store.replace_history("t", messages[:-1])
    store.append("t", messages[-1])
    return store.get_history("t")


def through_a_simple_store(folder, messages):
    with session.SqliteStores(folder / "stores.db") as stores:
        for message in messages:
            stores.simple.append("t", message)
        return stores.simple.load("t")


@pytest.mark.parametrize(
    "through",
    [
        through_appending,
        through_rewriting,
        through_a_transcript,
        through_history,
        through_a_message_store,
        through_a_simple_store,
    ],
)
def test_an_agents_messages_come_back_whole(through, tmp_path):
    stored = through(tmp_path, TALK)
    assert stored[1].tool_calls == (session.ToolRequest(id="c", name="look", arguments="{}"),)
    assert [perdure.Message(**to_agent_fields(message)) for message in stored] == TALK


def test_an_unknown_cost_stays_unknown():
    reply = perdure.Message(role="assistant", usage=perdure.TokenUsage(input=4))
    assert known_cost(as_message(reply).usage) is None
    assert perdure.Message(**to_agent_fields(as_message(reply))) == reply


def test_the_parts_of_an_agents_message_are_taken_too(tmp_path):
    assert session.estimate_message_token_cost(TALK[0]) == 3
    transcript = session.TranscriptSession(tmp_path, "t", agent="a")
    transcript.commit_turn(TALK, tools=[], usage=perdure.TokenUsage(input=7))
    assert session.read_transcript(transcript.path).meta.input_tokens == 7
    session.record_session_start(tmp_path, "s", "a", "A", "key")
    session.record_message(tmp_path, "s", "assistant", "", tool_calls=TALK[1].tool_calls)
    assert session.list_messages(tmp_path, "s")[0].to_message().tool_calls == as_message(TALK[1]).tool_calls


@pytest.mark.parametrize("other", ["hello", {"role": "user"}, PICTURE])
def test_anything_else_is_refused(other, tmp_path):
    with pytest.raises(session.InvalidInput, match=f"Expected a Message, not {type(other).__name__}"):
        session.append_message(tmp_path / "m.jsonl", other)


def test_an_agent_goes_on_from_its_stored_conversation(rt, tmp_path):
    def look() -> str:
        return "A teapot."

    first = rt.run(perdure.Agent("seer", ScriptedModel([call(look), "A teapot."]), tools=[look]), TALK[0])
    stored = through_rewriting(tmp_path, first.state.messages)
    agent = perdure.Agent("seer again", ScriptedModel(lambda request: "Blue."))
    plain = rt.run(agent, [*stored, session.Message(role="user", content="Its colour?")]).state.messages
    assert [message.content for message in plain] == [
        "What is this?",
        "",
        "A teapot.",
        "A teapot.",
        "Its colour?",
        "Blue.",
    ]
    whole = rt.run(agent, [*map(to_agent_fields, stored), "Its colour?"]).state.messages
    assert whole[:4] == [message.model_copy(update={"usage": None}) for message in first.state.messages]
