"""A future is an operation that has been started, and whose result is asked for later.

A race is a context that stores which of several ended first. Its timeout is a wait inside it.
That is left to run out: a CANCEL that arrived after its end would fail the execution.

A timeout counts from the last answer, if the code has done nothing since. Suppose that a message
comes at 10:00, and that the code then waits an hour for the next:

    resumed at 10:20    The wait is started for the 40 minutes that are left.
    resumed at 15:00    No wait is started. Only a message that came by 11:00 is in time.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from durable_core._basics.delays import Duration, whole_seconds
from durable_core._basics.errors import DurableError, Suspend, UsageError
from durable_core._engine.cancelling import check_wait, interrupt, or_cancel_request
from durable_core._engine.routine import Routine
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import Kinds
from durable_core._history.late_starts import LateStart, find_late_start
from durable_core._history.records import Outcome, Record, Update, winner_in
from durable_core._operations.child import ContextSlot
from durable_core._operations.late_invokes import LateInvokes
from durable_core._operations.wait import wait_opening
from durable_core.service import FINISHED, Status

T = TypeVar("T")
# A future only gives values. So futures of different types have a common type, and can be raced.
T_co = TypeVar("T_co", covariant=True)

TimeoutErrorAt = Callable[[str], DurableError]
"""Returns the error for the timeout of the race that has this path."""


class Pending(NamedTuple, Generic[T]):
    """The SDK's own side of a future."""

    slot: Slot
    read: Callable[[Slot, Record], T | None]
    late_start: LateStart | None = None
    """How late the operation started, if it is an invoke that started late."""

    def check_owner(self, routine: Routine) -> None:
        """Raise `UsageError` unless `routine` started this future, and is outside any step.

        Which futures have ended differs between invocations, so no other code may ask.
        """
        if routine is not self.slot.routine or routine.active is None or not routine.is_current:
            raise UsageError(
                f"The result of {self.slot.identity.path} cannot be awaited inside a step, or in "
                "another branch than the one that started it."
            )
        if routine.signal is not None:
            raise routine.signal

    def result_on(self, routine: Routine) -> T | None:
        """Have `routine` wait for the operation to end, and return its result."""
        slot = Slot(routine, self.slot.identity)
        record = slot.await_end(slot.reread())
        routine.provenance.add(slot.identity.id)
        return self.read(slot, record)


class Future(ABC, Generic[T_co]):
    """A callback, an invoke or an inbox, whose result can be asked for later.

    Call `result`, or race several futures with `ctx.wait_any`.
    """

    def __init__(self, slot: Slot, late_start: LateStart | None = None) -> None:
        self.__durable__ = Pending(slot, self._read, late_start)

    def result(self) -> T_co | None:
        """Suspend until the operation ends, and return its result, or None if that is empty.

        Raises:
            CallbackError: A callback failed or timed out, or its answer cannot be read.
            InvokeError: An invoked function failed, or its result cannot be read.
            UsageError: The call was made inside a step, or in another branch than the one that
                started the operation.
        """
        pending = self.__durable__
        pending.check_owner(pending.slot.routine)
        return pending.result_on(pending.slot.routine)

    @abstractmethod
    def _read(self, slot: Slot, record: Record) -> T_co | None:
        """Return the result in a finished record, or raise its error."""

    def __reduce__(self) -> Any:
        path = self.__durable__.slot.identity.path
        raise UsageError(f"{path} cannot leave its process; pass its id instead")


def race_futures(
    scope: Scope, futures: Sequence[Future[Any]], timeout: Duration | None, name: str | None
) -> int | None:
    """Return the index of the future of plain code that ended first, or None at the timeout."""
    ids = []
    late_invokes = []
    for future in futures:
        pending = future.__durable__
        ids.append(pending.slot.identity.id)
        stored = find_late_start(scope.routine.journal, pending.slot.record)
        start = stored or pending.late_start
        if start is not None:
            late_invokes.append((pending.slot, start))
    return race(scope, ids, timeout, name, late_invokes)


def race(
    scope: Scope,
    ids: Sequence[str],
    timeout: Duration | None,
    name: str | None,
    late_invokes: Sequence[tuple[Slot, LateStart]] = (),
) -> int | None:
    """Return the index of the operation that ended first, or None at the timeout."""
    if not ids:
        raise ValueError("wait_any needs at least one future. For a delay alone, use ctx.wait.")
    seconds = None
    if timeout is not None:
        seconds = whole_seconds(timeout, "The timeout of wait_any")
    slot = ContextSlot.reserve(scope, Kinds.RACE, name)
    return run_race(slot, ids, seconds, None, late_invokes)


def run_race(
    slot: ContextSlot,
    ids: Sequence[str],
    seconds: int | None,
    timeout_error: TimeoutErrorAt | None = None,
    late_invokes: Sequence[tuple[Slot, LateStart]] = (),
) -> int | None:
    """Return the index of the first of `ids` to end, or None at the timeout.

    With `timeout_error`, a timeout is stored as the failure that this function returns.
    """
    routine = slot.routine
    has_ended = slot.record is not None and slot.record.operation["Status"] in FINISHED
    if not has_ended or routine.invocation.only_replays:
        # Only a saved history still holds the timer of a race that has ended.
        timer_identity = slot.identity.child(Kinds.WAIT, 1, label="timeout")
        last_operation_id = routine.last_operation_id
        timer = Slot.claim(routine, timer_identity._replace(closed=False))
        routine.last_operation_id = last_operation_id
    if has_ended:
        assert slot.record is not None
        winner = winner_in(slot.record)
        routine.has_run_before = False
        routine.last_operation_id = slot.identity.id
    else:
        winner = _decide(slot, ids, timer, seconds, timeout_error, late_invokes)
    slot.hand_over()
    if winner is None:
        return None
    if winner not in ids:
        raise slot.mismatch("a winner that is not among these futures", "other futures")
    return ids.index(winner)


def _decide(
    slot: ContextSlot,
    ids: Sequence[str],
    timer: Slot,
    seconds: int | None,
    timeout_error: TimeoutErrorAt | None,
    late_invokes: Sequence[tuple[Slot, LateStart]],
) -> str | None:
    """Decide a race and store it. Return the winner's id, or None at the timeout.

    Each round of the loop looks at the records, and then does one of three things:

    - If there is a winner, it looks once more, and ends the loop if the winner is the same.
    - If some updates are unsent, it sends them. The service's reply may show a winner.
    - Otherwise it waits for one of the records to change.

    The race's START is held back at first. If a future has ended already, the START and the end
    then share one call, and no timer is started.
    """
    routine = slot.routine
    timer_id = timer.identity.id
    routine.store_pure_results()
    unsent = slot.opening()
    timer_start = []
    expired_at = None
    starts_timer_afresh = False
    if seconds and timer.record is None:
        now = routine.invocation.now() * 1000
        counts_from = _start_of_timeout(routine, now)
        seconds_left = seconds - max(0, int((now - counts_from) / 1000))
        if seconds_left > 0:
            timer_start = [wait_opening(timer, seconds_left)]
            starts_timer_afresh = counts_from == now
        else:
            expired_at = counts_from + 1000 * seconds
    answered_before = routine.answered_at
    previous_winner = None
    late_contenders = None
    if late_invokes:
        late_contenders = LateInvokes(slot, timer, late_invokes)
    while True:
        records = {id: routine.journal.get(id) for id in (*ids, timer_id)}
        arrivals = _arrival_times(routine, records)
        if expired_at is not None:
            arrivals[timer_id] = expired_at
        # In a tie, `min` picks the future that was given first.
        winner = min(arrivals, key=arrivals.__getitem__, default=None)
        lateness_updates: list[Update] = []
        if late_contenders is not None:
            winner, lateness_updates = late_contenders.pick_winner(arrivals)
        if lateness_updates:
            winner = None
        if winner == timer_id and unsent:
            winner = None  # A message that came in time may be in the reply to our next call.
        if routine.is_cancellable:
            ends_at = None if winner is None else arrivals[winner]
            if check_wait(routine, slot.identity.id, ends_at):
                routine.go_live()
                routine.commit(*unsent)  # Replay must find that the race had begun.
                raise interrupt(routine, slot.identity.id)
        if winner is not None:
            if winner == previous_winner:
                break
            # In async code, `go_live` pauses until the operations with an earlier answer have
            # stored their ends. One of them may be in this race, so we look again afterwards.
            previous_winner = winner
            routine.answered_at = answered_before
            routine.note_end_of(records[winner], arrivals[winner])
            routine.go_live()
            continue
        if not (unsent or timer_start or lateness_updates):
            awaits = _statuses_to_await(records, timer_id)
            if late_contenders is not None and late_contenders.alarm_id is not None:
                awaits[late_contenders.alarm_id] = Status.STARTED
            all_awaits = or_cancel_request(routine, awaits)
            if routine.wait_in_place(all_awaits):
                continue
            raise routine.halt(Suspend(all_awaits))
        routine.go_live()
        if timer_start and starts_timer_afresh:
            start = routine.late_start()
            if start is None and late_invokes:  # It must be able to cut those short.
                start = routine.late_start_since(routine.stands_at)
            timer_start += timer.noting_late_start(start)
        # Its reply may already show a winner.
        routine.commit(*unsent, *timer_start, *lateness_updates)
        unsent = []
        timer_start = []

    winner_id = None
    error = None
    if winner != timer_id:
        winner_id = winner
        record = records[winner]
        if record is not None:
            # If a retry runs the winner again, it must run the race again too.
            routine.provenance.add(record.operation["Id"])
    elif timeout_error is not None:
        error = timeout_error(slot.identity.path).failure.to_wire()
    outcome = Outcome(json.dumps(winner_id), error, facts=routine.provenance.starting())
    routine.commit(*unsent, *slot.closing(outcome))
    return winner_id


def _statuses_to_await(records: dict[str, Record | None], timer_id: str) -> dict[str, str]:
    """Return the status that each contender, and the timer if there is one, has to leave."""
    statuses = {}
    for id, record in records.items():
        if record is not None:
            statuses[id] = record.status
        elif id != timer_id:
            statuses[id] = Status.STARTED  # A step that is still running has no record yet.
    return statuses


def _start_of_timeout(routine: Routine, now: float) -> float:
    """Return the time of the last answer, or `now` if the code has done anything since."""
    answered_at = max(routine.answered_at, routine.late_end_at, routine.idle_since)
    if answered_at and answered_at >= routine.acted_at(routine.last_operation_id):
        return answered_at
    return now


def _arrival_times(routine: Routine, records: dict[str, Record | None]) -> dict[str, float]:
    """Return when the answer of each finished record arrived, in epoch milliseconds."""
    # A context's answer arrives before its end is stored. Only async code can race a context, so
    # only the journal of an async operation has this method.
    arrival_of = getattr(routine.journal, "arrival_of", None)
    arrivals = {}
    for id, record in records.items():
        if record is None or record.status not in FINISHED:
            continue
        if arrival_of is None:
            arrivals[id] = record.ended_at
        else:
            arrivals[id] = arrival_of(record)
    return arrivals
