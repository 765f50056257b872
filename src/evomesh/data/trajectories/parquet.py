"""Parquet, with declared columns. An inferred schema would give unlike tools each other's keys, and turn 1 into 1.0."""

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet
from pydantic_core import from_json, to_json

from evomesh.core.batching import batched
from evomesh.core.errors import Invalid
from evomesh.core.validation import refuse_beyond

_OBJECTS = pa.list_(pa.json_())
_SCHEMAS = {
    "sft": pa.schema({"messages": _OBJECTS, "tools": pa.string()}),
    "dpo": pa.schema({**dict.fromkeys(("prompt", "chosen", "rejected"), _OBJECTS), "tools": pa.string()}),
    "rows": pa.schema(
        {
            **dict.fromkeys(("id", "run_id", "environment", "split", "task_id"), pa.string()),
            **dict.fromkeys(("step", "sample"), pa.int32()),
            "task": pa.json_(),
            "system_prompt": pa.string(),
            **dict.fromkeys(("tools", "messages"), _OBJECTS),
            "prompt_length": pa.int32(),
            "branches": _OBJECTS,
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


class _Sink(io.RawIOBase):
    """A file whose bytes can be taken away as they come."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        taken, self.pieces = self.pieces, []
        return b"".join(taken)


def write(rows: Iterable[Mapping[str, Any]], form: str) -> Iterator[bytes]:
    schema, sink = _SCHEMAS[form], _Sink()
    kinds = {field.name: "one" if field.type == pa.json_() else field.type == _OBJECTS and "many" for field in schema}
    plain = {"one": pa.string(), "many": pa.list_(pa.string())}
    storage = pa.schema({field.name: plain.get(kinds[field.name], field.type) for field in schema})

    def cells(row: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
        found = {**row, "id": str(row.get("id"))}
        for name, kind in kinds.items():
            if kind:
                found[name] = to_json(row[name]) if kind == "one" else [to_json(item) for item in row[name]]
        return found, len(to_json(row))

    with parquet.ParquetWriter(sink, schema, compression="zstd") as writer:
        for group in batched(map(cells, rows), 2000, lambda weighed: weighed[1], 8 * 2**20):
            writer.write_table(pa.Table.from_pylist([row for row, _ in group], storage).cast(schema))
            yield sink.take()
    yield sink.take()


def read(file: IO[bytes], largest: float) -> Iterator[dict[str, Any]]:
    """Rows as JSON would give them. JSON columns stay strings."""
    try:
        table, size = parquet.ParquetFile(file, pre_buffer=False), 0
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        refuse_beyond(largest, sum(group.total_byte_size for group in groups))
        for batch in table.iter_batches(200, use_threads=False):
            refuse_beyond(largest, size := size + batch.nbytes)  # a dictionary hides repeats from the first check
            yield from from_json(to_json(batch.to_pylist(), bytes_mode="base64"))
    except (pa.ArrowException, OSError) as error:
        raise Invalid(f"The Parquet file is cut short or damaged: {error}") from error
