"""Reads messages in other libraries' shapes: Chat Completions, Responses, Anthropic and LangChain.

Each is known by its fields, as a dict or as an object, so none of those libraries is imported. What a `Message` cannot
hold, such as a PDF or a call that the provider ran itself, is refused by name.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.errors import explain

from .messages import Image, Message, RawBlocks, ToolCall, from_parts, parts_of

_ROLES = {
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "system": "system",
    "developer": "system",
    "function": "tool",
    "human": "user",
    "ai": "assistant",
}
_ANTHROPIC_STOPS = {
    "end_turn": "end",
    "stop_sequence": "end",
    "tool_use": "tool_calls",
    "max_tokens": "truncated",
    "pause_turn": "truncated",
    "model_context_window_exceeded": "truncated",
}
# The types of parts. Responses has the same things as items of their own, outside any message.
_CALLS = ("tool_use", "tool_call", "invalid_tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_PICTURES = ("image", "image_url", "input_image")
_TEXTS = (None, "text", "input_text", "output_text", "refusal")
_TEXT_FIELDS = {
    "type",
    "text",
    "refusal",
    "annotations",
    "citations",
    "logprobs",
    "cache_control",
    "id",
    "index",
    "extras",
}
_OTHER_MEDIA = ("document", "file", "input_file", "audio", "input_audio", "video", "text-plain")
_MEDIA_FIELDS = ("source", "file", "file_id", "file_data", "file_url", "input_audio", "data", "base64", "mime_type")
_NOT_HELD = ("audio", "toolCalls", "toolInvocations", "attachments", "experimental_attachments", "files", "documents")
# Usage is not copied, because it was counted where it was spent.
_COPIED = [name for name in Message.model_fields if name not in ("role", "content", "tool_calls", "usage")]


def as_messages(items: Iterable[Any]) -> list[Message]:
    """The messages that `items` stand for, or `InvalidInput` with the number of the item that cannot be used.

    The two need not be as many. Anthropic puts several results in one message, and Responses spreads one reply over
    several items.
    """
    conversation = _Conversation()
    for number, item in enumerate(items, 1):
        try:
            conversation.add(item)
        except (TypeError, ValueError) as error:
            why = explain(error) if isinstance(error, ValidationError) else error
            message = f"Message {number} of the input cannot be used: {why}. Pass text or a Message."
            raise InvalidInput(message) from error
    return conversation.messages


def is_pair(item: Any) -> bool:
    """Whether `item` is a role and its content, such as `("user", "Hello")`."""
    match item:
        case (str(role), str() | list()):
            return role in _ROLES
    return False


class _Conversation:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._open: list[ToolCall] = []  # the last reply's calls that have no result yet
        self._passed: list[tuple[Message, ToolCall]] = []  # the same of earlier replies, each with its reply
        self._reply: Message | None = None
        self._after_piece = False

    def add(self, item: Any) -> None:
        if type(item) is Message:
            self._add(item)
        elif (kind := _get(item, "type")) in _RESULTS:
            self._add(_result(item))
        elif kind in _CALLS or kind in _REASONING:
            self._add(*_read({"role": "assistant", "content": [item]}), is_piece=True)
        else:
            for message in _read(_unwrapped(item)):
                self._add(message)

    def _add(self, message: Message, *, is_piece: bool = False) -> None:
        """A piece is a Responses item that is part of a reply, with the assistant's items on either side of it."""
        if message.role == "tool":
            if self._add_late(message):
                return
            message = self._paired(message)
        elif message.role == "assistant":
            if (is_piece or self._after_piece) and self.messages and self.messages[-1].role == "assistant":
                message = _joined(self.messages.pop(), message)
            elif self._reply:
                self._passed += [(self._reply, call) for call in self._open]
            if not all(call.id for call in message.tool_calls):
                calls = [
                    call.model_copy(update={"id": call.id or f"call_{len(self.messages)}_{index}"})
                    for index, call in enumerate(message.tool_calls)
                ]
                message = message.model_copy(update={"tool_calls": tuple(calls)})
            self._reply, self._open = message, list(message.tool_calls)
        self.messages.append(message)
        self._after_piece = is_piece

    def _add_late(self, result: Message) -> bool:
        """Put a result that came after another reply behind its own call, where providers require it."""

        def answers(call: ToolCall) -> bool:
            return call.id == result.tool_call_id if result.tool_call_id else result.tool_name in (None, call.name)

        waiting = [number for number, (_, call) in enumerate(self._passed) if answers(call)]
        if not waiting or any(map(answers, self._open)):
            return False
        if not result.tool_call_id and len(waiting) > 1:
            raise ValueError("it is a tool's result with no tool_call_id, and several earlier calls wait for one")
        reply, call = self._passed.pop(waiting[-1])
        place = next(index for index in reversed(range(len(self.messages))) if self.messages[index] is reply) + 1
        while self.messages[place].role == "tool":
            place += 1
        named = {"tool_call_id": call.id, "tool_name": result.tool_name or call.name}
        self.messages.insert(place, result.model_copy(update=named))
        self._after_piece = False
        return True

    def _paired(self, result: Message) -> Message:
        """A result with no call id answers the first open call, of the same tool if it names one."""
        if result.tool_call_id:
            call = next((call for call in self._open if call.id == result.tool_call_id), None)
            if call is None:  # a conversation that was cut to its last messages may begin so
                return result
        elif not (call := next((call for call in self._open if result.tool_name in (None, call.name)), None)):
            raise ValueError("it is a tool's result with no tool_call_id, and no call before it waits for one")
        self._open.remove(call)
        if result.tool_call_id and result.tool_name:
            return result
        return result.model_copy(update={"tool_call_id": call.id, "tool_name": result.tool_name or call.name})


def _joined(first: Message, second: Message) -> Message:
    blocks = [block for message in (first, second) if message.raw for block in message.raw.blocks]
    raw = first.raw or second.raw
    fields = from_parts([*parts_of(first), *parts_of(second)])
    fields["tool_calls"] = first.tool_calls + second.tool_calls
    fields["raw"] = raw and RawBlocks(provider=raw.provider, blocks=blocks)
    return first.model_copy(update=fields)


def _unwrapped(item: Any) -> Any:
    match item:
        case str():
            return {"role": "user", "content": item}
        case (role, content) if is_pair(item):
            return {"role": role, "content": content}
        case {"type": kind, "data": {**fields}}:  # from LangChain's messages_to_dict
            return {"type": kind} | fields
        case {"lc": _, "id": [*_, str(name)], "kwargs": {**fields}}:  # from LangChain's dumpd
            return {"type": name} | fields
    return item


def _role(item: Any) -> str:
    role, kind = _get(item, "role"), _get(item, "type")
    if role is None and isinstance(kind, str):  # LangChain's types are such as `ai` and `AIMessageChunk`
        role = kind.removesuffix("Chunk").removesuffix("Message").lower()
        if role not in _ROLES:
            raise ValueError(f"its type is {kind!r}, which is not a message, a function's call or a result")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValueError(f"it is {item!r:.80}, and has none of the roles user, assistant, tool, system, developer")
    return _ROLES[role]


def _read(item: Any) -> Iterator[Message]:
    """The results that a message holds, and then the message itself unless they were all of it."""
    role, content = _role(item), _get(item, "content")
    more = _get(item, "additional_kwargs")  # where LangChain keeps the fields of Chat Completions that it lacks
    for name in _NOT_HELD if content else (*_NOT_HELD, "parts", "tools"):
        if _get(item, name) or _get(more, name):
            raise ValueError(f"it has {name!r}, which a Message cannot hold")

    said, results, calls, reasoning = [], [], _listed_calls(item) or _listed_calls(more), []
    listed = {call.id for call in calls}  # LangChain has a call both in the content and in tool_calls
    for part in _result_parts(content) if role == "tool" else _parts(content):
        if (kind := _get(part, "type")) in _RESULTS:
            results.append(_result(part))
        elif kind in _REASONING:
            reasoning.append(to_jsonable_python(part, exclude_none=True))
        elif kind not in _CALLS:
            said.append(part)
        elif (call := _call(part)).id not in listed:
            calls.append(call)
    if refusal := _get(item, "refusal") or _get(more, "refusal"):
        said.append(refusal)
    for name in ("reasoning_content", "reasoning", "reasoning_details"):
        if thought := _get(item, name) or _get(more, name):
            reasoning.append({name: to_jsonable_python(thought)})
    for signed in _get(item, "tool_calls") or ():  # Gemini signs each call
        if signature := _get(signed, "extra_content"):
            reasoning.append({"id": _get(signed, "id"), "extra_content": to_jsonable_python(signature)})

    yield from results
    if said or calls or not results:
        fields = _other_fields(item, role, reasoning)
        body = from_parts(map(_text_or_picture, said))
        body["images"] = (*fields.get("images", ()), *body["images"])
        if hasattr(item, "read_parts"):  # a session's Message, which may have a transcript's pictures
            body |= item.read_parts()
        yield Message.model_validate(fields | body | {"role": role, "tool_calls": calls})


def _other_fields(item: Any, role: str, reasoning: list[dict[str, Any]]) -> dict[str, Any]:
    kept = _get(_get(item, "extra"), "perdure")  # where a session's Message keeps the fields that it lacks
    fields = {name: value for name in _COPIED if (value := _get(item, name) or _get(kept, name))}
    if name := _get(item, "name"):
        fields.setdefault("tool_name" if role == "tool" else "agent", name)
    if role == "tool" and (_get(item, "status") == "error" or _get(item, "is_error")):
        fields["tool_is_error"] = True
    if stop := _ANTHROPIC_STOPS.get(fields.get("stop_reason", "")):
        fields["stop_reason"] = stop
    if reasoning:
        # Reasoning goes back only to the model that wrote it, and only Anthropic's replies say which that was.
        is_anthropic = _get(item, "type") == "message" and "model" in fields
        provider = f"anthropic:{fields['model']}" if is_anthropic else "unknown"
        fields.setdefault("raw", RawBlocks(provider=provider, blocks=reasoning))
    return fields


def _listed_calls(item: Any) -> list[ToolCall]:
    calls: list[ToolCall] = []
    for name in ("tool_calls", "invalid_tool_calls"):
        if not isinstance(listed := _get(item, name) or [], list | tuple):
            raise TypeError(f"its {name} are not a list of calls")
        calls += map(_call, listed)
    if not calls and (only := _get(item, "function_call")):  # what Chat Completions had before tool_calls
        calls.append(_call(only))
    return calls


def _call(call: Any) -> ToolCall:
    function = _get(call, "function") or _get(call, "custom") or call
    arguments = _first(function, "arguments", "args", "input")
    if arguments is not None and not isinstance(arguments, str):
        arguments = json.dumps(arguments, default=to_jsonable_python)
    return ToolCall(id=_first(call, "call_id", "id") or "", name=_get(function, "name"), arguments=arguments or "{}")


def _result(part: Any) -> Message:
    return Message(
        role="tool",
        tool_call_id=_first(part, "tool_use_id", "call_id"),
        tool_name=_get(part, "name"),
        tool_is_error=bool(_get(part, "is_error")),
        **from_parts(map(_text_or_picture, _result_parts(_first(part, "content", "output")))),
    )


def _parts(content: Any) -> Iterable[Any]:
    return content if isinstance(content, list | tuple) else () if content is None else (content,)


def _result_parts(content: Any) -> Iterable[Any]:
    """A tool's result may be data, such as a list of rows, which the model gets as JSON."""
    parts = list(_parts(content))
    if not any(map(_is_data, parts)):
        return parts
    if not any(_get(part, "type") in (*_PICTURES, *_OTHER_MEDIA, *_RESULTS) and not _is_data(part) for part in parts):
        parts = parts if any(isinstance(part, Image) for part in parts) else [content]
    return [
        json.dumps(part, ensure_ascii=False, default=to_jsonable_python) if _is_data(part) else part for part in parts
    ]


def _is_data(part: Any) -> bool:
    """A row may have a `type` or a `text` too, so a part of a message is known by all of its fields."""
    if not isinstance(part, Mapping):
        return part is None or isinstance(part, int | float | list | tuple)
    kind = part.get("type")
    if kind in _TEXTS and isinstance(_first(part, "text", "refusal"), str):
        return not part.keys() <= (_TEXT_FIELDS if kind else {"text"})
    if kind in _PICTURES or (kind is None and part.keys() == {"image_url"}):
        return not any(name in part for name in (*_MEDIA_FIELDS, "image_url", "url"))
    return kind not in _RESULTS and not (kind in _OTHER_MEDIA and any(name in part for name in _MEDIA_FIELDS))


def _text_or_picture(part: Any) -> str | Image:
    if isinstance(part, str | Image):
        return part
    kind = _get(part, "type")
    if kind in (*_TEXTS, "text-plain") and isinstance(text := _first(part, "text", "refusal"), str):
        return text
    if kind in _PICTURES or _get(part, "image_url"):
        source = _get(part, "source") or _get(part, "image_url") or part
        if url := source if isinstance(source, str) else _get(source, "url"):
            return Image(url=url)
        data, media_type = _first(source, "data", "base64"), _first(source, "media_type", "mime_type")
        if isinstance(data, str) and media_type:
            return Image(url=f"data:{media_type};base64,{data}")
        raise ValueError("a picture needs a URL, or base 64 data and a media type; a file's id cannot be read here")
    what = f"a part of the type {kind!r}" if kind else f"{part!r:.80}"
    raise ValueError(f"its content has {what}, which is neither text nor a picture")


def _first(item: Any, *names: str) -> Any:
    return next((value for name in names if (value := _get(item, name)) is not None), None)


def _get(item: Any, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)
