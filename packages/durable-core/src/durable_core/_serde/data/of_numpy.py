"""Arrays are stored in NumPy's .npy format. Common scalars stay readable."""

import io
import sys
from contextlib import suppress
from typing import Any

import numpy

from durable_core._serde.attributes import Encode
from durable_core._serde.text import Pieces

_MIN_UNCOPIED_BYTES = 2**15
_VIEWS = ("recarray", "matrix", "memmap")
_READ_RETRIES = 5


def write(value: Any, encode: Encode) -> list[Any] | None:
    """Return `[kind, data, *details]` for a NumPy value, or None if it cannot be stored."""
    if isinstance(value, numpy.dtype):
        if value.subdtype:
            return None
        return ["dtype", encode(numpy.zeros(0, value))]
    if type(value) is not numpy.ndarray and isinstance(value, numpy.ndarray):
        return _write_subclass(value, encode)
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    dtype = value.dtype
    is_scalar = isinstance(value, numpy.generic)
    if type(value) is numpy.record:
        return ["element", encode(numpy.array([value]).view(numpy.recarray))]
    if dtype.kind == "T":  # The .npy format would pickle these strings.
        options = {
            key: getattr(dtype, key) for key in ("na_object", "coerce") if hasattr(dtype, key)
        }
        return ["strings", encode(value.ravel().tolist()), list(value.shape), encode(options)]
    if dtype.hasobject and is_scalar:
        return ["element", encode(numpy.array([value]))]
    if dtype.hasobject and dtype.names:
        fields = [value[name] for name in dtype.names]
        return ["fields", encode(fields), list(value.shape), encode(dtype.descr)]
    if dtype.hasobject:
        return ["objects", encode(value.ravel().tolist()), list(value.shape)]
    if is_scalar and dtype.kind in "biuf" and dtype.itemsize <= 8:
        return ["number", encode(value.item()), type(value).__name__]
    file = io.BytesIO()
    if value.nbytes >= _MIN_UNCOPIED_BYTES and not (is_scalar or dtype.names):
        header = numpy.lib.format.header_data_from_array_1_0(value)
        numpy.lib.format.write_array_header_1_0(file, header)
        elements = value.ravel("F" if header["fortran_order"] else "C").view("u1")
        return ["array", encode(Pieces([file.getvalue(), elements.data]))]
    numpy.save(file, value, allow_pickle=False)
    return ["scalar" if is_scalar else "array", encode(file.getvalue())]


def _write_subclass(value: Any, encode: Encode) -> list[Any] | None:
    kind = type(value)
    if kind is numpy.memmap and value.mode in ("r+", "w+"):
        return None  # What is written to a copy would not reach the file.
    if kind.__name__ in _VIEWS and kind is getattr(numpy, kind.__name__):
        return ["view", encode(numpy.asarray(value)), kind.__name__]
    if value is numpy.ma.masked:
        return ["masked element", None]
    if kind is numpy.ma.MaskedArray:
        mask = None if value.mask is numpy.ma.nomask else numpy.asarray(value.mask)
        fill = value.fill_value
        is_usual = numpy.array_equal(fill, numpy.ma.array(value.data).fill_value)
        return ["masked", *encode([value.data, mask, None if is_usual else fill, value.hardmask])]
    return None


def read(kind: str, data: Any, *details: Any) -> Any:
    """Rebuild a value from the list that `write` returned."""
    match kind, details:
        case "number", (name,):
            return numpy.dtype(name).type(data)
        case "dtype", _:
            return data.dtype
        case "element", _:
            return data[0]
        case "strings", (shape, options):
            return numpy.array(data, numpy.dtypes.StringDType(**options)).reshape(shape)
        case "objects", (shape,):
            return numpy.fromiter(data, object, len(data)).reshape(shape)
        case "fields", (shape, description):
            array = numpy.zeros(shape, numpy.lib.format.descr_to_dtype(description))
            for name, field in zip(array.dtype.names, data, strict=True):
                array[name] = field
            return array
        case "view", (name,) if name in _VIEWS:
            return data.view(getattr(numpy, name))
        case "masked element", _:
            return numpy.ma.masked
        case "masked", (mask, fill, is_hard):
            mask = numpy.ma.nomask if mask is None else mask
            return numpy.ma.array(data, mask=mask, fill_value=fill, hard_mask=is_hard, shrink=False)
    array = _read_with_retries(data)
    return array[()] if kind == "scalar" else array


def _read_with_retries(npy: bytes | Pieces) -> Any:
    """Read a .npy file, whose header NumPy parses with `ast`.

    In some releases of Python, such as 3.11.7, that raises a `SystemError` if another thread uses
    `ast` at the same moment. A lock would not help, since even formatting a traceback uses it.
    """
    for _ in range(_READ_RETRIES):
        with suppress(SystemError):
            return _read_npy(npy)
    return _read_npy(npy)


def _read_npy(npy: bytes | Pieces) -> Any:
    if isinstance(npy, Pieces):
        return _view_of(npy)
    file = io.BytesIO(npy)
    return numpy.lib.format.read_array(file, allow_pickle=False, max_header_size=sys.maxsize)


def _view_of(pieces: Pieces) -> Any:
    """Return the array in a .npy file's pieces, without copying its elements.

    The header begins the first piece, and the elements end the last.
    """
    file = io.BytesIO(pieces[0][:_MIN_UNCOPIED_BYTES])
    numpy.lib.format.read_magic(file)
    shape, is_fortran, dtype = numpy.lib.format.read_array_header_1_0(file)
    offset = file.tell() if len(pieces) == 1 else 0
    elements = numpy.frombuffer(pieces[-1], dtype, offset=offset)
    return elements.reshape(shape, order="F" if is_fortran else "C")
