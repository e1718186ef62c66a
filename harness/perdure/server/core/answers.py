"""Answers as they are sent, and as the library takes them."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import Field

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput
from perdure_graph.runs import Approve, Deny, Outcome, Question, Run

from ...display import ACTIONS, plain, reply_for
from .internals import was_answered
from .requests import Name, RequestBody


class Answer(RequestBody):
    """An ask takes `answer`; an approval, `approve` or `deny`; an unknown outcome, `done`, `failed` or `retry`."""

    action: Literal["answer", "approve", "deny", "done", "failed", "retry"] = "answer"
    value: Any = Field(default=None, description="With `answer` or `done`.")
    arguments: dict[str, Any] | None = Field(default=None, description="With `approve`: all of the arguments, edited.")
    replace: bool = Field(default=False, exclude=True, description="With `arguments`: drop those that are left out.")
    reason: str | None = Field(default=None, description="With `deny` or `failed`.")
    by: Name | None = Field(default=None, description="Who answers. Unused if the server has `authenticate`.")


class ClosedQuestion(NamedTuple):
    question: Question
    status: str
    answer: Answer | None
    at: datetime | None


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
    if answer.action == "approve" and answer.replace:
        return Approve(answer.arguments, replace=True)
    return reply_for(answer.action, getattr(answer, detail) if detail else None)


def first_answer(error: AlreadyAnswered) -> Answer | None:
    """The answer that closed a question, if one did."""
    return as_sent(error.answer, error.by) if was_answered(error) else None


def closed_questions(run: Run[Any]) -> list[ClosedQuestion]:
    """It blocks."""
    return [
        ClosedQuestion(
            each.question, each.status, as_sent(each.value, each.by) if each.status == "answered" else None, each.at
        )
        for each in run.answers
    ]


def as_sent(reply: Any, by: str | None) -> Answer:
    match reply:
        case Approve(arguments):
            return Answer(action="approve", arguments=plain(arguments), by=by)
        case Deny(reason):
            return Answer(action="deny", reason=plain(reason), by=by)
        case Outcome("failed", message):
            return Answer(action="failed", reason=plain(message), by=by)
        case Outcome(kind, value):
            return Answer(action=kind, value=plain(value), by=by)
    return Answer(value=plain(reply), by=by)
