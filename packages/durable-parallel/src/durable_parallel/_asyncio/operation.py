"""One call of an `AsyncContext`: a future, whose blocking operation starts at once in a fiber.

    the task                    OperationFuture              the fiber
    ctx.step(fn) -------------> start ---------------------> Context.step(fn)
    await ...                   on_fiber_end <-------------- returns or raises
                                   the dispatcher waits until this is the next event
    goes on <------------------ deliver

states.py has the states in between. Cancelling goes as follows. Suppose that a task awaits an
operation under `asyncio.timeout`, and the timer is delivered first, so that asyncio calls `cancel`:

    the operation is       its future is cancelled    and its fiber
    an async step          at once                    has its coroutine cancelled; nothing is stored
    a plain step           at once                    waits for the thread, and stores the outcome
    held or parked         at once                    is woken, and unwinds without writing
    ended, not delivered   at once                    has ended already; nobody sees the outcome
    a child context        when it is delivered       lets the function clean up, and stores its end

The cancelling itself is never stored. Replay delivers the timer at the same point, so the same
code cancels the same operation again.
"""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any, NoReturn, Protocol

from durable_core import Cancelled, DurableError, NonDeterminismError, UsageError
from durable_core.extend.operations import Abort, ContinueAsNew, Scope, Suspend, short_id
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.calls import OperationCall
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.endings import Ending
from durable_parallel._asyncio.fibers import FiberGate, current_fiber
from durable_parallel._asyncio.numbering import short_key
from durable_parallel._asyncio.operation_fiber import OperationFiber
from durable_parallel._asyncio.operation_gate import OperationGate
from durable_parallel._asyncio.operation_time import TimedOperation
from durable_parallel._asyncio.order import Event, Source
from durable_parallel._asyncio.states import State, Stop
from durable_parallel._asyncio.tasks import DurableTask
from durable_parallel._journal.gate import Abandoned

_WAITING_FOR_SERVICE = (State.PARKED, State.UNWOUND)


class OperationOwner(Protocol):
    """What an operation needs of the nursery whose task has called it."""

    dispatcher: Dispatcher
    scope: Scope
    journal: FiberGate
    enclosing: tuple[Event, ...]
    is_closing: bool
    is_over: bool

    def on_operation_end(self, operation: "OperationFuture") -> None: ...
    def on_operation_delivered(self, operation: "OperationFuture") -> None: ...


class ChildBody(Event, Protocol):
    """What a child context needs of the nursery in which its async function runs."""

    def cancel(self) -> None: ...
    def halt(self, signal: BaseException) -> None: ...
    def spare_steps(self) -> None: ...
    def interrupt_steps(self) -> None: ...


class OperationFuture(TimedOperation):
    """The future that an `AsyncContext` returns for an operation. Its end is an `Event`."""

    # A gather makes thousands of these, and a future's own dict is slow.
    __slots__ = (  # noqa: RUF023
        # As a TrackedFuture.
        "stable_hash", "provenance", "seen_at_start", "waiters",
        "is_awaited", "is_undoing", "may_fail_unseen", "follows_retry",
        # What it is, and where it was called.
        "title", "is_child_context", "_is_pure",
        "numbering", "errors_seen_at_start", "owner",
        # What the request to cancel the run does to it.
        "is_cancellable", "is_refused", "only_waits", "winds_up_inside",
        # How far it has got.
        "state", "stop", "suspension", "ending", "_fiber", "_body",
    )  # fmt: skip

    def __init__(self, owner: OperationOwner, task: DurableTask, call: OperationCall) -> None:
        dispatcher = owner.dispatcher
        super().__init__(dispatcher, call.is_race)
        self.numbering = task.numbering
        self.title = call.title
        self.is_child_context = call.is_child_context
        self.errors_seen_at_start = task.numbering.errors_seen
        self.owner = owner
        self._is_pure = call.is_pure
        self.is_cancellable = task.is_cancellable and call.is_cancellable
        self.winds_up_inside = call.winds_up_inside
        self.only_waits = call.is_ended_by_service and not call.winds_up_inside
        self.is_refused = False
        """Whether it is parked for good, because it would begin work in a cancelled run."""

        self.state = State.NEW
        self.stop = Stop.NONE
        self.suspension: Suspend | None = None
        """What it waits for, while it is parked or unwound."""
        self.ending: Ending | None = None
        self._body: ChildBody | None = None
        """The nursery of a child context's async function, until that has closed."""

        self._take_place_in_order(call)

        self.provenance = task.fork_provenance()
        self.seen_at_start = task.provenance.seen
        self.waiters = []
        self.is_awaited = False
        self.is_undoing = False
        self.may_fail_unseen = False
        self.follows_retry = task.follows_retry

        task_scope = task.numbering.scope
        identity = task_scope.identity
        if identity.closed:
            # Core would refuse a new operation here at once. But it may be one that is about to be
            # cancelled, as it was the first time. The sealed gate keeps it from acting.
            identity = identity._replace(closed=False)
        gate = OperationGate(owner.journal, self, identity, call.given)
        has_unstored = dispatcher.pure_results.has_unstored
        self.routine = task_scope.routine.fork(gate, self.provenance, has_unstored)
        if call.is_race:
            self.routine.idle_since = dispatcher.arrivals.idle_since
        elif call.has_own_record and not dispatcher.unvisited:  # Otherwise it may be a replay.
            dispatcher.arrivals.note_act(dispatcher.arrivals.now())
            # In a raced branch, core stores the lateness, where the race outside can find it.
            if call.starts_in_service and not dispatcher.is_raced:
                dispatcher.note_start(self.key)
        if call.is_ended_by_service and dispatcher.markers.late_starts and self.id is not None:
            dispatcher.late_starts.expect(self, short_id(self.id))
        scope = task_scope.fork(self.routine, identity, task_scope.count)
        if self.is_cancellable:
            scope.belongs_to_task = True
            self.routine.is_cancellable = call.winds_up_inside
            self.routine.must_store_starts = not call.winds_up_inside
        self._fiber: OperationFiber | None = OperationFiber(self, call, gate, scope)

    def _take_place_in_order(self, call: OperationCall) -> None:
        """Count the call, and set the id and the attributes of an `Event`."""
        dispatcher = self.dispatcher
        numbering = self.numbering
        dispatcher.call_count += 1
        numbering.operation_count += 1
        self.call_number = dispatcher.call_count
        self.enclosing = self.owner.enclosing
        if call.is_ended_by_service:
            self.source = Source.SERVICE
        else:
            self.source = Source.SDK

        if call.has_own_record:
            self.id = numbering.scope.next_id
            self.key = short_id(self.id)
        else:
            self.id = call.awaited_id
            self.key = self._key_without_record()
        self.stable_hash = int(self.key, 16)

        if dispatcher.unvisited.shares_context and call.has_own_record and not self.enclosing:
            is_first_of_task = numbering.operation_count == 1 and numbering.creator is not None
            if is_first_of_task:
                dispatcher.markers.add_first_call(self.key)
                # If its arguments are refused, it never looks for its record.
                dispatcher.unvisited.strike_off(self.key)

    def _key_without_record(self) -> str:
        return short_key(self.numbering.key, self.numbering.operation_count)

    def start(self) -> None:
        """Run the operation until it first has to wait. On replay, that is often to its end."""
        fiber = self._fiber
        assert fiber is not None
        self.dispatcher.order.expect(self)
        self._move_to(State.RUNNING)
        self.is_starting = True
        fiber.resume()
        self.is_starting = False
        if self.is_race and self.dispatcher.is_replaying:
            self._note_running_timeout()
        # An operation takes its position before it first waits, so the task can go on from there.
        task_scope = self.numbering.scope
        task_scope.catch_up(fiber.scope)
        task_scope.routine.join(self.routine)

    def _move_to(self, state: State) -> None:
        self.dispatcher.operations.move(self, self.state, state)
        if self.state in _WAITING_FOR_SERVICE:
            self.dispatcher.late_starts.note_unparked(self)
        elif state in _WAITING_FOR_SERVICE and self.suspension is not None:
            # In a worker process, a read through the gate would pause the fiber between two states,
            # where nothing can wake it or stop it.
            journal = self.dispatcher.journal.shared
            self.dispatcher.late_starts.note_parked(self, self.suspension.awaits, journal)
        self.state = state
        if state is not State.RUNNING:
            self.dispatcher.wake()

    # Being held or parked.

    def is_caller_in_fiber(self) -> bool:
        """Return whether the running code is in this operation's own fiber."""
        return self._fiber is not None and current_fiber() is self._fiber

    def pause_as(self, state: State) -> None:
        """Pause the fiber, from inside it, as HELD or PARKED until `unpause` is called."""
        fiber = self._fiber
        assert fiber is not None
        # It may have been stopped while it was reading the history. Nothing would wake it then.
        is_stopped = self.stop is not Stop.NONE and not self.is_finishing_undo
        if is_stopped and (self.stop is Stop.DROPPED or state is State.PARKED):
            return
        self._move_to(state)
        fiber.wakeup = self.get_loop().create_future()
        fiber.wait(fiber.wakeup)

    def unpause(self) -> None:
        """Have the fiber go on soon, if it is held or parked."""
        if self.state in (State.HELD, State.PARKED):
            assert self._fiber is not None
            assert self._fiber.wakeup is not None
            if self.state is State.PARKED:  # It has an answer, whose time it has yet to read.
                self.was_woken = True
                self.work_began = 0.0
            self._move_to(State.RUNNING)
            self._fiber.wakeup.set_result(None)

    def release(self) -> None:
        """Let the operation act, if it is still held."""
        if self.state is State.HELD:
            assert self._fiber is not None
            self._fiber.gate.is_admitted = True
            self.awaits_turn = False
            self.unpause()

    def refusal_if_context_finished(self) -> Abort | None:
        """Return the signal that fails the run, if this waits in a context that has finished."""
        scope = self.owner.scope
        if not scope.identity.closed:
            return None
        error = NonDeterminismError(
            f"{self.title}: the history has no end for it, but {scope} has finished. "
            "A handler must make the same operations in every invocation."
        )
        return Abort(error)

    # The async function of a child context.

    def enter_body(self, body: ChildBody) -> None:
        """Make the start of the function an event, unless the operation has been stopped."""
        self._body = body
        self._move_to(State.IN_BODY)
        if self.stop is Stop.DROPPED:
            body.halt(Abandoned())
        elif self.stop is Stop.CANCELLED and not self.routine.undo_id:
            body.cancel()
        else:
            self.dispatcher.order.note_ready(body)

    def note_body_over(self) -> None:
        """Count as running again, since closing the function's nursery needs no further event."""
        if self.state is State.IN_BODY:
            self._stand_where_tasks_stand()
            self._move_to(State.RUNNING)

    @property
    def is_closing_body(self) -> bool:
        """Whether, if it is running, it waits for what its function has left behind."""
        return self._body is not None

    def leave_body(self) -> None:
        """Go on in the fiber, now that the function's nursery has closed."""
        assert self._fiber is not None
        self.note_body_over()  # A loop that is closing may have cut the nursery short.
        self._body = None
        self._fiber.gate.note_body_ended()

    # Ending.

    def on_fiber_end(self, ending: Ending) -> None:
        """Sort out how the blocking operation ended: with an outcome, or with a signal."""
        fiber = self._fiber
        assert fiber is not None
        self.numbering.scope.catch_up(fiber.scope)
        self._count_pure_results(fiber)

        error = ending.error
        is_stopped = self.stop is not Stop.NONE
        if isinstance(error, Suspend) and not is_stopped:
            self.suspension = error
            self._move_to(State.UNWOUND)
            return

        self._move_to(State.ENDED)
        if error is None or isinstance(error, Exception | Cancelled | ContinueAsNew):
            has_seen_more = self.provenance.seen is not self.seen_at_start
            if fiber.error_being_handled is not None and has_seen_more:
                self.provenance.note_handling(fiber.error_being_handled)
            if isinstance(error, DurableError | Cancelled | ContinueAsNew):
                error.__traceback__ = None  # These frames are ours. The user's are in a note.
            if isinstance(error, Cancelled) and self.dispatcher.wind_up is not None:
                # However late it has stored that end, it goes before a timeout that came since.
                self.routine.note_answer(self.dispatcher.wind_up.requested_at() or 0)
        else:
            # No other signal reaches a task. Unless our stopping caused it, it ends them all.
            is_expected = is_stopped and isinstance(error, Suspend | Abandoned)
            if is_expected:
                # The routine keeps its signal, which must not keep the fiber's frames alive.
                error.__traceback__ = None
                error.__context__ = None
            else:
                self.dispatcher.halt(error)
            ending = Ending(error=asyncio.CancelledError())
        self._set_ending(ending)

    def _count_pure_results(self, fiber: OperationFiber) -> None:
        pure_results = self.dispatcher.pure_results
        if self.routine.has_unstored:
            pure_results.seen_count += 1
        elif fiber.pure_results_at_start > pure_results.stored_count:
            # If any results were unstored when the operation began, it has stored them.
            pure_results.stored_count = fiber.pure_results_at_start

    def _set_ending(self, ending: Ending) -> None:
        """Keep the outcome, and make it a ready event if anybody still waits for it."""
        fiber = self._fiber
        assert fiber is not None
        # A gather keeps thousands of operations, and the garbage collector walks all they hold.
        self._fiber = None
        self.routine.journal = self.owner.journal
        self.routine.active = None
        self.ending = ending
        self.owner.on_operation_end(self)
        if self.stop is not Stop.NONE and self.is_child_context:
            self._give_up_inboxes(fiber)
        for waiting in fiber.next_to_wake:
            waiting.unpause()
        if self.stop is Stop.DROPPED:
            return
        if self.stop is Stop.CANCELLED and not self.is_child_context:
            return

        order = self.dispatcher.order
        if fiber.call.has_own_record and fiber.scope.count == fiber.count_at_start:
            # Its arguments were refused, so the task's next call will get this position and key.
            order.forget(self)
            self.id = None
            self.key = self._key_without_record()
            order.expect(self)
        if self.routine.answered_at or self.key in self.dispatcher.markers.arrivals:
            self._order_end_by_answer()
        order.note_ready(self)

    def deliver(self) -> None:
        """Complete the future, which wakes the tasks that await it."""
        assert self.ending is not None
        self.numbering.scope.routine.join(self.routine)
        if self.id is not None and not self._is_pure:  # A pure step may have no record yet.
            self.dispatcher.timers.clock.note_end(self.id)
        self._move_tasks_on()
        if self.done():
            return

        error = self.ending.error
        if self.stop is Stop.CANCELLED or isinstance(error, asyncio.CancelledError):
            asyncio.Future.cancel(self)
        elif error is None:
            self.set_result(self.ending.value)
        else:
            if isinstance(error, StopIteration):  # A future refuses to hold one.
                error = RuntimeError(error)
            elif isinstance(error, Cancelled):
                self.numbering.note_cut_short()
            self.set_exception(error)
            # This keeps asyncio from logging an error that nobody reads. The nursery sees to those.
            asyncio.Future.exception(self)
        self.pass_provenance_to_waiters()
        self.owner.on_operation_delivered(self)

    @property
    def continues_as_new(self) -> bool:
        """Whether it is a call of `continue_as_new` whose arguments have been accepted."""
        return self.ending is not None and isinstance(self.ending.error, ContinueAsNew)

    def pass_provenance_to(self, task: DurableTask) -> None:
        if self.is_child_context or not self.cancelled():
            super().pass_provenance_to(task)
        if self.ending is not None and self.ending.error is not None:
            task.numbering.errors_seen += 1

    # Undoing that outlasts cancelling. See undoing.py.

    @property
    def is_owner_over(self) -> bool:
        return self.owner.is_over

    @property
    def is_finishing_undo(self) -> bool:
        """Whether it may act and wait, although it has been stopped."""
        return self._fiber is not None and self._fiber.is_undoing_only and not self.owner.is_over

    @property
    def may_outlast_cancelling(self) -> bool:
        """Whether it may yet have to wait for undo steps, once it is stopped."""
        fiber = self._fiber
        if fiber is None or not fiber.call.may_hold_undo:
            return False
        return self._body is None or bool(fiber.open_marks())

    def wake_at_end(self, waiting: "OperationFuture") -> None:
        """Have a parked operation go on once this one has ended."""
        assert self._fiber is not None
        self._fiber.next_to_wake += (waiting,)

    # Stopping.

    @property
    def is_cancelling(self) -> bool:
        return self.stop is not Stop.NONE

    def cancel(self, msg: Any = None) -> bool:
        """Cancel the operation, as the table at the top of this module shows."""
        if self.done():
            return False
        owner = self.owner
        if not owner.is_over:
            self.dispatcher.format1.note_cancellation()
        if owner.is_over or (owner.is_closing and not self.is_child_context):
            self.drop()
            return True

        if self.stop is Stop.NONE:
            self.stop = Stop.CANCELLED
            if self._fiber is not None:
                self._fiber.gate.latch.is_stopping = True
                self._note_cancelled(self._fiber)
                self._stop_work()
            if self.is_child_context:
                return True  # Like a task, it cleans up first. A second cancelling does not wait.
            self.dispatcher.order.forget(self)
        return asyncio.Future.cancel(self, msg)

    def drop(self) -> None:
        """Give the operation up, because its context is closing. If it is running, it runs on."""
        self._give_up()
        asyncio.Future.cancel(self)

    def fail_as_cancelled(self) -> None:
        """Give the operation up because the run is cancelled, and raise that in its awaiters."""
        self._give_up()
        self.is_awaited = True
        self.numbering.note_cut_short()
        self.set_exception(Cancelled())
        asyncio.Future.exception(self)  # This keeps asyncio from logging it if nobody reads it.
        self.owner.on_operation_delivered(self)

    def _give_up(self) -> None:
        self.stop = Stop.DROPPED
        self.dispatcher.late_starts.note_unparked(self)
        if self._fiber is not None:
            self._give_up_inboxes(self._fiber)
        self.dispatcher.order.forget(self)
        if self._body is not None:
            self._body.halt(Abandoned())
        elif self.state is not State.RUNNING:
            self._stop_work()

    def _note_cancelled(self, fiber: OperationFiber) -> None:
        has_async_function = self._body is not None or fiber.gate.has_body_ended
        if has_async_function and self.id is not None:
            self.dispatcher.cancelled_inboxes.note_cleaning_up(self.id)
        else:
            self._give_up_inboxes(fiber)

    def _give_up_inboxes(self, fiber: OperationFiber) -> None:
        cancelled = self.dispatcher.cancelled_inboxes
        if fiber.gate.inner_context_ids is not None:
            cancelled.give_up(fiber.gate.inner_context_ids)
        elif fiber.call.has_own_record and self.id is not None:
            cancelled.give_up([self.id])

    def spare_steps(self) -> None:
        """Let the async steps that are running in it finish, even if it is cancelled."""
        if self._fiber is not None:
            self._fiber.is_spared = True
        if self._body is not None:
            self._body.spare_steps()

    def interrupt_steps(self) -> None:
        """Cancel the coroutines of the async steps that are running in it, spared or not."""
        if self.provenance.undoes and self._fiber is not None and not self._fiber.gate.failure:
            return  # An undo step that can still be stored would only have to run again.
        if self._body is not None:
            self._body.interrupt_steps()
        elif self._fiber is not None:
            self._fiber.cancel()

    def _stop_work(self) -> None:
        """Make whatever the operation is doing notice that `stop` has been set."""
        if self.is_finishing_undo:
            return
        is_in_undo_step = bool(self.routine.undo_id) and not self.owner.is_over
        if self._body is not None:
            if not is_in_undo_step:
                self._body.cancel()
        elif self.state is State.UNWOUND:
            assert self._fiber is not None
            if self._fiber.call.may_hold_undo and not self.owner.is_over:
                self._fiber.log_open_marks()  # Its fiber has ended, so nothing can finish them.
            self._move_to(State.ENDED)
            self._set_ending(Ending(error=asyncio.CancelledError()))
        elif self.state is not State.ENDED:
            assert self._fiber is not None
            if not self._fiber.is_spared and not is_in_undo_step:
                self._fiber.cancel()
            self.unpause()

    def receive(self, **_options: object) -> NoReturn:
        """Explain the mistake of `ctx.inbox(name).receive()`, which is right in plain code."""
        raise UsageError(
            f"{self.title} has not been awaited, so it has no receive(). "
            "Write `inbox = await ctx.inbox(name)`, and then `await inbox.receive()`."
        )

    # Passing for a coroutine, so that `create_task`, task groups and anyio accept it.

    def __await__(self) -> Generator[Any, None, Any]:
        self.dispatcher.current_task(self.title)  # It raises if the wrong code awaits this.
        return super().__await__()

    def close(self) -> None:
        """Cancel the operation. A task group calls this on a coroutine that it refuses."""
        self.cancel()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # anyio starts only coroutines, while `asyncio.wait` refuses them. So only anyio sees one.
        if internals.is_instance_check_by_anyio():
            return Coroutine
        return type(self)

    def __repr__(self) -> str:
        return f"<{self.title}>"
