"""`continue_as_new` in an async handler, whose other tasks may be at work."""

import asyncio
import threading
from contextlib import suppress
from functools import partial

import pytest

from durable_core import Cancelled
from durable_local import Faults, LocalRunner
from durable_runtime import durable
from support import NEVER
from support.cancellable_shop import HOUR, Shop, assert_cancelled, fail


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_of_another_task_is_finished_and_nothing_is_undone(is_async):
    effects = []
    has_begun = threading.Event()
    has_called = threading.Event()

    def charge():
        has_begun.set()
        has_called.wait()
        threading.Event().wait(0.1)  # This gives the call the time to cut the step short.
        effects.append("charge")

    async def charge_async():
        await asyncio.to_thread(has_begun.set)
        await asyncio.to_thread(has_called.wait)
        await asyncio.sleep(0.1)
        effects.append("charge")

    async def order(ctx):
        async with ctx.compensating() as undo:
            undo.add(partial(effects.append, "release"))
            await ctx.step(charge_async if is_async else charge, name="charge")
            await ctx.step(partial(effects.append, "ship"))

    @durable
    async def handler(month, ctx):
        if month == 1:
            return effects
        async with asyncio.TaskGroup() as group:
            group.create_task(order(ctx))
            await ctx.step(lambda: has_begun.wait())
            ending = ctx.continue_as_new(1)
            has_called.set()
            await ending

    run = LocalRunner(handler).open(0).resume()

    assert run.result == ["charge"]


@pytest.mark.parametrize("faults", [Faults(), Faults(replay_always=True)])
@pytest.mark.parametrize("catcher", ["nobody", "task", "handler"])
def test_a_cancellation_carries_over_until_the_handler_has_had_it(faults, catcher):
    async def renew_when_cancelled(ctx):
        try:
            await ctx.wait(HOUR)
        except Cancelled:
            await ctx.continue_as_new(1)

    @durable(cancellable=True)
    async def handler(month, ctx):
        if month == 1:
            return await ctx.step(lambda: "renewed")
        if catcher == "task":
            await asyncio.gather(renew_when_cancelled(ctx))
        elif catcher == "handler":
            await renew_when_cancelled(ctx)
        await ctx.continue_as_new(1)

    run = LocalRunner(handler, faults=faults).open(0)
    run.cancel()
    run.resume()

    if catcher == "handler":
        assert run.result == "renewed"
    else:
        assert_cancelled(run)


@pytest.fixture(params=[Faults(), Faults(replay_always=True)], ids=["once", "replayed"])
def shop(request):
    return Shop(request.param)


def open_chain(shop, body, cancellable=False):
    """Open a run whose first execution runs `body`, and whose second notes that it has begun."""

    @durable(cancellable=cancellable)
    async def handler(month, ctx):
        if month == 1:
            return await shop.do(ctx, "successor")
        await body(ctx)

    shop.run = LocalRunner(handler, faults=shop.faults).open(0)
    return shop.run


async def directly(coroutine):
    await coroutine


async def in_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


async def in_wait(coroutine):
    await asyncio.wait([asyncio.create_task(coroutine)])
    await asyncio.Event().wait()


async def in_background(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.Event().wait()
    del task


PLACES = {
    "directly": directly,
    "task": asyncio.create_task,
    "gather": lambda coroutine: asyncio.gather(coroutine, asyncio.sleep(99 * HOUR)),
    "return_exceptions": partial(asyncio.gather, return_exceptions=True),
    "group": lambda coroutine: in_group(coroutine, asyncio.sleep(99 * HOUR)),
    "wait": in_wait,
    "background": in_background,
}
in_each_place = pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)


@in_each_place
def test_finally_blocks_run_their_operations_before_the_handover(shop, place, caplog):
    async def renew(ctx):
        try:
            await ctx.continue_as_new(1)
        finally:
            await ctx.wait(HOUR)
            await shop.do(ctx, "unlock")

    async def body(ctx):
        try:
            async with ctx.compensating() as undo:
                undo.add(shop.undoing("refund"))
                await place(renew(ctx))
                await shop.do(ctx, "went on")
        finally:
            await ctx.wait(HOUR)
            await shop.do(ctx, "close")

    assert open_chain(shop, body).resume().status == "SUCCEEDED"
    assert shop.effects == ["unlock", "close", "successor"]
    assert "ContinueAsNew" not in caplog.text


@in_each_place
def test_a_failure_in_a_finally_block_fails_the_run(shop, place):
    async def renew(ctx):
        try:
            await ctx.continue_as_new(1)
        finally:
            await ctx.step(fail, retry=NEVER)

    async def body(ctx):
        async with ctx.compensating() as undo:
            undo.add(shop.undoing("refund"))
            await place(renew(ctx))

    assert open_chain(shop, body).resume().status == "FAILED"
    assert shop.effects == ["refund"]


def test_it_holds_even_if_the_signal_is_caught(shop):
    async def body(ctx):
        with suppress(BaseException):
            await ctx.continue_as_new(1)

    assert open_chain(shop, body).resume().status == "SUCCEEDED"
    assert shop.effects == ["successor"]


@pytest.mark.parametrize("is_in_group", [False, True])
@pytest.mark.parametrize("is_in_child", [False, True])
def test_undoing_that_has_begun_is_finished_first(shop, is_in_group, is_in_child, caplog):
    async def refund(ctx):
        await ctx.wait(5 * HOUR)
        await shop.do(ctx, "refund")

    async def pack(ctx):
        async with ctx.compensating() as undo:
            undo.add(shop.undoing("unpack"))
            try:
                await ctx.wait(99 * HOUR)
            finally:
                await ctx.wait(2 * HOUR)

    async def order(ctx):
        async with ctx.compensating() as outer:
            outer.add(shop.undoing("release"))
            async with ctx.compensating() as undo:
                undo.add_child(refund)
                packing = asyncio.create_task(pack(ctx))
                await ctx.wait(60)
                await asyncio.gather(packing, ctx.step(fail, retry=NEVER))

    async def start_order(ctx):
        if is_in_child:
            await ctx.run_in_child_context(order)
        else:
            await order(ctx)

    async def renew(ctx):
        await ctx.wait(4 * HOUR)
        await ctx.continue_as_new(1)

    async def body(ctx):
        if is_in_group:
            await in_group(start_order(ctx), renew(ctx))
        else:
            await asyncio.gather(start_order(ctx), renew(ctx))

    assert open_chain(shop, body).resume().status == "SUCCEEDED"
    assert shop.effects == ["unpack", "refund", "release", "successor"]
    assert "not fully undone" not in caplog.text


def test_a_task_that_was_cancelled_before_the_call_is_still_undone(shop):
    async def order(ctx):
        async with ctx.compensating() as undo:
            undo.add(shop.undoing("refund"))
            try:
                await ctx.wait(99 * HOUR)
            finally:
                await ctx.wait(HOUR)

    async def body(ctx):
        task = asyncio.create_task(order(ctx))
        await ctx.wait(60)
        task.cancel()
        await ctx.continue_as_new(1)

    open_chain(shop, body).resume()
    assert shop.effects == ["refund", "successor"]


def test_a_block_in_a_child_context_is_not_undone(shop):
    async def order(ctx):
        async with ctx.compensating() as undo:
            undo.add(shop.undoing("refund"))
            await ctx.wait(99 * HOUR)

    async def body(ctx):
        ctx.run_in_child_context(order)
        await ctx.wait(60)
        await ctx.continue_as_new(1)

    open_chain(shop, body).resume()
    assert shop.effects == ["successor"]


@in_each_place
def test_a_pending_cancellation_undoes_the_block_around_the_call(shop, place):
    async def refund(ctx):
        await ctx.wait(HOUR)
        await shop.do(ctx, "refund")

    async def renew(ctx):
        await shop.cancel_during_step(ctx, "charge")
        await ctx.continue_as_new(1)

    async def body(ctx):
        async with ctx.compensating() as undo:
            undo.add_child(refund)
            await place(renew(ctx))

    assert_cancelled(open_chain(shop, body, cancellable=True).resume())
    assert shop.effects == ["charge", "refund"]


def test_a_request_that_comes_after_the_call_is_raised_in_the_finally_block(shop):
    async def body(ctx):
        async with ctx.compensating() as undo:
            undo.add(shop.undoing("refund"))
            try:
                await ctx.continue_as_new(1)
            finally:
                await shop.do(ctx, "unlock")
                await ctx.wait(HOUR)

    run = open_chain(shop, body, cancellable=True).advance(0)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["unlock", "refund"]


def test_spawn_starts_each_run_once(shop):
    @durable
    def welcome(name, ctx):
        shop.do(ctx, name)

    @durable
    async def handler(event, ctx):
        names = await asyncio.gather(
            ctx.spawn("welcome", "ada", run_name="first"), ctx.spawn("welcome", "bob")
        )
        await ctx.wait(HOUR)
        return names

    runner = LocalRunner(handler, functions={"welcome": welcome}, faults=shop.faults)
    given_name, derived_name = runner.run().result

    assert given_name == "first"
    assert runner.get(derived_name).status == "SUCCEEDED"
    assert sorted(shop.effects) == ["ada", "bob"]


def test_it_is_refused_in_a_child_context():
    async def child(ctx):
        await ctx.continue_as_new(1)

    @durable
    async def handler(month, ctx):
        await ctx.run_in_child_context(child)

    run = LocalRunner(handler).open(0).resume()

    assert run.error.error_type == "UsageError"
    assert "handler's own context" in str(run.error)
