"""A step runs a function, and stores what it returns."""

import time
from typing import Any

from durable_core._basics.calling import require_callable
from durable_core._basics.errors import StepError, StepInterruptedError
from durable_core._engine.scope import Scope
from durable_core._history.records import Update
from durable_core._operations.attempt import StepPlan, StepSlot
from durable_core.service import Status


def step(
    scope: Scope, plan: StepPlan, name: str | None, at_most_once: bool = False, pure: bool = False
) -> Any:
    require_callable(plan.fn, "A step")
    if pure and at_most_once:
        raise ValueError(
            "A step cannot be both pure and at_most_once: a pure one may run twice. "
            "If it has an effect, leave out pure."
        )
    slot = StepSlot.reserve(scope, StepSlot.KIND, name)
    strand, path = slot.strand, slot.identity.path
    if at_most_once and (survey := strand.invocation.survey):
        survey.at_most_once.add(slot.identity.id)
    if outcome := slot.recall():
        if outcome.error is not None:
            raise StepError.as_raised(outcome.error, path)
        return slot.decode(plan.serde, outcome.text)

    strand.go_live()  # the history holds no end for it, so an attempt is due
    began = time.monotonic()
    unsent_start = _announce(slot, at_most_once, pure)
    if at_most_once and slot.was_interrupted and not slot.was_killed(plan):
        interrupted = StepInterruptedError(
            f"{path} was interrupted during attempt {slot.attempt}. It is at-most-once, "
            "so that attempt was not run again; it may or may not have had its effect."
        )
        verdict, result = slot.judge(interrupted, plan), None
    else:
        verdict, result = slot.run_attempt(plan)

    ending = slot.ending(*verdict)
    if verdict.delay is not None:
        strand.commit(*unsent_start, ending)
        raise slot.suspend(Status.PENDING)
    if pure:
        strand.post_pure(*unsent_start, ending, began=began)
    else:
        strand.commit(*unsent_start, ending)
    if verdict.outcome.error is not None:
        raise StepError.as_raised(verdict.outcome.error) from None
    return result


def _announce(slot: StepSlot, at_most_once: bool, pure: bool) -> list[Update]:
    """Store what must be stored before the attempt. Returns a START that can wait for its end."""
    strand, start = slot.strand, slot.opening()
    invocation = strand.invocation
    must_wait = at_most_once or strand.has_unstored
    if start and not strand.is_branch:
        # The first START of an invocation is sent at once, so that a crash loop is visible.
        must_wait = must_wait or invocation.announce_steps or not invocation.has_run_step
        invocation.has_run_step = True
    if must_wait and not pure:
        strand.commit(*start)
    elif start and invocation.announce_steps:
        strand.journal.post(*start)
    else:
        return start
    return []
