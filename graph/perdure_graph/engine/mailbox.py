"""A run's contact with the world outside its journal: the mail that it gets, and its open questions and listeners."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

from perdure_checkpoint.codec import Json, to_payload
from perdure_checkpoint.errors import CorruptJournal
from perdure_checkpoint.journal import Committer, Journal
from perdure_checkpoint.storage import (
    JOINED,
    Backend,
    Listener,
    Mail,
    QuestionRow,
    Returned,
    RunRow,
    StoreWriter,
    fenced,
    mail_checksum,
    question_checksum,
)

from ..calls import Process
from ..progress import WAIT_FOR, CallState, Progress, Task, address_of, name_in, records, steering_signal
from ..runs import terms_of
from .loading import as_record

log = logging.getLogger("perdure")

# The records that open or close a question or a listener, or that settle what becomes of a signal.
WITH_SIDE_EFFECTS = frozenset(
    [
        records.Ask,
        records.Wait,
        records.Join,
        records.Withdraw,
        records.Rejected,
        records.Suspend,
        records.Done,
        records.Afresh,
    ]
)


class Recipient(Protocol):
    row: RunRow
    progress: Progress
    journal: Journal
    ended: asyncio.Future[None]

    @property
    def process(self) -> Process: ...

    def record(self, record: records.Record) -> None: ...

    def record_mail(self, record: records.CallRecord) -> None:
        """As `record`, and tell the call that waits for it."""

    def next_order(self) -> int: ...

    def stop(self, trouble: BaseException | None = None, grace: float | None = None) -> None: ...


class Mailbox:
    def __init__(
        self,
        run: Recipient,
        lineage: list[RunRow],
        starters: Sequence[RunRow],
        backend: Backend,
        committer: Committer,
        clock: Callable[[], float],
        refused_signals: dict[str | None, str | None],
    ) -> None:
        """`lineage` is the run and then its ancestors. It hears the signals of all their threads.

        `starters` are the ancestors beyond a background run. They count only for finding its questions.
        """
        self._family = [*lineage, *starters]
        self.lineage, self._threads = lineage, [row.thread for row in lineage]
        self._run, self._id, self._journal = run, run.row.id, run.journal
        self._backend, self._committer, self._clock = backend, committer, clock
        self._owner = committer.owner
        self._refused_signals = refused_signals
        self._taken: set[int] = set()  # mail that the run posted to itself, which reaches it in two ways
        self.undo_request: int | None = None  # mail that stays where it is until forward work has stopped

    # What calls ask for. `calls.Mailbox` says what each means.

    def check(self) -> None:
        self._journal.batch.wants_mail = True

    def close(self, address: str) -> None:
        self._journal.batch.abandoned.append(address)

    def consume_signals(self, addresses: Iterable[str]) -> None:
        self._journal.batch.spent += addresses

    async def has_signal(self, names: Sequence[str]) -> bool:
        read = partial(self._backend.has_signal, self._threads, names)
        # A read of SQLite waits for no writer, and takes less time than handing it to a thread would.
        return await self._run.process.threads.run(read) if self._backend.server else read()

    def post(self, address: str, record: records.CallRecord, writer: StoreWriter | None = None) -> Mail:
        if writer is None:
            return self._backend.store.write((), lambda writer: self.post(address, record, writer))
        payload = to_payload(record)
        checksum = mail_checksum(self._id, address, "record", payload)
        # A run that this process has let go may be in its name again, under another execution.
        mail_id = None if self._run.ended.done() else writer.post(self._id, self._owner, address, payload, checksum)
        if mail_id is None:
            raise fenced(self._id)
        return Mail(mail_id, address, "record", payload, checksum)

    def take_posted(self, mail: Mail) -> None:
        if mail.id not in self._taken:  # or else a commit has brought it back already
            self._taken.add(mail.id)
            self._run.record(as_record(self._run.row, mail))
            self._journal.batch.delivered.append(mail.id)

    def post_late(self, address: str, outcome: records.Late) -> asyncio.Future[None]:
        run_id = self._id

        def warn(posted: asyncio.Future[None]) -> None:
            if error := posted.exception():
                log.warning("The late outcome of a step of run %s could not be stored: %s", run_id, error)

        posted = self._committer.write(self._backend.post, run_id, address, "late", to_payload(outcome), self._clock())
        posted.add_done_callback(warn)
        return posted

    # What goes into the same commit as a record.

    def accompany(self, record: records.Record) -> None:
        """Called with each record `WITH_SIDE_EFFECTS`, just before it is folded in."""
        batch, tasks = self._journal.batch, self._run.progress.tasks
        match record:
            case records.Done(task_id):
                if record.steering:
                    thread = self._threads[0]
                    sent = records.SentSignal(record.steering, None, thread, steering_signal(thread))
                    batch.returned.append(Returned(thread, steering_signal(thread), to_payload(sent)))
                for key, call in tasks[task_id].calls.items():
                    if call.wakes and name_in(key) == WAIT_FOR:
                        batch.spent.append(address_of(task_id, key))
                    call = _with_its_child(tasks[task_id], key)
                    # A step's question is still open if a late outcome outran it.
                    if (not call.result and not call.open) or (call.asked and call.tries):
                        self.close(address_of(task_id, key))
            case records.Afresh(task_id):
                # What the signals led to has been undone, so the new try gets them again.
                for key, call in tasks[task_id].calls.items():
                    signal = call.subject if name_in(key) == WAIT_FOR and not call.deaf else None
                    self._accompany_call(records.Withdraw(signal=signal, task=task_id, key=key))
            case records.Suspend(task_id):
                # A child that the node gave up has now gone as far as it can. A failure would have brought it back.
                for key in tasks[task_id].calls:
                    if (call := _with_its_child(tasks[task_id], key)).withdrawn and call.child and not call.result:
                        self.close(address_of(task_id, key))
            case records.Join(subject=str(run_id)):
                batch.listeners.append(Listener(address_of(record.task, record.key), [run_id], JOINED, None))
            case records.Ask() | records.Wait() | records.Withdraw() | records.Rejected():
                self._accompany_call(record)

    def _accompany_call(self, record: records.CallRecord) -> None:
        batch, task = self._journal.batch, self._run.progress.tasks.get(record.task)
        address, call = address_of(record.task, record.key), (task and task.calls.get(record.key)) or CallState()
        match record:
            case records.Ask(question_id, question=body):
                row = QuestionRow(
                    question_id, self._id, address, to_payload(body), self._clock(), expires_at=body.get("expires_at")
                )
                if call.tries:  # a late outcome has just closed its last question, and must not close this one too
                    batch.abandoned[:] = [each for each in batch.abandoned if each != address]
                batch.asked.append(row._replace(checksum=question_checksum(row), terms=terms_of(body, self._family)))
            case records.Wait(until, str(name)):
                batch.listeners.append(Listener(address, self._threads, name, until))
                self.check()
            case records.Rejected(why):
                batch.spent.append(address)
                if call.answer and (signal_id := records.SentSignal.of(call.answer[0]).id) in self._refused_signals:
                    self._refused_signals[signal_id] = why
            case records.Withdraw(signal=str(name)):
                if call.answer:
                    self._return_signal(address, call.answer[0], name)
                elif call.result and "value" in call.result[0]:
                    self._return_signal(address, call.result[0]["value"], name)
                batch.spent.append(address)
                self.close(address)
                self.check()
            case records.Withdraw() if call.question:
                self.close(address)

    # Mail that has come.

    def deliver(self, mail: Sequence[Mail]) -> list[Task]:
        """Move mail into the journal, and return the tasks that can go on because of it."""
        run, received = self._run, []
        for item in mail:
            if item.kind == "undo" and not run.progress.undoing:
                self.undo_request = item.id
                continue
            # A request was read before its run began.
            if item.id not in self._taken and (item.kind != "request" or run.row.head):
                try:
                    received.append(as_record(run.row, item))
                except CorruptJournal as error:
                    run.stop(error)
                    break
            if item.kind == "record":
                self._taken.add(item.id)
            self._journal.batch.delivered.append(item.id)
        for record in _in_order_sent(received):
            self._receive(record)
        if self._journal.batch.delivered:
            self._journal.flush()
        tasks = (run.progress.tasks.get(record.task) for record in received)
        return [task for task in tasks if task and not task.waiting]

    def take_undo_request(self) -> None:
        if self.undo_request:
            self._journal.batch.delivered.append(self.undo_request)
            self.undo_request = None

    def _receive(self, record: records.CallRecord) -> None:
        task, address = self._run.progress.tasks.get(record.task), address_of(record.task, record.key)
        call, sent_at = task.calls.get(record.key) if task else None, _sent_at(record)
        if isinstance(record, records.Signal):
            if not call or call.deaf or _is_too_late(call, sent_at):
                self._return_signal(address, record.value, call.subject if call else None)
                self.consume_signals([address])
                return
            record.format = records.FORMAT
        if isinstance(record, records.Wake) and task:
            record.key = task.holder_of(record.key)
        if isinstance(record, records.Late) and call and call.undo:
            record.order = self._run.next_order()
        # Deadlines that passed before it was sent come before it in the order of outcomes.
        for key in task.overdue_waits(sent_at) if task and sent_at is not None else ():
            self._run.record_mail(records.Ended(task=record.task, key=key, format=records.FORMAT))
        self._run.record_mail(record)
        if isinstance(record, records.Late) and call and (call.result or call.error) and not call.doubt:
            self.close(address)  # a question may have been asked while this was on its way

    def _return_signal(self, address: str, value: Json, name: str | None) -> None:
        sent = records.SentSignal.of(value)
        if name := sent.name or name:
            returned = Returned(sent.thread or self._threads[-1], name, to_payload(value), address)
            self._journal.batch.returned.append(returned)


def _with_its_child(task: Task, key: str) -> CallState:
    """A child keeps the address of the call that started it, even once a retry has taken it over."""
    return task.calls[task.holder_of(key) if task.calls[key].child else key]


def _in_order_sent(mail: list[records.CallRecord]) -> Iterator[records.CallRecord]:
    """Mail as it came, except that kept signals, which come in the order of their waits, are in the order sent."""
    signals = iter(sorted((each for each in mail if isinstance(each, records.Signal)), key=lambda s: _sent_at(s) or 0))
    return (next(signals) if isinstance(record, records.Signal) else record for record in mail)


def _sent_at(record: records.CallRecord) -> float | None:
    if isinstance(record, records.Signal):
        return records.SentSignal.of(record.value).at
    return record.at if isinstance(record, records.Answer) else None


def _is_too_late(call: CallState, sent_at: float | None) -> bool:
    """A call that listens a second time, perhaps long after its deadline, is given whichever signal is kept."""
    return bool(call.wakes) and call.until is not None and sent_at is not None and sent_at > call.until
