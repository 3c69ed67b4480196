import asyncio
from functools import partial

import async_durable_execution as sdk

from benchmarks.work import sleep_and_square, square


def connect():
    import boto3

    return boto3.client("lambda")


def build(shape, count, seconds, client):
    async def item(number):
        async def work():
            return square(seconds, number)

        return await sdk.step(work)

    @sdk.durable_execution(boto3_client=client)
    async def handler(event):
        if shape == "gather":
            steps = (sdk.step(partial(sleep_and_square, seconds, n)) for n in range(count))
            return sum(await asyncio.gather(*steps))
        if shape == "steps":
            return sum([await item(number) for number in range(count)])
        nesting = sdk.NestingType.NESTED if shape == "threads" else sdk.NestingType.FLAT
        options = {"max_concurrency": 64, "nesting_type": nesting}
        return sum((await sdk.map(item, range(count), **options)).get_results())

    return handler
