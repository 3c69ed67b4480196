from aws_durable_execution_sdk_python import durable_execution
from aws_durable_execution_sdk_python.config import MapConfig, NestingType

from benchmarks.work import square


def connect():
    import boto3

    return boto3.client("lambda")


def build(shape, count, seconds, client):
    def item(ctx, number, *ignored):
        return ctx.step(lambda _: square(seconds, number))

    @durable_execution(boto3_client=client)
    def handler(event, ctx):
        if shape == "steps":
            return sum(item(ctx, number) for number in range(count))
        # Flat is its fastest layout, and 64 at once the best that we found for CPU work too.
        nesting = NestingType.NESTED if shape == "threads" else NestingType.FLAT
        config = MapConfig(max_concurrency=64, nesting_type=nesting)
        return sum(ctx.map(range(count), item, config=config).get_results())

    return handler
