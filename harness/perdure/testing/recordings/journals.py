"""Reads the journals of a run and its descendants into a recording."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field

import msgspec
from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json, canonical_bytes, dumps, name_of
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.journal import Reading
from perdure_checkpoint.storage import Backend, RunRow, decode_labels
from perdure_graph.calls import digest, needs_replay
from perdure_graph.engine import load, read_records, read_snapshot
from perdure_graph.errors import CrashLimit, LimitExceeded
from perdure_graph.progress import (
    EMIT,
    JOIN,
    SPEND,
    CallState,
    Progress,
    Task,
    call_id,
    capture,
    fold,
    merge,
    name_in,
    records,
    restore,
    types_in,
)
from perdure_graph.state import Values

from ...agents import AgentState, ModelCall, read_model_calls
from . import format
from .models import ConversationReader, durations_in, how_steered

# What a failure does to a task's calls, for the sake of its next try. These records come just before the `Fail`.
_FOR_THE_NEXT_TRY = (records.Forget, records.Aside, records.Revive, records.Doubt, records.Redo)
_ORIGIN = ("lane", "place", "job", "beside", "function", "captured", "arguments")
_NO_ORIGIN = CallState(place="")
_RUN_ID = re.compile(r"\b[0-9a-f]{20}\b")
_FACTS_OF_A_ROW = (
    *("id", "thread", "graph", "signature", "root_id", "starter_id"),
    *("created_at", "updated_at", "status", "usage", "error", "labels"),
)

EDIT = "the update given to resume"  # what a snapshot has in place of a node's name, for that write

Position = tuple[int, int, int, int]


def position_of(task: Task, progress: Progress) -> Position:
    """Orders a run's tasks whatever their timing was. A task comes after all those that led to it."""
    activation = task.activation
    depth, path = activation.rank
    return depth, progress.shape.node_order.get(activation.node, 0), path, task.id - activation.id


def sent_to(task: Task) -> str | None:
    return digest([dumps(task.arg)]) if task.arg and len(task.activation.tasks) > 1 else None


def read_tree(backend: Backend, root: RunRow) -> format.Recording:
    """The run, and each run that a call of it has started, at any depth. It blocks."""
    rows, readers = {root.id: root}, list[_RunReader]()
    pending, model_calls = [root], defaultdict[str, list[ModelCall]](list)
    for model_call in read_model_calls(backend, root.id):
        model_calls[model_call.run_id].append(model_call)
    for row in pending:
        readers.append(reader := _RunReader(backend, row, model_calls[row.id], is_first=row is root))
        for child in reader.children():
            if child not in rows and (found := backend.run(child)) and found.head:
                rows[child] = found
                pending.append(found)
    undone = sorted((order, effect, step) for each in readers for effect, (order, step) in each.undone.items() if step)
    places = {effect: (place, step) for place, (_, effect, step) in enumerate(undone, 1)}
    ends = {(row.thread, row.head) for row in pending}
    for reader in readers:
        for identity, call in reader.undoable:
            call.undone, _ = places.pop(identity, (0, ""))
        if reader is not readers[0] and (reader.run.thread, reader.follows) in ends:
            reader.run.state = None
    runs = [reader.run for reader in readers]
    runs[0].also_undone = list(places.values())
    return format.Recording(perdure_recording=format.FORMAT, runs=runs, joined=dict(_joined(backend, runs)))


def _joined(backend: Backend, runs: list[format.Run]) -> Iterator[tuple[str, Json]]:
    """The runs that `ctx.join` read and a replay does not make, such as one that an earlier turn started.

    A join's record has only a fingerprint of the id, but its node had the id from something that was recorded.
    """
    wanted = {call.fingerprint for run in runs for task in run.tasks for call in task.calls if call.call == JOIN}
    mentioned = set(_RUN_ID.findall(msgspec.json.encode(runs).decode())) if wanted else set()
    for run_id in sorted(mentioned - {run.id for run in runs}):
        if digest([canonical_bytes(run_id)]) in wanted and (row := backend.run(run_id)):
            loaded = load(backend, run_id, Codec()) if row.head else None
            facts = {name: getattr(row, name) for name in _FACTS_OF_A_ROW}
            yield run_id, {"row": facts, "progress": loaded and capture(loaded.progress)}


@dataclass
class _Seen:
    """What the records of a task say and its `Task` does not keep."""

    questions: dict[str, Json] = field(default_factory=dict)  # by key
    spends: list[records.Spend] = field(default_factory=list)
    last_try: int = 0  # where the spends of its last try begin
    has_stopped: bool = False  # its next record is of a new try
    retries: int = 0
    detached: tuple[Position, int] | None = None  # where it was, and how many tasks had ended by then
    failure: format.Failure | None = None
    calls: dict[str, CallState] | None = None  # as they were when it failed


class _RunReader:
    def __init__(self, backend: Backend, row: RunRow, model_calls: list[ModelCall], *, is_first: bool) -> None:
        self._row, self._is_first, self._codec = row, is_first, Codec([AgentState])
        self._progress = progress = Progress(self._codec)
        self._seen = defaultdict[int, _Seen](_Seen)
        self._tasks: list[tuple[Position, format.Task]] = []
        self._conversation = ConversationReader(self._codec, model_calls)
        self._failure: format.Failure | None = None
        self._stand_in = 0  # the task that has just taken the place of a detached one
        self.undoable: list[tuple[str, format.Call]] = []  # each with its idempotency key
        self.undone: dict[str, list[Json]] = {}
        thread = None if row.thread == row.id else row.thread
        self.run = run = format.Run(graph=row.graph, id=row.id, thread=thread, status=row.status)

        first = next(iter(backend.follow(0, 1, row.id)), None)
        self.follows = first.seq - 1 if first else 0  # the position in its thread that it began after
        reading = Reading(backend, row.id, snapshot_at=self.follows)
        if snapshot := read_snapshot(reading):
            restore(progress, snapshot)
        has_begun = False
        for stored, record in () if reading.pruned else read_records(reading):
            if stored.run_id != row.id:
                fold(progress, record)
            elif has_begun:
                self._read(record)
            elif isinstance(record, records.Run) or (isinstance(record, records.Reset) and record.fork):
                has_begun = True
                self._begin(record)
            else:
                break
        if not has_begun:
            raise InvalidInput(f"The beginning of run {row.id} has been pruned, so it cannot be recorded.")

        run.status, run.was_undone = reading.run.status, bool(progress.undoing)
        run.failure = self._failure if progress.failure else None
        run.most_tasks = progress.limits.get("steps")
        for task in progress.tasks.values():
            if not task.undoes:
                self._add(task, None)
        run.tasks = [task for _, task in sorted(self._tasks, key=lambda pair: pair[0])]

    def children(self) -> Iterator[str]:
        return (call.child for task in self.run.tasks for call in task.calls if call.child)

    def _begin(self, record: records.Run | records.Reset) -> None:
        run, progress = self.run, self._progress
        if isinstance(record, records.Reset):
            run.checkpoint = record.to
        else:
            if self.follows:
                before = merge(progress.branches()).view.alone(record.carry).values
                run.state = self._encoded({name: before[name] for name in before if name not in (record.drop or ())})
            run.input = {name: op[1] for name, op in record.patch.items() if op[0] == "set"}
            run.changes = {name: op for name, op in record.patch.items() if op[0] != "set"}
        fold(progress, record)
        run.version, run.is_agent = progress.shape.version, progress.shape.kind == "agent"
        if self._is_first:  # the others inherit these
            run.labels = decode_labels(self._row.labels)
            run.context, run.scheduled_at = progress.context, progress.scheduled_at

    def _read(self, record: records.Record) -> None:
        progress = self._progress
        task = progress.tasks.get(getattr(record, "task", 0))
        if task and not task.undoes:
            self._note(task, self._seen[task.id], record)
        match record:
            case records.Status():  # a crash leaves no record of its own, but the next owner writes this
                for seen in self._seen.values():
                    seen.has_stopped = True
            case records.Fail(until=None) if not progress.failure:
                self._failure = _failure_of(record, task)
            case records.Undone(effect, order, step):
                self.undone[effect] = [order, step]
            case records.Detach(stand_in=stand_in) if task:
                self._seen[task.id].detached = position_of(task, progress), len(self._tasks)
                self._stand_in = stand_in
            case records.Resume() | records.Bell(resumes=True):
                self._forget_failures()
        if task and isinstance(record, records.Done) and task.id != self._stand_in:
            finished = copy(task)  # the fold drops its calls and its argument
            fold(progress, record)
            finished.result = task.result
            self._add(finished, record)
        else:
            fold(progress, record)
        if isinstance(record, records.Reset):
            self._note_edit()

    def _note(self, task: Task, seen: _Seen, record: records.Record) -> None:
        if isinstance(record, _FOR_THE_NEXT_TRY) and seen.calls is None:
            seen.calls = {key: copy(call) for key, call in task.calls.items()}
        elif not isinstance(record, (*_FOR_THE_NEXT_TRY, records.Fail)) and not seen.failure:
            seen.calls = None
        match record:
            case records.Ask(question=question) if question["kind"] != "unknown_outcome":
                seen.questions[record.key] = question
            case records.Spend(key=""):
                if seen.has_stopped:
                    seen.last_try, seen.has_stopped = len(seen.spends), False
                seen.spends.append(record)
            case records.Suspend():
                seen.has_stopped = True
            case records.Fail(until=None):
                seen.failure = _failure_of(record, task)
                if seen.calls is None:
                    seen.calls = {key: copy(call) for key, call in task.calls.items()}
            case records.Fail():
                seen.retries, seen.calls, seen.last_try = seen.retries + 1, None, len(seen.spends)

    def _forget_failures(self) -> None:
        for seen in self._seen.values():
            if seen.failure:
                seen.failure, seen.calls, seen.last_try = None, None, len(seen.spends)

    def _note_edit(self) -> None:
        """If the `Reset` that has just been folded is an edit, that is now each branch's latest write."""
        view = self._progress.branches()[0]
        if view.log and (write := view.log.write).node == EDIT and write.id == self._progress.next_id - 1:
            names = [name for name in (*write.replaced, *write.deltas) if name in view.values]
            values = self._encoded({name: view.values[name] for name in names})
            self.run.edits.append(write.ops | {name: ["set", value] for name, value in values.items()})

    def _add(self, task: Task, done: records.Done | None) -> None:
        seen = self._seen.pop(task.id, _Seen())
        entry = format.Task(node=task.activation.node, sent=sent_to(task), retries=seen.retries)
        entry.edits, entry.patches = len(self.run.edits), task.patches or {}
        if seen.failure and not seen.failure.imposed:
            entry.ending, entry.failure = "failed", seen.failure
        elif not done:
            entry.ending = "unfinished"
        entry.calls = self._calls(task, seen, (seen.calls or task.calls) if seen.failure else task.calls, entry)
        spends = seen.spends
        if self.run.is_agent:
            replayed = self._conversation.describe(self.run, entry, task, spends[seen.last_try :])
            if done and not task.detached:
                entry.steered = how_steered(entry, done, self._progress.is_rung)
            spends = [each for each in spends if not any(each is other for other in replayed)]
            durations = [message["duration_ms"] for message in durations_in(done.patch)] if done else []
            entry.durations = durations if any(durations) else []
        entry.spent = [{"model": each.model, "usage": each.usage, "agent": each.agent} for each in spends if each.usage]
        position, ended_before = seen.detached or (position_of(task, self._progress), None)
        entry.detached = None if ended_before is None else len(self._tasks) - ended_before
        self._tasks.append((position, entry))

    def _calls(self, task: Task, seen: _Seen, states: dict[str, CallState], entry: format.Task) -> list[format.Call]:
        kept = {key: call for key, call in states.items() if name_in(key) not in (EMIT, SPEND)}
        kept = dict(sorted(kept.items(), key=lambda item: item[1].began))
        turns = {key: call.withdrawn or call.turn or call.ended for key, call in kept.items()}
        positions = [each for key, call in kept.items() for each in (call.began, turns[key]) if each]
        is_serial = positions == sorted(positions) and not any(call.place or call.withdrawn for call in kept.values())
        ranks = {position: rank for rank, position in enumerate(sorted({0, *positions}))}
        calls = []
        for key, state in kept.items():
            name, fingerprint, _ = key.rsplit("#", 2)
            question = seen.questions.get(key, {})
            call = format.Call(call=name, fingerprint=fingerprint, child=state.child, expired=state.expired)
            call.prompt, call.arguments = question.get("prompt"), question.get("arguments")
            call.returned = state.result[0] if state.result and not state.unstored else UNSET
            is_to_be_repeated = state.until is not None or (state.fatal and entry.ending == "unfinished")
            call.raised = None if is_to_be_repeated else state.error
            call.changes = state.changes or None
            call.withdrawn = state.timeout if state.withdrawn else None
            call.order = None if is_serial else [ranks[state.began], ranks[turns[key]]]
            call.origin = {
                each: value for each in _ORIGIN if (value := getattr(state, each)) != getattr(_NO_ORIGIN, each)
            }
            is_left_over = entry.ending == "done" and not (call.has_outcome or state.withdrawn or state.child)
            call.optional = is_left_over or state.aside or state.missed or (state.fatal and entry.ending == "done")
            if not (needs_replay(key, state) or call.has_outcome or state.withdrawn):
                continue
            if state.undo:
                call.arguments = state.undo["arguments"] or None
                self.undoable.append((state.identity or call_id(self._row.id, task.id, key), call))
            calls.append(call)
        return calls

    def _encoded(self, values: Values) -> dict[str, Json]:
        return {name: self._codec.encode(value, name, limit=math.inf) for name, value in values.items()}


def _failure_of(record: records.Fail, task: Task | None) -> format.Failure:
    types = record.types or types_in(record.error)
    is_timeout = record.error.startswith(f"TimeoutError: Node {record.node!r} took longer")
    is_limit = types[0] in (name_of(LimitExceeded), name_of(CrashLimit))
    is_of_deps = "in deps_for, for run" in (record.traceback or "")
    # A step that has no outcome may have returned what cannot be stored.
    is_of_step = bool(
        task
        and not record.fatal
        and any(call.unstored or (call.open and not call.withdrawn) for call in task.calls.values())
    )
    imposed = is_timeout or is_limit or is_of_deps or is_of_step
    return format.Failure(error=record.error, types=types, imposed=imposed)
