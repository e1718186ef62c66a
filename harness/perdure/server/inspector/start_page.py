"""The inspector's page for starting a run."""

from dataclasses import replace
from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.engine import new_id

from ..core import Form, Site, SiteDep, input_schema, is_agent, is_workflow, needs
from .drafts import REFUSALS, Draft, refused
from .fields import Field, Typed
from .forms import CONTEXT, LABELS, form_for
from .rendering import BRIEF_WAIT, redirect, render

router = APIRouter()


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInput("A time is written like 2030-12-31T09:00.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _priority(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InvalidInput("A priority is a whole number.") from None


_THREAD = Field("thread", "Thread", "text", help="A thread keeps its state from one run to the next.")
_AT = Field("at", "Not before", "moment", help="In UTC.", convert=_moment)
_PRIORITY = Field("priority", "Priority", "number", help="Higher goes first.", placeholder="0", convert=_priority)


@router.get("/start")
@needs("submit")
async def start_form(site: SiteDep, request: Request, graph: str | None = None) -> Response:
    return await _start_page(site, request, graph or next(iter(site.internals.graphs()), None), Draft())


@router.post("/start")
@needs("submit")
async def start(site: SiteDep, request: Request, graph: str, form: Form) -> Response:
    if "more" in form:
        return await _start_page(site, request, graph, Draft(form))
    whole, thread = _input_form(site, graph), _THREAD.read(form, None)
    field = whole if is_workflow(site.graph(graph)) else _without_blanks(whole, form, thread)
    try:
        run = await site.submit(
            graph,
            field.read(form, {}),
            thread=thread,
            key=form.get("key") or None,  # which makes a double click start one run
            labels=LABELS.read(form, None),
            context=CONTEXT.read(form, None),
            at=(at := _AT.read(form, None)),
            priority=_PRIORITY.read(form, 0),
            wait=0 if at else BRIEF_WAIT,
        )
    except REFUSALS as error:
        draft = refused(form, error, field if thread else whole, LABELS, CONTEXT, _AT, _PRIORITY)
        return await _start_page(site, request, graph, draft)
    return redirect(request, "runs", run.id)


def _without_blanks(state: Field, form: Typed, thread: str | None) -> Field:
    """A field that is left blank must not replace what the thread has. The graph says if it is lacking."""
    needed = [inner for inner in state.fields if inner.required and inner.kind in ("group", "list") and not thread]
    return replace(state, fields=[inner for inner in state.fields if inner in needed or not inner.is_blank(form)])


async def _start_page(site: Site, request: Request, name: str | None, draft: Draft) -> Response:
    field = _input_form(site, name) if name else None
    options = [_THREAD, _AT, LABELS, *([CONTEXT, _PRIORITY] if site.may("manage") else [])]
    # After a failure of the server the run may have been queued, so a second try must have the same key.
    key = draft.typed.get("key", "") if draft.status >= 500 else new_id()
    return await render(
        request, "start.html", draft.status, name=name, field=field, options=options, key=key, draft=draft
    )


def _input_form(site: Site, name: str) -> Field:
    schema = input_schema(graph := site.graph(name))
    if is_agent(graph):
        return form_for(schema, "Message")
    field = form_for(schema, "Input", required=bool(schema.get("properties") if is_workflow(graph) else schema))
    reduced = site.internals.reducers(name)
    for inner in field.fields:  # one that has a reducer starts empty
        inner.required = inner.required and inner.key not in reduced
    return field
