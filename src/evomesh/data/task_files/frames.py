"""Tasks that are in memory: a list of dicts, a DataFrame or a dataset. They are read as JSON lines."""

import ctypes
import json
import math
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from evomesh.core.errors import Invalid, TooLarge
from evomesh.core.text import shorten
from evomesh.data.splits import split_named
from evomesh.data.task_files.records import MAX_FILE_BYTES, NOT_TEXT, TOO_LARGE


def is_dataset_dict(value: object) -> bool:
    """Whether it holds a dataset, a DataFrame or a list of rows for each split."""
    return (
        isinstance(value, Mapping)
        and bool(value)
        and all(split_named(str(name)) or hasattr(rows, "features") for name, rows in value.items())
    )


def as_json_lines(table: Any) -> bytes:
    lines = []
    size = 0
    for row in _rows(table):
        lines.append(json.dumps(_plain(row), ensure_ascii=False).encode(errors="replace") + b"\n")
        size += len(lines[-1])
        if size > MAX_FILE_BYTES:  # a stream may never end
            raise TooLarge(TOO_LARGE)
    if not lines:
        raise Invalid("There are no rows.")
    return b"".join(lines)


def _rows(table: Any) -> Iterable[Any]:
    """By what each library's tables can do, so that none of them has to be installed."""
    if hasattr(table, "features") and hasattr(table, "with_format"):  # datasets
        types = {name: getattr(feature, "dtype", None) for name, feature in (table.features or {}).items()}
        return _with_short_floats(_dataset_rows(table), types)
    if hasattr(table, "to_dicts"):  # polars
        return _with_short_floats(table.to_dicts(), table.schema)
    if hasattr(table, "to_pylist"):  # Arrow
        return _with_short_floats(table.to_pylist(), {field.name: field.type for field in table.schema})
    if hasattr(table, "itertuples"):
        return _pandas_rows(table)
    if isinstance(table, Mapping):
        columns = {name: list(column) for name, column in table.items() if _is_column(column)}
        if len(columns) < len(table) or len(set(map(len, columns.values()))) > 1:
            raise Invalid("A dict must hold columns of one length. For one task, give a list with its dict.")
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if _is_column(table):
        return table  # type: ignore[no-any-return]
    raise Invalid(f"Give a path, a list of dicts, a DataFrame or a Dataset, and not {shorten(repr(table), 60)}.")


def _with_short_floats(rows: Iterable[dict[str, Any]], types: Mapping[str, object]) -> Iterable[dict[str, Any]]:
    """As a Python float, the float32 0.1 is 0.10000000149."""
    names = [name for name, kind in types.items() if str(kind).lower() in ("float", "float32")]
    for row in rows:
        yield row | {name: _shortest(row[name]) for name in names if row[name] is not None}


def _shortest(value: float) -> float:
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((short for short in rounded if ctypes.c_float(short).value == value), value)


def _is_column(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _pandas_rows(frame: Any) -> Iterable[dict[Any, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    if frame.columns.has_duplicates:
        raise Invalid(f"Two columns are named {frame.columns[frame.columns.duplicated()][0]!r}. Rename one.")
    # Column by column, because a row of pandas makes 0.10000000149 of a float32.
    columns = [frame[name].to_numpy() if frame[name].dtype == "float32" else frame[name] for name in frame.columns]
    return (dict(zip(frame.columns, row, strict=True)) for row in zip(*columns, strict=True))


def _dataset_rows(dataset: Any) -> Iterable[dict[str, Any]]:
    features = dataset.features or {}
    for row in dataset.with_format(None):
        yield {name: _with_label_names(value, features.get(name)) for name, value in row.items()}


def _with_label_names(value: Any, feature: Any) -> Any:
    if value is None:
        return None
    if hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None  # -1 hides a test split's labels
    if isinstance(value, list) and hasattr(feature, "feature"):
        items = [_with_label_names(item, feature.feature) for item in value]
        # A list of texts would mean that any one of them is right.
        return ", ".join(filter(None, items)) if hasattr(feature.feature, "int2str") else items
    if isinstance(value, dict) and isinstance(feature, Mapping):
        return {name: _with_label_names(item, feature.get(name)) for name, item in value.items()}
    return value


def _plain(value: Any) -> Any:
    kind = type(value).__name__
    if kind in ("NAType", "NaTType"):
        return None
    if kind in ("float16", "float32"):
        value = float(str(value))
    if kind in ("datetime64", "timedelta64"):  # in nanoseconds it would become a number
        value = value.astype(f"{kind}[us]").item()
    match value:
        case float():
            return value if math.isfinite(value) else None
        case None | str() | int():
            return value
        case Mapping():
            return {str(name): _plain(item) for name, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case datetime() if value.time() == time() and not value.tzinfo:  # pandas holds a date so
            return str(value.date())
        case date() | time() | timedelta() | Decimal() | UUID():
            return str(value)
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if kind in ("Period", "Interval") or isinstance(value, set | frozenset):
        return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
    return NOT_TEXT
