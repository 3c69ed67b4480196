"""Async handlers: tasks, suspension, cancellation and misuse."""

import asyncio
import contextvars
import logging
import sys
import threading
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import DirectoryBlobs, Poll, StepTimeoutError, replay_safe
from durable_local import Faults, LocalRunner
from durable_local._service.connection import Connection
from durable_parallel._asyncio import blocked
from durable_runtime import durable
from support import NEVER, PATIENCE, answer_all, error_of, result_of, run, throw
from support.processes import output_of


@pytest.fixture
def no_patience_needed(monkeypatch):
    """Only the rule that suspends at once can end an invocation."""
    monkeypatch.setattr(blocked, "IO_SECONDS", 10 * PATIENCE)


async def echo(value):
    await asyncio.sleep(0)
    return value


async def ask(ctx, name):
    await ctx.wait(60)
    return await ctx.wait_for_callback(echo, name=name)


def test_every_operation_is_awaitable():
    async def child(ctx):
        return await ctx.step(partial(echo, "child"))

    async def flaky(ctx, attempt):
        return await ctx.step(lambda: attempt > 1 or throw(OSError()), retry=NEVER)

    async def body(ctx):
        callback = await ctx.create_callback()
        future = await ctx.start_invoke("echo", 1)
        return [
            await ctx.step(lambda: "plain"),
            await ctx.wait(5),
            await ctx.invoke("echo", 2),
            await future.result(),
            await callback.result(),
            await ctx.run_in_child_context(child),
            await ctx.run_in_child_context(lambda inner: child(inner)),
            await ctx.run_in_child_context(lambda inner: inner.wait(1) or inner.step(int)),
            await ctx.with_retry(flaky),
            await ctx.wait_for_condition(
                lambda n: echo(n + 1), initial=0, poll=Poll(lambda n: n == 2)
            ),
            0 <= await replay_safe.random(ctx) < 1,
        ]

    finished = answer_all(run(body, functions={"echo": lambda event, context: event}))
    assert finished.result == ["plain", None, 2, 1, "yes", "child", "child", 0, True, 2, True]


async def by_gather(jobs):
    return await asyncio.gather(*jobs)


async def by_tasks(jobs):
    return [await each for each in [asyncio.create_task(job) for job in jobs]]


async def by_group(jobs):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
    return [each.result() for each in tasks]


async def by_wait(jobs):
    await asyncio.wait(tasks := [asyncio.create_task(job) for job in jobs])
    return [each.result() for each in tasks]


@pytest.mark.parametrize("together", [by_gather, by_tasks, by_group, by_wait])
def test_tasks_may_wait_and_the_invocation_suspends_at_once(together, no_patience_needed):
    async def body(ctx):
        return await together([ask(ctx, "a"), ctx.step(lambda: 1), ask(ctx, "b"), ctx.wait(5)])

    waiting = run(body)
    assert [each.path for each in waiting.callbacks] == ["ask#1/a", "ask#2/b"]
    waiting.callback("b").succeed("B")
    waiting.resume().callback("a").succeed("A")
    assert waiting.resume().result == ["A", 1, "B", None]


def test_a_task_that_never_rests_delays_a_suspension_and_is_cancelled_for_it(tally):
    async def beat(ctx):
        try:
            await asyncio.Event().wait()
        finally:
            tally("cleaned up")
            await ctx.step(partial(tally, "step"))

    async def body(ctx):
        heart = asyncio.create_task(beat(ctx))
        async with ctx.compensating() as undo:
            undo.add(partial(tally, "undo"))
            return await ctx.wait_for_callback(int), heart.done()

    waiting = run(body)
    assert (waiting.status, tally.marks) == ("RUNNING", ["cleaned up"])


def test_an_answer_reaches_one_task_while_another_is_still_in_a_step():
    answered = asyncio.Event()

    async def listen(ctx):
        await ctx.wait_for_callback(lambda: waiting.callback("listen#1/c").succeed(), name="c")
        await ctx.wait(1)
        answered.set()

    async def body(ctx):
        await asyncio.gather(ctx.step(answered.wait), listen(ctx))

    waiting = LocalRunner(durable(lambda event, ctx: body(ctx))).open()
    assert (waiting.resume().status, waiting.invocations) == ("SUCCEEDED", 1)


def test_a_task_that_is_started_only_when_cold_shifts_no_id():
    async def connect():
        pass

    async def customer(ctx, name):
        mine = await ctx.step(lambda: name)
        await ctx.wait(1)
        return mine

    async def body(ctx):
        if cold:
            await asyncio.create_task(connect(), name=cold.pop())
        return await asyncio.gather(customer(ctx, "ann"), customer(ctx, "bob"))

    cold = ["once"]
    assert result_of(body) == ["ann", "bob"]


@pytest.mark.slow
def test_a_thousand_async_steps_share_calls_and_need_no_threads(monkeypatch):
    everyone = asyncio.Barrier(1000)
    loops = []
    thread_counts = []
    real_checkpoint = Connection.checkpoint

    async def until_idle(loop):
        while loop._ready:  # noqa: SLF001 (asyncio has no public way to ask)
            await asyncio.sleep(0)

    def slow_checkpoint(connection, arn, token, updates):
        # A service that outruns the loop gets a call for every few steps, so this one waits for it.
        if any(update["Type"] == "STEP" for update in updates) and not thread_counts:
            asyncio.run_coroutine_threadsafe(until_idle(loops[-1]), loops[-1]).result(PATIENCE)
        return real_checkpoint(connection, arn, token, updates)

    monkeypatch.setattr(Connection, "checkpoint", slow_checkpoint)

    async def meet():
        await everyone.wait()
        return threading.active_count()

    async def body(ctx):
        loops.append(asyncio.get_running_loop())
        before = threading.active_count()
        thread_counts.extend(await asyncio.gather(*(ctx.step(meet) for _ in range(1000))))
        return max(thread_counts) - before

    finished = run(body)
    assert finished.result <= 0
    assert finished.checkpoint_calls <= 12


def needs_the_loop(loop):
    """Hangs unless the loop is free."""
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(PATIENCE)


def test_nothing_of_ours_blocks_the_loop(tmp_path):
    class Store(DirectoryBlobs):
        def put(self, key, data):
            needs_the_loop(loops[-1])
            super().put(key, data)

        def get(self, key):
            needs_the_loop(loops[-1])
            return super().get(key)

    class Checkpoints:
        def operation_ended(self, operation):
            if operation.type == "STEP":
                needs_the_loop(loops[-1])

    @durable(blobs=Store(tmp_path), observers=[Checkpoints()])
    async def handler(event, ctx):
        loops.append(asyncio.get_running_loop())
        plain = partial(needs_the_loop, loops[-1])
        await ctx.step(plain)
        await ctx.step(plain, timeout=PATIENCE)
        await dp.parallel(ctx, [lambda inner: plain()])
        batch = await dp.map_steps(ctx, bytes, [100_000])
        large = await ctx.step(lambda: "x" * 100_000)
        await ctx.wait(1)
        return len(large), len(batch.results()[0])

    loops = []
    assert LocalRunner(handler).run().result == [100_000, 100_000]


def test_a_client_made_in_one_step_works_in_later_steps_branches_and_invocations():
    async def connect():
        state["loop"] = asyncio.get_running_loop()
        state["pump"] = asyncio.create_task(asyncio.Event().wait())

    async def use(*_):
        return state["loop"] is asyncio.get_running_loop() and not state["pump"].done()

    async def body(ctx):
        await ctx.step(connect)
        await ctx.wait(1)
        batches = await asyncio.gather(
            dp.map_steps(ctx, use, [1]),
            dp.map_steps(ctx, lambda n: use(), [1]),
            dp.map(ctx, lambda inner, n: inner.step(use), [1]),
            dp.map(ctx, lambda inner, n: use(), [1]),
        )
        answers = [await ctx.step(use), *(each.results()[0] for each in batches)]
        state["pump"].cancel()
        return answers

    state = {}
    assert result_of(body) == [True] * 5


async def branch(ctx, n):
    doubled, _ = await asyncio.gather(ctx.step(partial(echo, 2 * n), pure=True), ask(ctx, "ok"))
    inner = await dp.map_steps(ctx, echo, [doubled])
    return inner.results()[0]


async def last_node(first, node):
    return await node.step(partial(echo, node.value(first) + 1))


def test_batches_flows_and_streams_work_from_an_async_handler(workers):
    async def body(ctx):
        graph = dp.Flow()
        first = graph.node("first", partial(echo, 1))
        last = graph.node("last", partial(last_node, first), after=first)
        mapped, steps, both, flow = await asyncio.gather(
            dp.map(ctx, branch, iter([1, 2]), workers=workers),
            dp.map_steps(ctx, abs, (n for n in [-1, -2]), workers=workers),
            dp.parallel(
                ctx, [partial(branch, n=5), lambda inner: inner.step(int)], workers=workers
            ),
            dp.flow(ctx, graph, outputs=[last], workers=workers),
        )
        streamed = []
        flaky = lambda n, info: n if info.attempt > 1 else throw(OSError())  # noqa: E731
        async for n in dp.imap(ctx, flaky, range(5), window=2, workers=workers):
            streamed.append(await ctx.step(partial(echo, n)))
        return mapped.results(), steps.results(), both.results(), flow.outputs, streamed

    assert answer_all(run(body)).result == [[2, 4], [1, 2], [10, 0], [2], [0, 1, 2, 3, 4]]


@dp.remote
async def remote_branch(ctx, n):
    return await branch(ctx, n)


def test_async_branches_run_on_lambdas():
    async def body(ctx):
        return (await dp.map(ctx, remote_branch, [1, 2], workers=dp.Lambdas(2))).results()

    assert answer_all(run(body)).result == [2, 4]


def test_hundreds_of_async_branches_run_at_once_and_losers_are_cancelled(tally):
    everyone = asyncio.Barrier(300)

    async def meet(n):
        await everyone.wait()
        try:
            return n == 7 or await asyncio.Event().wait()
        finally:
            tally()

    async def item(ctx, n):
        return await ctx.step(partial(meet, n))

    async def body(ctx):
        first = dp.Completion.first_successful(cancel_running=True)
        return (await dp.map(ctx, item, range(300), completion=first)).results()

    assert result_of(body) == [True]
    assert tally["ran"] == 300


def test_a_steps_timeout_cancels_its_coroutine():
    async def body(ctx):
        with pytest.raises(StepTimeoutError):
            await ctx.step(asyncio.Event().wait, timeout=0.01, retry=NEVER)

    result_of(body)


def test_wait_any_takes_any_started_operation_and_replay_agrees():
    may_end = asyncio.Event()

    async def body(ctx):
        slow = ctx.step(may_end.wait, name="slow")
        answer = await ctx.create_callback()
        quick = asyncio.create_task(ctx.run_in_child_context(lambda inner: echo("quick")))
        winner = await ctx.wait_any([slow, answer, ctx.wait(3600), quick], timeout=60)
        may_end.set()
        await slow
        await ctx.wait(1)
        return await winner

    assert result_of(body) == "quick"


def test_undo_steps_wait_for_what_the_block_started(tally):
    failed = asyncio.Event()

    async def reserve():
        await failed.wait()
        await asyncio.sleep(0.02)
        tally("reserved")

    async def decline(ctx):
        try:
            await ctx.step(lambda: throw(KeyError()), retry=NEVER)
        finally:
            failed.set()

    async def refund(ctx):
        await ctx.wait(5)
        await ctx.step(partial(tally, "refunded"))

    async def body(ctx):
        async with ctx.compensating() as undo:
            undo.add_child(refund)
            undo.add(partial(tally, "released"))
            await asyncio.gather(ctx.step(reserve), decline(ctx))

    assert error_of(body).caused_by(KeyError)
    assert tally.marks == ["reserved", "released", "refunded"]


@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
def test_an_effect_in_another_task_sees_one_value_of_a_pure_step(fault):
    def attempt(**faults):
        drawn, seen = iter(range(99)), set()

        async def use(ctx, value):
            await ctx.step(partial(seen.add, value))

        async def body(ctx):
            await ctx.step(int)
            value = await asyncio.create_task(ctx.step(partial(next, drawn), pure=True))
            await asyncio.gather(use(ctx, value), use(ctx, value))

        finished = run(body, faults=Faults(**faults))
        assert (finished.status, len(seen)) == ("SUCCEEDED", 1)
        return finished

    for call in range(1, attempt().checkpoint_calls + 1):
        attempt(**{fault: call})


def test_each_task_logs_once(caplog):
    caplog.set_level(logging.INFO, "durable")

    async def talk(ctx, name, seconds):
        ctx.logger.info("%s begins", name)
        await ctx.wait(seconds)
        ctx.logger.info("%s ends", name)
        await ctx.step(int)

    async def body(ctx):
        await asyncio.gather(talk(ctx, "a", 10), talk(ctx, "b", 20))

    result_of(body)
    assert caplog.messages == ["a begins", "b begins", "a ends", "b ends"]


def test_context_variables_reach_steps():
    tenant = contextvars.ContextVar("tenant")

    async def body(ctx):
        tenant.set("ann")
        return await ctx.step(tenant.get), await ctx.step(lambda: echo(tenant.get()))

    assert result_of(body) == ["ann", "ann"]


def test_the_local_runner_works_inside_an_async_test():
    async def body(ctx):
        return await asyncio.gather(ctx.step(partial(echo, 1)), ask(ctx, "a"))

    async def test():
        return answer_all(run(body)).result

    assert asyncio.run(test()) == [1, "yes"]


def test_a_sequential_handler_imports_no_asyncio(tmp_path):
    source = """
        import sys
        result_of(lambda ctx: (ctx.step(int), dp.map_steps(ctx, abs, [1], workers=TWO).results()))
        result_of(lambda ctx: list(dp.imap(ctx, abs, [1], workers=TWO)))
        print({"asyncio", "greenlet"} & sys.modules.keys())
    """
    assert output_of(tmp_path, source) == "set()"


def test_a_batch_beside_other_tasks_outlives_its_invocations(workers):
    async def body(ctx):
        batch = dp.map_steps(ctx, echo, range(6), workers=workers)
        return [(await asyncio.gather(batch, ctx.step(int)))[0].results()]

    finished = run(body, invocation_timeout=1.4)
    assert finished.result == [list(range(6))]
    assert finished.invocations > 1


def test_an_async_branch_that_has_lost_writes_nothing_more(workers):
    async def branch(ctx, steps):
        for _ in range(steps):
            await ctx.step(int, pure=True)
        return steps

    async def race(ctx, _):
        first = dp.Completion.first_successful(cancel_running=True)
        return (await dp.map(ctx, branch, [3] + [200] * 20, completion=first)).results()

    async def body(ctx):
        return (await dp.map(ctx, race, range(4), workers=workers)).results()

    assert result_of(body) == [[3]] * 4


def test_the_tasks_of_a_second_gather_keep_no_copy_of_what_the_first_produced():
    async def body(ctx):
        async def task():
            await ctx.step(int)
            return sys.getsizeof(asyncio.current_task().provenance.seen)

        first = await asyncio.gather(*[task() for _ in range(50)])
        second = await asyncio.gather(*[task() for _ in range(50)])
        return max(second) - max(first)

    assert run(body).result == 0
