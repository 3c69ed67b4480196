"""Arrow's values are stored in its IPC format."""

from typing import Any

import pyarrow
import pyarrow.ipc

from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    """Return `[kind, data]` for an Arrow value, or None if it cannot be stored."""
    kind_and_table = _as_table(value)
    if kind_and_table is None:
        return None
    kind, table = kind_and_table
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write(_without_spare_text(table))
    return [kind, encode(sink.getvalue().to_pybytes())]


def _as_table(value: Any) -> tuple[str, Any] | None:
    """Return a value's kind, and a table or a batch that holds it, since IPC writes only those."""
    if isinstance(value, pyarrow.Table):
        return "table", value
    if isinstance(value, pyarrow.RecordBatch):
        return "batch", value
    if isinstance(value, pyarrow.ChunkedArray):
        return "chunked", pyarrow.table({"": value})
    if isinstance(value, pyarrow.Array):
        return "array", pyarrow.record_batch({"": value})
    if isinstance(value, pyarrow.Scalar):
        return "scalar", pyarrow.record_batch({"": pyarrow.repeat(value, 1)})
    if isinstance(value, pyarrow.Schema):
        return "schema", pyarrow.Table.from_batches([], value)
    if isinstance(value, pyarrow.Field):
        return "field", pyarrow.Table.from_batches([], pyarrow.schema([value]))
    if isinstance(value, pyarrow.DataType):
        return "type", pyarrow.Table.from_batches([], pyarrow.schema({"": value}))
    return None


def read(kind: str, data: bytes) -> Any:
    """Rebuild a value from the list that `write` returned."""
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
    """Return a table whose view columns hold only their own text.

    IPC cuts a slice's buffers to size, except those that views point into.
    """
    for position, field in enumerate(table.schema):
        plain_type = _without_views(field.type)
        if plain_type != field.type:
            column = table.column(position).cast(plain_type).cast(field.type)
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
    plain_types = {"string_view": pyarrow.large_string(), "binary_view": pyarrow.large_binary()}
    return plain_types.get(str(kind), kind)
