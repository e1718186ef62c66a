"""A recording, and its file. Every name here is stored, and a field at its default is left out.

Values are as the journal encodes them. Times, crashes, waits and failed tries are left out, so two recordings of the
same work differ only where the work does.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import UNSET, Struct, UnsetType

from perdure_checkpoint.codec import Json, Patch
from perdure_checkpoint.errors import InvalidInput, NewerFormat, NotFound
from perdure_checkpoint.storage import Status
from perdure_graph.redaction import HIDDEN, Secrets, searchable

from .deps import hider

FORMAT = 2
_WIDTH = 120
_LONGEST_MESSAGE, _LONGEST_REPEAT = 4000, 80
_DAY, _MONTH = r"(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day", r"(?:Jan|Feb|Ma[ry]|Apr|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z]*"
# A date or a time of day, which differs from one run to the next though the code is the same.
TIME = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.+Z]+)?|\b\d\d:\d\d:\d\d\b|\b\d\d?[/.]\d\d?[/.]\d{4}\b"
    rf"|\b(?:{_DAY},? )?(?:{_MONTH} \d\d?,?|\d\d? {_MONTH},?) \d{{4}}\b"
)

Steered: TypeAlias = Literal["before it began", "after a crash"]


class _Part(Struct, kw_only=True, omit_defaults=True):
    pass


class Call(_Part, kw_only=True):
    """A `ctx` call or a step. It has no outcome if the run stopped while the call was under way."""

    call: str
    arguments: Json = None  # for people, if the journal has them; only `fingerprint` is compared
    prompt: str | None = None
    returned: Json | UnsetType = UNSET
    raised: Json = None
    changes: Json = None  # what a step changed in its node's objects, as in `CallState`
    expired: bool = False
    child: str | None = None  # the id of the run that it started
    undone: int = 0  # its place among the undos of its tree
    withdrawn: int | None = None  # the node cancelled it: by its nth asyncio timeout, or with 0 in another way
    optional: bool = False  # an earlier try made it, and the last one may not have
    fingerprint: str
    order: list[int] | None = None  # when it began and ended, in a task that makes calls at the same time
    origin: dict[str, Json] = {}  # whose call it is, as in `CallState`

    @property
    def has_outcome(self) -> bool:
        return self.returned is not UNSET or bool(self.raised or self.expired)


class ModelCall(_Part, kw_only=True):
    """The fields before `reply` say how its request differs from the run's last turn, or from its last summary."""

    summary: bool = False
    instructions: str | None = None
    tools: list[Json] | None = None
    schema: Json | UnsetType = UNSET
    dropped: int = 0  # how many messages are no longer sent
    messages: list[str] | None = None  # those that are new, but for replies; None if the request was not stored
    reply: Json = None
    raised: str | None = None


class Failure(_Part, kw_only=True):
    error: str
    types: list[str]
    imposed: bool = False  # not by the node's code, but by a limit, a timeout, `deps_for` or a step with no outcome


class Task(_Part, kw_only=True):
    """The last try of a task, which has the calls of the earlier ones that it relies on."""

    node: str
    ending: Literal["done", "failed", "unfinished"] = "done"
    failure: Failure | None = None
    sent: str | None = None  # a fingerprint of its argument, if several tasks were sent to the node at once
    steered: Steered | None = None  # it gave way to a new message
    detached: int | None = None  # its run went on while it waited, and so many other tasks ended before it did
    refusal: str | None = None  # of a tool call, for a reason that lay outside its task
    retries: int = 0
    edits: int = 0  # how many of the run's edits came before it ended
    patches: dict[str, bool] = {}
    calls: list[Call] = []
    model: list[ModelCall] = []
    spent: list[Json] = []  # by its steps, and by the model calls of its earlier tries
    durations: list[int] = []  # in milliseconds, of the tool results that it added to the conversation


class Run(_Part, kw_only=True):
    graph: str
    version: int = 1
    is_agent: bool = False
    id: str
    thread: str | None = None
    labels: dict[str, str] = {}
    context: Json = None
    scheduled_at: float | None = None
    status: Status
    failure: Failure | None = None
    was_undone: bool = False
    also_undone: list[tuple[int, str]] = []  # the place and name of each undone step that no task here has
    most_tasks: int | None = None
    state: dict[str, Json] | None = None  # what its thread's earlier runs left, unless they are in the recording
    input: dict[str, Json] = {}  # the fields that its input set
    changes: Patch = {}  # and those that it changed in another way
    checkpoint: Json = None  # what a fork has in place of those three
    edits: list[Patch] = []  # the updates that were given to `resume`
    tasks: list[Task] = []

    @property
    def input_patch(self) -> Patch:
        return {name: ["set", value] for name, value in self.input.items()} | self.changes


class Recording(_Part, kw_only=True):
    perdure_recording: int
    has_hidden_secrets: bool = False
    runs: list[Run]  # the recorded run, and then its descendants
    joined: dict[str, Json] = {}  # by id, copies of the other runs that they waited for


class _Header(Struct):
    perdure_recording: int


def read_file(path: Path) -> Recording:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NotFound(f"The recording {path} cannot be read: {error.strerror}. `perdure record` makes one.") from error
    try:
        if (version := msgspec.json.decode(data, type=_Header).perdure_recording) > FORMAT:
            raise NewerFormat(
                f"The recording {path} has format version {version}, and this Perdure reads up to version {FORMAT}. "
                "Upgrade Perdure to replay it."
            )
        if not (recording := msgspec.json.decode(data, type=Recording)).runs:
            raise msgspec.ValidationError("it has no run")
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidInput(f"{path} is not a recording: {error}. Restore the file, or record the run again.") from error
    return recording


def write_file(path: Path, recording: Recording, secrets: Secrets) -> None:
    if hide := hider(secrets, list(searchable(msgspec.to_builtins(recording)))):
        recording = _with_texts(recording, hide)
        recording.has_hidden_secrets = True
    for call in (call for run in recording.runs for task in run.tasks for call in task.model):
        # Only now, or half of a secret could stay.
        call.messages = call.messages and [clipped(message) for message in call.messages]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(f"{_laid_out(msgspec.to_builtins(recording), '')}\n".encode())
    except OSError as error:
        raise InvalidInput(
            f"The recording cannot be written to {path}: {error.strerror}. Give another path."
        ) from error


def class_names(recording: Recording) -> set[str]:
    return set(re.findall(r'"@":"([\w.]+)"', msgspec.json.encode(recording).decode()))


def clipped(message: str) -> str:
    """A line of `ModelCall.messages`. Results, and what is to be summarized, are in the recording already."""
    longest = _LONGEST_REPEAT if message.startswith(("result of ", "to summarize")) else _LONGEST_MESSAGE
    if len(message) <= longest:
        return message
    return message[:longest] + (HIDDEN if HIDDEN in message else f"... [{short_digest(TIME.sub('', message))}]")


def short_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()


def _laid_out(data: Json, indent: str) -> str:
    """JSON in which a list or object has one line if it fits, and otherwise a line for each item."""
    line = json.dumps(data, ensure_ascii=False)
    if not isinstance(data, dict | list) or not data or len(indent) + len(line) <= _WIDTH:
        return line
    inner = f"{indent}  "
    if isinstance(data, dict):
        items = [f"{json.dumps(key, ensure_ascii=False)}: {_laid_out(item, inner)}" for key, item in data.items()]
    else:
        items = [_laid_out(item, inner) for item in data]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{line[-1]}"


def _with_texts(part: Any, change: Callable[[str], str]) -> Any:
    """A copy in which each text of the run's data, and each value of bytes, has been changed."""
    if isinstance(part, Struct):
        kept = ("call", "node", "graph", "id", "child", "fingerprint", "origin", "status", "ending", "types", "sent")
        fields = [name for name in part.__struct_fields__ if name not in kept]
        return msgspec.structs.replace(part, **{name: _with_texts(getattr(part, name), change) for name in fields})
    if isinstance(part, list | tuple):
        return [_with_texts(item, change) for item in part]
    if not isinstance(part, dict):
        return change(part) if isinstance(part, str) else part
    if part.get("$") == "bytes":
        return part | {
            "v": base64.b64encode(change(base64.b64decode(part["v"]).decode("latin-1")).encode("latin-1")).decode()
        }
    return {change(key): item if key in ("$", "@") else _with_texts(item, change) for key, item in part.items()}
