"""Settles and checks outputs, including those that several items write.

An output's state is its content and the call that wrote it. If items A and B both write one file,
only the last can find it as it left it. So at the end of the call we store one fact about the path:
the content that the call left, and the states that this content stands in for. Those include the
states of the results that the call reused.

The content is right only for a call in which the same items write in the same order. So the fact
also identifies the call's items, and serves only a call that begins with those. Any other call runs
all the writers again, even the last, whose content the others would overwrite. The fact names the
last writer too, since that item may change and stop writing. See write_order.py.
"""

import stat
from collections import defaultdict
from hashlib import blake2b
from typing import NamedTuple

from durable_local._cache.files import keys
from durable_local._cache.files.disk import Disk, type_of
from durable_local._cache.files.sightings import MARK, Sighting
from durable_local._cache.files.write_order import WriteOrder
from durable_local._cache.table import Table

_CALL_ID_LENGTH = 10


class _Overwritten(NamedTuple):
    """What an earlier call has stored about a path that its items left in different states."""

    content: str
    states: set[str]
    has_same_items: bool
    last_writer: int


class _ItemsSoFar:
    """Identifies the sequence of a call's items, and keeps only the latest window of them."""

    def __init__(self) -> None:
        self.count = 0
        self._earlier = blake2b(digest_size=16)
        self._window: list[bytes] = []
        self._digests: dict[int, str] = {}

    def add(self, item_keys: list[bytes]) -> None:
        self._earlier.update(b"".join(self._window))
        self._window = item_keys
        self._digests.clear()
        self.count += len(item_keys)

    def digest_of_first(self, count: int) -> str | None:
        """Return None unless the last of these items is in the latest window."""
        count_in_window = count - (self.count - len(self._window))
        if not 0 < count_in_window <= len(self._window):
            return None
        if count not in self._digests:
            digest = self._earlier.copy()
            digest.update(b"".join(self._window[:count_in_window]))
            self._digests[count] = digest.hexdigest()
        return self._digests[count]


class Outputs:
    def __init__(self, disk: Disk, table: Table, call_id: str) -> None:
        self._disk = disk
        self._table = table
        self._call_id = call_id[:_CALL_ID_LENGTH]
        self._reported: defaultdict[str, set[str]] = defaultdict(set)
        """By path, how the items of this call have said that they left it."""
        self._states: defaultdict[str, set[str]] = defaultdict(set)
        """By path, the states in the results of this call, whether computed or reused."""
        self._overwritten: dict[str, _Overwritten | None] = {}
        self.items = _ItemsSoFar()

    def settle(self, path: str, reported: str) -> str:
        """Return the state for an output. `reported` is a sighting, or MISSING."""
        content = keys.MISSING
        if reported != keys.MISSING:
            content = self._disk.content(path) if self._is_as(path, reported) else keys.UNSTEADY
        state = f"{content} {self._call_id}"
        self._reported[path].add(reported)
        self._states[path].add(state)
        return state

    def note_reused(self, path: str, state: str) -> None:
        self._states[path].add(state)

    def holds(self, path: str, state: str) -> bool:
        content = self._disk.content(path)
        if content == keys.UNSTEADY:
            return False
        earlier = self._overwritten_at(path)
        if earlier is not None and state in earlier.states:
            return earlier.has_same_items and content == earlier.content
        return content == _content_in(state)

    def is_covered(self, path: str, state: str, index: int) -> bool:
        """Return whether an item's state holds only by standing in for a later item's."""
        earlier = self._overwritten_at(path)
        return earlier is not None and state in earlier.states and index != earlier.last_writer

    def has_own_content(self, path: str, state: str) -> bool:
        content = self._disk.content(path)
        return content != keys.UNSTEADY and content == _content_in(state)

    def is_of_other_items(self, path: str, state: str) -> bool:
        """Return whether a state is that of one of several writers in a call with other items."""
        earlier = self._overwritten_at(path)
        return earlier is not None and state in earlier.states and not earlier.has_same_items

    def present_state(self, path: str) -> str:
        return f"{self._disk.content(path)} {self._call_id}"

    def end_call(self, order: WriteOrder) -> None:
        self._disk.look_afresh()
        overtaken_paths = {write.path for write in order.overtaken()}
        for path, all_reported in self._reported.items():
            states = self._states[path]
            if path in overtaken_paths or (len(all_reported) == 1 and len(states) == 1):
                continue
            # What something other than an item has left there stands in for nothing.
            if any(self._is_as(path, reported) for reported in all_reported):
                count = self.items.count
                digest = self.items.digest_of_first(count)
                last_writer = order.last_overwriter(path)
                fact = [self._disk.content(path), sorted(states), count, digest, last_writer]
                self._table.put_fact(_fact_id(path), fact)

    def _overwritten_at(self, path: str) -> _Overwritten | None:
        """The answer is kept, so that all the windows of a call treat a path's writers alike."""
        if path not in self._overwritten:
            self._overwritten[path] = self._read_fact(path)
        return self._overwritten[path]

    def _read_fact(self, path: str) -> _Overwritten | None:
        fact = self._table.fact(_fact_id(path))
        if fact is None:
            return None
        content, states, count, digest, last_writer = fact
        if all(_content_in(state) == content for state in states):
            return None  # The items all leave the same, as when each makes sure of a folder.
        has_same_items = digest == self.items.digest_of_first(count)
        return _Overwritten(content, set(states), has_same_items, last_writer)

    def _is_as(self, path: str, reported: str) -> bool:
        now = self._disk.identity(path)
        if now is None or not reported.startswith(MARK):
            return now is None and reported == keys.MISSING
        sighting = Sighting.from_state(reported)
        if not stat.S_ISREG(now.mode):
            return type_of(now) == type_of(sighting.identity)
        return sighting.matches(now)


def _content_in(state: str) -> str:
    return state.partition(" ")[0]


def _fact_id(path: str) -> str:
    return f"overwritten output {path!a}"
