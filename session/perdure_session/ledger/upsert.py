"""The rule that every upsert follows: given fields are written, omitted ones survive, and creation time stands."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import apsw

from perdure_checkpoint.errors import InvalidInput, did_you_mean

from ..history.table import R, Table

_CREATION = ("created_at", "started_at")


def require_fields(fields: Mapping[str, Any], allowed: type) -> None:
    """Refuse a keyword that is not in the `TypedDict`, as Python would for a parameter."""
    for name in fields:
        if name not in allowed.__annotations__:
            raise InvalidInput(
                f"{name!r} is not a field that you can set. {did_you_mean(name, allowed.__annotations__)}"
            )


def upsert(
    con: apsw.Connection,
    table: Table[R],
    key: str,
    old: R | None,
    fields: Mapping[str, Any],
    now: datetime,
    **hidden: Any,
) -> R:
    changes = {"updated_at": now, **fields}
    if old is not None:
        return table.update(con, old, {name: changes[name] for name in changes if name not in _CREATION}, **hidden)
    created = {name: changes["updated_at"] for name in _CREATION if name in table.columns}
    record = table.build({table.key: key, **created, **changes})
    table.insert(con, record, **hidden)
    return record
