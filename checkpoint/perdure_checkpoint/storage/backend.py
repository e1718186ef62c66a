"""What the engine needs from a database. Records are opaque bytes here: the graph layer gives them meaning."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

from ..errors import Fenced, NotFound, PerdureError, ThreadBusy
from .store import StoreBackend

T = TypeVar("T")

Status: TypeAlias = Literal["pending", "running", "waiting", "completed", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("pending", "running", "waiting")
# Why a failed run keeps its thread: a step in doubt keeps out every run, and effects keep queued runs waiting.
Holds: TypeAlias = Literal["unknown_outcome", "effects"]

# Appended by whoever cancels a run, in place of the owner that it fences out.
CANCELLED = b'{"k":"status","status":"cancelled"}'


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
    address: str | None = None  # of the parent's call that waits for it; for a run with a key, a digest of its input
    owner: str | None = None
    head: int = 0
    digest: bytes = b""
    usage: str = "{}"
    wake_at: float | None = None
    error: str | None = None
    checksum: bytes = b""  # these two are the backend's to fill in, from `_seals`
    usage_checksum: bytes = b""
    holds: Holds | None = None
    restored: int = 0  # 1 in a backup's copy of a root run that could still go on in the original
    stamp: str | None = None  # of the object that it was started with, unless that was one of the Runtime's graphs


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

    def has_expired(self, now: float) -> bool:
        return isinstance(self.expires_at, int | float) and self.expires_at <= now


class Record(NamedTuple):
    """`seq` is the position in its thread. `offset` orders the records of all threads, and is never reused."""

    offset: int
    run_id: str
    seq: int
    at: float
    body: bytes
    digest: bytes


class Snapshot(NamedTuple):
    """All that the records up to `seq` add up to. A `base` one stands in for records that were pruned."""

    seq: int
    digest: bytes
    body: bytes
    checksum: bytes
    base: bool = False


class Mail(NamedTuple):
    """Something that an outsider wants in a run's journal. The owner moves it there."""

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
    """One that no call has taken yet."""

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
        return bool(self.records) and not (calls or self.opens or self.signature or self.snapshot or self.release)


class Stored(NamedTuple):
    """A thread's journal up to the end of one run."""

    run: RunRow
    snapshot: Snapshot | None
    records: list[Record]


class Tree(NamedTuple):
    """A run followed by all its descendants, and their open questions, newest first."""

    runs: list[RunRow]
    questions: list[QuestionRow]

    def at(self, now: float) -> "Tree":
        """Without the questions that have expired by then."""
        return self._replace(questions=[question for question in self.questions if not question.has_expired(now)])


class Appended(NamedTuple):
    """`mail` is the run's, if the batch asked for it or released the run. `tree` is as a release left it."""

    mail: Sequence[Mail] = ()
    tree: Tree | None = None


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


class Backend(Protocol):
    """Methods may be called from any thread, and block unless they say otherwise. A fault is a `StorageError`.

    The methods from `enqueue` to `delete` are transitions. Each is called inside `transact`, which many share, so one
    that refuses (with any other `PerdureError`) does so before it writes. Reads in there see its writes.
    """

    store: StoreBackend
    shared: bool  # whether workspaces on several machines may use it
    poll_seconds: float  # how often an idle worker looks for runs

    def transact(self, work: Callable[[], T], *, wait: bool = True) -> T:
        """Call `work`, on this thread and as often as it takes, and commit one call: wholly, once, and to disk.

        Without `wait`, raise `WouldWait` at once if this could be held up by another writer or by a network.
        """

    def extend(self, owner: str, batch: Batch, now: float) -> bool:
        """A shortcut, outside `transact`, for a commit of one batch that `only_extends`. A backend need have none.

        True if it is on disk. Otherwise the batch is given to `append`, which must not write it a second time.
        """

    def close(self) -> None: ...

    def register_owner(self) -> str:
        """A new token, alive until it is unregistered or this process is taken for dead. It does not block."""

    def unregister_owner(self, owner: str) -> None:
        """It does not block, and works after `close` too."""

    def is_alive(self, owner: str | None) -> bool:
        """A token that has died stays dead."""

    def has_lease(self, owner: str) -> bool:
        """Whether a token of this process is sure to be alive at this instant. It does not block."""

    def wait_for_heartbeats(self) -> None:
        """Wait until each other owner of a run has either shown a sign of life or been taken for dead."""

    def listening(self, wake: Callable[[], None]) -> AbstractContextManager[object]:
        """While open, may call `wake` from any thread when a run has become due. It does not block."""

    def enqueue(self, run: RunRow, request: bytes) -> None:
        """Add a pending run, unless one has its id already. `request` becomes its first mail."""

    def claim(self, run_id: str, owner: str, statuses: Collection[Status]) -> Claimed | None:
        """Own a run if it has one of these statuses and its turn has come. `ThreadBusy` if another owner lives.

        A failed run's turn lasts until another run follows it. While it `holds`, no queued run's turn comes. A
        child has no turn once its parent has completed or was cancelled.
        """

    def claim_due(
        self, owner: str, now: float, graphs: Mapping[str, int], skip: Collection[str], limit: int
    ) -> list[Claimed]:
        """Own some of the runs that `due` would return. Those that another worker is claiming are passed over."""

    def append(self, owner: str, batches: Sequence[Batch], now: float) -> list[Appended | PerdureError]:
        """Write batches of different runs, and return for each its outcome or its refusal.

        A batch is `Fenced` unless `owner` has its run, or the parent of the run that it opens. An opening meets
        `ThreadBusy` if the thread has an unfinished run or one with an unknown outcome, and `ThreadMoved` if another
        has come and gone. A child with an unknown outcome does not keep out another child of the same task.
        """

    def post(self, run_id: str, address: str, kind: str, payload: bytes, now: float) -> None:
        """Leave mail that settles a call, withdrawing its question, and wake the run and its ancestors."""

    def answer(self, question_id: str, payload: bytes, by: str | None, now: float) -> bool:
        """Close an open question and post its answer. False if it was not open, or has expired."""

    def signal(self, thread: str, name: str, payload: bytes, now: float) -> str | None:
        """Post a value to the call that has listened longest and return its run's id, or keep it for the next.

        A call only borrows its signal until a batch says that it is `spent`. If the run is cancelled or followed by
        another before that, the signal is returned, unless this is the second failed run to have read it.
        """

    def cancel(self, run_id: str, now: float) -> None:
        """End a run and its unfinished descendants for good, fencing out their owner.

        Each gets the record `CANCELLED`, unless it has not started, or a later run on its thread has been claimed.
        A failed descendant stays failed and loses its hold, as it does when its call is abandoned or its root followed.
        """

    def hold_thread(self, run_id: str) -> None:
        """Make a failed run hold its thread for an unknown outcome, unless another has started since.

        A queued run that has been claimed, and has no record yet, goes back to the queue.
        """

    def confirm_restore(self, run_id: str | None) -> int:
        """Clear `restored` on a run, or on all, and count them."""

    def prune(self, thread: str, base: Snapshot) -> None:
        """Replace a thread's records up to `base.seq` by that snapshot."""

    def delete(self, thread: str, up_to: int) -> int | None:
        """Remove a thread's runs and their descendants' threads, and count the runs. `ThreadBusy` if any is needed.

        If they have a record past the offset `up_to`, remove nothing and return None.
        """

    def deletions(self, after: int) -> list[Deletion]:
        """The notes that `delete` left, one for each run, past this `n` and in order."""

    def used_ids(self, ids: Sequence[str]) -> dict[str, bool]:
        """Those that a run has (True) or that a deleted run had (False), as of one moment."""

    def overwrite_deleted(self) -> bool:
        """Leave no byte of a deleted row in the backend's own files. False if a reader is in the way for now."""

    def note_reader(self, name: str, offset: int) -> None:
        """Say how far one machine's history has copied a `shared` journal."""

    def slowest_reader(self) -> tuple[str, int] | None:
        """Of the histories that are still waited for, the one that is furthest behind."""

    def shrink(self) -> None:
        """Give freed space back. Not inside a transaction."""

    def backup(self, destination: Path) -> None:
        """Copy one committed moment to a new SQLite file, while others keep writing. See `RunRow.restored`."""

    def damage(self) -> list[str]:
        """What the database's own integrity check finds."""

    def run(self, run_id: str) -> RunRow | None: ...

    def runs_by_id(self, ids: Sequence[str]) -> dict[str, RunRow]:
        """Those that exist."""

    def last_started(self, thread: str) -> RunRow | None: ...

    def runs(
        self,
        *,
        statuses: Collection[Status] = (),
        thread: str | None = None,
        graph: str | None = None,
        roots_only: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[RunRow]:
        """Newest first, starting after the run `before`."""

    def tree(self, run_id: str) -> Tree: ...

    def threads(self, after: str, limit: int) -> list[str]:
        """Names in order, starting after this one."""

    def question(self, question_id: str) -> QuestionRow | None: ...

    def questions(self, *, now: float = 0, before: str | None = None, limit: int | None = None) -> list[QuestionRow]:
        """The open ones that have not expired by `now`, newest first, starting after the question `before`."""

    def mail(self, run_id: str) -> list[Mail]: ...

    def listeners(self, run_id: str) -> list[ListenerRow]: ...

    def signals(self, after: int, limit: int) -> list[Signal]:
        """The kept signals of every thread, oldest first, starting after this `n`."""

    def read(self, run_id: str, snapshot_at: int | None = None) -> Stored:
        """The newest snapshot at or before a position (or else the base one) and the records from there on."""

    def snapshots(self, thread: str) -> list[Snapshot]: ...

    def follow(self, after: int, limit: int, run_id: str | None = None) -> list[Record]:
        """Records past an offset, in order: of a run and its descendants, or of every run.

        All that was committed before the call is there, and none with a lower offset than the last can still turn up.
        """

    def due(
        self,
        now: float,
        *,
        graphs: Mapping[str, int] | None = None,
        skip: Collection[str] = (),
        limit: int | None = None,
    ) -> list[RunRow]:
        """Root runs that can go on and have no living owner, longest overdue first.

        `graphs` has the names to look for, each with the highest version to accept. `skip` has ids to leave out.
        """

    def owned(self, owner: str) -> dict[str, bool]:
        """The runs that an owner holds, each with whether it has mail."""
