"""pandas' columns are stored as what holds them: NumPy arrays, Arrow arrays, or plain values.

Arrow alone would change too much: labels that are not text, mixed columns, an index's frequency.
"""

from collections import defaultdict
from typing import Any

import numpy
import pandas

from durable_core._basics.errors import SerializationError
from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    parts = _parts(value)
    return None if parts is None else encode(parts)


def read(*parts: Any) -> Any:
    match parts:
        case "frame", index, columns, blocks, attrs:
            by_position = {}
            for positions, block in blocks:
                arrays = block if isinstance(block, numpy.ndarray) else [_array(*block)]
                for position, array in zip(positions, arrays, strict=True):
                    by_position[position] = pandas.Series(array, dtype=array.dtype, copy=False)
            value = pandas.DataFrame(
                dict(sorted(by_position.items())), pandas.RangeIndex(len(index))
            )
            value.index, value.columns, value.attrs = index, columns, attrs
            return value
        case "series", index, name, column, attrs:
            array = _array(*column)
            value = pandas.Series(array, index, array.dtype, name)
            value.attrs = attrs
            return value
        case "range", numbers, name:
            return pandas.RangeIndex.from_range(numbers, name)
        case "levels", levels, codes, names:
            return pandas.MultiIndex(levels, codes, names=names)
        case "index", column, name, frequency:
            array = _array(*column)
            index = pandas.Index(array, array.dtype, name=name, tupleize_cols=False)
            return type(index)(index, freq=frequency) if frequency else index
        case "array", column:
            return _array(*column)
        case "timestamp", moment, zone:
            stamp = pandas.Timestamp(moment)
            return stamp.tz_localize("UTC").tz_convert(zone.tzinfo) if zone else stamp
        case "interval", left, right, closed:
            return pandas.Interval(left, right, closed)
        case "period", ordinal, frequency:
            return pandas.Period(ordinal=ordinal, freq=frequency)
        case "timedelta", length:
            return pandas.Timedelta(length)
    return {"NA": pandas.NA, "NaT": pandas.NaT}[parts[0]]


def _parts(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is pandas.DataFrame:
        return ["frame", value.index, value.columns, _blocks(value), value.attrs]
    if kind is pandas.Series:
        return ["series", value.index, value.name, _column(value), value.attrs]
    if kind is pandas.RangeIndex:
        return ["range", range(value.start, value.stop, value.step), value.name]
    if kind is pandas.MultiIndex:
        return [
            "levels",
            list(value.levels),
            list(map(numpy.array, value.codes)),
            list(value.names),
        ]
    if isinstance(value, pandas.Index):
        is_regular = kind in (pandas.DatetimeIndex, pandas.TimedeltaIndex)
        return ["index", _column(value), value.name, value.freqstr if is_regular else None]
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return ["array", _column(pandas.Series(value))]
    if kind is pandas.Timestamp:  # a datetime carries its zone
        return ["timestamp", value.to_datetime64(), value.tz and value.to_pydatetime(warn=False)]
    if kind is pandas.Interval:
        return ["interval", value.left, value.right, value.closed]
    if kind is pandas.Period:
        return ["period", value.ordinal, value.freqstr]
    if kind is pandas.Timedelta:
        return ["timedelta", value.to_timedelta64()]
    if value is pandas.NA or value is pandas.NaT:
        return ["NA" if value is pandas.NA else "NaT"]
    return None


def _blocks(frame: Any) -> list[Any]:
    """Columns of one NumPy dtype go together, since a frame may have thousands."""
    alike, blocks = defaultdict(list), []
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, numpy.dtype) and not dtype.hasobject:
            alike[dtype].append(position)
        else:
            blocks.append([[position], _column(frame.iloc[:, position])])
    return blocks + [[each, frame.iloc[:, each].to_numpy().T] for each in alike.values()]


def _column(column: Any) -> list[Any]:
    dtype = column.dtype
    if isinstance(dtype, numpy.dtype):
        return ["objects", column.tolist()] if dtype.hasobject else ["numpy", column.to_numpy()]
    array = column.array
    if isinstance(dtype, pandas.CategoricalDtype):
        return ["categories", numpy.array(array.codes), dtype.categories, dtype.ordered]
    if isinstance(dtype, pandas.StringDtype) and dtype.storage == "python":
        return ["strings", array.tolist(), dtype.na_value is pandas.NA]
    import pyarrow

    if isinstance(dtype, pandas.ArrowDtype):
        return ["arrow", pyarrow.chunked_array(pyarrow.array(array))]
    try:
        table = pyarrow.Table.from_pandas(pandas.DataFrame({"values": array}), preserve_index=False)
        if _array("table", table.slice(0, 0)).dtype == dtype:
            return ["table", table]
    except (TypeError, pyarrow.ArrowException):
        pass
    raise SerializationError(
        f"the default serde cannot store a column of {dtype}. "
        "Convert it with astype, or store it with @durable(serde=Pickle())."
    )


def _array(kind: str, data: Any, *more: Any) -> Any:
    match kind:
        case "objects":
            return numpy.fromiter(data, object, len(data))
        case "categories":
            return pandas.Categorical.from_codes(data, *more)
        case "strings":
            options = {} if more[0] else {"na_value": numpy.nan}
            return pandas.array(data, pandas.StringDtype("python", **options))
        case "arrow":
            return pandas.arrays.ArrowExtensionArray(data)
        case "table":
            return data.to_pandas()["values"].array.copy()
    return data
