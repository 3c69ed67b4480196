"""Neither timing nor a fault may change what an async workflow does. Its twin runs in sequence."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import DurableError, Poll, Retry
from durable_core._history.ids import operation_id
from durable_local import Faults
from support import ALL, NEVER, answer_all, random_workflows, runner_for, throw

LEAVES = ["step", "plain", "pure", "flaky", "failing", "wait", "callback", "invoke", "condition"]


def composites(inner):
    several = st.lists(inner, max_size=3).map(tuple)
    return st.one_of(
        st.tuples(st.sampled_from(["sequence", "gather", "group", "tasks", "map"]), several),
        st.tuples(st.sampled_from(["child", "virtual", "retry", "undo"]), inner),
    )


parts = st.recursive(st.sampled_from(LEAVES).map(lambda kind: (kind,)), composites, max_leaves=8)


class Interpreter:
    """With `chance`, it runs async, and dawdles. Without, it never yields, and is the twin."""

    def __init__(self, chance=None):
        self.chance = chance
        self.ran = []

    def function(self, part, place):
        if self.chance:
            return partial(self.run, part, place)
        return lambda ctx: to_end(self.run(part, place, ctx))

    async def dawdle(self):
        if self.chance:
            await asyncio.sleep(self.chance.choice([0, 0, 0.001, 0.003]))

    async def end_of(self, operation):
        return await operation if self.chance else operation

    async def attempt(self, kind, place, info):
        self.ran.append((place, info.idempotency_key))
        await self.dawdle()
        return place if kind != "flaky" or info.attempt > 1 else throw(OSError())

    async def caught(self, part, place, ctx):
        try:
            return await self.run(part, place, ctx)
        except DurableError as error:
            return [type(error).__name__, error.message]

    async def run(self, part, place, ctx):
        await self.dawdle()
        end_of, inner = self.end_of, f"{place}."
        match part:
            case (("step" | "pure" | "flaky") as kind,):
                options = {"pure": kind == "pure", "retry": Retry(3), "name": place}
                return await end_of(ctx.step(partial(self.attempt, kind, place), **options))
            case ("plain",):
                return await end_of(ctx.step(lambda: place))
            case ("failing",):
                return await end_of(ctx.step(lambda: throw(KeyError(place)), retry=NEVER))
            case ("wait",):
                return await end_of(ctx.wait(60 + len(place)))
            case ("callback",):
                return await end_of(ctx.wait_for_callback(int))
            case ("invoke",):
                return await end_of(ctx.invoke("echo", place))
            case ("condition",):
                poll = Poll(lambda n: n == 2)
                return await end_of(ctx.wait_for_condition(lambda n: n + 1, initial=0, poll=poll))
            case (("child" | "virtual") as kind, body):
                fn = self.function(body, inner)
                return await end_of(ctx.run_in_child_context(fn, virtual=kind == "virtual"))
            case "retry", body:
                return await end_of(ctx.with_retry(self.function(body, inner), retry=Retry(2)))
            case "undo", body:
                async with AsyncExitStack() as stack:
                    block = ctx.compensating()
                    enter = stack.enter_async_context if self.chance else stack.enter_context
                    undo = await end_of(enter(block))
                    undo.add(int, name=f"undo {place}")
                    return await self.run(body, inner, ctx)
            case "map", several:
                branches = [self.function(each, f"{inner}{n}") for n, each in enumerate(several)]
                batch = await end_of(dp.parallel(ctx, branches, completion=ALL))
                return [item.result or item.status for item in batch.items]
        kind, several = part
        jobs = [partial(self.caught, each, f"{inner}{n}", ctx) for n, each in enumerate(several)]
        if kind == "sequence" or not self.chance:
            return [await job() for job in jobs]
        if kind == "gather":
            return await asyncio.gather(*(job() for job in jobs))
        if kind == "tasks":
            return [await task for task in [asyncio.create_task(job()) for job in jobs]]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job()) for job in jobs]
        return [task.result() for task in tasks]


def to_end(coroutine):
    with pytest.raises(StopIteration) as stop:
        coroutine.send(None)
    return stop.value.value


def play(program, chance=None, **faults):
    interpreter, stored_before = Interpreter(chance), []

    class Auditor:
        def invocation_started(self, invocation):
            ended = [each for each in run.operations if each.type == "STEP" and each.ended]
            keys = {operation_id(each.execution_arn, each.id) for each in ended}
            stored_before.append((len(interpreter.ran), keys))

    body = interpreter.function(("sequence", (program,)), "p")
    options = {"functions": random_workflows.FUNCTIONS, "observers": [Auditor()]}
    run = runner_for(body, faults=Faults(**faults), **options).open()
    assert answer_all(run.resume()).status == "SUCCEEDED", f"{faults}\n{run.tree()}"
    for position, stored in stored_before:
        assert not stored & {key for _, key in interpreter.ran[position:]}, "a step ran again"
    return run


def shape(run):
    return {(op.id, op.parent_id, op.path, op.subtype, op.status) for op in run.operations}


def kinds(run):
    return Counter((op.name, op.subtype, op.status) for op in run.operations)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 2)
@given(program=parts, seed=st.integers())
def test_an_async_program_does_what_its_twin_does_whatever_the_timing(program, seed):
    chance = random.Random(seed)
    twin, first, second = play(program), play(program, chance), play(program, chance)
    assert first.result == second.result == twin.result
    assert shape(first) == shape(second)
    assert kinds(first) == kinds(twin)


@pytest.mark.slow
@settings(max_examples=settings().max_examples // 8)
@given(program=parts, seed=st.integers())
@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
def test_every_checkpoint_call_of_an_async_program_may_fail(program, seed, fault):
    chance = random.Random(seed)
    clean = play(program, chance)
    sweep = [{fault: call} for call in range(1, clean.checkpoint_calls + 1)]
    for faults in [*sweep, {"replay_always": True, "page_size": 2}]:
        faulty = play(program, chance, **faults)
        assert (faulty.result, shape(faulty)) == (clean.result, shape(clean)), faults
