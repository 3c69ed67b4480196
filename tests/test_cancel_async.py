"""Cancelling an async handler: where `Cancelled` is raised, and what still happens."""

import asyncio
import gc
from contextlib import suppress
from datetime import timedelta
from functools import partial

import anyio
import pytest

import durable_parallel as dp
from durable_core import Cancelled, Retry, replay_safe
from durable_local import Faults, LocalRunner
from durable_runtime import durable
from support import NEVER
from support.cancellable_shop import HOUR, Shop, assert_cancelled, fail, sleeper


@pytest.fixture(params=[Faults(), Faults(replay_always=True)], ids=["once", "replayed"])
def shop(request):
    return Shop(request.param)


async def in_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


async def in_anyio_group(*coroutines):
    async def run(coroutine):
        await coroutine

    async with anyio.create_task_group() as group:
        for coroutine in coroutines:
            group.start_soon(run, coroutine)


async def in_wait(*coroutines):
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in tasks:
        await task


async def in_background(*coroutines):
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await asyncio.sleep(9 * HOUR)
    return tasks


JOINS = {
    "gather": asyncio.gather,
    "return_exceptions": partial(asyncio.gather, return_exceptions=True),
    "group": in_group,
    "anyio": in_anyio_group,
    "wait": in_wait,
    "background": in_background,
}


def test_a_run_that_is_cancelled_before_its_first_step_runs_none(shop):
    async def body(ctx):
        await asyncio.gather(shop.do(ctx, "charge"), shop.do(ctx, "reserve"))

    run = shop.open(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == []


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_step_that_runs_in_a_sibling_task_returns_and_is_undone(join):
    shop = Shop(Faults())

    async def waits(ctx):
        await ctx.wait(HOUR)

    async def charges(ctx, heard):
        async def charge():
            await heard.wait()
            await asyncio.sleep(0.02)  # This gives a mistaken `Cancelled` the time to cut it short.
            shop.effects.append("charge")

        async with ctx.compensating() as undo:
            await ctx.step(charge)
            undo.add(shop.undoing("refund"))
            await shop.do(ctx, "ship")

    async def asks(ctx, heard):
        await ctx.step(shop.run.cancel)
        heard.set()
        await shop.do(ctx, "ship")

    async def body(ctx):
        heard = asyncio.Event()
        await join(waits(ctx), charges(ctx, heard), asks(ctx, heard))
        await shop.do(ctx, "ship")

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == ["charge", "refund"]


async def waits_an_hour(ctx, item=None):
    await ctx.wait(HOUR)


async def receives(ctx, wrap=lambda future: future):
    inbox = await ctx.inbox("mail")
    await wrap(inbox.receive())


async def awaits_callback(ctx):
    await (await ctx.create_callback()).result()


async def races(ctx):
    await ctx.wait_any([await ctx.create_callback()], timeout=HOUR)


async def waits_until(ctx):
    await ctx.wait_until(await replay_safe.now(ctx) + timedelta(hours=1))


async def streams(ctx):
    async for _ in dp.imap(ctx, lambda item: fail(), range(3), retry=lambda error, attempt: HOUR):
        pass


def flows(ctx):
    graph = dp.Flow()
    return dp.flow(ctx, graph, outputs=[graph.node("first", waits_an_hour)])


WAITS = {
    "wait": waits_an_hour,
    "two waits": lambda ctx: asyncio.gather(ctx.wait(HOUR), ctx.wait(2 * HOUR)),
    "wait in a task": lambda ctx: asyncio.create_task(ctx.wait(HOUR)),
    "shield": lambda ctx: asyncio.shield(ctx.wait(HOUR)),
    "wait_for": lambda ctx: asyncio.wait_for(waits_an_hour(ctx), 2 * HOUR),
    "wait_until": waits_until,
    "sleep": lambda ctx: asyncio.sleep(HOUR),
    "queue": lambda ctx: asyncio.Queue().get(),
    "event": lambda ctx: asyncio.Event().wait(),
    "callback": awaits_callback,
    "wait_for_callback": lambda ctx: ctx.wait_for_callback(lambda id: None),
    "receive": receives,
    "gathered receive": lambda ctx: receives(ctx, asyncio.gather),
    "wait_any": races,
    "invoke": lambda ctx: ctx.invoke("sleeper"),
    "retry delay": lambda ctx: ctx.step(fail, retry=lambda error, attempt: HOUR),
    "condition": lambda ctx: ctx.wait_for_condition(
        lambda state: state, initial=0, poll=lambda state, attempt: HOUR
    ),
    "with_retry": lambda ctx: ctx.with_retry(waits_an_hour),
    "backoff": lambda ctx: ctx.with_retry(lambda inner: fail(), retry=lambda error, attempt: HOUR),
    "child": lambda ctx: ctx.run_in_child_context(waits_an_hour),
    "virtual": lambda ctx: ctx.run_in_child_context(waits_an_hour, virtual=True),
    "plain child": lambda ctx: ctx.run_in_child_context(lambda inner: inner.wait(HOUR)),
    "plain virtual": lambda ctx: ctx.run_in_child_context(
        lambda inner: inner.wait(HOUR), virtual=True
    ),
    "map": lambda ctx: dp.map(ctx, waits_an_hour, range(3)),
    "flat map": lambda ctx: dp.map(ctx, waits_an_hour, range(3), flat=True),
    "plain map": lambda ctx: dp.map(ctx, lambda inner, item: inner.wait(HOUR), range(3)),
    "imap": streams,
    "flow": flows,
}


@pytest.mark.parametrize("is_late", [False, True], ids=["at once", "late"])
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_interrupted_and_replay_raises_there_after_it_has_ended(shop, wait, is_late):
    async def body(ctx):
        try:
            async with ctx.compensating() as undo:
                undo.add(shop.undoing("refund"))
                await wait(ctx)
                shop.effects.append("went on")
        except Exception:
            await shop.do(ctx, "caught")
        finally:
            await shop.do(ctx, "notify")
            await ctx.wait(24 * HOUR)
            await shop.do(ctx, "close")

    run = shop.start(body, functions={"sleeper": durable(sleeper)})
    run.cancel()
    if is_late:
        shop.skip(5 * HOUR)
    run.advance(0)
    assert shop.effects == ["refund", "notify"]

    for callback in run.callbacks:
        callback.succeed("late")
    run.send("mail", "late")
    assert_cancelled(run.advance(25 * HOUR))
    assert shop.effects == ["refund", "notify", "close"]


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_each_task_winds_up_to_its_end_before_the_one_that_started_it(shop, join):
    async def leaf(ctx, name, block, hours):
        try:
            await block()
        finally:
            await ctx.wait(hours * HOUR)
            await shop.do(ctx, name)

    async def middle(ctx):
        try:
            await join(
                leaf(ctx, "sleeper", partial(asyncio.sleep, HOUR), 2),
                leaf(ctx, "consumer", asyncio.Queue().get, 3),
            )
            await ctx.wait(HOUR)
        finally:
            await shop.do(ctx, "middle")

    async def body(ctx):
        try:
            await join(leaf(ctx, "waiter", partial(ctx.wait, HOUR), 1), middle(ctx))
            await ctx.wait(HOUR)
        finally:
            await shop.do(ctx, "handler")

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.advance(4 * HOUR))
    assert shop.effects == ["waiter", "sleeper", "consumer", "middle", "handler"]


@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_handler_may_catch_it_and_is_not_cancelled_again(shop, join):
    async def double(ctx, item):
        await asyncio.sleep(HOUR)
        return await ctx.step(lambda: 2 * item)

    async def body(ctx):
        try:
            await join(waits_an_hour(ctx), waits_an_hour(ctx))
            await ctx.wait(HOUR)
        except* Cancelled:
            pass
        batch = await dp.map(ctx, double, [1])
        return [*batch.results(), *await asyncio.gather(double(ctx, 2))]

    run = shop.start(body)
    run.cancel()

    assert run.resume().result == [2, 4]


async def drains_a_queue(ctx):
    async def worker():
        await queue.get()
        try:
            await ctx.wait(HOUR)
        finally:
            queue.task_done()

    queue = asyncio.Queue()
    queue.put_nowait("order")
    task = asyncio.create_task(worker())
    await queue.join()
    del task


SILENT_WAITS = {
    "join": drains_a_queue,
    "join in a task": lambda ctx: asyncio.create_task(drains_a_queue(ctx)),
    "gathered task": lambda ctx: asyncio.gather(waits_an_hour(ctx), return_exceptions=True),
    "operation": lambda ctx: asyncio.wait([ctx.wait(HOUR)]),
    "child": lambda ctx: asyncio.wait([ctx.run_in_child_context(waits_an_hour)]),
}


@pytest.mark.parametrize("has_block", [False, True])
@pytest.mark.parametrize("wait", SILENT_WAITS.values(), ids=SILENT_WAITS)
def test_work_that_was_cut_short_never_passes_for_finished(shop, wait, has_block, caplog):
    async def body(ctx):
        if not has_block:
            await wait(ctx)
            return
        async with ctx.compensating() as undo:
            undo.add(shop.undoing("refund"))
            await wait(ctx)

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == (["refund"] if has_block else [])
    gc.collect(1)
    assert "never retrieved" not in caplog.text


async def catches_it(ctx):
    with suppress(Cancelled):
        await ctx.wait(HOUR)


async def gathers_one_that_catches_it(ctx):
    await asyncio.gather(catches_it(ctx))


async def starts_one_in_anyio_that_catches_it(ctx):
    async with anyio.create_task_group() as group:
        group.start_soon(catches_it, ctx)


ROUNDS = SILENT_WAITS | {
    "waited task": lambda ctx: asyncio.wait([asyncio.create_task(waits_an_hour(ctx))]),
    "gathered operation": lambda ctx: asyncio.gather(ctx.wait(HOUR), return_exceptions=True),
    "task that catches": lambda ctx: asyncio.create_task(catches_it(ctx)),
    "group that catches": lambda ctx: in_group(catches_it(ctx), catches_it(ctx)),
    "anyio that catches": starts_one_in_anyio_that_catches_it,
    "grandchild that catches": lambda ctx: asyncio.gather(gathers_one_that_catches_it(ctx)),
    "child that catches": lambda ctx: asyncio.wait([ctx.run_in_child_context(catches_it)]),
}


# anyio wraps a task's coroutine in its own, so closing that one leaves the inner one unstarted.
@pytest.mark.filterwarnings("ignore:coroutine 'catches_it' was never awaited")
@pytest.mark.parametrize("one_round", ROUNDS.values(), ids=ROUNDS)
def test_a_loop_that_sees_no_error_gets_it_all_the_same(shop, one_round):
    async def body(ctx):
        try:
            for _ in range(5):
                await one_round(ctx)
            shop.effects.append("went on")
        finally:
            await ctx.wait(HOUR)
            await shop.do(ctx, "close")

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["close"]
    gc.collect(1)


def test_a_task_that_winds_up_may_need_a_lock_that_its_parent_holds(shop):
    async def child(ctx, lock):
        try:
            await ctx.wait(HOUR)
        finally:
            async with lock:
                await shop.do(ctx, "child")

    async def body(ctx):
        lock = asyncio.Lock()
        async with lock:
            task = asyncio.create_task(child(ctx, lock))
            await ctx.wait(HOUR)
        await task

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.advance(0))
    assert shop.effects == ["child"]


@pytest.mark.parametrize("is_answer_first", [True, False])
@pytest.mark.parametrize("way", ["result", "wait_for_callback", "wait_any"])
def test_the_earlier_of_an_answer_and_a_cancellation_counts(shop, way, is_answer_first):
    async def ask(ctx):
        if way == "wait_for_callback":
            return await ctx.wait_for_callback(lambda id: None)
        callback = await ctx.create_callback()
        if way == "wait_any":
            await ctx.wait_any([callback])
        return await callback.result()

    async def body(ctx):
        return await asyncio.wait_for(ask(ctx), HOUR)

    run = shop.start(body)
    acts = [partial(run.callbacks[0].succeed, "yes"), run.cancel]
    for act in acts if is_answer_first else reversed(acts):
        act()
    shop.skip(5 * HOUR)
    run.resume()

    if is_answer_first:
        assert run.result == "yes"
    else:
        assert_cancelled(run)


def test_a_sleep_that_ended_before_the_request_counts(shop):
    async def body(ctx):
        await asyncio.sleep(HOUR)
        return "rested"

    run = shop.start(body)
    shop.skip(2 * HOUR)
    run.cancel()

    assert run.resume().result == "rested"


def test_it_is_raised_in_a_child_that_catches_it_and_then_in_the_handler(shop):
    async def child(ctx):
        try:
            await ctx.wait(HOUR)
        except Cancelled:
            return "partly"

    async def body(ctx):
        async with ctx.compensating() as undo:
            result = await ctx.run_in_child_context(child)
            undo.add(shop.undoing(f"undo {result}"))
            await shop.do(ctx, "ship")

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["undo partly"]


def test_a_child_that_has_not_begun_is_not_entered(shop):
    async def child(ctx):
        shop.effects.append("entered")

    async def body(ctx):
        await shop.cancel_during_step(ctx, "charge")
        await ctx.run_in_child_context(child)

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == ["charge"]


def test_it_is_never_raised_inside_an_undo(shop):
    async def refund(ctx):
        await asyncio.gather(asyncio.sleep(HOUR), dp.map(ctx, waits_an_hour, [1]))
        await shop.do(ctx, "refund")

    async def body(ctx):
        try:
            async with ctx.compensating() as undo:
                undo.add(shop.undoing("release"))
                undo.add_child(refund)
                fail()
        except ValueError:
            await shop.do(ctx, "try another way")

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["refund", "release"]


def test_a_failed_undo_is_the_cause_of_the_cancellation(shop):
    async def body(ctx):
        try:
            async with ctx.compensating() as undo:
                undo.add(fail, name="refund", retry=NEVER)
                await ctx.wait(HOUR)
        except Cancelled as cancelled:
            return type(cancelled.__cause__).__name__

    run = shop.start(body)
    run.cancel()

    assert run.resume().result == "CompensationError"


def test_with_retry_makes_no_further_attempt_whatever_its_block_raises(shop):
    async def attempt(ctx):
        await shop.do(ctx, "attempt")
        try:
            await ctx.wait(HOUR)
        except Cancelled:
            fail()

    async def body(ctx):
        await ctx.with_retry(attempt, retry=Retry(max_attempts=3))

    run = shop.start(body)
    run.cancel()

    assert run.resume().error.error_type == "ValueError"
    assert shop.effects == ["attempt"]


async def sleeps_and_undoes(folder, ctx, item):
    async with ctx.compensating() as undo:
        undo.add((folder / f"undone {item}").touch)
        await asyncio.gather(asyncio.sleep(HOUR), waits_an_hour(ctx))


@pytest.mark.parametrize("workers", [dp.Threads(2), dp.Processes(1)], ids=["loop", "processes"])
def test_async_branches_undo_before_the_handler_and_no_other_starts(shop, tmp_path, workers):
    async def body(ctx):
        async with ctx.compensating() as undo:
            undo.add(lambda: shop.effects.extend(sorted(path.name for path in tmp_path.iterdir())))
            branch = partial(sleeps_and_undoes, tmp_path)
            await dp.map(ctx, branch, range(5), workers=workers, max_concurrency=2)

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.advance(0))
    assert shop.effects == ["undone 0", "undone 1"]


def test_a_recurse_winds_up_before_its_caller(shop):
    @durable(cancellable=True)
    async def handler(level, ctx):
        async with ctx.compensating() as undo:
            undo.add(shop.undoing(f"undo {level}"))
            if level < 2:
                await asyncio.gather(ctx.recurse(level + 1), asyncio.sleep(HOUR))
            await ctx.wait(HOUR)

    run = LocalRunner(handler, faults=shop.faults).open(0).advance(0)
    run.cancel()

    assert_cancelled(run.advance(0))
    assert shop.effects == ["undo 2", "undo 1", "undo 0"]


def test_a_task_in_a_loop_of_short_sleeps_hears_of_the_request():
    shop = Shop(Faults())

    async def body(ctx):
        shop.run.cancel()  # No reply to a call will show this.
        while True:
            await asyncio.sleep(0.05)

    assert_cancelled(shop.open(body).resume())


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_a_crash_interrupted_is_finished_and_undone(is_async):
    shop = Shop(Faults())

    def charge():
        shop.effects.append("charge")
        if len(shop.effects) == 2:
            shop.run.cancel()
            raise SystemExit

    async def charge_async():
        charge()

    async def order(ctx):
        async with ctx.compensating() as undo:
            await shop.do(ctx, "reserve")
            await ctx.step(charge_async if is_async else charge)
            undo.add(shop.undoing("refund"))
            await shop.do(ctx, "ship")

    async def body(ctx):
        await in_group(waits_an_hour(ctx), order(ctx))

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == ["reserve", "charge", "charge", "refund"]


@pytest.mark.parametrize(("hours", "winner"), [(2, "moment"), (4, "timeout")])
@pytest.mark.parametrize("is_late", [False, True], ids=["at once", "late"])
@pytest.mark.parametrize("way", ["wait_for", "wait_any"])
def test_wait_until_races_by_its_moment_whenever_the_run_is_resumed(
    shop, way, is_late, hours, winner
):
    async def wait(ctx, began):
        await ctx.wait(HOUR)
        return ctx.wait_until(began + timedelta(hours=hours))

    async def wait_in_task(ctx, began):
        await (await wait(ctx, began))

    async def body(ctx):
        began = await replay_safe.now(ctx)
        if way == "wait_any":
            timeout = ctx.wait(3 * HOUR)
            first = await ctx.wait_any([timeout, await wait(ctx, began)])
            return "timeout" if first is timeout else "moment"
        try:
            await asyncio.wait_for(wait_in_task(ctx, began), 3 * HOUR)
        except TimeoutError:
            return "timeout"
        return "moment"

    run = shop.start(body)
    if is_late:
        shop.skip(9 * HOUR)

    assert run.advance(9 * HOUR).result == winner
