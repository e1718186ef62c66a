"""`record` and `replay`: a run that has happened becomes a test."""

import os
import sys
import tempfile
from collections.abc import Coroutine, Iterable, Iterator
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar, overload

from perdure_checkpoint.errors import InvalidInput
from perdure_graph.calls import Attempt
from perdure_graph.definition import Graph
from perdure_graph.errors import IncompatibleGraph
from perdure_graph.rehearsal import tree_of
from perdure_graph.runs import Run

from ..context import Context, SyncContext
from ..runtime import AsyncRuntime, Runtime
from .clock import Clock
from .recordings import AbsentDeps, Player, Recording, class_names, read_file, read_tree, write_file
from .scratch import on_its_own_loop, scratch_runtime

S = TypeVar("S")
Output = TypeVar("Output")


@overload
def record(rt: Runtime, run_id: str, path: str | os.PathLike[str]) -> Path: ...
@overload
def record(rt: AsyncRuntime, run_id: str, path: str | os.PathLike[str]) -> Coroutine[Any, Any, Path]: ...
def record(rt: Runtime | AsyncRuntime, run_id: str, path: str | os.PathLike[str]) -> Any:
    """Write a run and its children to a JSON file for `replay`, and return its path. Await it on an `AsyncRuntime`.

    It needs none of the graph's code. The credentials that the Runtime's `deps` hold are hidden.
    """
    if isinstance(rt, AsyncRuntime):
        return _record(rt, run_id, Path(path))
    if not isinstance(rt, Runtime):
        raise InvalidInput(f"record takes a Runtime, a run's id and a path, and was given {rt!r:.60} first.")
    return rt._call(_record(rt._async, run_id, Path(path)))


async def _record(rt: AsyncRuntime, run_id: str, path: Path) -> Path:
    engine = rt._open.engine
    row = await engine.threads.run(engine.catalog.row, (await rt.get(run_id)).id)
    if not row.head:
        raise InvalidInput(f"Run {run_id} has not begun, so there is nothing to record. Wait for it first.")
    recording = await engine.threads.run(read_tree, engine.backend, row)
    async with tree_of(engine, row) as (deps, _, _):
        await engine.threads.run(write_file, path, recording, deps.secrets)
    return path


def replay(
    recording: str | os.PathLike[str],
    graph: Graph[S, Output],
    *,
    deps: Any = ...,
    types: Iterable[Any] = (),
    check_prompts: bool = True,
) -> Run[S, Output]:
    """Run the present code on a recorded run's input, replies, results and answers, and return the `Run`.

    No model, tool, step, undo or MCP server is called, and nothing is waited for. The first call that differs from the
    recording raises `AssertionError`. So does a model's being sent other instructions, tools or messages, unless
    `check_prompts` is off. `deps` is needed only by code that uses it outside a step: without it, there is a stand-in.
    """
    __tracebackhide__ = True
    recorded = read_file(Path(recording))
    with tempfile.TemporaryDirectory(prefix="perdure-replay-") as folder:
        known = [*types, *_loaded_classes(recorded)]
        run, problem, cause = on_its_own_loop(_replay(Path(folder), recorded, graph, deps, known, check_prompts))
    if run is None:
        raise AssertionError(f"The code differs from the recording {recording}{problem}") from cause
    return run


async def _replay(
    folder: Path, recording: Recording, graph: Graph[Any], deps: Any, types: list[Any], check_prompts: bool
) -> tuple[Run[Any] | None, str, BaseException | None]:
    """The run, or else what differs and the exception behind that."""
    given = AbsentDeps() if deps is ... else deps
    async with scratch_runtime(folder, graph, given, types, Clock()) as rt:
        engine, store = rt._open.engine, rt._open.blocking_store

        def make_context(attempt: Attempt, blocking: bool) -> Context | SyncContext:
            return (_SyncContext if blocking else _Context)(attempt, store)

        engine.make_context = make_context
        player = Player(engine, recording, check_prompts)
        try:
            run = await player.play(graph)
        except IncompatibleGraph as error:
            if not player.stopped:
                return None, f".\n{error}", None
        if not player.stopped:
            run.__getstate__()  # which works out all that it would later read from the workspace
            return run, "", None
    place, difference = player.stopped
    how, *details = difference.args
    if deps is ... and vars(given) and "deps=" not in how:
        details.append(f"If the code reads {_listed(given)} outside a step, pass deps=.")
    return None, "\n  ".join([f", in {place}.\n{how}", *details]), difference.__cause__


class _Context(Context):
    @property
    def store(self) -> Any:
        _require_recorded(self._attempt)
        return super().store


class _SyncContext(SyncContext):
    @property
    def store(self) -> Any:
        _require_recorded(self._attempt)
        return super().store


def _require_recorded(attempt: Attempt) -> None:
    if attempt.is_inside_step:
        raise LookupError("What a step reads from the store is not recorded.")


def _listed(deps: AbsentDeps) -> str:
    return " or ".join(repr(part).strip("<>") for part in list(vars(deps).values())[:3])


def _loaded_classes(recording: Recording) -> Iterator[type]:
    """A step that comes from absent `deps` has no annotation to name its result's class. Nothing is imported."""
    for name in class_names(recording):
        parts = name.split(".")
        for length in range(1, len(parts)):
            module = sys.modules.get(".".join(parts[:length]))
            found = reduce(lambda owner, part: getattr(owner, "__dict__", {}).get(part), parts[length:], module)
            if isinstance(found, type):
                yield found
