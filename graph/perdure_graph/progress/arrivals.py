"""What finished nodes have sent along their edges, to nodes that have yet to start."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from perdure_checkpoint.codec import Json

from ..definition import Shape
from .views import View

Rank = tuple[int, int]  # orders activations whatever their timing: the length of the path here, then a hash of it
Group = tuple[str, int | None]  # a node, and an activation of its fork. The scheduler says what a fork is.


@dataclass(slots=True, eq=False)
class Arrival:
    """What one activation has sent to one node."""

    source_id: int
    source: str
    node: str
    view: View
    scope: dict[str, int]
    rank: Rank
    plain: bool
    args: list[Json]


class Arrivals:
    """In the order in which they came. Each is sorted into its group once, since a loop may leave thousands waiting.

    That waits until the groups are asked for, since a reader needs none, and finding a graph's forks loads networkx.
    """

    __slots__ = ("_all", "_group_of", "_groups", "_shape", "_unsorted")

    def __init__(self) -> None:
        self._all: dict[tuple[int, str], Arrival] = {}
        self._unsorted: dict[Arrival, None] = {}
        self._groups: dict[Group, dict[Arrival, None]] = {}
        self._group_of: dict[Arrival, Group] = {}
        self._shape: Shape | None = None  # that they were sorted by

    def __iter__(self) -> Iterator[Arrival]:
        return iter(self._all.values())

    def __len__(self) -> int:
        return len(self._all)

    def add(self, arrival: Arrival) -> None:
        """Where an upgrade has made two nodes one, that gets what was on its way to either."""
        if (kept := self._all.setdefault((arrival.source_id, arrival.node), arrival)) is arrival:
            self._unsorted[arrival] = None
        else:
            kept.plain, kept.args = kept.plain or arrival.plain, [*kept.args, *arrival.args]

    def take(self, source_id: int, node: str) -> Arrival:
        arrival = self._all.pop((source_id, node))
        if group := self._group_of.pop(arrival, None):
            del self._groups[group][arrival]
            if not self._groups[group]:
                del self._groups[group]
        else:
            del self._unsorted[arrival]
        return arrival

    def groups(self, shape: Shape) -> Mapping[Group, Mapping[Arrival, None]]:
        """In the order of their first arrivals."""
        if shape is not self._shape:
            self._shape, self._unsorted, self._groups, self._group_of = shape, dict.fromkeys(self), {}, {}
        for arrival in self._unsorted:
            group = self._group_of[arrival] = arrival.node, arrival.scope.get(shape.join(arrival.node).fork)
            self._groups.setdefault(group, {})[arrival] = None
        self._unsorted.clear()
        return self._groups
