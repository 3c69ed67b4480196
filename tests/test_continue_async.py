"""`continue_as_new` in an async handler, whose other tasks may be at work."""

import asyncio
import threading
from functools import partial

import pytest

from durable_core import Cancelled
from durable_local import Faults, LocalRunner
from durable_runtime import durable
from support.cancellable_shop import HOUR, assert_cancelled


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


def test_it_is_refused_in_a_child_context():
    async def child(ctx):
        await ctx.continue_as_new(1)

    @durable
    async def handler(month, ctx):
        await ctx.run_in_child_context(child)

    run = LocalRunner(handler).open(0).resume()

    assert run.error.error_type == "UsageError"
    assert "handler's own context" in str(run.error)
