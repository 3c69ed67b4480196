"""Count the primes in a range, on every core of many machines.

    durable run docs/examples/fan_out.py --input '{"stop": 200000, "machines": 4}'

Each part of the map is an execution of this same function. Locally they run one after another.
"""

from math import isqrt

import durable_parallel as dp
from durable_core import Context
from durable_runtime import durable


@dp.remote
def count_primes(numbers: range) -> int:
    return sum(n > 1 and all(n % d for d in range(2, isqrt(n) + 1)) for n in numbers)


@durable
def handler(event: dict, ctx: Context) -> int:
    numbers = range(event.get("start", 0), event.get("stop", 1_000_000))
    size = max(1, event.get("piece_size", 10_000))
    pieces = [numbers[start : start + size] for start in range(0, len(numbers), size)]

    # With dp.Processes() instead, this would stay on one machine.
    workers = dp.Lambdas(event.get("machines", 10))
    return sum(dp.map_steps(ctx, count_primes, pieces, name="count", workers=workers).results())
