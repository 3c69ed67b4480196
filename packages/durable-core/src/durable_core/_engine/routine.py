"""A routine is one thread of control: the handler, a branch, or an operation in async code.

A routine has three jobs:

- It runs users' code.
- It *latches* the signal that ends it, such as `Suspend`. Code that swallows the signal gets it
  again from its next operation, and so cannot go on to record anything.
- It keeps the rule for pure steps: nothing that has an effect starts until all that it could
  depend on is stored.
"""

import math
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from inspect import iscoroutine
from threading import get_ident
from typing import Any, TypeVar

from durable_core._basics.clock import real_monotonic
from durable_core._basics.errors import (
    Abort,
    FatalError,
    ServiceError,
    Suspend,
    find_cancelled,
    is_cancellation,
    is_debugger_quit,
)
from durable_core._basics.failure import Cancellation
from durable_core._engine import forks
from durable_core._engine.invocation import Invocation
from durable_core._engine.timeouts import TimeLimit, Watchdog, call_within
from durable_core._history.ids import HANDLER
from durable_core._history.journal import DirectJournal, Journal
from durable_core._history.late_starts import MIN_LATENESS_MS, LateStart, lateness_of
from durable_core._history.records import Provenance, Record, Update
from durable_core._inspect.classes import classes
from durable_core._serde.storage import LeftBlobs

T = TypeVar("T")

_MAX_UNSTORED_SECONDS = 1.0


class Routine:
    """The state of one thread of control, which all of its scopes and slots share."""

    undo_id = ""
    """The id of the undo step that this routine is running, or "" if it is running none."""
    is_cancellable = False
    """Whether a request to cancel the run would raise `Cancelled` in the code that is running.

    Unlike the handler's option of the same name, this changes. It is false in an undo step, and
    once the code has had its `Cancelled`.
    """
    must_store_starts = False
    """Whether it is an operation of a cancellable task, which gets `Cancelled` in its place."""
    only_undoes = False
    """Whether its outcome is no longer wanted, so that it may start only undo steps."""
    raced_from: float | None = None
    """If its end is in a race, the moment from which it began, or 0 if only an answer can tell."""
    late_end_at = 0.0
    """When it really saw the last end of something that started late, or 0 if it has seen none."""
    left_blobs: LeftBlobs | None = None
    """The blobs that whoever stores this routine's result must sync, or None to sync at once."""

    def __init__(
        self,
        invocation: Invocation,
        journal: Journal,
        *,
        is_branch: bool = False,
        has_run_before: bool = False,
        watchdog: Watchdog | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self.invocation = invocation
        self.journal = journal
        self.is_branch = is_branch
        """Whether it runs a branch, whose journal sends what is posted without being asked."""
        self.watchdog = watchdog
        self.provenance = provenance or Provenance()
        self.active: object = None
        """The one scope that may start operations now. Inside a step there is none."""
        self.signal: BaseException | None = None
        """The signal that has ended this routine, which every later operation raises again."""
        self.is_live = False
        """Whether it has passed the end of its history."""
        self.has_run_before = has_run_before
        """Whether the code ahead is known to have run, though no later record proves it."""
        self.has_unstored = False
        """Whether its code may have seen the result of a pure step that is not stored yet."""
        self.unstored_since = 0.0
        """When the oldest of those pure steps began, on the monotonic clock."""
        self.answered_at = 0.0
        """The arrival time of the latest answer that its code has seen, in epoch milliseconds.

        An *answer* is the end of a wait, a callback, an invoke or a retry delay. If this routine
        is in a race, it counts as having finished at this time, however late it was resumed.
        """
        self.seconds_since_answer = 0.0
        """How long its steps have run since that answer."""
        self.last_operation_id: str | None = None
        """The id of the last operation that its code has reached, not counting an open race."""
        self.idle_since = 0.0
        """In async code, the answer's time from which a timeout counts as it begins, or 0."""
        self._thread = get_ident()
        self._process = forks.process

    @property
    def is_current(self) -> bool:
        """Whether the caller is on this routine's thread, and in its process."""
        return self._thread == get_ident() and self._process is forks.process

    def fork(
        self, journal: Journal, provenance: Provenance, has_unstored: bool = False
    ) -> "Routine":
        """Return a routine that goes on from here, on the caller's thread and beside this one."""
        other = Routine(self.invocation, journal, is_branch=self.is_branch, provenance=provenance)
        other.has_run_before = self.has_run_before
        other.only_undoes = self.only_undoes
        other.is_live = self.is_live
        other.has_unstored = has_unstored
        other.unstored_since = math.inf  # Its journal sends what is posted without being asked.
        return other

    def join(self, other: "Routine") -> None:
        """Go on from where a fork has ended."""
        self.is_live = self.is_live or other.is_live
        self.has_run_before = other.has_run_before

    def note_unstored(self) -> None:
        """Note that this routine's code has seen the result of a fork's pure step."""
        self.has_unstored = True

    def note_answer(self, arrived_at: float) -> None:
        """Note that its code has seen the end of a wait, a callback, an invoke or a retry delay."""
        if arrived_at > self.answered_at:
            self.answered_at = arrived_at
            self.seconds_since_answer = 0.0

    def note_end_of(self, record: Record | None, ended_at: float) -> None:
        """Note an answer from this operation. If that has started late, only its length counts."""
        lateness = lateness_of(self.journal, record)
        if lateness:
            self.late_end_at = max(self.late_end_at, ended_at)
        self.note_answer(ended_at - lateness)

    def moment_in_race(self) -> float | None:
        """Return when it would have got here had the run been resumed at once, or 0 if unknown.

        Return None if no race depends on that.
        """
        # In async code that depends on the other tasks, which only an operation's journal knows.
        ask_journal = getattr(self.journal, "moment_in_race", None)
        if ask_journal is not None:
            moment: float | None = ask_journal()
            return moment
        if self.raced_from is None:
            return None
        return self.stands_at

    def late_start(self) -> LateStart | None:
        """Return how late something is that starts now, or None if no race would notice."""
        return self.late_start_since(self.moment_in_race())

    def late_start_since(self, as_of: float | None) -> LateStart | None:
        """Return how late something is that starts now and was due at `as_of`, if it is late."""
        if not as_of:
            return None
        now = self.invocation.now() * 1000
        if now - as_of < MIN_LATENESS_MS:
            return None
        return LateStart(round(as_of), round(now))

    @property
    def stands_at(self) -> float:
        """When it would have got here had it gone on at its last answer, or 0 if it has seen none.

        Steps count in whole seconds, so that quick ones never reorder answers that came together.
        """
        went_on_at = max(self.answered_at, self.raced_from or 0)
        if not went_on_at:
            return 0
        return went_on_at + 1000 * int(self.seconds_since_answer)

    def acted_at(self, id: str | None) -> float:
        """Return when we last started or ended this operation ourselves, or 0 for no operation."""
        if id is None:
            return 0
        record = self.journal.get(id)
        acted_at: float | None = None
        if record is not None:
            if record.ended_at and record.operation["Type"] in ("STEP", "CONTEXT"):
                acted_at = record.ended_at
            elif record.operation["Type"] != "STEP":
                acted_at = record.facts.get("ActedAt") or record.operation.get("StartTimestamp")
        return acted_at or self.invocation.now() * 1000

    def halt(self, signal: BaseException) -> BaseException:
        """Latch a signal, unless one is latched already, and return the one to raise."""
        if self.signal is None:
            self.signal = signal
        return self.signal

    def abort(self, error: Exception) -> BaseException:
        """Latch an `Abort` for this error, and return the signal to raise."""
        return self.halt(Abort(error))

    def time_to_wait_in_place(self, awaits: Mapping[str, str]) -> float | None:
        """Return how long to sleep before asking the service again, or None to suspend.

        Only the handler's own routine may sleep, and only if the local runner says so.
        """
        time_to_sleep = self.invocation.runner.time_to_sleep
        if time_to_sleep is None or not isinstance(self.journal, DirectJournal):
            return None
        return time_to_sleep(awaits)

    def wait_in_place(self, awaits: Mapping[str, str]) -> bool:
        """Wait here for one of these records to change, if this routine can do so.

        A local job and a fiber can. Return True if a record has changed, and False if the caller
        has to suspend instead.
        """
        wait_in_journal = getattr(self.journal, "wait_in_place", None)
        if wait_in_journal is not None:
            has_changed = wait_in_journal(awaits)
            if has_changed:
                self.signal = None
            return bool(has_changed)
        if not (self.invocation.runner.time_to_sleep and isinstance(self.journal, DirectJournal)):
            return False
        self.commit()
        while not self.journal.has_changed(awaits):
            seconds = self.time_to_wait_in_place(awaits)
            if seconds is None:
                return False
            time.sleep(seconds)
            self.journal.send([])
        self.signal = None
        return True

    def go_live(self) -> None:
        """Leave replay, or raise a signal if no new work may begin.

        Call this before doing anything that the history does not hold.
        """
        if self.only_undoes and not self.provenance.undoes:
            raise self.halt(Suspend({}))
        try:
            self.journal.check()
        except BaseException as signal:
            self.halt(signal)
            raise
        self.is_live = True

    def commit(self, *updates: Update) -> None:
        """Return once these updates, and all that were posted before them, are stored."""
        self.journal.commit(*updates)
        self.has_unstored = False

    def post_pure(self, *updates: Update, began: float) -> None:
        """Record the end of a pure step that `began` then, and do not wait."""
        self.journal.post(*updates)
        if not self.has_unstored:
            self.has_unstored = True
            self.unstored_since = began
        if not self.is_branch and time.monotonic() > self.unstored_since + _MAX_UNSTORED_SECONDS:
            self.commit()

    def store_pure_results(self) -> None:
        """Store the results of any pure steps that this routine's code has seen."""
        if self.has_unstored:
            self.commit()

    def block(self, fn: Callable[[], T]) -> T:
        """Do slow work of the SDK's own, such as an upload. If that fails, the invocation ends."""
        try:
            return self.invocation.bridge.block(fn)
        except (FatalError, ServiceError) as error:
            raise self.abort(error) from error

    def call(self, scope: object, fn: Callable[[], Any], limit: TimeLimit | None = None) -> Any:
        """Run user code in `scope`, or in none for a step.

        An `Exception` from here is the user's own failure. Anything else is latched.
        """
        outer = self.active
        self.active = scope
        bridge = self.invocation.bridge
        module_count = len(sys.modules)
        step_began = None
        if scope is None and (self.answered_at or self.raced_from):
            step_began = real_monotonic()
        try:
            if scope is not None:
                value = fn()
                if iscoroutine(value):
                    # The bridge is read again, since calling an async handler has changed it.
                    value = self.invocation.bridge.run_body(scope, value)
            elif limit is not None:
                value = call_within(limit, fn, self.watchdog, bridge)
            else:
                value = bridge.call(fn)
                if isinstance(value, Awaitable):
                    value = bridge.wait_for(value)
        except BaseException as error:
            if self._process is not forks.process:  # User code has forked, and this is the child.
                forks.exit_at_once(error)
            if is_debugger_quit(error):
                self.signal = KeyboardInterrupt()
            elif isinstance(error, FatalError):
                self.abort(error)
            elif is_cancellation(error):
                if self.signal is None:
                    raise Cancellation(find_cancelled(error) or error) from error
            elif isinstance(error, KeyboardInterrupt | SystemExit):
                self.signal = error  # These outrank a signal that is latched already.
            elif not isinstance(error, Exception):
                self.halt(error)
            elif self.signal is None:  # Otherwise the code has turned our signal into this error.
                raise
        finally:
            self.active = outer
            if step_began is not None:
                self.seconds_since_answer += real_monotonic() - step_began
            if scope is not None or len(sys.modules) > module_count:
                self._note_imports(scope, module_count)
        if self._process is not forks.process:
            forks.exit_at_once(None)
        if self.signal is not None:
            raise self.signal
        return value

    def _note_imports(self, scope: Any, count_before: int) -> None:
        """Note the modules that a step or a child context has imported.

        Replay skips those that have ended, so a later invocation may not have their modules.
        """
        context_id = None if scope is None else scope.identity.id
        if context_id == HANDLER.id:
            return
        if len(sys.modules) > count_before:
            classes.note_imports(count_before, context_id)
        if context_id and self.signal is None:
            classes.note_end(context_id)
