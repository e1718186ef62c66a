"""Every kind of record in a journal, and the other payloads that become one.

All the names here are stored: a class's name in lower case is the record's `k`, and its fields are the other keys. A
field at its default is left out. docs/formats.md says how to change them.
"""

from typing import Any, Literal, TypeAlias, TypedDict, TypeVar

import msgspec
from msgspec import UNSET, Struct, UnsetType, field

from perdure_checkpoint.codec import Json, Patch, from_payload
from perdure_checkpoint.errors import NewerFormat
from perdure_checkpoint.storage import Status as RunStatus

FORMAT = 2  # the latest that this code reads. A payload says so only if format 1 would misread it.


class _Record(Struct, tag_field="k", tag=str.lower, kw_only=True, omit_defaults=True, gc=False):
    format: int = 1


# The course of a run.


class Run(_Record):
    """An input. `carry` and `drop` bring the last run's state up to the present code, and `patch` is the input."""

    limits: dict[str, Any]
    patch: Patch
    shape: Json = None  # of the graph, if that has changed
    carry: Patch | None = None
    drop: list[str] | None = None
    context: Json = None
    scheduled_at: float | None = None


class Start(_Record):
    """A node is activated, either by the arrivals from `sources` or straight `after` a lone activation."""

    id: int
    node: str
    tasks: int
    sources: list[int] = field(default_factory=list, name="from")
    patch: Patch | None = None  # what custom reducers made of the join
    after: int | None = None
    arg: Json | UnsetType = UNSET  # of a `Send`


class Done(_Record):
    """A task has finished with this update."""

    task: int
    node: str
    patch: Patch
    deltas: dict[str, Json] = {}  # what a branch gave to custom reducers, and what the state's own rules set
    goto: Json = None
    anew: bool = False  # it called `continue_as_new`, so nothing before it can be undone
    steering: Json = None  # the update of a detached task, which goes to its run as a steering message


class Route(_Record):
    """An activation ends in the arrivals `[node, whether by an edge, each Send's argument]`."""

    id: int
    to: list[Json]
    patch: Patch | None = None


class Fail(_Record):
    """A task or a router has raised. With `until`, the task is tried again then. Otherwise the run has failed."""

    error: str
    task: int = 0
    node: str | None = None
    fatal: list[str] = []  # the keys of the calls that caused it
    until: float | None = None
    types: list[str] = []  # the exception's class and its bases
    traceback: str | None = None
    arguments: dict[str, Json] = {}  # of the task's steps, by key, as they are shown to a person


class Suspend(_Record):
    """A task waits for mail, or until a time."""

    task: int
    node: str
    until: float | None


class Due(_Record):
    """The time that a task waited for has come, or steering has ended its wait or its `Hold`."""

    task: int


class Crashed(_Record):
    """The run's owner died. `below` has how many records each task's child runs had by then."""

    below: dict[str, int]
    paused: list[int] = []  # the tasks that were waiting to be retried, and so cannot have caused it


class Alone(_Record):
    """Whether the other runs of the process are being kept still, to see if this one kills it."""

    alone: bool


class Status(_Record):
    """The run's status changes. On completion, the arrivals at END from `sources` merge into the final state."""

    status: RunStatus
    after: RunStatus | None = None
    sources: list[int] = field(default_factory=list, name="from")
    patch: Patch | None = None


class Resume(_Record):
    """Clears a failure."""

    limits: dict[str, Any]
    edited: bool = False  # it came with an update


class Reset(_Record):
    """Replaces all progress by a snapshot: a fork of a checkpoint, an upgrade, or an update given to `resume`."""

    to: Json
    fork: str | None = None
    edited: bool = False


class Notes(_Record):
    """What an observer keeps with the run, by name. None removes a note."""

    notes: dict[str, Json]


class Recount(_Record):
    """A workflow of this tree has continued as new, so `Limits.steps` leaves out this many."""

    steps: int


class Patched(_Record):
    """What `ctx.patched` returns to a task."""

    task: int
    name: str
    value: bool


# Steering: a message for a run that is under way.


class Detach(_Record):
    """A waiting task leaves its activation, so that the run can go on. The new task `stand_in` takes its place."""

    task: int
    node: str
    stand_in: int


class Hold(_Record):
    """A task that has its answer is about to wait again, until the model has had its turn."""

    task: int


class Reopen(_Record):
    """What had arrived at the end goes to this node instead."""

    node: str


# Taking effects back. An effect is known by its step's idempotency key.


class Undoing(_Record):
    """Forward work is over for good. When all has been undone, the run ends with this status."""

    ending: Literal["failed", "cancelled"]


class Undo(_Record):
    """The task `id` starts to undo the task `of`, or the whole run."""

    id: int
    of: int
    caller: str = ""  # the key of the `ctx.undo` that waits for it
    afresh: bool = False  # that task has failed, so its next try starts with no records


class Settled(_Record):
    """An effect that was in doubt has this result. With none, it did not happen."""

    effect: str
    value: Json | UnsetType = UNSET


class Undone(_Record):
    """An effect was taken back. With no `step`, a person said that its undo failed."""

    effect: str
    order: int
    step: str | None


class UndoEnded(_Record):
    task: int


class Afresh(_Record):
    """A task that undid its steps and then failed drops its calls."""

    task: int


# The `ctx` calls of a task.


class Origin(TypedDict, total=False):
    """What a call's first record says about whose call it is. Each key is a field of `OfCall`."""

    format: int
    lane: str
    place: str
    job: str
    beside: bool
    function: str
    captured: Json
    arguments: str
    identity: str
    cleanup: bool
    subject: str
    order: int


class OfCall(_Record, kw_only=True):
    """A record of the call `key` of a task. Any of them may state the facts below, which `CallState` explains."""

    task: int = 0
    key: str = ""
    lane: str | None = None
    place: str | None = None
    job: str | None = None
    beside: bool | None = None
    function: str | None = None
    captured: Json = None
    arguments: str | None = None
    identity: str | None = None
    keyed: bool | None = None
    cleanup: bool | None = None
    subject: str | None = None
    asked: int | None = None
    undo: Json = None
    order: int | None = None
    untaken: bool | None = None
    unstored: str | None = None
    doubt_below: bool | None = None
    changes: Json = None


class Call(OfCall):
    """A step that is not idempotent is about to start. With `keyed`, a try of an idempotent one left no outcome."""


class Begin(OfCall):
    """An idempotent step has read its idempotency key, or is about to."""


class Note(OfCall):
    """The id that a service gave a step. For a child, that its run exists."""

    operation: str


class Result(OfCall):
    """What the call returns."""

    value: Json
    write: bool = False  # it is a write to the store


class Error(OfCall):
    """What the call raises. With `until`, it is tried again then."""

    error: Json
    until: float | None = None


class Late(OfCall):
    """The outcome of a step that outlived its try. With no `value` and no `error`, only that its threads have ended."""

    try_number: int = field(name="try")
    of: str | None = None  # the call's `identity` during that try
    value: Json | UnsetType = UNSET
    error: Json = None


class Linger(OfCall):
    """A step's thread outlived its try, and runs for as long as the token `owner` lives. With no key, a node's."""

    owner: str


class Ask(OfCall):
    """A question is opened. `number` counts the questions of this call."""

    id: str
    number: int
    question: Json


class Answer(OfCall):
    id: str  # of the question
    value: Json
    at: float | None = None


class Expired(OfCall):
    """A question got no answer in time."""


class Wait(OfCall):
    """A sleep or a wait for a signal begins."""

    until: float | None
    signal: str | None = None


class Signal(OfCall):
    value: Json  # see `SentSignal`


class Rejected(OfCall):
    """The signal had the wrong type, and the wait goes on."""

    why: str


class Child(OfCall):
    """A child run is started."""

    run: str


class Join(OfCall):
    """The call listens for the background run that is its `subject`."""

    until_steered: bool = False  # a steering message ends the wait


class Wake(OfCall):
    """A child run can go on, or has ended."""

    value: None


class Ended(OfCall):
    """A deadline passed, or a child failed, at this place in the order of outcomes."""


class Withdraw(OfCall):
    """The node cancelled the call."""

    timeout: int = 0  # which of the asyncio timeouts around the call did it, counting from the outermost
    signal: str | None = None  # that it has stopped listening for


class Revive(OfCall):
    """The node wants a withdrawn call after all."""


class TakeOver(OfCall):
    """The call is a retry of the call `of`, and goes on with that one's effect or child."""

    of: str
    open: bool = False  # the effect is in doubt
    failed_run: Json = None  # a copy of the child, as the earlier call saw it fail


class Doubt(OfCall):
    """A clean-up may have undone the call, so a person is to be asked this question."""

    question: Json


class Redo(OfCall):
    """The call is to be made anew."""


class Forget(OfCall):
    """The next try makes this call again, as if it had no record."""


class Aside(OfCall):
    """A later try need not replay this call."""


class Missed(OfCall):
    """The run failed because the code no longer made this call."""


class UndoRequest(OfCall):
    """Mail from `cancel(undo=True)`. It belongs to no task, and becomes `Undoing`."""


class Bell(OfCall):
    """Whether a steering message may be waiting. It belongs to no task, and has what the message was sent with."""

    rings: bool = True
    limits: dict[str, Any] = {}  # each replaces the run's, if it is lower
    resumes: bool = False  # it clears the run's failure


class Emit(OfCall):
    """A custom event."""

    node: str
    value: Json


class Spend(OfCall):
    """Tokens and cost. It has a key if a replay must not count it again."""

    model: Any
    usage: dict[str, Any]
    agent: str | None = None
    call: Json = None  # what an agent keeps of the model call that this paid for
    request: Patch | None = None  # from the thread's last request to that call's


CallRecord: TypeAlias = (
    (Call | Begin | Note | Result | Error | Late | Linger | Ask | Answer | Expired | Wait | Signal | Rejected)
    | (Child | Wake | Ended | Withdraw | Revive | Doubt | Redo | Forget | Aside | Missed | Emit | Spend)
    | (UndoRequest | Join | Bell | TakeOver)
)  # fmt: skip
Record: TypeAlias = (
    (Run | Start | Done | Route | Fail | Suspend | Due | Crashed | Alone | Status | Resume | Reset | Notes | CallRecord)
    | (Recount | Patched | Undoing | Undo | Settled | Undone | UndoEnded | Afresh | Detach | Hold | Reopen)
)  # fmt: skip


# Payloads that are not yet records.


class Request(Struct, omit_defaults=True):
    """What a queued run was submitted with."""

    input: Json
    limits: dict[str, Any]
    notes: dict[str, Json] = {}
    opening: Run | None = None  # its first record, if its thread is new
    context: Json = None
    scheduled_at: float | None = None
    format: int = 1


class SentSignal(Struct, tag_field="$", tag="signal"):
    """A signal's value, with when it was sent and where it goes back to if its wait is withdrawn."""

    value: Json = field(name="v")
    id: str | None = None
    thread: str | None = None
    name: str | None = None
    at: float | None = None

    @staticmethod
    def of(stored: Json) -> "SentSignal":
        """Format 1 stored the value alone."""
        is_wrapped = isinstance(stored, dict) and stored.get("$") == "signal"
        return msgspec.convert(stored, SentSignal) if is_wrapped else SentSignal(stored)


class _Header(Struct):
    k: str = ""
    format: int = 1


R = TypeVar("R", bound=_Record | Request)

_BY_TAG: dict[object, type[Record]] = {kind.__struct_config__.tag: kind for kind in Record.__args__}


def decode(payload: bytes, thread: str) -> Record:
    """Raises `NewerFormat` for a record of a later Perdure, and `ValueError` for anything else that is no record."""
    record: Record = decode_as(Record, payload, thread)  # type: ignore[arg-type]
    return record


def decode_as(kind: type[R], payload: bytes, thread: str) -> R:
    try:
        record: R = from_payload(payload, kind)
    except msgspec.ValidationError:
        require_format(from_payload(payload, _Header).format, thread)
        raise
    require_format(record.format, thread)
    return record


def kind_of_record(payload: bytes) -> type[Record] | None:
    """A record's class, found without building its values. None if this code cannot read it."""
    try:
        header = from_payload(payload, _Header)
    except ValueError:
        return None
    return _BY_TAG.get(header.k) if header.format <= FORMAT else None


def require_format(version: int, thread: str) -> None:
    """A database's version is checked only as it opens, and a later Perdure may write to it after that."""
    if version > FORMAT:
        raise NewerFormat(
            f"Thread {thread!r} has format version {version}, and this Perdure reads up to version "
            f"{FORMAT}. Upgrade Perdure to go on with it."
        )
