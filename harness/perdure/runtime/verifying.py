"""Reads all that is stored about runs, and names what is damaged. It blocks, and others may write meanwhile."""

from collections.abc import Callable, Iterator
from functools import partial

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.errors import CorruptJournal, NotFound, PerdureError
from perdure_checkpoint.journal import (
    Reading,
    damaged,
    is_intact,
    missing_child,
    open_mail,
    require_question,
    require_row,
    require_status,
)
from perdure_checkpoint.storage import Backend, RunRow, Sum, Tree, require_listener, signal_is_intact
from perdure_graph.engine import load, read_records, read_request, status_after
from perdure_graph.errors import summary
from perdure_graph.progress import WAIT_FOR, address_of, name_in
from perdure_graph.runs import total_usage

from ..workers import request_of
from .upkeep import PAGE, Problem, may_go_on, threads_of


def verify(backend: Backend) -> list[Problem]:
    problems: list[Problem] = []

    def attempt(check: Callable[[], object], thread: str | None = None, run_id: str | None = None) -> None:
        # A run that moves on between two reads can look damaged, but not in the same way twice.
        if (first := _complaint(check, thread)) and _complaint(check, thread) == first:
            problems.append(Problem(first, thread, run_id))

    def database() -> None:
        problems.extend(Problem(f"The checkpoint database is damaged: {line}") for line in backend.damage())

    def thread(name: str) -> None:
        runs = backend.runs(thread=name)
        for run in runs:
            attempt(partial(_run, backend, run.id), name, run.id)
        attempt(partial(_journal, backend, name), name)
        problems.extend(_snapshots(backend, name))

    def threads() -> None:
        for name in threads_of(backend):
            attempt(partial(thread, name), name)

    def schedules() -> None:
        for schedule in backend.schedules():
            attempt(partial(request_of, schedule))

    for check in (database, threads, schedules, lambda: problems.extend(_signals(backend))):
        attempt(check)
    return list({problem.message: problem for problem in reversed(problems)}.values())[::-1]


def _complaint(check: Callable[[], object], thread: str | None) -> str | None:
    try:
        check()
    except NotFound:  # deleted meanwhile
        pass
    except PerdureError as error:
        return str(error)
    except Exception as error:  # damage can put a value of any type anywhere
        return f"{'The workspace' if thread is None else f'Thread {thread!r}'} cannot be read. {summary(error)}"
    return None


def _journal(backend: Backend, thread: str) -> None:
    if last := backend.last_started(thread):
        # Not the runs that have moved since: `last` may be one of them, and its own end is checked by reading it.
        ends = {run.head: run for run in backend.runs(thread=thread, before=last.id) if run.head}
        reading = Reading(backend, last.id, snapshot_at=0)
        for row, record in read_records(reading):
            if run := ends.pop(row.seq, None):
                if (run.id, run.digest) != (row.run_id, row.digest):
                    raise damaged(run, row.seq, f"run {run.id} does not end where its row says")
                require_status(run, status_after(record))
        for run in (run for run in ends.values() if run.head > reading.position.seq):
            raise damaged(run, run.head, f"run {run.id} does not end where its row says")


def _snapshots(backend: Backend, thread: str) -> Iterator[Problem]:
    snapshots, last = [s for s in backend.snapshots(thread) if not s.base], backend.last_started(thread)
    if snapshots and last:
        digests = {record.seq: record.digest for record in backend.read(last.id, 0).records}
        for snapshot in snapshots:
            if not is_intact(snapshot) or digests.get(snapshot.seq, snapshot.digest) != snapshot.digest:
                message = f"Thread {thread!r} has a damaged snapshot at position {snapshot.seq}."
                yield Problem(f"{message} Its journal is used instead.", thread)


def _run(backend: Backend, run_id: str) -> None:
    tree = backend.tree(run_id)
    run = require_row(tree.runs[0])
    if run.below is not None or len(tree.everyone) > 1:
        _sum(backend, tree)
    if run.status in ("completed", "cancelled"):
        return
    mail = backend.mail(run.id)
    for item in mail:
        open_mail(run, item)
    asked = {require_question(question).address for question in tree.questions if question.run_id == run.id}
    listening = {require_listener(listener).address for listener in backend.listeners(run.id)}
    if any(item.kind == "undo" for item in mail):  # which makes it due, whatever it waited for
        return
    if not run.head and run.status == "pending":
        read_request(run, mail)
    elif run.head and run.status != "running" and may_go_on(backend, run):
        _waits(backend, run, asked | listening | {item.address for item in mail})


def _sum(backend: Backend, tree: Tree) -> None:
    """The total that a run's row keeps must be that of the children which are marked as being in it."""
    run, brief = tree.runs[0], backend.brief_tree(tree.runs[0].id)
    if Sum.below(run):
        listed = {row.id for row in brief.everyone}
        left_out = [run.usage, *(require_row(row).usage for row in tree.everyone if row.id not in listed)]
        kept = Sum.left_out_of(brief)
        if (kept.runs, total_usage([run.usage], kept)) == (len(left_out) - 1, total_usage(left_out)):
            return
    if backend.tree(run.id) == tree:
        raise CorruptJournal(
            f"The total that run {run.id} keeps of its completed children is not theirs: it was altered, or one of "
            "them is missing. Restore the workspace from a backup, or delete the thread."
        )


def _waits(backend: Backend, run: RunRow, reachable: set[str]) -> None:
    """Whatever the journal says that a run at rest waits for must be able to come."""
    if not (loaded := load(backend, run.id, Codec())):
        return
    progress, found = loaded.progress, None
    tasks = (progress.undos if progress.undoing else progress.tasks).values()  # the rest will never go on
    for task, key, call in [(each, *item) for each in tasks for item in each.calls.items()]:
        stranded = address_of(task.id, key) not in reachable
        if call.question and stranded:
            found = damaged(run, run.head, f"question {call.question}, or its answer, is missing")
        elif name_in(key) == WAIT_FOR and task.waiting and stranded and not (call.result or call.answer or call.deaf):
            found = damaged(run, run.head, f"run {run.id} waits for a signal that can no longer reach it")
        elif call.child and call.operation and not backend.run(call.child):
            found = missing_child(run, call.child)
    wake_at = min((task.until for task in tasks if task.waiting and task.until is not None), default=None)
    if run.status == "waiting" and wake_at != run.wake_at:
        found = damaged(run, run.head, f"the time at which run {run.id} wakes was altered")
    if found and backend.run(run.id) == run:
        raise found


def _signals(backend: Backend) -> Iterator[Problem]:
    page = backend.signals(0, PAGE)
    while page:
        for signal in page:
            if not signal_is_intact(signal):
                yield Problem(
                    f"A signal {signal.name!r} that is kept for thread {signal.thread!r} was altered. It will stop the "
                    "run that takes it. Restore the workspace from a backup, or delete the thread.",
                    signal.thread,
                )
        page = backend.signals(page[-1].n, PAGE) if len(page) == PAGE else []
