"""What NumPy, pandas, Polars and Arrow produce comes back alike, in a fresh process too."""

import io
import subprocess
import time
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import pytz
from dateutil import relativedelta, tz
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from hypothesis.extra import pandas as st_pandas
from polars.testing import parametric

from durable_core import SerializationError
from durable_core.extend.hosts import DEFAULT_SERDE
from support.equality import assert_alike
from support.processes import started

pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format 3.0")

PLACES = st.sampled_from(["Europe/Paris", "America/New_York", "Australia/Lord_Howe", "UTC"])
ZONES = st.one_of(
    *(PLACES.map(make) for make in (ZoneInfo, tz.gettz, pytz.timezone)),
    st.sampled_from(
        [
            UTC,
            timezone(timedelta(hours=2), "EET"),
            tz.UTC,
            tz.tzoffset(None, 3600),
            pytz.FixedOffset(90),
        ]
    ),
)
MOMENTS = st.datetimes(datetime(1990, 1, 1), datetime(2035, 1, 1))
TIMES = st.builds(lambda at, zone: at.replace(tzinfo=UTC).astimezone(zone), MOMENTS, ZONES)
PLAIN = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.floats() | st.decimals(allow_nan=False),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner),
    max_leaves=3,
)
SHAPES = st_numpy.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
OFFSETS = st.sampled_from(
    [
        *("D", "h", "90min", "B", "W-TUE", "ME", "QS-FEB", "YE", "SME", "bh", "WOM-2FRI", "-2D"),
        pd.DateOffset(months=1),
        pd.DateOffset(years=1, day=31),
        pd.DateOffset(months=1, day=1, weekday=relativedelta.MO(2)),
        pd.offsets.CDay(holidays=["2024-05-01"], weekmask="Mon Tue Sat"),
        pd.offsets.CDay(calendar=np.busdaycalendar("1111000", ["2024-05-01"])),
        pd.offsets.CBMonthEnd(holidays=["2024-05-31"]),
        pd.offsets.BusinessHour(start="08:00", end="12:30"),
        pd.offsets.FY5253Quarter(weekday=2, startingMonth=3, variation="last"),
    ]
)


@st.composite
def arrays(draw):
    dtypes = st_numpy.nested_dtypes(max_leaves=3) | st_numpy.scalar_dtypes()
    objects = st_numpy.arrays(object, SHAPES, elements=PLAIN.filter(lambda v: type(v) is not list))
    array = draw(st_numpy.arrays(dtypes, SHAPES) | objects)
    if array.dtype.kind in "biufcO" and draw(st.booleans()):
        mask = draw(st_numpy.arrays(bool, array.shape) | st.just(np.ma.nomask))
        fill = draw(st.sampled_from([None, 1]))
        array = np.ma.array(array, mask=mask, fill_value=fill, hard_mask=draw(st.booleans()))
    return draw(st.sampled_from([array, array.T, array.dtype, array.ravel()[::-2]]))


@st.composite
def columns(draw, size):
    def values(elements):
        return draw(st.lists(elements, min_size=size, max_size=size))

    small = st.integers(0, 9)
    match draw(st.integers(0, 9)):
        case 0:
            dtype = draw(st.sampled_from(["i1", "u8", "f4", "f8", "c16", "?"]))
            return draw(
                st_pandas.series(dtype=dtype, index=st_pandas.range_indexes(size, size))
            ).array
        case 1:
            dtype = draw(st.sampled_from(["Int8", "UInt64", "Float32", "int64[pyarrow]"]))
            return pd.array(values(st.none() | small), dtype)
        case 2:
            dtype = draw(st.sampled_from(["string[python]", "string[pyarrow]", "str", "category"]))
            return pd.Series(values(st.none() | st.text("aß€", max_size=3)), dtype=dtype).array
        case 3:
            times = pd.DatetimeIndex(values(st.none() | MOMENTS), tz="UTC")
            return times.tz_convert(draw(ZONES)).as_unit(draw(st.sampled_from(["s", "us", "ns"])))
        case 4:
            start, zone = (
                draw(st.sampled_from(["2024-01-31 09:00", "2024-03-29 09:00"])),
                draw(ZONES),
            )
            step = draw(st.sampled_from([1, 2, -1]))
            whole = pd.date_range(start, periods=8, freq=draw(OFFSETS), tz=zone)
            return whole[::step][:size]
        case 5:
            return pd.period_range("2026-01", periods=size, freq=draw(st.sampled_from("MQWD")))
        case 6:
            ends = pd.date_range("2026", periods=size + 1, tz=draw(ZONES))
            return draw(
                st.sampled_from(
                    [pd.IntervalIndex.from_breaks(ends), pd.cut(values(small), [1, 4, 8])]
                )
            )
        case 7:
            return pd.timedelta_range("1D", periods=size, freq="6h")
        case 8:
            return pd.arrays.SparseArray(values(st.sampled_from([0, 1.5])), fill_value=0)
    return pd.Series(values(PLAIN | TIMES), dtype=object).array


@st.composite
def frames(draw):
    size = draw(st.integers(0, 4))
    parts = [
        pd.Series(each, dtype=each.dtype) for each in draw(st.lists(columns(size), max_size=3))
    ]
    frame = pd.DataFrame(dict(enumerate(parts)), pd.RangeIndex(size))
    labels = st.lists(st.sampled_from("abc"), min_size=size, max_size=size)
    frame.index = draw(
        st.just(frame.index)
        | columns(size).map(lambda each: pd.Index(each, tupleize_cols=False))
        | st.builds(lambda *each: pd.MultiIndex.from_arrays([*each, range(size)]), labels, labels)
    )
    return draw(st.sampled_from([frame, frame.iloc[1:3], frame.index, frame.dtypes]))


@st.composite
def tables(draw):
    frame = draw(parametric.dataframes(max_cols=3, max_size=4, excluded_dtypes=NOT_IN_ARROW))
    table = frame.to_arrow(compat_level=draw(st.sampled_from([None, pl.CompatLevel.newest()])))
    return draw(st.sampled_from([frame, frame.schema, table, table.slice(1, 2), table.schema]))


NOT_IN_ARROW = [getattr(pl, name) for name in ("Int128", "UInt128") if hasattr(pl, name)]


def decode_in_a_fresh_process(values):
    """It has imported none of the libraries. What it has read, it writes for us to compare."""
    source = (
        "import sys; from durable_core.extend.hosts import DEFAULT_SERDE as serde\n"
        "for line in sys.stdin.buffer: print(serde.dumps(serde.loads(line.decode())))"
    )
    with started("-Xutf8", "-c", source, stdin=subprocess.PIPE) as process:
        output, errors = process.communicate("\n".join(map(DEFAULT_SERDE.dumps, values)))
    assert process.returncode == 0, errors
    for text, value in zip(output.split("\n")[:-1], values, strict=True):
        assert_alike(DEFAULT_SERDE.loads(text), value)


@pytest.mark.slow
@pytest.mark.sweep
def test_whatever_they_produce_comes_back_alike():
    drawn = []
    for values in (frames(), arrays(), tables(), TIMES.filter(has_a_named_zone)):

        @given(values)
        def comes_back(value):
            assert_alike(DEFAULT_SERDE.loads(DEFAULT_SERDE.dumps(value)), value)
            drawn.append(value)

        comes_back()
    decode_in_a_fresh_process(drawn)


def has_a_named_zone(moment):
    return not isinstance(moment.tzinfo, tz.tzoffset | tz.tzutc)


NESTED = pa.table(
    {
        "tags": [["red", None], None],
        "point": [{"x": 1, "path": [[1.5], []]}, None],
        "pairs": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "price": [Decimal("1.10"), None],
        "seen": [[datetime(2026, 1, 1, tzinfo=UTC)], []],
        "bytes": [b"\0", None],
    }
)


@pytest.mark.slow
def test_what_is_read_from_files_and_other_ordinary_values_come_back_alike(tmp_path):
    frame, file = NESTED.to_pandas(), io.BytesIO()
    frame.drop(columns="pairs").to_parquet(file)
    np.save(tmp_path / "array.npy", np.arange(4))
    decode_in_a_fresh_process(
        [
            *(frame, pd.read_parquet(file), pd.read_parquet(file, dtype_backend="pyarrow")),
            *(frame.to_records(), frame.to_numpy(), frame.describe(), frame.iloc[0]),
            *(NESTED["point"][0], NESTED.schema.field(2), NESTED["pairs"].type, pl.List(pl.Int8)),
            *(np.ma.masked, np.load(tmp_path / "array.npy", mmap_mode="r"), pd.offsets.MonthEnd(2)),
            frame.set_flags(allows_duplicate_labels=False),
            pd.Timestamp("2026-01-15 09:00", tz=tz.gettz("Europe/Paris")),
            datetime(2026, 1, 15, 9, tzinfo=tz.tzstr("EST5EDT,M3.2.0,M11.1.0")),
        ]
    )


def test_a_zone_with_no_name_becomes_its_offset_or_is_refused_where_it_has_several(monkeypatch):
    zone = tz.tzrange("EST", -18000, "EDT")
    winter = DEFAULT_SERDE.loads(DEFAULT_SERDE.dumps(datetime(2026, 1, 1, tzinfo=zone)))
    assert winter.tzinfo == timezone(timedelta(hours=-5))
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT")
        time.tzset()
        times = pd.to_datetime(["2026-01-01", "2026-07-01"]).tz_localize(tz.tzlocal())
        assert list(DEFAULT_SERDE.loads(DEFAULT_SERDE.dumps(times[:1]))) == list(times[:1])
        with pytest.raises(SerializationError, match="tz_convert"):
            DEFAULT_SERDE.dumps(times)
    time.tzset()


def test_a_zone_is_never_read_from_a_path():
    text = '{"$t":"datetime","v":["2026-01-01T00:00:00",0,"/etc/localtime","dateutil"]}'
    with pytest.raises(SerializationError, match="unknown"):
        DEFAULT_SERDE.loads(text)


def test_a_few_rows_cost_what_those_rows_cost():
    words = [f"a rather long word, number {n}" for n in range(20_000)]
    frame = pd.DataFrame({"a": range(20_000), "b": words, "c": words})
    polars = pl.from_pandas(frame).with_columns(d=pl.concat_list("b"), e=pl.struct("b"))
    cuts = [
        *(frame[:3], frame.set_index(["a", "b"])[-3:], frame.astype("string[pyarrow]")[5:8]),
        *(polars[5:8], polars.select(pl.col("b").cast(pl.Categorical))[:3], polars["b"].tail(3)),
        *(polars.to_arrow(compat_level=pl.CompatLevel.newest())[5:8], polars.to_arrow()[5:8]),
    ]
    for cut in cuts:
        text = DEFAULT_SERDE.dumps(cut)
        assert len(text) < 5000
        assert_alike(DEFAULT_SERDE.loads(text), cut)
