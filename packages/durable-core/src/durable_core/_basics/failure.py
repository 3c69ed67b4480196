"""An exception as plain data, which is the same on first run and on replay."""

import json
from collections.abc import Iterator
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple, Self

from durable_core._inspect.classes import class_name
from durable_core.limits import ERROR_BYTES
from durable_core.service import ErrorObject

_SDK_MODULES = ("durable_core.", "durable_parallel.", "durable_runtime.")
_CUT = " [...] "
_TRACE_LINES = 120
REBUILT_AS = "__rebuilt_as__"
"""An attribute of a `DurableError`. It holds the id of the exception that `raises` made of it."""
LEFT_OUT = "__left_out__"
"""An attribute of an exception that `raises` has rebuilt. It says why others were not stored."""


class Cancellation(Exception):
    """Stands for `Cancelled` or asyncio's CancelledError, when users' code ends in one of them."""


class Failure(NamedTuple):
    """The data that is stored for an exception."""

    error_type: str
    message: str
    stack_trace: str = ""
    path: str = ""
    """The operation in which the exception was first raised."""
    lineage: tuple[str, ...] = ()
    """The names of its class, its base classes and the errors that have wrapped it."""
    raised_as: str = ""
    """The name of the `DurableError` that last carried it."""
    data: str = ""
    """The ErrorData of an error that came from outside."""
    instance: str = ""
    """The exception itself, if `raises` has asked for it."""

    @classmethod
    def capture(cls, error: BaseException, path: str = "") -> Self:
        """Return an exception's data. This never raises, however odd the exception is."""
        if type(error) is Cancellation:
            error = error.args[0]
        lineage = tuple(dict.fromkeys(_lineage(error)))
        carried = vars(error).get("failure")
        cause = BaseException.__getattribute__(error, "__cause__")
        if cause is not None and vars(cause).get(REBUILT_AS) == id(error):
            # `raises` has rebuilt this exception. Its cause has the original path and traceback.
            return cls.capture(cause, path)
        if not isinstance(carried, cls):
            return cls(type(error).__name__, _message(error), _trace(error), path, lineage)
        trace = carried.stack_trace or _trace(error)
        if carried.stack_trace:
            with suppress(Exception):  # A DurableError's first note is its original trace.
                trace = "\n".join(error.__notes__)
        return carried._replace(
            stack_trace=trace,
            path=carried.path or path,
            lineage=tuple(dict.fromkeys(carried.lineage + lineage)),
            raised_as=lineage[0],
        )

    def to_wire(self, budget: int = ERROR_BYTES) -> ErrorObject:
        """Return the service's error object, shortened to about `budget` bytes of JSON."""
        facts: dict[str, Any] = {"durable": 1, "path": _shorten(self.path, 1024)}
        if self.instance:
            facts["instance"] = self.instance
            budget -= len(json.dumps(json.dumps(self.instance)))
        facts["lineage"] = _prefix(self.lineage, budget // 4)
        if self.raised_as:
            facts["raised_as"] = self.raised_as
        if self.data:
            facts["data"] = _shorten(self.data, budget // 16)
        lines = []
        if self.stack_trace:
            lines = _shorten(self.stack_trace, budget // 4).split("\n")
        if len(lines) > _TRACE_LINES:
            lines[_TRACE_LINES // 2 : -_TRACE_LINES // 2] = [_CUT]
        return {
            "ErrorType": _shorten(self.error_type, 256),
            "ErrorMessage": _shorten(self.message, budget // 4),
            "ErrorData": json.dumps(facts, separators=(",", ":")),
            "StackTrace": lines,
        }

    @classmethod
    def from_wire(cls, error: ErrorObject, path: str = "") -> Self:
        """Read the service's error object. `path` is used if that does not name an operation."""
        failure = cls(
            error.get("ErrorType") or "",
            error.get("ErrorMessage") or "",
            "\n".join(error.get("StackTrace") or ()),
            path,
            data=error.get("ErrorData") or "",
        )
        # Callbacks and other functions may put anything in ErrorData.
        with suppress(ValueError, RecursionError):
            match json.loads(failure.data):
                case {"durable": 1, "path": str(origin), "lineage": list(lineage), **rest}:
                    return failure._replace(
                        path=origin or path,
                        lineage=tuple(map(str, lineage)),
                        raised_as=str(rest.get("raised_as", "")),
                        data=str(rest.get("data", "")),
                        instance=str(rest.get("instance", "")),
                    )
        return failure


def mark_as_failed_undo(error: ErrorObject) -> ErrorObject:
    """Return a copy of an error object from `Failure.to_wire`, marked as that of an undo step."""
    data = json.loads(error["ErrorData"])
    data["undo"] = 1
    return {**error, "ErrorData": json.dumps(data, separators=(",", ":"))}


def is_failed_undo(error: ErrorObject) -> bool:
    """Return whether an error object has the mark of an undo step. Formats 1 and 2 have none."""
    with suppress(ValueError, RecursionError):
        match json.loads(error.get("ErrorData") or ""):
            case {"durable": 1, "undo": 1}:
                return True
    return False


def members(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and, if it is a group, every exception in it at any depth."""
    remaining = [error]
    while remaining:
        member = remaining.pop()
        yield member
        if isinstance(member, BaseExceptionGroup):
            remaining += reversed(member.exceptions)


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an exception, even to a frozen one, whose own `add_note` raises."""
    notes = vars(error).get("__notes__")
    if not isinstance(notes, list | tuple):
        notes = []
    vars(error)["__notes__"] = [*notes, note]


def describe(error: BaseException) -> str:
    """Return an exception's class and message, without calling its `repr`, which might raise."""
    return f"{type(error).__name__}({_message(error)!r})"


def _lineage(error: BaseException) -> Iterator[str]:
    """Yield the names of the classes and base classes of an error and of its group's members."""
    for member in members(error):
        yield from map(class_name, type(member).__mro__[:-1])
        if member is error:
            continue
        carried = vars(member).get("failure")
        if isinstance(carried, Failure):
            yield from carried.lineage


def _message(error: BaseException) -> str:
    try:
        return str.__str__(str(error)) + _explain_missing_attribute(error)
    except Exception:
        return f"<{type(error).__name__} whose __str__ failed>"


def _explain_missing_attribute(error: BaseException) -> str:
    """Return text to add to an `AttributeError` about an attribute that `raises` left out, or "".

    The rebuilt exception is of the user's own class, so we cannot make it raise a better error.
    """
    if type(error) is not AttributeError or not isinstance(error.obj, BaseException):
        return ""
    reason = vars(error.obj).get(LEFT_OUT, {}).get(error.name)
    if reason is None:
        return ""
    return (
        f". raises= rebuilt that exception from the history, where {error.name} was left out "
        f"because {reason}. Copy what you need into a small, plain attribute before raising it."
    )


def _trace(error: BaseException) -> str:
    """Format a traceback without the SDK's frames, which differ between threads and processes."""
    import traceback

    kept = None
    entries = []
    entry = BaseException.__getattribute__(error, "__traceback__")
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    for entry in reversed(entries):
        if not str(entry.tb_frame.f_globals.get("__name__")).startswith(_SDK_MODULES):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    try:
        lines = traceback.format_exception(type(error), error, kept)
    except Exception:
        last = f"{type(error).__name__}: {_message(error)}"
        lines = ["Traceback (most recent call last):\n", *traceback.format_tb(kept), last]
    return "".join(lines).rstrip("\n")


def _prefix(names: tuple[str, ...], budget: int) -> list[str]:
    """Return as many of the first names as fit `budget` bytes of JSON, and at least one."""
    kept: list[str] = []
    for name in names:
        budget -= len(json.dumps(name)) + 3
        if budget < 0 and kept:
            break
        kept.append(name)
    return kept


def _shorten(text: str, budget: int) -> str:
    """Cut the middle out of `text` until its JSON fits `budget` bytes."""
    keep = budget // 2
    while True:
        short = text
        if len(text) > 2 * keep:
            short = text[:keep] + _CUT + text[len(text) - keep :]
        short = short.encode(errors="backslashreplace").decode()
        if len(json.dumps(short)) <= budget + len(_CUT) + 2 or not keep:
            return short
        keep //= 2
