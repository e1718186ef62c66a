"""Idempotent submits. A key decides its run's id, so racing submits meet on one row."""

import hashlib
from typing import Any

from perdure_checkpoint._backend import RunRow
from perdure_checkpoint._errors import InvalidInput
from perdure_checkpoint._sketch import sketch
from perdure_graph._errors import check_name


def run_id_for(key: str) -> str:
    check_name("A run's key", key)
    return _digest(key.encode())


def with_request(row: RunRow, given: Any) -> RunRow:
    """A root run has no parent's call to name, so its `address` stands for the input that it was submitted with."""
    return row._replace(address=_digest(sketch(given)))


def require_same(key: str, stored: RunRow, wanted: RunRow) -> None:
    for field, what in (("graph", f"graph {stored.graph!r}"), ("thread", "another thread"), ("address", "other input")):
        if getattr(stored, field) != getattr(wanted, field):
            raise InvalidInput(
                f"The key {key!r:.80} belongs to run {stored.id}, which was submitted with {what}. Repeat that request "
                "exactly to get that run, or use a new key for a new one."
            )


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=10).hexdigest()
