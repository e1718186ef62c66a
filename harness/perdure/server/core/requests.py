"""Reads what was sent, within limits: the types of parameters, bodies, JSON and forms."""

import codecs
import math
from collections.abc import Iterable
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Path, Query, Request
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import checked_labels
from perdure_graph.errors import MAX_NAME

from .problems import Problem

MAX_BODY = 1024 * 1024
MAX_NESTING = 64
_MAX_FIELDS = 2000

NO_NUL = r"^[^\x00]*$"
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME, pattern=NO_NUL)]
Cursor = Annotated[str | None, Query(pattern=NO_NUL, description="The `next` of the page before.")]
Filter = Annotated[str | None, Query(pattern=NO_NUL)]
Id = Annotated[str, Path(pattern=NO_NUL)]
Ordinal = Annotated[int, Path(ge=1, le=2**53)]
Namespace = Annotated[list[str], Query(default_factory=list, description="Repeat it for each part.")]
Labels = Annotated[dict[str, str] | None, Field(description="Whom the thread is for. They never change.")]


class RequestBody(BaseModel):
    """A request's body."""

    model_config = ConfigDict(extra="forbid", strict=True)


async def read_body(request: Request, limit: int) -> bytes:
    """The declared length only saves time. A chunked body has none, so it is the bytes that are counted."""
    too_large = Problem("too_large", f"The request's body is larger than {limit:,} bytes.")
    declared = request.headers.get("content-length", "")
    if declared.isascii() and declared.isdigit() and (len(declared) > 18 or int(declared) > limit):
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        if len(body) + len(chunk) > limit:
            raise too_large
        body += chunk
    return bytes(body).removeprefix(codecs.BOM_UTF8)


def parse_json(text: str | bytes, what: str) -> Any:
    too_deep = InvalidInput(f"{what} is nested more than {MAX_NESTING} deep. Flatten it.")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidInput(f"{what} is not valid JSON: {error}.") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if any(type(item) is float and math.isinf(item) for item in level):
            raise InvalidInput(f"{what} has a number that is too large. Send it as text.")
        if not (containers := [item for item in level if type(item) in (list, dict)]):
            return value
        level = [inner for item in containers for inner in (item.values() if type(item) is dict else item)]
    raise too_deep


def parse_labels(pairs: Iterable[str]) -> dict[str, str]:
    """Blank ones are left out, since a form sends its empty fields too."""
    labels: dict[str, str] = {}
    for pair in filter(None, pairs):
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"A label is written as name=value, like tenant=acme, not {pair!r:.60}.")
        if labels.setdefault(name, value) != value:
            raise InvalidInput(f"The label {name!r:.80} is given two values, and a thread has only one. Drop one.")
    return checked_labels(labels)


async def _label_filter(
    label: Annotated[list[str], Query(default_factory=list, description="As name=value. Repeat it for more.")],
) -> dict[str, str]:
    return parse_labels(label)


LabelFilter = Annotated[dict[str, str], Depends(_label_filter)]


async def _form(request: Request) -> dict[str, str]:
    try:
        fields = parse_qsl((await request.body()).decode(), keep_blank_values=True, max_num_fields=_MAX_FIELDS)
    except ValueError as error:
        raise InvalidInput(f"The form could not be read: {error}.") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}


Form = Annotated[dict[str, str], Depends(_form)]
