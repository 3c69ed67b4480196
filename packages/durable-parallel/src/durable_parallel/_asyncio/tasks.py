"""Each task numbers its own operations, so that timing cannot change an id."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Coroutine, Generator
from functools import cached_property
from types import FrameType
from typing import Any, Protocol

from durable_core import UsageError
from durable_core.extend.operations import Kinds, Scope, Trail
from durable_parallel._asyncio.fibers import FiberGate

_UNORDERED = ("as_completed", "_AsCompletedIterator")


class StartsNothing:
    """A coroutine whose task needs no numbering of its own."""


class Owner(Protocol):
    """The run of an async function to which a task belongs."""

    scope: Scope
    journal: FiberGate
    first_count: int

    def adopt(self, task: "Task") -> None: ...
    def release(self, task: "Task") -> None: ...


class Numbering:
    """Numbers one task's operations. A task that it starts gets a virtual context inside it."""

    def __init__(
        self, owner: Owner, creator: "Numbering | None" = None, name: str = "", number: int = 0
    ) -> None:
        self.owner = owner
        self.errors_seen = 0
        self.was_cancelled = False
        self.creator = creator
        self._name = name
        self._number = number
        self.is_ordered: bool = creator is None or (
            creator.is_ordered and not _is_in_as_completed()
        )
        self._started: Counter[str] = Counter()

    def branch_off(self, coroutine: Coroutine[Any, Any, Any]) -> "Numbering":
        """Tasks are counted by name, so one that is only started when cold shifts no other."""
        if isinstance(coroutine, StartsNothing):
            return self
        name = getattr(coroutine, "__qualname__", type(coroutine).__qualname__)
        self._started[name] += 1
        return Numbering(self.owner, self, name, self._started[name])

    def descends_from(self, other: "Numbering") -> bool:
        return self is other or (self.creator is not None and self.creator.descends_from(other))

    @cached_property
    def scope(self) -> Scope:
        owner = self.owner
        routine = owner.scope.routine.fork(owner.journal, owner.scope.routine.trail)
        if self.creator is None:
            return owner.scope.fork(routine, owner.scope.identity, owner.first_count)
        if not self.is_ordered:
            raise UsageError(
                f"asyncio.as_completed started {self._name}, and starts its coroutines in an order "
                "that differs between invocations. Start them with create_task, or use gather."
            )
        above = self.creator.scope.identity
        label = f"{self._name.rpartition('.')[2]}#{self._number}"
        # with_retry runs several bodies in one scope, and each finds another count there.
        position = f"task-{owner.first_count}-{self._name}-{self._number}"
        identity = above.child(Kinds.VIRTUAL, position, label=label)._replace(depth=above.depth)
        return owner.scope.fork(routine, identity, 0)


class Task(asyncio.Task[Any]):
    """A task that may start operations. Whoever awaits it is handed all that it has seen."""

    def __init__(self, coroutine: Any, numbering: Numbering, trail: Trail, **options: Any) -> None:
        super().__init__(coroutine, **options)
        self.numbering = numbering
        self.trail = trail
        self.awaited_by: list[Task] = []
        self._base = trail.seen
        super().add_done_callback(self._end)

    def __await__(self) -> Generator[Any, None, Any]:
        self._note_caller()
        return super().__await__()

    def add_done_callback(self, *arguments: Any, **options: Any) -> None:
        """That is how `gather`, `wait` and a `TaskGroup` await it."""
        self._note_caller()
        super().add_done_callback(*arguments, **options)

    def result(self) -> Any:
        self._note_caller()
        return super().result()

    def exception(self) -> BaseException | None:
        self._note_caller()
        return super().exception()

    def _note_caller(self) -> None:
        if isinstance(caller := asyncio.current_task(self.get_loop()), Task):
            if self.done():
                caller.trail.absorb(self.trail.seen, self._base)
            else:
                self.awaited_by.append(caller)

    def _end(self, _: object) -> None:
        waiting, told = list(self.awaited_by), {self}
        while waiting:
            if (task := waiting.pop()) not in told:
                told.add(task)
                task.trail.absorb(self.trail.seen, self._base)
                if task.done():  # it only started us, in a group that another awaits
                    waiting += task.awaited_by
        self.numbering.owner.release(self)


def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """The loop's task factory. A task that a step starts is a plain one."""
    options.pop("eager_start", None)  # it would run before it has been adopted
    creator = asyncio.current_task(loop)
    if not isinstance(creator, Task):
        return asyncio.Task(coroutine, loop=loop, **options)
    numbering = creator.numbering.branch_off(coroutine)
    task = Task(coroutine, numbering, creator.trail.fork(), loop=loop, **options)
    numbering.owner.adopt(task)
    return task


def _is_in_as_completed() -> bool:
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_globals is globals():  # up to the caller of the task factory
        frame = frame.f_back
    while frame and str(frame.f_globals.get("__name__")).startswith("asyncio."):
        if frame.f_code.co_qualname.startswith(_UNORDERED):
            return True
        if frame.f_code.co_name == "_run":  # the loop itself
            break
        frame = frame.f_back
    return False
