"""Tells the changes that are a client's own affairs from those that are its node's data.

A replay brings back no token and no connection. So it must not bring back what was set along with one, such as the time
at which the token expires, or the client would not log in again.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from types import FunctionType
from typing import Any, NamedTuple

from ...writes import Branch, branch_around, writes_of
from .credentials import surely_names_a_secret
from .objects import Change

_CONNECTION = re.compile(
    r"(^|_|(?=[A-Z]))(?i:http|client|session|conn|connection|pool|engine|socket|channel|transport|lock)$"
)
_GETS_A_TOKEN = re.compile(r"^_*(do_|re)?(log_?in|sign_?in|authenticate|(get|fetch|refresh|renew)_\w*token)$", re.I)
_LOGS_IN = re.compile(r"log_?in|sign_?in|(^|_)(re)?(auth(enticate)?|connect|token|bearer|session|client)($|_)", re.I)
_MAY_LOG_IN = re.compile(r"_*(ensure(_ready)?|refresh|(get_)?headers)")
_OF_A_LOGIN = re.compile(r"expir|(^|_)(exp|ready|authed)$|connected|(logged|signed)_in|authenticated", re.I)
_OF_UPKEEP = re.compile(
    r"(^|_)(calls|requests|tries|attempts|retries|logs?|audit|stats|metrics|last_(call|request|response|used)\w*)$",
    re.I,
)
_LONGEST_LOGIN = 86_400  # seconds


def is_cache(name: Any) -> bool:
    return type(name) is str and name.lower().endswith(("cache", "caches"))


def is_upkeep(name: str) -> bool:
    """Whether nobody need be asked if a change to this is lost."""
    return bool(_OF_UPKEEP.search(name) or _CONNECTION.search(name))


def is_login(function: FunctionType) -> bool:
    return bool(_LOGS_IN.search(function.__name__))


class _Setter(NamedTuple):
    """A function that sets some name, and gets a token or a connection."""

    function: FunctionType
    is_same_branch: bool  # it does both under one condition
    is_login: bool  # and that branch does nothing but log in


class Logins:
    """What a step's function and its helpers set as they log in or connect."""

    def __init__(self, functions: list[FunctionType], changes: Iterable[Change] | None = None) -> None:
        """The step's own function comes first. Without `changes`, it goes by what the code could do."""
        self._functions, self._helpers = functions, functions[1:]
        self._setters = defaultdict[str, list[_Setter]](list)
        keys = None if changes is None else {each.name for each in changes if _is_a_key(each)}
        for function in functions:
            names = _names_set_by(function)
            own_keys = set(filter(surely_names_a_secret, names)) if keys is None else names & keys
            only_logs_in = function in self._helpers and bool(_GETS_A_TOKEN.search(function.__name__))
            if own_keys or only_logs_in or any(map(_GETS_A_TOKEN.search, function.__code__.co_names)):
                for name in names:
                    self._setters[name].append(_Setter(function, only_logs_in, only_logs_in))
            for key in own_keys:
                self._read_branch(function, key)

    def _read_branch(self, function: FunctionType, key: str) -> None:
        is_preparation = function in self._helpers and _may_log_in(function)
        branch = branch_around(function.__code__, key, past_calls=is_preparation)
        is_all = is_preparation or self._leads_to_work(function, branch, key)
        for name in _names_set_by(function) & branch.names:
            self._setters[name].append(_Setter(function, branch.tested is not None, is_all))
        called = (each for each in self._helpers if is_preparation and each.__name__ in branch.names)
        for name in set[str]().union(*map(_names_set_by, called)):
            self._setters[name].append(_Setter(function, is_same_branch=True, is_login=True))

    def _leads_to_work(self, function: FunctionType, branch: Branch, key: str) -> bool:
        """The work itself, as under `if not self.paid`, may also leave a new cookie or a service's `Session` behind."""
        if branch.uses_old_value:
            return False
        if branch.tested is None:
            users = (each for each in self._functions if each is not function)
            return function in self._helpers and any(key in each.__code__.co_names for each in users)
        is_for_itself = bool(branch.tested & branch.names & _names_set_by(function))
        return is_for_itself and (branch.is_followed_by_a_call or function in self._helpers)

    def may_set(self, name: str) -> bool:
        return any(each.is_login or _OF_A_LOGIN.search(name) for each in self._setters.get(name, ()))

    def is_part(self, change: Change, holder: Any) -> bool:
        """Whether it sets a part of a login, in the client whose method logs in. Other objects may expire too."""
        if change.operation != "set":
            return False
        [value], is_named = change.values, bool(_OF_A_LOGIN.search(change.name))
        classes = {cls.__name__ for cls in type(holder).__mro__}
        for function, is_same_branch, is_part in self._setters.get(change.name, ()):
            owner = ["<locals>", *function.__qualname__.split(".")][-2]
            is_own = owner in classes or (owner == "<locals>" and _may_log_in(function))
            is_expiry = (is_named or is_same_branch) and _is_soon(value, function)
            if is_own and (is_part or is_expiry or (is_named and type(value) is bool)):
                return True
        return False

    def caches_tokens(self, keys: Sequence[Any]) -> bool:
        """`keys` lead to a change. A step that logs in by itself may as well cache its receipts."""
        if not (caches := list(filter(is_cache, keys))):
            return False
        writers = _writers_of(keys, self._helpers)
        gets_tokens = any(is_login(each) or (_may_log_in(each) and _has_a_token(each)) for each in writers)
        return gets_tokens or any(map(_LOGS_IN.search, caches))

    def may_cache_tokens(self, keys: Sequence[Any]) -> bool:
        writers = _writers_of(keys, self._functions) if any(map(is_cache, keys)) else []
        return any(is_login(each) or _has_a_token(each) for each in writers)


def _writers_of(keys: Sequence[Any], functions: list[FunctionType]) -> list[FunctionType]:
    return [each for each in functions if not _names_set_by(each).isdisjoint(keys)]


def _may_log_in(function: FunctionType) -> bool:
    """The vaguer names count only for a helper that is seen to get a token."""
    return is_login(function) or bool(_MAY_LOG_IN.fullmatch(function.__name__))


def _names_set_by(function: FunctionType) -> set[str]:
    return {name for _, name in writes_of(function.__code__) if name}


def _is_a_key(change: Change) -> bool:
    """Whether it puts a credential or a connection in place."""
    values = [each for each in change.values if each is not None]
    return bool(values) and (surely_names_a_secret(change.name) or bool(_CONNECTION.search(type(values[0]).__name__)))


def _has_a_token(function: FunctionType) -> bool:
    code = function.__code__
    own = (*code.co_varnames[code.co_argcount + code.co_kwonlyargcount :], *code.co_consts)
    has_one = any(name in ("token", "access_token") for name in own if type(name) is str)
    sets_one = any(map(surely_names_a_secret, _names_set_by(function)))
    return has_one or sets_one or any(map(_GETS_A_TOKEN.search, code.co_names))


def _is_soon(value: Any, function: FunctionType) -> bool:
    """Whether it is a time at which a login could expire."""
    is_date = type(value) is datetime and abs(value.year - time.gmtime().tm_year) < 2  # `datetime.min` has no timestamp
    seconds = value.timestamp() if is_date else value
    now = time.monotonic() if "monotonic" in function.__code__.co_names else time.time()
    return type(seconds) in (int, float) and bool(now < seconds <= now + _LONGEST_LOGIN)
