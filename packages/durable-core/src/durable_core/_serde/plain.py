"""Untagged JSON, for data that leaves the execution or comes from outside it."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from enum import Enum
from typing import Any

from durable_core._basics.errors import DurableError, SerializationError
from durable_core._serde import Serde
from durable_core._serde.text import compact_json, is_unicode, too_deep
from durable_core.limits import VALUE_DEPTH


def _simplify(value: Any, depth: int, allows_bytes: bool = True) -> Any:
    """Return a value as plain JSON data, or raise `SerializationError` if there is no way."""
    if isinstance(value, Enum):
        return _simplify(value.value, depth, allows_bytes)
    if isinstance(value, float) and not math.isfinite(value):
        raise SerializationError(f"JSON cannot hold the number {value}.")
    if value is None or isinstance(value, str | int | float):
        return value
    if depth >= VALUE_DEPTH:
        raise too_deep()
    if isinstance(value, Mapping):
        simple = {
            _key(key): _simplify(member, depth + 1, allows_bytes) for key, member in value.items()
        }
        if len(simple) < len(value):
            raise SerializationError("two keys of a dictionary are the same once they are text.")
        return simple
    if isinstance(value, list | tuple | deque | range):
        return [_simplify(member, depth + 1, allows_bytes) for member in value]
    if isinstance(value, Set):
        members = [_simplify(member, depth + 1, allows_bytes) for member in value]
        return sorted(members, key=_member_order)
    if isinstance(value, bytes | bytearray) and not allows_bytes:
        raise SerializationError(
            "JSON cannot hold bytes, so the other run would get a different value. "
            "Pass them as text, as with value.hex()."
        )
    return _simplify(_as_data(value), depth, allows_bytes)


def _member_order(member: Any) -> tuple[bool, Any]:
    """Return the key that sorts a set: numbers by value, after all else by its JSON."""
    if isinstance(member, int | float):
        return True, member
    return False, compact_json(member)


def _key(key: Any) -> str:
    simple = _simplify(key, 0)
    return simple if isinstance(simple, str) else compact_json(simple)


def _as_data(value: Any) -> Any:
    """Return simpler data for an object that is neither a JSON value nor a collection."""
    # These are imported here because they are slow to load, and most results never need them.
    from base64 import b64encode
    from numbers import Number
    from pathlib import PurePath
    from uuid import UUID

    from durable_core._serde.attributes import is_model, refuse_masked_secrets

    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_model(type(value)):
        data = value.model_dump(mode="json", by_alias=True)
        refuse_masked_secrets(value, repr(data))
        return data
    if isinstance(value, DurableError):
        return {"error_type": value.error_type, "message": value.message, "path": value.path}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bytes | bytearray):
        return b64encode(value).decode()
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        if value.dtype.kind in "mM":  # For times, `tolist` would give bare nanoseconds.
            return value.astype(str).tolist()
        simple = value.tolist()
        if type(simple) is not type(value):
            return simple
    if isinstance(value, Number | UUID | PurePath):  # A Decimal would lose digits as a float.
        return str(value)
    raise SerializationError(f"a {type(value).__qualname__} cannot be written as JSON.")


class _Plain:
    """A serde that writes JSON which any program can read. Types such as tuples are lost."""

    def __init__(self, allows_bytes: bool) -> None:
        self._allows_bytes = allows_bytes

    def dumps(self, value: Any) -> str:
        simple = _simplify(value, 0, self._allows_bytes)
        text = compact_json(simple)
        if is_unicode(text):
            return text
        return json.dumps(simple, separators=(",", ":"))  # This escapes a lone surrogate.

    def loads(self, text: str) -> Any:
        return json.loads(text)


PLAIN: Serde[Any] = _Plain(allows_bytes=True)

PLAIN_INPUT: Serde[Any] = _Plain(allows_bytes=False)
"""The serde for a new run's input. It refuses bytes, since a typed event does not decode Base64."""
