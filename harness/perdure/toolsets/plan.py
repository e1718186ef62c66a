"""A goal and a checklist that a model keeps for its thread.

The plan is the arguments of the conversation's last call of `update_plan`. So it is stored, forked and deleted with the
thread, and can be read with none of the agent's code.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from ..agents import Message, tool


class ChecklistStep(BaseModel, frozen=True):
    """One step of a plan."""

    text: str
    status: Literal["todo", "doing", "done"] = "todo"


class Checklist(BaseModel, frozen=True):
    """A thread's plan, as `Plan.read` gives it."""

    goal: str
    steps: list[ChecklistStep]

    def __str__(self) -> str:
        return "\n".join([f"Goal: {self.goal}", *(f"- [{step.status}] {step.text}" for step in self.steps)])


@tool(idempotent=True)
async def update_plan(goal: str, steps: list[ChecklistStep]) -> str:
    """Write down your goal and its steps, in place of your last plan. Update it as you start and finish each step.

    The plan stays in view when older messages are left out.

    Args:
        goal: What is to be achieved, with any conditions that the user has set.
        steps: All the steps, in order, those that are done included.
    """
    return f"The plan is saved: {sum(step.status == 'done' for step in steps)} of {len(steps)} steps are done."


class Plan:
    """A toolset with `update_plan`. Once trimming has left the last plan out, the model is reminded of it."""

    async def list_tools(self) -> Sequence[Callable[..., Any]]:
        return [update_plan]

    def reminder(self, left_out: Sequence[Message]) -> str | None:
        plan = self.read(left_out)
        return f"Your plan, unless you have updated it since:\n\n{plan}" if plan else None

    @staticmethod
    def read(messages: Sequence[Message | Mapping[str, Any]]) -> Checklist | None:
        """The latest plan in a thread's messages, which may be plain dicts. None if there is none."""
        saved = set()
        for each in reversed(messages):
            message = each if isinstance(each, Message) else Message.model_validate(each)
            if message.tool_name == update_plan.name and not message.tool_is_error:
                saved.add(message.tool_call_id)
            for call in reversed(message.tool_calls):
                if call.name == update_plan.name and call.id in saved:
                    with suppress(ValidationError):  # it is the call of another tool of that name
                        return Checklist.model_validate_json(call.arguments)
            if message.role == "assistant":  # a model may use an id again in each reply
                saved.clear()
        return None
