"""`raises=`: a failure keeps its exception, so that it can be raised as its own class again.

The exception is stored in the failure's error object, as the JSON of a `Kept`. Each value in there
is a text of the default serde. `CardDeclined("no funds")` with the attribute `code = 51` becomes:

    ["shop:CardDeclined", ["\\"no funds\\""], {"code": "51"}, []]

If attributes were left out, a fifth element gives the reason for each, by its name.
"""

import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

from durable_core._basics.errors import ORIGINS, DurableError, SerializationError, StepError
from durable_core._basics.failure import LEFT_OUT, REBUILT_AS, Failure
from durable_core._engine.slot import Slot
from durable_core._inspect.classes import class_name, classes
from durable_core._inspect.exceptions import (
    arguments_of,
    attributes_of,
    blank_exception,
    fill_exception,
    needs_constructor,
)
from durable_core._serde.default import DEFAULT
from durable_core.limits import KEPT_ERROR_BYTES
from durable_core.service import ErrorObject

Raises = type[Exception] | Iterable[type[Exception]]
Classes = tuple[type[Exception], ...]

_ATTRIBUTES_NOT_KEPT = (
    "failure",
    "__notes__",
    "__suppress_context__",
    ORIGINS,
    REBUILT_AS,
    LEFT_OUT,
)
_MAX_SUMMARY_LENGTH = 400


class Kept(NamedTuple):
    """An exception as it is stored. The order of these fields is a stored format."""

    cls: str
    arguments: list[str]
    attributes: dict[str, str]
    members: Sequence[Any] = ()
    """A group's members. Each is a `Kept`, or an error object if its class is not listed."""
    left_out: dict[str, str] | None = None
    """Why each attribute that is missing could not be stored, by its name."""


def read_raises(raises: Raises) -> Classes:
    """Check the `raises` option, and return the classes that it lists."""
    listed: tuple[Any, ...] = (raises,)
    if isinstance(raises, tuple | list | set | frozenset):
        listed = tuple(raises)
    for cls in listed:
        if not (isinstance(cls, type) and issubclass(cls, Exception)):
            raise TypeError(f"raises takes subclasses of Exception, not {cls!r}.")
    _check_can_be_rebuilt(listed)
    return listed


@lru_cache(maxsize=128)
def _check_can_be_rebuilt(listed: Classes) -> None:
    """Raise `TypeError` if replay could rebuild neither a listed class nor a listed base of it."""
    for cls in listed:
        rebuildable_bases = [base for base in cls.__mro__ if _can_be_rebuilt(base)]
        if not any(issubclass(base, listed) for base in rebuildable_bases):
            base_name = rebuildable_bases[0].__name__
            raise TypeError(
                f"raises cannot list {cls.__name__}: only its own constructor can make one, so "
                f"replay could not raise it again. List and catch its base class {base_name}, or "
                f"catch StepError and ask error.caused_by({cls.__name__})."
            )


def _can_be_rebuilt(cls: type) -> bool:
    return issubclass(cls, Exception) and not needs_constructor(cls)


def keep(failure: Failure, error: Exception, listed: Classes) -> Failure:
    """Return the failure with its exception stored in it, if that is of a listed class."""
    if not isinstance(error, listed):
        return failure
    if isinstance(error, DurableError) and failure.instance:
        return failure  # It carries the exception that an inner operation has kept.
    kept = _take_apart(error, failure, listed, KEPT_ERROR_BYTES)
    if kept is not None:
        return failure._replace(instance=_to_json(kept))
    note = (
        f"It is listed in raises, but a {type(error).__name__} needs its constructor, "
        "or is too large to store."
    )
    return failure._replace(stack_trace=f"{failure.stack_trace}\n{note}", instance="")


def rebuild(slot: Slot, cause: DurableError, listed: Classes) -> Exception:
    """Return what to raise for a stored failure: its own exception, or else `cause`."""
    if not listed or not cause.failure.instance:
        return cause
    try:
        kept = Kept(*json.loads(cause.failure.instance))
        error = _build(kept, cause.failure, listed)
    except Exception as unreadable:
        message = f"{slot.identity.path} cannot read its error: {unreadable}"
        raise slot.routine.abort(SerializationError(message)) from unreadable
    if error is None:
        return cause
    BaseException.__setattr__(error, "__cause__", cause)  # The class may be frozen.
    vars(cause)[REBUILT_AS] = id(error)
    return error


def _take_apart(error: Exception, failure: Failure, listed: Classes, max_bytes: int) -> Kept | None:
    """Return an exception's stored form, as the nearest of its classes that replay can build."""
    arguments = arguments_of(error)
    members = []
    if isinstance(error, ExceptionGroup):
        arguments = (error.message,)
        members = _take_members_apart(error, failure.path, listed, max_bytes)
    argument_texts = [_serialize(argument) or _summarize(argument) for argument in arguments]
    attribute_texts, left_out = _serialize_attributes(error)
    kept = Kept("", argument_texts, attribute_texts, members, left_out)

    for cls in type(error).__mro__:
        if not _may_be_stored_as(cls, listed):
            continue
        kept = kept._replace(cls=class_name(cls))
        while _stored_size(kept) > max_bytes:
            if not _drop_largest_part(kept, arguments):
                return None
        classes.remember(cls)
        try:
            rebuilt = _build(kept, failure, listed)
        except Exception:
            continue  # This class needs its constructor, but a base class may not.
        if rebuilt is not None:
            return kept
    return None


def _take_members_apart(
    group: ExceptionGroup[Exception], path: str, listed: Classes, max_bytes: int
) -> list[Kept | ErrorObject]:
    """Return the stored forms of a group's members, which share half of the group's room."""
    bytes_per_member = max_bytes // (2 * len(group.exceptions))
    members: list[Kept | ErrorObject] = []
    for member in group.exceptions:
        failure = Failure.capture(member, path)._replace(stack_trace="", instance="")
        kept = _take_apart(member, failure, listed, bytes_per_member)
        members.append(kept or failure.to_wire(bytes_per_member))
    return members


def _may_be_stored_as(cls: type, listed: Classes) -> bool:
    """Return whether a class is listed, or derives from a listed one and is found on replay."""
    if not issubclass(cls, listed):
        return False
    if cls in listed:
        return True
    if "<locals>" in cls.__qualname__:
        return False
    return classes.is_lasting(cls) and not classes.is_imported_late(cls)


def _serialize_attributes(error: Exception) -> tuple[dict[str, str], dict[str, str]]:
    """Return the texts of the attributes that can be stored, and why each of the others cannot."""
    attributes = attributes_of(error)
    texts = {}
    # An exception that an inner operation has rebuilt may lack some already.
    left_out = dict(cast(dict[str, str], attributes.get(LEFT_OUT, {})))
    for name, value in attributes.items():
        if name in _ATTRIBUTES_NOT_KEPT:
            continue
        text = _serialize(value)
        if text is None:
            left_out[name] = f"the default serde cannot store this {type(value).__name__}"
        else:
            texts[name] = text
    return texts, left_out


def _serialize(value: object) -> str | None:
    """Return a value's text, or None if it cannot be stored and read back."""
    try:
        text = DEFAULT.dumps(value)
        DEFAULT.loads(text)
    except Exception:
        return None
    return text


def _summarize(argument: object) -> str:
    """Return a short text that holds the place of an argument that cannot be stored whole."""
    try:
        summary = str(argument)
    except Exception:
        summary = f"<{type(argument).__name__}>"
    if len(summary) > _MAX_SUMMARY_LENGTH:
        summary = f"{summary[:_MAX_SUMMARY_LENGTH]}..."
    return DEFAULT.dumps(summary)


def _to_json(kept: Kept) -> str:
    fields = list(kept)
    if not kept.left_out:
        fields.pop()  # The last element is stored only if it says something.
    return json.dumps(fields, separators=(",", ":"))


def _stored_size(kept: Kept) -> int:
    # The JSON is escaped twice on its way: in ErrorData, and in the call to the service.
    return len(json.dumps(json.dumps(_to_json(kept))))


def _drop_largest_part(kept: Kept, arguments: Sequence[object]) -> bool:
    """Make `kept` smaller, in place. Return False if there is nothing left to drop.

    The largest argument becomes a summary, if it is larger than every attribute. Otherwise the
    largest attribute goes. When neither helps, the last argument goes. The reasons for missing
    attributes go first if they take more room than the attributes that are left.
    """
    attribute_sizes = {name: len(text) for name, text in kept.attributes.items()}
    largest_attribute_size = max(attribute_sizes.values(), default=0)
    if kept.arguments:
        largest_text = max(kept.arguments, key=len)
        index = kept.arguments.index(largest_text)
        summary = _summarize(arguments[index])
        if len(largest_text) > max(largest_attribute_size, len(summary)):
            kept.arguments[index] = summary
            return True
    assert kept.left_out is not None
    reasons_size = len(json.dumps(kept.left_out))
    if kept.left_out and reasons_size > sum(attribute_sizes.values()):
        kept.left_out.popitem()
        return True
    if kept.attributes:
        largest_name = max(attribute_sizes, key=lambda name: attribute_sizes[name])
        del kept.attributes[largest_name]
        kept.left_out[largest_name] = "it was too large"
        return True
    if kept.arguments:
        kept.arguments.pop()
        return True
    return False


def _build(kept: Kept, failure: Failure, listed: Classes) -> Exception | None:
    """Return the exception that was kept, or None if its class is not listed."""
    cls = _class_to_build(kept, failure, listed)
    if cls is None:
        return None
    arguments = [DEFAULT.loads(text) for text in kept.arguments]
    attributes = {name: DEFAULT.loads(text) for name, text in kept.attributes.items()}
    if kept.left_out:
        attributes[LEFT_OUT] = kept.left_out
    error: Exception
    if issubclass(cls, ExceptionGroup):
        (message,) = arguments
        members = [_build_member(stored, failure.path, listed) for stored in kept.members]
        arguments.append(members)
        error = blank_exception(cls, message, members)
    else:
        error = blank_exception(cls)
    if isinstance(error, DurableError):
        DurableError.__init__(error, failure)
    fill_exception(error, arguments, attributes)
    return error


def _build_member(stored: Any, path: str, listed: Classes) -> Exception:
    """Return a member of a group. One whose class is not listed is a `StepError`."""
    if isinstance(stored, dict):
        return StepError.as_raised(cast(ErrorObject, stored))
    kept = Kept(*stored)
    error_type = kept.cls.rpartition(":")[2]
    failure = Failure(error_type, "", path=path, lineage=(kept.cls,))
    error = _build(kept, failure, listed)
    if error is None:
        return StepError(failure)
    return error


def _class_to_build(kept: Kept, failure: Failure, listed: Classes) -> type[Exception] | None:
    """Return the stored class if it is listed. For one that is gone, a base class stands in."""
    names = [kept.cls]
    if classes.find(kept.cls) is None:
        names.extend(failure.lineage)
    for name in names:
        cls = _find_listed(name, listed)
        if cls is not None:
            return cls
    return None


def _find_listed(name: str, listed: Classes) -> type[Exception] | None:
    """Return the class of that name, if it is listed or derives from one that is."""
    for cls in listed:
        if class_name(cls) == name:
            return cls
    stored_class = classes.find(name)
    if stored_class is not None and issubclass(stored_class, listed):
        return stored_class
    return None
