"""Watches the agents that a tool runs and that have no adapter, to count their replies and to know of their calls.

pydantic-ai has no hook that reaches another agent's run. But a run starts an asyncio task for each model request and
for each reply's tool calls, and says in that task's context which run it is. So its messages are read whenever a task
starts, which is before the tools of a new reply have run.

A run may be on a loop that the tool has made, as with `asyncio.run`. It still inherits the clock that pydantic-ai lets
a durable engine set, and reads that for its first message. So the clock is what finds such a loop.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from pydantic_ai import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai._run_context import get_current_run_context
from pydantic_ai._utils import now_utc, override_now_utc

from perdure_checkpoint.system import bound
from perdure_graph.errors import GraphError, OutcomeUnknown

from ...agents import CallingNode
from ..bodies import INSIDE, ToolBody
from ..replies import count_reply
from .messages import message_of

_TIMED_OUT = "Timed out after "  # how pydantic-ai tells a model of a tool's timeout


@dataclass
class _InnerRun:
    ctx: RunContext[Any]  # the latest
    seen: set[Any] = field(default_factory=set)  # the timestamps of the messages that have been read
    effect: str | None = None  # its last tool that may have had one
    has_answered: bool = False

    def new_messages(self) -> list[ModelMessage]:
        new = []
        for message in reversed(self.ctx.messages):
            if message.run_id != self.ctx.run_id or (message.kind, message.timestamp) in self.seen:
                break
            new.append(message)
        self.seen.update((message.kind, message.timestamp) for message in new)
        return new[::-1]

    def kind_of(self, call: ToolCallPart) -> str:
        """pydantic-ai's word for the tool that is called, such as "function" or "output"."""
        tool = self.ctx.tool_manager and self.ctx.tool_manager.get_tool_def(call.tool_name)
        return tool.kind if tool else "unknown"


def _task_around(ctx: RunContext[Any]) -> asyncio.Task[Any] | None:
    """The task in which a run's `wrap_run` hooks wait for it. It ends as the run does, with the run's error.

    The messages would not do: those of a run whose last answer was rejected look like those of one that succeeded.
    """
    for task in asyncio.all_tasks():
        waiting: Any = task.get_coro()
        while (frame := getattr(waiting, "cr_frame", None)) and frame.f_code.co_name != "wrap_run":
            waiting = waiting.cr_await
        if frame and getattr(frame.f_locals.get("ctx"), "run_id", None) == ctx.run_id:
            return task
    return None


class _Watcher:
    def __init__(self, body: ToolBody, outer_id: str | None) -> None:
        self._body, self._runs = body, dict[str | None, _InnerRun]()
        self.adapted = {outer_id}  # the ids of the runs that have an adapter
        self.refusal: GraphError | None = None

    def task_starts(self) -> None:
        if (ctx := get_current_run_context()) is None or ctx.run_id in self.adapted:
            return
        if (run := self._runs.get(ctx.run_id)) is None:
            run = self._runs[ctx.run_id] = _InnerRun(ctx)
            if task := _task_around(ctx):
                task.add_done_callback(partial(self._ended, run))
        run.ctx = ctx
        # Cancelling the run would come too late, since the task would have called its tools by then.
        if self._read(run) and (reason := self.refusal or self._body.lost):
            raise reason

    def finish(self) -> None:
        for run in list(self._runs.values()):
            self._ended(run)

    def _ended(self, run: _InnerRun, task: asyncio.Task[Any] | None = None) -> None:
        """A run that was cancelled, or that outlasts the tool, has failed unless its model had answered."""
        self._read(run)
        has_failed = task.exception() is not None if task and not task.cancelled() else not run.has_answered
        run.has_answered = not has_failed
        if run.effect and has_failed:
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
            count_reply(node, message_of(reply, run.ctx.agent.name if run.ctx.agent else None))
        kinds = {call.tool_name: run.kind_of(call) for call in reply.tool_calls}
        # A run ends with text, with its output tool, or with a call that it leaves to its caller.
        may_end = not kinds or not {"function", "unknown"}.issuperset(kinds.values())
        run.has_answered = may_end and reply.state != "interrupted"
        try:
            for name in (name for name, kind in kinds.items() if kind in ("function", "unapproved")):
                run.effect = name if self._body.note_unadapted_call(name) else run.effect
        except GraphError as refusal:
            self.refusal = refusal
        except OutcomeUnknown:
            pass  # the body has it as `lost`, which stops the task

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
    outside = copy_context()

    def clock() -> datetime:
        CallingNode.observe_this_loop()
        return outside.copy().run(now_utc)

    watcher = _Watcher(body, ctx.run_id)
    try:
        with bound(_WATCHER, watcher), override_now_utc(clock), CallingNode.observing_tasks(watcher.task_starts):
            yield
    except Exception:
        if not watcher.refusal:
            raise
    finally:
        watcher.finish()
    if watcher.refusal:  # even if the tool has caught it
        raise watcher.refusal
