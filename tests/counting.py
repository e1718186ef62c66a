"""Counts the rows that an operation reads from the journal's database. Unlike its time, that is the same every time."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

on_both = pytest.mark.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)

_SIZES = {
    "_rows": len,
    "read": lambda stored: 1 + len(stored.records),
    "tree": lambda tree: len(tree.everyone),
    "brief_tree": lambda tree: len(tree.everyone),
    # These are asked on a timer, so how often depends on the machine.
    **dict.fromkeys(("owned", "is_alive"), lambda found: 0),
}


@dataclass
class Count:
    rows: int = 0


@contextmanager
def counting(rt):
    """For a `Runtime` or an `AsyncRuntime`. History is copied whenever its thread gets to it, so that is left out."""
    backend, count, depth = getattr(rt, "_async", rt)._backend, Count(), threading.local()

    def counted(method, size):
        def call(*args, **options):
            depth.now = getattr(depth, "now", 0) + 1
            try:
                found = method(*args, **options)
            finally:
                depth.now -= 1
            if not depth.now and threading.current_thread().name != "perdure-history":
                count.rows += size(found)
            return found

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name, size in _SIZES.items():
            patch.setitem(vars(backend), name, counted(getattr(backend, name), size))
        yield count
