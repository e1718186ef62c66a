"""Finds the names that say whose job a run of an agent is, in its context and in its labels.

*Labels* are whatever else a framework lets the caller give a run: metadata, settings, or the id of a conversation.
"""

import functools
import linecache
import re
import time
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from ..agents import CallingNode
from .changes import Branch, ContextChanges
from .reach import reach_of
from .timestamps import has_date, without_readings

_MOST_NAMES = 50
ID = re.compile(r"(id|pk|number|no|order|ticket|invoice|account|customer|user)s?(\[\d+])?$", re.IGNORECASE)
_STATE = re.compile(r"status|state|stage|phase|error|token", re.IGNORECASE)
_OF_ONE_TRY = re.compile(r"(request|run|session|trace|correlation|span)_?id$|idempotency|nonce", re.IGNORECASE)
_OF_AN_OWNER = re.compile(r"user|customer|account|tenant|order|ticket|invoice", re.IGNORECASE)
_OF_A_DEPLOY = re.compile(
    r"[._](version|revision|release|commit|sha|host|hostname|pid|worker|pod|env|environment|model|attempt|retry)"
    r"(_?(id|name|no|number))?$",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"[0-9a-f]{8}[0-9a-f-]*")
_DRAWS = "uuid[1467]|token_hex|urandom|getrandbits|gen_group_id"


class Labels(NamedTuple):
    picture: Any  # of them all
    names: dict[str, str]  # by their places
    lasting: dict[str, str]  # those that a replay, or a retry, has too

    @classmethod
    def of(cls, node: CallingNode, given: Mapping[str, Any]) -> "Labels":
        """A name that has a random part is there twice, with and without that part."""
        shared: list[int] = []

        def own(value: Any) -> Any:
            """An object that was there before the node began holds what every job has done to it."""
            if isinstance(value, str | int | float | UUID | None) or not node.is_long_lived(value):
                return value
            shared.append(id(value))
            return None

        kept = {
            key: {name: own(part) for name, part in each.items()} if isinstance(each, Mapping) else each
            for key, each in given.items()
            if each
        }
        picture = ContextChanges(kept, node.ctx.deps).picture()
        names, lasting = {}, {}
        found = (each for key, member in picture.members.items() for each in _names_in(member, key))
        for path, name in islice((each for each in found if not _OF_A_DEPLOY.search(each[0])), _MOST_NAMES):
            names[path] = name
            if (steady := _RANDOM.sub("@", _undated(name, node.began))) != name:
                names[f"{path} "] = lasting[f"{path} "] = steady
                if not _is_lasting(node, path, name):
                    continue
            lasting[path] = name
        return cls([picture, shared], names, lasting)


def names_in_context(picture: Any) -> dict[str, str]:
    """Each text and id in a context, by its place. Amounts and states may rightly differ on a replay."""
    found = dict(islice((each for each in _names_in(picture, "") if not has_date(each[1])), _MOST_NAMES))
    lasting = {path: name for path, name in found.items() if not (_OF_ONE_TRY.search(path) and _RANDOM.search(name))}
    return lasting or found


def _undated(name: str, since: float) -> str:
    words = name.split("_")  # so that the timestamp in "chat_1800000000" is found
    name = "_".join(without_readings(word, since, time.time()) for word in words)
    return re.sub(r"\d{4}-\d\d-\d\d|\d\d:\d\d[\d:.]*", "@", name)


def _is_lasting(node: CallingNode, path: str, name: str) -> bool:
    """A random id may be a stored thread's, or new on each try. Only the node's code shows which."""
    if _undated(name, node.began) != name:
        return False
    if _OF_ONE_TRY.search(path) and not path.endswith("session_id"):  # a framework's session is a conversation
        return False
    if _OF_AN_OWNER.search(path):
        return True
    if "draws ids" not in node.memory:
        node.memory["draws ids"] = _draws_ids(node.function)
    return not node.memory["draws ids"]


def _draws_ids(fn: Any) -> bool:
    """Whether a function makes random ids, itself, through a helper, or at the top of its module."""
    reach = reach_of(fn)
    return any(re.fullmatch(_DRAWS, name) for name in reach.names) or any(map(_draws_on_import, reach.files))


@functools.lru_cache(64)
def _draws_on_import(file: str) -> bool:
    return any(re.match(rf"\w+(:[^=]+)? *=.*\b({_DRAWS})\(", line) for line in linecache.getlines(file))


def _names_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and "$" in value:  # as the codec marks a type that JSON lacks
        yield from _names_in(value.get("v"), path) if value["$"] in ("uuid", "path", "tuple") else ()
    elif isinstance(value, Branch | dict):
        members = value.members if isinstance(value, Branch) else value["v"] if "@" in value else value
        for key, member in members.items() if isinstance(members, dict) else ():
            yield from () if _STATE.search(str(key)) else _names_in(member, f"{path}.{key}")
    elif isinstance(value, list):
        for index, member in enumerate(value):
            yield from _names_in(member, f"{path}[{index}]")
    elif type(value) is int and (not path or ID.search(path)):
        yield path, str(value)
    elif type(value) is str and value:
        yield path, value
