"""Finds stored runs that can go on, and continues them: as a worker, at boot, or for a caller that waits."""

from .continuing import recover_runs, to_the_end, wait_for_run
from .worker import Worker

__all__ = ["Worker", "recover_runs", "to_the_end", "wait_for_run"]
