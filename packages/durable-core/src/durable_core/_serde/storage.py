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
    """A store of bytes, for values that are too large for a checkpoint.

    It must be picklable, so that it can reach worker processes. Blobs must be kept for as long as
    their execution runs.
    """

    def put(self, key: str, data: bytes) -> None:
        """Store a blob, and return once all of it is stored.

        Args:
            key: The SHA-256 of `data`, in hexadecimal.
            data: The blob's contents.

        Raises:
            ServiceError: The store has failed.
        """

    def get(self, key: str) -> bytes | None:
        """Return a blob's contents, or None if there is no such blob.

        Args:
            key: The key that the blob was stored under.

        Raises:
            ServiceError: The store has failed.
        """


def fetch(stores: Sequence[Blobs], key: str, in_pieces: bool, is_fresh: bool) -> Any:
    """Return a blob from the first store that has it, as bytes or `in_pieces`.

    Its hash is checked, unless it is a local file that `is_fresh`: this invocation has written it.
    """
    if not (stores and _KEY.fullmatch(key)):
        raise no_store()
    for store in stores:
        folder = _as_folder(store)
        if folder and in_pieces:
            data = folder.get_writable(key)
        else:
            data = store.get(key)
        if data is None:
            continue
        is_trusted = folder is not None and is_fresh
        if not is_trusted and sha256(data).hexdigest() != key:
            raise SerializationError(
                f"the blob {key} in {store} has been altered: its hash does not match."
            )
        if not in_pieces:
            return data
        if folder is None:
            data = bytearray(data)  # The reader of `Pieces` may change their memory.
        return Pieces([data])
    raise SerializationError(
        f"the blob {key} is missing from {stores[0]}. "
        "Blobs must be kept for as long as their execution runs."
    )


def _as_folder(store: Blobs) -> DirectoryBlobs | None:
    """Return the store if it is a `DirectoryBlobs` that overrides neither `put` nor `get`."""
    if not isinstance(store, DirectoryBlobs):
        return None
    cls = type(store)
    if cls.put is DirectoryBlobs.put and cls.get is DirectoryBlobs.get:
        return store
    return None


# There are two prefixes, since Offload reads its own references, from a store of its own.
_PREFIX = "durable-blob:sha256:"
_OFFLOADED = "blob:sha256:"
_KEY = re.compile("[0-9a-f]{64}")


def needs_fetching(text: str) -> bool:
    """Return whether a stored text is a reference to a blob, or holds one."""
    return text.startswith((_PREFIX, _OFFLOADED)) or BUFFER_MARK in text


def checked(text: object) -> str:
    """Return what a serde's `dumps` has returned, or raise if a checkpoint could not carry it."""
    if not isinstance(text, str):
        raise TypeError(f"dumps must return str, not {type(text).__name__}")
    size_in_bytes(text)  # This raises for a lone surrogate.
    return text


LeftBlobs = list[tuple[str, str]]
"""Blobs that are written but not yet synced, each as the name of its file and its key."""


class Draft(NamedTuple):
    """An encoded value that has been stored nowhere yet."""

    text: str
    read: Callable[[bool], Any]
    """Decodes the value without fetching anything. Its argument says whether that will be used."""
    save: Callable[[], str]
    """Stores what is large, and returns the text for the checkpoint."""


class Storage(NamedTuple):
    """A handler's serde, and the blob store for whatever is larger than `threshold` bytes."""

    serde: Serde[Any] = DEFAULT
    blobs: Blobs | None = None
    threshold: int = 64 * KIB
    also_read: tuple[Blobs, ...] = ()
    """More stores in which to look for a blob. Nothing is written to them."""
    prefix: str = _PREFIX
    """What stands before the key in a reference to a blob."""

    def draft(self, serde: Any, value: Any, left: LeftBlobs | None = None) -> Draft:
        """Encode a value, and store nothing yet.

        If `left` is given, saving may add unsynced blobs to it. The text is then valid only after
        `keep` has been called with them.
        """
        if type(serde) is Offload:
            return serde.__durable__.draft_text(serde.__durable__.serde, value)
        if self.blobs is None or not has_buffers(serde):
            return self.draft_text(serde, value)
        blobs = self.blobs
        folder = _as_folder(blobs)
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

        def read(is_used: bool) -> Any:
            return serde.load_with(text, partial(buffers.fetch, is_used))

        return Draft(text, read, save)

    def keep(self, left: LeftBlobs) -> None:
        """Sync and name the blobs that a draft has left, perhaps in another process."""
        assert isinstance(self.blobs, DirectoryBlobs)
        for name, key in left:
            self.blobs.take_over(name).keep_as(key)

    def draft_text(self, serde: Any, value: Any) -> Draft:
        """Encode a value as one text, with no buffer set aside."""
        text = checked(serde.dumps(value))
        return Draft(text, lambda _: serde.loads(text), lambda: self.put_text(text))

    def read(self, serde: Any, stored: str, is_fresh: bool = False) -> Any:
        """Return the value of a stored text, and fetch any blobs that it refers to."""
        text = self.get_text(stored)
        if not has_buffers(serde):
            return serde.loads(text)
        return serde.load_with(text, partial(self._fetch, is_fresh=is_fresh))

    def put_text(self, text: str) -> str:
        """Return a small text as it is. Store a large one as a blob, and return a reference."""
        if self.blobs is None:
            return text
        # Text that looks like a reference goes there too, so it cannot be taken for one.
        if size_in_bytes(text) <= self.threshold and not text.startswith(self.prefix):
            return text
        data = text.encode()
        key = sha256(data).hexdigest()
        self.blobs.put(key, data)
        return self.prefix + key

    def get_text(self, stored: str) -> str:
        """Return the text for which `put_text` returned `stored`."""
        if stored.startswith(self.prefix) and _KEY.fullmatch(stored, len(self.prefix)):
            return str(self._fetch(stored.removeprefix(self.prefix), False), "utf-8")
        return stored

    def _fetch(self, key: str, in_pieces: bool, is_fresh: bool = False) -> Any:
        stores = [store for store in (self.blobs, *self.also_read) if store is not None]
        return fetch(stores, key, in_pieces, is_fresh)


DEFAULT_STORAGE = Storage()


class Offload:
    """A serde that puts large values into a blob store, and keeps a reference in the history.

    Use it for single operations. `@durable(blobs=...)` does the same for a whole handler.

    Args:
        blobs: The store for large values.
        inner: The serde that turns values into text. The default is the SDK's default serde.
        threshold: A text of up to this many bytes stays in the history.

    Raises:
        ValueError: `threshold` is negative, or more than a checkpoint can hold.
    """

    def __init__(
        self, blobs: Blobs, inner: Serde[Any] | None = None, *, threshold: int = 64 * KIB
    ) -> None:
        if not 0 <= threshold <= PAYLOAD_BYTES:
            raise ValueError(f"threshold must be 0 to {PAYLOAD_BYTES} bytes, not {threshold}.")
        self.__durable__ = Storage(inner or DEFAULT, blobs, threshold, prefix=_OFFLOADED)

    def dumps(self, value: Any) -> str:
        """Return a value's text or, if that is large, store it and return a reference.

        Args:
            value: The value to write.

        Raises:
            ServiceError: The blob store has failed.
        """
        return self.__durable__.put_text(self.__durable__.serde.dumps(value))

    def loads(self, text: str) -> Any:
        """Return the value that a text or a reference stands for.

        Args:
            text: What `dumps` returned.

        Raises:
            SerializationError: The blob is missing, or has been altered.
            ServiceError: The blob store has failed.
        """
        return self.__durable__.serde.loads(self.__durable__.get_text(text))
