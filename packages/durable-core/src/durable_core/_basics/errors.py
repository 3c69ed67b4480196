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
    """Nothing more can be done until the service changes a record, or in this invocation."""

    def __init__(self, awaits: Mapping[str, str], out_of_time: float = 0) -> None:
        super().__init__(awaits, out_of_time)
        self.awaits = awaits
        """The status in which each awaited operation was seen, by id."""
        self.out_of_time = out_of_time
        """If work is left for a new invocation: after how many seconds that may begin."""

    def __str__(self) -> str:
        return "The invocation is suspending. Let this pass: catch Exception, not BaseException."


class Abort(BaseException):
    """The invocation must end, because of `error` or, with none, because it was revoked."""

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
    """Whether a person or a test framework is stopping the program, so that nothing may wait."""
    return any(
        base is KeyboardInterrupt or base.__module__ == "_pytest.outcomes"
        for base in type(error).__mro__
    )


def is_debugger_quit(error: BaseException) -> bool:
    if not isinstance(error, SystemExit):
        return type(error).__module__ == "bdb"
    entry = error.__traceback__  # since Python 3.14, pdb quits with sys.exit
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
        return all(isinstance(e, Exception) or is_cancellation(e) for e in error.exceptions)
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


def with_origins(error: E, origins: Iterable[Origin]) -> E:
    vars(error)[ORIGINS] = [*vars(error).get(ORIGINS, ()), *origins]
    return error


def sum_up(kind: type[D], message: str, causes: Sequence[DurableError]) -> D:
    """One error that stands for several."""
    lineage = dict.fromkeys(name for cause in causes for name in cause.failure.lineage)
    trace = causes[0].stack_trace if causes else ""
    error = kind(Failure(kind.__name__, message, trace, lineage=tuple(lineage)))
    return with_origins(error, dict.fromkeys(each for e in causes for each in origins_of(e)))


def origins_of(error: BaseException) -> list[Origin]:
    """The operations whose failures led to `error`, through its causes and its group."""
    found: dict[Origin, None] = {}
    waiting, visited = [error], set()
    while waiting:
        if id(each := waiting.pop()) in visited:
            continue
        visited.add(id(each))
        origins = vars(each).get(ORIGINS, ())
        found.update(dict.fromkeys(origins))
        if isinstance(each, DurableError) and each.path and all(o[1] is None for o in origins):
            found[each.path] = None
        if isinstance(each, BaseExceptionGroup):
            waiting += each.exceptions
        if (cause := _cause_of(each)) is not None:
            waiting.append(cause)
    return list(found)


def _cause_of(error: BaseException) -> BaseException | None:
    """A `raise` in an `except` block passes a failure on. A bug in there is a new one."""
    cause, context, is_suppressed, entry = (
        BaseException.__getattribute__(error, name)  # the class's own may refuse
        for name in ("__cause__", "__context__", "__suppress_context__", "__traceback__")
    )
    if is_suppressed or context is None or entry is None:
        return cause  # type: ignore[no-any-return]
    while entry.tb_next:
        entry = entry.tb_next
    caught = BaseException.__getattribute__(context, "__traceback__")
    if caught is None or caught.tb_frame is not entry.tb_frame:
        return None
    is_raise = entry.tb_frame.f_code.co_code[entry.tb_lasti] == opmap["RAISE_VARARGS"]
    return context if is_raise else None


def _endings(kinds: tuple[type, ...]) -> tuple[str, ...]:
    return tuple(f":{kind.__qualname__}" for kind in kinds)


def restore(cls: type[DurableError], failure: Failure) -> Any:
    """Build an error of `cls`, whatever arguments its own constructor takes."""
    error = blank_exception(cls)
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


class CompensationError(DurableError):
    """An undo step failed for good. Its `__cause__` is the error that the block had raised."""

    failures: Sequence[DurableError] = ()
    """The errors of the undo steps, in the order in which those ran."""

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self), self.failure), {"failures": self.failures}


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


class Outage(ServiceError):
    """What the run needs is out of order. A local runner stops, where Lambda would try again."""


class DiskError(Outage):
    """A folder of blobs failed."""
