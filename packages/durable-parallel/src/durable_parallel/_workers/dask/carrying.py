"""A blob store that only the parent reaches. A task's blobs go to and fro with the task."""

import re
from contextvars import ContextVar
from typing import Any, NamedTuple

from durable_core import Blobs, Offload
from durable_core.extend.operations import Storage

Carried = dict[tuple[int, str], bytes]
"""By the number of the store, and the key."""

in_hand: ContextVar[Carried] = ContextVar("in_hand")
"""On a worker: those of the running task."""

_KEY = re.compile("durable-blob:sha256:([0-9a-f]{64})")


class Carrier(NamedTuple):
    """What a worker has in the store's place."""

    number: int

    def put(self, key: str, data: bytes) -> None:
        in_hand.get()[self.number, key] = data

    def get(self, key: str) -> bytes | None:
        return in_hand.get().get((self.number, key))


class Stores:
    """The parent's side."""

    def __init__(self) -> None:
        self._stores: list[Blobs] = []

    def replace(self, storage: Storage) -> Storage:
        if storage.blobs is None or getattr(storage.blobs, "_is_everywhere", False):
            return storage._replace(also_read=())
        self._stores.append(storage.blobs)
        return storage._replace(blobs=Carrier(len(self._stores) - 1), also_read=())

    def reduce(self, value: Any) -> Any:
        if not isinstance(value, Offload):
            return None
        state = vars(value) | {"__durable__": self.replace(value.__durable__)}
        return object.__new__, (type(value),), state

    def store(self, carried: Carried) -> None:
        for (number, key), data in carried.items():
            self._stores[number].put(key, data)


def needed_by(stored: str, storage: Storage) -> Carried:
    """A chunk's next attempt reads the outcomes that its last has stored."""
    found = _KEY.search(stored) if stored.find('"items":"') > 0 else None
    if found is None or getattr(storage.blobs, "_is_everywhere", False):
        return {}
    return {(0, found[1]): storage.get_text(found[0]).encode()}
