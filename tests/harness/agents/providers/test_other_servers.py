"""What servers stream beyond the plain form of each API: reasoning, endings and usage."""

import asyncio

import pytest

from perdure import Message, ModelError, ToolCall
from perdure.agents.providers.chat import OpenAIChatModel
from perdure.agents.providers.endpoint import Endpoint
from perdure.agents.providers.pieces import InlineThinking, answer_in
from perdure.agents.providers.usage import counts_in
from tests.harness.agents.providers.support import (
    ADD,
    ask,
    calling,
    chunk,
    done,
    error_of,
    events,
    request,
    results,
    shown,
    user,
)
from tests.provider_server import Reply

CALL = {"index": 0, "id": "a", "function": {"name": "add", "arguments": "{}"}}
USAGE = {"prompt_tokens": 90, "completion_tokens": 20}


def thought(deltas):
    return "".join(delta.text for delta in deltas if delta.kind == "thinking")


def round_trip(server, api, stream, **edits):
    """The reply, its deltas, and what the next request holds between the question and the results."""
    server.script, model, deltas = [stream, "Done."], server.model(api), []
    message = Message.model_validate_json(ask(model, on_delta=deltas.append).message.model_dump_json())
    edited = message.model_copy(update=edits)
    ask(model, user(), edited, *(results(edited) or [user()]), instructions="")
    body = server.bodies[-1]
    return message, deltas, (body.get("messages") or body["input"])[1:-1]


def test_reasoning_goes_back_in_whole_blocks(server):
    text, summary = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.summary", "index": 0}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in ("x", "y")]
    pieces = [text | {"text": "A", "signature": ""}, text | {"text": "b"}, text | {"signature": "1"}]
    pieces += [
        text | {"text": "C"},
        text | {"text": "D", "index": 1},
        *(summary | {"summary": s} for s in "Ef"),
        *sealed,
    ]
    blocks = [{"type": "thinking", "thinking": t, "signature": s} for t, s in [("G", ""), ("h", None), ("Gh", "2")]]
    stream = [*(chunk(reasoning_details=[piece]) for piece in pieces), chunk(channel="analysis", reasoning_opaque="z")]
    stream += [chunk(thinking_blocks=[block]) for block in blocks]
    _, deltas, [sent] = round_trip(server, "openai-chat", events(*stream, chunk("stop", content="Hi")))
    whole = [text | {"text": "Ab", "signature": "1"}, text | {"text": "C"}, text | {"text": "D", "index": 1}]
    assert sent == {
        "role": "assistant",
        "content": "Hi",
        "reasoning_details": [*whole, summary | {"summary": "Ef"}, *sealed],
        "reasoning_opaque": "z",
        "thinking_blocks": blocks[-1:],
    }
    assert thought(deltas).startswith("AbCDEf")


def test_a_signature_stays_with_its_call_under_a_new_id(server):
    signed = {"extra_content": {"google": {"thought_signature": "s"}}}
    inner = {"id": "", "function": {"name": "add", "arguments": {"a": 1}, "thought_signature": "t"}}
    calls = [chunk(tool_calls=[piece]) for piece in ({"function": CALL["function"]}, signed, inner)]
    server.script, model = [events(*calls, chunk("stop")), "Done."], server.model("openai-chat")
    message = ask(model).message
    renamed = [call.model_copy(update={"id": name}) for call, name in zip(message.tool_calls, "ab", strict=True)]
    message = message.model_copy(update={"tool_calls": tuple(renamed)})
    ask(model, user(), message, *results(message))
    assert server.bodies[1]["messages"][2]["tool_calls"] == [
        {"id": "a", "type": "function", "function": CALL["function"], **signed},
        {"id": "b", "type": "function", "function": inner["function"] | {"arguments": '{"a": 1}'}},
    ]


def test_gemini_is_told_that_another_models_call_has_no_signature(server, monkeypatch):
    monkeypatch.setattr(Endpoint, "address", "generativelanguage.googleapis.com")  # the local server stands in for it
    server.script = ["Done."]
    ask(server.model("openai-chat", "gemini-3-pro"), user(), calling("a", "b"), *results(calling("a", "b")))
    first, second = server.bodies[0]["messages"][2]["tool_calls"]
    assert "skip_thought_signature_validator" in str(first) and "extra_content" not in second


@pytest.mark.parametrize("edits", [{}, {"content": "Five."}])
def test_content_in_parts_is_read_and_goes_back_with_its_thinking(server, edits):
    def thinking(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}

    contents = [[thinking("Cou")], [thinking("nt"), {"type": "text", "text": "Fo"}], "ur."]
    stream = events(*(chunk(content=content) for content in contents), chunk("stop"))
    message, deltas, [sent] = round_trip(server, "openai-chat", stream, **edits)
    assert (message.content, shown(deltas), thought(deltas)) == ("Four.", "Four.", "Count")
    assert sent["content"] == [thinking("Count"), {"type": "text", "text": edits.get("content", "Four.")}]


@pytest.mark.parametrize(("edits", "back"), [({}, "<think>Hm</think>\n4"), ({"content": "5"}, "5")])
def test_thinking_in_tags_is_not_the_answer_and_goes_back(server, edits, back):
    stream = events(chunk(content="<think>Hm</th"), chunk("stop", content="ink>\n4"))
    message, deltas, [sent] = round_trip(server, "openai-chat", stream, **edits)
    assert (message.content, shown(deltas), thought(deltas), sent["content"]) == ("4", "4", "Hm", back)


def test_tags_are_found_wherever_the_pieces_end():
    texts = ["<think>never closed", "<thi", " \n", "<b>", "Write <think>a</think>"]
    answers = {text: text for text in texts} | {
        "\n<think>a < b</think>\n\nc </think>": "c </think>",
        "<think></think> ": "",
    }
    for text, answer in answers.items():
        assert answer_in(text) == answer
        for size in range(1, len(text) + 1):
            inline = InlineThinking()
            deltas = [delta for at in range(0, len(text), size) for delta in inline.feed(text[at : at + size])]
            assert shown([*deltas, inline.rest(text)]) == answer


def test_open_reasoning_of_the_responses_api_goes_back_in_its_place(server):
    reasoning = {"type": "reasoning", "id": "rs", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "4"}]}
    ends = [{"type": "response.output_item.done", "output_index": n, "item": i} for n, i in [(1, said), (0, reasoning)]]
    server.script = [events(*ends, {"type": "response.completed", "response": {}})]
    assert ask(server.model("openai")).message.raw.blocks == [reasoning, said]


def test_anthropics_other_blocks_are_joined_and_its_other_steps_are_billed(server):
    def block(index, start, *deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)

    step = {"input_tokens": 1000, "output_tokens": 100}
    steps = [step | {"type": "message"}, step | {"type": "compaction"}]
    steps.append(step | {"type": "advisor_message", "model": "claude-haiku-4-5"})
    stream = events(
        {"type": "message_start", "message": {}},
        *block(0, {"type": "compaction", "content": None}, {"type": "compaction_delta", "content": "So far"}),
        *block(1, {"type": "text", "text": "Fo"}, {"type": "citations_delta", "citation": {"a": 1}}, {"text": "ur"}),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": step | {"iterations": steps}},
        {"type": "message_stop"},
    )
    server.script, deltas = [stream], []
    reply = ask(server.model("anthropic"), on_delta=deltas.append)
    blocks = [{"type": "compaction", "content": "So far"}, {"type": "text", "text": "Four", "citations": [{"a": 1}]}]
    assert (shown(deltas), reply.message.raw.blocks) == ("Four", blocks)
    assert (reply.usage.input, reply.usage.output, reply.usage.cost_usd) == (3000, 300, pytest.approx(0.0105))


def test_a_stream_with_no_finish_reason_is_a_reply_only_if_it_is_whole(server):
    def call(arguments):
        return chunk(tool_calls=[CALL | {"function": {"name": "add", "arguments": arguments}}])

    model, usage = server.model("openai-chat", retry=None), {"choices": [], "usage": USAGE}
    server.script = [done(chunk(content="Four.")), done(call("{}")), done(call(""), usage)]
    assert ask(model).message.content == "Four."
    assert ask(model).message.tool_calls == ask(model).message.tool_calls == (ToolCall(id="a", name="add"),)
    for cut in [events(chunk(content="a\ndata: [DONE]")), done(call('{"a": 1'), usage), done(call("")), done(chunk())]:
        server.script = [cut]
        assert "ended before the reply did" in str(error_of(model))


def test_an_ending_that_is_not_known_to_mean_success_is_no_reply(server, api):
    server.default, model = Reply("So", [("add", "")], stop="made_up"), server.model(api)
    if api == "openai":  # where it is the reason for an incomplete reply
        assert ask(model).stop_reason == "truncated"
        server.default = events({"type": "response.completed", "response": {"status": "made_up"}})
    assert "with the reason 'made_up'" in str(error_of(model))
    assert len(server.requests) == 1 + (api == "openai")


def test_other_servers_words_for_an_ending(server):
    model = server.model("openai-chat")
    meanings = {"STOP": "tool_calls", "eos": "tool_calls", "model_length": "truncated", "content_filter: X": "refusal"}
    for word, meaning in meanings.items():
        server.script = [events(chunk(word, tool_calls=[CALL]), chunk("stop"))]
        reply = ask(model)
        assert (reply.stop_reason, bool(reply.message.tool_calls)) == (meaning, meaning == "tool_calls")
    broken = {"choices": [{"delta": {}, "finish_reason": "stop", "error": {"code": 502, "message": "Gone"}}]}
    server.script = [events(chunk("insufficient_system_resource", tool_calls=[CALL])), events(broken), "Whole."]
    assert ask(model).message.content == "Whole."
    server.script = [events({"error": {"code": 400, "message": "Token limit reached"}})]
    assert "server is back" not in str(error_of(model))


def test_usage_is_found_wherever_it_is_put(server):
    places = [
        [{"x_groq": {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 60}}}}],
        [{"choices": [{"delta": {}, "usage": USAGE | {"cached_tokens": 60}}]}],
        [{"timings": {"prompt_n": 30, "cache_n": 60, "predicted_n": 20}}],
        [{"usage": USAGE | {"prompt_cache_hit_tokens": 60}}, {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}],
        [{"usage": {"prompt_tokens": 90, "completion_tokens": 5, "total_tokens": 110, "cached_tokens": 60}}],
        [{"usage": {"prompt_tokens": 30, "completion_tokens": 20, "total_tokens": 110, "cache_read_input_tokens": 60}}],
    ]
    for place in places:
        server.script = [events(chunk("stop", content="Hi"), *place)]
        usage = ask(server.model("openai-chat")).usage
        assert (usage.input, usage.output, usage.cached_input) == (90, 20, 60), place


def test_a_known_hosts_usage_is_read_in_its_own_way():
    usage, api = USAGE | {"completion_tokens_details": {"reasoning_tokens": 7}}, OpenAIChatModel._usage_format
    urls = [
        "https://api.x.ai/v1",
        "https://api.groq.com/openai/v1",
        "http://localhost",
    ]  # which only choose an extractor
    assert [counts_in(usage, api, url)[0].output for url in urls] == [27, 20, 20]


def test_finer_counts_that_contradict_the_totals_do_not_lose_the_cost(server):
    usage = {"input_tokens": 800, "output_tokens": 100, "output_tokens_details": {"reasoning_tokens": 500}}
    server.script = [events({"type": "response.completed", "response": {"usage": usage}})]
    assert ask(server.model("openai")).usage.cost_usd == pytest.approx(0.002)


A, B = '{"a": 1}', '{"a": 2}'
END = chunk("tool_calls")


def piece(arguments, name=None, call_id=None, index=0):
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}])


def uses(*calls, stop="tool_use"):
    """Anthropic's events for calls, each an id and the pieces of its arguments. All have the index 0."""
    yield {"type": "message_start", "message": {}}
    for call_id, *pieces in calls:
        block = {"type": "tool_use", "id": call_id, "name": "add", "input": {}}
        yield {"type": "content_block_start", "index": 0, "content_block": block}
        yield from ({"type": "content_block_delta", "index": 0, "delta": {"partial_json": each}} for each in pieces)
    yield from ({"type": "message_delta", "delta": {"stop_reason": stop}}, {"type": "message_stop"})


def item(arguments, call_id="1"):
    return {"type": "function_call", "call_id": call_id, "name": "add", "arguments": arguments}


def response(*steps, final=()):
    """Each step is the end of an event's type, and its fields."""
    yield from ({"type": f"response.{kind}", "output_index": 0} | fields for kind, fields in steps)
    yield {"type": "response.completed", "response": {"output": list(final)}}


ADDED, DELTA = ("output_item.added", {"item": item("")}), ("function_call_arguments.delta", {"delta": A})
WHOLE = {"tool_calls": [{"id": "1", "function": {"name": "add", "arguments": A}}]}
# The arguments of the calls that each stream asks for, or None if it is no reply.
CALL_STREAMS = {
    "openai-chat": [
        ([A], [piece(A, "add", "1"), piece('{"a":1}', "add", "1", 1), piece(A, "add", "1", None), END]),
        ([A], [piece("", "add"), piece(A[:3]), piece(A[3:]), piece(A, "add"), piece("", "add"), END]),
        ([A], [piece("", "add", "1"), piece(A[:3], "add", "2"), piece(A[3:], "add", "3"), END]),
        ([A], [piece("", "add", "1"), piece(A[:3], index=1), piece(A[3:], index=2), END]),
        ([A], [piece(A[:3], "add", "1"), piece(A[:5]), piece(A), END]),
        ([A], [piece("{}", "add", "1"), piece(A), piece("{}", "add"), END]),
        ([A], [piece("{}", "add", "1"), piece(A, "add"), END]),
        ([A], [chunk(function_call={"name": "add"}), chunk("function_call", function_call={"arguments": A})]),
        ([A], [{"choices": [{"message": WHOLE}]}, END]),
        ([A], [piece(A, "add", "2"), {"choices": [{"message": WHOLE}]}, END]),
        ([A, B], [piece(A, "add", "1"), piece(B, "add", "1"), END]),
        ([A, B], [piece(A, "add"), piece("", "add"), piece(B), END]),
        ([A, A], [piece(A, "add"), piece(A, "add", index=1), END]),
        ([A, A], [piece(A, "add", "1"), piece(A, "add", "2"), END]),
        (["{}", A], [piece("{}", "add", "1"), piece(A, "add", "2"), END]),
        ([A, B], [piece("", "add", "1"), piece("", "add", "2", 1), piece(B, index=1), piece(A), END]),
        ([A + B], [piece(A, "add", "1"), piece(B), END]),
        (None, [piece("", "add", "1"), END]),
        (None, [chunk(content="Adding."), END]),
        (None, [{"choices": [{"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}]}]),
    ],
    "anthropic": [
        ([A, B], uses(("1", A), ("1", "{}", A), ("1", B))),
        ([B], [*list(uses(("1", A)))[:-2], *uses(("2", B))]),
        (None, uses(("1",), stop=None)),
        (None, uses()),
    ],
    "openai": [
        ([A], response(final=[item(A), item(A)])),
        ([A], response(ADDED, DELTA, ("output_item.done", {"item": item("")}), final=[item("")])),
        ([A], response(ADDED, DELTA)),
        ([A], response(ADDED, final=[item(A)])),
        ([A], response(("output_item.done", {"item": item("")}), final=[item(A)])),
        ([B], response(ADDED, DELTA, ("created", {}), final=[item(B, "2")])),
        ([], response(ADDED)),
    ],
}


def test_each_call_is_read_once_and_with_its_arguments_however_it_is_streamed(server, api):
    async def read_all(model):
        for number, (meant, stream) in enumerate(CALL_STREAMS[api]):
            server.script = [events(*stream)]
            try:
                read = [call.arguments for call in (await model.complete(request(tools=[ADD]))).message.tool_calls]
            except ModelError:
                read = None
            assert read == meant, number

    asyncio.run(read_all(server.model(api, retry=None)))


def test_a_failed_call_is_marked_as_one_in_every_format(server, api):
    server.script = ["Done."]
    ask(server.model(api), user(), calling("a"), *results(calling("a"), "Card 4242", tool_is_error=True))
    assert ("'is_error': True" if api == "anthropic" else "Error:\\nCard 4242") in str(server.bodies[0])
