"""Random workflows. What a node or router does is a pure function of the seed and of what it sees."""

import functools
import random
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from perdure import END, START

BUDGET = 9  # once a branch has seen this many writes, it only goes forward

# What a task does on its way, and how often. The first five are steps.
STEPS = {"once": 24, "idempotent": 8, "recover": 10, "retry": 8, "refused": 4}
WAITS = {"ask": 5, "sleep": 2, "signal": 2, "now": 1}
NESTS = {"gather": 7, "child": 4}
DEPTH = 2


class Act(NamedTuple):
    kind: str
    label: str
    plain: bool  # a step's function is not async
    timed: bool  # it has a timeout, which it sometimes passes
    anonymous: bool  # it has no arguments, so only its coroutine and its place tell it from others
    parts: list  # the labels of scripts that run side by side, as coroutines or as tasks of a child run


def label_of(node, seen):
    return f"{node}{zlib.crc32(repr(seen).encode()):x}"


def fold(old, new):
    """A reducer whose result depends on the order of its updates."""
    return (old * 31 + new) % 1_000_003


@dataclass
class Program:
    seed: int
    nodes: list
    edges: list  # source, target and kind, in the order added
    busy: float = 1  # the share of tasks that do more than return an update

    def __post_init__(self):
        self.script = functools.cache(self.script)

    def targets(self, node, kind):
        return [b for a, b, k in self.edges if a == node and k == kind]

    def script(self, label):
        """What a task or a coroutine does, in order."""
        rng = random.Random(f"{self.seed} script {label}")
        depth, acts = label.count("/"), []
        length = rng.choice([1, 1, 2]) if depth or rng.random() < self.busy else 0
        kinds = STEPS | WAITS | (NESTS if depth < DEPTH else {})
        for index, kind in enumerate(rng.choices(list(kinds), kinds.values(), k=length)):
            width = rng.randint(1, 2) + (kind == "gather") if kind in NESTS else 0
            parts = [f"{label}.{index}/{part}" for part in range(width)]
            acts.append(Act(kind, f"{label}.{index}", *(rng.random() < odds for odds in (0.4, 0.2, 0.15)), parts))
        return acts

    def effects(self, label):
        """The labels of all the steps that a script makes."""
        for act in self.script(label):
            yield from [act.label] if act.kind in STEPS else (e for part in act.parts for e in self.effects(part))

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
