"""An async workflow that stores markers, sleeps and timeouts.

tests/saved/ holds a run of it, so it must not change. Add a new workflow instead.
"""

import asyncio
from functools import partial

from durable_runtime import durable

ran = []


async def charge(order, seconds):
    await asyncio.sleep(seconds)
    ran.append(order)
    return order.lower()


async def pool(ctx, orders):
    queue, receipts = asyncio.Queue(), []
    for order in orders:
        queue.put_nowait(order)

    async def work(seconds):
        while not queue.empty():
            order = queue.get_nowait()
            receipts.append(order + await ctx.step(partial(charge, order, seconds), name=order))

    await asyncio.gather(work(0.02), work(0))
    await asyncio.sleep(60)
    return receipts


@durable
async def handler(event, ctx):
    receipts = await pool(ctx, "ABCD")
    receipts += await ctx.run_in_child_context(partial(pool, orders="EFG"))
    try:
        async with asyncio.timeout(100):
            await ctx.wait(150)
    except TimeoutError:
        await ctx.wait(100)
        return receipts
