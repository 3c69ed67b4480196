"""Count the primes in a range with many machines. Lambda is the cluster.

    durable run docs/examples/fan_out.py --input '{"stop": 2000000}'

A range that is too large for one function is split, and each part goes to a new execution of this
same function. A part that is small enough is counted on all the cores of its machine.
"""

from math import isqrt

import durable_parallel as dp
from durable_core import Context
from durable_runtime import durable

FAN_OUT = 4
PIECES_IN_A_LEAF = 16


@durable
def handler(event: dict, ctx: Context) -> int:
    numbers = range(event.get("start", 0), event.get("stop", 1_000_000))

    if len(numbers) <= max(1, event.get("leaf_size", 200_000)):
        pieces = split(numbers, PIECES_IN_A_LEAF)
        counts = dp.map_steps(ctx, count_primes, pieces, name="count", workers=dp.Processes())
        return sum(counts.results())

    def delegate(ctx: Context, part: range) -> int:
        return ctx.recurse(event | {"start": part.start, "stop": part.stop})

    # While its parts run, this execution is suspended and no invocation is billed for it.
    return sum(dp.map(ctx, delegate, split(numbers, FAN_OUT), name="split", flat=True).results())


def split(numbers: range, parts: int) -> list[range]:
    size = max(1, -(-len(numbers) // parts))
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def count_primes(numbers: range) -> int:
    return sum(n > 1 and all(n % d for d in range(2, isqrt(n) + 1)) for n in numbers)
