"""The tags for instances of users' classes. Decoding builds only these kinds of class."""

import dataclasses
import sys
from collections.abc import Callable
from enum import Enum, Flag
from functools import cached_property
from typing import Any, NamedTuple

from durable_core._basics.classes import classes
from durable_core._basics.errors import DurableError, SerializationError, restore
from durable_core._basics.failure import Failure

Encode = Callable[[Any], Any]


class Family(NamedTuple):
    includes: Callable[[type], bool]
    write: Callable[[Any, Encode], Any]
    read: Callable[[Any, Any], Any]


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


def _is_dataclass(cls: type) -> bool:
    # One that extends list, say, has contents that its fields do not show.
    return dataclasses.is_dataclass(cls) and cls.__new__ is object.__new__


def _encode_fields(fields: dict[str, Any], encode: Encode) -> dict[str, Any]:
    return {name: encode(each) for name, each in fields.items()}


def _attributes(value: Any) -> dict[str, Any]:
    """Its instance dictionary, less what the class works out for itself."""
    return {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if name != "__orig_class__"
        and not isinstance(getattr(type(value), name, None), cached_property)
    }


def _write_dataclass(value: Any, encode: Encode) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return _encode_fields(
        {name: getattr(value, name) for name in names} | _attributes(value), encode
    )


def _read_dataclass(cls: Any, data: dict[str, Any]) -> Any:
    # Not through __init__: a __post_init__ that changes a field would change it twice.
    value = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name in data:
            continue
        if field.default_factory is not dataclasses.MISSING:
            data[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            data[field.name] = field.default
        elif field.init:
            raise SerializationError(
                f"the stored {cls.__name__} has no {field.name}. Give that field a default."
            )
    for name, each in data.items():
        object.__setattr__(value, name, each)
    return value


def _write_model(value: Any, encode: Encode) -> dict[str, Any]:
    try:
        return {
            "fields": _encode_fields(_attributes(value), encode),
            "set": sorted(value.model_fields_set),
            "extra": encode(value.model_extra),
            "private": encode(value.__pydantic_private__),
        }
    except SerializationError:
        # Types such as URLs have no tag, but the model knows how to write them.
        text = value.model_dump_json(by_alias=True, round_trip=True)
        if type(value).model_validate_json(text) != value:
            raise
        return {"json": text}


def _read_model(cls: Any, data: dict[str, Any]) -> Any:
    if "json" in data:
        return cls.model_validate_json(data["json"])
    value = cls.model_construct(_fields_set=set(data["set"]), **data["fields"])
    vars(value).update(data["fields"])  # an alias may have hidden a field from model_construct
    if data["extra"] is not None:
        object.__setattr__(value, "__pydantic_extra__", data["extra"])
    if data["private"] is not None:
        object.__setattr__(value, "__pydantic_private__", data["private"])
    return value


FAMILIES = {
    "enum": Family(
        lambda cls: issubclass(cls, Enum),
        lambda value, encode: value.value if isinstance(value, Flag) else value.name,
        lambda cls, data: cls(data) if issubclass(cls, Flag) else cls[data],
    ),
    "namedtuple": Family(
        lambda cls: issubclass(cls, tuple) and hasattr(cls, "_fields"),
        lambda value, encode: _encode_fields(value._asdict(), encode),
        lambda cls, data: cls._make((cls._field_defaults | data)[name] for name in cls._fields),
    ),
    "error": Family(
        lambda cls: issubclass(cls, DurableError),
        lambda value, encode: _encode_fields(value.failure._asdict(), encode),
        lambda cls, data: restore(cls, Failure(**data)),
    ),
    "dataclass": Family(_is_dataclass, _write_dataclass, _read_dataclass),
    "model": Family(is_model, _write_model, _read_model),
}


def encode(value: Any, encode_inner: Encode) -> tuple[str, Any]:
    cls = type(value)
    for tag, family in FAMILIES.items():
        if family.includes(cls):
            if "<locals>" in cls.__qualname__:
                raise SerializationError(
                    f"the class {cls.__qualname__} is defined inside a function, where a later "
                    "invocation could not find it. Move it to the top of its module."
                )
            return tag, [classes.remember(cls), family.write(value, encode_inner)]
    raise SerializationError(
        f"the default serde cannot store a {cls.__module__}.{cls.__qualname__}. "
        "Return plain data or a dataclass, or pass a serde of your own."
    )


def decode(tag: str, data: Any) -> Any:
    if tag not in FAMILIES:
        raise SerializationError(f"the tag {tag!r} is unknown. A newer SDK may have written it.")
    name, state = data
    cls = classes.find(name)
    if cls is None:
        module, _, qualname = name.partition(":")
        raise SerializationError(
            f"the class {qualname} is not loaded. Add `import {module}` to the top of the "
            "handler's module, or restore the class if it has moved."
        )
    if not FAMILIES[tag].includes(cls):
        raise SerializationError(f"{name} was stored as a {tag}, but is not one.")
    return FAMILIES[tag].read(cls, state)
