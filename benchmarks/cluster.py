"""A map on Dask beside a bare client.map, on one cluster: python -m benchmarks.cluster ROUNDS

Ours is a local job, which stores every result. The scheduler is a process of its own, so that the
driver's CPU time is only the client's and ours.
"""

import json
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from distributed import Client

import durable_local
import durable_parallel as dp
from benchmarks.sampling import ROOT, middle, ratio, take_turns
from support.cluster import programs

# For each: the threads of each of two workers, how many items, and how long each sleeps.
WORKLOADS = {
    "400 items of 50 ms, on 2 threads": (1, 400, 0.05),
    "6,400 items of 50 ms, on 64 threads": (32, 6400, 0.05),
    '20,000 empty items, `batch_size="auto"`': (1, 20_000, 0),
}


def nap(seconds, number):
    if seconds:
        time.sleep(seconds)
    return number


def first_of(table, column):
    return float(table[0, column])


def megabyte(number):
    return np.full(125_000, float(number))


@contextmanager
def cluster_of_programs(workers, threads):
    with (
        tempfile.TemporaryDirectory() as folder,
        programs(Path(folder, "cluster"), workers, threads, f"{ROOT}:{ROOT}/tests") as (_, address),
        Client(address) as client,
    ):
        yield client


def as_job(body):
    with tempfile.TemporaryDirectory() as folder:
        return durable_local.run(lambda event, ctx: body(ctx), store=f"{folder}/runs.db")


def sample(client, count, seconds, contender):
    fn, began, cpu = partial(nap, seconds), time.perf_counter(), time.process_time()
    if contender == "bare":
        total = sum(client.gather(client.map(fn, range(count), pure=False)))
    else:
        options = {"workers": dp.Dask(client), "batch_size": 1 if seconds else "auto"}
        total = as_job(lambda ctx: sum(dp.map_steps(ctx, fn, range(count), **options).results()))
    found = {"seconds": time.perf_counter() - began, "cpu": (time.process_time() - cpu) / count}
    assert total == sum(range(count))
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.1)  # or the next sample would pay for forgetting them
    return found


def copies_sent(client):
    """Of an array that a stream of ten windows holds, by all that crosses the loopback device."""
    table = np.ones((250_000, 100))
    fn, options = partial(first_of, table), {"workers": dp.Dask(client), "window": 10}
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    assert as_job(lambda ctx: sum(dp.imap(ctx, fn, range(100), **options))) == 100
    return (psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before) / table.nbytes


def memory_added(client, count):
    """The most, in MiB, while a stream yields so many results of 1 MB."""

    def body(ctx):
        process = psutil.Process()
        before = process.memory_info().rss
        stream = dp.imap(ctx, megabyte, range(count), workers=dp.Dask(client))
        return max(process.memory_info().rss for _ in stream) - before

    return as_job(body) / 2**20


def measure(rounds, only):
    found = {}
    for title, (threads, count, seconds) in WORKLOADS.items():
        if only in title:
            with cluster_of_programs(2, threads) as client:
                for contender in ("ours", "bare"):
                    sample(client, 10, seconds, contender)
                take = partial(sample, client, count, seconds)
                ours, bare = take_turns(("ours", "bare"), take, rounds).values()
            found[title] = middle(ours, "seconds"), ratio(bare, ours), middle(ours, "cpu")
    with cluster_of_programs(2, 1) as client:
        memory = [memory_added(client, count) for count in (200, 2000)]
        return {"rows": found, "memory": memory, "copies": copies_sent(client)}


if __name__ == "__main__":
    from benchmarks import cluster  # so that a bare map's function is sent by its name

    print(json.dumps(cluster.measure(int(sys.argv[1]), "".join(sys.argv[2:]))))
