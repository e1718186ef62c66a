"""`ctx.step`: a call whose outcome is recorded, and which is never repeated on a guess."""

import asyncio
import functools
import inspect
import random
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from perdure_checkpoint._codec import Codec, Json, encode_any, to_plain_json
from perdure_checkpoint._errors import NotStorable
from perdure_checkpoint._threads import Job, running_loop
from perdure_checkpoint._types import hints_of

from ._asking import open_question, typed
from ._attempt import INSIDE_STEP, Attempt
from ._errors import GraphError, OutcomeUnknown, Suspended, check_name, storable_text, summary
from ._exceptions import describe, rebuild, reported, with_members
from ._plan import is_async, unwrapped
from ._questions import Outcome, schema_of
from ._renames import former_names
from ._retry import Retry, covers, retry_at
from ._tenure import assured

Recover = Callable[..., Outcome | Awaitable[Outcome | None] | None]
Runner = Callable[..., Job[Any]]


class Options(NamedTuple):
    idempotent: bool = False
    recover: Recover | None = None
    retry: Retry | None = None
    returns: Any = None
    timeout: float | None = None
    last: bool = False  # the task ends right after it, with none of the user's code in between
    handling: BaseException | None = None  # what the node was handling when it made the call
    about: Any = None  # for an observer


class Done:
    """What a call returns when its work is already under way, so that awaiting it is up to the caller."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


@dataclass(frozen=True)
class StepInfo:
    """The step that is executing. `key` is its idempotency key: the same on every try, and no other step's."""

    name: str
    key: str
    _attempt: Attempt
    _call: str

    def __repr__(self) -> str:
        return f"StepInfo(name={self.name!r}, key={self.key!r})"

    def note_operation(self, operation_id: str) -> Awaitable[None]:
        """Store the id that a service gave this call, for `recover`. Plain code blocks until it is on disk."""
        attempt = self._attempt

        async def note() -> None:
            with suppress(Suspended):
                await attempt.commit()

        def begin() -> asyncio.Task[None]:
            attempt.record("note", self._call, operation=storable_text(str(operation_id)))
            return attempt.execution.engine.spawn(note())

        async def from_thread() -> None:
            await begin()

        if running_loop() is attempt.loop:
            return begin()
        asyncio.run_coroutine_threadsafe(from_thread(), attempt.loop).result()
        return Done()


def current_step() -> StepInfo:
    """The step that this code is running in."""
    step: StepInfo | None = INSIDE_STEP.get()
    if step is None:
        raise GraphError("current_step() works only inside a tool, or a function given to ctx.step(...).")
    return step


class Step:
    def __init__(
        self,
        attempt: Attempt,
        name: str,
        fn: Any,
        args: tuple[Any, ...],
        options: Options,
        runner: Runner | None = None,
    ) -> None:
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            attempt.fail(GraphError("A step takes a name, a function and its arguments: ctx.step('pay', pay, order)."))
        check_name("A step's name", name, GraphError)
        self._attempt, self._name, self._fn, self._args, self._options = attempt, name, fn, args, options
        self._engine = attempt.execution.engine
        # A plain node's steps run on its own thread, where its connections work, unless they have to be left behind.
        self._runner = runner if runner and options.timeout is None else self._engine.threads.run
        self._returns = options.returns if options.returns is not None else _return_type(fn)
        self._codec: Codec = attempt.execution.codec.knowing(self._returns)
        self._original: Exception | None = None
        self._unsure: Exception | None = None  # why the try that has just ended left no outcome
        self._try = 0
        self.key = ""

    async def run(self) -> Any:
        attempt, fn = self._attempt, self._fn
        bound = [*fn.args, *chain(*sorted(fn.keywords.items()))] if isinstance(fn, functools.partial) else []
        self.key = key = await attempt.records.key_for(self._name, *self._args, *bound)
        await attempt.records.require_match(key, self._did_not_happen)
        if self._options.handling is not None:
            attempt.records.cleanups.append((key, self._options.handling))
        if attempt.task.calls and not self._options.idempotent and (names := await former_names(attempt, key)):
            self._ask(f" It may be {names} under a new name.")
            await attempt.commit()
        while True:
            call = attempt.call(key)
            if call.result:
                what = f"result of step {self._name!r}"
                return attempt.replayed(self._codec, call.result[0], what, ", or name it in the step's returns=")
            if call.error and not call.fatal and call.until is None:
                raise attempt.raising(key, rebuild(self._codec, call.error)) from self._original
            attempt.require_running()
            if call.question:
                await attempt.park(lambda: attempt.call(key).question is None)
            elif call.answer and call.answer[0]["outcome"] != "retry":
                self._accept(call.answer[0])
                await attempt.commit()
            elif not call.answer and self._in_doubt() and not await self.settle():
                await attempt.commit()
            elif await self._may_start():
                await attempt.shielded(self._perform())

    async def settle(self) -> bool:
        """Find out what became of a call in doubt. True if it did not happen; else record an outcome or ask."""
        attempt = self._attempt
        call = attempt.call(self.key)
        if call.lingering is not None and await self._engine.threads.run(self._engine.backend.is_alive, call.lingering):
            outcome, trouble = None, " It timed out and is still running."
        else:
            outcome, trouble = await self._recover(self.key)
        if not call.open and not call.fatal:  # its late outcome came in the meantime
            return False
        if outcome is None:
            self._ask(trouble)
        elif outcome.kind == "done":
            self._record_result(outcome.value)
        elif outcome.kind == "failed":
            attempt.record("error", self.key, error=reported(outcome.value))
        elif self._unsure:
            self._record_error(self._unsure, harmless=True)
        else:
            return True
        return False

    def _in_doubt(self) -> bool:
        call = self._attempt.call(self.key)
        if self._options.idempotent:
            return False
        return call.open or (call.fatal and not call.may_be_dropped() and not self._names(call.error))

    def _names(self, error: Json) -> bool:
        return covers(self._options.retry, rebuild(self._codec, error))

    async def _may_start(self) -> bool:
        """Wait out a retry's delay, and an earlier try that is still running. False if that one settled the call."""
        attempt, call = self._attempt, self._attempt.call(self.key)
        if call.until is not None:
            await attempt.execution.pause(call.until)
        if call.lingering:
            failures = call.failures
            await attempt.execution.outlast(call.lingering)
            if call.result or call.failures != failures:
                return False
        attempt.require_running()
        return True

    async def _perform(self) -> None:
        attempt, key, options, fn = self._attempt, self.key, self._options, self._fn
        info = StepInfo(self._name, attempt.id_for(key), attempt, key)
        if rehearsal := self._engine.rehearsal:
            fn = rehearsal(info, fn, options.idempotent)
        if not options.idempotent:
            attempt.record("call", key)
            attempt.performing[key] = self
            await attempt.commit()
        if not self._engine.backend.holds(self._engine.owner) and not await assured(attempt.execution):
            attempt.suspend()
        self._unsure, self._try = None, attempt.call(key).tries
        try:
            with attempt.execution.observing(info, options.about) as report:
                async with asyncio.timeout(options.timeout) as timer:
                    report(value := await self._invoke(fn, info))
        except Exception as error:
            cause = self._timeout() if timer.expired() else error
            if not options.idempotent and (timer.expired() or _says_unknown(error)):
                self._unsure = cause
            else:
                self._record_error(cause)
        except (SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
            # The first two would stop the event loop and every run on it, and the last would pass for a cancellation.
            if isinstance(error, asyncio.CancelledError) and (me := asyncio.current_task()) and me.cancelling():
                raise
            attempt.fail(GraphError(f"Step {self._name!r} raised {summary(error)}. Raise an Exception instead."))
        else:
            self._record_result(value)
        attempt.performing.pop(key, None)
        journal, call = attempt.execution.journal, attempt.call(key)
        if call.result or call.error:
            outcome = {"value": call.result[0]} if call.result else {"error": call.error}
            # If it is too late for the journal, it is not too late to say what happened.
            journal.after_next(lambda failure: self._post_late(outcome) if failure else None)
        if not (options.last and call.result):  # or else the task's own commit will take it
            await attempt.commit()

    async def _invoke(self, fn: Any, info: StepInfo) -> Any:
        attempt = self._attempt
        context = INSIDE_STEP.set(info)
        try:
            if is_async(fn):
                return await fn(*self._args)
            work = self._runner(fn, *self._args)
            try:
                value = await work
            except asyncio.CancelledError:
                attempt.record("linger", self.key, owner=self._engine.lingering.add(work, self._report_late))
                raise
            return await value if inspect.isawaitable(value) else value
        finally:
            with suppress(ValueError):  # a coroutine that is collected unfinished is closed in another context
                INSIDE_STEP.reset(context)

    def _report_late(self, work: asyncio.Future[Any]) -> asyncio.Future[None] | None:
        error = work.exception()
        with suppress(NotStorable):
            if error is None:
                return self._post_late({"value": self._codec.encode(work.result())})
        if not isinstance(error, Exception) or (not self._options.idempotent and _says_unknown(error)):
            return None
        return self._post_late({"error": self._describe(error)})

    def _post_late(self, outcome: Json) -> asyncio.Future[None]:
        run_id, address = self._attempt.execution.row.id, self._attempt.address(self.key)
        return self._engine.lingering.post(run_id, address, outcome | {"try": self._try})

    def _record_result(self, value: Any) -> None:
        try:
            self._attempt.record("result", self.key, value=self._codec.encode(value, f"the result of {self._name!r}"))
        except NotStorable as error:
            self._attempt.fail(error)

    def _record_error(self, error: Exception, *, harmless: bool = False) -> None:
        failures = self._attempt.call(self.key).failures + 1
        until = retry_at(self._options.retry, error, failures, self._engine.clock(), random.random())
        self._original, self._unsure = error, None
        described = self._describe(error) | ({"repeatable": True} if harmless else {})
        self._attempt.record("error", self.key, error=described, **({} if until is None else {"until": until}))

    def _describe(self, error: Exception) -> Json:
        repeatable = self._options.idempotent or covers(self._options.retry, error)
        return describe(self._codec, error) | {"repeatable": repeatable}

    def _timeout(self) -> TimeoutError:
        return TimeoutError(f"Step {self._name!r} took longer than its timeout of {self._options.timeout} seconds.")

    def _accept(self, answer: Json) -> None:
        if answer["outcome"] == "failed":
            self._attempt.record("error", self.key, error=reported(self._codec.decode(answer["value"])))
            return
        try:
            value = typed(self._codec, answer["value"], Any if self._returns is None else self._returns)
            self._attempt.record("result", self.key, value=self._codec.encode(value, "the value"))
        except ValueError as error:
            self._ask("", rejected=str(error))

    async def _recover(self, key: str) -> tuple[Outcome | None, str]:
        recover = self._options.recover
        if recover is None:
            return None, ""
        known = [self._attempt.id_for(key), self._attempt.call(key).operation]
        try:
            inspect.signature(recover).bind(*known)
        except TypeError:
            known.pop()
        try:
            outcome: Any = recover(*known) if is_async(recover) else await self._engine.threads.run(recover, *known)
            outcome = await outcome if inspect.isawaitable(outcome) else outcome
        except Exception as error:
            # Not raised in the node, which would take it for the step's own failure.
            return None, f" Its recover function raised {summary(error)}."
        if not isinstance(outcome, Outcome | None):
            return None, f" Its recover function returned {outcome!r:.60}, which is not an Outcome."
        return outcome, ""

    async def _did_not_happen(self, key: str) -> bool:
        outcome, _ = await self._recover(key)
        return outcome is not None and outcome.kind == "retry"

    def _ask(self, trouble: str, rejected: str | None = None) -> None:
        attempt, call = self._attempt, self._attempt.call(self.key)
        began = call.tries or call.error
        event = "was cut short" if began else "has no record"
        if call.error:
            event = f"failed with {summary(rebuild(self._codec, call.error))}"
        if self._unsure and _says_unknown(self._unsure):
            event = f"raised {summary(self._unsure)}"
        body = {
            "kind": "unknown_outcome",
            "prompt": f"Step {self._name!r} {event}, and may have taken effect.{trouble} Did it?",
            "schema": (self._returns is not None and schema_of(self._returns)) or {},
            "tool": self._name,
            "arguments": self._shown_arguments(),
            "key": attempt.id_for(self.key) if began else None,  # a service has not seen this one, whatever it did
            "operation_id": call.operation,
        }
        open_question(attempt, self.key, body, rejected)

    def _shown_arguments(self) -> dict[str, Any]:
        try:
            named = dict(inspect.signature(self._fn).bind(*self._args).arguments)
        except (TypeError, ValueError):
            named = {str(index): value for index, value in enumerate(self._args)}
        shown = {}
        for name, value in (getattr(self._fn, "keywords", {}) | named).items():
            with suppress(ValueError):  # which leaves out live objects and secrets
                if not self._attempt.records.live(value):
                    shown[name] = to_plain_json(Codec().decode_plainly(encode_any(value, name)))
        return shown


def _says_unknown(error: Exception) -> bool:
    return any(isinstance(member, OutcomeUnknown) for member in with_members(error))


def _return_type(fn: Any) -> Any:
    target = unwrapped(fn)
    if isinstance(target, type):
        return target
    annotation = getattr(target, "__annotations__", {}).get("return")
    return annotation if isinstance(annotation, type | None) else hints_of(target).get("return")
