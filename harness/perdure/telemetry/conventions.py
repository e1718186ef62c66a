"""What each span is called and carries, by OpenTelemetry's semantic conventions for generative AI."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from opentelemetry.trace import SpanKind

from perdure_checkpoint.codec import Json, is_ours, name_of
from perdure_graph.calls import Attempt, StepInfo
from perdure_graph.engine import Execution
from perdure_graph.errors import storable_text
from perdure_graph.progress import Progress

from ..agents import (
    Agent,
    Message,
    ModelReply,
    ModelRequest,
    ProviderModel,
    ToolUse,
    author_of,
    first_choice,
    model_of,
    plain,
    settings_of,
    stop_reason_of,
)

Attributes: TypeAlias = dict[str, Any]

_FINISH_REASONS = {"end": "stop", "tool_calls": "tool_call", "truncated": "length", "refusal": "content_filter"}
_ARGUMENTS_DIGEST = re.compile(r"(?:(?<= needs approval\?)|(?<= has defaults)) \w+\Z")


class Description(NamedTuple):
    """A span. `ending` and `content` give more attributes from its outcome, and only `content` has users' data."""

    name: str
    attributes: Attributes
    kind: SpanKind = SpanKind.INTERNAL
    ending: Callable[[Any], Attributes] = lambda outcome: {}
    content: Callable[[Any], Attributes] = lambda outcome: {}


def of_run(execution: Execution) -> Description:
    row, graph = execution.row, execution.plan.graph
    attributes: Attributes = {"perdure.run.id": row.id, "gen_ai.conversation.id": row.thread}
    if row.parent_id:
        attributes["perdure.run.parent_id"] = row.parent_id
    if not isinstance(graph, Agent):
        return _operation("invoke_workflow", row.graph, attributes | {"gen_ai.workflow.name": row.graph})
    provider = _model(model_of(graph))["gen_ai.provider.name"]
    return _operation(
        "invoke_agent", row.graph, attributes | {"gen_ai.agent.name": row.graph, "gen_ai.provider.name": provider}
    )


def describe(execution: Execution, subject: Any, detail: Any) -> Description:
    common = {"perdure.run.id": execution.row.id}
    if isinstance(subject, Attempt):
        return _task(subject, common)
    if isinstance(subject, StepInfo):
        common["perdure.step.key"] = subject._key
        return _tool(subject.name, detail, common) if detail else _step(subject.name, common)
    return _chat(subject, detail, common | {"gen_ai.conversation.id": execution.row.thread})


def final_name(name: str, ending: Attributes) -> str:
    """A model call's span is named after the model that answered."""
    return f"chat {ending['gen_ai.request.model'] or ''}".strip() if "gen_ai.request.model" in ending else name


def error_type(error: BaseException) -> str:
    cls = type(error)
    return cls.__name__ if is_ours(cls) else name_of(cls).removeprefix("builtins.")


def failure_type(cause: BaseException | None, progress: Progress | None) -> str:
    """An undo may wait between a failure and the run's end, so its class is then taken from the journal."""
    if cause:
        return error_type(cause)
    if not (progress and progress.undoing and progress.failure_types):
        return "_OTHER"
    return progress.failure_types[0].removeprefix("builtins.").removeprefix("perdure.")


def _operation(operation: str, name: str, attributes: Attributes) -> Description:
    return Description(f"{operation} {name}".strip(), {"gen_ai.operation.name": operation} | attributes)


def _task(attempt: Attempt, common: Attributes) -> Description:
    task, node = attempt.task, attempt.task.activation.node

    def ending(outcome: Any) -> Attributes:
        if task.result or task.waiting:
            return {"perdure.status": "completed" if task.result else "waiting"}
        return {"perdure.status": "failed" if isinstance(outcome, Exception) else "interrupted"}

    attributes = {"perdure.node": node, "perdure.task.id": task.id, "perdure.task.try": task.failures + 1}
    return Description(f"task {node}", common | attributes, ending=ending)


def _step(name: str, common: Attributes) -> Description:
    return Description(f"step {_ARGUMENTS_DIGEST.sub('', name)}", common)


def _tool(name: str, use: ToolUse, common: Attributes) -> Description:
    def content(result: Any) -> Attributes:
        said = {"gen_ai.tool.call.arguments": _text(use.arguments)}
        return said if isinstance(result, BaseException) else said | {"gen_ai.tool.call.result": _text(result)}

    attributes = {"gen_ai.tool.name": name, "gen_ai.tool.type": "function", "gen_ai.tool.call.id": use.call_id}
    return _operation("execute_tool", name, common | attributes)._replace(content=content)


def _chat(model: Any, request: ModelRequest, common: Attributes) -> Description:
    def ending(reply: Any) -> Attributes:
        if not isinstance(reply, ModelReply):
            return _model(model)
        return _model(author_of(reply, model)) | {
            "gen_ai.response.model": reply.message.model,
            "gen_ai.response.finish_reasons": [_finish_reason(reply)],
            "gen_ai.usage.input_tokens": reply.usage.input,
            "gen_ai.usage.output_tokens": reply.usage.output,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_input,
            "perdure.cost_usd": reply.usage.cost_usd,
        }

    def content(reply: Any) -> Attributes:
        said: Attributes = {"gen_ai.input.messages": list(map(_message, request.messages))}
        if request.instructions:
            said["gen_ai.system_instructions"] = [_text_part(request.instructions)]
        if isinstance(reply, ModelReply):
            said["gen_ai.output.messages"] = [_message(reply.message) | {"finish_reason": _finish_reason(reply)}]
        return {key: json.dumps(value, ensure_ascii=False) for key, value in said.items()}

    first = _model(model)
    # A span cannot lose an attribute, so those that a spare model may lack wait until it is known which one answered.
    known = first if first_choice(model) is model else {"gen_ai.provider.name": first["gen_ai.provider.name"]}
    attributes = common | known | {"gen_ai.output.type": "json" if request.output_schema else None}
    chat = _operation("chat", first["gen_ai.request.model"] or "", attributes)
    return chat._replace(kind=SpanKind.CLIENT, ending=ending, content=content)


def _model(model: Any) -> Attributes:
    model = first_choice(model)
    if not isinstance(model, ProviderModel):
        name = getattr(model, "name", None)
        return {
            "gen_ai.provider.name": type(model).__name__,
            "gen_ai.request.model": name if isinstance(name, str) else None,
        }
    settings = settings_of(model)
    server = urlsplit(settings.url)
    return {
        "gen_ai.provider.name": settings.provider,
        "gen_ai.request.model": model.name,
        "gen_ai.request.max_tokens": settings.max_tokens,
        "gen_ai.request.temperature": settings.temperature,
        "server.address": server.hostname,
        "server.port": server.port or (443 if server.scheme == "https" else 80),
    }


def _finish_reason(reply: ModelReply) -> str:
    reason = stop_reason_of(reply)
    return _FINISH_REASONS.get(reason, reason)


def _message(message: Message) -> Json:
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.tool_call_id, "response": _text(message.content)}]
    else:
        parts = [_text_part(message.content)] if message.content else []
        for call in message.tool_calls:
            parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": _text(call.arguments)})
    return {"role": message.role, "parts": parts}


def _text_part(text: str) -> Json:
    return {"type": "text", "content": _text(text)}


def _text(value: Any) -> str:
    value = plain(value)
    return storable_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
