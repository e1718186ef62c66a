"""What is logged about runs that have no caller to raise to."""

import logging

from perdure_checkpoint.errors import PerdureError
from perdure_checkpoint.storage import RunRow

from ..errors import summary
from .run import Result

log = logging.getLogger("perdure")


def report_failure(result: Result | None) -> None:
    if result and (run := result.run).status == "failed":
        log.warning("Run %s of %r failed. %s%s", run.id, run.graph, run.error, f"\n{run.traceback or ''}".rstrip())


def report_left(row: RunRow, error: Exception) -> None:
    ours = isinstance(error, PerdureError)
    log.error("Run %s was left as it is. %s", row.id, error if ours else summary(error), exc_info=not ours)
