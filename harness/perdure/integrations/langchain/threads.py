"""Takes out of a LangGraph thread what an earlier try of a run left there, since a replay adds all of that again.

A *turn* is one run of an agent on the thread, and each try of it is one *invocation* of the graph. A turn is known by
the id of the checkpoint at which its first try began, and each try writes that id to the state. So the thread's own
history shows which updates to leave out, and Perdure stores no value of the state.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from langchain_core.messages import HumanMessage, RemoveMessage
from langgraph._internal._typing import MISSING
from langgraph.channels import BaseChannel, BinaryOperatorAggregate, LastValue
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.config import get_config
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.pregel._checkpoint import achannels_from_checkpoint, channels_from_checkpoint
from langgraph.types import Overwrite

from ...agents import CallingNode

_MARK = "perdure_turn"  # the field to which a try writes its turn, and the task whose turn that is
_TO_MODEL = "branch:to:model"  # written on the way to the agent's model
_EMPTY = "__perdure_empty__"
_REDUCING = (BinaryOperatorAggregate, DeltaChannel)  # the channels that keep what they had, and add to it


@dataclass
class _Invocation:
    checkpoints: list[CheckpointTuple]  # oldest first
    turn: str = ""  # empty if it ran outside a workflow, or never came to the adapter
    task: str | None = None
    marked: int = 0  # the index of the checkpoint from which the adapter's `before_agent` ran

    def updates(self, start: int = 0, stop: int = -1) -> Iterator[tuple[str, Any]]:
        """Those that followed these checkpoints, less the adapter's. Any that follow the last were never applied."""
        for index, saved in list(enumerate(self.checkpoints))[start:stop]:
            if not (self.turn and index == self.marked):
                yield from ((name, value) for _, name, value in saved.pending_writes or ())

    @property
    def is_a_turn(self) -> bool:
        """One with no mark that never came to the model is only a try of another turn, as the present one is."""
        return bool(self.turn) or _TO_MODEL in dict(self.updates())

    @property
    def is_edited(self) -> bool:
        """Whether `update_state`, or a turn with `durability="exit"`, has added a checkpoint after its own."""
        is_updated = any(saved.metadata.get("source") == "update" for saved in self.checkpoints)
        return is_updated or any(map(_is_an_end, self.checkpoints[:-1]))

    @property
    def is_more_than_a_try(self) -> bool:
        return self.is_a_turn or _is_an_end(self.checkpoints[-1])

    @property
    def is_first_try(self) -> bool:
        return self.checkpoints[0].checkpoint["id"] <= self.turn  # these ids grow with time

    @property
    def start(self) -> CheckpointTuple | None:
        """The checkpoint that has its input, and nothing of an earlier try."""
        index = self.marked + (not self.is_first_try)
        return self.checkpoints[index] if index < len(self.checkpoints) else None


def _is_an_end(saved: CheckpointTuple) -> bool:
    """Whether no node was to run after this checkpoint."""
    return not any(
        name.startswith(("branch:to:", "__start__", "__pregel_tasks")) and value != []
        for name, value in saved.checkpoint["channel_values"].items()
    )


def _emptiable(channel: Any) -> Any:
    """A copy of a channel that takes `_EMPTY` as an update. LangGraph has none that makes a field unset again."""

    class Emptiable(type(channel)):  # type: ignore[misc]
        __slots__ = ()

        def update(self, values: Any) -> Any:
            if not any(isinstance(each, str) and each == _EMPTY for each in values):
                return super().update(values)
            self.value = MISSING  # type: ignore[misc]
            return True

    made = channel.copy()
    made.__class__ = Emptiable
    return made


class Thread:
    """The thread of an invocation, as the adapter's `before_agent` finds it. `blocks` is true under `invoke`.

    `ahead` gives the `note` of each turn that this try of the task has yet to replay.
    """

    def __init__(
        self,
        node: CallingNode,
        state: Any,
        prompt: HumanMessage | None,
        ahead: Callable[[], list[Any]],
        *,
        blocks: bool,
    ) -> None:
        self._ahead = ahead
        config = get_config()["configurable"]
        self._node, self._state, self._prompt, self._blocks = node, state, prompt, blocks
        self._saver: Any = config.get("__pregel_checkpointer")
        self._task = None if node.is_inside_step else node.task_id  # a replay does not come to a turn inside a step
        self._where = {
            "thread_id": config.get("thread_id"),
            "checkpoint_ns": config["checkpoint_ns"].rpartition("|")[0],
        }
        # A middleware is not shown the state's schema, but the function with which a node reads the state has channels.
        known = getattr(config.get("__pregel_read"), "args", ())
        self._channels: Any = next((each for each in known if isinstance(each, Mapping) and "messages" in each), {})
        self._fields = [
            name
            for name in state
            if name != "messages" and isinstance(self._channels.get(name), (LastValue, *_REDUCING))
        ]
        self.note: list[Any] = []  # what a later try needs to know of the first
        if self._saver:
            self.note = [prompt and prompt.id, config["checkpoint_map"][self._where["checkpoint_ns"]]]
            if config.get("__pregel_durability") == "exit":  # LangGraph will not save that checkpoint
                self.note.append(list(self._saver.serde.dumps_typed({name: state[name] for name in self._fields})))

    async def rewound(self, first: list[Any] | None) -> dict[str, Any]:
        """The update that makes this the only try of its turn. `first` is the `note` of the first try."""
        if not (first and self.note):
            return {}
        prompt_id, turn, *stored = first
        begun: set[str] = self._node.memory.setdefault("turns begun", set())
        cleared: set[Any] = self._node.memory.setdefault("threads rewound", set())
        thread, values = (id(self._saver), *self._where.values()), {}
        if turn != self.note[1]:
            if stored:
                values = dict.fromkeys(self._fields, MISSING) | self._saver.serde.loads_typed(tuple(stored[0]))
            elif turn in begun or thread not in cleared:  # a try's first turn takes out the task's later ones too
                values = await self._values_without(turn, begun)
        begun.add(turn)
        cleared.add(thread)
        messages = self._messages_from(prompt_id, values.pop("messages", None))
        return self._update_to(values) | messages | {_MARK: [turn, self._task]}

    def _messages_from(self, first_id: str | None, at_start: list[Any] | None) -> dict[str, Any]:
        """`at_start` has the messages with which the turn began, if they are known and nobody else has added any."""
        prompt, messages = self._prompt, self._state["messages"]
        if prompt is None or first_id is None or (prompt.id == first_id and prompt is messages[-1]):
            return {}
        own = prompt.model_copy(update={"id": first_id})
        if at_start and any(each.id == first_id for each in at_start):
            kept = [own if each.id == first_id else each for each in at_start]
        else:
            kept = [own if each is prompt else each for each in self._without_replayed(first_id)]
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), *kept]}

    def _without_replayed(self, first_id: str) -> Iterator[Any]:
        """A turn's messages are its prompt, and all up to the next prompt. The task's later turns go too."""
        replayed, is_earlier = {first_id}, False
        for message in self._state["messages"]:
            if message.id == first_id:
                replayed.update(note[0] for note in self._ahead() if note and isinstance(note, list))
            is_earlier = message.id in replayed or (is_earlier and not isinstance(message, HumanMessage))
            if message is self._prompt or not is_earlier:
                yield message

    def _update_to(self, values: Mapping[str, Any]) -> dict[str, Any]:
        update: dict[str, Any] = {}
        for name, value in values.items():
            channel = self._channels.get(name)
            if value is MISSING:
                self._channels[name], update[name] = _emptiable(channel), _EMPTY
            else:
                update[name] = Overwrite(value) if isinstance(channel, _REDUCING) else value
        return update

    async def _values_without(self, turn: str, begun: set[str]) -> dict[str, Any]:
        """The fields that earlier tries have changed, as they would be without those. Other turns' updates stay."""

        def is_replayed(each: _Invocation) -> bool:
            return each.turn == turn or bool(self._task and each.task == self._task and each.turn not in begun)

        history, unreached = list[_Invocation](), {turn}
        async with aclosing(self._invocations(turn)) as invocations:
            # Back to a start of this turn, or further if another turn has been replayed since and began before that.
            async for each in invocations:
                history.insert(0, each)
                if each.turn and not is_replayed(each):
                    unreached.add(each.turn)
                unreached = {other for other in unreached if other < each.checkpoints[0].checkpoint["id"]}
                if not unreached or (unreached == {turn} == {each.turn} and each.start):
                    break
        while history and not (history[0].turn and history[0].start):  # as in a checkpointer that has been emptied
            del history[0]
        own = next((each.start for each in history if each.turn == turn and each.start), None)
        if own is None:
            return {}

        # A field with no reducer goes back only if the replay will set it again. The caller's input stands.
        changed = {name for each in filter(is_replayed, history) for name, _ in each.updates(start=1)}
        reduced = [name for name in self._fields if isinstance(self._channels[name], _REDUCING)]
        plain = changed.intersection(self._fields).difference(reduced)
        values = {name: own.checkpoint["channel_values"].get(name, MISSING) for name in plain}

        since = (each for each in history if each.checkpoints[-1].checkpoint["id"] >= own.checkpoint["id"])
        if not any(each.is_edited or (each.is_more_than_a_try and not is_replayed(each)) for each in since):
            values["messages"] = (await self._channels_at(own, ["messages"]))["messages"].get()

        channels = await self._channels_at(history[0].start, reduced)
        kept = (each for each in history if each.turn == turn or not is_replayed(each))
        last_tries = {each.turn or id(each): each for each in kept if each.is_a_turn}
        for each in last_tries.values():
            start = each.marked if each.turn == history[0].turn else 0
            for name, value in each.updates(start, each.marked if each.turn == turn else -1):
                if name in channels:
                    channels[name].update([value])
        return values | {name: each.get() if each.is_available() else MISSING for name, each in channels.items()}

    async def _invocations(self, turn: str) -> AsyncGenerator[_Invocation, None]:
        """Newest first."""
        config: Any = {"configurable": self._where}
        checkpoints: list[CheckpointTuple] = []
        while config and (
            saved := self._saver.get_tuple(config) if self._blocks else await self._saver.aget_tuple(config)
        ):
            checkpoints.insert(0, saved)
            if not (config := saved.parent_config) or saved.metadata.get("source") == "input":
                yield self._invocation_of(checkpoints, turn)
                checkpoints = []

    def _invocation_of(self, checkpoints: list[CheckpointTuple], turn: str) -> _Invocation:
        for index, saved in enumerate(checkpoints):
            marks = [value for _, name, value in saved.pending_writes or () if name == _MARK]
            if marks or saved.checkpoint["id"] == turn:  # a first try may have been cut short before it wrote its mark
                its_turn, task = marks[0] if marks else (turn, self._task)
                return _Invocation(checkpoints, its_turn, task, index)
        return _Invocation(checkpoints)

    async def _channels_at(self, saved: Any, names: list[str]) -> Mapping[str, BaseChannel[Any, Any, Any]]:
        specs, where = {name: self._channels[name] for name in names}, {"saver": self._saver, "config": saved.config}
        if self._blocks:
            return channels_from_checkpoint(specs, saved.checkpoint, **where)[0]
        return (await achannels_from_checkpoint(specs, saved.checkpoint, **where))[0]
