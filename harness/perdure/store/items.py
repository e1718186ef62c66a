"""Items, and values on their way to and from stored bytes."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from perdure_checkpoint.codec import MAX_BYTES, Codec, Json, dumps, find_unknown, loads
from perdure_checkpoint.errors import CorruptJournal, NotStorable
from perdure_checkpoint.storage import Address, ItemRow, checksum, unpack_namespace, unpack_text

from .arguments import label
from .errors import UnknownType
from .untyped import as_json, untyped


@dataclass(frozen=True, kw_only=True)
class Item:
    """A stored value as it was when read. Times are UTC. `score` is set by a search by meaning: higher is closer."""

    namespace: tuple[str, ...]
    key: str
    value: Any
    version: int
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None = None
    score: float | None = None


def body_of(value: Any, codec: Codec) -> bytes:
    body = dumps(codec.encode(value))
    if len(body) > MAX_BYTES:
        raise NotStorable(
            f"Cannot store value: it is larger than {MAX_BYTES >> 20} MiB. Keep it in a file, and store its name."
        )
    return body


def checksum_of(address: Address, body: bytes) -> bytes:
    """It covers the address too, so that a value under the wrong key shows as damage."""
    return checksum(address.namespace + b"\xfe" + address.key + b"\xfe", body)


def is_damaged(row: ItemRow) -> bool:
    return checksum_of(row.address, row.body) != row.checksum


def damage_report(row: ItemRow) -> str:
    return f"The store's item {label(row.address)} is damaged. Put it again, delete it, or restore a backup."


def data_of(row: ItemRow) -> Json:
    if is_damaged(row):
        raise CorruptJournal(damage_report(row))
    return loads(row.body)


def value_of(row: ItemRow, codec: Codec | None) -> Any:
    """The value with its types, or as plain JSON when there is no codec."""
    if codec is None:
        return as_json(untyped(data_of(row)))
    value = codec.decode(data_of(row))
    if b'"@"' in row.body and (unknown := find_unknown(value)):
        raise UnknownType(
            f"Cannot read the item {label(row.address)}: {unknown.why}. Give the Store or Runtime a class that fits "
            "in types=[...], or pass plain=True to read the item as JSON."
        )
    return value


def item_of(row: ItemRow, codec: Codec | None, score: float | None = None) -> Item:
    return Item(
        namespace=unpack_namespace(row.namespace),
        key=unpack_text(row.key),
        value=value_of(row, codec),
        version=row.version,
        created_at=datetime.fromtimestamp(row.created_at, UTC),
        updated_at=datetime.fromtimestamp(row.updated_at, UTC),
        expires_at=None if row.expires_at is None else datetime.fromtimestamp(row.expires_at, UTC),
        score=score,
    )
