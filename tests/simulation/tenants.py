"""Whom each run is for and when: its labels, context, `deps_for`, delay and priority, and what must hold of them."""

import random
from dataclasses import dataclass

from .service import Flaky


@dataclass(eq=False)
class Session:
    """One entry of `deps_for`. Nodes get only its number, since all text that deps can reach is kept secret."""

    process: object
    run_id: str
    is_open: bool = True
    is_leaving: bool = False  # a history may end before it has left, if its run was given up


class Tenants:
    def __init__(self, world):
        self._world = world
        rng = random.Random(f"{world.program.seed} tenants")
        self._has_labels, self._has_context = rng.random() < 0.6, rng.random() < 0.6
        self.deps_for = self._open_session if rng.random() < 0.4 else None
        self._odds = rng.choice([0, 0.1, 0.3])  # that `deps_for` raises
        self._sessions = []
        self._orders = {}  # by a root run's id: its priority, and the earliest that it may start

    def labels(self, thread):
        return {"tenant": thread} if self._has_labels else {}

    def context(self, ticket):
        return {"ticket": ticket} if self._has_context else None

    def note_order(self, run_id, priority, earliest):
        self._orders.setdefault(run_id, (priority, earliest))

    async def _open_session(self, run):
        world, process = self._world, self._world.timeline.current.process
        thread = run.thread if run.thread != run.id else run.labels.get("tenant")  # a background run has its own
        world.require(run.labels == self.labels(thread), f"deps_for was given the labels {run.labels}")
        await world.dawdle()
        if world.strikes("errors on entering deps_for", self._odds):
            raise Flaky
        world.counts["entries of deps_for"] += 1
        world.counts["entries of deps_for after a wait"] += any(
            (each.process, each.run_id) == (process, run.id) for each in self._sessions
        )
        self._sessions.append(session := Session(process, run.id))
        try:
            yield len(self._sessions) - 1
            session.is_leaving = True
            await world.dawdle()
        finally:
            session.is_open = False
        if world.strikes("errors on leaving deps_for", self._odds):
            raise Flaky

    def check_task(self, ctx, ticket):
        """A task of any run in the tree is about to begin."""
        world, root = self._world, self._world.backend.run(ctx._attempt.host.row.root_id)
        if root:  # or else its first commit was lost, which the judge of the journals objects to
            world.require(ctx.labels == self.labels(root.thread), f"a task was given the labels {ctx.labels}")
        world.require(ctx.context == self.context(ticket), f"a task of {ticket} was given the context {ctx.context}")
        self.check_deps(ctx._attempt)

    def check_deps(self, attempt):
        """Work that has been given up may outlast its session. No other may."""
        if self.deps_for and not attempt.closed:
            world, number = self._world, attempt.host.deps
            session = None if number is None else self._sessions[number]
            ours = world.timeline.current.process, attempt.host.row.root_id
            world.require(session and (session.process, session.run_id) == ours, "a task was given another's deps")
            world.require(session and session.is_open, "deps_for was left while a task was using it")

    def check_claim(self, due, taken):
        """A worker has taken some of the runs that were due."""
        left, taken = ([self._orders[i][0] for i in ids if i in self._orders] for ids in (due - taken, taken))
        if left and taken:
            self._world.counts["claims that went by priority"] += min(left) < max(taken)
            self._world.require(max(left) <= min(taken), "a worker passed over a run of a higher priority")

    def judge(self, roots, stored):
        """`stored` are the records of every run, in order."""
        world = self._world
        entered = (each for each in self._sessions if each.is_open and not each.is_leaving)
        for session in (each for each in entered if not each.process.loop.dead):
            assert session.run_id in session.process.engine.ownership.active, "deps_for was entered and never left"
        for root in roots:
            expected = self.labels(root.thread), world.catalog.get(root.id).context
            for run in (world.catalog.get(row.id) for row in world.backend.tree(root.id).everyone):
                assert (run.labels, run.context) == expected, f"run {run.id} has {run.labels} and {run.context}"
                world.counts["children that inherited labels"] += bool(run.labels) and run.id != root.id
            began = next((each.at for each in stored if each.run_id == root.id), None)
            if began and (earliest := self._orders.get(root.id, (0, None))[1]):
                world.counts["delayed runs"] += 1
                assert began >= earliest, f"run {root.id} began before its time"
