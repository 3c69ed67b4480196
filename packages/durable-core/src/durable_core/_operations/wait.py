"""A wait for a timer in the service, and a wait for a condition.

The second is a step whose retries carry a state from one check to the next.
"""

from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from durable_core._basics.calling import bind, require_callable
from durable_core._basics.delays import Duration, PollStrategy, whole_seconds
from durable_core._basics.errors import ConditionError, LimitError
from durable_core._basics.failure import Failure
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import Kinds
from durable_core._history.records import Outcome, Record, Role, Update
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._operations.step import StepSlot, Verdict
from durable_core._serde import Serde
from durable_core._serde.storage import needs_fetching
from durable_core.limits import DELAY_SECONDS
from durable_core.service import Status


def wait(scope: Scope, duration: Duration, name: str | None, role: Role | None = None) -> None:
    seconds = whole_seconds(duration, f"The wait {name!r}" if name else "A wait")
    slot = Slot.reserve(scope, Kinds.WAIT, name)
    _await_timer(slot, slot.record or slot.start(wait_opening(slot, seconds, role)))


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
        _pass_moment(StepSlot.reserve(scope, Kinds.PAST_WAIT, name), when)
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
        # Its end does not depend on when it starts, so no lateness is stored with it.
        routine.commit(wait_opening(slot, seconds))
    _await_timer(slot, slot.reread())


def _pass_moment(slot: StepSlot, when: datetime) -> None:
    routine = slot.routine
    if slot.recall() is None:
        routine.go_live()
        routine.commit(*slot.opening("pure"), slot.ending(Outcome("null")))
    if routine.answered_at or routine.raced_from:
        # Had the run been resumed at once, the wait might have ended then, and a race goes by that.
        routine.note_answer(1000 * when.timestamp())
    slot.hand_over()


def _await_timer(slot: Slot, record: Record) -> None:
    record = slot.await_end(record)
    if record.status != Status.SUCCEEDED:
        raise slot.unexpected(record)
    slot.hand_over()


def wait_opening(slot: Slot, seconds: int, role: Role | None = None) -> Update:
    return slot.starting(role, WaitOptions={"WaitSeconds": seconds})


S = TypeVar("S")


def wait_for_condition(
    scope: Scope,
    check: Callable[..., Any],
    initial: S,
    poll: PollStrategy[S],
    name: str | None,
    serde: Serde[S] | None,
) -> S:
    require_callable(check, "wait_for_condition")
    slot = StepSlot.reserve(scope, Kinds.CONDITION, name)
    routine, path = slot.routine, slot.identity.path
    fetched: list[S] = []

    def announce() -> list[Update]:
        routine.store_pure_results()
        return slot.opening()  # START erases the stored state, so it travels with the new one

    def attempt() -> Verdict:
        number = slot.attempt
        state = slot.decode(serde, slot.record.result) if slot.record and number > 1 else initial
        try:
            text, state = slot.encode(serde, slot.call(bind(check, state, extra=number)))
            slot.fit(text)
            delay = routine.call(None, partial(poll, state, number))
            seconds = None if delay is None else whole_seconds(delay, "A polling delay")
        except Exception as error:
            return Verdict(Outcome(error=Failure.capture(error, path).to_wire()))
        # Any other state is decoded afresh, since poll may have changed it.
        fetched[:] = [state] if needs_fetching(text) else []
        return Verdict(Outcome(text), seconds)

    digest = watch_for_edits(slot, check)
    if (outcome := slot.recall()) is None:
        updates, outcome = slot.drive(attempt, announce, waits=True)
        if digest is not None and outcome.error is None:
            updates[-1].facts["Step"] = digest.fact(has_run=True)
        routine.commit(*updates)
    slot.hand_over()
    if outcome.error is not None:
        raise slot.blame(ConditionError(Failure.from_wire(outcome.error, path)))
    return fetched[0] if fetched else slot.decode(serde, outcome.text)
