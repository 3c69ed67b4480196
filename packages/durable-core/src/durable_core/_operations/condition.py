"""`ctx.wait_for_condition`: a step whose retries carry a state from one check to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from durable_core._basics.calling import bind, require_callable
from durable_core._basics.delays import PollStrategy, whole_seconds
from durable_core._basics.errors import ConditionError
from durable_core._basics.failure import Failure
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kinds
from durable_core._history.records import Outcome, Update
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._operations.step import StepSlot, Verdict
from durable_core._serde import Serde
from durable_core._serde.storage import needs_fetching

S = TypeVar("S")


def wait_for_condition(
    scope: Scope,
    check: Callable[..., Any],
    initial: S,
    poll: PollStrategy[S],
    name: str | None,
    serde: Serde[S] | None,
) -> S:
    """Run `check` until `poll` returns no further delay, and return the last state."""
    require_callable(check, "wait_for_condition")
    slot = StepSlot.reserve(scope, Kinds.CONDITION, name)
    routine = slot.routine
    path = slot.identity.path
    # If the latest state has gone to a blob, it is kept here so that it need not be fetched again.
    large_state: list[S] = []

    def announce() -> list[Update]:
        routine.store_pure_results()
        return slot.opening()  # START erases the stored state, so it travels with the new one.

    def attempt() -> Verdict:
        number = slot.attempt
        state = initial
        if slot.record and number > 1:
            state = slot.decode(serde, slot.record.result)
        try:
            returned = slot.call(bind(check, state, extra=number))
            text, state = slot.encode(serde, returned)
            slot.fit(text)
            delay = routine.call(None, partial(poll, state, number))
            seconds = None if delay is None else whole_seconds(delay, "A polling delay")
        except Exception as error:
            return Verdict(Outcome(error=Failure.capture(error, path).to_wire()))
        # Any other state is decoded afresh, since poll may have changed it.
        large_state.clear()
        if needs_fetching(text):
            large_state.append(state)
        return Verdict(Outcome(text), seconds)

    digest = watch_for_edits(slot, check)
    outcome = slot.recall()
    if outcome is None:
        updates, outcome = slot.drive(attempt, announce, waits=True)
        if digest is not None and outcome.error is None:
            updates[-1].facts["Step"] = digest.fact(has_run=True)
        routine.commit(*updates)
    slot.hand_over()
    if outcome.error is not None:
        raise slot.blame(ConditionError(Failure.from_wire(outcome.error, path)))
    if large_state:
        return large_state[0]
    return slot.decode(serde, outcome.text)
