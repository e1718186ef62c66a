"""Threads that outlive their attempt. They cannot be killed, so others must be able to tell that they still run."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from perdure_checkpoint.storage import Backend
from perdure_checkpoint.system import Job

from ..calls import LateReport


class AbandonedThreads:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._jobs: dict[str, list[Job[Any]]] = {}

    def add(self, jobs: Sequence[Job[Any]], report: LateReport | None = None) -> str:
        """An owner token that lives until the threads have ended, and `report` has stored what came of the last."""
        owner = self._backend.register_owner()
        self._jobs[owner] = running = list(jobs)

        def leave(_: object = None) -> None:
            self._jobs.pop(owner, None)
            self._backend.unregister_owner(owner)

        def ended(job: Job[Any], late: asyncio.Future[Any]) -> None:
            late.exception()
            running.remove(job)
            if running:
                return
            if posted := report and report(late):
                posted.add_done_callback(leave)
            else:
                leave()

        for job in jobs:
            job.late().add_done_callback(partial(ended, job))
        return owner

    def close(self) -> None:
        """The loop is going, so the last thread of each token gives it up itself."""

        def leave(owner: str, jobs: list[Job[Any]]) -> None:
            if all(job.is_over for job in jobs):
                self._backend.unregister_owner(owner)

        for owner, jobs in self._jobs.items():
            for job in jobs:
                job.when_over(partial(leave, owner, jobs))
