"""Runs async items on an event loop that lasts as long as its process.

    a thread for each running item             the loop's thread
    observers begin
    hands the coroutine over  -------------->  runs all the coroutines, concurrently
    waits                     <--------------
    observers end, and the result is stored

So an async item is scheduled, retried and stored like any item on a thread, and a slow one holds up
no other. The loop's thread belongs to no item, so what it does counts for all that are running.

A coroutine may make a cached call without awaiting it, which blocks its loop. The async items of
such a call run on the loop of the next *level*.

Importing this imports asyncio, so do it late.
"""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from durable_core import StepTimeoutError
from durable_local._cache.dependencies import CallInfo
from durable_local._cache.running import cancellers, this_thread
from durable_parallel.extend.groups import SklearnConfig, follow_sklearn_config, read_sklearn_config

_CLEAN_UP_SECONDS = 1.0


@dataclass
class _ItemSettings:
    """What one item, with the tasks that it creates, would keep on a thread of its own."""

    sklearn_config: SklearnConfig


_item_settings: ContextVar[_ItemSettings | None] = ContextVar("item_settings", default=None)


class _ItemLoop(asyncio.SelectorEventLoop):
    """A loop that runs each callback, and so each step of a task, under its item's settings.

    scikit-learn keeps its configuration for each thread, and here many items share one thread.
    """

    def call_soon(  # type: ignore[override]
        self, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.Handle:
        return super().call_soon(_run_with_settings, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        return super().call_at(when, _run_with_settings, callback, *args, context=context)


def _run_with_settings(callback: Callable[..., object], *args: Any) -> None:
    settings = _item_settings.get()
    if settings is None:
        callback(*args)
        return
    follow_sklearn_config(settings.sklearn_config)
    try:
        callback(*args)
    finally:
        settings.sklearn_config = read_sklearn_config()


_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By their level."""
_inherited: list[asyncio.AbstractEventLoop] = []
_starting = threading.Lock()


def await_item(coroutine: Coroutine[Any, Any, Any], call: CallInfo) -> Any:
    """Return an item's result or raise its error. Cancel it if it outlasts the call's timeout."""
    loop = _loop_at(call.loop_level)
    outcome: Future[Any] = Future()
    # The call may be interrupted as soon as the item starts, so it must be able to cancel it first.
    cancellation: Future[None] = Future()
    cancellers[cancellation.cancel] = call.id
    token = _item_settings.set(_ItemSettings(call.sklearn_config))  # The task copies this context.
    try:
        task = asyncio.run_coroutine_threadsafe(_settle(coroutine, outcome), loop)
        cancellation.add_done_callback(lambda _: task.cancel())
        # A coroutine that blocks the loop would hold up a timer there, so this thread keeps time.
        if wait([outcome], call.timeout).done:
            return outcome.result()
        task.cancel()
        wait([outcome], _CLEAN_UP_SECONDS)
    finally:
        _item_settings.reset(token)
        del cancellers[cancellation.cancel]
    raise StepTimeoutError(
        f"The item ran past its timeout of {call.timeout:g} s. Look for what it is stuck on, or "
        "pass a longer timeout."
    )


async def _settle(coroutine: Coroutine[Any, Any, Any], outcome: Future[Any]) -> None:
    try:
        outcome.set_result(await coroutine)
    except asyncio.CancelledError as cancellation:
        # A CancelledError is no Exception, so it would end the whole call and not just this item.
        error = RuntimeError("The item was cancelled, or awaited a task that was cancelled.")
        error.__cause__ = cancellation
        outcome.set_exception(error)
    except BaseException as error:
        outcome.set_exception(error)


def _loop_at(level: int) -> asyncio.AbstractEventLoop:
    with _starting:
        if level not in _loops:
            loop = _loops[level] = _ItemLoop()
            name = "durable-cache-loop"
            threading.Thread(target=_serve, args=(loop, level), name=name, daemon=True).start()
        return _loops[level]


def _serve(loop: asyncio.AbstractEventLoop, level: int) -> None:
    this_thread.free_loop_level = level + 1
    while True:
        # If a task that an item has created raises one of these, asyncio stops the loop.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


def _forget_loops() -> None:
    global _starting
    # A loop that is collected closes itself, which would take the parent's sockets off it.
    _inherited.extend(_loops.values())
    _loops.clear()
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_forget_loops)
