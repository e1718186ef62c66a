"""Records what a tool changes in its run's context and in the variables of its node, since a replay skips its body.

The engine's `Changes` finds, stores and repeats them. This adds what only tools need: which of them were lost, so that
a later tool is not run on a stale context unasked. A *place* says where a value is, as ".claim.cents" does in the
context and "paid.0" in a variable.
"""

import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from perdure_checkpoint.codec import Codec, Json, encode_any
from perdure_checkpoint.errors import NotStorable
from perdure_graph.calls import LOST, VARIABLE, Change, Changes, follow, note_made_here
from perdure_graph.reach import Reach, reach_of

from ...agents import CallingNode
from .closures import Closures, kept_id

_CONTEXT = "0"  # the name of that root, as of a step's first argument
_OUTLIVING = "a tool"  # in place of a step's name
_ANYWHERE: Json = [[], None]  # as the path and key of a lost change


class Loss(NamedTuple):
    """A change that the node's objects lack."""

    call_id: str
    tool: str
    place: str  # empty if it may be anywhere
    holders: frozenset[int]
    key: Any = None


@dataclass
class ChangeLog:
    """What the tools of all agents have changed in this try of a node."""

    places: list[str] = field(default_factory=list)
    running: list["ToolChanges"] = field(default_factory=list)
    made_in: dict[str, set[int]] = field(default_factory=dict)  # by a record's id, the holders that have its changes
    losses: list[Loss] = field(default_factory=list)
    told: set[tuple[str, str]] = field(default_factory=set)  # each loss, with a tool that may run in spite of it

    @classmethod
    def of(cls, node: CallingNode) -> Self:
        log: Self = node.memory.setdefault("changes", cls())
        return log

    def places_since(self, count: int) -> set[str]:
        return {*self.places[count:], *(place for each in self.running for place in each.places_so_far())}


class ToolChanges(Changes):
    """Those of one call. Unlike a step's, they are not told from others' by the names in the function's code.

    A tool may set the field that its model names, and an adapter need not know the function. So calls that overlap all
    record a change. Each records the values as it leaves them, and a replay has the calls end in the same order.
    """

    def __init__(self, node: CallingNode, context: Any, closures: Closures, tool: str, fn: Any) -> None:
        roots = {} if context is None else {_CONTEXT: context}
        super().__init__(node._attempt, fn, roots | closures.changeable(fn))
        self._found: list[Change] = []
        self._node, self._context, self._tool, self._log = node, context, tool, ChangeLog.of(node)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.watch()
        self._log.running.append(self)
        try:
            yield
        finally:
            self._log.running.remove(self)

    def places_so_far(self) -> list[str]:
        changes = self._picture.changes() if self._picture else ()
        return places_changed({"made": [], "lost": [_where(change) for change, _ in changes]})

    def record(self) -> Json:
        """What has changed while it was `watching`, or None."""
        if self._picture is None or not (made := self.take(has_ended=True, was_given_up=False)):
            return None
        lost: list[Json] = []
        note: Json = None
        if LOST in made:
            *made, _, note = made
            missing = note[1]
            lost = [_where(change) for change in self._found if change.name in missing]
            lost += [_ANYWHERE] * bool(set(missing) - {change.name for change in self._found})
        note_made_here(record_id := secrets.token_hex(6))
        record = {"id": record_id, "made": made, "lost": lost, "note": note}
        self._note_made(record, self._picture.holders)
        return record

    def repeat(self, record: Json, call_id: str, *, in_whole_context: bool, is_rebuilt: bool) -> None:
        """Make recorded changes in the objects that lack them.

        A run that takes a failed one over may have the same objects. `in_whole_context` says that its context has not.
        `is_rebuilt` says that the tool has been called again, and has made the changes that could not be recorded.
        """
        had = self._log.made_in.get(record["id"], set())
        wanted = [
            each
            for each in record["made"]
            if (in_whole_context and each[1][0] == _CONTEXT) or id(self._holder(each[1])) not in had
        ]
        losses = [] if is_rebuilt else self.losses_in(record, call_id)
        holders = self._new_picture().holders
        if not self.restore(wanted, _OUTLIVING, record["id"]):
            losses += self._loss_anywhere(call_id)
        self._note_made(record, holders)
        self._log.losses += losses

    def losses_in(self, record: Json, call_id: str) -> list[Loss]:
        """What a replay of the record would lack."""
        had, losses = self._log.made_in.get(record["id"], set()), []
        for path, key in record["lost"]:
            if not path or (holder := self._holder(path)) is None:
                losses += [each for each in self._loss_anywhere(call_id) if not each.holders <= had]
            elif id(holder) not in had and not self._outlives(holder):
                place = _place("extend" if key is None else "set", path, key)
                losses.append(Loss(call_id, self._tool, place, frozenset([kept_id(self._node, holder)]), key))
        return losses

    def record_of_unfinished(self, call_id: str) -> Json:
        """For a call whose result has come from a person or from `recover`. Nobody knows what it would have changed."""
        taken = self.take(has_ended=False, was_given_up=False)
        record = {"id": call_id, "made": [], "lost": [_ANYWHERE], "note": taken[-1] if LOST in taken else None}
        return record if LOST in taken or "setattr" in reach_of(self._fn).names else None

    def read_by_node(self, record: Json) -> list[str]:
        """The names of what the record lacks, if the node's own code mentions them."""
        return [name for name in self.stale([record["note"]]) if name.isidentifier()] if record["note"] else []

    def untold_losses(self) -> list[Loss]:
        """Those in the objects that this call could read, unless a person has let its tool run in spite of them."""
        untold = [each for each in self._log.losses if (each.call_id, self._tool) not in self._log.told]
        held = set(map(id, self._new_picture().holders)) if untold else set()
        return [each for each in untold if each.holders & held]

    def _note_made(self, record: Json, holders: list[Any]) -> None:
        self._log.places += places_changed(record)
        self._log.made_in.setdefault(record["id"], set()).update(kept_id(self._node, each) for each in holders)
        if self._log.losses:  # a value that has been replaced is no longer stale
            replaced = [each[1:3] for each in record["made"] if each[0] in ("set", "delete")] + record["lost"]
            fresh = [(frozenset([id(self._holder(path))]), key) for path, key in replaced if key is not None]
            self._log.losses[:] = [each for each in self._log.losses if (each.holders, each.key) not in fresh]

    def _loss_anywhere(self, call_id: str) -> list[Loss]:
        holders = (each for each in self._new_picture().holders if not self._outlives(each))
        ids = frozenset(kept_id(self._node, each) for each in holders)
        return [Loss(call_id, self._tool, "", ids)] if ids else []

    def _holder(self, path: Json) -> Any:
        with suppress(LookupError):
            return follow(self._roots, self._attempt.host.codec.decode(path))
        return None

    def _outlives(self, value: Any) -> bool:
        if _OUTLIVING not in self._attempt.outliving:
            self._attempt.outliving[_OUTLIVING] = self._outliving()
        return id(value) in self._attempt.outliving[_OUTLIVING]

    def _is_data(self, root: str) -> bool:
        """A context is the run's own data, wherever it is kept."""
        return root == _CONTEXT

    def _may_repeat(self, change: Change) -> bool:
        return True

    def _is_the_nodes(self, value: Any) -> bool:
        """The context itself may be of a library's class, as long as it has attributes."""
        if value is self._context and type(getattr(value, "__dict__", None)) is dict:
            return not self._node.is_long_lived(value)
        return super()._is_the_nodes(value)

    def _made_by_step(
        self, found: list[tuple[Change, list[str]]], reach: Reach, was_given_up: bool
    ) -> Iterator[Change]:
        """All but the node's own assignments to its variables."""
        to_variables = [each for each in found if each[0].where == VARIABLE]
        self._found = [change for change, _ in found if change.where != VARIABLE]
        self._found += super()._made_by_step(to_variables, reach, was_given_up)
        return iter(self._found)


def places_changed(record: Json) -> list[str]:
    lost = (("extend" if key is None else "set", path, key) for path, key in record["lost"] if path)
    return [_place(*each[:3]) for each in (*record["made"], *lost)]


def values_set(record: Json) -> Iterator[tuple[str, Json]]:
    """Each as it is stored, with its place."""
    for operation, path, key, values, _ in record["made"]:
        if operation == "set":
            yield _place(operation, path, key), _as_plain(values[0])


def is_within(place: str, changed: Collection[str]) -> bool:
    parts = place.replace("[", ".").replace("]", "").split(".")
    return any(".".join(parts[:end]) in changed for end in range(1, len(parts) + 1))


def _as_plain(copy: Json) -> Json:
    """A value that the engine's `Copies` has written, with a dict for each instance."""
    match copy:
        case ["value", data]:
            return data
        case ["new", _, "list" | "tuple" | "set" | "deque", parts]:
            return list(map(_as_plain, parts))
        case ["new", _, _, parts]:
            return dict(zip(map(str, parts[::2]), map(_as_plain, parts[1::2]), strict=True))
    return None if isinstance(copy, list) else copy


def _where(change: Change) -> Json:
    """The path of a lost change, and the key that it set, if any."""
    try:
        return encode_any([list(change.path), change.where if change.operation == "set" else None], "a change")
    except NotStorable:
        return _ANYWHERE


def _place(operation: str, path: Any, key: Any) -> str:
    """`path` and `key` are as they are stored."""
    root, *parts = Codec().decode_plainly([*path, key] if operation in ("set", "delete") else list(path))
    keys = (str(part[0] if isinstance(part, tuple) else part) for part in parts if part != VARIABLE)
    return ".".join(["" if root == _CONTEXT else root, *keys])
