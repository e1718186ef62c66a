"""A `@step` with an undo that is called inside another step or a tool.

It is an ordinary call there, which is not replayed or retried. But its effect is recorded, so that it can be undone.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from perdure_checkpoint.errors import NotStorable
from perdure_checkpoint.system import running_loop

from ..calls import Options, StepInfo, describe
from ..current import INSIDE_STEP
from ..definition import names
from ..progress import UNDO_STEP, records
from ..redaction import kept_for_undo

_IS_COVERED = ContextVar("perdure_covered_by_undo", default=False)


class NestedEffect(NamedTuple):
    outer: StepInfo
    options: Options
    fn: Callable[..., Any]  # with its arguments bound

    @staticmethod
    def of(options: Options, fn: Callable[..., Any]) -> "NestedEffect | None":
        """None if it needs no record: outside a run, within an undo, or where an outer undo covers it."""
        outer: StepInfo | None = INSIDE_STEP.get()
        if not (outer and options.undo) or outer.name.startswith(UNDO_STEP) or outer._attempt.call(outer._call).undo:
            return None
        return None if _IS_COVERED.get() else NestedEffect(outer, options, fn)

    def call(self) -> Any:
        loop = self.outer._attempt.loop

        def on_loop(work: Callable[..., Any], *args: Any) -> Any:
            if running_loop() is loop:  # which cannot wait for a commit
                return work(*args)
            return asyncio.run_coroutine_threadsafe(self._committed(work, *args), loop).result()

        key, token = on_loop(self._begin), _IS_COVERED.set(True)
        try:
            value = self.fn()
        except Exception as error:
            on_loop(self._end, key, None, error)
            raise
        finally:
            _IS_COVERED.reset(token)
        on_loop(self._end, key, value, None)
        return value

    async def call_async(self) -> Any:
        loop = self.outer._attempt.loop

        async def on_loop(work: Callable[..., Any], *args: Any) -> Any:
            if running_loop() is loop:
                return await self._committed(work, *args)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._committed(work, *args), loop))

        key, token = await on_loop(self._begin), _IS_COVERED.set(True)
        try:
            value = await self.fn()
        except Exception as error:
            await on_loop(self._end, key, None, error)
            raise
        finally:
            _IS_COVERED.reset(token)
        await on_loop(self._end, key, value, None)
        return value

    async def _committed(self, work: Callable[..., Any], *args: Any) -> Any:
        result = work(*args)
        await self.outer._attempt.commit()
        return result

    def _begin(self) -> str:
        attempt, undo = self.outer._attempt, self.options.undo
        assert undo
        host = attempt.host
        stored = kept_for_undo(undo, undo.arguments_from(self.fn, ()), host.codec, host.deps, host.secrets)
        # If the outer step is tried again, an idempotent call is the same effect again, and any other is a new one.
        stem = f"{undo.name}#in {attempt.fingerprints.of([self.outer._key, stored])}"
        number = self.outer._nested[stem] = self.outer._nested.get(stem, 0) + 1
        while not self.options.idempotent and f"{stem}#{number}" in attempt.task.calls:
            number += 1
        key = f"{stem}#{number}"
        self._record(key, records.Call(undo=stored, order=host.next_order(), untaken=False, format=records.FORMAT))
        self._record(key, records.Aside())
        return key

    def _end(self, key: str, value: Any, error: Exception | None) -> None:
        attempt, undo = self.outer._attempt, self.options.undo
        assert undo
        host, codec = attempt.host, attempt.host.codec.knowing(undo.annotation)
        if error:
            described = describe(codec, error, attempt.task, host.secrets)
            return self._record(key, records.Error(described, untaken=names(self.options.retry, error)))
        result = records.Result(None, order=host.next_order(), unstored="It was not kept.")
        if "result" in undo.parameters:
            with suppress(NotStorable):
                result.value, result.unstored = codec.encode(value), None
        self._record(key, result)

    def _record(self, key: str, record: records.CallRecord) -> None:
        record.task, record.key = self.outer._attempt.task.id, key
        self.outer._attempt.host.record(record)
        self.outer._attempt.host.flush()
