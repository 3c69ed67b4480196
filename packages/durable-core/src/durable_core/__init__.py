"""Checkpointed operations and replay for AWS Lambda Durable Functions."""

from typing import TYPE_CHECKING

from durable_core import replay_safe
from durable_core._api.context import Compensation, Context
from durable_core._basics.delays import Duration, Poll, Retry, RetryStrategy
from durable_core._basics.errors import (
    CallbackError,
    CallbackFailedError,
    CallbackHeartbeatError,
    CallbackTimeoutError,
    Cancelled,
    ChildContextError,
    CompensationError,
    ConditionError,
    DurableError,
    InvokeError,
    LimitError,
    NonDeterminismError,
    SerializationError,
    ServiceError,
    StepError,
    StepInterruptedError,
    StepTimeoutError,
    UsageError,
)
from durable_core._basics.lazy import lazily as _lazily
from durable_core._operations.callback import Callback
from durable_core._operations.future import Future
from durable_core._operations.inbox import Inbox
from durable_core._operations.step import StepInfo
from durable_core._serde import Serde
from durable_core._serde.directory import DirectoryBlobs
from durable_core._serde.pickled import Pickle
from durable_core._serde.storage import Blobs, Offload
from durable_core._serde.typed import Json

if TYPE_CHECKING:
    from durable_core._client.errors import (
        RunEndedError,
        RunExistsError,
        RunnerError,
        RunNotFoundError,
    )
    from durable_core._history.observers import InvocationInfo, Observer, OperationInfo, Progress
else:
    __getattr__ = _lazily(
        globals(),
        {
            "_client.errors": "RunEndedError RunExistsError RunNotFoundError RunnerError",
            "_history.observers": "InvocationInfo Observer OperationInfo Progress",
        },
    )

__all__ = [
    "Blobs",
    "Callback",
    "CallbackError",
    "CallbackFailedError",
    "CallbackHeartbeatError",
    "CallbackTimeoutError",
    "Cancelled",
    "ChildContextError",
    "Compensation",
    "CompensationError",
    "ConditionError",
    "Context",
    "DirectoryBlobs",
    "DurableError",
    "Duration",
    "Future",
    "Inbox",
    "InvocationInfo",
    "InvokeError",
    "Json",
    "LimitError",
    "NonDeterminismError",
    "Observer",
    "Offload",
    "OperationInfo",
    "Pickle",
    "Poll",
    "Progress",
    "Retry",
    "RetryStrategy",
    "RunEndedError",
    "RunExistsError",
    "RunNotFoundError",
    "RunnerError",
    "Serde",
    "SerializationError",
    "ServiceError",
    "StepError",
    "StepInfo",
    "StepInterruptedError",
    "StepTimeoutError",
    "UsageError",
    "replay_safe",
]
