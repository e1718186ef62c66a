"""Tells a `@step` which node or step it is called for, on a thread that the node started or gave work to.

Such a thread has none of the node's context variables, and the call would go unrecorded. So once any step is defined,
`Thread.start` and the standard thread pools note who calls them. `Future.result` tells the node's calls when it times
out, since the node may then retry one of them. Outside a node all these do what they did.
"""

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, TypeAlias

from perdure_checkpoint.system import bound, call_soon

from ..calls import Attempt, StepInfo
from ..current import CURRENT, INSIDE_STEP

_Caller: TypeAlias = Attempt | StepInfo | None  # a node's own code, or a step

_SUBMITTED_BY: ContextVar[_Caller] = ContextVar("perdure_submitted_by", default=None)
_LAST_MOMENT = 0.02
_STARTED_BY = "_perdure_started_by"
_SERVE_EVERYONE = ("concurrent.futures.thread", "perdure")  # the modules of pools' threads


def calling_attempt() -> Attempt | None:
    """The attempt that a call would be a step of. None outside a node, and inside a step."""
    caller = _caller()
    return caller if isinstance(caller, Attempt) else None


def calling_step() -> StepInfo | None:
    """The step that a call would be inside."""
    caller = _caller()
    return caller if isinstance(caller, StepInfo) else None


def _caller() -> _Caller:
    step: StepInfo | None = INSIDE_STEP.get()
    if attempt := CURRENT.get():
        return step if attempt.is_inside_step else attempt
    caller = step or _SUBMITTED_BY.get() or getattr(threading.current_thread(), _STARTED_BY, None)
    attempt = caller._attempt if isinstance(caller, StepInfo) else caller
    return None if attempt is None or attempt.task.result else caller  # a thread may outlive its node


def follow_threads() -> None:
    _follow_starts()
    _follow_timeouts()
    _follow_pool(ThreadPoolExecutor, "submit")
    if pools := sys.modules.get("multiprocessing.pool"):
        _follow_pool(
            pools.ThreadPool, "apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"
        )


@cache
def _follow_pool(cls: type, *methods: str) -> None:
    """Each of these takes the function to call as its first argument."""

    def following(give: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(give)
        def give_for_node(self: object, /, *args: Any, **kwargs: Any) -> Any:
            if args and (caller := _caller()):
                args = partial(_work_for, caller, args[0]), *args[1:]
            return give(self, *args, **kwargs)

        return give_for_node

    for name in methods:
        setattr(cls, name, following(getattr(cls, name)))


def _work_for(caller: _Caller, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with bound(_SUBMITTED_BY, caller):
        return fn(*args, **kwargs)


@cache
def _follow_starts() -> None:
    start = threading.Thread.start

    @wraps(start)
    def start_for_node(self: threading.Thread) -> None:
        home = str(getattr(getattr(self, "_target", None), "__module__", ""))
        if not home.startswith(_SERVE_EVERYONE) and (caller := _caller()):
            setattr(self, _STARTED_BY, caller)
        start(self)

    threading.Thread.start = start_for_node  # type: ignore[method-assign]


@cache
def _follow_timeouts() -> None:
    result = Future.result

    @wraps(result)
    def result_for_node(self: Future[Any], timeout: float | None = None) -> Any:
        try:
            return result(self, timeout)
        except TimeoutError:
            if not timeout or self.done() or (attempt := calling_attempt()) is None:
                raise
        call_soon(attempt.loop, _note_timeout, attempt)
        return result(self, _LAST_MOMENT)  # in case its step has just ended, and so is too late to be told

    Future.result = result_for_node  # type: ignore[method-assign]


def _note_timeout(attempt: Attempt) -> None:
    if not attempt.is_over:
        attempt.pacer.note_timeout(attempt.lanes.main)
