"""Plays Lambda's part: invokes a handler once, and records how the invocation ends.

    transaction   InvocationStarted is recorded, and the event is built
    no lock       the handler runs, and each of its checkpoints is a transaction of its own
    transaction   InvocationCompleted is recorded, with the end of the execution if it has ended

If the process dies in the middle, the invocation stays open in the log, and the next runner closes
it with `Invoker.close_interrupted`.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from durable_core.extend.hosts import (
    DiskError,
    Facts,
    Failure,
    Outage,
    Record,
    RunnerSettings,
    StepDigest,
    is_debugger_quit,
    is_interruption,
)
from durable_core.limits import EXECUTION_BYTES
from durable_core.service import ErrorObject, Event
from durable_local._errors import OutageError, RunnerError, StoreError
from durable_local._runner.host import LambdaContext, LocalHost, NotCancellable
from durable_local._runner.new_runs import NewRuns
from durable_local._runner.settings import Handler, Settings, is_cancellable, is_durable
from durable_local._runner.waiting import time_to_wait_in_place
from durable_local._service.connection import Connection
from durable_local._service.execution import Execution, RunStatus, event, payload
from durable_local._service.late_callees import raced_from
from durable_local._service.late_ends import LateEnd, find_late_end
from durable_local._service.service import LocalService

_MAX_CRASHES_IN_A_ROW = 5
_CANCELLED_AT_START: ErrorObject = {
    "ErrorType": "Cancelled",
    "ErrorMessage": "The run was cancelled before its handler was called.",
}
# A handler may suspend only if some operation has one of these types and statuses.
_AWAITABLE = {
    ("STEP", "PENDING"),
    ("WAIT", "STARTED"),
    ("CALLBACK", "STARTED"),
    ("CHAINED_INVOKE", "STARTED"),
}


class _Outcome(NamedTuple):
    """How a call of a handler has ended: with a response, or with a crash."""

    response: Any = None
    crash: ErrorObject | None = None


class Invoker:
    """Invokes the executions of one run, one invocation at a time."""

    def __init__(self, service: LocalService, settings: Settings) -> None:
        self.calls = 0
        """How many calls the service has had, as `Faults` numbers them."""
        self.uncompared_steps: dict[str, frozenset[str]] = {}
        """By the ARN of an execution, the stored steps that its replay must check for edits."""
        self.is_alone: Callable[[], bool] = lambda: True
        """Whether no other run needs this process, so that an invocation may sleep in a wait."""
        self._service = service
        self._settings = settings
        # The run may have been stored by a runner that knew the handler by another name.
        self._functions = {
            settings.function_name: settings.handler,
            service.first_function: settings.handler,
            **settings.functions,
        }
        self.new_runs = NewRuns(service, settings.runs, self._functions, self._is_durable)

    def _is_durable(self, function: str) -> bool:
        handler = self._functions[function]
        return handler is self._settings.handler or is_durable(handler)

    def handler_of(self, execution: Execution) -> Handler:
        """Return an execution's handler. Raise `RunnerError` if the runner was not given it."""
        if execution.caller is None and execution.function == self._service.first_function:
            return self._settings.handler
        if execution.function not in self._functions:
            raise RunnerError(f"This run needs the function {execution.function!r} to go on.")
        return self._functions[execution.function]

    def invoke(self, execution: Execution, note_end: Callable[[], None] = lambda: None) -> bool:
        """Make one invocation of an execution's handler.

        Args:
            execution: An execution that is due.
            note_end: May record more in the transaction that ends the invocation.

        Returns:
            False if the service ended the invocation early, as `Faults.replay_always` does. Such
            an invocation does not count towards `max_invocations`.

        Raises:
            RunnerError: The run cannot go on here and now, but it has not failed.
        """
        service = self._service
        handler = self.handler_of(execution)
        is_plain = execution.caller is not None and not is_durable(handler)
        has_quota = service.limits != "lifted"
        connection = self._connect(execution)
        host = self._make_host(execution, connection, has_quota)
        context = LambdaContext(execution.function, host, connection.deadline, execution.tenant_id)

        def begin() -> Event:
            wire_event = connection.event()
            local = {"RequestId": context.aws_request_id}
            started = event("InvocationStarted", {}, service.now(), local)
            if is_cancellable(handler):
                started["IsCancellable"] = True
            service.record(execution, started)
            return wire_event

        wire_event = service.transact(begin)
        # This is asked only now, since a request is accepted unseen until the invocation is stored.
        if execution.has_queued_cancellation and len(execution.operations) == 1:
            context.durable_host = replace(host, is_cancelled_at_start=True)
        if has_quota:
            # This is imported late, since a job whose limits are lifted needs none of it.
            from durable_local._runner import cautions

            if execution.invocations == 1:
                cautions.check_invoke(service, execution, is_plain)

        if is_plain:
            call = partial(_call_plain, handler, execution, context)
        else:
            call = partial(handler, wire_event, context)
        response, crash = self._call_handler(call, connection)
        mismatch = None
        if self._settings.refuses_mismatch and not crash:
            mismatch = mismatch_in(response)

        def end() -> None:
            # After an interrupt the service has read its log again, and made new objects.
            current = service.executions[execution.index]
            if crash:
                record_crash(service, current, crash, is_plain, connection.has_stored)
            elif mismatch:
                _complete_invocation(service, current, again=True)
            else:
                late_end = None
                if current.caller is not None:
                    answered_at = max(host.answer_times, default=0)
                    late_end = find_late_end(current, answered_at, service.now(), is_plain)
                _complete_invocation(
                    service, current, again=connection.is_revoked, awaited=host.awaited
                )
                self._apply_response(current, response, host.failure, late_end)
            service.deliver_messages()  # Some may have come after its last checkpoint.
            note_end()

        service.transact(end)
        if mismatch:
            raise RunnerError(mismatch)
        if has_quota:
            cautions.check_result(execution)
        return not connection.is_revoked

    def _connect(self, execution: Execution) -> Connection:
        return Connection(
            self._service,
            execution,
            self._functions,
            faults=self._settings.faults,
            number_call=self._number_call,
            seconds=self._settings.invocation_timeout,
            should_pause=self._settings.should_pause,
            start_run=self.new_runs.start,
        )

    def _make_host(
        self, execution: Execution, connection: Connection, has_quota: bool
    ) -> LocalHost:
        """Gather all that the SDK is told about one invocation, besides its event."""
        service = self._service
        settings = self._settings
        time_to_sleep = None
        if settings.show_wait:
            time_to_sleep = partial(
                time_to_wait_in_place,
                service,
                execution,
                connection.deadline,
                settings.show_wait,
                self.is_alone,
            )
        runner = RunnerSettings(
            is_local=True,
            is_part=execution.is_part,
            has_input_messages=execution.has_input_messages,
            has_quota=has_quota,
            operations_used=execution.counted,
            clock_skew=service.skipped / 1000,
            raced_from=raced_from(service.executions, execution),
            reruns=dict(execution.reruns),
            reopened=execution.reopened_keys(),
            reopened_after=execution.reopened_after(),
            stand_ins=settings.steps,
            time_to_sleep=time_to_sleep,
            note_map=settings.note_map,
            uncompared_steps=self.uncompared_steps.get(execution.arn, frozenset()),
            last_attempt_of_other_parts=partial(service.last_attempt_of_other_parts, execution),
        )
        observers: list[Any] = [connection, *settings.observers]
        return LocalHost(
            connection,
            announce_steps=settings.announce_steps,
            observers=observers,
            runner=runner,
            take_facts=connection.take_facts,
            folder=service.log.blobs,
            limits=service.limits,
            trace_header=execution.trace_header,
        )

    def _call_handler(self, call: Callable[[], Any], connection: Connection) -> _Outcome:
        """Run the handler, close its connection, and return what Lambda would have seen."""
        try:
            outcome = _Outcome(response=call())
        except NotCancellable:
            outcome = _Outcome(response={"Status": "FAILED", "Error": _CANCELLED_AT_START})
        except BaseException as error:
            outcome = _Outcome(crash=_crash_of(error, self._service.log.is_served))
        finally:
            connection.close()
            StepDigest.forget_large_values()
        if connection.has_timed_out:
            seconds = self._settings.invocation_timeout
            message = f"The invocation timed out after {seconds:g} seconds."
            return _Outcome(crash=_error("Sandbox.Timedout", message))
        return outcome

    def close_interrupted(self) -> None:
        """Log the invocation, if any, that was open when an earlier runner died."""
        for execution in self._service.executions:
            if execution.invocation:
                error = _error("Runtime.ExitError", "The runner was interrupted.")
                # It died at some time after its last event, which may be days ago.
                began = execution.invocation["EventTimestamp"]
                end = max(began, execution.events[-1]["EventTimestamp"])
                _complete_invocation(self._service, execution, again=True, error=error, end=end)
                self._service.deliver_messages()

    def _number_call(self) -> int:
        self.calls += 1
        return self.calls

    def _apply_response(
        self, execution: Execution, response: Any, failure: Facts, late_end: LateEnd | None
    ) -> None:
        """End the execution if its handler's response says so, or if that is invalid."""
        problem = None
        match response:
            case _ if execution.status != RunStatus.RUNNING:
                pass
            case dict() if len(json.dumps(response, default=str)) > EXECUTION_BYTES:
                problem = f"The response is over {EXECUTION_BYTES:,} bytes."
            case {"Status": "SUCCEEDED"} if "Error" not in response:
                self._service.finish(
                    execution, "Succeeded", result=response.get("Result"), late_end=late_end
                )
            case {"Status": "FAILED"} if "Result" not in response:
                self._service.finish(
                    execution,
                    "Failed",
                    error=response.get("Error"),
                    facts=failure,
                    late_end=late_end,
                )
            case {"Status": "PENDING"}:
                if not execution.is_due and not _has_pending_operation(execution):
                    problem = "Cannot return PENDING status with no pending operations."
            case _:
                problem = "The handler's response is not valid. Is it decorated with @durable?"
        if problem:
            error = _error("InvalidParameterValueException", problem)
            self._service.finish(execution, "Failed", error=error)


def record_crash(
    service: LocalService,
    execution: Execution,
    error: ErrorObject,
    is_plain: bool,
    has_stored: bool,
) -> None:
    """End the open invocation with an error, and the execution too if it keeps crashing.

    A plain function, which is one that is not durable, fails at its first crash. `has_stored` says
    whether the invocation had stored anything, in which case the count of crashes starts again.
    """
    crashes = 1 if has_stored else execution.crashes + 1
    _complete_invocation(service, execution, again=True, error=error, crashes=crashes)
    if is_plain:
        service.finish(execution, "Failed", error=error)
    elif crashes >= _MAX_CRASHES_IN_A_ROW:  # Lambda would go on trying for hours.
        suffix = f" ({crashes} invocations in a row ended so, with nothing stored between.)"
        error = {**error, "ErrorMessage": error["ErrorMessage"] + suffix}
        service.finish(execution, "Failed", error=error)


def _complete_invocation(
    service: LocalService,
    execution: Execution,
    again: bool,
    error: ErrorObject | None = None,
    crashes: int = 0,
    end: int | None = None,
    awaited: Sequence[str] = (),
) -> None:
    """Record the end of the open invocation, with what decides when the next one is due.

    Args:
        service: The run's service, inside a transaction.
        execution: The execution that was invoked.
        again: Whether to invoke it again even if nothing changes.
        error: The error with which the invocation crashed.
        crashes: How many invocations in a row have now crashed.
        end: When it ended, if that was not just now.
        awaited: The ids of the operations for which it suspended.
    """
    start = execution.invocation
    assert start
    now = service.now()
    details = {"StartTimestamp": start["EventTimestamp"], "EndTimestamp": end or now}
    details |= start["Local"]
    if error:
        details["Error"] = payload(error)

    # The handler knows of the changes that it made itself, so those need no new invocation.
    unseen = [id for id in execution.unseen if _is_service_change(Record(execution.operations[id]))]
    local = {"Again": again, "Crashes": crashes, "Unseen": unseen}
    callbacks = [id for id in awaited if _is_callback(execution, id)]
    if callbacks:
        local["Awaited"] = callbacks
    if awaited:
        ids_with_timers = {id for id, _ in execution.timers}
        local["AwaitedTimers"] = sorted(ids_with_timers.intersection(awaited))
    service.record(execution, event("InvocationCompleted", {}, now, local, **details))


def mismatch_in(response: Any) -> str | None:
    """Return the error's message, if a handler has failed with `NonDeterminismError`."""
    match response:
        case {"Status": "FAILED", "Error": {"ErrorType": "NonDeterminismError"} as error}:
            return str(error.get("ErrorMessage"))
    return None


def _crash_of(error: BaseException, is_served: bool) -> ErrorObject:
    """Return the error that Lambda would record for an exception that escaped the handler.

    What is no crash of the handler is raised instead: an interrupt, a failed test, a full disk or
    an outage.
    """
    if is_debugger_quit(error):
        raise KeyboardInterrupt from None
    if is_interruption(error):
        raise error
    if isinstance(error, DiskError):  # Another invocation would only run the step again.
        raise StoreError(str(error)) from None
    if isinstance(error, Outage):
        remedy = "a server will try again" if is_served else "the run can be resumed"
        raise OutageError(f"{error} What had ended is stored, and {remedy}.") from None
    if isinstance(error, Exception):
        return Failure.capture(error).to_wire()
    return _error("Runtime.ExitError", f"The runtime exited: {error!r}")


def _is_callback(execution: Execution, id: str) -> bool:
    return id in execution.operations and execution.operations[id]["Type"] == "CALLBACK"


def _has_pending_operation(execution: Execution) -> bool:
    return any(
        (operation["Type"], operation["Status"]) in _AWAITABLE
        for operation in execution.operations.values()
    )


def _is_service_change(record: Record) -> bool:
    """Return whether the service, and not the handler, gave an operation its status."""
    if record.status == "READY":
        return True
    return record.operation["Type"] not in ("STEP", "CONTEXT") and record.status != "STARTED"


def _call_plain(handler: Handler, execution: Execution, context: LambdaContext) -> Any:
    """Call a function that is not durable, and give its result the form of a durable response."""
    result = handler(json.loads(execution.input_text or "{}"), context)
    return {"Status": "SUCCEEDED", "Result": json.dumps(result)}


def _error(kind: str, message: str) -> ErrorObject:
    return {"ErrorType": kind, "ErrorMessage": message}
