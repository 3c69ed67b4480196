"""Tasks: how each numbers its own operations, what it has been handed, and what it awaits."""

import asyncio
import gc
import inspect
from collections import Counter
from collections.abc import Container, Coroutine, Generator, Iterator, Mapping
from functools import cached_property
from hashlib import blake2b
from types import FrameType
from typing import Any, Protocol

from durable_core import UsageError
from durable_core.extend.operations import Kinds, Scope, Trail
from durable_parallel._asyncio.fibers import FiberGate

_UNORDERED = ("as_completed", "_AsCompletedIterator")
_WAITS_FOR_TASKS = ("asyncio.locks", "asyncio.queues", "asyncio.taskgroups")
_GENERATORS_STEPS = ("async_generator_asend", "async_generator_athrow", "anext_awaitable")
_ANYIO = "anyio._backends._asyncio"
_ANYIO_IO = ("receive", "send")  # its sockets, and so httpx's, wait on an asyncio.Event


def short_key(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest()


class Owner(Protocol):
    """The run of an async function to which a task belongs."""

    scope: Scope
    journal: FiberGate
    first_count: int

    def start_task(self, coroutine: Any, creator: "Task", **options: Any) -> "Task": ...
    def release(self, task: "Task") -> None: ...


class Numbering:
    """Numbers one task's operations. A task that it starts gets a virtual context inside it."""

    def __init__(
        self, owner: Owner, creator: "Numbering | None" = None, name: str = "", number: int = 0
    ) -> None:
        self.owner = owner
        self.creator = creator
        self.calls = self.errors_seen = 0
        self.was_cancelled = False
        above = creator.key if creator else (owner.scope.identity.id, owner.first_count)
        self.key: str = short_key(above, name, number)
        self.is_ordered: bool = creator is None or (
            creator.is_ordered and not _is_in_as_completed()
        )
        self._name = name
        self._number = number
        self._started: Counter[object] = Counter()

    def branch_off(self, coroutine: Coroutine[Any, Any, Any]) -> "Numbering":
        """Tasks are counted by name, so one that is only started when cold shifts no other."""
        name = getattr(coroutine, "__qualname__", type(coroutine).__qualname__)
        self._started[name] += 1
        return Numbering(self.owner, self, name, self._started[name])

    def next_timer_key(self, delay: float) -> str:
        self._started[kind := (self.calls, float(delay))] += 1
        return short_key(self.key, kind, self._started[kind])

    @cached_property
    def scope(self) -> Scope:
        owner = self.owner
        routine = owner.scope.routine.fork(owner.journal, owner.scope.routine.trail)
        if self.creator is None:
            return owner.scope.fork(routine, owner.scope.identity, owner.first_count)
        if not self.is_ordered:
            raise UsageError(
                f"asyncio.as_completed started {self._name}, and starts its coroutines in an order "
                "that differs between invocations. Start them with create_task, and pass the tasks."
            )
        above = self.creator.scope.identity
        label = f"{self._name.rpartition('.')[2]}#{self._number}"
        # with_retry runs several bodies in one scope, and each finds another count there.
        position = f"task-{owner.first_count}-{self._name}-{self._number}"
        identity = above.child(Kinds.VIRTUAL, position, label=label)._replace(depth=above.depth)
        return owner.scope.fork(routine, identity, 0)


class Tracked(asyncio.Future[Any]):
    """A task or an operation. Whoever awaits it is handed all that it has seen."""

    hash: int
    trail: Trail
    base: Mapping[str, int]
    """What it had seen as it began."""
    awaited_by: "list[Task]"
    is_cancelling: bool
    is_undoing: bool
    is_awaited: bool
    runs_apart: bool
    """Whether it is a task, or is gathered like one. Its error may then reach nobody."""
    follows_retry: bool
    """Whether it is, or has awaited, an operation that a retry has opened again."""

    def __hash__(self) -> int:
        """So that a set of them, as `asyncio.wait` and a `TaskGroup` keep, has one order."""
        return self.hash

    def __await__(self) -> Generator[Any, None, Any]:
        self.note_caller()
        return super().__await__()

    def add_done_callback(self, fn: Any, /, **options: Any) -> None:
        """That is how `gather`, `wait` and a `TaskGroup` await it."""
        self.runs_apart |= not isinstance(getattr(fn, "__self__", None), Task)
        self.note_caller()
        super().add_done_callback(fn, **options)

    def result(self) -> Any:
        self.note_caller()
        return super().result()

    def exception(self) -> BaseException | None:
        self.note_caller()
        return super().exception()

    def note_caller(self) -> None:
        self.is_awaited = True
        if type(caller := asyncio.current_task(self.get_loop())) is Task:
            if self.done():
                self.hand_to(caller)
            else:
                self.awaited_by.append(caller)

    def hand_to(self, task: "Task") -> None:
        task.trail.absorb(self.trail.seen, self.base)
        task.follows_retry |= self.follows_retry

    def hand_to_all(self) -> None:
        if len(self.awaited_by) == 1 and not self.awaited_by[0].done():  # as nearly always
            self.hand_to(self.awaited_by[0])
            return
        waiting, told = list(self.awaited_by), {id(self)}
        while waiting:
            if id(task := waiting.pop()) not in told:
                told.add(id(task))
                self.hand_to(task)
                if task.done():  # it only started this one, in a group that another awaits
                    waiting += task.awaited_by


class Task(Tracked, asyncio.Task[Any]):
    """A task that may start operations."""

    is_undoing, runs_apart, follows_retry = False, True, False
    operation: Tracked | None = None
    """The one that it does nothing but await, if `create_task` was given that."""

    def __init__(
        self, coroutine: Any, numbering: Numbering, key: str, trail: Trail, **options: Any
    ) -> None:
        self.hash, self.numbering, self.awaited_by = int(key, 16), numbering, []
        self.trail, self.base = trail, trail.seen
        super().__init__(coroutine, **options)
        asyncio.Task.add_done_callback(self, self._end, context=options["context"])

    @property
    def is_cancelling(self) -> bool:  # type: ignore[override]
        return self.cancelling() > 0

    def _end(self, _: object) -> None:
        self.hand_to_all()
        self.numbering.owner.release(self)


def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """The loop's task factory. A task that a step starts is a plain one."""
    options.pop("eager_start", None)  # it would run before it has been adopted
    if isinstance(creator := asyncio.current_task(loop), Task):
        return creator.numbering.owner.start_task(coroutine, creator, **options)
    return asyncio.Task(coroutine, loop=loop, **options)


def _is_in_as_completed() -> bool:
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith((__package__, "asyncio.")):
        if frame.f_code.co_qualname.startswith(_UNORDERED):
            return True
        if frame.f_code.co_name == "_pump":  # the dispatcher, which runs the tasks
            break
        frame = frame.f_back
    return False


def awaits_io(task: Task, tasks: Container[asyncio.Future[Any]]) -> bool:
    """Whether it awaits something that no operation, timer or one of `tasks` will bring about.

    asyncio has no public way to ask. If these private names change, tasks seem to await I/O, and
    an invocation merely suspends later.
    """
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or _is_ours(awaited, tasks):
        return False
    frames = list(_frames_of(task.get_coro()))
    if not frames or any(_is_anyios_io(each) for each in frames[:-1]):
        return True
    frame = frames[-1]
    match frame.f_globals.get("__name__"), frame.f_code.co_name:
        case "asyncio.tasks", "_wait":
            return not all(_is_ours(each, tasks) for each in frame.f_locals["fs"])
        case "asyncio.tasks", "wait_for" | "_cancel_and_wait":
            return not _is_ours(frame.f_locals["fut"], tasks)
        case "asyncio.tasks", "sleep":
            return False
        case module, "__aexit__" | "acquire" | "start" if module == _ANYIO:
            return False
        case module, _:
            return module not in _WAITS_FOR_TASKS


def _frames_of(awaiting: Any) -> Iterator[FrameType]:
    """From the outermost coroutine inwards, also through `async for` and `async with`."""
    while awaiting is not None:
        if frame := getattr(awaiting, "cr_frame", None):
            yield frame
            awaiting = awaiting.cr_await
        elif frame := getattr(awaiting, "ag_frame", None):
            yield frame
            awaiting = awaiting.ag_await
        elif type(awaiting).__name__ in _GENERATORS_STEPS:  # it has no attribute for what it wraps
            awaiting = next(iter(gc.get_referents(awaiting)), None)
        else:
            return


def _is_anyios_io(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _ANYIO and frame.f_code.co_name in _ANYIO_IO


def _is_ours(future: Any, tasks: Container[asyncio.Future[Any]]) -> bool:
    if (
        future.done()
        or future in tasks
        or (isinstance(future, Tracked) and not isinstance(future, Task))
    ):
        return True
    if gathered := getattr(future, "_children", ()):
        return all(_is_ours(each, tasks) for each in gathered)
    callbacks = getattr(future, "_callbacks", None) or ()
    return any(getattr(each, "__qualname__", "").startswith("shield.") for each, _ in callbacks)
