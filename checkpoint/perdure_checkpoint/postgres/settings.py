"""What a database URL says. It may hold a password, so no message here repeats any part of one that is malformed."""

import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ..errors import InvalidInput

_FORM = "postgresql://user:password@host:5432/database"
_URL = re.compile(r"postgres(?:ql)?://(?:[^@/?]*@)?[^@\0]*")
_SCHEMA = re.compile(r"(?!pg_)[a-z_][a-z0-9_]{0,62}")
_RANGES = {"lease": (0.1, 86_400), "patience": (0, 86_400), "pool": (1, 1000)}
# So that a server which has vanished is noticed in half a minute, and not after the system's two hours.
_DEFAULTS = {
    "connect_timeout": 10,
    "fallback_application_name": "perdure",
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}


@dataclass(frozen=True)
class Settings:
    connection: dict[str, Any] = field(repr=False)
    schema: str = "perdure"
    lease: float = 15.0
    patience: float = 60.0
    pool: float = 8

    def __str__(self) -> str:
        host, port, database = (self.connection.get(key) or "" for key in ("host", "port", "dbname"))
        return f"PostgreSQL at {host or 'its default address'}{port and f':{port}'}{database and f'/{database}'}"

    def scrub(self, message: str) -> str:
        """A message of the server or the driver, on one line and with no secret in it."""
        for key in ("password", "sslpassword"):
            if secret := self.connection.get(key):
                message = message.replace(secret, "***")
        return " ".join(message.split()).rstrip(".")


def parse(url: str) -> Settings:
    """Take Perdure's own parameters out of a URL, and leave the others to libpq."""
    if not _URL.fullmatch(url := url.strip()):
        raise _malformed()
    base, _, query = url.partition("?")
    ours: dict[str, Any] = {}
    theirs = []
    for pair in filter(None, query.split("&")):
        name, _, value = pair.partition("=")
        if name == "schema":
            ours[name] = _schema(unquote(value))
        elif name in _RANGES:
            ours[name] = _number(name, unquote(value))
        else:
            theirs.append(pair)
    with suppress(psycopg.Error, UnicodeError):
        given = conninfo_to_dict(f"{base}?{'&'.join(theirs)}" if theirs else base)
        if re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):  # or else it is a password that lacks its host
            return Settings(_DEFAULTS | _which_host(given) | given | {"client_encoding": "UTF8"}, **ours)
    raise _malformed()


def _which_host(given: dict[str, Any]) -> dict[str, Any]:
    """Of several hosts libpq takes the first that answers, which may be a standby."""
    hosts = given.get("hostaddr") or given.get("host") or os.environ.get("PGHOST", "")
    return {"target_session_attrs": os.environ.get("PGTARGETSESSIONATTRS", "read-write")} if "," in hosts else {}


def _malformed() -> InvalidInput:
    return InvalidInput(
        f"The database must be a URL like {_FORM}, with any @ / ? & or % in a name or password percent-encoded. Its "
        f"parameters are libpq's, and schema, {', '.join(_RANGES)}."
    )


def _schema(name: str) -> str:
    if not _SCHEMA.fullmatch(name):
        raise InvalidInput(
            "The schema in the database URL must be up to 63 of a-z, 0-9 and _, and not start with a digit or pg_."
        )
    return name


def _number(name: str, text: str) -> float:
    (least, most), value = _RANGES[name], math.nan
    with suppress(ValueError):
        value = float(text)
    if not least <= value <= most:
        raise InvalidInput(f"{name} in the database URL must be a number from {least:,} to {most:,}.")
    return value
