"""Where values go: through a serde, and if they are large to a blob store, by their hash."""

import re
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

from durable_core._basics.errors import SerializationError
from durable_core._serde import Serde
from durable_core._serde.default import BUFFER_MARK, DEFAULT, Buffers, has_buffers
from durable_core._serde.text import no_store, size_in_bytes
from durable_core.limits import KIB, PAYLOAD_BYTES


class Blobs(Protocol):
    """A store of bytes. It raises `ServiceError` on a fault, and must pickle to reach workers."""

    def put(self, key: str, data: bytes) -> None:
        """Return once the whole of `data` is stored."""

    def get(self, key: str) -> bytes | None:
        """Return None if there is no such blob."""


def fetch(stores: Sequence[Blobs], key: str) -> bytes:
    """The blob from the first store that has it."""
    if not (stores and re.fullmatch("[0-9a-f]{64}", key)):
        raise no_store()
    for store in stores:
        if (data := store.get(key)) is not None:
            if sha256(data).hexdigest() != key:
                raise SerializationError(
                    f"the blob {key} in {store} has been altered: its hash does not match."
                )
            return data
    raise SerializationError(
        f"the blob {key} is missing from {stores[0]}. "
        "Blobs must be kept for as long as their execution runs."
    )


# Two prefixes, since Offload reads its own references, from a store of its own.
_PREFIX = "durable-blob:sha256:"
_OFFLOADED = "blob:sha256:"
_KEY = re.compile("[0-9a-f]{64}")


def needs_fetching(text: str) -> bool:
    return text.startswith((_PREFIX, _OFFLOADED)) or BUFFER_MARK in text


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
    prefix: str = _PREFIX

    def draft(self, serde: Any, value: Any) -> Draft:
        if type(serde) is Offload:
            return serde.__durable__.draft_text(serde.__durable__.serde, value)
        if self.blobs is None or not has_buffers(serde):
            return self.draft_text(serde, value)
        blobs, buffers = self.blobs, Buffers(self.threshold)
        text = serde.dump_with(value, buffers)

        def save() -> str:
            for key, data in buffers.by_key.items():
                blobs.put(key, data)
            return self.put_text(text)

        return Draft(text, lambda: serde.load_with(text, buffers.by_key.__getitem__), save)

    def draft_text(self, serde: Any, value: Any) -> Draft:
        text = checked(serde.dumps(value))
        return Draft(text, lambda: serde.loads(text), lambda: self.put_text(text))

    def read(self, serde: Any, stored: str) -> Any:
        text = self.get_text(stored)
        return serde.load_with(text, self._fetch) if has_buffers(serde) else serde.loads(text)

    def put_text(self, text: str) -> str:
        if self.blobs is None:
            return text
        # Text that looks like a reference goes there too, so it cannot be taken for one.
        if size_in_bytes(text) <= self.threshold and not text.startswith(self.prefix):
            return text
        data = text.encode()
        self.blobs.put(key := sha256(data).hexdigest(), data)
        return self.prefix + key

    def get_text(self, stored: str) -> str:
        if stored.startswith(self.prefix) and _KEY.fullmatch(stored, len(self.prefix)):
            return self._fetch(stored.removeprefix(self.prefix)).decode()
        return stored

    def is_in_blobs(self, stored: str) -> bool:
        """Whether the payload refers to a store such as this."""
        return self.prefix in stored or BUFFER_MARK in stored

    def _fetch(self, key: str) -> bytes:
        return fetch([each for each in (self.blobs, *self.also_read) if each is not None], key)


DEFAULT_STORAGE = Storage()


class Offload:
    """A serde that keeps up to `threshold` bytes inline, and anything larger in `blobs`."""

    def __init__(
        self, blobs: Blobs, inner: Serde[Any] | None = None, *, threshold: int = 64 * KIB
    ) -> None:
        if not 0 <= threshold <= PAYLOAD_BYTES:
            raise ValueError(f"threshold must be 0 to {PAYLOAD_BYTES} bytes, not {threshold}.")
        self.__durable__ = Storage(inner or DEFAULT, blobs, threshold, prefix=_OFFLOADED)

    def dumps(self, value: Any) -> str:
        return self.__durable__.put_text(self.__durable__.serde.dumps(value))

    def loads(self, text: str) -> Any:
        return self.__durable__.serde.loads(self.__durable__.get_text(text))
