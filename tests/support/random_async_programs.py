"""Random async programs, whose tasks share all that asyncio offers, and log what they see."""

import asyncio
import itertools
import random
import time
from contextlib import suppress
from hashlib import blake2b

from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import Retry, StepError

DEADLINE = 10_000  # seconds, after which a program that is stuck gives up
STEPS = "plain", "async", "pure", "failing", "retried"
CHILDREN = "plain", "large", "virtual", "with_retry", "map", "flat map"


def _blocks(inner):
    body = st.lists(inner, min_size=1, max_size=3)
    bodies = st.lists(body, min_size=2, max_size=3)
    return (
        st.tuples(st.sampled_from(["gather", "group", "race", "as_completed", "cancel"]), bodies)
        | st.tuples(st.sampled_from(["lock", "semaphore", "compensating"]), body)
        | st.tuples(st.just("child"), body, st.sampled_from(CHILDREN))
        | st.tuples(st.just("timeout"), body, st.sampled_from([0.002, 30]))
    )


_steps = st.tuples(st.just("step"), st.sampled_from(STEPS))
_statements = st.recursive(
    st.one_of(
        _steps,
        _steps.map(tuple),
        st.tuples(st.sampled_from(["put", "get", "set", "event", "callback"])),
        st.tuples(st.just("wait"), st.sampled_from([1, 60])),
        st.tuples(st.just("sleep"), st.sampled_from([0, 0.002, 20])),
    ),
    _blocks,
    max_leaves=8,
)
programs = st.lists(st.lists(_statements, min_size=1, max_size=4), min_size=2, max_size=4)


class Witness:
    """Outlives invocations, and notes every way in which one contradicts an earlier one."""

    def __init__(self, seed):
        self.faults = []
        self.stored_steps = set()
        self.acted_on = {}
        """For each context, the longest log that has led to an effect."""
        self._chance, self._serial = random.Random(seed), itertools.count()

    def latency(self):
        return self._chance.choice([0, 0, 0.001, 0.003])

    def note_effect(self, name, logs):
        if name in self.stored_steps:
            self.faults.append(f"{name} is stored, and ran again")
        for path, log in logs.items():
            self.compare(path, log)
            self.acted_on[path] = max(self.acted_on.get(path, []), log, key=len)

    def compare(self, path, log):
        for then, now in zip(self.acted_on.get(path, ()), log, strict=False):
            if then != now:
                self.faults.append(f"{path!r} acted on {then}, and now sees {now}")
                return

    def receipt(self, logs):
        return [digest(logs), next(self._serial)]


def digest(logs):
    return blake2b(repr(logs).encode(), digest_size=4).hexdigest()


class World:
    """What the tasks of one context share. A child has its own, since replay may skip it."""

    def __init__(self, witness, ctx, path="", outer=None):
        self.witness, self.ctx, self.path, self.outer = witness, ctx, path, outer or {}
        self.log = []
        self.queue, self.flag = asyncio.Queue(), asyncio.Event()
        self.guards = {"lock": asyncio.Lock(), "semaphore": asyncio.Semaphore(2)}

    def logs(self):
        return self.outer | {self.path: list(self.log)}

    def see(self, place, what):
        self.log.append((place, what))
        self.witness.compare(self.path, self.log)

    async def run(self, place, body):
        for index, (kind, *arguments) in enumerate(body):
            here = f"{place}.{index}"
            self.see(here, await getattr(self, kind)(here, *arguments))
        return place

    async def shrug(self, place, body):
        try:
            return await self.run(place, body)
        except StepError:
            self.see(place, "failed")

    def tasks(self, place, bodies, start=asyncio.create_task):
        return [start(self.shrug(f"{place}t{n}", body)) for n, body in enumerate(bodies)]

    async def step(self, place, kind):
        witness, logs = self.witness, self.logs()

        def act(info):
            if kind != "pure":
                witness.note_effect(place, logs)
            if kind == "failing" or (kind == "retried" and info.attempt == 1):
                raise ValueError(place)
            return witness.receipt(logs)

        def plain(info):
            time.sleep(witness.latency())
            return act(info)

        async def asynchronous(info):
            await asyncio.sleep(witness.latency())
            return act(info)

        retry = Retry(max_attempts=2 if kind == "retried" else 1)
        fn = asynchronous if kind == "async" else plain
        receipt = await self.ctx.step(fn, name=place, pure=kind == "pure", retry=retry)
        if receipt[0] != digest(logs):
            witness.faults.append(f"{place} got the result of a call that had seen other things")
        return receipt

    async def put(self, place):
        self.queue.put_nowait(place)

    async def get(self, place):
        return await self.queue.get()

    async def set(self, place):
        self.flag.set()

    async def event(self, place):
        await self.flag.wait()

    async def callback(self, place):
        logs = self.logs()
        return await self.ctx.wait_for_callback(lambda id: self.witness.note_effect(place, logs))

    async def wait(self, place, seconds):
        await self.ctx.wait(seconds)

    async def sleep(self, place, seconds):
        await asyncio.sleep(seconds)

    async def lock(self, place, body):
        async with self.guards["lock"]:
            await self.run(place, body)

    async def semaphore(self, place, body):
        async with self.guards["semaphore"]:
            await self.run(place, body)

    async def child(self, place, body, kind):
        logs = self.logs()

        async def inside(ctx, path=place):
            world = World(self.witness, ctx, path, logs)
            with suppress(StepError):
                await world.timeout(path, body, DEADLINE)
            return [digest(world.log), "x" * 300_000 * (kind == "large")]

        if kind.endswith("map"):
            batch = await dp.map(self.ctx, inside, [f"{place}a", f"{place}b"], flat=kind != "map")
            return batch.results()
        if kind == "with_retry":
            return await self.ctx.with_retry(lambda ctx: inside(ctx))
        return (await self.ctx.run_in_child_context(inside, virtual=kind == "virtual"))[0]

    async def compensating(self, place, body):
        name, logs = f"{place} undo", self.logs()
        async with self.ctx.compensating() as undo:
            undo.add(lambda: self.witness.note_effect(name, logs), name=name)
            await self.run(place, body)

    async def timeout(self, place, body, seconds):
        try:
            async with asyncio.timeout(seconds):
                await self.run(place, body)
        except TimeoutError:
            return "timed out"

    async def gather(self, place, bodies):
        return await asyncio.gather(*self.tasks(place, bodies))

    async def group(self, place, bodies):
        # In a task, since before Python 3.13 a group that fails leaves its own marked as cancelled.
        return await asyncio.create_task(self._group(place, bodies))

    async def _group(self, place, bodies):
        try:
            async with asyncio.TaskGroup() as group:
                for n, body in enumerate(bodies):
                    group.create_task(self.run(f"{place}t{n}", body))
        except ExceptionGroup as failures:
            return len(failures.exceptions)

    async def race(self, place, bodies):
        tasks = self.tasks(place, bodies)
        done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        return [each.result() for each in done]

    async def as_completed(self, place, bodies):
        return [await each for each in asyncio.as_completed(self.tasks(place, bodies))]

    async def cancel(self, place, bodies):
        first, *others = self.tasks(place, bodies)
        await first
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        return [each.cancelled() for each in others]


async def run(program, witness, ctx):
    world = World(witness, ctx)
    await world.timeout("main", [("gather", program)], DEADLINE)
    await world.step("last", "plain")
    return digest(world.log)
