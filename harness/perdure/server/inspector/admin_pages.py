"""The inspector's pages for schedules and for erasing."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ...display import json_text, plain
from ..core import Filter, Form, LabelFilter, Namespace, Site, SiteDep, needs
from .drafts import REFUSALS, Draft, refused
from .fields import Field
from .formats import pairs
from .forms import CONTEXT, LABELS
from .rendering import redirect, render

router = APIRouter()

_SHOWN = 10
_NAME = Field("name", "Name", "text", required=True, help="A schedule that has this name is replaced.")
_CRON = Field("cron", "Cron line", "text", required=True, placeholder="0 3 * * *")
_ZONE = Field("tz", "Time zone", "text", placeholder="UTC", convert=str.strip)
_INPUT = Field("input", "Input", placeholder="{}")
_FIELDS = [_NAME, _CRON, _ZONE, _INPUT, CONTEXT, LABELS]


@router.get("/schedules")
@needs("read", shared=True)
async def schedules(site: SiteDep, request: Request, edit: Filter = None) -> Response:
    typed = {}
    for each in await site.rt.schedules() if edit else ():
        if each.name == edit:
            typed = {name: getattr(each, name) for name in ("name", "graph", "cron", "tz", "overlap")}
            typed["labels"] = "\n".join(pairs(each.labels))
            typed["input"] = json_text(plain(each.input))
            typed["context"] = "" if each.context is None else json_text(plain(each.context))
    return await _schedules_page(site, request, Draft(typed))


@router.post("/schedules")
@needs("manage", shared=True)
async def schedule(site: SiteDep, request: Request, form: Form) -> Response:
    overlap: Any = form.get("overlap", "skip")
    try:
        await site.rt.schedule(
            _NAME.read(form),
            site.graph(form.get("graph", "")),
            _INPUT.read(form, {}),
            cron=_CRON.read(form),
            tz=_ZONE.read(form, "UTC"),
            overlap=overlap,
            labels=LABELS.read(form, {}),
            context=CONTEXT.read(form, None),
        )
    except REFUSALS as error:
        return await _schedules_page(site, request, refused(form, error, *_FIELDS))
    return redirect(request, "schedules")


@router.post("/unschedule")
@needs("manage", shared=True)
async def unschedule(site: SiteDep, request: Request, name: str) -> Response:
    await site.rt.unschedule(name)
    return redirect(request, "schedules")


async def _schedules_page(site: Site, request: Request, draft: Draft) -> Response:
    found = await site.rt.schedules()
    return await render(request, "schedules.html", draft.status, schedules=found, fields=_FIELDS, draft=draft)


@router.get("/erase")
@needs("manage")
async def erase_form(
    site: SiteDep, request: Request, labels: LabelFilter, namespace: Namespace, erased: int | None = None
) -> Response:
    """With labels, it shows what would go and asks for a confirmation."""
    return await _erase_page(site, request, labels, namespace, erased=erased)


@router.post("/erase")
@needs("manage")
async def erase(site: SiteDep, request: Request, labels: LabelFilter, namespace: Namespace, form: Form) -> Response:
    if form.get("confirm", "").strip().lower() != "erase":
        return await _erase_page(site, request, labels, namespace, error="Nothing was erased. Type the word to go on.")
    count = await site.erase(labels, [part for part in namespace if part] or None)
    return redirect(request, "erase", erased=str(count))


async def _erase_page(
    site: Site, request: Request, labels: dict[str, str], parts: list[str], erased: int | None = None, error: str = ""
) -> Response:
    found, more = await site.runs(None, None, None, labels, False, None, _SHOWN) if labels else ([], None)
    values = {"labels": labels, "namespace": [part for part in parts if part], "erased": erased, "error": error}
    return await render(request, "erase.html", 422 if error else 200, runs=found, more=more, **values)
