"""A workflow whose cancelled tasks format 1 brought back to life on replay.

tests/saved/ holds a run of it, so it must not change. Add a new workflow instead.
"""

import asyncio
from contextlib import suppress
from functools import partial

from durable_runtime import durable

ran = []


async def ship(ctx):
    async with ctx.compensating() as undo:
        undo.add(partial(ran.append, "recalled"))
        await ctx.wait(10)
        await ctx.step(partial(ran.append, "shipped"))
        await ctx.step(partial(ran.append, "billed"))


async def decline(ctx):
    await ctx.wait(1)
    raise KeyError


@durable
async def handler(event, ctx):
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(ship(ctx))
            group.create_task(decline(ctx))
    await ctx.wait(20)
    await ctx.wait_for_callback(int)
    await ctx.wait(1)
    return await ctx.step(lambda: "done")
