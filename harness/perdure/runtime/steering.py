"""`on_busy="steer"`: a message for the unfinished run of an agent's thread.

The message is a signal, which is kept until the agent reads it. Mail tells the run's owner to look. If the run ends
first, the sender takes the signal back and starts a run of its own. A run that has failed while a call waited is
resumed by the message, since a new run would drop that call.

A message that has a context goes only to a run with the same context, and otherwise starts its own. A model that had
two users' messages before it would make calls for both, and nothing could tell whose credentials each call needs.
"""

import asyncio
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from perdure_checkpoint.codec import Codec, Json, encode_any, to_payload
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import UNFINISHED, RunRow, Steered
from perdure_graph.definition import Plan
from perdure_graph.engine import POLL_SECONDS, Engine, Follower, as_record, load, wait_for_run
from perdure_graph.errors import LimitExceeded
from perdure_graph.progress import APPROVE, is_denial, name_in, records, steering_signal
from perdure_graph.runs import Limits, Result

from .answers import continue_after_mail

_LATER = 20  # runs of the thread that are searched for a message
_SECONDS_FOR_OWNER = 2.0  # to find the mail. It finds the signal later even so.


class SteeringMessage:
    def __init__(
        self, engine: Engine, plan: Plan, wanted: RunRow, given: Any, limits: Limits | None = None, context: Json = None
    ) -> None:
        """`wanted` is the run that the message would start on an idle thread, with these limits and this context."""
        if not plan.steering:
            raise InvalidInput(f'on_busy="steer" is for an agent, and {plan.name!r} is none. Use "queue", or a signal.')
        self._engine, self._wanted, self._name = engine, wanted, steering_signal(wanted.thread, context)
        value = encode_any(plan.steering.read(given), "the input")
        # The same for each use of a key, so that a repeat can finish what an interrupted call began.
        self._payload = to_payload(records.SentSignal(value, wanted.id, wanted.thread, self._name))
        self._limits, self._has_context = limits._given() if limits else {}, context is not None
        self._may_resume = True  # once only, since the run may fail again before it reads the message

    async def run_to_resume(self) -> RunRow | None:
        """The thread's last run, if its model's turn failed it while a call was waiting, approved or not."""
        engine, backend = self._engine, self._engine.backend

        def look() -> RunRow | None:
            row = backend.last_started(self._wanted.thread)
            if not row or row.status != "failed" or row.holds or row.parent_id or not self._may_join(row):
                return None
            run = engine.catalog.get(row.id)
            if run._was_undone or run._failed_with(LimitExceeded) or not (loaded := load(backend, row.id, Codec())):
                return None
            tasks = loaded.progress.tasks.values()
            # A tool's task that failed would fail again before the model could read the message.
            is_outage = any(task.failures and not task.arg for task in tasks)
            calls = (each for task in tasks for each in task.calls.items())
            has_approval = any(name_in(key) == APPROVE and not is_denial(key, call) for key, call in calls)
            return row if is_outage and (has_approval or any(task.detached for task in tasks)) else None

        return await engine.threads.run(look) if self._may_resume else None

    async def send(self) -> Steered | None:
        """None if there is no run to join. Otherwise that run cannot complete without reading the message."""
        engine, backend = self._engine, self._engine.backend
        to = failed = await self.run_to_resume()
        bell = to_payload(records.Bell(limits=self._limits, resumes=bool(failed)))
        if self._has_context and not failed and not (to := await engine.threads.run(self._run_with_its_context)):
            # An interrupted call with the same key may have left the message for a run that has since ended.
            sent = await engine.threads.run(backend.steered_with, self._wanted.id) if self._wanted.address else None
        else:
            sent = await engine.committer.write(
                backend.steer, self._wanted, self._name, self._payload, bell, engine.clock(), to
            )
        self._may_resume &= not failed
        if sent is None:
            return await self.send() if failed else None

        def look() -> tuple[RunRow, bool, bool]:
            is_unread = any(mail.payload == bell for mail in backend.mail(sent.run_id))
            row = engine.catalog.row(sent.run_id)
            return row, is_unread, backend.is_alive(row.owner)

        give_up = engine.loop.time() + _SECONDS_FOR_OWNER
        while True:
            row, is_unread, has_living_owner = await engine.threads.run(look)
            engine.check_mail(row.root_id)
            if is_unread and row.owner and not has_living_owner and not row.parent_id:
                # One that only seems dead could still complete the run, and never look at its mail.
                await engine.committer.write(backend.depose, row.id, row.owner)
                row = await engine.threads.run(engine.catalog.row, row.id)
            if not (is_unread and has_living_owner) or engine.loop.time() > give_up:
                return sent if row.status in UNFINISHED else await self._after_end(sent)
            await asyncio.sleep(POLL_SECONDS / 10)

    def _may_join(self, row: RunRow) -> bool:
        """It blocks."""
        if not self._has_context:
            return True
        return self._name == steering_signal(row.thread, self._engine.catalog.get(row.id)._contents.context)

    def _run_with_its_context(self) -> RunRow | None:
        """The first unfinished one that does not have to wait for a delay. It blocks."""
        queue = reversed(self._engine.backend.runs(thread=self._wanted.thread, statuses=UNFINISHED))
        return next(filter(self._may_join, takewhile(lambda row: not self._engine.is_delayed(row), queue)), None)

    async def _after_end(self, sent: Steered) -> Steered | None:
        """The run has ended. None if nobody had read the message, which is then taken back."""
        engine, backend = self._engine, self._engine.backend
        if await engine.committer.write(backend.retract, self._wanted, self._name, self._payload):
            return None

        def reader() -> str:
            """A run that began just then may have found the message."""
            later = takewhile(lambda row: row.id != sent.run_id, backend.runs(thread=self._wanted.thread, limit=_LATER))
            for row in later:
                mail = [as_record(row, each) for each in backend.mail(row.id) if each.kind == "signal"]
                for record in (*mail, *(record for _, record in Follower(backend, row.id))):
                    if isinstance(record, records.Signal) and records.SentSignal.of(record.value).id == self._wanted.id:
                        return row.id
            return sent.run_id

        return sent._replace(run_id=await engine.threads.run(reader))

    async def outcome(self, follow: Callable[[Steered], None]) -> Result | None:
        """Send it, and give the run that read it once that has ended or waits. None if there is no run to read it."""
        engine, sent = self._engine, await self.send()
        while sent:
            follow(sent)
            root = await engine.threads.run(engine.catalog.root_of, sent.run_id)
            result = await continue_after_mail(engine, root, None)
            if result.run.id != sent.run_id or result.run.status in ("pending", "running"):
                result = await wait_for_run(engine, sent.run_id, in_queue=True)
            if result.run.status in UNFINISHED or (reader := await self._after_end(sent)) == sent:
                return result
            sent = reader or await self.send()
        return None
