"""Carries a task's blobs with the task, for a blob store that only the parent can reach."""

import re
from contextvars import ContextVar
from typing import Any, NamedTuple

from durable_core import Blobs, Offload
from durable_core.extend.operations import Storage

Carried = dict[tuple[int, str], bytes]
"""The data of some blobs, by the number of their store and their key."""

in_hand: ContextVar[Carried] = ContextVar("in_hand")
"""On a worker, the blobs that the running task was sent or has written."""

_KEY = re.compile("durable-blob:sha256:([0-9a-f]{64})")


class Carrier(NamedTuple):
    """Stands in for a blob store on a worker. It keeps the blobs with the running task."""

    number: int

    def put(self, key: str, data: bytes) -> None:
        in_hand.get()[self.number, key] = data

    def get(self, key: str) -> bytes | None:
        return in_hand.get().get((self.number, key))


class Stores:
    """The parent's real blob stores, numbered as their `Carrier`s are."""

    def __init__(self) -> None:
        self._stores: list[Blobs] = []

    def replace(self, storage: Storage) -> Storage:
        """Return the storage for a worker, with a `Carrier` if it cannot reach the blob store."""
        if storage.blobs is None or getattr(storage.blobs, "_is_everywhere", False):
            return storage._replace(also_read=())
        self._stores.append(storage.blobs)
        return storage._replace(blobs=Carrier(len(self._stores) - 1), also_read=())

    def reduce(self, value: Any) -> Any:
        """Return how to pickle an `Offload` serde for a worker, or None for any other value."""
        if not isinstance(value, Offload):
            return None
        state = vars(value) | {"__durable__": self.replace(value.__durable__)}
        return object.__new__, (type(value),), state

    def store(self, carried: Carried) -> None:
        """Put the blobs that a task has sent back into their real stores."""
        for (number, key), data in carried.items():
            self._stores[number].put(key, data)


def needed_by(stored: str, storage: Storage) -> Carried:
    """Return the blob that holds a chunk's stored outcomes, which its next attempt must read."""
    has_items_in_blob = stored.find('"items":"') > 0
    if not has_items_in_blob or getattr(storage.blobs, "_is_everywhere", False):
        return {}
    reference = _KEY.search(stored)
    if reference is None:
        return {}
    key = reference[1]
    return {(0, key): storage.get_text(reference[0]).encode()}
