"""The rules for views and joins, interpreted as plainly as possible: one task at a time, and no storage."""

import functools
import itertools
import zlib
from dataclasses import dataclass

from perdure import END, START

from .programs import fold, label_of

MOST_TASKS = 30


class Conflict(Exception):
    pass


class TooLong(Exception):
    """The program loops for ever, or for longer than a simulation is worth."""


@dataclass(eq=False)
class Write:
    update: dict
    ancestors: list


@dataclass(eq=False)
class Arrival:
    source: str
    node: str
    history: list
    scope: dict
    rank: tuple
    plain: bool
    args: list


def state_of(history):
    state = {"log": [], "digest": 0, "flag": None}
    for write in history:
        state["log"] = state["log"] + write.update["log"]
        if "digest" in write.update:
            state["digest"] = fold(state["digest"], write.update["digest"])
    writes = [write for write in history if "flag" in write.update]
    flags = {write.update["flag"] for write in writes if not any(write in other.ancestors for other in writes)}
    if len(flags) > 1:
        raise Conflict
    return state | {"flag": flags.pop()} if flags else state


def merged(histories):
    return list(dict.fromkeys(write for history in histories for write in history))


class Interpreter:
    def __init__(self, program):
        self.program, self.arrivals, self.tasks = program, [], []
        self.ids = itertools.count()
        self.reach, self.fork = functools.cache(self.reach), functools.cache(self.fork)

    def run(self):
        """The final state. Afterwards `tasks` has a label for each task that ran."""
        self.route(START, [], [None], {START: next(self.ids)}, (0, 0))
        for _ in range(MOST_TASKS):
            if all(arrival.node == END for arrival in self.arrivals):
                return state_of(merged(arrival.history for arrival in self.in_order(self.arrivals)))
            self.activate(self.next_gathering())
            if len(self.tasks) > MOST_TASKS:
                break
        raise TooLong

    def reach(self, start, avoiding=None):
        """The nodes that one edge or more lead to, without passing through `avoiding`."""
        found, frontier = set(), {start} - {avoiding}
        while frontier:
            frontier = {b for a, b, _ in self.program.edges if a in frontier} - found - {avoiding}
            found |= frontier
        return found

    def fork(self, node):
        dominators = [other for other in self.program.nodes if other != node and node not in self.reach(START, other)]
        return min(dominators, key=lambda other: -len(self.reach(START, other)), default=START)

    def next_gathering(self):
        gatherings = {}
        for arrival in self.arrivals:
            if arrival.node != END:
                gatherings.setdefault((arrival.node, arrival.scope[self.fork(arrival.node)]), []).append(arrival)

        def waits_for(key):
            node, activation = key
            fork = self.fork(node)
            return {
                other
                for other, theirs in gatherings.items()
                if other != key and theirs[0].scope.get(fork) == activation and node in self.reach(other[0], fork)
            }

        behind = {key: waits_for(key) for key in gatherings}
        for _ in gatherings:
            behind = {key: others.union(*(behind[other] for other in others)) for key, others in behind.items()}
        free = [key for key in gatherings if all(key in behind[other] for other in behind[key])]
        first = min(free, key=lambda key: (self.program.nodes.index(key[0]), min(a.rank for a in gatherings[key])))
        return self.in_order(gatherings[first])

    def in_order(self, arrivals):
        pairs = [edge[:2] for edge in self.program.edges]

        def place(arrival):
            if (arrival.source, arrival.node) in pairs:
                return pairs.index((arrival.source, arrival.node))
            return len(pairs) + next((i for i, pair in enumerate(pairs) if pair[1] == arrival.source), -1)

        return sorted(arrivals, key=lambda arrival: (place(arrival), arrival.rank))

    def activate(self, arrivals):
        self.arrivals = [arrival for arrival in self.arrivals if arrival not in arrivals]
        node, history = arrivals[0].node, merged(arrival.history for arrival in arrivals)
        log, inputs = state_of(history)["log"], []
        for arrival in arrivals:
            inputs += [log] * (arrival.plain and not any(seen is log for seen in inputs))
            inputs += [[arg] for arg in arrival.args]
        self.tasks += [label_of(node, seen) for seen in inputs]
        writes = [Write(self.program.update(node, seen), history) for seen in inputs]
        gotos = [self.program.choose(node, "goto", seen) for seen in inputs] or [None]
        rank = (1 + max(arrival.rank[0] for arrival in arrivals), zlib.crc32(node.encode(), arrivals[0].rank[1]))
        self.route(node, history + writes, gotos, arrivals[0].scope | {node: next(self.ids)}, rank)

    def route(self, node, history, gotos, scope, rank):
        program, log = self.program, state_of(history)["log"]
        choices = [("goto", goto) for goto in gotos if goto is not None]
        if None in gotos:
            choices += [("always", [target]) for target in program.targets(node, "always")]
            if program.targets(node, "router"):
                choices.append(("router", program.choose(node, "router", log)))
        sent = {}

        def to(target):
            return sent.setdefault(target, Arrival(node, target, history, scope, rank, False, []))

        for kind, chosen in choices:
            if not chosen and len(program.targets(node, kind)) == 1:
                to(program.targets(node, kind)[0])
            for item in chosen:
                if isinstance(item, tuple):
                    to(item[0]).args.append(item[1])
                else:
                    to(item).plain = True
        self.arrivals += sent.values() or [to(END)]
