"""A local run with its handler: invokes what is due, and skips or sits out the time between."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from durable_core.extend.hosts import Storage
from durable_core.service import ErrorObject
from durable_local._errors import RunnerError
from durable_local._retry.request import RetryRequest
from durable_local._runner.invoker import Changes, Invoker, Settings, is_cancellable, storage_of
from durable_local._runner.spawned import SpawnedRuns
from durable_local._runner.stand_ins import check_matched, step_keys
from durable_local._runner.waiting import pause_for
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


class Driver(LocalSource):
    def __init__(
        self,
        service: LocalService,
        settings: Settings,
        open_spawned: Callable[[str], "Driver"] | None = None,
        step_keys: dict[str, None] | None = None,
    ) -> None:
        """`open_spawned` returns the driver of a run that this one has spawned. Without it, those
        are left to others. `step_keys` gathers the steps of the runs that stand-ins may be for.
        """
        super().__init__(service)
        self.checks_stand_ins = service.chain is None
        """Whether this driver sees all the steps that the stand-ins could have been meant for."""
        self._open_spawned = open_spawned
        self._spawned: SpawnedRuns | None = None
        self._step_keys = {} if step_keys is None else step_keys
        self.invoker = Invoker(service, settings)
        self._settings = settings
        self._most = settings.max_invocations
        self._limits = {"Limits": settings.limits} if settings.limits else {}
        self._is_driving = False
        self._has_driven = False

    def start(self) -> None:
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

    def take_turn_beside(self, invocations: Counter[int]) -> list[str]:
        """Invoke what is due, skip no time, and return the names of the runs that this spawned.

        The driver of the run that has spawned this one calls it, and does all the waiting.
        """
        self.invoker.is_alone = lambda: False
        self._attached(partial(self._drive, lambda: 0, invocations))
        return self._take_spawned_names()

    def _may_be_cancellable(self) -> bool:
        root = self.service.root
        if root.is_cancellable is None:  # Otherwise an invocation has told.
            allows_it = is_cancellable(self.invoker.handler_of(root))
            if allows_it is not None:
                return allows_it
        return super()._may_be_cancellable()

    def _drive_to_end(self) -> None:
        service, show = self.service, self._settings.show_wait
        if show is None:
            self._drive(lambda: math.inf if self._awaits_timer() else 0)
            return
        while True:
            self._drive(lambda: 0)
            first = self._first_awaited_timer()
            if first is None:
                return
            waiting, (due, id, execution) = first
            if execution.facts_of(id).get("Role") == "internal":  # it only brings a new invocation
                service.transact(partial(service.skip, due + 1 - waiting.now()))
            elif (pause := pause_for(waiting, execution, due, id, show)) is None:
                return
            else:
                time.sleep(pause)

    def _running_services(self) -> list[LocalService]:
        """Return this run and those that it has spawned, as far as they have not ended."""
        services = [self.service]
        if self._spawned:
            services += self._spawned.services
        return [service for service in services if service.root.status == RunStatus.RUNNING]

    def _first_awaited_timer(self) -> tuple[LocalService, tuple[int, str, Execution]] | None:
        timers = []
        for service in self._running_services():
            timer = service.next_awaited_timer()
            if timer is not None:
                timers.append((service, timer))
        return min(timers, key=lambda pair: pair[1][0] - pair[0].skipped, default=None)

    def _awaits_timer(self) -> bool:
        services = self._running_services() if self._spawned else [self.service]
        return any(
            any(each.awaited_timers()) for service in services for each in service.executions
        )

    def _drive(
        self, allowance: Callable[[], float], invocations: Counter[int] | None = None
    ) -> None:
        """`allowance` says how many milliseconds may still be skipped."""
        service, spawned = self.service, self._spawned
        if invocations is None:
            invocations = Counter()
        while True:
            # Beside other runs, the clock must not pass a timer of theirs.
            own_allowance = (lambda: 0) if spawned else allowance
            execution = service.transact(partial(self._next_due, own_allowance))
            if execution is not None:
                self._invoke(execution, invocations)
            elif not spawned:
                return
            elif not spawned.invoke_due() and spawned and not self._skip_beside(spawned, allowance):
                spawned.catch_up()
                return

    def _invoke(self, execution: Execution, invocations: Counter[int]) -> None:
        service = self.service
        executions, link_number = service.executions, service.link_number
        self._check_can_end(execution, invocations[execution.index])
        invocations[execution.index] += self.invoker.invoke(execution)
        if service.link_number != link_number:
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

    def _skip_beside(self, spawned: SpawnedRuns, allowance: Callable[[], float]) -> bool:
        """Skip to the next timer of this run or a spawned one. Return whether that is allowed."""
        service = self.service
        moments = [spawned.next_change()]
        if service.has_work_left:
            moments.append(service.next_change())
        due = min((moment for moment in moments if moment is not None), default=None)
        if due is None:
            return False
        gap, allowed = due - service.now(), allowance()
        if gap > allowed:
            return False
        service.transact(partial(service.skip, int(min(gap + 1, allowed))))
        return True

    def _attached_with_spawned(
        self, work: Callable[[], None], retry: RetryRequest | None = None, keep: bool = False
    ) -> None:
        """Do work that also drives the runs which this one has spawned."""
        assert self._open_spawned is not None
        spawned = SpawnedRuns(self.service, self._open_spawned, self._most)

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

    def _next_due(self, allowance: Callable[[], float]) -> Execution | None:
        service = self.service
        while True:
            service.fire_timers()
            if not service.has_work_left:
                return None
            # The newest first: a tree of invokes then wakes each caller only once.
            for execution in reversed(service.executions):
                if service.may_invoke(execution):
                    return _first_of_its_kind(service, execution)
            due = service.next_change()
            if due is None or (gap := due - service.now()) > (allowed := allowance()):
                return None
            # Timestamps are rounded down, and a wait must never seem to end early.
            service.skip(int(min(gap + 1, allowed)))

    def _check_can_end(self, execution: Execution, invocations: int) -> None:
        depth = execution.depth
        if invocations >= self._most and self.service.chain is not None:
            raise RunnerError(
                f"This run may never end: it has continued as new {self.service.link_number:,} "
                f"times, and its handler was invoked {self._most:,} times in this call. To move it "
                "by a limited time, use advance() after open() or start(), or else raise "
                "max_invocations."
            )
        if max(depth, invocations) >= self._most:
            what = "invokes have nested" if depth >= self._most else "its handler was invoked"
            raise RunnerError(
                f"This run may never end: {what} {self._most:,} times. Look for a loop or a "
                "recursion with no way out, or raise max_invocations."
            )

    def _attached(
        self, work: Callable[[], None], retry: RetryRequest | None = None, keep: bool = False
    ) -> None:
        service = self.service

        def attach() -> None:
            late_request = None if plan else service.retry_request
            service.record(None, {"EventType": "RunnerAttached", **self._limits})
            if late_request:  # It came after we had looked, and is for the next runner.
                service.record(None, dict(late_request))
            self.invoker.close_interrupted()
            if plan:
                self._carry_out(plan)
            for index, facts in kept_steps.items():
                service.record(index, event("StepsKept", {}, service.now(), {"Steps": facts}))
            service.fire_timers()
            self._note_attached()

        if self._is_driving:
            raise RunnerError("The run is in use: it is already running.")
        with service.log.claimed():
            try:
                self._is_driving = True
                service.refresh()
                if retry is None and (asked := service.retry_request):
                    retry = RetryRequest(
                        asked["Path"], asked.get("Repeat", False), asked.get("Failed", False)
                    )
                    keep = keep or asked.get("Keep", False)
                plan = self._plan(retry) if retry else None
                kept_steps = {}
                if keep:
                    from durable_local._runner.edit_check import steps_to_keep

                    kept_steps = steps_to_keep(service, self.invoker, plan)
                else:
                    self._check_for_edits(plan)
                service.transact(attach)
                self._has_driven = True
                work()
                # Left out after Ctrl-C or a kill, which is how a run shows as interrupted.
                if service.is_attached:
                    service.transact(self._detach)
            except RunnerError as error:
                self._note_refusal(error)
                raise
            finally:
                self._is_driving = False
                self.invoker.uncompared_steps.clear()
        self._check_stand_ins()

    def _note_steps(self, executions: list[Execution]) -> None:
        if self._settings.steps:
            self._step_keys.update(step_keys(executions))

    def _check_stand_ins(self) -> None:
        service, settings = self.service, self._settings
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
        """Record more in the transaction that takes the run up. This is for subclasses."""

    def _note_refusal(self, error: RunnerError) -> None:
        """Act on an error while the run's lock is still held. This is for subclasses."""

    def _plan(self, request: RetryRequest) -> "Plan":
        from durable_local._retry.plan import plan_retry

        return plan_retry(self.service.root, request, self._blob_reader().get_text)

    def _blob_reader(self) -> Storage:
        """Return storage that reads the run's own blobs, and those in any handler's store."""
        handlers = self._settings.handler, *self._settings.functions.values()
        stores = [each.blobs for each in map(storage_of, handlers) if each and each.blobs]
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

    def _carry_out(self, plan: "Plan") -> None:
        service = self.service
        for execution, changes in plan.changes.items():
            own = execution.operations[execution.id]
            service.record(execution, event("ExecutionRetried", own, service.now(), **changes))
        for callee in plan.superseded:
            service.finish(callee, "Stopped", error=_SUPERSEDED)
        for execution in plan.changes:  # an end may have found nobody to tell
            for callee in list(execution.callees.values()):
                service.tell_caller(callee)
        service.deliver_messages()


def _first_of_its_kind(service: LocalService, due: Execution) -> Execution:
    """The parts of a map run in the order of their items."""
    if not (due.is_part and due.caller):
        return due
    siblings = service.executions[due.caller[0]].callees.values()
    return next((each for each in siblings if each.is_part and service.may_invoke(each)), due)
