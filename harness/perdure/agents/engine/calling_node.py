"""The node that another framework's agent runs in, as `perdure.integrations` needs it."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from perdure_checkpoint.codec import encode_any
from perdure_checkpoint.system import bound, running_loop
from perdure_graph.calls import (
    TASK_OBSERVER,
    ActiveCall,
    Attempt,
    Naming,
    Options,
    Runner,
    StepInfo,
    approve,
    ask,
    named_stem,
    on_loop,
    require_leave_to_go_on,
    watch_tasks,
)
from perdure_graph.current import CURRENT, INSIDE_STEP
from perdure_graph.errors import LimitExceeded
from perdure_graph.functions import calling_attempt, follow_threads
from perdure_graph.progress import APPROVE, ASK, UNDO, WAIT_FOR, CallState, name_in, records
from perdure_graph.redaction import shown_arguments
from perdure_graph.runs import Approve, Deny, Usage

from ...context import Context

T = TypeVar("T")

_MEMORIES: weakref.WeakKeyDictionary[Attempt | StepInfo, dict[Any, Any]] = weakref.WeakKeyDictionary()
_CHECK_SECONDS = 0.05


class CallingNode:
    """Unlike `current_context()`, this is still found once the node has suspended or timed out.

    A framework's stray coroutines and threads are then stopped at their next call, which would otherwise go unrecorded.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.is_inside_step = attempt, attempt.is_inside_step
        self.has_records = bool(attempt.task.calls) and not self.is_inside_step  # and so may have some to replay
        self.ctx: Context = attempt.process.make_context(attempt, False)  # the async one, in a plain node too

    @staticmethod
    def follow_threads() -> None:
        """From now on, a node is also found from the threads that it starts or gives work to."""
        follow_threads()

    @staticmethod
    @contextmanager
    def observing_tasks(observe: Callable[[], None]) -> Iterator[None]:
        """Call `observe` whenever the code inside, or a task of that code, is about to start a task on this loop."""
        CallingNode.observe_this_loop()
        with bound(TASK_OBSERVER, observe):
            yield

    @staticmethod
    def observe_this_loop() -> None:
        """Extend `observing_tasks` to the loop that is running, if one is."""
        if loop := running_loop():
            watch_tasks(loop)

    @staticmethod
    def find() -> "CallingNode | None":
        attempt = calling_attempt() or CURRENT.get()
        return CallingNode(attempt) if attempt and not attempt.task.result else None

    @property
    def is_on_loop(self) -> bool:
        return running_loop() is self._attempt.loop

    @property
    def memory(self) -> dict[Any, Any]:
        """Shared by all the code of this try of the task, and gone with it. Nothing in it may refer to the node."""
        return _MEMORIES.setdefault(self._attempt, {})

    @property
    def step_memory(self) -> dict[Any, Any]:
        """The same, for one try of the step that is running."""
        return _MEMORIES.setdefault(INSIDE_STEP.get(), {})

    @property
    def task_id(self) -> str:
        """The same on every try of the task, and no other task's in any run."""
        return self._attempt.id_for("", "task")

    @property
    def step_id(self) -> str:
        """Stands for the step that is running, on each of its tries. It is empty outside a step."""
        return INSIDE_STEP.get()._key if self.is_inside_step else ""

    @property
    def began(self) -> float:
        """When this try of the task began, as `time.time()` had it."""
        return self._attempt.began

    @property
    def undos(self) -> int:
        """How often this try has called `ctx.undo`."""
        return sum(name_in(each.key) == UNDO for each in self._attempt.calls_made)

    def wait_on_loop(self, begin: Callable[[Runner], Awaitable[T]]) -> T:
        """Make calls of `ctx` from another thread. `begin` gets a function that hands work back to that thread."""
        return on_loop(self._attempt, begin)

    def emit_now(self, value: dict[str, Any]) -> None:
        """As `ctx.emit`, for the body of a step. No replay comes there, so it needs no key and no commit of its own."""
        attempt = self._attempt
        record = records.Emit(attempt.task.activation.node, encode_any(value, "the event"), task=attempt.task.id)
        self.ctx._on_loop(partial(attempt.host.record, record))

    def spend_now(self, usage: Usage, model: str | None, agent: str | None) -> None:
        """As `ctx.spend`, for a call of a model that has really been made, on a replay too."""
        self.ctx._spend_now(usage, model, agent)

    async def commit_before_effect(self) -> None:
        """Wait until the results that the node has been given are on disk."""
        if not self.is_inside_step:
            await self._attempt.commit_before_effect()

    def shown_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """A call as text for a person, with its credentials hidden."""
        shown = shown_arguments(None, (), dict(arguments), self._attempt.host.secrets)
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def used_its_key(self, name: str, call_id: str) -> bool:
        """Whether a step read its idempotency key, or is still running and may."""
        call = self._record(name, call_id)
        return call is not None and (call.keyed or not call.has_outcome)

    def has_step(self, name: str, call_id: str) -> bool:
        return self._record(name, call_id) is not None

    def has_begun(self, name: str, call_id: str) -> bool:
        """Whether a step has a result, or may have had an effect."""
        return (call := self._record(name, call_id)) is not None and bool(call.tries or call.result)

    def has_approval(self, call_id: str) -> bool:
        return self.has_step(APPROVE, call_id)

    def position(self, name: str, call_id: str) -> int:
        """Where a step began among the task's records, or 0 if it has none."""
        return call.began if (call := self._record(name, call_id)) else 0

    def waited_after(self, name: str, call_id: str) -> bool:
        """Whether an earlier try went on from a step to a `ctx.ask` or `ctx.wait_for`, which this one has yet to."""
        attempt, step = self._attempt, self._record(name, call_id)
        waits = (attempt.call(key) for kind in (ASK, WAIT_FOR) for key in attempt.matcher.unused_of(kind))
        return step is not None and any(wait.began > step.ended > 0 and not wait.aside for wait in waits)

    async def settled(self, name: str, call_id: str) -> CallState | None:
        """The record of a step that the node has stopped waiting for, once that step is no longer running."""
        while self._key(name, call_id) in self._attempt.performing:
            await asyncio.sleep(_CHECK_SECONDS)
        return self._record(name, call_id)

    def idempotency_key(self, name: str, call_id: str) -> str:
        return self._attempt.id_for(self._key(name, call_id))

    def decoded(self, data: Any) -> Any:
        """A value from a step's record, as that step would return it."""
        return self._attempt.host.codec.decode(data)

    def result_to_replay(self, name: str, call_id: str) -> Any:
        """What a step will return, as it is stored, or None if it has no result."""
        return call.result[0] if (call := self._record(name, call_id)) and call.result else None

    def results_ahead(self, name: str, *, set_aside_too: bool = False) -> list[Any]:
        """The stored results of the steps with this name that this try has yet to replay."""
        calls = map(self._attempt.call, self._attempt.matcher.unused_of(name))
        return [call.result[0] for call in calls if call.result and (set_aside_too or not call.aside)]

    async def approve(
        self,
        tool: str,
        arguments: Mapping[str, Any],
        schema: Any,
        prompt: str | None,
        timeout: float | None,
        call_id: str,
    ) -> Approve | Deny:
        """As `ctx.approve`. But a timeout around an agent is meant for its work, so this wait puts such a one off."""
        with ActiveCall(self._attempt, outlasts_timeouts=True) as active:
            return await approve(active, tool, arguments, schema, prompt, timeout, call_id=call_id)

    async def confirm(self, question: str, call_id: str) -> bool:
        """Ask a person for a yes or a no. As with `approve`, a timeout around the wait is put off."""
        with ActiveCall(self._attempt, outlasts_timeouts=True) as active:
            return bool(await ask(active, question, bool, call_id=call_id))

    async def require_leave_to_go_on(self, tool: str, stale: list[str]) -> None:
        """Ask a person before the node's own code reads values that lack a tool's change."""
        with ActiveCall(self._attempt, outlasts_timeouts=True) as active:
            await require_leave_to_go_on(active, tool, stale)

    async def naming_step(self, name: str, call: Callable[[], Awaitable[T]], naming: Naming) -> T:
        """An idempotent step that is known by its name, arguments and `naming`, whatever its function closes over."""
        options = Options(
            idempotent=True, returns=Any, undoes_nothing=True, stable=True, naming=naming, outlasts_timeouts=True
        )
        result: T = await self.ctx._step(name, call, (), options)
        return result

    def is_long_lived(self, value: Any) -> bool:
        """Whether an object was there before the node began, as one of its module's or of `deps` is."""
        return self._attempt.captures.is_long_lived(value)

    def fail(self, error: Exception) -> NoReturn:
        """Fail the run, even if the framework catches the error."""
        self._attempt.fail(error)

    async def spending_step(
        self, name: str, call_id: str, call: Callable[[], Awaitable[T]], leads_to_step: Callable[[], bool] | None = None
    ) -> T:
        """A step that costs money and has no other effect. It keeps to the limits, and no clean-up puts it in doubt.

        If `leads_to_step()` is true once it has returned, its result is committed with the intent of the next step.
        """
        if not (self.has_records and (recorded := self._record(name, call_id)) and recorded.has_outcome):
            try:
                self._attempt.host.budget.check()
            except LimitExceeded as error:
                self._attempt.fail(error)
        options = Options(
            idempotent=True,
            returns=Any,
            call_id=call_id,
            undoes_nothing=True,
            stable=True,
            harmless=True,
            leads_to_step=leads_to_step,
        )
        result: T = await self.ctx._step(name, call, (), options)
        return result

    def _record(self, name: str, call_id: str) -> CallState | None:
        return self._attempt.task.calls.get(self._key(name, call_id))

    def _key(self, name: str, call_id: str) -> str:
        attempt = self._attempt
        stem = named_stem(name, attempt.fingerprints.of([call_id]))
        return f"{stem}#{attempt.matcher.numbered_from + 1}"
