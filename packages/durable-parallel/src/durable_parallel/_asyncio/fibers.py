"""Lets blocking code run on the event loop's thread without blocking it.

A fiber is a greenlet: a call stack that can be paused. Core's operations are blocking functions,
and each runs in a fiber, which pauses wherever a thread would block:

    the loop                        a fiber
    resume() ---------------------> Context.step(fn)
                                      journal.commit(...) hands its updates to another thread
    runs other tasks <--------------- pause()
    the reply arrives: resume() ----> commit returns, and then step returns
    on_end(ending) <----------------'

The rules:

- Fibers run only on the loop's thread, and so only one at a time.
- A fiber arranges for exactly one call of `resume` before it pauses.
- Anything that may really block goes through `wait_on_thread`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from durable_core.extend.loops import run_to_end, within
from durable_core.extend.operations import Record, Update
from durable_parallel._asyncio.endings import Ending
from durable_parallel._asyncio.shared_loop import SharedLoop, current_shared_loop
from durable_parallel._journal.gate import Abandoned, Gate

T = TypeVar("T")


class Fiber(greenlet):
    """Runs blocking code on the loop's thread, and pauses it whenever it has to wait.

    A subclass supplies `work` and `on_end`. As closures, they would add several objects to each of
    thousands of fibers, for the garbage collector to walk.
    """

    __slots__ = ("_interruptible", "is_cancelled", "shared_loop")

    def __init__(self, shared_loop: SharedLoop, variables: Context) -> None:
        """Prepare to `work` with these context `variables`. The first `resume` starts it."""
        super().__init__()
        self.gr_context = variables
        self.shared_loop = shared_loop
        self.is_cancelled = False
        self._interruptible: asyncio.Future[Any] | None = None
        """What the fiber is waiting for, if `cancel` may interrupt that."""

    def __bool__(self) -> bool:
        # A greenlet is false before it starts and after it ends, which `if fiber:` never means.
        return True

    def work(self) -> object:
        """Run the blocking code."""
        raise NotImplementedError

    def on_end(self, ending: Ending) -> None:
        """Take what `work` returned or raised. This is called outside the fiber."""
        raise NotImplementedError

    def run(self) -> Ending:
        try:
            return Ending(self.work())
        except BaseException as error:
            return Ending(error=error)

    # These are called from outside the fiber.

    def resume(self, _done: object = None) -> None:
        """Run the fiber until it pauses or ends. This also serves as a future's done callback."""
        self.parent = getcurrent()
        ending = self.switch()
        if self.dead:
            self.on_end(ending)

    def resume_from_any_thread(self) -> None:
        self.shared_loop.call_from_any_thread(self.resume)

    def cancel(self) -> None:
        """Cancel the coroutine that the fiber waits for, if any. A thread cannot be stopped."""
        self.is_cancelled = True
        if self._interruptible is not None:
            self._interruptible.cancel()

    # These are called inside the fiber.

    def pause(self) -> None:
        """Give the thread back, until something calls `resume`."""
        assert self.parent is not None
        self.parent.switch()

    def wait(self, future: asyncio.Future[T], is_interruptible: bool = False) -> T:
        """Pause until `future` is done, and return its result."""
        if not future.done():
            future.add_done_callback(self.resume, context=self.shared_loop.empty_context)
            self._pause_for(future, is_interruptible)
        return future.result()

    def wait_on_task(self, awaitable: Awaitable[object], is_interruptible: bool = False) -> Ending:
        """Pause while a helper task awaits `awaitable`, and return how that ended."""
        task = self.shared_loop.start_helper_task(awaitable, self.resume)
        self._pause_for(task, is_interruptible)
        if task.cancelled():
            return Ending(error=asyncio.CancelledError())
        return task.result()

    def note_work(self) -> None:
        """Note that a step's function is about to run. Only an operation's fiber cares."""

    def note_resumed_from(self, moment: float) -> None:
        """Note when the answer arrived from which a batch goes on. Only an operation cares."""

    def wait_on_thread(self, fn: Callable[[], T], runs_long: bool = False) -> T:
        """Pause while another thread calls `fn`, and return its result."""
        ending = self.wait(self.shared_loop.run_on_thread(fn, runs_long))
        result: T = ending.unwrap()
        return result

    def _pause_for(self, future: asyncio.Future[Any], is_interruptible: bool) -> None:
        if is_interruptible:
            self._interruptible = future
        self.pause()
        self._interruptible = None


class FunctionFiber(Fiber):
    """A fiber that calls `fn`, and then tells `on_end` how that ended."""

    __slots__ = ("_fn", "_on_end")

    def __init__(
        self,
        shared_loop: SharedLoop,
        fn: Callable[[], object],
        on_end: Callable[[Ending], None],
        variables: Context,
    ) -> None:
        super().__init__(shared_loop, variables)
        self._fn = fn
        self._on_end = on_end

    def work(self) -> object:
        return self._fn()

    def on_end(self, ending: Ending) -> None:
        self._on_end(ending)


def current_fiber() -> Fiber | None:
    """Return the fiber in which the caller runs, or None if it runs in none."""
    running = getcurrent()
    if isinstance(running, Fiber):
        return running
    return None


class FiberGate(Gate):
    """A gate to the journal at which a fiber pauses, where a thread would block."""

    def get(self, id: str) -> Record | None:
        if not self.shared.is_in_worker:  # Every operation comes here.
            return self.shared.get(id)
        return self._read(self.shared.get, id)

    def children(self, id: str) -> list[Record]:
        return self._read(self.shared.children, id)

    def count(self) -> int:
        return self._read(self.shared.count)

    def post(self, *updates: Update) -> None:
        if self.may_block_posts:
            fiber = current_fiber()
            if fiber is not None:
                # The gate is passed on that thread, so that shutting it never waits for this one.
                fiber.wait_on_thread(partial(super().post, *updates))
                return
        super().post(*updates)

    def commit(self, *updates: Update) -> None:
        fiber = current_fiber()
        if fiber is None or self.refusal:
            super().commit(*updates)
            return
        self.commit_then(updates, fiber.resume_from_any_thread)
        fiber.pause()
        failure = self.failure
        if failure:
            raise failure

    def _read(self, read: Callable[..., T], *arguments: str) -> T:
        """Read from the history. That blocks only in a worker process, which asks its parent."""
        if self.shared.is_in_worker:
            fiber = current_fiber()
            if fiber is not None:
                return fiber.wait_on_thread(partial(read, *arguments))
        return read(*arguments)


def wait_on_loop(awaitable: Awaitable[T], timeout: float | None = None) -> T:
    """Await `awaitable` from blocking code, in a fiber or on a thread, and return its result.

    It runs on the handler's loop. A worker process has none, and uses the thread's own loop.
    """
    result: T
    shared_loop = current_shared_loop.get()
    if shared_loop is None or shared_loop.is_closed:
        result = run_to_end(awaitable, timeout)
        return result

    if timeout is not None:
        awaitable = within(timeout, awaitable)
    fiber = current_fiber()
    if fiber is None:
        ending = _wait_from_thread(shared_loop, awaitable)
    else:
        ending = fiber.wait_on_task(awaitable, is_interruptible=True)
        if fiber.is_cancelled and isinstance(ending.error, asyncio.CancelledError):
            raise Abandoned  # The step itself has not failed, so it is neither stored nor retried.
    result = ending.unwrap()
    return result


def _wait_from_thread(shared_loop: SharedLoop, awaitable: Awaitable[object]) -> Ending:
    """Block this thread while the loop's thread awaits `awaitable`."""
    finished: SimpleQueue[asyncio.Task[Ending]] = SimpleQueue()
    variables = copy_context()
    start = partial(variables.run, shared_loop.start_helper_task, awaitable, finished.put)
    shared_loop.call_from_any_thread(start)
    task = finished.get()
    return task.result()
