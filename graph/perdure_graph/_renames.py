"""Keeps an effect from being repeated under a new name.

A call with no record is new work, unless its task has records of effects that the code no longer comes to: it may be
one of those, renamed. The first time, that fails the run, so that the name can be restored. If the run is resumed as it
is, a person is asked about each such call.
"""

from perdure_checkpoint._backend import Backend
from perdure_checkpoint._codec import loads
from perdure_checkpoint._reading import Following

from ._attempt import Attempt
from ._errors import ReplayMismatch
from ._matching import name_in


async def former_names(attempt: Attempt, key: str) -> str:
    """What a call that must not be repeated may have been called before, in words. Empty if it is surely new."""
    engine, keys = attempt.execution.engine, []
    for other in await attempt.records.passed_over(key):
        child = attempt.call(other).child
        if not child or not await engine.threads.run(had_no_effect, engine.backend, child):
            keys.append(other)
    attempt.require_running()
    names = " or ".join(sorted({repr(name_in(other)) for other in keys}))
    if unreported := [other for other in keys if not attempt.call(other).missed]:
        for other in unreported:
            attempt.record("missed", other)
        attempt.fail(
            ReplayMismatch(
                f"Node {attempt.task.activation.node!r} of run {attempt.execution.row.id} called {name_in(key)!r}, "
                f"which has no record, and did not replay its record of {names}, so this could repeat an effect under "
                "a new name. Restore the earlier name and order, then resume; or resume with this code, and the run "
                "will ask whether to make the call."
            )
        )
    return names


def had_no_effect(backend: Backend, run_id: str | None) -> bool:
    """Whether a child and its descendants began no step that must not be repeated. Pruned records could hide one."""
    after = 0
    if run_id is None:
        return False
    if backend.run(run_id) and any(s.base for run in backend.tree(run_id).runs for s in backend.snapshots(run.thread)):
        return False
    following = Following(backend, midway=False)
    while records := backend.follow(after, 1000, run_id):
        following.check(records)
        if any(loads(record.body)["k"] == "call" for record in records):
            return False
        after = records[-1].offset
    return True
