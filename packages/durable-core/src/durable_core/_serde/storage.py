"""Where values go: through a serde, and if they are large to a blob store, by their hash."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

from durable_core._basics.errors import SerializationError
from durable_core._serde import Serde
from durable_core._serde.default import BUFFER_MARK, DEFAULT, Buffers, has_buffers
from durable_core._serde.directory import DirectoryBlobs
from durable_core._serde.text import Pieces, no_store, size_in_bytes
from durable_core.limits import KIB, PAYLOAD_BYTES


class Blobs(Protocol):
    """A store of bytes. It raises `ServiceError` on a fault, and must pickle to reach workers."""

    def put(self, key: str, data: bytes) -> None:
        """Return once the whole of `data` is stored."""

    def get(self, key: str) -> bytes | None:
        """Return None if there is no such blob."""


def fetch(stores: Sequence[Blobs], key: str, in_pieces: bool, is_fresh: bool) -> Any:
    """The blob from the first store that has it. A local one that `is_fresh` needs no check."""
    if not (stores and re.fullmatch("[0-9a-f]{64}", key)):
        raise no_store()
    for store in stores:
        folder = _as_folder(store)
        data = folder.get_writable(key) if folder and in_pieces else store.get(key)
        if data is not None:
            if not (folder and is_fresh) and sha256(data).hexdigest() != key:
                raise SerializationError(
                    f"the blob {key} in {store} has been altered: its hash does not match."
                )
            return Pieces([data if folder else bytearray(data)]) if in_pieces else data
    raise SerializationError(
        f"the blob {key} is missing from {stores[0]}. "
        "Blobs must be kept for as long as their execution runs."
    )


def _as_folder(store: Blobs) -> DirectoryBlobs | None:
    """Not if a subclass has changed how it stores."""
    methods = (getattr(type(store), name, None) for name in ("put", "get"))
    is_plain = tuple(methods) == (DirectoryBlobs.put, DirectoryBlobs.get)
    return store if is_plain and isinstance(store, DirectoryBlobs) else None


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


LeftBlobs = list[tuple[str, str]]
"""Blobs that are written but not yet synced, each as the name of its file and its key."""


class Draft(NamedTuple):
    """An encoded value that has been stored nowhere yet."""

    text: str
    read: Callable[[bool], Any]
    """Decodes what is in hand. It is told whether that value will be used."""
    save: Callable[[], str]
    """Stores what is large, and returns the text for the checkpoint."""


class Storage(NamedTuple):
    serde: Serde[Any] = DEFAULT
    blobs: Blobs | None = None
    threshold: int = 64 * KIB
    also_read: tuple[Blobs, ...] = ()
    prefix: str = _PREFIX

    def draft(self, serde: Any, value: Any, left: LeftBlobs | None = None) -> Draft:
        """If `left` is given, saving may add to it. Then the text is good only after `keep`."""
        if type(serde) is Offload:
            return serde.__durable__.draft_text(serde.__durable__.serde, value)
        if self.blobs is None or not has_buffers(serde):
            return self.draft_text(serde, value)
        blobs, folder = self.blobs, _as_folder(self.blobs)
        buffers = Buffers(self.threshold, folder)
        text = serde.dump_with(value, buffers)

        def save() -> str:
            for key, pieces in buffers.by_key.items():
                if folder is None:
                    blobs.put(key, b"".join(pieces))
                    continue
                file = buffers.files.get(key) or folder.begin(pieces)
                if left is None:
                    file.keep_as(key)
                else:
                    left.append((file.leave(), key))
            return self.put_text(text)

        return Draft(text, lambda used: serde.load_with(text, partial(buffers.fetch, used)), save)

    def keep(self, left: LeftBlobs) -> None:
        """Sync and name the blobs that a draft has left, perhaps in another process."""
        assert isinstance(self.blobs, DirectoryBlobs)
        for name, key in left:
            self.blobs.take_over(name).keep_as(key)

    def draft_text(self, serde: Any, value: Any) -> Draft:
        text = checked(serde.dumps(value))
        return Draft(text, lambda _: serde.loads(text), lambda: self.put_text(text))

    def read(self, serde: Any, stored: str, is_fresh: bool = False) -> Any:
        text = self.get_text(stored)
        if not has_buffers(serde):
            return serde.loads(text)
        return serde.load_with(text, partial(self._fetch, is_fresh=is_fresh))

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
            return str(self._fetch(stored.removeprefix(self.prefix), False), "utf-8")
        return stored

    def _fetch(self, key: str, in_pieces: bool, is_fresh: bool = False) -> Any:
        stores = [each for each in (self.blobs, *self.also_read) if each is not None]
        return fetch(stores, key, in_pieces, is_fresh)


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
