"""A framework's reply as a Perdure message, for history and `Limits`."""

from contextlib import suppress
from typing import Any

from perdure_checkpoint.errors import InvalidInput

from ..agents import Message, TokenUsage, as_messages


def reply_of(items: list[Any], text: str, agent: str | None, model: str | None, usage: TokenUsage) -> Message:
    """`text` stands in for a reply that a `Message` cannot hold. The cost is the model's list price, if it has one."""
    from genai_prices import Usage, calc_price

    message = Message(role="assistant", content=text)
    with suppress(InvalidInput, IndexError):
        message = as_messages(items)[-1]
    with suppress(LookupError, ValueError):
        tokens = Usage(input_tokens=usage.input, output_tokens=usage.output, cache_read_tokens=usage.cached_input)
        usage = usage.model_copy(update={"cost_usd": float(calc_price(tokens, model or "").total_price)})
    return message.model_copy(update={"agent": agent, "model": model, "usage": usage, "raw": None})
