"""Watches the body of a tool for a lost reply, and for the calls of any agent that it runs."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from perdure_graph.errors import OutcomeUnknown, summary
from perdure_graph.redaction import scrubbed

from ..agents import ModelError, raise_if_lost
from .calls import Call, Result
from .settings import ToolSettings


@dataclass
class ToolBody:
    options: Mapping[str, Any]
    tools: ToolSettings  # of the agent whose tool it is
    around: "ToolBody | None"
    # Of the agents that it runs:
    lost: OutcomeUnknown | None = None  # what a tool raised
    effect: str | None = None  # the last tool that may have had one

    def note_effect(self, tool: str) -> None:
        self.effect = tool
        if self.around:
            self.around.note_effect(tool)


INSIDE: ContextVar[ToolBody | None] = ContextVar("perdure_tool_body", default=None)


class _Lost(BaseException):
    """Carries a lost reply from a tool to its step, past the framework's `except Exception`."""


def stop_if_lost(error: BaseException) -> None:
    """Call this with a tool's exception where the framework is about to catch it, and to tell the model or try again.

    If it stands for a lost reply, this raises a `BaseException` that ends the step with an unknown outcome.
    """
    if (body := INSIDE.get()) and body.options.get("step", True) and isinstance(error, Exception):
        try:
            _raise_if_lost(error, body)
        except OutcomeUnknown as unknown:
            raise _Lost(unknown) from None


async def guarded(body: Callable[[], Awaitable[Result]], options: Mapping[str, Any], tools: ToolSettings) -> Result:
    """The tool's result, or `OutcomeUnknown` for a lost reply."""
    token = INSIDE.set(inside := ToolBody(options, tools, INSIDE.get()))
    try:
        result = await body()
    except _Lost as lost:
        raise lost.args[0] from lost.args[0].__cause__
    except Exception as error:
        _raise_if_lost(error, inside)
        raise
    finally:
        with suppress(ValueError):  # a coroutine that is collected unfinished is closed in another context
            INSIDE.reset(token)
    if inside.lost:
        raise inside.lost
    return result


async def delegating(call: Call, body: Callable[[], Awaitable[Result]], tools: ToolSettings) -> Result:
    """A model that was told of its agent's failure could only start that again, and repeat its calls."""
    token = INSIDE.set(inside := ToolBody({"step": False}, tools, INSIDE.get()))
    try:
        return await body()
    except Exception as error:
        if inside.effect is None:
            raise
        raise ModelError(
            f"The agent of {call.name!r} called {inside.effect!r}, then failed: {summary(error)}"
        ) from error
    finally:
        with suppress(ValueError):
            INSIDE.reset(token)


def _raise_if_lost(error: Exception, body: ToolBody) -> None:
    if unknown := body.lost or next(
        (each for each in (error, error.__cause__) if isinstance(each, OutcomeUnknown)), None
    ):
        raise unknown
    raise_if_lost(error, body.options.get("retry"), body.options.get("idempotent", False), None)
    if body.effect and not body.options.get("idempotent"):
        raise OutcomeUnknown(scrubbed(f"Its agent called {body.effect!r}, and then came {summary(error)}")) from error
