"""Where a handler's values go: its serde, and the blob store for whatever is large."""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

from durable_core._serde import Serde
from durable_core._serde.buffers import BUFFER_MARK, Buffers, has_buffers
from durable_core._serde.default import DEFAULT
from durable_core._serde.offload import OFFLOADED, Blobs, Offload, fetch
from durable_core._serde.text import size_in_bytes
from durable_core.limits import KIB

# Not Offload's prefix: that serde reads its own references, from a store of its own.
_PREFIX = "durable-blob:sha256:"
_REFERENCE = re.compile(_PREFIX + "([0-9a-f]{64})")


def needs_fetching(text: str) -> bool:
    return text.startswith((_PREFIX, OFFLOADED)) or BUFFER_MARK in text


def checked(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"dumps must return str, not {type(text).__name__}")
    size_in_bytes(text)  # raises on a lone surrogate, which no call could carry
    return text


class Draft(NamedTuple):
    """An encoded value that has been stored nowhere yet."""

    text: str
    read: Callable[[], Any]
    """Decodes what is in hand."""
    save: Callable[[], str]
    """Stores what is large, and returns the text for the checkpoint."""


class Storage(NamedTuple):
    serde: Serde[Any] = DEFAULT
    blobs: Blobs | None = None
    threshold: int = 64 * KIB
    also_read: tuple[Blobs, ...] = ()

    def draft(self, serde: Any, value: Any) -> Draft:
        if type(serde) is Offload:
            text = checked(serde._inner.dumps(value))
            return Draft(text, lambda: serde._inner.loads(text), lambda: serde._put(text))
        if self.blobs is None or not has_buffers(serde):
            text = checked(serde.dumps(value))
            return Draft(text, lambda: serde.loads(text), lambda: self.put_text(text))
        blobs, buffers = self.blobs, Buffers(self.threshold)
        text = serde._dumps(value, buffers)

        def save() -> str:
            for key, data in buffers.by_key.items():
                blobs.put(key, data)
            return self.put_text(text)

        return Draft(text, lambda: serde._loads(text, buffers.by_key.__getitem__), save)

    def read(self, serde: Any, stored: str) -> Any:
        text = self.get_text(stored)
        return serde._loads(text, self._fetch) if has_buffers(serde) else serde.loads(text)

    def put_text(self, text: str) -> str:
        if self.blobs is None:
            return text
        # Text that looks like a reference goes there too, so it cannot be taken for one.
        if size_in_bytes(text) <= self.threshold and not text.startswith(_PREFIX):
            return text
        data = text.encode()
        self.blobs.put(key := sha256(data).hexdigest(), data)
        return _PREFIX + key

    def get_text(self, stored: str) -> str:
        if stored.startswith(_PREFIX) and (reference := _REFERENCE.fullmatch(stored)):
            return self._fetch(reference[1]).decode()
        return stored

    def _fetch(self, key: str) -> bytes:
        return fetch([each for each in (self.blobs, *self.also_read) if each is not None], key)


DEFAULT_STORAGE = Storage()
