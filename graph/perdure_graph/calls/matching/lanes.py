"""A node's coroutines. Each is a *lane*, and a record says which lane made its call.

A lane is known by a fingerprint of its function's name and arguments, and by its *place*: "2.0" is the first coroutine
started by the third that the node started. The node itself is the main lane, with an empty fingerprint and place.
"""

import asyncio
import dataclasses
import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from itertools import islice
from types import CodeType, CoroutineType, ModuleType
from typing import Any, Protocol

from perdure_checkpoint.system import running_loop

from ...cached import cached_property
from ...current import CURRENT, INSIDE_STEP, is_our_module
from ...introspection import is_installed

THREADS = "t"  # the place of all the threads that a plain node starts, which cannot be told apart
_PLACES_IN_A_ROUND = 1000

_MAX_PARTS = 1000


class State(Enum):
    RUNNING = auto()  # the node's own code
    WORKING = auto()  # in a ctx call that is under way
    MATCHING = auto()  # in a call that cannot tell yet whether it has a record
    HELD = auto()  # in a call whose outcome waits for its turn
    PARKED = auto()  # in a call that waits for mail or a time
    WITHDRAWN = auto()  # in a call that the node gave up before, and is expected to again
    FINISHED = auto()
    CANCELLED = auto()


class Timeout(Protocol):
    """The timer of an `asyncio.timeout`, `wait_for`, `wait` or `as_completed`."""

    stem: str

    def when(self) -> float: ...

    def expire(self) -> None: ...


class Lane:
    def __init__(self, parent: "Lane | None", place: str, fingerprint: str, coroutine: Any = None) -> None:
        self.parent, self.place, self.fingerprint = parent, place, fingerprint
        self.former_fingerprint: str | None = None  # as format 1 took it: at its first call, and not when it started
        self.state = State.RUNNING
        self.task: asyncio.Task[Any] | None = None
        self.number = 0  # in the order that lanes started
        self.started = 0  # how many coroutines it has started
        self.next_place = 0  # the last part of the place of the next one
        self.children = 0  # those of them that are alive
        self.handling: BaseException | None = None  # the exception that its parent was handling when it started it
        self.sleeps_until = 0.0  # in `asyncio.sleep`, by the loop's clock
        self.timeouts: list[Timeout] = []
        self.sleeps: list[Timeout] = []  # the timer of a lane that `is_a_sleep`
        self.timers_set: Counter[str] = Counter()  # by the function that set them
        self.job: str | None = None  # the fingerprint of what it last took from a queue, and its number among equals
        self.timed_out = 0  # which of the timeouts around it has just expired, counting from the outermost
        self.expired_at = 0  # the position of the record of its last timer that expired
        self.passed = 0  # it has gone past its records up to this position
        self.follows: tuple[str, str | None] | None = None  # the lane whose record it took last, if not its own
        self.has_new_calls = False  # it, or a lane below it, has made a call that had no record
        self.has_diverged = False  # it is doing other work than it recorded
        # A task that is nothing but a ctx call, as `gather` makes, has the fingerprint of the lane that started it.
        self.is_single_call = coroutine is not None and not isinstance(coroutine, CoroutineType)
        self.code: CodeType | None = None
        self.variables: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}
        if isinstance(coroutine, CoroutineType) and coroutine.cr_frame:
            self.code, self._globals = coroutine.cr_code, coroutine.cr_frame.f_globals
            self.variables = dict(inspect.getcoroutinelocals(coroutine))

    @property
    def is_alive(self) -> bool:
        return self.state not in (State.FINISHED, State.CANCELLED)

    @property
    def is_being_cancelled(self) -> bool:
        return bool(self.task and self.task.cancelling())

    @property
    def is_a_sleep(self) -> bool:
        return self.code is asyncio.sleep.__code__

    @property
    def timed(self) -> "Lane":
        """The lane whose work this one's timers limit. A bare sleep is raced against the work of its parent."""
        return self.parent if self.is_a_sleep and self.parent else self

    @property
    def depth(self) -> int:
        return self.place.count(".") + bool(self.place)

    def begin_round(self) -> None:
        """A timeout has expired. A replay may start more coroutines before it, or fewer, so later ones count anew."""
        self.next_place += _PLACES_IN_A_ROUND - self.next_place % _PLACES_IN_A_ROUND

    def lineage(self) -> list["Lane"]:
        """From the main lane down to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def is_above(self, other: "Lane") -> bool:
        return other is not self and (not self.place or other.place.startswith(f"{self.place}."))

    def timeouts_around(self) -> list[Timeout]:
        return [timeout for lane in self.lineage() for timeout in lane.timeouts]

    def shares_work_with(self, other: "Lane") -> bool:
        """Whether both take jobs from a queue in the same way, so that either may get any job."""
        return self.code is other.code and self.is_worker and other.is_worker

    def may_be_locked_out_by(self, holder: "Lane") -> bool:
        """Whether both can reach a lock or semaphore that is taken. This is a guess, as asyncio names no holder."""
        ours = [lock for lane in self.lineage() for lock in lane.locks if lock.locked()]
        theirs = [lock for lane in holder.lineage() for lock in lane.locks]
        return any(holder.parent is None or lock in theirs for lock in ours)

    @cached_property
    def is_worker(self) -> bool:
        names = set(self.code.co_names if self.code else ())
        # A coroutine that puts back what it got uses the queue as a pool, and is no worker.
        takes = bool(names & {"get", "get_nowait"}) and not names & {"put", "put_nowait"}
        return "task_done" in names or (takes and bool(self._within_reach(asyncio.Queue)))

    @cached_property
    def locks(self) -> list[Any]:
        return self._within_reach(asyncio.Lock | asyncio.Semaphore | asyncio.Condition)

    def queues(self) -> list[Any]:
        """Those that its own code may take jobs from."""
        if not self.code or {"get", "get_nowait"}.isdisjoint(self.code.co_names):
            return []
        return [value for value in _with_parts(self._named(), entries=False) if issubclass(type(value), asyncio.Queue)]

    def _within_reach(self, kind: Any) -> list[Any]:
        near = _with_parts(self._named())
        return [value for value in (*near, *list(self._globals.values())) if issubclass(type(value), kind)]

    def _named(self) -> list[Any]:
        named = [self._globals[name] for name in (self.code.co_names if self.code else ()) if name in self._globals]
        return [*self.variables.values(), *named]


class Lanes:
    """The lanes of one try at a task."""

    def __init__(
        self, main: asyncio.Task[Any] | None, fingerprint: Callable[[Sequence[Any]], str], changed: Callable[[], None]
    ) -> None:
        self._fingerprint, self._changed = fingerprint, changed
        self.main = Lane(None, "", "")
        self.living: dict[Lane, None] = {self.main: None}
        self.by_place = {"": self.main}
        self.by_fingerprint = {"": [self.main]}
        self._by_task: dict[Any, Lane] = {main: self.main} if main else {}
        self._starting: list[Lane] = []
        self.by_job: dict[str, Lane] = {}
        self._jobs_taken: Counter[str] = Counter()

    @property
    def alone(self) -> bool:
        return len(self.living) == 1

    def running(self) -> Lane | None:
        """The lane whose own code is running, if any."""
        lane = self._current_if_known()
        return lane if lane and lane.state is State.RUNNING else None

    def current(self) -> Lane:
        """The lane that is making a call. A task that no lane was seen to start counts as the main lane's."""
        if lane := self._current_if_known():
            return lane
        task = asyncio.current_task()
        assert task
        return self._adopt(self._add(self.main, task.get_coro()), task)

    def start(self, coroutine: Any, create_task: Callable[[], asyncio.Task[Any]]) -> asyncio.Task[Any]:
        """Create a task, as a new lane if the node's own code asked for it."""
        parent = self.running()
        if not parent or is_engine_coroutine(coroutine) or (self._starting and self._starting[-1].parent is parent):
            return create_task()
        lane = self._add(parent, coroutine)
        lane.handling = sys.exception() or parent.handling
        self._starting.append(lane)  # an eager task begins to run before it is returned
        try:
            task = create_task()
        except BaseException:
            self._end(lane, State.CANCELLED)
            raise
        finally:
            self._starting.pop()
        self._adopt(lane, task)
        return task

    def run_for_thread(self, task: Any, *, own_thread: bool) -> None:
        """Count a task that makes one call for a plain node as the main lane, or as the lane of its other threads."""
        if not own_thread and THREADS not in self.by_place:
            self._register(Lane(self.main, THREADS, ""))
        self._by_task[task] = self.by_place["" if own_thread else THREADS]
        task.add_done_callback(self._by_task.pop)

    def note_job(self, item: Any) -> None:
        if (lane := self.running()) and lane.is_worker:
            self._jobs_taken[fingerprint := self._fingerprint([item])] += 1
            lane.job = f"{fingerprint}#{self._jobs_taken[fingerprint]}"
            self.by_job[lane.job] = lane

    def note_former_fingerprint(self, lane: Lane) -> None:
        """Once, for a task that has records in format 1."""
        if lane.former_fingerprint is None:
            coroutine = lane.task.get_coro() if lane.task and lane.code else None
            inherited = lane.parent.former_fingerprint or "" if lane.parent else ""
            is_own = lane.code and isinstance(coroutine, CoroutineType) and coroutine.cr_code is lane.code
            variables = inspect.getcoroutinelocals(coroutine) if is_own else lane.variables  # type: ignore[arg-type]
            lane.former_fingerprint = self._fingerprint_of(lane.code, variables) if lane.code else inherited
            if lane.former_fingerprint != lane.fingerprint:
                self.by_fingerprint.setdefault(lane.former_fingerprint, []).append(lane)

    def _current_if_known(self) -> Lane | None:
        return self._by_task.get(asyncio.current_task()) or (self._starting[-1] if self._starting else None)

    def _add(self, parent: Lane, coroutine: Any) -> Lane:
        lane = Lane(parent, f"{parent.place}.{parent.next_place}".lstrip("."), parent.fingerprint, coroutine)
        if lane.code:
            is_of_library = is_third_party(coroutine.cr_frame.f_globals.get("__name__"))
            telling = {name: value for name, value in lane.variables.items() if _tells_apart(value, is_of_library)}
            lane.fingerprint = self._fingerprint_of(lane.code, telling)
        for queue in lane.queues():
            vars(queue).setdefault("get_nowait", partial(_take_job, weakref.ref(queue)))
        self._register(lane)
        return lane

    def _register(self, lane: Lane) -> None:
        assert lane.parent
        lane.number = len(self.by_place)
        lane.parent.started += 1
        lane.parent.next_place += 1
        lane.parent.children += 1
        self.living[lane], self.by_place[lane.place] = None, lane
        self.by_fingerprint.setdefault(lane.fingerprint, []).append(lane)
        self._changed()

    def _fingerprint_of(self, code: CodeType, variables: dict[str, Any]) -> str:
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        # Not lists, which are mostly where results are gathered, and so differ from one try to the next.
        return self._fingerprint([code.co_name, *(v for v in map(variables.get, names) if not isinstance(v, list))])

    def _adopt(self, lane: Lane, task: asyncio.Task[Any]) -> Lane:
        lane.task, self._by_task[task] = task, lane
        task.add_done_callback(self._task_ended)
        return lane

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._end(self._by_task.pop(task), State.CANCELLED if task.cancelled() else State.FINISHED)

    def _end(self, lane: Lane, state: State) -> None:
        assert lane.parent
        lane.state, lane.task, lane.handling = state, None, None
        lane.parent.children -= 1
        if not lane.children:  # or a node that starts many tasks would keep all that each was given
            _ = lane.is_worker
            lane.variables = {}
        del self.living[lane]
        self._changed()


def is_engine_coroutine(coroutine: Any) -> bool:
    frame = getattr(coroutine, "cr_frame", None)
    return frame is not None and is_our_module(frame.f_globals.get("__name__"))


def _tells_apart(value: Any, is_of_library: bool) -> bool:
    """Whether a coroutine's argument goes into its fingerprint.

    A library's own objects, such as an agent framework's context, lead to all that it has, by many paths. They take
    seconds to read, and differ on every try.
    """
    cls = type(value)
    if not is_of_library:
        return not (dataclasses.is_dataclass(cls) and is_third_party(cls.__module__))
    parts = value.values() if cls is dict else value if cls is tuple else [value]
    return all(isinstance(part, str | int | float | None) or not is_installed(type(part).__module__) for part in parts)


def is_third_party(module: Any) -> bool:
    is_named = isinstance(module, str) and module.partition(".")[0] not in sys.stdlib_module_names
    return is_named and is_installed(module) and not is_our_module(module)


def _take_job(reference: Callable[[], Any]) -> Any:
    """Stands in for a queue's `get_nowait`, which its `get` calls too. A worker's calls belong to the job it took."""
    queue, attempt = reference(), CURRENT.get()
    item = type(queue).get_nowait(queue)
    if attempt and attempt.in_node and not INSIDE_STEP.get() and running_loop() is attempt.loop:
        attempt.lanes.note_job(item)
    return item


def _with_parts(values: Iterable[Any], *, entries: bool = True) -> Iterator[Any]:
    for value in values:
        yield value
        parts = value if entries and isinstance(value, dict) else getattr(value, "__dict__", None)
        if isinstance(parts, dict) and not isinstance(value, ModuleType | type):
            yield from list(islice(parts.values(), _MAX_PARTS))
