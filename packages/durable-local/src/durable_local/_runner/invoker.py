"""Lambda's part: invoke a handler once, and act on how the invocation ends."""

import inspect
import json
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

from durable_core import Blobs, DirectoryBlobs, Observer
from durable_core.extend.hosts import (
    DiskError,
    Facts,
    Failure,
    Host,
    Outage,
    Record,
    RunnerSettings,
    StepDigest,
    Storage,
    is_debugger_quit,
    is_interruption,
)
from durable_core.limits import CONTEXT_BYTES, EXECUTION_BYTES
from durable_core.service import ErrorObject, Event
from durable_local._errors import OutageError, RunnerError, StoreError
from durable_local._runner.cautions import check_invoke, check_result
from durable_local._runner.new_runs import NewRuns
from durable_local._runner.registry import Runs
from durable_local._runner.stand_ins import StandIns
from durable_local._runner.waiting import ShowWait, time_to_wait_in_place
from durable_local._service.connection import Connection, Faults
from durable_local._service.execution import Execution, RunStatus, event, payload
from durable_local._service.late_callees import raced_from
from durable_local._service.late_ends import LateEnd, find_late_end
from durable_local._service.service import ARN_PREFIX, LocalService
from durable_runtime import DurableHandler


class _NotCancellable(BaseException):
    """A run was cancelled before it began, and its handler turns out not to allow that."""


@dataclass(frozen=True)
class LocalHost(Host):
    folder: Blobs | None = None
    """The run's own."""
    limits: str | None = None
    awaited: list[str] = field(default_factory=list)
    failure: Facts = field(default_factory=Facts)
    answer_times: list[float] = field(default_factory=list)
    is_cancelled_at_start: bool = False

    def with_options(
        self,
        announce_steps: bool,
        observers: Sequence[Observer],
        storage: Storage,
        is_cancellable: bool = False,
    ) -> Self:
        if self.is_cancelled_at_start and not is_cancellable:
            raise _NotCancellable
        return super().with_options(announce_steps, observers, storage, is_cancellable)

    def note_last_answer(self, arrived_at: float) -> None:
        self.answer_times.append(arrived_at)

    def note_failure(self, facts: Facts) -> None:
        self.failure.update(facts)

    def note_suspension(self, awaits: Collection[str]) -> None:
        self.awaited.extend(awaits)

    def choose_storage(self, handlers: Storage) -> Storage:
        if self.folder is None:
            return handlers
        if self.limits is None or (self.limits == "strict" and handlers.blobs is None):
            return handlers._replace(also_read=(self.folder,))
        if handlers.blobs is None:  # only what a context cannot hold, since files are slower
            return handlers._replace(blobs=self.folder, threshold=CONTEXT_BYTES)
        # The folder stands in for the handler's store, which may be a real bucket.
        earlier = (handlers.blobs,) if isinstance(handlers.blobs, DirectoryBlobs) else ()
        return handlers._replace(blobs=self.folder, also_read=earlier)


@dataclass
class LambdaContext:
    function_name: str
    durable_host: Host | None = field(repr=False)
    deadline: float = float("inf")
    tenant_id: str | None = None
    aws_request_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    function_version: str = "$LATEST"
    memory_limit_in_mb: str = "10240"
    log_group_name: str = "local"
    log_stream_name: str = "local"
    identity: None = None
    client_context: None = None

    @property
    def invoked_function_arn(self) -> str:
        return f"{ARN_PREFIX}{self.function_name}:{self.function_version}"

    def get_remaining_time_in_millis(self) -> int:
        return int(1000 * min(max(0, self.deadline - time.monotonic()), 2**31))


Handler = Callable[[Any, Any], Any]

_MOST_CRASHES = 5
_CANCELLED_AT_START: ErrorObject = {
    "ErrorType": "Cancelled",
    "ErrorMessage": "The run was cancelled before its handler was called.",
}
_AWAITABLE = {
    ("STEP", "PENDING"),
    ("WAIT", "STARTED"),
    ("CALLBACK", "STARTED"),
    ("CHAINED_INVOKE", "STARTED"),
}


class Changes(NamedTuple):
    """What is known to have changed since a run was last driven."""

    anything: bool
    """Whether any code or data may have changed."""
    code: bool = False
    """Whether a function or a class is known to have changed."""


@dataclass(frozen=True)
class Settings:
    handler: Handler
    function_name: str
    functions: Mapping[str, Handler]
    invocation_timeout: float
    max_invocations: int
    faults: Faults
    announce_steps: bool
    observers: Sequence[Observer]
    steps: StandIns
    runs: Runs
    """Where the runs that it spawns go."""
    limits: str | None = None
    show_wait: ShowWait | None = None
    """If it is given, short waits are sat out, and no wait is skipped."""
    note_map: Callable[[str, str, Any], None] | None = None
    find_changes: Callable[[], Changes] | None = None
    """Tells what has changed since the run was last driven. Only a job can know that."""
    should_pause: Callable[[], bool] = lambda: False
    """If it returns True, an invocation ends as soon as its running steps are stored."""
    refuses_mismatch: bool = False
    """Whether code that does not match the history raises `RunnerError`, and fails no run."""


class Invoker:
    def __init__(self, service: LocalService, settings: Settings) -> None:
        self.calls = 0
        self.uncompared_steps: dict[str, frozenset[str]] = {}
        """By the ARN of an execution, the stored steps that its replay must check for edits."""
        self.is_alone: Callable[[], bool] = lambda: True
        """Whether no other run needs this process, so that an invocation may sit out a wait."""
        self._service = service
        self._settings = settings
        # The run may have been stored by a runner that knew the handler by another name.
        own = dict.fromkeys((settings.function_name, service.first_function), settings.handler)
        self._functions = {**own, **settings.functions}
        self.new_runs = NewRuns(service, settings.runs, self._functions, self._is_durable)

    def _is_durable(self, function: str) -> bool:
        handler = self._functions[function]
        return handler is self._settings.handler or is_durable(handler)

    def handler_of(self, execution: Execution) -> Handler:
        if execution.caller is None and execution.function == self._service.first_function:
            return self._settings.handler
        if execution.function not in self._functions:
            raise RunnerError(f"This run needs the function {execution.function!r} to go on.")
        return self._functions[execution.function]

    def invoke(self, execution: Execution, note_end: Callable[[], None] = lambda: None) -> bool:
        """Make one invocation. Returns False if it only ended because a fault asked for replay.

        `note_end` may record more in the transaction that ends the invocation.
        """
        service, settings = self._service, self._settings
        handler = self.handler_of(execution)
        limits = settings.faults, self._number_call, settings.invocation_timeout
        connection = Connection(
            service, execution, self._functions, *limits, settings.should_pause, self.new_runs.start
        )
        observers: list[Any] = [connection, *settings.observers]
        wait_in_place = None
        if show := settings.show_wait:
            wait_in_place = partial(
                time_to_wait_in_place, service, execution, connection.deadline, show, self.is_alone
            )
        runner = RunnerSettings(
            is_local=True,
            is_part=execution.is_part,
            has_input_messages=execution.has_input_messages,
            has_quota=service.limits != "lifted",
            operations_used=execution.counted,
            clock_skew=service.skipped / 1000,
            raced_from=raced_from(service.executions, execution),
            reruns=dict(execution.reruns),
            reopened=execution.reopened_keys(),
            reopened_after=execution.reopened_after(),
            stand_ins=settings.steps,
            time_to_sleep=wait_in_place,
            note_map=settings.note_map,
            uncompared_steps=self.uncompared_steps.get(execution.arn, frozenset()),
            last_attempt_of_other_parts=partial(service.last_attempt_of_other_parts, execution),
        )
        host = LocalHost(
            connection,
            announce_steps=settings.announce_steps,
            observers=observers,
            runner=runner,
            take_facts=connection.take_facts,
            folder=service.log.blobs,
            limits=service.limits,
            trace_header=execution.trace_header,
        )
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
        response, crash = None, None
        is_plain = execution.caller is not None and not is_durable(handler)
        if execution.invocations == 1 and runner.has_quota:
            check_invoke(service, execution, is_plain)
        try:
            if is_plain:
                response = _call_plain(handler, execution, context)
            else:
                response = handler(wire_event, context)
        except _NotCancellable:
            response = {"Status": "FAILED", "Error": _CANCELLED_AT_START}
        except BaseException as error:
            crash = _crash_of(error, service.log.is_served)
        finally:
            connection.close()
            StepDigest.forget_large_values()
        if connection.has_timed_out:
            message = f"The invocation timed out after {settings.invocation_timeout:g} seconds."
            crash = _error("Sandbox.Timedout", message)

        mismatch = None
        if settings.refuses_mismatch and not crash:
            mismatch = mismatch_in(response)

        def end() -> None:
            current = service.executions[execution.index]
            if crash:
                record_crash(service, current, crash, is_plain, connection.has_stored)
            elif mismatch:
                _complete(service, current, again=True)
            else:
                late_end = None
                if current.caller is not None:
                    answered_at = max(host.answer_times, default=0)
                    late_end = find_late_end(current, answered_at, service.now(), is_plain)
                _complete(service, current, again=connection.is_revoked, awaited=host.awaited)
                self._obey(current, response, host.failure, late_end)
            service.deliver_messages()  # those that came after its last checkpoint
            note_end()

        service.transact(end)
        if mismatch:
            raise RunnerError(mismatch)
        if runner.has_quota:
            check_result(execution)
        return not connection.is_revoked

    def close_interrupted(self) -> None:
        """Log the invocation, if any, that was open when an earlier runner died."""
        for execution in self._service.executions:
            if execution.invocation:
                error = _error("Runtime.ExitError", "The runner was interrupted.")
                # It died at some time after its last event, which may be days ago.
                end = max(e["EventTimestamp"] for e in (execution.invocation, execution.events[-1]))
                _complete(self._service, execution, again=True, error=error, end=end)
                self._service.deliver_messages()

    def _number_call(self) -> int:
        self.calls += 1
        return self.calls

    def _obey(
        self, execution: Execution, response: Any, failure: Facts, late_end: LateEnd | None
    ) -> None:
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
                states = ((each["Type"], each["Status"]) for each in execution.operations.values())
                if not execution.is_due and _AWAITABLE.isdisjoint(states):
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
    """End the open invocation with an error, and the execution too if it keeps crashing."""
    crashes = 1 if has_stored else execution.crashes + 1
    _complete(service, execution, again=True, error=error, crashes=crashes)
    if is_plain:
        service.finish(execution, "Failed", error=error)
    elif crashes >= _MOST_CRASHES:  # Lambda would go on, for hours
        suffix = f" ({crashes} invocations in a row ended so, with nothing stored between.)"
        error = {**error, "ErrorMessage": error["ErrorMessage"] + suffix}
        service.finish(execution, "Failed", error=error)


def _complete(
    service: LocalService,
    execution: Execution,
    again: bool,
    error: ErrorObject | None = None,
    crashes: int = 0,
    end: int | None = None,
    awaited: Sequence[str] = (),
) -> None:
    start, now = execution.invocation, service.now()
    assert start
    details = {"StartTimestamp": start["EventTimestamp"], "EndTimestamp": end or now}
    details |= start["Local"]
    details |= {"Error": payload(error)} if error else {}
    operations = execution.operations
    unseen = [id for id in execution.unseen if _is_service_change(Record(operations[id]))]
    local = {"Again": again, "Crashes": crashes, "Unseen": unseen}
    if callbacks := [id for id in awaited if _is_callback(execution, id)]:
        local["Awaited"] = callbacks
    if awaited:
        local["AwaitedTimers"] = sorted({id for id, _ in execution.timers}.intersection(awaited))
    service.record(execution, event("InvocationCompleted", {}, now, local, **details))


def mismatch_in(response: Any) -> str | None:
    """Return the error's message, if a handler's response says that replay went astray."""
    match response:
        case {"Status": "FAILED", "Error": {"ErrorType": "NonDeterminismError"} as error}:
            return str(error.get("ErrorMessage"))
    return None


def _crash_of(error: BaseException, is_served: bool) -> ErrorObject:
    """What Lambda would record. What is meant for the person or the test is raised again."""
    if is_debugger_quit(error):
        raise KeyboardInterrupt from None
    if is_interruption(error):
        raise error
    if isinstance(error, DiskError):  # another invocation would only run the step again
        raise StoreError(str(error)) from None
    if isinstance(error, Outage):
        way_on = "a server will try again" if is_served else "the run can be resumed"
        raise OutageError(f"{error} What had ended is stored, and {way_on}.") from None
    if isinstance(error, Exception):
        return Failure.capture(error).to_wire()
    return _error("Runtime.ExitError", f"The runtime exited: {error!r}")


def _is_callback(execution: Execution, id: str) -> bool:
    return id in execution.operations and execution.operations[id]["Type"] == "CALLBACK"


def _is_service_change(record: Record) -> bool:
    return record.status == "READY" or (
        record.operation["Type"] not in ("STEP", "CONTEXT") and record.status != "STARTED"
    )


def storage_of(handler: Handler) -> Storage | None:
    """None if it is no durable handler."""
    inner = _durable_handler_in(handler)
    return None if inner is None else inner.__durable__


def is_cancellable(handler: Handler) -> bool | None:
    """Return whether a handler allows `run.cancel()`, or None if a decorator hides that."""
    inner = _durable_handler_in(handler)
    return None if inner is None else inner.cancellable


def _durable_handler_in(handler: Handler) -> DurableHandler | None:
    inner = inspect.unwrap(handler, stop=lambda each: isinstance(each, DurableHandler))
    return inner if isinstance(inner, DurableHandler) else None


def is_durable(handler: Handler) -> bool:
    return storage_of(handler) is not None


def _call_plain(handler: Handler, execution: Execution, context: LambdaContext) -> Any:
    result = handler(json.loads(execution.input_text or "{}"), context)
    return {"Status": "SUCCEEDED", "Result": json.dumps(result)}


def _error(kind: str, message: str) -> ErrorObject:
    return {"ErrorType": kind, "ErrorMessage": message}
