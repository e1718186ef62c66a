"""The calls that wait for a time or a signal."""

import logging
from contextlib import suppress
from functools import partial
from typing import Any

from perdure_checkpoint.codec import Json
from perdure_checkpoint.errors import InvalidInput

from ..errors import GraphError, check_name
from ..progress import WAIT_FOR, name_in, records
from ..redaction import scrubbed
from .active_call import ActiveCall
from .attempt import Attempt
from .questions import close_and_read_mail, deadline, typed

log = logging.getLogger("perdure")


async def sleep(active: ActiveCall, seconds: float) -> None:
    attempt = active.attempt
    # Not matched by length, which is often worked out from the present time.
    key = await active.find("ctx.sleep", attempt.fingerprints.of([]), has_arguments=False)

    async def obtain() -> None:
        if key not in attempt.task.calls:
            attempt.record(key, records.Wait(deadline(attempt, seconds)))
            await attempt.commit()
        if not (call := attempt.call(key)).result:
            await active.park(key, lambda: call.ended, call.until)
            attempt.record_before_effect(key, records.Result(None))

    await active.outcome(key, obtain)


async def wait_for(active: ActiveCall, name: str, timeout: float | None, annotation: Any) -> Any:
    check_name("A signal's name", name, GraphError)
    attempt = active.attempt
    key = await active.find(WAIT_FOR, attempt.fingerprints.of([name]))
    codec = attempt.host.codec.knowing(annotation)

    outcome: dict[str, Json] = {}

    async def listen() -> None:
        is_new = key not in attempt.task.calls
        until = deadline(attempt, timeout) if is_new and timeout is not None else attempt.call(key).until
        attempt.record(key, records.Wait(until, signal=name))
        await attempt.commit()

    async def obtain() -> None:
        while not attempt.call(key).result:
            if key not in attempt.task.calls or attempt.call(key).deaf:
                await listen()
            call = attempt.call(key)
            await active.park(key, lambda: attempt.call(key).answer, call.until)
            if not call.answer:
                if not call.ended:
                    attempt.record(key, records.Ended())
                # Stop listening first: a signal that came at the last moment is then either here or kept for later.
                await close_and_read_mail(attempt, key)
            if not call.answer:
                return
            try:
                outcome["value"] = codec.encode(typed(codec, records.SentSignal.of(call.answer[0]).value, annotation))
                return
            except InvalidInput as error:
                _set_aside(attempt, key, name, str(error))

    call = await active.outcome(key, obtain, partial(_withdraw, attempt, key, name))
    if not call.result:  # recorded last, so that a signal with no result is one that the node has never seen
        attempt.record_before_effect(key, records.Result(outcome))
    if call.wakes and call.ended > attempt.last_effect:
        attempt.unconsumed_signals.append(key)
    assert call.result
    if "value" in call.result[0]:
        return attempt.replayed(codec, call.result[0]["value"], f"value of the signal {name!r}")
    if "invalid" in call.result[0]:  # as format 1 had it
        raise InvalidInput(call.result[0]["invalid"])
    raise TimeoutError(f"No signal {name!r} came within {timeout} seconds.")


async def stop_listening(attempt: Attempt) -> None:
    """Before a task finishes, withdraw its unfinished waits, so that their signals go back to the thread."""
    waits = [(key, call) for key, call in attempt.task.calls.items() if name_in(key) == WAIT_FOR]
    if leftover := [(key, call) for key, call in waits if call.subject and not call.result]:
        for key, call in leftover:
            if not call.deaf:
                _withdraw(attempt, key, call.subject or "")
        attempt.host.mailbox.check()
        with suppress(Exception):  # the run is lost to this process
            await attempt.host.commit()


def _set_aside(attempt: Attempt, key: str, name: str, why: str) -> None:
    """A signal of the wrong type stays in the journal, and the wait goes on."""
    complaint = scrubbed(f"The signal {name!r} was set aside, and run {attempt.host.row.id} goes on waiting: {why}.")
    log.warning("%s", complaint)
    attempt.record(key, records.Rejected(complaint))


def _withdraw(attempt: Attempt, key: str, name: str, timeout: int = 0) -> None:
    attempt.record_before_effect(key, records.Withdraw(timeout, signal=name))
    attempt.host.flush()
