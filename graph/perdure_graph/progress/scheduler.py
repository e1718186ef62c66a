"""Decides which node goes next. Pure: a `Progress` in, arrivals out, with no clock, database or user code.

Arrivals at a node gather by the activation of the node's fork that they descend from. A gathering goes when nothing
else from that activation can still reach the node without passing the fork again.
"""

from collections.abc import Iterable

from ..definition import Shape, load_networkx
from .fold import Activation, Arrival, Progress

Gathering = tuple[str, int | None]  # a node, and an activation of its fork


def next_arrivals(progress: Progress) -> list[Arrival]:
    """The arrivals that activate a node now, in merge order. Empty if every one has to wait."""
    arrivals, shape = list(progress.arrivals.values()), progress.shape
    if not arrivals or (len(arrivals) == 1 and not progress.activations):
        return arrivals
    gatherings: dict[Gathering, list[Arrival]] = {}
    for arrival in arrivals:
        gatherings.setdefault((arrival.node, arrival.scope.get(shape.join(arrival.node).fork)), []).append(arrival)

    waits_for: dict[Gathering, set[Gathering]] = {}  # has only those that no task holds up directly
    for gathering, members in gatherings.items():
        if any(_can_reach(shape, activation, gathering) for activation in progress.activations.values()):
            continue
        waits_for[gathering] = {
            other
            for other, theirs in gatherings.items()
            if other != gathering and _can_reach(shape, theirs[0], gathering)
        }
        if not waits_for[gathering]:
            return in_merge_order(shape, members)

    def precedence(gathering: Gathering) -> tuple[int, tuple[int, int]]:
        return shape.node_order[gathering[0]], min(arrival.rank for arrival in gatherings[gathering])

    if len(waits_for) < 2:
        return []
    # Gatherings that wait only on each other would wait for ever, so the node added first goes.
    nx = load_networkx()
    waiting = nx.from_dict_of_lists(waits_for, create_using=nx.DiGraph)
    behind = {gathering: nx.descendants(waiting, gathering) for gathering in waits_for}
    for gathering in sorted(waits_for, key=precedence):
        if all(gathering in behind.get(other, ()) for other in behind[gathering]):
            return in_merge_order(shape, gatherings[gathering])
    return []


def in_merge_order(shape: Shape, arrivals: Iterable[Arrival]) -> list[Arrival]:
    return sorted(arrivals, key=lambda arrival: (shape.edge_order(arrival.source, arrival.node), arrival.rank))


def _can_reach(shape: Shape, place: Activation | Arrival, gathering: Gathering) -> bool:
    node, fork_activation = gathering
    fork, feeders = shape.join(node)
    return place.node in feeders and place.scope.get(fork) == fork_activation
