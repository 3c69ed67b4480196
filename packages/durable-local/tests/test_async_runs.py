"""Replaying the history of async tasks, whose order is not that of the code."""

import asyncio

from durable_local import LocalRunner
from durable_local._runner.replay import find_difference
from durable_local._runs.saved import read_history
from durable_runtime import durable


def test_a_history_replays_although_a_cancelled_task_gets_further_on_replay():
    began, was_cancelled = asyncio.Event(), asyncio.Event()

    async def slow():
        began.set()
        await was_cancelled.wait()

    async def loser(ctx):
        await ctx.step(slow)
        await ctx.step(int)

    @durable
    async def handler(event, ctx):
        task = asyncio.create_task(loser(ctx))
        await ctx.step(began.wait)
        await asyncio.sleep(0)
        task.cancel()
        was_cancelled.set()

    @durable
    async def changed(event, ctx):
        await ctx.step(int)
        await ctx.step(int)

    history = read_history(LocalRunner(handler).run().history)
    assert find_difference(history, handler, None) is None
    assert "the history has no end for it" in find_difference(history, changed, None)
