"""A framework's reply as a Perdure message, and how messages reach history and `Limits`."""

from contextlib import suppress
from typing import Any

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.runs import Usage

from ..agents import CallingNode, Message, TokenUsage, as_messages


def reply_of(items: list[Any], text: str, agent: str | None, model: str | None, usage: TokenUsage) -> Message:
    """`text` stands in for a reply that a `Message` cannot hold. The cost is the model's list price, if it has one."""
    import genai_prices

    message = Message(role="assistant", content=text)
    with suppress(InvalidInput, IndexError):
        message = as_messages(items)[-1]
    with suppress(LookupError, ValueError):
        tokens = genai_prices.Usage(
            input_tokens=usage.input, output_tokens=usage.output, cache_read_tokens=usage.cached_input
        )
        usage = usage.model_copy(update={"cost_usd": float(genai_prices.calc_price(tokens, model or "").total_price)})
    return message.model_copy(update={"agent": agent, "model": model, "usage": usage, "raw": None})


def count_reply(node: CallingNode, message: Message) -> None:
    """Count a reply that a model has just given, and add it to history."""
    used = message.usage or TokenUsage()
    node.spend_now(Usage(0, used.input, used.output, used.cached_input, used.cost_usd), message.model, message.agent)
    log_message(node, message, in_step=True)


def log_message(node: CallingNode, message: Message, *, in_step: bool) -> None:
    """A replay skips the body of a step, so a message from there need not be matched with a record."""
    with suppress(ValueError):  # one that is too large for history must not fail a call that has been made
        emit = node.emit_now if in_step else node.ctx.emit
        emit({"message": message.model_dump(mode="json", exclude_defaults=True)})
