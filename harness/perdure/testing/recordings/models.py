"""An agent's model calls: reading them from a journal, and giving their replies back.

A request holds the whole conversation, so a recording has only what each one adds to the last.
"""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NoReturn, TypeAlias

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json
from perdure_graph.progress import APPROVE, WAIT_FOR, Task, View, records

from ...agents import (
    NOT_BEGUN,
    NOT_FINISHED,
    STILL_IN_DOUBT,
    ContextOverflow,
    Image,
    MCPTools,
    Message,
    ModelCall,
    ModelError,
    ModelReply,
    ModelRequest,
    TokenUsage,
    Tool,
)
from . import format
from .differences import RULE, Difference, changed_fields, changed_lines, compared, is_same_text, shown

_Said: TypeAlias = tuple[str, str | None, str | None, str, tuple[Image, ...]]
_said_in = attrgetter("role", "tool_name", "tool_call_id", "content", "images")

# A middleware or the agent may tell these from other errors of a model.
_ERRORS = {kind.__name__: kind for kind in (ContextOverflow, TimeoutError, ConnectionError)}
IGNORE_PROMPTS = "To replay the recorded replies whatever the model is sent, pass check_prompts=False."


class _Requests:
    """Says how each request differs from the one before. Summaries are a series of their own."""

    def __init__(self) -> None:
        self._last = dict.fromkeys((False, True), ModelRequest("", []))
        self._messages = defaultdict[bool, Counter[_Said]](Counter)

    def change_to(self, request: ModelRequest) -> format.ModelCall:
        call = format.ModelCall(summary=(kind := request.turn is None))
        last, self._last[kind] = self._last[kind], request
        if request.instructions != last.instructions:
            call.instructions = request.instructions
        if tuple(request.tools) != tuple(last.tools):
            call.tools = [spec.to_json() for spec in request.tools]
        if request.output_schema != last.output_schema:
            call.schema = request.output_schema
        before, now = self._messages[kind], Counter(map(_said_in, request.messages))
        self._messages[kind], new = now, now - before
        call.dropped = before.total() + new.total() - now.total()
        call.messages = [_line_of(each, call.summary) for each in new.elements() if each[0] != "assistant"]
        return call


def _line_of(said: _Said, is_summary: bool) -> str:
    role, tool, _, content, images = said
    who = "to summarize" if is_summary else f"result of {tool}" if role == "tool" else role
    return f"{who}: {content}" + "".join(f" [picture {format.short_digest(image.url)}]" for image in images)


def _messages_in(patch: Json) -> Iterator[dict[str, Any]]:
    if isinstance(patch, dict) and patch.get("@") == "perdure.Message":
        yield patch["v"]
    elif isinstance(patch, dict | list):
        for part in patch.values() if isinstance(patch, dict) else patch:
            yield from _messages_in(part)


def durations_in(patch: Json) -> list[dict[str, Any]]:
    """The encoded messages of an update that say how long their tool took."""
    return [message for message in _messages_in(patch) if message.get("duration_ms") is not None]


def how_steered(entry: format.Task, done: records.Done, is_rung: bool) -> format.Steered | None:
    """An agent's task looks for new messages without a record of that, so only its update shows that it found one."""
    said = [message.get("content") for message in _messages_in(done.patch)]
    if entry.node == "model":
        return "before it began" if not entry.model and any(node == "inbox" for node, *_ in done.goto or ()) else None
    if entry.node == "tool" and is_rung and (NOT_FINISHED in said or NOT_BEGUN in said or not entry.calls):
        return "after a crash" if NOT_FINISHED in said else "before it began"
    return None


class ConversationReader:
    def __init__(self, codec: Codec, calls: Iterable[ModelCall]) -> None:
        self._codec, self._requests = codec, _Requests()
        self._calls = defaultdict[int, list[ModelCall]](list)
        for call in calls:
            self._calls[call.task_id].append(call)

    def describe(
        self, run: format.Run, entry: format.Task, task: Task, spends: list[records.Spend]
    ) -> list[records.Spend]:
        """Add what only an agent's task has. Of the `spends` of its last try, return those that a replay makes too."""
        if task.arg and isinstance(job := self._codec.decode_plainly(task.arg[0]), dict) and "call" in job:
            _show_arguments(entry, dict(job["call"]))
            entry.refusal = STILL_IN_DOUBT if job.get("refusal") == STILL_IN_DOUBT else None
        elif entry.node == "begin" and task.result and run.state:
            before = task.activation.view.values
            added, incoming = _added_by(task), before.get("incoming") or before["internal"].get("incoming", ())
            self._close_open_calls(run.state, added[: len(added) - len(incoming)], entry)
        elif task.id not in self._calls and entry.node == "model" and task.result and spends:
            entry.model = [_from_update(task, task.result, spends[-1])]
            return spends[-1:]
        elif entry.ending != "unfinished" or entry.calls:
            paid = [spend for spend in spends if spend.call and "turn" in spend.call]
            made = list(zip(reversed(self._calls[task.id]), reversed(paid), strict=False))[::-1]
            kept = [(call, spend) for call, spend in made if call.reply or call.error]
            for call, _ in kept:
                entry.model.append(recorded := self._requests.change_to(call.request))
                recorded.reply, recorded.raised = call.reply and _stored(call.reply.message), call.error
            return [spend for _, spend in kept]
        return []

    def _close_open_calls(self, state: dict[str, Json], added: Sequence[Message], entry: format.Task) -> None:
        """The results of the calls that the thread's last run left open come from that run, which a replay lacks."""
        signals = [call.returned for call in entry.calls if call.call == WAIT_FOR]
        unread = {message["content"] for message in _messages_in(signals)}
        for message in added:
            if message.role == "tool" or ("result_of" in (message.internal or {}) and message.content not in unread):
                state["messages"].append(self._codec.encode(message))


class RecordedModel:
    """The model of one agent's run. It raises `Difference` for a request that is not the recorded one."""

    def __init__(self, run: format.Run, check_prompts: bool) -> None:
        self._run, self._check_prompts = run, check_prompts
        self._calls = deque(call for task in run.tasks for call in task.model)
        self._present = _Requests()
        self._whole: dict[tuple[bool, bool, str], Json] = {}  # each field's last value: recorded or present, by kind
        self._number = 0
        self._stand_ins: dict[str, Tool[..., Any]] = {}

    @property
    def is_used_up(self) -> bool:
        return all(call.summary or call.raised for call in self._calls)

    def reply(self, request: ModelRequest) -> ModelReply:
        calls, is_summary = self._calls, request.turn is None
        if not self._check_prompts:  # another prompt may be shortened at other turns
            if is_summary and not (calls and calls[0].summary):
                return ModelReply(Message(role="assistant", content="The recording has no summary here."))
            while not is_summary and len(calls) > 1 and _is_of_shortening(calls[0]):
                self._take()
        if not calls:
            raise Difference("It calls the model again, and the recording has no more replies.")
        if (call := self._take()).summary != is_summary:
            which = "now summarizes" if is_summary else "no longer summarizes"
            raise Difference(f"The agent {which} the conversation at model call {self._number}.", IGNORE_PROMPTS)
        if self._check_prompts and call.messages is not None:
            self._check(call, self._present.change_to(request))
        if call.raised:
            name, _, message = call.raised.partition(": ")
            raise _ERRORS.get(name, ModelError)(message)
        return _reply_of(call)

    def _take(self) -> format.ModelCall:
        self._number += 1
        self._note(call := self._calls.popleft(), is_recorded=True)
        return call

    def _note(self, call: format.ModelCall, *, is_recorded: bool) -> None:
        for name, unchanged in {"instructions": None, "tools": None, "schema": UNSET}.items():
            if getattr(call, name) is not unchanged:
                self._whole[is_recorded, call.summary, name] = getattr(call, name)

    def _check(self, recorded: format.ModelCall, present: format.ModelCall) -> None:
        def both(name: str, default: Json) -> list[Json]:
            return [self._whole.get((side, recorded.summary, name), default) for side in (True, False)]

        self._note(present, is_recorded=False)
        if not is_same_text(*(texts := both("instructions", ""))):
            self._differs("other instructions", changed_lines(*texts))
        if (recorded.tools, present.tools) != (None, None) and (lines := _changed_tools(*both("tools", []))):
            self._differs("other tools", lines)
        if (schemas := both("schema", None))[0] != schemas[1]:
            self._differs("another schema for its answer", changed_fields(*(_flat(each, "output") for each in schemas)))
        old, new = recorded.messages or [], present.messages or []
        for before, now in zip_longest(old, new, fillvalue=""):
            if not (is_same_text(before, format.clipped(now)) or is_same_text(before, now)):
                self._differs("other messages", changed_lines(before, format.clipped(now)))
        if recorded.dropped != present.dropped:
            self._differs(
                "another part of the conversation",
                ["older messages left out here:", *compared(recorded.dropped, present.dropped)],
            )

    def _differs(self, what: str, lines: list[str]) -> NoReturn:
        raise Difference(f"Model call {self._number} is sent {what}.", *lines, IGNORE_PROMPTS)

    def toolsets(self, toolsets: Sequence[Any], fixed: Collection[str], node: str) -> Sequence[Any]:
        """In place of the MCP servers among them, the recorded tools that nothing else provides."""
        local = [each for each in toolsets if not _is_remote(each)]
        if len(local) == len(toolsets):
            return toolsets
        turn = next((call for call in self._calls if not call.summary), None) if node == "model" else None
        specs = turn.tools if turn and turn.tools is not None else self._whole.get((True, False, "tools"), [])
        return [_Toolsets(local, [self._stand_in(spec) for spec in specs if spec["name"] not in fixed])]

    def _stand_in(self, spec: Json) -> Tool[..., Any]:
        """Whether a server's tool needs approval may depend on its hints, so that too is as it was recorded."""
        name = spec["name"]
        if (key := json.dumps(spec)) not in self._stand_ins:
            calls = [call for task in self._run.tasks for call in task.calls]
            has_rule = any(call.call.startswith(name + RULE) for call in calls)
            asks = any(call.call == APPROVE and (call.prompt or "").startswith(f"Allow {name}(") for call in calls)
            self._stand_ins[key] = Tool.from_schema(
                _never,
                name=name,
                description=spec["description"],
                parameters=spec["parameters"],
                approval=_never if has_rule else asks,
            )
        return self._stand_ins[key]


class _Toolsets:
    def __init__(self, local: list[Any], recorded: list[Tool[..., Any]]) -> None:
        self._local, self._recorded = local, recorded

    async def list_tools(self) -> list[Tool[..., Any]]:
        listed = [each for toolset in self._local for each in await toolset.list_tools()]
        tools = [each if isinstance(each, Tool) else Tool(each) for each in listed]
        return tools + [each for each in self._recorded if all(each.name != other.name for other in tools)]


def _is_of_shortening(call: format.ModelCall) -> bool:
    return call.summary or (call.raised or "").startswith(ContextOverflow.__name__)


def _changed_tools(recorded: list[Json], present: list[Json]) -> list[str]:
    old, new = ({tool["name"]: tool for tool in tools} for tools in (recorded, present))
    lines = [f"tool {name!r} is gone" for name in old if name not in new]
    lines += [f"tool {name!r} is new" for name in new if name not in old]
    for name in (name for name in old if name in new):
        if not is_same_text(*(json.dumps(tools[name], sort_keys=True) for tools in (old, new))):
            lines += changed_fields(_flat(old[name], name), _flat(new[name], name))
    return lines


def _added_by(task: Task) -> Sequence[Message]:
    assert task.result
    added: Sequence[Message] = task.result.values["messages"][len(task.activation.view.values["messages"]) :]
    return added


def _from_update(task: Task, result: View, spend: records.Spend) -> format.ModelCall:
    """Format 1 stored no requests, and a reply only as it joined the conversation or became the summary."""
    if added := _added_by(task):
        tools = result.codec.thaw(result.values["tools"] or [])
        is_changed = tools != task.activation.view.values["tools"]
        return format.ModelCall(tools=tools if is_changed else None, reply=_stored(added[0]))
    summary = Message(role="assistant", content=result.values["summary"], usage=_usage_of(spend))
    return format.ModelCall(summary=True, reply=_stored(summary))


def _is_remote(toolset: Any) -> bool:
    return any(isinstance(each, MCPTools) for each in (toolset, *getattr(toolset, "__dict__", {}).values()))


def _never(*_: Any, **__: Any) -> NoReturn:
    raise LookupError("A replay has only what was recorded.")


def _show_arguments(entry: format.Task, tool_call: dict[str, Any]) -> None:
    """A tool's step has the arguments that the model wrote, unless whoever approved it changed them."""
    try:
        arguments = json.loads(tool_call["arguments"])
    except (KeyError, ValueError, RecursionError):
        return
    for call in entry.calls:
        if call.call == APPROVE and isinstance(call.returned, dict):
            arguments = call.returned.get("arguments", call.arguments)
        elif call.call == tool_call["name"]:
            call.arguments = arguments


def _flat(spec: Json, path: str) -> dict[str, Json]:
    if not isinstance(spec, dict) or not spec:
        return {path: spec}
    return {name: leaf for key, part in spec.items() for name, leaf in _flat(part, f"{path}.{key}").items()}


def _stored(reply: Message) -> Json:
    return reply.model_dump(mode="json", exclude_defaults=True, exclude={"role", "agent", "internal"})


def _reply_of(call: format.ModelCall) -> ModelReply:
    try:
        message = Message.model_validate({"role": "assistant"} | call.reply)
        stop_reason: Any = message.stop_reason or "end"
        return ModelReply(message, message.usage or TokenUsage(), stop_reason=stop_reason)
    except (TypeError, ValueError) as error:
        raise Difference(f"The recorded reply {shown(call.reply)} is no message.", str(error)) from error


def _usage_of(spend: records.Spend) -> TokenUsage:
    usage = spend.usage
    return TokenUsage(
        input=usage["input_tokens"],
        output=usage["output_tokens"],
        cached_input=usage["cached_input_tokens"],
        cost_usd=usage["cost_usd"],
    )
