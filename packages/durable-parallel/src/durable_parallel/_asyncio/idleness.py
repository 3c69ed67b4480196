"""Whether a task can only go on once one of our operations does.

asyncio has no public way to ask what a task awaits. If these private names change, every task
seems busy, and an invocation merely suspends a second later.
"""

import asyncio
from collections.abc import Container
from typing import Any


class Waiter(asyncio.Future[None]):
    """What a task awaits while it awaits an operation."""


def is_idle(task: asyncio.Task[Any], tasks: Container[asyncio.Future[Any]]) -> bool:
    """Whether it awaits nothing but operations and `tasks`."""
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return False
    if _is_ours(awaited, tasks):
        return True
    coroutine: Any = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    if (frame := getattr(coroutine, "cr_frame", None)) is None:
        return False
    match frame.f_globals.get("__name__"), frame.f_code.co_name:
        case "asyncio.taskgroups", _:
            return True
        case "asyncio.tasks", "_wait" if frame.f_locals.get("timeout") is None:
            return all(each.done() or _is_ours(each, tasks) for each in frame.f_locals["fs"])
    return False


def _is_ours(future: asyncio.Future[Any], tasks: Container[asyncio.Future[Any]]) -> bool:
    if isinstance(future, Waiter) or future in tasks:
        return True
    gathered = [each for each in getattr(future, "_children", ()) if not each.done()]
    return bool(gathered) and all(_is_ours(each, tasks) for each in gathered)
