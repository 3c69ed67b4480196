"""Stopping work: timeouts, cancelled losers, and workers that are replaced."""

import asyncio
import ctypes
import os
import threading
import time
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Retry, StepError, StepTimeoutError
from durable_core._history.ids import operation_id
from support import ALL, NEVER, ONE, PATIENCE, error_of, mapped, result_of, run, throw
from support.processes import has_ended

SHORT = 0.5  # enough for an item that does nothing, even on a busy machine
TWICE = Retry(max_attempts=2)


def stick_in_c_code():
    ctypes.PyDLL(None).pause()  # it holds the GIL


def test_a_step_past_its_timeout_is_abandoned_and_judged_by_retry():
    release, seen = threading.Event(), []

    def body(ctx):
        def retry(error, attempt):
            seen.append(type(error))
            return 1

        work = lambda info: info.attempt > 1 or release.wait(PATIENCE)  # noqa: E731
        return ctx.step(work, name="s", timeout=SHORT, retry=retry)

    finished = run(body)
    release.set()
    assert (finished.result, finished.operation("s").attempts) == (True, 2)
    assert seen == [StepTimeoutError]


def test_a_timeout_is_raised_alike_on_replay_and_is_not_rounded():
    caught = []

    def body(ctx):
        try:
            ctx.step(partial(threading.Event().wait, PATIENCE), name="s", timeout=0.05, retry=NEVER)
        except StepError as error:
            caught.append(error)
        ctx.wait(1)

    result_of(body)
    assert [type(each) for each in caught] == [StepTimeoutError] * 2
    assert "s ran past its timeout of 0.05 s" in str(caught[1])


def test_a_coroutine_is_cancelled_and_costs_no_worker(workers, tally):
    async def item(n):
        try:
            await asyncio.sleep(n)
        finally:
            tally(os.getpid())

    def body(ctx):
        options = {"retry": NEVER, "completion": ALL, "max_concurrency": 1}
        batch = dp.map_steps(ctx, item, [PATIENCE, 0], workers=workers, timeout=SHORT, **options)
        return [error.error_type for error in batch.errors()]

    assert result_of(body) == ["StepTimeoutError"]
    assert list(tally.counts.values()) == [2]


@pytest.mark.parametrize("timeout", [0, -1, "soon", float("nan")])
def test_a_bad_timeout_is_refused(timeout):
    assert "timeout" in error_of(lambda ctx: ctx.step(int, timeout=timeout)).message


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 4])
def test_an_item_stuck_in_c_code_is_killed_and_costs_no_other_item(batch_size, tally):
    def item(n, info):
        tally(n)
        if n == 1 or (n == 2 and info.attempt == 1):
            tally(f"pid {os.getpid()}")
            stick_in_c_code()
        return n

    def body(ctx):
        options = {"retry": TWICE, "completion": ALL, "batch_size": batch_size}
        batch = dp.map_steps(ctx, item, range(5), workers=ONE, timeout=SHORT, **options)
        (error,) = batch.errors()
        return batch.results(skip_failed=True), type(error).__name__, error.path

    assert result_of(body) == [[0, 2, 3, 4], "StepTimeoutError", "map#1[1]"]
    assert [tally[n] for n in range(5)] == [1, 2, 2, 1, 1]
    assert all(has_ended(mark[4:]) for mark in tally.marks if mark.startswith("pid"))


@pytest.mark.parametrize("options", [{}, {"at_most_once": True}, {"pure": True}], ids=str)
def test_a_kill_counts_as_no_death_and_repeats_no_earlier_step(tally, options):
    def branch(ctx):
        for n in range(3):
            ctx.step(lambda n=n: tally(n), pure=True)
            with pytest.raises(StepTimeoutError):
                ctx.step(stick_in_c_code, timeout=0.05, retry=NEVER, **options)
        return "went on"

    assert result_of(lambda ctx: dp.parallel(ctx, [branch], workers=ONE).results()) == ["went on"]
    assert tally.marks == ["0", "1", "2"]


class SlowToLoad:
    def __reduce__(self):
        return time.sleep, (2 * SHORT,)


def test_the_clock_leaves_out_the_workers_start():
    assert mapped(repr, [SlowToLoad()], timeout=SHORT) == ["None"]


def test_a_worker_with_an_abandoned_thread_is_replaced():
    def branch(ctx, _):
        stuck = lambda _: threading.Event().wait(PATIENCE)  # noqa: E731
        dp.map_steps(ctx, stuck, [0], timeout=0.05, retry=NEVER)
        return os.getpid()

    first, second = result_of(lambda ctx: dp.map(ctx, branch, range(2), workers=ONE).results())
    assert first != second
    assert has_ended(first)


@pytest.mark.parametrize("nested", [False, True])
def test_a_cancelled_loser_stops_and_runs_no_undo(workers, nested, new_flag, tally):
    running, decided, stopped = new_flag(), new_flag(), new_flag()

    def lose(ctx):
        try:
            with ctx.compensating() as undo:
                undo.add(lambda: tally("undone"))
                ctx.step(lambda: (tally(os.getpid()), running.set(), decided.wait()))
                ctx.step(lambda: tally("went on"))
        finally:
            stopped.set()

    def body(ctx):
        loser = (lambda c: dp.parallel(c, [lose])) if nested else lose
        first = dp.Completion.first_successful(cancel_running=True)
        batch = dp.parallel(
            ctx, [loser, lambda c: running.wait()], workers=workers, completion=first
        )
        ctx.step(decided.set)
        ctx.wait(1)
        return [item.status for item in batch.items]

    assert result_of(body) == ["STARTED", "SUCCEEDED"]
    if isinstance(workers, dp.Processes):
        assert has_ended(tally.marks[0])
    else:
        stopped.wait()
    assert len(tally.marks) == 1


def test_the_first_failure_can_cancel_a_process_map_inside_a_thread(new_flag, tally):
    running = new_flag()

    def stuck(_):
        tally(os.getpid())
        running.set()
        stick_in_c_code()

    def body(ctx):
        branches = [
            lambda c: dp.map_steps(c, stuck, [0], workers=ONE),
            lambda c: running.wait() or throw(ValueError()),
        ]
        strict = dp.Completion(tolerated_failures=0, cancel_running=True)
        return [item.status for item in dp.parallel(ctx, branches, completion=strict).items]

    assert result_of(body) == ["STARTED", "FAILED"]
    assert has_ended(tally.marks[0])


def test_a_worker_is_replaced_after_max_items():
    pids = mapped(lambda _: os.getpid(), range(6), dp.Processes(1, max_items=2))
    assert max(map(pids.count, pids)) == 2
    assert all(map(has_ended, pids[:4]))


def test_an_item_has_the_same_info_whatever_the_batch_size(workers):
    def body(ctx, batch_size):
        item = lambda n, info: [info.attempt, info.idempotency_key]  # noqa: E731
        options = {"workers": workers, "batch_size": batch_size, "item_name": "file-{}".format}
        return dp.map_steps(ctx, item, range(3), **options).results()

    for batch_size, names in (
        (1, ["file-0", "file-1", "file-2"]),
        (2, ["file-0 to file-1", "file-2"]),
    ):
        finished = run(lambda ctx, batch_size=batch_size: body(ctx, batch_size))
        batch, *steps = finished.operations
        keys = [
            operation_id(batch.execution_arn, operation_id(operation_id("", 1), n))
            for n in range(3)
        ]
        assert finished.result == [[1, key] for key in keys]
        assert sorted(each.name for each in steps) == names
