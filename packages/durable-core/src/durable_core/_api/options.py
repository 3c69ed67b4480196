"""Each operation's keywords, stated once for all of its overloads, sequential and async."""

from collections.abc import Callable
from typing import Any, Generic, Required, TypedDict, TypeVar

from durable_core._basics.delays import Duration, Poll, PollStrategy, RetryStrategy
from durable_core._operations.raising import Raises
from durable_core._serde import Serde

T = TypeVar("T")


class Named(TypedDict, total=False):
    """The option that every operation takes."""

    name: str | None


class RetryOptions(Named, Generic[T], total=False):
    """The options of `with_retry`."""

    retry: RetryStrategy
    serde: Serde[T] | None


class StepOptions(RetryOptions[T], total=False):
    """The options of `step`."""

    at_most_once: bool
    timeout: Duration | None
    pure: bool
    raises: Raises


class CallbackOptions(Named, total=False):
    """The options of `create_callback`, except the serde, which decides the result's type."""

    timeout: Duration | None
    heartbeat_timeout: Duration | None


class SubmitOptions(CallbackOptions, total=False):
    """The options of `wait_for_callback`, except the serde."""

    retry: RetryStrategy


class InvokeOptions(Named, total=False):
    """The options of `invoke` and `start_invoke`, except the result's serde."""

    tenant_id: str | None
    payload_serde: Serde[Any] | None


class PollOptions(Named, Generic[T], total=False):
    """The options of `wait_for_condition`."""

    initial: Required[T]
    poll: Required[Poll[T] | PollStrategy[T]]  # Poll is named, so that mypy infers its lambda
    serde: Serde[T] | None


Submit = Callable[[str], object] | Callable[[], object]
