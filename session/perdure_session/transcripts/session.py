"""Writing a conversation a turn at a time, and resuming it."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from perdure_checkpoint.errors import InvalidInput

from ..atomic import StrPath
from ..errors import InvalidSessionState, SessionNotFound, StaleTranscript
from ..jsonl import format_time
from ..message import AnyMessage, AnyUsage, Message, TokenUsage, as_message, as_usage
from ..records import validated_input
from ..tools import Tools, ToolSnapshot, frozen_prefix_change, tools_after_turn, tools_to_send
from .format import TOTALS, VERSION, AnyRecord, Compaction, Partial, TranscriptMeta
from .reader import Transcript, read_transcript
from .storage import InMemory, OnDisk, with_generation


class TranscriptSession:
    """A conversation kept in `{workspace}/session_raw/{stem}.jsonl`, or in memory if `workspace` is None.

    Opening it resumes whatever is stored. Nothing is written until a turn is committed. Give each thread or process
    an object of its own: of two that commit from the same messages, the second gets `StaleTranscript`.

    `identified` decides whether a new transcript gets a `session_id`, and so what a compaction does to it: with one
    it starts a new generation, and without one it appends a record. `meta` holds further fields of the metadata.
    """

    def __init__(
        self,
        workspace: StrPath | None,
        stem: str,
        *,
        agent: str,
        thread_id: str | None = None,
        prefix: Iterable[AnyMessage] | None = None,
        retain_recorded_tools: bool = False,
        identified: bool = True,
        meta: dict[str, Any] | None = None,
    ) -> None:
        self.retain_recorded_tools = retain_recorded_tools
        self._stem = stem
        self._identified = identified
        self._storage = InMemory() if workspace is None else OnDisk(workspace, stem)
        self._given = {**(meta or {}), "agent": agent} | ({"thread_id": thread_id} if thread_id is not None else {})
        if ours := self._given.keys() & {*TOTALS, "version", "updated", "prefix_message_count", "session_id"}:
            raise InvalidInput(f"The session keeps {', '.join(sorted(ours))} itself. Leave that out of meta.")
        self._prefix: tuple[Message, ...] = ()
        self._prefix_was_given = False
        self.resume()
        if prefix is not None:
            self.set_prefix(prefix)

    @property
    def path(self) -> Path | None:
        """The file being written, which changes with each generation."""
        return self._storage.path

    @property
    def prefix(self) -> tuple[Message, ...]:
        """The messages that start every request. The first committed turn freezes them."""
        return self._prefix

    @property
    def history(self) -> tuple[Message, ...]:
        """The conversation after the prefix."""
        return self._history

    @property
    def messages(self) -> tuple[Message, ...]:
        """What to send to the model: the prefix, then the history."""
        return self._prefix + self._history

    @property
    def committed_turns(self) -> int:
        """How many turns are stored, over every generation."""
        return self._committed_turns

    @property
    def recorded_tools(self) -> ToolSnapshot | None:
        """The tools of the last ordinary turn, or None if none were recorded."""
        return self._stored.tools if self._stored else None

    def resume(self, *, history_from: StrPath | None = None) -> None:
        """Take up what is stored now, as after `StaleTranscript`.

        With `history_from`, the messages come from that other transcript, and the next turn writes them to this one.
        The recorded tools always come from this one.
        """
        source = None if history_from is None else read_transcript(history_from)
        storage, stored = self._storage.reopened(), None
        if storage.exists():
            with storage.lock():
                storage.find_newest()
                stored = storage.read()
        self._adopt(stored, source or stored)
        self._storage = storage

    def set_prefix(self, prefix: Iterable[AnyMessage]) -> None:
        """Set the messages that start every request. Once a turn is committed, only the same ones are accepted."""
        wanted = tuple(map(as_message, prefix))
        self._require_same_prefix(self._prefix, wanted, self._committed_turns)
        self._prefix_was_given = True
        if self._committed_turns == 0:
            self._prefix = wanted

    def tools_for_turn(self, offered: Tools) -> ToolSnapshot:
        """What to send: the host's tools, with the recorded ones merged in if `retain_recorded_tools` is on."""
        return tools_to_send(offered, self.recorded_tools, retain=self.retain_recorded_tools)

    def commit_turn(
        self,
        history: Iterable[AnyMessage],
        *,
        tools: Tools,
        usage: AnyUsage | None = None,
        partial: str = "",
        request_id: str | None = None,
    ) -> None:
        """Store a turn in one write. If this raises, neither the file nor this object has changed.

        `history` is the whole conversation after the prefix, and `tools` what the turn sent. `usage` is added to the
        totals; by default it is that of the messages which the conversation did not have before.
        """
        conversation, sent = tuple(map(as_message, history)), ToolSnapshot.of(tools)
        self._require_prefix_once(conversation)
        messages, now = self._prefix + conversation, datetime.now(UTC)
        with self._storage.lock():
            stored = self._current()
            old = stored.messages if stored else ()
            extends = _starts_with(messages, old)
            spent = [as_usage(usage)] if usage else self._new_usage(conversation)
            meta = self._next_meta(stored, spent, now)
            new_generation = not extends and meta.session_id is not None

            records: list[AnyRecord]
            if stored is None:
                records = [meta, *messages]
            elif new_generation:
                records = [self._successor(meta), *messages]
            elif extends:
                records = [*messages[len(old) :], meta]
            else:
                records = [Compaction(replacement=messages, ts=format_time(now), request_id=request_id), meta]
            if partial:
                records.append(_partial(partial, request_id))
            # A new generation is read alone, so it repeats the recorded tools even after a turn with exact ones.
            recorded = tools_after_turn(sent, stored.tools if stored and new_generation else None)
            if recorded is not None:
                records.append(recorded)
            stored = self._storage.append(records, new_generation=new_generation)
        self._adopt(stored, stored)

    def append_partial(self, content: str, *, request_id: str | None = None) -> None:
        """Keep the text of a reply that was cut off, for display alone. It goes to the newest generation."""
        if not content:
            return
        storage = self._storage.reopened()
        if storage.exists():
            with storage.lock():
                storage.find_newest()
                if storage.read():
                    storage.append([_partial(content, request_id)])
                    return
        raise SessionNotFound(f"The session {self._stem!r} has no transcript to add a partial to. Commit a turn first.")

    def _adopt(self, stored: Transcript | None, source: Transcript | None) -> None:
        counted = stored or source
        turns = counted.meta.turn_count if counted else 0
        prefix = self._prefix if self._prefix_was_given or not source else source.prefix
        if counted and turns:
            self._require_same_prefix(counted.prefix, prefix, turns)
            prefix = counted.prefix
        self._stored, self._prefix, self._committed_turns = stored, prefix, turns
        self._history = source.history if source else ()

    def _current(self) -> Transcript | None:
        """What is stored, provided that it is still the conversation that this object knows."""
        stored = self._storage.read()
        known, found = (self._stored.messages if self._stored else ()), (stored.messages if stored else ())
        if self._storage.has_successor() or len(known) != len(found) or not _starts_with(found, known):
            raise StaleTranscript(
                f"Another writer changed {self.path} after this session read it. Call resume(), then repeat the turn."
            )
        if stored:
            self._require_same_prefix(stored.prefix, self._prefix, stored.meta.turn_count)
        return stored

    def _new_usage(self, history: Sequence[Message]) -> list[TokenUsage]:
        if _starts_with(history, self._history):
            added = history[len(self._history) :]
        else:
            added = [message for message in history if message.usage and not _among(message, self._history)]
        return [message.usage for message in added if message.usage]

    def _next_meta(self, stored: Transcript | None, spent: Sequence[TokenUsage], now: datetime) -> TranscriptMeta:
        fields: dict[str, Any]
        if stored:
            fields = dict(stored.meta) | self._given
        else:
            fields = {"dispatcher": "native", "created": now, **self._given, **dict.fromkeys(TOTALS, 0)}
            fields |= {"turn_count": self._committed_turns, "session_id": self._stem if self._identified else None}
        fields["turn_count"] += 1
        for usage in spent:
            fields["input_tokens"] += usage.input
            fields["output_tokens"] += usage.output
            fields["cached_input_tokens"] += usage.cached_input
            fields["charged_amount_usd"] += usage.cost_usd
        fields |= {"version": VERSION, "updated": now, "prefix_message_count": len(self._prefix)}
        return validated_input(TranscriptMeta, fields, "the transcript's metadata")

    def _successor(self, meta: TranscriptMeta) -> TranscriptMeta:
        successor = with_generation(meta.session_id or self._stem, self._storage.generation + 1)
        return meta.model_copy(update={"session_id": successor, "parent_session_id": meta.session_id})

    def _require_same_prefix(self, stored: Sequence[Message], wanted: Sequence[Message], turns: int) -> None:
        if change := frozen_prefix_change(stored, wanted, turns):
            raise InvalidSessionState(
                f"The session {self._stem!r} has committed turns, so its prefix cannot change, but {change}. "
                "Keep the stored prefix, or start a session with another name."
            )

    def _require_prefix_once(self, history: Sequence[Message]) -> None:
        prefix = self._prefix
        instructs = any(message.role == "system" for message in prefix)
        if instructs and _starts_with(history, prefix) and not _starts_with(self._history, prefix):
            raise InvalidInput("This history starts with the prefix. Build it from `history`, not from `messages`.")


def _starts_with(messages: Sequence[Message], start: Sequence[Message]) -> bool:
    return len(start) <= len(messages) and all(
        one is other or (one.role, one.content, one.id) == (other.role, other.content, other.id)
        for one, other in zip(start, messages, strict=False)
    )


def _among(message: Message, others: Sequence[Message]) -> bool:
    return any(other.usage == message.usage and _starts_with([other], [message]) for other in others)


def _partial(content: str, request_id: str | None) -> Partial:
    extra = {} if request_id is None else {"request_id": request_id}
    return Partial(message=Message(role="assistant", content=content, timestamp=datetime.now(UTC), extra=extra))
