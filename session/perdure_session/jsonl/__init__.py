"""Reading and writing JSON lines, and messages as rows, for both file formats."""

from .lines import Damage, append_lines, encode, encode_lines, files_in, parse_embedded, read_document, read_lines
from .rows import RowFormat, Time, format_time

__all__ = [
    "Damage",
    "RowFormat",
    "Time",
    "append_lines",
    "encode",
    "encode_lines",
    "files_in",
    "format_time",
    "parse_embedded",
    "read_document",
    "read_lines",
]
