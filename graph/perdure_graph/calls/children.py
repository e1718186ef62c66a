"""Child runs, each with its own thread and journal.

Its parent's task drives the child of `ctx.run`. That of `ctx.start` is queued like any root run, and
`ctx.join` waits for it.
"""

import asyncio
from typing import Any, cast
from weakref import WeakKeyDictionary

from perdure_checkpoint.codec import Json, same
from perdure_checkpoint.errors import CorruptJournal, Fenced, InvalidInput, NotFound, StorageError, ThreadBusy
from perdure_checkpoint.journal import missing_child
from perdure_checkpoint.storage import NO_LABELS, UNFINISHED
from perdure_checkpoint.system import shield

from ..definition import Graph
from ..errors import GraphError, IncompatibleGraph, Interrupted, LimitExceeded, ReplayMismatch
from ..progress import JOIN, START_CHILD, name_in, records
from ..runs import Result, Run, RunFailed
from ..state import Values
from .active_call import ActiveCall
from .attempt import Attempt
from .exceptions import describe, rebuild
from .failures import call_anew, still_stands
from .matching import Lane, Likeness
from .mismatches import require_new
from .questions import ask, deadline
from .retries import cleanup_since, note_unsettled, outlast, retried_by, retry_after

MAX_DEPTH = 50
_RUN_CHILD, _TIMED_OUT = "ctx.run ", "TimeoutError"
_BY_INPUT = Likeness("", {}, {})  # which is part of a child's key
_MAY_STAND = (
    "may have taken effect, though its node got no result. The node now starts another with the same input. "
    "Does the earlier run stand for that one too? If not, it is started anew."
)

# The inputs of an attempt's children after an upgrade, cached so that its calls do not each read them all.
_inputs: WeakKeyDictionary[Attempt, dict[str, asyncio.Future[dict[str, Values]]]] = WeakKeyDictionary()


class Child:
    def __init__(self, active: ActiveCall, graph: Graph[Any], given: Any, thread: str | None) -> None:
        self._active, self._graph, self._given, self._thread = active, graph, given, thread
        self._attempt = attempt = active.attempt
        self._parent, self._children = attempt.host, attempt.host.children
        if not isinstance(graph, Graph):
            attempt.fail(GraphError(f"A child run takes a Graph or an Agent, not {graph!r:.60}."))
        if self._parent.depth > MAX_DEPTH:
            attempt.fail(
                GraphError(f"Child runs may nest {MAX_DEPTH} deep, and {graph.name!r} would go deeper. Use a loop.")
            )
        self._key = ""
        self._result: Result | None = None
        self._work: asyncio.Task[Any] | None = None

    async def run(self, call_id: str | None, undoes_nothing: bool) -> Run[Any]:
        await self._find(_RUN_CHILD, call_id, undoes_nothing)
        attempt, key = self._attempt, self._key
        call = await self._active.outcome(key, self._obtain, note_unsettled=self._note_unsettled)
        if call.error:
            raise attempt.note_raised(key, rebuild(self._parent.codec, call.error))
        assert self._result
        run, cause, _ = self._result
        if run.status == "completed":
            return run
        self._note_unsettled()
        raise attempt.note_raised(key, RunFailed(run)) from cause

    def _note_unsettled(self, timed_out: Lane | None = None) -> None:
        if self._attempt.call(self._key).child:
            note_unsettled(self._active, self._key, self._work, _BY_INPUT, timed_out)

    async def start(self, call_id: str | None, undoes_nothing: bool) -> str:
        await self._find(START_CHILD, call_id, undoes_nothing)
        return (await self._active.outcome(self._key, self._queue)).child or ""

    async def _queue(self) -> None:
        attempt, key = self._attempt, self._key
        if not attempt.call(key).result:
            attempt.stop_if_rehearsal()
            attempt.require_running()
            await attempt.shielded(self._create())
        elif not (self._parent.is_rehearsal or attempt.call(key).inherited):
            await self._children.keep_going(attempt.call(key).child or "", self._graph)

    async def _create(self) -> None:
        attempt, key = self._attempt, self._key
        child_id = attempt.call(key).child or attempt.id_for(key)[:20]
        if not attempt.call(key).child:
            attempt.consume_signals()
            attempt.record(key, records.Child(child_id))
        await attempt.commit()
        try:
            await self._children.start(attempt.address(key), child_id, self._graph, self._given, self._thread)
        except (Fenced, CorruptJournal, StorageError) as error:
            attempt.give_up_run(error)
            attempt.suspend()
        except InvalidInput:  # no child exists, so the next try may start one with another input
            attempt.record(key, records.Forget())
            raise
        attempt.record_before_effect(key, records.Result(child_id))

    async def _find(self, kind: str, call_id: str | None, undoes_nothing: bool) -> None:
        attempt, active, graph = self._attempt, self._active, self._graph
        fingerprint = attempt.fingerprints.of([self._given, self._thread])
        key = await active.find(
            kind + graph.name,
            fingerprint,
            call_id=call_id,
            undoes_nothing=undoes_nothing,
            may_retry=kind == _RUN_CHILD,
            doubt=self._doubt,
        )
        if key not in attempt.task.calls and self._thread is None and call_id is None:
            key = await _recorded_before_upgrade(active, name_in(key), graph, self._given) or key
        self._key = key
        if other := await require_new(active, key, is_effect=True):
            prompt = f"The child run {graph.name!r} has no record, but may be {other}. Start it anyway?"
            if not await ask(active, prompt, bool):
                attempt.fail(
                    ReplayMismatch(f"Starting {graph.name!r} was refused. Restore the earlier call, then resume.")
                )
        await self._settle_doubts()

    def _doubt(self, cleanup: str) -> Json:
        prompt = still_stands(f"The child run {self._graph.name!r} ({self._attempt.call(self._key).child})", cleanup)
        return {"kind": "ask", "prompt": prompt, "schema": {"type": "boolean"}}

    async def _settle_doubts(self) -> None:
        """Decide whether to reuse a child or start another, if a clean-up may have undone it or the run was forked."""
        attempt, key, what = self._attempt, self._key, f"The child run {self._graph.name!r}"
        call = attempt.call(key)
        if call.doubt and call.answer:
            if not call.answer[0]:
                call_anew(attempt, key)
            elif not call.fatal:  # or else it is a retry, which has yet to go on with the child
                attempt.record(key, records.Result((call.result or [None])[0]))
        elif (
            call.child
            and (call.fatal or self._join_failed_task(call.child))
            and await self._children.was_undone(call.child)
        ):
            call_anew(attempt, key)
        elif call.inherited and call.child:
            row = await self._children.row(call.child)
            if call.result and (row or call.result[0]):
                return
            is_harmless = row is not None and await self._children.had_no_effect(call.child)
            prompt = (
                f"{what} ({call.child}) began before this run was forked, and may have taken effect. Start it anew? "
                "If not, its result is used, as long as that run has completed and has not been deleted."
            )
            if is_harmless or await ask(self._active, prompt, bool):
                call_anew(attempt, key)
            elif row and row.status == "completed":
                attempt.record(key, records.Result(None))
            else:
                attempt.fail(
                    ReplayMismatch(f"{what} ({call.child}) has no result. Complete it, then resume this fork.")
                )

    def _join_failed_task(self, child_id: str) -> bool:
        attempt = self._attempt
        if not (attempt.task.failed_at and self._key.startswith(START_CHILD)):
            return False
        stem = f"{JOIN}#{attempt.fingerprints.of([child_id])}#"
        return any(call.fatal for key, call in attempt.task.calls.items() if key.startswith(stem))

    async def _retry_earlier_child(self) -> None:
        """Go on with the child that this call retries, unless that one has ended and left no effect."""
        attempt, active, key, children = self._attempt, self._active, self._key, self._children
        while found := retried_by(active, key, _BY_INPUT):
            earlier, is_sure = found
            await outlast(active, key, earlier)
            before = attempt.call(earlier.key)
            if before.inherited or not (row := await children.row(before.child or "")):
                return
            if earlier.key in attempt.pacer.active and row.status != "completed":  # that call still waits for it
                return
            if self._thread and row.status == "failed" and not await children.is_last_of_thread(row):
                return
            has_ended = row.status in ("failed", "cancelled") or (row.status == "completed" and not is_sure)
            if has_ended and (await children.had_no_effect(row.id) or await children.was_undone(row.id)):
                return
            what, cleanup = f"The child run {self._graph.name!r} ({row.id})", cleanup_since(active, earlier)
            is_doubted = cleanup or before.doubt or not is_sure or row.status == "cancelled"
            if not await self._take_over(earlier.key):
                continue
            if is_doubted:
                prompt = retry_after(what, cleanup) if cleanup else f"{what} {_MAY_STAND}"
                attempt.record(key, records.Doubt({"kind": "ask", "prompt": prompt, "schema": {"type": "boolean"}}))
                attempt.has_new_mail = True  # the task asks as it runs again
                attempt.suspend()
            return

    async def _take_over(self, of: str) -> bool:
        """False if another call has done so meanwhile."""
        attempt, earlier = self._attempt, self._attempt.call(of)
        row = await self._children.row(earlier.child or "") if earlier.ended and not earlier.result else None
        failed_run = await self._children.copy(row) if row else None
        attempt.require_running()
        if is_free := not earlier.successor:
            attempt.record_before_effect(self._key, records.TakeOver(of, failed_run=failed_run))
        return is_free

    async def _drive(self, child_id: str, resume: bool) -> Result:
        self._work, address = asyncio.current_task(), self._attempt.address(self._key)
        return await self._children.drive(address, child_id, self._graph, self._given, self._thread, resume=resume)

    async def _obtain(self) -> None:
        """Start or continue the child until it ends. While it waits, so does this call."""
        attempt, key, parent = self._attempt, self._key, self._parent
        if attempt.call(key).error and not attempt.call(key).fatal:
            return
        if (recorded := attempt.call(key).result) and recorded[0]:
            self._result = Result(self._children.from_copy(self._graph, recorded[0]))
            return
        if (recorded_failure := attempt.call(key).failed_run) and not attempt.call(key).fatal:
            self._result = Result(self._children.from_copy(self._graph, recorded_failure))
            return
        if (holder := attempt.task.holder_of(key)) != key and not recorded:  # the node wants this call after all
            await self._take_over(holder)
        elif attempt.unsettled and not (attempt.call(key).child or attempt.call(key).identity):
            await self._retry_earlier_child()
        attempt.require_running()  # nothing would wait for a child that began after the attempt had ended
        child_id, again = attempt.call(key).child or attempt.id_for(key)[:20], attempt.call(key).fatal
        if again or not attempt.call(key).child:
            attempt.consume_signals()
            attempt.record(key, records.Child(child_id))
            parent.flush()  # so that it shares the transaction that creates the child
        call = attempt.call(key)
        while True:
            wakes, exists = call.wakes, call.operation
            try:
                # A child whose row is lost looks like one that never began, and must not begin again.
                if exists and not await self._children.row(child_id):
                    raise missing_child(parent.row, child_id)
                attempt.require_running()  # which it may have ceased to be during that read
                self._result = await attempt.shielded(self._drive(child_id, again))
            except (IncompatibleGraph, CorruptJournal, StorageError) as error:
                parent.stop(error)  # this is not the node's fault, so the run stops and does not fail
                attempt.suspend()
            except ThreadBusy as error:  # recorded, because the thread may be free on a replay
                attempt.record_before_effect(key, records.Error(describe(parent.codec, error) | {"repeatable": True}))
                return
            except Interrupted:  # this process began to let its runs go just before the child would start
                attempt.suspend()
            again, (run, cause, _) = False, self._result
            if not exists and not call.inherited:
                attempt.record(key, records.Note(child_id))
            if isinstance(cause, LimitExceeded):
                attempt.fail(cause)  # the limit is the whole tree's, so no parent may catch it and go on
            if run.status == "completed" and not call.result:
                attempt.record_before_effect(key, records.Result(None))
            elif run.status in ("failed", "cancelled") and not call.ended:
                attempt.record_before_effect(key, records.Ended())
            if run.status in ("completed", "failed", "cancelled"):
                return
            if run.status != "waiting":
                attempt.suspend()
            if (has_doubt := any(each.kind == "unknown_outcome" for each in run.questions)) != call.doubt_below:
                attempt.record(key, records.Note(child_id, doubt_below=has_doubt))
            self._active.note_doubt(has_doubt)
            await self._active.park(key, lambda wakes=wakes: call.wakes != wakes, run._wake)  # type: ignore[misc]
            self._active.note_doubt(False)
            attempt.require_running()


class Join:
    """Its record says only how the wait ended. The child itself is read again by each replay."""

    def __init__(
        self, active: ActiveCall, run_id: str, timeout: float | None = None, until_steered: bool = False
    ) -> None:
        self._active, self._attempt, self._children = active, active.attempt, active.attempt.host.children
        self._run_id, self._timeout, self._until_steered = run_id, timeout, until_steered
        self._key, self._seen = "", cast(Result | None, None)

    async def wait(self) -> Run[Any]:
        attempt, run_id = self._attempt, self._run_id
        if not isinstance(run_id, str):
            attempt.fail(GraphError(f"ctx.join takes the id that ctx.start returned, not {run_id!r:.60}."))
        self._key = key = await self._active.find(JOIN, attempt.fingerprints.of([run_id]))
        call = await self._active.outcome(key, self._obtain)
        if call.error and call.error["type"] == _TIMED_OUT:
            raise attempt.note_raised(key, TimeoutError(call.error["message"]))
        assert self._seen
        if call.error:
            raise attempt.note_raised(key, RunFailed(self._seen.run)) from self._seen.cause
        return self._seen.run

    async def _obtain(self) -> None:
        attempt, key, run_id = self._attempt, self._key, self._run_id
        try:
            if not attempt.call(key).has_outcome:
                await self._await_outcome()
            elif not (call := attempt.call(key)).error or call.error["type"] != _TIMED_OUT:
                self._seen = Result(await self._children.ended(run_id))
        except (IncompatibleGraph, CorruptJournal, StorageError) as error:
            attempt.host.stop(error)
            attempt.suspend()
        except Interrupted:
            attempt.suspend()

    async def _await_outcome(self) -> None:
        attempt, key = self._attempt, self._key
        attempt.stop_if_rehearsal()
        before = attempt.call(key)
        resume = before.fatal and before.error["type"] != _TIMED_OUT
        if before.fatal or key not in attempt.task.calls:
            await self._begin(again=before.fatal)
        call = attempt.call(key)
        while True:
            wakes, watch = call.wakes, self._children.watch(self._run_id, call.until, resume=resume)
            self._seen, resume = await attempt.watching(watch, until_steered=self._until_steered), False
            if self._seen is None:
                return self._record_error(
                    _TIMED_OUT, f"A message came before run {self._run_id} had ended. It goes on."
                )
            run, cause, _ = self._seen
            has_ended = run.status not in UNFINISHED
            if has_ended and (not self._timeout or call.until is None or run.updated_at.timestamp() <= call.until):
                break
            if has_ended or (call.until is not None and attempt.process.clock() >= call.until):
                return self._record_error(_TIMED_OUT, f"Run {run.id} did not end within {self._timeout} seconds.")
            if call.subject:
                until = min(filter(None, (call.until, run._wake)), default=None)
                await self._active.park(key, lambda wakes=wakes: call.wakes != wakes, until)  # type: ignore[misc]
            else:  # listen first and then look again, so that no change is missed
                attempt.record(key, records.Join(self._until_steered, subject=run.id))
                await attempt.commit()
            attempt.require_running()
        if run._failed_with(LimitExceeded) and not attempt.task.undoes and await self._children.is_of_family(run.id):
            attempt.fail(cause or LimitExceeded(str(run.error).partition(": ")[2]))  # the limit is this run's too
        if run.status != "completed":
            return self._record_error("RunFailed", str(RunFailed(run)))
        self._record(records.Result(None))

    async def _begin(self, *, again: bool) -> None:
        attempt, own, row = self._attempt, self._attempt.host.row, await self._children.row(self._run_id)
        if not (row and row.starter_id and row.id != own.root_id) or (row.labels or NO_LABELS) != (
            own.labels or NO_LABELS
        ):
            raise NotFound(
                f"There is no background run {self._run_id!r:.80} to join. Give an id that ctx.start returned."
            )
        attempt.require_running()
        if again:
            attempt.record(self._key, records.Redo())
        attempt.record(self._key, records.Wait(None if self._timeout is None else deadline(attempt, self._timeout)))
        if self._timeout:
            await attempt.commit()

    def _record_error(self, kind: str, message: str) -> None:
        self._record(records.Error({"type": kind, "message": message, "repeatable": True}))

    def _record(self, outcome: records.Result | records.Error) -> None:
        if self._attempt.call(self._key).subject:
            self._attempt.host.mailbox.close(self._attempt.address(self._key))
        self._attempt.record_before_effect(self._key, outcome)


async def _recorded_before_upgrade(active: ActiveCall, name: str, graph: Graph[Any], given: Any) -> str | None:
    """The key of the call that started this child under earlier code, whose input, once migrated, is this one."""
    attempt = active.attempt
    if not (keys := attempt.matcher.unused_of(name)):
        return None
    plan, cached = graph._planned(), _inputs.setdefault(attempt, {})
    try:
        fields = plan.schema.as_input(given := plan.read_input(given))
        state = plan.schema.first(given)
    except InvalidInput:
        return None
    if name not in cached:
        children = {key: attempt.call(key).child or "" for key in keys}
        cached[name] = attempt.host.children.inputs_after_upgrade(plan, children)
    try:
        inputs = await shield(cached[name])
    except (IncompatibleGraph, CorruptJournal, StorageError) as error:
        attempt.host.stop(error)
        attempt.suspend()
    for key, old in inputs.items():
        # A field that is new since then tells no children apart.
        if all(same(old[field], state.get(field)) for field in fields.keys() & old) and key in keys:
            active.adopt(key)
            return key
    return None
