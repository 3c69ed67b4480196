"""The journal as one operation's fiber sees it. This is where blocking code meets the dispatcher.

Core's operations know nothing of tasks. But each of them uses its journal in the same sequence,
and that gives us the places at which to step in:

    the operation calls    because                           and the gate
    get                    it looks for its record           strikes that record off as visited
    check                  it is about to do something new   holds it until it may act
    post, commit           it writes                         holds it until it may act
    wait_in_place          it has to wait for the service    parks it until a record changes

An operation that has seen a new answer must be admitted again, when it is that answer's turn.
"""

import shlex
from collections.abc import Mapping
from functools import partial
from typing import Protocol

from durable_core import NonDeterminismError
from durable_core.extend.operations import (
    Identity,
    Kinds,
    Record,
    Routine,
    StepSlot,
    Suspend,
    Update,
    find_taker,
    short_id,
)
from durable_core.service import Status
from durable_parallel._asyncio.dispatcher import Dispatcher
from durable_parallel._asyncio.fibers import FiberGate
from durable_parallel._asyncio.given import GivenValues
from durable_parallel._asyncio.order import Event
from durable_parallel._asyncio.states import State, Stop
from durable_parallel._journal.gate import Abandoned


class GatedOperation(Protocol):
    """What a gate needs of its operation."""

    dispatcher: Dispatcher
    id: str | None
    enclosing: tuple[Event, ...]
    key: str
    is_child_context: bool
    is_cancellable: bool
    is_race: bool
    is_refused: bool
    winds_up_inside: bool
    routine: Routine
    stop: Stop
    suspension: Suspend | None
    follows_retry: bool
    answered_at: float
    awaits_turn: bool

    @property
    def is_finishing_undo(self) -> bool: ...
    def moment_in_race(self) -> float | None: ...
    def ended_at(self) -> float: ...
    def due_time(self) -> float: ...
    def note_work(self) -> None: ...
    def note_new_answer(self) -> None: ...
    def is_caller_in_fiber(self) -> bool: ...
    def pause_as(self, state: State) -> None: ...
    def unpause(self) -> None: ...


class OperationGate(FiberGate):
    """Holds one operation back until it may act, and parks it while it waits for the service."""

    def __init__(
        self,
        journal: FiberGate,
        operation: GatedOperation,
        identity: Identity,
        given: GivenValues | None,
    ) -> None:
        """`identity` is that of the context in which the operation was called."""
        super().__init__(journal)
        self.is_admitted = False
        """Whether the order that led to the operation is stored, so that it need not wait again."""
        self._has_acted = False
        self.has_body_ended = False
        self.inner_context_ids: set[str] | None = None
        """If the operation is a virtual context, the contexts that its plain code has entered."""
        if operation.is_child_context and operation.id is None:
            self.inner_context_ids = set()
        self._operation = operation
        self._identity = identity
        self._given = given

    def note_body_ended(self) -> None:
        """Note that a child context's async function has ended.

        Its result rests on the order of the events inside it, so it must be admitted anew.
        """
        self.has_body_ended = True
        self.is_admitted = False

    def get(self, id: str) -> Record | None:
        if self._operation.dispatcher.is_replaying:
            self._note_visit(short_id(id))
        record = super().get(id)
        if self.inner_context_ids is not None:
            self._note_if_inner_context(self.inner_context_ids, id, record)
        if record is not None and self._given is not None and id == self._operation.id:
            self._check_given(self._given, record)
        return record

    def arrival_of(self, record: Record) -> float:
        """Return the time by which an operation that has ended counts in a race."""
        arrivals = self._operation.dispatcher.markers.arrivals
        return arrivals.get(short_id(record.operation["Id"]), record.ended_at)

    def moment_in_race(self) -> float | None:
        return self._operation.moment_in_race()

    def check(self) -> None:
        if not self.is_sealed:  # A sealed gate refuses anything new, so there is no turn to await.
            self._await_admission(is_new_work=True)
        super().check()

    def post(self, *updates: Update) -> None:
        # A batch posts nothing, just to wait here before it starts its branches.
        self._await_admission(is_new_work=not updates)
        if not updates and self._operation.is_caller_in_fiber():
            self._await_cancelled_inboxes(None)  # A branch cannot wait for that by itself.
            self._operation.note_work()
        self._add_given(updates)
        super().post(*updates)

    def commit(self, *updates: Update) -> None:
        if updates:
            self._await_admission(is_new_work=False)
            taker = find_taker(updates)
            if taker is not None and self._operation.is_caller_in_fiber():
                self._prepare_to_take_messages(taker)
        self._add_given(updates)
        super().commit(*updates)

    def wait_in_place(self, awaits: Mapping[str, str]) -> bool:
        """Park until one of these records changes. Return False if the operation must unwind."""
        operation = self._operation
        if operation.stop is not Stop.NONE or not awaits or not operation.is_caller_in_fiber():
            return False
        self.park(Suspend(awaits))
        return operation.stop is Stop.NONE

    def park(self, suspension: Suspend) -> None:
        """Pause until a record that `suspension` awaits changes, or the operation is stopped."""
        operation = self._operation
        operation.suspension = suspension
        if not suspension.out_of_time:
            shared_loop = operation.dispatcher.shared_loop
            wake = partial(shared_loop.call_from_any_thread, operation.unpause)
            self.watch(suspension.awaits, wake)
        operation.pause_as(State.PARKED)

    def _prepare_to_take_messages(self, update: Update) -> None:
        """Wait until an inbox may open, or a `recurse` may start."""
        # A task that has just been cancelled may have yet to pass that on to its child context.
        # Held operations are released only once all tasks are blocked.
        self.is_admitted = False
        self._operation.pause_as(State.HELD)
        self._await_admission(is_new_work=True)
        name = None
        if update.wire.get("SubType") == Kinds.MESSAGE.subtype:
            name = update.wire["Name"]
        self._await_cancelled_inboxes(name)

    def _await_cancelled_inboxes(self, name: str | None) -> None:
        """Park while a cancelled child context cleans up, and has an inbox of this or any name.

        Afterwards the journal knows of every cancellation so far.
        """
        operation = self._operation
        cancelled = operation.dispatcher.cancelled_inboxes
        own_contexts = [getattr(outer, "id", None) for outer in operation.enclosing]
        while True:
            holder_id = cancelled.find_holder(name, own_contexts)
            if holder_id is not None:
                cancelled.call_when_given_up(holder_id, operation.unpause)
                operation.suspension = Suspend({})
                operation.pause_as(State.PARKED)
            elif not cancelled.unconfirmed or self.is_sealed:
                return
            self.is_admitted = False
            self._await_admission(is_new_work=True)

    def _note_if_inner_context(self, ids: set[str], id: str, record: Record | None) -> None:
        """Note an id that the code has looked up, unless it is that of a context around it."""
        is_unfinished = record is None or record.status == Status.STARTED
        if is_unfinished and id != self._identity.id:
            ids.add(id)

    def _await_admission(self, is_new_work: bool) -> None:
        """Pause until the operation may act. Raise `Abandoned` if it is stopped first."""
        operation = self._operation
        has_new_answer = operation.routine.answered_at != operation.answered_at
        if has_new_answer and operation.is_caller_in_fiber():
            operation.note_new_answer()
            self.is_admitted = False
        # A batch's branches write here from their own fibers and threads. It was admitted for them.
        if self.is_admitted or not operation.is_caller_in_fiber():
            return

        # A cancelled child context whose function has ended must still store how it ended.
        ignores_cancelling = self.has_body_ended and not is_new_work
        while True:
            stop = operation.stop
            if stop is not Stop.NONE and operation.is_finishing_undo:
                stop = Stop.NONE
            if stop is Stop.DROPPED:
                raise Abandoned
            if stop is Stop.CANCELLED and not ignores_cancelling:
                raise Abandoned
            if operation.is_cancellable and is_new_work and self._is_too_late():
                self._park_for_good()
                continue
            if self.is_admitted or (operation.dispatcher.may_act and not operation.awaits_turn):
                break
            operation.pause_as(State.HELD)
        self.is_admitted = True
        self._has_acted = True
        cancelled = operation.dispatcher.cancelled_inboxes
        if cancelled.unconfirmed and operation.dispatcher.may_act:
            cancelled.confirm()

    def _is_too_late(self) -> bool:
        """Return whether the run is cancelled, and the operation would begin something."""
        operation = self._operation
        assert operation.dispatcher.wind_up is not None
        requested_at = operation.dispatcher.wind_up.requested_at()
        if requested_at is None or operation.stop is not Stop.NONE:
            return False
        if operation.id is None:
            return not operation.winds_up_inside
        record = super().get(operation.id)
        has_begun = self._has_acted or record is not None
        if operation.winds_up_inside:
            return not has_begun
        if operation.is_race:
            return not has_begun or operation.routine.answered_at > requested_at
        # A step that a crash has interrupted may have had its effect, so it is run to its end.
        return record is None or record.status != Status.STARTED

    def _park_for_good(self) -> None:
        """Park until the operation is stopped, as it will be by its notice of `Cancelled`."""
        operation = self._operation
        self.is_admitted = False
        operation.is_refused = True
        operation.dispatcher.late_starts.forget(operation)
        operation.suspension = Suspend({})
        operation.pause_as(State.PARKED)

    def _note_visit(self, key: str) -> None:
        operation = self._operation
        operation.dispatcher.unvisited.strike_off(key)
        if key in operation.routine.invocation.runner.reopened:
            operation.follows_retry = True
            operation.dispatcher.has_met_retry = True

    def _add_given(self, updates: tuple[Update, ...]) -> None:
        if self._given is not None and updates:
            updates[0].facts["Given"] = self._given.digest

    def _check_given(self, given: GivenValues, record: Record) -> None:
        """Fail the run if, after a retry, the stored result was computed from other values."""
        if record.status != Status.SUCCEEDED or not self._operation.dispatcher.has_passed_retry:
            return
        stored_digest = record.facts.get("Given")
        if stored_digest is None or given.matches(stored_digest):
            return

        path = record.facts["Path"]
        error = NonDeterminismError(
            f"{path} is stored for other values than its task now gives it. They may have come "
            "through a queue or a variable, from a task that the retry has changed. To run it "
            f"again, retry with --from {shlex.quote(path)}"
        )
        routine = self._operation.routine
        slot = StepSlot(routine, self._identity._replace(id=record.operation["Id"]))
        raise routine.abort(slot.blame(error))
