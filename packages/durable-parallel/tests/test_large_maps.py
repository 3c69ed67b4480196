"""Maps whose items move, all fail, are far too many, or wait for different times."""

import itertools
import tempfile

import pytest

import durable_parallel as dp
from durable_core import Retry
from support import ALL, NEVER, error_of, result_of, run


def flaky(item, info):
    return 1 / (info.attempt - 1) and item


@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("later", ["abc", "cde", "dcb"])
def test_items_that_have_moved_are_noticed(workers, later, batch_size, tmp_path):
    def branch(ctx):
        items = later if (tmp_path / "seen").exists() else "bcd"
        (tmp_path / "seen").touch()
        dp.map_steps(ctx, flaky, [(each, 1) for each in items], name="m", batch_size=batch_size)

    error = error_of(lambda ctx: dp.parallel(ctx, [branch], workers=workers))
    assert error.error_type == "NonDeterminismError"
    assert "m[0] began with another item" in error.message


@pytest.mark.parametrize("make", [tempfile.mktemp, object, lambda: "same"])
def test_items_that_merely_differ_keep_working(make):
    item = lambda _, info: flaky(1, info)  # noqa: E731
    assert result_of(lambda ctx: dp.map_steps(ctx, item, [make(), make()]).results()) == [1, 1]


def test_a_chunk_of_thousands_of_failures_fits_and_keeps_their_paths():
    def body(ctx):
        options = {"name": "validate-customer-records", "retry": NEVER, "completion": ALL}
        last = dp.map_steps(ctx, int, ["x"] * 7000, batch_size=7000, **options).errors()[6999]
        return last.path, last.message[:15]

    assert result_of(body) == ["validate-customer-records[6999]", "invalid literal"]


@pytest.mark.parametrize("items", [range(10**8), range(10**30), itertools.count()], ids=str)
def test_far_too_many_items_are_refused_before_they_are_drawn(items):
    assert error_of(lambda ctx: dp.map_steps(ctx, abs, items)).error_type == "LimitError"


@pytest.mark.parametrize("kind", ["wait", "retry", "child"])
def test_a_branch_that_would_only_suspend_again_is_not_run(workers, kind, tally):
    def branch(ctx, n):
        tally(n)
        delay = 60 * (n + 1)
        if kind == "retry":
            ctx.step(lambda info: flaky(1, info), retry=Retry(2, delay, delay, jitter="none"))
        else:
            ctx.wait(delay) if kind == "wait" else ctx.run_in_child_context(lambda c: c.wait(delay))

    finished = run(lambda ctx: dp.map(ctx, branch, range(6), workers=workers).success_count)
    assert (finished.result, finished.invocations, set(tally.counts.values())) == (6, 7, {2})


def test_a_branch_with_an_open_callback_that_it_does_not_await_still_runs():
    def branch(ctx):
        ctx.create_callback()
        ctx.wait(60)
        return "went on"

    assert result_of(lambda ctx: dp.parallel(ctx, [branch]).results()) == ["went on"]
