"""Runs that are invoked once for each of their answers, and so replay a long history many times.

    python -m benchmarks.long_histories WORKLOAD COUNT

It prints JSON. It uses only documented names, so that it runs on an earlier release too.
"""

import json
import sys
import time

import durable_parallel as dp
from benchmarks import many_machines
from benchmarks.work import checksum
from durable_local import LocalRunner
from durable_runtime import durable


def sleep_and_square(ctx, number):
    ctx.wait(60 * (number + 1))
    return ctx.step(lambda: number * number)


def waking_branches(count):
    """A map whose branches each wake at their own time."""

    @durable
    def handler(event, ctx):
        return sum(dp.map(ctx, sleep_and_square, range(count)).results())

    began = time.perf_counter()
    run = LocalRunner(handler, max_invocations=2 * count).run()
    seconds = time.perf_counter() - began
    assert run.result == checksum(count)
    return seconds


def single_messages(count):
    """A run that is resumed after each message."""

    @durable
    def handler(event, ctx):
        inbox = ctx.inbox("numbers")
        return sum(int(inbox.receive()) ** 2 for _ in range(count))

    began = time.perf_counter()
    run = LocalRunner(handler).run()
    for number in range(count):
        run.send("numbers", str(number))
        run.resume()
    seconds = time.perf_counter() - began
    assert run.result == checksum(count)
    return seconds


def parent_of_parts(count):
    """The CPU time of a parent that the end of each part wakes."""
    return many_machines.parent_of(count).cpu_seconds


WORKLOADS = {fn.__name__: fn for fn in (waking_branches, single_messages, parent_of_parts)}

if __name__ == "__main__":
    print(json.dumps({"seconds": WORKLOADS[sys.argv[1]](int(sys.argv[2]))}))
