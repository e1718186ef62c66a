"""What an agent needs from a model."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from perdure_checkpoint.errors import InvalidInput, PerdureError, did_you_mean, name_errors
from perdure_session.tools import ToolSpec

from .messages import Message, StopReason, TokenUsage, has_system, instructions_with

# "incomplete" is only for a reply that was interrupted, which a model never returns.
_STOP_REASONS = [reason for reason in get_args(StopReason) if reason != "incomplete"]


class ModelError(PerdureError):
    """A model gave no usable reply, after any retries of its own. The run fails, and can be resumed."""


class ContextOverflow(ModelError):
    """The conversation is longer than the model accepts."""


class ModelRefused(ModelError):
    """The model declined to answer. An agent raises this for a reply whose stop reason is `refusal`."""


class ReplyTruncated(ModelError):
    """The reply stopped before its end. An agent raises this for a reply whose stop reason is `truncated`."""


class InvalidOutput(ModelError):
    """The model's answer still did not fit the agent's `output` after the last repair."""


name_errors("perdure", globals().values())


@dataclass(frozen=True)
class Delta:
    """A piece of a reply as it arrives. `restart` says that the pieces so far are void, as when a call is retried."""

    text: str = ""
    _: KW_ONLY
    kind: Literal["text", "thinking", "restart"] = "text"


@dataclass(frozen=True)
class ModelRequest:
    """One call of a model.

    `messages` starts with a user's message and ends with a user's or a tool's. Each tool call is followed at once by
    its result, in the order of the calls, and no two calls have one id. A user's message may follow another, or a
    result. `output_schema` is the JSON Schema, an object's, that the text of a final answer must fit. A model that can
    stream passes each piece to `on_delta`, on the event loop. `turn` is how many replies this agent has given on the
    thread, trimmed ones included. It is None for a request that is no turn, such as one for a summary.

    A system message that is given among `messages` is moved to the end of `instructions`.
    """

    instructions: str
    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[ToolSpec] = ()
    output_schema: dict[str, Any] | None = None
    on_delta: Callable[[Delta], None] | None = None
    turn: int | None = None

    def __post_init__(self) -> None:
        if has_system(self.messages):
            object.__setattr__(self, "instructions", instructions_with(self.instructions, self.messages))
            object.__setattr__(self, "messages", [message for message in self.messages if message.role != "system"])


@dataclass(frozen=True)
class ModelReply:
    """What a model returns: an assistant's message, what it consumed, and why it ended.

    The message should name its `model`. The agent stores `usage` and `stop_reason` on it. A refusal and a truncated
    reply are returned, not raised, so that what they cost is counted. If `usage` has no tokens,
    the agent estimates them.
    """

    message: Message
    usage: TokenUsage = field(default_factory=TokenUsage)
    _: KW_ONLY
    stop_reason: StopReason = "end"

    def __post_init__(self) -> None:
        if not isinstance(self.message, Message) or self.message.role != "assistant":
            raise InvalidInput(f'A ModelReply takes a Message(role="assistant", ...), not {self.message!r:.80}.')
        if not isinstance(self.usage, TokenUsage):
            raise InvalidInput(f"The usage of a ModelReply is a TokenUsage, not {self.usage!r:.80}.")
        if self.stop_reason not in _STOP_REASONS:
            hint = did_you_mean(self.stop_reason, _STOP_REASONS)
            raise InvalidInput(f"A ModelReply cannot have the stop_reason {self.stop_reason!r}. {hint}")


# While an agent calls a model: the model's name and the usage of each attempt that failed, and is billed all the same.
FAILED_ATTEMPTS: ContextVar[list[tuple[str, TokenUsage]] | None] = ContextVar("perdure_failed_attempts", default=None)


@runtime_checkable
class Model(Protocol):
    """Anything with `complete` is a model. Two more methods are used if it has them:

    - `check() -> None` raises if no call could succeed, as without a key. It is called before a run writes anything.
    - `has_price() -> bool` says whether replies will carry a cost. Without it, a cost limit is refused.
    """

    async def complete(self, request: ModelRequest) -> ModelReply:
        """The next reply, or `ModelError`. Retrying belongs here: the agent does not call again."""
        ...


def check_ready(model_or_toolset: object) -> None:
    if hasattr(model_or_toolset, "check"):
        model_or_toolset.check()


def is_priced(model: Model) -> bool:
    return hasattr(model, "has_price") and bool(model.has_price())


def stop_reason_of(reply: ModelReply) -> StopReason:
    """A model may leave `stop_reason` at its default in a reply that calls tools."""
    return "tool_calls" if reply.message.tool_calls and reply.stop_reason == "end" else reply.stop_reason
