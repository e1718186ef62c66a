"""The service that steps call. It keeps a ledger of effects, and objects to any that happens twice."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass

from perdure import Outcome, current_step

from .programs import MAYBE

# The try that makes the call. It is kept out of a step's closure, which so has only what its form puts there.
CALLER = ContextVar("caller")


class Flaky(Exception):
    """Bad luck in a node, or a reply that was lost after the effect."""


class Declined(Exception):
    """Bad luck before the effect."""


class Refused(Exception):
    """The outcome of a step that its node catches."""


class NoCourier(Exception):
    """A shipment failed, and its node cleans up."""


@dataclass
class Effect:
    name: str
    label: str
    key: str
    receipt: str | None
    is_idempotent: bool
    call: tuple  # its run, its task, and its key in the journal
    at: float
    undone: bool = False  # so it may happen again, under a new key


def pay(label):
    caller = CALLER.get()
    return caller.world.service.call(caller, label)


async def pay_async(label):
    caller = CALLER.get()
    return await caller.world.service.call_async(caller, label)


def key_of(step):
    """A step's idempotency key. To read `step.key` is to have the engine record that it was read."""
    return step._key


class Service:
    def __init__(self, world):
        self._world = world
        self.ledger = {}  # each effect, by its idempotency key
        self.unread = {}  # the same for steps that never read their key, which may then be given to another
        self.effects = {}  # the latest of each name
        self.log = []  # all of them, in order

    def certain_effects(self):
        undone = self._world.person.undone_runs
        return [each.label for each in self.effects.values() if MAYBE not in each.label and each.call[0] not in undone]

    def stands(self, name):
        return name in self.effects and not self.effects[name].undone

    def undo(self, name):
        if name in self.effects:
            self.effects[name].undone = True

    def outcome(self, key):
        """What an honest person says of a step in doubt: nothing, as long as its call may yet take effect."""
        if effect := self.ledger.get(key):
            return Outcome.done(effect.receipt) if effect.receipt else Outcome.failed("it was refused")
        return None if any(process.may_yet_call(key) for process in self._world.processes) else Outcome.retry()

    async def recover(self, key):
        self._world.counts["calls of recover="] += 1
        outcome = self.outcome(key)
        await self._world.dawdle()
        return outcome

    async def call_async(self, caller, label):
        world, step, (act, _) = self._world, current_step(), caller.steps[label]
        calls = world.timeline.current.process.calls
        calls.append(key := key_of(step))
        self.tempt_fate()
        try:
            await (asyncio.sleep(act.seconds * world.luck.random()) if act.seconds else world.dawdle())
            if act.kind == "recover":
                await step.note_operation(label)
            receipt = self.call(caller, label)
            await world.dawdle()
            return receipt
        finally:
            calls.remove(key)

    def call(self, caller, label):
        world, step, (act, on_effect) = self._world, current_step(), caller.steps[label]
        world.tenants.check_deps(step._attempt)
        key = step.key if act.keyed else key_of(step)
        self.tempt_fate()
        if world.strikes("steps that failed before their effect", world.odds.failure):
            raise Declined
        if on_effect:
            on_effect()
        receipt = None if act.kind == "refused" else f"{label} at {world.timeline.now}"
        call = step._attempt.host.row.id, step._attempt.task.id, step._call
        self._enter(
            act, Effect(caller.name(label), label, key, receipt, act.kind == "idempotent", call, world.timeline.now)
        )
        if world.strikes("steps that failed after their effect", world.odds.failure):
            raise Flaky
        if not receipt:
            raise Refused
        return receipt

    def _enter(self, act, effect):
        world, earlier, namesake = self._world, self.effects.get(effect.name), self.ledger.get(effect.key)
        world.note("effect", act.kind, effect.name, effect.key)
        if not earlier:
            allowed = True
        elif earlier.undone:
            allowed = not namesake
        else:
            allowed = act.kind == "idempotent" and (earlier.key == effect.key or not act.keyed)
        world.require(allowed, f"the effect {act.label} happened twice")
        world.counts["idempotent repeats" if earlier and not earlier.undone else "effects"] += 1
        self.effects[effect.name] = effect
        self.log.append(effect)
        if act.keyed:
            world.require(not namesake or namesake.name == effect.name, f"{act.label} got another step's key")
            self.ledger[effect.key] = effect
        else:
            self.unread[effect.key] = effect

    def tempt_fate(self):
        """A step is over in a few callbacks, so an end that comes at random would seldom come there."""
        loop, luck = self._world.timeline.current, self._world.luck
        if loop.fuse > 0 and luck.random() < 0.12:
            loop.fuse = luck.randint(1, 3)
