"""`History`, which joins the operations of history and the ledger, and the means to call one on a workspace's path."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import apsw

from .atomic import StrPath
from .history import Costs, Imports, Messages, Retention, Search
from .ledger import Events, Recovery, Runs

__all__ = ["History", "as_function", "with_connection", "with_transaction"]

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)


class History(Messages, Search, Costs, Imports, Retention, Runs, Events, Recovery):
    """A workspace's session history and run ledger, on one open database that threads may share.

    Each operation is one transaction, unless it is called inside `with_transaction`.
    """


class _Opened(threading.local):
    def __init__(self) -> None:
        self.histories: dict[Path, History] = {}


_opened = _Opened()


@contextmanager
def _open_for_call(workspace: StrPath) -> Iterator[History]:
    """The workspace's history, open just for this call, so that no hidden handle outlives a fork or a deleted folder.

    A call inside `with_transaction` gets that block's handle: a second one would wait for the block's own lock.
    """
    histories, key = _opened.histories, Path(workspace).resolve()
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
def with_connection(workspace: StrPath) -> Iterator[apsw.Connection]:
    """A connection to the history database, for your own SQL. Each statement commits by itself."""
    with _open_for_call(workspace) as history, history.with_connection() as con:
        yield con


@contextmanager
def with_transaction(workspace: StrPath) -> Iterator[apsw.Connection]:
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
