"""A retry never keeps a step that a changed outcome has reached, by whatever route."""

import asyncio
import operator
import socket
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import Retry, StepError
from durable_core.extend.operations import describe_as_format_2, digest_all
from durable_local import LocalRunner
from durable_local._retry.request import Refusal
from durable_parallel._asyncio.given import given_values
from durable_runtime import durable

NEVER = Retry.never()


class Price:
    def __init__(self, amount):
        self.amount = amount


# How a value is wrapped on its way, and how it is read again.
WRAPPERS = {
    "int": (int, int),
    "decimal": (Decimal, int),
    "set": (lambda amount: {amount}, max),
    "object": (Price, lambda price: price.amount),
}


class Pair:
    """A producer and a consumer, which share a value by one of several routes."""

    def __init__(self, ctx, name, route, wrapper, fetch):
        self.ctx = ctx
        self.name = name
        self.route = route
        self.wrap, self.unwrap = WRAPPERS[wrapper]
        self.fetch = fetch
        self.value = None
        self.queue = asyncio.Queue()
        self.event = asyncio.Event()
        self.future = asyncio.get_running_loop().create_future()

    async def produce(self):
        amount = await self.ctx.step(self.fetch, name=f"fetch {self.name}")
        self.value = self.wrap(amount)
        self.queue.put_nowait(self.value)
        self.event.set()
        self.future.set_result(None)
        if self.route == "cancel":
            self.consumer.cancel()
        return amount

    async def consume(self):
        step = partial(self.ctx.step, name=f"bill {self.name}")
        if self.route == "queue":
            await self.queue.get()
        elif self.route == "event":
            await self.event.wait()
        elif self.route == "future":
            await asyncio.wait([self.future])
        else:
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
        # Nothing looks into this function, so only the wake-up links it to the producer.
        return await step(self.hidden_reader())

    async def consume_attribute(self):
        step = partial(self.ctx.step, name=f"bill {self.name}")
        await self.ctx.wait(60)
        if self.route == "method":
            return await step(self.read)
        return await step(lambda: self.unwrap(self.value))

    async def consume_from_full_queue(self):
        await self.ctx.wait(60)
        value = await self.queue.get()
        return await self.ctx.step(partial(self.unwrap, value), name=f"bill {self.name}")

    def read(self):
        return self.unwrap(self.value)

    def hidden_reader(self):
        read = operator.attrgetter("read")(self)
        return lambda: read()

    async def run(self):
        consume = self.consume
        if self.route == "full queue":
            consume = self.consume_from_full_queue
        elif self.route in LATE_ROUTES:
            consume = self.consume_attribute
        self.consumer = asyncio.create_task(consume())
        return await asyncio.gather(asyncio.create_task(self.produce()), self.consumer)


WAKING_ROUTES = ["queue", "event", "future", "cancel"]
LATE_ROUTES = ["full queue", "attribute", "method"]
prices = {}


def run_pairs(kinds):
    @durable
    async def handler(event, ctx):
        pairs = [
            Pair(ctx, str(index), route, wrapper, partial(price_of, index))
            for index, (route, wrapper) in enumerate(kinds)
        ]
        return await asyncio.gather(*(pair.run() for pair in pairs))

    prices.clear()
    return LocalRunner(handler).run()


def price_of(index):
    return prices.get(index, 1)


def check_retry_of_one_producer(kinds, changed):
    run = run_pairs(kinds)
    ended = {operation.name: operation.ended for operation in run.operations}
    prices[changed] = 2
    run.retry(run.operation(f"fetch {changed}").id)
    if kinds[changed][0] == "full queue":
        assert f"bill {changed} is stored for other values" in run.error.message
        run.retry(run.operation(f"bill {changed}").id)

    assert run.result == [[price_of(index)] * 2 for index in range(len(kinds))], run.tree()
    for index in set(range(len(kinds))) - {changed}:
        assert run.operation(f"bill {index}").ended == ended[f"bill {index}"]


@pytest.mark.parametrize("route", WAKING_ROUTES + LATE_ROUTES)
def test_a_step_runs_again_or_is_named_if_a_changed_value_reached_it(route):
    check_retry_of_one_producer([(route, "decimal")], changed=0)


routes = WAKING_ROUTES + LATE_ROUTES
kinds = st.tuples(st.sampled_from(routes), st.sampled_from(list(WRAPPERS)))


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(kinds, min_size=1, max_size=3), st.data())
def test_only_the_tasks_that_share_a_changed_value_run_again(kinds, data):
    check_retry_of_one_producer(kinds, data.draw(st.integers(0, len(kinds) - 1)))


def test_a_retry_does_not_wait_for_a_future_that_the_reopened_task_completes(monkeypatch):
    monkeypatch.setattr("durable_parallel._asyncio.blocked.IO_SECONDS", 3600)
    monkeypatch.setattr("durable_parallel._asyncio.blocked._GUESS_SECONDS", 0.01)

    @durable
    async def handler(event, ctx):
        # Beside an open socket, nothing can prove that a bare future is not waiting for I/O.
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        async def produce():
            future.set_result(await ctx.step(partial(price_of, 0), name="fetch"))

        async def consume():
            await future
            return await ctx.step(int)

        async def work_alone():
            return [await ctx.step(int) for _ in range(3)]

        with socket.socket(type=socket.SOCK_DGRAM) as idle:
            idle.bind(("127.0.0.1", 0))
            loop.add_reader(idle, print)
            await asyncio.gather(produce(), consume(), work_alone())
            loop.remove_reader(idle)
        return future.result()

    prices.clear()
    run = LocalRunner(handler).run()
    prices[0] = 2
    assert run.retry(run.operation("fetch").id).result == 2


effects = Counter()
broken = set()


def perform(name):
    if name in broken:
        raise ValueError(name)
    effects[name] += 1
    return name


@pytest.mark.parametrize("make_limit", [asyncio.Lock, partial(asyncio.Semaphore, 1)])
def test_tasks_that_share_only_a_limit_keep_their_steps(make_limit):
    @durable
    async def handler(event, ctx):
        limit = make_limit()

        async def work(name):
            async with limit:
                return await ctx.step(partial(perform, name), retry=NEVER)

        results = await asyncio.gather(*map(work, "abc"), return_exceptions=True)
        if isinstance(results[0], StepError):
            raise results[0]
        return results

    effects.clear()
    broken.add("a")
    run = LocalRunner(handler).run()
    broken.clear()
    assert run.retry().result == ["a", "b", "c"]
    assert effects == Counter("abc")


work_kinds = st.sampled_from(["steps", "chunks", "auto", "cleanup"])


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(work_kinds, min_size=1, max_size=3), st.integers(0, 4), st.booleans())
def test_a_retry_after_a_cancellation_repeats_nothing_or_refuses(kinds, steps_before, is_group):
    def names_of(index):
        return [f"{index}-{number}" for number in range(4)]

    async def work(ctx, index, kind):
        if kind in ("chunks", "auto"):
            batch_size = 3 if kind == "chunks" else "auto"
            batch = await dp.map_steps(ctx, perform, names_of(index), batch_size=batch_size)
            return batch.results()
        try:
            return [await ctx.step(partial(perform, name)) for name in names_of(index)]
        finally:
            if kind == "cleanup":
                await ctx.step(partial(perform, f"{index}-cleanup"))

    async def audit(ctx):
        for _ in range(steps_before):
            await ctx.step(int)
        await ctx.step(partial(perform, "audit"), retry=NEVER)

    @durable
    async def handler(event, ctx):
        bodies = [work(ctx, index, kind) for index, kind in enumerate(kinds)]
        if is_group:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(body) for body in bodies]
                group.create_task(audit(ctx))
            return [task.result() for task in tasks]
        tasks = [asyncio.create_task(body) for body in bodies]
        try:
            await audit(ctx)
        except StepError:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            raise
        return await asyncio.gather(*tasks)

    effects.clear()
    broken.add("audit")
    run = LocalRunner(handler).run()
    broken.clear()
    try:
        run.retry()
    except Refusal as refusal:
        assert "cleanup" in kinds
        run.retry(**refusal.suggestion._asdict())

    assert run.result == [names_of(index) for index in range(len(kinds))], run.tree()
    repeated = [name for name, count in effects.items() if count > 1 and "cleanup" not in name]
    assert repeated == []


@pytest.mark.parametrize(("later_price", "status"), [(1, "SUCCEEDED"), (2, "FAILED")])
def test_a_digest_of_format_2_is_compared_by_its_own_rules(later_price, status, monkeypatch):
    def as_format_2(argument, caller):
        values = given_values(argument, caller)
        values.digest = digest_all(describe_as_format_2(argument.args))
        return values

    with monkeypatch.context() as patch:
        patch.setattr("durable_parallel._asyncio.context.given_values", as_format_2)
        run = run_pairs([("full queue", "int")])
    assert ":" not in run.operation("bill 0").facts["Given"]
    prices[0] = later_price
    assert run.retry(run.operation("fetch 0").id).status == status


def test_a_task_that_has_seen_many_outcomes_passes_them_all_on():
    @durable
    async def handler(event, ctx):
        queue = asyncio.Queue()

        async def consume():
            for name in ("first", "second"):
                await queue.get()
                await ctx.step(partial(perform, name), name=name)

        consumer = asyncio.create_task(consume())
        for batch in "ab":
            await asyncio.gather(*(ctx.step(int, name=f"{batch}{index}") for index in range(20)))
            await asyncio.sleep(60)
            queue.put_nowait(None)
        await consumer

    run = LocalRunner(handler).run()
    effects.clear()
    run.retry("b7")
    assert effects == Counter(["second"])
    effects.clear()
    run.retry("a7")
    assert effects == Counter(["first", "second"])
