"""Idempotent submits. A key decides its run's id, so racing submits meet on one row.

A key stands for a series of ids, and has the first that no deleted run had. So a run never inherits the idempotency
keys, the children or the history of an earlier run with its key, here or in another workspace.
"""

import hashlib
from typing import Any

from perdure_checkpoint.codec import canonical_bytes
from perdure_checkpoint.errors import InvalidInput
from perdure_checkpoint.storage import NO_LABELS, Backend, RunRow
from perdure_graph.errors import check_name

_MOST_AT_ONCE = 500


def find_key(backend: Backend, key: str) -> tuple[str, bool]:
    """The id of a key's run, and whether that run exists."""
    check_name("A run's key", key)
    uses, salted = range(4), f"{backend.key_salt()}{key}"
    while True:
        ids = [_digest((salted if use else key).encode(), use) for use in uses]
        used = backend.used_ids(ids)
        for use, run_id in zip(uses, ids, strict=True):
            # Format 1 gave every use the id of use 0 and noted no deletions, so that id is found but never given out.
            if used.get(run_id) or (use and run_id not in used):
                return run_id, run_id in used
        uses = range(uses.stop, uses.stop + min(4 * len(uses), _MOST_AT_ONCE))


def with_request(row: RunRow, given: Any, context: Any) -> RunRow:
    """A root run has no parent's call to name, so its `address` stands for the input that it was submitted with."""
    return row._replace(
        address=_digest(canonical_bytes(given) + (b"" if context is None else b"\0" + canonical_bytes(context)))
    )


def require_same(key: str, stored: RunRow, wanted: RunRow) -> None:
    if wanted.labels not in (None, stored.labels or NO_LABELS):
        raise InvalidInput(f"The key {key!r:.80} belongs to a run with other labels. Put the user's name in the key.")
    for field, what in (
        ("graph", f"graph {stored.graph!r}"),
        ("thread", "another thread"),
        ("address", "other input or context"),
    ):
        if getattr(stored, field) != getattr(wanted, field):
            raise InvalidInput(
                f"The key {key!r:.80} belongs to run {stored.id}, which was submitted with {what}. Repeat that request "
                "exactly to get that run, or use a new key for a new one."
            )


def _digest(data: bytes, use: int = 0) -> str:
    return hashlib.blake2b(data, digest_size=10, salt=use.to_bytes(16, "little")).hexdigest()
