"""Moves records between pydantic models and the rows of a table with the same field names."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from perdure_checkpoint.errors import InvalidInput, NotFound
from perdure_checkpoint.storage import decode_labels, encode_labels

from .sql import Sql
from .values import stamp, to_json, window

R = TypeVar("R", bound=BaseModel)

_CREATION = ("created_at", "started_at")


class Table(Generic[R]):
    """Names of tables and columns, and `clauses`, come from this package alone. Callers' values are always bound."""

    def __init__(
        self,
        name: str,
        model: type[R],
        noun: str,
        *,
        key: str = "id",
        as_json: Collection[str] = (),
        elsewhere: Collection[str] = (),
        missing: type[NotFound] = NotFound,
    ) -> None:
        self.name = name
        self.noun = noun
        self.key = key
        self.columns = [field for field in model.model_fields if field not in elsewhere]
        self._model = model
        self._as_json = as_json
        self._missing = missing
        self._select = f"SELECT {', '.join(self.columns)} FROM {name}"

    def select(self, con: Sql, clauses: str, values: Sequence[Any] = ()) -> list[R]:
        return [self._record(row) for row in con.execute(f"{self._select} {clauses}", values)]

    def get(self, con: Sql, key: str) -> R | None:
        found = self.select(con, f"WHERE {self.key} = ?", (key,))
        return found[0] if found else None

    def require(self, con: Sql, key: str) -> R:
        if (record := self.get(con, key)) is None:
            raise self.not_found(key)
        return record

    def not_found(self, key: str, place: str = "this workspace") -> NotFound:
        return self._missing(f"There is no {self.noun} {key!r} in {place}. Check the id, or create it first.")

    def page(self, con: Sql, limit: int, offset: int, **equal: str | None) -> tuple[list[R], int]:
        """The rows that pass the filters which are not None, latest update first, and their number."""
        given = {column: value for column, value in equal.items() if value is not None}
        where = "WHERE " + " AND ".join(f"{column} = ?" for column in given) if given else ""
        values = list(given.values())
        order = "ORDER BY updated_at DESC, number DESC LIMIT ? OFFSET ?"
        records = self.select(con, f"{where} {order}", [*values, *window(limit, offset)])
        return records, con.execute(f"SELECT count(*) FROM {self.name} {where}", values).get

    def build(self, fields: Mapping[str, Any]) -> R:
        try:
            return self._model.model_validate(fields)
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc'][:4]))}: {problem['msg']}" for problem in error.errors()[:5]
            )
            raise InvalidInput(f"Cannot store {self.noun} {fields.get(self.key)!r}. {problems}.") from None

    def insert(self, con: Sql, record: R, **hidden: Any) -> None:
        """Add a row. `hidden` sets columns that the record does not show."""
        row = self._row(record, self.columns) | hidden
        marks = ", ".join("?" * len(row))
        con.execute(f"INSERT INTO {self.name} ({', '.join(row)}) VALUES ({marks})", list(row.values()))

    def update(self, con: Sql, old: R, changes: Mapping[str, Any], **hidden: Any) -> R:
        """Validate and write the changes, and return the record as it now stands."""
        new = self.build({**vars(old), **changes})
        if row := self._row(new, changes) | hidden:
            assignments = ", ".join(f"{column} = ?" for column in row)
            con.execute(
                f"UPDATE {self.name} SET {assignments} WHERE {self.key} = ?", [*row.values(), getattr(old, self.key)]
            )
        return new

    def upsert(self, con: Sql, key: str, old: R | None, fields: Mapping[str, Any], now: datetime, **hidden: Any) -> R:
        """Write the given fields. Those that are left out keep their values, and so does the time of creation."""
        changes = {"updated_at": now, **fields}
        if old is not None:
            return self.update(con, old, {name: changes[name] for name in changes if name not in _CREATION}, **hidden)
        created = {name: changes["updated_at"] for name in _CREATION if name in self.columns}
        record = self.build({self.key: key, **created, **changes})
        self.insert(con, record, **hidden)
        return record

    def _row(self, record: R, fields: Collection[str]) -> dict[str, Any]:
        row = {}
        for field in fields:
            value = getattr(record, field)
            if field in self._as_json and value is not None:
                value = to_json(value)
            elif field == "labels":
                value = encode_labels(value or None)
            row[field] = stamp(value) if isinstance(value, datetime) else value
        return row

    def _record(self, row: Sequence[Any]) -> R:
        fields = dict(zip(self.columns, row, strict=True))
        for field in self._as_json:
            if fields[field] is not None:
                fields[field] = json.loads(fields[field])
        if "labels" in fields:
            fields["labels"] = decode_labels(fields["labels"])
        return self._model.model_validate(fields)
