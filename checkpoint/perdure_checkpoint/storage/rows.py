"""The rows that a backend stores, and what its methods take and return. Records are opaque bytes at this layer."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ..errors import Fenced, NotFound, ThreadBusy

Status: TypeAlias = Literal["pending", "running", "waiting", "completed", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("pending", "running", "waiting")
# Why a failed run keeps its thread: a step in doubt keeps out every run, and effects keep queued runs waiting.
Holds: TypeAlias = Literal["unknown_outcome", "effects"]

# Appended by whoever cancels a run, in place of the owner that it fences out.
CANCELLED = b'{"k":"status","status":"cancelled"}'
# What a call that joins a background run listens for, with that run's id as the thread. No signal has this name.
JOINED = ""


def checksum(previous: bytes, body: bytes) -> bytes:
    """Each record's checksum covers the one before it, so a lost or moved record shows as plainly as an altered one."""
    return hashlib.blake2b(previous + body, digest_size=8).digest()


class RunRow(NamedTuple):
    """A run as the index of runs has it. `head` and `digest` are of its last record; `head` is 0 until it starts."""

    id: str
    thread: str
    graph: str
    signature: str  # the graph's version, a hyphen, and a digest of its shape
    root_id: str
    created_at: float
    updated_at: float
    status: Status
    parent_id: str | None = None
    address: str | None = None  # of the call that started it; for a run with a key, a digest of its input
    owner: str | None = None
    head: int = 0
    digest: bytes = b""
    usage: str = "{}"
    wake_at: float | None = None  # for a queued run, the time before which it does not start
    error: str | None = None
    checksum: bytes = b""  # these two are the backend's to fill in, by `with_checksums`
    usage_checksum: bytes = b""
    holds: Holds | None = None
    restored: int = 0  # 1 in a backup's copy of a root run that could still go on in the original
    stamp: str | None = None  # of the object that it was started with, unless that was one of the Runtime's graphs
    labels: str | None = None  # its thread's
    priority: int = 0
    starter_id: str | None = None  # the run that started it in the background. It is a root all the same.
    below: str | None = None  # a sealed `Sum` of the completed descendants that a brief tree leaves out

    def is_delayed(self, now: float) -> bool:
        """Whether it is queued, and its time has yet to come."""
        return self.status == "pending" and (self.wake_at or 0) > now


class QuestionRow(NamedTuple):
    """A question, with its answer once it has one. `address` is of the call that asked."""

    id: str
    run_id: str
    address: str
    body: bytes
    created_at: float
    status: Literal["open", "answered", "withdrawn"] = "open"
    answer: bytes | None = None
    answered_by: str | None = None
    checksum: bytes = b""
    expires_at: float | None = None  # from then on it is in no list of open questions, and takes no answer
    terms: str | None = None  # what it is found by, as the keys of a JSON object. They are not read back.

    def has_expired(self, now: float) -> bool:
        return isinstance(self.expires_at, int | float) and self.expires_at <= now


class RecordRow(NamedTuple):
    """`seq` is the position in its thread. `offset` orders the records of all threads, and is never reused."""

    offset: int
    run_id: str
    seq: int
    at: float
    body: bytes
    digest: bytes


class Snapshot(NamedTuple):
    """The state after the records up to `seq`. A `base` snapshot replaces records that were pruned."""

    seq: int
    digest: bytes
    body: bytes
    checksum: bytes
    base: bool = False


class Mail(NamedTuple):
    """An answer, signal or result for a run. Only the run's owner writes its journal, so it moves the mail there."""

    id: int
    address: str
    kind: str
    payload: bytes
    checksum: bytes


class Listener(NamedTuple):
    """A call that waits for a signal sent to any of `threads` before `until`."""

    address: str
    threads: Sequence[str]
    name: str
    until: float | None


class ListenerRow(NamedTuple):
    """A listener as it is stored: once for each of its threads."""

    run_id: str
    address: str
    thread: str
    name: str
    checksum: bytes


class Signal(NamedTuple):
    """A signal that no call has taken yet."""

    n: int
    thread: str
    name: str
    payload: bytes
    checksum: bytes


class Deletion(NamedTuple):
    """A deleted run, without its thread's name or anything that it held. `n` counts from 1, in order of commit.

    A thread that had only signals leaves one with an empty `run_id`, since it too has bytes to overwrite.
    """

    n: int
    run_id: str
    parent_id: str | None
    graph: str
    created_at: float
    head: int
    usage: str


class Returned(NamedTuple):
    """A signal that was given to a call which no longer wants it. It goes to the next, ahead of those that are kept."""

    thread: str
    name: str
    payload: bytes
    address: str | None = None  # of that call. A signal that is still lent to it keeps its place in the order sent


class Release(NamedTuple):
    """How an owner leaves a run. With the status `running`, anyone may go on with it at once."""

    status: Status
    wake_at: float | None = None
    error: str | None = None
    holds: Holds | None = None


class Opening(NamedTuple):
    """A run to add, as long as `follows` is still the last to have started on its thread."""

    run: RunRow
    follows: RunRow | None


@dataclass(slots=True)
class Batch:
    """One run's share of a commit: records, and what must change together with them."""

    run_id: str
    after: int
    records: list[tuple[bytes, bytes]] = field(default_factory=list)  # body and digest
    usage: str = "{}"
    opens: Opening | None = None
    # With a queued run's first records, the failed run before it. That can be resumed until they are stored.
    supersedes: RunRow | None = None
    signature: str | None = None
    snapshot: Snapshot | None = None
    asked: list[QuestionRow] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)
    abandoned: list[str] = field(default_factory=list)  # addresses whose questions, listeners and children can go
    delivered: list[int] = field(default_factory=list)
    wants_mail: bool = False
    release: Release | None = None
    returned: list[Returned] = field(default_factory=list)  # before the listeners are added
    spent: list[str] = field(default_factory=list)  # addresses whose signals the run has acted on, or has returned

    @property
    def only_extends(self) -> bool:
        """Whether it adds records to a run, with their usage, and does nothing else."""
        signals = self.listeners or self.returned or self.spent
        calls = signals or self.asked or self.abandoned or self.delivered or self.wants_mail
        begins = self.opens or self.supersedes
        return bool(self.records) and not (calls or begins or self.signature or self.snapshot or self.release)


class Stored(NamedTuple):
    """A thread's journal up to the end of one run."""

    run: RunRow
    snapshot: Snapshot | None
    records: list[RecordRow]


class Tree(NamedTuple):
    """A run followed by the descendants that execute within it, and the open questions that it waits on, newest first.

    `background` has the runs that any of them started in the background, with all of their descendants.
    """

    runs: list[RunRow]
    questions: list[QuestionRow]
    background: Sequence[RunRow] = ()

    @property
    def everyone(self) -> list[RunRow]:
        """Each run comes after the one that started it."""
        return [*self.runs, *self.background]

    def at(self, now: float) -> "Tree":
        """The tree without the questions that have expired by `now`."""
        return self._replace(questions=[question for question in self.questions if not question.has_expired(now)])


class BriefTree(Tree):
    """A tree without the completed runs that have been added to the `below` of a run in it."""

    __slots__ = ()


class Appended(NamedTuple):
    """`mail` is the run's, if the batch asked for it or released the run. `tree` is brief, as a release left it."""

    mail: Sequence[Mail] = ()
    tree: Tree | None = None


class Steered(NamedTuple):
    """The run that a message went to. `offset` is above those of its records so far, and below those to come."""

    run_id: str
    offset: int = 0
    request: str | None = None  # if the message's key was used before, the `address` that it came with then


class Claimed(NamedTuple):
    """A run as it was just before it got its new owner, and its mail."""

    run: RunRow
    mail: list[Mail]


def fenced(run_id: str) -> Fenced:
    return Fenced(f"Run {run_id} was cancelled or taken over, so this process has stopped executing it.")


def no_such_run(run_id: str) -> NotFound:
    return NotFound(f"There is no run {run_id!r} in this workspace. `perdure runs` lists them.")


def busy(run: RunRow, *, for_child: bool = False) -> ThreadBusy:
    what = f"already has the {run.status} run {run.id}. Answer, resume or cancel that run"
    if run.status == "failed":
        what = f"is held by the failed run {run.id}, which has a step that may have taken effect. Resume or cancel it"
    otherwise = "give the child another thread" if for_child else 'pass on_busy="queue" or "replace"'
    return ThreadBusy(f"Thread {run.thread!r} {what}, or {otherwise}.")
