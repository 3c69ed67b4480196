"""Blob stores, which keep large payloads outside the history, by the hash of their content."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Protocol

from durable_core._basics.errors import SerializationError, ServiceError
from durable_core._serde.text import no_store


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
