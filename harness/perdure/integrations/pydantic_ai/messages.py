"""pydantic-ai's replies as Perdure's messages, and the text of its prompts."""

from collections.abc import Sequence
from contextlib import suppress

from pydantic_ai.messages import ModelResponse, TextPart

from perdure_checkpoint.system import escape_surrogates

from ...agents import Message, TokenUsage, ToolCall


def text_of(prompt: str | Sequence[object]) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(part for part in prompt if isinstance(part, str))


def message_of(response: ModelResponse, agent: str | None = None) -> Message:
    used, cost = response.usage, response.usage.cost
    if cost is None and response.model_name:
        with suppress(LookupError, ValueError):
            cost = response.cost().total_price
    return Message(
        role="assistant",
        content=escape_surrogates("".join(part.content for part in response.parts if isinstance(part, TextPart))),
        tool_calls=tuple(
            ToolCall(id=call.tool_call_id, name=call.tool_name, arguments=call.args_as_json_str())
            for call in response.tool_calls
        ),
        agent=agent,
        model=response.model_name,
        usage=TokenUsage(
            input=used.input_tokens,
            output=used.output_tokens,
            cached_input=used.cache_read_tokens,
            cost_usd=None if cost is None else float(cost),
        ),
    )
