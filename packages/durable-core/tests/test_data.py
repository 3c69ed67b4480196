"""Arrays, tables and pickles, and the blob store for a whole handler."""

import json
import pickle
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import durable_parallel as dp
from durable_core import DirectoryBlobs, Offload, Pickle, SerializationError, limits, replay_safe
from durable_core.extend.hosts import DEFAULT_SERDE
from durable_local import LocalRunner
from durable_runtime import durable
from support import result_of, run
from support.processes import output_of, write


def round_trip(value):
    found = DEFAULT_SERDE.loads(DEFAULT_SERDE.dumps(value))
    assert type(found) is type(value)
    return found


GRID = np.arange(24.0).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "value",
    [
        *(GRID, GRID.T, GRID[:, ::2, ::-1], GRID[:0], np.array(1), GRID.astype(">i2")),
        *(GRID.astype(complex), GRID.astype(str), GRID.astype("M8[ns]"), GRID > 3),
        np.array([(1, [2.0, 3.0])], [("größe", "u1"), ("b", "f4", 2)]),
        np.array(["a", "größe"], np.dtypes.StringDType()),
        *(np.float32(0.1), np.float64("nan"), np.uint64(2**63), np.True_, np.longlong(1)),
        *(np.str_("a"), np.datetime64("2026-01-01"), np.complex64(1j), np.longdouble(1) / 3),
    ],
    ids=lambda value: f"{value.dtype}{value.shape}",
)
def test_a_numpy_value_comes_back_as_it_was(value):
    found = round_trip(value)
    np.testing.assert_array_equal(found, value, strict=True)
    if isinstance(value, np.ndarray):
        assert (found.flags.writeable, np.isfortran(found)) == (True, np.isfortran(value))


def test_an_array_is_read_although_other_code_parses_python_meanwhile(tmp_path):
    script = """
        import ast, gc, sys
        import numpy as np
        from durable_core.extend.hosts import DEFAULT_SERDE

        text = DEFAULT_SERDE.dumps(np.arange(3))
        collections_in_parse = 0

        def parse_meanwhile(phase, info):
            # This stands for another thread, which gets its turn during a collection.
            global collections_in_parse
            caller = sys._getframe().f_back
            if caller is not None and caller.f_code is ast.parse.__code__:
                collections_in_parse += 1
                if collections_in_parse == 6:
                    ast.parse("1 + 2")

        gc.callbacks.append(parse_meanwhile)
        gc.set_threshold(1)
        print(DEFAULT_SERDE.loads(text).tolist())
        gc.callbacks.clear()
    """
    assert output_of(tmp_path, script).strip() == "[0, 1, 2]"


WHEN = pd.date_range("2026-03-28", periods=3, tz="Europe/Berlin", name="when")
COLUMNS = {
    "int": [1, 2, 3],
    0: [1.5, np.nan, 3],
    ("a", 1): ["x", None, "größe"],
    "mixed": [1, Decimal(2), [3]],
    "objects": pd.array(["a", "b", "c"], object),
    "nullable": pd.array([1, None, 3], "Int8"),
    "flag": pd.array([True, None, False], "boolean"),
    "text": pd.array(["a", None, "c"], "string[python]"),
    "arrow": pd.array(["a", None, "c"], pd.ArrowDtype(pa.string())),
    "category": pd.Categorical([2, None, 1], [3, 2, 1], ordered=True),
    "zoned": WHEN,
    "period": pd.period_range("2026-01", periods=3, freq="M"),
    "bins": pd.cut([1, 2, 3], 2),
    "more": [4, 5, 6],
}
FRAME = pd.DataFrame(COLUMNS)


@pytest.mark.parametrize(
    "frame",
    [
        *(FRAME, FRAME.set_index(WHEN), FRAME.set_index(["category", "zoned"]), FRAME[::-2]),
        *(FRAME[:0], FRAME[[]], FRAME[["int", "int"]], pd.DataFrame(), pd.DataFrame(GRID[0])),
        FRAME.groupby("int")[["more"]].agg(["min", "max"]),
    ],
)
def test_a_pandas_frame_and_its_parts_come_back_as_they_were(frame):
    pd.testing.assert_frame_equal(found := round_trip(frame), frame, check_index_type=True)
    for position in range(frame.shape[1]):
        pd.testing.assert_series_equal(round_trip(frame.iloc[:, position]), frame.iloc[:, position])
        found.iloc[:1, position] = found.iloc[:1, position]


@pytest.mark.parametrize("value", [WHEN[1], pd.Timestamp(1), pd.Timedelta(1), pd.NA, pd.NaT])
def test_a_pandas_scalar_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


def test_polars_and_arrow_values_come_back():
    frame = pl.DataFrame(
        {"kind": pl.Series(["b", None], dtype=pl.Enum(["a", "b"])), "nested": [[1], None]}
    ).with_columns(when=pl.datetime(2026, 1, 1, time_zone="Europe/Berlin"))
    table = frame.to_arrow().replace_schema_metadata({"from": "here"})
    for value in (frame, frame["kind"], table, table.to_batches()[0], table["when"], pa.array([1])):
        assert round_trip(value).equals(value)
    assert (round_trip(frame).schema, round_trip(table).schema.metadata) == (
        frame.schema,
        {b"from": b"here"},
    )


@pytest.mark.parametrize(
    "value",
    [
        np.array([object()]),
        np.ma.array([1]).view(type("Mine", (np.ma.MaskedArray,), {})),
        pd.Series([object()]),
        pl.Series([object()], dtype=pl.Object),
    ],
    ids=["objects", "a subclass", "a column of objects", "polars objects"],
)
def test_what_would_need_a_pickle_is_refused_with_that_remedy(value):
    with pytest.raises(SerializationError, match=r"Pickle\(\)"):
        DEFAULT_SERDE.dumps(value)


def test_numpy_results_leave_the_handler_as_plain_json():
    assert result_of(lambda ctx: [GRID[0, 0] > 1, np.float32(2)]) == [[False, False, True, True], 2]


@pytest.mark.slow
def test_a_scripts_own_class_is_pickled_in_a_worker_and_no_library_is_imported(tmp_path):
    source = """
        import sys
        from durable_core import Pickle

        class Model:
            def __init__(self, n):
                self.n, self.fn = n, helper

        def helper():
            pass

        def body(ctx):
            (model,) = dp.map_steps(ctx, Model, [7], workers=ONE, item_serde=Pickle()).results()
            return type(model) is Model and model.fn is helper and ctx.step(lambda: (model.n,))

        print(result_of(body), {"numpy", "pandas", "polars", "pyarrow"} & sys.modules.keys())
    """
    assert output_of(tmp_path, source) == "[7] set()"


class Counting(DirectoryBlobs):
    gets = 0

    def get(self, key):
        Counting.gets += 1
        return super().get(key)


@pytest.fixture
def with_blobs(tmp_path):
    Counting.gets = 0

    def runner(body, serde=None, **options):
        handler = durable(blobs=Counting(tmp_path / "blobs"), serde=serde)(lambda _, c: body(c))
        return LocalRunner(handler, **options)

    return runner


@pytest.mark.slow
@pytest.mark.parametrize("serde", [None, json, Pickle()], ids=["default", "json", "pickle"])
def test_whatever_is_large_goes_to_the_handlers_store(with_blobs, workers, serde):
    large = lambda *_: "x" * 1_200_000  # noqa: E731

    def body(ctx):
        graph = dp.Flow()
        node = graph.node("large", large)
        chunked = dp.map_steps(
            ctx, lambda _: "x" * 40_000, range(30), workers=workers, batch_size=30
        )
        found = [
            ctx.step(large),
            ctx.run_in_child_context(large),
            ctx.wait_for_condition(large, initial="", poll=lambda state, n: 1 if n < 2 else None),
            *dp.map_steps(ctx, large, [0], workers=workers).results(),
            *dp.map(ctx, large, [0], workers=workers).results(),
            *dp.flow(ctx, graph, outputs=[node], workers=workers).outputs,
            "".join(chunked.results()),
        ]
        replay_safe.uuid4(ctx)
        ctx.wait(1)
        return [len(each) for each in found]

    finished = with_blobs(body, serde).run()
    assert finished.result == [1_200_000] * 7, finished.error


@pytest.mark.parametrize("serde", [None, Pickle()], ids=["default", "pickle"])
def test_a_large_array_is_stored_as_bytes_and_not_fetched_to_check_it(with_blobs, tmp_path, serde):
    array = np.arange(100_000.0)
    assert with_blobs(lambda ctx: ctx.step(lambda: array)[-1], serde).run().result == 99_999
    (blob,) = (tmp_path / "blobs").iterdir()
    assert (array.tobytes() in blob.read_bytes(), Counting.gets) == (True, 0)


def test_a_result_is_fetched_when_it_is_read_and_only_once(with_blobs, tmp_path):
    def body(ctx):
        offload = Offload(Counting(tmp_path / "other"))
        batch = dp.map_steps(ctx, bytes, [100_000] * 3)
        dp.map_steps(ctx, bytes, [100_000], item_serde=offload)
        counts = [batch.success_count and Counting.gets]
        counts += [len(batch.items[0].result) and Counting.gets for _ in range(2)]
        return counts, pickle.loads(pickle.dumps(batch)) == batch == ctx.step(lambda: batch)

    assert with_blobs(body).run().result == [[0, 1, 1], True]


def test_an_answer_is_never_taken_for_a_reference_or_a_pickle(with_blobs):
    def body(ctx):
        ctx.step(lambda: "x" * 300_000, name="large")
        return [ctx.wait_for_callback(str), ctx.create_callback().result()]

    waiting = with_blobs(body, Pickle()).run()
    answers = [waiting.operation("large").payload, Pickle().dumps(1)]
    for answer in answers:
        waiting.callbacks[0].succeed(answer)
        waiting.resume()
    assert waiting.result == answers


class Model:
    pass


@pytest.mark.parametrize(
    ("item", "batch_size"),
    [(lambda _: "x" * 1_100_000, 1), (lambda _: "x" * 30_000, 40), (lambda _: Model(), 1)],
    ids=["a large item", "a large chunk", "an object"],
)
def test_every_remedy_for_a_result_works_to_the_letter(item, batch_size, tmp_path):
    def attempt(batch_size, **options):
        def body(_, ctx):
            return dp.map_steps(ctx, item, range(40), batch_size=batch_size).success_count

        return LocalRunner(durable(**options)(body)).run()

    message, followed = attempt(batch_size).error.message, []
    if "@durable(blobs=" in message:
        followed.append(attempt(batch_size, blobs=DirectoryBlobs(tmp_path)))
    if "@durable(serde=Pickle())" in message:
        followed.append(attempt(batch_size, serde=Pickle()))
    if found := re.search(r"batch_size, such as (\d+)", message):
        followed.append(attempt(int(found[1])))
    assert [each.result for each in followed] == [40] * (1 + (batch_size > 1))


def test_every_remedy_for_pickling_works_to_the_letter(tmp_path):
    write(
        tmp_path / "locked.py",
        "import threading\nLOCK = threading.Lock()\ndef work(n): return LOCK.locked()",
    )
    source = """
        import threading, locked
        LOCK = threading.Lock()
        work = lambda n: LOCK.locked()
        print(error_of(lambda ctx: dp.map_steps(ctx, work, [0], workers=ONE)).message)
        print(mapped(locked.work), mapped(work, workers=dp.Threads()))
    """
    message, results = output_of(tmp_path, source).splitlines()
    assert ("importable module" in message, "Threads()" in message) == (True, True)
    assert results == "[False] [False]"


def test_the_remedy_for_storing_too_much_works_to_the_letter(tmp_path, monkeypatch):
    def attempt(serde):
        return run(
            lambda c: dp.map_steps(c, lambda _: "x" * 9000, range(20), item_serde=serde) and 1
        )

    monkeypatch.setattr(limits, "STORED_BYTES", 100_000)
    assert "Offload(blobs, threshold=0)" in attempt(None).error.message
    assert attempt(Offload(DirectoryBlobs(tmp_path), threshold=0)).result == 1


@pytest.mark.parametrize("cut", [lambda a: a, np.transpose, lambda a: a[::2, ::-1].astype("M8[s]")])
def test_a_large_array_comes_back_as_a_writable_one_of_its_own(tmp_path, workers, cut):
    array = cut(np.arange(90_000).reshape(300, 300))

    @durable(blobs=DirectoryBlobs(tmp_path))
    def handler(event, ctx):
        (item,) = dp.map_steps(ctx, lambda _: array, [0], workers=workers).results()
        for found in (item, ctx.step(lambda: array)):
            np.testing.assert_array_equal(found, array, strict=True)
            assert (found.flags.writeable, np.shares_memory(found, array)) == (True, False)
            assert np.isfortran(found) == np.isfortran(array)
        ctx.wait(1)

    waiting = LocalRunner(handler).start()
    (blob,) = tmp_path.iterdir()
    np.testing.assert_array_equal(np.load(blob), array)
    assert LocalRunner(handler).run().status == "SUCCEEDED"
    blob.write_bytes(blob.read_bytes()[:-1] + b"!")
    assert "has been altered" in waiting.resume().error.message
