"""Each task numbers its own operations, so that timing cannot change an id."""

import asyncio
import sys
from collections import Counter
from collections.abc import Coroutine
from functools import cached_property
from types import FrameType
from typing import Any, Protocol

from durable_core import UsageError
from durable_core.extend.operations import Kind, Scope
from durable_parallel._asyncio.journal import YieldingJournal

TASK = Kind("", "", "task")

_UNORDERED = ("as_completed", "_AsCompletedIterator")


class StartsNothing:
    """A coroutine whose task needs no line of its own."""


class Owner(Protocol):
    """The run of an async function to which a task belongs."""

    scope: Scope
    journal: YieldingJournal
    first_count: int

    def adopt(self, task: asyncio.Task[Any], line: "Line") -> None: ...


class Line:
    """The place of one task. A task that it starts gets a virtual context inside it."""

    def __init__(
        self, owner: Owner, creator: "Line | None" = None, name: str = "", number: int = 0
    ) -> None:
        self.owner = owner
        self.errors_seen = 0
        self.was_cancelled = False
        self._creator = creator
        self._name = name
        self._number = number
        self._is_ordered: bool = creator is None or (
            creator._is_ordered and not _is_in_as_completed()
        )
        self._started: Counter[str] = Counter()

    def branch_off(self, coroutine: Coroutine[Any, Any, Any]) -> "Line":
        """Tasks are counted by name, so one that is only started when cold shifts no other."""
        if isinstance(coroutine, StartsNothing):
            return self
        name = getattr(coroutine, "__qualname__", type(coroutine).__qualname__)
        self._started[name] += 1
        return Line(self.owner, self, name, self._started[name])

    def descends_from(self, other: "Line") -> bool:
        line: Line | None = self
        while line is not None and line is not other:
            line = line._creator
        return line is other

    @cached_property
    def scope(self) -> Scope:
        owner = self.owner
        strand = owner.scope.strand.fork(owner.journal)
        if self._creator is None:
            return owner.scope.fork(strand, owner.scope.identity, owner.first_count)
        if not self._is_ordered:
            raise UsageError(
                f"asyncio.as_completed started {self._name}, and starts its coroutines in an order "
                "that differs between invocations. Start them with create_task, or use gather."
            )
        above = self._creator.scope.identity
        label = f"{self._name.rpartition('.')[2]}#{self._number}"
        path = f"{above.path}/{label}" if above.path else label
        # with_retry runs several bodies in one scope, and each finds another count there.
        position = f"task-{owner.first_count}-{self._name}-{self._number}"
        identity = above.child(TASK, position, None, path)._replace(depth=above.depth)
        return owner.scope.fork(strand, identity, 0)


lines: dict[asyncio.Task[Any], Line] = {}
"""Of every unfinished task that may start operations, on any loop."""


def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    """The loop's task factory. A task that a step starts gets no line."""
    options.pop("eager_start", None)  # it would run before it has its line
    task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, **options)
    creator = asyncio.current_task(loop)
    if creator is not None and (line := lines.get(creator)):
        line.owner.adopt(task, line.branch_off(coroutine))
    return task


def _is_in_as_completed() -> bool:
    frame: FrameType | None = sys._getframe(4)  # the caller of the task factory
    while frame and str(frame.f_globals.get("__name__")).startswith("asyncio."):
        if frame.f_code.co_qualname.startswith(_UNORDERED):
            return True
        if frame.f_code.co_name == "_run":  # the loop itself
            break
        frame = frame.f_back
    return False
