"""Tells the changes that are a client's own affairs from those that are its node's data.

A replay brings back no token and no connection. So it must not bring back what was set along with one, such as the time
at which the token expires, or the client would not log in again.
"""

import re
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from types import FunctionType
from typing import Any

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


class Logins:
    """What a step's function and its helpers set as they log in or connect."""

    def __init__(self, functions: list[FunctionType], changes: Iterable[Change] | None = None) -> None:
        """The step's own function comes first. Without `changes`, it goes by what the code could do."""
        self._functions, self._helpers = functions, functions[1:]
        self._parts: dict[str, list[FunctionType]] = {}  # by name, the functions that set it as part of a login
        self._beside: dict[str, list[FunctionType]] = {}  # and those that set it and also get a token somewhere
        keys = None if changes is None else {each.name for each in changes if _is_a_key(each)}
        for function in functions:
            if not (names := _names_set_by(function)):
                continue
            own_keys = set(filter(surely_names_a_secret, names)) if keys is None else names & keys
            for name in self._set_with(function, names, own_keys):
                self._parts.setdefault(name, []).append(function)
            for name in names if own_keys or is_login(function) or _gets_a_token(function) else ():
                self._beside.setdefault(name, []).append(function)

    def _set_with(self, function: FunctionType, names: set[str], keys: set[str]) -> set[str]:
        """A branch that skips the step's work, as under `if not self.paid`, is no login though it sets a token."""
        is_helper = function in self._helpers
        if is_helper and _GETS_A_TOKEN.search(function.__name__):
            return names
        found, is_preparation = set[str](), is_helper and _may_log_in(function)
        for branch in (branch_around(function.__code__, key, past_calls=is_preparation) for key in keys):
            if is_preparation or self._leads_to_work(function, branch, keys):
                found |= names & branch.names
            for helper in self._helpers if is_preparation else ():
                found |= _names_set_by(helper) if helper.__name__ in branch.names else set()
        return found

    def _leads_to_work(self, function: FunctionType, branch: Branch, keys: set[str]) -> bool:
        """A payment may also leave a new cookie behind, or make a service's `Session`."""
        if branch.uses_old_value:
            return False
        if branch.tested is None:
            users = (each for each in self._functions if each is not function)
            return function in self._helpers and any(keys.intersection(each.__code__.co_names) for each in users)
        is_for_itself = bool(branch.tested & branch.names & _names_set_by(function))
        return is_for_itself and (branch.is_followed_by_a_call or function in self._helpers)

    def may_set(self, name: str) -> bool:
        return name in self._parts or (name in self._beside and bool(_OF_A_LOGIN.search(name)))

    def may_cache_tokens(self, keys: Sequence[Any]) -> bool:
        """`keys` lead to a change."""
        return self.caches_tokens(keys) or (any(map(is_cache, keys)) and not self._beside.keys().isdisjoint(keys))

    def caches_tokens(self, keys: Sequence[Any]) -> bool:
        """A step that logs in by itself may as well cache its receipts."""
        if not (caches := list(filter(is_cache, keys))):
            return False
        writers = [each for each in self._helpers if not _names_set_by(each).isdisjoint(keys)]
        gets_tokens = any(is_login(each) or (_may_log_in(each) and _gets_a_token(each)) for each in writers)
        return gets_tokens or any(map(_LOGS_IN.search, caches))

    def is_part(self, change: Change, holder: Any) -> bool:
        """Whether it sets a part of a login, in the client whose method logs in. Other objects may expire too."""
        if change.operation != "set":
            return False
        [value], name = change.values, change.name
        setters = [each for each in self._beside.get(name, ()) if _says_logged_in(name, value, each)]
        classes = {cls.__name__ for cls in type(holder).__mro__}
        for function in (*self._parts.get(name, ()), *setters):
            owner = ["<locals>", *function.__qualname__.split(".")][-2]
            if owner in classes or (owner == "<locals>" and _may_log_in(function)):
                return True
        return False


def _may_log_in(function: FunctionType) -> bool:
    """The vaguer names count only for a helper that is seen to get a token."""
    return is_login(function) or bool(_MAY_LOG_IN.fullmatch(function.__name__))


def _names_set_by(function: FunctionType) -> set[str]:
    return {name for _, name in writes_of(function.__code__) if name}


def _is_a_key(change: Change) -> bool:
    """Whether it puts a credential or a connection in place."""
    values = [each for each in change.values if each is not None]
    return bool(values) and (surely_names_a_secret(change.name) or bool(_CONNECTION.search(type(values[0]).__name__)))


def _gets_a_token(function: FunctionType) -> bool:
    code = function.__code__
    own = (*code.co_varnames[code.co_argcount + code.co_kwonlyargcount :], *code.co_consts)
    has_one = any(name in ("token", "access_token") for name in own if type(name) is str)
    return has_one or any(map(_GETS_A_TOKEN.search, (code.co_name, *code.co_names)))


def _says_logged_in(name: str, value: Any, function: FunctionType) -> bool:
    """A flag such as `connected`, or a time at which a login could expire."""
    if type(value) is bool:
        return bool(_OF_A_LOGIN.search(name))
    seconds = value.timestamp() if type(value) is datetime else value
    now = time.monotonic() if "monotonic" in function.__code__.co_names else time.time()
    return type(seconds) in (int, float) and bool(now < seconds <= now + _LONGEST_LOGIN)
