"""Arrow's values are stored in its IPC format."""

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
    elif isinstance(value, pyarrow.Scalar):
        kind, table = "scalar", pyarrow.record_batch({"": pyarrow.repeat(value, 1)})
    elif isinstance(value, pyarrow.Schema):
        kind, table = "schema", pyarrow.Table.from_batches([], value)
    elif isinstance(value, pyarrow.Field):
        kind, table = "field", pyarrow.Table.from_batches([], pyarrow.schema([value]))
    elif isinstance(value, pyarrow.DataType):
        kind, table = "type", pyarrow.Table.from_batches([], pyarrow.schema({"": value}))
    else:
        return None
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(_without_spare_text(table))
    return [kind, encode(sink.getvalue().to_pybytes())]


def read(kind: str, data: bytes) -> Any:
    reader = pyarrow.ipc.open_stream(data)
    match kind:
        case "schema":
            return reader.schema
        case "field":
            return reader.schema.field(0)
        case "type":
            return reader.schema.field(0).type
        case "scalar":
            return reader.read_next_batch().column(0)[0]
    table = reader.read_next_batch() if kind in ("batch", "array") else reader.read_all()
    return table.column(0) if kind in ("chunked", "array") else table


def _without_spare_text(table: Any) -> Any:
    """IPC cuts a slice's buffers to size, except those that views point into."""
    for position, field in enumerate(table.schema):
        if (solid := _without_views(field.type)) != field.type:
            column = table.column(position).cast(solid).cast(field.type)
            table = table.set_column(position, field, column)
    return table


def _without_views(kind: Any) -> Any:
    def inner(field: Any) -> Any:
        return field.with_type(_without_views(field.type))

    if pyarrow.types.is_struct(kind):
        return pyarrow.struct(map(inner, kind))
    if pyarrow.types.is_list(kind):
        return pyarrow.list_(inner(kind.value_field))
    if pyarrow.types.is_large_list(kind):
        return pyarrow.large_list(inner(kind.value_field))
    solid = {"string_view": pyarrow.large_string(), "binary_view": pyarrow.large_binary()}
    return solid.get(str(kind), kind)
