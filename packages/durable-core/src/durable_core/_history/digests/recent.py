"""Remembers the descriptions of plain items from one invocation to the next.

Each part's end wakes the parent of a map on `Lambdas`, which must then check all of its items
again. Hashing their pickle is many times as fast as describing them, and items of built-in types
that have the same pickle have the same descriptions.
"""

import pickle
from hashlib import sha256
from types import SimpleNamespace
from typing import Any

from durable_core._history.digests.reader import ItemReader

_MAX_MAPS = 4

_texts_by_hash: dict[bytes, tuple[str, ...]] = {}


class _PlainPickler(pickle.Pickler):
    """Raises ValueError at the first value that is not of an exact built-in type."""

    def reducer_override(self, value: Any) -> Any:
        raise ValueError


def read_or_recall(reader: ItemReader, items: list[Any]) -> tuple[list[str], str | None]:
    """Return what `reader.read(items)` would."""
    hasher = sha256()
    try:
        # Protocol 5 would take a `PickleBuffer` for its bytes.
        _PlainPickler(SimpleNamespace(write=hasher.update), 4).dump(items)
    except (ValueError, RecursionError, pickle.PicklingError):
        return reader.read(items)
    key = hasher.digest()
    known = _texts_by_hash.get(key)
    if known is not None:
        return list(known), None
    texts, problem = reader.read(items)
    if problem is None:
        if len(_texts_by_hash) >= _MAX_MAPS:
            _texts_by_hash.clear()
        _texts_by_hash[key] = tuple(texts)
    return texts, problem
