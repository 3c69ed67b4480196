"""The lock that a connection holds while it writes to a SQLite file or checkpoints it.

SQLite keeps writers apart by itself, but that is not enough, for two reasons:

- It lets one connection checkpoint while another commits. Before version 3.51.3, a commit that
  restarts the write-ahead log just then can corrupt the file. An automatic checkpoint is part of a
  commit, so this lock covers both.
- A writer that it turns away sleeps longer each time, up to 100 ms. So the writer that has waited
  longest is the least likely to be next. Here all ask equally often.

The lock is a `flock` on the write-ahead log. That file exists for as long as any connection is
open, and SQLite locks only the other two files, whose locks would be lost if we closed them.
"""

import os
import time
from pathlib import Path

_PAUSE_SECONDS = 0.0005


class WriteLock:
    """The lock on one database's write-ahead log, as one connection holds it."""

    def __init__(self, database: Path) -> None:
        import fcntl  # At the top of the module, this would stop pytest from starting on Windows.

        self._fcntl = fcntl
        self._log_path = f"{database}-wal"
        self._descriptor: int | None = None

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def open(self) -> bool:
        """Open the log, and return whether there is one. The other methods need it open."""
        if self._descriptor is None:
            try:
                self._descriptor = os.open(self._log_path, os.O_RDONLY)
            except FileNotFoundError:
                return False
        return True

    def acquire(self, timeout: float | None) -> bool:
        """Return whether the caller may write, or False if `timeout` seconds pass first."""
        assert self._descriptor is not None
        if timeout is None:
            self._fcntl.flock(self._descriptor, self._fcntl.LOCK_EX)
            return True

        # A blocking `flock` has no timeout, and the holder may have been suspended with Ctrl-Z.
        deadline = time.monotonic() + timeout
        while True:
            try:
                self._fcntl.flock(self._descriptor, self._fcntl.LOCK_EX | self._fcntl.LOCK_NB)
                return True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_PAUSE_SECONDS)

    def release(self) -> None:
        """Let go of the lock, if it is held."""
        if self._descriptor is not None:
            self._fcntl.flock(self._descriptor, self._fcntl.LOCK_UN)

    def copy_descriptor(self) -> int:
        """Return a descriptor of the log, which the caller must close."""
        assert self._descriptor is not None
        return os.dup(self._descriptor)

    def close(self) -> None:
        """Close the log. Call this with the connection, since the next may have another log."""
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)
