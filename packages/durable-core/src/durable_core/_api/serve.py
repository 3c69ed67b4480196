"""One invocation: what its host gives it, and how the handler's end becomes Lambda's response."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from inspect import iscoroutine
from itertools import count
from typing import Any, NamedTuple, Self

from durable_core._api.beginning import execution_name, open_execution, read_input
from durable_core._api.context import Context
from durable_core._basics.errors import (
    ORIGINS,
    Abort,
    ContinueAsNew,
    DurableError,
    LimitError,
    SerializationError,
    ServiceError,
    Suspend,
)
from durable_core._basics.failure import Failure
from durable_core._engine.invocation import Extensions, Invocation
from durable_core._engine.routine import Routine
from durable_core._engine.runner_settings import NO_RUNNER, RunnerSettings
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.cancel_requests import CANCEL_REQUEST_ID
from durable_core._history.chains import CLOSING_ID, CONTINUED_KEY, continued_as
from durable_core._history.ids import HANDLER, Identity, Kinds, deadline_id
from durable_core._history.journal import DirectJournal
from durable_core._history.messages import describe_unreceived
from durable_core._history.notifier import Notifier
from durable_core._history.observers import InvocationInfo, Observer
from durable_core._history.records import Facts, Update, moment
from durable_core._history.tracing import Trace, Tracer
from durable_core._operations.wait import wait_opening
from durable_core._serde.plain import PLAIN
from durable_core._serde.storage import DEFAULT_STORAGE, Storage
from durable_core._serde.text import size_in_bytes
from durable_core.limits import EXECUTION_BYTES, MIB
from durable_core.service import FINISHED, Event, Operation, Response, ServiceClient, Status


@dataclass(frozen=True)
class Host(ABC):
    """The contract for whatever runs a handler: Lambda's runtime, or the local runner."""

    client: ServiceClient
    announce_steps: bool = False
    is_cancellable: bool = False
    observers: Sequence[Observer] = ()
    runner: RunnerSettings = NO_RUNNER
    storage: Storage = DEFAULT_STORAGE
    trace_header: str | None = None
    """The X-Ray header to use in place of the one in Lambda's environment."""
    take_facts: Callable[[list[Update]], None] | None = None
    """Called with each checkpoint's updates and their facts, just before the client sends them."""

    def with_options(
        self,
        announce_steps: bool,
        observers: Sequence[Observer],
        storage: Storage,
        is_cancellable: bool = False,
    ) -> Self:
        """Return a copy of this host, with the options that the handler itself asks for."""
        return replace(
            self,
            announce_steps=self.announce_steps or announce_steps,
            is_cancellable=is_cancellable,
            observers=(*observers, *self.observers),
            storage=self.choose_storage(storage),
        )

    @abstractmethod
    def choose_storage(self, handlers: Storage) -> Storage:
        """Return where payloads go, given the storage that the handler asks for."""

    def trace_of(self, invocation: InvocationInfo) -> Trace | None:
        """Return the execution's trace, if one of the observers makes traces."""
        for observer in self.observers:
            if isinstance(observer, Tracer):
                # A tracer that fails here also fails as an observer, and that failure is logged.
                with suppress(Exception):
                    return observer.trace_of(invocation)
        return None

    @abstractmethod
    def note_suspension(self, awaits: Collection[str]) -> None:
        """Note that the invocation will return PENDING, until one of these operations changes."""

    @abstractmethod
    def note_last_answer(self, arrived_at: float) -> None:
        """Note that the handler has ended, and when its last answer arrived, or 0 if none did."""

    @abstractmethod
    def note_failure(self, facts: Facts) -> None:
        """Note that the invocation will return FAILED, with the facts about the failure's cause."""

    def open_journal(self, event: Event) -> DirectJournal:
        """Return the journal through which this invocation reads and writes its history."""
        notifier = Notifier(self.observers, event["DurableExecutionArn"])
        return DirectJournal(event, self.client, notifier, self.take_facts)


_DEADLINE_WAIT = "continue in a new invocation"

Handler = Callable[[str, Context], Any]
"""A handler as `serve` calls it, with the execution's input as JSON text."""


def serve(handler: Handler, event: Event, lambda_context: object, host: Host) -> Response:
    """Serve one invocation, and return Lambda's response.

    This raises if, and only if, Lambda should invoke the function again.
    """
    arn = event["DurableExecutionArn"]
    journal = host.open_journal(event)
    notifier = journal.notifier
    try:
        journal.load(event.get("InitialExecutionState") or {}, host.runner.operations_used)
        execution = _find_execution(journal)
        name = execution_name(execution, arn)
        execution_input = read_input(execution, name, journal, host.runner, host.storage)
    except Abort as abort:
        return _aborted(abort)

    info = InvocationInfo(
        execution_arn=arn,
        request_id=getattr(lambda_context, "aws_request_id", None),
        execution_started=moment(execution.get("StartTimestamp")),
        trace_header=host.trace_header or os.environ.get("_X_AMZN_TRACE_ID"),
    )
    remaining_ms = getattr(lambda_context, "get_remaining_time_in_millis", lambda: math.inf)()
    invocation = Invocation(
        execution_arn=arn,
        input_text=execution_input.text,
        lambda_context=lambda_context,
        execution_name=name,
        succession=execution_input.succession,
        only_replays=journal.only_replays,
        announce_steps=host.announce_steps,
        runner=host.runner,
        deadline=time.monotonic() + remaining_ms / 1000,
        notifier=notifier,
        storage=host.storage,
        started=execution.get("StartTimestamp", 0) / 1000,
        trace=host.trace_of(info),
    )
    notifier.tell("invocation_started", info)
    notifier.resumed(event.get("UpdatedOperationIds") or (), journal.history)
    info = replace(info, status="RETRY")  # Observers are told this status if we raise.
    if Extensions.claim_input:
        handler = Extensions.claim_input(invocation) or handler
    serving_token = Extensions.is_serving.set(True)
    try:
        try:
            open_execution(journal, execution_input, host.is_cancellable)
            response = _drive(handler, invocation, journal, execution, host)
        except Abort as abort:
            response = _aborted(abort)
        error = None
        if "Error" in response:
            error = DurableError.as_raised(response["Error"])
        if error and not host.runner.is_local:
            _log_failure(invocation, error)
        if response["Status"] != "PENDING" and not host.runner.is_local:
            _log_unreceived(invocation, journal)
        info = replace(info, status=response["Status"], error=error)
        return response
    finally:
        invocation.at_end.close()
        Extensions.is_serving.reset(serving_token)
        notifier.tell("invocation_ended", info)


def _find_execution(journal: DirectJournal) -> Operation:
    for operation in journal.history.values():
        if operation.get("Type") == "EXECUTION":
            return operation
    raise Abort(ServiceError("The history holds no EXECUTION operation.", retryable=False))


def _drive(
    handler: Handler,
    invocation: Invocation,
    journal: DirectJournal,
    execution: Operation,
    host: Host,
) -> Response:
    """Run the handler until it ends or has to suspend, and return the response that says which."""
    while True:
        invocation.has_late_starts = journal.has_late_starts
        routine = Routine(invocation, journal)
        routine.raced_from = invocation.runner.raced_from
        scope = Scope(routine, HANDLER._replace(closed=execution["Status"] in FINISHED))
        routine.is_cancellable = journal.get(CANCEL_REQUEST_ID) is not None
        try:
            value = _run(handler, scope, journal)
        except Suspend as suspend:
            awaits = suspend.awaits
            if suspend.out_of_time:
                awaits = _wait_out_deadline(routine, math.ceil(suspend.out_of_time))
                # If the wait is over before we return, what follows counts as a new invocation.
                invocation = replace(invocation, has_run_step=False)
            journal.commit()
            # The service invokes us again only for changes that we have not seen.
            # If a reply already showed one, replay now.
            if not journal.has_changed(awaits):
                host.note_suspension(awaits)
                return {"Status": "PENDING"}
        except Abort as abort:
            if abort.error:
                host.note_failure({"Fault": vars(abort.error).get(ORIGINS, ())})
            with suppress(Abort):
                routine.store_pure_results()
            raise
        except Exception as error:
            _commit_last(scope, journal)
            host.note_last_answer(routine.answered_at)
            host.note_failure(routine.provenance.failing(error))
            return _failed(error)
        else:
            _commit_last(scope, journal)
            host.note_last_answer(routine.answered_at)
            return _succeeded(value, journal, execution)


def _commit_last(scope: Scope, journal: DirectJournal) -> None:
    """Store what is left to store, now that the handler has returned or failed."""
    if scope.inboxes and journal.get(CLOSING_ID) is None:
        from durable_core._operations.inbox import store_unseen

        store_unseen(scope, journal)
    journal.commit()


class _Continued(NamedTuple):
    """Stands for the result of an execution that has handed over."""

    successor_name: str


def _run(handler: Handler, scope: Scope, journal: DirectJournal) -> Any:
    """Run the handler and return its result, or hand over to a successor if it asks for that."""
    invocation = scope.routine.invocation
    signal = None
    if journal.only_replays or journal.get(CLOSING_ID) is None:
        try:
            value = scope.routine.call(scope, partial(_call, handler, invocation, Context(scope)))
            if scope.continuation is None:
                return value
        except ContinueAsNew as raised:
            signal = raised

    from durable_core._operations.continuing import after_unwinding, start_successor

    if scope.continuation is not None:
        signal = after_unwinding(scope, scope.continuation)
    return _Continued(start_successor(invocation, journal, signal))


def _call(handler: Handler, invocation: Invocation, ctx: Context) -> Any:
    value = handler(invocation.input_text, ctx)
    # Only the result shows whether the handler is async, since a plain decorator may hide that.
    if iscoroutine(value):
        invocation.allow_async()
    return value


def _wait_out_deadline(routine: Routine, seconds: int) -> dict[str, str]:
    """Start a wait, outside the program's own ids, whose end brings a new invocation."""
    for number in count(1):
        id = deadline_id(number)
        if routine.journal.get(id) is None:
            break
    slot = Slot(routine, Identity(Kinds.WAIT, id, None, _DEADLINE_WAIT, _DEADLINE_WAIT))
    routine.provenance.seen = {}  # The wait follows from nothing that the program has done.
    slot.start(wait_opening(slot, seconds, "internal"))
    return {id: Status.STARTED}


def _succeeded(value: Any, journal: DirectJournal, execution: Operation) -> Response:
    """Return the response for a handler's result, which is a failure if it cannot be returned."""
    if type(value) is _Continued:
        return {"Status": "SUCCEEDED", "Result": PLAIN.dumps({CONTINUED_KEY: value.successor_name})}
    try:
        text = PLAIN.dumps(value)
        if continued_as(text) is not None:
            raise ValueError(f"only continue_as_new may write the key {CONTINUED_KEY!r}.")
    except Exception as error:
        return _failed(SerializationError(f"The handler's result cannot be returned: {error}"))
    response: Response = {"Status": "SUCCEEDED", "Result": text}
    # The response escapes the result a second time, and a checkpoint does not.
    if len(json.dumps(response)) <= EXECUTION_BYTES:
        return response
    size = size_in_bytes(text)
    if size > EXECUTION_BYTES:
        message = (
            f"The handler returned {size / MIB:.1f} MiB; the limit is {EXECUTION_BYTES // MIB} "
            "MiB. Store the result elsewhere, and return a reference to it."
        )
        return _failed(LimitError(message))
    id = execution["Id"]
    journal.commit(Update({"Id": id, "Type": "EXECUTION", "Action": "SUCCEED", "Payload": text}))
    return {"Status": "SUCCEEDED", "Result": ""}


def _log_failure(invocation: Invocation, error: DurableError) -> None:
    """Log an execution's failure. Lambda does not, since the invocation returns normally."""
    from durable_core._engine.logger import ReplayLogger

    logger = ReplayLogger(invocation, HANDLER, errorType=error.error_type)
    logger.error("The execution failed: %s\n%s", error, error.stack_trace)


def _log_unreceived(invocation: Invocation, journal: DirectJournal) -> None:
    """Warn of the messages that an execution on AWS has ended without receiving.

    The local service does this itself, since it also knows the messages in its queue.
    """
    if journal.inboxes is None:
        return
    from durable_core._engine.logger import ReplayLogger

    logger = ReplayLogger(invocation, HANDLER)
    for line in describe_unreceived(journal.inboxes.unreceived()):
        logger.warning("%s", line)
    passed = (message for _, message in journal.inboxes.passed_without_success())
    for line in describe_unreceived(passed, "passed to a recurse that did not succeed"):
        logger.warning("%s", line)


def _failed(error: Exception) -> Response:
    return {"Status": "FAILED", "Error": Failure.capture(error).to_wire()}


def _aborted(abort: Abort) -> Response:
    """Return the response for an aborted invocation, or raise to have Lambda invoke it again."""
    if abort.error is None:
        return {"Status": "PENDING"}
    if isinstance(abort.error, ServiceError) and abort.error.retryable:
        raise abort.error from abort.error.__cause__
    return _failed(abort.error)
