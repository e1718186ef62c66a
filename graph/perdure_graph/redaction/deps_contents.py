"""Finds the text in a Runtime's `deps`, and the forms in which an error may quote it."""

import base64
import functools
import heapq
import json
import re
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import count, islice
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from ..introspection import attributes_of

Place = tuple[Any, ...]  # the names and indexes that lead to a value

# Wider than the pattern for matching calls, since hiding too much does less harm than a leak.
_CREDENTIAL = re.compile(
    r"(^|api|access|private|signing)[_-]?keys?$|token$|secret|passw|pwd|credential|auth$|authorization|cookie|dsn", re.I
)
_CREDENTIAL_WORDS = ("key", "token", "secret", "passw", "pwd", "credential", "auth", "cookie", "dsn")
_AFTER_SCHEME = re.compile(r"(?:bearer|basic|token|bot|apikey) +(\S+)", re.I)
_LOGIN = re.compile(r"://([^\s/:@]*):([^\s/]+)@")
_SETTING = re.compile(r"(?<![\w-])([\w-]+)=([^\s&;]+)")
# Shorter text, such as "EUR", turns up by chance, and hiding it would only garble an error.
SHORTEST_CREDENTIAL, _SHORTEST_OTHER, _LONGEST_TEXT = 6, 8, 10_000
_MOST_CONTAINERS, _MOST_VALUES, _MOST_ITEMS, _MOST_NAMES = 5000, 30_000, 5000, 50_000
LARGE = min(_MOST_CONTAINERS, _MOST_ITEMS)  # once `contents` gives this many values, it may have left some out
_MAY_BE_KEY = re.compile(r"\s*[^\s\d]*\d\S*\s*")  # one word, with a digit
_SETTINGS_DEPTH = 2  # a class or module deeper than this in `deps` is taken to be a library's, and is not searched
_LONGEST_PLACE = 50  # or a long chain of objects would take quadratic time
_COLLECTIONS = (list, tuple, set, frozenset)
_LEAVES = (str, bytes, int, float, type(None), Enum, FunctionType, BuiltinFunctionType)


@functools.lru_cache(maxsize=2 * _MOST_ITEMS)
def names_a_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


def contents(deps: Any) -> Iterator[tuple[Place, bool, Any]]:
    """Each value in `deps`, with its place and whether its name says that it is a credential.

    The search is bounded. Credentials and small containers are opened first, so a large table crowds nothing out.
    """
    yield (), False, deps
    order, seen, budget = count(), set[int](), _MOST_VALUES
    pending: list[tuple[int, int, Place, bool, Any]] = [] if isinstance(deps, _LEAVES) else [(1, -1, (), False, deps)]
    while pending and budget > 0 and len(seen) < _MOST_CONTAINERS:
        priority, _, place, is_credential, value = heapq.heappop(pending)
        if id(value) in seen:
            continue
        seen.add(id(value))
        try:
            parts = _parts(value, len(place), is_credential)
        except Exception:  # another thread may be changing it
            continue
        budget -= len(parts)
        for name, is_named, part in parts:
            yield (here := (*place, name)), is_named, part
            if not isinstance(part, _LEAVES):
                size = len(part) if type(part) in (dict, list, tuple, set) else 1
                rank = priority if is_named else priority * (len(parts) + size)
                heapq.heappush(pending, (rank, next(order), here, is_named, part))


def all_keys(deps: Any) -> Iterator[tuple[Place, bool, Any]]:
    """As `contents`, with no bound, for the text that is a credential or may be a key."""
    pending: list[tuple[Place, bool, Any]] = [((), False, deps)]
    seen: dict[int, Any] = {}  # which keeps each value alive, so that its id is not used again
    while pending:
        place, is_credential, value = pending.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        try:
            parts = _parts(value, len(place), is_credential, whole=True)
        except Exception:  # another thread may be changing it
            continue
        for name, is_named, part in parts:
            if type(part) in (str, bytes):
                text = part if type(part) is str else part[:_LONGEST_TEXT].decode("latin-1")
                if may_be_credential(text, is_named) or _MAY_BE_KEY.fullmatch(text):
                    yield (*place, name), is_named, part
            elif not isinstance(part, _LEAVES):
                pending.append(((*place, name)[-_LONGEST_PLACE:], is_named, part))


def _parts(value: Any, depth: int, is_credential: bool, *, whole: bool = False) -> list[tuple[Any, bool, Any]]:
    if type(value) is not dict and isinstance(value, _COLLECTIONS) and not hasattr(value, "_fields"):
        items = list(islice(value, None if whole else _MOST_ITEMS))
        if isinstance(value, set | frozenset):  # sorted, so that each text has the same place in every process
            items.sort(key=lambda item: item if type(item) is str else "")
        parts: list[tuple[Any, bool, Any]] = [(index, is_credential, item) for index, item in enumerate(items)]
        is_login = is_credential and isinstance(value, tuple) and len(value) == 2
        return parts + (_basic_auth(*items) if is_login else [])
    if whole and isinstance(value, Mapping):
        # Any other mapping may fetch its items from elsewhere, or have no end. What it keeps is in its attributes.
        named = dict(value) if isinstance(value, dict | MappingProxyType) else attributes_of(value)
    else:
        named = value if type(value) is dict and len(value) < _MOST_ITEMS else _named_parts(value, depth)
    parts = [(name, isinstance(name, str) and names_a_credential(name), part) for name, part in named.items()]
    for name, is_named, part in parts:
        if is_named and "passw" in name.lower():
            return parts + _basic_auth(named.get("username", named.get("user", named.get("login"))), part)
    return parts


def _named_parts(value: Any, depth: int) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        named = dict(islice(value.items(), _MOST_ITEMS))
        return named | _credentials_past_limit(value) if len(named) == _MOST_ITEMS else named
    if isinstance(value, tuple):
        return dict(value._asdict())  # type: ignore[attr-defined]
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__}
    if isinstance(value, ModuleType):
        return _settings(value, value.__name__) if depth <= _SETTINGS_DEPTH else {}
    cls, own = (value, {}) if isinstance(value, type) else (type(value), attributes_of(value))
    shared = [_settings(base, base.__module__) for base in reversed(cls.__mro__)] if depth <= _SETTINGS_DEPTH else []
    return {name: part for settings in shared for name, part in settings.items()} | own


def _settings(holder: type | ModuleType, module: str) -> dict[str, Any]:
    """What a class or module holds, other than code and what it imported."""
    if module.partition(".")[0] in sys.stdlib_module_names:
        return {}
    return {
        name: part
        for name, part in vars(holder).items()
        if not name.startswith(("__", "_abc_", "model_"))
        and not isinstance(part, ModuleType)
        and (part.__module__ == module if isinstance(part, type) else not hasattr(type(part), "__get__"))
    }


def _credentials_past_limit(table: Mapping[Any, Any]) -> dict[str, Any]:
    names = [name for name in islice(table, _MOST_ITEMS, _MOST_NAMES) if type(name) is str]
    joined = " ".join(names).lower()
    words = [word for word in _CREDENTIAL_WORDS if word in joined]
    likely = (name for word in words for name in names if word in name.lower())
    return {name: table[name] for name in islice(likely, _MOST_ITEMS) if names_a_credential(name)}


def _basic_auth(user: Any, password: Any) -> list[tuple[str, bool, str]]:
    if type(user) is not str or type(password) is not str:
        return []
    return [("Basic", True, base64.b64encode(f"{user}:{password}".encode(errors="replace")).decode())]


def may_be_credential(value: Any, is_named: bool) -> bool:
    """A quick test that rules out most of the text in a large table."""
    return is_named or (type(value) is str and ("=" in value or "://" in value or bool(_AFTER_SCHEME.match(value))))


def forms(value: str | bytes, is_credential: bool, *, only_credentials: bool = False) -> Iterator[tuple[str, bool]]:
    """Each text that would give a value away, with whether it is a credential. Bytes are read as Latin-1."""
    if not SHORTEST_CREDENTIAL <= len(value) <= _LONGEST_TEXT:
        return
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    if is_credential or not only_credentials:
        shortest = SHORTEST_CREDENTIAL if is_credential else _SHORTEST_OTHER
        spellings = _spellings(text, is_credential)
        if isinstance(value, bytes):
            spellings += [repr(value)[2:-1], base64.urlsafe_b64encode(value).decode()]
        yield from ((form, is_credential) for form in spellings if len(text) >= shortest <= len(form))
    for part in _credentials_in(text):
        yield from ((form, True) for form in _spellings(part, True) if len(form) >= SHORTEST_CREDENTIAL)


def _spellings(text: str, is_credential: bool) -> list[str]:
    if text.isascii() and text.replace("-", "").replace("_", "").isalnum():
        return [text]
    bare = text.strip()
    data = bare.encode(errors="replace")
    escaped = [repr(bare)[1:-1], repr(f'"{bare}')[2:-1], json.dumps(bare)[1:-1], repr(data)[2:-1]]
    in_urls = [quote(data, safe=""), quote_plus(data)] if is_credential or " " not in bare else []
    return list(dict.fromkeys([text, bare, *escaped, data.decode("latin-1"), *in_urls]))


def _credentials_in(text: str) -> Iterator[str]:
    """The token of a header, and the password of a URL or a connection string."""
    if " " in text and (header := _AFTER_SCHEME.fullmatch(text.strip())) and not header[1].isalpha():
        yield header[1]
    if "@" in text and (login := _LOGIN.search(text)):
        user, password = login.groups()
        yield from (password, unquote(password), f"{user}:{password}")
        yield _basic_auth(unquote(user), unquote(password))[0][2]
    if "=" in text:
        yield from (value for name, value in _SETTING.findall(text) if names_a_credential(name))
