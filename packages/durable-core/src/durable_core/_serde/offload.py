"""Large payloads are kept outside the history, by the hash of their content."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any, Protocol

from durable_core._basics.errors import SerializationError, ServiceError
from durable_core._serde import Serde
from durable_core._serde.default import DEFAULT
from durable_core._serde.text import no_store
from durable_core.limits import KIB, PAYLOAD_BYTES

OFFLOADED = "blob:sha256:"
_REFERENCE = re.compile(OFFLOADED + "([0-9a-f]{64})")


class Blobs(Protocol):
    """A store of bytes. It raises `ServiceError` on a fault, and must pickle to reach workers."""

    def put(self, key: str, data: bytes) -> None:
        """Return once the whole of `data` is stored."""

    def get(self, key: str) -> bytes | None:
        """Return None if there is no such blob."""


class Offload:
    """A serde that keeps up to `threshold` bytes inline, and anything larger in `blobs`."""

    def __init__(
        self, blobs: Blobs, inner: Serde[Any] | None = None, *, threshold: int = 64 * KIB
    ) -> None:
        if not 0 <= threshold <= PAYLOAD_BYTES:
            raise ValueError(f"threshold must be 0 to {PAYLOAD_BYTES} bytes, not {threshold}.")
        self._blobs = blobs
        self._inner = inner or DEFAULT
        self._threshold = threshold

    def dumps(self, value: Any) -> str:
        return self._put(self._inner.dumps(value))

    def loads(self, text: str) -> Any:
        if reference := _REFERENCE.fullmatch(text):
            text = fetch([self._blobs], reference[1]).decode()
        return self._inner.loads(text)

    def _put(self, text: str) -> str:
        data = text.encode()
        # Text that looks like a reference is offloaded too, so it cannot be taken for one.
        if len(data) <= self._threshold and not _REFERENCE.fullmatch(text):
            return text
        key = sha256(data).hexdigest()
        self._blobs.put(key, data)
        return OFFLOADED + key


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


class DirectoryBlobs:
    """Blobs as files. On Lambda the directory must outlive the sandbox, as one on EFS does."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)

    def put(self, key: str, data: bytes) -> None:
        target = os.path.join(self._path, key)
        partial = f"{target}.{os.urandom(8).hex()}.part"  # so that no reader sees half a blob
        try:
            os.makedirs(self._path, exist_ok=True)
            with open(partial, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        except OSError as error:
            with suppress(OSError):
                os.unlink(partial)
            raise self._fault(error) from error

    def get(self, key: str) -> bytes | None:
        try:
            with open(os.path.join(self._path, key), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> ServiceError:
        lasting = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        return ServiceError(f"{self} failed: {error}", retryable=not lasting)

    def __repr__(self) -> str:
        return f"DirectoryBlobs({self._path!r})"
