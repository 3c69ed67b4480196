"""The handlers of the runs that `stored.py` makes. The command line loads this file too."""

from functools import partial
from pathlib import Path

import durable_parallel as dp
from benchmarks.survey.inputs import echo, record
from durable_core import Retry
from durable_runtime import durable

FIXED = Path("fixed")


@durable
def steps(count, ctx):
    ctx.set_state({"count": count})
    return sum(ctx.step(partial(record, n))["id"] for n in range(count))


@durable
def mapped(count, ctx):
    return sum(dp.map_steps(ctx, echo, range(count), name="all").results())


def echo_once_fixed(n):
    if n % 10 == 0 and not FIXED.exists():
        raise ValueError("This has not been fixed yet.")
    return n


@durable
def failing_last_step(count, ctx):
    total = sum(ctx.step(partial(echo, n)) for n in range(count))
    return total + ctx.step(partial(echo_once_fixed, 0), retry=Retry.never())


@durable
def failing_items(count, ctx):
    options = {"retry": Retry.never(), "completion": dp.Completion.all_completed()}
    return sum(dp.map_steps(ctx, echo_once_fixed, range(count), **options).results())


@durable
def receiving(count, ctx):
    inbox = ctx.inbox("numbers")
    return sum(int(inbox.receive()) for _ in range(count))


@durable
async def receiving_async(count, ctx):
    inbox = await ctx.inbox("numbers")
    return sum([int(await inbox.receive()) for _ in range(count)])


@durable
def child(n, ctx):
    return n


@durable
def spawning(count, ctx):
    return [ctx.spawn("child:live", n) for n in range(count)]


@durable
def continuing(event, ctx):
    if event["left"] == 0:
        return event["total"]
    left = event["left"] - 1
    ctx.continue_as_new({"left": left, "total": event["total"] + left})
