"""One pass through a workflow, on a workspace of its own, with at most one crash."""

import asyncio
import inspect
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from perdure_checkpoint.codec import Codec, bounded, brief
from perdure_checkpoint.errors import InvalidInput, NotFound, PerdureError, StorageError
from perdure_checkpoint.journal import Group
from perdure_checkpoint.journal import Outcome as Committed
from perdure_checkpoint.storage import UNFINISHED, RecordRow
from perdure_graph.definition import Graph
from perdure_graph.engine import Engine, load, unknown_outcomes
from perdure_graph.progress import DOUBT, Event, QuestionEvent, RunEvent, StepEvent, TaskEvent, events_of, records
from perdure_graph.runs import Limits, Outcome, Question, Result, Run, RunFailed

from ..runtime import AsyncRuntime
from .audit import Audit
from .clock import Clock
from .comparing import Ids, says_nothing
from .scratch import scratch_runtime
from .steps import Place, Steps

_MOST_WAITS = 1000
_PATIENCE_SECONDS = 5.0
_SHOWN_OF_A_COMMIT = 3
_GONE = "The process is gone."

Answers = Mapping[str, Any] | Callable[[Question], Any]


@dataclass(frozen=True)
class Workflow:
    graph: Graph[Any]
    inputs: Sequence[Any]
    answers: Answers
    signals: Sequence[tuple[str, Any]]
    deps: Callable[[], Any] | None
    effects: Callable[[Any], Any] | None
    result: Callable[[Run[Any]], Any] | None
    types: Sequence[Any]
    limits: Limits | None
    clock: Clock
    labels: Mapping[str, str] | None
    context: Any


class Mark(NamedTuple):
    """The nth record of a kind. It finds a commit in any trial, whereas the commit's number varies with timing."""

    kind: str
    node: str | None
    nth: int


class Point(NamedTuple):
    commit: int | Mark
    side: str  # "before" or "after"


class Crashed(StorageError):
    """What every commit of a Runtime meets once it is dead."""


class Trial:
    def __init__(self, workflow: Workflow, workspace: Path, point: Point | None) -> None:
        self._workflow, self._workspace, self._point = workflow, workspace, point
        self._clock = Clock()
        self._clock._now = workflow.clock()
        self._answers: dict[str, Any] = {}
        self._in_doubt: set[str] = set()
        self._has_restarted = False
        self._causes: dict[str, BaseException | None] = {}  # of failures, by run
        self._background: list[Run[Any]] = []
        self.steps, self.audit = Steps(), Audit(workspace)
        self.commits = 0
        self.marks: list[list[Mark]] = []  # of each commit, up to and including the one that crashed
        self._records: Counter[tuple[str, str | None]] = Counter()
        self.crash: str | None = None  # where it was, if the trial came that far
        self.cut: set[Place] = set()  # what the crash left unfinished
        self.asked: Counter[Place] = Counter()
        self.failure: Exception | None = None
        self.failed_in: Place | None = None
        self.undone_after: str | None = None  # the error of a run that failed and was undone, as it may be meant to
        self.result: Any = None
        self.effects: Any = None

    async def run(self) -> None:
        async with _opened(self._workflow.deps) as deps:
            with ExitStack() as audits, _silencing_the_dead():
                async with self._runtime(deps) as rt:
                    audits.enter_context(self.audit.watching(rt._open.engine))
                    for name, value in self._workflow.signals:
                        await rt.signal("crash-matrix", name, value, labels=self._workflow.labels)
                    self._arm(rt._open.engine)
                    await self._finish(rt, deps)
                if self.crash:
                    await self._outlast_threads()
                    self.steps.thaw()
                    async with self._runtime(deps) as rt:
                        audits.enter_context(self.audit.watching(rt._open.engine))
                        self._survey(rt)
                        self._has_restarted, self._background = True, []
                        await self._finish(rt, deps)

    def crashed_on(self, side: str) -> bool:
        return bool(self.crash and self._point and self._point.side == side)

    def _runtime(self, deps: Any) -> AsyncRuntime:
        workflow = self._workflow
        rt = scratch_runtime(self._workspace, workflow.graph, deps, workflow.types, self._clock)
        rt._open.engine.wrap_step = self.steps.wrap
        return rt

    def _arm(self, engine: Engine) -> None:
        real = engine.committer._commit

        def commit(group: Group, *, wait: bool = True) -> list[Committed]:
            if not self.crash:
                self.commits += 1
                self.marks.append(marks := self._marks_of(group))
                if not self._point or self._point.commit not in (self.commits, *marks):
                    return real(group)
                if self._point.side == "after":
                    real(group)
                self.crash = f"{self._point.side} commit {self.commits} ({_describe(group)})"
                self.steps.freeze()
                engine.ownership.closing = True  # or a join, which commits nothing, would wait for a dead child
            # Nobody waits on a late outcome, so its failure would only be logged, which the dead cannot do.
            writes, gone = [*group.batches, *group.transitions], Crashed(_GONE)
            return [(done, None, None if _name_of(write) == "post" else gone) for write, done in writes]

        engine.committer._commit = commit  # type: ignore[method-assign]

    def _marks_of(self, group: Group) -> list[Mark]:
        marks = []
        for batch, _ in group.batches:
            for body, _ in batch.records:
                record = records.decode(body, "")
                kind = type(record).__name__, getattr(record, "node", None)
                self._records[kind] += 1
                marks.append(Mark(*kind, self._records[kind]))
        return marks

    async def _outlast_threads(self) -> None:
        """A plain node cannot be killed, but it holds an owner's token until it ends."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while any((self._workspace / "owners").iterdir()) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _survey(self, rt: AsyncRuntime) -> None:
        backend = rt._backend
        rows = backend.runs(statuses=["running", "waiting"])
        for row in rows:
            if row.head and (loaded := load(backend, row.id, Codec())):
                tasks = loaded.progress.tasks.values()
                self.cut |= {Place(row.graph, task.activation.node) for task in tasks if not task.waiting}
        self._in_doubt = {unknown.key for unknown in unknown_outcomes(backend, rows)}

    async def _finish(self, rt: AsyncRuntime, deps: Any) -> None:
        """Take every input as far as it goes, as a program would that starts with `recover()`."""
        workflow = self._workflow
        try:
            for turn, given in enumerate(workflow.inputs):
                run = await self._complete(rt, f"{turn:020x}", given)
        except Exception as error:
            self.failure = error if self._has_restarted or not self.crash else None
            if isinstance(self.failure, RunFailed):
                self.failed_in = await _failed_in(rt, self.failure.run)
            return
        ids = Ids({*self.steps.keys, *(row.id for row in rt._backend.runs())})
        if workflow.result:
            self.result = ids.plain({"result": workflow.result(run)})
        else:
            stored = {"/".join([*item.namespace, item.key]): item.value for item in await rt.store.search(plain=True)}
            self.result = ids.plain({"state": run.state, "store": stored})
            if self._background:  # which are in no fixed order
                ends = ([each.graph, each.status, each.state] for each in self._background)
                self.result["background"] = sorted((ids.plain(end, numbering=False) for end in ends), key=repr)
        if run.status == "failed" and not workflow.result:
            self.result["error"] = ids.plain(run.error)
        if workflow.effects:
            observed = workflow.effects(deps)
            observed = await observed if inspect.isawaitable(observed) else observed
            if not self._point and says_nothing(observed):
                raise InvalidInput(
                    f"effects returned {brief(observed)}, which says nothing of what was done, so every trial would "
                    "pass. Have it return data, such as a list of the payments that were made."
                )
            self.effects = ids.plain(bounded(observed, "effects"), numbering=False)

    async def _complete(self, rt: AsyncRuntime, run_id: str, given: Any) -> Run[Any]:
        workflow = self._workflow
        try:
            result = Result(await rt.get(run_id))
        except NotFound:
            result = await rt._start(
                run_id,
                workflow.graph,
                given,
                "crash-matrix",
                workflow.limits,
                "reject",
                workflow.labels,
                workflow.context,
            )
        self._causes[run_id] = result.cause
        for _ in range(_MOST_WAITS):
            background = await self._background_of(rt, run_id)
            run = await rt.get(run_id)
            # A crash may have kept every step from beginning, and so have left nothing to undo.
            if run.status == "failed" and not (run._was_undone and (self.crash or run.undone)):
                raise RunFailed(run) from self._causes[run_id]
            unfinished = [each for each in (run, *background) if each.status in UNFINISHED]
            if not unfinished or not await self._move_on(rt, unfinished):
                if run.status in UNFINISHED:
                    raise InvalidInput(
                        "The run waits for a signal that never comes. Pass it in signals=[(name, value)]."
                    )
                self.undone_after = run.error or self.undone_after
                self._background += background
                return run
        raise InvalidInput(f"The run still waits after {_MOST_WAITS:,} answers and timers. Give answers that end it.")

    async def _background_of(self, rt: AsyncRuntime, run_id: str) -> list[Run[Any]]:
        """The runs that this one has started, at any depth, once none of them is moving."""
        engine = rt._open.engine
        while moving := [*engine.background.started.values(), *(each.ended for each in engine.ownership.executions())]:
            await asyncio.wait(moving)
            await asyncio.sleep(0)  # for them to be let go
        if self.crash and not self._has_restarted:
            raise Crashed(_GONE)
        return [await rt.get(row.id) for row in rt._backend.tree(run_id).background if row.starter_id]

    async def _move_on(self, rt: AsyncRuntime, runs: list[Run[Any]]) -> bool:
        """Do one thing that these runs wait for. False if they only wait for signals."""
        if await rt.recover():
            return True
        wakes = [run._wake for run in runs if run._wake is not None and run._wake > self._clock()]
        try:
            if questions := [question for run in runs for question in run.questions]:
                question = min(questions, key=lambda question: question.prompt)
                await rt.answer(question.id, await self._answer(rt, question))
            elif wakes:
                self._clock._now = min(wakes)
            elif running := next((run for run in runs if run.status == "running"), None):
                await rt.resume(running.id)  # which raises the reason that `recover` only logged
            else:
                return False
        except RunFailed as failed:
            self._causes[failed.run.id] = failed.__cause__
        return True

    async def _answer(self, rt: AsyncRuntime, question: Question) -> Any:
        if question.id not in self._answers:
            place, key = _asker(rt, question)
            if key.startswith(DOUBT):  # an undo asks whether a step's effect stands
                if truth := self.steps.truth_about(question.key or ""):
                    return truth
                if not callable(self._workflow.answers):
                    return Outcome.failed("It raised.")
            elif question.key in self._in_doubt and self.steps.settle(question.key):
                self._in_doubt.remove(question.key)
                return Outcome.retry()
            answer = _look_up(self._workflow.answers, question)
            self._answers[question.id] = await answer if inspect.isawaitable(answer) else answer
            self.asked[place] += 1
        return self._answers[question.id]


@contextmanager
def _silencing_the_dead() -> Iterator[None]:
    """A background run logs that its commit failed, which a killed process would not."""

    def is_of_the_living(record: logging.LogRecord) -> bool:
        return _GONE not in record.getMessage()

    (log := logging.getLogger("perdure")).addFilter(is_of_the_living)
    try:
        yield
    finally:
        log.removeFilter(is_of_the_living)


@asynccontextmanager
async def _opened(make: Callable[[], Any] | None) -> AsyncIterator[Any]:
    """What a function returns, or what it yields, as a pytest fixture would."""
    if make and inspect.isasyncgenfunction(make):
        async with asynccontextmanager(make)() as deps:
            yield deps
    elif make and inspect.isgeneratorfunction(make):
        with contextmanager(make)() as deps:
            yield deps
    else:
        deps = make and make()
        yield await deps if inspect.iscoroutine(deps) else deps


def _look_up(answers: Answers, question: Question) -> Any:
    if callable(answers):
        return answers(question)
    if question.kind != "unknown_outcome":
        for key in (question.tool, question.prompt, *(key for key in answers if key in question.prompt)):
            if key is not None and key in answers:
                return answers[key]
    remedy = "a function of the question" if question.kind == "unknown_outcome" else "{words of its prompt: the answer}"
    raise InvalidInput(f"The run asks {question.prompt!r:.200}, and has no answer. Pass {remedy} as answers=.")


def _asker(rt: AsyncRuntime, question: Question) -> tuple[Place, str]:
    """The node that asks, and the key of its call."""
    graph = rt._catalog.row(question.run_id).graph
    if loaded := load(rt._backend, question.run_id, Codec()):
        for task in loaded.progress.tasks.values():
            for key, call in task.calls.items():
                if call.question == question.id:
                    return Place(graph, task.activation.node), key
    return Place(graph, ""), ""


async def _failed_in(rt: AsyncRuntime, run: Run[Any]) -> Place | None:
    """The first node to fail, which for a child's failure is the child's."""
    with suppress(PerdureError):
        for event in [event async for event in rt.events(run.id)]:
            if isinstance(event, TaskEvent) and event.status == "failed":
                return Place(rt._catalog.row(event.run_id).graph, event.node)
    return None


def _describe(group: Group) -> str:
    told = {"answer": "an answer", "claim": "the run taken up"}
    parts = [told.get(_name_of(write), "") for write, _ in group.transitions]
    for batch, _ in group.batches:
        for body, digest in batch.records:
            parts += map(
                _in_words, events_of(RecordRow(0, batch.run_id, 0, 0, body, digest), records.decode(body, ""), Codec())
            )
    parts = [part for part in dict.fromkeys(parts) if part]
    return ", ".join(parts[:_SHOWN_OF_A_COMMIT]) + ", ..." * (len(parts) > _SHOWN_OF_A_COMMIT) or "a ctx call"


def _name_of(write: object) -> str:
    return getattr(getattr(write, "func", None), "__name__", "")


def _in_words(event: Event) -> str:
    match event:
        case TaskEvent(node=node, status=status):
            return f"node {node!r} {status}"
        case StepEvent(name=name, status=status):
            return f"step {name!r} {status}"
        case QuestionEvent():
            return "a question"
        case RunEvent(status=status):
            return f"run {status}"
    return ""
