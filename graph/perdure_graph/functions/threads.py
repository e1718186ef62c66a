"""Tells a `@step` which node it is called for, on a thread that the node started or gave work to.

Such a thread has none of the node's context variables, and the call would go unrecorded. So once any step is defined,
`ThreadPoolExecutor.submit` and `Thread.start` note who calls them. Outside a node they do what they did.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from ..calls import Attempt
from ..current import CURRENT

_SUBMITTED_BY: ContextVar[Attempt | None] = ContextVar("perdure_submitted_by", default=None)
_STARTED_BY = "_perdure_started_by"
_SERVE_EVERYONE = ("concurrent.futures.thread", "perdure")  # the modules of the threads of pools


def calling_attempt() -> Attempt | None:
    """The attempt that a call would be a step of. None outside a node, and inside a step."""
    attempt: Attempt | None = CURRENT.get()
    if attempt is None:
        attempt = _SUBMITTED_BY.get() or getattr(threading.current_thread(), _STARTED_BY, None)
        if attempt is None or attempt.task.result:  # the thread has outlived the node
            return None
    return None if attempt.is_inside_step else attempt


@cache
def follow_threads() -> None:
    submit: Callable[..., Future[Any]] = ThreadPoolExecutor.submit
    start = threading.Thread.start

    @wraps(submit)
    def submit_for_node(self: ThreadPoolExecutor, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        if (attempt := calling_attempt()) is None:
            return submit(self, fn, *args, **kwargs)

        def work() -> Any:
            token = _SUBMITTED_BY.set(attempt)
            try:
                return fn(*args, **kwargs)
            finally:
                _SUBMITTED_BY.reset(token)

        return submit(self, work)

    @wraps(start)
    def start_for_node(self: threading.Thread) -> None:
        home = str(getattr(getattr(self, "_target", None), "__module__", ""))
        if not home.startswith(_SERVE_EVERYONE) and (attempt := calling_attempt()):
            setattr(self, _STARTED_BY, attempt)
        start(self)

    ThreadPoolExecutor.submit, threading.Thread.start = submit_for_node, start_for_node  # type: ignore[method-assign,assignment]
