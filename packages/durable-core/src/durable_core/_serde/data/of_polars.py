"""Polars' frames and series are stored in Arrow's IPC format, which Polars writes itself."""

import io
from typing import Any

import polars

from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    """Return `[kind, data]` for a Polars value, or None if it cannot be stored."""
    if type(value) is polars.Schema:
        return ["schema", encode(polars.DataFrame(schema=value))]
    if isinstance(value, polars.DataType):
        return ["dtype", encode(polars.Series(dtype=value))]
    if type(value) not in (polars.DataFrame, polars.Series):
        return None
    is_series = type(value) is polars.Series
    frame = value.to_frame() if is_series else value
    if polars.Object in frame.dtypes:
        return None
    file = io.BytesIO()
    # The newer layout of text would take along all that a slice was cut from.
    frame.write_ipc_stream(file, compat_level=polars.CompatLevel.oldest())
    return ["series" if is_series else "frame", encode(file.getvalue())]


def read(kind: str, data: Any) -> Any:
    """Rebuild a value from the list that `write` returned."""
    if kind in ("schema", "dtype"):
        return getattr(data, kind)
    frame = polars.read_ipc_stream(data)
    return frame.to_series() if kind == "series" else frame
