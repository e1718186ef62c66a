"""Makes what a tool returns storable inside its step, where a failure to store it would leave the call in doubt."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from perdure_checkpoint.codec import MAX_BYTES, MAX_DEPTH, Codec, brief, estimate_size, showable, to_plain_json
from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.system import escape_surrogates
from perdure_graph.calls import Recover
from perdure_graph.definition import is_async
from perdure_graph.runs import Outcome

from ..conversation import Image, from_parts
from .tables import TooManyCells, data_or_text, with_plain_tables

SCALARS = frozenset((str, bytes, int, float, bool, type(None)))

# This text is stored in place of a result, and a tool node recognises it on replay, so it must not be reworded.
_NOT_KEPT = "The tool ran, but its result was not kept: it passes the limit of 64 MiB."
_LONGEST_TEXT = MAX_BYTES - 64 * 1024  # which leaves room for the other fields of its message
_SHOWN_CHARS = 2000


class ToolError(PerdureError):
    """A tool's own report that a call failed. Its pictures reach the model with its text."""

    def __init__(self, content: str, images: tuple[Image, ...] = ()) -> None:
        super().__init__(content)
        self.images = images


def plain(result: Any) -> Any:
    """A result as JSON's own values. It cannot fail: the tool has had its effect, and must not seem to have failed."""
    if isinstance(result, str):
        return escape_surrogates(str.__str__(result))
    try:
        data = with_plain_tables(showable(result, "the result"))
        converted = to_plain_json(data, data_or_text)
        if data is not result and estimate_size(converted) > MAX_BYTES:
            raise TooManyCells
        Codec().encode(converted)
    except TooManyCells:
        return not_kept("")
    except Exception:  # a user's serializer, property or `__str__` may raise anything
        return escape_surrogates(brief(result, MAX_BYTES))
    return converted


def fitted_plain(result: Any) -> Any:
    """As `plain`, with a note in place of a result that is too large."""
    converted = plain(result)
    if isinstance(converted, str) and not isinstance(result, str) and estimate_size(result) > MAX_BYTES:
        return not_kept("")
    return _fitted(converted)


def for_model(result: Any) -> Any:
    """As `fitted_plain`, but a result that has pictures becomes a list of text and `Image`s, in their order."""
    if not _pictures_in(result):
        return fitted_plain(result)
    if estimate_size(result) > _LONGEST_TEXT:
        return not_kept("")
    parts = [part for item in (result if isinstance(result, list | tuple) else [result]) for part in _parts_of(item)]
    if not any(isinstance(part, Image) for part in parts):
        return fitted_plain(result)
    return parts if estimate_size(parts) <= _LONGEST_TEXT else not_kept("")


def message_fields(result: Any) -> dict[str, Any]:
    """The `content`, and any `images`, of the message that gives a result to a model."""
    result = for_model(result)  # a person's `Outcome.done` has the tool's return type
    if isinstance(result, list) and any(isinstance(part, Image) for part in result):
        return from_parts(result)
    return {"content": _fitted(_text(result))}


def pictures_of(error: Exception) -> dict[str, Any]:
    """The `images` of the message for a failed call. A recorded error lacks any that could not be stored."""
    images = vars(error).get("images") if isinstance(error, ToolError) else None
    is_whole = isinstance(images, tuple) and all(isinstance(image, Image) for image in images)
    return {"images": images} if images and is_whole else {}


def as_text(result: Any) -> str:
    """A result for a report, which only mentions its pictures."""
    fields = message_fields(result)
    return f"{fields['content']}{' (with a picture)' * len(fields.get('images', ()))}"


def _text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _parts_of(item: Any) -> Iterator[str | Image]:
    """A picture inside other data is numbered in that data's JSON, and follows it."""
    if isinstance(item, Image):
        yield Image(url=item.url)
        return
    urls = {picture.url for picture in _pictures_in(item)}
    shown: list[str] = []  # a picture that a serializer leaves out of the JSON is not shown either

    def numbered(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(numbered, data))
        if not isinstance(data, dict):
            return data
        if data.keys() <= Image.model_fields.keys() and isinstance(url := data.get("url"), str) and url in urls:
            shown.append(url)
            return f"[picture {len(shown)}]"
        return {key: numbered(part) for key, part in data.items()}

    yield _text(numbered(plain(item)) if urls else plain(item))
    yield from (Image(url=url) for url in shown)


def _pictures_in(value: Any, depth: int = 0, seen: set[int] | None = None) -> list[Image]:
    if type(value) in SCALARS or depth > MAX_DEPTH:
        return []
    if isinstance(value, Image):
        return [value]
    seen = set() if seen is None else seen
    if id(value) in seen or not (members := members_of(value)):
        return []
    seen.add(id(value))
    return [picture for _, member in members for picture in _pictures_in(member, depth + 1, seen)]


def members_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The keys and members of a container, model or dataclass. Empty for a container that holds only scalars."""
    if isinstance(value, dict):
        return () if SCALARS.issuperset(map(type, value.values())) else value.items()
    if isinstance(value, list | tuple):
        return () if SCALARS.issuperset(map(type, value)) else enumerate(value)
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        return [(name, part) for name, part in vars(value).items() if name in fields and not fields[name].exclude]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def not_kept(detail: str) -> str:
    return f"{_NOT_KEPT} {detail}".strip()


def was_not_kept(result: Any) -> bool:
    return isinstance(result, str) and result.startswith(_NOT_KEPT)


def _fitted(result: Any) -> Any:
    if isinstance(result, str) and len(result) > _LONGEST_TEXT:
        return not_kept(f"Its {len(result):,} characters begin:\n{result[:_SHOWN_CHARS]}")
    return result


def converting(call: Callable[..., Any], convert: Callable[[Any], Any], on_loop: bool) -> Callable[..., Any]:
    """`convert(call(...))`, as async as `call` is, so that plain code still gets a thread. Keywords are dropped."""

    async def later(result: Awaitable[Any]) -> Any:
        return convert(await result)

    def blocking(*args: Any, **_: Any) -> Any:
        result = call(*args)
        return later(result) if inspect.isawaitable(result) else convert(result)

    async def awaiting(*args: Any, **_: Any) -> Any:
        return await later(call(*args))

    return awaiting if on_loop else blocking


def converting_recovered(recover: Recover, keep: Callable[[Any], Any]) -> Recover:
    """`recover`, with `keep` applied to any result that it finds."""

    def convert(outcome: Any) -> Any:
        return Outcome.done(keep(outcome.value)) if isinstance(outcome, Outcome) and outcome.kind == "done" else outcome

    return functools.wraps(recover)(converting(recover, convert, is_async(recover)))
