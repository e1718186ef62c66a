"""Random workflows. What a node or router does is a pure function of the seed and of what it sees."""

import functools
import random
import zlib
from dataclasses import dataclass
from typing import NamedTuple

from perdure import END, START

BUDGET = 9  # once a branch has seen this many writes, it only goes forward

# What a task does on its way, and how often.
STEPS = {"once": 16, "idempotent": 8, "recover": 7, "retry": 6, "refused": 3}
WAITS = {"ask": 4, "sleep": 2, "signal": 2, "now": 1}
ROUTINES = {"timed ask": 3, "increment": 3, "put": 2, "read": 3, "spend": 3, "payees": 3, "checkout": 5}
CONTESTS = {"queue": 4, "race": 9, "deadline": 4}
NESTS = {"gather": 5, "lock": 4, "child": 4}
DEPTH = 2

# How a step's function learns whom to pay. `forms.py` has each. The payee of a closed form is in no plain argument.
CLOSED_FORMS = ["closure", "default", "dataclass method", "method", "object"]
NAMED_FORMS = ["argument", "argument", "client", "growing list", "call_id", *CLOSED_FORMS]
FORMS = ["anonymous", "anonymous", *NAMED_FORMS]

STYLES = {
    "checkout": ["refund", "refund", "alert"],
    "child": ["plain", "plain", "call_id"],
    "deadline": ["wait_for", "timeout"],
    "lock": ["lock as argument", "lock in closure", "semaphore as argument", "semaphore in closure"],
    "queue": ["equal workers", "numbered workers"],
    "race": ["wait", "as_completed", "task group"],
}
RIVALS = ["step", "step", "rival", "ask", "signal", "sleep"]  # in a race. A "rival" is a child run

MAYBE = "~"  # in the label of whatever happens or not as timing and luck decide


class Act(NamedTuple):
    kind: str
    label: str
    style: str = ""  # a step's form, or one of the kind's `STYLES`
    plain: bool = False  # a step's function is not async
    timed: bool = False  # it has a timeout, which it sometimes passes
    keyed: bool = True  # it reads its idempotency key, which an idempotent step need not
    twist: bool = False  # each kind that has two ways to go says what this means
    seconds: float = 0.01  # of a timer; or the most that a slow step takes
    parts: tuple = ()  # the labels of scripts that run side by side, as coroutines or as tasks of a child run
    acts: tuple = ()  # what it is made of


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
        kinds = STEPS | WAITS
        if MAYBE not in label:  # a child that may be cancelled halfway does nothing that is counted at the end
            kinds |= ROUTINES | (CONTESTS | NESTS if depth < DEPTH else {})
        for kind in rng.choices(list(kinds), kinds.values(), k=length):
            if kind == "checkout" and depth < DEPTH and rng.random() < 0.3:  # which its clean-up puts in doubt
                acts.append(_act(rng, "child", f"{label}.{len(acts)}"))
            acts.append(_act(rng, kind, f"{label}.{len(acts)}"))
            if not depth and kind not in WAITS and rng.random() < 0.3:  # so that it is replayed even with no fault
                acts.append(Act(rng.choice(["ask", "sleep"]), f"{label}.{len(acts)}"))
        return acts

    def effects(self, label):
        """The labels of all the steps that a script is sure to make."""
        for act in self.script(label):
            yield from (step.label for step in (act, *act.acts) if step.kind in STEPS and MAYBE not in step.label)
            yield from (effect for part in act.parts for effect in self.effects(part))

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


def _act(rng, kind, label):
    if kind in STEPS:
        return _step(rng, label, [kind], FORMS)
    act = Act(kind, label, rng.choice(STYLES.get(kind, [""])), twist=rng.random() < 0.5)
    sequel = _step(rng, f"{label}{MAYBE}", ["once", "idempotent"], FORMS)
    match kind:
        case "gather" | "lock" | "child":
            width = rng.randint(1, 2) + (kind != "child")
            return act._replace(parts=tuple(f"{label}/{part}" for part in range(width)))
        case "timed ask":
            return act._replace(seconds=rng.choice([0.002, 0.01, 0.05]))
        case "read":  # a failed step that is safe to repeat, and has no key, lets the next try read afresh
            return act._replace(acts=(sequel._replace(keyed=True),))
        case "payees":
            step = _step(rng, label, ["once", "once", "recover"], CLOSED_FORMS)
            return act._replace(acts=tuple(step._replace(label=f"{label}-{who}") for who in "abc"[: rng.randint(2, 3)]))
        case "checkout":
            kinds = {"-charge": ["once", "recover"], "-ship": ["once", "idempotent"], f"{MAYBE}{act.style}": ["once"]}
            steps = (_step(rng, label + role, among, NAMED_FORMS) for role, among in kinds.items())
            return act._replace(acts=tuple(step._replace(timed=False) for step in steps))
        case "queue":
            jobs = range(rng.randint(2, 4))
            return act._replace(acts=tuple(_step(rng, f"{label}-{job}", STEPS, NAMED_FORMS) for job in jobs))
        case "race":
            kinds = enumerate(rng.sample(RIVALS, rng.choice([2, 2, 3])))
            return act._replace(acts=(*(_rival(rng, kind, f"{label}{MAYBE}{n}") for n, kind in kinds), sequel))
        case "deadline":
            return act._replace(
                seconds=rng.choice([0.001, 0.003]), acts=(_rival(rng, "step", f"{label}{MAYBE}0"), sequel)
            )
    return act


def _step(rng, label, kinds, forms):
    kind = rng.choice(list(kinds))
    keyed = kind != "idempotent" or rng.random() < 0.5
    return Act(kind, label, rng.choice(forms), rng.random() < 0.4, rng.random() < 0.2, keyed, seconds=0)


def _rival(rng, kind, label):
    if kind == "step":
        step = _step(rng, label, ["once", "once", "idempotent", "recover"], NAMED_FORMS)
        return step._replace(timed=False, seconds=rng.choice([0, 0.004, 0.02]))
    parts = (f"{label}/0",) if kind == "rival" else ()
    return Act(kind, label, twist=rng.random() < 0.7, seconds=rng.choice([0.001, 0.004, 0.02]), parts=parts)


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
