"""Decides which node goes next, from a `Progress` alone: no clock, database or user code.

A node's *fork* is the nearest node that every path to it passes. Arrivals at a node are grouped by the activation of
the fork that they descend from. A group goes when nothing else from that activation can still reach the node without
passing the fork again.
"""

from collections.abc import Iterable, Iterator

from ..definition import Shape, load_networkx
from .fold import Activation, Arrival, Progress

Group = tuple[str, int | None]  # a node, and an activation of its fork


def next_arrivals(progress: Progress) -> list[Arrival]:
    """The arrivals that activate a node now, in merge order. Empty if every one has to wait."""
    arrivals, shape = list(progress.arrivals.values()), progress.shape
    if not arrivals or (len(arrivals) == 1 and not progress.activations):
        return arrivals
    # A wide graph comes here for each of its nodes, so no more is worked out than the first group that can go needs.
    groups: dict[Group, list[Arrival]] = {}
    waits_for: dict[Group, set[Group]] = {}  # has only those that no task holds up directly
    for group in _groups_of(shape, arrivals):
        node, (fork, feeders) = group[0], shape.join(group[0])
        if feeders:
            if any(_can_reach(shape, activation, group) for activation in progress.activations.values()):
                continue
            groups = groups or _grouped(shape, arrivals)
            others = {other for other, theirs in groups.items() if _can_reach(shape, theirs[0], group)}
            if others := others - {group}:
                waits_for[group] = others
                continue
        members = [each for each in arrivals if each.node == node and each.scope.get(fork) == group[1]]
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


def _groups_of(shape: Shape, arrivals: list[Arrival]) -> Iterator[Group]:
    """Each group once, in the order of their first arrivals."""
    node, fork, seen, at_node = None, "", dict[str, set[int | None]](), set[int | None]()
    for arrival in arrivals:
        if arrival.node != node:
            node = arrival.node
            fork, at_node = shape.join(node).fork, seen.setdefault(node, set())
        if (fork_activation := arrival.scope.get(fork)) not in at_node:
            at_node.add(fork_activation)
            yield arrival.node, fork_activation


def _grouped(shape: Shape, arrivals: list[Arrival]) -> dict[Group, list[Arrival]]:
    groups: dict[Group, list[Arrival]] = {}
    for arrival in arrivals:
        groups.setdefault((arrival.node, arrival.scope.get(shape.join(arrival.node).fork)), []).append(arrival)
    return groups


def _can_reach(shape: Shape, place: Activation | Arrival, group: Group) -> bool:
    node, fork_activation = group
    fork, feeders = shape.join(node)
    return place.node in feeders and place.scope.get(fork) == fork_activation
