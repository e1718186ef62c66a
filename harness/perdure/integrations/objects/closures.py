"""What the tools of an agent close over. Only a tool that its node has made can hold that node's variables."""

import functools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple, Self

from perdure_graph.introspection import codes_in
from perdure_graph.reach import reach_of

from ...agents import CallingNode
from .pictures import encoded, is_users

_DEEPEST = 5  # of functions that hold functions


def this_try(node: CallingNode) -> object:
    """Stands for this try of the node, and does not refer to it."""
    return node.memory.setdefault("this try", object())


def kept_id(node: CallingNode, value: Any) -> int:
    """An `id` that is not used again in this try. The node's memory cannot hold an object, which may refer to it."""
    node._attempt.outliving.setdefault("kept for agents", {})[id(value)] = value
    return id(value)


class Makeup(NamedTuple):
    """An agent's functions as they are when a run of it begins."""

    code: dict[str, Any]  # by the tool's name
    variables: dict[str, tuple[int, Any]]  # where each is held, and its value
    changed: Collection[str]  # the variables that tools have changed so far

    def other_tools(self, earlier: Self) -> list[str]:
        return [name for name in self.code | earlier.code if self.code.get(name) != earlier.code.get(name)]

    def other_variables(self, earlier: Self) -> list[str]:
        pairs = ((key, ours, earlier.variables.get(key, ours)) for key, ours in self.variables.items())
        differing = (
            (key.rpartition(" ")[2], ours[0] == theirs[0]) for key, ours, theirs in pairs if ours[1] != theirs[1]
        )
        return sorted({name for name, is_shared in differing if not (is_shared and name in self.changed)})


class Closures:
    def __init__(self, node: CallingNode, agent_is_new: bool) -> None:
        """`agent_is_new` says that this try of the node has built the agent."""
        self._node, self._agent_is_new = node, agent_is_new

    def changeable(self, fn: Any) -> dict[str, Any]:
        """A tool's `self`, and the cells of the variables that it shares with its node, by name."""
        return self._node._attempt.captures.changeable(fn) if self._is_the_nodes(fn) else {}

    def plain_values(self, functions: Iterable[Any]) -> dict[str, Any]:
        """By name. A library's object says nothing of a job, nor does one that was there before the node began."""
        found: dict[str, Any] = {}
        for name, _, value in (each for fn in functions for each in self._variables(fn)):
            is_plain = type(value).__module__.partition(".")[0] in sys.stdlib_module_names or is_users(
                self._node, value
            )
            is_shared = not isinstance(value, str | int | float) and self._node.is_long_lived(value)
            if is_plain and not is_shared and not isinstance(value, FunctionType | MethodType | type):
                while found.setdefault(name, value) is not value:  # another tool has a variable of this name
                    name += "'"
        return found

    def makeup(self, functions: Mapping[str, Any], changed: Collection[str]) -> Makeup:
        variables = {
            f"{tool} {name}": (kept_id(self._node, holder), self._frozen(value))
            for tool, fn in functions.items()
            for name, holder, value in self._variables(fn)
        }
        return Makeup({tool: self._code(fn) for tool, fn in functions.items()}, variables, changed)

    def _code(self, fn: Any, depth: int = 0) -> Any:
        """Equal for two functions that differ in nothing but their variables."""
        if depth < _DEEPEST and self._is_the_nodes(fn):
            if isinstance(fn, functools.partial):
                return self._code(fn.func, depth + 1)
            if isinstance(fn, MethodType):
                return self._code(fn.__func__, depth + 1)
            if isinstance(fn, FunctionType):
                defaults = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
                return fn.__code__, id(fn.__globals__), [self._frozen(each, depth + 1) for each in defaults]
        return kept_id(self._node, fn)

    def _frozen(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, FunctionType | MethodType | functools.partial):
            return self._code(value, depth)
        is_shared = not isinstance(value, str | int | float) and self._node.is_long_lived(value)
        return kept_id(self._node, value) if is_shared or (data := encoded(value)) is ... else [data]

    def _variables(self, fn: Any) -> Iterator[tuple[str, Any, Any]]:
        """The name, holder and value of each."""
        if isinstance(fn, functools.partial) and self._is_the_nodes(fn):
            bound = {f"argument_{index}": value for index, value in enumerate(fn.args)} | fn.keywords
            yield from ((name, value, value) for name, value in bound.items())
        for name, holder in self.changeable(fn).items():
            with suppress(ValueError):  # it has yet to be assigned
                yield name, holder, holder.cell_contents if type(holder) is CellType else holder

    def _is_the_nodes(self, fn: Any) -> bool:
        if not callable(fn) or self._agent_is_new:
            return callable(fn)
        if not (isinstance(fn, FunctionType) and fn.__closure__):
            return False
        memory = self._node.memory
        if "inner functions" not in memory:
            tops = (each.__code__ for each in reach_of(self._node._attempt.node.fn).functions)
            memory["inner functions"] = {code for top in tops for code in codes_in(top, set()) if code is not top}
        return fn.__code__ in memory["inner functions"]
