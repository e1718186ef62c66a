"""The calls that wait for a time or a signal, and how mail reaches the calls of a run."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure_checkpoint.codec import Json, dumps, encode_any
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.journal import FORMAT
from perdure_checkpoint.storage import Listener, Returned

from ..errors import GraphError, check_name
from ..progress.call_fold import Call
from .attempt import Attempt, note_due_timers
from .calling import Calling
from .questions import close_and_read_mail, deadline, typed
from .secrets import scrubbed

if TYPE_CHECKING:
    from ..engine.execution import Execution

log = logging.getLogger("perdure")


async def sleep(calling: Calling, seconds: float) -> None:
    attempt = calling.attempt
    # Not matched by length, which is often worked out from the present time.
    key = await calling.find("ctx.sleep", attempt.fingerprints.of([]), has_arguments=False)

    async def obtain() -> None:
        if key not in attempt.task.calls:
            attempt.record("wait", key, until=deadline(attempt, seconds))
            await attempt.commit()
        if not (call := attempt.call(key)).result:
            await calling.park(key, lambda: call.ended, call.until)
            attempt.decide("result", key, value=None)

    await calling.outcome(key, obtain)


async def wait_for(calling: Calling, name: str, timeout: float | None, annotation: Any) -> Any:
    check_name("A signal's name", name, GraphError)
    attempt, execution = calling.attempt, calling.attempt.execution
    key = await calling.find("ctx.wait_for", attempt.fingerprints.of([name]))
    codec = execution.codec.knowing(annotation)

    outcome: dict[str, Json] = {}

    async def listen() -> None:
        is_new = key not in attempt.task.calls
        until = deadline(attempt, timeout) if is_new and timeout is not None else attempt.call(key).until
        attempt.record("wait", key, until=until, signal=name)
        execution.journal.batch.listeners.append(Listener(attempt.address(key), execution.threads, name, until))
        execution.journal.batch.wants_mail = True
        await attempt.commit()

    async def obtain() -> None:
        while not attempt.call(key).result:
            if key not in attempt.task.calls or attempt.call(key).deaf:
                await listen()
            call = attempt.call(key)
            await calling.park(key, lambda: attempt.call(key).answer, call.until)
            if not call.answer:
                if not call.ended:
                    attempt.record("ended", key)
                # Stop listening first: a signal that came at the last moment is then either here or kept for later.
                await close_and_read_mail(attempt, key)
            if not call.answer:
                return
            try:
                outcome["value"] = codec.encode(typed(codec, _envelope(call.answer[0])["v"], annotation))
                return
            except InvalidInput as error:
                _set_aside(attempt, key, name, str(error))

    call = await calling.outcome(key, obtain, lambda fields: _withdraw(attempt, key, name, fields))
    if not call.result:  # only now, so that a signal with no result is one that the node has never seen
        attempt.decide("result", key, value=outcome)
    if call.wakes and call.ended > attempt.last_effect:
        attempt.borrowed.append(key)
    assert call.result
    if "value" in call.result[0]:
        return attempt.replayed(codec, call.result[0]["value"], f"value of the signal {name!r}")
    if "invalid" in call.result[0]:  # as format 1 had it
        raise InvalidInput(call.result[0]["invalid"])
    raise TimeoutError(f"No signal {name!r} came within {timeout} seconds.")


async def stop_listening(attempt: Attempt) -> None:
    """Before a task finishes: the signals that its leftover waits were given, or are about to be, go back."""
    waits = [(key, call) for key, call in attempt.task.calls.items() if key.startswith("ctx.wait_for#")]
    if leftover := [(key, call) for key, call in waits if call.subject and not call.result]:
        for key, call in leftover:
            if not call.deaf:
                _withdraw(attempt, key, call.subject or "", {})
        attempt.execution.journal.batch.wants_mail = True
        with suppress(Exception):  # the run is lost to this process
            await attempt.execution.journal.commit()


def sent_signal(signal_id: str, thread: str, name: str, value: Any, now: float) -> bytes:
    """A signal as it is stored. It says when it was sent, and where it goes if it is returned."""
    encoded = encode_any(value, "the signal's value")
    return dumps({"$": "signal", "v": encoded, "id": signal_id, "thread": thread, "name": name, "at": now})


def in_order_sent(records: list[Json]) -> Iterator[Json]:
    """Mail as it came, except that kept signals, which come in the order of their waits, are in the order sent."""
    signals = iter(sorted((record for record in records if record["k"] == "signal"), key=lambda r: _sent_at(r) or 0))
    return (next(signals) if record["k"] == "signal" else record for record in records)


def receive_mail(execution: "Execution", record: Json) -> None:
    task, key = execution.progress.tasks.get(record["task"]), record["key"]
    call = task and task.calls.get(key)
    if record["k"] == "signal" and (not call or call.deaf or _is_too_late(call, record)):
        address = f"{record['task']}/{key}"
        _return(execution, address, record["value"], call.subject if call else None)
        execution.journal.batch.spent.append(address)
        return
    if task and (sent_at := _sent_at(record)) is not None:
        note_due_timers(execution, task, sent_at)
    execution.record(record | ({"format": FORMAT} if record["k"] == "signal" else {}))
    if attempt := execution.attempts.get(record["task"]):
        attempt.mail_came(key)
    if (
        call and call.result and not call.doubt and record["k"] == "late"
    ):  # a question may have been asked while this was on its way
        execution.journal.batch.abandoned.append(f"{record['task']}/{key}")


def _is_too_late(call: Call, record: Json) -> bool:
    """A call that listens a second time, perhaps long after its deadline, is given whichever signal is kept."""
    sent_at = _sent_at(record)
    return bool(call.wakes) and call.until is not None and sent_at is not None and sent_at > call.until


def _set_aside(attempt: Attempt, key: str, name: str, why: str) -> None:
    """A signal of the wrong type stays in the journal, and the wait goes on."""
    execution, sent = attempt.execution, _envelope((attempt.call(key).answer or [None])[0])
    complaint = scrubbed(f"The signal {name!r} was set aside, and run {execution.row.id} goes on waiting: {why}.")
    if (signal_id := sent.get("id")) in execution.engine.refused_signals:
        execution.engine.refused_signals[signal_id] = complaint
    log.warning("%s", complaint)
    attempt.record("rejected", key, why=complaint)
    execution.journal.batch.spent.append(attempt.address(key))


def _withdraw(attempt: Attempt, key: str, name: str, fields: Json) -> None:
    execution, call = attempt.execution, attempt.call(key)
    if call.answer:
        _return(execution, attempt.address(key), call.answer[0], name)
    elif call.result and "value" in call.result[0]:
        _return(execution, attempt.address(key), call.result[0]["value"], name)
    execution.journal.batch.spent.append(attempt.address(key))
    attempt.decide("withdraw", key, signal=name, **fields)
    execution.journal.batch.abandoned.append(attempt.address(key))
    execution.journal.batch.wants_mail = True
    execution.journal.flush()


def _return(execution: "Execution", address: str, payload: Json, name: str | None) -> None:
    sent = {"thread": execution.threads[-1], "name": name} | _envelope(payload)
    if sent["name"]:
        execution.journal.batch.returned.append(Returned(sent["thread"], sent["name"], dumps(payload), address))


def _envelope(payload: Json) -> Json:
    """Format 1 stored the value alone."""
    return payload if isinstance(payload, dict) and payload.get("$") == "signal" else {"v": payload}


def _sent_at(record: Json) -> float | None:
    at: float | None = (_envelope(record["value"]) if record["k"] == "signal" else record).get("at")
    return at
