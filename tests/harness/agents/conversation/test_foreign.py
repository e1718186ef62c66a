"""Messages in other libraries' shapes keep their calls, results and pictures, or are refused by name."""

import json
from types import SimpleNamespace

import pytest

from perdure import Image, InvalidInput, Message, ToolCall
from perdure.agents.conversation.foreign import as_messages
from tests.harness.agents.support import assert_valid, scripted

URL = "data:image/png;base64,AAAA"
RYE, OATS = '{"item": "rye"}', '{"item": "oats"}'
MEANT = [
    Message(role="user", content="Is this\nin stock?", images=[Image(url=URL, at=7)]),
    Message(
        role="assistant",
        content="Looking.",
        tool_calls=[ToolCall(id="a", name="stock", arguments=RYE), ToolCall(id="b", name="stock", arguments=OATS)],
    ),
    Message(role="tool", content="12 kg", tool_call_id="a", tool_name="stock"),
    Message(role="tool", content="Shelf:", images=[Image(url=URL, at=6)], tool_call_id="b", tool_name="stock"),
    Message(role="user", content="Thanks"),
]


def text(words, kind="text"):
    return {"type": kind, "text": words}


def asked(picture, kind="text"):
    return [text("Is this", kind), picture, text("in stock?", kind)]


def chat():
    picture = {"type": "image_url", "image_url": {"url": URL}}
    calls = [
        {"id": call_id, "type": "function", "function": {"name": "stock", "arguments": arguments}}
        for call_id, arguments in [("a", RYE), ("b", OATS)]
    ]
    return [
        {"role": "user", "content": asked(picture)},
        {"role": "assistant", "content": "Looking.", "tool_calls": calls, "refusal": None, "audio": None},
        {"role": "tool", "tool_call_id": "a", "content": "12 kg"},
        {"role": "tool", "tool_call_id": "b", "content": [text("Shelf:"), picture]},
        ["user", "Thanks"],
    ]


def chat_without_result_ids():
    return [item | {"tool_call_id": None} if "tool_call_id" in item else item for item in chat()]


def responses():
    picture = {"type": "input_image", "image_url": URL, "detail": "auto"}
    return [
        {"role": "user", "content": asked(picture, "input_text")},
        {"type": "message", "role": "assistant", "id": "msg_1", "content": [text("Looking.", "output_text")]},
        {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "stock", "arguments": RYE},
        {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "stock", "arguments": OATS},
        {"type": "function_call_output", "call_id": "a", "output": "12 kg"},
        {"type": "function_call_output", "call_id": "b", "output": [text("Shelf:", "input_text"), picture]},
        "Thanks",
    ]


def tool_uses():
    items = {"a": "rye", "b": "oats"}
    return [{"type": "tool_use", "id": key, "name": "stock", "input": {"item": item}} for key, item in items.items()]


def anthropic():
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": "12 kg"},
        {"type": "tool_result", "tool_use_id": "b", "content": [text("Shelf:"), picture]},
    ]
    return [
        {"role": "user", "content": asked(picture)},
        {"role": "assistant", "content": [text("Looking."), *tool_uses()]},
        {"role": "user", "content": [*results, text("Thanks")]},
    ]


def langchain():
    picture = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    calls = [{"type": "tool_call", "id": use["id"], "name": "stock", "args": use["input"]} for use in tool_uses()]
    return [
        {"type": "human", "content": asked(picture)},
        {"type": "AIMessageChunk", "content": ["Looking.", *tool_uses()], "tool_calls": calls},
        {"type": "tool", "content": "12 kg", "tool_call_id": "a", "name": "stock", "status": "success"},
        {"type": "tool", "content": ["Shelf:", {"type": "image_url", "image_url": URL}], "tool_call_id": "b"},
        {"type": "chat", "role": "user", "content": "Thanks"},
    ]


def langchain_objects():
    return [SimpleNamespace(**item) for item in langchain()]


def langchain_to_dict():
    return [{"type": item["type"], "data": item} for item in langchain()]


def langchain_dumped():
    return [{"lc": 1, "type": "constructor", "id": ["langchain", "Any"], "kwargs": item} for item in langchain()]


LANGCHAIN = [langchain, langchain_objects, langchain_to_dict, langchain_dumped]


@pytest.mark.parametrize("shape", [chat, chat_without_result_ids, responses, anthropic, *LANGCHAIN])
def test_one_conversation_reads_the_same_in_every_shape(shape):
    assert as_messages(shape()) == MEANT


def test_the_model_is_sent_what_was_given(rt):
    agent, model = scripted(["ok"])
    rt.run(agent, anthropic())
    assert_valid(model.requests[0].messages)
    assert list(model.requests[0].messages) == MEANT


def test_a_result_with_no_id_answers_the_open_call_of_its_tool():
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("price", "stock")]
    reply, stock, price, old_reply, old = as_messages(
        [
            {"role": "assistant", "tool_calls": calls},
            {"role": "tool", "name": "stock", "content": "12 kg"},
            Message(role="tool", content="3 euros"),
            {"role": "assistant", "content": None, "function_call": {"name": "stock", "arguments": RYE}},
            {"role": "function", "name": "stock", "content": "12 kg"},
        ]
    )
    assert [(c.id, c.name) for c in reply.tool_calls] == [(m.tool_call_id, m.tool_name) for m in (price, stock)]
    assert old_reply.tool_calls == (ToolCall(id=old.tool_call_id, name="stock", arguments=RYE),)
    assert len({price.tool_call_id, stock.tool_call_id, old.tool_call_id}) == 3


def test_every_result_is_sent_wherever_it_stands(rt):
    def calling(call_id):
        return {"role": "assistant", "tool_calls": [{"id": call_id, "name": "stock"}]}

    def result(call_id, content):
        return {"role": "tool", "tool_call_id": call_id, "content": content}

    given = [result("gone", "orphan"), calling("a"), calling("b"), ("assistant", "Wait."), "Hurry"]
    agent, model = scripted(["ok"])
    rt.run(agent, [*given, result("a", "pending"), result("b", "B"), result("a", "receipt")])
    assert_valid(sent := model.requests[0].messages)
    assert [(m.tool_call_id, m.content) for m in sent if m.role == "tool"] == [("a", "pending"), ("b", "B")]
    assert [m.content.split()[-1] for m in sent if m.role == "user"] == ["orphan", "Hurry", "receipt"]


@pytest.mark.parametrize(
    "data", [[{"type": "expense", "text": "taxi", "cents": 5}], [{"id": 1, "text": "a"}, "b"], {"type": "file"}, 0]
)
def test_a_result_that_is_data_is_given_as_json(data):
    shapes = [
        {"role": "tool", "tool_call_id": "a", "content": data},
        {"type": "function_call_output", "call_id": "a", "output": data},
    ]
    assert [json.loads(message.content) for message in as_messages(shapes)] == [data, data]


def test_failures_refusals_and_calls_that_are_not_json_are_kept():
    custom = {"id": "a", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    broken = {"id": "b", "name": "stock", "args": '{"item": ', "error": "not JSON"}
    reply, first, second, refusal = as_messages(
        [
            {"type": "ai", "content": "", "tool_calls": [custom], "invalid_tool_calls": [broken], "name": "clerk"},
            {"type": "tool", "content": "No table", "tool_call_id": "a", "status": "error"},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "b", "is_error": True}]},
            {"role": "assistant", "content": None, "refusal": "I cannot."},
        ]
    )
    assert ([call.arguments for call in reply.tool_calls], reply.agent) == (["SELECT 1", '{"item": '], "clerk")
    assert (first.tool_is_error, second.tool_is_error, refusal.content) == (True, True, "I cannot.")


def test_reasoning_is_kept_apart_from_the_text():
    thinking = {"type": "thinking", "thinking": "Count.", "signature": "s"}
    reply = {"type": "message", "role": "assistant", "model": "m", "stop_reason": "end_turn"}
    [message] = as_messages([reply | {"content": [thinking, text("Four.")]}])
    assert (message.content, message.stop_reason) == ("Four.", "end")
    assert (message.raw.provider, message.raw.blocks) == ("anthropic:m", [thinking])

    item = {"type": "reasoning", "id": "rs_1", "summary": [], "content": [text("Count.", "reasoning_text")]}
    [message] = as_messages([item, *responses()[1:4]])
    assert message.raw.blocks == [item] and message.model_copy(update={"raw": None}) == MEANT[1]

    signed = {"id": "a", "extra_content": {"google": {"thought_signature": "s"}}}
    [message] = as_messages([{"role": "assistant", "tool_calls": [signed | {"function": {"name": "stock"}}]}])
    assert message.raw.blocks == [signed]


@pytest.mark.parametrize(
    ("item", "named"),
    [
        ({"role": "user", "content": [{"type": "document", "source": {"type": "url", "url": "x"}}]}, "'document'"),
        ({"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}, "'input_audio'"),
        ({"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}, "a file's id"),
        ({"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}]}, "'server_tool_use'"),
        ({"role": "assistant", "audio": {"id": "a"}}, "'audio'"),
        ({"role": "user", "parts": [{"text": "Hi"}]}, "'parts'"),
        ({"role": "user", "content": "See", "attachments": [{"file_id": "f"}]}, "'attachments'"),
        ({"role": "user", "content": [{"type": "expense", "text": "taxi"}]}, "'expense'"),
        ({"role": "tool", "content": [{"n": 1}, {"type": "document", "source": {}}]}, "'document'"),
        ({"role": "user", "content": 0}, "has 0"),
        ({"type": "web_search_call", "id": "w"}, "'web_search_call'"),
        ({"type": "remove", "id": "1", "content": ""}, "'remove'"),
        ({"role": "tool", "content": "12 kg"}, "no call before it"),
    ],
)
def test_what_a_message_cannot_hold_is_refused_by_name(item, named):
    with pytest.raises(InvalidInput, match=f"Message 2 .*{named}"):
        as_messages(["Hello", item])
