"""Streams a reply as it arrives, and stores enough of it to show one that was cut off."""

import asyncio
import secrets
from collections.abc import Iterable

from perdure_checkpoint.system import escape_surrogates
from perdure_graph.progress import CustomEvent, Event, TaskEvent

from ...context import Context
from .messages import Message
from .model import Delta

_STORE_EVERY = 0.25  # seconds


class ReplyStream:
    """Passes deltas to streams. It stores the new text periodically, because a run that is killed cannot store it.

    A stored event's value is `{"draft": id, "text": more}`. The text of one id, joined, is the reply so far, and
    a new id replaces the last. What is left when the reply ends is not stored here: streams take it from the reply.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._timer: asyncio.TimerHandle | None = None
        self._unstored: list[str] = []
        self._restart()

    def __enter__(self) -> "ReplyStream":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._timer:
            self._timer.cancel()
        if exception[0]:
            self._store()

    def add(self, delta: Delta) -> None:
        self._ctx.emit(delta, store=False)
        if delta.kind == "restart":
            was_stored = self._is_stored
            self._restart()
            if was_stored:  # so that readers drop it now, and not when the next try has begun to answer
                self._ctx.emit({"draft": self._id, "text": ""})
        elif delta.kind == "text":
            self._unstored.append(delta.text)
            if self._timer is None:
                self._timer = asyncio.get_running_loop().call_later(_STORE_EVERY, self._store)

    def store_whole(self, text: str) -> None:
        """For a reply that no model gave. Without a model's call, streams could not tell that it is an agent's."""
        self._restart()
        self._unstored = [text]
        self._store()

    def _restart(self) -> None:
        self._id, self._is_stored = secrets.token_hex(4), False
        self._unstored = []

    def _store(self) -> None:
        self._timer = None
        if text := "".join(self._unstored):
            self._ctx.emit({"draft": self._id, "text": escape_surrogates(text)})
            self._is_stored = True
        self._unstored = []


def incomplete_reply(events: Iterable[Event]) -> Message | None:
    """The latest reply among a run's events that was begun and not finished. Its `stop_reason` is `incomplete`."""
    drafts: dict[tuple[str, int], tuple[str, list[str]]] = {}
    for event in events:
        match event:
            case CustomEvent(node="model", value={"draft": str(draft), "text": str(text)}):
                earlier, pieces = drafts.pop((event.run_id, event.task_id), (draft, []))
                pieces = pieces if earlier == draft else []
                pieces.append(text)
                drafts[event.run_id, event.task_id] = draft, pieces
            case TaskEvent(status="completed"):
                drafts.pop((event.run_id, event.task_id), None)
    text = "".join(drafts.popitem()[1][1]) if drafts else ""
    return Message(role="assistant", content=text, stop_reason="incomplete") if text else None
