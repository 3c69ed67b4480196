"""Polars' frames and series are stored in Arrow's IPC format, which Polars writes itself."""

import io
from typing import Any

import polars

from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    if type(value) not in (polars.DataFrame, polars.Series):
        return None
    is_series = type(value) is polars.Series
    frame = value.to_frame() if is_series else value
    if polars.Object in frame.dtypes:
        return None
    file = io.BytesIO()
    frame.write_ipc_stream(file)
    return ["series" if is_series else "frame", encode(file.getvalue())]


def read(kind: str, data: bytes) -> Any:
    frame = polars.read_ipc_stream(data)
    return frame.to_series() if kind == "series" else frame
