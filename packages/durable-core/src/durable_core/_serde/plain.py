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
            _key(key): _simplify(each, depth + 1, allows_bytes) for key, each in value.items()
        }
        if len(simple) < len(value):
            raise SerializationError("two keys of a dictionary are the same once they are text.")
        return simple
    if isinstance(value, list | tuple | deque | range):
        return [_simplify(each, depth + 1, allows_bytes) for each in value]
    if isinstance(value, Set):
        return sorted(
            (_simplify(each, depth + 1, allows_bytes) for each in value), key=_member_order
        )
    if isinstance(value, bytes | bytearray) and not allows_bytes:
        raise SerializationError(
            "JSON cannot hold bytes, so the other run would get a different value. "
            "Pass them as text, as with value.hex()."
        )
    return _simplify(_as_data(value), depth, allows_bytes)


def _member_order(member: Any) -> tuple[bool, Any]:
    is_number = isinstance(member, int | float)
    return is_number, member if is_number else compact_json(member)


def _key(key: Any) -> str:
    simple = _simplify(key, 0)
    return simple if isinstance(simple, str) else compact_json(simple)


def _as_data(value: Any) -> Any:
    # Imported here because they are slow to load, and most results never need them.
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
        if value.dtype.kind in "mM":  # tolist would give bare nanoseconds
            return value.astype(str).tolist()
        if type(simple := value.tolist()) is not type(value):
            return simple
    if isinstance(value, Number | UUID | PurePath):  # a Decimal would lose digits as a float
        return str(value)
    raise SerializationError(f"a {type(value).__qualname__} cannot be written as JSON.")


class _Plain:
    def __init__(self, allows_bytes: bool) -> None:
        self._allows_bytes = allows_bytes

    def dumps(self, value: Any) -> str:
        simple = _simplify(value, 0, self._allows_bytes)
        text = compact_json(simple)
        return text if is_unicode(text) else json.dumps(simple, separators=(",", ":"))

    def loads(self, text: str) -> Any:
        return json.loads(text)


PLAIN: Serde[Any] = _Plain(allows_bytes=True)

PLAIN_INPUT: Serde[Any] = _Plain(allows_bytes=False)
"""For the input of a run that a handler starts. A typed event would not decode Base64."""
