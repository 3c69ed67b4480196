"""pandas' columns are stored as what holds them: NumPy arrays, Arrow arrays, or plain values.

Arrow alone would change too much: labels that are not text, mixed columns, an index's frequency.
"""

from collections import defaultdict
from datetime import timezone
from typing import Any

import numpy
import pandas

from durable_core._basics import format1
from durable_core._basics.errors import SerializationError
from durable_core._serde import zones
from durable_core._serde.attributes import Encode


def write(value: Any, encode: Encode) -> list[Any] | None:
    """Return `[kind, *parts]` for a pandas value, or None if it cannot be stored."""
    parts = _parts(value)
    return None if parts is None else encode(parts)


def read(*parts: Any) -> Any:
    """Rebuild a value from the list that `write` returned."""
    match parts:
        case "frame", index, columns, blocks, attrs, *flags:
            by_position = {}
            for positions, block in blocks:
                arrays = block if isinstance(block, numpy.ndarray) else [_array(*block)]
                for position, array in zip(positions, arrays, strict=True):
                    by_position[position] = pandas.Series(array, dtype=array.dtype, copy=False)
            value = pandas.DataFrame(
                dict(sorted(by_position.items())), pandas.RangeIndex(len(index))
            )
            value.index = index
            value.columns = columns
            value.attrs = attrs
            value.flags.allows_duplicate_labels = not flags
            return value
        case "series", index, name, column, attrs, *flags:
            array = _array(*column)
            value = pandas.Series(array, index, array.dtype, name)
            value.attrs = attrs
            value.flags.allows_duplicate_labels = not flags
            return value
        case "range", numbers, name:
            return pandas.RangeIndex.from_range(numbers, name)
        case "levels", levels, codes, names:
            return pandas.MultiIndex(levels, codes, names=names)
        case "index", column, name, frequency:
            array = _array(*column)
            index = pandas.Index(array, array.dtype, name=name, tupleize_cols=False)
            return index if frequency is None else _with_frequency(index, frequency)
        case "dtype", column:
            return _array(*column).dtype
        case "offset", name, count, normalize, options:
            return _offset(name, count, normalize, options)
        case "array", column:
            return _array(*column)
        case "timestamp", moment, zone:
            stamp = pandas.Timestamp(moment)
            if zone is None:
                return stamp
            if isinstance(zone, list):
                zone = zones.find(*zone)
            else:
                zone = format1.zone_of_timestamp(zone)
            return stamp.tz_localize("UTC").tz_convert(zone)
        case "interval", left, right, closed:
            return pandas.Interval(left, right, closed)
        case "period", ordinal, frequency:
            return pandas.Period(ordinal=ordinal, freq=frequency)
        case "timedelta", length:
            return pandas.Timedelta(length)
    return {"NA": pandas.NA, "NaT": pandas.NaT}[parts[0]]


def _parts(value: Any) -> list[Any] | None:
    """Return a value's kind and the simpler values that it is made of, or None for no kind."""
    kind = type(value)
    if kind is pandas.DataFrame:
        return ["frame", value.index, value.columns, _blocks(value), value.attrs, *_flags(value)]
    if kind is pandas.Series:
        return ["series", value.index, value.name, _column(value), value.attrs, *_flags(value)]
    if kind is pandas.RangeIndex:
        return ["range", range(value.start, value.stop, value.step), value.name]
    if kind is pandas.MultiIndex:
        used = list(map(_used_part, value.levels, value.codes))
        levels = [level for level, _ in used]
        codes = [level_codes for _, level_codes in used]
        return ["levels", levels, codes, list(value.names)]
    if isinstance(value, pandas.Index):
        is_regular = kind in (pandas.DatetimeIndex, pandas.TimedeltaIndex)
        return ["index", _column(value), value.name, value.freq if is_regular else None]
    if isinstance(value, pandas.api.extensions.ExtensionArray):
        return ["array", _column(pandas.Series(value))]
    if isinstance(value, pandas.api.extensions.ExtensionDtype):
        return ["dtype", _column(pandas.Series([], dtype=value))]
    if isinstance(value, pandas.offsets.BaseOffset):
        return _offset_parts(value)
    if kind is pandas.Timestamp:
        zone = None
        if value.tz is not None:
            zone = zones.describe(value.tz) or zones.describe(timezone(value.utcoffset()))
        return ["timestamp", value.to_datetime64(), zone]
    if kind is pandas.Interval:
        return ["interval", value.left, value.right, value.closed]
    if kind is pandas.Period:
        return ["period", value.ordinal, value.freqstr]
    if kind is pandas.Timedelta:
        return ["timedelta", value.to_timedelta64()]
    if value is pandas.NA:
        return ["NA"]
    if value is pandas.NaT:
        return ["NaT"]
    return None


def _flags(value: Any) -> list[str]:
    return [] if value.flags.allows_duplicate_labels else ["unique labels"]


def _used_part(level: Any, codes: Any) -> tuple[Any, Any]:
    """Return one level of a MultiIndex and its codes, without the labels that no row uses.

    A slice of a few rows still holds all the labels of its frame. Those that stay keep their order,
    since that decides how the index sorts.
    """
    used = numpy.unique(codes[codes >= 0])
    if not len(used):  # pandas tells the kind of an index of objects from its labels
        used = numpy.arange(min(1, len(level)))
    if len(used) == len(level):
        return level, numpy.array(codes)
    return level[used], numpy.where(codes < 0, -1, used.searchsorted(codes)).astype(codes.dtype)


def _offset_parts(offset: Any) -> list[Any] | None:
    name = type(offset).__name__
    options = dict(offset.kwds)
    if getattr(pandas.offsets, name, None) is not type(offset):
        return None
    calendar = options.get("calendar")
    if calendar is not None:
        options["calendar"] = [calendar.weekmask, calendar.holidays]
    day: Any = options.get("weekday")
    if hasattr(day, "n"):  # dateutil's "second Monday"
        options["weekday"] = [day.weekday, day.n]
    return ["offset", name, offset.n, offset.normalize, options]


def _offset(name: str, count: int, normalize: bool, options: dict[str, Any]) -> Any:
    kind = getattr(pandas.offsets, name)
    if not issubclass(kind, pandas.offsets.BaseOffset):
        raise SerializationError(f"{name} is no offset of pandas.")
    if options.get("calendar"):
        options["calendar"] = numpy.busdaycalendar(*options["calendar"])
    if isinstance(options.get("weekday"), list):
        from dateutil.relativedelta import weekday

        options["weekday"] = weekday(*options["weekday"])
    return kind(count, normalize, **options)


def _with_frequency(index: Any, frequency: Any) -> Any:
    try:
        return type(index)(index, freq=frequency)
    except ValueError:  # pandas gives some slices a frequency that its own check refuses
        holder = index if hasattr(type(index), "_freq") else index.array
        holder._freq = frequency  # noqa: SLF001
        return index


def _zone_of(column: Any) -> list[Any]:
    zone = zones.describe(column.dtype.tz)
    if zone:
        return zone
    times = pandas.DatetimeIndex(column).dropna()
    offsets = (times.tz_localize(None) - times.tz_convert(None)).unique()
    if len(offsets) > 1:
        raise SerializationError(
            f"the zone {column.dtype.tz} has no name, and these times have several offsets in it. "
            "Convert them to a named zone with tz_convert."
        )
    return [None, "fixed", offsets[0].total_seconds() if len(offsets) else 0]


def _blocks(frame: Any) -> list[Any]:
    """Return a frame's columns, as pairs of their positions and their data.

    Columns of one NumPy dtype share a block, since a frame may have thousands.
    """
    positions_by_dtype = defaultdict(list)
    blocks = []
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, numpy.dtype) and not dtype.hasobject:
            positions_by_dtype[dtype].append(position)
        else:
            blocks.append([[position], _column(frame.iloc[:, position])])
    for positions in positions_by_dtype.values():
        blocks.append([positions, frame.iloc[:, positions].to_numpy().T])
    return blocks


def _column(column: Any) -> list[Any]:
    """Return `[kind, data, *details]` for the values of a series or an index."""
    dtype = column.dtype
    if isinstance(dtype, numpy.dtype):
        return ["objects", column.tolist()] if dtype.hasobject else ["numpy", column.to_numpy()]
    array = column.array
    if isinstance(dtype, pandas.CategoricalDtype):
        return ["categories", numpy.array(array.codes), dtype.categories, dtype.ordered]
    if isinstance(dtype, pandas.StringDtype) and dtype.storage == "python":
        return ["strings", array.tolist(), dtype.na_value is pandas.NA]
    if isinstance(dtype, pandas.DatetimeTZDtype):
        return ["zoned", array.tz_convert(None).to_numpy(), _zone_of(column)]
    if isinstance(dtype, pandas.IntervalDtype):
        return ["intervals", array.left, array.right, array.closed]
    if isinstance(dtype, pandas.SparseDtype):
        places = array.sp_index.to_int_index().indices
        return ["sparse", array.sp_values, places, len(array), array.fill_value, array.kind]
    import pyarrow

    if isinstance(dtype, pandas.StringDtype):
        text = pyarrow.chunked_array(pyarrow.array(array))
        return ["text", text, dtype.na_value is pandas.NA]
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


def _array(kind: str, data: Any, *details: Any) -> Any:
    """Rebuild the array that `_column` has described."""
    match kind:
        case "objects":
            return numpy.fromiter(data, object, len(data))
        case "categories":
            return pandas.Categorical.from_codes(data, *details)
        case "strings":
            options = {} if details[0] else {"na_value": numpy.nan}
            return pandas.array(data, pandas.StringDtype("python", **options))
        case "text":
            options = {} if details[0] else {"na_value": numpy.nan}
            return pandas.StringDtype("pyarrow", **options).__from_arrow__(data)
        case "zoned":
            return (
                pandas.DatetimeIndex(data)
                .tz_localize("UTC")
                .tz_convert(zones.find(*details[0]))
                .array
            )
        case "intervals":
            return pandas.arrays.IntervalArray.from_arrays(data, *details)
        case "sparse":
            places, length, fill, layout = details
            dense = numpy.full(length, fill, data.dtype) if len(places) < length else data.copy()
            dense[places] = data
            return pandas.arrays.SparseArray(dense, fill_value=fill, kind=layout, dtype=data.dtype)
        case "arrow":
            return pandas.arrays.ArrowExtensionArray(data)
        case "table":
            return data.to_pandas()["values"].array.copy()
    return data
