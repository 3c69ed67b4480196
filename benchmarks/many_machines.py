"""A map on `Lambdas`: how much faster than one function it is, and what it costs its parent.

python -m benchmarks.many_machines
"""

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


if __name__ == "__main__":
    for parts in (100, 1000):
        parent = parent_of(parts)
        print(
            f"{parts} parts: {parent.invocations} invocations, {parent.cpu_seconds:.1f} s of CPU, "
            f"{parent.stored_bytes:,} bytes",
            flush=True,
        )
    many, one = seconds_for(3000, 50), seconds_for(3000, 1)
    print(f"50 functions: {many:.2f} s. One: {one:.1f} s. That is {one / many:.1f} times as fast.")
