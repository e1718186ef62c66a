"""Takes an answer from outside to the run that waits for it."""

from typing import Any

from perdure_checkpoint._backend import QuestionRow, RunRow
from perdure_checkpoint._codec import Codec, dumps, loads
from perdure_checkpoint._errors import AlreadyAnswered, NotFound, ThreadBusy
from perdure_graph._engine import Engine, Result
from perdure_graph._errors import IncompatibleGraph, check_name
from perdure_graph._questions import encode_answer, question_from, refused


async def answer(engine: Engine, question_id: str, value: Any, by: str | None) -> Result:
    backend, catalog = engine.backend, engine.catalog
    if by is not None:
        check_name("The name of who answers", by)

    def prepare() -> tuple[RunRow, bytes]:
        question = open_question(backend.question(question_id), question_id)
        payload = dumps(encode_answer(question_from(question), value))
        # Code that cannot continue the run must not use up its answer.
        asker, root = catalog.row(question.run_id), catalog.root_of(question.run_id)
        catalog.require_fit({asker, root}, thorough=True)
        catalog.require_fit(backend.tree(root.id).runs[1:])
        return root, payload

    root, payload = await engine.threads.run(prepare)
    if not await engine.committer.write(backend.answer, question_id, payload, by, engine.clock()):
        open_question(await engine.threads.run(backend.question, question_id), question_id)
        raise AlreadyAnswered(
            f"Another answer to question {question_id} came first, and was rejected. Answer it again."
        )
    result = await continue_after_mail(engine, root)
    for question in result.run.questions:
        if question.id == question_id and question.rejected:
            raise refused(question_id, question.rejected)
    return result


async def continue_after_mail(engine: Engine, root: RunRow) -> Result:
    """Continue a run here if that is possible. If it has an owner, that one finds the mail."""
    engine.poke(root.id)
    if root.graph in engine.catalog.graphs:
        try:
            if result := await engine.proceed(root, ["waiting", "running"]):
                return result
        except ThreadBusy:
            pass
        except IncompatibleGraph as error:
            raise IncompatibleGraph(f"{error} What you sent is stored for the run, so do not send it again.") from error
    return Result(await engine.fetch(root.id))


def open_question(row: QuestionRow | None, question_id: str) -> QuestionRow:
    if row is None:
        raise NotFound(f"There is no question {question_id!r} in this workspace. `perdure questions` lists them.")
    if row.status == "withdrawn":
        raise AlreadyAnswered(
            f"Question {question_id} was withdrawn: run {row.run_id} no longer needs an answer to it."
        )
    if row.answer is not None:
        who = f" by {row.answered_by}" if row.answered_by else ""
        given = Codec().decode_plainly(loads(row.answer))
        raise AlreadyAnswered(
            f"Question {question_id} was already answered{who} with {given!r:.200}. That answer stands."
        )
    return row
