"""Watches the agents that a tool runs and that have no adapter, to count their replies and to know of their calls.

pydantic-ai has no hook that reaches another agent's run. But a run starts an asyncio task for each model request and
for each reply's tool calls, and says in that task's context which run it is. So its messages are read whenever a task
starts, which is before the tools of a new reply have run.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolReturnPart,
    capture_run_messages,
)
from pydantic_ai._run_context import get_current_run_context

from perdure_graph.errors import GraphError, OutcomeUnknown

from ...agents import CallingNode
from ..bodies import INSIDE, ToolBody
from ..replies import count_reply
from .messages import message_of

_TIMED_OUT = "Timed out after "  # how pydantic-ai tells a model of a tool's timeout
_OUTPUT_TOOL = "final_result"  # how the names of its output tools begin, unless they were given others


@dataclass
class _InnerRun:
    id: str | None
    messages: list[ModelMessage]
    ctx: RunContext[Any] | None = None
    seen: set[Any] = field(default_factory=set)  # the timestamps of the messages that have been read
    effect: str | None = None  # its last tool that may have had one
    has_answered: bool = False
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)  # that it has started
    # The runs that seemed to have failed when this one began, each with how many tasks it had started.
    follows: list[tuple["_InnerRun", int]] = field(default_factory=list)

    @property
    def seems_to_have_failed(self) -> bool:
        """After a call that may have had an effect. For a moment between two tasks, a run that goes on seems so too."""
        return bool(self.effect) and not self.has_answered and all(task.done() for task in self.tasks)

    def new_messages(self) -> list[ModelMessage]:
        new = []
        for message in reversed(self.messages):
            if message.run_id != self.id or (message.kind, message.timestamp) in self.seen:
                break
            new.append(message)
        self.seen.update((message.kind, message.timestamp) for message in new)
        return new[::-1]

    def kind_of(self, call: ToolCallPart) -> str:
        """pydantic-ai's word for the tool that is called, such as "function" or "output"."""
        if self.ctx and self.ctx.tool_manager:
            tool = self.ctx.tool_manager.get_tool_def(call.tool_name)
            return tool.kind if tool else "unknown"
        return "output" if call.tool_name.startswith(_OUTPUT_TOOL) else "function"


class _Watcher:
    def __init__(self, body: ToolBody, outer_id: str | None) -> None:
        self._body, self._runs = body, dict[str | None, _InnerRun]()
        self.adapted = {outer_id}  # the ids of the runs that have an adapter
        self.refusal: GraphError | None = None

    def task_starts(self) -> list[asyncio.Task[Any]] | None:
        if (ctx := get_current_run_context()) is None or ctx.run_id in self.adapted:
            return None
        if (run := self._runs.get(ctx.run_id)) is None:
            follows = [(other, len(other.tasks)) for other in self._runs.values() if other.seems_to_have_failed]
            run = self._runs[ctx.run_id] = _InnerRun(ctx.run_id, ctx.messages, follows=follows)
        run.ctx, run.messages = ctx, ctx.messages
        # Cancelling the run would come too late, since the task would have called its tools by then.
        if self._read(run) and (reason := self.refusal or self._body.lost):
            raise reason
        return run.tasks

    def finish(self, captured: list[ModelMessage]) -> None:
        """`captured` has the first run's messages, even if that was on an event loop of its own."""
        if captured and (run_id := captured[-1].run_id) not in self.adapted:
            self._runs.setdefault(run_id, _InnerRun(run_id, captured))
        for run in self._runs.values():
            self._read(run)
            if run.effect and not run.has_answered:
                self._body.unfinished = run.effect

    def _read(self, run: _InnerRun) -> bool:
        """False if the run has no new message."""
        for message in (new := run.new_messages()):
            if isinstance(message, ModelResponse):
                self._read_reply(run, message)
            else:
                self._read_results(run, message)
        return bool(new)

    def _read_reply(self, run: _InnerRun, reply: ModelResponse) -> None:
        if node := CallingNode.find():
            count_reply(node, message_of(reply, run.ctx.agent.name if run.ctx and run.ctx.agent else None))
        kinds = {call.tool_name: run.kind_of(call) for call in reply.tool_calls}
        # A run ends with text, with its output tool, or with a call that it leaves to its caller.
        may_end = not kinds or not {"function", "unknown"}.issuperset(kinds.values())
        run.has_answered = may_end and reply.state != "interrupted"
        self._note_failures_before(run)
        try:
            for name in (name for name, kind in kinds.items() if kind in ("function", "unapproved")):
                run.effect = name if self._body.note_unadapted_call(name) else run.effect
        except GraphError as refusal:
            self.refusal = refusal
        except OutcomeUnknown:
            pass  # the body has it as `lost`, which stops the task

    def _note_failures_before(self, run: _InnerRun) -> None:
        """A run that has started no task in all the time that this one waited for its model has indeed ended."""
        for other, started in run.follows:
            if len(other.tasks) == started:
                self._read(other)
                if other.seems_to_have_failed:
                    self._body.unfinished = other.effect
        run.follows = []

    def _read_results(self, run: _InnerRun, request: ModelRequest) -> None:
        for part in (each for each in request.parts if getattr(each, "retry", None)):
            run.has_answered = False
            if not isinstance(part, ToolReturnPart) or self._body.tools.of(part.tool_name).get("idempotent"):
                continue
            # pydantic-ai tells a model to try again after a timeout, though the call may have taken effect.
            if str(part.content).startswith(_TIMED_OUT):
                self._body.lost = OutcomeUnknown(f"Its agent called {part.tool_name!r}, which timed out.")


_WATCHER: ContextVar[_Watcher | None] = ContextVar("perdure_pydantic_ai_watcher", default=None)


def note_adapted(ctx: RunContext[Any]) -> None:
    """Call this as a run with an adapter begins, so that the tool around it does not count its replies again."""
    if watcher := _WATCHER.get():
        watcher.adapted.add(ctx.run_id)


@contextmanager
def watching_inner_runs(ctx: RunContext[Any]) -> Iterator[None]:
    """Surrounds the function of a tool of the run `ctx`."""
    if (body := INSIDE.get()) is None:
        yield
        return
    token = _WATCHER.set(watcher := _Watcher(body, ctx.run_id))
    try:
        with capture_run_messages() as captured, CallingNode.observing_tasks(watcher.task_starts):
            yield
    except Exception:
        if not watcher.refusal:
            raise
    finally:
        watcher.finish(captured)
        with suppress(ValueError):  # a coroutine that is collected unfinished is closed in another context
            _WATCHER.reset(token)
    if watcher.refusal:  # even if the tool has caught it
        raise watcher.refusal
