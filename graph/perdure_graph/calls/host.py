"""The interface through which a node's calls use their run. The engine implements it.

Calls change the database only by writing records. What must change with a record, such as the row of a question that
it opens, is the engine's business.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

from perdure_checkpoint.codec import Codec, Json
from perdure_checkpoint.storage import Mail, RunRow, StoreWriter
from perdure_checkpoint.system import Job, Threads

from ..definition import Graph, Plan, Undo
from ..progress import Effect, Progress, Task, records
from ..redaction import Secrets
from ..runs import Budget, Result, Run
from ..state import Values

if TYPE_CHECKING:
    from .attempt import Attempt

T = TypeVar("T")

Observation: TypeAlias = AbstractContextManager[Callable[[Any], None]]  # gives a function to report the outcome to
UNOBSERVED: Observation = nullcontext(lambda outcome: None)
# Called with an abandoned thread's outcome. If it stores that, it returns a future for the write.
LateReport: TypeAlias = Callable[[asyncio.Future[Any]], asyncio.Future[None] | None]


class Process(Protocol):
    """What all the runs of one Runtime share."""

    loop: asyncio.AbstractEventLoop
    threads: Threads
    catalog: Any  # which decodes a stored context
    clock: Callable[[], float]
    key_readers: set[str]  # the names of idempotent steps that have read their keys on the event loop
    make_context: "Callable[[Attempt, bool], Any]"  # gives a node's `ctx`, which with True is the blocking one
    make_step: Callable[..., Any]  # the class `Step`, or the subclass that replays a recording
    wrap_step: Callable[[Any, Any, bool], Any] | None  # set by the crash matrix, for each step that is about to start

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run something in the background, until the Runtime closes."""

    def seconds_until(self, when: float) -> float:
        """How long to sleep before reading the clock again."""

    def abandon(self, threads: Sequence[Job[Any]], report: LateReport | None = None) -> str:
        """Give up on threads that cannot be stopped. Returns a token that is alive until they have ended."""

    def is_alive(self, token: str) -> Awaitable[bool]: ...


class Mailbox(Protocol):
    """How records reach a run from outside its journal."""

    def check(self) -> None:
        """Have the next commit bring back the run's mail."""

    def close(self, address: str) -> None:
        """With the next commit, withdraw a call's question, or stop its listening for a signal."""

    def consume_signals(self, addresses: Iterable[str]) -> None:
        """With the next commit, the signals that these calls have read can no longer go back to the thread."""

    async def has_signal(self, names: Sequence[str]) -> bool:
        """Whether one of these is kept for it. This commits nothing, and a replay may get another answer."""

    def post(self, address: str, record: records.CallRecord, writer: StoreWriter | None = None) -> Mail:
        """Store a record as mail, in `writer`'s transaction or one of its own. It blocks, and `take_posted` follows."""

    def take_posted(self, mail: Mail) -> None: ...

    def post_late(self, address: str, outcome: records.Late) -> asyncio.Future[None]:
        """Store a step's outcome for a run that this process may no longer own."""


class Children(Protocol):
    """A run's child runs."""

    async def drive(
        self, address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None, *, resume: bool
    ) -> Result:
        """Start a child or find it, and take it as far as it will go."""

    async def start(self, address: str, run_id: str, graph: Graph[Any], given: Any, thread: str | None) -> None:
        """Queue a background child unless it exists, and set it going."""

    async def keep_going(self, run_id: str, graph: Graph[Any]) -> None:
        """Give this process the code of a background child, and go on with that child if nobody is."""

    def watch(self, run_id: str, until: float | None, *, resume: bool) -> asyncio.Task[Result]:
        """Gives a background child once it has ended or stands still, or at a deadline. Cancelling this spares it."""

    async def is_of_family(self, run_id: str) -> bool:
        """Whether that run and this one descend from the same run, and so spend from the same limits."""

    async def ended(self, run_id: str) -> Run[Any]:
        """A background child, with the state that the present code would have left."""

    async def row(self, run_id: str) -> RunRow | None: ...

    async def was_undone(self, run_id: str) -> bool: ...

    async def had_no_effect(self, run_id: str) -> bool:
        """Whether a child and its descendants are known to have begun nothing that must not be repeated."""

    def inputs_after_upgrade(self, plan: Plan, run_ids: dict[str, str]) -> asyncio.Future[dict[str, Values]]:
        """The first state of each of these children that other code started, as `plan` would have it."""

    async def is_last_of_thread(self, row: RunRow) -> bool:
        """Whether no later run has begun there, so that this one can be resumed."""

    async def copy(self, row: RunRow) -> Json:
        """A child that has ended, as `from_copy` takes it."""

    def from_copy(self, graph: Graph[Any], copy: Json) -> Run[Any]:
        """A completed child, from the copy that a fork keeps of it."""


class Undoing(Protocol):
    """The tasks that take a run's effects back."""

    def remember(self, identity: str, undo: Undo) -> None:
        """Keep a step's undo at hand."""

    def start(self, scope: int, key: str = "", *, afresh: bool = False) -> int:
        """Start a task that undoes this one, and return its id. The call `key` gets its result when that ends."""

    async def until_idle(self, task_id: int) -> None:
        """Wait until such a task has ended, or waits for something else."""

    async def survey(self, task: Task) -> list[Effect]:
        """What the task has yet to undo, newest first, once none of it is under way."""

    def has_gone_on(self, task: Task) -> bool:
        """Whether the node that the task undoes has recorded anything since the last survey."""

    async def stop_background(self, task: Task, seen: Collection[str]) -> dict[str, bool]:
        """Ask the unfinished background runs in its scope, less those `seen`, to undo. Says whether each goes on."""

    def find(self, effect: Effect) -> tuple[Undo | None, Codec]:
        """Its undo, and the codec of its run."""

    async def undone_by_source(self) -> tuple[str, str] | None:
        """If this run or an ancestor is a fork that builds on a step since undone, that step's run and name."""

    def finish(self, task: Task) -> None: ...


class Host(Protocol):
    """One run, while this process executes it."""

    row: RunRow
    plan: Plan
    codec: Codec
    progress: Progress
    budget: Budget
    depth: int  # of the run in its tree, counting from 1
    stopping: bool  # this process is letting the run go
    is_rehearsal: bool  # the run is only being checked, so a task stops where its records end
    first_new_task: int  # tasks with lower ids may have run in an earlier process
    attempts: "dict[int, Attempt]"  # the tries under way, by task

    @property
    def process(self) -> Process: ...

    @property
    def deps(self) -> Any: ...

    @property
    def secrets(self) -> Secrets:
        """Those of `deps`."""

    @property
    def given_context(self) -> Any:
        """What its root run was given as `context`, read-only."""

    @property
    def mailbox(self) -> Mailbox: ...

    @property
    def children(self) -> Children: ...

    @property
    def undoing(self) -> Undoing: ...

    @property
    def halted(self) -> bool:
        """Whether the run is stopping, has failed or is being undone, so that no node may start."""

    @property
    def has_loop_to_itself(self) -> bool:
        """Whether one task is all that there is on an event loop of Perdure's own."""

    @property
    def is_restored(self) -> bool:
        """Whether its tree comes from a backup, whose original may have gone on."""

    def record(self, record: records.Record) -> None:
        """Fold a record in, and add it to the next commit."""

    def record_mail(self, record: records.CallRecord) -> None:
        """As `record`, and tell the call that waits for it."""

    def next_order(self) -> int:
        """A number above all that its tree has had, whichever process gave those out."""

    def recount_steps(self) -> None:
        """Have `Limits.steps` count from here."""

    def commit(self) -> Awaitable[None]:
        """Wait until all that was recorded is on disk. It raises if the run is lost to this process."""

    def flush(self) -> None:
        """Commit, with nobody waiting for it."""

    def if_next_commit_fails(self, callback: Callable[[], object]) -> None: ...

    def fail(self, error: BaseException, task: Task | None = None, fatal: Sequence[str] = ()) -> None:
        """Fail the run, because of this task and these of its calls."""

    def has_cancelled(self, task: Task) -> bool:
        """Whether it has cut this task short."""

    def stop(self, trouble: BaseException | None = None, grace: float | None = None) -> None:
        """Let the run go without failing it."""

    def is_surely_ours(self) -> bool: ...

    async def confirm_ownership(self) -> bool:
        """Wait until nobody else can have taken the run over. False if it is stopping instead."""

    @property
    def is_held_back(self) -> bool:
        """Whether another run must execute alone, because it may be what kills the process."""

    async def wait_for_turn(self) -> None:
        """Wait until the run is surely ours and is not held back, or until it is stopping."""

    async def pause(self, until: float, *, for_task: bool = False) -> None:
        """Wait out the delay before a retry, or less if the run stops first."""

    async def outlast(self, token: str) -> None:
        """Wait for the threads that an earlier try abandoned, in any process, and take in their late result."""

    def emit_live(self, task: Task, value: Any) -> None:
        """Show an event that is not stored to this process's streams."""

    def observing(self, subject: Any, detail: Any = None) -> Observation:
        """Wraps work that really happens, for telemetry."""
