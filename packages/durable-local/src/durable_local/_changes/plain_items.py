"""Encodes items that hold only built-in values, many times faster than a fingerprint could."""

import marshal
from collections.abc import Sequence
from itertools import repeat
from typing import Any

# Later versions write an object differently if it is interned, or has more than one reference.
_MARSHAL_VERSION = 2
_NUMBERS = frozenset([type(None), bool, int, float, complex])
_TEXTS = frozenset([str, bytes])
# Many items may share a large value, which a fingerprint reads only once.
_MAX_OBJECTS = 1000
_MAX_TEXT_LENGTH = 2**16


def encode_plain(items: Sequence[Any]) -> list[bytes | None]:
    """Return bytes for each plain item, and None for any other. Only equal items get the same."""
    # For speed, a list of scalars is checked and encoded without a loop in Python.
    if (_NUMBERS | _TEXTS).issuperset(map(type, items)):
        return list(map(marshal.dumps, items, repeat(_MARSHAL_VERSION)))
    return [marshal.dumps(item, _MARSHAL_VERSION) if _is_plain(item) else None for item in items]


def _is_plain(item: Any) -> bool:
    """Return whether `marshal` writes all that there is to know about a value.

    It would take an array for its bytes, and would not show that two parts are the same list.
    Sets are left out, since their order differs from one process to the next.
    """
    values = [item]
    mutable_ids = set()
    for value in values:  # The list grows as containers are opened.
        cls = type(value)
        if cls in _NUMBERS:
            continue
        if cls in _TEXTS:
            if len(value) > _MAX_TEXT_LENGTH and value is not item:
                return False
            continue
        if cls is list or cls is dict:
            if id(value) in mutable_ids:
                return False
            mutable_ids.add(id(value))
        elif cls is not tuple:
            return False
        if len(values) + len(value) > _MAX_OBJECTS:
            return False
        values += value
        if cls is dict:
            values += value.values()
    return True
