"""Maps whose items all fail, are far too many, or wait for different times."""

import itertools

import pytest

import durable_parallel as dp
from durable_core import Retry
from support import ALL, NEVER, error_of, result_of, run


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
            ctx.step(
                lambda info: 1 / (info.attempt - 1), retry=Retry(2, delay, delay, jitter="none")
            )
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
