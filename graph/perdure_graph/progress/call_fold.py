"""What the records of one `ctx` call add up to. Like the rest of the fold, this is bookkeeping alone.

A task numbers the records of its calls as they are folded. Those numbers are *positions*: they say when a call was
made, when its outcome came and when it was given up, so that a replay can keep the same order.
"""

import hashlib
import json
import zlib
from dataclasses import dataclass

from msgspec import UNSET

from perdure_checkpoint.codec import Json

from . import records

# The names that begin the keys of calls other than steps. They are stored.
ASK, APPROVE, WAIT_FOR = "ctx.ask", "ctx.approve", "ctx.wait_for"
EMIT, SPEND, NOW, NEW_UUID = "ctx.emit", "ctx.spend", "ctx.now", "ctx.uuid"
READ, WRITE = "ctx.store.read", "ctx.store.write"
UNDO, UNDO_STEP = "ctx.undo", "undo "  # the second begins the name of the step that undoes another
DOUBT = "ctx.doubt"  # an undo finds out whether a step took effect
START_CHILD, JOIN = "ctx.start ", "ctx.join"  # the first is followed by the name of a graph
TIMER = "ctx.timer"  # an asyncio timer that expired
REPORTED = "Failed"  # the type of a failure that a person or a `recover` function reports

# What any record of a call may say about it.
_ORIGIN = ("lane", "place", "job", "beside", "function", "captured", "arguments")
_FACTS = ("identity", "keyed", "cleanup", "subject", "asked", "undo", "order", "untaken", "unstored", "doubt_below")
_COMMON_FIELDS = (*_ORIGIN, *_FACTS, "changes")
_HANDED_OVER = ("tries", "keyed", "operation", "lingering", "undo", "order", "untaken", "child", "changes")
_OUTCOME_REPLACED_BY = (records.Call, records.Result, records.Error, records.Child)


@dataclass
class CallState:
    """One `ctx` call of an unfinished task. Values are boxed in a list, since None is a value too."""

    # Whose call it is.
    lane: str = ""  # the fingerprint of the coroutine that made it
    place: str | None = None  # that coroutine's place among the node's; None in format 1
    job: str | None = None  # what that coroutine had last taken from a queue
    beside: bool = False  # that coroutine had started others, which were still running
    function: str | None = None  # the label of a step's function, unless that is the step's name
    captured: Json = None  # fingerprints of what a step closes over, is bound to or is given as an object
    arguments: str | None = None  # their fingerprint, when the key does not have it
    identity: str | None = None  # its idempotency key, when that is not the one made from its key

    # Positions. 0 is none.
    began: int = 0
    ended: int = 0
    turn: int = 0  # the position of its first outcome, if that was later put in doubt
    withdrawn: int = 0
    timeout: int = 0  # which of the asyncio timeouts around it withdrew it, counting from the outermost

    # A step.
    open: bool = False  # started, with no outcome
    tries: int = 0  # how many `Call` records it has; an idempotent step writes none before it starts
    keyed: bool = False  # it may have given its idempotency key to a service
    operation: str | None = None
    lingering: str | None = None  # the owner token of a thread that outlived its try
    result: list[Json] | None = None
    unstored: str = ""  # why the value that it returned could not be stored. `result` then has None in its place.
    changes: Json = None  # what it changed in its node's objects
    error: Json = None
    failures: int = 0
    fatal: bool = False  # the error failed the task

    # A step that has an undo.
    undo: Json = None  # the `step` and `origin` that find the function, its `arguments`, and those from `deps`
    order: int = 0  # among the effects of its tree
    untaken: bool = False  # its error shows that no try took effect

    # A wait.
    until: float | None = None  # a deadline, or a step's next retry
    # The signal or run that it waits for, the tool that it asks about, the items it writes or the effect it undoes.
    subject: str | None = None
    deaf: bool = False  # it has stopped listening for its signal
    question: str | None = None
    prompt: int | None = None  # a checksum of the question's wording
    asked: int = 0
    answer: list[Json] | None = None
    expired: bool = False
    until_steered: bool = False  # it is a join that a steering message ends

    # A child run.
    child: str | None = None
    wakes: int = 0
    doubt_below: bool = False  # when it last waited, a step of its tree had an unknown outcome
    inherited: bool = False  # the child belongs to the run that this one was forked from

    # A call that the node has retried by itself.
    successor: str | None = None  # the key of the call that took it over
    failed_run: Json = None  # a copy of its child from before then

    # What later tries of the task make of it.
    cleanup: bool = False  # it was made while the node handled an exception, and may undo something
    doubt: Json = None  # the question of whether it still stands, since a clean-up may have undone it
    aside: bool = False  # a later try need not replay it
    missed: bool = False  # a run has failed because the code no longer made it

    @property
    def repeatable(self) -> bool:
        """Whether it failed in a way that allows calling it again."""
        return bool(self.error and self.error.get("repeatable"))

    @property
    def is_effect(self) -> bool:
        """Whether it may have done something that must not be done twice."""
        return bool(self.tries or self.child) and not self.repeatable

    @property
    def is_in_doubt(self) -> bool:
        """Whether it is a step that may have taken effect, and that nobody has settled."""
        is_unsettled = self.error and not self.repeatable and self.error["type"] != REPORTED and self.tries
        return not self.successor and bool(self.open or (self.error and self.question) or (self.fatal and is_unsettled))

    @property
    def is_abandoned(self) -> bool:
        """For a step of a task that has finished: whether it may have taken an effect that its node never saw."""
        return not (self.aside or self.repeatable or self.successor) and (self.is_in_doubt or bool(self.withdrawn))

    @property
    def needs_its_key(self) -> bool:
        """Whether it may have reached a service, so that it is safe to make again only under the same key."""
        return self.keyed and not self.has_outcome and not (self.error and self.error["type"] == REPORTED)

    @property
    def has_outcome(self) -> bool:
        return bool(self.result or self.expired or (self.error and not self.fatal and self.until is None))

    @property
    def is_timer(self) -> bool:
        """Whether it is a wait whose deadline has yet to be noted."""
        return self.until is not None and not (self.error or self.ended or self.withdrawn or self.answer)


def name_in(key: str) -> str:
    return key.rsplit("#", 2)[0]


def address_of(task_id: int, key: str) -> str:
    """How mail, questions and child runs name the call that they belong to."""
    return f"{task_id}/{key}"


def task_at(address: str | None) -> int:
    return int((address or "").partition("/")[0])


def is_step_or_child(key: str) -> bool:
    return not key.startswith("ctx.") or key.startswith(("ctx.run ", START_CHILD, f"{UNDO}#"))


def is_denial(key: str, call: CallState) -> bool:
    decision = call.result or call.answer
    return name_in(key) == APPROVE and (call.expired or bool(decision and not decision[0]["approved"]))


def call_id(run_id: str, task_id: int, *parts: object) -> str:
    """An id that is the same on every attempt, and differs between tasks and runs."""
    return hashlib.blake2b("\0".join(map(str, (run_id, task_id, *parts))).encode(), digest_size=16).hexdigest()


def steering_signal(thread: str, context: Json = None) -> str:
    """The name of the signal that carries a thread's steering messages, or those that were sent with this context.

    So a child on another thread does not hear a message, and nor does a run with another context.
    """
    name = f"steering {hashlib.blake2b(thread.encode(), digest_size=8).hexdigest()}"
    if context is None:
        return name
    return f"{name} {hashlib.blake2b(json.dumps(context, sort_keys=True).encode(), digest_size=16).hexdigest()}"


def prompt_checksum(prompt: str) -> int:
    return zlib.crc32(prompt.encode())


def first_state(record: records.OfCall, position: int) -> CallState:
    return CallState(began=position, place="" if record.format > 1 else None)


def apply_to_call(call: CallState, record: records.OfCall, position: int) -> None:
    if isinstance(record, records.Late):
        if not _late_outcome_counts(call, record):
            return
        record = (
            records.Error(record.error, changes=record.changes)
            if record.error
            else records.Result(record.value, order=record.order, unstored=record.unstored, changes=record.changes)
        )
    elif isinstance(record, records.Answer) and record.id != call.question:
        # It answers an earlier question. But any mail closes the present question, so that must be asked again.
        call.question = None
        return
    elif isinstance(record, records.Redo):
        origin = {name: getattr(call, name) for name in _ORIGIN}
        vars(call).update(vars(CallState(**origin, began=call.began if call.turn else position, turn=call.turn)))
    for name in _COMMON_FIELDS:
        if (fact := getattr(record, name)) is not None:
            setattr(call, name, fact)
    if isinstance(record, _OUTCOME_REPLACED_BY):
        call.open, call.fatal = isinstance(record, records.Call), False
        call.error = call.until = call.question = call.answer = call.doubt = call.result = None
    match record:
        case records.Call():
            call.began = call.began if call.tries or call.turn else position
            call.tries, call.ended, call.aside = call.tries + 1, 0, False
        case records.Result():
            call.result, call.ended = [record.value], call.ended or position
        case records.Emit() | records.Spend():
            call.result = [None]
        case records.Error():
            call.error, call.until, call.failures = record.error, record.until, call.failures + 1
            call.ended = position if call.until is None else 0
        case records.Begin():
            call.keyed, call.answer = True, None if record.undo else call.answer
        case records.Note():
            call.operation = record.operation
        case records.Linger():
            call.lingering = record.owner
        case records.Child():
            call.child, call.ended = record.run, 0
        case records.Join():
            call.until_steered = record.until_steered
        case records.Wake():
            call.wakes, call.subject = call.wakes + 1, None  # mail ends a call's listening
        case records.Wait():
            call.until, call.subject, call.deaf = record.until, record.signal, False
        case records.Ask():
            _ask(call, record)
        case records.Answer() | records.Signal():
            call.question, call.answer, call.wakes = None, [record.value], call.wakes + 1
            # A step that is answered ends only with its result.
            if isinstance(record, records.Signal) or name_in(record.key) in (ASK, APPROVE):
                call.ended = position
        case records.Ended():
            call.ended = position
        case records.Expired():
            call.expired, call.question = True, None
        case records.Withdraw():
            call.withdrawn, call.timeout, call.question = position, record.timeout, None
            if record.signal is not None:
                call.deaf, call.answer, call.result, call.ended = True, None, None, 0
        case records.Rejected():
            call.deaf, call.answer, call.ended = True, None, 0
        case records.Revive():
            call.withdrawn = call.timeout = 0
        case records.Aside():
            call.aside = True
        case records.Missed():
            call.missed = True
        case records.Doubt():
            call.doubt, call.turn = record.question, call.turn or call.ended


def hand_over(earlier: CallState, call: CallState, record: records.TakeOver) -> None:
    """The earlier call keeps its outcome and its positions, for a replay."""
    for name in _HANDED_OVER:
        setattr(call, name, getattr(earlier, name))
    call.open, call.error, call.answer, call.successor, call.failed_run = record.open, None, None, None, None
    call.fatal = bool(call.child)  # so that the child is resumed if it has failed
    earlier.successor, earlier.failed_run, earlier.undo, earlier.doubt = record.key, record.failed_run, None, None


def _ask(call: CallState, record: records.Ask) -> None:
    question = record.question
    call.question, call.answer, call.asked, call.ended = record.id, None, record.number, 0
    if question["kind"] != "unknown_outcome" and not (call.doubt or call.unstored):
        call.result, call.until = None, question.get("expires_at")
        call.subject, call.prompt = question.get("tool"), prompt_checksum(question["prompt"])


def _late_outcome_counts(call: CallState, record: records.Late) -> bool:
    """Whether to accept the outcome of a step that outlived its attempt. One that was settled meanwhile stands."""
    is_of_this_call = not call.has_outcome and record.of == call.identity
    # An error that has failed the task is not to be replayed, though in format 1 it was.
    is_new_error = record.error and record.try_number == call.tries and not (call.fatal and call.place is not None)
    if is_of_this_call and (record.value is not UNSET or is_new_error):
        return True
    # It is about an earlier try, or says only that a thread has ended. Like any mail, it closes the step's question.
    call.question = None
    return False
