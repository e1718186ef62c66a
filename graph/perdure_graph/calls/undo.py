"""`ctx.undo`, and the task that takes effects back. It settles each doubt, and then calls each undo as a step."""

from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import UNSET

from perdure_checkpoint.codec import Codec, Json, encode_any, find_unknown, to_plain_json
from perdure_checkpoint.errors import InvalidInput

from ..definition import Undo, is_async
from ..errors import GraphError, ReplayMismatch, summary
from ..progress import DOUBT, JOIN, UNDO, UNDO_STEP, CallState, Effect, records, task_at
from ..redaction import object_at
from ..runs import RunFailed, schema_of
from .active_call import ActiveCall
from .attempt import Attempt
from .children import Join
from .exceptions import reported
from .mismatches import require_new
from .questions import open_question, typed
from .steps import Options, ask_recover, call_step, with_declared


class UndoMissing(Exception):
    """An undo could not even be called."""


async def undo_task(active: ActiveCall) -> None:
    attempt, undoing = active.attempt, active.attempt.host.undoing
    key = await active.find(UNDO, attempt.fingerprints.of([]), has_arguments=False)
    if await require_new(active, key, is_effect=True):
        attempt.fail(
            ReplayMismatch(
                f"Node {attempt.node.name!r} of run {attempt.host.row.id} has gone past this ctx.undo() without "
                "calling it, which would now take back later steps too. Put the call under ctx.patched, then resume."
            )
        )

    async def obtain() -> None:
        if key not in attempt.task.calls:
            attempt.record(key, records.Begin())
            await undoing.until_idle(undoing.start(attempt.task.id, key))
        await active.park(key, lambda: attempt.call(key).result)

    await active.outcome(key, obtain)


def undo_calls(attempt: Attempt) -> dict[str, CallState]:
    return {key: call for key, call in attempt.task.calls.items() if key.startswith(f"{UNDO}#")}


def require_no_skipped_undo(attempt: Attempt) -> None:
    """A node that returns without coming to its `ctx.undo` again would rely on steps that were taken back."""
    for key in undo_calls(attempt).keys() & attempt.matcher.unused.keys():
        attempt.record(key, records.Missed())
        raise ReplayMismatch(
            f"Node {attempt.node.name!r} of run {attempt.host.row.id} undid its steps, and when it ran again it "
            "returned without doing so. Resume it to start it afresh. Work that can fail belongs in a step."
        )


async def undo_effects(attempt: Attempt) -> None:
    """The body of an undo task. It looks again whenever a coroutine of the node has gone on, and at the end."""
    await _outlast_background(attempt)
    effects = await attempt.host.undoing.survey(attempt.task)
    attempt.require_running()
    under_way = _keep_call_under_way(attempt, effects)
    while effects:
        in_doubt = [effect for effect in effects if not effect.result]
        first = [effect for effect in effects if effect.identity == under_way]
        for effect in first or in_doubt or effects:
            await (_undo(attempt, effect) if effect.result else _settle(attempt, effect))
            if attempt.host.undoing.has_gone_on(attempt.task):
                break
        effects, under_way = await attempt.host.undoing.survey(attempt.task), None
        attempt.require_running()


async def _outlast_background(attempt: Attempt) -> None:
    """A background child that has not ended undoes its own steps, before any others are undone.

    It may start another before it hears of that. So this looks again until it finds none that is new.
    """
    seen: set[str] = set()
    while found := await attempt.host.undoing.stop_background(attempt.task, seen):
        seen.update(found)
        if stopping := [run_id for run_id, goes_on in found.items() if goes_on]:
            _keep_call_under_way(attempt, [])
            await attempt.commit()  # or ending an earlier try's listening would end this one's too
        for run_id in stopping:
            with suppress(RunFailed), ActiveCall(attempt) as active:
                await Join(active, run_id).wait()


def _keep_call_under_way(attempt: Attempt, effects: list[Effect]) -> str | None:
    """Forget the calls of earlier tries that need no replay. Returns the effect of the one that is left, if any."""
    awaited = {(effect.identity, bool(effect.result)) for effect in effects}
    under_way = None
    for key, call in list(attempt.task.calls.items()):
        if (call.subject, key.startswith(UNDO_STEP)) in awaited:
            under_way = call.subject
        else:
            if call.question or key.startswith(JOIN):
                attempt.host.mailbox.close(attempt.address(key))
            attempt.record(key, records.Forget())
    return under_way


async def _settle(attempt: Attempt, effect: Effect) -> None:
    """Find out whether a step took effect, from its `recover` function or else from a person."""
    declared, _ = attempt.host.undoing.find(effect)
    with ActiveCall(attempt) as active:
        key = await active.find(DOUBT, attempt.fingerprints.of([]), call_id=effect.identity)
        outcome, trouble = None, ""
        if key not in attempt.task.calls and declared and not effect.call.doubt:
            about = effect.identity, effect.call.operation
            outcome, trouble = await ask_recover(attempt, effect.name, key, declared.recover, *about)
        while not outcome and not attempt.call(key).answer:
            if not attempt.call(key).question:
                attempt.origin(key)["subject"] = effect.identity
                open_question(attempt, key, _question(effect, declared, trouble))
            await attempt.commit_before_effect()
            await active.park(key, lambda: attempt.call(key).question is None)
    if outcome:
        has_happened, value = outcome.kind == "done", encode_any(outcome.value, "the value")
    else:
        answer: Json = (attempt.call(key).answer or [None])[0]
        has_happened, value = answer["outcome"] == "done", answer["value"]
    value = (effect.call.result or [None])[0] if value is None else value
    attempt.host.record(records.Settled(effect.identity, value if has_happened else UNSET))
    if effect.run_id == attempt.host.row.id and not effect.call.has_outcome and not effect.call.fatal:
        # The node may yet replay this step, and must not ask about it again or make it.
        told = records.Result(value) if has_happened else records.Error(reported("It took no effect."))
        told.task, told.key = task_at(effect.address), effect.key
        attempt.host.record_mail(told)
    await attempt.commit()


def _question(effect: Effect, declared: Undo | None, trouble: str) -> Json:
    call = effect.call
    event = (
        f"failed with {call.error['type'].rpartition('.')[2]}: {call.error['message']}"
        if call.error
        else "was cut short"
    )
    doubt = (
        "was followed by a clean-up that may have undone it"
        if call.doubt
        else f"{event.rstrip('.')}, and may have taken effect"
    )
    return {
        "kind": "unknown_outcome",
        "prompt": f"Step {effect.name!r} {doubt}.{trouble} Does its effect stand? If so, it will be undone.",
        "schema": (declared and not call.result and "result" in declared.parameters and schema_of(declared.returns))
        or {},
        "tool": effect.name,
        "arguments": _shown(call),
        "key": effect.identity,
        "operation_id": call.operation,
    }


def _shown(call: CallState) -> Json:
    return to_plain_json({name: Codec().decode_plainly(each) for name, each in call.undo["arguments"].items()})


async def _undo(attempt: Attempt, effect: Effect) -> None:
    declared, codec = attempt.host.undoing.find(effect)
    try:
        fn, options = _prepared(attempt, effect, declared, codec)
    except (GraphError, LookupError, AttributeError) as error:  # a person is asked, as for an undo that raises
        fn, options = partial(_raise, str(error) if isinstance(error, GraphError) else summary(error)), Options()
    options = options._replace(call_id=effect.identity, undo=None, undoes=effect, stable=True, returns=Any)
    is_undone = True
    try:
        await call_step(attempt, f"{UNDO_STEP}{effect.name}"[:500], fn, (), options)
    except Exception:  # a person has said that it failed, and has thereby taken it on
        attempt.require_running()
        is_undone = False
    attempt.host.record(records.Undone(effect.identity, attempt.host.next_order(), effect.name if is_undone else None))


def _prepared(attempt: Attempt, effect: Effect, declared: Undo | None, codec: Codec) -> tuple[Any, Options]:
    """The undo as a function of no arguments, and its options if it is a `@step` itself."""
    if declared is None:
        raise GraphError(
            "this process finds no undo for it. That needs the step, imported at start-up from the module that it was "
            "in, with the same parameters, and around the same values if a function made it"
        )
    if declared.is_rebound:
        raise GraphError("its undo was made in a loop, and closes over a variable that has since moved on")
    if effect.call.unstored and "result" in declared.parameters:
        raise GraphError("its undo needs the step's result, which could not be stored")
    assert effect.result
    stored, codec = effect.call.undo, codec.knowing(declared.annotation)
    values: dict[str, Any] = {name: codec.decode(each) for name, each in stored["arguments"].items()} | {
        "result": codec.decode(effect.result[0])
    }
    if effect.result is not effect.call.result:  # it is as a person or `recover` gave it
        with suppress(InvalidInput):
            values["result"] = typed(codec, effect.result[0], declared.returns)
    values = declared.defaults() | declared.wanted_of(values)
    if unknown := find_unknown(values):
        raise GraphError(f"the undo of step {effect.name!r} cannot be given its arguments: {unknown.why}")
    places = declared.wanted_of(stored.get("places", {}))
    values |= {name: object_at(place, attempt.host.deps) for name, place in places.items()}
    fn = declared.for_object(values.get("self"))
    if "ctx" in declared.parameters:
        values["ctx"] = attempt.process.make_context(attempt, not is_async(fn))
    return with_declared(partial(fn, **values), Options())


def _raise(why: str) -> None:
    raise UndoMissing(f"{why.rstrip('.')}.")
