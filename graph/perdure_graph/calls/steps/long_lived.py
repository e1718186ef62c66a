"""Knows which steps have run in this process. A module's objects lack what a step did to them in any other."""

from collections import OrderedDict
from typing import Any, NamedTuple

from ...current import is_our_module
from ...introspection import changed_names, functions_of
from ...reach import reach_of
from ...writes import names_tested, writes_of, writes_to_globals
from ..attempt import Attempt
from .clients import is_cache, is_upkeep
from .credentials import may_name_a_secret

_MOST_REMEMBERED = 100_000
_made_here = OrderedDict[str, bool]()


def note_made_here(call_id: str) -> bool:
    """This process has a call's changes in its long-lived objects. False if it had them already."""
    is_new = _made_here.pop(call_id, True)
    _made_here[call_id] = False
    if len(_made_here) > _MOST_REMEMBERED:
        _made_here.popitem(last=False)
    return is_new


class LongLivedWrites(NamedTuple):
    """What a step's own code writes to in a module, in a class, or in an object of either whose method it is."""

    attempt: Attempt
    key: str
    fn: Any
    names: set[str]

    def note_made(self) -> None:
        note_made_here(self._id())

    def are_missed(self) -> bool:
        """Whether this process has not run the step, and the node or the step decides something by what it wrote."""
        if self._id() in _made_here:
            return False
        own = list(functions_of([self.fn]))
        rebound = set[str]().union(*(changed_names(each.__code__, "GLOBAL") for each in own))  # as a lazy client is
        tested = set[str]().union(*(names_tested(each.__code__) for each in own)) - rebound
        helpers = reach_of(self.fn).functions
        for function in reach_of(self.attempt.node.fn).functions:
            tested |= (
                set() if function in helpers or is_our_module(function.__module__) else names_tested(function.__code__)
            )
        return not all(is_upkeep(name) or is_cache(name) or may_name_a_secret(name) for name in self.names & tested)

    def _id(self) -> str:
        return f"writes of {self.attempt.id_for(self.key)}"


def writes_by(attempt: Attempt, key: str, fn: Any, args: tuple[Any, ...]) -> LongLivedWrites | None:
    names = set[str]()
    for code in (function.__code__ for function in functions_of([fn])):
        names |= writes_to_globals(code)
        if own := {name for bases, name in writes_of(code) if name and not bases.isdisjoint(code.co_varnames[:1])}:
            owner = getattr(fn, "__self__", args[0] if args else None)
            of_class = vars(type(owner)).keys() - getattr(owner, "__dict__", own)
            names |= own if attempt.captures.is_long_lived(owner) else own & of_class
    return LongLivedWrites(attempt, key, fn, names) if names else None
