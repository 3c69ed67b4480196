"""In a worker process, a fiber pauses whenever it reads the history. Anything may happen then."""

import asyncio
import itertools
import threading
from contextlib import suppress

import pytest

import durable_parallel as dp
from durable_core.extend.operations import Suspend
from durable_local import LocalRunner
from durable_parallel._asyncio import routing
from durable_runtime import durable
from support import ONE, PATIENCE

pytestmark = pytest.mark.timeout(2 * PATIENCE)


def during_each_read(action):
    """Hold each read that pauses a fiber, until `action` and then the dispatcher have run."""
    dispatcher = routing.current_dispatcher.get()
    shared_loop = dispatcher.shared_loop
    journal = dispatcher.journal.shared
    real_get = journal.get

    def act(has_acted):
        action()
        dispatcher.wake()
        shared_loop.call_later(0, has_acted.set)

    def get(id):
        if threading.current_thread() is not threading.main_thread():
            has_acted = threading.Event()
            shared_loop.call_from_any_thread(lambda: act(has_acted))
            assert has_acted.wait(PATIENCE)
        return real_get(id)

    journal.get = get


def result_in_worker(branch, cancellable=False):
    @durable(cancellable=cancellable)
    async def handler(event, ctx):
        return (await dp.map(ctx, branch, [0], workers=ONE)).results()[0]

    return LocalRunner(handler).run().result


def test_a_branch_may_suspend_as_soon_as_its_operation_parks():
    async def branch(ctx, _):
        during_each_read(lambda: None)
        await ctx.wait(60)
        return "woken"

    assert result_in_worker(branch) == "woken"


def test_an_answer_that_comes_as_an_operation_parks_wakes_it():
    async def branch(ctx, _):
        during_each_read(lambda: None)
        has_looked_again = asyncio.Event()
        watches = []

        def watch(awaits, wake):
            watches.append(awaits)
            if len(watches) == 1:
                wake()
            else:
                has_looked_again.set()

        async def wait_for_second_look():
            with suppress(TimeoutError):
                await asyncio.wait_for(has_looked_again.wait(), PATIENCE)
            return has_looked_again.is_set()

        routing.current_dispatcher.get().journal.shared.watch = watch
        was_woken, _ = await asyncio.gather(ctx.step(wait_for_second_look), ctx.wait(60))
        return was_woken

    assert result_in_worker(branch) is True


@pytest.mark.parametrize("last_read", range(1, 11))
def test_a_branch_may_be_halted_during_any_read(last_read, tally):
    async def branch(ctx, _):
        dispatcher = routing.current_dispatcher.get()
        reads = itertools.count(1)

        def run_out_of_time():
            if next(reads) == last_read and not tally.marks:
                tally()
                dispatcher.markers.must_store = True  # The operation will have to wait its turn.
                dispatcher.halt(Suspend({}, out_of_time=1))

        during_each_read(run_out_of_time)
        await ctx.wait(60)
        await ctx.inbox("orders")
        return await ctx.step(lambda: "done")

    assert result_in_worker(branch, cancellable=True) == "done"
    assert tally["ran"] == 1
