"""Runs async code for sequential code. Importing this imports asyncio, so do it late.

Each thread keeps one event loop, so that a client made in one step works in the next.
"""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any

from durable_core._basics.clock import real_monotonic

_SECONDS_BETWEEN_WAKES = 1.0


class _LastingLoop:
    """An event loop that one thread keeps from step to step."""

    def __init__(self) -> None:
        self.process = os.getpid()
        # With a factory, the runner leaves the thread's current event loop as it is.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._runner.get_loop()
        if isinstance(self._loop, asyncio.BaseEventLoop):
            # Under freezegun the loop's own clock stands still, so no sleep or timeout would end.
            vars(self._loop)["time"] = real_monotonic

    @cached_property
    def helper(self) -> ThreadPoolExecutor:
        """The thread that runs async code when the caller's own thread already has a loop."""
        executor = ThreadPoolExecutor(1, "durable-loop")
        # Ctrl-C during the thread's start would make the executor lose count of it.
        executor.submit(lambda: None).result()
        return executor

    def run(self, awaitable: Awaitable[Any], timeout: float | None, keeps_tasks: bool) -> Any:
        try:
            return self._runner.run(within(timeout, awaitable), context=contextvars.copy_context())
        except BaseException:
            keeps_tasks = False
            raise
        finally:
            if not keeps_tasks:
                self._cancel_remaining_tasks()

    def _cancel_remaining_tasks(self) -> None:
        tasks = asyncio.all_tasks(self._loop)
        for task in tasks:
            task.cancel()
        if tasks:
            self._loop.run_until_complete(asyncio.wait(tasks))

    def __del__(self) -> None:
        # A forked child shares the selector, and closing would take the parent's sockets off it.
        if self.process == os.getpid() and not self._loop.is_running():
            self._loop.close()


_threads = threading.local()
# A forked child keeps its parent's loops here, since a loop that is collected closes itself.
_inherited: list[_LastingLoop] = []


def run_to_end(
    awaitable: Awaitable[Any], timeout: float | None = None, keeps_tasks: bool = False
) -> Any:
    """Await on this thread's loop, and cancel the awaitable after `timeout` seconds.

    The tasks that it leaves behind are cancelled too, unless it `keeps_tasks`.
    """
    loop: _LastingLoop | None = getattr(_threads, "loop", None)
    if loop and loop.process != os.getpid():
        _inherited.append(loop)
        loop = None
    if loop is None:
        loop = _LastingLoop()
        _threads.loop = loop
    if not _has_running_loop():
        return loop.run(awaitable, timeout, keeps_tasks)
    # A notebook or an async test already has a loop on this thread, and loops do not nest.
    variables = contextvars.copy_context()
    interruption: Future[None] = Future()
    awaitable = _until_interrupted(awaitable, interruption)
    helper = loop.helper
    try:
        outcome = helper.submit(variables.run, run_to_end, awaitable, timeout, keeps_tasks)
        _wait_until_done(outcome)
    except KeyboardInterrupt:
        # This is what Ctrl-C does to a loop on the main thread.
        interruption.set_result(None)
        # It may have come before `submit` returned, so we wait for the helper itself to be free.
        _wait_until_done(helper.submit(lambda: None))
        raise
    return outcome.result()


async def _until_interrupted(awaitable: Awaitable[Any], interruption: Future[None]) -> Any:
    task = asyncio.current_task()
    assert task is not None
    interruption.add_done_callback(lambda _: task.get_loop().call_soon_threadsafe(task.cancel))
    return await awaitable


def _wait_until_done(outcome: Future[Any]) -> None:
    # Once Polars has set its own handler, Ctrl-C does not end a wait that has no timeout.
    while not wait([outcome], _SECONDS_BETWEEN_WAKES).done:
        continue


async def within(timeout: float | None, awaitable: Awaitable[Any]) -> Any:
    """Await something, and cancel it with `TimeoutError` after `timeout` seconds."""
    async with asyncio.timeout(timeout):
        return await awaitable


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
