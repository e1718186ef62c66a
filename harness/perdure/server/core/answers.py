"""Answers as they are sent, and as the library takes them."""

from typing import Any, Literal

from pydantic import Field

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput
from perdure_graph.runs import Approve, Deny, Outcome, Question

from ...display import ACTIONS, plain, reply_for
from .internals import was_answered
from .requests import Name, RequestBody


class Answer(RequestBody):
    """An ask takes `answer`; an approval, `approve` or `deny`; an unknown outcome, `done`, `failed` or `retry`."""

    action: Literal["answer", "approve", "deny", "done", "failed", "retry"] = "answer"
    value: Any = Field(default=None, description="With `answer` or `done`.")
    arguments: dict[str, Any] | None = Field(default=None, description="With `approve`: all of the arguments, edited.")
    reason: str | None = Field(default=None, description="With `deny` or `failed`.")
    by: Name | None = Field(default=None, description="Who answers. Unused if the server has `authenticate`.")


def reply_to(question: Question, answer: Answer) -> Any:
    actions = ACTIONS[question.kind]
    if answer.action not in actions:
        if question.kind == "ask":
            raise InvalidInput(f'Question {question.id} asks for a value, so send {{"value": ...}} and no action.')
        choices = " or ".join(map(repr, actions))
        raise InvalidInput(f"Question {question.id} is an {question.kind}, so its action is {choices}.")
    detail = actions[answer.action]
    # Dropping a field in silence could approve a call other than the one that was meant.
    for name in ("value", "arguments", "reason"):
        if getattr(answer, name) is not None and name != detail:
            raise InvalidInput(f"`{name}` does not go with the action {answer.action!r}. Nothing was stored.")
    if answer.action == "answer" and "value" not in answer.model_fields_set:
        raise InvalidInput(f"Question {question.id} needs a `value`.")
    return reply_for(answer.action, getattr(answer, detail) if detail else None)


def first_answer(error: AlreadyAnswered) -> Answer | None:
    """The answer that closed a question, if one did."""
    if not was_answered(error):
        return None
    match error.answer:
        case Approve(arguments):
            return Answer(action="approve", arguments=plain(arguments), by=error.by)
        case Deny(reason):
            return Answer(action="deny", reason=plain(reason), by=error.by)
        case Outcome("failed", message):
            return Answer(action="failed", reason=plain(message), by=error.by)
        case Outcome(kind, value):
            return Answer(action=kind, value=plain(value), by=error.by)
    return Answer(value=plain(error.answer), by=error.by)
