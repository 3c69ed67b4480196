"""The errors that a handler may catch, and those that end its execution."""

from functools import cached_property
from typing import Any, Self

from durable_core._basics.classes import class_name, classes
from durable_core._basics.failure import Failure, add_note
from durable_core.service import ErrorObject


class DurableError(Exception):
    """A recorded failure. It is equal, field for field, on first run and on replay."""

    def __init__(self, failure: Failure | str) -> None:
        if isinstance(failure, str):
            failure = Failure(type(self).__name__, failure)
        text = ": ".join(filter(None, (failure.error_type, failure.message)))
        if failure.error_type == type(self).__name__:
            text = failure.message
        if not failure.message.startswith(failure.path):
            text = f"{failure.path} failed: {text}"
        super().__init__(text)
        vars(self)["failure"] = failure  # a subclass may be frozen
        if failure.stack_trace:
            add_note(self, failure.stack_trace)

    @cached_property
    def failure(self) -> Failure:
        """The error as data."""
        # Reached only if a subclass's constructor does not call ours.
        return Failure(type(self).__name__, str(self))

    @classmethod
    def as_raised(cls, error: ErrorObject, path: str = "") -> Self:
        """Rebuild a recorded error, as the subclass of `cls` that it was raised as, if any."""
        failure = Failure.from_wire(error, path)
        found = classes.find(failure.raised_as) if failure.raised_as else None
        return restore(found if found and issubclass(found, cls) else cls, failure)  # type: ignore[no-any-return]

    @property
    def error_type(self) -> str:
        """The name of the class of the original exception."""
        return self.failure.error_type

    @property
    def message(self) -> str:
        """The message of the original exception."""
        return self.failure.message

    @property
    def stack_trace(self) -> str:
        """The traceback of the original exception."""
        return self.failure.stack_trace

    @property
    def path(self) -> str:
        """The operation in which it was raised, such as `count[17]/parse`."""
        return self.failure.path

    @property
    def data(self) -> str:
        """The ErrorData that a callback or an invoked function sent, if any."""
        return self.failure.data

    def caused_by(self, *kinds: type[BaseException]) -> bool:
        """Whether the original exception, one in its group or one around it, is among `kinds`."""
        lineage = self.failure.lineage
        if any(isinstance(self, kind) or class_name(kind) in lineage for kind in kinds):
            return True
        # A class may have been recorded under another name of its module.
        if any(classes.find(name) in kinds for name in lineage if name.endswith(_endings(kinds))):
            return True
        # An error from outside has nothing to go by but its bare name.
        outside = not any(
            name.endswith((f":{self.error_type}", f".{self.error_type}")) for name in lineage
        )
        return outside and any(kind.__name__ == self.error_type for kind in kinds)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other).get("failure") == self.failure

    def __hash__(self) -> int:
        return hash(self.failure)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self), self.failure)


def _endings(kinds: tuple[type, ...]) -> tuple[str, ...]:
    return tuple(f":{kind.__qualname__}" for kind in kinds)


def restore(cls: type[DurableError], failure: Failure) -> Any:
    """Build an error of `cls`, whatever arguments its own constructor takes."""
    error = cls.__new__(cls)
    DurableError.__init__(error, failure)
    return error


class StepError(DurableError):
    """A step failed, and its retries are spent."""


class StepInterruptedError(StepError):
    """An at-most-once attempt began, and its invocation died before the result was stored."""


class StepTimeoutError(StepError):
    """An attempt ran for longer than its `timeout`."""


class ChildContextError(DurableError):
    """The function of a child context or of a branch raised."""


class InvokeError(DurableError):
    """An invoked function failed, timed out, was stopped or does not exist."""


class ConditionError(DurableError):
    """A condition's check raised, or polling ran out of attempts."""


class CallbackError(DurableError):
    """A callback ended without a result."""


class CallbackFailedError(CallbackError):
    """The callback was answered with a failure."""


class CallbackTimeoutError(CallbackError):
    """The callback was not answered within its timeout."""


class CallbackHeartbeatError(CallbackError):
    """The callback's heartbeats stopped."""


class FatalError(Exception):
    """A fault in the program, which fails the execution and is never retried."""


class NonDeterminismError(FatalError):
    """The handler does not do what its history says it did."""


class SerializationError(FatalError):
    """A value cannot be stored, restored or sent to a worker."""


class UsageError(FatalError):
    """The SDK was used in a way that cannot work."""


class LimitError(FatalError):
    """The execution would pass one of `durable_core.limits`."""


class ServiceError(Exception):
    """The checkpoint service or a blob store failed.

    If it is `retryable`, Lambda invokes the handler again. Otherwise the execution fails.
    """

    def __init__(self, message: str, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable
