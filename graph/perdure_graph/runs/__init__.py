"""A run as its callers see it: its status and results, the questions that it asks, and its limits."""

from .edited_arguments import schema_for, with_types, with_untouched
from .limits import Budget, Limits, Meter, Pool, Usage, has_abandoned_steps, has_undone_steps, total_usage
from .question_terms import terms_of, terms_sought
from .questions import (
    Answer,
    Approve,
    Deny,
    Outcome,
    Question,
    QuestionKind,
    SchemaWithDecimals,
    answer_from,
    encode_answer,
    misfit_of,
    question_from,
    question_of,
    refused,
    schema_of,
)
from .reports import log, report_failure, report_left
from .run import Contents, LateOutcome, Result, Resume, Run, RunFailed, StepInDoubt, is_resumable

__all__ = [
    "Answer",
    "Approve",
    "Budget",
    "Contents",
    "Deny",
    "LateOutcome",
    "Limits",
    "Meter",
    "Outcome",
    "Pool",
    "Question",
    "QuestionKind",
    "Result",
    "Resume",
    "Run",
    "RunFailed",
    "SchemaWithDecimals",
    "StepInDoubt",
    "Usage",
    "answer_from",
    "encode_answer",
    "has_abandoned_steps",
    "has_undone_steps",
    "is_resumable",
    "log",
    "misfit_of",
    "question_from",
    "question_of",
    "refused",
    "report_failure",
    "report_left",
    "schema_for",
    "schema_of",
    "terms_of",
    "terms_sought",
    "total_usage",
    "with_types",
    "with_untouched",
]
