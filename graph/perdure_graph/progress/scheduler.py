"""Decides which node goes next, from a `Progress` alone: no clock, database or user code.

A node's *fork* is the nearest node that every path to it passes. Arrivals at a node are grouped by the activation of
the fork that they descend from. A group goes when nothing else from that activation can still reach the node without
passing the fork again.
"""

from collections.abc import Iterable

from ..definition import Shape, load_networkx
from .arrivals import Arrival, Group
from .fold import Activation, Progress


def next_arrivals(progress: Progress) -> list[Arrival]:
    """The arrivals that activate a node now, in merge order. Empty if every one has to wait."""
    shape = progress.shape
    if not (count := len(progress.arrivals)) or (count == 1 and not progress.activations):
        return list(progress.arrivals)
    # A wide graph comes here for each of its nodes, so no more is worked out than the first group that can go needs.
    groups = progress.arrivals.groups(shape)
    waits_for: dict[Group, set[Group]] = {}  # has only those that no task holds up directly
    for group, members in groups.items():
        if shape.join(group[0]).feeders:
            if any(_can_reach(shape, activation, group) for activation in progress.activations.values()):
                continue
            others = {other for other, theirs in groups.items() if _can_reach(shape, next(iter(theirs)), group)}
            if others := others - {group}:
                waits_for[group] = others
                continue
        return in_merge_order(shape, members)

    def precedence(group: Group) -> tuple[int, tuple[int, int]]:
        return shape.node_order[group[0]], min(arrival.rank for arrival in groups[group])

    if len(waits_for) < 2:
        return []
    # Groups that wait only on each other would wait for ever, so the node added first goes.
    nx = load_networkx()
    waiting = nx.from_dict_of_lists(waits_for, create_using=nx.DiGraph)
    behind = {group: nx.descendants(waiting, group) for group in waits_for}
    for group in sorted(waits_for, key=precedence):
        if all(group in behind.get(other, ()) for other in behind[group]):
            return in_merge_order(shape, groups[group])
    return []


def in_merge_order(shape: Shape, arrivals: Iterable[Arrival]) -> list[Arrival]:
    return sorted(arrivals, key=lambda arrival: (shape.edge_order(arrival.source, arrival.node), arrival.rank))


def _can_reach(shape: Shape, place: Activation | Arrival, group: Group) -> bool:
    node, fork_activation = group
    fork, feeders = shape.join(node)
    return place.node in feeders and place.scope.get(fork) == fork_activation
