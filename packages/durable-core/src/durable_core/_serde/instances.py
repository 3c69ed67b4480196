"""The tags for instances of users' classes. Decoding builds only these kinds of class."""

from collections.abc import Callable
from enum import Enum, Flag
from typing import Any, NamedTuple

from durable_core._basics.errors import ORIGINS, DurableError, SerializationError, restore
from durable_core._basics.failure import REBUILT_AS, Failure
from durable_core._serde import class_names, dataclass, models
from durable_core._serde.attributes import Encode, attributes, encode_fields, is_model, lacks

_ATTRIBUTES_KEY = "__dict__"  # No field can have this name.
_NOT_STORED = ("failure", "__notes__", ORIGINS, REBUILT_AS)


class Family(NamedTuple):
    """A kind of class, and how its instances are written and read."""

    includes: Callable[[type], bool]
    write: Callable[[Any, Encode], Any]
    read: Callable[[Any, Any], Any]


def _read_enum(cls: Any, data: Any) -> Any:
    if issubclass(cls, Flag):
        return cls(data)
    if data not in cls.__members__:
        raise SerializationError(f"{cls.__name__} has no member {data}. Restore that member.")
    return cls[data]


def _with_attributes(
    fields: dict[str, Any], added: dict[str, Any], encode: Encode
) -> dict[str, Any]:
    """Encode an instance's fields, with the attributes that a subclass has `added`, if any."""
    if added:
        fields = fields | {_ATTRIBUTES_KEY: added}
    return encode_fields(fields, encode)


def _read_namedtuple(cls: Any, data: dict[str, Any]) -> Any:
    fields = cls._field_defaults | data
    for name in cls._fields:
        if name not in fields:
            raise lacks(cls, name)
    value = cls._make(fields[name] for name in cls._fields)
    if _ATTRIBUTES_KEY in data:
        vars(value).update(data[_ATTRIBUTES_KEY])
    return value


def _write_error(error: DurableError, encode: Encode) -> dict[str, Any]:
    added = {}
    if not type(error).__module__.startswith(("durable_core.", "durable_parallel.")):
        for name, value in attributes(error).items():
            if name not in _NOT_STORED:
                added[name] = value
    fields = error.failure._asdict()
    if not fields["instance"]:
        del fields["instance"]
    return _with_attributes(fields, added, encode)


def _read_error(cls: type[DurableError], data: dict[str, Any]) -> Any:
    added = data.pop(_ATTRIBUTES_KEY, {})
    error = restore(cls, Failure(**data))
    vars(error).update(added)
    return error


FAMILIES = {
    "enum": Family(
        lambda cls: issubclass(cls, Enum),
        lambda value, encode: value.value if isinstance(value, Flag) else value.name,
        _read_enum,
    ),
    "namedtuple": Family(
        lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
        lambda value, encode: _with_attributes(value._asdict(), attributes(value), encode),
        _read_namedtuple,
    ),
    "error": Family(lambda cls: issubclass(cls, DurableError), _write_error, _read_error),
    "dataclass": Family(dataclass.includes, dataclass.write, dataclass.read),
    "model": Family(is_model, models.write, models.read),
}


def encode(value: Any, encode_inner: Encode) -> tuple[str, Any]:
    """Return the tag and the data of an instance, or raise if its class is of no known family."""
    cls = type(value)
    for tag, family in FAMILIES.items():
        if family.includes(cls):
            return tag, [class_names.describe(cls), family.write(value, encode_inner)]
    raise SerializationError(
        f"the default serde cannot store a {cls.__module__}.{cls.__qualname__}. "
        "Return plain data or a dataclass, or store it with @durable(serde=Pickle())."
    )


def decode(tag: str, data: Any) -> Any:
    """Rebuild the instance for which `encode` returned this tag and data."""
    if tag not in FAMILIES:
        raise SerializationError(f"the tag {tag!r} is unknown. A newer SDK may have written it.")
    description, state = data
    cls = class_names.find(description)
    if not (isinstance(cls, type) and FAMILIES[tag].includes(cls)):
        raise SerializationError(f"{description} was stored as a {tag}, but is not one.")
    return FAMILIES[tag].read(cls, state)
