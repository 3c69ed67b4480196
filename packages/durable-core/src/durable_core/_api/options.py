"""Each operation's keywords, stated once for all of its overloads, sequential and async."""

from collections.abc import Callable
from typing import Any, Generic, Required, TypedDict, TypeVar

from durable_core._basics.delays import Duration, Poll, PollStrategy, RetryStrategy
from durable_core._operations.raising import Raises
from durable_core._serde import Serde

T = TypeVar("T")


class Named(TypedDict, total=False):
    name: str | None


class RetryOptions(Named, Generic[T], total=False):
    retry: RetryStrategy
    serde: Serde[T] | None


class StepOptions(RetryOptions[T], total=False):
    at_most_once: bool
    timeout: Duration | None
    pure: bool
    raises: Raises


class CallbackOptions(Named, total=False):
    timeout: Duration | None
    heartbeat_timeout: Duration | None


class SubmitOptions(CallbackOptions, total=False):
    retry: RetryStrategy


class InvokeOptions(Named, total=False):
    tenant_id: str | None
    payload_serde: Serde[Any] | None


class PollOptions(Named, Generic[T], total=False):
    initial: Required[T]
    poll: Required[Poll[T] | PollStrategy[T]]  # Poll is named, so that mypy infers its lambda
    serde: Serde[T] | None


Submit = Callable[[str], object] | Callable[[], object]
