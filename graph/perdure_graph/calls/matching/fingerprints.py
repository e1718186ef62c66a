"""Fingerprints of the arguments of a call or a coroutine. They are stored, so they must never change."""

import hashlib
from collections.abc import Sequence
from enum import Enum
from typing import Any

from perdure_checkpoint.codec import canonical_bytes


class Fingerprints:
    def __init__(self, deps: Any, state: Any) -> None:
        """`state` is the node's argument, which cannot change, and which many of its coroutines may be given."""
        self._deps, self._state = deps, state
        self._serialized_state: bytes | None = None

    def of(self, values: Sequence[Any]) -> str:
        return digest([self.serialize(value) for value in values])

    def serialize(self, value: Any) -> bytes:
        if self.is_from_deps(value):
            return b"?"
        if value is not self._state:
            return canonical_bytes(value)
        self._serialized_state = self._serialized_state or canonical_bytes(value)
        return self._serialized_state

    def is_from_deps(self, value: Any) -> bool:
        """Whether a value is the Runtime's `deps` or a part of it, which is neither stored nor compared."""
        deps = self._deps
        if deps is None or isinstance(value, str | bytes | int | float | Enum | None):
            return False
        parts = deps.values() if isinstance(deps, dict) else getattr(deps, "__dict__", {}).values()
        return value is deps or any(value is part for part in parts)


def digest(serialized: Sequence[bytes]) -> str:
    return hashlib.blake2b(b"\0".join(serialized), digest_size=8).hexdigest()
