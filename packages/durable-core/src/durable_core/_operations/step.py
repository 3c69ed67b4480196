"""A step runs a function, tries again as its strategy says, and stores what comes of it."""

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
    """What a step's function is given, if it takes an argument."""

    attempt: int
    """Counted from 1. An interrupted at-least-once attempt keeps its number."""
    logger: "ReplayLogger"
    idempotency_key: str
    """The same for every attempt of this step, and for no other step or execution."""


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
        self.timeout = None if timeout is None else float(in_seconds(timeout, "A timeout"))
        if self.timeout == 0:
            raise ValueError("A timeout must be above 0 seconds. For no limit, pass None.")
        self._takes_info: bool | None = None

    def with_function(self, fn: Callable[[Any], Any]) -> "StepPlan":
        """For a function that takes an item, and no info."""
        other = StepPlan(fn, self.retry, self.serde)
        other._takes_info = False
        return other

    def for_step(self, invocation: Invocation, identity: Identity, is_item: bool) -> "StepPlan":
        """With the function that a test has put in this step's place, or this map's, if any."""
        given = invocation.runner.stand_ins
        if (fn := given.get(identity.path) or given.get(identity.name or "")) is None:
            return self
        if is_item and not accepts_argument(fn):
            fn = partial(_without_item, fn)
        return StepPlan(fn, self.retry, self.serde, self.timeout, self.raises)

    def takes_info(self, given: int) -> bool:
        if self._takes_info is None:  # not sooner, since replay never needs to know
            self._takes_info = takes_info(self.fn, given)
        return self._takes_info


def _without_item(fn: Callable[[], Any], item: Any) -> Any:
    return fn()


class Verdict(NamedTuple):
    outcome: Outcome
    delay: int | None = None
    """The seconds until the next attempt, or None if this one was the last."""


class StepSlot(Slot):
    """The acts of a step: recall it, or drive its attempts to an end."""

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
        """How the step ended, or None if an attempt is due. Suspends during a retry delay."""
        if (record := self.record) is None:
            return None
        operation = record.operation
        if operation["Status"] == "SUCCEEDED":  # nearly all of a replay, so it takes no detour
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
        """Run attempts until one is the last. Returns the updates that end the step, unsent.

        `announce` stores what must precede an attempt, and returns a START that can travel with its
        end. Unless the caller `waits`, a retry is only posted.
        """
        while True:
            if self.record:
                self.recall()  # sits out a retry delay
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
        return [] if self.record and self.was_interrupted else [self.starting(role)]

    def ending(self, outcome: Outcome, delay: int | None = None) -> Update:
        """The update that ends the step or, with a `delay`, only this attempt."""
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
        """`chunk_id` is that of the step which records it. An item's `result` is not used."""
        if self.routine.invocation.runner.stand_ins:
            plan = plan.for_step(self.routine.invocation, self.identity, is_item)
        if plan.takes_info(len(arguments)):
            arguments += (self._info(),)
        limit = None
        if plan.timeout is not None:
            limit = self._time_limit(plan.timeout)
            if self.was_killed(plan):
                return self.judge(limit.error(), plan)
        try:
            value = self.call(
                partial(plan.fn, *arguments) if arguments else plan.fn, limit, chunk_id
            )
        except Exception as error:
            return self.judge(error, plan)
        text, self.result = self.encode(plan.serde, value, is_used=not is_item)
        return tuple.__new__(Verdict, (tuple.__new__(Outcome, (text, None, None)), None))

    def call(self, fn: Callable[[], Any], limit: TimeLimit | None = None, id: str = "") -> Any:
        """Call the step's function, inside the span of the step."""
        routine = self.routine
        if (trace := routine.invocation.trace) is None:
            return routine.call(None, fn, limit)
        # Lambda freezes a worker with its exporter, and only the parent's is flushed at the end.
        with trace.inside(id or self.identity.id, flushes=ThisProcess.is_worker):
            return routine.call(None, fn, limit)

    def was_killed(self, plan: StepPlan) -> bool:
        """Whether the attempt that is due has already run out of time, in another process."""
        if plan.timeout is None or self.routine.watchdog is None:
            return False
        return self.routine.watchdog.has_killed(self._time_limit(plan.timeout).key)

    def judge(self, error: Exception, plan: StepPlan) -> Verdict:
        path = self.identity.path
        failure = Failure.capture(error, path)
        if failure.path != path:  # the function raised another operation's error
            failure = failure._replace(raised_as=class_name(StepError))
        delay = retry_delay(self, plan.retry, error, self.attempt)
        if plan.raises and delay is None:
            failure = keep(failure, error, plan.raises)
        return Verdict(Outcome(error=failure.to_wire()), delay)

    def _time_limit(self, seconds: float) -> TimeLimit:
        identity, attempt = self.identity, self.attempt
        return TimeLimit(f"{identity.id}/{attempt}", seconds, identity.path, attempt)

    def _info(self) -> StepInfo:
        from durable_core._engine.logger import ReplayLogger  # logging is slow to import

        id, attempt, invocation = self.identity.id, self.attempt, self.routine.invocation
        logger = ReplayLogger(invocation, self.identity, attempt=attempt)
        return StepInfo(attempt, logger, invocation.idempotency_key(id))


def retry_delay(slot: Slot, retry: RetryStrategy, error: Exception, attempt: int) -> int | None:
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
    if outcome := slot.recall():
        _hand_over(slot, outcome, plan)
        return slot.decode(plan.serde, outcome.text)

    began = time.monotonic()
    role: Role | None = None
    attempt = partial(slot.run_attempt, plan)
    if at_most_once:
        role, attempt = "at_most_once", partial(_attempt_once, slot, plan)
    elif pure:
        role = "pure"
    updates, outcome = slot.drive(attempt, partial(_announce, slot, role), waits=True)
    if digest is not None and outcome.error is None:
        updates[-1].facts["Step"] = digest.fact(has_run=True)
    if pure:
        slot.routine.post_pure(*updates, began=began)
    else:
        slot.routine.commit(*updates)
    _hand_over(slot, outcome, plan)
    return slot.result


def _hand_over(slot: StepSlot, outcome: Outcome, plan: StepPlan) -> None:
    slot.hand_over()
    if outcome.error is not None:
        failed = slot.blame(StepError.as_raised(outcome.error, slot.identity.path))
        if (own := rebuild(slot, failed, plan.raises)) is not failed:
            raise own
        raise failed from None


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
