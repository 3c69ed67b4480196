from functools import partial

import durable_parallel as dp
from benchmarks.work import sleep_and_square, square
from durable_aws import LambdaClient
from durable_runtime import durable


def one_step(work, pure, ctx, number):
    return ctx.step(partial(work, number), pure=pure)


def connect():
    client = LambdaClient()
    client.connect()  # as @durable does during Lambda's init
    return client


def build(shape, count, seconds, client, pure=False):
    if not isinstance(client, LambdaClient):
        client = LambdaClient(client)
    numbers, work = range(count), partial(square, seconds)

    @durable(client=client)
    def handler(event, ctx):
        if shape == "steps":
            return sum(one_step(work, pure, ctx, number) for number in numbers)
        workers = dp.Threads(64) if shape in ("threads", "leanest") else dp.Processes()
        if shape == "maps":
            pairs = (numbers[start : start + 2] for start in numbers[::2])
            return sum(sum(dp.map_steps(ctx, work, p, workers=workers).results()) for p in pairs)
        if shape == "chunks":
            return sum(dp.map_steps(ctx, work, numbers, workers=workers, batch_size=1000).results())
        if shape in ("map_steps", "leanest"):
            return sum(dp.map_steps(ctx, work, numbers, workers=workers).results())
        return sum(dp.map(ctx, partial(one_step, work, pure), numbers, workers=workers).results())

    return gathering(numbers, seconds, client) if shape == "gather" else handler


def gathering(numbers, seconds, client):
    import asyncio  # here, so that no other workload pays for it

    @durable(client=client)
    async def handler(event, ctx):
        steps = (ctx.step(partial(sleep_and_square, seconds, number)) for number in numbers)
        return sum(await asyncio.gather(*steps))

    return handler
