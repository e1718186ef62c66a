"""Turns the filters of `questions` into the terms to look for."""

from contextlib import suppress

from perdure_checkpoint.codec import from_payload
from perdure_checkpoint.errors import CorruptJournal
from perdure_checkpoint.journal import require_question
from perdure_checkpoint.storage import Backend, Labels, QuestionRow, Terms, checked_labels
from perdure_graph.engine import Engine
from perdure_graph.runs import QuestionKind, terms_of, terms_sought

from .arguments import check_choice, check_text


async def terms(
    engine: Engine, labels: Labels | None, graph: str | None, thread: str | None, kind: str | None, text: str | None
) -> Terms:
    for what, given in (("A graph's name", graph), ("A thread's name", thread), ("text", text)):
        if given is not None:
            check_text(what, given)
    if kind is not None:
        check_choice("kind", kind, QuestionKind)
    sought = terms_sought(checked_labels({} if labels is None else labels), text, graph=graph, thread=thread, kind=kind)
    if any(sought):
        await engine.threads.run(_index_format_1, engine.backend)
    return sought


def _index_format_1(backend: Backend) -> None:
    """Its questions have no terms, and a migration in SQL cannot work them out."""

    def index(rows: list[QuestionRow]) -> None:
        for row in rows:
            backend.index_question(row.id, _terms_of(backend, row))

    while rows := backend.unindexed_questions(500):
        backend.transact(lambda: index(rows))


def _terms_of(backend: Backend, question: QuestionRow) -> str:
    lineage, run_id = [], question.run_id
    while run_id and (run := backend.run(run_id)) and run not in lineage:
        lineage.append(run)
        run_id = run.parent_id or ""
    with suppress(CorruptJournal, IndexError):  # which `verify` reports
        return terms_of(from_payload(require_question(question).body), lineage)
    return "{}"
