"""The differences between two values that are plain JSON."""

from typing import Any, Literal, NamedTuple


class Change(NamedTuple):
    """For `appended`, `after` holds only the new items."""

    path: list[str]
    kind: Literal["added", "removed", "replaced", "appended"]
    before: Any
    after: Any


def changes(before: Any, after: Any, path: tuple[str, ...] = ()) -> list[Change]:
    if isinstance(before, dict) and isinstance(after, dict):
        found = [Change([*path, key], "removed", value, None) for key, value in before.items() if key not in after]
        for key, value in after.items():
            found += (
                changes(before[key], value, (*path, key))
                if key in before
                else [Change([*path, key], "added", None, value)]
            )
        return found
    if type(before) is type(after) and before == after:
        return []
    if isinstance(before, list) and isinstance(after, list) and after[: len(before)] == before:
        return [Change(list(path), "appended", None, after[len(before) :])]
    return [Change(list(path), "replaced", before, after)]
