"""The inbox, and answering from it."""

from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput
from perdure_checkpoint.storage import RunRow
from perdure_graph.errors import explain
from perdure_graph.runs import Question, QuestionKind

from ..core import (
    Answer,
    Cursor,
    Form,
    Id,
    LabelFilter,
    QuestionFilters,
    RepeatedAnswer,
    Site,
    SiteDep,
    first_answer,
    needs,
    reply_to,
    set_cookie,
)
from .drafts import REFUSALS, Draft, refused
from .fields import Field, Typed
from .formats import pairs
from .forms import form_for
from .rendering import BRIEF_WAIT, redirect, render

router = APIRouter()

_PAGE, _NAME_COOKIE, _YEAR = 20, "perdure_name", 365 * 86400
_APPROVE_EDITED = "approve_edited"  # the only action with which the fields of an approval count


class Card(NamedTuple):
    question: Question
    field: Field
    draft: Draft
    root: RunRow | None = None

    @property
    def is_editing(self) -> bool:
        return self.draft.typed.get("action") == _APPROVE_EDITED or "more" in self.draft.typed


async def card_for(site: Site, request: Request, question: Question, root: RunRow | None = None) -> Card:
    """After a rejection, which a worker may make long after the answer came, the form has that answer in it."""
    field, typed = _field_for(question), {"by": unquote(request.cookies.get(_NAME_COOKIE, ""))}
    if not question.rejected:
        return Card(question, field, Draft(typed), root)
    if (value := await site.internals.last_entered(question)) is not None:
        typed |= field.typed_as(value) | {"action": _APPROVE_EDITED}
    draft = refused(typed, InvalidInput(question.rejected), *([] if value is None else [field]))
    return Card(question, field, draft._replace(complaint=f"The last answer was rejected. {draft.complaint}"), root)


def _field_for(question: Question) -> Field:
    if question.kind == "approval":
        return form_for(question.schema | {"type": "object"}, "Arguments", question.arguments or {})
    if question.kind == "ask":
        return form_for(question.schema, "Your answer")
    required = question.schema.get("type", "null") != "null"
    return form_for(question.schema, "Its result, if it happened", required=required)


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
    cards = [await card_for(site, request, each, await site.internals.root(each.run_id)) for each in found.items]
    filters = {"text": text, "kind": kind, "label": pairs(labels)}
    return await render(request, "inbox.html", cards=cards, found=found, total=total, filters=filters, cursor=cursor)


@router.get("/questions/{question_id}")
@needs("read")
async def question(site: SiteDep, request: Request, question_id: Id) -> Response:
    return await _question_page(site, request, question_id)


@router.post("/questions/{question_id}")
@needs("answer")
async def answer(site: SiteDep, request: Request, question_id: Id, form: Form) -> Response:
    asked, _ = await site.internals.question(question_id)
    if "more" in form:
        return await _question_page(site, request, question_id, Draft(form))
    field, action = _field_for(asked), form.get("action", "answer")
    has_value = action in ("answer", "done", _APPROVE_EDITED)
    try:
        given = _answer_in(form, action, field if has_value else None)
        with suppress(RepeatedAnswer):
            await site.answer(question_id, reply_to(asked, given), given.by, BRIEF_WAIT)
    except REFUSALS as error:
        draft = refused(form, error, *([field] if has_value else []))
        return await _question_page(site, request, question_id, draft, is_late=not _may_be_stored(error))
    response = redirect(request, "questions", question_id)
    set_cookie(request, response, _NAME_COOKIE, quote((given.by or "")[:100]), _YEAR)
    return response


def _may_be_stored(error: Exception) -> bool:
    """After these the question may be closed by this very answer, so the page must not say that it came too late."""
    return not isinstance(error, AlreadyAnswered | InvalidInput)


def _answer_in(form: Typed, action: str, field: Field | None) -> Answer:
    """Each button reads only the fields that go with it."""
    parts: dict[str, Any] = {"action": action, "by": form.get("by", "").strip() or None}
    if action in ("deny", "failed"):
        parts["reason"] = form.get("reason", "").strip()
    elif field and action == _APPROVE_EDITED:
        parts |= {"action": "approve", "arguments": None if field.is_untouched(form) else field.read(form)}
        parts["replace"] = True  # the form shows every argument, so one that it lacks was cleared on purpose
    elif field:
        parts["value"] = field.read(form, None)
    try:
        return Answer.model_validate(parts)
    except ValidationError as error:
        raise InvalidInput(f"The form does not fit the question. {explain(error)}.") from None


async def _question_page(
    site: Site, request: Request, question_id: str, draft: Draft | None = None, *, is_late: bool = False
) -> Response:
    asked, closed = await site.internals.question(question_id)
    root = await site.internals.root(asked.run_id)
    card = Card(asked, _field_for(asked), draft, root) if draft else await card_for(site, request, asked, root)
    status = 409 if closed and is_late else draft.status if draft else 200
    first = closed and first_answer(closed)
    return await render(request, "question.html", status, card=card, closed=closed, first=first, late=is_late)
