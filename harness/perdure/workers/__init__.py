"""Finds stored runs that can go on, and continues them: as a worker, at boot, or for a caller that waits."""

from .continuing import recover_runs, to_the_end
from .keys import find_key, require_same, with_request
from .schedules import Schedule, new_schedule, request_of, schedule_from, store_schedule
from .turns import checked_caps
from .worker import Worker

__all__ = [
    "Schedule",
    "Worker",
    "checked_caps",
    "find_key",
    "new_schedule",
    "recover_runs",
    "request_of",
    "require_same",
    "schedule_from",
    "store_schedule",
    "to_the_end",
    "with_request",
]
