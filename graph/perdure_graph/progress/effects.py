"""The steps of a run that have an undo, and what is known of whether each took effect."""

from collections.abc import Iterator
from typing import NamedTuple

from perdure_checkpoint.codec import Json

from .call_fold import REPORTED, UNDO_STEP, CallState, address_of, call_id, name_in, task_at
from .fold import WHOLE_RUN, Progress


class Effect(NamedTuple):
    run_id: str
    address: str
    call: CallState
    settled: list[Json] | None = None  # the result that a person or `recover` gave, once it was in doubt
    undo_began: bool = False  # in a run that was cancelled before it knew how that went

    @property
    def key(self) -> str:
        return self.address.partition("/")[2]

    @property
    def name(self) -> str:
        return name_in(self.key)

    @property
    def identity(self) -> str:
        """Its idempotency key."""
        return self.call.identity or call_id(self.run_id, task_at(self.address), self.key)

    @property
    def result(self) -> list[Json] | None:
        """None while it is in doubt."""
        call = self.call
        if self.settled:
            return self.settled
        if call.answer and not call.unstored:
            return call.result if call.answer[0]["value"] is None and call.result else [call.answer[0]["value"]]
        return None if call.doubt else call.result


def effects_of(run_id: str, progress: Progress, scope: int = WHOLE_RUN) -> Iterator[Effect]:
    """Those of one task or of all that took effect, or may have. Some may have been undone since."""
    return (each for each in _own_steps(run_id, progress, scope) if not _took_no_effect(each.call))


def without_effect(run_id: str, progress: Progress) -> Iterator[Effect]:
    """The steps with an undo that are known to have taken no effect so far."""
    steps = _own_steps(run_id, progress, WHOLE_RUN)
    return (each for each in steps if _took_no_effect(each.call) or not progress.settled.get(each.identity, True))


def _own_steps(run_id: str, progress: Progress, scope: int) -> Iterator[Effect]:
    """A step that a fork shares with its source is the source's alone to undo, and so are the steps inside it."""
    unfinished = ((address_of(t.id, key), call) for t in progress.tasks.values() for key, call in t.calls.items())
    for address, call in (*progress.undoable.items(), *unfinished):
        is_wanted = call.undo and scope in (WHOLE_RUN, task_at(address))
        if is_wanted and progress.shared.keys().isdisjoint([call.identity, *call.undo.get("within", ())]):
            yield Effect(run_id, address, call)


def undos_begun(progress: Progress) -> Iterator[tuple[str, str, CallState]]:
    """The identity and name of each effect whose undo an unfinished task has started, and the call of that undo."""
    for task in progress.undos.values():
        for key, call in task.calls.items():
            if call.subject and key.startswith(UNDO_STEP):
                yield call.subject, name_in(key).removeprefix(UNDO_STEP), call


def _took_no_effect(call: CallState) -> bool:
    if call.answer and not call.unstored:
        return bool(call.answer[0]["outcome"] != "done")
    return bool(call.error and (call.untaken or call.error["type"] == REPORTED))
