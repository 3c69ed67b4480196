"""A step runs a function, and stores what it returns."""

import time
from functools import partial
from typing import Any

from durable_core._basics.calling import require_callable
from durable_core._basics.errors import StepError, StepInterruptedError
from durable_core._engine.scope import Scope
from durable_core._history.facts import Role
from durable_core._history.ids import Kinds
from durable_core._history.records import Outcome, Update
from durable_core._operations.attempt import StepPlan, StepSlot, Verdict


def step(
    scope: Scope, plan: StepPlan, name: str | None, at_most_once: bool = False, pure: bool = False
) -> Any:
    require_callable(plan.fn, "A step")
    if pure and at_most_once:
        raise ValueError(
            "A step cannot be both pure and at_most_once: a pure one may run twice. "
            "If it has an effect, leave out pure."
        )
    slot = StepSlot.reserve(scope, Kinds.STEP, name)
    if outcome := slot.recall():
        _hand_over(slot, outcome)
        return slot.decode(plan.serde, outcome.text)

    began = time.monotonic()
    role: Role | None = None
    attempt = partial(slot.run_attempt, plan)
    if at_most_once:
        role, attempt = "at_most_once", partial(_attempt_once, slot, plan)
    elif pure:
        role = "pure"
    updates, outcome = slot.drive(attempt, partial(_announce, slot, role), waits=True)
    if pure:
        slot.routine.post_pure(*updates, began=began)
    else:
        slot.routine.commit(*updates)
    _hand_over(slot, outcome)
    return slot.result


def _hand_over(slot: StepSlot, outcome: Outcome) -> None:
    slot.hand_over()
    if outcome.error is not None:
        raise slot.blame(StepError.as_raised(outcome.error, slot.identity.path)) from None


def _attempt_once(slot: StepSlot, plan: StepPlan) -> Verdict:
    if not slot.was_interrupted or slot.was_killed(plan):
        return slot.run_attempt(plan)
    interrupted = StepInterruptedError(
        f"{slot.identity.path} was interrupted during attempt {slot.attempt}. It is at-most-once, "
        "so that attempt was not run again; it may or may not have had its effect."
    )
    return slot.judge(interrupted, plan)


def _announce(slot: StepSlot, role: Role | None) -> list[Update]:
    """Store what must be stored before the attempt. Returns a START that can wait for its end."""
    routine, start = slot.routine, slot.opening(role)
    invocation = routine.invocation
    must_wait = role == "at_most_once" or routine.has_unstored
    if start and not routine.is_branch:
        # The first START of an invocation is sent at once, so that a crash loop is visible.
        must_wait = must_wait or invocation.announce_steps or not invocation.has_run_step
        invocation.has_run_step = True
    if must_wait and role != "pure":
        routine.commit(*start)
    elif start and invocation.announce_steps:
        routine.journal.post(*start)
    else:
        return start
    return []
