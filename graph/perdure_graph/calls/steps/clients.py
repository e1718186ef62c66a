"""Tells the changes that are a client's own affairs from those that are its node's data. Names are all that shows it.

A replay brings back no token and no connection. So it must not bring back what says that there is one, such as the time
at which the token expires, or the client would not log in again.
"""

import re
from collections.abc import Callable, Iterable
from datetime import datetime
from types import FunctionType
from typing import Any

from ...reach import writes_of
from .credentials import may_name_a_secret, surely_names_a_secret
from .objects import Change

_CONNECTION = re.compile(r"(http|client|session|conn|connection|pool|engine|socket|channel|transport|lock)$", re.I)
_LOGS_IN = re.compile(r"log_?in|sign_?in|(^|_)(re)?(auth(enticate|orize)?|connect|token|session|client)($|_)", re.I)
_GETS_A_TOKEN = re.compile(r"log_?in$|sign_?in$|authenticate$|(get|fetch|refresh|renew)_\w*token$", re.I)
_OF_A_LOGIN = re.compile(
    r"expir|(^|_)(exp|ttl|ready|authed)$|valid_(until|to|for)|(token|issued|refreshed)_(at|time)|connected"
    r"|(logged|signed)_in|authenticated|initiali[sz]ed",
    re.I,
)
_OF_UPKEEP = re.compile(r"(^|_)(calls|requests|tries|attempts|retries|log|logs|audit|stats|metrics|last_\w+)$", re.I)


def is_cache(name: Any) -> bool:
    """One may hold anything, secrets too, and its client fills it again."""
    return type(name) is str and name.lower().endswith(("cache", "caches"))


def is_upkeep(name: str) -> bool:
    """Whether nobody need be asked if a step that was cut short may have changed this."""
    return bool(_OF_UPKEEP.search(name) or _CONNECTION.search(name)) or is_cache(name)


def is_login(function: FunctionType) -> bool:
    return bool(_LOGS_IN.search(function.__name__))


class Logins:
    """What some functions set as they log in or connect."""

    def __init__(self, functions: Iterable[FunctionType], changes: Iterable[Change] = ()) -> None:
        connections = {each.name for each in changes if any(_CONNECTION.search(type(v).__name__) for v in each.values)}
        self._setters: dict[str, list[FunctionType]] = {}
        for function in functions:
            names = {name for _, name in writes_of(function.__code__) if name}
            sets_a_secret = any(map(surely_names_a_secret, filter(may_name_a_secret, names)))
            if sets_a_secret or names & connections or any(map(_GETS_A_TOKEN.search, function.__code__.co_names)):
                for name in names:
                    self._setters.setdefault(name, []).append(function)

    def may_set(self, name: str) -> bool:
        return name in self._setters and bool(_OF_A_LOGIN.search(name))

    def says_logged_in(self, change: Change, holder: Callable[[], Any]) -> bool:
        """Whether it sets a flag or a time of the client whose method logs in. Other objects may expire too."""
        if change.operation != "set" or change.name not in self._setters:
            return False
        classes = {cls.__name__ for cls in type(holder()).__mro__}
        is_flag_or_time = any(type(value) in (bool, float, datetime) for value in change.values)
        for function in self._setters[change.name]:
            owner = ["<locals>", *function.__qualname__.split(".")][-2]
            is_own = owner in classes or (owner == "<locals>" and is_login(function))
            if is_own and (_OF_A_LOGIN.search(change.name) or (is_login(function) and is_flag_or_time)):
                return True
        return False
