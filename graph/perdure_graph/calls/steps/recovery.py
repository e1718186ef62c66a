"""Asks a step's `recover` function what became of a call."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from perdure_checkpoint.system import bound

from ...current import INSIDE_STEP
from ...definition import is_async
from ...errors import summary
from ...runs import Outcome
from ..attempt import Attempt
from ..step_info import StepInfo

Recover = Callable[..., Outcome | Awaitable[Outcome | None] | None]


async def ask_recover(
    attempt: Attempt, name: str, key: str, recover: Recover | None, identity: str, operation: str | None
) -> tuple[Outcome | None, str]:
    """What a step's `recover` function says, or else a sentence about why it says nothing."""
    if recover is None:
        return None, ""
    attempt.stop_if_rehearsal()
    known = [identity, operation]
    try:
        inspect.signature(recover).bind(*known)
    except TypeError:
        known.pop()
    try:
        with bound(INSIDE_STEP, StepInfo(name, attempt, key, identity)):  # so that it sees the store as it is now
            outcome: Any = recover(*known) if is_async(recover) else await attempt.process.threads.run(recover, *known)
            outcome = await outcome if inspect.isawaitable(outcome) else outcome
    except Exception as error:
        # Not raised in the node, which would take it for the step's own failure.
        return None, f" Its recover function raised {summary(error)}."
    if not isinstance(outcome, Outcome | None):
        return None, f" Its recover function returned {outcome!r:.60}, which is not an Outcome."
    return outcome, ""
