"""The fifth kind of history: a node makes equal payments in retry loops and fallbacks, under asyncio timeouts.

In the other kinds each step has a label of its own. Here nothing but its place tells one payment from the next, and the
node's own pauses take another time on each try, so a timeout may find a replay anywhere.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from typing import NamedTuple, TypedDict

from perdure import START, Graph, Outcome, RunFailed, current_step
from perdure_graph.runs.questions import question_from

from .history import History
from .programs import Program
from .service import Flaky
from .world import State, World

PAYEES = "ann", "bob"
ONCE = "cy"  # whose one payment is alone in its retry loop, and so is never made twice


class Block(NamedTuple):
    kind: str
    parts: tuple = ()
    who: str = ""
    style: str = ""
    seconds: float = 0


class Order(TypedDict, total=False):
    number: int
    receipt: str


def block(rng, depth, leaves):
    kind = rng.choice([*leaves, *["steps", "steps", "retry", "fallback", "gather"] * min(depth, 2)])
    if kind in leaves:
        return Block(kind, who=rng.choice(PAYEES))
    count = {"steps": rng.randint(2, 4), "retry": 1}.get(kind, 2)
    parts = tuple(block(rng, depth - 1, leaves) for _ in range(count))
    if kind in ("retry", "fallback") and not any(name in shown(parts[0]) for name in PAYEES):
        return block(rng, depth, leaves)  # a timeout around no step is the node's own affair, and may go either way
    return Block(kind, parts, style=rng.choice(["timeout", "wait_for"]), seconds=rng.choice([0.002, 0.004, 0.008]))


def insisting(rng):
    payment = Block(rng.choice(["pay", "lose", "resend", "child", "child"]), who=ONCE)
    return Block(
        "retry", (payment,), style=rng.choice(["timeout", "wait_for"]), seconds=rng.choice([0.002, 0.008, 0.03])
    )


class Till(World):
    """Its node runs a few blocks, and asks a question after each."""

    def __init__(self, seed, backend):
        rng = random.Random(f"{seed} blocks")
        self.is_steady = rng.random() < 0.6  # or else the node's own work may fail, on any try
        leaves = ["pay", "pay", "pause"] if self.is_steady else ["pay", "pay", "pay", "pause", "risk"]
        self.blocks = [block(rng, 3, leaves) for _ in range(rng.randint(1, 2))]
        if rng.random() < 0.5:
            self.blocks[rng.randrange(len(self.blocks))] = insisting(rng)
        self.paid = {}  # the payee and the number of the block, by key
        self.answered = set()  # the numbers of the blocks that a person has seen the end of
        self.outlasted = set()  # the numbers of those with a coroutine that may go on after their end
        self.replayed = {}  # those of them that had ended when its latest try began, by process
        self.paid_before = {}  # the payments that had been made by then
        self.last_try = None
        super().__init__(Program(seed, [], [], busy=0), backend)
        self.note("blocks", *map(shown, self.blocks))

    def _graphs(self):
        self.graph = Graph("till", State)
        self.graph.add_node("pay", self._pay_all)
        self.graph.add_edge(START, "pay")
        self.child = Graph("teller", Order)
        self.child.add_node("pay", self._pay_and_stumble)
        self.child.add_edge(START, "pay")
        return [self.graph, self.child]

    async def _pay_and_stumble(self, order, ctx):
        receipt = await ctx.step("pay", pay, ONCE, order["number"], recover=look_up)
        if self.strikes("children that failed after a payment", 0.4):
            raise Flaky
        return {"receipt": receipt}

    async def _pay_all(self, state, ctx):
        self.note("task in process", self.processes.index(process := self.timeline.current.process))
        self.replayed[process], self.paid_before[process] = set(self.answered), set(self.paid.values())
        this_try = Payer(self, ctx)
        for this_try.number, each in enumerate(self.blocks):
            await this_try.run(each)
            await ctx.ask(str(this_try.number))
        self.last_try = this_try


class Payer:
    """One try at the node."""

    def __init__(self, world, ctx):
        self.world, self.ctx, self.number = world, ctx, 0
        self.receipts = set()

    async def run(self, block):
        match block.kind, block.parts:
            case "pay", _:
                self._keep(await self.ctx.step("pay", pay, block.who, self.number, recover=look_up))
            case "lose", _:
                self._keep(await self.ctx.step("pay", pay_and_lose, block.who, self.number, recover=look_up))
            case "resend", _:
                self._keep(await self.ctx.step("pay", pay_and_lose, block.who, self.number, idempotent=True))
            case "child", _:
                self._keep((await self.ctx.run(self.world.child, {"number": self.number})).state["receipt"])
            case "pause", _:
                await asyncio.sleep(self.world.luck.choice([0, 0.001, 0.006]) * self.world.luck.random())
            case "risk", _:
                if self.world.strikes("failures of a node's own work", 0.25):
                    raise Flaky
            case "steps", parts:
                for part in parts:
                    await self.run(part)
            case "gather", parts:
                try:
                    await asyncio.gather(*map(self.run, parts))
                except Flaky:
                    self.world.outlasted.add(self.number)  # by the other coroutine, which nothing cancels
                    raise
            case "retry", [body]:
                for _ in range(3):
                    with suppress(TimeoutError, Flaky, RunFailed):
                        return await self._limited(block, body)
            case "fallback", [body, other]:
                with suppress(TimeoutError):
                    return await self._limited(block, body)
                await self.run(other)

    def _keep(self, receipt):
        self.world.require(receipt not in self.receipts, f"two calls were given the receipt {receipt}")
        self.receipts |= {receipt} - {None}  # a person's word, for a call whose own retry came first

    async def _limited(self, block, body):
        try:
            if block.style == "wait_for":
                return await asyncio.wait_for(self.run(body), block.seconds)
            async with asyncio.timeout(block.seconds):
                await self.run(body)
        except TimeoutError:
            self.world.counts["rounds of payments that timed out"] += 1
            self.world.note("timed out")
            raise


async def pay(who, number):
    process, key = asyncio.get_running_loop().process, current_step().key
    world = process.world
    await world.dawdle()
    if key not in world.paid:
        world.note("effect", who, key)
        world.counts["equal payments"] += (who, number) in world.paid.values()
        # Where the node's own work failed, a replay may rightly come to a payment that was never made.
        is_wrong = number in world.replayed[process] - world.outlasted and (
            (who, number) in world.paid_before[process] or world.is_steady
        )
        world.require(not is_wrong, f"{who} was paid by a replay of a block that had ended")
        world.paid[key] = who, number
    await world.dawdle()
    return key


async def pay_and_lose(who, number):
    receipt = await pay(who, number)
    if asyncio.get_running_loop().process.world.strikes("lost replies that a node caught", 0.5):
        raise TimeoutError
    return receipt


async def look_up(key):
    return Outcome.done(key) if key in asyncio.get_running_loop().process.world.paid else Outcome.retry()


def shown(block):
    if not block.parts:
        return block.who if block.kind == "pay" else block.kind
    limit = f" {block.style} {block.seconds}" * (block.kind in ("retry", "fallback"))
    return f"({block.kind}{limit}: {' '.join(map(shown, block.parts))})"


class EqualCalls(History):
    """It ends once the run has completed, or has been stopped because a replay went another way."""

    def __init__(self, seed, backend):
        self.thread = f"seed {seed}"
        super().__init__(Till(seed, backend), [self.thread])

    def _look(self):
        return next((self.backend.tree(row.id) for row in self.backend.runs(thread=self.thread)), None)

    def _is_over(self, tree):
        was_resumed = any("a repeat of an earlier call" in question_from(row).prompt for row in tree.questions)
        return was_resumed or "ReplayMismatch" in (tree.runs[0].error or "") or tree.runs[0].status == "completed"

    def _is_in_hand(self, tree):
        return self.backend.is_alive(tree.runs[0].owner)

    def _next_move(self, process, tree):
        rt, world = process.rt, self.world
        if not tree:
            labels, context = world.tenants.labels(self.thread), world.tenants.context(world.ticket_name(""))
            return rt.submit(world.graph, {}, thread=self.thread, key=self.thread, labels=labels, context=context)
        if (root := tree.runs[0]).status == "failed":
            self._require_bad_luck(root)
            return rt.resume(root.id)
        for question in map(question_from, tree.questions):
            if "may be a retry" in question.prompt:  # of a call beside it
                world.counts["calls that may have been retries"] += 1
                world.outlasted.add(question.arguments["number"])
                return rt.answer(question.id, world.luck.choice([Outcome.done(), Outcome.retry()]))
            assert question.kind == "ask", f"a lookup could have settled this: {question.prompt}"
            world.answered.add(int(question.prompt))
            return rt.answer(question.id, "yes")
        return None if self._is_in_hand(tree) else rt.recover()

    def _judge(self):
        world, root = self.world, self._look().runs[0]
        is_complete = root.status == "completed"
        self.counts["replays that were stopped before a payment"] += not is_complete
        self.counts["runs of equal payments that completed"] += is_complete
        twice = [payment for payment, count in Counter(world.paid.values()).items() if count > 1 and ONCE in payment]
        assert not twice, f"a retry loop made the payments {twice} twice"
        if is_complete and world.is_steady:
            run = world.catalog.get(root.id)
            reported = {each.key for each in (*run.late_outcomes, *run.unknown_outcomes)}
            unseen = {key for key, (who, _) in world.paid.items() if who != ONCE} - world.last_try.receipts - reported
            assert not unseen, f"the node never got the receipts {unseen}, and the run does not list them"
