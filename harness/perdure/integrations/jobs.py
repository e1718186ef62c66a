"""Finds the names that say whose job a run of an agent is, in its context and in its ids.

*Ids* are whatever else a framework lets the caller give a run: metadata, settings, or the id of a conversation.
Every text and whole number in them is a *name*, unless its field says that it is something else.
"""

import re
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self
from uuid import UUID

from ..agents import CallingNode
from .objects import Branch, picture_of
from .timestamps import without_readings

_MOST_NAMES = 100
ID = re.compile(r"(id|pk|number|no|order|ticket|invoice|account|customer|user)s?(\[\d+])?$", re.IGNORECASE)
_RANDOM = re.compile(r"[0-9a-f]{8}[0-9a-f-]*")

# Each of these matches a whole field, as `_spelled` writes it.
_OF_A_TRACE = re.compile(r"(.+_)?(trace|span|correlation)_?id|traceparent")
_OF_A_REQUEST = re.compile(r"(x_|http_|parent_)?(request|run)_?id")  # and not `refund_request_id`, which is a job
_OF_A_DEPLOY = re.compile(r"(.+_)?(version|revision|release|commit|sha|hostname|pod|env|environment|model)(_name)?")
_STATE = re.compile(r"(.+_)?(status|state|stage|phase|errors?|now|today|deadline|at)|current_(date|time)|token")
_QUANTITY = re.compile(
    r"(.+_)?(amount|balance|total|price|cost|budget|limit|cent|credit|point|score|quantity|qty|count|counter|attempt"
    r"|retry|retries|tries|remaining|left|used|spent|tokens|calls|turns|steps|timeout|second|ms)s?"
    r"|(max|min|total|remaining)_(?!(.+_)?id$).+|(num|n)_.+s|(attempt|retry)_(no|number)|(amount|balance)_(due|paid)"
)


class Names(NamedTuple):
    """By its place, each name. It is there again under the place and a space, with a mark for what is new on a try."""

    every: dict[str, str]
    lasting: dict[str, str]  # the one of each two that a replay has too

    @classmethod
    def of(cls, found: Mapping[str, str], rest: str, since: float, fresh: Collection[str] = ()) -> Self:
        """If there are very many, one name at the place `rest` stands for the last of them."""
        names = list(found.items())
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES:] = [(rest, " ".join(name for _, name in names[_MOST_NAMES:]))]
        every, lasting = dict[str, str](), dict[str, str]()
        for path, name in names:
            steady = "@" if path in fresh else timeless(name, since)
            every |= {path: name, f"{path} ": steady}
            lasting[path if steady == name else f"{path} "] = steady
        return cls(every, lasting)


class Ids(NamedTuple):
    picture: Any  # of them all, less the ids of a try
    shared: list[int]  # stands for those that are left out because they are long-lived
    names: dict[str, str]  # by their places
    fresh: Collection[str]  # the places of those that this try has surely drawn at random

    @classmethod
    def of(cls, node: CallingNode, given: Mapping[str, Any], fresh: Collection[str]) -> Self:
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
        picture = _without_try_ids(picture_of(node, kept))
        names = {path[1:]: name for path, name in names_in(picture).items() if not _OF_A_DEPLOY.fullmatch(_field(path))}
        drawn: set[str] = node.memory.setdefault("fresh ids", set())  # a later turn of a chat may have them too
        drawn.update(names[path] for path in fresh if path in names)
        return cls(picture, shared, names, {path for path, name in names.items() if name in drawn})

    def values(self) -> dict[str, Any]:
        """By their places, those that a replay should have too."""
        found = ((path[1:], value) for path, value in lasting_values(self.picture).items())
        return {
            path: each for path, each in found if path not in self.fresh and not _OF_A_DEPLOY.fullmatch(_field(path))
        }

    def may_be(self, earlier: Self, since: float) -> bool:
        """Whether they differ only in what a retry may have drawn anew, whether or not that can be proved."""

        def steady(path: str, name: str) -> str:
            return "@" if path in self.fresh else _RANDOM.sub("@", timeless(name, since))

        both = self.names.keys() & earlier.names.keys()
        return all(steady(path, self.names[path]) == steady(path, earlier.names[path]) for path in both)

    def were_drawn_again(self, earlier: Self) -> bool:
        return any(self.names.get(path) != earlier.names.get(path) for path in self.fresh if path in earlier.fresh)


def job_in(picture: Any) -> Any:
    """A picture of a context, less the ids of a try. A request's id stays if nothing else could name the job."""
    rest = _without_try_ids(picture)
    return rest if names_in(rest) else _without_try_ids(picture, of_requests=False)


def lasting_values(picture: Any) -> dict[str, Any]:
    """By its place, each value but the ids of a try and a token, which may have been renewed."""
    return {place: value for place, value in values_in(_without_try_ids(picture)) if _field(place) != "token"}


def names_in(picture: Any, path: str = "") -> dict[str, str]:
    """By its place, each name in a picture. Flags, amounts and states are left to `snapshots`."""
    return {place: str(value) for place, value in values_in(picture, path) if is_a_name(place, value)}


def values_in(picture: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value, with its place."""
    if isinstance(picture, dict) and ("$" in picture or "@" in picture):  # as the codec marks a type that JSON lacks
        inner = picture.get("v")
        is_fraction = picture.get("$") == "decimal" and "." in str(inner)
        yield from [(path, float(str(inner)))] if is_fraction else values_in(inner, path)
    elif isinstance(picture, Branch | dict):
        for key, member in (picture.members if isinstance(picture, Branch) else picture).items():
            yield from values_in(member, f"{path}.{key}")
    elif isinstance(picture, list):
        for index, member in enumerate(picture):
            yield from values_in(member, f"{path}[{index}]")
    elif picture is not ... and picture is not None:
        yield path, picture


def is_a_name(place: str, value: Any) -> bool:
    if isinstance(value, bool) or value == "" or (isinstance(value, float) and not value.is_integer()):
        return False
    field = _field(place)
    is_a_number = not isinstance(value, str) or re.fullmatch(r"-?[\d.]+", value)
    return not (_STATE.fullmatch(field) or (is_a_number and _QUANTITY.fullmatch(field)))


def _without_try_ids(picture: Any, *, of_requests: bool = True) -> Any:
    def is_of_a_try(field: str, value: Any) -> bool:
        if of_requests and _OF_A_REQUEST.fullmatch(field):  # request 17 is a job
            return any(isinstance(each, str) and _RANDOM.search(each) for _, each in values_in(value))
        return bool(_OF_A_TRACE.fullmatch(field))

    if not isinstance(picture, Branch):
        return picture
    kept = ((key, each) for key, each in picture.members.items() if not is_of_a_try(_spelled(str(key)), each))
    return Branch(picture.kind, {key: _without_try_ids(each, of_requests=of_requests) for key, each in kept})


def _field(path: str) -> str:
    return _spelled(path.rpartition(".")[2].partition("[")[0])


def _spelled(field: str) -> str:
    """`traceId` and `Trace-ID` as `trace_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", field).lower().strip("_")


def timeless(name: str, since: float) -> str:
    words = name.split("_")  # so that the timestamp in "chat_1800000000" is found
    return "_".join(without_readings(word, since, time.time()) for word in words)
