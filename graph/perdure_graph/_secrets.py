"""Keeps what comes from `deps`, and the credentials in URLs, out of the errors and questions that are stored."""

import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from itertools import islice
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from perdure_checkpoint._codec import Json

HIDDEN = "***"

_URL = re.compile(
    r"""(?<![\w+.-])([a-z][a-z0-9+.-]{0,30}://)(?:[^\s/?#'"<>]*(@))?([^\s?#'"<>]*)(\?[^\s'"<>]+)?""", re.I
)
_PATH_WITH_QUERY = re.compile(r"""(?<![^\s'"])(/[^\s?'"<>]*\?)[^\s='"<>]+=[^\s'"<>]*""")  # as urllib3 quotes a request
_NAMES_A_CREDENTIAL = re.compile(
    r"(^|api|access|private|signing)_?keys?$|token$|secret|passw|pwd|credential|auth$|authorization|cookie|dsn", re.I
)
# Shorter text, such as "EUR", turns up by chance, and hiding it would only garble an error.
_SHORTEST_CREDENTIAL, _SHORTEST_OTHER = 6, 8
_MOST_VALUES, _LONGEST_TEXT = 5000, 10_000


class Secrets:
    """The text that a Runtime's `deps` held when it opened, and the credentials that it holds now."""

    def __init__(self, deps: Any) -> None:
        self._deps = deps
        self._at_first = {value for _, value in _contents(deps) if _is_text(value, _SHORTEST_OTHER)}

    def holds(self, value: Any) -> bool:
        """Whether a value is `deps` or a part of it."""
        if isinstance(value, str):
            return value in self._at_first or value in self._credentials()
        is_object = not isinstance(value, int | float | Enum | None) and value not in ((), b"")
        return is_object and any(part is value for _, part in _contents(self._deps))

    def scrubbed(self, data: Json, *, only_credentials: bool = False) -> Json:
        """Text, or the text anywhere in some JSON, with each secret hidden."""
        hidden = self._credentials() | (set() if only_credentials else self._at_first)
        longest_first = sorted(hidden, key=len, reverse=True)

        def scrub(item: Json) -> Json:
            if isinstance(item, dict):
                return {key: part if key in ("@", "$") else scrub(part) for key, part in item.items()}
            if isinstance(item, list):
                return list(map(scrub, item))
            if not isinstance(item, str):
                return item
            text = item if only_credentials else _without_url_secrets(item)
            for secret in longest_first:
                text = text.replace(secret, HIDDEN)
            return text

        return scrub(data)

    def _credentials(self) -> set[str]:
        found = _contents(self._deps)
        return {value for is_credential, value in found if is_credential and _is_text(value, _SHORTEST_CREDENTIAL)}


SECRETS: ContextVar[Secrets | None] = ContextVar("perdure_secrets", default=None)  # of the run that is executing


def scrubbed(data: Json) -> Json:
    """For an error's text, or its JSON, in any code that a run calls."""
    return (SECRETS.get() or Secrets(None)).scrubbed(data)


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object stores, in its `__dict__` or its slots. No property is run."""
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            with suppress(AttributeError):  # not assigned yet
                found |= {name: member.__get__(value)} if isinstance(member, MemberDescriptorType) else {}
    return {name: part for name, part in found.items() if not name.startswith("__")}


def _contents(deps: Any) -> Iterator[tuple[bool, Any]]:
    """Each value in `deps`, nearest first, with whether its name says that it is a credential."""
    pending, seen = deque([(False, deps)]), set[int]()
    while pending and len(seen) < _MOST_VALUES:
        is_credential, value = pending.popleft()
        yield is_credential, value
        if id(value) in seen or isinstance(value, str | bytes | int | float | Enum | type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        with suppress(Exception):  # another thread may be changing it
            if isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_fields"):
                pending += [(is_credential, item) for item in islice(value, _MOST_VALUES)]
                continue
            parts = value._asdict() if isinstance(value, tuple) else value  # type: ignore[attr-defined]
            named = islice((parts if isinstance(parts, Mapping) else attributes_of(parts)).items(), _MOST_VALUES)
            pending += [(bool(_NAMES_A_CREDENTIAL.search(str(name))), part) for name, part in named]


def _is_text(value: Any, shortest: int) -> bool:
    return type(value) is str and shortest <= len(value) <= _LONGEST_TEXT


def _without_url_secrets(text: str) -> str:
    def hide(url: re.Match[str]) -> str:
        scheme, at, place, query = url.groups()
        return f"{scheme}{f'{HIDDEN}@' if at else ''}{place}{f'?{HIDDEN}' if query else ''}"

    return _PATH_WITH_QUERY.sub(rf"\1{HIDDEN}", _URL.sub(hide, text)) if "/" in text else text
