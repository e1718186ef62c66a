"""The standard library's immutable values that JSON lacks, each as a tag and a JSON payload."""

import base64
import ipaddress
import pathlib
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import TzInfo

Moment = TypeVar("Moment", datetime, time)


def is_standard_zone(zone: tzinfo | None) -> bool:
    """Whether a zone comes back as it is. Another library's comes back as the standard library's equivalent."""
    return zone is None or isinstance(zone, timezone | TzInfo) or (isinstance(zone, ZoneInfo) and bool(zone.key))


def is_time_of_a_library(cls: type) -> bool:
    """Whether a class derives from one of the standard library's times, as those of pandas and pendulum do."""
    return cls not in WRITERS and issubclass(cls, date | time | timedelta)


def as_standard_time(value: date | time | timedelta) -> date | time | timedelta:
    """The equal standard value, or `ValueError`. It uses the base's methods, which a subclass may have changed."""
    standard: date | time | timedelta
    if isinstance(value, datetime):
        standard = datetime.combine(datetime.date(value), datetime.timetz(value))
    elif isinstance(value, date):
        standard = date.fromordinal(date.toordinal(value))
    elif isinstance(value, time):
        standard = time(value.hour, value.minute, value.second, value.microsecond, value.tzinfo, fold=value.fold)
    else:
        standard = timedelta.__pos__(value)
    if value != standard:
        raise ValueError(
            f"no {type(standard).__name__} is equal to this {type(value).__name__}. Round it to microseconds, or use "
            "None if it stands for no time"
        )
    return standard


def _with_standard_zone(value: Moment) -> Moment:
    """The same wall time and offset: in the IANA zone of the same name if there is one, and else at a fixed offset."""
    zone, offset = value.tzinfo, value.utcoffset()
    # pytz has the name in an attribute. dateutil shows only the file that it read.
    file = re.fullmatch(r"tzfile\('(?:.*/zoneinfo/)?(.+)'\)", repr(zone))
    with suppress(LookupError, OSError, TypeError, ValueError):
        named = ZoneInfo(file[1] if file else getattr(zone, "zone", ""))
        for fold in (value.fold, 1 - value.fold):  # pytz tells a repeated hour by the zone, and not by `fold`
            if (same := value.replace(tzinfo=named, fold=fold)).utcoffset() == offset:
                return same
    if offset is None:
        raise ValueError(f"its time zone, a {type(zone).__name__}, gives it no offset. Use zoneinfo.ZoneInfo")
    with suppress(NotImplementedError):  # a zone need not have a name
        if name := value.tzname():
            return value.replace(tzinfo=timezone(offset, name))
    return value.replace(tzinfo=timezone(offset))


def _write_zone(zone: tzinfo | None) -> Any:
    if isinstance(zone, ZoneInfo):
        return zone.key
    if zone is None or (offset := zone.utcoffset(None)) is None:
        return None
    name = zone.tzname(None) if isinstance(zone, timezone) else None
    return [offset.total_seconds(), *([name] if name not in (None, timezone(offset).tzname(None)) else [])]


def _read_zone(stored: Any) -> tzinfo | None:
    if stored is None:
        return None
    return ZoneInfo(stored) if isinstance(stored, str) else timezone(timedelta(seconds=stored[0]), *stored[1:])


def _write_moment(value: Moment) -> list[Any]:
    value = value if is_standard_zone(value.tzinfo) else _with_standard_zone(value)
    return [value.replace(tzinfo=None).isoformat(), _write_zone(value.tzinfo), value.fold]


def _read_moment(cls: type[datetime] | type[time]) -> Callable[[Any], Any]:
    return lambda stored: cls.fromisoformat(stored[0]).replace(tzinfo=_read_zone(stored[1]), fold=stored[2])


def _write_bytes(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _write_address(value: object) -> str:
    """All in hex for IPv6. Later Pythons end a mapped address with its IPv4 form, which would change a fingerprint."""
    dotted = r"(?<=:)(\d+)\.(\d+)\.(\d+)\.(\d+)"
    return re.sub(dotted, lambda m: f"{int(m[1]) << 8 | int(m[2]):x}:{int(m[3]) << 8 | int(m[4]):x}", str(value))


_ADDRESSES = [getattr(ipaddress, f"IPv{n}{kind}") for n in (4, 6) for kind in ("Address", "Network", "Interface")]
_TABLE: list[tuple[str, type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    # These three are tagged only when JSON would not carry them: huge, not finite, or with a lone surrogate.
    ("int", int, hex, lambda stored: int(stored, 16)),
    ("float", float, repr, float),
    (
        "str",
        str,
        lambda value: _write_bytes(value.encode(errors="surrogatepass")),
        lambda stored: base64.b64decode(stored).decode(errors="surrogatepass"),
    ),
    ("bytes", bytes, _write_bytes, base64.b64decode),
    ("complex", complex, repr, complex),
    ("decimal", Decimal, str, Decimal),
    ("fraction", Fraction, str, lambda stored: Fraction(*map(int, stored.split("/")))),
    ("uuid", UUID, str, UUID),
    ("date", date, date.isoformat, date.fromisoformat),
    ("datetime", datetime, _write_moment, _read_moment(datetime)),
    ("time", time, _write_moment, _read_moment(time)),
    ("timedelta", timedelta, lambda d: [d.days, d.seconds, d.microseconds], lambda stored: timedelta(*stored)),
    ("path", type(pathlib.Path()), str, pathlib.Path),
    ("posixpath", pathlib.PurePosixPath, str, pathlib.PurePosixPath),
    ("windowspath", pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    *((cls.__name__.lower(), cls, _write_address, cls) for cls in _ADDRESSES),
]

WRITERS = {cls: (tag, write) for tag, cls, write, _ in _TABLE}
READERS = {tag: read for tag, _, _, read in _TABLE}
