"""What each API is sent, and what is made of its replies."""

import json

import pytest

from perdure.agents.conversation.messages import Image, Message
from tests.harness.agents.providers.support import ADD, ask, calling, chunk, error_of, events, results, shown, user
from tests.provider_server import APIS, Reply


def test_text_streams_in_pieces(server, api):
    server.script = [Reply("Grüße aus 東京 🌏", thinking="Let me think", usage=(120, 7, 100))]
    deltas = []
    reply = ask(server.model(api), on_delta=deltas.append)
    assert (reply.message.content, reply.stop_reason) == ("Grüße aus 東京 🌏", "end")
    assert [delta.text for delta in deltas if delta.kind == "text"] == ["Grüße", " aus", " 東京", " 🌏"]
    assert "".join(delta.text for delta in deltas if delta.kind == "thinking") == "Let me think"
    assert (reply.usage.input, reply.usage.output, reply.usage.cached_input) == (120, 7, 100)
    assert reply.message.model == server.bodies[0]["model"]
    assert "Be brief." in json.dumps(server.bodies[0])


def test_parallel_calls_and_their_results_make_a_round_trip(server, api):
    server.script = [Reply("Adding.", [("add", {"a": 1}), ("add", {"a": 2}), ("add", "")]), "Done."]
    model = server.model(api)
    reply = ask(model, tools=[ADD])
    assert reply.stop_reason == "tool_calls"
    assert [json.loads(call.arguments) for call in reply.message.tool_calls] == [{"a": 1}, {"a": 2}, {}]
    assert reply.message.raw is None  # which would only repeat the rest
    later = [user(), reply.message, *results(reply.message, "the sum"), user("Also"), user("this")]
    assert ask(model, *later, tools=[ADD]).message.content == "Done."
    sent = json.dumps(server.bodies[1])
    assert sent.count("the sum") == 3
    assert all(text in sent for text in ("Adding.", "Also", "this", "Add numbers.", json.dumps(ADD.parameters)))


@pytest.mark.parametrize(
    "broken",
    [
        [user(), calling("a"), user()],
        [user(), calling("a", "b"), *results(calling("a"))],
        [user(), *results(calling("a"))],
        [user(), calling("a"), *results(calling("a", "a"))],
    ],
)
def test_the_server_rejects_unpaired_calls(server, api, broken):
    server.default = "Fine."
    assert "HTTP 400" in str(error_of(server.model(api), *broken))
    assert len(server.violations) == 1
    server.violations.clear()


def test_thinking_goes_back_unchanged(server, api):
    server.script = [Reply("Adding.", [("add", {"a": 1})], thinking=" odd  spacing\n"), "Done."]
    model = server.model(api)
    stored = Message.model_validate_json(ask(model).message.model_dump_json())
    ask(model, user(), stored, *results(stored))
    sent = json.dumps(server.bodies[1])
    proofs = {"openai-chat": ["reasoning_content"], "openai": ["gAAA1"], "anthropic": ["signed-1", "hidden-1"]}
    assert all(proof in sent for proof in [json.dumps(" odd  spacing\n"), *proofs[api]])


def test_thinking_goes_back_when_a_call_has_a_new_id(server, api):
    server.script, model = [Reply(calls=[("add", {})], thinking="Ponder"), "Done."], server.model(api)
    message = ask(model).message.model_copy(update={"tool_calls": calling("new").tool_calls})
    ask(model, user(), message, *results(message))
    assert "Ponder" in json.dumps(server.bodies[1])


def test_an_edited_message_is_sent_as_edited(server, api):
    server.script = [Reply("The card is 4242.", [("add", {"a": 1})], thinking="Hm"), "Done."]
    model = server.model(api)
    edited = ask(model).message.model_copy(update={"content": "The card is [hidden]."})
    ask(model, user(), edited, *results(edited))
    assert "[hidden]" in json.dumps(server.bodies[1])
    assert "4242" not in json.dumps(server.bodies[1])


@pytest.mark.parametrize("second", APIS)
def test_another_model_takes_over_without_the_thinking(server, api, second):
    server.script = [Reply("Adding.", [("add", {"a": 1})], thinking="private"), "Done."]
    message = ask(server.model(api)).message
    assert ask(server.model(second, "other"), user(), message, *results(message)).message.content == "Done."
    assert "private" not in json.dumps(server.bodies[1])


@pytest.mark.parametrize("arguments", ['{"a": ', "[1]", '{"a": NaN}'])
def test_bad_arguments_are_kept_and_do_not_spoil_the_next_request(server, api, arguments):
    server.script = [Reply(calls=[("add", arguments)], thinking="Hm"), "Sorry."]
    model = server.model(api)
    message = ask(model).message
    assert message.tool_calls[0].arguments == arguments
    assert ask(model, user(), message, *results(message, tool_is_error=True)).message.content == "Sorry."


def test_blank_messages_and_foreign_ids_are_made_acceptable(server, api):
    server.script = ["Fine."]
    calls = calling("functions.add:0", "functions.add.0", "x" * 200, content=" ")
    blank = [user(""), Message(role="assistant"), user(" "), calls, *results(calls, "", tool_is_error=True)]
    assert ask(server.model(api), *blank, instructions="").message.content == "Fine."


def test_half_a_surrogate_pair_can_be_sent_and_received(server, api):
    server.script = ["a \ud83d b"]
    assert ask(server.model(api), user("file \udcff.txt")).message.content == "a \ufffd b"
    assert json.dumps("file \ufffd.txt") in json.dumps(server.bodies[0])


def test_images(server, api):
    server.script = ["A cat."]
    inline, linked = Image.from_bytes(b"PNG", "image/png"), Image(url=f"{server.url}/cat.png")
    ask(server.model(api, cache=False), user("What is it?", images=[inline, linked]))
    body = server.bodies[0]
    expected = {
        "openai-chat": [{"type": "image_url", "image_url": {"url": image.url}} for image in (inline, linked)],
        "openai": [{"type": "input_image", "image_url": image.url, "detail": "auto"} for image in (inline, linked)],
        "anthropic": [
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "UE5H"}},
            {"type": "image", "source": {"type": "url", "url": linked.url}},
        ],
    }
    *pictures, text = (body.get("messages") or body["input"])[-1]["content"]
    assert (pictures, text["text"]) == (expected[api], "What is it?")


@pytest.mark.parametrize("text", ["I can't help with that.", ""])
def test_a_refusal_is_returned_with_its_usage(server, api, text):
    server.script = [Reply(text, stop="refusal")]
    reply = ask(server.model(api))
    assert (reply.stop_reason, reply.message.content, reply.usage.output) == ("refusal", text, 20)


def test_a_truncated_reply_keeps_its_text_but_no_calls(server, api):
    server.script = [Reply("First", [("add", {"a": 1}), ("add", '{"a')], thinking="Hm", stop="truncated"), "Fine."]
    model = server.model(api)
    reply = ask(model)
    assert (reply.stop_reason, reply.message.content, reply.message.tool_calls) == ("truncated", "First", ())
    assert ask(model, user(), reply.message, user("Go on.")).stop_reason == "end"


def test_reasoning_that_nothing_followed_is_not_sent_back(server, api):
    server.script = [Reply(thinking="Hm"), "Fine."]
    model = server.model(api)
    assert ask(model, user(), ask(model).message, user("Well?")).message.content == "Fine."
    assert "Hm" not in json.dumps(server.bodies[1])


def test_anthropic_is_asked_to_cache_the_prefix_and_the_conversation(server):
    server.default = "Fine."
    ask(server.model("anthropic"), user("one"), Message(role="assistant", content="two"), user("three"), tools=[ADD])
    ask(server.model("anthropic"), instructions="", tools=[ADD])
    ask(server.model("anthropic", cache=False), tools=[ADD])
    full, bare, off = server.bodies
    blocks = [*full["tools"], *full["system"], *(block for turn in full["messages"] for block in turn["content"])]
    assert [block.get("text") for block in blocks if "cache_control" in block] == ["Be brief.", "three"]
    assert "cache_control" in bare["tools"][0]
    assert "cache_control" not in json.dumps(off)


def test_openai_is_asked_to_store_nothing(server):
    server.script = ["Fine."]
    ask(server.model("openai"), tools=[ADD])
    assert (server.bodies[0]["store"], server.bodies[0]["tools"][0]["strict"]) == (False, False)


@pytest.mark.parametrize("index", [{"index": 0}, {}])
def test_chat_calls_that_share_an_index_stay_apart(server, index):
    calls = [{**index, "id": name, "function": {"name": name, "arguments": "{}"}} for name in ("one", "two")]
    server.script = [events(chunk(tool_calls=calls[:1]), chunk(tool_calls=calls[1:]), chunk("stop"))]
    reply = ask(server.model("openai-chat"))
    assert [(call.name, call.arguments) for call in reply.message.tool_calls] == [("one", "{}"), ("two", "{}")]
    assert reply.stop_reason == "tool_calls"


def test_chat_calls_without_ids_get_their_own(server):
    calls = [{"index": index, "function": {"name": "add"}} for index in range(2)]
    server.script = [events(chunk("tool_calls", tool_calls=calls))]
    assert len({call.id for call in ask(server.model("openai-chat")).message.tool_calls if call.id}) == 2


def test_an_emoji_split_between_chunks_is_whole_in_the_reply(server):
    server.script, deltas = [events(chunk(content="\ud83c"), chunk("stop", content="\udf0f"))], []
    assert ask(server.model("openai-chat"), on_delta=deltas.append).message.content == "🌏"
    assert shown(deltas).encode()


def test_commentary_is_not_part_of_the_final_answer(server):
    stream, items = [], []
    for phase, text in [("commentary", "I will add them."), ("final_answer", '{"sum": 3}')]:
        begun = {"type": "message", "id": f"msg_{phase}", "role": "assistant", "phase": phase, "content": []}
        items.append(begun | {"content": [{"type": "output_text", "text": text}]})
        stream += [
            {"type": "response.output_item.added", "item": begun},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.output_item.done", "item": items[-1]},
        ]
    server.script = [events(*stream, {"type": "response.completed", "response": {"status": "completed"}}), "Yes."]
    model, deltas = server.model("openai"), []
    message = ask(model, on_delta=deltas.append).message
    assert message.content == shown(deltas) == '{"sum": 3}'
    ask(model, user(), message, user("Sure?"))
    assert server.bodies[1]["input"][1:3] == items
