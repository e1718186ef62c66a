"""Rebuilds the model calls of stored runs. It needs none of the user's code, and blocks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.storage import Backend, RecordRow, RunRow
from perdure_graph.engine import replay_run
from perdure_graph.progress import Progress, Task, View, records, task_at
from perdure_graph.runs import Usage
from perdure_session.tools import ToolSpec

from ..conversation import Message, ModelReply, ModelRequest, TokenUsage, as_messages
from .pieces import checksum_of, instructions_of, messages_from, text_from


@dataclass(frozen=True)
class ModelCall:
    """One call of a model by an agent. `request` is as it was sent, and `reply` as it came, both inside middleware.

    `at` is when the call ended. A call that raised has its `error` and no `reply`, and there is neither if the process
    died before it had stored the reply. A summary's `request.turn` is None.
    """

    run_id: str
    task_id: int
    agent: str
    model: str | None
    at: datetime
    request: ModelRequest = field(repr=False)
    reply: ModelReply | None
    usage: Usage
    error: str | None = None


@dataclass
class _Call:
    """A call whose reply and tools may be in later records."""

    row: RecordRow
    spend: records.Spend
    stored: dict[str, Json]
    instructions: str
    messages: list[Message]
    tools: Sequence[Json]
    awaits_tools: bool
    reply: Message | None = None


def read_model_calls(backend: Backend, run_id: str) -> list[ModelCall]:
    """Of a run and all its descendants, oldest first."""
    reader = _Reader(backend)
    calls = [call for row in backend.tree(run_id).everyone if row.head for call in reader.calls_of(row)]
    return [reader.finished(call) for call in sorted(calls, key=lambda call: call.row.offset)]


class _Reader:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._codec = backend, Codec([Message])
        self._states: dict[str, dict[int, list[tuple[int, View]]]] = {}  # by run and task, each from its offset on
        # Most calls have the pieces and tools of the call before. Each is kept, so its id stays its own.
        self._rebuilt: dict[int, tuple[Json, Any]] = {}

    def calls_of(self, run: RunRow) -> Iterator[_Call]:
        progress, begun = Progress(self._codec), dict[int, tuple[Task, list[_Call]]]()
        for row, record in replay_run(self._backend, run.id, progress):
            match record:
                case records.Spend(call={"turn": _}) if task := progress.tasks.get(record.task):
                    if call := self._call(run, row, record, task, progress.request):
                        begun[task.id] = task, [*begun.get(task.id, (task, []))[1], call]
                        yield call
                case records.Spend(call=dict(left)) if record.task in begun:
                    replies = {key: self._message(fields) for key, fields in left.get("replies", ())}
                    _complete(begun[record.task][1], replies, self._codec.decode(left.get("tools")))
                case records.Emit("model", {"rejected": fields}) if record.task in begun:
                    _complete(begun[record.task][1], {checksum_of(reply := self._message(fields)): reply}, None)
                case records.Done(task_id, patch=patch) if task_id in begun and progress.checkpoint:
                    after = (progress.checkpoint.result or progress.final).values
                    added = self._codec.decode(patch["messages"][1]) if "messages" in patch else []
                    replies = {checksum_of(each): each for each in added[:1]}
                    _complete(begun.pop(task_id)[1], replies, after.get("tools") if "tools" in patch else None)
                case records.Reset():  # which may change the messages that the pieces point to
                    self._rebuilt.clear()

    def finished(self, call: _Call) -> ModelCall:
        spend, stored, reply = call.spend, call.stored, call.reply
        specs = [self._once(each, ToolSpec.from_json) for each in call.tools]
        if (chosen := stored.get("tools")) is not None:
            by_name = {spec.name: spec for spec in specs}
            specs = [
                by_name.get(each) or ToolSpec(each) if isinstance(each, str) else self._once(each, ToolSpec.from_json)
                for each in chosen
            ]
        request = ModelRequest(
            text_from(stored.get("instructions") or (), call.instructions),
            call.messages,
            tools=tuple(specs),
            output_schema=self._codec.thaw(stored.get("schema")),
            turn=spend.call["turn"],
        )
        return ModelCall(
            call.row.run_id,
            spend.task,
            spend.agent or "",
            spend.model or spend.call.get("model"),
            datetime.fromtimestamp(call.row.at, UTC),
            request,
            ModelReply(reply, reply.usage or TokenUsage(), stop_reason=reply.stop_reason or "end") if reply else None,
            Usage(**spend.usage),
            spend.call.get("error"),
        )

    def _call(self, run: RunRow, row: RecordRow, spend: records.Spend, task: Task, last: View) -> _Call | None:
        """None if it went on from a parent's conversation that has been pruned or deleted."""
        state = task.activation.view.values
        conversation = state.get("messages", [])
        if "request" in spend.call:
            last = View(self._codec, {}).patched(spend.call["request"])
        elif "parent" in spend.call:
            if (earlier := self._parents_messages(run, row.offset, spend.call["parent"])) is None:
                return None
            conversation = [*earlier, *conversation]
        messages, rebuild = list[Message](), partial(messages_from, conversation=conversation)
        for piece in last.values.get("messages", ()):
            messages += rebuild(piece) if isinstance(piece, list) else self._once(piece, rebuild)
        instructions = instructions_of(state.get("instructions"), state.get("internal", {}))
        tools = state.get("tools") or ()
        return _Call(row, spend, last.values, instructions, messages, tools, "new_tools" in spend.call)

    def _parents_messages(self, child: RunRow, offset: int, name: str) -> list[Message] | None:
        parent_id = child.parent_id or ""
        if parent_id not in self._states:
            self._states[parent_id] = self._states_of_tasks(parent_id) if self._backend.run(parent_id) else {}
        views = [view for since, view in self._states[parent_id].get(task_at(child.address), ()) if since < offset]
        if not views:
            return None

        def converted(stored: list[Any]) -> list[Message]:
            return stored if all(type(each) is Message for each in stored) else as_messages(self._codec.thaw(stored))

        messages: list[Message] = self._once(views[-1].values.get(name, []), converted)
        return messages

    def _states_of_tasks(self, run_id: str) -> dict[int, list[tuple[int, View]]]:
        """The state that each task with a child was given. An upgrade or an edit gives it another."""
        progress, states = Progress(self._codec), dict[int, list[tuple[int, View]]]()
        for number, (row, record) in enumerate(replay_run(self._backend, run_id, progress)):
            tasks = list(progress.tasks.values()) if isinstance(record, records.Reset) or not number else []
            if isinstance(record, records.Child) and record.task in progress.tasks:
                tasks.append(progress.tasks[record.task])
            for task in tasks:
                _ = task.activation.view.values  # worked out in order, so that each builds on the last
                states.setdefault(task.id, []).append((row.offset if task.id in states else 0, task.activation.view))
        return states

    def _message(self, encoded: Json) -> Message:
        return Message.model_validate(self._codec.decode(encoded))

    def _once(self, stored: Json, rebuild: Callable[[Json], Any]) -> Any:
        if id(stored) not in self._rebuilt:
            self._rebuilt[id(stored)] = stored, rebuild(stored)
        return self._rebuilt[id(stored)][1]


def _complete(calls: list[_Call], replies: dict[int, Message], tools: Sequence[Json] | None) -> None:
    for call in calls:
        call.reply = call.reply or replies.get(call.spend.call.get("reply"))
        if call.awaits_tools and tools is not None:
            call.tools, call.awaits_tools = tools, False
