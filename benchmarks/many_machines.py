"""A map on `Lambdas`: how much faster than one function it is, and what it costs its parent."""

import time

import durable_parallel as dp
from benchmarks.region import Region
from benchmarks.work import checksum

LATENCY = 0.02
ONE_THREAD = dp.Threads(1)


@dp.remote
def sleep_and_square(number):
    time.sleep(0.1)
    return number * number


@dp.remote
def square(number):
    return number * number


def total(fn, count, workers):
    return lambda event, ctx: sum(dp.map_steps(ctx, fn, range(count), workers=workers).results())


def seconds_for(count, functions):
    workers = dp.Lambdas(functions, inside=ONE_THREAD) if functions > 1 else ONE_THREAD
    region = Region(total(sleep_and_square, count, workers), LATENCY)
    began = time.perf_counter()
    assert region.run({})[0] == checksum(count)
    return time.perf_counter() - began


def parent_of(parts, part_size=30):
    """The parent's execution, after every part's end has woken it."""
    workers = dp.Lambdas(100, part_size=part_size, inside=ONE_THREAD)
    count = parts * part_size
    result, parent = Region(total(square, count, workers), one_by_one=True).run({})
    assert result == checksum(count)
    return parent
