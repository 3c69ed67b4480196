"""What unwinds a handler: signals, the errors that it may catch, and those that end it.

A signal is no error of the handler's own, and `except Exception` does not see it.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from opcode import opmap
from typing import Any, Self, TypeVar

from durable_core._basics.failure import Failure, add_note, members
from durable_core._inspect.classes import class_name, classes
from durable_core._inspect.exceptions import blank_exception
from durable_core.service import ErrorObject


class Suspend(BaseException):
    """The signal that ends an invocation which can do nothing more for now.

    Either the code waits for the service to change a record, or the invocation is out of time.
    """

    def __init__(self, awaits: Mapping[str, str], out_of_time: float = 0) -> None:
        super().__init__(awaits, out_of_time)
        self.awaits = awaits
        """The status in which each awaited operation was seen, by id."""
        self.out_of_time = out_of_time
        """The seconds after which a new invocation should go on with the work, or 0 for none."""

    def __str__(self) -> str:
        return "The invocation is suspending. Let this pass: catch Exception, not BaseException."


class Abort(BaseException):
    """The signal that ends an invocation because of `error`, or with None because it is revoked."""

    def __init__(self, error: Exception | None) -> None:
        super().__init__(error)
        self.error = error

    def __str__(self) -> str:
        reason = self.error or "the service revoked it"
        return f"The invocation is ending ({reason}). Let this pass: catch Exception only."


class ContinueAsNew(BaseException):
    """The handler is ending, so that its execution can hand over to a successor."""

    def __init__(self, closing: Mapping[str, Any], closing_facts: Any) -> None:
        super().__init__(closing, closing_facts)
        self.closing = closing
        """What the step that closes the execution stores."""
        self.closing_facts = closing_facts

    def __str__(self) -> str:
        return "The run continues as new. Let this pass: catch Exception, not BaseException."


class Cancelled(BaseException):
    """The run has been asked to wind up, by `run.cancel()`.

    It is raised once in each task, branch and child context, and then in the handler. It is no
    `Exception`, so `except Exception` lets it pass. Compensating blocks are undone, and `finally`
    blocks may use operations. Unless it is caught, the run fails with the error type `Cancelled`.
    """

    def __init__(self, message: str = "The run was cancelled.") -> None:
        super().__init__(message)


def find_cancelled(error: BaseException) -> Cancelled | None:
    """Return the `Cancelled` that `error` is, or the first in its group, or else None."""
    for member in members(error):
        if isinstance(member, Cancelled):
            return member
    return None


def is_interruption(error: BaseException) -> bool:
    """Return whether a person or a test framework is stopping the program, so nothing may wait."""
    return any(
        base is KeyboardInterrupt or base.__module__ == "_pytest.outcomes"
        for base in type(error).__mro__
    )


def is_debugger_quit(error: BaseException) -> bool:
    """Return whether an exception means that the user has quit the debugger."""
    if not isinstance(error, SystemExit):
        return type(error).__module__ == "bdb"
    entry = error.__traceback__  # Since Python 3.14, pdb quits with sys.exit.
    while entry and entry.tb_next:
        entry = entry.tb_next
    return entry is not None and entry.tb_frame.f_globals.get("__name__") == "pdb"


def is_cancellation(error: BaseException) -> bool:
    """Return whether this is `Cancelled` or asyncio's own, alone or among ordinary errors."""
    if isinstance(error, Exception):
        return False
    if isinstance(error, Cancelled):
        return True
    if isinstance(error, BaseExceptionGroup):
        return all(
            isinstance(member, Exception) or is_cancellation(member) for member in error.exceptions
        )
    asyncio = sys.modules.get("asyncio")
    return asyncio is not None and isinstance(error, asyncio.CancelledError)


E = TypeVar("E", bound=BaseException)
D = TypeVar("D", bound="DurableError")

Origin = Sequence[Any] | str
"""Where an error came from: an operation's id, with the first of its items that may be meant.

An error that was itself stored, as part of a value, knows only its path. In place of the item,
None marks an operation that ran while the error was being handled, as one in `finally` does.
"""
ORIGINS = "__origins__"


class DurableError(Exception):
    """The base class of the errors that report a failed operation.

    The original exception is stored as data, so this error is equal, field for field, on the first
    run and on replay. Use `caused_by` to ask what the original exception was.

    Args:
        failure: A message, or the stored data of a failure.
    """

    def __init__(self, failure: Failure | str) -> None:
        if isinstance(failure, str):
            failure = Failure(type(self).__name__, failure)
        text = ": ".join(filter(None, (failure.error_type, failure.message)))
        if failure.error_type == type(self).__name__:
            text = failure.message
        if not failure.message.startswith(failure.path):
            text = f"{failure.path} failed: {text}"
        super().__init__(text)
        vars(self)["failure"] = failure  # A subclass may be frozen.
        if failure.stack_trace:
            add_note(self, failure.stack_trace)

    @cached_property
    def failure(self) -> Failure:
        """The error as data."""
        # Reached only if a subclass's constructor does not call ours.
        return Failure(type(self).__name__, str(self))

    @classmethod
    def as_raised(cls, error: ErrorObject, path: str = "") -> Self:
        """Rebuild a stored error, as the subclass of this class that it was raised as, if any.

        Args:
            error: The error object that the service has stored.
            path: The operation to report, if the error object does not name one.
        """
        failure = Failure.from_wire(error, path)
        error_class = cls
        if failure.raised_as:
            stored_class = classes.find(failure.raised_as)
            if stored_class and issubclass(stored_class, cls):
                error_class = stored_class
        return restore(error_class, failure)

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
        """The operation in which the original exception was raised, such as `count[17]/parse`."""
        return self.failure.path

    @property
    def data(self) -> str:
        """The ErrorData that a callback or an invoked function sent, if any."""
        return self.failure.data

    def caused_by(self, *kinds: type[BaseException]) -> bool:
        """Return whether this failure comes from an exception of one of these classes.

        The original exception counts, as do the members of its group and the errors that have
        wrapped it. An error from another program is compared by the bare name of its class.

        Args:
            *kinds: The exception classes to look for. Their subclasses match too.
        """
        lineage = self.failure.lineage
        if any(isinstance(self, kind) or class_name(kind) in lineage for kind in kinds):
            return True
        # A class may have been recorded under another name of its module.
        if any(classes.find(name) in kinds for name in lineage if name.endswith(_endings(kinds))):
            return True
        # An error from outside has nothing to go by but its bare name.
        endings = (f":{self.error_type}", f".{self.error_type}")
        is_from_outside = not any(name.endswith(endings) for name in lineage)
        return is_from_outside and any(kind.__name__ == self.error_type for kind in kinds)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other).get("failure") == self.failure

    def __hash__(self) -> int:
        return hash(self.failure)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self), self.failure)


def with_origins(error: E, origins: Iterable[Origin]) -> E:
    """Add to the operations that an error came from, and return the error."""
    vars(error)[ORIGINS] = [*vars(error).get(ORIGINS, ()), *origins]
    return error


def sum_up(kind: type[D], message: str, causes: Sequence[DurableError]) -> D:
    """Return one error of the class `kind` that stands for several `causes`."""
    lineage: list[str] = []
    origins: list[Origin] = []
    for cause in causes:
        lineage += cause.failure.lineage
        origins += origins_of(cause)
    trace = causes[0].stack_trace if causes else ""
    error = kind(Failure(kind.__name__, message, trace, lineage=tuple(dict.fromkeys(lineage))))
    return with_origins(error, dict.fromkeys(origins))


def origins_of(error: BaseException) -> list[Origin]:
    """Return the operations whose failures led to `error`, through its causes and its group."""
    all_origins: list[Origin] = []
    remaining = [error]
    visited = set()
    while remaining:
        current = remaining.pop()
        if id(current) in visited:
            continue
        visited.add(id(current))
        origins = vars(current).get(ORIGINS, ())
        all_origins += origins
        if isinstance(current, DurableError) and current.path:
            knows_only_path = all(origin[1] is None for origin in origins)
            if knows_only_path:
                all_origins.append(current.path)
        if isinstance(current, BaseExceptionGroup):
            remaining += current.exceptions
        cause = _cause_of(current)
        if cause is not None:
            remaining.append(cause)
    return list(dict.fromkeys(all_origins))


def _cause_of(error: BaseException) -> BaseException | None:
    """Return the exception that `error` passes on, if any.

    A `raise` statement in an `except` block passes the caught exception on, even without `from`.
    A bug in that block, such as a `KeyError`, is a new failure.
    """
    # The error's own class may override how its attributes are read.
    read_attribute = BaseException.__getattribute__
    cause: BaseException | None = read_attribute(error, "__cause__")
    context: BaseException | None = read_attribute(error, "__context__")
    entry = read_attribute(error, "__traceback__")
    if read_attribute(error, "__suppress_context__") or context is None or entry is None:
        return cause
    while entry.tb_next:
        entry = entry.tb_next
    caught_at = read_attribute(context, "__traceback__")
    if caught_at is None or caught_at.tb_frame is not entry.tb_frame:
        return None
    last_opcode = entry.tb_frame.f_code.co_code[entry.tb_lasti]
    if last_opcode == opmap["RAISE_VARARGS"]:
        return context
    return None


def _endings(kinds: tuple[type, ...]) -> tuple[str, ...]:
    return tuple(f":{kind.__qualname__}" for kind in kinds)


def restore(cls: type[D], failure: Failure) -> D:
    """Build an error of `cls`, whatever arguments its own constructor takes."""
    error = blank_exception(cls)
    DurableError.__init__(error, failure)
    return error


class StepError(DurableError):
    """A step has failed, and has no retries left."""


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


class CompensationError(DurableError):
    """An undo step has failed, and has no retries left.

    Its `__cause__` is the error that the compensating block had raised.
    """

    failures: Sequence[DurableError] = ()
    """The errors of the undo steps, in the order in which those ran."""

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self), self.failure), {"failures": self.failures}


class FatalError(Exception):
    """A fault in the program, which fails the execution and is never retried."""


class NonDeterminismError(FatalError):
    """The handler does not start the operations that its history records.

    Either the code was changed during the run, or it depends on something that was not read in a
    step, such as the clock. The execution fails, even if the handler catches this error.
    """


class SerializationError(FatalError):
    """A value cannot be stored, restored or sent to a worker.

    If an operation meets this error, the execution fails. The operation is not retried.
    """


class UsageError(FatalError):
    """The SDK was used in a way that cannot work, such as starting an operation inside a step."""


class LimitError(FatalError):
    """The execution would exceed one of the limits in `durable_core.limits`."""


class ServiceError(Exception):
    """The checkpoint service or a blob store has failed.

    Args:
        message: What went wrong.
        retryable: If true, Lambda invokes the handler again. Otherwise the execution fails.
    """

    def __init__(self, message: str, retryable: bool = True) -> None:
        super().__init__(message)
        self.retryable = retryable


class Outage(ServiceError):
    """Something that the run needs is out of order. A local runner stops, where Lambda retries."""


class DiskError(Outage):
    """A folder of blobs cannot be read or written."""
