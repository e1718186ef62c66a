"""All that the server needs and the public API does not give, or gives only by reading a run's journal.

No other module of the server looks behind that API.
"""

import asyncio
import copy
import dataclasses
import hashlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.errors import AlreadyAnswered, PerdureError, StorageError
from perdure_checkpoint.storage import UNFINISHED, Backend, RunRow, Sum, decode_labels
from perdure_graph.definition import Graph, Shape
from perdure_graph.engine import as_drawn, load_outline, own_records, replay_outline, replay_run
from perdure_graph.progress import OFFSET_BITS, Event, Progress, Task, call_id, events_of, records
from perdure_graph.runs import Limits, Question, Run, has_undone_steps, question_from, schema_of

from ...display import plain
from ...runtime import EDIT, AsyncRuntime, Checkpoint, open_question, require_resumable

_PING_SECONDS = 2
_LONG_PAST = 1000  # records of earlier runs, beyond which a page does not load the state unasked
_RECENT_RUNS = 10


class CheckpointMark(NamedTuple):
    """A checkpoint without its state."""

    id: str
    run_id: str
    thread: str
    node: str
    created_at: datetime


def shape_of(graph: Graph[Any]) -> Shape:
    return as_drawn(graph._planned().shape)


def is_agent(graph: Graph[Any]) -> bool:
    """Unlike `isinstance`, this does not import the agents."""
    return graph._kind == "agent"


def is_workflow(graph: Graph[Any]) -> bool:
    return graph._kind == "workflow"


def input_schema(graph: Graph[Any]) -> dict[str, Any]:
    """The JSON Schema of a run's input. It is empty if the graph's own `input` function decides what that is."""
    if is_agent(graph):
        return {"type": "string"}
    if not is_workflow(graph):
        return {} if graph._input else schema_of(graph.State) or {}
    # Not the state's own schema, since the type of the result may have none.
    parameters = [each for each in dataclasses.fields(graph.State) if each.name != graph._output]
    fields = [(each.name, each.type, copy.copy(each)) for each in parameters]
    schema = schema_of(dataclasses.make_dataclass("Arguments", fields, kw_only=True)) or {}
    for each in parameters if schema else ():
        if callable(each.default_factory):  # a list or a dict, which pydantic leaves out
            schema["properties"][each.name]["default"] = plain(each.default_factory())
    return schema


def was_undone(run: Run[Any]) -> bool:
    """It blocks."""
    return run._was_undone


def was_answered(closed: AlreadyAnswered) -> bool:
    """False if the question was withdrawn or expired."""
    return closed._answered


def stored_as_json(stored: Json) -> Any:
    return plain(Codec().decode_plainly(stored))


class Internals:
    """Reads a Runtime's database and registered graphs. Only `use_key` changes anything."""

    def __init__(self, rt: AsyncRuntime) -> None:
        self._workspace, self._backend, self._catalog = rt._open, rt._backend, rt._catalog

    def now(self) -> float:
        return self._workspace.clock()

    async def is_healthy(self) -> bool:
        """Whether the Runtime is serving, and its database answers in good time."""
        if self._workspace.is_stopping:
            return False
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._workspace.monitor.ping()), _PING_SECONDS)
        except (StorageError, TimeoutError):
            return False
        return True

    def graphs(self) -> dict[str, Graph[Any]]:
        """Those that may be submitted. A graph that is only another's child may rely on its parent's checks."""
        return self._catalog.chosen()

    def has_code(self, graph: str) -> bool:
        return graph in self._catalog.graphs

    def reducers(self, graph: str) -> dict[str, str]:
        """The kind of each field of a graph's state that an update does not simply replace. It needs the code."""
        plan = self._catalog.find(graph)
        return {name: kind for name, (kind, _) in plan.shape.fields.items() if kind != "replace"} if plan else {}

    async def row(self, run_id: str) -> RunRow:
        return await asyncio.to_thread(self._catalog.row, run_id)

    async def rows(self, *run_ids: str) -> dict[str, RunRow]:
        """The rows of those runs that exist."""
        return await asyncio.to_thread(lambda: {row.id: row for row in map(self._backend.run, run_ids) if row})

    async def root(self, run_id: str) -> RunRow:
        return await asyncio.to_thread(self._catalog.root_of, run_id)

    async def family(self, run_id: str) -> list[RunRow]:
        """A run's row, followed by those of its descendants, background ones included."""
        return (await asyncio.to_thread(self._backend.tree, run_id)).everyone

    async def run_with_descendants(self, run_id: str) -> tuple[Run[Any], list[RunRow], int]:
        """A run, its row followed by those of its unfinished descendants, and how many descendants it has in all.

        Unlike `rt.get`, this gives a damaged run too.
        """
        tree = await asyncio.to_thread(self._backend.brief_tree, run_id)
        own, *others = tree.everyone
        rows, count = [own, *(row for row in others if row.status in UNFINISHED)], Sum.left_out_of(tree).runs
        return await asyncio.to_thread(self._catalog.listed, tree), rows, len(others) + count

    async def has_long_past(self, row: RunRow) -> bool:
        """Whether so much came before a run on its thread that its state is slow to load."""
        before = await asyncio.to_thread(self._backend.started_before, row)
        return before is not None and before.head > _LONG_PAST

    def lately_appended(self, row: RunRow, field: str) -> list[Any]:
        """What a run and the few before it appended to a field of the state, as JSON. It blocks."""
        items: list[Any] = []
        run: RunRow | None = row
        for _ in range(_RECENT_RUNS):
            if not (run and (own := own_records(self._backend, run))):
                break
            changes = (record.patch.get(field) for _, record in own if isinstance(record, records.Done))
            items[:0] = [item for change in changes if change and change[0] == "append" for item in change[1]]
            run = self._backend.started_before(run)
        return list(stored_as_json(items))

    def checkpoint_marks(self, row: RunRow) -> list[CheckpointMark] | None:
        """A run's checkpoints, from its own records. None or empty if those cannot tell. It blocks."""
        marks, progress = list[CheckpointMark](), Progress(Codec())
        for stored, record in replay_outline(self._backend, row, progress):
            if not marks and not (isinstance(record, records.Run) or stored.seq == 1):
                return None  # the snapshot that stands for its pruned beginning may be a checkpoint too
            task, is_edit = progress.checkpoint, isinstance(record, records.Reset) and record.edited
            if node := EDIT if is_edit else task and task.result and task.activation.node:
                at = datetime.fromtimestamp(stored.at, UTC)
                marks.append(CheckpointMark(f"{row.id}:{stored.seq}", row.id, row.thread, node, at))
        return marks

    async def is_orphan(self, row: RunRow) -> bool:
        return row.status == "running" and not await asyncio.to_thread(self._backend.is_alive, row.owner)

    async def is_undoing(self, run: Run[Any]) -> bool:
        """Whether the whole run is being undone, or will be once a process with its code takes it."""

        def read() -> bool:
            return run._contents.undoing or any(mail.kind == "undo" for mail in self._backend.mail(run.id))

        return run.status in UNFINISHED and await asyncio.to_thread(read)

    async def use_key(self, key_id: str, run_id: str) -> bool:
        """False if any process has used this key before."""
        return await self._workspace.engine.committer.write(self._backend.use_key, key_id, run_id)

    async def why_not_resumable(self, row: RunRow) -> str | None:
        """For a run that has failed or lost its process: why resuming it here would be refused, or not reach it."""
        engine = self._workspace.engine  # which may be asked for only on its event loop

        def read() -> str | None:
            root = self._catalog.root_of(row.id)
            if root.id != row.id and (root.status == "completed" or self._catalog.is_left_behind(row)):
                return "Its parent went on without it, so nothing will run it again. Fork one of its checkpoints."
            if root.id != row.id and row.status == "failed" and root.status in UNFINISHED:
                return "Its root run has not failed, and may yet retry it or go on without it."
            if not self.has_code(root.graph):
                return "Resuming needs the graph's code. Start the server with `--app`."
            try:
                require_resumable(engine, root)
            except PerdureError as error:
                return str(error)
            return None

        return await asyncio.to_thread(read)

    async def forked_from(self, row: RunRow) -> str | None:
        """The id of the checkpoint that a fork began at. None for any other run, and once that record is pruned."""

        def read() -> str | None:
            first = self._backend.first_record(row)
            if first and first.seq == 1 and records.kind_of_record(first.body) is records.Reset:
                return records.decode_as(records.Reset, first.body, row.thread).fork
            return None

        return await asyncio.to_thread(read)

    def undone_from_above(self, run_id: str) -> set[str]:
        """The keys of the steps that a run's ancestors have undone, which may be its own. It blocks."""
        ancestors = self._ancestors(self._catalog.row(run_id))
        outlines = (load_outline(self._backend, row) for row in ancestors if has_undone_steps(row))
        return {key for each in outlines if each for key, (_, step) in each.undone.items() if step}

    def _ancestors(self, row: RunRow) -> Iterator[RunRow]:
        while (above := row.parent_id or row.starter_id) and (parent := self._backend.run(above)):
            yield (row := parent)

    async def count_open_questions(self, most: int) -> int:
        return len(await asyncio.to_thread(lambda: self._backend.questions(now=self.now(), limit=most)))

    async def asker(self, question_id: str) -> RunRow | None:
        """The run that asked a question, whether or not that is still open."""
        question = await asyncio.to_thread(self._backend.question, question_id)
        return question and await asyncio.to_thread(self._backend.run, question.run_id)

    async def labels_of(self, thread: str) -> dict[str, str] | None:
        """None for a thread that has had no run and no signal."""
        stored = await asyncio.to_thread(self._backend.labels_of, thread)
        return None if stored is None else decode_labels(stored)

    async def question(self, question_id: str) -> tuple[Question, AlreadyAnswered | None]:
        """A question, open or not. If it is closed, also the error that says how."""
        row = await asyncio.to_thread(self._backend.question, question_id)
        try:
            return question_from(open_question(row, question_id, self.now())), None
        except AlreadyAnswered as closed:
            assert row
            return question_from(row), closed

    async def last_entered(self, question: Question) -> Any:
        """The value or the edited arguments in the latest answer to a question, as JSON. None if it had neither."""

        def read() -> Any:
            given = None
            for record, _, _ in self.replay(question.run_id):
                if isinstance(record, records.Answer) and record.id == question.id:
                    given = stored_as_json(record.value)
            if given is None or question.kind == "ask":
                return given
            return given.get("arguments" if question.kind == "approval" else "value")

        return await asyncio.to_thread(read)

    async def has_no_more_events(self, run_id: str, after: int, through_waits: bool) -> bool:
        """Whether `rt.events` would end at once with nothing."""
        row = await self.row(run_id)
        waits = row.status == "waiting" and not through_waits
        if row.status in UNFINISHED and (not waits or await asyncio.to_thread(self._workspace.engine.is_due, row)):
            return False
        return not await asyncio.to_thread(self._backend.follow, after >> OFFSET_BITS, 1, run_id)

    def etag(self, run_id: str) -> str:
        """Changes whenever a run's pages may. It blocks, but reads no journal."""
        tree = self._backend.brief_tree(run_id).at(self.now())
        run = tree.runs[0]
        refresh_seconds = 2 if run.status == "running" else 30  # since ages and open bars move with the clock
        ahead = self._backend.last_started(run.thread) if run.status == "pending" else None
        facts = [
            [(row.head, row.status, row.holds, row.restored) for row in (*tree.everyone, *self._ancestors(run))],
            Sum.left_out_of(tree).heads,
            [mail.kind for mail in self._backend.mail(run_id) if mail.kind == "undo"],
            [each.id for each in tree.questions],
            [len(self._backend.mail(row.id)) for row in tree.everyone if row.status == "cancelled"],  # late outcomes
            ahead and ahead.holds,
            run.status == "failed" and (last := self._backend.last_started(run.thread)) and last.id,
            self.now() // refresh_seconds,
        ]
        return f'"{hashlib.blake2b(repr(facts).encode(), digest_size=8).hexdigest()}"'

    def state_before(self, checkpoint: Checkpoint) -> Any:
        """What the checkpoint's task saw or, for an input, what the thread's last run left. It blocks."""
        if (before := checkpoint._state_before()) is not None:
            return before
        earlier = self._backend.started_before(self._catalog.row(checkpoint.run_id))
        return self._catalog.get(earlier.id).state if earlier else None

    def replay(self, run_id: str, *, with_state: bool = False) -> "Replay":
        """Without the state, it reads only the run's own records, and what its tasks see is empty."""
        return Replay(self._backend, self._catalog.row(run_id), with_state=with_state)


class Replay:
    """Reads one run's journal with none of the user's code, and says what its events leave out. It blocks.

    Iterating yields each record with its time and events. The methods describe the run just after the latest of them.
    """

    def __init__(self, backend: Backend, run: RunRow, *, with_state: bool) -> None:
        self._progress = progress = Progress(Codec())
        self._records = replay_run(backend, run.id, progress) if with_state else replay_outline(backend, run, progress)
        self._run_id = run.id
        self.stored_status: str = run.status
        self.checkpoint_id = ""  # that the latest record has, if it is a checkpoint

    def __iter__(self) -> Iterator[tuple[records.Record, float, list[Event]]]:
        for row, record in self._records:
            self.checkpoint_id = f"{self._run_id}:{row.seq}"
            yield record, row.at, list(events_of(row, record, self._progress.codec))

    def shape(self) -> Shape:
        return as_drawn(self._progress.shape)

    def unfinished_tasks(self) -> dict[int, str]:
        """The node of each that may yet go on, by its id."""
        tasks = self._progress.undos if self._progress.undoing else self._progress.tasks
        return {task.id: task.activation.node for task in tasks.values()}

    def concurrency(self) -> int:
        return Limits(**self._progress.limits).concurrency

    def task(self, task_id: int) -> Task | None:
        """None unless it has been scheduled and is unfinished."""
        return self._progress.tasks.get(task_id)

    def finished(self) -> Task | None:
        """The task that the latest record finished, which makes that record a checkpoint."""
        return self._progress.checkpoint

    def key_for_undo(self, record: records.OfCall) -> str | None:
        """The idempotency key of the record's step, if that has an undo."""
        task = self._progress.tasks.get(record.task)
        if task and (call := task.calls.get(record.key)) and call.undo:
            return call.identity or call_id(self._run_id, task.id, record.key)
        return None

    def is_waiting(self, task_id: int) -> bool:
        return task_id in self._progress.tasks and self._progress.tasks[task_id].waiting

    def retry_time(self, task_id: int) -> float | None:
        return self._progress.tasks[task_id].until

    def predecessor(self, task_id: int) -> tuple[str, int] | None:
        """The last other node on the way to a task, with its task's id. None for all but a fan-out's first."""
        activation = self._progress.tasks[task_id].activation
        if activation.id != task_id or task_id in self._progress.undos:
            return None
        return max(((node, id) for node, id in activation.scope.items() if node != activation.node), key=lambda x: x[1])

    def arrivals(self) -> Iterator[tuple[str, str]]:
        """The edges that have been taken to the end, or to a node that has yet to start."""
        for arrivals in (self._progress.arrivals, self._progress.ended.values()):
            yield from ((arrival.source, arrival.node) for arrival in arrivals)
