"""Cancelling reaches the operation, and is the same on replay."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Retry, StepError
from durable_local import Faults
from support import NEVER, error_of, result_of, run, throw

replays = pytest.mark.parametrize("faults", [Faults(), Faults(replay_always=True)])


async def cancel(task):
    task.cancel()
    await asyncio.wait([task])
    return task.cancelled()


def test_an_async_step_is_interrupted_and_does_not_run_again(tally):
    async def body(ctx):
        async def slow():
            tally("began")
            try:
                began.set()
                await asyncio.Event().wait()
            finally:
                tally("interrupted")

        began = asyncio.Event()
        step = ctx.step(slow)
        await ctx.step(began.wait)
        was_cancelled = await cancel(step)
        await ctx.wait(1)
        return was_cancelled

    assert result_of(body) is True
    assert tally.marks == ["began", "interrupted"]


def test_a_plain_step_that_is_running_is_stored_before_its_context_ends(new_flag):
    began, may_end = new_flag(), new_flag()

    def slow():
        began.set()
        may_end.wait()
        return "ended"

    async def child(ctx):
        task = asyncio.create_task(ctx.step(slow, name="slow"))
        await ctx.step(lambda: began.wait())
        was_cancelled = await cancel(task)
        may_end.set()
        return was_cancelled

    async def body(ctx):
        return await ctx.run_in_child_context(child)

    finished = run(body)
    assert (finished.result, finished.operation("slow").result) == (True, "ended")


@replays
def test_a_shielded_operation_goes_on(faults):
    async def body(ctx):
        pause = ctx.wait(100)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(pause), 10)
        await pause
        return pause.cancelled()

    assert run(body, faults=faults).advance(101).result is False


@replays
@pytest.mark.parametrize("in_child", [False, True])
def test_nothing_ships_after_a_group_has_cancelled_the_order(faults, in_child, tally):
    async def ship(ctx):
        await ctx.wait(10)
        await ctx.step(partial(tally, "shipped"))

    async def body(ctx):
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(ctx.run_in_child_context(ship) if in_child else ship(ctx))
                group.create_task(ctx.step(lambda: throw(KeyError()), retry=NEVER))
        except* StepError:
            await ctx.step(partial(tally, "refunded"))
        await ctx.wait(100)

    result_of(body, faults=faults)
    assert tally.marks == ["refunded"]


@replays
def test_a_cancelled_child_cleans_up_before_its_caller_goes_on(faults, tally):
    async def child(ctx):
        try:
            await ctx.wait_for_callback(int)
        finally:
            await ctx.step(partial(tally, "cleaned up"))

    async def body(ctx):
        started = ctx.run_in_child_context(child, name="child")
        await ctx.wait(5)
        was_cancelled = await cancel(started)
        await ctx.step(partial(tally, "after"))
        await ctx.wait(5)
        return was_cancelled

    finished = run(body, faults=faults)
    assert (finished.result, finished.operation("child").status) == (True, "FAILED")
    assert tally.marks == ["cleaned up", "after"]


@replays
@pytest.mark.parametrize("ending", ["cancel", "return"])
def test_a_cancelled_block_is_undone(faults, ending, tally):
    async def book(ctx):
        async with ctx.compensating() as undo:
            undo.add(partial(tally, "released"))
            await ctx.step(partial(tally, "reserved"))
            await ctx.wait_for_callback(int)

    async def body(ctx):
        task = asyncio.create_task(book(ctx))
        await ctx.wait(5)
        if ending == "cancel":
            assert await cancel(task)
            await ctx.wait(5)

    result_of(body, faults=faults)
    assert tally.marks == ["reserved", "released"]


@replays
def test_a_step_that_awaits_its_retry_does_not_run_after_its_undo(faults, tally):
    def reserve():
        tally("tried")
        raise OSError

    async def decline(ctx):
        await ctx.wait(1)
        raise KeyError

    async def body(ctx):
        with suppress(KeyError):
            async with ctx.compensating() as undo:
                undo.add(partial(tally, "released"))
                retry = Retry(initial_delay=30, jitter="none")
                await asyncio.gather(ctx.step(reserve, retry=retry), decline(ctx))
        await ctx.wait(100)

    result_of(body, faults=faults)
    assert tally.marks == ["tried", "released"]


def test_a_cancelled_batch_starts_no_more_items(tally, new_flag):
    began, may_end = new_flag(), new_flag()

    def work(n):
        began.set()
        may_end.wait()
        tally(n)

    async def body(ctx):
        batch = dp.map_steps(ctx, work, range(50), workers=dp.Threads(1))
        await ctx.step(lambda: began.wait())
        await cancel(batch)
        may_end.set()
        await ctx.wait(5)

    result_of(body)
    assert tally.marks == ["0"]


def test_cancelling_reaches_the_async_branches_of_a_batch(tally, new_flag):
    began, may_end = new_flag(), new_flag()

    def slow():
        began.set()
        may_end.wait()
        return "ended"

    async def branch(ctx, n):
        try:
            await (ctx.step(slow, name="slow") if n else asyncio.Event().wait())
            await ctx.step(partial(tally, "too far"))
        finally:
            may_end.set()

    async def body(ctx):
        batch = dp.map(ctx, branch, range(2))
        await ctx.step(lambda: began.wait())
        await cancel(batch)

    finished = run(body)
    assert (finished.status, finished.operation("slow").result) == ("SUCCEEDED", "ended")
    assert not tally.marks


def test_a_retry_takes_up_what_a_group_had_cancelled(tally):
    async def ship(ctx):
        await ctx.step(partial(tally, "packed"))
        await ctx.wait(10)
        await ctx.step(partial(tally, "shipped"))

    async def pay(ctx):
        await ctx.wait(2)
        await ctx.step(lambda: 1 / (tally("paid") - 1), retry=NEVER)

    async def body(ctx):
        async with asyncio.TaskGroup() as group:
            for work in (ship(ctx), ctx.run_in_child_context(ship), pay(ctx)):
                group.create_task(work)

    failed = run(body)
    assert (failed.status, tally["shipped"]) == ("FAILED", 0)
    assert failed.retry().status == "SUCCEEDED"
    assert tally.counts == {"packed": 2, "paid": 2, "shipped": 2}


def test_a_cancelled_handler_fails_its_run():
    async def body(ctx):
        step = ctx.wait(5)
        step.cancel()
        await step

    assert error_of(body).caused_by(asyncio.CancelledError)
