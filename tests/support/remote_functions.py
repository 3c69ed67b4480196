"""What the tests of maps on Lambdas share."""

import durable_parallel as dp
from support import Tally

THREAD = dp.Threads(1)


def lambdas(count=3, **options):
    return dp.Lambdas(count, **{"inside": THREAD} | options)


@dp.remote
def scale(factor, n, offset=0):
    return factor * n + offset


@dp.remote
def same(value):
    return value


@dp.remote
def noted(path, n, info):
    Tally(path)(f"{n} {info.idempotency_key}")
    if n == 1 and info.attempt == 1:
        raise ConnectionError("again")
    return 6 // n


@dp.remote
def approve(ctx, n, index):
    ctx.wait(3600)
    return ctx.wait_for_callback(lambda id: None, name="approval"), n, index


def event_of(finished):
    started = next(each for each in finished.history if each["EventType"] == "ChainedInvokeStarted")
    return started["ChainedInvokeStartedDetails"]["Input"]["Payload"]
