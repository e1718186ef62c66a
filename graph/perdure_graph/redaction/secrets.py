"""Keeps what comes from `deps`, and credentials wherever they come from, out of the errors and questions on disk."""

import hashlib
import re
import traceback
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure_checkpoint.codec import Json, to_plain_json

from .deps_contents import (
    LARGE,
    SHORTEST_CREDENTIAL,
    Place,
    all_keys,
    contents,
    forms,
    may_be_credential,
    names_a_credential,
)

if TYPE_CHECKING:
    from ..progress import Task

HIDDEN = "***"

_URL = re.compile(
    r"""(?<![\w+.-])[a-z][a-z0-9+.-]{0,30}://(?:(?P<login>[^\s/?#'"<>]*)@)?[^\s?#'"<>]*(?:\?(?P<query>[^\s'"<>]+))?""",
    re.I,
)
_PATH_WITH_QUERY = re.compile(r"""(?<![^\s'"])/[^\s?'"<>]*\?(?P<query>[^\s='"<>]+=[^\s'"<>]*)""")  # as in urllib3
_PARAMETER = re.compile(r"(?:([^&=]*)=)?([^&]*)")
_KNOWN_KEY_FORMATS = re.compile(
    r"\b(?:Bearer|Basic) +((?=[A-Za-z._~-]*[\d=])[\w.~+/=-]{16,})"
    r"|\b((?:[sr]k_(?:live|test)_|sk-|gh[pousr]_|github_pat_|xox[abp]-)(?=[A-Za-z_-]*\d)[\w-]{20,}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+)"
)
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Z])(?=.*[a-z])[\w.~+/=-]{20,}|[0-9a-f]{32,}")
_ERROR_CODE = re.compile(r"[a-z]+(_[a-z]+)+|[A-Z]+(_[A-Z]+)+")
_ELLIPSIS = re.compile(r"(?<=\S)\.\.\.")  # where pydantic and `reprlib` leave out the middle of a value
_MOST_REMEMBERED = 1000

Span = tuple[int, int]


class Source(NamedTuple):
    """Where a text was found. A credential that is not in `deps` now has no place."""

    place: Place | None
    is_credential: bool


class Secrets:
    """The text that a Runtime's `deps` held when it opened, and the credentials that it has held since."""

    def __init__(self, deps: Any) -> None:
        self._deps = deps
        initial = list(contents(deps))
        self._initial_values = [found for found in initial if type(found[2]) in (str, bytes)]
        self._initial_objects = {id(part): part for _, _, part in initial if _is_object(part)}
        self._seen_credentials: deque[str] = deque(maxlen=_MOST_REMEMBERED)
        self._references: deque[tuple[str, str]] = deque(maxlen=_MOST_REMEMBERED)

    def holds(self, value: Any) -> bool:
        """Whether an object is `deps` or a part of it. Text is compared by content instead, in `scrubbed`."""
        return _is_object(value) and any(part is value for _, _, part in contents(self._deps))

    def has_always_held(self, value: Any) -> bool:
        """As `holds`, for what was in `deps` from the start. This takes no search."""
        return id(value) in self._initial_objects

    def scrubbed(self, data: Json, task: "Task | None" = None, *, only_credentials: bool = False) -> Json:
        """Text, or the text anywhere in some JSON, with each secret hidden.

        What `task` has stored anyway is shown, unless it is a credential.
        """
        if only_credentials:
            credentials = [*_sources(found := list(contents(self._deps)), only_credentials=True)]
            credentials += self._all_credentials if len(found) >= LARGE else ()
            return _with_text(data, lambda text: _hide(text, _occurrences(text, credentials)), keys_from=None)
        # The keys of the two outer levels are those of a record, and the names of arguments.
        return _with_text(data, self.search(texts_in(data), task).hidden, keys_from=2)

    def search(self, texts: Iterable[str], task: "Task | None") -> "Search":
        known = self._known(found := list(contents(self._deps)))
        if len(found) >= LARGE:
            known = self._all_keys | known
        return Search(known, "\n".join(texts), task)

    def notice(self, error: BaseException) -> None:
        """Remember the credentials in the local variables of the code that raised, as `deps` may have newer ones."""
        errors = [error]
        for each in islice(errors, 10):
            errors += filter(None, [each.__cause__ or each.__context__])
            for frame, _ in list(traceback.walk_tb(each.__traceback__))[-50:]:
                variables = dict(frame.f_locals)
                headers = variables.get("headers")
                for name, value in (variables | (headers if type(headers) is dict else {})).items():
                    # A variable called `key` is nearly always that of a dict, or an idempotency key.
                    if type(value) in (str, bytes) and name != "key" and names_a_credential(str(name)):
                        self._remember(form for form, _ in forms(value, True))

    def reference(self, text: str, source: Source | None) -> str:
        """A name to store in place of a secret. The secret cannot be recovered from it."""
        name = uuid.uuid4().hex if source is None or source.place is None else _reference(text, source.place)
        self._references.append((name, text))
        return name

    def resolver(self) -> Callable[[str], str | None]:
        """Finds the text that a reference stands for, if this process hid it or `deps` has it in the same place."""
        recent = dict(self._references.copy())

        @cache
        def in_deps() -> dict[str, str]:
            known = _references(self._known(found := list(contents(self._deps))))
            return self._all_references | known if len(found) >= LARGE else known

        return lambda name: recent.get(name) or in_deps().get(name)

    @cached_property
    def _initial_sources(self) -> dict[str, Source]:
        return _sources(self._initial_values)

    @cached_property
    def _all_keys(self) -> dict[str, Source]:
        """Those of a large `deps`, which is read in full only once, and only when there is something to hide."""
        return _sources(all_keys(self._deps))

    @cached_property
    def _all_credentials(self) -> list[str]:
        return [text for text, source in self._all_keys.items() if source.is_credential]

    @cached_property
    def _all_references(self) -> dict[str, str]:
        return _references(self._all_keys)

    def _known(self, found: list[tuple[Place, bool, Any]]) -> dict[str, Source]:
        now = _sources(
            (place, is_credential, value)
            for place, is_credential, value in found
            if may_be_credential(value, is_credential) or (type(value) is str and _LOOKS_RANDOM.fullmatch(value[:200]))
        )
        self._remember(text for text, source in now.items() if source.is_credential)
        known = dict(self._initial_sources)
        for text, source in (dict.fromkeys(self._seen_credentials.copy(), Source(None, True)) | now).items():
            first = known.get(text, source)
            known[text] = Source(source.place if first.place is None else first.place, first[1] or source[1])
        return known

    def _remember(self, credentials: Iterable[str]) -> None:
        self._seen_credentials += set(credentials).difference(self._seen_credentials.copy())


class Search:
    """The secrets in the texts of one error or question."""

    def __init__(self, known: dict[str, Source], whole: str, task: "Task | None") -> None:
        self._task = task
        near_ellipses = " ".join(
            whole[max(0, ellipsis.start() - 100) : ellipsis.end() + 100]
            for ellipsis in islice(_ELLIPSIS.finditer(whole), 50)
        )
        self.sources = {text: at for text, at in known.items() if text in whole and self._is_secret(text, at)}
        self._shortened = [
            text
            for text, source in (known.items() if near_ellipses else ())
            if (text[:4] in near_ellipses or text[-4:] in near_ellipses)
            and " " not in text
            and self._is_secret(text, source)
        ]

    def hidden(self, text: str) -> str:
        return _hide(text, self._spans(text, self.sources, self._whole_query))

    def without_credentials(self, text: str) -> str:
        """Hide only credentials. Error codes stay, even under a name like "password_errors", as nodes test them."""
        credentials = [
            each
            for each, at in self.sources.items()
            if (at.is_credential and not _ERROR_CODE.fullmatch(each)) or _LOOKS_RANDOM.fullmatch(each)
        ]
        return _hide(text, self._spans(text, credentials, self._whole_query))

    def pieces(self, text: str) -> list[str]:
        """A text in pieces, of which every second is a secret. As much of a URL's query is kept as is safe."""
        return _split(text, self._spans(text, self.sources, self._values_of_query))

    def _spans(self, text: str, secrets: Iterable[str], of_query: Callable[[str], Iterable[Span]]) -> Iterator[Span]:
        yield from _occurrences(text, secrets)
        yield from (key.span(key.lastindex or 0) for key in _KNOWN_KEY_FORMATS.finditer(text))
        for ellipsis in islice(_ELLIPSIS.finditer(text), 50) if self._shortened else ():
            yield from _ends_around(text, ellipsis.start(), ellipsis.end(), self._shortened)
        for url in (*_URL.finditer(text), *_PATH_WITH_QUERY.finditer(text)) if "/" in text else ():
            if url.groupdict().get("login"):
                yield url.span("login")
            if url["query"] and url["query"] != HIDDEN:
                yield from ((url.start("query") + a, url.start("query") + b) for a, b in of_query(url["query"]))

    def _whole_query(self, query: str) -> list[Span]:
        names = (name for name, _ in _PARAMETER.findall(query))
        return [] if query in self._stored and not any(map(names_a_credential, names)) else [(0, len(query))]

    def _values_of_query(self, query: str) -> Iterator[Span]:
        for parameter in _PARAMETER.finditer(query):
            name, value = parameter.groups("")
            if value and (
                names_a_credential(name) or (len(value) >= SHORTEST_CREDENTIAL and value not in self._stored)
            ):
                yield parameter.span(2)

    def _is_secret(self, text: str, source: Source) -> bool:
        return source.is_credential or text not in self._stored

    @cached_property
    def _stored(self) -> str:
        """The text of the task's state and argument, and of the results and answers that it has recorded."""
        if (task := self._task) is None:
            return ""
        stored = [task.arg, *([call.result, call.answer] for call in list(task.calls.values()))]
        with suppress(ValueError):
            stored.append(to_plain_json(task.activation.view.values))
        return "\n".join(texts_in(stored))


SECRETS: ContextVar[Secrets | None] = ContextVar("perdure_secrets", default=None)  # of the run that is executing


def current_secrets() -> Secrets:
    return SECRETS.get() or Secrets(None)


def scrubbed(data: Json, task: "Task | None" = None) -> Json:
    """For an error's text, or its JSON, in any code that a run calls."""
    return current_secrets().scrubbed(data, task)


def texts_in(data: Json) -> Iterator[str]:
    pending = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += (*item, *item.values())
        elif isinstance(item, list | tuple):
            pending += item


def _with_text(data: Json, change: Callable[[str], str], keys_from: int | None) -> Json:
    def changed(item: Json, depth: int) -> Json:
        if isinstance(item, dict):
            rename = change if keys_from is not None and depth >= keys_from else str
            return {rename(key): part if key in ("@", "$") else changed(part, depth + 1) for key, part in item.items()}
        if isinstance(item, list):
            return [changed(part, depth + 1) for part in item]
        return change(item[:]) if isinstance(item, str) else item  # the slice of a subclass is a plain str

    return changed(data, 0)


def _sources(found: Iterable[tuple[Place, bool, Any]], *, only_credentials: bool = False) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for place, is_named, value in found:
        if type(value) in (str, bytes) and (not only_credentials or may_be_credential(value, is_named)):
            for number, (text, is_credential) in enumerate(forms(value, is_named, only_credentials=only_credentials)):
                if text not in sources or is_credential > sources[text].is_credential:
                    sources[text] = Source((*place, number), is_credential)
    return sources


def _references(sources: dict[str, Source]) -> dict[str, str]:
    return {_reference(text, place): text for text, (place, _) in sources.items() if place is not None}


def _reference(text: str, place: Place) -> str:
    """24 bits for the place, whose names may be private too, and 12 bits to notice that its text has changed.

    One guess in 4,096 passes that check, so it cannot confirm a guess.
    """
    where = ascii([name if isinstance(name, str | int | Enum | uuid.UUID) else None for name in place])
    return f"{_digest(where)[:6]}-{_digest(where + ascii(text))[:3]}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _is_object(value: Any) -> bool:
    is_empty = type(value) in (tuple, bytes) and not value  # of which there is only one
    return not (is_empty or issubclass(type(value), str | int | float | Enum | None))


def _occurrences(text: str, secrets: Iterable[str]) -> Iterator[Span]:
    for secret in secrets:
        end = 0
        while (start := text.find(secret, end)) >= 0:
            yield start, (end := start + len(secret))


def _ends_around(text: str, start: int, end: int, secrets: list[str]) -> Iterator[Span]:
    """The spans of a shortened secret: its beginning just before a `...`, and its end just after."""
    before, after = text[max(0, start - 100) : start], text[end : end + 100]
    for secret in secrets:
        if (at := before.rfind(secret[:4])) >= 0 and secret.startswith(before[at:]):
            yield start - len(before) + at, start
        if (at := after.find(secret[-4:])) >= 0 and secret.endswith(after[: at + 4]):
            yield end, end + at + 4


def _split(text: str, spans: Iterable[Span]) -> list[str]:
    edges = [0]
    for start, end in sorted(spans):
        if start < edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += (start, end)
    return [text[start:end] for start, end in zip(edges, [*edges[1:], len(text)], strict=True)]


def _hide(text: str, spans: Iterable[Span]) -> str:
    return HIDDEN.join(_split(text, spans)[::2])
