"""Whether two values are equal and behave the same."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def assert_alike(found, value):
    assert type(found) is type(value), (found, value)
    if isinstance(value, pd.DataFrame):
        assert_alike(found.columns, value.columns)
        assert_alike(found.index, value.index)
        assert (found.flags, found.attrs) == (value.flags, value.attrs)
        for position in range(value.shape[1]):
            assert_alike(found.iloc[:, position], value.iloc[:, position])
    elif isinstance(value, pd.MultiIndex):
        pd.testing.assert_index_equal(found, value, check_categorical=False)
        assert list(found.argsort()) == list(value.argsort())
    elif isinstance(value, pd.Series | pd.Index):
        assert_alike([found.name, found.dtype], [value.name, value.dtype])
        assert getattr(found, "freq", None) == getattr(value, "freq", None)
        assert_alike(list(found), list(value))
        if isinstance(value, pd.Series):
            assert_alike(found.index, value.index)
    elif isinstance(value, np.ma.MaskedArray) and value is not np.ma.masked:
        for name in ("data", "mask", "fill_value", "hardmask"):
            assert_alike(getattr(found, name), getattr(value, name))
    elif isinstance(value, np.ndarray):
        assert (found.dtype, found.shape) == (value.dtype, value.shape)
        assert_alike(np.asarray(found).tolist(), np.asarray(value).tolist())
    elif isinstance(value, pl.DataFrame | pl.Series):
        assert_alike(*(pl.DataFrame(each).to_arrow() for each in (found, value)))
        assert pl.DataFrame(found).schema == pl.DataFrame(value).schema
    elif isinstance(value, pa.Table | pa.RecordBatch):
        assert found.schema.equals(value.schema, check_metadata=True)
        assert repr(found.to_pylist()) == repr(value.to_pylist())
    elif isinstance(value, list | tuple):
        for each, expected in zip(found, value, strict=True):
            assert_alike(each, expected)
    elif isinstance(value, dict):
        assert_alike(list(found.items()), list(value.items()))
    elif isinstance(value, datetime) and value is not pd.NaT:
        later = timedelta(days=180)
        assert (found.isoformat(), found.fold) == (value.isoformat(), value.fold)
        assert (found + later).isoformat() == (value + later).isoformat()
    elif isinstance(value, np.dtype | pd.api.extensions.ExtensionDtype):
        assert found == value
    else:
        assert found is value or repr(found) == repr(value) or found == value, (found, value)
