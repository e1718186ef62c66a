"""Checks on what a Runtime is given, for the mistakes that would otherwise fail deep inside it."""

import os
from collections.abc import Iterable
from pathlib import Path

from perdure_checkpoint.codec import brief
from perdure_checkpoint.errors import InvalidInput
from perdure_graph.runs import Limits

from ..store import whole_number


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
