"""The workflows of tests/saved/format-1-failed. Each was saved after its item 2 had failed."""

from functools import partial

import durable_parallel as dp
from durable_core import Retry
from durable_runtime import durable

IS_BROKEN = True
NEVER, ONE = Retry.never(), dp.Threads(1)
ran = []


def item(n):
    ran.append(n)
    if IS_BROKEN and n == 2:
        raise ValueError("broken")
    return n


def step(ctx, n):
    return ctx.step(partial(item, n), name=str(n), retry=NEVER)


def chunks(event, ctx):
    return dp.map_steps(ctx, item, range(4), batch_size=2, retry=NEVER, workers=ONE).results()


def undone(event, ctx):
    with ctx.compensating() as undo:
        step(ctx, 0)
        undo.add(int)
        step(ctx, 2)


WORKFLOWS = {
    "steps": durable(lambda event, ctx: [step(ctx, n) for n in range(4)]),
    "map": durable(lambda event, ctx: dp.map(ctx, step, range(4), workers=ONE).results()),
    "chunks": durable(chunks),
    "undone": durable(undone),
}
