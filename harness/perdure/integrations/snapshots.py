"""Records the values in a run's context, ids and closures, so that a later try can tell a person which have changed."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from perdure_checkpoint.codec import Json
from perdure_checkpoint.system import escape_surrogates

from ..agents import CallingNode
from .differences import MOST_SHOWN, shown_name
from .jobs import ID, Ids, is_a_name, lasting_values, timeless
from .naming import digest_of
from .objects import is_within, picture_of
from .origins import Origin

_MOST_VALUES = 300
_REST = "the other values"


class Snapshot:
    """Single values by their places. Only ids, amounts and flags are stored as text, since the rest may be private."""

    def __init__(self, node: CallingNode, values: Mapping[str, Any]) -> None:
        items = list(values.items())
        if len(items) > _MOST_VALUES:
            items[_MOST_VALUES:] = [(_REST, digest_of(items[_MOST_VALUES:]))]
        self._node, self._values = node, dict(items)

    @property
    def places(self) -> Collection[str]:
        return self._values.keys()

    def to_store(self) -> dict[str, list[str]]:
        return {digest_of(place): self._stored(place, value) for place, value in self._values.items()}

    def changed(self, stored: Json, by_tools: Collection[str]) -> list[str]:
        """The places that differ, less those that tools have changed. Two readings of the clock are alike."""
        pairs = (
            (place, stored.get(digest_of(place)), self._stored(place, each)) for place, each in self._values.items()
        )
        differing = (place for place, then, now in pairs if not then or (then[0] != now[0] and then[1] != now[1]))
        return [place for place in differing if not is_within(place, by_tools)]

    def gone(self, stored: Json) -> set[str]:
        """The digests of the places that no longer have a value."""
        return set(stored) - set(map(digest_of, self._values))

    def described(self, places: Iterable[str], stored: Json) -> str:
        def clause(place: str) -> str:
            then = stored.get(digest_of(place))
            was = "had no value" if not then else f"was {then[2]}" if then[2:] else "had another value"
            return f"{name_of_place(place)} is {shown_name(self._node, place, str(self._values[place]))}, and {was}"

        clauses = list(map(clause, places))
        more = [f"{len(clauses) - MOST_SHOWN} more values differ"] * (len(clauses) > MOST_SHOWN)
        return escape_surrogates("; ".join(clauses[:MOST_SHOWN] + more))

    def _stored(self, place: str, value: Any) -> list[str]:
        digests = [digest_of(text := str(value)), digest_of(timeless(text, self._node.began))]
        is_shown = ID.search(place) or not (isinstance(value, str) or is_a_name(place, value))
        return [*digests, escape_surrogates(shown_name(self._node, place, text))] if is_shown else digests


def name_of_place(place: str) -> str:
    return place if place[:1] not in ".[" else f"context{place}"


def of_a_call(node: CallingNode, context: Any, ids: Ids, variables: Mapping[str, Any]) -> Snapshot:
    """All that a tool could read beside its arguments."""
    in_context = lasting_values(picture_of(node, context, whole=True))
    return Snapshot(node, in_context | ids.values() | _in_variables(node, variables, whole=True))


def of_a_job(
    node: CallingNode, origin: Origin, context: Any, variables: Mapping[str, Any]
) -> tuple[Snapshot, set[str]]:
    """What a run was given and is not known by, and which of those places have an amount, a flag or a state."""
    given = ({} if node.is_long_lived(context) else lasting_values(origin.contexts[0])) | origin.ids.values()
    loose = {place: value for place, value in given.items() if not is_a_name(place, value)}
    return Snapshot(node, _in_variables(node, variables, whole=False) | loose), set(loose)


def _in_variables(node: CallingNode, variables: Mapping[str, Any], *, whole: bool) -> dict[str, Any]:
    return {place[1:]: each for place, each in lasting_values(picture_of(node, variables, whole=whole)).items()}
