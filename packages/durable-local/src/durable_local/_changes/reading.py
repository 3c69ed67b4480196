"""Reads the user's files without releasing the locks that their program holds on them.

Closing any descriptor of a file releases all the POSIX locks that the process has on that file.
SQLite relies on such locks. Say the program has a database open in WAL mode, and we hash and close
the file. A worker's connection then takes itself for the last one and deletes the log, and the
program's next commits are lost. So a descriptor of a locked file is kept until the lock is gone.
"""

import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from io import FileIO

MAX_HASHED_BYTES = 256 * 2**20
"""A larger file is compared by its identity alone."""

_CHUNK_BYTES = 2**16
_FLOCK = struct.Struct("hhqqi")  # Linux's struct flock: type, whence, start, length and pid.

_lock = threading.Lock()
_kept: dict[tuple[int, int], list[int]] = {}
"""The descriptors that could not be closed yet, by their file's device and inode."""


@contextmanager
def reading(path: str) -> Iterator[FileIO]:
    """Open a file for reading, from its start."""
    descriptor = _take_kept(path)
    if descriptor is None:
        # If a FIFO has just taken the file's place, opening it must not wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            yield file
    finally:
        _close_when_safe(descriptor)


def hash_file(path: str) -> tuple[str, os.stat_result]:
    """Return a file's digest, and its status after it was read."""
    with reading(path) as file:
        hasher = sha256()
        while chunk := file.read(_CHUNK_BYTES):
            hasher.update(chunk)
        return hasher.hexdigest()[:32], os.fstat(file.fileno())


def _take_kept(path: str) -> int | None:
    """Return a kept descriptor of this file, rewound to its start, or None if there is none."""
    if not _kept:
        return None
    file_id = _id_of(os.stat(path))
    with _lock:
        descriptors = _kept.get(file_id)
        if not descriptors:
            return None
        descriptor = descriptors.pop()
    os.lseek(descriptor, 0, os.SEEK_SET)
    return descriptor


def _close_when_safe(descriptor: int) -> None:
    """Close this descriptor and those kept earlier, unless their file may be locked."""
    with _lock:
        descriptors = [descriptor]
        for descriptors_of_file in _kept.values():
            descriptors += descriptors_of_file
        _kept.clear()
        for candidate in descriptors:
            if _may_be_locked(candidate, descriptors):
                _kept.setdefault(_id_of(os.fstat(candidate)), []).append(candidate)
            else:
                os.close(candidate)


def _may_be_locked(descriptor: int, ours: list[int]) -> bool:
    if hasattr(fcntl, "F_OFD_GETLK"):
        # Unlike F_GETLK, this also reports the locks of our own process.
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0).ljust(32, b"\0")
        with suppress(OSError):
            answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, question)
            lock_type, *_ = _FLOCK.unpack_from(answer)
            return bool(lock_type != fcntl.F_UNLCK)
    return _is_open_elsewhere(descriptor, ours)


def _is_open_elsewhere(descriptor: int, ours: list[int]) -> bool:
    """Return whether the process has a descriptor of the same file that is not one of `ours`.

    Where the system cannot be asked about locks, any such descriptor may stand for one.
    """
    file_id = _id_of(os.fstat(descriptor))
    for other in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            if other not in ours and _id_of(os.fstat(other)) == file_id:
                return True
    return False


def _id_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _renew_lock() -> None:
    """Give a forked child a new lock, since a thread of its parent may have held the old one."""
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)
