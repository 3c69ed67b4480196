"""A stored result is only ever paired with the item that it was computed from."""

import os
import shutil
import sqlite3
from functools import partial
from uuid import NAMESPACE_DNS, uuid5

import numpy as np
import pytest

import durable_parallel as dp
from durable_local import LocalRunner
from durable_runtime import durable
from support import ALL, NEVER, ROOT, answer_all, error_of, result_of, retried, run, runner_for
from support.emulator import MAIN, emulating
from support.remote_functions import lambdas
from support.sample_objects import Document
from support.sqlite_inspection import query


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


@pytest.mark.slow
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


def test_a_shared_array_is_hashed_once(monkeypatch):
    shared, reads, real = np.zeros(10**6), [], np.nditer
    monkeypatch.setattr(
        np, "nditer", lambda array, *a, **k: reads.append(1) or real(array, *a, **k)
    )
    items = ((shared[:], n) for n in range(9))
    assert result_of(lambda ctx: list(dp.imap(ctx, len, items, window=3))) == [2] * 9
    assert len(reads) == 1


def waiting_after(batch):
    """A run that has finished `batch(ctx)`, and waits for a callback before it returns that."""

    def handler(ctx):
        results = batch(ctx).results()
        ctx.wait_for_callback(lambda id: None, name="go")
        return results

    return run(handler)


def test_database_rows_that_come_in_another_order_are_refused():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.row_factory = sqlite3.Row
    rows = database.execute("select 'ann' as name union all select 'bob'").fetchall()
    waiting = waiting_after(lambda ctx: dp.map_steps(ctx, lambda row: row["name"], rows, name="m"))
    rows.reverse()
    assert "m[0] began with another item" in answer_all(waiting).error.message


def test_objects_replay_after_a_map_has_filled_their_lazy_attribute():
    def handler(ctx):
        documents = [Document("a"), Document("b")]
        sizes = dp.map_steps(ctx, lambda document: len(document.text), documents).results()
        texts = dp.map_steps(ctx, lambda document: document.text, documents).results()
        ctx.wait(60)
        return [sizes, texts]

    assert result_of(handler) == [[9, 9], ["text of a", "text of b"]]


def test_an_item_that_cannot_be_read_is_refused_before_any_item_runs(tally):
    items = [1, (n for n in range(3))]
    error = error_of(lambda ctx: dp.map_steps(ctx, lambda item: tally(), items, name="m"))
    assert "m[1]" in error.message
    assert "a generator cannot be read" in error.message
    assert "item_key" in error.message
    assert tally.marks == []


def test_item_key_stands_for_an_item_that_cannot_be_read():
    def handler(ctx):
        items = [(3, (n for n in range(3)))]
        sums = dp.map_steps(ctx, lambda pair: sum(pair[1]), items, item_key=lambda pair: pair[0])
        return sums.results()

    assert result_of(handler) == [3]


def deploy(region, ctx):
    return ctx.step(lambda: region.upper())


def deploying(region):
    return lambda ctx: deploy(region, ctx)


def with_token(token, regions):
    return [partial(lambda token, region, ctx: region, token, region) for region in regions]


BRANCHES = {
    "named": lambda regions: {region: partial(deploy, region) for region in regions},
    "partials": lambda regions: [partial(deploy, region) for region in regions],
    "defaults": lambda regions: [lambda ctx, r=region: deploy(r, ctx) for region in regions],
    "lists": lambda regions: [lambda ctx, r=[region]: deploy(r[0], ctx) for region in regions],
    "ids": lambda regions: [
        lambda ctx, id=uuid5(NAMESPACE_DNS, region): str(id)  # noqa: B008
        for region in regions
    ],
    "with a token": lambda regions: with_token(os.urandom(8), regions),
    "closures": lambda regions: [deploying(region) for region in regions],
}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("make", BRANCHES.values(), ids=BRANCHES)
def test_branches_that_come_in_another_order_are_refused(make, flat):
    regions = ["eu", "us"]
    waiting = waiting_after(lambda ctx: dp.parallel(ctx, make(regions), name="p", flat=flat))
    regions.reverse()
    assert "p began with other branches" in answer_all(waiting).error.message


def test_a_value_that_is_bound_to_a_branch_may_differ_on_replay():
    def batch(ctx):
        token = os.urandom(8).hex()
        return dp.parallel(ctx, [lambda ctx, n=n, token=token: n for n in range(3)])

    assert answer_all(waiting_after(batch)).result == [0, 1, 2]
