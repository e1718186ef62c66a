"""What history takes from a run's records. Each record is checked against its chain, but few are parsed."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from perdure_checkpoint.codec import Codec, Json, Patch, to_plain_json
from perdure_checkpoint.storage import RecordRow, checksum
from perdure_graph.engine import merged_values
from perdure_graph.progress import Progress, records, restore
from perdure_session.database import storable
from perdure_session.message import Message, from_agent_fields
from perdure_session.mirror import Call, Entry, Spend

_OF_ANY_RUN = {records.Run, records.Reset, records.Status, records.Spend, records.Ask, records.Emit, records.Undone}
_OF_AN_AGENT = {*_OF_ANY_RUN, records.Done, records.Detach}
_START = b'{"k":"start",'
_START_OR_DONE = (_START, b'{"k":"done",')
_SAME_FIELDS = ("role", "content", "model", "tool_calls", "tool_call_id", "tool_name", "tool_args", "tool_is_error")
_OF_A_CALL = ("id", "name", "arguments")
_UNREADABLE = (ValueError, LookupError, TypeError, OverflowError)  # from what this version does not write
_CODEC = Codec()


@dataclass
class Cursor:
    """The last record of a run that history has, and what it must remember of those before."""

    seq: int = 0
    digest: str = ""
    agent: bool = False
    status: str = "pending"
    models: list[str] = field(default_factory=list)
    draft: list[str] | None = None  # the id and text of a reply that has begun
    speaker: str | None = None  # the agent that has the thread's conversation, which a handoff changes
    stand_in: int | None = None  # the last task whose message only says that a tool's call is still waiting
    has_failed: bool = False  # now, or before it was resumed

    @classmethod
    def after(cls, last: "Cursor") -> "Cursor":
        """For the run that follows the one whose last record `last` is at."""
        return cls(last.seq, last.digest, last.agent, speaker=last.speaker)

    @classmethod
    def at_snapshot(cls, seq: int, digest: bytes, snapshot: Json) -> "Cursor":
        """For the records that are left of a pruned thread."""
        cursor = cls(seq, digest.hex(), _is_agent(snapshot["shape"]), "running")
        with suppress(*_UNREADABLE):  # only spends that name no agent need it
            cursor.speaker = _state_in(snapshot).get("agent") if cursor.agent else None
        return cursor

    def is_at(self, row: RecordRow) -> bool:
        return row.seq == self.seq and (row.digest or b"").hex() == self.digest

    def advance(self, rows: Sequence[RecordRow]) -> list[Entry]:
        """Move along the records while their chain holds and they can be read.

        Returns an entry for each record that matters to history. It may have no rows, and only change the run's totals.
        """
        entries = []
        seq, digest = self.seq, bytes.fromhex(self.digest)
        for _, _, position, at, body, stored in rows:
            if position != seq + 1 or stored != checksum(digest, body or b""):
                break
            # Most records only start or end a task, and their first bytes say so. A later format would name itself.
            if not body.startswith(_START if self.agent else _START_OR_DONE) or b'"format"' in body:
                if not (kind := records.kind_of_record(body)):
                    break
                if kind in (_OF_AN_AGENT if self.agent else _OF_ANY_RUN):
                    try:
                        entry = Entry(stored, moment(at), [], [], [], [], [])
                        self._read(records.decode_as(kind, body, ""), entry)
                    except _UNREADABLE:
                        break
                    entries.append(entry)
            seq, digest = position, stored
        self.seq, self.digest = seq, digest.hex()
        return entries

    def _read(self, record: records.Record, entry: Entry) -> None:
        match record:
            case records.Run(shape=shape):
                self.agent = _is_agent(shape) if shape else self.agent
                self.speaker = self.speaker if self.agent else None
                self._become("running", entry)
            case records.Reset(snapshot, fork=str()):
                self.agent = _is_agent(snapshot["shape"])
                state = _state_in(snapshot) if self.agent else {}
                self.speaker = state.get("agent")
                entry.messages.extend(_message(fields) for fields in _CODEC.thaw(state.get("messages", [])))
                self._become("running", entry)
            case records.Detach(stand_in=stand_in):
                self.stand_in = stand_in
            case records.Done(task, node, patch):
                self._read_update(task, node, patch, entry)
            case records.Emit(node, value):
                self._read_emitted(node, _CODEC.decode_plainly(value), entry)
            case records.Status(status):
                if self.draft and status in ("failed", "cancelled"):
                    entry.messages.append(_partial({"role": "assistant", "content": self.draft[1]}))
                    self.draft = None
                self._become(status, entry)
            case records.Ask(question_id, question={"kind": kind, "prompt": prompt} as question):
                entry.events.append(("question", {"id": question_id, "kind": kind, "prompt": prompt}))
                arguments = question.get("arguments") and _text(_CODEC.decode_plainly(question["arguments"]))
                entry.questions.append({"id": question_id, "prompt": prompt, "arguments": arguments})
            case records.Undone(step=str(step)):
                entry.events.append(("undone", {"step": _storable(step)}))
            case records.Spend():
                self._read_spend(record, entry)

    def _read_update(self, task: int, node: str, patch: Patch, entry: Entry) -> None:
        match patch:
            case {"agent": ["set", str(name)]}:
                self.speaker = name
            case {"agent": ["grow", str(more)]}:  # a long name that begins with the last one
                self.speaker = (self.speaker or "") + more
        match patch:
            case {"messages": ["append", added]}:
                self.draft = None
                # Messages that came from outside were paid for, and their tools called, where they were made.
                for fields in _CODEC.decode_plainly(added):
                    entry.messages.append(message := _message(fields, paid_here=node == "model"))
                    if node == "tool" and task != self.stand_in:
                        entry.calls.append(_call(message, fields.get("duration_ms")))
                    entry.calls.extend(_late_calls(message, fields.get("internal")))

    def _read_spend(self, record: records.Spend, entry: Entry) -> None:
        """A spend that names no agent, as none of format 1 does, is that of the agent that had the conversation."""
        model = _storable(record.model) if isinstance(record.model, str) else None
        if model is not None and model not in self.models:
            self.models = [*self.models, model]
        spend = Spend(_storable(record.agent or self.speaker), model, *spent_in(record.usage))
        if spend.input_tokens or spend.output_tokens or spend.cost_usd != 0:
            entry.spends.append(spend)

    def _read_emitted(self, node: str, value: Any, entry: Entry) -> None:
        of_model = self.agent and node == "model"
        match value:
            case {"draft": str(draft), "text": str(text)} if of_model:
                self.draft = [draft, self.draft[1] + text if self.draft and self.draft[0] == draft else text]
            case {"rejected": {"role": "assistant"} as fields} if of_model:
                entry.messages.append(_partial(fields))
                self.draft = None
            case {"tool_call": {"name": str(name), "arguments": arguments, "result": result}}:
                entry.calls.append(Call(_storable(name), _text(result), _text(arguments)))
            case {"message": {"role": "user" | "assistant" | "tool"} as fields}:
                with suppress(ValueError, TypeError):  # a program's own event, which only looks like a message
                    message = _message(fields, paid_here=True)
                    if message.role == "tool":
                        entry.calls.append(_call(message, fields.get("duration_ms")))
                    entry.messages.append(message)

    def _become(self, status: str, entry: Entry) -> None:
        self.status = status
        self.has_failed |= status == "failed"
        entry.events.append((status, None))


def _is_agent(shape: Json) -> bool:
    return bool(shape.get("kind") == "agent")


def moment(seconds: float) -> datetime:
    try:
        return datetime.fromtimestamp(seconds, UTC)
    except (ValueError, TypeError, OverflowError, OSError):  # no checksum covers a record's time
        return datetime.fromtimestamp(0, UTC)


def usage_from(stored: str) -> dict[str, Any]:
    try:
        return dict(json.loads(stored))
    except (ValueError, TypeError):  # one damaged row must not stop the rest
        return {"cost_usd": None}


def spent_in(usage: dict[str, Any]) -> tuple[int, int, float | None]:
    """The input tokens, the output tokens and the cost."""
    return amount(usage.get("input_tokens", 0)), amount(usage.get("output_tokens", 0)), cost(usage.get("cost_usd", 0.0))


def amount(number: object) -> int:
    """A count that history will take. Users report their own spending, and an odd figure must not lose the run."""
    return int(number) if isinstance(number, int | float) and 0 <= number < 2**63 else 0


def cost(usd: object) -> float | None:
    return usd if isinstance(usd, int | float) and 0 <= usd < math.inf else None


def _state_in(snapshot: Json) -> Any:
    restore(progress := Progress(_CODEC), snapshot)
    return merged_values(progress, None)


def _message(fields: dict[str, Any], *, paid_here: bool = False) -> Message:
    """An agent's message in history's form, which has no place for pictures or a provider's raw blocks."""
    kept = {name: fields[name] for name in _SAME_FIELDS if name in fields}
    kept["tool_calls"] = [
        {name: call[name] for name in _OF_A_CALL if name in call} for call in kept.get("tool_calls", ())
    ]
    if paid_here and (used := fields.get("usage")) and isinstance(used, dict):
        tokens = {name: amount(used.get(name, 0)) for name in ("input", "output", "cached_input")}
        kept["usage"] = tokens | {"cost_usd": cost(used.get("cost_usd"))}
    return from_agent_fields(_storable(kept))


def _storable(value: Any) -> Any:
    """The value with no lone surrogate in it. Nearly none has any, and encoding is the quick way to find that out."""
    try:
        msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError):
        if isinstance(value, dict):
            return {name: _storable(item) for name, item in value.items()}
        if isinstance(value, list):
            return [_storable(item) for item in value]
        return storable(value, "text") if isinstance(value, str) else value
    return value


def _partial(fields: dict[str, Any]) -> Message:
    """A reply that never joined the conversation."""
    return _message(fields, paid_here=True).model_copy(update={"extra": {"interrupted": True}})


def _call(result: Message, duration_ms: int | None) -> Call:
    name, duration = result.tool_name or "unknown", None if duration_ms is None else amount(duration_ms)
    return Call(name, result.content, result.tool_args, result.tool_call_id, result.tool_is_error, duration)


def _late_calls(message: Message, internal: Any) -> list[Call]:
    """The call that an agent went on without, if this is the message that tells it the result."""
    match internal:
        case {"result_of": str(id), "tool": str(name), "arguments": arguments, "is_error": failed}:
            return [Call(_storable(name), message.content, _storable(arguments), id, bool(failed))]
    return []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(to_plain_json(value), ensure_ascii=False)
