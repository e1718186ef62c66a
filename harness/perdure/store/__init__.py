"""The key-value store: live data that runs, threads and processes share."""

from perdure_checkpoint.errors import name_errors as _name_errors

from .arguments import Namespace as Namespace
from .arguments import packed_namespace as packed_namespace
from .arguments import whole_number as whole_number
from .asynchronous import AsyncStore
from .batch import Batch
from .embeddings import Embeddings
from .errors import UnknownType, VersionConflict
from .items import Item
from .recorded import async_node_store as async_node_store
from .recorded import blocking_node_store as blocking_node_store
from .store import Store
from .untyped import as_json as as_json

__all__ = ["AsyncStore", "Batch", "Embeddings", "Item", "Store", "UnknownType", "VersionConflict"]

_name_errors(__name__, globals().values())
