"""wait_for_condition is a step whose retries carry a state from one check to the next."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from durable_core._calling import bind, require_callable
from durable_core._durations import whole_seconds
from durable_core._errors import ConditionError
from durable_core._failure import Failure
from durable_core._operations.step import next_attempt, recall_step, retry_update
from durable_core._retry import PollStrategy
from durable_core._scope import Scope
from durable_core._serde import Serde
from durable_core._slot import Kind
from durable_core.service import Status

S = TypeVar("S")

CONDITION = Kind("STEP", "WaitForCondition", "wait_for_condition")


def wait_for_condition(
    scope: Scope,
    check: Callable[..., Any],
    initial: S,
    poll: PollStrategy[S],
    name: str | None,
    serde: Serde[S],
) -> S:
    require_callable(check, "wait_for_condition")
    slot = scope.reserve(CONDITION, name)
    strand, path = slot.strand, slot.place.path
    if outcome := recall_step(slot):
        if outcome.error is not None:
            raise ConditionError(Failure.from_wire(outcome.error, path))
        return slot.decode(serde, outcome.text)

    strand.go_live()
    # START erases the stored state, so it travels with the new one.
    attempt, start = next_attempt(slot)
    state = slot.decode(serde, slot.record.result) if slot.record and attempt > 1 else initial
    try:
        text = slot.fit(slot.encode(serde, strand.call(None, bind(check, state, extra=attempt))))
        delay = strand.call(None, partial(poll, slot.decode(serde, text), attempt))
        seconds = None if delay is None else whole_seconds(delay, "A polling delay")
    except Exception as error:
        wire = Failure.capture(error, path).to_wire()
        strand.journal.commit(*start, slot.update("FAIL", Error=wire))
        raise ConditionError(Failure.from_wire(wire)) from None
    if seconds is None:
        strand.journal.commit(*start, slot.update("SUCCEED", Payload=text))
        return slot.decode(serde, text)
    strand.journal.commit(*start, retry_update(slot, seconds, Payload=text))
    raise slot.suspend(Status.PENDING)
