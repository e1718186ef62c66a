"""Takes an answer from outside to the run that waits for it."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any

from perdure_checkpoint.codec import Json, encode_any, to_payload
from perdure_checkpoint.errors import AlreadyAnswered, InvalidInput, NewerFormat, NotFound, ThreadBusy
from perdure_checkpoint.journal import require_question, require_row
from perdure_checkpoint.storage import QuestionRow, RunRow
from perdure_graph.engine import Engine, new_id
from perdure_graph.errors import IncompatibleGraph, Interrupted, check_name
from perdure_graph.progress import records
from perdure_graph.runs import (
    Approve,
    Deny,
    Outcome,
    Result,
    answer_from,
    encode_answer,
    question_from,
    refused,
)

from .detaching import within


async def answer(engine: Engine, question_id: str, value: Any, by: str | None, wait: float | None) -> Result:
    backend, catalog = engine.backend, engine.catalog
    if by is not None:
        check_name("The name of who answers", by)

    def prepare() -> tuple[RunRow, Json]:
        if (row := backend.question(question_id)) is None and backend.run(question_id):
            raise NotFound(f"{question_id} is a run, and an answer goes to one of its questions: run.questions[0].id.")
        question = open_question(row, question_id, engine.clock())
        encoded = encode_answer(question_from(question), value)
        # Code that cannot continue the run must not use up its answer.
        asker, root = catalog.row(question.run_id), catalog.root_of(question.run_id)
        catalog.require_fit({asker, root}, thorough=True)
        catalog.require_fit(backend.brief_tree(root.id).runs[1:])
        return root, encoded

    def store() -> bool:
        now = engine.clock()  # in the transaction, which decides whether the answer is in time
        return backend.answer(question_id, to_payload(records.Answer(question_id, encoded, now)), by, now)

    root, encoded = await engine.threads.run(prepare)
    if not await engine.committer.write(store):
        open_question(await engine.threads.run(backend.question, question_id), question_id, engine.clock())
        raise AlreadyAnswered(
            f"Another answer to question {question_id} came first, and was rejected. Answer it again."
        )
    result = await continue_after_mail(engine, root, wait)
    for question in result.run.questions:
        if question.id == question_id and question.rejected:
            raise refused(question_id, question.rejected)
    return result


async def signal(
    engine: Engine, thread: str, name: str, value: Any, labels: str | None, wait: float | None
) -> Result | None:
    signal_id, backend = new_id(), engine.backend
    await _require_readable(engine, thread, name, value)
    payload = to_payload(
        records.SentSignal(encode_any(value, "the signal's value"), signal_id, thread, name, engine.clock())
    )

    def store(now: float) -> RunRow | None:
        """The root of the run that takes it, before any worker has woken that."""
        run_id = backend.signal(thread, name, payload, now, labels)
        run = backend.run(run_id) if run_id else None
        return backend.run(run.root_id) if run and run.parent_id else run

    engine.refused_signals[signal_id] = None
    try:
        if (root := await engine.committer.write(store, engine.clock())) is None:
            return None
        result = await continue_after_mail(engine, require_row(root), wait)
    finally:
        complaint = engine.refused_signals.pop(signal_id)
    if complaint:
        raise InvalidInput(f"{complaint} Send another.")
    return result


async def _require_readable(engine: Engine, thread: str, name: str, value: Any) -> None:
    """A note for the inbox of the agent that has this thread must be a message."""
    graphs = {
        each: g._steering for each, g in engine.catalog.graphs.items() if g._steering and g._steering.inbox == name
    }
    if graphs:
        for row in await engine.threads.run(partial(engine.backend.runs, thread=thread, limit=1)):
            if steering := graphs.get(row.graph):
                steering.read(value)


async def continue_after_mail(engine: Engine, root: RunRow, wait: float | None) -> Result:
    """Continue a run here if that is possible. If not, its present or next owner finds the mail.

    If it runs in the background, the runs that have joined it go on next, and the last of those is the result.
    """
    result = await _continue(engine, root, wait)
    while root.starter_id and (joiner := await engine.threads.run(_woken_starter, engine, root.starter_id)):
        root, result = joiner, await _continue(engine, joiner, None if wait is None else 0)
    return result


def _woken_starter(engine: Engine, starter_id: str) -> RunRow | None:
    """That run, or a later one on its thread."""
    starter = engine.backend.run(starter_id)
    last = starter and engine.backend.last_started(starter.thread)
    return root if last and engine.is_due(root := engine.catalog.root_of(last.id)) else None


async def _continue(engine: Engine, root: RunRow, wait: float | None) -> Result:
    # An execution that let the run go in the mail's own commit never saw the mail, and is about to make way.
    while (execution := engine.ownership.active.get(root.id)) and execution.ended.done():
        await asyncio.sleep(0.001)
    engine.check_mail(root.id)
    if root.graph in engine.catalog.graphs:
        try:
            if result := await within(engine, wait, root, engine.proceed(root, ["waiting", "running"])):
                return result
        except Interrupted:
            pass
        except ThreadBusy:
            if root.status == "waiting":
                await _outlast_worker(engine, root, wait)
        except (IncompatibleGraph, NewerFormat) as error:
            raise type(error)(f"{error} What you sent is stored for the run, so do not send it again.") from error
    return Result(await engine.fetch(root.id))


async def _outlast_worker(engine: Engine, root: RunRow, wait: float | None) -> None:
    """A worker has seen the mail first. The sender still gets the run as it next stops, unless that worker dies."""

    def is_at_work() -> bool:
        row = engine.backend.run(root.id)
        return bool(row and row.status == "running" and engine.backend.is_alive(row.owner))

    pause = 0.005
    with suppress(TimeoutError):
        async with asyncio.timeout(wait):
            while not engine.closing and await engine.threads.run(is_at_work):
                await asyncio.sleep(pause := min(1.5 * pause, engine.backend.poll_seconds / 2))


def open_question(row: QuestionRow | None, question_id: str, now: float) -> QuestionRow:
    if row is None:
        raise NotFound(f"There is no question {question_id!r} in this workspace. `perdure questions` lists them.")
    if require_question(row).answer is None and row.has_expired(now):
        error = AlreadyAnswered(
            f"Question {question_id} expired at {question_from(row).expires_at:%Y-%m-%d %H:%M:%S} UTC, so run "
            f"{row.run_id} goes on without an answer to it."
        )
        error.expired = True
        raise error
    if row.status == "withdrawn":
        raise AlreadyAnswered(
            f"Question {question_id} was withdrawn: run {row.run_id} no longer needs an answer to it."
        )
    if row.answer is not None:
        given = answer_from(row, now).value
        who = row.answered_by or "someone who gave no name"
        error = AlreadyAnswered(
            f"Question {question_id} was already answered by {who}, who {_said(given)}. That answer stands."
        )
        error._answered, error.by, error.answer = True, row.answered_by, given
        raise error
    return row


def _said(answer: Any) -> str:
    match answer:
        case Approve(arguments):
            return "approved it" + ("" if arguments is None else f" with the arguments {arguments!r:.200}")
        case Deny(reason):
            return "denied it" + (f" with the reason {reason!r:.200}" if reason else "")
        case Outcome("retry"):
            return "said to call it again"
        case Outcome(kind, value):
            return f"said that it {'was done' if kind == 'done' else 'failed'}, with {value!r:.200}"
    return f"said {answer!r:.200}"
