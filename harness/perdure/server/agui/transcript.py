"""Turns a run's stored events into AG-UI's, so that any process can serve any run, from any point."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from perdure_graph.progress import CustomEvent, Event, TaskEvent
from perdure_graph.runs import Run

from ...display import plain
from ..core import Site
from .protocol import OURS, AguiInput, Json, interrupts_for, message_from


class Transcript:
    """For a workflow or graph: the messages that it emits, as other frameworks' agents do, and then its output.

    The front end keeps the conversation, and is sent only the messages that it lacks.
    """

    def __init__(self, site: Site, request: AguiInput) -> None:
        self._site, self._request = site, request
        self._known = {message.id for message in request.messages}
        self._messages: list[Json] = []

    async def events(self, run: Run[Any] | None) -> AsyncIterator[Json]:
        ids = {"threadId": self._request.thread_id, "runId": self._request.run_id}
        yield {"type": "RUN_STARTED", **ids}
        if run is None:
            yield {"type": "RUN_FINISHED", **ids}
            return
        for each in self._opening(run):
            yield each
        async for event in self._site.rt.events(run.id):
            for each in await self._events_for(event, run.id):
                yield each
        run = await self._site.rt.get(run.id)
        for each in self._closing(run):
            yield each
        if run.status == "completed":
            yield {"type": "RUN_FINISHED", **ids} | ({} if run.output is None else {"result": plain(run.output)})
        elif run.status == "cancelled":
            yield {"type": "RUN_FINISHED", **ids, "outcome": {"type": "cancelled"}}
        elif run.status == "failed":
            yield {"type": "RUN_ERROR", "message": run.error or "The run failed.", "code": "run_failed"}
        elif run.questions:
            outcome = {"type": "interrupt", "interrupts": interrupts_for(run.questions, self._messages)}
            yield {"type": "RUN_FINISHED", **ids, "outcome": outcome}
        elif run.status == "waiting":  # for a signal or a time, which AG-UI has no word for
            yield {"type": "RUN_FINISHED", **ids}
        else:
            yield {"type": "RUN_ERROR", "message": "The server is stopping. Connect again.", "code": "interrupted"}

    def _opening(self, run: Run[Any]) -> list[Json]:
        return []

    async def _events_for(self, event: Event, run_id: str) -> list[Json]:
        match event:
            case CustomEvent(value={"message": {"role": "assistant" | "tool"} as fields}):
                return list(self._added(message_from(fields, f"{OURS}{event.offset}")))
        return []

    def _closing(self, run: Run[Any]) -> list[Json]:
        said = [message["content"] for message in self._messages[-1:]]
        if run.status != "completed" or not isinstance(run.output, str) or said == [run.output]:
            return []
        return list(self._added({"id": f"{OURS}{run.id}", "role": "assistant", "content": run.output}))

    def _added(self, message: Json) -> Iterator[Json]:
        self._messages.append(message)
        if message["id"] in self._known:
            return
        if message["role"] == "tool":
            about = {name: message[name] for name in ("toolCallId", "content")}
            yield {"type": "TOOL_CALL_RESULT", "messageId": message["id"], "role": "tool", **about}
            return
        if message["content"]:
            yield from (_start(message["id"]), _text(message["id"], message["content"]), _end(message["id"]))
        yield from _calls(message, message["id"])


class AgentTranscript(Transcript):
    """For an agent, whose thread has the conversation. That is sent whole at each end, and as it grows in between.

    The state is read when a task has added messages, and may by then be ahead of the events. So the replies that have
    been shown are counted, and the drafts of those are passed over.
    """

    def __init__(self, site: Site, request: AguiInput) -> None:
        super().__init__(site, request)
        self._replies_shown = self._replies_passed = 0
        self._draft: str | None = None  # the id of the message whose text is arriving
        self._text = ""

    def _opening(self, run: Run[Any]) -> list[Json]:
        return [] if run.state is None else [self._snapshot(run.state)]

    def _closing(self, run: Run[Any]) -> list[Json]:
        return [*self._end_draft(), *self._opening(run)]

    async def _events_for(self, event: Event, run_id: str) -> list[Json]:
        match event if event.run_id == run_id else None:
            case CustomEvent(node="model", value={"draft": str(draft), "text": str(text)}):
                return (
                    list(self._drafted(f"{OURS}{draft}", text)) if self._replies_passed >= self._replies_shown else []
                )
            case TaskEvent(node=node, status="completed", fields=fields) if "messages" in fields:
                self._replies_passed += node == "model"
                if self._replies_passed >= self._replies_shown:
                    return list(self._catch_up((await self._site.rt.get(run_id)).state))
        return []

    def _drafted(self, draft: str, text: str) -> Iterator[Json]:
        if self._draft not in (None, draft):  # the call is being tried again, so the text so far is void
            yield from self._end_draft()
            yield {"type": "MESSAGES_SNAPSHOT", "messages": list(self._messages)}
        if text:
            yield from [] if self._draft else [_start(draft)]
            self._draft, self._text = draft, self._text + text
            yield _text(draft, text)

    def _end_draft(self) -> list[Json]:
        draft, self._draft, self._text = self._draft, None, ""
        return [_end(draft)] if draft else []

    def _catch_up(self, state: Any) -> Iterator[Json]:
        shown, self._known = self._messages, set()
        new = (messages := _messages_of(state))[len(shown) :]
        is_continued = bool(shown) and messages[: len(shown)] == shown and all(each["role"] != "user" for each in new)
        if is_continued and self._draft and not new:
            return
        if not is_continued or (self._draft and not new[0]["content"].startswith(self._text)):
            yield from self._end_draft()
            yield self._snapshot(state)
            return
        self._replies_shown = _replies_in(state)
        if draft := self._draft:
            self._messages.append(reply := new.pop(0))
            yield from [_text(draft, rest)] if (rest := reply["content"][len(self._text) :]) else []
            yield from (*self._end_draft(), *_calls(reply, draft))
        for message in new:
            yield from self._added(message)

    def _snapshot(self, state: Any) -> Json:
        self._messages, self._replies_shown = _messages_of(state), _replies_in(state)
        return {"type": "MESSAGES_SNAPSHOT", "messages": list(self._messages)}


def _messages_of(state: Any) -> list[Json]:
    """System messages are instructions, which are not for the user to see."""
    messages = enumerate([*state.messages, *state.incoming])
    return [
        message_from(each.model_dump(exclude={"raw", "usage"}), f"{OURS}{index}")
        for index, each in messages
        if each.role != "system"
    ]


def _replies_in(state: Any) -> int:
    """How many the run has had. It has had none until it takes in its input."""
    own = () if state.incoming else state.messages[state.internal.get("run_from", 0) :]
    return sum(message.role == "assistant" for message in own)


def _start(message_id: str) -> Json:
    return {"type": "TEXT_MESSAGE_START", "messageId": message_id, "role": "assistant"}


def _text(message_id: str, text: str) -> Json:
    return {"type": "TEXT_MESSAGE_CONTENT", "messageId": message_id, "delta": text}


def _end(message_id: str) -> Json:
    return {"type": "TEXT_MESSAGE_END", "messageId": message_id}


def _calls(message: Json, message_id: str) -> Iterator[Json]:
    for call in message.get("toolCalls", ()):
        which, function = {"toolCallId": call["id"]}, call["function"]
        yield {"type": "TOOL_CALL_START", **which, "toolCallName": function["name"], "parentMessageId": message_id}
        yield {"type": "TOOL_CALL_ARGS", **which, "delta": function["arguments"]}
        yield {"type": "TOOL_CALL_END", **which}


def as_chunk(event: Json) -> str:
    return f"data: {json.dumps(event)}\n\n"
