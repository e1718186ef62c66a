"""Messages that reach an agent while it runs: steering, its `inbox`, and results that it went on without.

All are signals, which one node reads. The other nodes only look whether there are any, and that commits nothing.
"""

import hashlib
from typing import Any

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.system import escape_surrogates

from ...context import Context
from ..conversation import Message, ToolCall, cut_middle, result_of, under_heading
from ..engine import has_calls, has_signal, is_steered, set_steered, steering_names
from ..tools import as_text, plain
from .input import messages_in

WITHDRAW_CALL = "withdraw_call"

_STILL_WAITING = (
    "This call is still waiting, for example for a person's approval, and has no result yet. It stays open, so do not "
    "make it again. A later message will give its result. Only if it is no longer wanted, withdraw it with the handle"
)
_REREAD = "Read that message, and make the call again only if it is still wanted."
NOT_BEGUN = f"This call was not made, because a new message came before it began. {_REREAD}"
NOT_FINISHED = f"This call was interrupted and may or may not have run. A new message has come since. {_REREAD}"
STILL_IN_DOUBT = (
    "This call was not made, because an earlier call of this tool may or may not have taken effect, and a person is "
    "finding that out. A later message will give its result."
)
ALREADY_WAITING = (
    "This call was not made, because the same call is still waiting. A later message will give its result."
)


def as_notes(given: Any) -> list[Message]:
    """The messages in an input, marked so that trimming keeps them for as long as the run's task."""
    return [each.model_copy(update={"internal": {"note": True} | (each.internal or {})}) for each in messages_in(given)]


async def has_notes(ctx: Context, inbox: str | None) -> bool:
    """For a task that has not begun its work."""
    return not has_calls(ctx) and (is_steered(ctx) or bool(inbox and await has_signal(ctx, inbox)))


async def look_for_steering(ctx: Context) -> None:
    """Mail from another process may take a moment, in which a tool would begin or the run would end."""
    if await has_signal(ctx, *steering_names(ctx)):
        set_steered(ctx, True)


async def read_notes(ctx: Context, inbox: str | None) -> list[Message]:
    if not has_calls(ctx, "ctx.wait_for"):
        set_steered(ctx, False)
    return await _read_all(ctx, [*([inbox] if inbox else ()), *steering_names(ctx)])


async def left_unread(ctx: Context) -> list[Message]:
    """The steering messages that were meant for an earlier run, which stopped before it read them."""
    names = steering_names(ctx)
    is_reading = has_calls(ctx, "ctx.wait_for")
    if ctx.thread == ctx.run_id or not (is_reading or (not is_steered(ctx) and await has_signal(ctx, *names))):
        return []
    return await _read_all(ctx, names)


async def _read_all(ctx: Context, names: list[str]) -> list[Message]:
    return [note for name in names for note in await _read(ctx, name)]


async def _read(ctx: Context, name: str) -> list[Message]:
    notes: list[Message] = []
    while True:
        try:
            value = await ctx.wait_for(name, timeout=0)
        except TimeoutError:
            return notes
        try:
            notes += as_notes(value)
        except InvalidInput:  # its sender could not tell that this agent would get it, so it was not refused
            notes += as_notes(text) if value is not None and (text := as_text(plain(value))).strip() else []


def handle_of(call: ToolCall) -> str:
    """How a model names a call. It may not be shown the call's id, and some providers use one id many times."""
    text = "\0".join((call.id, call.name, call.arguments))
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()


def still_waiting(call: ToolCall) -> dict[str, Any]:
    """The update that stands in for a call's result, so that the model can be asked again."""
    return {
        "messages": [result_of(call, f"{_STILL_WAITING} {handle_of(call)}", internal={"waiting": True})],
        "internal": {"has_detached": True},
    }


def late_result(call: ToolCall, result: Message) -> Message:
    """The result of a call that was waiting. It may be a denial, so only the result says whether the call was made."""
    arguments = cut_middle(result.tool_args or call.arguments, 500)
    ending = "has ended without success" if result.tool_is_error else "has ended. Its result"
    result = result.model_copy(update={"internal": (result.internal or {}) | {"handle": handle_of(call)}})
    return told_later(f"(The call {call.name}({arguments}), which was waiting, {ending}:)", call, result)


def told_later(heading: str, call: ToolCall, result: Message) -> Message:
    """A provider takes a result only straight after its call, so a later one is told as a user's message."""
    facts = {"result_of": call.id, "tool": call.name, "arguments": result.tool_args, "is_error": result.tool_is_error}
    internal = (result.internal or {}) | {"note": True} | facts
    return Message(role="user", internal=internal, **under_heading(escape_surrogates(heading), result))
