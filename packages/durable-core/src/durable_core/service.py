"""The checkpoint service's JSON shapes, and the client that speaks them.

Timestamps are epoch milliseconds, as in the invocation event.
"""

from enum import StrEnum
from typing import Any, Final, Literal, NamedTuple, Protocol, Required, TypedDict

__all__ = [
    "DETAILS",
    "FINISHED",
    "Action",
    "CheckpointReply",
    "ErrorObject",
    "Event",
    "NewRun",
    "Operation",
    "OperationUpdate",
    "Page",
    "Response",
    "RunStarter",
    "ServiceClient",
    "Status",
]

Action = Literal["START", "SUCCEED", "FAIL", "RETRY"]


class Status(StrEnum):
    """The status of an operation."""

    STARTED = "STARTED"
    PENDING = "PENDING"
    READY = "READY"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"
    TIMED_OUT = "TIMED_OUT"
    STOPPED = "STOPPED"


FINISHED: Final = frozenset(Status) - {Status.STARTED, Status.PENDING, Status.READY}

# The member of an operation that holds the details of its type.
DETAILS: Final = {
    "EXECUTION": "ExecutionDetails",
    "CONTEXT": "ContextDetails",
    "STEP": "StepDetails",
    "WAIT": "WaitDetails",
    "CALLBACK": "CallbackDetails",
    "CHAINED_INVOKE": "ChainedInvokeDetails",
}


class ErrorObject(TypedDict, total=False):
    """An error as the service stores it."""

    ErrorType: str
    ErrorMessage: str
    ErrorData: str
    StackTrace: list[str]


class Operation(TypedDict, total=False):
    """An operation as the service reports it. Only the details of its own type are present."""

    Id: Required[str]
    Type: Required[str]
    Status: Required[str]
    SubType: str
    Name: str
    ParentId: str
    StartTimestamp: int
    EndTimestamp: int
    ExecutionDetails: dict[str, Any]
    ContextDetails: dict[str, Any]
    StepDetails: dict[str, Any]
    WaitDetails: dict[str, Any]
    CallbackDetails: dict[str, Any]
    ChainedInvokeDetails: dict[str, Any]


class OperationUpdate(TypedDict, total=False):
    """A change to one operation, which a checkpoint asks the service to store."""

    Id: Required[str]
    Type: Required[str]
    Action: Required[Action]
    SubType: str
    Name: str
    ParentId: str
    Payload: str
    Error: ErrorObject
    ContextOptions: dict[str, bool]
    StepOptions: dict[str, int]
    WaitOptions: dict[str, int]
    CallbackOptions: dict[str, int]
    ChainedInvokeOptions: dict[str, str]


class Page(TypedDict, total=False):
    """A part of the history. If there is more, `NextMarker` points to the next page."""

    Operations: list[Operation]
    NextMarker: str


class CheckpointReply(TypedDict, total=False):
    """The service's reply to a checkpoint: the next token, and the operations that have changed."""

    CheckpointToken: str
    NewExecutionState: Page


class Event(TypedDict, total=False):
    """What Lambda passes to a durable function in each invocation."""

    DurableExecutionArn: Required[str]
    CheckpointToken: Required[str]
    InitialExecutionState: Page
    UpdatedOperationIds: list[str]


class Response(TypedDict, total=False):
    """What a durable function returns to Lambda. PENDING means that the execution has suspended."""

    Status: Required[Literal["SUCCEEDED", "FAILED", "PENDING"]]
    Result: str
    Error: ErrorObject


class ServiceClient(Protocol):
    """The two calls that an invocation makes. Both report failure as `ServiceError`."""

    def checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        """Store the updates atomically, and return the next token and all that has changed."""

    def get_state(self, arn: str, token: str, marker: str) -> Page:
        """Return the page of operations that `marker` points to."""


class NewRun(NamedTuple):
    """A run that `ctx.spawn` or `ctx.continue_as_new` asks for."""

    function: str
    name: str
    payload: str
    """The run's input, as JSON text."""
    tenant_id: str | None = None
    is_name_unique: bool = False
    """Whether only this very operation could have asked for the name before."""
    is_successor: bool = False
    """Whether it takes over from the execution that asks for it."""


class RunStarter(Protocol):
    """The third call of a `ServiceClient`, which only handlers that start other runs make."""

    def start_run(self, arn: str, new_run: NewRun) -> None:
        """Start a run for the execution `arn`, or do nothing if an earlier call has started it.

        Raises `ServiceError`. If that is not `retryable`, the operation fails with its message and
        with the type of its cause.
        """
