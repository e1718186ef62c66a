"""What is particular to the runs of agents: a reply under way, a plan, model calls, and the runs that tools started.

The agents' package is imported only once it is needed, so that a server of graphs alone starts without it.
"""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from perdure_checkpoint.errors import NotFound
from perdure_checkpoint.storage import RunRow
from perdure_graph.progress import records, task_at
from perdure_graph.runs import Run

from ...display import plain
from .internals import Replay, stored_as_json
from .site import Site

if TYPE_CHECKING:
    from ...agents import ModelCall
    from ...toolsets import Checklist

_OF_AN_AGENT = {"messages", "instructions", "tools", "summary"}  # fields of its state, which may have lost its class


async def reply_so_far(site: Site, row: RunRow) -> str | None:
    """What an agent's model has written of the reply that it is giving."""
    if row.status != "running":
        return None
    from ...agents import incomplete_reply

    def read() -> str | None:
        reply = incomplete_reply(event for _, _, events in site.internals.replay(row.id) for event in events)
        return reply.content if reply else None

    return await asyncio.to_thread(read)


async def checklist_of(run: Run[Any]) -> "Checklist | None":
    """The goal and checklist that an agent keeps with the `Plan` toolset."""
    state = await asyncio.to_thread(lambda: run.state)
    fields = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    if not fields.keys() >= _OF_AN_AGENT:
        return None
    return await asyncio.to_thread(lambda: _plan_in(plain(state["messages"]) if fields is state else state.messages))


async def recent_checklist_of(site: Site, row: RunRow) -> "Checklist | None":
    """As `checklist_of`, without loading the thread. It finds only a plan that this run or one just before it saved."""
    return await asyncio.to_thread(lambda: _plan_in(site.internals.lately_appended(row, "messages")))


def _plan_in(messages: list[Any]) -> "Checklist | None":
    if messages:
        from ...toolsets import Plan

        with suppress(ValidationError):  # the state of a graph that only has such fields
            return Plan.read(messages)
    return None


async def model_call_of(site: Site, run_id: str, number: int) -> "tuple[ModelCall, int]":
    """One of a run's model calls, counting from 1, and how many there are."""
    if number > len(calls := await site.rt.model_calls(run_id)):
        raise NotFound(f"Run {run_id} has no model call {number}.")
    return calls[number - 1], len(calls)


async def runs_by_tool_call(site: Site, caller_id: str, family: list[RunRow]) -> dict[str, list[RunRow]]:
    """The runs among `family` that an agent's tool calls started, by the id of the call."""
    found: dict[str, list[RunRow]] = {}
    if started := [row for row in family if caller_id in (row.parent_id, row.starter_id)]:
        call_ids = await asyncio.to_thread(lambda: _tool_calls(site.internals.replay(caller_id)))
        for row in started:
            if call_id := call_ids.get(task_at(row.address)):
                found.setdefault(call_id, []).append(row)
    return found


def _tool_calls(replay: Replay) -> dict[int, str]:
    """The id of the tool call that each task with a child run was making."""
    found = {}
    for record, _, _ in replay:
        if isinstance(record, records.Child) and (task := replay.task(record.task)) and task.arg:
            match stored_as_json(task.arg[0]):
                case {"call": {"id": str(call_id)}}:
                    found[task.id] = call_id
    return found
