"""A node's calls of the KV store. They are recorded, so a replay reads what it read, and writes nothing twice."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from perdure_checkpoint.codec import Codec, encode_any
from perdure_checkpoint.errors import CorruptJournal, Fenced, StorageError
from perdure_checkpoint.storage import Mail, StoreWriter

from ..progress import READ, WRITE, records
from .active_call import ActiveCall
from .attempt import Attempt
from .exceptions import describe, rebuild
from .from_thread import on_loop
from .mismatches import too_slow

T = TypeVar("T")

OnWrite = Callable[[StoreWriter, list[Any]], None]  # called in a write's transaction, with its results


class NodeStoreCalls:
    """What the store needs from the engine in order to be a node's `ctx.store`."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    @property
    def is_live(self) -> bool:
        """Whether calls go unrecorded: inside a step, or in code that the node left running when it finished."""
        return self._attempt.is_inside_step or self._attempt.task.result is not None

    def blocking(self, begin: Callable[[], Awaitable[T]]) -> T:
        return on_loop(self._attempt, lambda _: begin())

    async def read(self, method: str, arguments: Sequence[Any], fetch: Callable[[], Any], codec: Codec) -> Any:
        attempt = self._attempt
        with ActiveCall(attempt) as active:
            attempt.has_read = True
            key = await active.find(f"{READ} {method}", attempt.fingerprints.of(arguments), has_arguments=False)

            async def obtain() -> None:
                if not attempt.call(key).has_outcome:
                    attempt.stop_if_rehearsal()
                    try:
                        value = await attempt.process.threads.run(fetch)
                        attempt.require_running()  # or the next try may have made this read, and acted on it
                        attempt.record_before_effect(key, records.Result(encode_any(value, "what the store gave")))
                    except (StorageError, CorruptJournal):
                        raise
                    except Exception as error:
                        attempt.require_running()
                        attempt.record_before_effect(key, records.Error(describe(attempt.host.codec, error)))

            return await self._outcome(active, key, obtain, codec)

    async def write(
        self,
        items: Sequence[Any],
        values: Sequence[Any],
        apply: Callable[[OnWrite], object],
        read_counters: Callable[[], list[Any]] | None,
    ) -> list[Any]:
        """`items` says what is done to which, and `values` what is put there.

        `read_counters` gives the results of increments without making them. Format 1 did not record them.
        """
        attempt, of = self._attempt, self._attempt.fingerprints.of
        with ActiveCall(attempt) as active:
            # The values are not part of the key, since they may hold the time.
            key, written = await active.find(WRITE, of(items), has_arguments=False), of(values)
            call = attempt.call(key)
            is_new = key not in attempt.task.calls
            if is_new and attempt.pacer.is_overdue and any(attempt.matcher.rivals(active.query)):
                attempt.fail(too_slow(attempt, key))
            # But after a failure, another value is a correction.
            is_corrected = call.result and call.began <= attempt.task.failed_at and call.arguments != written
            if is_corrected and not read_counters:
                attempt.record(key, records.Redo())
            subject = of([item[1:] for item in items])
            record = attempt.complete(key, records.Result(None, write=True, arguments=written, subject=subject))

            async def obtain() -> None:
                if attempt.call(key).has_outcome:
                    return
                attempt.stop_if_rehearsal()
                if read_counters and attempt.matcher.is_replaying_format_1(active.lane):
                    results = await attempt.process.threads.run(read_counters)
                    attempt.require_running()
                    attempt.record_before_effect(key, records.Result(encode_any(results, "the results")))
                else:
                    await attempt.shielded(self._write(key, record, apply))

            results: list[Any] = await self._outcome(active, key, obtain, attempt.host.codec)
            return results

    async def _write(self, key: str, record: records.Result, apply: Callable[[OnWrite], object]) -> None:
        """The result is posted as mail in the write's own transaction, so the write is made if and only if recorded."""
        attempt = self._attempt
        posted: list[Mail] = []

        def on_write(writer: StoreWriter, results: list[Any]) -> None:
            record.value = encode_any(results, "the results")
            posted[:] = [attempt.host.mailbox.post(attempt.address(key), record, writer)]

        attempt.consume_signals()
        await attempt.commit_before_effect()
        work = attempt.process.threads.run(apply, on_write)
        while not work.done():  # even past the node's timeout, or its next try could write again
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        error = work.exception()
        if isinstance(error, Fenced | StorageError | CorruptJournal):
            attempt.give_up_run(error)
        elif isinstance(error, Exception):
            attempt.record_before_effect(
                key, records.Error(describe(attempt.host.codec, error), subject=record.subject)
            )
        elif error:
            raise error
        else:
            attempt.take_posted(key, posted[0])
        if not attempt.call(key).has_outcome:
            attempt.suspend()

    async def _outcome(self, active: ActiveCall, key: str, obtain: Callable[[], Awaitable[None]], codec: Codec) -> Any:
        attempt = self._attempt
        call = await active.outcome(key, obtain)
        if call.result:
            return attempt.replayed(codec, call.result[0], "value from the store", ", or name it in types=")
        raise attempt.note_raised(key, rebuild(attempt.host.codec, call.error))
