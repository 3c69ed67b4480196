"""`rate=`. A slow machine only spreads attempts further, so these check that none comes early."""

import os
import time
from dataclasses import replace
from itertools import pairwise

import pytest

import durable_parallel as dp
from durable_core import Retry
from durable_local import Faults
from durable_local._runner import invoker
from support import ALL, NEVER, Tally, error_of, event_types, result_of, run, throw

RATE = 40


def noted(tally, n, info):
    tally(time.monotonic())
    return n if n % 4 or info.attempt > 1 else throw(ConnectionError())


def check_starts(starts, began, rate):
    """Check that the nth attempt started no sooner than n gaps after `began`.

    Any delay between `began` and the first attempt would hide a missing gap, so keep that short.
    """
    for n, start in enumerate(sorted(starts)):
        assert start >= began + n / rate, f"attempt {n} came early"


def check_pace(tally, began, count, rate=RATE):
    assert len(tally.marks) == count
    check_starts(map(float, tally.marks), began, rate)


@pytest.mark.parametrize("batch_size", [1, 5, "auto"])
def test_it_holds_over_all_workers_and_counts_retries(tally, tmp_path, workers, batch_size):
    warm_ups = Tally(tmp_path / "warm-ups")

    def body(ctx):
        # Starting the workers can take longer than all the gaps together, so do that first.
        dp.map_steps(ctx, lambda n, info: noted(warm_ups, n, info), [1, 2], workers=workers)
        began = ctx.step(time.monotonic)
        options = {"workers": workers, "batch_size": batch_size, "rate": RATE}
        batch = dp.map_steps(ctx, lambda n, info: noted(tally, n, info), range(12), **options)
        return began, batch.results()

    began, results = result_of(body)
    assert results == list(range(12))
    check_pace(tally, began, 15)


@pytest.mark.slow
def test_workers_that_start_late_do_not_make_up_for_it(tally, new_module, tmp_path):
    loads = Tally(tmp_path / "loads")
    source = f"""
        import os, time
        from support import Tally

        if os.getpid() != {os.getpid()}:
            time.sleep(0.5)
            Tally({str(loads.path)!r})(time.monotonic())

        def note(tally, n):
            tally(time.monotonic())
    """
    slow_to_load = new_module("slow_to_load", source)

    def body(ctx):
        options = {"workers": dp.Processes(3), "rate": 10}
        dp.map_steps(ctx, lambda n: slow_to_load.note(tally, n), range(6), **options)

    result_of(body)
    first_worker_ready = min(map(float, loads.marks))
    check_pace(tally, first_worker_ready, 6, rate=10)


def test_it_holds_across_a_streams_windows_and_suspensions_on_the_loop_too(tally):
    async def note(n):
        tally(time.monotonic())

    async def body(ctx):
        async for _ in dp.imap(ctx, note, range(6), window=1, rate=10):
            await ctx.wait(1)  # which takes no time here

    began = time.monotonic()
    result_of(body)
    check_pace(tally, began, 6, rate=10)


@pytest.mark.slow
def test_it_holds_across_crashes():
    """The gaps are long, since a new invocation takes some time even without a rate."""
    attempts = []

    def note(n):
        attempts.append((time.monotonic(), n))

    def body(ctx):
        began = ctx.step(time.monotonic)
        dp.map_steps(ctx, note, range(3), rate=2, retry=NEVER)
        return began

    finished = run(body, faults=Faults(replay_always=True))
    assert finished.invocations > 3
    assert {n for _, n in attempts} == {0, 1, 2}  # a crash may repeat some
    check_starts([start for start, _ in attempts], finished.result, rate=2)


@pytest.mark.slow
def test_a_gap_that_no_invocation_could_sit_out_is_a_wait_in_the_service(workers):
    def body(ctx):
        return dp.map_steps(ctx, abs, range(3), name="m", rate=1 / 3600, workers=workers).results()

    finished = run(body)
    assert finished.result == [0, 1, 2]
    ends = [finished.operation(f"m[{n}]").ended for n in range(3)]
    assert all((late - early).total_seconds() > 3590 for early, late in pairwise(ends))
    assert not any(e.get("InvocationCompletedDetails", {}).get("Error") for e in finished.history)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4])
def test_pacing_never_passes_the_deadline_and_cuts_no_chunk_short(tally, batch_size):
    def body(ctx):
        return len(dp.map_steps(ctx, tally, range(16), rate=10, batch_size=batch_size).results())

    finished = run(body, invocation_timeout=2.5)
    assert (finished.result, set(tally.counts.values())) == (16, {1})
    assert "WaitStarted" in event_types(finished)
    assert not any(e.get("InvocationCompletedDetails", {}).get("Error") for e in finished.history)


def test_a_chunk_that_no_invocation_has_the_time_for_is_refused(tally):
    error = error_of(lambda ctx: dp.map_steps(ctx, tally, range(200), rate=0.1, batch_size=200))
    assert (error.error_type, tally.marks) == ("LimitError", [])
    assert "needs 1,990 s, which no invocation has" in error.message


def test_after_a_failure_nothing_that_awaits_its_turn_starts(tally):
    def body(ctx):
        fail = lambda n: throw(ValueError(tally()))  # noqa: E731
        return dp.map_steps(ctx, fail, range(50), rate=0.02, retry=NEVER).failure_count

    assert (result_of(body), tally["ran"]) == (1, 1)


@dp.remote
def now(n):
    return time.monotonic()


def test_the_parts_of_lambdas_each_keep_their_share():
    def body(ctx):
        where = dp.Lambdas(2, part_size=3, inside=dp.Threads())
        return dp.map_steps(ctx, now, range(9), rate=RATE, workers=where, retry=Retry(1)).results()

    began = time.monotonic()
    assert max(result_of(body)) >= began + 3 * 2 * 2 / RATE  # locally they run one after another


@dp.remote
def slow_at_first(n):
    began = time.monotonic()
    if n == 0:
        time.sleep(0.6)
    return began


def starts_of_parts_behind_a_slow_one():
    def body(ctx):
        where = dp.Lambdas(4, inside=dp.Threads())
        return dp.map_steps(ctx, slow_at_first, range(4), rate=5, workers=where).results()

    return result_of(body)


def test_parts_that_queued_behind_a_slow_one_do_not_start_together():
    for early, late in pairwise(starts_of_parts_behind_a_slow_one()):
        assert late - early >= 0.199


@pytest.mark.slow
def test_a_part_that_cannot_see_the_others_counts_its_delay_from_when_it_runs(monkeypatch):
    settings = invoker.RunnerSettings

    def as_on_lambda(**fields):
        return replace(settings(**fields), last_attempt_of_other_parts=None)

    monkeypatch.setattr(invoker, "RunnerSettings", as_on_lambda)
    for early, late in pairwise(starts_of_parts_behind_a_slow_one()):
        assert late - early >= 0.199


@pytest.mark.slow
def test_parts_keep_a_gap_that_is_longer_than_an_invocation():
    def body(ctx):
        where = dp.Lambdas(3, inside=dp.Threads())
        dp.map_steps(ctx, now, range(3), name="m", rate=1 / 3600, workers=where).results()

    finished = run(body)
    ends = sorted(finished.operation(f"m[{n}]").ended for n in range(3))
    for early, late in pairwise(ends):
        assert (late - early).total_seconds() > 3590


@pytest.mark.parametrize("rate", [0, -1, float("nan"), float("inf"), "5", True])
def test_a_rate_is_a_number_above_zero(rate):
    error = error_of(lambda ctx: dp.map_steps(ctx, abs, [1], rate=rate, completion=ALL))
    assert "rate must be a number of attempts a second" in error.message
