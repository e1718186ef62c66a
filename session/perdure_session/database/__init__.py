"""The database that history and the ledger share: its schema, transactions, word index and stored values."""

from .charges import Charge, among, anonymous_names, charges_of, deleted_charges, keep_spending, sum_charges
from .filters import SessionFilter, labelled_spending
from .index import WHOLE, WordIndex, word_index
from .inserts import CALL_COLUMNS, MESSAGE_COLUMNS, TAKE_SEQUENCES, add_message, add_tool_call, add_whole_message
from .owners import UNFINISHED
from .schema import DEFAULT_FTS_SNIPPET_BYTES, SCHEMA
from .sql import NUMBERS, TEXTS, Listed, Sql
from .store import Place, Store, db_path, folder_of, outlasting_restarts, reading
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
from .words import composed, find_terms, terms_of

__all__ = [
    "CALL_COLUMNS",
    "DEFAULT_FTS_SNIPPET_BYTES",
    "DEFAULT_PAGE",
    "MESSAGE_COLUMNS",
    "NUMBERS",
    "SCHEMA",
    "TAKE_SEQUENCES",
    "TEXTS",
    "UNFINISHED",
    "WHOLE",
    "Charge",
    "Cost",
    "Count",
    "Id",
    "Listed",
    "Place",
    "R",
    "SessionFilter",
    "Sql",
    "Store",
    "Table",
    "Time",
    "WordIndex",
    "add_message",
    "add_tool_call",
    "add_whole_message",
    "among",
    "anonymous_names",
    "charges_of",
    "composed",
    "db_path",
    "deleted_charges",
    "find_terms",
    "folder_of",
    "keep_spending",
    "labelled_spending",
    "outlasting_restarts",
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
    "word_index",
]
