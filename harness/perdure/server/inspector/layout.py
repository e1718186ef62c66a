"""Lays a graph out in layers, top to bottom, after Sugiyama: break cycles, rank, order each layer, then place."""

import bisect
import graphlib
import math
import statistics
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from perdure_graph.definition import END, START

from ...display import one_line

_HEIGHT, _END_HEIGHT, _LAYER_GAP, _MARGIN = 44, 26, 36, 12
_NODE_GAP, _EDGE_GAP, _LOOP, _ARROW = 20, 14, 26, 5
_LONGEST_LABEL, _CHARACTER = 26, 7.4
_SWEEP_WORK = 40_000  # vertices times sweeps, so that a huge graph is drawn less well rather than slowly

Pair = tuple[str, str]
Edge = tuple[str, str, bool]


class Box(NamedTuple):
    node: str
    label: str
    x: float  # of its top left corner
    y: float
    width: float
    height: float


class Line(NamedTuple):
    source: str
    target: str
    chosen: bool
    path: str


class Drawing(NamedTuple):
    width: int
    height: int
    boxes: list[Box]
    lines: list[Line]


class _Port(NamedTuple):
    """A point on a node's border, and the way out from there."""

    x: float
    y: float
    dx: int
    dy: int


@dataclass(eq=False)
class _Vertex:
    """A node, or the place where a long edge passes through a layer."""

    rank: int
    width: float = 0
    height: float = _HEIGHT
    margin: float = _EDGE_GAP / 2
    x: float = 0
    above: list["_Vertex"] = field(default_factory=list)
    below: list["_Vertex"] = field(default_factory=list)

    @property
    def y(self) -> float:
        return _MARGIN + _END_HEIGHT / 2 + self.rank * (_HEIGHT + _LAYER_GAP) - (9 if self.rank else 0)


@lru_cache(64)
def lay_out(nodes: tuple[str, ...], edges: tuple[Edge, ...]) -> Drawing:
    chosen: dict[Pair, bool] = {}
    for source, target, by_choice in edges:
        chosen[source, target] = chosen.get((source, target), True) and by_choice
    loops = {source for source, target in chosen if source == target}
    backward, visited = _search(nodes, list(chosen))
    downward = {(a, b): (b, a) if (a, b) in backward else (a, b) for a, b in chosen if a != b}
    ranks = _ranks(nodes, list(downward.values()))
    vertices = {node: _vertex(node, ranks[node], node in loops) for node in visited}
    layers: list[list[_Vertex]] = [[] for _ in range(max(ranks.values()) + 1)]
    for vertex in vertices.values():
        layers[vertex.rank].append(vertex)
    chains = {}
    for edge, (upper, lower) in downward.items():
        passing = [_Vertex(rank) for rank in range(ranks[upper] + 1, ranks[lower])]
        for vertex in passing:
            layers[vertex.rank].append(vertex)
        chains[edge] = [vertices[upper], *passing, vertices[lower]]
        for a, b in pairwise(chains[edge]):
            a.below.append(b)
            b.above.append(a)
    sweeps = max(2, min(24, _SWEEP_WORK // sum(map(len, layers))))
    _order(layers, sweeps)
    width = _place(layers, list(chains.values()), sweeps)
    ports = _ports(chains, backward, layers)
    lines = [Line(*edge, chosen[edge], _path(chain, ports[edge], edge in backward)) for edge, chain in chains.items()]
    lines += [Line(node, node, chosen[node, node], _loop(vertices[node])) for node in nodes if node in loops]
    boxes = [
        Box(node, _label(node), round(v.x - v.width / 2), round(v.y - v.height / 2), v.width, v.height)
        for node, v in sorted(vertices.items(), key=lambda item: (item[1].rank, item[1].x))
    ]
    return Drawing(round(width), round(max(box.y + box.height for box in boxes) + _MARGIN), boxes, lines)


def _label(node: str) -> str:
    return {START: "Start", END: "End"}.get(node) or one_line(node, _LONGEST_LABEL)


def _vertex(node: str, rank: int, loops: bool) -> _Vertex:
    if node in (START, END):
        return _Vertex(rank, 64, _END_HEIGHT, _NODE_GAP / 2)
    cells = sum(1.8 if unicodedata.east_asian_width(c) in "WF" else 1.3 if c.isupper() else 1 for c in _label(node))
    return _Vertex(rank, max(124, 2 * round(cells * _CHARACTER / 2) + 42), margin=_LOOP if loops else _NODE_GAP / 2)


def _search(nodes: tuple[str, ...], edges: list[Pair]) -> tuple[set[Pair], list[str]]:
    """Depth first from the start: the edges that close a cycle, and the nodes in the order of meeting them."""
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    backward, on_path = set(), dict[str, bool]()
    for root in nodes:
        stack = [] if root in on_path else [(root, iter(following[root]))]
        while stack:
            node, targets = stack[-1]
            on_path[node] = True
            if (reached := next(targets, None)) is None:
                on_path[stack.pop()[0]] = False
            elif reached not in on_path:
                stack.append((reached, iter(following[reached])))
            elif on_path[reached]:
                backward.add((node, reached))
    return backward, list(on_path)


def _ranks(nodes: tuple[str, ...], edges: list[Pair]) -> dict[str, int]:
    """The longest path to each node. The end goes below everything."""
    before: dict[str, list[str]] = {node: [] for node in nodes}
    for upper, lower in edges:
        before[lower].append(upper)
    ranks: dict[str, int] = {}
    for node in graphlib.TopologicalSorter(before).static_order():
        ranks[node] = max((ranks[upper] + 1 for upper in before[node]), default=0)
    if END in ranks:
        ranks[END] = max(rank for node, rank in ranks.items() if node != END) + 1
    return ranks


def _order(layers: list[list[_Vertex]], sweeps: int) -> None:
    """Sort each layer by where its neighbours are, down and up in turn, and keep the order that crosses least."""
    best, fewest = [list(layer) for layer in layers], _crossings(layers)
    for sweep in range(sweeps):
        down = sweep % 2 == 0
        for fixed, layer in pairwise(layers if down else layers[::-1]):
            place = {vertex: index / len(fixed) for index, vertex in enumerate(fixed)}
            centres = {
                vertex: statistics.fmean(
                    [place[other] for other in (vertex.above if down else vertex.below)] or [index / len(layer)]
                )
                for index, vertex in enumerate(layer)
            }
            layer.sort(key=centres.__getitem__)
        if (count := _crossings(layers)) < fewest:
            best, fewest = [list(layer) for layer in layers], count
    layers[:] = best


def _crossings(layers: list[list[_Vertex]]) -> int:
    count = 0
    for upper, lower in pairwise(layers):
        place, ends = {vertex: index for index, vertex in enumerate(lower)}, list[int]()
        for end in (end for vertex in upper for end in sorted(place[other] for other in vertex.below)):
            count += len(ends) - bisect.bisect(ends, end)
            bisect.insort(ends, end)
    return count


def _place(layers: list[list[_Vertex]], chains: list[list[_Vertex]], sweeps: int) -> float:
    """Pull each node toward its neighbours without overlap, and return the drawing's width."""
    ends = {vertex: [chain[0], chain[-1]] for chain in chains for vertex in chain[1:-1]}
    for layer in layers:
        _settle(layer, [0.0] * len(layer))
    for sweep in range(sweeps):
        for layer in layers if sweep % 2 else layers[::-1]:
            pulls = [ends.get(vertex) or _neighbours(vertex, ends, downward=bool(sweep % 2)) for vertex in layer]
            _settle(layer, [statistics.median(other.x for other in pull) for pull in pulls])
    for chain in sorted(chains, key=len, reverse=True) * 3:  # thrice, since moving one may make room for another
        _straighten(chain[1:-1], layers)
    everything = [vertex for layer in layers for vertex in layer]
    left = min(vertex.x - vertex.width / 2 - vertex.margin for vertex in everything) - _MARGIN
    for vertex in everything:
        vertex.x -= left
    return max(vertex.x + vertex.width / 2 + vertex.margin for vertex in everything) + _MARGIN


def _neighbours(vertex: _Vertex, ends: dict[_Vertex, list[_Vertex]], *, downward: bool) -> list[_Vertex]:
    """Nodes line up with nodes where they can, and leave it to long edges to go round."""
    near = (vertex.above if downward else vertex.below) or vertex.above + vertex.below or [vertex]
    return [other for other in near if other.width] or [
        end for other in near for end in ends[other] if end is not vertex
    ]


def _straighten(passing: list[_Vertex], layers: list[list[_Vertex]]) -> None:
    """Put a long edge on as few vertical lines as the room in its layers allows."""
    stretches: list[tuple[float, float, list[_Vertex]]] = []
    for vertex in passing:
        layer = layers[vertex.rank]
        index = layer.index(vertex)
        low = layer[index - 1].x + _spacing(layer[index - 1], vertex) if index else -math.inf
        high = layer[index + 1].x - _spacing(vertex, layer[index + 1]) if index + 1 < len(layer) else math.inf
        if stretches and max(low, stretches[-1][0]) <= min(high, stretches[-1][1]):
            lowest, highest, members = stretches.pop()
            members.append(vertex)
            stretches.append((max(low, lowest), min(high, highest), members))
        else:
            stretches.append((low, high, [vertex]))
    for low, high, members in stretches:
        x = min(max(statistics.median(vertex.x for vertex in members), low), high)
        for vertex in members:
            vertex.x = x


def _spacing(a: _Vertex, b: _Vertex) -> float:
    return (a.width + b.width) / 2 + a.margin + b.margin


def _settle(layer: list[_Vertex], wanted: list[float]) -> None:
    """The nearest places that keep the order and the spacing: isotonic regression, by pooling neighbours that clash."""
    offsets = [0.0]
    for a, b in pairwise(layer):
        offsets.append(offsets[-1] + _spacing(a, b))
    pools: list[tuple[float, float, int]] = []  # a mean, its weight, and how many vertices share it
    for vertex, x, offset in zip(layer, wanted, offsets, strict=True):
        mean, weight, size = x - offset, 1.0 if vertex.width else 0.001, 1
        while pools and pools[-1][0] > mean:
            other, its_weight, its_size = pools.pop()
            mean = (mean * weight + other * its_weight) / (weight + its_weight)
            weight, size = weight + its_weight, size + its_size
        pools.append((mean, weight, size))
    means = (mean for mean, _, size in pools for _ in range(size))
    for vertex, mean, offset in zip(layer, means, offsets, strict=True):
        vertex.x = mean + offset


def _ports(
    chains: dict[Pair, list[_Vertex]], backward: set[Pair], layers: list[list[_Vertex]]
) -> dict[Pair, list[_Port]]:
    """Where each edge meets its upper node and its lower one. An edge that goes back takes a side if one is free."""
    ports = defaultdict[Pair, list[_Port]](list)
    sides_taken = set()
    for own, next_to, way in [(0, 1, 1), (-1, -2, -1)]:
        sharing = defaultdict(list)
        for edge, chain in chains.items():
            vertex, x = chain[own], chain[next_to].x
            side = 1 if x > vertex.x else -1
            if (
                edge in backward
                and len(chain) > 2
                and (vertex, side) not in sides_taken
                and _is_clear(vertex, x, layers)
            ):
                sides_taken.add((vertex, side))
                ports[edge].append(_Port(vertex.x + side * vertex.width / 2, vertex.y, side, 0))
            else:
                sharing[vertex].append((x, edge))
        for vertex, edges in sharing.items():
            step = min(16, (vertex.width - 28) / len(edges))
            for index, (_, edge) in enumerate(sorted(edges)):
                x = vertex.x + step * (index - (len(edges) - 1) / 2)
                ports[edge].append(_Port(x, vertex.y + way * vertex.height / 2, 0, way))
    return ports


def _is_clear(vertex: _Vertex, x: float, layers: list[list[_Vertex]]) -> bool:
    """Whether a line can go from a node's side to `x`, past nothing else in its layer."""
    low, high = sorted([vertex.x, x])
    others = (other for other in layers[vertex.rank] if other is not vertex)
    in_the_way = any(
        low - other.width / 2 - _EDGE_GAP < other.x < high + other.width / 2 + _EDGE_GAP for other in others
    )
    return high - low >= vertex.width / 2 + _NODE_GAP and vertex.margin != _LOOP and not in_the_way


def _path(chain: list[_Vertex], ports: list[_Port], backward: bool) -> str:
    passing = [(vertex.x, vertex.y + way * _HEIGHT / 2) for vertex in chain[1:-1] for way in (-1, 1)]
    (start, end), passing = (ports[::-1], passing[::-1]) if backward else (ports, passing)
    points = [start[:2], *passing, (end.x + end.dx * (_ARROW + 1), end.y + end.dy * (_ARROW + 1))]
    path = f"M{start.x:.0f} {start.y:.0f}"
    for index, ((x0, y0), (x1, y1)) in enumerate(pairwise(points)):
        if start.dx and index == 0:
            bends = [x1, y0, x1, y0]
        elif end.dx and index == len(passing):
            bends = [x0, y1, x0, y1]
        else:
            bends = [x0, (y0 + y1) / 2, x1, (y0 + y1) / 2]
        path += "C" + " ".join(f"{number:.0f}" for number in (*bends, x1, y1))
    return f"{path}l{-end.dx / 2} {-end.dy / 2}"  # a last short segment points the arrowhead at the node


def _loop(vertex: _Vertex) -> str:
    x = vertex.x + vertex.width / 2
    return f"M{x:.0f} {vertex.y - 10:.0f}c{_LOOP + 2} -4 {_LOOP + 2} 22 {_ARROW + 1} 20h-0.5"
