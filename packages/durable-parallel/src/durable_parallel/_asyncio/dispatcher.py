"""Runs the tasks of a handler or a branch, and delivers one event to them at a time.

    +--> run the tasks' callbacks until none is left, which means that all tasks are blocked
    |        |
    |        v  then do the first of these that applies
    +--- 1. deliver the event that the markers list next
    +--- 2. deliver the ready event whose turn it is                         order.py, arrivals.py
    +--- 3. if replay has missed records, find a way to them, or refuse      unvisited.py
    +--- 4. store a marker if one is due, and release the held operations
         5. consider suspending                                              suspending.py

In a cancelled run, 2 may hand `Cancelled` to a task instead. See winding_up.py.

Replay is over when the dispatcher first gets past 3. If nothing applies, it sleeps until `wake`.

The rules:

- All of this happens on the loop's thread. Only `__init__` and `abandon` run elsewhere.
- Whoever changes something that the list above depends on calls `wake`.
- In replay, no event is delivered while an operation is running, for it may be the next to end.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from functools import partial
from itertools import chain
from typing import Any, Protocol

from durable_core import UsageError
from durable_core.extend.operations import Abort, Routine, Scope, Update, real_monotonic
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.arrivals import Arrivals
from durable_parallel._asyncio.blocked import TaskMonitor
from durable_parallel._asyncio.callbacks import CallbackQueue
from durable_parallel._asyncio.cancelled_inboxes import CancelledInboxes
from durable_parallel._asyncio.continuing import Continuation
from durable_parallel._asyncio.fibers import FiberGate, current_fiber
from durable_parallel._asyncio.format1 import Format1Replay
from durable_parallel._asyncio.late_starts import LateStarts
from durable_parallel._asyncio.markers import Markers
from durable_parallel._asyncio.order import Event, EventOrder, Source
from durable_parallel._asyncio.polling import AnswerPoller
from durable_parallel._asyncio.pure_results import PureResults
from durable_parallel._asyncio.routing import LoopCallback
from durable_parallel._asyncio.shared_loop import SharedLoop
from durable_parallel._asyncio.shared_variables import SharedVariables
from durable_parallel._asyncio.states import OperationsByState, WaitingOperation
from durable_parallel._asyncio.suspending import consider_suspending
from durable_parallel._asyncio.tasks import DurableTask
from durable_parallel._asyncio.timers import Timer, Timers
from durable_parallel._asyncio.unvisited import UnvisitedRecords
from durable_parallel._asyncio.wakeups import Wakeups
from durable_parallel._journal.gate import Abandoned, SharedJournal, is_urgent

# A task that polls with `sleep(0)` never blocks. After so many rounds it gets an event anyway.
_MAX_ROUNDS_BETWEEN_EVENTS = 1000
# After so many rounds and events, the steps and the other dispatchers on the loop get their turn.
_MAX_ACTIONS_PER_TURN = 50
# A task that sleeps in a loop would otherwise keep a replay from ever being refused.
_MAX_SKIPPED_SLEEPS = 100
# A call to the service has a size limit, and a marker, which is two updates, may be large.
_UPDATES_PER_COMMIT = 2


class TopNursery(Protocol):
    """What a dispatcher needs of the nursery of the handler's or the branch's own function."""

    def halt(self, signal: BaseException) -> None: ...
    def interrupt_steps(self) -> None: ...


class WindUp(Protocol):
    """What is needed of the `TaskWindUp` that hands `Cancelled` to the tasks."""

    def add_nursery(self, nursery: Any) -> None: ...
    def remove_nursery(self, nursery: Any) -> None: ...
    def requested_at(self) -> float | None: ...
    def awaits(self) -> dict[str, str]: ...
    def watch_for_request(self) -> None: ...
    def withhold_if_needed(
        self, callback: LoopCallback, future: object, context: Context
    ) -> bool: ...
    def find_listed(self, key: str) -> Event | None: ...
    def is_outcome_notice(self, key: str) -> bool: ...
    def set_aside_if_late(self, event: Event) -> bool: ...
    def choose(self, ready: Event | None) -> Event | None: ...


class Dispatcher:
    """Takes the event loop's place for the tasks of a handler or a branch, and of its children."""

    # `begin` sets these.
    shared_loop: SharedLoop
    _callbacks: CallbackQueue
    _wakeups: Wakeups | None = None

    def __init__(self, scope: Scope, journal: SharedJournal) -> None:
        """Read the history of `scope`. That may block, so call this in a fiber or off the loop."""
        is_fresh = scope.routine.is_live
        self.scope = scope
        self.journal = FiberGate(journal)
        own_routine = Routine(scope.routine.invocation, self.journal)

        self.markers = Markers(scope, own_routine, is_fresh)
        self.unvisited = UnvisitedRecords(scope, self.journal, self.markers)
        self.format1 = Format1Replay(self.markers, self.unvisited, is_fresh)
        self.operations = OperationsByState()
        self.late_starts = LateStarts(own_routine, self.markers, self.wake_in)
        self.arrivals = Arrivals(own_routine, self.operations, self.late_starts, self.wake_in)
        self.is_raced = scope.routine.raced_from is not None
        """Whether these are the tasks of a branch whose end is in a race."""
        self.arrivals.as_of = max(self.arrivals.as_of, scope.routine.raced_from or 0)
        self.order = EventOrder(self.markers, self.format1, self.arrivals, self.late_starts)
        self.timers = Timers(self, scope, own_routine, is_fresh)
        self.cancelled_inboxes = CancelledInboxes(self.journal)
        self.monitor = TaskMonitor(self.wake_in, self._awaits_retry)
        self.pure_results = PureResults(scope.routine.has_unstored)

        self.wind_up: WindUp | None = None
        """Set if the tasks are cancellable."""
        self.continuation: Continuation | None = None
        """Set once a task has called `continue_as_new`."""
        self.blocks_being_undone: set[str] = set()
        """The keys of the compensating blocks that have failed, and have yet to finish undoing."""

        self.call_count = 0
        """How many operations its tasks have called."""
        self.last_progress_at = real_monotonic()
        """When the last event other than a timer was delivered."""
        self.is_replaying = not is_fresh
        self.is_ending = False
        """Whether it has stopped delivering events, and its tasks are only cleaning up."""
        self.must_end_quickly = False
        """Whether it ends without waiting for running steps, as after Ctrl-C."""

        # These three tell whether a retry may have changed what a task gives a step. See given.py.
        self.has_had_several_tasks = False
        """Whether an event has been delivered while there were several tasks."""
        self.has_met_retry = False
        """Whether replay has reached an operation that a retry has reopened."""
        self.has_passed_retry = False
        """Whether an event has been delivered since then."""

        self._top_nursery: TopNursery | None = None
        self._was_last_event_listed = False
        self._rounds_since_event = 0
        self._skipped_sleeps = 0
        self._is_awake = False
        self._is_storing = False
        self._poller = AnswerPoller(self)
        self._alarm: asyncio.Handle | None = None

        if self.unvisited.shares_context:
            self.unvisited.expect_first_calls()
        else:
            self.expect_records_in(scope)
            if not self.unvisited and not self.markers.listed:
                self._end_replay()

    # Beginning and ending.

    def begin(self, shared_loop: SharedLoop, top_nursery: TopNursery) -> None:
        """Get ready to run the tasks of `top_nursery` on this loop."""
        self.shared_loop = shared_loop
        self._callbacks = CallbackQueue(shared_loop.loop)
        self._top_nursery = top_nursery
        if self.scope.routine.invocation.runner.is_local:  # Only the local service retries.
            self._wakeups = Wakeups(shared_loop.loop, self._callbacks)
            reopened_after = self.scope.routine.invocation.runner.reopened_after
            self._callbacks.variables = SharedVariables(reopened_after)

    def end(self) -> None:
        """Leave no alarm behind on the loop, which outlives the dispatcher."""
        self.is_ending = True
        self.timers.cancel_all()
        if self._alarm is not None:
            self._alarm.cancel()

    def abandon(self) -> None:
        """Refuse all further writes, and halt the tasks if they are still running.

        The thread that waited for the dispatcher calls this, also when Ctrl-C cut its wait short.
        """
        self.journal.shut(Abandoned(), waits=False)
        if self._top_nursery is not None and not self.is_ending:
            self.shared_loop.call_from_any_thread(partial(self.halt, Abandoned()))

    def halt(self, signal: BaseException) -> None:
        """Cancel all tasks, and end with `signal` unless an earlier one has halted them."""
        assert self._top_nursery is not None
        self.is_ending = True
        # When a task cancels a batch, the plain steps that its branches are running are still
        # stored. In every other case, nothing more may be written.
        is_in_cancelled_batch = isinstance(signal, Abandoned) and self.journal.is_stopping
        if not is_in_cancelled_batch or self.journal.failure:
            if is_urgent(signal):
                self.must_end_quickly = True
            self.journal.shut(signal, waits=False)  # The nursery waits for its operations.
        self._top_nursery.halt(signal)
        self._top_nursery.interrupt_steps()

    # What operations and nurseries ask.

    @property
    def may_act(self) -> bool:
        """Whether an operation may go on to an effect or a write now."""
        return not (self.is_replaying or self.markers.must_store or self._is_storing)

    @property
    def is_busy(self) -> bool:
        """Whether an operation, a write of the dispatcher's own or a task is still at work."""
        return bool(self.operations.running) or self._is_storing or len(self._callbacks) > 0

    @property
    def is_catching_up(self) -> bool:
        """Whether an answer has arrived that the tasks have yet to see."""
        is_holding_back = self.arrivals.is_holding_back or self.late_starts.is_holding_back
        return is_holding_back or self.order.has_ready_answer

    def note_start(self, key: str) -> None:
        """Note that the tasks start a new timer, wait or invoke, which may be late."""
        if self.knows_moment:
            self.late_starts.note_start(key, self.arrivals.as_of, self.may_have_old_answer)

    @property
    def knows_moment(self) -> bool:
        """Whether the moment at which the tasks stand follows from an answer."""
        return bool(self.arrivals.last_answer or self.scope.routine.raced_from)

    @property
    def may_have_old_answer(self) -> bool:
        """Whether an answer may be waiting, here or in a race outside, that could be overtaken."""
        return self.is_raced or self.is_catching_up or bool(self.operations.in_line)

    @property
    def has_history_ahead(self) -> bool:
        """Whether the history proves that an earlier invocation got past this point."""
        return bool(self.unvisited or self.markers.listed or self._was_last_event_listed)

    def current_task(self, what: str) -> DurableTask:
        """Return the running task, or raise `UsageError` about `what` if it is not one of ours."""
        try:
            task = asyncio.current_task()
        except RuntimeError:  # No loop runs on this thread.
            task = None
        is_in_fiber = current_fiber() is not None
        if isinstance(task, DurableTask) and task in self.monitor.tasks and not is_in_fiber:
            return task

        raise UsageError(f"{what} was used {self._describe_wrong_place(task)}.")

    def _describe_wrong_place(self, task: asyncio.Task[object] | None) -> str:
        if self.is_ending:
            return "after its handler or branch had ended"
        if task is not None and task.get_loop() is not self.shared_loop.loop:
            return "on another event loop. Stay on the handler's own, and do not call asyncio.run"
        if isinstance(task, DurableTask) or current_fiber() is not None:
            return "inside a branch or a child context, which must use the context that it is given"
        return (
            "inside a step, on another thread, or in a task that create_task did not start. "
            "A step cannot start durable operations: group them with run_in_child_context"
        )

    def expect_records_in(self, scope: Scope) -> None:
        """Require replay to reach every record in a context whose function is about to start."""
        if self.is_replaying:
            self.unvisited.expect_children(scope)

    def refusal_for_unvisited(self) -> Abort | None:
        """Return the signal that fails the run, if replay ends here with records unread."""
        self.format1.excuse_unvisited()
        if self.is_replaying and self.unvisited:
            return self.unvisited.refusal()
        return None

    def store(self, updates: list[Update], then: Callable[[], None]) -> None:
        """Store markers or timers, and call `then` afterwards. No operation acts meanwhile."""
        refusal = self.timers.refusal_if_over_quota(updates)
        if refusal is not None:
            self.halt(refusal)
            return
        self._is_storing = True
        for start in range(0, len(updates), _UPDATES_PER_COMMIT):
            group = tuple(updates[start : start + _UPDATES_PER_COMMIT])
            self.journal.commit_then(group, lambda: None)
        # Commits keep their order, so this empty one is done when all of the above are.
        on_stored = partial(self._on_stored, then)
        self.journal.commit_then((), partial(self.shared_loop.call_from_any_thread, on_stored))

    def _on_stored(self, then: Callable[[], None]) -> None:
        self._is_storing = False
        failure = self.journal.failure
        if failure:
            self.halt(failure)
        else:
            then()
            self.wake()

    # The loop's methods, as its tasks see them. routing.py sends their calls here.

    def call_soon(
        self, callback: LoopCallback, arguments: tuple[object, ...], context: Context
    ) -> asyncio.Handle:
        if (
            self.wind_up
            and arguments
            and self.wind_up.withhold_if_needed(callback, arguments[0], context)
        ):
            self.wake()
            return internals.make_handle(callback, arguments, self.shared_loop.loop, context)
        handle = self._callbacks.add(callback, arguments, context)
        self.monitor.note_callback(callback)
        if arguments and self._wakeups is not None and not self.is_ending:
            self._wakeups.note_callback(callback, arguments[0])
        if not self._is_awake:
            self.wake()
        return handle

    def call_at(
        self, when: float, callback: LoopCallback, arguments: tuple[object, ...], context: Context
    ) -> Timer:
        return self.timers.set(when, callback, arguments, context)

    def time(self) -> float:
        return self.timers.clock.now()

    # The cycle in the picture above.

    def wake(self) -> None:
        """Have the loop give the dispatcher a turn soon."""
        if not self._is_awake:
            self._is_awake = True
            self.shared_loop.call_later(0, self._take_turn)

    def wake_in(self, seconds: float) -> None:
        """Have the loop give the dispatcher a turn after `seconds`, replacing any such request."""
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = self.shared_loop.call_later(seconds, self.wake)

    def _take_turn(self) -> None:
        has_more_to_do = True
        try:
            for _ in range(_MAX_ACTIONS_PER_TURN):
                if self._callbacks and self._rounds_since_event < _MAX_ROUNDS_BETWEEN_EVENTS:
                    self._rounds_since_event += 1
                    self._callbacks.run_round()
                    continue
                self._rounds_since_event = 0
                has_more_to_do = self._advance() or bool(self._callbacks)
                if not has_more_to_do:
                    break
        finally:
            self._is_awake = False
            if has_more_to_do:
                self.wake()

    def _advance(self) -> bool:
        """Do the next thing, now that all tasks are blocked. Return False if it can only wait."""
        if self._callbacks.postponed and self._callbacks.resume_postponed(self.is_ending):
            return True
        if self.is_ending:
            return False

        if self.is_replaying:
            if self.operations.running:
                return False
            if self._deliver_listed():
                return True
            if self.markers.listed and not self._notice_awaits_retry():
                return False  # The next one may yet come of a task's I/O.

        if self.timers.late_timeouts:
            # I/O happens in the present, so a timeout that may guard some gets its full time.
            self.timers.backdate_late_timeouts(may_backdate=not self.monitor.should_wait_for_io())

        # While replay has records to reach, no operation can go on, so none may be waited for.
        has_records_ahead = self.is_replaying and bool(self.unvisited)
        first_in_line_at = self.operations.in_line.first_moment()
        event = self.order.find_next(not has_records_ahead, first_in_line_at)
        if self.wind_up is not None and not has_records_ahead:
            if event is not None and self.wind_up.set_aside_if_late(event):
                return True
            event = self.wind_up.choose(event)
        # `isinstance` would call an operation's `__class__` property, which is slow.
        if type(event) is Timer and self._poller.may_have_missed_answer(event):
            self._poller.ask(event)
            return False
        if event is not None:
            self.order.take(event)
            self._deliver(event, is_listed=False)
            return True

        if self._callbacks.postponed and not self._has_retried_work():
            # What they were waiting for will not come, since the code has changed.
            return self._callbacks.resume_postponed(resumes_all=True)
        if has_records_ahead:
            return self._seek_unvisited()
        self._end_replay()
        if self.timers.may_have_unclaimed_waits:
            self.timers.take_over_unclaimed_waits()
            return True

        if self.late_starts.is_holding_back:
            if self.operations.held:
                return self._release(list(self.operations.held))
        elif self.operations.held or self.operations.in_line:
            next_in_line = self.arrivals.next_to_release(self.order.first_answer_at())
            return bool(next_in_line) and self._release(next_in_line)
        has_ready_event = consider_suspending(self)
        if self.wind_up is not None and not self.is_busy:
            self.wind_up.watch_for_request()
        return has_ready_event

    def awaited_request(self) -> dict[str, str]:
        """Return the record of the request to cancel, if the tasks would be moved on by that."""
        if self.wind_up is None:
            return {}
        return self.wind_up.awaits()

    def _awaits_retry(self) -> bool:
        """Return whether replay holds back an operation that a retry or a resume has yet to run."""
        if self.scope.routine.invocation.runner.note_step is not None:
            return True  # This replay only looks for edits, and runs nothing.
        return self.is_replaying and self._has_retried_work()

    def _has_retried_work(self) -> bool:
        """Return whether an operation that a retry reopened, or that follows one, is unfinished."""
        operations = self.operations
        unfinished = chain(operations.running, operations.held, operations.waiting_for_service)
        return any(operation.follows_retry for operation in unfinished)

    def _notice_awaits_retry(self) -> bool:
        """Return whether the next listed event has to wait for an undo step that is being retried.

        The notice that a task has ended with `Cancelled` came only once the others had wound up.
        Given earlier, it would make `gather` raise, and so cut their undo steps short.
        """
        if not self.has_met_retry or self.wind_up is None:
            return False
        if not self.wind_up.is_outcome_notice(self.markers.listed[0]):
            return False
        return self._has_retried_work() or self.order.has_skipped_event_ready

    def _end_replay(self) -> None:
        self.is_replaying = False
        self._was_last_event_listed = False
        self.format1.end()

    def _deliver(self, event: Event, is_listed: bool) -> None:
        is_timer = type(event) is Timer
        now = real_monotonic()
        self.monitor.note_event(is_timer, now)
        if not is_timer:
            self.last_progress_at = now
        self._was_last_event_listed = is_listed
        self.has_passed_retry = self.has_met_retry
        if len(self.monitor.tasks) > 1:
            self.has_had_several_tasks = True
        # A listed timer with no ended WAIT fired at a time that was not stored.
        if event.source is Source.SERVICE or (event.source is Source.CLOCK and not is_listed):
            ended_at = event.ended_at()
            moment = self.late_starts.moment_of(event.key, ended_at)
            self.arrivals.note_answer(ended_at, moment)
            self.scope.routine.note_answer(moment)  # A branch passes the time on to its batch.
        elif event.source is Source.CLOCK:
            self.arrivals.note_unknown_time()
        if self._callbacks.variables is not None:
            self._callbacks.variables.note_delivery(event)
        event.deliver()

    def _deliver_listed(self) -> bool:
        """Deliver the next listed event that this replay produces. Return whether there was one."""
        while self.markers.listed and not self._notice_awaits_retry():
            key = self.markers.listed[0]
            pending: Event | None = self.timers.pending.get(key)
            if pending is None and self.wind_up is not None:
                pending = self.wind_up.find_listed(key)
            event = self.order.take_listed(pending)
            if event is not None:
                self._deliver(event, is_listed=True)
                return True
            if self.monitor.should_wait_for_io():
                return False
            self.order.skip_listed()
        return False

    def _seek_unvisited(self) -> bool:
        """Look for a way to the records that replay has not reached, and fail if there is none.

        Return False if it can only wait, as `_advance` does.
        """
        if self._is_storing or self.monitor.should_wait_for_io():
            return False

        # A task may be waiting for a lock, whose holder awaits an operation that a retry reopened.
        # That operation has to run before replay can go on.
        held = [*self.operations.held, *self.operations.in_line]
        reopened = [operation for operation in held if operation.follows_retry]
        if reopened:
            return self._release(reopened)
        if any(operation.follows_retry for operation in self.operations.waiting_for_service):
            return consider_suspending(self)

        # A task may be in a sleep that no marker lists. A library may sleep only on a cold start,
        # and format 1 stored no sleeps at all.
        unstored_sleeps = [timer for timer in self.timers.sleeps() if not timer.is_stored]
        if unstored_sleeps and self._skipped_sleeps < _MAX_SKIPPED_SLEEPS:
            self._skipped_sleeps += 1
            self.timers.expire_earliest(unstored_sleeps)
            return True

        refusal = self.refusal_for_unvisited()
        if refusal is None:
            return True
        self.halt(refusal)
        return False

    def _release(self, held: list[WaitingOperation]) -> bool:
        """Let held operations act, once the order is stored. Return whether that was at once."""

        def release_all() -> None:
            for operation in held:
                operation.release()

        if self._is_storing:
            return False
        for operation in held:
            operation.list_answer_if_raced()
        if self.markers.must_store:
            self.store(self.order.take_marker_updates(), then=release_all)
            return False
        release_all()
        return True
