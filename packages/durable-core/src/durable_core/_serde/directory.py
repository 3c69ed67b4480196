"""Blobs as files, written so that a power cut loses none that `put` has returned from."""

import io
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from durable_core._basics.errors import DiskError

T = TypeVar("T")


class DirectoryBlobs:
    """A blob store that keeps each blob as a file.

    Args:
        path: The directory, which is made when it is first needed. On Lambda it must outlive the
            sandbox, as one on EFS does.
    """

    _is_synced = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)

    def put(self, key: str, data: bytes) -> None:
        """Store a blob, and return once it is synced to the disk.

        Args:
            key: The blob's key, which becomes the name of its file.
            data: The blob's contents.

        Raises:
            ServiceError: The file cannot be written.
        """
        self.begin([data]).keep_as(key)

    def begin(self, pieces: Iterable[Any]) -> "UnnamedBlob":
        """Write a blob whose key is not known yet. The SDK uses this for large buffers."""
        blob = UnnamedBlob(self._path, self._fault, self._is_synced)
        blob.write(pieces)
        return blob

    def take_over(self, name: str) -> "UnnamedBlob":
        """Return the blob that another process has written here, and left under this name."""
        return UnnamedBlob(self._path, self._fault, self._is_synced, name)

    def get(self, key: str) -> bytes | None:
        """Return a blob's contents, or None if there is no such blob.

        Args:
            key: The key that the blob was stored under.

        Raises:
            ServiceError: The file cannot be read.
        """
        return self._read(key, lambda file: file.read())

    def get_writable(self, key: str) -> Any:
        """Return a blob in writable memory, which an array can use without a copy, or None."""

        def read(file: io.BufferedReader) -> Any:
            size = os.fstat(file.fileno()).st_size
            numpy = sys.modules.get("numpy")
            if numpy:  # Its memory, unlike a bytearray's, is not cleared first.
                memory = memoryview(numpy.empty(size, "u1"))
            else:
                memory = memoryview(bytearray(size))
            bytes_read = file.readinto(memory)
            return memory[:bytes_read]

        return self._read(key, read)

    def _read(self, key: str, read: Callable[[io.BufferedReader], T]) -> T | None:
        try:
            with open(os.path.join(self._path, key), "rb") as file:
                return read(file)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> DiskError:
        is_permanent = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        return DiskError(f"{self} failed: {error}", retryable=not is_permanent)

    def __repr__(self) -> str:
        return f"DirectoryBlobs({self._path!r})"


class UnnamedBlob:
    """A blob's file, under a temporary name that no reader knows. It is removed unless kept."""

    def __init__(
        self,
        folder: str,
        fault: Callable[[OSError], DiskError],
        is_synced: bool,
        name: str | None = None,
    ) -> None:
        """Make a new file, or open the one of this `name`."""
        self._folder = folder
        self._fault = fault
        self._is_synced = is_synced
        self._path = os.path.join(folder, name or f"{os.urandom(16).hex()}.part")
        flags = os.O_WRONLY | getattr(os, "O_BINARY", 0)
        if name is None:
            flags |= os.O_CREAT
        self._cleanup = ExitStack()
        self._discard = weakref.finalize(self, self._cleanup.close)
        with self._discarding_on_error():
            mode = make_folder(folder) & 0o666
            self._descriptor = os.open(self._path, flags, mode)
            self._cleanup.callback(_remove, self._path)
            self._cleanup.callback(os.close, self._descriptor)

    def write(self, pieces: Iterable[Any]) -> None:
        """Write these buffers to the file, end to end."""
        with self._discarding_on_error():
            with open(self._descriptor, "wb", closefd=False) as file:
                file.writelines(pieces)
            if self._is_synced and hasattr(os, "posix_fadvise"):
                # On Linux, this starts the write-back.
                os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def keep_as(self, key: str) -> None:
        """Sync the file, and give it the name by which readers find it."""
        with self._discarding_on_error():
            if self._is_synced:
                os.fsync(self._descriptor)
            os.replace(self._path, os.path.join(self._folder, key))
            if self._is_synced:
                sync_folder(self._folder)
        self._discard()  # The file has been renamed, so this only closes its descriptor.

    def leave(self) -> str:
        """Close the file, and return the name by which another process can take it over."""
        with self._discarding_on_error():
            self._cleanup.pop_all()
            self._cleanup.callback(_remove, self._path)
            os.close(self._descriptor)  # On a network drive, this is where a write fails.
        self._discard.detach()
        return os.path.basename(self._path)

    @contextmanager
    def _discarding_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._discard()
            if isinstance(error, OSError):
                raise self._fault(error) from error
            raise


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def make_folder(path: str | os.PathLike[str], mode: int | None = None) -> int:
    """Make a folder if it is missing, by default as private as its parent. Return its mode."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        inherited = make_folder(parent)
        if mode is None:
            mode = inherited | 0o700
        try:
            os.mkdir(path, mode)
        except FileExistsError:
            if not os.path.isdir(path):
                raise
        sync_folder(parent)
    return os.stat(path).st_mode & 0o777


def sync_folder(path: str) -> None:
    """Sync a folder to the disk. A file's name is stored there, and not with the file."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
