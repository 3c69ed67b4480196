"""wait_for_condition is a step whose retries carry a state from one check to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from durable_core._basics.calling import bind, require_callable
from durable_core._basics.durations import whole_seconds
from durable_core._basics.errors import ConditionError
from durable_core._basics.failure import Failure
from durable_core._basics.retry import PollStrategy
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kind
from durable_core._history.records import Outcome
from durable_core._operations.attempt import StepSlot
from durable_core._serde import Serde
from durable_core._serde.storage import needs_fetching
from durable_core.service import Status

S = TypeVar("S")

CONDITION = Kind("STEP", "WaitForCondition", "wait_for_condition")


def wait_for_condition(
    scope: Scope,
    check: Callable[..., Any],
    initial: S,
    poll: PollStrategy[S],
    name: str | None,
    serde: Serde[S] | None,
) -> S:
    require_callable(check, "wait_for_condition")
    slot = StepSlot.reserve(scope, CONDITION, name)
    strand, path = slot.strand, slot.identity.path
    if outcome := slot.recall():
        if outcome.error is not None:
            raise ConditionError(Failure.from_wire(outcome.error, path))
        return slot.decode(serde, outcome.text)

    strand.go_live()
    strand.store_pure_results()
    # START erases the stored state, so it travels with the new one.
    attempt, start = slot.attempt, slot.opening()
    state = slot.decode(serde, slot.record.result) if slot.record and attempt > 1 else initial
    try:
        text, state = slot.encode(serde, slot.call(bind(check, state, extra=attempt)))
        slot.fit(text)
        delay = strand.call(None, partial(poll, state, attempt))
        seconds = None if delay is None else whole_seconds(delay, "A polling delay")
    except Exception as error:
        wire = Failure.capture(error, path).to_wire()
        strand.commit(*start, slot.ending(Outcome(error=wire)))
        raise ConditionError(Failure.from_wire(wire)) from None
    strand.commit(*start, slot.ending(Outcome(text), seconds))
    if seconds is not None:
        raise slot.suspend(Status.PENDING)
    return state if needs_fetching(text) else slot.decode(serde, text)  # poll may have changed it
