"""Turns a tool's lost reply into an unknown outcome, since a model that was told of the error would call again."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from perdure_graph.definition import Retry, lost_reply, names
from perdure_graph.errors import OutcomeUnknown, message_of
from perdure_graph.redaction import scrubbed

from ..engine import step_key_was_read


def detect_lost_reply(call: Callable[[], Any], retry: Retry | None, idempotent: bool = False) -> Any:
    """`call()`, raising `OutcomeUnknown` in place of a lost reply, unless a new call would be safe.

    A new call is safe if `retry` names the error, or if the tool is idempotent and has not read its key.
    """

    async def later(result: Awaitable[Any]) -> Any:
        with _detecting(retry, idempotent):
            return await result

    with _detecting(retry, idempotent):
        result = call()
    return later(result) if inspect.isawaitable(result) else result


@contextmanager
def _detecting(retry: Retry | None, idempotent: bool) -> Iterator[None]:
    unrelated = sys.exception()  # what the caller is handling becomes the context of whatever is raised here
    try:
        yield
    except Exception as error:
        raise_if_lost(error, retry, idempotent, unrelated)
        raise


def raise_if_lost(error: Exception, retry: Retry | None, idempotent: bool, unrelated: BaseException | None) -> None:
    """Raise `OutcomeUnknown` if a tool's error stands for a lost reply, and a new call would not be safe."""
    is_safe = not step_key_was_read() if idempotent else names(retry, error)
    if not is_safe and (lost := lost_reply(error, unrelated)):
        errors = [error] if lost is error else [error, lost]
        raise OutcomeUnknown(scrubbed(", after ".join(map(_describe, errors)))) from error


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {message_of(error)}".removesuffix(": ")
