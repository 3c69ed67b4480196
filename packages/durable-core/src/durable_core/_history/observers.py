"""Observers, and what they are told. A worker process needs none of this."""

from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from durable_core._basics.errors import DurableError


@dataclass(frozen=True)
class InvocationInfo:
    """What an observer is told about an invocation.

    Attributes:
        execution_arn: The ARN of the execution.
        request_id: Lambda's id for this invocation.
        execution_started: When the execution began, which may be many invocations ago.
        status: STARTED as the invocation begins. At its end it is SUCCEEDED, FAILED, PENDING if the
            execution has suspended, or RETRY if the invocation raised.
        error: The execution's error, if the status is FAILED.
        trace_header: The X-Ray header, as Lambda gave it.
    """

    execution_arn: str
    request_id: str | None
    execution_started: datetime | None
    status: str = "STARTED"
    error: DurableError | None = None
    trace_header: str | None = None


@dataclass(frozen=True)
class OperationInfo:
    """What an observer is told about an operation.

    Attributes:
        execution_arn: The ARN of the execution.
        id: The operation's id, which is the same in every invocation.
        parent_id: The id of the context that holds it, or None if that is the handler.
        path: Its place in the run, such as `count[17]/parse`.
        name: The name that the code gave it, if any.
        type: The service's type for it, such as STEP, WAIT or CONTEXT.
        subtype: The SDK's finer kind, such as WaitForCallback.
        status: Its status in the service, such as STARTED or SUCCEEDED.
        attempts: How many attempts a step has made.
        started: When it started, by the service's clock.
        ended: When it ended, or None if it has not.
        error: Its error, if it has failed.
    """

    execution_arn: str
    id: str
    parent_id: str | None
    path: str
    name: str | None
    type: str
    subtype: str | None
    status: str
    attempts: int
    started: datetime | None
    ended: datetime | None
    error: DurableError | None


@dataclass(frozen=True)
class Progress:
    """How far a map, parallel or flow has come. The counts include replayed items.

    Attributes:
        id: The id of the map, parallel or flow.
        path: Its place in the run.
        total_count: How many items it has.
        success_count: How many items have succeeded.
        failure_count: How many items have failed.
    """

    id: str
    path: str
    total_count: int
    success_count: int
    failure_count: int

    @property
    def finished_count(self) -> int:
        """How many items have succeeded or failed."""
        return self.success_count + self.failure_count


class Observer(Protocol):
    """An object that is told what a run does, for logs, metrics or traces.

    Define any of these methods. They may be called on any thread of the parent process. An
    operation is reported when the service has stored the change, so replay reports nothing.
    """

    def invocation_started(self, invocation: InvocationInfo) -> None:
        """Called before the handler runs.

        Args:
            invocation: The invocation that begins.
        """
        return None

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        """Called before the invocation returns or raises.

        Args:
            invocation: The invocation, with the status and the error that it ends with.
        """
        return None

    def operation_started(self, operation: OperationInfo) -> None:
        """Called when an operation has started.

        Args:
            operation: The operation, as the service has stored it.
        """
        return None

    def operation_retried(self, operation: OperationInfo) -> None:
        """Called when an attempt has ended, and another will follow after a delay.

        Args:
            operation: The operation, as the service has stored it.
        """
        return None

    def operation_ended(self, operation: OperationInfo) -> None:
        """Called when an operation has ended, whether or not it has succeeded.

        Args:
            operation: The operation, as the service has stored it.
        """
        return None

    def progressed(self, progress: Progress) -> None:
        """Called as the items of a map, parallel or flow end.

        Args:
            progress: The counts so far.
        """
        return None
