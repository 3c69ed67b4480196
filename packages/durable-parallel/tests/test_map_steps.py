import asyncio
import os
import re
import time
from functools import partial
from types import SimpleNamespace

import pytest

import durable_parallel as dp
from durable_core import DirectoryBlobs, Offload, Retry, StepError
from durable_core._api import serve
from durable_local._runner import host, waiting
from durable_local._service import connection
from durable_parallel import _tasks
from durable_parallel._batch import scheduler
from support import ALL, NEVER, ONE, error_of, result_of, run, runner_for, throw


def test_each_item_is_one_step_directly_under_the_map(workers):
    finished = run(lambda c: dp.map_steps(c, abs, [-1, -2], name="m", workers=workers).results())
    parent, *steps = finished.operations
    assert finished.result == [1, 2]
    assert sorted((each.path, each.type, each.parent_id) for each in steps) == [
        ("m[0]", "STEP", parent.id),
        ("m[1]", "STEP", parent.id),
    ]


def test_an_async_function_is_run_to_its_end(workers):
    async def double(n):
        return 2 * n

    assert result_of(lambda c: dp.map_steps(c, double, [1, 2], workers=workers).results()) == [2, 4]


@pytest.mark.parametrize("announce_steps", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_only_failed_items_run_again_and_they_fail_one_by_one(
    workers, batch_size, announce_steps, tally
):
    def item(n):
        return throw(KeyError(n)) if tally(n) <= {1: 1, 6: 9}.get(n, 0) else n

    seen = []

    def body(ctx):
        options = {"batch_size": batch_size, "retry": Retry(3), "completion": ALL}
        seen.append(dp.map_steps(ctx, item, range(7), name="m", workers=workers, **options))
        ctx.wait(1)

    result_of(body, announce_steps=announce_steps)
    (error,) = seen[0].errors()
    assert seen[0] == seen[1]
    assert seen[0].results(skip_failed=True) == [0, 1, 2, 3, 4, 5]
    assert (type(error), error.path, error.caused_by(LookupError)) == (StepError, "m[6]", True)
    assert [tally[n] for n in range(7)] == [1, 2, 1, 1, 1, 1, 3]


@pytest.mark.slow
def test_200_000_items_in_batches_finish_and_replay(workers):
    def body(ctx):
        batch = dp.map_steps(ctx, abs, range(200_000), batch_size=1000, workers=workers)
        ctx.wait(1)
        return sum(batch.results())

    finished = run(body)
    assert (finished.result, len(finished.operations)) == (sum(range(200_000)), 202)


def test_a_batch_in_which_everything_fails_still_fits():
    def body(ctx):
        fail = lambda n: throw(ValueError(f"{n} " * 500))  # noqa: E731
        batch = dp.map_steps(ctx, fail, range(1000), batch_size=1000, retry=NEVER, completion=ALL)
        return [error.message.split()[0] for error in batch.errors()]

    assert result_of(body) == [str(n) for n in range(1000)]


@pytest.mark.parametrize("batch_size", [1, "auto"])
def test_results_larger_than_a_shared_call_are_stored_among_small_ones(workers, batch_size):
    """The local service refuses a call of over 750 KiB that holds more than one operation."""
    sizes = [1, 900_000, 900_000, 1, 900_000, 1]

    def body(ctx):
        batch = dp.map_steps(ctx, "x".__mul__, sizes, workers=workers, batch_size=batch_size)
        ctx.wait(1)
        return [len(text) for text in batch.results()]

    assert result_of(body) == sizes


def test_a_large_result_does_not_share_its_call_with_what_was_queued_before_it():
    def body(ctx):
        ctx.step(int, pure=True)
        return len(ctx.step(lambda: "x" * 900_000, pure=True))

    assert result_of(body) == 900_000


def test_gathered_steps_may_have_large_results():
    async def body(ctx):
        steps = [ctx.step(lambda: "x" * 900_000) for _ in range(4)]
        return [len(text) for text in await asyncio.gather(*steps)]

    assert result_of(body) == [900_000] * 4


def test_an_oversize_batch_says_what_to_change():
    error = error_of(lambda ctx: dp.map_steps(ctx, "x".__mul__, [399_000] * 3, batch_size=3))
    assert "smaller batch_size" in error.message


@pytest.mark.slow
def test_a_map_past_the_quota_is_refused_with_a_batch_size_that_fits(tally):
    refused = run(lambda ctx: dp.map_steps(ctx, tally, range(100_000)))
    assert (refused.error.error_type, refused.operations, tally.marks) == ("LimitError", [], [])
    size = int(re.search(r"batch_size=(\d+)", refused.error.message)[1])
    assert size == 4
    assert result_of(lambda c: dp.map_steps(c, abs, range(100_000), batch_size=size).success_count)


def test_workers_upload_large_results_themselves(tmp_path, tally):
    class Noting(DirectoryBlobs):
        def put(self, key, data):
            tally(os.getpid())
            super().put(key, data)

    def body(ctx):
        options = {"workers": dp.Processes(2), "item_serde": Offload(Noting(tmp_path / "blobs"))}
        batch = dp.map_steps(ctx, lambda letter: letter * 5_000_000, "ab", **options)
        ctx.wait(1)
        return [text[0] + str(len(text)) for text in batch.results()]

    finished = run(body)
    assert finished.result == ["a5000000", "b5000000"]
    assert max(len(operation.payload or "") for operation in finished.operations) < 1000
    assert (len(tally.marks), tally[os.getpid()]) == (2, 0)


@pytest.fixture
def work_takes_time(monkeypatch, tally):
    """For those who keep the deadline, each mark of the tally moves the clock by 100 seconds."""
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 100 * len(tally.marks))
    for module in (serve, host, waiting, connection, _tasks, scheduler):
        monkeypatch.setattr(module, "time", clock)


def slow(tally, n):
    return tally(n) and n


def in_a_step(tally, ctx, n):
    return ctx.step(partial(slow, tally, n))


@pytest.mark.parametrize("form", ["steps", "nested", "flat"])
def test_a_map_outlives_its_invocations(workers, form, tally, work_takes_time):
    def body(ctx):
        if form == "steps":
            return dp.map_steps(ctx, partial(slow, tally), range(24), workers=workers).results()
        item = partial(in_a_step, tally)
        return dp.map(ctx, item, range(24), workers=workers, flat=form == "flat").results()

    finished = run(body, invocation_timeout=820)
    assert (finished.result, len(tally.marks)) == (list(range(24)), 24)
    assert finished.invocations > 1
    ends = [event.get("InvocationCompletedDetails", {}) for event in finished.history]
    assert not any("Error" in end for end in ends)


def test_items_stay_in_order_across_invocations(tally, work_takes_time):
    def body(ctx):
        return dp.map_steps(ctx, partial(slow, tally), range(32), workers=dp.Processes(1)).results()

    finished = run(body)
    assert finished.result == list(map(int, tally.marks)) == list(range(32))
    assert finished.invocations > 1


def test_the_deadline_changes_no_id_and_every_invocation_makes_progress():
    def body(ctx):
        inner = lambda c, n: sum(dp.map_steps(c, abs, [n, n], workers=one).results())  # noqa: E731
        total = sum(dp.map(ctx, inner, range(3), workers=one).results())
        return ctx.step(lambda: total)

    one = dp.Threads(1)
    relaxed, hurried = run(body), runner_for(body, invocation_timeout=1.4).run()
    assert hurried.result == relaxed.result == 6
    assert hurried.invocations == 6
    own = [each.id for each in hurried.operations if each.type != "WAIT"]
    assert own == [each.id for each in relaxed.operations]


def test_a_quick_step_before_a_slow_one_does_not_fool_the_deadline(tally, work_takes_time):
    def item(ctx, n):
        ctx.step(int)
        return ctx.step(partial(slow, tally, n), at_most_once=True, retry=NEVER)

    finished = run(
        lambda c: dp.map(c, item, range(8), workers=ONE).results(), invocation_timeout=750
    )
    assert (finished.result, finished.invocations > 1) == ([*range(8)], True)
    assert not any("Error" in e.get("InvocationCompletedDetails", {}) for e in finished.history)
