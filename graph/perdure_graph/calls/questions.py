"""The calls that wait for a person: `ctx.ask` and `ctx.approve`."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from perdure_checkpoint.codec import Codec, Json, bounded, dumps, showable, to_plain_json, with_lists
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import decode_labels
from perdure_checkpoint.system import escape_surrogates

from ..errors import GraphError, check_name, explain, summary
from ..progress import APPROVE, ASK, is_denial, prompt_checksum, records
from ..runs import Approve, Deny, misfit_of, schema_for, schema_of, with_types, with_untouched
from ..state import adapter_for, left_out
from .active_call import ActiveCall
from .attempt import Attempt, Edit

log = logging.getLogger("perdure")

_LONGEST_WAIT = 1000 * 365 * 86400
_NUMBER = re.compile(r"\s*[-+]?[\d_.]+([eE][-+]?[\d_]+)?\s*")
_NO_NUMBER = ("int_parsing", "float_parsing", "decimal_parsing")

# Making a schema costs more than the rest of asking, and every replay asks again.
_schema_of_class = functools.lru_cache(256)(schema_of)


async def ask(
    active: ActiveCall, prompt: str, annotation: Any, timeout: float | None = None, call_id: str | None = None
) -> Any:
    """With a `call_id`, it is the same question however it is worded."""
    attempt = active.attempt
    schema = _schema_of_class(annotation) if isinstance(annotation, type) else schema_of(annotation)
    if schema is None or not isinstance(prompt, str):
        attempt.fail(
            GraphError(f"ctx.ask takes text and a type that JSON can carry, not {prompt!r:.60}, {annotation!r}.")
        )
    codec = attempt.host.codec.knowing(annotation)
    question = _Question(active, {"kind": "ask", "prompt": escape_surrogates(prompt), "schema": schema}, timeout)
    subject = [call_id or prompt, schema.get("type")]
    answer = await question.answer(ASK, subject, lambda data: codec.encode(typed(codec, data, annotation)), call_id)
    return attempt.replayed(codec, answer, f"answer to {prompt!r:.60}")


async def approve(
    active: ActiveCall,
    tool: str,
    arguments: Mapping[str, Any],
    schema: Mapping[str, Any] | None,
    prompt: str | None,
    timeout: float | None,
    check: Callable[[dict[str, Any]], object] | None = None,
    call_id: str | None = None,
) -> Approve | Deny:
    """`check` is for a caller that converts edited arguments itself. It refuses them by raising."""
    # To show an iterator would use it up.
    arguments = with_lists(bounded(dict(arguments), f"the arguments of {tool!r}", only_iterators=True))
    plain = _shown(tool, arguments)
    subject = [tool, plain]
    shown = active.attempt.host.secrets.scrubbed(plain, only_credentials=True)
    form = dict(schema or {"type": "object"}) if check else schema_for(arguments, shown, schema)
    listed = ", ".join(f"{name}={value!r}" for name, value in shown.items())
    # Only in the prompt, since the arguments identify the question.
    absent = {".".join(map(str, path)): default for path, default in left_out(form, shown) if default is not None}
    defaults = ", ".join(f"{path}={default!r}" for path, default in form.get("x-defaults", absent).items())
    usual = f"Allow {tool}({listed})?" + (f" It will use the defaults {defaults}." if check and defaults else "")
    body = {
        "kind": "approval",
        "prompt": escape_surrogates(prompt or usual),
        "schema": form,
        "tool": tool,
        "arguments": shown,
    }
    decode = active.attempt.host.codec.decode_plainly

    def edited(answer: Json) -> dict[str, Any]:
        if answer.get("typed"):
            return with_types(arguments, shown, decode(answer["arguments"]), schema)
        return with_untouched(arguments, shown, decode(answer["arguments"]))

    def accept(answer: Json) -> Json:
        if "arguments" not in answer:
            return answer
        if check:
            check(edited(answer))
            return answer
        if why := misfit_of(form, decode(answer["arguments"]), shown):  # it may have been asked with a looser schema
            raise InvalidInput(why)
        # Format 1 gave the node its edits unconverted, and a replay must do the same. So converted ones are marked.
        edited(answer := answer | {"typed": True})
        return answer

    question = _Question(active, body, timeout, has_own_prompt=bool(prompt))
    answer = await question.answer(APPROVE, subject, accept, call_id)
    if not answer["approved"]:
        return Deny(decode(answer["reason"]))
    decision = Approve(edited(answer) if "arguments" in answer else dict(arguments))
    if "arguments" in answer and not check:
        after = _shown(tool, decision.arguments or {})
        if replaced := [value for name, value in plain.items() if after.get(name) != value]:
            object.__setattr__(decision, "_is_unread", True)
            active.attempt.edits.append(Edit(question.key, decision, replaced, body))
    return decision


def refuse_ignored_edit(attempt: Attempt, step_arguments: Json = None) -> bool:
    """Ask again if the node has not read an approver's edit, and is about to finish or to give a step an old value.

    True if so. The task must then run again, to wait for the new answer.
    """
    for key, decision, replaced, body in attempt.edits:
        if step_arguments is None:
            is_ignored = attempt.calls_made[-1].key == key
        else:
            is_ignored = any(value in replaced for value in _parts(list(step_arguments.values())))
        if is_ignored and hasattr(decision, "_is_unread"):
            until = attempt.call(key).until
            why = "the code that asked does not use edited arguments. Approve the call as it is, or deny it"
            open_question(attempt, key, body | ({} if until is None else {"expires_at": until}), why)
            return True
    return False


def _parts(data: Json) -> Iterator[Json]:
    yield data
    for part in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _parts(part)


def has_asked_approval(attempt: Attempt, tool: str, arguments: Mapping[str, Any]) -> bool:
    """Whether an earlier try asked for approval of this call, and this one has yet to."""
    if not attempt.task.calls or not attempt.matcher.unused_of(APPROVE):
        return False
    return attempt.matcher.has_unused(f"{APPROVE}#{attempt.fingerprints.of([[tool, _shown(tool, arguments)]])}")


class _Question:
    def __init__(
        self, active: ActiveCall, body: dict[str, Json], timeout: float | None, has_own_prompt: bool = False
    ) -> None:
        self._active, self._attempt, self._body, self._timeout = active, active.attempt, body, timeout
        self._has_own_prompt = (
            has_own_prompt  # the caller wrote the prompt, so it can change while the key stays the same
        )
        self._deadline = None if timeout is None else deadline(self._attempt, timeout)
        self.key = ""

    async def answer(self, name: str, subject: Any, accept: Callable[[Json], Json], call_id: str | None = None) -> Json:
        attempt = self._attempt
        self.key = key = await self._active.find(name, attempt.fingerprints.of([subject]), call_id=call_id)
        if key not in attempt.task.calls and call_id is None:
            self._replace_earlier(name)
        call = await self._active.outcome(key, lambda: self._obtain(accept))
        if not call.result:
            raise TimeoutError(f"Nobody answered {self._body['prompt']!r:.80} in time.")
        return call.result[0]

    def _replace_earlier(self, name: str) -> None:
        """A question whose subject changed is a new question. Asking has no effect, so that is no mismatch."""
        attempt, matcher = self._attempt, self._attempt.matcher
        if any(attempt.call(other).answer for other in matcher.unused_of(name)):
            self._warn()
        if not (key := matcher.skip_record(self._active.query)):
            return
        earlier = attempt.call(key)
        if earlier.subject != self._body.get("tool"):
            return
        if is_denial(key, earlier):  # whoever answers now decides
            attempt.record(key, records.Aside())
        # Keep the earlier deadline, or a prompt that changes on every try would never expire.
        if earlier.question and earlier.until is not None and self._deadline is not None:
            self._deadline = earlier.until

    async def _obtain(self, accept: Callable[[Json], Json]) -> None:
        """Ask until a valid answer comes or the question expires. A changed prompt is asked again, unless denied."""
        attempt, key = self._attempt, self.key
        while True:
            call = attempt.call(key)
            is_stale = self._has_own_prompt and call.prompt not in (None, self._checksum())
            if call.expired or (call.result and (not is_stale or is_denial(key, call))):
                return
            if call.question and (is_stale or (call.until is None and self._deadline is not None)):
                await close_and_read_mail(attempt, key)
                if call.question:
                    self._open()
            elif call.question:
                await self._await_answer()
                continue
            elif not call.answer or (is_stale and not is_denial(key, call)):
                if call.answer or call.result:
                    self._warn()
                self._open()
            else:
                try:
                    accepted = accept(call.answer[0])
                except Exception as error:  # a validator may trip over an answer in any way
                    self._open(str(error) if isinstance(error, InvalidInput) else summary(error))
                else:
                    attempt.record(key, records.Result(accepted))
            await attempt.commit()

    async def _await_answer(self) -> None:
        attempt, key = self._attempt, self.key
        call = attempt.call(key)
        await self._active.park(key, lambda: call.question is None, call.until)
        if call.question:
            if not call.ended:
                attempt.record(key, records.Ended())
            # Close it first: an answer that came at the last moment is then either here, or was refused.
            await close_and_read_mail(attempt, key)
            if call.question:
                attempt.record_before_effect(key, records.Expired())

    def _open(self, rejected: str | None = None) -> None:
        recorded = self._attempt.call(self.key).until
        until = self._deadline if recorded is None else recorded
        open_question(self._attempt, self.key, self._body | ({} if until is None else {"expires_at": until}), rejected)

    def _checksum(self) -> int:
        secrets = self._attempt.host.secrets
        return prompt_checksum(secrets.scrubbed(self._body["prompt"], only_credentials=True))

    def _warn(self) -> None:
        log.warning(
            "Node %r of run %s asks a new question while an answer to an earlier one is unused. If the wording "
            "changes on every try, take what changes from ctx.now(), ctx.uuid() or a step.",
            *(self._attempt.node.name, self._attempt.host.row.id),
        )


def open_question(attempt: Attempt, key: str, body: dict[str, Json], rejected: str | None = None) -> None:
    """Ask. After an answer that the real type rejected, the same question is opened again."""
    call = attempt.call(key)
    number = call.asked if rejected else call.asked + 1
    question_id = attempt.id_for(key, number)[:20]
    if rejected:
        body = body | {"rejected": rejected}
    # Whoever approves must see what it is about, even if that came from `deps`.
    secrets, words = attempt.host.secrets, {name: body[name] for name in ("prompt", "arguments") if name in body}
    body = body | secrets.scrubbed(words, attempt.task, only_credentials=body["kind"] != "unknown_outcome")
    if labels := attempt.host.row.labels:
        body["labels"] = decode_labels(labels)
    attempt.record_before_effect(key, records.Ask(id=question_id, number=number, question=body))


async def close_and_read_mail(attempt: Attempt, key: str) -> None:
    """Close a call's question or listener, and take in whatever came for it before that."""
    attempt.host.mailbox.close(attempt.address(key))
    attempt.host.mailbox.check()
    await attempt.commit()


def deadline(attempt: Attempt, seconds: float) -> float:
    if not isinstance(seconds, int | float) or not seconds <= _LONGEST_WAIT:
        attempt.fail(GraphError(f"A wait is a number of seconds, up to a thousand years, not {seconds!r}."))
    return float(attempt.process.clock() + max(seconds, 0))


def typed(codec: Codec, data: Json, annotation: Any) -> Any:
    """A value from outside, as the type that the node asked for."""
    value = codec.decode_plainly(data)
    if annotation is Any:
        return value
    adapter = adapter_for(annotation)
    _refuse_underscores(adapter, value)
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


def _refuse_underscores(adapter: TypeAdapter[Any], value: Any) -> None:
    """pydantic reads the text 1_0 as 10. To find out if it would here, it is given 1?0 in its place."""
    spoiled: dict[str, str] = {}

    def spoil(part: Any) -> Any:
        if type(part) is dict:
            return {key: spoil(item) for key, item in part.items()}
        if type(part) in (list, tuple):
            return type(part)(map(spoil, part))
        if type(part) is str and "_" in part and _NUMBER.fullmatch(part):
            spoiled[text := part.replace("_", "?")] = part
            return text
        return part

    probe = spoil(value)
    if not spoiled:
        return
    try:
        adapter.validate_python(probe, by_name=True)
    except ValidationError as error:
        for each in error.errors():
            if each["type"] in _NO_NUMBER and type(text := each["input"]) is str and text in spoiled:
                raise InvalidInput(f"{spoiled[text]!r:.40} is not a number") from None


def _shown(tool: str, arguments: Mapping[str, Any]) -> Json:
    check_name("A tool's name", tool, GraphError)
    return to_plain_json(showable(dict(arguments), f"the arguments of {tool!r}"))
