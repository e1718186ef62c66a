"""A tool's `undo=`, as the engine's `Undo`."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from perdure_checkpoint.codec import hints_of
from perdure_graph.calls import Recover
from perdure_graph.definition import Undo

from .parameters import innermost, layers


def declare_undo(name: str, fn: Callable[..., Any], undo: Any, recover: Recover | None) -> Undo | None:
    """An undo that takes `self` is bound to the object of the tool's method. Until there is one, this gives None."""
    if undo is None:
        return None
    method = next((layer for layer in layers(fn) if isinstance(layer, MethodType)), None)
    if not (callable(undo) and _takes_self(undo)):
        return Undo(name, fn, undo, recover, is_bound=bool(method) and isinstance(undo, MethodType))
    if method:
        return Undo(name, fn, undo.__get__(method.__self__), recover, is_bound=True)
    return None if _takes_self(fn) else Undo(name, fn, undo, recover)


def result_type(undo: Undo) -> Any:
    """What the tool says that it returns, or else what its undo says that it takes."""
    return undo.returns if undo.returns is not Any else hints_of(innermost(undo.fn)).get("result", Any)


def _takes_self(fn: Callable[..., Any]) -> bool:
    return next(iter(inspect.signature(fn).parameters), None) == "self"
