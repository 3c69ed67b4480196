"""A step runs a function, and stores what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from durable_core._calling import require_callable, takes_extra
from durable_core._classes import class_name
from durable_core._errors import StepError, StepInterruptedError
from durable_core._failure import Failure
from durable_core._ids import operation_id
from durable_core._record import Outcome, Update
from durable_core._retry import RetryStrategy, retry_delay
from durable_core._scope import Scope
from durable_core._serde import Serde
from durable_core._slot import Kind, Slot
from durable_core.service import ErrorObject, Status

if TYPE_CHECKING:
    from durable_core._logging import ReplayLogger

T = TypeVar("T")

STEP = Kind("STEP", "Step", "step")


@dataclass(frozen=True)
class StepInfo:
    attempt: int
    """Counted from 1. An interrupted at-least-once attempt keeps its number."""
    logger: "ReplayLogger"
    idempotency_key: str
    """The same for every attempt of this step, and for no other step or execution."""


def step(
    scope: Scope,
    fn: Callable[..., Any],
    name: str | None,
    retry: RetryStrategy,
    at_most_once: bool,
    serde: Serde[T],
) -> T:
    require_callable(fn, "A step")
    slot = scope.reserve(STEP, name)
    if outcome := recall_step(slot):
        if outcome.error is not None:
            raise StepError.as_raised(outcome.error, slot.place.path)
        return slot.decode(serde, outcome.text)

    strand = slot.strand
    strand.go_live()
    attempt, start = next_attempt(slot)
    if at_most_once and not start:
        interrupted = StepInterruptedError(
            f"{slot.place.path} was interrupted during attempt {attempt}. It is at-most-once, "
            "so that attempt was not run again; it may or may not have had its effect."
        )
        _fail(slot, [], interrupted, retry, attempt)
    start = _announce(slot, start, at_most_once)
    call = partial(fn, _info(slot, attempt)) if takes_extra(fn, 0) else fn
    try:
        value = strand.call(None, call)
    except Exception as error:
        _fail(slot, start, error, retry, attempt)
    text = slot.fit(slot.encode(serde, value))
    result = slot.decode(serde, text)  # first, so that an unreadable result is never stored
    strand.journal.commit(*start, slot.update("SUCCEED", Payload=text))
    return result


def recall_step(slot: Slot) -> Outcome | None:
    """How the step ended, or None if an attempt is due. Suspends during a retry delay."""
    if (record := slot.record) is None:
        return None
    match record.status:
        case Status.SUCCEEDED:
            return Outcome(record.result)
        case Status.FAILED:
            return Outcome(error=record.error)
        case Status.PENDING:
            raise slot.suspend(Status.PENDING)
        case Status.STARTED | Status.READY:
            return None
        case _:
            raise slot.unexpected(record)


def next_attempt(slot: Slot) -> tuple[int, list[Update]]:
    """The attempt's number and its START, which an interrupted attempt already has."""
    record = slot.record
    interrupted = record is not None and record.status == Status.STARTED
    return (record.attempts if record else 0) + 1, [] if interrupted else [slot.update("START")]


def retry_update(slot: Slot, delay: int, **fields: Any) -> Update:
    return slot.update("RETRY", StepOptions={"NextAttemptDelaySeconds": delay}, **fields)


def step_failure(error: Exception, path: str) -> ErrorObject:
    failure = Failure.capture(error, path)
    if failure.path != path:  # the function raised another operation's error
        failure = failure._replace(raised_as=class_name(StepError))
    return failure.to_wire()


def _announce(slot: Slot, start: list[Update], at_most_once: bool) -> list[Update]:
    """Send the START now if it must be seen, and return it if it can travel with the result."""
    strand = slot.strand
    invocation = strand.invocation
    if not start:
        return start
    if strand.is_branch and not at_most_once:
        if not invocation.announce_steps:
            return start
        strand.journal.post(*start)
    # The first START of an invocation is sent at once, so that a crash loop is visible.
    elif at_most_once or invocation.announce_steps or not invocation.has_run_step:
        invocation.has_run_step = True
        strand.journal.commit(*start)
    else:
        return start
    return []


def _fail(
    slot: Slot, start: list[Update], error: Exception, retry: RetryStrategy, attempt: int
) -> NoReturn:
    wire = step_failure(error, slot.place.path)
    delay = retry_delay(slot, retry, error, attempt)
    if delay is None:
        slot.strand.journal.commit(*start, slot.update("FAIL", Error=wire))
        raise StepError.as_raised(wire) from None
    slot.strand.journal.commit(*start, retry_update(slot, delay, Error=wire))
    raise slot.suspend(Status.PENDING) from None


def _info(slot: Slot, attempt: int) -> StepInfo:
    from durable_core._logging import ReplayLogger  # logging is slow to import

    place, invocation = slot.place, slot.strand.invocation
    logger = ReplayLogger(invocation, operation=place.path, operation_id=place.id, attempt=attempt)
    return StepInfo(attempt, logger, operation_id(invocation.execution_arn, place.id))
