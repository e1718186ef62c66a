"""The calls that wait: questions, timers and signals."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from perdure_checkpoint._backend import Listener, QuestionRow
from perdure_checkpoint._bounds import showable
from perdure_checkpoint._codec import Codec, Json, dumps, to_plain_json
from perdure_checkpoint._errors import InvalidInput
from perdure_checkpoint._seals import question_checksum

from ._attempt import Attempt
from ._errors import GraphError, check_name, explain
from ._fields import adapter_for
from ._questions import Approve, Deny, schema_of

log = logging.getLogger("perdure")

_LONGEST_WAIT = 1000 * 365 * 86400

# Making a schema costs more than the rest of asking, and every replay asks again.
_schema_of_class = functools.lru_cache(256)(schema_of)


async def ask(attempt: Attempt, prompt: str, annotation: Any) -> Any:
    schema = _schema_of_class(annotation) if isinstance(annotation, type) else schema_of(annotation)
    if schema is None or not isinstance(prompt, str):
        attempt.fail(
            GraphError(f"ctx.ask takes text and a type that JSON can carry, not {prompt!r:.60}, {annotation!r}.")
        )
    codec = attempt.execution.codec.knowing(annotation)
    body = {"kind": "ask", "prompt": _text(prompt), "schema": schema}
    key = await _question_key(attempt, "ctx.ask", [prompt, schema.get("type")])
    answer = await _answered(attempt, key, body, lambda data: codec.encode(typed(codec, data, annotation)))
    return attempt.replayed(codec, answer, f"answer to {prompt!r:.60}")


async def approve(
    attempt: Attempt, tool: str, arguments: Mapping[str, Any], schema: Mapping[str, Any] | None, prompt: str | None
) -> Approve | Deny:
    check_name("A tool's name", tool, GraphError)
    shown = to_plain_json(showable(dict(arguments), f"the arguments of {tool!r}"))
    listed = ", ".join(f"{name}={value!r}" for name, value in shown.items())
    body = {
        "kind": "approval",
        "prompt": _text(prompt or f"Allow {tool}({listed})?"),
        "schema": dict(schema or {"type": "object"}),
        "tool": tool,
        "arguments": shown,
    }
    key = await _question_key(attempt, "ctx.approve", [tool, shown])
    answer = await _answered(attempt, key, body, lambda data: data)
    decode = attempt.execution.codec.decode_plainly
    if not answer["approved"]:
        return Deny(decode(answer["reason"]))
    if "arguments" not in answer:
        return Approve(dict(arguments))
    # Whoever edits one argument sends the others back as they were shown, which for bytes or a date is as text.
    edited = decode(answer["arguments"])
    untouched = (name for name in shown if name in edited and repr(edited[name]) == repr(shown[name]))
    return Approve(edited | {name: arguments[name] for name in untouched if name in arguments})


async def sleep(attempt: Attempt, seconds: float) -> None:
    # Not matched by length, which is often worked out from the present time.
    key = await attempt.records.key_for("ctx.sleep")
    if not attempt.call(key).result:
        if key not in attempt.task.calls:
            attempt.record("wait", key, until=_deadline(attempt, seconds))
            await attempt.commit()
        await attempt.park(lambda: False, attempt.call(key).until)
        attempt.record("result", key, value=None)


async def wait_for(attempt: Attempt, name: str, timeout: float | None, annotation: Any) -> Any:
    check_name("A signal's name", name, GraphError)
    execution, key = attempt.execution, await attempt.records.key_for("ctx.wait_for", name)
    codec = execution.codec.knowing(annotation)
    if key not in attempt.task.calls:
        until = None if timeout is None else _deadline(attempt, timeout)
        attempt.record("wait", key, until=until, signal=name)
        execution.journal.batch.listeners.append(Listener(attempt.address(key), execution.threads, name, until))
        execution.journal.batch.wants_mail = True
        await attempt.commit()
    call = attempt.call(key)
    if not call.result:
        await attempt.park(lambda: call.answer, call.until)
        if not call.answer:
            # Stop listening first: a signal that came at the last moment is then either here or kept for later.
            execution.journal.batch.abandoned.append(attempt.address(key))
            execution.journal.batch.wants_mail = True
            await attempt.commit()
        outcome: dict[str, Json] = {}
        if call.answer:
            try:
                outcome["value"] = codec.encode(typed(codec, call.answer[0], annotation))
            except InvalidInput as error:
                outcome["invalid"] = f"The signal {name!r} had a value of the wrong type: {error}."
        attempt.record("result", key, value=outcome)
        await attempt.commit()
    assert call.result
    if "value" in call.result[0]:
        return attempt.replayed(codec, call.result[0]["value"], f"value of the signal {name!r}")
    if "invalid" in call.result[0]:
        raise InvalidInput(call.result[0]["invalid"])
    raise TimeoutError(f"No signal {name!r} came within {timeout} seconds.")


def open_question(attempt: Attempt, key: str, body: dict[str, Json], rejected: str | None = None) -> None:
    """Ask. After an answer that the real type rejected, the same question is opened again."""
    execution, asked = attempt.execution, attempt.call(key).asked
    number = asked if rejected else asked + 1
    question_id = attempt.id_for(key, number)[:20]
    if rejected:
        body = body | {"rejected": rejected}
    attempt.record("ask", key, id=question_id, number=number, question=body)
    row = QuestionRow(question_id, execution.row.id, attempt.address(key), dumps(body), execution.engine.clock())
    execution.journal.batch.asked.append(row._replace(checksum=question_checksum(row)))


def typed(codec: Codec, data: Json, annotation: Any) -> Any:
    """A value from outside, as the type that the node asked for."""
    value = codec.decode_plainly(data)
    if annotation is Any:
        return value
    adapter = adapter_for(annotation)
    try:
        try:
            return adapter.validate_python(value, by_name=True)
        except ValidationError:
            if value != data:
                raise
            # A strict type takes its JSON form only as JSON.
            return adapter.validate_json(dumps(data), by_name=True)
    except ValidationError as error:
        raise InvalidInput(explain(error)) from error


async def _answered(attempt: Attempt, key: str, body: dict[str, Json], accept: Callable[[Json], Json]) -> Json:
    while not (call := attempt.call(key)).result:
        if call.question:
            await attempt.park(lambda: attempt.call(key).question is None)
            continue
        if not call.answer:
            open_question(attempt, key, body)
        else:
            try:
                attempt.record("result", key, value=accept(call.answer[0]))
            except InvalidInput as error:
                open_question(attempt, key, body, str(error))
        await attempt.commit()
    return call.result[0]


async def _question_key(attempt: Attempt, name: str, subject: Any) -> str:
    """A question whose subject changed is a new question. Asking has no effect, so that is no mismatch."""
    key = await attempt.records.key_for(name, subject)
    if key not in attempt.task.calls and any(attempt.call(other).answer for other in attempt.records.unused(name)):
        log.warning(
            "Node %r of run %s asks a new question while an answer to an earlier one is unused. If the wording "
            "changes on every try, take what changes from ctx.now(), ctx.uuid() or a step.",
            *(attempt.task.activation.node, attempt.execution.row.id),
        )
    return key


def _deadline(attempt: Attempt, seconds: float) -> float:
    if not isinstance(seconds, int | float) or not seconds <= _LONGEST_WAIT:
        attempt.fail(GraphError(f"A wait is a number of seconds, up to a thousand years, not {seconds!r}."))
    return attempt.execution.engine.clock() + max(seconds, 0)


def _text(prompt: str) -> str:
    return prompt.encode(errors="backslashreplace").decode()
