"""The calls that a run has gone on without, as its conversation shows them, and the tool that withdraws one."""

from collections.abc import Sequence

from ...context import Context
from ..conversation import Message, ToolCall, cut_middle
from ..engine import withdraw
from ..tools import Tool
from .notes import WITHDRAW_CALL, handle_of

WITHDRAWN = "The call has been withdrawn. It was not made, and its question is closed."
_REPORTS = {
    "withdrawn": WITHDRAWN,
    "stopped": "The call had begun, and has now been stopped. A later message will say what it had done.",
    "begun": "The call has begun, so it cannot be withdrawn. A later message will give its result.",
    "ended": "Nothing was withdrawn: no such call is waiting. If it has ended, a message gives its result.",
}


async def withdraw_call(ctx: Context, handle: str) -> str:
    """Withdraw a call that is still waiting, for example for approval, because it is no longer wanted.

    Args:
        handle: From the note that the call is waiting.
    """
    return _REPORTS[await withdraw(ctx, lambda job: handle_of(job.call) == handle)]


WITHDRAW_TOOL = Tool(withdraw_call, name=WITHDRAW_CALL, idempotent=True)


def waiting_calls(messages: Sequence[Message], start: int) -> dict[int, ToolCall]:
    """The calls from `start` on whose ending the model has not been told of, by the index of each one's placeholder."""
    asked, waiting = dict[str | None, ToolCall](), dict[int, ToolCall]()
    for index, message in enumerate(messages[start:], start):
        if message.tool_calls:
            asked = {call.id: call for call in message.tool_calls}
        match message.internal:
            case {"waiting": True} if message.tool_call_id in asked:
                waiting[index] = asked[message.tool_call_id]
            case {"handle": str(handle)}:
                waiting = {place: call for place, call in waiting.items() if handle_of(call) != handle}
    return waiting


def waiting_reminders(calls: Sequence[ToolCall]) -> list[str]:
    """A model that has lost sight of a call might make it again in other words, and could not withdraw it."""
    lines = [f"- {call.name}({cut_middle(call.arguments, 200)}), with the handle {handle_of(call)}" for call in calls]
    return ["\n".join(["These calls of yours are still waiting, so do not make them again:", *lines])] if lines else []
