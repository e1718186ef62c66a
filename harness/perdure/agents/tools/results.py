"""Makes what a tool returns storable inside its step, where a failure to store it would leave the call in doubt."""

import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any

from perdure_checkpoint.codec import MAX_BYTES, Codec, brief, estimate_size, showable, to_plain_json
from perdure_checkpoint.system import escape_surrogates
from perdure_graph.calls import Recover
from perdure_graph.definition import is_async
from perdure_graph.runs import Outcome

# This text is stored in place of a result, and a tool node recognises it on replay, so it must not be reworded.
_NOT_KEPT = "The tool ran, but its result was not kept: it passes the limit of 64 MiB."
_LONGEST_TEXT = MAX_BYTES - 64 * 1024  # which leaves room for the other fields of its message
_SHOWN_CHARS = 2000


def plain(result: Any) -> Any:
    """A result as JSON's own values. It cannot fail: the tool has had its effect, and must not seem to have failed."""
    if isinstance(result, str):
        return escape_surrogates(str.__str__(result))
    try:
        converted = to_plain_json(showable(result, "the result"))
        Codec().encode(converted)
    except ValueError:
        return escape_surrogates(brief(result, MAX_BYTES))
    return converted


def for_model(result: Any) -> Any:
    """As `plain`, with a note in place of a result that is too large."""
    converted = plain(result)
    if isinstance(converted, str) and not isinstance(result, str) and estimate_size(result) > MAX_BYTES:
        return not_kept("")
    return _fitted(converted)


def as_text(result: Any) -> str:
    result = for_model(result)  # a person's `Outcome.done` has the tool's return type
    text: str = _fitted(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False))
    return text


def not_kept(detail: str) -> str:
    return f"{_NOT_KEPT} {detail}".strip()


def was_not_kept(result: Any) -> bool:
    return isinstance(result, str) and result.startswith(_NOT_KEPT)


def _fitted(result: Any) -> Any:
    if isinstance(result, str) and len(result) > _LONGEST_TEXT:
        return not_kept(f"Its {len(result):,} characters begin:\n{result[:_SHOWN_CHARS]}")
    return result


def converting(call: Callable[..., Any], convert: Callable[[Any], Any], on_loop: bool) -> Callable[..., Any]:
    """`convert(call(...))`, as async as `call` is, so that plain code still gets a thread. Keywords are dropped."""

    async def later(result: Awaitable[Any]) -> Any:
        return convert(await result)

    def blocking(*args: Any, **_: Any) -> Any:
        result = call(*args)
        return later(result) if inspect.isawaitable(result) else convert(result)

    async def awaiting(*args: Any, **_: Any) -> Any:
        return await later(call(*args))

    return awaiting if on_loop else blocking


def converting_recovered(recover: Recover, keep: Callable[[Any], Any]) -> Recover:
    """`recover`, with `keep` applied to any result that it finds."""

    def convert(outcome: Any) -> Any:
        return Outcome.done(keep(outcome.value)) if isinstance(outcome, Outcome) and outcome.kind == "done" else outcome

    return functools.wraps(recover)(converting(recover, convert, is_async(recover)))
