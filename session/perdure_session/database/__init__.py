"""The database that history and the ledger share: its schema, transactions, word index and stored values."""

from .charges import Charge, charges_of, sum_charges
from .inserts import CALL_COLUMNS, MESSAGE_COLUMNS, add_message, add_tool_call, add_whole_message
from .owners import orphans
from .schema import DEFAULT_FTS_SNIPPET_BYTES
from .store import Store, db_path, reading
from .table import R, Table
from .values import (
    DEFAULT_PAGE,
    Cost,
    Count,
    Id,
    Time,
    require_choice,
    require_count,
    require_fields,
    stamp,
    storable,
    to_json,
    window,
)
from .word_index import WordIndex
from .words import composed, find_terms, terms_of

__all__ = [
    "CALL_COLUMNS",
    "DEFAULT_FTS_SNIPPET_BYTES",
    "DEFAULT_PAGE",
    "MESSAGE_COLUMNS",
    "Charge",
    "Cost",
    "Count",
    "Id",
    "R",
    "Store",
    "Table",
    "Time",
    "WordIndex",
    "add_message",
    "add_tool_call",
    "add_whole_message",
    "charges_of",
    "composed",
    "db_path",
    "find_terms",
    "orphans",
    "reading",
    "require_choice",
    "require_count",
    "require_fields",
    "stamp",
    "storable",
    "sum_charges",
    "terms_of",
    "to_json",
    "window",
]
