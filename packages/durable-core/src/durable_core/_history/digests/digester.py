"""The digests of a map's items."""

from collections.abc import Callable, Iterable
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from durable_core._basics.calling import require_callable

if TYPE_CHECKING:
    from durable_core._history.digests.reader import ItemReader

DIGEST_WIDTH = 16
"""The length of a digest, in hex digits."""
BLANK_DIGEST = "-" * DIGEST_WIDTH
"""Replaces an item's digest when a retry leaves nothing stored for it, so any item may match."""

_FORMAT_2_DEPTH = 40
_EMPTY_HASHER = blake2b(digest_size=DIGEST_WIDTH // 2)


def digest_all(texts: Iterable[str]) -> str:
    """Return one digest for a whole list of descriptions."""
    return digest_each([",".join(texts)])


def digest_each(texts: Iterable[str]) -> str:
    """Return the digests of the descriptions as one string, with `DIGEST_WIDTH` digits for each."""
    digests = []
    for text in texts:
        hasher = _EMPTY_HASHER.copy()  # Copying a hasher is twice as fast as making one.
        hasher.update(text.encode("utf-8", "surrogatepass"))
        digests.append(hasher.digest())
    return b"".join(digests).hex()


def describe_as_format_2(values: Iterable[object]) -> list[str]:
    """Describe values as histories of format 2 did. This refuses nothing."""
    from durable_core._history.digests.format2 import describe_object
    from durable_core._history.digests.walk import Walk

    walk = Walk(describe_object)
    return [walk.describe_item(value, _FORMAT_2_DEPTH)[0] for value in values]


class DescribedItems:
    """The descriptions of a map's items, or the reason why one of them has none."""

    def __init__(self, values: Iterable[object]) -> None:
        self.values = values
        """The items, or what `item_key` gave for them."""
        self.texts: list[str] = []
        """The description of each item, up to the first item that cannot be read."""
        self.problem: str | None = None
        """Why the item at index `len(texts)` cannot be read, or None if all items can."""

    @cached_property
    def format_2_texts(self) -> list[str]:
        """The description of every item by format 2's rules, for comparing with an old history."""
        return describe_as_format_2(self.values)


class Digester:
    """Describes the items of one map, or of all the windows of one stream."""

    def __init__(self, key: Callable[[Any], object] | None = None) -> None:
        """`key` is the user's `item_key`, which says what to compare in place of an item."""
        if key is not None:
            require_callable(key, "item_key")
        self._key = key
        self._reader: ItemReader | None = None

    def describe(self, items: Iterable[Any], will_recur: bool = False) -> DescribedItems:
        """Describe the items of a map or of one window. An unreadable one sets `problem`.

        Pass `will_recur` if later invocations are sure to describe the same items.
        """
        values: list[Any] = list(items)
        if self._key is not None:
            values = [self._key(item) for item in values]
        described = DescribedItems(values)
        if self._reader is None:
            if set(map(type, values)) <= {int}:
                described.texts = list(map(hex, values))
                return described
            # This import is late, since neither a worker nor a map over numbers needs it.
            from durable_core._history.digests.reader import ItemReader

            self._reader = ItemReader()
        if will_recur:
            from durable_core._history.digests.recent import read_or_recall

            described.texts, described.problem = read_or_recall(self._reader, values)
        else:
            described.texts, described.problem = self._reader.read(values)
        return described
