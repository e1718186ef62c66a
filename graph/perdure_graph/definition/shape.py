"""A graph as data: what a run records of it, and all that the scheduler knows of it. Its fields are a stored format."""

import functools
import hashlib
import importlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure_checkpoint.codec import Json, dumps
from perdure_checkpoint.errors import did_you_mean
from perdure_checkpoint.system import no_fork

from ..errors import GraphError
from .routing import END, START

if TYPE_CHECKING:
    import networkx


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

    def as_drawn(self) -> "Shape":
        """Without a workflow's edge to itself, which is there only in case it continues as new."""
        return (
            replace(self, edges=[edge for edge in self.edges if edge[0] != edge[1]])
            if self.kind == "workflow"
            else self
        )

    def outline(self) -> tuple[list[str], list[tuple[str, str, bool]]]:
        """The nodes and edges to draw, each edge with whether it is chosen at run time."""
        edges = [(source, target, kind != "always") for source, target, kind in self._edges_to_the_end()]
        ends = [END] if any(target == END for _, target, _ in edges) else []
        return [START, *self.nodes, *ends], list(dict.fromkeys(edges))

    def to_networkx(self) -> "networkx.DiGraph[str]":
        """Of several edges between two nodes, the one that was added first gives its `kind`."""
        graph: networkx.DiGraph[str] = load_networkx().DiGraph(name=self.name)
        graph.add_nodes_from(self.node_order)
        for source, target, kind in self._edges_to_the_end():
            if not graph.has_edge(source, target):
                graph.add_edge(source, target, kind=kind)
        return graph

    def edge_order(self, source: str, target: str) -> int:
        """Where arrivals over an edge come in a merge. Branches that just end follow, by the edge that led there."""
        if (source, target) in self._edge_order:
            return self._edge_order[source, target]
        return len(self.edges) + next((i for i, edge in enumerate(self.edges) if edge[1] == source), -1)

    def join(self, node: str) -> Join:
        return self._joins[node]

    def check_names(self) -> None:
        """Raise `GraphError` for an edge with an unknown node, or for a graph with no beginning."""
        for source, target, _ in self.edges:
            for node, special in ((source, START), (target, END)):
                if node != special and (node in (START, END) or node not in self.node_order):
                    advice = did_you_mean(node, self.nodes)
                    if node in (START, END):
                        advice = "Edges lead from START and to END."
                    elif node in ("START", "END"):
                        advice = f"Import {node} from perdure, and pass it without quotes."
                    raise GraphError(f"Graph {self.name!r} has an edge with the unknown node {node!r}. {advice}")
        if not any(source == START for source, _, _ in self.edges):
            raise GraphError(f"Graph {self.name!r} has nowhere to begin. Add an edge from START.")

    def check(self) -> None:
        """Raise `GraphError` for a node that is never reached, or a loop that is never left. This loads networkx."""
        if self._flaw:
            raise GraphError(self._flaw)

    @cached_property
    def _flaw(self) -> str | None:
        nx = load_networkx()
        reached = nx.descendants(self.to_networkx(), START)
        if lost := [node for node in self.nodes if node not in reached]:
            return (
                f"Graph {self.name!r} can never reach {', '.join(map(repr, lost))}. Add an edge that leads there, or "
                "name it in a router's targets or a node's `to`."
            )
        choosers = {source for source, _, kind in self.edges if kind == "goto"}
        forced = nx.DiGraph()
        forced.add_edges_from((a, b) for a, b, kind in self.edges if kind == "always" and a not in choosers)
        if nx.is_directed_acyclic_graph(forced):
            return None
        loop = [source for source, _ in nx.find_cycle(forced)]
        return (
            f"Graph {self.name!r} has a loop with no exit: {' -> '.join(map(repr, [*loop, loop[0]]))}. Every plain "
            "edge is always taken, so make one of these conditional."
        )

    def _edges_to_the_end(self) -> list[list[str]]:
        """The edges, and one to END from each node that has no other."""
        sources = {source for source, _, _ in self.edges}
        return [*self.edges, *([node, END, "always"] for node in self.nodes if node not in sources)]

    @cached_property
    def _edge_order(self) -> dict[tuple[str, str], int]:
        return {(source, target): index for index, (source, target, _) in reversed(list(enumerate(self.edges)))}

    @cached_property
    def _joins(self) -> dict[str, Join]:
        return _joins_of(tuple((source, target) for source, target, _ in self.edges if target != END))


@functools.lru_cache(256)  # since each thread has its own copy of its graph's shape
def _joins_of(edges: tuple[tuple[str, str], ...]) -> dict[str, Join]:
    nx, joins = load_networkx(), {}
    graph = nx.DiGraph()
    graph.add_edges_from(edges)
    for node, fork in nx.immediate_dominators(graph, START).items():
        feeders: set[str] = set()
        if graph.in_degree(node) > 1:
            feeders = nx.ancestors(nx.restricted_view(graph, [fork], []), node)
            # `ancestors` leaves out the node itself, even if a loop leads back to it.
            feeders |= {node} if any(after in feeders or after == node for after in graph[node]) else set()
        joins[node] = Join(fork, frozenset(feeders))
    return joins


@functools.cache
def load_networkx() -> Any:
    """Importing it takes up to half a second, which commands that only read must not pay."""
    with no_fork:
        return importlib.import_module("networkx")


def networkx_is_loaded() -> bool:
    return load_networkx.cache_info().currsize > 0
