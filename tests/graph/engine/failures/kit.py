"""Runs that stop short, and ways to hold a step while something happens to its run."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from perdure import current_step
from tests.support import chain, eventually


def paying(world, name="paying"):
    """Pays the state's `value`. The reply for "lost" never comes, though the money has gone."""

    def pay(who):
        world.keys.append(current_step().key)
        receipt = world.do("paid", who)
        if who == "lost":
            raise TimeoutError("no reply")
        return receipt

    async def settle(state, ctx):
        return {"log": [await ctx.step("pay", pay, state.value)]}

    return chain(settle, name=name)


def parent_of(child, name="parent", **options):
    async def delegate(state, ctx):
        return {"log": (await ctx.run(child, {"value": state.value}, **options)).state.log}

    return chain(delegate, name=name)


def doubts(run):
    return [(doubt.step, doubt.key) for doubt in run.unknown_outcomes]


class Gate:
    """Plain code waits in `pass_through` until the test opens it."""

    def __init__(self):
        self.arrived, self._opened = [], threading.Event()

    def pass_through(self, who=None):
        self.arrived.append(who)
        assert self._opened.wait(30)
        return who

    def await_arrivals(self, count=1):
        eventually(lambda: len(self.arrived) >= count, 20)

    def open(self):
        self._opened.set()


@contextmanager
def meanwhile(gate, call, *args, **kwargs):
    """Makes a call on another thread, and gives its future once something has come to the gate."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(call, *args, **kwargs)
        try:
            gate.await_arrivals()
            yield future
        finally:
            gate.open()
