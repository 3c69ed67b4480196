"""Arrow's tables, batches and arrays are stored in its IPC format."""

from typing import Any

import pyarrow
import pyarrow.ipc

from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    if isinstance(value, pyarrow.Table):
        kind, table = "table", value
    elif isinstance(value, pyarrow.RecordBatch):
        kind, table = "batch", value
    elif isinstance(value, pyarrow.ChunkedArray):
        kind, table = "chunked", pyarrow.table({"": value})
    elif isinstance(value, pyarrow.Array):
        kind, table = "array", pyarrow.record_batch({"": value})
    else:
        return None
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return [kind, encode(sink.getvalue().to_pybytes())]


def read(kind: str, data: bytes) -> Any:
    reader = pyarrow.ipc.open_stream(data)
    table = reader.read_next_batch() if kind in ("batch", "array") else reader.read_all()
    return table.column(0) if kind in ("chunked", "array") else table
