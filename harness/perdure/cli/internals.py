"""All that the command line needs and the public API does not give. No other module here looks behind that API."""

from collections.abc import Iterable
from typing import Any

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.storage import UNFINISHED
from perdure_graph.definition import Graph, Shape
from perdure_graph.engine import Engine, Follower, as_drawn
from perdure_graph.progress import events_of
from perdure_graph.runs import Run

from ..runtime import AsyncRuntime, Runtime


def shape_of(graph: Graph[Any]) -> Shape:
    return as_drawn(graph._planned().shape)


def is_agent(graph: Graph[Any]) -> bool:
    """Unlike `isinstance`, this does not import the agents."""
    return graph._kind == "agent"


def converts_input(graph: Graph[Any]) -> bool:
    """Whether the graph has an `input` function, so that its input need not be the state's fields."""
    return bool(graph._input)


def is_instrumented() -> bool:
    return bool(Engine.observer)


def was_undone(run: Run[Any]) -> bool:
    return run._was_undone


def is_undoing(run: Run[Any]) -> bool:
    return run.status in UNFINISHED and run._contents.undoing


def awaits_undo(rt: Runtime, run: Run[Any]) -> bool:
    """Whether an undo was asked for that no process has begun."""
    return run.status in UNFINISHED and any(mail.kind == "undo" for mail in rt._async._backend.mail(run.id))


def orphans_among(rt: Runtime, runs: Iterable[Run[Any]]) -> list[str]:
    """The ids of the root runs whose status still says that they are running, although their process has gone."""
    backend = rt._async._backend
    rows = (backend.run(run.id) for run in runs if run.status == "running")
    roots = (row for row in rows if row and not row.parent_id)
    return [row.id for row in roots if row.status == "running" and not backend.is_alive(row.owner)]


def started_in_background(rt: Runtime, run: Run[Any]) -> list[Run[Any]]:
    """At any depth, oldest first."""
    backend, catalog = rt._async._backend, rt._async._catalog
    rows = sorted((row for row in backend.tree(run.id).background if row.starter_id), key=lambda row: row.created_at)
    return list(map(catalog.listed, backend.brief_trees([row.id for row in rows])))


def last_stored_event(rt: Runtime, run_id: str) -> int:
    """Its offset. A stream does not say where the stored events end and those still to come begin."""
    codec, records = Codec(), Follower(rt._async._backend, run_id)
    return max((event.offset for row, record in records for event in events_of(row, record, codec)), default=0)


async def drain(rt: AsyncRuntime) -> None:
    """Stop the Runtime's work as `close` does, but leave it open for the requests that are still being answered."""
    await rt._open.engine.drain()
