"""Stores dataclasses by their state.

They are rebuilt without `__init__` or `__post_init__`, since code that changes a field would
otherwise change it a second time.
"""

import dataclasses
import inspect
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from durable_core._basics.errors import SerializationError
from durable_core._serde.attributes import Encode, attributes, encode_fields, lacks

_UNSET = object()


def includes(cls: type) -> bool:
    """Return whether a class is a dataclass whose fields and attributes are all of its state."""
    # One that extends list, say, has contents that its fields do not show.
    return dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__


def write(value: Any, encode: Encode) -> dict[str, Any]:
    """Return the encoded state of an instance, by the name of each field or attribute."""
    cls = type(value)
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    state = {name: getattr(value, name) for name in names} | attributes(value) | _slots(value)
    guarded = [name for name in names if _has_setter(cls, name)]
    if guarded:
        rebuilt = read(cls, dict(state))
        for name in guarded:
            if encode(getattr(rebuilt, name)) != encode(getattr(value, name)):
                raise SerializationError(
                    f"{cls.__name__}.{name} has a descriptor that would change it again when it is "
                    "read back. Have the descriptor keep its value on the instance."
                )
    return encode_fields(state, encode)


def read(cls: Any, state: dict[str, Any]) -> Any:
    """Rebuild an instance. A field that the class has gained since gets its default."""
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in state:
            continue
        if field.default_factory is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(value, field.name, field.default)
        elif field.init or (hasattr(cls, "__post_init__") and (field.repr or field.compare)):
            raise lacks(cls, field.name)
    guarded = [name for name in state if _has_setter(cls, name)]
    for name, stored in state.items():
        if name not in guarded:
            object.__setattr__(value, name, stored)
    for name in guarded:
        _restore_guarded(value, name, state[name])
    return value


def _slots(value: Any) -> dict[str, Any]:
    """Return the values in an instance's `__slots__`, by name."""
    state = object.__getstate__(value)
    return state[1] if isinstance(state, tuple) else {}


def _has_setter(cls: type, name: str) -> bool:
    """Return whether setting this attribute runs a descriptor, such as a property."""
    for base in cls.__mro__:
        member = base.__dict__.get(name)
        if member is not None:
            return inspect.isdatadescriptor(member) and type(member) is not MemberDescriptorType
    return False


def _restore_guarded(value: Any, name: str, stored: Any) -> None:
    """Restore a field that has a descriptor, if possible without running its setter."""
    before = _peek(value, name)
    if _is_same(before, stored):
        return  # The descriptor keeps it under another name, which is restored already.
    if hasattr(value, "__dict__"):
        vars(value)[name] = stored
        if not _is_same(_peek(value, name), before):
            return
        del vars(value)[name]
    object.__setattr__(value, name, stored)


def _peek(value: Any, name: str) -> Any:
    try:
        return getattr(value, name)
    except (AttributeError, KeyError):
        return _UNSET


def _is_same(one: Any, other: Any) -> bool:
    with suppress(ValueError):  # Comparing arrays gives no single truth value.
        return one is other or bool(one == other)
    return False
