"""Moves threads out of LangGraph's checkpointers. It needs the `langgraph` extra."""

from .versions import require

require("langgraph")

# ruff: noqa: E402
import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, overload

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel

from perdure_checkpoint.codec import hints_of
from perdure_checkpoint.errors import InvalidInput, NotStorable
from perdure_graph.definition import Graph

from ..agents import Agent, as_messages
from ..runtime import AsyncRuntime, Runtime

__all__ = ["ImportedThreads", "import_threads"]

_Source: TypeAlias = BaseCheckpointSaver[Any] | Pregel[Any, Any, Any, Any]
_Convert: TypeAlias = Callable[[dict[str, Any]], Mapping[str, Any]]
_Labels: TypeAlias = Callable[[str], Mapping[str, str]]

_TRIGGER, _JOIN = "branch:to:", "join:"  # how the names of LangGraph's own channels begin


@dataclass(frozen=True)
class ImportedThreads:
    """The names of the threads that were `moved`, and the reason for each that was `left`."""

    moved: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)


@overload
def import_threads(
    runtime: Runtime,
    checkpointer: _Source,
    graph: Graph[Any],
    *,
    threads: Iterable[str] | None = None,
    convert: _Convert | None = None,
    labels: _Labels | None = None,
) -> ImportedThreads: ...
@overload
def import_threads(
    runtime: AsyncRuntime,
    checkpointer: _Source,
    graph: Graph[Any],
    *,
    threads: Iterable[str] | None = None,
    convert: _Convert | None = None,
    labels: _Labels | None = None,
) -> Coroutine[Any, Any, ImportedThreads]: ...
def import_threads(
    runtime: Runtime | AsyncRuntime,
    checkpointer: _Source,
    graph: Graph[Any],
    *,
    threads: Iterable[str] | None = None,
    convert: _Convert | None = None,
    labels: _Labels | None = None,
) -> Any:
    """Start a thread of `graph` here from the state of each idle thread there. Nothing runs, or changes there.

    A thread that is here already is left, so this can be repeated. `checkpointer` may also be the compiled graph that
    has it. `convert` makes the state from LangGraph's values, and `labels` a thread's labels from its name. Await it if
    `runtime` is an `AsyncRuntime`.
    """
    saver = checkpointer.checkpointer if isinstance(checkpointer, Pregel) else checkpointer
    if not isinstance(saver, BaseCheckpointSaver):
        raise InvalidInput(f"import_threads reads a checkpointer, or a graph that has one, not {checkpointer!r:.60}.")
    if not isinstance(graph, Graph):
        raise InvalidInput(f"The threads go to a graph or agent of Perdure's, not to {graph!r:.60}.")
    if isinstance(threads, str):
        raise InvalidInput(f"threads is a list of names, as in threads=[{threads!r:.60}].")

    def move(finish: Callable[[Any], Any]) -> ImportedThreads:
        """`finish` gives the result of a call of the Runtime."""
        result = ImportedThreads()
        for name in _names(saver) if threads is None else threads:
            try:
                if finish(runtime.runs(thread=name, limit=1)):
                    raise InvalidInput("A thread of that name is here already.")
                state = (convert or partial(_converted, graph))(_idle_values(checkpointer, name, graph))
                finish(runtime.seed(graph, state, thread=name, labels=labels(name) if labels else None))
            except (InvalidInput, NotStorable) as error:
                result.left[name] = str(error)
            else:
                result.moved.append(name)
        return result

    async def on_a_thread() -> ImportedThreads:  # from which LangGraph's async checkpointers answer blocking calls too
        loop = asyncio.get_running_loop()
        return await asyncio.to_thread(move, lambda call: asyncio.run_coroutine_threadsafe(call, loop).result())

    return on_a_thread() if isinstance(runtime, AsyncRuntime) else move(lambda value: value)


def _names(saver: BaseCheckpointSaver[Any]) -> list[str]:
    """A checkpointer has no list of its threads, so this reads all its checkpoints."""
    return sorted({str(each.config["configurable"]["thread_id"]) for each in saver.list(None)})


def _idle_values(source: _Source, name: str, graph: Graph[Any]) -> dict[str, Any]:
    config: Any = {"configurable": {"thread_id": name, "checkpoint_ns": ""}}
    saver: Any = source.checkpointer if isinstance(source, Pregel) else source
    if (saved := saver.get_tuple(config)) is None:
        raise InvalidInput("LangGraph has no such thread.")
    values, written = saved.checkpoint["channel_values"], {channel for _, channel, _ in saved.pending_writes or ()}
    if "__error__" in written:
        raise InvalidInput("Its last run failed. Finish that in LangGraph, and import again.")
    if "__interrupt__" in written:
        raise InvalidInput("It waits at an interrupt. Resume it in LangGraph, and import again.")
    if written or any(_is_work_to_do(channel, value) for channel, value in values.items()):
        raise InvalidInput("Its last run has not ended. Finish that in LangGraph, and import again.")
    if isinstance(source, Pregel):
        return dict(source.get_state(saved.config).values)
    for missing in (saved.checkpoint["channel_versions"].keys() - values.keys()) & hints_of(graph.State).keys():
        raise InvalidInput(
            f"Its checkpoint lacks the value of {missing!r}, as for a DeltaChannel, which needs its reducer. "
            "Pass the compiled graph in place of the checkpointer."
        )
    return {channel: value for channel, value in values.items() if not channel.startswith(("__", _TRIGGER, _JOIN))}


def _is_work_to_do(channel: str, value: Any) -> bool:
    if channel.startswith(_JOIN):  # "join:a+b:c" holds which of a and b have arrived, and with `defer`, one more value
        arrived = value[0] if isinstance(value, list | tuple) and value and not isinstance(value[0], str) else value
        return len(arrived) > channel.count("+")
    return channel == "__start__" or channel.startswith(_TRIGGER) or (channel == "__pregel_tasks" and bool(value))


def _converted(graph: Graph[Any], values: dict[str, Any]) -> dict[str, Any]:
    """An agent takes only the messages. In any graph, a list of LangChain's messages becomes one of Perdure's."""
    if isinstance(graph, Agent):
        if "messages" not in values:
            raise InvalidInput("It has no messages, and an agent keeps nothing else. Say where they are with convert=.")
        return {"messages": as_messages(values["messages"])}
    return {name: as_messages(value) if _has_messages(value) else value for name, value in values.items()}


def _has_messages(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, BaseMessage) for each in value)
