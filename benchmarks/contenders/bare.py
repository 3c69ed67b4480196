"""No SDK: what the work, or the service's latency, costs by itself."""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

from benchmarks.work import square

warm_pool = cache(ProcessPoolExecutor)


def build(shape, count, seconds, client):
    def step(number):
        client.checkpoint_durable_execution()
        return square(seconds, number)

    def handler(event, context):
        if shape == "steps":
            results = map(step, range(count))
        else:
            results = warm_pool().map(partial(square, seconds), range(count))
        return {"Status": "SUCCEEDED", "Result": str(sum(results))}

    return handler
