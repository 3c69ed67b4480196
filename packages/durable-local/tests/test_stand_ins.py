"""`LocalRunner(steps=)`."""

import threading
from unittest.mock import Mock

import pytest

import durable_parallel as dp
from durable_core import Retry
from durable_local import RunnerError
from durable_runtime import durable
from support import NEVER, error_of, result_of, run, throw


@dp.remote
def real(*_):
    raise AssertionError("It has a stand-in.")


def test_a_path_wins_over_a_name_and_a_stand_in_is_retried_and_given_info():
    def body(ctx):
        inner = ctx.run_in_child_context(lambda child: child.step(real, name="pay"), name="child")
        return inner, ctx.step(real, name="pay", retry=Retry(2)), ctx.step(real)

    steps = {
        "pay": lambda info: info.attempt if info.attempt > 1 else throw(ConnectionError()),
        "child/pay": lambda: "inner",
        "step#3": Mock(return_value="unnamed"),
    }
    assert result_of(body, steps=steps) == ["inner", 2, "unnamed"]


@pytest.mark.parametrize("batch_size", [1, 2, "auto"])
@pytest.mark.parametrize("where", [dp.Threads(), dp.Processes(1), dp.Lambdas(2)], ids=repr)
def test_a_maps_name_stands_for_its_items_and_an_items_path_for_one(where, batch_size):
    def body(ctx):
        options = {"workers": where, "batch_size": batch_size, "retry": NEVER}
        return dp.map_steps(ctx, real, range(4), name="scores", **options).results()

    steps = {"scores": lambda n: 10 * n, "scores[2]": lambda: -1}
    assert result_of(body, steps=steps) == [0, 10, -1, 30]


def test_it_reaches_steps_in_workers_and_only_what_they_use_has_to_pickle(workers):
    lock = threading.Lock()

    async def body(ctx):
        first = await ctx.step(real, name="here")
        branches = await dp.map(ctx, lambda c, n: c.step(real, name="there"), [0], workers=workers)
        stream = dp.imap(ctx, lambda n: lock, [5], name="stream", workers=workers)
        return first, branches.results(), [each async for each in stream]

    steps = {"here": lock.locked, "there": lambda: "far", "stream": lambda n: n}
    assert result_of(body, steps=steps) == [False, ["far"], [5]]


def test_one_that_a_worker_needs_and_cannot_get_is_refused():
    def body(ctx):
        dp.map(ctx, lambda c, n: c.step(real, name="there"), [0], workers=dp.Processes(1))

    error = error_of(body, steps={"there": threading.Lock().locked})
    assert "steps['there'] cannot be sent to a worker process" in error.message


def test_an_entry_that_matched_nothing_is_an_error_once_the_run_has_succeeded(durable_runner):
    @durable
    def handler(event, ctx):
        ctx.run_in_child_context(lambda child: child.step(int, name="charge"), name="order")
        ctx.wait(1)

    runner = durable_runner(handler, steps={"charge": int, "chrage": int, "order": int})
    waiting = runner.start()
    with pytest.raises(RunnerError, match=r"no step matched 'chrage', 'order' .*'order/charge'"):
        waiting.resume()
    assert run(lambda ctx: throw(ValueError()), steps={"charge": int}).status == "FAILED"
    with pytest.raises(TypeError, match=r"steps\['charge'\] takes a function"):
        durable_runner(handler, steps={"charge": 5})
