"""The tasks of a handler, and the record of which outcomes each has seen.

A retry must know which steps depend on the one that it runs again. So each task and operation
carries a `Provenance`: the operations whose outcomes it has seen. Awaiting passes that on:

    a = ctx.step(load)
    b = ctx.step(count)
    await a                  the task has now seen `load`
    await ctx.step(save)     so `save` is recorded as coming after `load`, but not after `count`
"""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Generator, Mapping
from contextvars import Context
from typing import Any, Protocol

from durable_core import Cancelled
from durable_core.extend.operations import Provenance, find_cancelled
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.numbering import TaskNumbering

AnyCoroutine = Coroutine[Any, Any, Any]


class TaskOwner(Protocol):
    """What a task needs of the nursery in which it runs."""

    def start_task(
        self, coroutine: AnyCoroutine, creator: "DurableTask", **options: Any
    ) -> "DurableTask": ...

    def on_task_done(self, task: "DurableTask") -> None: ...


class TrackedFuture(asyncio.Future[Any]):
    """The base of tasks and operations: a future that notes which tasks await it."""

    stable_hash: int
    """A hash that is the same in every invocation."""
    provenance: Provenance
    """The outcomes that it has seen, and the compensating blocks that it is in."""
    seen_at_start: Mapping[str, int]
    """The outcomes that its creator had seen when it began."""
    waiters: "list[DurableTask]"
    """The tasks that began to wait for it before it was done."""
    is_awaited: bool
    """Whether anything has ever waited for it, or asked for its outcome."""
    is_undoing: bool
    """Whether it is running undo steps. We never cancel it then."""
    may_fail_unseen: bool
    """Whether its error may reach nobody, because it is a task or is gathered like one."""
    is_cancellable: bool
    """Whether the request to cancel the run may yet be raised in it. See winding_up.py."""
    follows_retry: bool
    """Whether it is, or has awaited, an operation that a retry has reopened."""

    @property
    def is_cancelling(self) -> bool:
        """Whether it has been asked to stop."""
        raise NotImplementedError

    def __hash__(self) -> int:
        # asyncio.wait and TaskGroup keep sets of futures, and must go through them in one order.
        return self.stable_hash

    def __await__(self) -> Generator[Any, None, Any]:
        self._note_waiter()
        if self.done():
            self._note_if_raising_cancelled()
        return super().__await__()

    def add_done_callback(self, fn: Callable[[Any], object], /, **options: Any) -> None:
        # A plain `await` adds a method of the task. `gather`, `wait` and groups add other things.
        if not isinstance(internals.owner_of_callback(fn), DurableTask):
            self.may_fail_unseen = True
        self._note_waiter()
        super().add_done_callback(fn, **options)

    def result(self) -> Any:
        self._note_waiter()
        try:
            return super().result()
        except BaseException:
            self._note_if_raising_cancelled()
            raise

    def exception(self) -> BaseException | None:
        self._note_waiter()
        return super().exception()

    def pass_provenance_to(self, task: "DurableTask") -> None:
        """Record that `task` has seen this outcome, and so all that led to it."""
        task.provenance.absorb(self.provenance.seen, self.seen_at_start)
        if self.follows_retry:
            task.follows_retry = True

    def pass_provenance_to_waiters(self) -> None:
        """Record that all who waited for this outcome have seen it."""
        if len(self.waiters) == 1 and not self.waiters[0].done():  # This is by far the usual case.
            self.pass_provenance_to(self.waiters[0])
            return

        remaining = list(self.waiters)
        visited = {id(self)}
        while remaining:
            task = remaining.pop()
            if id(task) in visited:
                continue
            visited.add(id(task))
            self.pass_provenance_to(task)
            if task.done():
                # That task only added this one to a group, for which another task is waiting.
                remaining.extend(task.waiters)

    def _note_if_raising_cancelled(self) -> None:
        """Note that the caller is about to get this future's error, in case it is `Cancelled`."""
        if has_ended_with_cancelled(self):
            caller = asyncio.current_task(self.get_loop())
            if isinstance(caller, DurableTask):
                caller.note_cancelled()

    def _note_waiter(self) -> None:
        self.is_awaited = True
        caller = asyncio.current_task(self.get_loop())
        if not isinstance(caller, DurableTask):
            return
        if super().done():
            self.pass_provenance_to(caller)
        else:
            self.waiters.append(caller)


class DurableTask(TrackedFuture, asyncio.Task[Any]):
    """An asyncio task of a handler, child context or branch. It may start operations."""

    # A gather makes thousands of these, and a future's own dict is slow.
    __slots__ = (
        "cancelled_after",
        "follows_retry",
        "is_awaited",
        "is_cancellable",
        "is_overdue",
        "is_undoing",
        "is_winding_up",
        "may_fail_unseen",
        "numbering",
        "owner",
        "provenance",
        "seen_at_start",
        "stable_hash",
        "waiters",
        "wrapped_operation",
    )

    cancelled_after: Provenance | None
    """What its canceller had seen. It is merged only if the task goes on to start something,
    since one task may cancel thousands that simply end."""
    is_overdue: bool
    """Whether it has gone on to start more, after `Cancelled` had reached its earlier work."""
    is_winding_up: bool
    """Whether `Cancelled` has been raised in it. We let it finish then."""
    wrapped_operation: TrackedFuture | None
    """The operation that was given to `create_task`, if this task only awaits one."""

    def __init__(
        self,
        coroutine: AnyCoroutine,
        owner: TaskOwner,
        numbering: TaskNumbering,
        key: str,
        provenance: Provenance,
        context: Context,
        **options: Any,
    ) -> None:
        # The hash comes first, because asyncio puts a new task in a set.
        self.stable_hash = int(key, 16)
        self.owner = owner
        self.numbering = numbering
        self.provenance = provenance
        self.seen_at_start = provenance.seen
        self.waiters = []
        self.is_awaited = False
        self.is_undoing = False
        self.is_cancellable = False
        self.is_overdue = False
        self.is_winding_up = False
        self.may_fail_unseen = True
        self.follows_retry = False
        self.cancelled_after = None
        self.wrapped_operation = None
        super().__init__(coroutine, context=context, **options)
        # Our own `add_done_callback` would count the creator as a waiter.
        asyncio.Task.add_done_callback(self, DurableTask._on_done, context=context)

    @property
    def is_cancelling(self) -> bool:
        return self.cancelling() > 0

    def note_cancelled(self) -> None:
        """Note that `Cancelled` is raised in this task, which happens to each task only once."""
        if self.is_cancellable:
            self.is_cancellable = False
            self.is_winding_up = True
            self._tell_creator(is_cut_short=True)

    def take_unseen_cancellation(self) -> Cancelled | None:
        """Return what to raise where a block or a function would end as if its work were done.

        Return None unless the request has cut some of that work short, unnoticed by this task.
        """
        if not self.is_cancellable or not self.numbering.cut_short_count:
            return None
        self.note_cancelled()
        return Cancelled()

    def _tell_creator(self, *, is_cut_short: bool) -> None:
        creator = self.numbering.creator
        if creator is None or self.wrapped_operation is not None:
            return
        if is_cut_short:
            creator.note_cut_short()
        else:
            creator.cut_short_count -= 1

    def note_new_work(self) -> None:
        """Note that this cancellable task starts an operation or a task."""
        error = sys.exception()
        if error is not None and find_cancelled(error) is not None:
            self.note_cancelled()  # It has come by a way that we cannot follow.
        elif self.numbering.has_cancelled_work:
            self.is_overdue = True

    def fork_provenance(self) -> Provenance:
        """Return the provenance of an operation or a task that this task starts now."""
        if self.cancelled_after is not None:
            self.provenance.merge(self.cancelled_after)
            self.cancelled_after = None
        return self.provenance.fork()

    def _on_done(self) -> None:
        if self.is_winding_up:
            if has_ended_with_cancelled(self):
                asyncio.Future.exception(self)  # Otherwise asyncio may log it as never retrieved.
            else:
                self._tell_creator(is_cut_short=False)
        elif self.is_cancellable and self.numbering.cut_short_count:
            self._tell_creator(is_cut_short=True)
        self.pass_provenance_to_waiters()
        self.owner.on_task_done(self)


def has_ended_with_cancelled(future: asyncio.Future[Any]) -> bool:
    """Return whether the error of `future` is `Cancelled`, or a group that holds that."""
    error = internals.exception_of(future)
    return error is not None and find_cancelled(error) is not None


def is_own_done_callback(callback: object) -> bool:
    """Return whether `callback` is the one by which a task tells its nursery that it has ended."""
    return callback is DurableTask._on_done  # noqa: SLF001


def make_task(
    loop: asyncio.AbstractEventLoop, coroutine: AnyCoroutine, **options: Any
) -> asyncio.Task[Any]:
    """Create a task, as the loop's task factory. One that a step starts is an ordinary task."""
    options.pop("eager_start", None)  # An eager task would run before its nursery knows of it.
    creator = asyncio.current_task(loop)
    if isinstance(creator, DurableTask):
        return creator.owner.start_task(coroutine, creator, **options)
    return asyncio.Task(coroutine, loop=loop, **options)
