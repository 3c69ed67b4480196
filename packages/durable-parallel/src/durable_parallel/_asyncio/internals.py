"""Everything that we know of asyncio and anyio beyond their documentation.

No other module may name a private attribute, function or module of these libraries. Attributes
are read directly, so one that disappears raises an error. A name that is only compared with a
frame's cannot raise, so test_async_internals.py checks each against the running library.
"""

# ruff: noqa: SLF001

import asyncio
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from functools import partial
from types import AsyncGeneratorType, FrameType, FunctionType
from typing import Any

# asyncio.sleep sets a timer with this callback. No timeout does.
_SLEEP_CALLBACK = asyncio.futures._set_result_unless_cancelled  # type: ignore[attr-defined]

# asyncio.gather returns a future of this class.
_GATHERING_FUTURE = asyncio.tasks._GatheringFuture  # type: ignore[attr-defined]

# Each of these starts the tasks of asyncio.as_completed, in some version of Python.
_AS_COMPLETED_NAMES = ("as_completed", "_AsCompletedIterator")

# A coroutine in one of these modules waits only for other tasks.
_SYNCHRONIZATION_MODULES = ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups")

# These objects drive an async generator for one step, as `async for` and `async with` do.
_GENERATOR_STEP_TYPES = ("async_generator_asend", "async_generator_athrow", "anext_awaitable")

# These modules set timers on behalf of their callers.
_TIMER_PLUMBING = (f"{__package__}.", "asyncio.", "anyio.", "contextlib")

# These public methods of asyncio's and anyio's locks, limits and queues wake the next in line.
_TURN_METHODS = ("acquire", "release", "release_on_behalf_of", "get_nowait", "receive_nowait")

_ANYIO_BACKEND = "anyio._backends._asyncio"
_ANYIO_SOCKET_METHODS = ("receive", "send")
_ANYIO_SYNCHRONIZATION_METHODS = ("__aexit__", "acquire", "start")


def make_handle(
    callback: Callable[..., object],
    arguments: tuple[object, ...],
    loop: asyncio.AbstractEventLoop,
    context: Context,
) -> asyncio.Handle:
    """Return what `loop.call_soon` would, without scheduling anything."""
    return asyncio.Handle(callback, arguments, loop, context)


def owner_of_callback(callback: object) -> object:
    """Return the object whose method `callback` is, or None if it is no method.

    A task schedules its steps, and waits for futures, through callbacks that name it in this way.
    """
    return getattr(callback, "__self__", None)  # Any callable may come here, so a default is right.


def is_handing_over_a_turn() -> bool:
    """Return whether the caller runs because a lock, a semaphore or room in a queue came free."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(("asyncio.", "anyio.")):
            if frame.f_code.co_name in _TURN_METHODS:
                return True
        elif not module.startswith("durable_parallel."):
            break
        frame = frame.f_back
    return False


def is_sleep_callback(callback: object) -> bool:
    """Return whether a timer with this callback was set by `asyncio.sleep`."""
    return callback is _SLEEP_CALLBACK


def awaited_future(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """Return the future on which `task` is blocked, or None if it is ready to run."""
    future: asyncio.Future[Any] | None = task._fut_waiter  # type: ignore[attr-defined]
    return future


def exception_of(future: asyncio.Future[Any]) -> BaseException | None:
    """Return the error with which `future` has ended, if any, without counting it as retrieved."""
    error: BaseException | None = future._exception
    return error


def parent_of_group(callback: object) -> object:
    """Return the task that has entered a task group, if `callback` is that group's. Else None."""
    owner = owner_of_callback(callback)
    if isinstance(owner, asyncio.TaskGroup):
        return owner._parent_task  # type: ignore[attr-defined]
    if isinstance(callback, FunctionType) and callback.__module__ == "anyio._backends._asyncio":
        # anyio's callback is a closure inside a method of its group.
        cells = dict(zip(callback.__code__.co_freevars, callback.__closure__ or (), strict=True))
        if "self" in cells:
            cancel_scope = getattr(cells["self"].cell_contents, "cancel_scope", None)
            return getattr(cancel_scope, "_host_task", None)
    return None


def gathered_futures(future: asyncio.Future[Any]) -> list[asyncio.Future[Any]]:
    """Return what was passed to the `gather` that made `future`. Any other future has none."""
    if type(future) is not _GATHERING_FUTURE:
        return []
    children: list[asyncio.Future[Any]] = future._children  # type: ignore[attr-defined]
    return children


def is_shield(future: object) -> bool:
    """Return whether `asyncio.shield` made this pending future."""
    if not isinstance(future, asyncio.Future):  # A task may also await a look-alike.
        return False
    for callback, _context in future._callbacks or ():
        if isinstance(callback, FunctionType) and callback.__qualname__.startswith("shield."):
            return True
    return False


def done_callbacks(future: Any) -> list[object]:
    """Return what `future` will call when it is done."""
    return [callback for callback, _context in future._callbacks or ()]


def is_watched_by_other_code(future: object) -> bool:
    """Return whether `future` has a callback that is not just there to wake a task.

    `run_in_executor` and bridges to native code add one, to pass a cancellation on.
    """
    if not isinstance(future, asyncio.Future):  # Nothing can be seen of a look-alike.
        return True
    for callback in done_callbacks(future):
        if isinstance(owner_of_callback(callback), asyncio.Task):
            continue
        if isinstance(callback, partial):
            callback = callback.func
        if getattr(callback, "__module__", None) != "asyncio.tasks":
            return True
    return False


def callbacks_held_by(loop: Any) -> list[object]:
    """Return the handles that the real loop may run: at once, or for a timer, signal or socket."""
    handles: list[object] = [*loop._ready.copy(), *loop._scheduled, *loop._signal_handlers.values()]
    for key in loop._selector.get_map().values():
        handles.extend(key.data)
    return handles


def has_open_sockets(loop: Any) -> bool:
    """Return whether the loop watches a socket or a pipe, besides the one that wakes it up."""
    return len(loop._selector.get_map()) > 1


def is_selector_loop(loop: asyncio.AbstractEventLoop) -> bool:
    """Return whether `loop` is of the kind that the two functions above can look into."""
    return sys.platform != "win32" and isinstance(loop, asyncio.SelectorEventLoop)


def name_of_timer_setter() -> str:
    """Return the name of the function that is setting a timer through asyncio or anyio."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith(_TIMER_PLUMBING):
        if frame.f_code.co_name == "run_round":  # The task's own coroutine is asyncio's.
            return ""
        frame = frame.f_back
    if frame is None:
        return ""
    return frame.f_code.co_qualname


def coroutine_frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """Yield the frames of a blocked task, from its own coroutine to the innermost one."""
    awaitable: Any = task.get_coro()
    while awaitable is not None:
        if type(awaitable).__name__ in _GENERATOR_STEP_TYPES:
            # No attribute leads to the generator, but it is the first object that this refers to.
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        elif isinstance(awaitable, AsyncGeneratorType) and awaitable.ag_frame is not None:
            yield awaitable.ag_frame
            awaitable = awaitable.ag_await
        elif getattr(awaitable, "cr_frame", None) is not None:  # Compiled coroutines have it too.
            yield awaitable.cr_frame
            awaitable = awaitable.cr_await
        else:
            return


def futures_awaited_in(frame: FrameType) -> Iterable[asyncio.Future[Any]] | None:
    """Return the futures for which a task waits, given the innermost frame in which it is blocked.

    `asyncio.wait` and the like block on a future of their own, which stands for those returned.
    A sleep, lock, queue or task group waits for a timer or for other tasks, and gives no futures.
    None means that the frame is not one that we know.
    """
    module = _module_of(frame)
    function = frame.f_code.co_name
    if module == "asyncio.tasks":
        if function == "_wait":
            return list(frame.f_locals["fs"])
        if function in ("wait_for", "_cancel_and_wait"):
            return [frame.f_locals["fut"]]
        if function == "sleep":
            return []
    if module in _SYNCHRONIZATION_MODULES:
        return []
    if module == _ANYIO_BACKEND and function in _ANYIO_SYNCHRONIZATION_METHODS:
        return []
    return None


def is_sleep_frame(frame: FrameType) -> bool:
    """Return whether `frame` is that of `asyncio.sleep`."""
    return _module_of(frame) == "asyncio.tasks" and frame.f_code.co_name == "sleep"


def is_anyio_socket_call(frame: FrameType) -> bool:
    """Return whether `frame` reads or writes one of anyio's sockets, which httpx also uses.

    These wait on an `asyncio.Event`, so the innermost frame alone would not show any I/O.
    """
    return _module_of(frame) == _ANYIO_BACKEND and frame.f_code.co_name in _ANYIO_SOCKET_METHODS


def is_called_by_as_completed() -> bool:
    """Return whether `asyncio.as_completed` made this call, with no user's code in between."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _module_of(frame).startswith((__package__, "asyncio.")):
        if frame.f_code.co_qualname.startswith(_AS_COMPLETED_NAMES):
            return True
        frame = frame.f_back
    return False


def is_instance_check_by_anyio() -> bool:
    """Return whether anyio's `isinstance` check is reading the `__class__` property that asks."""
    if "anyio" not in sys.modules:  # Looking at a frame is slow, and every operation comes here.
        return False
    # The frames are: this function, the property, ABCMeta.__instancecheck__, and who is checking.
    try:
        checker = sys._getframe(3)
    except ValueError:  # The stack is not that deep.
        return False
    return _module_of(checker).startswith("anyio.")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
