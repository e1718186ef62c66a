"""Checks on what callers pass, and the limits that they enforce."""

import reprlib
from datetime import timedelta
from typing import TypeAlias

from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import Address, pack_namespace, pack_text, unpack_namespace, unpack_text

# Not Sequence[str], which a bare string would pass for.
Namespace: TypeAlias = tuple[str, ...] | list[str]

# A namespace and a key together fit an entry of a PostgreSQL index.
MAX_KEY_BYTES = 1024
MAX_NAMESPACE_BYTES = 1024
MAX_NAMESPACE_PARTS = 32
MAX_TTL = timedelta(days=36_500)


def packed_namespace(namespace: Namespace) -> bytes:
    if isinstance(namespace, str):
        raise InvalidInput(f"A namespace is a tuple of strings. Write ({shown(namespace)},), with the comma.")
    if not isinstance(namespace, tuple | list):
        raise InvalidInput(f"A namespace is a tuple of strings, such as ('users', 'ada'), not {shown(namespace)}.")
    if len(namespace) > MAX_NAMESPACE_PARTS:
        raise InvalidInput(f"A namespace has at most {MAX_NAMESPACE_PARTS} parts, not {len(namespace)}. Join some.")
    for part in namespace:
        if not isinstance(part, str):
            raise InvalidInput(
                f"Each part of a namespace is a string, and {shown(part)} is not. Convert it with str()."
            )
    packed = pack_namespace(namespace)
    if len(packed) > MAX_NAMESPACE_BYTES:
        raise InvalidInput(
            f"The namespace {shown(namespace)} takes {len(packed)} bytes, and the limit is {MAX_NAMESPACE_BYTES}. "
            "Use a hash in place of a long part."
        )
    return packed


def packed_key(key: str) -> bytes:
    if not isinstance(key, str):
        raise InvalidInput(f"A key is a string, and {shown(key)} is not. Convert it with str().")
    packed = pack_text(key)
    if len(packed) > MAX_KEY_BYTES:
        raise InvalidInput(
            f"The key {shown(key)} takes {len(packed)} bytes, and the limit is {MAX_KEY_BYTES}. Use a hash of it."
        )
    return packed


def address_of(namespace: Namespace, key: str) -> Address:
    return Address(packed_namespace(namespace), packed_key(key))


def label(address: Address) -> str:
    """An item's name in a message."""
    return f"{unpack_text(address.key)!r} in {unpack_namespace(address.namespace)!r}"


def seconds(ttl: float | timedelta | None) -> float | None:
    if ttl is None:
        return None
    span = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if isinstance(span, bool) or not isinstance(span, int | float) or not 0 < span <= MAX_TTL.total_seconds():
        raise InvalidInput(
            f"ttl is a number of seconds above 0 and within {MAX_TTL.days:,} days, not {shown(ttl)}. "
            "Leave it out to keep the item for good."
        )
    return span


def whole_number(name: str, value: int | None, *, least: int = 0) -> int | None:
    if value is not None and (type(value) is not int or not least <= value < 2**63):
        raise InvalidInput(f"{name} is a whole number from {least} up, or None, not {shown(value)}.")
    return value


def shown(value: object) -> str:
    """A short form of something that may be huge."""
    return reprlib.repr(value)
