"""The tasks of a call, each a function with an item, and the keys that they are found by."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b, blake2s

from durable_local._cache.dependencies import States
from durable_local._cache.table import SLOT_BYTES
from durable_local._changes.description import Description


@dataclass(eq=False)
class CachedFunction:
    """A function that the call's tasks run. A call of joblib's may have several."""

    description: Description
    last_version: str | None
    """The version that results were last stored under."""
    is_description_stored: bool = False
    may_stand_in: dict[str, bool] = field(default_factory=dict)
    """For `allow_stale`: whether the results of an earlier version may be used."""
    changes_since: dict[str, str] = field(default_factory=dict)
    """For an earlier version, a phrase that says what has changed."""
    has_changed: bool = False
    """Whether the function that runs may differ from the description, so that nothing is stored."""

    @property
    def version(self) -> str:
        return self.description.digest


@dataclass(eq=False, slots=True)
class Tasks:
    """Some tasks, in columns. An object for each task would cost more than a small item does."""

    functions: list[CachedFunction]
    keys: list[bytes]
    """Each stands for the function's name, the item, and how many equal items came before it."""
    slots: list[bytes]
    """Where each result is stored. Only a further random sample lies elsewhere than at its key."""
    declared: list[States]
    """The present state of what the user has listed in `inputs`."""
    doubts: list[frozenset[str]]
    """Phrases that say why a task cannot be cached."""

    def __len__(self) -> int:
        return len(self.keys)

    def part(self, positions: range) -> "Tasks":
        cut = slice(positions.start, positions.stop)
        return Tasks(
            self.functions[cut],
            self.keys[cut],
            self.slots[cut],
            self.declared[cut],
            self.doubts[cut],
        )

    def pick(self, positions: Sequence[int]) -> "Tasks":
        """Return the tasks at some positions, in that order."""
        return Tasks(
            [self.functions[position] for position in positions],
            [self.keys[position] for position in positions],
            [self.slots[position] for position in positions],
            [self.declared[position] for position in positions],
            [self.doubts[position] for position in positions],
        )

    @classmethod
    def join(cls, parts: Iterable["Tasks"]) -> "Tasks":
        joined = cls([], [], [], [], [])
        for part in parts:
            joined.functions += part.functions
            joined.keys += part.keys
            joined.slots += part.slots
            joined.declared += part.declared
            joined.doubts += part.doubts
        return joined

    def are_alike(self) -> bool:
        """Return whether the tasks differ in nothing but their items."""
        return (
            self.functions.count(self.functions[0]) == len(self)
            and self.declared.count(self.declared[0]) == len(self)
            and self.doubts.count(self.doubts[0]) == len(self)
        )


class EqualItems:
    """Counts equal items, so that each gets a key, and so a result, of its own."""

    def __init__(self, capacity: float = math.inf) -> None:
        """An item may be forgotten once `capacity` other distinct ones have come after it."""
        self._capacity = capacity
        self._size = 0
        self._counts_by_version: defaultdict[str, dict[bytes, int]] = defaultdict(dict)
        self._older_counts_by_version: dict[str, dict[bytes, int]] = {}

    def keys_for(
        self, description: Description, encoded_items: Iterable[bytes], is_batched: bool
    ) -> list[bytes]:
        """Return the keys of a function's next items. They do not depend on its version."""
        name = _digest(ascii(description.name).encode())
        if is_batched:  # `f([x])[0]` is not `f(x)`.
            name = _digest(name + b" batched")
        # Copying a hasher is quicker than making one.
        copy_hasher = blake2s(name).copy
        keys = []
        for item in encoded_items:
            hasher = copy_hasher()
            hasher.update(item)
            keys.append(hasher.digest()[:SLOT_BYTES])

        if self._size >= self._capacity:
            self._older_counts_by_version = self._counts_by_version
            self._counts_by_version = defaultdict(dict)
            self._size = 0
        counts = self._counts_by_version[description.digest]
        older_counts = self._older_counts_by_version.get(description.digest, {})
        size_before = len(counts)
        distinct = dict.fromkeys(keys, 1)
        are_new = all(distinct.keys().isdisjoint(seen.keys()) for seen in (counts, older_counts))
        if are_new and len(distinct) == len(keys):
            if counts:
                counts.update(distinct)
            else:
                counts = self._counts_by_version[description.digest] = distinct
        else:
            for position, key in enumerate(keys):
                count = counts[key] = (counts.get(key) or older_counts.get(key, 0)) + 1
                if count > 1:
                    keys[position] = _digest(b"%b copy %d" % (key, count))
        self._size += len(counts) - size_before
        return keys


def slot_of_sample(key: bytes, samples_given: int) -> bytes:
    return _digest(b"%b sample %d" % (key, samples_given))


def _digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=SLOT_BYTES).digest()
