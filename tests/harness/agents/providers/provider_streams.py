"""A scripted reply as each API streams it."""

import json
import re

AFTER_TEXT = object()  # where a stream may be cut

ERROR_EVENTS = {
    "openai-chat": {"error": {"message": "The server had an error.", "type": "server_error"}},
    "openai": {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "It failed."}}},
    "anthropic": {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
}


def error_body(api, status, message, code):
    if api == "anthropic":
        kinds = {400: "invalid_request_error", 401: "authentication_error", 429: "rate_limit_error"}
        return {"type": "error", "error": {"type": code or kinds.get(status, "api_error"), "message": message}}
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def words(text):
    return re.findall(r"\s*\S+|\s+", text)


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def calls_of(reply, prefix, number):
    for index, (name, arguments) in enumerate(reply.calls):
        yield f"{prefix}_{number}_{index}", name, arguments if isinstance(arguments, str) else json.dumps(arguments)


def chat(reply, body, number, issued):
    head = {"id": f"chatcmpl-{number}", "object": "chat.completion.chunk", "created": 0, "model": body["model"]}

    def chunk(finish=None, **delta):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", content=None)
    yield from (chunk(reasoning_content=word) for word in words(reply.thinking))
    yield from (chunk(**{"refusal" if reply.stop == "refusal" else "content": word}) for word in words(reply.text))
    yield AFTER_TEXT
    for index, (call_id, name, arguments) in enumerate(calls_of(reply, "call", number)):
        yield chunk(tool_calls=[{"index": index, "id": call_id, "type": "function", "function": {"name": name}}])
        yield from (chunk(tool_calls=[{"index": index, "function": {"arguments": h}}]) for h in halves(arguments))
    stops = {"end": "tool_calls" if reply.calls else "stop", "truncated": "length"}
    yield chunk((stops | {"refusal": "stop" if reply.text else "content_filter"}).get(reply.stop, reply.stop))
    if reply.usage and (not body.get("stream") or body.get("stream_options", {}).get("include_usage")):
        taken, given, cached = reply.usage
        usage = {"prompt_tokens": taken, "completion_tokens": given, "prompt_tokens_details": {"cached_tokens": cached}}
        usage["total_tokens"] = taken + given
        yield {**head, "choices": [], "usage": usage}
    yield "[DONE]"


def responses(reply, body, number, issued):
    response = {"id": f"resp_{number}", "object": "response", "model": body["model"], "status": "in_progress"}
    response["created_at"] = 1_800_000_000
    output = []

    def item(whole, delta_type, pieces):
        where = {"output_index": len(output)}
        yield {"type": "response.output_item.added", **where, "item": {"id": whole["id"], "type": whole["type"]}}
        yield from ({"type": f"response.{delta_type}.delta", **where, "delta": piece} for piece in pieces)
        output.append(whole)
        yield {"type": "response.output_item.done", **where, "item": whole}

    yield {"type": "response.created", "response": response}
    thought = None
    if reply.thinking:
        summary = [{"type": "summary_text", "text": reply.thinking}]
        thought = {"id": f"rs_{number}", "type": "reasoning", "summary": summary, "encrypted_content": f"gAAA{number}"}
        issued[thought["id"]] = thought
        yield from item(thought, "reasoning_summary_text", words(reply.thinking))
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        part = {"type": "refusal", "refusal": reply.text} if reply.stop == "refusal" else part
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "status": "completed"}
        issued[message["id"]] = thought
        yield from item(message | {"content": [part]}, part["type"], words(reply.text))
    yield AFTER_TEXT
    for call_id, name, arguments in calls_of(reply, "call", number):
        call = {"id": f"fc_{call_id}", "type": "function_call", "call_id": call_id, "name": name}
        issued[call["id"]] = thought
        yield from item(call | {"arguments": arguments}, "function_call_arguments", halves(arguments))
    reasons = {"end": None, "truncated": "max_output_tokens", "refusal": None if reply.text else "content_filter"}
    reason = reasons.get(reply.stop, reply.stop)
    status = "incomplete" if reason else "completed"
    response = response | {"status": status, "output": output, "incomplete_details": reason and {"reason": reason}}
    if reply.usage:
        taken, given, cached = reply.usage
        details = {"cached_tokens": cached}
        response["usage"] = {"input_tokens": taken, "output_tokens": given, "input_tokens_details": details}
        response["usage"] |= {"total_tokens": taken + given, "output_tokens_details": {"reasoning_tokens": 0}}
    yield {"type": f"response.{status}", "response": response}


def messages(reply, body, number, issued):
    indexes = iter(range(1000))

    def block(start, *deltas):
        index = next(indexes)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}

    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body["model"], "content": []}
    if reply.usage:
        taken, _, cached = reply.usage
        message["usage"] = {"input_tokens": taken - cached, "cache_read_input_tokens": cached, "output_tokens": 1}
    yield {"type": "message_start", "message": message}
    yield {"type": "ping"}
    thoughts = []
    if reply.thinking:
        signature = f"signed-{number}"
        hidden = {"type": "redacted_thinking", "data": f"hidden-{number}"}
        thoughts = [{"type": "thinking", "thinking": reply.thinking, "signature": signature}, hidden]
        issued[signature] = thoughts[0]
        pieces = [{"type": "thinking_delta", "thinking": word} for word in words(reply.thinking)]
        start = {"type": "thinking", "thinking": "", "signature": ""}
        yield from block(start, *pieces, {"type": "signature_delta", "signature": signature})
        yield from block(hidden)
    if reply.text:
        yield from block({"type": "text", "text": ""}, *({"type": "text_delta", "text": w} for w in words(reply.text)))
    yield AFTER_TEXT
    for call_id, name, arguments in calls_of(reply, "toolu", number):
        issued[call_id] = (body["model"], thoughts)
        pieces = [{"type": "input_json_delta", "partial_json": half} for half in halves(arguments)]
        yield from block({"type": "tool_use", "id": call_id, "name": name, "input": {}}, *pieces)
    stop = {"end": "tool_use" if reply.calls else "end_turn", "truncated": "max_tokens"}.get(reply.stop, reply.stop)
    usage = {"usage": {"input_tokens": None, "output_tokens": reply.usage[1]}} if reply.usage else {}
    yield {"type": "message_delta", "delta": {"stop_reason": stop, "stop_sequence": None}, **usage}
    yield {"type": "message_stop"}


STREAMS = {"openai-chat": chat, "openai": responses, "anthropic": messages}


def whole_chat(events):
    """The reply to a request that does not ask for a stream."""
    chunks = [event for event in events if isinstance(event, dict)]
    choices, calls = [choice for chunk in chunks for choice in chunk["choices"]], []
    for call in (call for choice in choices for call in choice["delta"].get("tool_calls", ())):
        if "id" in call:
            calls.append({"id": call["id"], "type": "function", "function": call["function"] | {"arguments": ""}})
        else:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    message = {"role": "assistant", "content": text or None} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": choices[-1]["finish_reason"]}
    return chunks[-1] | {"object": "chat.completion", "choices": [choice]}


WHOLE = {"openai-chat": whole_chat, "openai": lambda events: list(events)[-1]["response"]}
