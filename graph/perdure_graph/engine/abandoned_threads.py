"""Threads that outlive their attempt. They cannot be killed, so others must be able to tell that they still run."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from perdure_checkpoint.codec import Json, dumps
from perdure_checkpoint.journal import Committer
from perdure_checkpoint.storage import Backend
from perdure_checkpoint.system import Job

log = logging.getLogger("perdure")

Report = Callable[[asyncio.Future[Any]], asyncio.Future[None] | None]


class Lingering:
    def __init__(self, backend: Backend, committer: Committer, clock: Callable[[], float]) -> None:
        self._backend, self._committer, self._clock = backend, committer, clock
        self._jobs: dict[str, list[Job[Any]]] = {}

    def add(self, jobs: Sequence[Job[Any]], report: Report | None = None) -> str:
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

    def post(self, run_id: str, address: str, outcome: Json) -> asyncio.Future[None]:
        """Mail a step's outcome to a run that this process may no longer own."""

        def warn(posted: asyncio.Future[None]) -> None:
            if error := posted.exception():
                log.warning("The late outcome of a step of run %s could not be stored: %s", run_id, error)

        posted = self._committer.write(self._backend.post, run_id, address, "late", dumps(outcome), self._clock())
        posted.add_done_callback(warn)
        return posted

    def close(self) -> None:
        """The loop is going, so the last thread of each token gives it up itself."""

        def leave(owner: str, jobs: list[Job[Any]]) -> None:
            if all(job.is_over for job in jobs):
                self._backend.unregister_owner(owner)

        for owner, jobs in self._jobs.items():
            for job in jobs:
                job.when_over(partial(leave, owner, jobs))
