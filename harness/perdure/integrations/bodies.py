"""Watches the body of a tool for a lost reply, and for the calls of any agent that it runs."""

from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from perdure_checkpoint.system import bound
from perdure_graph.errors import GraphError, OutcomeUnknown, summary
from perdure_graph.redaction import scrubbed

from ..agents import ModelError, raise_if_lost
from .calls import Call, Result
from .settings import ToolSettings
from .trails import PastCall, Trail


@dataclass
class ToolBody:
    options: Mapping[str, Any]
    tools: ToolSettings  # of the agent whose tool it is
    trail: Trail  # of that agent's run
    around: "ToolBody | None"
    # Of the agents that it runs:
    lost: OutcomeUnknown | None = None  # what a tool raised
    effect: str | None = None  # the last tool that may have had one
    calls: list[PastCall] = field(default_factory=list)  # made through an adapter
    unfinished: str | None = None  # a tool that an agent with no adapter called before it failed

    def note_call(self, past: PastCall) -> None:
        """An agent with an adapter is about to call a tool in this body."""
        if not past.options.get("idempotent"):
            self._note_effect(past.call.name)
        body: ToolBody | None = self
        while body and not body.options.get("step", True):  # a step stands for all the calls inside it
            body.trail.inner_calls.append(past)
            body = body.around
        if body:
            body.calls.append(past)

    def note_unadapted_call(self, tool: str) -> bool:
        """An agent with no adapter is about to call a tool in this body. Returns whether that may have an effect."""
        options = self.tools.of(tool)
        if options.get("approval"):
            raise cannot_ask("An agent with no adapter", tool)
        if options.get("idempotent"):
            return False
        if doubt := self.doubt():
            self.lost = doubt
            raise doubt
        self._note_effect(tool)
        return True

    def doubt(self) -> OutcomeUnknown | None:
        """Why this call, or one around it, has an unknown outcome so far. Its agents may then add no effect."""
        return self.own_doubt() or (self.around.doubt() if self.around else None)

    def own_doubt(self) -> OutcomeUnknown | None:
        if self.lost or self.options.get("idempotent") or not self.options.get("step", True):
            return self.lost
        tool = self._abandoned_call()
        return OutcomeUnknown(f"Its agent called {tool!r}, and then failed.") if tool else None

    def _abandoned_call(self) -> str | None:
        """A tool that one of its agents called before failing, unless a retry of that agent has made up for it."""
        standing = (past for past in self.calls if past.may_stand and not past.options.get("idempotent"))
        return self.unfinished or next((past.call.name for past in standing), None)

    def _note_effect(self, tool: str) -> None:
        self.effect = tool
        if self.around:
            self.around._note_effect(tool)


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


def cannot_ask(who: str, tool: str) -> GraphError:
    return GraphError(
        f"{who} runs inside a step or tool, where nobody can be asked to approve {tool!r}. With an adapter, "
        'run it from the workflow, or give the tool that runs it the option "step": False.'
    )


async def guarded(body: Callable[[], Awaitable[Result]], inside: ToolBody) -> Result:
    """The tool's result, or `OutcomeUnknown` for a lost reply."""
    try:
        with bound(INSIDE, inside):
            result = await body()
    except _Lost as lost:
        raise lost.args[0] from lost.args[0].__cause__
    except Exception as error:
        _raise_if_lost(error, inside)
        raise
    # The tool has caught its agent's failure. A model that was told of that would ask for the same work again.
    if doubt := inside.own_doubt():
        raise doubt
    return result


async def delegating(call: Call, body: Callable[[], Awaitable[Result]], inside: ToolBody) -> Result:
    """A model that was told of its agent's failure could only start that again, and repeat its calls."""
    try:
        with bound(INSIDE, inside):
            return await body()
    except Exception as error:
        if inside.effect is None:
            raise
        raise ModelError(
            f"The agent of {call.name!r} called {inside.effect!r}, then failed: {summary(error)}"
        ) from error


def _raise_if_lost(error: Exception, body: ToolBody) -> None:
    if unknown := body.lost or next(
        (each for each in (error, error.__cause__) if isinstance(each, OutcomeUnknown)), None
    ):
        raise unknown
    raise_if_lost(error, body.options.get("retry"), body.options.get("idempotent", False), None)
    if body.effect and not body.options.get("idempotent"):
        raise OutcomeUnknown(scrubbed(f"Its agent called {body.effect!r}, and then came {summary(error)}")) from error
