"""Parquet, with declared columns. An inferred schema would give unlike tools each other's keys, and turn 1 into 1.0."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet
from pydantic_core import from_json, to_json

from evomesh.core.batching import batched
from evomesh.core.errors import Invalid
from evomesh.core.validation import check_file_size

_MAX_GROUP_ROWS = 2000
_MAX_GROUP_BYTES = 8 * 2**20

_ARGUMENT_KEYS = ("arguments", "input")  # of a tool call
_ARGUMENT_COLUMN = re.compile(r"\.(arguments|input)\.")
_JSON_LIST = pa.list_(pa.json_())
_SCHEMAS = {
    "sft": pa.schema({"messages": _JSON_LIST, "tools": pa.string()}),
    "dpo": pa.schema({**dict.fromkeys(("prompt", "chosen", "rejected"), _JSON_LIST), "tools": pa.string()}),
    "rows": pa.schema(
        {
            **dict.fromkeys(("id", "run_id", "environment", "split", "task_id"), pa.string()),
            **dict.fromkeys(("step", "sample"), pa.int32()),
            "task": pa.json_(),
            "system_prompt": pa.string(),
            **dict.fromkeys(("tools", "messages"), _JSON_LIST),
            "prompt_length": pa.int32(),
            "branches": _JSON_LIST,
            "final_output": pa.string(),
            "reward": pa.float64(),
            "turn_rewards": pa.list_(pa.float64()),
            "reward_parts": pa.json_(),
            "success": pa.bool_(),
            **dict.fromkeys(("ending", "error"), pa.string()),
            "sampled_ids": pa.list_(pa.list_(pa.int32())),
            "logprobs": pa.list_(pa.list_(pa.float64())),
            "started_at": pa.timestamp("us", "UTC"),
            "elapsed": pa.float64(),
            "metadata": pa.json_(),
        }
    ),
}


def write(rows: Iterable[Mapping[str, Any]], form: str) -> Iterator[bytes]:
    schema = _SCHEMAS[form]
    json_columns = [field.name for field in schema if field.type == pa.json_()]
    json_list_columns = [field.name for field in schema if field.type == _JSON_LIST]
    # JSON columns are built as strings, and then cast.
    storage_schema = pa.schema(
        {field.name: field.type for field in schema}
        | dict.fromkeys(json_columns, pa.string())
        | dict.fromkeys(json_list_columns, pa.list_(pa.string()))
    )

    def to_cells(row: Mapping[str, Any]) -> dict[str, Any]:
        cells = {**row, "id": str(row.get("id"))}
        for name in json_columns:
            cells[name] = to_json(row[name])
        for name in json_list_columns:
            cells[name] = [to_json(item) for item in row[name]]
        return cells

    sink = io.BytesIO()
    with parquet.ParquetWriter(sink, schema, compression="zstd") as writer:
        for group in batched(rows, _MAX_GROUP_ROWS, lambda row: len(to_json(row)), _MAX_GROUP_BYTES):
            table = pa.Table.from_pylist([to_cells(row) for row in group], storage_schema)
            writer.write_table(table.cast(schema))
            yield _drain(sink)
    yield _drain(sink)


def _drain(sink: io.BytesIO) -> bytes:
    """Take out what has been written so far. The writer counts its position itself."""
    data = sink.getvalue()
    sink.seek(0)
    sink.truncate()
    return data


def read(file: IO[bytes], max_bytes: float) -> Iterator[tuple[str, dict[str, Any]]]:
    """Rows as JSON would give them. JSON columns stay strings."""
    try:
        table = parquet.ParquetFile(file, pre_buffer=False)
        groups = [table.metadata.row_group(index) for index in range(table.num_row_groups)]
        check_file_size(max_bytes, sum(group.total_byte_size for group in groups))
        has_call_structs = any(_ARGUMENT_COLUMN.search(column.path) for column in table.schema)
        size = 0
        number = 0
        for batch in table.iter_batches(200, use_threads=False):
            size += batch.nbytes
            check_file_size(max_bytes, size)  # dictionary encoding hides repeats from the first check
            for row in from_json(to_json(_with_short_floats(batch).to_pylist(), bytes_mode="base64")):
                number += 1
                yield f"row {number}", _without_null_arguments(row) if has_call_structs else row
    except (pa.ArrowException, OSError) as error:
        raise Invalid(f"The Parquet file is cut short or damaged: {error}") from error


def _with_short_floats(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widened directly, the float32 0.1 would be 0.10000000149, which no reply equals."""
    for index, field in enumerate(batch.schema):
        if field.type == pa.float32():
            batch = batch.set_column(index, field.name, batch.column(index).cast(pa.string()).cast(pa.float64()))
    return batch


def _without_null_arguments(value: Any, *, are_arguments: bool = False) -> Any:
    """As a struct, each call's arguments have those of all other calls too, as nulls."""
    if isinstance(value, list):
        return [_without_null_arguments(item, are_arguments=are_arguments) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_null_arguments(item, are_arguments=are_arguments or key in _ARGUMENT_KEYS)
        for key, item in value.items()
        if item is not None or not are_arguments
    }
