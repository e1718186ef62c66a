"""Checks on what a Runtime is given, for the mistakes that would otherwise fail deep inside it."""

import os
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, get_args

from perdure_checkpoint.codec import brief
from perdure_checkpoint.errors import InvalidInput, did_you_mean
from perdure_graph.definition import takes
from perdure_graph.runs import Limits

from ..store import whole_number

MOST_PRIORITY = 1000  # each priority in use is a queue of its own, which every look at the queue visits
_YEARS_30, _YEARS_1000 = 30 * 365 * 86_400, 1000 * 365 * 86_400


def checked_folder(workspace: object, graphs: object, database: object) -> str | os.PathLike[str]:
    if workspace is None and database is not None:
        workspace = ".perdure"  # which is never made
    if not isinstance(workspace, str | os.PathLike):
        raise InvalidInput(
            f'A Runtime takes its folder first, as in Runtime("workspace", [graph]), not {brief(workspace)}.'
        )
    refuse_url(workspace)
    if not isinstance(graphs, Iterable):
        raise InvalidInput(f"A Runtime's graphs are a list, as in graphs=[graph], not {brief(graphs)}.")
    return workspace


def check_id(kind: str, given: object) -> None:
    if not isinstance(given, str):
        raise InvalidInput(f"A {kind}'s id is needed here, as in {kind}.id, not {brief(given)}.")
    check_text(f"A {kind}'s id", given)


def check_text(what: str, given: object) -> None:
    """For what is looked up. A backend takes None to mean any, and no database takes a lone surrogate."""
    if not isinstance(given, str):
        raise InvalidInput(f"{what} must be text, not {brief(given)}.")
    try:
        given.encode()
    except UnicodeEncodeError:
        raise InvalidInput(f"{what} has a lone surrogate, so it is not UTF-8: {given!a:.80}. Check it.") from None


def check_page(kind: str, before: str | None, limit: int | None) -> None:
    if before is not None:
        check_id(kind, before)
    whole_number("limit", limit)


def checked_limits(given: Limits | None) -> Limits:
    if not isinstance(given, Limits | None):
        raise InvalidInput(f"limits must be a Limits, as in Limits(steps=100), not {brief(given)}.")
    return given or Limits()


def refuse_url(workspace: str | os.PathLike[str]) -> None:
    """Or it would be a folder, named after the password."""
    if {"postgres:", "postgresql:"} & {*Path(workspace).parts}:
        raise InvalidInput("A workspace is a folder. Give the PostgreSQL URL as database=, or as --database.")


def check_choice(what: str, given: object, choices: Any) -> None:
    """`choices` is a `Literal` type."""
    if given not in get_args(choices):
        raise InvalidInput(f"{what} cannot be {given!r}. {did_you_mean(given, get_args(choices))}")


def check_hooks(deps: object, deps_for: object, notify: object) -> None:
    for name, given, argument in (("deps_for", deps_for, "run"), ("notify", notify, "notice")):
        if given is not None and not (callable(given) and takes(given, None)):
            raise InvalidInput(f"{name} is a function of one argument, as in {name}({argument}), not {brief(given)}.")
    if deps is not None and deps_for is not None:
        raise InvalidInput("Give deps or deps_for, not both. deps_for can return what all runs share too.")


def checked_priority(priority: int) -> int:
    if not isinstance(priority, int) or not -MOST_PRIORITY <= priority <= MOST_PRIORITY:
        raise InvalidInput(
            f"priority is a whole number from -{MOST_PRIORITY} to {MOST_PRIORITY}, not {brief(priority)}."
        )
    return int(priority)


def not_before(at: datetime | timedelta | float | None, now: float) -> float | None:
    """The time that `submit(at=)` names, or None if it has passed."""
    if isinstance(at, datetime | timedelta):
        moment: float | None = now + at.total_seconds() if isinstance(at, timedelta) else at.timestamp()
    elif at is None or (isinstance(at, int | float) and at > now - _YEARS_30):  # or else seconds from now were meant
        moment = at
    else:
        raise InvalidInput(
            f"at is a datetime, a timedelta from now, or a timestamp such as time.time() gives, not {brief(at)}."
        )
    if moment is not None and not moment < now + _YEARS_1000:
        raise InvalidInput(f"at must be within a thousand years, not {brief(at)}. A timestamp is in seconds.")
    return float(moment) if moment is not None and moment > now else None
