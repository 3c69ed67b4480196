"""What the serdes share about looking into users' objects."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from durable_core._basics.errors import SerializationError

Encode = Callable[[Any], Any]


def is_model(cls: type) -> bool:
    """Return whether a class is a pydantic model, without importing pydantic."""
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


def attributes(value: Any) -> dict[str, Any]:
    """Return an object's instance dictionary, without what its class works out for itself."""
    return {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name != "__orig_class__"
        and not isinstance(getattr(type(value), name, None), cached_property)
    }


def encode_fields(fields: Mapping[str, Any], encode: Encode) -> dict[str, Any]:
    """Return the fields with each value encoded."""
    return {name: encode(value) for name, value in fields.items()}


def lacks(cls: type, name: str) -> SerializationError:
    """Return the error for a stored instance that lacks a field which its class now requires."""
    return SerializationError(
        f"the stored {cls.__name__} has no {name}. Give that field a default."
    )


def contents(value: Any) -> Iterator[Any]:
    """Yield a value and all that it holds, at any depth, in the order of their fields."""
    yield value
    parts: Any = ()
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple | deque | set | frozenset):
        parts = value
    elif is_model(type(value)):
        names = [*type(value).model_fields, *(value.model_extra or ())]
        parts = (getattr(value, name, None) for name in names)
    elif dataclasses.is_dataclass(type(value)):
        parts = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    for part in parts:
        yield from contents(part)


def refuse_masked_secrets(value: Any, text: str) -> None:
    """Raise `SerializationError` if `text` has asterisks in place of a secret in `value`.

    pydantic writes a secret that way, and the reader would take the asterisks for the secret.
    """
    if "**" not in text:
        return
    for part in contents(value):
        if hasattr(type(part), "get_secret_value") and part.get_secret_value():
            mask = str(part).removeprefix("b'").removesuffix("'")
            if mask in text:
                raise SerializationError(
                    f"a {type(part).__name__} would be written as asterisks. Leave it out, or give "
                    "its field a serializer that calls get_secret_value(). Whoever can read the "
                    "history then sees it."
                )
