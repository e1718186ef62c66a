"""The key-value store: live data that runs, threads and processes share."""

from .._naming import name_errors as _name_errors
from ._async import AsyncStore
from ._batch import Batch
from ._embeddings import Embeddings
from ._errors import UnknownType, VersionConflict
from ._items import Item
from ._store import Store

__all__ = ["AsyncStore", "Batch", "Embeddings", "Item", "Store", "UnknownType", "VersionConflict"]

_name_errors(__name__, globals().values())
