"""Writes, and what each does to the item that it finds."""

import decimal
import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal, Self, TypeAlias

from perdure_checkpoint.codec import Codec
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import Address, ItemRow, StoreWriter, Vector, unpack_namespace, unpack_text

from .arguments import Namespace, address_of, label, seconds, shown, whole_number
from .errors import VersionConflict
from .items import body_of, checksum_of, data_of

Number: TypeAlias = int | float | Decimal

MAX_WRITES = 10_000

_NUMBERS_ONLY = Codec()
# Not the thread's context, which rounds to 28 digits or to whatever the program has set.
_EXACT = decimal.Context(prec=1000, traps=[decimal.Inexact])


@dataclass(frozen=True)
class Write:
    kind: Literal["put", "delete", "increment", "check"]
    address: Address
    value: Any = None
    ttl: float | None = None
    if_version: int | None = None


class Batch:
    """Writes for `Store.apply` to make together: all of them in order, or none. Each method returns the batch."""

    def __init__(self) -> None:
        self._writes: list[Write] = []

    def __len__(self) -> int:
        return len(self._writes)

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: Any,
        *,
        ttl: float | timedelta | None = None,
        if_version: int | None = None,
    ) -> Self:
        """Add a write like `Store.put`. The value is read when the batch is applied."""
        return self._add(Write("put", address_of(namespace, key), value, seconds(ttl), if_version))

    def delete(self, namespace: Namespace, key: str, *, if_version: int | None = None) -> Self:
        """Add a write like `Store.delete`."""
        return self._add(Write("delete", address_of(namespace, key), if_version=if_version))

    def increment(
        self, namespace: Namespace, key: str, by: Number = 1, *, ttl: float | timedelta | None = None
    ) -> Self:
        """Add a write like `Store.increment`."""
        if not _is_number(by):
            raise InvalidInput(f"increment adds a finite int, float or Decimal, not {shown(by)}.")
        return self._add(Write("increment", address_of(namespace, key), by, seconds(ttl)))

    def check(self, namespace: Namespace, key: str, *, if_version: int) -> Self:
        """Make the batch depend on the version of an item that it does not change."""
        if if_version is None:
            raise InvalidInput("check needs a version to compare with. Pass if_version=0 for an item that is absent.")
        return self._add(Write("check", address_of(namespace, key), if_version=if_version))

    def _add(self, write: Write) -> Self:
        whole_number("if_version", write.if_version)
        if len(self._writes) == MAX_WRITES:
            raise InvalidInput(f"A batch holds at most {MAX_WRITES:,} writes. Split it into several.")
        self._writes.append(write)
        return self


def writes_of(batch: Batch) -> list[Write]:
    if not isinstance(batch, Batch):
        raise InvalidInput(f"apply takes a batch, like Batch().put(...).delete(...), not {shown(batch)}.")
    return list(batch._writes)


def perform(writer: StoreWriter, now: float, write: Write, body: bytes, vector: Vector | None) -> Any:
    """Make one write, and return what its method of `Store` does. `body` and `vector` are those of a put."""
    address = write.address
    unconditional = write.kind == "put" and write.if_version is None
    found = None if unconditional else writer.get(address, now)
    version = found.version if found else 0
    if write.if_version is not None and write.if_version != version:
        raise VersionConflict(unpack_namespace(address.namespace), unpack_text(address.key), write.if_version, version)
    expires_at = None if write.ttl is None else now + write.ttl
    match write.kind:
        case "put":
            version = writer.put(address, body, checksum_of(address, body), now, expires_at)
            if vector:
                writer.set_vector(address, version, vector)
            return version
        case "increment":
            total = _sum(found, write.value) if found else write.value
            body = body_of(total, _NUMBERS_ONLY)
            writer.put(address, body, checksum_of(address, body), now, found.expires_at if found else expires_at)
            return total
        case "delete":
            writer.delete(address)
            return found is not None
        case "check":
            return version


def _sum(row: ItemRow, by: Any) -> Number:
    old = _NUMBERS_ONLY.decode(data_of(row))
    refusal = f"Cannot add {shown(by)} to the item {label(row.address)}"
    if not _is_number(old):
        raise InvalidInput(f"{refusal}, which does not hold a finite int, float or Decimal. Put a number there first.")
    kinds = {type(old), type(by)}
    if kinds == {float, Decimal}:
        raise InvalidInput(f"{refusal}: a float and a Decimal do not mix. Add a {type(old).__name__} or an int.")
    with suppress(ArithmeticError):
        total: Number = _EXACT.add(old, by) if Decimal in kinds else old + by
        if _is_number(total):
            return total
    raise InvalidInput(f"{refusal}: the sum has too many digits for its type. Count in ints, which have no limit.")


def _is_number(value: Any) -> bool:
    if type(value) is Decimal:
        return value.is_finite()
    return type(value) is int or (type(value) is float and math.isfinite(value))
