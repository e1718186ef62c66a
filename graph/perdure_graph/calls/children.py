"""`ctx.run`: a child run, which has its own thread and journal and is driven by its parent's task."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

from perdure_checkpoint.codec import Json, same
from perdure_checkpoint.errors import CorruptJournal, InvalidInput, StorageError, ThreadBusy
from perdure_checkpoint.journal import missing_child

from ..definition import Graph
from ..errors import GraphError, IncompatibleGraph, Interrupted, LimitExceeded, ReplayMismatch
from ..progress import name_in, records
from ..runs import Result, Run, RunFailed
from ..state import Values
from .active_call import ActiveCall
from .attempt import Attempt
from .exceptions import describe, rebuild
from .failures import call_anew, still_stands
from .mismatches import require_new
from .questions import ask

MAX_DEPTH = 50

# The inputs of an attempt's children after an upgrade, cached so that its calls do not each read them all.
_inputs: WeakKeyDictionary[Attempt, dict[str, asyncio.Future[dict[str, Values]]]] = WeakKeyDictionary()


class Child:
    def __init__(self, active: ActiveCall, graph: Graph[Any], given: Any, thread: str | None) -> None:
        self._active, self._graph, self._given, self._thread = active, graph, given, thread
        self._attempt = attempt = active.attempt
        self._parent, self._children = attempt.host, attempt.host.children
        if not isinstance(graph, Graph):
            attempt.fail(GraphError(f"ctx.run takes a Graph or an Agent, not {graph!r:.60}."))
        if self._parent.depth > MAX_DEPTH:
            attempt.fail(
                GraphError(f"Child runs may nest {MAX_DEPTH} deep, and {graph.name!r} would go deeper. Use a loop.")
            )
        self._key = ""
        self._result: Result | None = None

    async def run(self, call_id: str | None, undoes_nothing: bool) -> Run[Any]:
        attempt, active, graph = self._attempt, self._active, self._graph
        fingerprint = attempt.fingerprints.of([self._given, self._thread])
        key = await active.find(
            f"ctx.run {graph.name}", fingerprint, call_id=call_id, undoes_nothing=undoes_nothing, doubt=self._doubt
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
        if (call := await active.outcome(key, self._obtain)).error:
            raise attempt.note_raised(key, rebuild(self._parent.codec, call.error))
        assert self._result
        run, cause, _ = self._result
        if run.status == "completed":
            return run
        raise attempt.note_raised(key, RunFailed(run)) from cause

    def _doubt(self, cleanup: str) -> Json:
        prompt = still_stands(f"The child run {self._graph.name!r} ({self._attempt.call(self._key).child})", cleanup)
        return {"kind": "ask", "prompt": prompt, "schema": {"type": "boolean"}}

    async def _settle_doubts(self) -> None:
        """Decide whether to reuse a child or start another, if a clean-up may have undone it or the run was forked."""
        attempt, key, what = self._attempt, self._key, f"The child run {self._graph.name!r}"
        call = attempt.call(key)
        if call.doubt and call.answer:
            if call.answer[0]:
                attempt.record(key, records.Result((call.result or [None])[0]))
            else:
                call_anew(attempt, key)
        elif call.fatal and call.child and await self._children.was_undone(call.child):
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

    async def _obtain(self) -> None:
        """Start or continue the child until it ends. While it waits, so does this call."""
        attempt, key, parent = self._attempt, self._key, self._parent
        if attempt.call(key).error and not attempt.call(key).fatal:
            return
        if (recorded := attempt.call(key).result) and recorded[0]:
            self._result = Result(self._children.from_copy(self._graph, recorded[0]))
            return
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
                self._result = await attempt.shielded(
                    self._children.drive(
                        attempt.address(key), child_id, self._graph, self._given, self._thread, resume=again
                    )
                )
            except (IncompatibleGraph, CorruptJournal, StorageError) as error:
                parent.stop(error)  # this is not the node's fault, so the run stops and does not fail
                attempt.suspend()
            except ThreadBusy as error:  # recorded, because the thread may be free on a replay
                attempt.record_before_effect(key, records.Error(describe(parent.codec, error) | {"repeatable": True}))
                return
            except Interrupted:  # the Runtime began to close just before the child would start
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
            await self._active.park(key, lambda wakes=wakes: call.wakes != wakes, run._wake)  # type: ignore[misc]
            attempt.require_running()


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
        inputs = await asyncio.shield(cached[name])
    except (IncompatibleGraph, CorruptJournal, StorageError) as error:
        attempt.host.stop(error)
        attempt.suspend()
    for key, old in inputs.items():
        # A field that is new since then tells no children apart.
        if all(same(old[field], state.get(field)) for field in fields.keys() & old) and key in keys:
            active.adopt(key)
            return key
    return None
