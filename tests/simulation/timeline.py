"""Virtual time, and event loops that run on it. One thread runs them all, in an order that the seed decides."""

import asyncio
import contextvars
import heapq
import itertools
import logging
import queue
import random
import secrets
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from unittest.mock import patch

from greenlet import getcurrent, greenlet

from perdure_graph.engine.execution import Execution

EPOCH = 1_000_000.0
TICK = 1e-6  # what a callback costs, so that no two happen at one time

_ENGINE = ("perdure_graph.", "perdure.agents.", "perdure.workers.", "perdure.store.recorded")
_MADE_TO_FAIL = ("the disk", "undo again in a minute. Flaky")  # the second is an error of `deps_for`


class Timeline:
    def __init__(self, luck):
        self.luck, self.now = luck, EPOCH
        self.clock = lambda: self.now
        self.errors = []  # whatever went wrong where nothing could be raised
        self.current = None  # the loop of the process that is running
        self._events, self._order = [], itertools.count()

    def at(self, when, loop, action, *args):
        """Schedule something for a loop's process, or for the outside world if `loop` is None."""
        heapq.heappush(self._events, (when, next(self._order), loop, action, args))

    def lag(self):
        """How long a thread takes to get to something: mostly not long."""
        roll = self.luck.random()
        return roll * 3e-4 if roll < 0.93 else (roll - 0.93) * 0.1

    def step(self):
        when, _, loop, action, args = heapq.heappop(self._events)
        if loop and loop.dead:
            return
        if loop and when < loop.frozen_until:
            self.at(loop.frozen_until, loop, action, *args)
            return
        self.now = max(self.now, when) + TICK
        self.current = loop
        action(*args)

    @contextmanager
    def in_force(self):
        """The engine's clocks, ids, jitter and blocking queues come from here."""
        stand_ins = {
            "time": (time, SimpleNamespace(time=self.clock, monotonic=self.clock)),
            "random": (random, self.luck),
            "secrets": (secrets, SimpleNamespace(token_hex=lambda size: self.luck.randbytes(size).hex())),
            "queue": (queue, SimpleNamespace(SimpleQueue=Inbox)),
        }
        modules = [module for name, module in sys.modules.items() if name.startswith(_ENGINE)]
        found = [(vars(m), name) for m in modules for name, (real, _) in stand_ins.items() if vars(m).get(name) is real]
        with ExitStack() as stack:
            # Sets of executions would otherwise be in the order of their addresses.
            stack.enter_context(patch.object(Execution, "__hash__", lambda execution: int(execution.row.id, 16)))
            stack.enter_context(patch.object(logging.getLogger("perdure"), "handle", self._logged))
            for names, name in found:
                names[name] = stand_ins[name][1]
                stack.callback(names.__setitem__, name, stand_ins[name][0])
            yield

    def _logged(self, record):
        is_expected = any(sign in record.getMessage() for sign in _MADE_TO_FAIL)
        if record.levelno >= logging.ERROR and not is_expected:
            self.errors.append(AssertionError(f"the engine logged: {record.getMessage()}"))


class Task(asyncio.Task):
    """Its place in a set comes from the seed, and not from its address."""

    def __init__(self, coroutine, loop, **options):
        self._place = loop.timeline.luck.getrandbits(30)
        super().__init__(coroutine, loop=loop, **options)

    def __hash__(self):
        return self._place


class Loop(asyncio.AbstractEventLoop):
    """The event loop and threads of one process. Callbacks run in the order that asyncio promises, and no more."""

    def __init__(self, timeline):
        self.timeline, self.time = timeline, timeline.clock
        self.dead, self.frozen_until = False, 0.0
        self.fuse, self.blow = -1, None  # `blow` is called after so many callbacks
        self._ready, self._scheduled, self._tasks, self._threads = deque(), False, [], []
        self._factory = Loop._seeded_task

    def call_soon(self, callback, *args, context=None):
        return self._enqueue(Handle(callback, args, context))

    def call_soon_threadsafe(self, callback, *args, context=None):
        # Not through `self.call_at`, which the engine shadows to see a node's timers.
        return Loop.call_at(self, self.timeline.now + self.timeline.lag(), callback, *args, context=context)

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.timeline.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        self.timeline.at(when, self, self._enqueue, handle := Handle(callback, args, context))
        return handle

    def in_thread(self, work):
        """Do blocking work a little later, all at once, and outside the loop."""
        self.timeline.at(self.timeline.now + self.timeline.lag(), self, work)

    def start_thread(self, work):
        """The same for work that may wait on an `Inbox`."""
        self._threads.append(thread := greenlet(work))
        thread.loop = self
        self.in_thread(thread.switch)

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return self._factory(self, coroutine, **options)

    def get_task_factory(self):
        return self._factory

    def set_task_factory(self, factory):
        self._factory = factory

    def _seeded_task(self, coroutine, **options):
        self._tasks.append(task := Task(coroutine, self, **options))
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        if not self.dead:
            self.timeline.errors.append(context.get("exception") or AssertionError(context["message"]))

    def dispose(self):
        """Close what a process left unfinished, now, so that the collector does not do it inside another history."""
        self.dead = True
        with self.running():
            for task in self._tasks:
                with suppress(BaseException):
                    task.get_coro().close()
        for thread in filter(None, self._threads):
            thread.throw()
        self._tasks.clear()
        self._threads.clear()

    @contextmanager
    def running(self):
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(None)

    def _enqueue(self, handle):
        if handle.callback:
            self._ready.append(handle)
            if not self._scheduled:
                self._scheduled = True
                self.timeline.at(self.timeline.now, self, self._turn)
        return handle

    def _turn(self):
        timeline, ready = self.timeline, self._ready
        asyncio._set_running_loop(self)
        try:
            for _ in range(len(ready)):
                if (handle := ready.popleft()).callback:
                    timeline.now += TICK
                    handle.context.run(handle.callback, *handle.args)
                    self.fuse -= 1
                    if not self.fuse:
                        self.blow()
                        break
        finally:
            asyncio._set_running_loop(None)
        self._scheduled = bool(ready)
        if ready:
            timeline.at(timeline.now + timeline.luck.random() * 5e-5, self, self._turn)


class Inbox:
    """What a plain node's thread waits on, for an answer or for a step to call. It keeps their order."""

    def __init__(self):
        self._thread, self._items = getcurrent(), deque()

    def put(self, item):
        loop = self._thread.loop
        self._items.append(loop.process.tracked(item) if callable(item) else item)
        loop.in_thread(self._thread.switch)

    def get(self):
        self._thread.parent.switch()
        return self._items.popleft()


class Handle:
    __slots__ = ("args", "callback", "context")

    def __init__(self, callback, args, context):
        self.callback, self.args = callback, args
        self.context = contextvars.copy_context() if context is None else context

    def cancel(self):
        self.callback = None
