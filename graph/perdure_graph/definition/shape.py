"""A graph as data: what a run records of it, and all that the scheduler knows of it. Its fields are a stored format."""

import graphlib
import hashlib
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from perdure_checkpoint.codec import Json, dumps
from perdure_checkpoint.errors import did_you_mean

from ..errors import GraphError
from .routing import END, START


class Join(NamedTuple):
    fork: str  # the immediate dominator
    feeders: frozenset[str]  # the nodes that can reach the join without passing the fork


@dataclass(frozen=True)
class Shape:
    name: str
    version: int
    nodes: list[str]
    edges: list[list[str]]  # source, target, and "always", "router" or "goto", in the order added
    fields: dict[str, list[str]]  # each field's kind and type
    classes: dict[str, list[str]]  # the members of each class that the state mentions
    output: str | None = None
    kind: str = "graph"
    # The type of each member of the user's classes. Under "" are the state's fields with a TypedDict or alias.
    types: dict[str, dict[str, str]] = field(default_factory=dict)

    def to_json(self) -> Json:
        """Without empty `types`, so that such a graph has the signature that it had in format 1."""
        return {name: getattr(self, name) for name in self.__dataclass_fields__ if name != "types" or self.types}

    @cached_property
    def signature(self) -> str:
        return f"{self.version}-{hashlib.blake2b(dumps(self.to_json()), digest_size=8).hexdigest()}"

    @cached_property
    def node_order(self) -> dict[str, int]:
        return {node: index for index, node in enumerate([START, *self.nodes, END])}

    def outline(self) -> tuple[list[str], list[tuple[str, str, bool]]]:
        """The nodes and edges to draw, each edge with whether it is chosen at run time. Loose ends lead to END."""
        sources = {source for source, _, _ in self.edges}
        edges = [(source, target, kind != "always") for source, target, kind in self.edges]
        edges += [(node, END, False) for node in self.nodes if node not in sources]
        ends = [END] if any(target == END for _, target, _ in edges) else []
        return [START, *self.nodes, *ends], list(dict.fromkeys(edges))

    def edge_order(self, source: str, target: str) -> int:
        """Where arrivals over an edge come in a merge. Branches that just end follow, by the edge that led there."""
        if (source, target) in self._edge_order:
            return self._edge_order[source, target]
        return len(self.edges) + next((i for i, edge in enumerate(self.edges) if edge[1] == source), -1)

    def join(self, node: str) -> Join:
        sources = self._sources[node]
        if len(sources) < 2:
            return Join(next(iter(sources), START), frozenset())
        return self._joins[node]

    def check(self) -> None:
        """Raise `GraphError` if the graph cannot work."""
        for source, target, _ in self.edges:
            for node, special in ((source, START), (target, END)):
                if node != special and node not in self.nodes:
                    advice = did_you_mean(node, self.nodes)
                    if node in (START, END):
                        advice = "Edges lead from START and to END."
                    elif node in ("START", "END"):
                        advice = f"Import {node} from perdure, and pass it without quotes."
                    raise GraphError(f"Graph {self.name!r} has an edge with the unknown node {node!r}. {advice}")
        if not any(source == START for source, _, _ in self.edges):
            raise GraphError(f"Graph {self.name!r} has nowhere to begin. Add an edge from START.")
        reached = _reachable(START, ((source, target) for source, target, _ in self.edges))
        if lost := [node for node in self.nodes if node not in reached]:
            raise GraphError(
                f"Graph {self.name!r} can never reach {', '.join(map(repr, lost))}. Add an edge that leads there, or "
                "name it in a router's targets or a node's `to`."
            )
        self._check_exits()

    def _check_exits(self) -> None:
        choosers = {source for source, _, kind in self.edges if kind == "goto"}
        forced = graphlib.TopologicalSorter[str]()
        for source, target, kind in self.edges:
            if kind == "always" and source not in choosers:
                forced.add(target, source)
        try:
            forced.prepare()
        except graphlib.CycleError as error:
            raise GraphError(
                f"Graph {self.name!r} has a loop with no exit: {' -> '.join(map(repr, error.args[1]))}. Every plain "
                "edge is always taken, so make one of these conditional."
            ) from None

    @cached_property
    def _edge_order(self) -> dict[tuple[str, str], int]:
        return {(source, target): index for index, (source, target, _) in reversed(list(enumerate(self.edges)))}

    @cached_property
    def _sources(self) -> dict[str, set[str]]:
        sources = defaultdict(set)
        for source, target, _ in self.edges:
            sources[target].add(source)
        return sources

    @cached_property
    def _joins(self) -> dict[str, Join]:
        joins = {}
        for node, fork in self._forks().items():
            if len(self._sources[node]) > 1:
                back = ((target, source) for source, target, _ in self.edges if source != fork)
                joins[node] = Join(fork, frozenset(_reachable(node, back)))
        return joins

    def _forks(self) -> dict[str, str]:
        """Each node's immediate dominator. networkx has this, but importing it would stall the event loop."""
        following = defaultdict(list)
        for source, target, _ in self.edges:
            following[source].append(target)
        # The nodes on every path to each, in order, narrowed until no edge narrows them further.
        on_the_way, pending = {START: [START]}, deque([START])
        while pending:
            source = pending.popleft()
            for target in following[source]:
                allowed, known = {*on_the_way[source], target}, on_the_way.get(target)
                narrowed = [node for node in known or [*on_the_way[source], target] if node in allowed]
                if narrowed != known:
                    on_the_way[target] = narrowed
                    pending.append(target)
        return {node: path[-2] for node, path in on_the_way.items() if node != START}


def _reachable(start: str, edges: Iterable[tuple[str, str]]) -> set[str]:
    """The nodes that one edge or more lead to."""
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    reached, pending = set[str](), [start]
    while pending:
        for node in following.pop(pending.pop(), ()):
            reached.add(node)
            pending.append(node)
    return reached
