"""The inbox, and answering from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput
from perdure_checkpoint.storage import RunRow
from perdure_graph.errors import IncompatibleGraph, explain
from perdure_graph.runs import Question, QuestionKind

from ..core import (
    Answer,
    Cursor,
    Form,
    Id,
    LabelFilter,
    QuestionFilters,
    Site,
    SiteDep,
    first_answer,
    needs,
    reply_to,
    set_cookie,
)
from .formats import pairs
from .forms import MISSING, Field, form_for
from .rendering import BRIEF_WAIT, page, redirect

router = APIRouter()

_PAGE, _NAME_COOKIE, _YEAR = 20, "perdure_name", 365 * 86400


class Card(NamedTuple):
    question: Question
    field: Field
    typed: Mapping[str, str]
    root: RunRow | None = None
    error: str | None = None


def card_for(request: Request, question: Question, root: RunRow | None = None) -> Card:
    if question.kind == "approval":
        field = form_for(question.schema | {"type": "object"}, "Arguments", question.arguments or {})
    elif question.kind == "ask":
        field = form_for(question.schema, "Your answer")
    else:
        field = form_for(
            question.schema, "Its result, if it happened", required=question.schema.get("type", "null") != "null"
        )
    return Card(question, field, {"by": unquote(request.cookies.get(_NAME_COOKIE, ""))}, root)


@router.get("/inbox")
@needs("read")
async def inbox(
    site: SiteDep,
    request: Request,
    labels: LabelFilter,
    text: Annotated[str, Query(max_length=1000)] = "",
    kind: QuestionKind | Literal[""] = "",
    cursor: Cursor = None,
) -> Response:
    sought: QuestionFilters = {"text": text or None, "kind": kind or None}
    found, total = await site.questions(labels, sought, cursor, _PAGE), await site.count_questions(labels, sought)
    cards = [card_for(request, question, await site.internals.root(question.run_id)) for question in found.items]
    filters = {"text": text, "kind": kind, "label": pairs(labels)}
    return await page(request, "inbox.html", cards=cards, found=found, total=total, filters=filters, cursor=cursor)


@router.get("/questions/{question_id}")
@needs("read")
async def question(site: SiteDep, request: Request, question_id: Id) -> Response:
    return await _question_page(site, request, question_id)


@router.post("/questions/{question_id}")
@needs("answer")
async def answer(site: SiteDep, request: Request, question_id: Id, form: Form) -> Response:
    try:
        card = card_for(request, await site.rt.question(question_id))
        given = _answer_in(card, form)
        await site.answer(question_id, reply_to(card.question, given), given.by, BRIEF_WAIT)
    except (AlreadyAnswered, InvalidInput, IncompatibleGraph) as error:
        return await _question_page(site, request, question_id, form, error)
    response = redirect(request, "questions", question_id)
    set_cookie(request, response, _NAME_COOKIE, quote((given.by or "")[:100]), _YEAR)
    return response


def _answer_in(card: Card, form: Mapping[str, str]) -> Answer:
    """Each button reads only the fields that go with it."""
    action = form.get("action", "answer")
    parts: dict[str, Any] = {"action": action, "by": form.get("by", "").strip() or None}
    if action in ("deny", "failed"):
        parts["reason"] = form.get("reason", "").strip()
    elif action != "retry":
        value = card.field.read(form)
        if action != "approve":
            parts["value"] = None if value is MISSING else value
        elif value is not card.field.original:
            parts["arguments"] = value
    try:
        return Answer.model_validate(parts)
    except ValidationError as error:
        raise InvalidInput(f"The form does not fit the question. {explain(error)}.") from None


async def _question_page(
    site: Site,
    request: Request,
    question_id: str,
    typed: Mapping[str, str] | None = None,
    error: Exception | None = None,
) -> Response:
    asked, closed = await site.internals.question(question_id)
    card = card_for(request, asked, await site.internals.root(asked.run_id))
    card = card._replace(typed=typed or card.typed, error=str(error) if error else None)
    status = 200 if error is None else 422 if isinstance(error, InvalidInput) else 409
    values = {
        "closed": closed,
        "first": closed and first_answer(closed),
        "late": isinstance(error, AlreadyAnswered),
    }
    return await page(request, "question.html", status, card=card, **values)
