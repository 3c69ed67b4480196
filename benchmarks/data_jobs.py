"""NumPy jobs on two workers, each as a whole program: python -m benchmarks.data_jobs TOOL JOB"""

import sys

import numpy as np

WORKERS = 2


def largest_singular_value(seed):
    return float(np.linalg.svd(np.random.default_rng(seed).random((500, 500)))[1][0])


def svd():
    return largest_singular_value, range(64), 64 * 250


def ours(fn, items):
    import durable_parallel as dp
    from benchmarks.service import Service, invoke
    from durable_aws import LambdaClient
    from durable_runtime import durable

    @durable(client=LambdaClient(service := Service(latency=0.02)))
    def handler(event, ctx):
        return sum(dp.map_steps(ctx, fn, items, workers=dp.Processes(WORKERS)).results())

    return invoke(handler, service.event())


def joblib(fn, items):
    from joblib import Parallel, delayed

    return sum(Parallel(WORKERS, return_as="generator")(delayed(fn)(item) for item in items))


if __name__ == "__main__":
    tool, job = (globals()[name] for name in sys.argv[1:])
    fn, items, expected = job()
    assert abs(tool(fn, items) / expected - 1) < 0.01
