"""Compares a chain of 1,000 executions with one of 10, each in a store. Prints a sample as JSON.

    python -m benchmarks.chains

The sample holds the median seconds of each call for both lengths. Every call opens the store anew,
as a command does. The calls alternate between the chains, so that a change in the machine's speed
affects both alike.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from durable_local import Client, LocalRunner
from durable_runtime import durable

LENGTHS = {"short": 10, "long": 1000}
SAMPLES = 21
MONTH = 30 * 24 * 3600


@durable(cancellable=True)
def subscription(month, ctx):
    ctx.set_state({"month": month})
    ctx.step(lambda: "billed", name="bill")
    ctx.wait(MONTH, name="month")
    ctx.continue_as_new(month + 1)


def renew(store, times=1):
    runner = LocalRunner(subscription, store=store, max_invocations=10_000)
    runner.open(0, name="plan").advance(times * (MONTH + 1))


def find(store):
    return Client("subscription", store).get("plan").state


def measure(folder):
    seconds = {(call, label): [] for call in (renew, find) for label in LENGTHS}
    for label, length in LENGTHS.items():
        store = folder / f"{label}.db"
        Client("subscription", store).start(0, name="plan")
        # The samples lengthen the chain, and the middle one is taken at its nominal length.
        renew(store, length - SAMPLES // 2)
    for _ in range(SAMPLES):
        for (call, label), samples in seconds.items():
            began = time.perf_counter()
            call(folder / f"{label}.db")
            samples.append(time.perf_counter() - began)
    for label, length in LENGTHS.items():
        assert find(folder / f"{label}.db") == {"month": length + SAMPLES // 2 + 1}
    return {f"{call.__name__} {label}": median(times) for (call, label), times in seconds.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measure(Path(folder))))
