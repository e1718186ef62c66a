"""The AG-UI endpoint: a request starts a run, answers it or only follows it, and is sent its events."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response

from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput, NotFound, PerdureError
from perdure_graph.definition import Graph
from perdure_graph.runs import Deny, Run

from ..core import Id, Site, SiteDep, input_schema, is_agent, needs, not_allowed, server_sent
from .protocol import OURS, AguiInput, AguiMessage, AguiResume, answer_in, as_input
from .transcript import AgentTranscript, Transcript, as_chunk

agui_router = APIRouter(prefix="/api")


@agui_router.post(
    "/agui/{graph}",
    tags=["runs"],
    response_class=Response,
    responses={200: {"description": "AG-UI's events, as server-sent events.", "content": {"text/event-stream": {}}}},
)
@needs("read")  # to follow a thread. What else a request does is checked here, before anything is changed.
async def run_agui(site: SiteDep, graph: Id, body: AguiInput) -> Response:
    """Talk to an agent or workflow by the AG-UI protocol. Repeating a request follows the same run again."""
    code = site.graph(graph)
    latest, _ = await site.runs(None, graph, body.thread_id, {}, False, None, 1)
    run = latest[0] if latest else None
    said = next((message for message in reversed(body.messages) if message.role == "user"), None)
    is_new = said is not None and not said.id.startswith(OURS)
    # With `resume`, a message that the run's own have followed is the one that began it.
    is_new = is_new and not (body.resume and run and body.messages[-1] is not said)
    if is_new and not site.has_right("submit"):
        raise not_allowed(f"The role {site.role!r} may not send a message.")
    given = _input(code, said) if said and is_new else None
    await _resume(site, body)
    if said and is_new:
        key = hashlib.sha256(json.dumps(["agui", graph, body.thread_id, said.id]).encode()).hexdigest()
        on_busy: Any = "steer" if is_agent(code) else "queue"
        run = await site.submit(graph, given, thread=body.thread_id, key=key, wait=0, on_busy=on_busy)
    transcript = (AgentTranscript if is_agent(code) else Transcript)(site, body)
    return server_sent(_chunks(site, transcript, run and await site.rt.get(run.id)))


def _input(graph: Graph[Any], message: AguiMessage) -> Any:
    said = as_input(message)
    if is_agent(graph):
        return said
    schema = input_schema(graph)
    fields = schema.get("properties", {})
    if "messages" in fields and isinstance(said["content"], str):
        return {"messages": [said]}
    names = [name for name in schema.get("required") or fields if fields[name].get("type") == "string"]
    if len(names) != 1 or not isinstance(said["content"], str):
        raise InvalidInput(f"To chat with {graph.name!r}, send text, and give it one parameter of text or `messages`.")
    return {names[0]: said["content"]}


async def _resume(site: Site, body: AguiInput) -> None:
    """Every entry is checked before the first is acted on. One for a question that has closed since is passed over."""
    planned = [await _planned(site, body.thread_id, entry) for entry in body.resume or ()]
    for question_id, run_id, answer in filter(None, planned):
        with suppress(AlreadyAnswered):
            await (site.answer(question_id, answer[0], None, 0) if answer else site.cancel(run_id, False, 0))


async def _planned(site: Site, thread: str, entry: AguiResume) -> tuple[str, str, list[Any]] | None:
    """A question, its root run, and its answer in a list, which is empty if the run is to be cancelled."""
    root = await site.internals.root((await site.asker(entry.interrupt_id)).id)
    if root.thread != thread:
        raise NotFound(f"Thread {thread!r} has no interrupt {entry.interrupt_id!r}.")
    question, closed = await site.internals.question(entry.interrupt_id)
    may_answer = site.has_right("answer" if question.kind == "ask" else "approve")
    if closed:
        return None
    if entry.status == "resolved":
        if not may_answer:
            raise not_allowed(f"The role {site.role!r} may not answer an {question.kind}.")
        return question.id, root.id, [answer_in(entry.payload, question)]
    # A client must account for every interrupt, so this is also how it leaves one for someone else.
    if question.kind == "approval" and may_answer:
        return question.id, root.id, [Deny()]
    return (question.id, root.id, []) if question.kind == "ask" and site.has_right("cancel") else None


async def _chunks(site: Site, transcript: Transcript, run: Run[Any] | None) -> AsyncIterator[str]:
    async def execute(run_id: str) -> None:  # unless a worker has it
        with suppress(PerdureError):
            await site.rt.wait(run_id)

    executing = asyncio.create_task(execute(run.id)) if run and site.may("answer") else None  # not for a viewer
    try:
        async for event in transcript.events(run):
            yield as_chunk(event)
    finally:
        if executing:
            executing.cancel()
