"""A map on many machines. Locally each part is an execution of its own, as it is on AWS."""

import os
import re
import threading
import time
from dataclasses import dataclass
from datetime import date
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import (
    ChildContextError,
    DirectoryBlobs,
    InvokeError,
    Pickle,
    Retry,
    StepError,
    StepTimeoutError,
)
from durable_local import LocalRunner
from durable_runtime import durable
from support import ALL, NEVER, answer_all, error_of, result_of, run
from support.processes import output_of
from support.remote_functions import approve, event_of, lambdas, noted, same, scale


def parts_of(finished):
    return [each.path for each in finished.operations if each.type == "CHAINED_INVOKE"]


@dataclass
class Point:
    x: int
    day: date


@dp.remote
def invert(n):
    return 6 // n


@dp.remote
def misbehave(how):
    if how == "dies":
        os._exit(7)
    if how == "hangs":
        threading.Event().wait()
    if how == "unstorable":
        return threading.Lock()
    return how


@dp.remote
def nap(n):
    time.sleep(0.01)
    return n


@dp.remote
def zeros(size):
    return "0" * size


@pytest.mark.parametrize("batch_size", [1, 2])
def test_items_keep_their_order_and_their_paths(workers, batch_size):
    def body(ctx):
        fn = partial(partial(scale, 10), offset=1)
        options = {"workers": lambdas(inside=workers), "batch_size": batch_size}
        return dp.map_steps(ctx, fn, range(8), name="m", **options).results()

    finished = run(body)
    assert finished.result == [10 * n + 1 for n in range(8)]
    assert parts_of(finished) == ["m[0-2]", "m[3-5]", "m[6-7]"]
    assert finished.operation("m[4]").result == 41
    assert finished.invocations == 2
    assert scale(2, 3) == 6


def test_values_keep_their_types_and_items_their_names():
    items = [Point(1, date(2026, 1, 1)), (1, {2}), b"\xff", "\udc80"]

    def body(ctx):
        options = {"workers": lambdas(2), "item_name": lambda item, index: f"é{index}"}
        return dp.map_steps(ctx, same, iter(items), name="m", **options).results() == items

    finished = run(body)
    assert finished.result is True
    assert finished.operation("é3").path == "m[3]"


def test_no_items_start_no_part():
    finished = run(lambda ctx: dp.map_steps(ctx, same, [], workers=lambdas()).results())
    assert (finished.result, parts_of(finished)) == ([], [])


def test_an_item_fails_and_is_retried_by_itself(tally):
    def body(ctx):
        options = {"workers": lambdas(2), "completion": ALL, "retry": Retry(on=[OSError])}
        batch = dp.map_steps(ctx, partial(noted, tally.path), [3, 1, 0, 2], name="m", **options)
        (error,) = batch.errors()
        assert (type(error), error.path) == (StepError, "m[2]")
        assert error.caused_by(ArithmeticError)
        assert "6 // n" in error.stack_trace
        return batch.results(skip_failed=True)

    assert result_of(body) == [2, 6, 3]
    assert sorted(tally.counts.values()) == [1, 1, 1, 2]


def test_a_part_may_wait_and_its_items_may_fail_with_data():
    def body(ctx):
        batch = dp.map(ctx, approve, "abc", name="m", workers=lambdas(2), completion=ALL)
        (error,) = batch.errors()
        assert type(error) is ChildContextError
        return batch.results(skip_failed=True), error.path

    waiting = run(body)
    waiting.callback("m[1]/approval").fail("No", "no")
    assert answer_all(waiting).result == [[["yes", "a", 0], ["yes", "c", 2]], "m[1]/approval"]


@pytest.mark.slow
def test_a_part_may_lose_a_worker_and_time_out_an_item():
    def body(ctx):
        options = {"workers": lambdas(1, inside=dp.Processes(2)), "completion": ALL, "timeout": 1}
        batch = dp.map_steps(ctx, misbehave, ["dies", "hangs", "ok"], retry=NEVER, **options)
        died, hung = batch.errors()
        assert died.caused_by(dp.WorkerDiedError)
        assert type(hung) is StepTimeoutError
        return batch.results(skip_failed=True)

    assert result_of(body) == ["ok"]


def test_a_part_may_outlive_an_invocation():
    class Counter:
        invocations = 0

        def invocation_started(self, invocation):
            self.invocations += 1

    def body(ctx):
        return dp.map_steps(ctx, nap, range(3), workers=lambdas(1)).results()

    assert result_of(body, invocation_timeout=1.4, observers=[counter := Counter()]) == [0, 1, 2]
    assert counter.invocations >= 2 + 3


def test_a_part_that_fails_as_a_whole_fails_only_its_own_items():
    def body(ctx):
        items = ["a", "b", "unstorable", "d"]
        batch = dp.map_steps(ctx, misbehave, items, name="m", workers=lambdas(2), completion=ALL)
        for error in batch.errors():
            assert type(error) is StepError
            assert error.caused_by(InvokeError)
            assert re.search(r"m\[2-3\], failed as a whole: m\[2\] cannot store", error.message)
        return batch.results(skip_failed=True), [error.path for error in batch.errors()]

    assert result_of(body) == [["a", "b"], ["m[2]", "m[3]"]]


@pytest.mark.parametrize(("count", "most", "expected"), [(2, None, 2), (4, 3, 3)])
def test_only_so_many_parts_are_open_at_once(count, most, expected):
    def body(ctx):
        workers = lambdas(count, part_size=1)
        return dp.map(ctx, approve, range(6), workers=workers, max_concurrency=most).success_count

    waiting = run(body)
    assert len(waiting.callbacks) == len(parts_of(waiting)) == expected
    assert answer_all(waiting).result == 6


@pytest.mark.parametrize("cancel", [False, True])
def test_an_early_end_starts_no_more_parts_and_joins_the_open_ones(cancel):
    def body(ctx):
        first = dp.Completion.first_successful(cancel_running=cancel)
        batch = dp.map(ctx, approve, range(4), workers=lambdas(2, part_size=1), completion=first)
        ctx.wait(1)
        return [item.status for item in batch.items]

    waiting = run(body)
    waiting.callback("map#1[1]/approval").succeed()
    assert waiting.resume().status == ("SUCCEEDED" if cancel else "RUNNING")
    first = "STARTED" if cancel else "SUCCEEDED"
    assert answer_all(waiting).result == [first, "SUCCEEDED", "CANCELLED", "CANCELLED"]


@pytest.mark.parametrize("workers", [dp.Threads(2), dp.Processes(2)], ids=str)
def test_a_branch_may_map_on_lambdas(workers):
    def branch(ctx, n):
        return dp.map_steps(ctx, partial(scale, n), [1, 2], workers=lambdas()).results()

    assert result_of(lambda ctx: dp.map(ctx, branch, [1, 5], workers=workers).results()) == [
        [1, 2],
        [5, 10],
    ]


def test_a_scripts_function_is_remote_in_a_worker_too(tmp_path):
    source = """
        @dp.remote
        def double(n):
            return 2 * n
        def branch(ctx, n):
            return dp.map_steps(ctx, double, [n], workers=dp.Lambdas()).results()
        print(result_of(lambda ctx: dp.map(ctx, branch, [4], workers=ONE).results()))
    """
    assert output_of(tmp_path, source) == "[[8]]"


def test_large_items_and_results_go_through_blobs_and_are_fetched_once(tmp_path):
    class Counting(DirectoryBlobs):
        def get(self, key):
            fetched.append(key)
            return super().get(key)

    @durable(blobs=Counting(tmp_path))
    def handler(event, ctx):
        items = [str(n) * 4000 for n in range(100, 400)]
        return dp.map_steps(ctx, same, items, workers=lambdas(1, part_size=100)).results() == items

    fetched = []
    assert LocalRunner(handler).run().result is True
    assert len(fetched) == 3 + 3  # each part's items, and each part's outcomes


def test_the_handlers_serde_stores_results_but_never_items():
    handler = durable(serde=Pickle())(
        lambda event, ctx: dp.map_steps(ctx, same, [(1,)], workers=lambdas()).results()
    )
    finished = LocalRunner(handler).run()
    assert finished.result == [[1]]
    assert "pickle" in finished.operation("map#1[0]").payload
    assert "pickle" not in event_of(finished)


def suggested(error):
    return int(re.search(r"part_size=(\d+)", error.message)[1])


def test_too_large_a_part_is_refused_before_any_starts_with_a_size_that_fits():
    def body(part_size, ctx):
        items = ["a"] * 12 + ['"' * 60_000] * 12
        workers = lambdas(2, part_size=part_size)
        return dp.map_steps(ctx, length, items, name="m", workers=workers).success_count

    refused = run(partial(body, None))
    assert re.match(r"m\[12-23\] needs an event of 2,88\d,\d+ bytes", refused.error.message)
    assert not refused.operations
    assert result_of(partial(body, suggested(refused.error))) == 24


length = dp.remote(len)


def test_too_large_a_result_names_a_size_that_fits():
    def body(part_size, ctx):
        workers = lambdas(1, part_size=part_size)
        return len(dp.map_steps(ctx, zeros, [200_000] * 6, workers=workers).results())

    error = error_of(partial(body, None))
    assert "come to 1,200," in error.message
    assert result_of(partial(body, suggested(error))) == 6


@pytest.mark.slow
def test_thousands_of_failures_still_fit_a_parts_result():
    def body(ctx):
        options = {"workers": lambdas(1), "retry": NEVER, "completion": ALL, "batch_size": 1000}
        batch = dp.map_steps(ctx, invert, [0] * 15_000 + [2], **options)
        return batch.failure_count, batch.errors()[-1].path, batch.results(skip_failed=True)

    assert result_of(body) == [15_000, "map#1[14999]", [3]]


def test_a_part_that_is_stopped_fails_its_items_with_that_cause():
    def body(ctx):
        batch = dp.map(ctx, approve, "abc", workers=lambdas(2), completion=ALL)
        return batch.success_count, [error.error_type for error in batch.errors()]

    waiting = run(body)
    service = waiting.__durable__.service  # only AWS can stop a part by itself
    stopped = {"ErrorType": "Execution.Stopped"}
    service.transact(lambda: service.finish(service.executions[1], "Stopped", error=stopped))
    assert answer_all(waiting).result == [1, ["Execution.Stopped"] * 2]


def test_max_concurrency_is_shared_out_among_the_parts():
    waiting = run(lambda ctx: dp.map(ctx, approve, range(8), workers=lambdas(2), max_concurrency=4))
    assert len(waiting.callbacks) == 4
