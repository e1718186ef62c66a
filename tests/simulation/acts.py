"""One try at a task: it performs a script through `ctx`, as ordinary code would, and checks what it is given.

Here are the acts that go one call at a time. Those that need coroutines are in `coroutines.py`.
"""

import sys

from perdure import Retry, StepFailed, Usage
from perdure_graph.calls.steps.changes import LOST

from . import coroutines
from .forms import Invoice, Row, function_and_arguments
from .programs import STEPS
from .service import CALLER, Declined, NoCourier, Refused

SHELF = ("simulated",)  # the namespace in the store


class Try:
    def __init__(self, world, ctx):
        self.world, self.ctx, self.process = world, ctx, world.timeline.current.process
        self.task = ctx.run_id, ctx._attempt.task.id
        self.steps = {}  # by label: the act, and what to do just before it takes effect
        self.invoices = {}  # by label, the object of a step's last call
        CALLER.set(self)

    def name(self, label):
        """Two tasks may have one script. This tells their acts apart."""
        return f"{label}@{self.task[0][:6]}.{self.task[1]}"

    async def perform(self, label):
        for act in self.world.program.script(label):
            await self.world.dawdle()
            if act.kind in STEPS:
                self.same(act, await self.step(act))
            elif act.kind in coroutines.ACTS:
                await (self._in_turn(act) if isinstance(self.ctx, Blocking) else self._act(coroutines.ACTS, act))
            else:
                await self._act(ACTS, act)

    def begin(self, act):
        """True the first time."""
        world, name = self.world, self.name(act.label)
        if name not in world.begun:
            world.begun[name] = act
            return True
        what = "step" if act.kind in STEPS else act.kind
        world.counts[f"replays of {what}: {act.style}" if act.style else f"replays of {what}"] += 1
        return False

    def same(self, act, result):
        first = self.world.results.setdefault(self.name(act.label), result)
        self.world.require(first == result, f"{act.label} changed its result on replay")

    def call(self, act, name=None, on_effect=None, **options):
        """The bare `ctx.step`, to be awaited."""
        self.begin(act)
        self.steps[act.label] = act, on_effect
        if sys.exception() and not options.get("undoes_nothing"):
            self.world.person.cleaned_up.add(self.task)
        fn, *arguments = function_and_arguments(act, self.process)
        self.invoices[act.label] = getattr(fn, "__self__", arguments[0] if arguments else None)
        return self.ctx.step(
            name or act.kind,
            fn,
            *arguments,
            idempotent=act.kind == "idempotent",
            recover=self.world.service.recover if act.kind == "recover" else None,
            retry=Retry(delay=0.001, on=Declined) if act.kind == "retry" else None,
            timeout=0.002 if act.timed else None,
            **options | ({"call_id": act.label} if act.style == "call_id" else {}),
        )

    async def step(self, act, name=None, on_effect=None, **options):
        try:
            receipt = self.own(act, await self.call(act, name, on_effect, **options))
        except (Refused, StepFailed) as error:
            if isinstance(error, StepFailed) and "it was refused" not in str(error):  # as `Outcome.failed` put it
                raise
            self.world.require(act.kind == "refused", f"{act.label} got another step's error")
        else:
            self._require_kept(act, receipt)
            return receipt

    def _require_kept(self, act, receipt):
        """An invoice has its receipt on every try, unless the step's outcome came from a person or from `recover`."""
        if isinstance(invoice := self.invoices[act.label], Invoice | Row):
            calls = self.ctx._attempt.task.calls.values()
            was_settled = any(call.result == [receipt] and LOST in (call.changes or ()) for call in calls)
            self.world.require(invoice.receipt == receipt or was_settled, f"the invoice {act.label} lost its receipt")
            self.world.counts["receipts that an invoice kept"] += invoice.receipt == receipt

    def own(self, act, result):
        """A receipt or an answer, which starts with what it is for."""
        mine = result.startswith((f"{act.label} ", f"{self.name(act.label)} "))
        self.world.require(mine, f"{act.label} got the result {result}")
        return result

    async def follow(self, act, branch, on_effect=None):
        """Make the step that depends on how an act went. Once that has taken effect, the act may go no other way."""
        world, name, sequel = self.world, self.name(act.label), act.acts[-1]
        world.note("branch", name, branch)
        # An owner that was replaced may see what it likes, as long as nothing comes of it.
        settled = branch if self.process.disowned else world.branches.get(name, branch)
        world.require(settled == branch, f"the {act.kind} {act.label} went to {settled}, and on replay to {branch}")

        def settle():
            first = world.branches.setdefault(name, branch)
            world.require(first == branch, f"the {act.kind} {act.label} had effects of both {first} and {branch}")
            if on_effect:
                on_effect()

        sequel = sequel._replace(label=f"{sequel.label}>{branch}")
        self.same(sequel, await self.step(sequel, on_effect=settle))

    async def _act(self, acts, act):
        if self.begin(act) and act.kind == "signal":
            self.world.unsent.append(self.name(act.label))
        self.same(act, await acts[act.kind](self, act))

    async def _in_turn(self, act):
        """What a plain node makes of an act for coroutines: the same work in sequence, and no races."""
        for part in act.parts:
            await self.perform(part)
        for job in act.acts if act.kind == "queue" else ():
            self.same(job, await self.step(job))


class Blocking:
    """A plain node's `ctx`, or its store, for code that was written to await it."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        found = getattr(self._target, name)

        async def call(*args, **options):
            return found(*args, **options)

        return Blocking(found) if name == "store" else call if callable(found) else found


# Each of these returns what must be the same on every replay.


async def ask(me, act):
    return me.own(act, await me.ctx.ask(me.name(act.label)))


async def timed_ask(me, act):
    world, name = me.world, me.name(act.label)
    _, earliest = world.person.timeouts.setdefault(name, (act.seconds, world.timeline.now + act.seconds))
    try:
        answer = me.own(act, await me.ctx.ask(name, timeout=act.seconds))
    except TimeoutError:
        world.counts["questions that expired"] += 1
        world.require(world.timeline.now >= earliest, f"{act.label} expired early")
        answer = None

    def verdict():
        assert world.person.accepted.get(name, answer) == answer, f"{act.label} never got the answer that was accepted"

    world.verdicts[name] = verdict
    return answer


async def signal(me, act):
    return await me.ctx.wait_for(me.name(act.label))


async def sleep(me, act):
    await me.ctx.sleep(act.seconds)


async def now(me, act):
    return await me.ctx.now()


async def child(me, act):
    options = {"call_id": act.label} if act.style == "call_id" else {}
    run = await me.ctx.run(me.world.child, {"log": list(act.parts)}, **options)
    me.world.require(run.state.log == list(act.parts * 2), f"{act.label} got the state {run.state}")
    results, name, undone = me.world.results, me.name(act.label), me.world.person.undone_runs
    if run.id in undone:
        me.world.require(me.process.disowned, f"{act.label} got a child run that was undone")
    elif results.get(name) in undone:
        del results[name]
    return results[name] if run.id in undone else run.id


async def increment(me, act):
    """All of a history's increments are equal calls, on one counter."""
    world = me.world

    def verdict():
        sums = sorted(world.results[name] for name, other in world.begun.items() if other.kind == "increment")
        total = world.store.get(SHELF, "total")
        assert total == len(sums) and sums == list(range(1, total + 1)), f"increments gave {sums}, and left {total}"

    world.verdicts["total"] = verdict
    return await me.ctx.store.increment(SHELF, "total")


async def put(me, act):
    world, name = me.world, me.name(act.label)
    version = await me.ctx.store.put(SHELF, name, act.label)
    value = await me.ctx.store.get(SHELF, name)
    world.require(value == act.label, f"{act.label} read back {value}")

    def verdict():
        assert world.store.item(SHELF, name).version == version, f"{act.label} was put twice"

    world.verdicts[name] = verdict
    return version


async def read(me, act):
    """Act on a price that changes as soon as it has been read."""
    price = await me.ctx.store.get(SHELF, "price", default=0)
    me.world.store.increment(SHELF, "price")
    await me.follow(act, price)


async def spend(me, act):
    await me.ctx.spend(Usage(input_tokens=1))


async def payees(me, act):
    """Pay whoever is still unpaid, so that a replay makes other calls. With the twist, ask after each payment."""
    unpaid = [step for step in act.acts if not me.world.service.stands(me.name(step.label))]
    if len(unpaid) < len(act.acts):
        me.world.person.strayed[me.task] = me.ctx._attempt.task.activation.node
        me.world.counts["lists of payees that shrank"] += 1
    for step in unpaid:
        await me.step(step, "payee")
        if act.twist:
            await me.ctx.ask(f"{me.name(step.label)} is paid. Go on?")


async def checkout(me, act):
    """Charge and ship. If shipping fails, either refund or only raise an alert, and then fail."""
    world, service, (charge, ship, cleanup) = me.world, me.world.service, act.acts
    charged, shipped, cleaned = (me.name(step.label) for step in act.acts)

    def shipping():
        if shipped not in service.effects and world.strikes("shipments that failed", 0.6):
            raise NoCourier
        # Nothing stops an idempotent step that a replaced owner has begun.
        excused = me.process.disowned and ship.kind == "idempotent"
        world.require(service.stands(charged) or excused, f"{act.label} was shipped after its refund")

    def refunding():
        world.require(service.stands(charged), f"{act.label} was refunded with no charge")
        service.undo(charged)

    def verdict():
        assert service.stands(charged), f"{act.label} ended with no charge"

    world.verdicts[charged] = verdict
    await me.step(charge, "charge", lambda: service.undo(cleaned))
    try:
        return await me.step(ship, "ship", shipping)
    except NoCourier:
        if act.style == "refund":
            await me.step(cleanup, "refund", refunding)
        else:
            await me.step(cleanup, "alert", lambda: service.undo(cleaned), undoes_nothing=True)
        raise


ACTS = {
    act.__name__.replace("_", " "): act
    for act in (ask, timed_ask, signal, sleep, now, child, increment, put, read, spend, payees, checkout)
}
