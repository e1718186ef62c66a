"""Arrays and tables as plain data. Their own text is for display, and leaves out rows, columns and digits.

None of their libraries is imported here: a value can only come from one that the program has loaded.
"""

import math
import sys
from datetime import datetime
from typing import Any

from perdure_checkpoint.codec import MAX_BYTES

_MOST_CELLS = MAX_BYTES // 16
_PLAIN = frozenset((str, int, float, bool, type(None)))
_LISTING = {"polars": ("to_dicts", "to_list"), "pyarrow": ("to_pylist", "as_py")}


class TooManyCells(Exception):
    """An array or a table is larger than a result may be."""


def with_plain_tables(value: Any) -> Any:
    """The value, with those of numpy and pandas converted in its dicts, lists and tuples."""
    return _converted(value) if "numpy" in sys.modules else value


def data_or_text(value: Any) -> Any:
    """For a value that JSON has no form for, wherever it is in a result."""
    return str(value) if (converted := _converted(value)) is value else converted


def _converted(value: Any) -> Any:
    cls = type(value)
    if cls in _PLAIN:
        return value
    if cls is dict:
        return {_converted(key): _converted(item) for key, item in value.items()}
    if cls is list or cls is tuple:
        return cls(map(_converted, value))
    if not (library := _library(value)):
        return value
    if isinstance(shape := getattr(value, "shape", ()), tuple) and math.prod(shape) > _MOST_CELLS:
        raise TooManyCells
    if library in _LISTING:
        name = next((name for name in _LISTING[library] if hasattr(value, name)), None)
        return getattr(value, name)() if name else value
    return _from_numpy(value) if library == "numpy" else _from_pandas(value)


def _library(value: Any) -> str | None:
    """A subclass, such as geopandas' table, counts as its base does."""
    names = (str(base.__module__).partition(".")[0] for base in type(value).__mro__)
    return next((name for name in names if name in ("numpy", "pandas", *_LISTING)), None)


def _from_numpy(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    kind = value.dtype.kind
    if value.dtype.names:
        columns = value.dtype.names
        return [_converted(row) for row in value] if value.ndim else {key: _converted(value[key]) for key in columns}
    if kind in "mM":  # `tolist` would give a bare count of nanoseconds
        return value.astype(str).tolist()
    if kind == "f" and value.dtype.itemsize != 8:  # through text, or 19.99 would become 19.989999771118164
        return value.astype(str).astype(float).tolist()
    return _converted(value.tolist()) if kind == "O" else value.tolist()


def _from_pandas(value: Any) -> Any:
    """A table is a list of rows. Labels are given too, unless they only number the rows."""
    pandas = sys.modules["pandas"]
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.DataFrame):
        table = value.reset_index(allow_duplicates=True) if _has_labels(value) else value
        names = [name if isinstance(name, str) else str(_converted(name)) for name in table.columns]
        rows = zip(*(_cells(column) for _, column in table.items()), strict=True)
        if len(set(names)) < len(names):
            return {"columns": names, "rows": list(rows)}
        return [dict(zip(names, row, strict=True)) for row in rows]
    if isinstance(value, pandas.Series):
        if not _has_labels(value):
            return _cells(value)
        pairs = list(zip(map(str, _cells(value.index)), _cells(value), strict=True))
        return by_label if len(by_label := dict(pairs)) == len(pairs) else pairs
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return _cells(value)
    return value.isoformat() if isinstance(value, datetime) and getattr(value, "nanosecond", None) else value


def _has_labels(table: Any) -> bool:
    return any(table.index.names) or list(table.index) != list(range(len(table)))


def _cells(column: Any) -> list[Any]:
    """Pandas marks a missing cell with NaN, whatever its column holds."""
    is_numpy = _library(column.dtype) == "numpy" and column.dtype.kind in "biuf"
    cells = _converted(column.to_numpy() if is_numpy else list(column))
    return [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells]
