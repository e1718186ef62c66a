"""Executes a recording on the real engine, with subclasses of its `Execution`, `Children` and `Step`."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

from perdure_checkpoint.codec import diff_fields, name_of, short_name
from perdure_checkpoint.journal import Position as JournalPosition
from perdure_checkpoint.storage import UNFINISHED, RunRow, Tree, encode_labels
from perdure_checkpoint.system import bound
from perdure_graph.calls import ActiveCall, Attempt, Observation, Options, Runner, Step, StepInfo, rebuild
from perdure_graph.current import CURRENT, INSIDE_STEP
from perdure_graph.definition import Graph, Plan, is_async
from perdure_graph.engine import Children, Engine, Loaded, Upgrade, fit, plan_of
from perdure_graph.errors import Interrupted, summary
from perdure_graph.progress import Progress, Task, View, capture, records, restore
from perdure_graph.runs import Limits, Result, Run

from ...agents import STAND_IN, ModelError, ModelReply, ModelRequest, why_call_cannot_run
from . import format
from .deps import AbsentDeps
from .differences import RULE, Difference, changed_lines, is_same_text, name_of_call, shown
from .matching import RecordedCalls, StepCall
from .models import IGNORE_PROMPTS, RecordedModel, durations_in
from .ordering import OrderedExecution
from .sleeps import skip_sleeps


class Stopped(NamedTuple):
    place: str
    difference: Difference


class Player:
    """One replay. It is also the `StandIn` of its agents, and their model."""

    name = "recording"

    def __init__(self, engine: Engine, recording: format.Recording, check_prompts: bool) -> None:
        self.engine, self.recording, self.check_prompts = engine, recording, check_prompts
        self.runs = {run.id: run for run in recording.runs}
        self.excused_steps: set[str] = set()
        self.stopped: Stopped | None = None
        engine.make_execution, engine.make_step, engine.wrap_step = partial(_Execution, self), _Step, _never_called

    async def play(self, graph: Graph[Any]) -> Run[Any]:
        engine, recorded = self.engine, self.recording.runs[0]
        skip_sleeps(engine)
        plan = await engine.register(graph)
        row = engine.row_for(plan, recorded.id, recorded.thread, "running", encode_labels(recorded.labels or None))
        # `fork` creates a run from any first record, and the execution puts the recorded one in this one's place.
        result = await self.settled(await engine.fork(plan, row, records.Reset(None)), plan)
        return await engine.fetch(result.run.id, plan)

    async def settled(self, result: Result, plan: Plan | None) -> Result:
        """Cancel a run where the recorded one was."""
        run, engine = result.run, self.engine
        if self.stopped or run.status == "completed" or self.runs[run.id].status != "cancelled":
            return result
        await engine.cancel(await engine.threads.run(engine.catalog.row, run.id))
        return Result(await engine.fetch(run.id, plan))

    def note(self, execution: "_Execution", task: Task | None, difference: Difference) -> None:
        """Keep the first difference, and stop every run."""
        self.stopped = self.stopped or Stopped(execution.place_of(task), difference)
        for each in (execution, *self.engine.ownership.executions()):
            each.stop()

    def stop(self, attempt: Attempt, difference: Difference) -> NoReturn:
        self.note(_execution_of(attempt), attempt.task, difference)
        attempt.suspend()

    def model(self) -> Any:
        return self

    async def complete(self, request: ModelRequest) -> ModelReply:
        attempt: Attempt = CURRENT.get()
        execution = _execution_of(attempt)
        entry = execution.entries[attempt.task.id]
        if entry.ending == "unfinished" and execution.model.is_used_up:
            attempt.suspend()
        if entry.failure and not entry.model:  # as in format 1, which kept no record of a call that raised
            raise execution.rebuilt(entry.failure)
        try:
            return execution.model.reply(request)
        except Difference as difference:
            self.stop(attempt, difference)
        except ModelError as error:
            if entry.failure and entry.failure.error.endswith(str(error)):
                raise execution.rebuilt(entry.failure) from None  # whose class is known in full
            raise

    def toolsets(self, toolsets: Sequence[Any], fixed: Collection[str]) -> Sequence[Any]:
        attempt: Attempt = CURRENT.get()
        return _execution_of(attempt).model.toolsets(toolsets, fixed, attempt.task.activation.node)


class _Execution(OrderedExecution):
    """Compares what a run does with what the recorded one did."""

    def __init__(self, player: Player, engine: Engine, plan: Plan, row: RunRow, *others: Any) -> None:
        super().__init__(player.runs[row.id], engine, plan, row, *others)
        self.player = player
        self.model = RecordedModel(self.recorded, player.check_prompts)

    def place_of(self, task: Task | None) -> str:
        run = f"the child run of {self.plan.name!r}" if self.recorded is not self.player.recording.runs[0] else ""
        if task is None or self.plan.shape.kind == "workflow":
            return run or f"the run of {self.plan.name!r}"
        return f"node {task.activation.node!r} of {run or repr(self.plan.name)}"

    def rebuilt(self, failure: format.Failure) -> Exception:
        message = failure.error.partition(": ")[2]
        kind, *bases = failure.types
        return rebuild(
            self.codec, {"type": kind, "bases": bases, "message": message, "args": [message], "attributes": {}}
        )

    @property
    def children(self) -> Children:
        return _Children(self)

    # The beginning and the end.

    def open_with(self, opening: Sequence[records.Record]) -> None:
        """A child begins with the input that its parent has just given it, unless it needs a thread's past too."""
        if self.recorded is self.player.recording.runs[0] or self.recorded.state is not None:
            opening = [self._first_record()]
        undone = (records.Undone(str(place), place, step) for place, step in self.recorded.also_undone)
        super().open_with([*opening, *undone])

    def _first_record(self) -> records.Record:
        recorded, plan, progress = self.recorded, self.plan, Progress(self.codec)
        limits, subject = vars(Limits(steps=recorded.most_tasks)), "The recorded run"
        if recorded.checkpoint:
            restore(progress, recorded.checkpoint)
            fit(Loaded(progress, JournalPosition.start("")), plan, subject)
            progress.limits = limits
            for task in progress.tasks.values():
                task.calls, task.position = {}, 0
            return records.Reset(capture(progress))
        before = View(self.codec, {}).alone({name: ["set", value] for name, value in (recorded.state or {}).items()})
        progress.shape = replace(plan.shape, version=recorded.version)
        values = Upgrade(progress, plan, subject).convert(before.alone(recorded.input_patch).values, {})
        record = records.Run(limits, diff_fields(self.codec, {}, values), plan.shape.to_json())
        record.context = self.parent.progress.context if self.parent else recorded.context
        record.scheduled_at = self.parent.progress.scheduled_at if self.parent else recorded.scheduled_at
        return record

    def _finish(self) -> None:
        """End the run as the recorded one ended, where that was not the doing of its code."""
        recorded, progress = self.recorded, self.progress
        missed = next((entry for entry in self._unmatched.left.values() if entry.calls), None)
        if missed and not (missed.ending == "unfinished" and progress.tasks):
            first = name_of_call(missed.calls[0].call, missed.calls[0].prompt)
            self._differs(None, f"It does not come to node {missed.node!r}, which the recording has with {first}.")
        elif not self.model.is_used_up:
            self._differs(None, "It ends before the model has given all of its recorded replies.")
        elif recorded.failure and recorded.failure.imposed and (progress.tasks or not progress.ended):
            super().fail(self.rebuilt(recorded.failure))
        elif recorded.was_undone and recorded.status == "cancelled":
            self.record(records.Undoing("cancelled"))

    # What the tasks do.

    def observing(self, subject: Any, detail: Any = None) -> Observation:
        return self._trying(subject) if isinstance(subject, Attempt) else super().observing(subject, detail)

    @contextmanager
    def _trying(self, attempt: Attempt) -> Iterator[Callable[[Any], None]]:
        task = attempt.task
        entry = self.entries[task.id]
        attempt.matcher = RecordedCalls(attempt, entry, self.player)
        STAND_IN.set(self.player)
        # The node may fail as often as the recorded one did before it succeeded. Then no retry is left.
        if entry.ending != "done" or task.failures >= entry.retries:
            task.failures = sys.maxsize
        try:
            yield lambda _: None
        finally:
            if task.result or task.waiting or self.halted:
                self._at_work.discard(task.id)

    def record(self, record: records.Record) -> None:
        attempt = self.attempts.get(getattr(record, "task", 0))
        if not attempt or not isinstance(calls := attempt.matcher, RecordedCalls):
            super().record(record)
            return
        task, entry = attempt.task, self.entries[attempt.task.id]
        try:
            match record:
                case records.Ask(question={"kind": "approval", "prompt": prompt}):
                    calls.check_prompt(record.key, prompt)
                case records.Ask() if (
                    record.question["kind"] == "unknown_outcome" and self.recorded.status != "waiting"
                ):
                    attempt.suspend()  # nobody was asked
                case records.Suspend() if entry.ending == "done":
                    raise Difference("It waits, where the recorded task went on.")
                case records.Done():
                    calls.check_end(only_main_lane=entry.ending != "done")
                    if entry.ending == "unfinished":
                        record = records.Suspend(task.id, record.node, None)
            if isinstance(record, records.Done):
                record.steering = None  # the run reads the recorded message
                for number, message in enumerate(durations_in(record.patch)):
                    message["duration_ms"] = entry.durations[number] if number < len(entry.durations) else 0
            super().record(record)
            if isinstance(record, records.Done) and task.result:
                self._ended += 1
                self._ring(False)
        except Difference as difference:
            self.player.note(self, task, difference)

    def fail(
        self, error: BaseException, task: Task | None = None, fatal: Sequence[str] = (), *, resumable: bool = False
    ) -> None:
        if not task and self._edits < len(self.recorded.edits):  # a router or a join failed, and an update mended it
            self._edit()
            self._advance_by_bell()
            return
        expected = self.entries[task.id].failure if task and task.id in self.entries else None
        if not expected and (failure := self.recorded.failure) and (failure.imposed or not task):
            expected = failure
        if not expected or short_name(expected.types[0]) not in map(short_name, map(name_of, type(error).__mro__)):
            was = [f"The recorded one failed with {expected.error}"] if expected else []
            difference = Difference(f"It fails with {summary(error)}", *was)
            difference.__cause__ = error
            self.player.note(self, task, difference)
        elif task and isinstance(calls := self.attempts[task.id].matcher, RecordedCalls) and not expected.imposed:
            try:
                calls.check_end(only_main_lane=True)
            except Difference as difference:
                self.player.note(self, task, difference)
        super().fail(error, task, fatal, resumable=resumable)
        if not self.parent and self.recorded.status == "failed" and self.undoing.is_due != self.recorded.was_undone:
            self._differs(None, f"Its failure {'no longer' if self.recorded.was_undone else 'now'} undoes its steps.")

    def _differs(self, task: Task | None, how: str) -> None:
        self.player.note(self, task, Difference(how))


class _Children(Children):
    def __init__(self, parent: _Execution) -> None:
        super().__init__(parent.process, parent)
        self._player = parent.player

    async def drive(
        self, address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None, *, resume: bool
    ) -> Result:
        if run_id not in self._player.runs:  # it had yet to begin
            raise Interrupted("The recording ends here.")
        result = await super().drive(address, run_id, graph, given, thread, resume=False)
        result, attempt = await self._player.settled(result, plan_of(graph)), CURRENT.get()
        is_last = _execution_of(attempt).entries[attempt.task.id].ending == "unfinished" and not attempt.matcher.unused
        if is_last and result.run.status in ("failed", "cancelled"):  # and the recorded task may never have seen that
            raise Interrupted("The recording ends here.")
        return result

    async def keep_going(self, run_id: str, graph: Graph[Any]) -> None:
        """A background child is played to its end at once. What its starter saw of it, and when, is recorded."""
        engine, plan = self._engine, plan_of(graph)
        if run_id in self._player.runs and (row := await self.row(run_id)):
            playing = engine.background.detached(engine.proceed(row, UNFINISHED, plan=plan))
            if result := await playing:
                await self._player.settled(result, plan)

    async def ended(self, run_id: str) -> Run[Any]:
        if not (copy := self._player.recording.joined.get(run_id)):
            return await super().ended(run_id)
        catalog, row = self._engine.catalog, RunRow(**copy["row"])
        plan: Any = catalog.find(row.graph)
        progress = Progress(catalog.codec(plan))
        if copy["progress"]:
            restore(progress, copy["progress"])
        return catalog.describe(Tree([row], []), plan, progress)


class _Step(Step):
    def __init__(
        self, active: ActiveCall, name: str, fn: Any, args: tuple[Any, ...], options: Options, runner: Runner | None
    ) -> None:
        fn = _from_absent_deps if isinstance(fn, AbsentDeps) else fn
        super().__init__(active, name, fn, args, options._replace(recover=None, undo=None), runner)
        self._has_undo = options.undo is not None

    async def run(self) -> Any:
        attempt, options = self._attempt, self._options
        execution, calls = _execution_of(attempt), attempt.matcher
        assert isinstance(calls, RecordedCalls)
        calls.before_step(self._active.lane, self._name, StepCall(self._fn, self._args), options.call_id)
        value = await super().run()
        if difference := (
            self._other_undo(calls.recorded[self.key])
            or await self._misfit(execution)
            or await self._other_result(execution, value)
        ):
            execution.player.stop(attempt, difference)
        return value

    def _other_undo(self, call: format.Call) -> Difference | None:
        if call.undone and not self._has_undo:
            return Difference(f"Step {self._name!r} has no undo, and the recorded run undid it.")
        return None

    async def _misfit(self, execution: _Execution) -> Difference | None:
        """An agent replays a tool's result even if the tool would now refuse the call, since the call was made."""
        task, use = self._attempt.task, self._options.about
        if execution.recorded.is_agent and task.arg and use and use.call_id:
            job = execution.codec.decode(task.arg[0])
            if self._name == job.call.name and (
                why := await why_call_cannot_run(execution.plan.graph, job, use.arguments)
            ):
                return Difference(why)
        return None

    async def _other_result(self, execution: _Execution, recorded: Any) -> Difference | None:
        """An instructions function and an approval rule are steps, but have no effect and are the code under test.

        So they are called. One that needs what a replay lacks, such as the store, is taken to be as it was, and so is
        one that gives something else each time.
        """
        is_rule = RULE in self._name
        is_prompt = self._name == "instructions" and execution.player.check_prompts
        if not (self._options.harmless and (is_rule or is_prompt)):
            return None
        try:
            if (present := await self._call_function()) == recorded or present != await self._call_function():
                return None
        except Exception:
            return None
        if is_rule:
            return Difference(f"Now {name_of_call(self._name)} gives {shown(present)}, and it gave {shown(recorded)}.")
        if isinstance(present, str) and not is_same_text(recorded, present):
            lines = changed_lines(recorded, present)
            return Difference("The instructions function returns other text.", *lines, IGNORE_PROMPTS)
        return None

    async def _call_function(self) -> Any:
        with bound(INSIDE_STEP, StepInfo(self._name, self._attempt, self.key)):
            result = self._fn() if is_async(self._fn) else await self._process.threads.run(self._fn)
            return await result if inspect.isawaitable(result) else result


def _execution_of(attempt: Attempt) -> _Execution:
    assert isinstance(attempt.host, _Execution)
    return attempt.host


def _from_absent_deps(*_: Any) -> None: ...


def _never_called(step: StepInfo, fn: Any, idempotent: bool) -> Any:
    """Only a step that was under way when the recording ends comes this far."""
    CURRENT.get().suspend()
