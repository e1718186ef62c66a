"""A run as its callers see it: its status and results, the questions that it asks, and its limits."""

from .edited_arguments import schema_for, with_types, with_untouched
from .limits import Budget, Limits, Meter, Usage, total_usage
from .question_terms import terms_of, terms_sought
from .questions import (
    Approve,
    Deny,
    Outcome,
    Question,
    QuestionKind,
    encode_answer,
    misfit_of,
    question_from,
    question_of,
    refused,
    schema_of,
)
from .run import LateOutcome, Result, Resume, Run, RunFailed, StepInDoubt, is_resumable

__all__ = [
    "Approve",
    "Budget",
    "Deny",
    "LateOutcome",
    "Limits",
    "Meter",
    "Outcome",
    "Question",
    "QuestionKind",
    "Result",
    "Resume",
    "Run",
    "RunFailed",
    "StepInDoubt",
    "Usage",
    "encode_answer",
    "is_resumable",
    "misfit_of",
    "question_from",
    "question_of",
    "refused",
    "schema_for",
    "schema_of",
    "terms_of",
    "terms_sought",
    "total_usage",
    "with_types",
    "with_untouched",
]
