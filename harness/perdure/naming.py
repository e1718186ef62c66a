"""Tracebacks and pickles name an error by its module. That should be where users import it, which never changes."""

from collections.abc import Iterable

from perdure_checkpoint.errors import PerdureError


def name_errors(module: str, exported: Iterable[object]) -> None:
    for thing in exported:
        if isinstance(thing, type) and issubclass(thing, PerdureError):
            thing.__module__ = module
