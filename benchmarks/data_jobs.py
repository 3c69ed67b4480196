"""NumPy jobs on two workers, each as a whole program: python -m benchmarks.data_jobs TOOL JOB"""

import sys
import tempfile
from functools import partial

import numpy as np

WORKERS = 2


def largest_singular_value(seed):
    return float(np.linalg.svd(np.random.default_rng(seed).random((500, 500)))[1][0])


def sorted_column(table, column):
    return float(np.sort(table[:, column])[len(table) // 2])


def eight_megabytes(number):
    return np.full(1_000_000, float(number))


def svd():
    return largest_singular_value, range(64), 64 * 250


def columns():
    table = np.random.default_rng(0).random((250_000, 100))
    return partial(sorted_column, table), range(100), 50


def large_results(count=100):
    return eight_megabytes, range(count), 1_000_000 * sum(range(count))


def stream(count=2000):
    return abs, range(count), sum(range(count))


def long_stream():
    return stream(20_000)


def ours(fn, items):
    """It stores every result in SQLite, and large ones in files beside it."""
    import durable_local
    import durable_parallel as dp

    def handler(event, ctx):
        return sum(map(np.sum, dp.imap(ctx, fn, items, workers=dp.Processes(WORKERS))))

    with tempfile.TemporaryDirectory() as folder:
        return durable_local.run(handler, store=f"{folder}/runs.db")


def joblib(fn, items):
    from joblib import Parallel, delayed

    if isinstance(fn, partial):  # it shares an array only as an argument
        calls = (delayed(fn.func)(*fn.args, item) for item in items)
    else:
        calls = (delayed(fn)(item) for item in items)
    return sum(map(np.sum, Parallel(WORKERS, return_as="generator")(calls)))


def dask(fn, items):
    from distributed import Client, as_completed

    options = {"n_workers": WORKERS, "threads_per_worker": 1, "dashboard_address": None}
    with Client(host="127.0.0.1", **options) as client:
        if isinstance(fn, partial):
            shared = client.scatter(list(fn.args), broadcast=True, hash=False)
            futures = as_completed(client.submit(fn.func, *shared, item) for item in items)
        else:
            futures = as_completed(client.map(fn, items))
        return sum(np.sum(future.result()) for future in futures)


if __name__ == "__main__":
    tool, job = (globals()[name] for name in sys.argv[1:])
    fn, items, expected = job()
    assert abs(tool(fn, items) / expected - 1) < 0.01
