"""One history: processes race to finish some work while faults strike, and the result is then judged.

There are five kinds, in `single_run.py`, `busy_threads.py`, `undone_runs.py`, `steered_runs.py` and
`equal_calls.py`. Here is what they share.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import suppress

from perdure import AlreadyAnswered, Interrupted, NotFound, RunFailed, StorageError, ThreadBusy

from .acts import SHELF
from .journals import records_of
from .process import Process, snapshots_at_random, start_afresh
from .timeline import EPOCH

MOST_SECONDS, MOST_EVENTS = 300, 300_000
BAD_LUCK = ("Flaky", "Declined", "NoCourier", "longer than its timeout", "the store lost it", "CrashLimit")


class History(ABC):
    def __init__(self, world, threads):
        self.world, self.threads = world, threads
        self.backend, self.luck, self.counts = world.backend, world.luck, world.counts
        self._operators, self._idle, self._sending, self._results = [], [], {}, []
        self._booting = 0

    def run(self):
        """Raises at the first thing that is wrong. Either way, the backend is left empty."""
        world, timeline = self.world, self.world.timeline
        start_afresh(self.backend)
        with timeline.in_force(), snapshots_at_random(self.luck, world.odds.snapshot):
            try:
                self._play()
                self._judge()
                world.deaths.judge(stored := records_of(self.backend, roots := self._roots()))
                world.tenants.judge(roots, stored)
            finally:
                self._clear()

    @abstractmethod
    def _look(self):
        """The runs and their questions, as a `Tree`. None while there is no run."""

    @abstractmethod
    def _next_move(self, process, tree):
        """What an operator does next, to be awaited. None to rest."""

    @abstractmethod
    def _is_over(self, tree): ...

    @abstractmethod
    def _is_in_hand(self, tree):
        """Whether a living process is at work, so that the others may rest."""

    @abstractmethod
    def _judge(self): ...

    # Processes.

    def _play(self):
        timeline = self.world.timeline
        for _ in range(self.luck.choice([1, 2, 2, 3])):
            self._boot_soon()
        for _ in range(MOST_EVENTS):
            timeline.step()
            if timeline.errors:
                raise timeline.errors[0]
            if not self._operators and not self._booting:
                return
            if timeline.now > EPOCH + MOST_SECONDS:
                break
        raise AssertionError("the run never finished")

    def _boot_soon(self):
        self._booting += 1
        self.world.timeline.at(self.world.timeline.now + self.world.timeline.lag(), None, self._boot)

    def _boot(self):
        self._booting -= 1
        self.world.processes.append(process := Process(self.world))
        if odds := self.world.odds.death:
            process.loop.fuse = math.ceil(self.luck.expovariate(odds))
            process.loop.blow = lambda: self._strike(process)
        for _ in range(self.luck.choice([1, 1, 2])):
            self._employ(process, self._operate(process))

    def _employ(self, process, work):
        self._operators.append(operator := process.loop.create_task(work))
        operator.add_done_callback(self._operator_left)

    def _strike(self, process):
        world = self.world
        if world.strikes("owners wrongly believed dead", world.odds.freeze):
            process.disown()
            process.loop.frozen_until = world.timeline.now + self.luck.choice([0, 0.003, 0.03]) * self.luck.random()
        elif world.strikes("shutdowns", 0.15):
            process.engine.grace = self.luck.choice([0, 0.001, 1])
            process.loop.create_task(process.engine.drain()).add_done_callback(lambda _: self._kill(process))
        elif world.strikes("crashes", 1):
            self.counts["crashes inside a step"] += bool(process.calls or process.intents())
            self._kill(process)
        else:
            return
        world.note("process", world.processes.index(process), "is gone")
        self._boot_soon()
        self._stir()

    def _kill(self, process):
        process.kill()
        self._stir()
        self._operators = [operator for operator in self._operators if operator.get_loop() is not process.loop]
        self.world.unsent += self._sending.pop(process, [])

    def _operator_left(self, operator):
        operator.result()
        self._operators = [other for other in self._operators if other is not operator]
        process = operator.get_loop().process
        if process.disowned and not any(other.get_loop() is process.loop for other in self._operators):
            # Its late results and its threads get a moment more.
            self.world.timeline.at(self.world.timeline.now + 0.01 * self.luck.random(), None, self._kill, process)

    # Operators, who each do whatever the run seems to need, with no regard for one another.

    async def _operate(self, process):
        patience = 0.01
        while not process.disowned and not process.engine.closing:
            tree = self._look()
            if tree and self._is_over(tree):
                break
            if work := self._next_move(process, tree):
                await self._attempt(work)
            if work and (after := self._look()) != tree and not (after and self._is_in_hand(after)):
                patience = 0.01
                self._stir()
            else:
                await self._rest(patience * self.luck.random())
                patience = min(patience * 1.5, 1)
        self._stir()

    async def _attempt(self, work):
        """Make a move, and keep the runs that it returns."""
        try:
            run = await work
        except (AlreadyAnswered, ThreadBusy):
            self.counts["races lost"] += 1
        except (Interrupted, RunFailed, StorageError):
            pass
        else:
            self._results += run if isinstance(run, list) else [run] if run else []

    def _require_bad_luck(self, failed):
        world = self.world
        if "ReplayMismatch" in failed.error:
            assert world.person.expects_mismatch(failed.error), failed.error
            self.counts["mismatches over a list that shrank"] += 1
        else:
            assert any(sign in failed.error for sign in BAD_LUCK), failed.error
        if "longer than its timeout" in failed.error and not world.strikes("resumes after a timeout", 1):
            world.lift_timeouts()

    async def _signal(self, process, thread, name):
        """Sent again only if its sender cannot tell that it went."""
        self.counts["signals"] += 1
        self.world.note("signal", name)
        self._sending.setdefault(process, []).append(name)
        try:
            return await process.rt.signal(thread, name, self.luck.random(), labels=self.world.tenants.labels(thread))
        except (Interrupted, StorageError):
            self.world.unsent.append(name)
            raise
        finally:
            with suppress(KeyError):
                self._sending[process].remove(name)

    async def _rest(self, seconds):
        loop = asyncio.get_running_loop()
        self._idle.append(stirred := loop.create_future())
        loop.call_later(seconds, _wake, stirred)
        await stirred

    def _stir(self):
        """Wake every idle operator at about the same time, so that they race."""
        while self._idle:
            if not (stirred := self._idle.pop()).done():
                stirred.get_loop().call_soon_threadsafe(_wake, stirred)

    # Afterwards.

    def _roots(self):
        return [row for thread in self.threads for row in reversed(self.backend.runs(thread=thread))]

    def _clear(self):
        for process in self.world.processes:
            process.kill()
            process.loop.dispose()
        roots = self._roots()
        self.world.trace += [(r.at, "record", r.run_id, r.body) for r in records_of(self.backend, roots)]

        def remove():
            for root in reversed(roots):
                for row in self.backend.tree(root.id).everyone:
                    self.backend.cancel(row.id, self.world.timeline.now)
            for thread in self.threads:
                with suppress(NotFound):
                    self.backend.delete(thread, 2**62)

        self.backend.transact(remove)
        for key in self.world.store.keys(SHELF):
            self.world.store.delete(SHELF, key)


def require_same(what, found, expected):
    extra, lost = Counter(found) - Counter(expected), Counter(expected) - Counter(found)
    assert not extra and not lost, f"of the reference's {what}, {list(lost)} were lost, and {list(extra)} are extra"


def _wake(future):
    if not future.done():
        future.set_result(None)
