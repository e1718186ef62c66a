"""The second kind of history: several runs share a thread or two, and are queued, cancelled, replaced and resumed.

No reference can say how this ends, since that depends on when each cancel comes. `audit.py` has what must hold anyway.
"""

import asyncio
from contextlib import suppress
from datetime import timedelta

from perdure import InvalidInput, Limits, ThreadBusy
from perdure_checkpoint.storage.rows import UNFINISHED, Tree

from .audit import Audit
from .history import History
from .office import LETTER, Office


class BusyThreads(History):
    def __init__(self, seed, backend):
        world = Office(seed, backend)
        super().__init__(world, list(world.threads))
        world.on_commit, world.on_poison = self._committed, self._poisoned
        self._audit = Audit(world)
        self._to_hand_in = [t for t in world.tickets.values() for _ in range(2 if t.way == "key" else 1)]
        self._handing_in = []  # processes and tickets
        self._cancel_odds = self.luck.choice([0, 0.02, 0.06])  # for each commit
        self._eagerness = self.luck.choice([0.05, 0.5, 0.9])  # to hand in a ticket while other runs are unfinished
        self._tree = Tree([], [])

    def _look(self):
        if self._tree.questions is None:
            self._tree = Tree(self._tree.runs, self.backend.questions())
            for root in (row for row in self._tree.runs if not row.parent_id and self.world.person.withdrawn):
                self.world.person.check_inbox(self.backend.tree(root.id))
        return self._tree

    def _is_over(self, tree):
        is_handing_in = self._to_hand_in or self._handing_in
        return not (is_handing_in or _unfinished(tree) or self._failed(tree))

    def _is_in_hand(self, tree):
        return any(row.owner and self.backend.is_alive(row.owner) for row in _unfinished(tree))

    def _judge(self):
        self._audit.judge(self._roots(), self._results)

    def _failed(self, tree):
        """The failed runs that no other has followed."""
        last = {row.thread: row for row in tree.runs if row.head and not row.parent_id}
        return [row for row in last.values() if row.status == "failed"]

    # What comes out of the blue.

    def _committed(self):
        world = self.world
        self._tree = Tree(self.backend.runs()[::-1], None)
        self._audit.watch(self._tree.runs)
        if world.strikes("cancels at a random moment", self._cancel_odds):
            world.timeline.at(world.timeline.now + world.timeline.lag(), None, self._interject, self._cancel_any)
        elif self._to_hand_in and self.luck.random() < 0.05 * self._eagerness:
            world.timeline.at(world.timeline.now + world.timeline.lag(), None, self._interject, self._hand_in)

    def _interject(self, move):
        """From any process, whatever its operators are in the middle of."""
        if living := [each for each in self.world.processes if not each.disowned and not each.engine.closing]:
            process = self.luck.choice(living)

            async def interject():
                await self._attempt(move(process))
                self._stir()

            self._employ(process, interject())

    def _poisoned(self, process):
        self.counts["processes killed by a node"] += 1
        self.world.note("process", self.world.processes.index(process), "is killed by a node")
        if not process.disowned and not process.engine.closing:  # or else another has taken its place already
            self._boot_soon()
        self._kill(process)

    def _kill(self, process):
        super()._kill(process)
        for _, ticket in [each for each in self._handing_in if each[0] is process]:
            self._handing_in.remove((process, ticket))
            self._to_hand_in += [ticket] * (ticket.way == "key")

    # Moves.

    async def _operate(self, process):
        await super()._operate(process)
        await asyncio.sleep(0.02)  # for the steps that outlive a cancel

    def _next_move(self, process, tree):
        rt, luck, world, unfinished = process.rt, self.luck, self.world, _unfinished(tree)
        if self._to_hand_in and (world.is_rush or luck.random() < (self._eagerness if unfinished else 0.7)):
            return self._hand_in(process)
        if (failed := self._failed(tree)) and luck.random() < 0.6:
            return self._deal_with(process, luck.choice(failed))
        if world.unsent and luck.random() < 0.7:
            name = world.unsent.pop()
            return self._signal(process, world.ticket_of(name).thread, name)
        if tree.questions and luck.random() < 0.8 and (reply := world.person.reply(rt, luck.choice(tree.questions))):
            return reply
        if (thread := self._wants_letter(tree)) and luck.random() < 0.7:
            return self._send_letter(process, thread)
        if unfinished and world.strikes("runs with other labels", 0.03):
            return self._intrude(process, luck.choice(unfinished).thread)
        if not unfinished or (self._is_in_hand(tree) and luck.random() < 0.7):
            return None
        roll = 1 if world.is_rush else luck.random()
        if roll < 0.3:
            return self._wait(process, luck.choice(unfinished))
        if roll < 0.6:
            return self._serve("recover", rt.recover)
        return self._serve("work", rt.work, luck.choice([1, 32]), until_idle=True)

    async def _hand_in(self, process, ticket=None):
        """Only a ticket with a key is handed in again when nobody can tell whether it went."""
        if not (ticket or self._to_hand_in):
            return None
        ticket = ticket or self._to_hand_in.pop(self.luck.choice([0, 0, -1]))
        self._handing_in.append((process, ticket))
        self.world.note("hand in", ticket.name, ticket.way, "on", ticket.thread)
        again = ticket.way == "key"
        try:
            run = await self._start(process.rt, ticket)
            again = False
        except ThreadBusy:
            assert ticket.way == "reject", f"{ticket.name} was refused, though its way is to {ticket.way}"
            self.counts["runs refused by a held thread"] += any(row.holds for row in self._failed(self._tree))
            ticket.way, again = self.luck.choice(["reject", "queue", "replace"]), True
            raise
        finally:
            if not process.loop.dead:
                self._handing_in.remove((process, ticket))
                self._to_hand_in += [ticket] * again
        self.counts["keys that were submitted again"] += bool(ticket.run_ids)
        ticket.run_ids.add(run.id)
        return run

    async def _start(self, rt, ticket):
        given = {"log": [ticket.name]} if ticket.graph is self.world.graph else ticket.name
        options = {"thread": ticket.thread, "limits": Limits(concurrency=self.luck.choice([1, 256, 256]))}
        tenants = self.world.tenants
        options["context"] = tenants.context(ticket.name)
        if not self._has_runs(ticket.thread) or self.luck.random() < 0.5:  # or else it inherits them
            options["labels"] = tenants.labels(ticket.thread)
        if ticket.way in ("submit", "key"):
            key = f"{ticket.thread} {ticket.name}" if ticket.way == "key" else None
            at = timedelta(seconds=ticket.delay) if ticket.delay else None
            ticket.earliest = ticket.earliest or (at and self.world.timeline.now + ticket.delay)
            run = await rt.submit(ticket.graph, given, key=key, at=at, priority=ticket.priority, **options)
            tenants.note_order(run.id, ticket.priority, ticket.earliest)
            return run
        if ticket.way == "replace":
            self._audit.replacing.add(ticket.thread)
        run = await rt.run(ticket.graph, given, on_busy=ticket.way, **options)
        assert run.status != "pending" or ticket.way == "queue", f"{ticket.name} was left in the queue"
        return run

    def _has_runs(self, thread):
        return any(row.thread == thread for row in self._tree.runs)

    async def _intrude(self, process, thread):
        """Another tenant names the thread, and would replace its run."""
        graph, labels = self.world.threads[thread], {"tenant": "a stranger"}
        given = {"log": []} if graph is self.world.graph else "Hello"
        try:
            await process.rt.run(graph, given, thread=thread, on_busy="replace", labels=labels)
        except InvalidInput as error:
            assert "other labels" in str(error), error
        else:
            raise AssertionError(f"a run with other labels was let onto {thread}")

    async def _deal_with(self, process, failed):
        is_hopeless = "was cancelled" in failed.error  # a child of it, which is final
        if not is_hopeless:
            self._require_bad_luck(failed)
        roll = self.luck.random()
        if roll < 0.25 and self.world.strikes("tries to run beside a failed run", 1):
            way = self.luck.choice(["reject", "reject", "reject", "queue", "replace"])
            return await self._hand_in(process, self.world.new_ticket(failed.thread, way))
        if roll > 0.8 or is_hopeless:
            self.counts["cancels of a failed run"] += 1
            return await self._cancel(process, failed)
        if "CrashLimit" in failed.error:
            self.world.mended.update(log[-1] for log in self.world.views[failed.id])
        self.counts["resumes"] += 1
        self.world.note("resume", failed.id)
        try:
            return await process.rt.resume(failed.id)
        except InvalidInput as error:
            row = self.backend.run(failed.id)
            assert not row.holds and ("was cancelled" in str(error) or "was followed" in str(error)), error

    async def _cancel_any(self, process):
        rows = [row for row in self._tree.runs if row.status in UNFINISHED]
        if rows := rows if self.luck.random() < 0.3 else [row for row in rows if not row.parent_id]:
            row = self.luck.choice([*rows, *(row for row in rows if row.head)])
            self.counts[f"cancels of a {'child' if row.parent_id else row.status} run"] += 1
            return await self._cancel(process, row)

    async def _cancel(self, process, row):
        self.world.note("cancel", row.id, "from process", self.world.processes.index(process))
        self._audit.cancelling.add(row.id)
        run = await process.rt.cancel(row.id)
        assert run.status in ("cancelled", "completed"), f"cancel left run {run.id} {run.status}"
        return run

    def _wants_letter(self, tree):
        """A thread on which a run waits for a letter, or now and then one that will only keep it."""
        if not self.world.letters and self.luck.random() < 0.05:
            return self.luck.choice(self.threads)
        for row in (row for row in tree.runs if row.status == "waiting"):
            if any(listener.name == LETTER for listener in self.backend.listeners(row.id)):
                return next(root.thread for root in tree.runs if root.id == row.root_id)

    async def _send_letter(self, process, thread):
        letters = self.world.letters
        letters[value := f"letter {len(letters)}"] = False
        self.world.note("send", value, "to", thread)
        run = await process.rt.signal(thread, LETTER, value, labels=self.world.tenants.labels(thread))
        letters[value] = True
        return run

    async def _wait(self, process, row):
        with suppress(TimeoutError):  # it waits through signals, which this operator may be the one to send
            return await self._serve("wait", process.rt.wait, row.id, 0.03)

    async def _serve(self, how, method, *args, **options):
        self.counts[f"queues served by {how}"] += any(row.status == "pending" for row in self._tree.runs)
        return await method(*args, **options)


def _unfinished(tree):
    return [row for row in tree.runs if not row.parent_id and row.status in UNFINISHED]
