"""A `@step` that is called inside another step or a tool.

It is an ordinary call there, with no retry or timeout of its own. But it has its own idempotency key, so that a
service does not take two such calls for one. If it has an undo, its effect is recorded, and is not repeated when the
outer step is.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from perdure_checkpoint.codec import Codec, find_unknown
from perdure_checkpoint.errors import NotStorable
from perdure_checkpoint.system import bound, running_loop

from ..calls import Options, StepInfo, describe
from ..current import INSIDE_STEP
from ..definition import Undo, names
from ..progress import UNDO_STEP, call_id, records
from ..redaction import kept_for_undo

T = TypeVar("T")


def is_same_step(outer: StepInfo, name: str, options: Options) -> bool:
    """Whether `outer` only wraps this step, as a tool that was made of it does."""
    if isinstance(outer, NestedStep):
        return False
    recorded = outer._attempt.call(outer._call).undo
    if options.undo:
        return bool(recorded and recorded["origin"].startswith(options.undo.origin))
    return outer.name == name


class _Replayed(NamedTuple):
    value: Any


class NestedStep(StepInfo):
    def __init__(self, outer: StepInfo, name: str, options: Options, fn: partial[Any]) -> None:
        """`fn` has its arguments bound."""
        self._outer, self._own_name, self._options, self._fn = outer, name, options, fn
        self._top: StepInfo = outer._top if isinstance(outer, NestedStep) else outer
        self._undo: Undo | None = None if self._top.name.startswith(UNDO_STEP) else options.undo
        self.name, self._attempt, self._call = name if self._undo else outer.name, outer._attempt, outer._call
        self._threads, self._nested, self._is_looked_up = outer._threads, outer._nested, outer._is_looked_up
        self._follows_doubt = False  # an earlier try may have taken effect

    @property
    def key(self) -> str:
        _ = self._top.key  # which has the outer step keep its own on every try
        return self._key

    @cached_property
    def _key(self) -> str:  # type: ignore[override]
        if self._is_looked_up and not self._undo:  # the outer `recover` will search by the outer key
            return self._outer._key
        attempt = self._attempt
        # In a step that a fork shares with its source, the key is the one that the source gave, or would have given.
        run_id, *_ = attempt.host.progress.shared.get(self._top._key) or [attempt.host.row.id]
        return attempt.call(self._record_key).identity or call_id(run_id, attempt.task.id, self._record_key)

    @property
    def _key_was_read(self) -> bool:  # type: ignore[override]
        return self._top._key_was_read

    @cached_property
    def _record_key(self) -> str:
        """The same on each try of the outer step, for the same arguments."""
        fn = self._fn
        subject = self._attempt.fingerprints.of(
            [self._outer._key, *fn.args, *(x for pair in sorted(fn.keywords.items()) for x in pair)]
        )
        stem = f"{self._own_name}#in {subject}"
        return f"{stem}#{next(self._nested.setdefault(stem, itertools.count(1)))}"

    def note_operation(self, operation_id: str) -> Awaitable[None]:
        if self._undo:
            self._outer.note_operation(operation_id)
        return super().note_operation(operation_id)

    def call(self) -> Any:
        def on_loop(work: Callable[[], T]) -> T:
            if running_loop() is self._attempt.loop:  # which cannot wait for a commit
                return work()
            return asyncio.run_coroutine_threadsafe(self._committed(work), self._attempt.loop).result()

        if self._undo and (replayed := on_loop(self._begin)):
            return replayed.value
        try:
            with bound(INSIDE_STEP, self):
                value = self._fn()
        except Exception as error:
            if self._undo:
                on_loop(partial(self._record_error, error))
            raise
        if self._undo:
            on_loop(partial(self._record_result, value))
        return value

    async def call_async(self) -> Any:
        async def on_loop(work: Callable[[], T]) -> T:
            if running_loop() is self._attempt.loop:
                return await self._committed(work)
            return await asyncio.wrap_future(
                asyncio.run_coroutine_threadsafe(self._committed(work), self._attempt.loop)
            )

        if self._undo and (replayed := await on_loop(self._begin)):
            return replayed.value
        try:
            with bound(INSIDE_STEP, self):
                value = await self._fn()
        except Exception as error:
            if self._undo:
                await on_loop(partial(self._record_error, error))
            raise
        if self._undo:
            await on_loop(partial(self._record_result, value))
        return value

    async def _committed(self, work: Callable[[], T]) -> T:
        result = work()
        await self._attempt.commit()
        return result

    @property
    def _codec(self) -> Codec:
        assert self._undo
        return self._attempt.host.codec.knowing(self._undo.annotation)

    def _begin(self) -> _Replayed | None:
        attempt, host, undo = self._attempt, self._attempt.host, self._undo
        assert undo
        self._call = self._record_key
        host.undoing.remember(self._key, undo)
        if (call := attempt.call(self._call)).result and not call.unstored:
            value = self._codec.decode(call.result[0])
            if not find_unknown(value):
                return _Replayed(value)
        self._follows_doubt = bool(call.tries and not call.untaken)
        stored = kept_for_undo(undo, undo.arguments_from(self._fn, ()), host.codec, host.deps, host.secrets)
        within = {"within": list(self._keys_above())}
        self._record(records.Call(undo=stored | within, order=host.next_order(), untaken=False, format=records.FORMAT))
        self._record(records.Aside())
        return None

    def _keys_above(self) -> Iterator[str]:
        outer: StepInfo = self
        while isinstance(outer, NestedStep):
            yield (outer := outer._outer)._key

    def _record_error(self, error: Exception) -> None:
        attempt = self._attempt
        described = describe(self._codec, error, attempt.task, attempt.host.secrets)
        self._record(records.Error(described, untaken=not self._follows_doubt and names(self._options.retry, error)))

    def _record_result(self, value: Any) -> None:
        result = records.Result(None, order=self._attempt.host.next_order(), unstored="It cannot be stored.")
        with suppress(NotStorable):
            result.value, result.unstored = self._codec.encode(value), ""
        self._record(result)

    def _record(self, record: records.CallRecord) -> None:
        record.task, record.key = self._attempt.task.id, self._call
        self._attempt.host.record(record)
        self._attempt.host.flush()
