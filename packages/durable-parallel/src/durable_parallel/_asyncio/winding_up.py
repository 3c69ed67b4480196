"""Raises `Cancelled` in the tasks of a handler or a branch, once its run is asked to cancel.

Only the dispatcher of cancellable code has a `TaskWindUp`. A task is *cancellable* until
`Cancelled` has been raised in it, and so is what it starts until then. Once the request is known:

1. Cancellable operations begin nothing new. The gate parks those that try. A step that is running,
   or that a crash has interrupted, goes on to its end.
2. An answer or a sleep that ended after the request is *set aside*, and never delivered. So is
   a `continue_as_new` in a compensating block.
3. Whenever nothing is running, `Cancelled` is raised, in the innermost tasks first.

It travels by *notices*. Each is an event that a marker lists, so replay repeats it at the same
place and never has to choose. There are three kinds:

    notice       what it does
    operation    gives up an operation that waits or has not begun, and fails it with `Cancelled`
    task         raises `Cancelled` in a task that awaits something else, such as a sleep or a queue
    outcome      lets others see that a task, a child context or a batch has ended with `Cancelled`

The last is needed because `gather` passes the first error on at once, and a `TaskGroup` then
cancels the other tasks. Suppose that the handler gathers A and B, which both wait:

    operation    A's wait fails. A ends, but the callbacks that would tell `gather` are withheld.
    operation    B's wait fails. B runs its undo steps, which may take days, and ends.
    outcome      The handler waits for nothing else now, so `gather` hears of A, and raises.

A child context, a batch or a `recurse` that has begun is never given up. It winds up inside, as in
plain code, and then ends as usual.

A task may also be woken with no error, as `Queue.join` is by a worker's `finally` block. Its next
operation then raises. If it has none, see `DurableTask.take_unseen_cancellation`.

Such a task may never await an operation itself, as in a loop around `asyncio.wait`. So once it
starts anything more, it is *overdue*. The tasks that it starts then raise `Cancelled` in place of
their code, which might catch it. And it gets a `task` notice before anything can wake it again.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple, Protocol, cast

from durable_core import Cancelled
from durable_core.extend.operations import (
    CANCEL_NOTICE_PREFIX,
    CANCEL_REQUEST_ID,
    cancel_requested_at,
)
from durable_core.service import Status
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.numbering import TaskNumbering
from durable_parallel._asyncio.operation import OperationFuture
from durable_parallel._asyncio.order import Event, Source
from durable_parallel._asyncio.routing import LoopCallback
from durable_parallel._asyncio.states import State, Stop
from durable_parallel._asyncio.tasks import (
    DurableTask,
    TrackedFuture,
    has_ended_with_cancelled,
    is_own_done_callback,
)
from durable_parallel._asyncio.timers import Timer


class OpenNursery(Protocol):
    """What winding up needs of a nursery."""

    is_over: bool

    @property
    def is_rebuilding(self) -> bool: ...
    def unfinished_tasks(self) -> list[DurableTask]: ...
    def unfinished_operations(self) -> list[OperationFuture]: ...


class Notice:
    """The event in which `Cancelled` gets one step further. Its key is a stored format."""

    source = Source.SERVICE
    call_number = 0
    enclosing: tuple[Event, ...] = ()

    def __init__(
        self, kind: str, future: TrackedFuture, requested_at: float, act: Callable[[Any], None]
    ) -> None:
        self.key = f"{CANCEL_NOTICE_PREFIX}{kind}:{future.stable_hash:012x}"
        self.kind = kind
        self.future = future
        self._requested_at = requested_at
        self._act = act

    def ended_at(self) -> float:
        return self._requested_at

    def deliver(self) -> None:
        self._act(self.future)


class _Withheld(NamedTuple):
    """A callback of a future that has ended with `Cancelled`."""

    callback: LoopCallback
    context: Context


class TaskWindUp:
    """Follows the request to cancel, for the tasks of one dispatcher."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._requested_at: float | None = None
        self._is_watching = False
        self._nurseries: dict[OpenNursery, None] = {}
        self._withheld: dict[TrackedFuture, list[_Withheld]] = {}
        self._announced: set[TrackedFuture] = set()
        """The futures whose callbacks are no longer withheld."""
        self._set_aside: set[Event] = set()
        self._chosen: list[tuple[Notice, object]] = []
        """The notices whose turn has come, last first, each with what its task then awaited."""
        self._known: dict[str, Notice] = {}
        """By key, the notices that were possible when replay last looked."""

    def add_nursery(self, nursery: OpenNursery) -> None:
        self._nurseries[nursery] = None

    def remove_nursery(self, nursery: OpenNursery) -> None:
        """Forget a nursery that is over. Its tasks must end now, so nothing is withheld of them."""
        self._nurseries.pop(nursery, None)
        for future in list(self._withheld):
            if _owner_of(future) is nursery:
                self._announce(future)

    # The request.

    def requested_at(self) -> float | None:
        """Return when the run was asked to cancel, or None if we know of no request."""
        if self._requested_at is None:
            self._requested_at = cancel_requested_at(self._dispatcher.journal)
        return self._requested_at

    def awaits(self) -> dict[str, str]:
        """Return the record of the request, if a suspended run has to be woken by it."""
        if self._requested_at is not None or self._dispatcher.scope.identity.closed:
            return {}
        if not any(task.is_cancellable for task in self._dispatcher.monitor.tasks):
            return {}
        return {CANCEL_REQUEST_ID: Status.STARTED.value}

    def watch_for_request(self) -> None:
        """Have the dispatcher woken by the request, since its idle tasks make no calls."""
        dispatcher = self._dispatcher
        if self._is_watching or dispatcher.is_ending or dispatcher.journal.failure:
            return
        awaits = self.awaits()
        if awaits:
            self._is_watching = True
            wake = partial(dispatcher.shared_loop.call_from_any_thread, dispatcher.wake)
            dispatcher.journal.shared.watch(awaits, wake)

    # Noticing that `Cancelled` travels from one task to another.

    def withhold_if_needed(self, callback: LoopCallback, future: object, context: Context) -> bool:
        """Keep back a callback that would pass `Cancelled` on too early. Return whether it did."""
        if not isinstance(future, asyncio.Future) or not has_ended_with_cancelled(future):
            return False
        if is_own_done_callback(callback):
            return False
        is_unannounced = future not in self._announced
        if isinstance(future, TrackedFuture) and is_unannounced and not _owner_of(future).is_over:
            self._withheld.setdefault(future, []).append(_Withheld(callback, context))
            return True
        receiver = _task_that_raises_for(callback)
        if receiver is not None:
            receiver.note_cancelled()
        return False

    # Choosing events.

    def find_listed(self, key: str) -> Event | None:
        """Return the notice that a marker lists, or None if `key` names none that is possible."""
        if not key.startswith(CANCEL_NOTICE_PREFIX):
            return None
        if key not in self._known:
            self._known = {notice.key: notice for notice in self._possible_notices()}
        return self._known.pop(key, None)

    def is_outcome_notice(self, key: str) -> bool:
        """Return whether a marker's entry is a notice of the kind `outcome`."""
        return key.startswith(f"{CANCEL_NOTICE_PREFIX}outcome:")

    def set_aside_if_late(self, event: Event) -> bool:
        """Drop an event if the request has come first and ends its wait. Return whether it did."""
        requested_at = self.requested_at()
        if requested_at is None or self._dispatcher.scope.identity.closed:
            return False
        if isinstance(event, OperationFuture) and event.is_cancellable and event.continues_as_new:
            self._dispatcher.order.forget(event)
        elif event.source is Source.SDK or event.ended_at() <= requested_at:
            return False
        elif type(event) is Timer and event.is_sleep and event.task and event.task.is_cancellable:
            event.cancel()
        elif isinstance(event, OperationFuture) and event.is_cancellable and event.only_waits:
            if _owner_of(event).is_rebuilding:
                return False
            self._dispatcher.order.forget(event)
        else:
            return False
        self._set_aside.add(event)
        return True

    def choose(self, ready: Event | None) -> Event | None:
        """Return the event to deliver: a notice if one goes first, or else the `ready` one."""
        requested_at = self.requested_at()
        if requested_at is None or self._dispatcher.scope.identity.closed:
            return ready
        if ready is not None and (ready.source is Source.SDK or ready.ended_at() <= requested_at):
            return ready
        notice = None
        # An operation that is part of the cleaning up may always go first. That saves looking for
        # a notice, which takes a pass over all tasks.
        if not isinstance(ready, OperationFuture) or ready.is_cancellable:
            notice = self._next_notice(requested_at)
        # Replay finds the events that were set aside ready, so it must be told to pass them over.
        if notice is not None or (ready is not None and self._set_aside):
            self._dispatcher.markers.must_store = True
        return notice or ready

    def _next_notice(self, requested_at: float) -> Notice | None:
        while self._chosen:
            notice, awaited = self._chosen.pop()
            if self._is_still_possible(notice.future, awaited):
                return notice
        if self._has_earlier_work(requested_at):
            return None

        possible = [
            notice for notice in self._possible_notices() if self._needs_notice(notice.future)
        ]
        if not possible:
            return None
        overdue = self._find_overdue(possible)
        possible.sort(key=lambda notice: notice not in overdue)
        chosen = self._whose_turn_it_is(possible, overdue)
        if not chosen and self._is_stuck():
            # A task that winds up may need a lock or a signal from one that waits for it to end.
            chosen = possible[:1]
        self._chosen = [(notice, _awaited_by(notice.future)) for notice in reversed(chosen)]
        if not self._chosen:
            return None
        return self._chosen.pop()[0]

    def _is_still_possible(self, future: TrackedFuture, awaited: object) -> bool:
        """Return whether the notices since this one was chosen have left its future alone."""
        if future in self._withheld:
            return awaited is None
        if future.done() or _awaited_by(future) is not awaited:
            return False
        return future.is_cancellable

    def _has_earlier_work(self, requested_at: float) -> bool:
        """Return whether a step, or an answer that came before the request, has to go first."""
        dispatcher = self._dispatcher
        operations = dispatcher.operations
        if any(operation.stop is Stop.NONE for operation in operations.running):
            return True
        if any(operation.is_cancellable for operation in operations.held):
            return True
        first_answer_at = min(dispatcher.order.first_answer_at(), operations.in_line.first_moment())
        if first_answer_at <= requested_at and not dispatcher.late_starts.is_holding_back:
            return True
        # The reply that showed the request may hold answers for which nobody has been woken yet.
        for operation in operations.waiting_for_service:
            if operation.state is State.PARKED and operation.suspension is not None:
                for id, status in operation.suspension.awaits.items():
                    record = dispatcher.journal.get(id)
                    if record is not None and record.status != status:
                        return True
        return False

    def _possible_notices(self) -> Iterator[Notice]:
        """Yield a notice for each future that could have one, with inner contexts first."""
        requested_at = self.requested_at() or 0
        for future in self._withheld:
            yield Notice("outcome", future, requested_at, self._announce)
        for nursery in reversed(self._nurseries):
            for operation in nursery.unfinished_operations():
                if operation.is_cancellable:
                    yield Notice("operation", operation, requested_at, self._fail_operation)
            for task in nursery.unfinished_tasks():
                if task.is_cancellable:
                    yield Notice("task", task, requested_at, self._interrupt_task)

    def _needs_notice(self, future: TrackedFuture) -> bool:
        """Return whether only a notice can move this task or operation on, or tell of its end."""
        if _owner_of(future).is_rebuilding:
            return False
        if future in self._withheld:
            return True
        if isinstance(future, DurableTask):
            awaited = internals.awaited_future(future)
            if awaited is None or awaited.done() or isinstance(awaited, asyncio.Task):
                return False
            return future.is_cancellable and not future.is_undoing
        assert isinstance(future, OperationFuture)
        if not future.is_cancellable or future.stop is not Stop.NONE:
            return False
        if future.is_refused or future in self._set_aside:
            return True
        return future.state is State.PARKED and not future.winds_up_inside

    def _find_overdue(self, possible: list[Notice]) -> set[Notice]:
        """Return the notices to overdue tasks, unless an outcome is sure to raise there.

        A task group is left to raise it itself, since it must not be interrupted while it waits.
        """
        sure_to_hear: set[DurableTask | None] = set()
        for entries in self._withheld.values():
            sure_to_hear.update(_task_that_raises_for(entry.callback) for entry in entries)
        overdue = set()
        for notice in possible:
            task = notice.future
            is_to_task = isinstance(task, DurableTask) and notice.kind == "task"
            if is_to_task and cast(DurableTask, task).is_overdue and task not in sure_to_hear:
                overdue.add(notice)
        return overdue

    def _whose_turn_it_is(self, possible: list[Notice], overdue: set[Notice]) -> list[Notice]:
        """Return the notices that may be given now, so that inner tasks finish before outer ones.

        A task is `busy` while a task, or an operation that needs no notice, is unfinished and was
        started or is awaited by it. `parents` holds the starters of those, and their starters in
        turn. No notice may raise `Cancelled` in a busy task. A task is `reached` if the notice of
        an operation or an outcome may raise it there. It then gets no notice of its own.

        Suppose that the handler H gathers A and B. A awaits a wait. B starts C, and both sleep:

            round   parents   busy   reached   possible                     chosen
            1       H, B      H, B   A         A's wait, tasks H, A, B, C   A's wait, task C
            2       H         H      H         A's outcome, tasks H, B      task B
            3       -         -      H         both outcomes, task H        both outcomes

        In round 1, A is left to get `Cancelled` from its wait, and B has to wait for C. In round 2,
        A and C have ended, but A's outcome would make `gather` raise while B is unfinished.
        """
        busy: set[DurableTask] = set()
        parents: set[TaskNumbering] = set()
        for nursery in self._nurseries:
            for task in nursery.unfinished_tasks():
                busy.update(task.waiters)
                if task.wrapped_operation is None:
                    _add_with_creators(parents, task.numbering.creator)
                else:  # It shares the numbering of its creator.
                    _add_with_creators(parents, task.numbering)
            for operation in nursery.unfinished_operations():
                if not self._needs_notice(operation):
                    busy.update(operation.waiters)
                    _add_with_creators(parents, operation.numbering)
        for task in self._dispatcher.monitor.tasks:
            if task.numbering in parents and task.wrapped_operation is None:
                busy.add(task)

        receivers = {notice: self._receivers(notice.future) for notice in possible}
        # These tasks may get `Cancelled` through what they await, so that is tried first.
        reached: set[DurableTask] = set()
        for notice, tasks in receivers.items():
            if notice.kind != "task":
                reached.update(tasks)
        chosen = []
        for notice, tasks in receivers.items():
            can_wait = notice.kind == "task" and tasks[0] in reached and notice not in overdue
            if busy.isdisjoint(tasks) and not can_wait:
                chosen.append(notice)
        return chosen

    def _receivers(self, future: TrackedFuture) -> list[DurableTask]:
        """Return the tasks in which the notice of `future` may raise `Cancelled`."""
        if future in self._withheld:
            certain = [_task_that_raises_for(entry.callback) for entry in self._withheld[future]]
            if None not in certain:
                return [task for task in certain if task is not None]
        elif isinstance(future, DurableTask):
            return [future]
        return [task for task in future.waiters if not task.done()]

    def _is_stuck(self) -> bool:
        """Return whether every task that is winding up waits for one that has yet to."""
        dispatcher = self._dispatcher
        if dispatcher.is_busy or dispatcher.order.has_ready_answer:
            return False
        if dispatcher.operations.held or dispatcher.operations.in_line:
            return False
        for operation in dispatcher.operations.waiting_for_service:
            if not self._needs_notice(cast(OperationFuture, operation)):
                return False
        for timer in dispatcher.timers.pending.values():
            if timer.task is None or not timer.task.is_cancellable:
                return False
        return not dispatcher.monitor.should_wait_for_io()

    # The three notices.

    def _fail_operation(self, operation: OperationFuture) -> None:
        if operation.done():
            return
        self._announced.add(operation)
        operation.fail_as_cancelled()

    def _interrupt_task(self, task: DurableTask) -> None:
        awaited = internals.awaited_future(task)
        if isinstance(awaited, OperationFuture):  # Replay may get further with a task's own I/O.
            self._fail_operation(awaited)
        elif awaited is not None and not awaited.done() and not isinstance(awaited, asyncio.Task):
            awaited.set_exception(Cancelled())

    def _announce(self, future: TrackedFuture) -> None:
        self._announced.add(future)
        for callback, context in self._withheld.pop(future, ()):
            self._dispatcher.call_soon(callback, (future,), context)


def _owner_of(future: Any) -> OpenNursery:
    owner: OpenNursery = future.owner
    return owner


def _awaited_by(future: TrackedFuture) -> object:
    if isinstance(future, DurableTask):
        return internals.awaited_future(future)
    return None


def _task_that_raises_for(callback: LoopCallback) -> DurableTask | None:
    """Return the task in which a future's error is sure to be raised once `callback` has run."""
    owner = internals.parent_of_group(callback) or internals.owner_of_callback(callback)
    if isinstance(owner, DurableTask):
        return owner
    return None


def _add_with_creators(numberings: set[TaskNumbering], numbering: TaskNumbering | None) -> None:
    while numbering is not None and numbering not in numberings:
        numberings.add(numbering)
        numbering = numbering.creator
