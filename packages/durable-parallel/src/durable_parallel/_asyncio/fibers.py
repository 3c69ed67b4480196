"""Lets blocking code wait on an event loop: in a greenlet on the loop's thread, or from another."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from functools import partial
from inspect import iscoroutine
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from greenlet import getcurrent, greenlet

from durable_core.extend.loops import run_to_end, within
from durable_core.extend.operations import Record, Update, exit_at_once
from durable_parallel._journal.gate import Cancelled, Gate

T = TypeVar("T")

GRACE_SECONDS = 1.0  # how long cancelled code may take to clean up
_MOST_THREADS = 256  # Lambda allows 1,024, and batches need some


class Ending(NamedTuple):
    """How code ended. As data, since asyncio treats some exceptions as its own business."""

    value: Any = None
    error: BaseException | None = None

    @classmethod
    def of_call(cls, fn: Callable[[], Any]) -> "Ending":
        try:
            return cls(fn())
        except BaseException as error:
            return cls(error=error)

    @classmethod
    async def of(cls, awaitable: Awaitable[Any]) -> "Ending":
        try:
            return cls(await awaitable)
        except BaseException as error:
            return cls(error=error)

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Scheduler(Protocol):
    """A dispatcher, which takes the loop's place for the tasks of a handler or a branch."""

    home: "EventLoop"
    is_ending: bool

    def call_soon(self, callback: Any, arguments: tuple[Any, ...], context: Context) -> Any: ...
    def call_at(
        self, when: float, callback: Any, arguments: tuple[Any, ...], context: Any
    ) -> Any: ...
    def time(self) -> float: ...


scheduler: ContextVar[Scheduler | None] = ContextVar("scheduler", default=None)
"""That of the running code. A step has none."""


class EventLoop:
    """The running loop, with the threads and the tasks that we have started beside it."""

    def __init__(self) -> None:
        self.loop = loop = asyncio.get_running_loop()
        self.is_closed = False
        self._call_soon, self._call_at, self._time = loop.call_soon, loop.call_at, loop.time
        self._call_later, self._plain = loop.call_later, Context()
        self._tasks: set[asyncio.Task[Ending]] = set()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._posted: deque[Callable[[], object]] = deque()
        self._is_woken = False
        self._threads = self._unfinished_jobs = 0

    @contextmanager
    def taken_over(self, task_factory: Any) -> Iterator[None]:
        """Route callbacks, timers and the clock to the scheduler of the code that asks."""

        def find_clock() -> Scheduler | None:
            own = scheduler.get()
            return own if own and own.home is self and not own.is_ending else None

        def call_soon(callback: Any, *arguments: Any, context: Context | None = None) -> Any:
            own = scheduler.get() if context is None else context.get(scheduler)
            if own and own.home is self:
                variables = copy_context() if context is None else context
                return own.call_soon(callback, arguments, variables)
            return self._call_soon(callback, *arguments, context=context)

        def time() -> float:
            return own.time() if (own := find_clock()) else self._time()

        def call_at(when: float, callback: Any, *arguments: Any, context: Any = None) -> Any:
            if own := find_clock():
                return own.call_at(
                    when, callback, arguments, copy_context() if context is None else context
                )
            return self._call_at(when, callback, *arguments, context=context)

        def call_later(delay: float, callback: Any, *arguments: Any, context: Any = None) -> Any:
            if own := find_clock():
                return call_at(own.time() + delay, callback, *arguments, context=context)
            return self._call_later(delay, callback, *arguments, context=context)

        methods = {each.__name__: each for each in (call_soon, call_at, call_later, time)}
        factory = self.loop.get_task_factory()
        self.loop.set_task_factory(task_factory)
        vars(self.loop).update(methods)
        try:
            yield
        finally:
            self.loop.set_task_factory(factory)
            for name in methods:
                del vars(self.loop)[name]

    def later(self, seconds: float, fn: Callable[..., object], *arguments: Any) -> asyncio.Handle:
        """By the real clock, and past every scheduler."""
        if seconds <= 0:
            return self._call_soon(fn, *arguments, context=self._plain)
        # A loop's timer methods call each other, and must find no scheduler then.
        return Context().run(self._call_later, seconds, fn, *arguments, context=self._plain)

    def start_task(
        self, awaitable: Awaitable[Any], ended: Callable[[Any], object]
    ) -> asyncio.Task[Ending]:
        # Not create_task, which would count it among the tasks of the user's.
        task = asyncio.Task(Ending.of(awaitable), loop=self.loop)
        self._tasks.add(task)
        task.add_done_callback(partial(self._forget, awaitable, ended))
        return task

    def start_job(self, fn: Callable[[], Any], is_lasting: bool) -> asyncio.Future[Ending]:
        """Call `fn` on a thread. One that `is_lasting` gets its own, and so starves no other."""
        future: asyncio.Future[Ending] = self.loop.create_future()
        variables, process = copy_context(), os.getpid()

        def finish(ending: Ending) -> None:
            if not is_lasting:
                self._unfinished_jobs -= 1
            future.set_result(ending)

        def job() -> None:
            ending = variables.run(Ending.of_call, fn)
            if os.getpid() != process:  # the function has forked, and this is its child
                exit_at_once(ending.error)
            self.soon(partial(finish, ending))

        if is_lasting:
            _start_thread(job)
            return future
        if self._threads <= self._unfinished_jobs and self._threads < _MOST_THREADS:
            _start_thread(self._serve)
            self._threads += 1
        self._unfinished_jobs += 1
        self._jobs.put(job)
        return future

    def soon(self, fn: Callable[[], object]) -> None:
        """From any thread. One call's reply wakes the loop once, however many waited for it."""
        self._posted.append(fn)
        if not self._is_woken:
            self._is_woken = True
            with suppress(RuntimeError):  # the loop has gone with its thread
                self.loop.call_soon_threadsafe(self._run_posted, context=self._plain)

    async def close(self) -> None:
        self.is_closed = True
        for _ in range(self._threads):
            self._jobs.put(None)
        if tasks := list(self._tasks):  # those of branches that were cancelled
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=GRACE_SECONDS)

    def _forget(
        self, awaitable: Awaitable[Any], ended: Callable[[Any], object], task: asyncio.Task[Ending]
    ) -> None:
        self._tasks.discard(task)
        if task.cancelled() and iscoroutine(awaitable):  # it never began, and would warn of that
            awaitable.close()
        ended(task)

    def _run_posted(self) -> None:
        self._is_woken = False  # first, so that what is posted from now on is not missed
        while self._posted:
            self._posted.popleft()()

    def _serve(self) -> None:
        while job := self._jobs.get():
            job()


def _start_thread(fn: Callable[[], None]) -> None:
    # Not an executor, whose threads are joined at exit, so that Ctrl-C would wait for a step.
    threading.Thread(target=fn, name="durable-async", daemon=True).start()


event_loop: ContextVar[EventLoop | None] = ContextVar("event_loop", default=None)
"""Threads inherit it, so that a branch on a thread awaits on the handler's loop."""


class Fiber(greenlet):
    """Runs `fn` until it has to wait, and goes on with it when the loop says so."""

    def __init__(
        self,
        home: EventLoop,
        fn: Callable[[], Any],
        ended: Callable[[Ending], None],
        variables: Context,
    ) -> None:
        super().__init__(partial(Ending.of_call, fn))
        self.gr_context = variables
        self.home = home
        self.is_cancelled = False
        self._ended = ended
        self._interruptible: asyncio.Future[Any] | None = None

    def __bool__(self) -> bool:
        return True  # a greenlet that has not begun is false

    def resume(self, *_: object) -> None:
        self.parent = getcurrent()
        ending = self.switch()
        if self.dead:
            self._ended(ending)

    def pause(self) -> None:
        """Until something calls `resume`."""
        assert self.parent is not None
        self.parent.switch()

    def cancel(self) -> None:
        """Cancel the coroutine that it waits for, if any. A thread cannot be stopped."""
        self.is_cancelled = True
        if self._interruptible:
            self._interruptible.cancel()

    def wait(self, future: asyncio.Future[T], is_interruptible: bool = False) -> T:
        if not future.done():
            self._interruptible = future if is_interruptible else None
            future.add_done_callback(self.resume)
            self.pause()
            self._interruptible = None
        return future.result()

    def wait_on_task(self, awaitable: Awaitable[Any], is_interruptible: bool = False) -> Ending:
        task = self.home.start_task(awaitable, self.resume)
        self._interruptible = task if is_interruptible else None
        self.pause()
        self._interruptible = None
        return Ending(error=asyncio.CancelledError()) if task.cancelled() else task.result()

    def wait_on_thread(self, fn: Callable[[], T], is_lasting: bool = False) -> T:
        return self.wait(self.home.start_job(fn, is_lasting)).unwrap()  # type: ignore[no-any-return]


def current() -> Fiber | None:
    running = getcurrent()
    return running if isinstance(running, Fiber) else None


class FiberGate(Gate):
    """A gate at which a fiber yields, where a thread would block."""

    def get(self, id: str) -> Record | None:
        if self.is_in_worker and (fiber := current()):
            return fiber.wait_on_thread(partial(self.shared.get, id))
        return self.shared.get(id)

    def children(self, id: str) -> list[Record]:
        if self.is_in_worker and (fiber := current()):
            return fiber.wait_on_thread(partial(self.shared.children, id))
        return self.shared.children(id)

    def count(self) -> int:
        if self.is_in_worker and (fiber := current()):
            return fiber.wait_on_thread(self.shared.count)
        return self.shared.count()

    def post(self, *updates: Update) -> None:
        if self.may_block_posts and (fiber := current()):
            fiber.wait_on_thread(partial(super().post, *updates))  # the gate is passed over there
        else:
            super().post(*updates)

    def commit(self, *updates: Update) -> None:
        if (fiber := current()) is None or self.refusal:
            super().commit(*updates)
            return
        self.commit_then(updates, partial(fiber.home.soon, fiber.resume))
        fiber.pause()
        if failure := self.failure:
            raise failure


def wait_on_loop(awaitable: Awaitable[T], timeout: float | None = None) -> T:
    """Await on the handler's loop or, in a worker that has none running, on the thread's own."""
    home = event_loop.get()
    if home is None or home.is_closed:
        return run_to_end(awaitable, timeout)  # type: ignore[no-any-return]
    if timeout is not None:
        awaitable = within(timeout, awaitable)
    if fiber := current():
        ending = fiber.wait_on_task(awaitable, is_interruptible=True)
        if fiber.is_cancelled and isinstance(ending.error, asyncio.CancelledError):
            raise Cancelled  # no failure of the step's own, so it is neither stored nor retried
    else:
        tasks: SimpleQueue[asyncio.Future[Ending]] = SimpleQueue()
        variables = copy_context()
        home.soon(partial(variables.run, home.start_task, awaitable, tasks.put))
        ending = tasks.get().result()
    return ending.unwrap()  # type: ignore[no-any-return]
