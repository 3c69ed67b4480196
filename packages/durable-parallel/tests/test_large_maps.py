"""Maps whose items all fail, are far too many, or wait for different times."""

import itertools
from dataclasses import replace

import pytest

import durable_parallel as dp
from durable_core import Retry, limits
from durable_local._runner import invoker
from durable_parallel._batch import run as batch_run
from support import ALL, NEVER, error_of, result_of, run


@pytest.mark.slow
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


@pytest.fixture
def small_quota(monkeypatch):
    for module in (limits, batch_run):
        monkeypatch.setattr(module, "OPERATIONS", 100)


@pytest.fixture(params=["locally", "as on Lambda"])
def either_service(request, monkeypatch):
    """Lambda does not tell an invocation how many operations it has counted."""
    settings = invoker.RunnerSettings
    if request.param == "as on Lambda":
        monkeypatch.setattr(
            invoker,
            "RunnerSettings",
            lambda **fields: replace(settings(**fields), operations_used=None),
        )


EARLIER_MAPS = {
    "steps": lambda ctx: dp.map_steps(ctx, abs, range(60)),
    "chunks": lambda ctx: dp.map_steps(ctx, abs, range(120), batch_size=2),
    "contexts": lambda ctx: dp.map(ctx, lambda ctx, n: n, range(60)),
    "a stream": lambda ctx: list(dp.imap(ctx, abs, range(60), window=31)),
}


def map_after_pruning(earlier, item, count):
    def body(ctx):
        earlier(ctx)
        ctx.wait(1)
        return dp.map_steps(ctx, item, range(count)).success_count

    return body


@pytest.mark.usefixtures("small_quota", "either_service")
@pytest.mark.parametrize("earlier", EARLIER_MAPS)
def test_a_map_is_refused_before_it_starts_if_a_pruned_map_has_used_the_quota(earlier, tally):
    error = error_of(map_after_pruning(EARLIER_MAPS[earlier], tally, 40))
    assert error.error_type == "LimitError"
    assert tally.marks == []


@pytest.mark.usefixtures("small_quota", "either_service")
@pytest.mark.parametrize("earlier", EARLIER_MAPS)
def test_a_map_that_fits_beside_a_pruned_map_runs(earlier):
    assert result_of(map_after_pruning(EARLIER_MAPS[earlier], abs, 35)) == 35


@pytest.mark.usefixtures("small_quota")
def test_the_local_runner_counts_what_lay_in_a_child_context(tally):
    def earlier(ctx):
        ctx.run_in_child_context(lambda child: [child.step(int) for _ in range(60)])

    assert error_of(map_after_pruning(earlier, tally, 40)).error_type == "LimitError"
    assert tally.marks == []


@pytest.mark.usefixtures("small_quota")
def test_a_streams_earlier_windows_count_once():
    assert result_of(lambda ctx: len(list(dp.imap(ctx, abs, range(80), window=20)))) == 80
