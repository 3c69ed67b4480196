"""Replaying and retrying the history of async tasks, whose order is not that of the code."""

import asyncio
from functools import partial

from durable_core import Retry
from durable_local import LocalRunner
from durable_local._replay import find_difference
from durable_local._saved import read_history
from durable_runtime import durable
from support import run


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


def test_retry_runs_every_failed_task_and_what_follows_but_not_their_siblings(tally):
    everyone = asyncio.Barrier(4)

    async def work(n):
        tally(n)
        if broken:
            await everyone.wait()
        if n in broken:
            raise OSError(n)
        await asyncio.sleep(0.01)  # so that it is stored after the failures

    async def body(ctx):
        try:
            await asyncio.gather(*(ctx.step(partial(work, n), retry=Retry(1)) for n in range(4)))
        finally:
            await ctx.step(partial(tally, "after"))

    broken = {0, 2}
    failed = run(body)
    broken.clear()
    assert failed.retry().status == "SUCCEEDED"
    assert tally.counts == {"0": 2, "1": 1, "2": 2, "3": 1, "after": 2}
