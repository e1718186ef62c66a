"""A run as its callers see it: its status and results, the questions that it asks, and its limits."""

from .edited_arguments import schema_for, with_types, with_untouched
from .limits import Budget, Limits, Meter, Usage, total_usage
from .questions import (
    Approve,
    Deny,
    Outcome,
    Question,
    encode_answer,
    misfit_of,
    question_from,
    question_of,
    refused,
    schema_of,
)
from .run import LateOutcome, Result, Resume, Run, RunFailed, StepInDoubt

__all__ = [
    "Approve",
    "Budget",
    "Deny",
    "LateOutcome",
    "Limits",
    "Meter",
    "Outcome",
    "Question",
    "Result",
    "Resume",
    "Run",
    "RunFailed",
    "StepInDoubt",
    "Usage",
    "encode_answer",
    "misfit_of",
    "question_from",
    "question_of",
    "refused",
    "schema_for",
    "schema_of",
    "total_usage",
    "with_types",
    "with_untouched",
]
