"""A step runs a function, tries again as its strategy says, and stores the outcome.

Steps are the hottest path of the SDK. That is why some named tuples here are made with
`tuple.__new__`, which is faster than their constructors.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from durable_core._basics.calling import accepts_argument, require_callable, takes_info
from durable_core._basics.delays import Duration, RetryStrategy, in_seconds, whole_seconds
from durable_core._basics.errors import StepError, StepInterruptedError, UsageError
from durable_core._basics.failure import Failure
from durable_core._engine.forks import ThisProcess
from durable_core._engine.invocation import Invocation
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._engine.timeouts import TimeLimit
from durable_core._history.ids import Identity, Kinds
from durable_core._history.records import Outcome, Role, Update
from durable_core._inspect.classes import class_name
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._operations.raising import Classes, keep, rebuild
from durable_core._serde import Serde
from durable_core.service import Status

if TYPE_CHECKING:
    from durable_core._engine.logger import ReplayLogger


@dataclass(frozen=True)
class StepInfo:
    """What a step's function is given, if it requires an argument."""

    attempt: int
    """The number of this attempt, counted from 1. A rerun after a crash keeps its number."""
    logger: "ReplayLogger"
    """A `logging` adapter whose records name this step and this attempt."""
    idempotency_key: str
    """A key that is the same for every attempt of this step, and that no other step has.

    Pass it to an API that accepts such keys, so that the API can recognize a repeated request.
    """


class StepPlan:
    """A step's function, and the options that govern each attempt at it."""

    __slots__ = ("_takes_info", "fn", "raises", "retry", "serde", "timeout")

    def __init__(
        self,
        fn: Callable[..., Any],
        retry: RetryStrategy,
        serde: Serde[Any] | None = None,
        timeout: Duration | None = None,
        raises: Classes = (),
    ) -> None:
        self.raises = raises
        self.fn = fn
        self.retry = retry
        self.serde = serde
        self.timeout: float | None = None
        if timeout is not None:
            self.timeout = float(in_seconds(timeout, "A timeout"))
            if self.timeout == 0:
                raise ValueError("A timeout must be above 0 seconds. For no limit, pass None.")
        self._takes_info: bool | None = None

    def with_function(self, fn: Callable[[Any], Any]) -> "StepPlan":
        """Return a plan with this retry and serde, for a function that takes only an item."""
        other = StepPlan(fn, self.retry, self.serde)
        other._takes_info = False
        return other

    def for_step(self, invocation: Invocation, identity: Identity, is_item: bool) -> "StepPlan":
        """Return the plan with the stand-in that a test has given for this step or map, if any."""
        stand_ins = invocation.runner.stand_ins
        fn = stand_ins.get(identity.path) or stand_ins.get(identity.name or "")
        if fn is None:
            return self
        if is_item and not accepts_argument(fn):
            fn = partial(_without_item, fn)
        return StepPlan(fn, self.retry, self.serde, self.timeout, self.raises)

    def takes_info(self, count: int) -> bool:
        """Return whether the function wants a `StepInfo` after its first `count` arguments."""
        if self._takes_info is None:  # This is worked out late, since replay never needs it.
            self._takes_info = takes_info(self.fn, count)
        return self._takes_info


def _without_item(fn: Callable[[], Any], item: Any) -> Any:
    return fn()


class Verdict(NamedTuple):
    """How one attempt ended, and whether another follows."""

    outcome: Outcome
    delay: int | None = None
    """The seconds until the next attempt, or None if this one was the last."""


class StepSlot(Slot):
    """The slot of a step. A caller recalls it, or else drives its attempts to an end."""

    __slots__ = ("result",)
    result: Any
    """What the last attempt returned, as replay will give it."""

    @property
    def attempt(self) -> int:
        """The number of the attempt that is due."""
        return (self.record.attempts if self.record else 0) + 1

    @property
    def was_interrupted(self) -> bool:
        """Whether the attempt that is due has its START already."""
        return self.record is not None and self.record.status == Status.STARTED

    def recall(self) -> Outcome | None:
        """Return how the step ended, or None if an attempt is due. Suspend during a retry delay."""
        record = self.record
        if record is None:
            return None
        operation = record.operation
        if operation["Status"] == "SUCCEEDED":  # This is nearly all of a replay, so it is inlined.
            text = (operation.get("StepDetails") or {}).get("Result") or ""
            return tuple.__new__(Outcome, (text, None, None))
        if record.status == Status.PENDING:
            record = self.await_change(Status.PENDING)
        if record.status == Status.READY:
            self.stop_waiting_if_cancelled(None)  # A cancelled run begins no further attempt.
        return self.outcome_in(record)

    def drive(
        self, attempt: Callable[[], Verdict], announce: Callable[[], list[Update]], waits: bool
    ) -> tuple[list[Update], Outcome]:
        """Run attempts until one is the last, and return its updates, unsent, with its outcome.

        Args:
            attempt: Runs one attempt.
            announce: Stores what must precede an attempt. It returns the START, if that can be sent
                together with the attempt's end.
            waits: Whether to wait until a retry is stored. Otherwise it is only posted, and the
                routine suspends.
        """
        while True:
            if self.record:
                self.recall()  # This waits, or suspends, until any retry delay is over.
                # In a race, the end of that delay counts as the arrival of an answer.
                self.routine.note_end_of(self.record, round(1000 * (self.record.due or 0)))
            self.routine.go_live()
            start = announce()
            outcome, delay = attempt()
            updates = [*start, self.ending(outcome, delay)]
            if delay is None:
                return updates, outcome
            if not waits:
                self.routine.journal.post(*updates)
                raise self.suspend(Status.PENDING)
            updates += self.noting_late_start(self.routine.late_start(), self.attempt)
            self.routine.commit(*updates)
            self.reread()

    def opening(self, role: Role | None = None) -> list[Update]:
        """Return the START of the attempt that is due, unless that is stored already."""
        if self.record and self.was_interrupted:
            return []
        return [self.starting(role)]

    def ending(self, outcome: Outcome, delay: int | None = None) -> Update:
        """Return the update that ends the step or, with a `delay`, only this attempt."""
        if outcome.error is None and delay is None:
            return self.update("SUCCEED", Payload=self.fit(outcome.text))
        if outcome.error is not None and delay is None:
            return self.failing(outcome.error)
        fields: dict[str, Any]
        if outcome.error is None:
            fields = {"Payload": self.fit(outcome.text)}
        else:
            fields = {"Error": outcome.error}
        return self.update("RETRY", StepOptions={"NextAttemptDelaySeconds": delay}, **fields)

    def run_attempt(
        self, plan: StepPlan, *arguments: Any, chunk_id: str = "", is_item: bool = False
    ) -> Verdict:
        """Call the step's function once, and return the verdict. A success also sets `result`.

        For an item of a map, `is_item` says that `result` will not be used, and `chunk_id` is the
        id of the step that records the item.
        """
        if self.routine.invocation.runner.stand_ins:
            plan = plan.for_step(self.routine.invocation, self.identity, is_item)
        if plan.takes_info(len(arguments)):
            arguments += (self._info(),)
        limit = None
        if plan.timeout is not None:
            limit = self._time_limit(plan.timeout)
            if self.was_killed(plan):
                return self.judge(limit.error(), plan)
        fn = plan.fn
        if arguments:
            fn = partial(fn, *arguments)
        try:
            value = self.call(fn, limit, chunk_id)
        except Exception as error:
            return self.judge(error, plan)
        text, self.result = self.encode(plan.serde, value, is_used=not is_item)
        outcome = tuple.__new__(Outcome, (text, None, None))
        return tuple.__new__(Verdict, (outcome, None))

    def call(self, fn: Callable[[], Any], limit: TimeLimit | None = None, id: str = "") -> Any:
        """Call the step's function, inside the span of the step."""
        routine = self.routine
        trace = routine.invocation.trace
        if trace is None:
            return routine.call(None, fn, limit)
        # Lambda freezes a worker with its exporter, and only the parent's is flushed at the end.
        with trace.inside(id or self.identity.id, flushes=ThisProcess.is_worker):
            return routine.call(None, fn, limit)

    def was_killed(self, plan: StepPlan) -> bool:
        """Return whether the attempt that is due has run out of time in an earlier process."""
        if plan.timeout is None or self.routine.watchdog is None:
            return False
        return self.routine.watchdog.has_killed(self._time_limit(plan.timeout).key)

    def judge(self, error: Exception, plan: StepPlan) -> Verdict:
        """Return the verdict on an attempt that raised `error`, as the retry strategy decides."""
        path = self.identity.path
        failure = Failure.capture(error, path)
        if failure.path != path:  # The function has raised another operation's error.
            failure = failure._replace(raised_as=class_name(StepError))
        delay = retry_delay(self, plan.retry, error, self.attempt)
        if plan.raises and delay is None:
            failure = keep(failure, error, plan.raises)
        return Verdict(Outcome(error=failure.to_wire()), delay)

    def _time_limit(self, seconds: float) -> TimeLimit:
        identity = self.identity
        attempt = self.attempt
        return TimeLimit(f"{identity.id}/{attempt}", seconds, identity.path, attempt)

    def _info(self) -> StepInfo:
        from durable_core._engine.logger import ReplayLogger  # logging is slow to import

        attempt = self.attempt
        invocation = self.routine.invocation
        logger = ReplayLogger(invocation, self.identity, attempt=attempt)
        return StepInfo(attempt, logger, invocation.idempotency_key(self.identity.id))


def retry_delay(slot: Slot, retry: RetryStrategy, error: Exception, attempt: int) -> int | None:
    """Return the seconds until the next attempt, or None for none. Abort if the strategy raises."""
    try:
        delay = retry(error, attempt)
        return None if delay is None else whole_seconds(delay, "A retry delay")
    except Exception as broken:
        usage = UsageError(f"The retry strategy of {slot.identity.path} raised {broken!r}.")
        usage.__cause__ = broken
        raise slot.routine.abort(usage) from broken


def step(
    scope: Scope,
    plan: StepPlan,
    name: str | None,
    at_most_once: bool = False,
    pure: bool = False,
    known_by: object = None,
) -> Any:
    """Run or recall a step. If its function only wraps the user's, that one is `known_by`."""
    require_callable(plan.fn, "A step")
    if pure and at_most_once:
        raise ValueError(
            "A step cannot be both pure and at_most_once: a pure one may run twice. "
            "If it has an effect, leave out pure."
        )
    slot = StepSlot.reserve(scope, Kinds.STEP, name)
    digest = watch_for_edits(slot, plan.fn if known_by is None else known_by)
    outcome = slot.recall()
    if outcome is not None:
        _deliver_outcome(slot, outcome, plan)
        return slot.decode(plan.serde, outcome.text)

    began = time.monotonic()
    role: Role | None = None
    attempt = partial(slot.run_attempt, plan)
    if at_most_once:
        role = "at_most_once"
        attempt = partial(_attempt_once, slot, plan)
    elif pure:
        role = "pure"
    updates, outcome = slot.drive(attempt, partial(_announce, slot, role), waits=True)
    if digest is not None and outcome.error is None:
        updates[-1].facts["Step"] = digest.fact(has_run=True)
    if pure:
        slot.routine.post_pure(*updates, began=began)
    else:
        slot.routine.commit(*updates)
    _deliver_outcome(slot, outcome, plan)
    return slot.result


def _deliver_outcome(slot: StepSlot, outcome: Outcome, plan: StepPlan) -> None:
    """Note that the calling code gets the step's outcome, and raise if that is a failure."""
    slot.hand_over()
    if outcome.error is None:
        return
    step_error = slot.blame(StepError.as_raised(outcome.error, slot.identity.path))
    error = rebuild(slot, step_error, plan.raises)
    if error is step_error:
        raise step_error from None
    raise error  # It is of a class in `raises`, and has the `StepError` as its cause.


def _attempt_once(slot: StepSlot, plan: StepPlan) -> Verdict:
    """Run an at-most-once attempt, or count it as failed if a crash has interrupted it."""
    if not slot.was_interrupted or slot.was_killed(plan):
        return slot.run_attempt(plan)
    interrupted = StepInterruptedError(
        f"{slot.identity.path} was interrupted during attempt {slot.attempt}. It is at-most-once, "
        "so that attempt was not run again; it may or may not have had its effect."
    )
    return slot.judge(interrupted, plan)


def _announce(slot: StepSlot, role: Role | None) -> list[Update]:
    """Store what must precede an attempt. Return its START, if that can wait for its end."""
    routine = slot.routine
    start = slot.opening(role)
    invocation = routine.invocation
    must_wait = role == "at_most_once" or routine.has_unstored
    if routine.is_cancellable or routine.must_store_starts:
        must_wait = True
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
