"""Blobs as files, written so that a power cut loses none that `put` has returned from."""

import os
from contextlib import suppress

from durable_core._basics.errors import DiskError


class DirectoryBlobs:
    """Blobs as files. On Lambda the directory must outlive the sandbox, as one on EFS does."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = os.path.abspath(path)

    def put(self, key: str, data: bytes) -> None:
        target = os.path.join(self._path, key)
        partial = f"{target}.{os.urandom(8).hex()}.part"  # so that no reader sees half a blob
        try:
            mode = make_folder(self._path) & 0o666
            with open(partial, "wb", opener=lambda path, how: os.open(path, how, mode)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
            sync_folder(self._path)
        except BaseException as error:
            with suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError):
                raise self._fault(error) from error
            raise

    def get(self, key: str) -> bytes | None:
        try:
            with open(os.path.join(self._path, key), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> DiskError:
        lasting = isinstance(error, PermissionError | NotADirectoryError | FileExistsError)
        return DiskError(f"{self} failed: {error}", retryable=not lasting)

    def __repr__(self) -> str:
        return f"DirectoryBlobs({self._path!r})"


def make_folder(path: str | os.PathLike[str], mode: int | None = None) -> int:
    """Make it if it is missing, by default as private as its parent. Returns its mode."""
    if not os.path.isdir(path):
        parent = os.path.dirname(path)
        inherited = make_folder(parent)
        try:
            os.mkdir(path, inherited | 0o700 if mode is None else mode)
        except FileExistsError:
            if not os.path.isdir(path):
                raise
        sync_folder(parent)
    return os.stat(path).st_mode & 0o777


def sync_folder(path: str) -> None:
    """A file's name is stored with its folder, and not with the file."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
