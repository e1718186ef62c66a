"""What it takes to keep runs and the store in another database: the protocols, their rows, and a suite to check by."""

from perdure_checkpoint._backend import (
    CANCELLED,
    Appended,
    Backend,
    Batch,
    Claimed,
    Listener,
    ListenerRow,
    Mail,
    Opening,
    QuestionRow,
    Record,
    Release,
    RunRow,
    Signal,
    Snapshot,
    Stored,
    Tree,
    checksum,
)
from perdure_checkpoint._errors import Fenced, ThreadMoved, WouldWait
from perdure_checkpoint._opening import open_backend
from perdure_checkpoint._seals import (
    forwarded,
    listener_checksum,
    mail_checksum,
    sealed_run,
    signal_checksum,
    usage_checksum,
)
from perdure_checkpoint._store_backend import Address, ItemRow, StoreBackend, StoreWriter, Vector, walk_namespaces

from ._suite import BackendSuite

__all__ = [
    "CANCELLED",
    "Address",
    "Appended",
    "Backend",
    "BackendSuite",
    "Batch",
    "Claimed",
    "Fenced",
    "ItemRow",
    "Listener",
    "ListenerRow",
    "Mail",
    "Opening",
    "QuestionRow",
    "Record",
    "Release",
    "RunRow",
    "Signal",
    "Snapshot",
    "StoreBackend",
    "StoreWriter",
    "Stored",
    "ThreadMoved",
    "Tree",
    "Vector",
    "WouldWait",
    "checksum",
    "forwarded",
    "listener_checksum",
    "mail_checksum",
    "open_backend",
    "sealed_run",
    "signal_checksum",
    "usage_checksum",
    "walk_namespaces",
]
