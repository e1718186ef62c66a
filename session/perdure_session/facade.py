"""`History`, which joins the operations of history and the ledger, and the means to call one on a workspace's path."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from .atomic import StrPath
from .database import Store, folder_of, outlasting_restarts
from .history import Costs, Imports, Messages, Retention, Search
from .ledger import Events, Recovery, Runs

__all__ = ["History", "as_function", "with_connection", "with_transaction"]

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)


class History(Messages, Search, Costs, Imports, Retention, Runs, Events, Recovery):
    """Session history and the run ledger, in a workspace's folder or at a PostgreSQL URL.

    Threads may share it. Each operation is one transaction, unless it is called inside `with_transaction`.
    """


def _retried(operation: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(operation)
    def call(self: History, /, *args: Any, **kwargs: Any) -> Any:
        if self.workspace is not None:
            return operation(self, *args, **kwargs)
        args, kwargs = tuple(map(_repeatable, args)), {name: _repeatable(each) for name, each in kwargs.items()}
        return outlasting_restarts(self, lambda: operation(self, *args, **kwargs))

    return call


def _repeatable(argument: Any) -> Any:
    return list(argument) if isinstance(argument, Iterator) else argument


for _name, _operation in inspect.getmembers(History, inspect.isfunction):
    if not _name.startswith("_") and not hasattr(Store, _name):
        setattr(History, _name, _retried(_operation))


class _Opened(threading.local):
    def __init__(self) -> None:
        self.histories: dict[object, History] = {}


_opened = _Opened()


@contextmanager
def _open_for_call(workspace: StrPath) -> Iterator[History]:
    """The workspace's history, open just for this call, so that no hidden handle outlives a fork or a deleted folder.

    A call inside `with_transaction` gets that block's handle: a second one would wait for the block's own lock.
    """
    histories, key = _opened.histories, folder.resolve() if (folder := folder_of(workspace)) else workspace
    if key in histories:
        yield histories[key]
        return
    with History(workspace) as history:
        histories[key] = history
        try:
            yield history
        finally:
            del histories[key]


@contextmanager
def with_connection(workspace: StrPath) -> Iterator[Any]:
    """A connection to the history database, for your own SQL. Each statement commits by itself."""
    with _open_for_call(workspace) as history, history.with_connection() as con:
        yield con


@contextmanager
def with_transaction(workspace: StrPath) -> Iterator[Any]:
    """Take the write lock, then commit at the end or roll back on an error. This thread's functions join in."""
    with _open_for_call(workspace) as history, history.with_transaction() as con:
        yield con


class _WorkspaceFunction(Protocol[P, T_co]):
    def __call__(self, workspace: StrPath, *args: P.args, **kwargs: P.kwargs) -> T_co: ...


def as_function(method: Callable[Concatenate[History, P], T_co]) -> _WorkspaceFunction[P, T_co]:
    """A method of `History` as a function that takes the workspace first."""

    @functools.wraps(method, assigned=("__name__", "__doc__"))
    def function(workspace: StrPath, *args: P.args, **kwargs: P.kwargs) -> T_co:
        with _open_for_call(workspace) as history:
            return method(history, *args, **kwargs)

    signature = inspect.signature(method)
    first, *rest = signature.parameters.values()
    shown: Any = function
    shown.__signature__ = signature.replace(parameters=[first.replace(name="workspace", annotation=StrPath), *rest])
    shown.__module__, shown.__qualname__ = "perdure_session", method.__name__
    return function
