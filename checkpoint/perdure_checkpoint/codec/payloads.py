"""The one way into and out of the database for a payload: a record, snapshot, question, signal, mail or store item."""

import functools
from typing import Any

import msgspec

from .values import Json, dumps, loads

_encoder = msgspec.json.Encoder(enc_hook=lambda odd: loads(dumps(odd)))  # such as a subclass of `str` or `float`
_decoder = functools.cache(msgspec.json.Decoder)


def to_payload(data: msgspec.Struct | Json) -> bytes:
    return _encoder.encode(data) if isinstance(data, msgspec.Struct) else dumps(data)


def from_payload(payload: bytes, shape: Any = Any) -> Any:
    """Read a payload as plain JSON, or as a `shape` made of structs. Raises `ValueError` if it is not one."""
    try:
        return _decoder(shape).decode(payload)
    except msgspec.DecodeError:  # `dumps` writes NaN and Infinity, which msgspec does not read
        return msgspec.convert(loads(payload), shape)
