"""Checks on what a Runtime is given, for the mistakes that would otherwise fail deep inside it."""

import os
from collections.abc import Iterable
from pathlib import Path

from perdure_checkpoint._bounds import brief
from perdure_checkpoint._errors import InvalidInput
from perdure_graph._limits import Limits


def check_opening(workspace: object, graphs: object) -> None:
    if not isinstance(workspace, str | os.PathLike):
        raise InvalidInput(
            f'A Runtime takes its folder first, as in Runtime("workspace", [graph]), not {brief(workspace)}.'
        )
    refuse_url(workspace)
    if not isinstance(graphs, Iterable):
        raise InvalidInput(f"A Runtime's graphs are a list, as in graphs=[graph], not {brief(graphs)}.")


def check_id(kind: str, given: object) -> None:
    if not isinstance(given, str):
        raise InvalidInput(f"A {kind}'s id is needed here, as in {kind}.id, not {brief(given)}.")


def checked_limits(given: Limits | None) -> Limits:
    if not isinstance(given, Limits | None):
        raise InvalidInput(f"limits must be a Limits, as in Limits(steps=100), not {brief(given)}.")
    return given or Limits()


def refuse_url(workspace: str | os.PathLike[str]) -> None:
    """Or it would be a folder, named after the password."""
    if {"postgres:", "postgresql:"} & {*Path(workspace).parts}:
        raise InvalidInput("A workspace is a folder. Give the PostgreSQL URL as database=, or as --database.")
