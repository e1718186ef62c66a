"""Makes spans, and keeps a run in one trace whichever process continues it.

Each stretch of execution is a span. The first is noted in the run's journal, and is the parent of the others. Spans
that are open are noted there too, so that whoever recovers the run can send those that a killed process never ended.
"""

import asyncio
import contextvars
import copy
import functools
import time
from collections.abc import Callable
from typing import Any

from opentelemetry import context, trace
from opentelemetry.sdk import trace as sdk
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from perdure_checkpoint.codec import Json
from perdure_checkpoint.errors import Fenced
from perdure_graph.calls import UNOBSERVED, Observation
from perdure_graph.engine import Execution
from perdure_graph.errors import message_of, storable_text
from perdure_graph.progress import records
from perdure_graph.redaction import scrubbed

from .conventions import Attributes, Description, describe, error_type, failure_type, final_name, of_run
from .faults import harmless

_NOTE_AFTER_SECONDS = 0.25  # so that quick work with no span inside it adds nothing to the journal
_CALLER, _FIRST = "caller", "first"  # every other note is an open span, under its id
_headers = TraceContextTextMapPropagator()
_innermost: "contextvars.ContextVar[_Span | None]" = contextvars.ContextVar("perdure_span", default=None)


class Tracing:
    def __init__(self, provider: trace.TracerProvider, content: bool) -> None:
        self.tracer, self.content = provider.get_tracer("perdure"), content

    @harmless
    def watch(self, execution: Execution) -> "_Stretch":
        return execution.context.run(_Stretch, self, execution)

    def notes_for_queue(self) -> dict[str, Json]:
        return {_CALLER: headers} if (headers := _current_headers()) else {}

    @harmless
    def end_abandoned(self, span_id: str, note: Json, last_seen: float) -> None:
        """Send a span that a dead process began, under the id that its children know it by."""
        if not isinstance(self.tracer, sdk.Tracer):
            return
        tracer, where = copy.copy(self.tracer), context.Context()
        tracer.id_generator = ids = _GivenIds(int(note["trace"], 16), int(span_id, 16))
        if note["parent"]:
            parent = trace.SpanContext(ids.trace_id, int(note["parent"], 16), True, trace.TraceFlags(1))
            where = trace.set_span_in_context(trace.NonRecordingSpan(parent), where)
        attributes = note["attributes"] | {"perdure.status": "crashed", "error.type": "crashed"}
        span = tracer.start_span(note["name"], where, trace.SpanKind[note["kind"]], attributes, (), note["start"])
        span.set_status(trace.StatusCode.ERROR, "The process ended before this did.")
        span.end(max(note["start"], min(int(last_seen * 1e9), time.time_ns())))


class _GivenIds(IdGenerator):
    def __init__(self, trace_id: int, span_id: int) -> None:
        self.trace_id, self.span_id = trace_id, span_id

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


class _Stretch:
    """One run, from when this process takes it until it ends, waits or is let go."""

    def __init__(self, tracing: Tracing, execution: Execution) -> None:
        self.tracing, self.execution = tracing, execution
        self.open: set[_Span] = set()
        self.concluded = self._worked = False
        notes, row = dict(execution.progress.notes), execution.row
        first, caller = notes.pop(_FIRST, None), notes.pop(_CALLER, None)
        for span_id, note in notes.items():
            tracing.end_abandoned(span_id, note, row.updated_at)
        where, links = context.get_current(), []
        # A child is under its parent's task. A root that was stored is under what it noted, and not whoever found it.
        if not execution.parent and (row.head or row.status == "pending"):
            finder = trace.get_current_span().get_span_context()
            links = [trace.Link(finder)] if finder.is_valid else []
            where = _headers.extract(first or caller or {}, trace.set_span_in_context(trace.INVALID_SPAN, where))
        self._span = _Span(self, of_run(execution), where, links)
        changes: dict[str, Json] = dict.fromkeys(notes)
        if not execution.parent and not first and (headers := _current_headers()):
            changes[_FIRST] = headers
        self.note(changes)
        self._span.keep()
        execution.ended.add_done_callback(self._end)

    def observing(self, subject: Any, detail: Any) -> Observation:
        self._worked = True
        return self._begin(subject, detail) or UNOBSERVED

    @harmless
    def conclude(self) -> None:
        self.note({span.id: None for span in self.open if span.kept})
        self.concluded = True

    def note(self, changes: dict[str, Json]) -> None:
        """It shares the next commit, and so costs no fsync."""
        if changes and not self.concluded:
            self.execution.record(records.Notes(changes))

    @harmless
    def _begin(self, subject: Any, detail: Any) -> "_Span":
        return _Span(self, describe(self.execution, subject, detail), context.get_current(), [])

    @harmless
    def _end(self, _: object) -> None:
        execution = self.execution
        failure, released = execution.journal.failure, execution.journal.released
        if failure and not execution.row.head and not self._worked:
            return  # its first commit was refused, so there is no such run
        status = released.tree.runs[0].status if released and released.tree else "running"
        self._span.span.set_attribute("perdure.status", "interrupted" if status == "running" else status)
        if status == "failed" and not execution.cause:  # it failed in an earlier stretch
            self._span.fail(failure_type(None, execution.progress))
        trouble = None if isinstance(failure, Fenced) else failure or execution.trouble
        self._span.end(execution.cause or trouble)


class _Span:
    """It is the current span from when it is made."""

    def __init__(self, stretch: _Stretch, what: Description, where: context.Context, links: list[trace.Link]) -> None:
        self._stretch, self._what, self._outer = stretch, what, _innermost.get()
        self._parent, self._start = trace.get_current_span(where).get_span_context(), time.time_ns()
        self._attributes = _known(what.attributes)
        self.span = stretch.tracing.tracer.start_span(what.name, where, what.kind, self._attributes, links, self._start)
        self.id = trace.format_span_id(self.span.get_span_context().span_id)
        self.kept = False
        self._outcome: Any = None
        self._timer: asyncio.TimerHandle | None = None
        stretch.open.add(self)
        if self._outer and self._outer._stretch is stretch:
            self._outer.keep()
        elif self._outer and self._outer._stretch.execution is stretch.execution.parent:
            self._outer._keep_now()  # which shares the child's first commit
        self._token = context.attach(trace.set_span_in_context(self.span, where))
        _innermost.set(self)

    def __enter__(self) -> Callable[[Any], None]:
        self._timer = self._stretch.execution.process.loop.call_later(_NOTE_AFTER_SECONDS, self._keep_now)
        return functools.partial(setattr, self, "_outcome")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._timer:
            self._timer.cancel()
        if not isinstance(error, GeneratorExit):  # which comes in whatever context collects the coroutine
            context.detach(self._token)
            _innermost.set(self._outer)
            if error and not isinstance(error, Exception):
                self.span.set_attribute("perdure.status", "interrupted")
            self.end(error or self._outcome)

    def keep(self) -> None:
        if self.kept or self not in self._stretch.open or not self.span.is_recording():
            return
        self.kept = True
        note = {
            "trace": trace.format_trace_id(self.span.get_span_context().trace_id),
            "parent": trace.format_span_id(self._parent.span_id) if self._parent.is_valid else None,
            "name": self._what.name,
            "kind": self._what.kind.name,
            "start": self._start,
            "attributes": self._attributes,
        }
        self._stretch.note({self.id: note})

    @harmless
    def end(self, outcome: Any) -> None:
        self._stretch.open.discard(self)
        self._stretch.note({self.id: None} if self.kept else {})
        try:
            if self.span.is_recording():
                self._describe(outcome)
        finally:
            self.span.end()

    def fail(self, kind: str, message: str | None = None) -> None:
        self.span.set_attribute("error.type", kind)
        self.span.set_status(trace.StatusCode.ERROR, message)

    def _describe(self, outcome: Any) -> None:
        content, error = self._stretch.tracing.content, outcome if isinstance(outcome, Exception) else None
        ending = self._what.ending(outcome)
        self.span.set_attributes(_known(ending))
        self.span.update_name(final_name(self._what.name, ending))
        if error:
            self.fail(error_type(error), storable_text(scrubbed(message_of(error))) if content else None)
        if content:
            self.span.set_attributes(self._what.content(outcome))

    @harmless
    def _keep_now(self) -> None:
        self.keep()
        if self.kept and not self._stretch.concluded and self._stretch.execution.journal.batch.records:
            self._stretch.execution.journal.flush()


def _known(attributes: Attributes) -> Attributes:
    return {key: storable_text(v) if isinstance(v, str) else v for key, v in attributes.items() if v is not None}


def _current_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    _headers.inject(headers)
    return headers
