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
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


def attributes(value: Any) -> dict[str, Any]:
    """Its instance dictionary, less what the class works out for itself."""
    return {
        name: each
        for name, each in getattr(value, "__dict__", {}).items()
        if name != "__orig_class__"
        and not isinstance(getattr(type(value), name, None), cached_property)
    }


def encode_fields(fields: Mapping[str, Any], encode: Encode) -> dict[str, Any]:
    return {name: encode(each) for name, each in fields.items()}


def lacks(cls: type, name: str) -> SerializationError:
    return SerializationError(
        f"the stored {cls.__name__} has no {name}. Give that field a default."
    )


def contents(value: Any) -> Iterator[Any]:
    """The value and all that it holds, in the order of their fields."""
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
    """pydantic writes asterisks for a secret, which its reader would take for the secret."""
    if "**" not in text:
        return
    for each in contents(value):
        if hasattr(type(each), "get_secret_value") and each.get_secret_value():
            mask = str(each).removeprefix("b'").removesuffix("'")
            if mask in text:
                raise SerializationError(
                    f"a {type(each).__name__} would be written as asterisks. Leave it out, or give "
                    "its field a serializer that calls get_secret_value(). Whoever can read the "
                    "history then sees it."
                )
