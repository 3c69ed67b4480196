"""`ctx.wait` and `ctx.wait_until`, which suspend until a timer in the service ends."""

from datetime import datetime

from durable_core._basics.delays import Duration, whole_seconds
from durable_core._basics.errors import LimitError
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import Kinds
from durable_core._history.records import Outcome, Record, Role, Update
from durable_core._operations.step import StepSlot
from durable_core.limits import DELAY_SECONDS
from durable_core.service import Status


def wait(scope: Scope, duration: Duration, name: str | None, role: Role | None = None) -> None:
    """Start a timer, unless an earlier invocation has, and suspend until it ends."""
    seconds = whole_seconds(duration, f"The wait {name!r}" if name else "A wait")
    slot = Slot.reserve(scope, Kinds.WAIT, name)
    record = slot.record
    if record is None:
        record = slot.start(wait_opening(slot, seconds, role))
    _await_timer(slot, record)


def has_moment_passed(scope: Scope, when: datetime) -> bool:
    """Return whether a `wait_until` at the scope's next position has nothing to wait for."""
    if not isinstance(when, datetime):
        raise TypeError(f"wait_until takes a datetime, not {when!r}. For a duration, use wait.")
    if when.utcoffset() is None:
        raise ValueError(f"wait_until needs a time zone, as in datetime.now(UTC), but got {when}.")
    routine = scope.routine
    stored = routine.journal.get(scope.next_id)
    if stored is None:
        return when.timestamp() <= routine.invocation.now()
    return stored.operation["Type"] == Kinds.PAST_WAIT.type


def wait_until(scope: Scope, when: datetime, name: str | None) -> None:
    """Wait for a moment. One that has passed is stored as a step, since a WAIT takes a second."""
    routine = scope.routine
    if has_moment_passed(scope, when):
        _record_past_wait(StepSlot.reserve(scope, Kinds.PAST_WAIT, name), when)
        return

    slot = Slot.reserve(scope, Kinds.WAIT, name)
    if slot.record is None:
        if when.timestamp() - routine.invocation.now() > DELAY_SECONDS:
            # Replay would not raise this again once the moment is near, so it cannot be caught.
            message = (
                f"{slot.identity.path} would wait until {when}, but an execution lasts at most 366 "
                "days. Wait for an earlier moment, and then call ctx.continue_as_new."
            )
            raise routine.abort(LimitError(message))
        routine.go_live()
        seconds = whole_seconds(max(0, when.timestamp() - routine.invocation.now()))
        # Its end does not depend on when it starts, so it stores no lateness (see late_starts.py).
        routine.commit(wait_opening(slot, seconds))
    _await_timer(slot, slot.reread())


def _record_past_wait(slot: StepSlot, when: datetime) -> None:
    """Store a `wait_until` whose moment has passed, so that replay does not wait either."""
    routine = slot.routine
    if slot.recall() is None:
        routine.go_live()
        routine.commit(*slot.opening("pure"), slot.ending(Outcome("null")))
    if routine.answered_at or routine.raced_from:
        # Suppose that a branch is answered at 10:00 and then waits until 11:00, but the run is only
        # resumed at 15:00. In a race, the branch must count as having gone on at 11:00, as it would
        # have in a run that was resumed at once.
        routine.note_answer(1000 * when.timestamp())
    slot.hand_over()


def _await_timer(slot: Slot, record: Record) -> None:
    record = slot.await_end(record)
    if record.status != Status.SUCCEEDED:
        raise slot.unexpected(record)
    slot.hand_over()


def wait_opening(slot: Slot, seconds: int, role: Role | None = None) -> Update:
    """Return the START of a timer."""
    return slot.starting(role, WaitOptions={"WaitSeconds": seconds})
