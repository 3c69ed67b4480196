"""Observers, and what they are told. A worker process needs none of this."""

from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from durable_core._basics.errors import DurableError


@dataclass(frozen=True)
class InvocationInfo:
    execution_arn: str
    request_id: str | None
    execution_started: datetime | None
    status: str = "STARTED"
    """At its end: SUCCEEDED, FAILED, PENDING, or RETRY if the invocation raised."""
    error: DurableError | None = None
    trace_header: str | None = None
    """X-Ray's, as Lambda gave it."""


@dataclass(frozen=True)
class OperationInfo:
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
    """How far a map, parallel or flow has come. The counts include replayed items."""

    id: str
    path: str
    total_count: int
    success_count: int
    failure_count: int

    @property
    def finished_count(self) -> int:
        return self.success_count + self.failure_count


class Observer(Protocol):
    """Define any of these methods. They may be called on any thread of the parent process.

    Operations are reported when the service has stored the change, so replay reports nothing.
    """

    def invocation_started(self, invocation: InvocationInfo) -> None:
        return None

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        return None

    def operation_started(self, operation: OperationInfo) -> None:
        return None

    def operation_retried(self, operation: OperationInfo) -> None:
        return None

    def operation_ended(self, operation: OperationInfo) -> None:
        return None

    def progressed(self, progress: Progress) -> None:
        return None
