"""Keeps a fault in telemetry, or in the user's processors and exporters, from reaching a run."""

import functools
import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("perdure")
_reported: set[type] = set()


def harmless(fn: Callable[P, T]) -> Callable[P, T | None]:
    """Return None in place of raising. Each class of exception is logged once."""

    @functools.wraps(fn)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return fn(*args, **kwargs)
        except Exception as error:
            if type(error) not in _reported:
                _reported.add(type(error))
                log.warning("Telemetry failed, so some of it may be missing. Runs are not affected.", exc_info=True)
            return None

    return guarded
