"""A stored result is only ever paired with the item that it was computed from."""

import logging
import os
import shutil
import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from uuid import UUID

import boto3
import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import durable_parallel as dp
from durable_core.extend.operations import Digester
from durable_local import LocalRunner
from durable_runtime import durable
from support import ALL, NEVER, ROOT, result_of, retried, run, runner_for
from support.emulator import MAIN, emulating
from support.processes import output_of
from support.remotes import lambdas
from support.stores import query


@dp.remote
def invert(n):
    return 12 // n


@dp.remote
def in_a_step(ctx, n):
    return ctx.step(partial(invert, n), retry=NEVER)


def mapping(layout, ctx, items, **options):
    options |= {"name": "m"}
    if layout == "stream":
        return list(dp.imap(ctx, invert, items, retry=NEVER, window=3, **options))
    options |= {
        "completion": ALL,
        "workers": lambdas(part_size=2) if layout == "parts" else dp.Threads(),
    }
    if layout in ("nested", "flat"):
        return dp.map(ctx, in_a_step, items, flat=layout == "flat", **options).results()
    size = 2 if layout == "chunks" else 1
    return dp.map_steps(ctx, invert, items, batch_size=size, retry=NEVER, **options).results()


layouts = pytest.mark.parametrize(
    "layout", ["steps", "chunks", "nested", "flat", "parts", "stream"]
)


@layouts
@pytest.mark.parametrize("later", [[1, 2, 3, 6], [1, 2, 4, 3]])
def test_other_items_are_refused_after_the_map_has_finished(layout, later):
    items = [1, 2, 3, 4]
    waiting = runner_for(
        lambda ctx: [mapping(layout, ctx, items), ctx.create_callback().result()]
    ).run()
    items[:] = later
    waiting.callbacks[0].succeed()
    error = waiting.resume().error
    assert error.error_type == "NonDeterminismError"
    assert error.message.startswith(f"m[{3 if later[2] == 3 else 2}] began with another item")


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("later", ["abc", "cde", "dcb", "bc", "bcde"])
def test_other_items_are_refused_while_it_is_under_way(workers, later, batch_size, tmp_path):
    def branch(ctx):
        items = later if (tmp_path / "seen").exists() else "bcd"
        (tmp_path / "seen").touch()
        flaky = lambda item, info: 1 / (info.attempt - 1)  # noqa: E731
        dp.map_steps(ctx, flaky, [(each, 1) for each in items], name="m", batch_size=batch_size)

    error = run(lambda ctx: dp.parallel(ctx, [branch], workers=workers)).error
    assert error.error_type == "NonDeterminismError"
    assert ("m[0] began with another" if later[0] != "b" else "has 3 items") in error.message


@pytest.mark.parametrize("has_finished", [False, True])
def test_other_items_are_refused_on_aws(has_finished, monkeypatch):
    versions = iter([[1, 2], [2, 1]])

    @durable
    def handler(event, ctx):
        dp.map(ctx, lambda inner, n: has_finished or inner.wait(1), next(versions), name="m")
        ctx.wait(1)

    with emulating({MAIN: handler}, monkeypatch) as emulator:
        state, history = emulator.execute({})
    assert state["Error"]["ErrorMessage"].startswith("m began with other items")
    assert "Facts" not in repr(history)


@layouts
def test_item_key_says_what_to_compare(layout):
    sign = iter([1, -1, 1, -1, 1])

    def body(ctx):
        results = mapping(layout, ctx, [next(sign) * 2], item_key=abs)
        ctx.wait(1)
        return results

    assert result_of(body) == [6]


@layouts
def test_a_retry_may_replace_only_the_items_for_which_nothing_is_stored(layout):
    items = [1, 2, 0, 4]
    failed = run(lambda ctx: [mapping(layout, ctx, items), ctx.wait(1)][0])
    items[:] = [2, 1, 3, 4]
    assert failed.retry().error.message.startswith("m[0] began with another item")
    items[:] = [1, 2, 3, 4]
    assert failed.retry().result == [12, 6, 4, 3]


@pytest.mark.parametrize("flat", [False, True])
def test_a_failed_item_with_a_stored_step_may_not_be_replaced(flat):
    items = [0]
    branch = lambda ctx, n: [ctx.step(lambda: n), in_a_step(ctx, n)]  # noqa: E731
    failed = run(lambda ctx: dp.map(ctx, branch, items, name="m", flat=flat).results())
    items[0] = 6
    assert failed.retry().error.message.startswith("m[0] began with another item")
    assert failed.retry("m[0]").result == [[6, 2]]


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_replaced_item_may_have_another_name_and_more_may_follow(batch_size):
    items, options = [1, 0], {"item_name": str, "batch_size": batch_size, "retry": NEVER}
    failed = run(lambda ctx: dp.map_steps(ctx, invert, items, **options).results())
    items[1:] = [2, 3]
    assert failed.retry().result == [12, 6, 4]


def test_a_move_is_still_noticed_in_a_run_of_format_1(tmp_path):
    store = shutil.copy(ROOT / "tests/saved/format-1-retried/runs.db", tmp_path)
    retry = "SELECT min(position) FROM log WHERE run = 5 AND entries LIKE '%ExecutionRetried%'"
    query(store, f"DELETE FROM log WHERE position >= ({retry})")
    moved = durable(lambda e, c: dp.map(c, retried.two_steps, [1, 0, 2, 3], name="m", flat=True))
    failed = LocalRunner(moved, store=store).open({}, "flat")
    assert "m[0] began with another item" in failed.retry(repeat=True).error.message


def digest(item):
    return Digester.of_all(Digester().describe([item]))


@dataclass
class Order:
    id: int
    note: object = field(default=None, compare=False)


class Plain:
    def __init__(self, tags):
        self.tags, self.lock, self.me = tags, threading.Lock(), self

    @cached_property
    def costly(self):
        return os.urandom(8)


class Slotted:
    __slots__ = ("n",)

    def __init__(self, n):
        self.n = n


class Keyed:
    def __init__(self, id):
        self.id, self.made = id, os.urandom(8)

    def __eq__(self, other):
        return self.id == other.id


def ring(n):
    nodes = [Plain({index + n}) for index in range(60)]
    for node in nodes:
        node.others = set(nodes[:5])
    return nodes[0]


def warmed(n):
    (made := Plain(n)).costly  # noqa: B018
    return made


Point = namedtuple("Point", "x y")
MAKERS = {
    "int": int,
    "huge": lambda n: 10**5000 + n,
    "float": lambda n: n / 3,
    "text": lambda n: "a" * 5000 + str(n) + "a" * 5000,
    "surrogate": lambda n: f"\udc80{n}",
    "bytes": lambda n: bytes([n]) * 100,
    "decimal": lambda n: Decimal(n) / 10,
    "fraction": lambda n: Fraction(n, 7),
    "complex": lambda n: n * 1j,
    "uuid": lambda n: UUID(int=n),
    "path": lambda n: Path(str(n)),
    "datetime": lambda n: datetime(2026, 1, n, tzinfo=UTC),
    "range": range,
    "dict": lambda n: {"a": [{"b": n}]},
    "set": lambda n: {"a", n},
    "dataclass": lambda n: Order(n, os.urandom(8)),
    "object": lambda n: Plain({"a", n}),
    "cached": warmed,
    "slots": Slotted,
    "own eq": Keyed,
    "ring": ring,
    "partial": partial(partial, pow),
    "method": lambda n: Plain(n).__init__,
    "error": ValueError,
    "with handles": lambda n: (n, logging.getLogger(), httpx.Client(), boto3.client("s3")),
    "resource": lambda n: boto3.resource("s3").Object("bucket", str(n)),
    "array": lambda n: np.arange(6).reshape(2, 3).T * n,
    "strings": lambda n: np.array([str(n), {"a", "b"}], object),
    "record": lambda n: np.array([(1, n)], np.dtype("u1, f8", align=True)),
    "masked": lambda n: np.ma.array([n, os.getpid()], mask=[0, 1]),
    "moment": lambda n: np.datetime64(n, "D"),
    "frame": lambda n: pd.DataFrame(
        {"a": ["x", None], "b": [1, n]}, index=pd.date_range("2026", periods=2)
    ),
    "row": lambda n: pd.Series({"a": "x", "b": n}),
    "polars": lambda n: pl.DataFrame({"a": ["x"], "b": [n]}),
    "arrow": lambda n: pa.table({"a": ["x"], "b": [n]}),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_digest_follows_value(make):
    assert digest(make(2)) == digest(make(2)) != digest(make(3))


SHARED = ["shared"]
EQUAL = [
    (1, 1.0, True, np.int32(1), np.float32(1), Decimal("1.00"), Fraction(1)),
    (0.5, Decimal("0.5"), Fraction(1, 2), np.float64(0.5)),
    ({"a": 1, "b": 2}, {"b": 2, "a": 1}, OrderedDict(b=2, a=1)),
    ((1, 2), Point(1, 2)),
    ({1}, frozenset({1})),
    ([SHARED, SHARED], [["shared"], ["shared"]]),
    (
        datetime(2026, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
        datetime(2026, 1, 1, tzinfo=UTC),
    ),
    (np.eye(3)[:, :2], np.asfortranarray(np.eye(3)[:, :2])),
    (pa.chunked_array([[1], [2]]), pa.chunked_array([[1, 2]])),
    (Plain(1), warmed(1)),
]


@pytest.mark.parametrize("values", EQUAL, ids=lambda values: type(values[0]).__name__)
def test_equal_items_never_differ(values):
    assert len(set(map(digest, values))) == 1


def test_items_that_only_look_alike_differ():
    items = ["a,b", ("a", "b"), ["a", "b"], ("a,b",), "1", 1, None, "None", b"1", {1}, (1,), {1: 1}]
    assert len(set(map(digest, items))) == len(items)


def test_a_memory_map_is_its_place_in_its_file(tmp_path):
    array = np.memmap(tmp_path / "a", mode="w+", shape=(2, 4))
    before = digest(array[1])
    array[:] = 7
    assert before == digest(array[1]) != digest(array[0])


def test_digests_are_a_stored_format(tmp_path):
    source = """
        import datetime, decimal, pathlib, numpy
        from durable_core.extend.operations import Digester
        class Plain:
            def __init__(self):
                self.tags, self.me = set("abcdef"), self
        items = [1, 2.5, "a", b"b", None, {"k": frozenset("xyz")}, Plain(), pathlib.Path("a/b")]
        items += [datetime.date(2026, 1, 1), decimal.Decimal("0.1"), numpy.arange(3.0), print]
        print(Digester.of_all(Digester().describe(items)))
    """
    assert output_of(tmp_path, source) == "edc41ed4d5b5f946"


def test_a_shared_array_is_hashed_once(monkeypatch):
    shared, reads, real = np.zeros(10**6), [], np.nditer
    monkeypatch.setattr(
        np, "nditer", lambda array, *a, **k: reads.append(1) or real(array, *a, **k)
    )
    items = ((shared[:], n) for n in range(9))
    assert result_of(lambda ctx: list(dp.imap(ctx, len, items, window=3))) == [2] * 9
    assert len(reads) == 1
