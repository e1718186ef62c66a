"""Reads a value into *leaves*: a short hash for each scalar that it leads to, leaving out what is known to vary."""

import io
import re
import time
import zlib
from collections.abc import Mapping, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from datetime import datetime
from enum import Enum
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, Protocol, TypeAlias
from uuid import UUID

from perdure_checkpoint.codec import WRITERS, canonical_bytes

from ...current import is_our_module
from ...introspection import attributes_of, changing_attributes, package_of

Leaves: TypeAlias = dict[str, str]

_MOST_READ, _MOST_KEPT, _DEEPEST = 100, 12, 5  # for each variable: values, separate leaves, and levels
_LEAST_SHARE = 8  # of those values, for each of several containers
_MOST_BYTES = 1024 * 1024  # of one text or array; of a larger one, the two ends are read
_IDS = ("id", "pk", "_id", "uuid")
# Narrower than the pattern for redaction: a name that matches here no longer tells two calls apart.
_CREDENTIAL = re.compile(
    r"(^|_)(api_?key|secret(_key)?|password|passwd|credentials?|auth|authorization|headers|cookies|jwt"
    r"|(access|api|auth|bearer|refresh|session)_token)$",
    re.IGNORECASE,
)
_TRACE_ID = re.compile(r"(^|_)(correlation|trace|span)_?id$", re.IGNORECASE)
_STATUS_FIELD = re.compile(r"status|state|stage|phase|error|updated|modified|etag|ed(_at|_on|_by)?$", re.IGNORECASE)
_ACCOUNT_HEADER = re.compile(r"account|tenant|customer|merchant|organi[sz]ation|behalf", re.IGNORECASE)
_TEMPORARY = re.compile(r"(?<=[/\\])tmp[a-z0-9_]{8}\b")  # as `tempfile` names things
_RESOURCE_PACKAGES = ("asyncio", "threading", "queue", "concurrent", "multiprocessing", "logging", "unittest")


class NodeScope(Protocol):
    def is_long_lived(self, value: Any) -> bool: ...

    def is_users(self, cls: type) -> bool: ...


def is_credential(name: object) -> bool:
    return isinstance(name, str) and bool(_CREDENTIAL.search(name))


def is_incidental(name: object) -> bool:
    """Whether a name marks a credential or a trace id, which can change between tries of the same call."""
    return is_credential(name) or (isinstance(name, str) and bool(_TRACE_ID.search(name)))


def is_scalar(value: Any) -> bool:
    return value is None or type(value) in WRITERS or issubclass(type(value), str | int | float | bytes | Enum)


def leaves_of_scalar(value: Any) -> Leaves:
    return {"0": digest} if (digest := _hash_of_scalar(value)) else {}


def leaves_of(value: Any, scope: NodeScope, used: frozenset[str], *, shallow: bool) -> Leaves:
    """`used` has the names that the step mentions, and so the methods that it may call."""
    leaves: Leaves = {}
    # It may be shared with threads that change it, or be a library's mapping that fails when it is read.
    with suppress(Exception):
        _Reader(scope, used, 1 if shallow else _DEEPEST).read("", value, leaves, _DEEPEST)
    return _shortened(leaves)


class _IsClient(Exception):
    """Raised inside a library's object that holds a connection or a lock. It is a client, so it is not read."""


class _Reader:
    def __init__(self, scope: NodeScope, used: frozenset[str], levels: int) -> None:
        self._scope, self._used, self._floor, self._budget = scope, used, _DEEPEST - levels, _MOST_READ
        self._in_library = 0
        self._has_resource = False

    def read(self, path: str, value: Any, leaves: Leaves, level: int) -> None:
        self._budget -= 1
        cls = type(value)
        if is_scalar(value):
            leaves.update({path: digest} if (digest := _hash_of_scalar(value)) else {})
        elif isinstance(value, type | ModuleType | FunctionType) or _is_our_class(cls):
            pass
        elif package_of(cls.__module__) in _RESOURCE_PACKAGES or (path and self._scope.is_long_lived(value)):
            self._found_resource()
        elif (data := _bytes_of(value)) is not None:
            leaves[path] = _hash(data)
        elif level <= self._floor:
            pass
        elif isinstance(value, Mapping):
            entries = dict(islice(value.items(), _MOST_READ))
            if len(entries) == 1:
                leaves[f"{path}{{"] = _hash(canonical_bytes(*entries))
            self._read_fields(path, entries, leaves, level)
        elif isinstance(value, AbstractSet):
            members = frozenset(value if len(value) < _MOST_READ else ())
            leaves[f"{path}{{{len(value)}"] = _hash(canonical_bytes(members))
        elif (fields := _contents(value)) is not None:
            self._read_fields(path, fields, leaves, level)
        elif self._scope.is_users(cls):
            self._read_user_object(path, value, leaves, level)
        else:
            self._read_library_object(path, value, leaves, level)

    def _read_fields(self, path: str, fields: dict[Any, Any], leaves: Leaves, level: int) -> None:
        if any(fields.get(name) is not None and is_scalar(fields[name]) for name in _IDS):
            fields = {name: value for name, value in fields.items() if identifies_row(name, value)}
        names = [name for name in fields if type(name) is int or (is_scalar(name) and not is_incidental(name))]
        containers = [name for name in names if not is_scalar(fields[name])]
        for name in names:  # scalars first, and then a share for each container, so that no long list hides the rest
            if is_scalar(fields[name]):
                self._read_within(self._budget, f"{path}.{name}", fields[name], leaves, level)
        for index, name in enumerate(containers):
            share = self._budget if self._in_library else max(self._budget // (len(containers) - index), _LEAST_SHARE)
            self._read_within(min(share, self._budget), f"{path}.{name}", fields[name], leaves, level)

    def _read_within(self, budget: int, path: str, value: Any, leaves: Leaves, level: int) -> None:
        if budget <= 0 and self._in_library:
            raise _IsClient
        if budget > 0:
            kept, self._budget = self._budget - budget, budget
            try:
                self.read(path, value, leaves, level - 1)
            finally:
                self._budget += kept

    def _read_user_object(self, path: str, value: Any, leaves: Leaves, level: int) -> None:
        cls: type = type(value)
        by_step, by_any = changing_attributes(cls, self._used), changing_attributes(cls)
        had_resource, self._has_resource = self._has_resource, False
        own = {path: _hash(cls.__name__.encode())}
        self._read_fields(path, {k: v for k, v in attributes_of(value).items() if k not in by_step}, own, level)
        # A client may have been used elsewhere, and its token is a credential. A card's token says which card.
        dropped = by_any if self._has_resource else frozenset[str]()
        dropped |= {name for name in ("token", "_token") if self._has_resource or by_step or name in by_any}
        prefixes = tuple(f"{path}.{name}." for name in dropped)
        leaves.update({where: leaf for where, leaf in own.items() if not f"{where}.".startswith(prefixes)})
        self._has_resource |= had_resource

    def _read_library_object(self, path: str, value: Any, leaves: Leaves, level: int) -> None:
        fields, own = attributes_of(value), dict[str, str]()
        if not hasattr(value, "__dict__") and not fields:
            self._found_resource()
            return
        self._in_library += 1
        try:
            self._read_fields(path, fields, own, level)
            leaves.update(own)
        except _IsClient:
            if self._in_library > 1:
                raise
            self._has_resource = True
        finally:
            self._in_library -= 1
        if isinstance(headers := fields.get("headers", fields.get("_headers")), Mapping):
            leaves.update(
                {f"{path}:{k}": _hash(canonical_bytes(v)) for k, v in headers.items() if _ACCOUNT_HEADER.search(str(k))}
            )

    def _found_resource(self) -> None:
        self._has_resource = True
        if self._in_library:
            raise _IsClient


def _contents(value: Any) -> dict[Any, Any] | None:
    """The items of a sequence, a database's row, a table or the like, which keeps them in no attribute."""
    cls = type(value)
    if isinstance(value, Sequence):
        names = getattr(value, "_fields", None) or (value.keys() if hasattr(cls, "keys") else None)  # type: ignore[attr-defined]
        if names:
            return dict(zip(names, value, strict=False))
        last = {len(value) - 1: value[-1]} if len(value) > _LEAST_SHARE else {}
        return last | dict(enumerate(islice(value, _MOST_READ)))
    if hasattr(cls, "__array__") and getattr(value, "shape", None):
        first = value[:_MOST_READ]
        labels = [label for label in first.index if isinstance(label, str)] if hasattr(cls, "iloc") else []
        cells = first.__array__().ravel()[:_MOST_READ].tolist()
        return dict(enumerate(labels[:_LEAST_SHARE] + cells))
    if isinstance(value, re.Match):
        return {"match": value[0]}
    if isinstance(value, io.IOBase) and not value.closed:
        if isinstance(value, io.StringIO | io.BytesIO):
            return {"content": value.getvalue() or None}
        if isinstance(name := getattr(value, "name", None), str | PurePath):
            return {"name": name}
    if hasattr(cls, "itertext"):  # an XML element
        return {"tag": value.tag, "attributes": value.attrib, "text": value.text, "children": value[:_MOST_READ]}
    return None


def identifies_row(name: Any, value: Any) -> bool:
    """Whether a field identifies a row. Steps may change its status, and an id is not enough after a join."""
    if name in _IDS or (isinstance(name, str) and name.endswith("_id")):
        return is_scalar(value) and value != ""
    return isinstance(value, str | UUID) and value != "" and not _STATUS_FIELD.search(str(name))


def _is_our_class(cls: type) -> bool:
    """Perdure's own objects, other than its records of data, such as an `Item` or a `Message`."""
    is_data = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__pydantic_fields__")
    return is_our_module(cls.__module__) and not is_data


def _hash_of_scalar(value: Any) -> str | None:
    """None for values that do not identify a call: None itself, and a reading of the clock."""
    if type(value) is str or isinstance(value, PurePath):
        text = str(value)
        ends = text if len(text) <= _MOST_BYTES else text[: _MOST_BYTES // 2] + text[-_MOST_BYTES // 2 :]
        return _hash((_TEMPORARY.sub("", ends) if "tmp" in ends else ends).encode(errors="surrogatepass"))
    if value is None or _is_now(value):
        return None
    return _hash(_bytes_of(value) if isinstance(value, bytes) else canonical_bytes(value))  # type: ignore[arg-type]


def _is_now(value: Any) -> bool:
    if type(value) is float:
        return round(value, 4) != value and min(abs(value - time.time()), abs(value - time.monotonic())) < 3600
    return type(value) is datetime and value.microsecond > 0 and abs(datetime.now(value.tzinfo) - value).seconds < 60


def _bytes_of(value: Any) -> bytes | None:
    """The content of an array, unless it holds addresses."""
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        return None
    with view:
        if "O" in view.format:
            return None
        if view.nbytes <= _MOST_BYTES or not view.c_contiguous:
            return view.tobytes()
        with view.cast("B") as flat:
            return bytes(flat[: _MOST_BYTES // 2]) + bytes(flat[-_MOST_BYTES // 2 :])


def _hash(data: bytes) -> str:
    return f"{zlib.crc32(data):x}"


def _shortened(leaves: Leaves) -> Leaves:
    """Each path as a hash. Past a dozen, the rest make one leaf, which counts when both calls have the same paths."""
    items = list(leaves.items())
    if rest := items[_MOST_KEPT:]:
        items[_MOST_KEPT:] = [(" ".join(path for path, _ in rest), _hash(" ".join(v for _, v in rest).encode()))]
    return {_hash(path.encode(errors="surrogatepass")): value for path, value in items}
