"""Drives a local run: invokes whatever is due, and moves the clock when nothing is.

Each of `start`, `resume`, `advance` and `retry` goes through `Driver._attached`:

    take the run's lock
    plan the retry and check for edits      a refusal here has stored nothing
    record RunnerAttached
    loop:  fire the timers that are due
           invoke an execution that is due, or else skip to the next timer, or else stop
    record RunnerDetached                   this is missing after Ctrl-C or a kill

They differ in how much time the loop may skip, which is its *allowance*. `advance` allows the given
duration. `resume` allows any amount while a wait or a retry delay is open, but none for a timeout
alone. A job allows none, and sleeps instead. Spawned runs take turns in the same loop: see
spawned.py.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from durable_core.extend.hosts import Storage
from durable_core.service import ErrorObject
from durable_local._errors import RunnerError
from durable_local._retry.request import RetryRequest
from durable_local._runner.invoker import Invoker
from durable_local._runner.settings import Changes, Settings, is_cancellable, storage_of
from durable_local._runner.spawned import SpawnedRuns
from durable_local._runner.stand_ins import check_matched, step_keys
from durable_local._runner.waiting import ShowWait, pause_for
from durable_local._runs.local import LocalSource
from durable_local._service.execution import Execution, RunStatus, event
from durable_local._service.service import LocalService

# What plans a retry or looks for edits is imported late, since a new run needs none of it.
if TYPE_CHECKING:
    from durable_local._retry.changes import Plan

_SUPERSEDED: ErrorObject = {
    "ErrorType": "Execution.Stopped",
    "ErrorMessage": "Its caller was retried.",
}


Allowance = Callable[[], float]
"""Returns how many milliseconds may still be skipped."""


class _AwaitedTimer(NamedTuple):
    service: LocalService
    execution: Execution
    id: str
    due: int


class Driver(LocalSource):
    """A local run together with its handlers, so that it can be resumed, advanced and retried.

    Args:
        service: The run's service.
        settings: The runner's handlers and options.
        open_spawned: Returns the driver of a run that this one has spawned. Without it, those
            are left to other runners.
        step_keys: Gathers the names and paths of the steps that have run, to check the stand-ins
            against. The drivers of a run and of those that it spawns share one.
    """

    def __init__(
        self,
        service: LocalService,
        settings: Settings,
        open_spawned: Callable[[str], "Driver"] | None = None,
        step_keys: dict[str, None] | None = None,
    ) -> None:
        super().__init__(service)
        self.checks_stand_ins = service.chain is None
        """Whether this driver sees all the steps that the stand-ins could have been meant for."""
        self._open_spawned = open_spawned
        self._spawned: SpawnedRuns | None = None
        self._step_keys = {} if step_keys is None else step_keys
        self.invoker = Invoker(service, settings)
        self._settings = settings
        self._max_invocations = settings.max_invocations
        self._is_driving = False
        self._has_driven = False

    def start(self) -> None:
        """Invoke the run's own execution once if it is due, and skip no time."""

        def invoke_once() -> None:
            if self.service.may_invoke(self.service.root):
                self.invoker.invoke(self.service.root)

        self._attached(invoke_once)

    def resume(self, keep: bool = False) -> None:
        self._attached_with_spawned(self._drive_to_end, keep=keep)

    def retry(self, request: RetryRequest) -> None:
        self._attached_with_spawned(self._drive_to_end, request, request.keep)

    def count_calls(self) -> int:
        return self.invoker.calls

    def advance(self, seconds: float) -> None:
        service = self.service

        def move_on() -> None:
            # Only skipped time counts, so how long the handler takes cannot change what fires.
            target = service.skipped + round(1000 * seconds)
            self._drive(lambda: target - service.skipped)
            service.transact(lambda: service.skip(target - service.skipped))

        self._attached_with_spawned(move_on)

    def take_turn_as_spawned(self, invocations: Counter[int]) -> list[str]:
        """Invoke what is due, skip no time, and return the names of the runs that this spawned.

        The driver of the run that has spawned this one calls it, and does all the waiting.
        """
        self.invoker.is_alone = lambda: False
        self._attached(partial(self._drive, lambda: 0, invocations))
        return self._take_spawned_names()

    def _may_be_cancellable(self) -> bool:
        root = self.service.root
        if root.is_cancellable is None:  # Otherwise an invocation has told.
            handler_is_cancellable = is_cancellable(self.invoker.handler_of(root))
            if handler_is_cancellable is not None:
                return handler_is_cancellable
        return super()._may_be_cancellable()

    def _drive_to_end(self) -> None:
        """Go on until the run ends, or needs an answer, or comes to a wait too long to sleep."""
        show_wait = self._settings.show_wait
        if show_wait is None:
            self._drive(lambda: math.inf if self._awaits_timer() else 0)
        else:
            self._drive_in_real_time(show_wait)

    def _drive_in_real_time(self, show_wait: ShowWait) -> None:
        while True:
            self._drive(lambda: 0)
            timer = self._first_awaited_timer()
            if timer is None:
                return
            if timer.execution.facts_of(timer.id).get("Role") == "internal":
                # The SDK has set this timer only to get a new invocation, so it may be skipped.
                gap = timer.due - timer.service.now()
                self.service.transact(partial(self.service.skip, gap + 1))
                continue
            seconds = pause_for(timer.service, timer.execution, timer.due, timer.id, show_wait)
            if seconds is None:
                return
            time.sleep(seconds)

    def _running_services(self) -> list[LocalService]:
        """Return this run and those that it has spawned, as far as they have not ended."""
        services = [self.service]
        if self._spawned:
            services += self._spawned.services
        return [service for service in services if service.root.status == RunStatus.RUNNING]

    def _first_awaited_timer(self) -> _AwaitedTimer | None:
        """Return the wait or retry delay that ends first in real time, here or in a spawned run."""
        timers = []
        for service in self._running_services():
            timer = service.next_awaited_timer()
            if timer is not None:
                due, id, execution = timer
                timers.append(_AwaitedTimer(service, execution, id, due))
        return min(timers, key=lambda timer: timer.due - timer.service.skipped, default=None)

    def _awaits_timer(self) -> bool:
        """Return whether this run or a spawned one awaits a wait or a retry delay."""
        services = self._running_services() if self._spawned else [self.service]
        for service in services:
            for execution in service.executions:
                if any(execution.awaited_timers()):
                    return True
        return False

    def _drive(self, allowance: Allowance, invocations: Counter[int] | None = None) -> None:
        """Invoke what is due, and skip time, until nothing is due within the allowance.

        `invocations` counts the invocations of each execution, by its index.
        """
        service = self.service
        spawned = self._spawned  # This is false while it holds no unfinished run.
        if invocations is None:
            invocations = Counter()
        while True:
            # Beside other runs, the clock must not pass a timer of theirs.
            own_allowance = (lambda: 0) if spawned else allowance
            execution = service.transact(partial(self._next_due, own_allowance))
            if execution is not None:
                self._invoke(execution, invocations)
                continue
            if not spawned:
                return
            was_any_due = spawned.invoke_due()
            if was_any_due or not spawned:
                continue
            if not self._skip_with_spawned(spawned, allowance):
                spawned.catch_up()
                return

    def _invoke(self, execution: Execution, invocations: Counter[int]) -> None:
        service = self.service
        executions = service.executions
        link_number = service.link_number
        self._check_can_end(execution, invocations[execution.index])
        counts_against_limit = self.invoker.invoke(execution)
        if counts_against_limit:
            invocations[execution.index] += 1
        if service.link_number != link_number:  # The run has continued as new.
            self._note_steps(executions)
            if self._settings.show_wait is not None:
                invocations.clear()  # In real time, a chain may rightly go on for ever.
        if self._spawned is not None:
            self._spawned.add(self._take_spawned_names())

    def _take_spawned_names(self) -> list[str]:
        new_runs = self.invoker.new_runs
        names = new_runs.spawned
        new_runs.spawned = []
        return names

    def _skip_with_spawned(self, spawned: SpawnedRuns, allowance: Allowance) -> bool:
        """Skip to the next timer of this run or a spawned one. Return whether that is allowed."""
        service = self.service
        moments = [spawned.next_change()]
        if service.has_work_left:
            moments.append(service.next_change())
        due = min((moment for moment in moments if moment is not None), default=None)
        if due is None:
            return False
        gap = due - service.now()
        allowed = allowance()
        if gap > allowed:
            return False
        service.transact(partial(service.skip, int(min(gap + 1, allowed))))
        return True

    def _attached_with_spawned(
        self, work: Callable[[], None], retry: RetryRequest | None = None, keep: bool = False
    ) -> None:
        """Call `work` as `_attached` does, and let it also drive the runs that this one spawns."""
        assert self._open_spawned is not None
        spawned = SpawnedRuns(self.service, self._open_spawned, self._max_invocations)

        def work_with_spawned() -> None:
            spawned.add(self._settings.runs.unfinished_descendants(self.service))
            self._spawned = spawned
            self.invoker.is_alone = lambda: not (spawned or self.invoker.new_runs.spawned)
            try:
                work()
                spawned.catch_up()
            finally:
                self._spawned = None

        self._attached(work_with_spawned, retry, keep)
        if spawned.refusal is not None:
            raise spawned.refusal

    def _next_due(self, allowance: Allowance) -> Execution | None:
        """Fire timers and skip time until an execution is due. Call this inside a transaction."""
        service = self.service
        while True:
            service.fire_timers()
            if not service.has_work_left:
                return None
            # The newest first: a tree of invokes then wakes each caller only once.
            for execution in reversed(service.executions):
                if service.may_invoke(execution):
                    return _first_due_part(service, execution)
            due = service.next_change()
            if due is None:
                return None
            gap = due - service.now()
            allowed = allowance()
            if gap > allowed:
                return None
            # Timestamps are rounded down, and a wait must never seem to end early.
            service.skip(int(min(gap + 1, allowed)))

    def _check_can_end(self, execution: Execution, invocations: int) -> None:
        """Raise `RunnerError` if there have been so many invocations that the run may never end."""
        limit = self._max_invocations
        depth = execution.depth
        if invocations >= limit and self.service.chain is not None:
            raise RunnerError(
                f"This run may never end: it has continued as new {self.service.link_number:,} "
                f"times, and its handler was invoked {limit:,} times in this call. To move it "
                "by a limited time, use advance() after open() or start(), or else raise "
                "max_invocations."
            )
        if max(depth, invocations) >= limit:
            what = "invokes have nested" if depth >= limit else "its handler was invoked"
            raise RunnerError(
                f"This run may never end: {what} {limit:,} times. Look for a loop or a "
                "recursion with no way out, or raise max_invocations."
            )

    def _attached(
        self, work: Callable[[], None], retry: RetryRequest | None = None, keep: bool = False
    ) -> None:
        """Call `work` as the run's only runner.

        Args:
            work: Drives the run.
            retry: A retry to make first. By default it is the one requested in the log, if any.
            keep: Whether to accept stored steps whose code has been edited.

        Raises:
            RunnerError: The run is in use, or the retry or the edited code is refused.
        """
        service = self.service
        if self._is_driving:
            raise RunnerError("The run is in use: it is already running.")
        with service.log.claimed():
            try:
                self._is_driving = True
                service.refresh()
                self._check_and_attach(retry, keep)
                self._has_driven = True
                work()
                # This is left out after Ctrl-C or a kill, which is how a run shows as interrupted.
                if service.is_attached:
                    service.transact(self._detach)
            except RunnerError as error:
                self._note_refusal(error)
                raise
            finally:
                self._is_driving = False
                self.invoker.uncompared_steps.clear()
        self._check_stand_ins()

    def _check_and_attach(self, retry: RetryRequest | None, keep: bool) -> None:
        """Make every check that may refuse the run, and only then store that it is being driven."""
        service = self.service
        request = service.retry_request
        if retry is None and request:
            retry = RetryRequest(
                request["Path"], request.get("Repeat", False), request.get("Failed", False)
            )
            keep = keep or request.get("Keep", False)
        plan = self._plan(retry) if retry else None

        kept_steps = {}
        if keep:
            from durable_local._runner.edit_check import steps_to_keep

            kept_steps = steps_to_keep(service, self.invoker, plan)
        else:
            self._check_for_edits(plan)

        def attach() -> None:
            late_request = None if plan else service.retry_request
            attached = {"EventType": "RunnerAttached"}
            if self._settings.limits:
                attached["Limits"] = self._settings.limits
            service.record(None, attached)
            if late_request:  # It came after we had looked, and is for the next runner.
                service.record(None, dict(late_request))
            self.invoker.close_interrupted()
            if plan:
                self._record_retry(plan)
            for index, facts in kept_steps.items():
                service.record(index, event("StepsKept", {}, service.now(), {"Steps": facts}))
            service.fire_timers()
            self._note_attached()

        service.transact(attach)

    def _note_steps(self, executions: list[Execution]) -> None:
        if self._settings.steps:
            self._step_keys.update(step_keys(executions))

    def _check_stand_ins(self) -> None:
        """Raise `RunnerError` if the run has succeeded, and some stand-in has matched no step."""
        service = self.service
        settings = self._settings
        if not settings.steps:
            return
        self._note_steps(service.executions)
        has_succeeded = service.root.status == RunStatus.SUCCEEDED
        # A stand-in may be meant for a step that a spawned run has yet to reach.
        if (
            self.checks_stand_ins
            and has_succeeded
            and not settings.runs.unfinished_descendants(service)
        ):
            check_matched(settings.steps, self._step_keys)

    def _detach(self) -> None:
        self.service.record(None, {"EventType": "RunnerDetached"})

    def _note_attached(self) -> None:
        """Record more in the transaction that records `RunnerAttached`. This is for subclasses."""

    def _note_refusal(self, error: RunnerError) -> None:
        """Act on an error while the run's lock is still held. This is for subclasses."""

    def _plan(self, request: RetryRequest) -> "Plan":
        from durable_local._retry.plan import plan_retry

        return plan_retry(self.service.root, request, self._blob_reader().get_text)

    def _blob_reader(self) -> Storage:
        """Return storage that reads the run's own blobs, and those in any handler's store."""
        stores = []
        for handler in (self._settings.handler, *self._settings.functions.values()):
            storage = storage_of(handler)
            if storage and storage.blobs:
                stores.append(storage.blobs)
        reader = self.service.reader
        return reader._replace(also_read=(*reader.also_read, *stores))

    def _check_for_edits(self, plan: "Plan | None") -> None:
        """Check the stored steps before a retry, or before a resume with code that may be new."""
        root = self.service.root
        if plan is None and (root.status != RunStatus.RUNNING or not root.invocations):
            return
        if self._settings.find_changes is None:
            changes = Changes(anything=not self._has_driven)
        else:
            changes = self._settings.find_changes()
        if plan is not None or changes.anything:
            from durable_local._runner.edit_check import refuse_edited_steps

            refuse_edited_steps(self.service, self.invoker, plan, changes, self._blob_reader())

    def _record_retry(self, plan: "Plan") -> None:
        """Record the changes that a retry has planned. Call this inside a transaction."""
        service = self.service
        for execution, changes in plan.changes.items():
            operation = execution.operations[execution.id]
            retried = event("ExecutionRetried", operation, service.now(), **changes)
            service.record(execution, retried)
        for callee in plan.superseded:
            service.finish(callee, "Stopped", error=_SUPERSEDED)
        # A callee may have ended after its caller had failed, when there was nobody to tell.
        for execution in plan.changes:
            for callee in list(execution.callees.values()):
                service.tell_caller(callee)
        service.deliver_messages()


def _first_due_part(service: LocalService, execution: Execution) -> Execution:
    """Return the execution, or an earlier part that is due, so a map's parts run in order."""
    if not (execution.is_part and execution.caller):
        return execution
    caller_index, _ = execution.caller
    for sibling in service.executions[caller_index].callees.values():
        if sibling.is_part and service.may_invoke(sibling):
            return sibling
    return execution
