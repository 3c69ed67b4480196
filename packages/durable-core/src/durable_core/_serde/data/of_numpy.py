"""Arrays are stored in NumPy's .npy format. Common scalars stay readable."""

import io
import sys
from typing import Any

import numpy

from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    if not (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return None
    dtype = value.dtype
    if dtype.kind == "T" and isinstance(value, numpy.ndarray):  # .npy would pickle these strings
        options = {
            key: getattr(dtype, key) for key in ("na_object", "coerce") if hasattr(dtype, key)
        }
        return ["strings", encode(value.ravel().tolist()), list(value.shape), encode(options)]
    if dtype.hasobject:
        return None
    is_scalar = isinstance(value, numpy.generic)
    if is_scalar and dtype.kind in "biuf" and dtype.itemsize <= 8:
        return ["number", encode(value.item()), type(value).__name__]
    file = io.BytesIO()
    numpy.save(file, value, allow_pickle=False)
    return ["scalar" if is_scalar else "array", encode(file.getvalue())]


def read(kind: str, data: Any, *more: Any) -> Any:
    if kind == "number":
        return numpy.dtype(more[0]).type(data)
    if kind == "strings":
        shape, options = more
        return numpy.array(data, numpy.dtypes.StringDType(**options)).reshape(shape)
    array = numpy.lib.format.read_array(
        io.BytesIO(data), allow_pickle=False, max_header_size=sys.maxsize
    )
    return array[()] if kind == "scalar" else array
