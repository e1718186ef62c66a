"""Random workflows. What a node or router does is a pure function of the seed and of what it sees."""

import random
from dataclasses import dataclass

from perdure import END, START

BUDGET = 9  # once a branch has seen this many writes, it only goes forward


def fold(old, new):
    """A reducer whose result depends on the order of its updates."""
    return (old * 31 + new) % 1_000_003


@dataclass
class Program:
    seed: int
    nodes: list
    edges: list  # source, target and kind, in the order added

    def targets(self, node, kind):
        return [b for a, b, k in self.edges if a == node and k == kind]

    def update(self, node, seen):
        """`seen` is the visible log, or a Send's argument as a list of one."""
        rng = random.Random(f"{self.seed} update {node} {seen}")
        update = {"log": [f"{node}:{rng.randrange(100)}"]}
        if rng.random() < 0.6:
            update["digest"] = rng.randrange(100)
        if rng.random() < 0.12:
            update["flag"] = rng.random() < 0.8
        return update

    def choose(self, node, kind, seen):
        """Targets, with a pair for each Send. None from a `goto` leaves it to the node's edges."""
        rng = random.Random(f"{self.seed} {kind} {node} {seen}")
        targets = self.targets(node, kind)
        if not targets or (kind == "goto" and rng.random() < 0.3):
            return None
        if len(seen) >= BUDGET or isinstance(seen[-1] if seen else "", int):
            targets = [t for t in targets if t == END or node == START or t > node]
            if not targets:
                return [END]
        chosen = []
        for target in rng.sample(targets, rng.randint(0 if len(seen) < BUDGET else 1, len(targets))):
            sends = target != END and rng.random() < 0.3
            chosen += [(target, rng.randrange(100)) for _ in range(rng.randint(1, 3))] if sends else [target]
        return chosen


def generate(seed):
    rng = random.Random(seed)
    nodes = list("abcdefg"[: rng.randint(2, 7)])
    edges = []
    for index, node in enumerate(nodes):
        for source in rng.sample([START, *nodes[:index]], rng.randint(1, min(index + 1, 3))):
            edges.append(
                (source, node, rng.choice(["always", "always", "router", "router" if source == START else "goto"]))
            )
    for _ in range(rng.randint(0, 3)):
        low, high = sorted(rng.choices(nodes, k=2))
        edges.append((high, low, rng.choice(["router", "goto"])))
    edges += [(node, END, rng.choice(["always", "router"])) for node in nodes if rng.random() < 0.2]
    edges = list(dict.fromkeys(edges))
    rng.shuffle(nodes)
    rng.shuffle(edges)
    # The builder declares `to` with its node, and all of a router's targets together.
    gotos = [edge for node in nodes for edge in edges if edge[0] == node and edge[2] == "goto"]
    rest = []
    for edge in (edge for edge in edges if edge[2] != "goto" and edge not in rest):
        rest += [e for e in edges if e[0] == edge[0] and e[2] == "router"] if edge[2] == "router" else [edge]
    return Program(seed, nodes, gotos + rest)
