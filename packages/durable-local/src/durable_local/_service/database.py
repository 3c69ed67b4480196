"""A SQLite file that is its owner's alone, and can be read on a full or a read-only disk.

Threads and processes share the file by these rules:

    writer --> Database._writer_lock --> WriteLock --> Database._lock --> SQLite's own locks
    reader ------------------------------------------> Database._lock --> SQLite's own locks

A writer takes the connection only once it is its turn to write, so readers do not wait with it.

No connection is carried across a fork, which SQLite forbids. A child would believe that it held
its parent's file locks, even on a new connection, and so others could delete the log under it.
Every connection is therefore closed before a fork, and opened again when it is next needed.
"""

import errno
import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from durable_core.extend.hosts import make_folder
from durable_core.limits import MIB
from durable_local._errors import StoreError
from durable_local._service.blobs import describe_fault
from durable_local._service.write_lock import WriteLock

T = TypeVar("T")

USE_LOCAL_DISK = "Keep the store on this machine's own disk, with --store or store=."
MOUNTS = Path("/proc/self/mounts")

_BUSY_SECONDS = 30
_RESERVE_BYTES = MIB
# A disk that is mounted read-only may answer a sync so. Nobody is writing to it.
_CANNOT_BE_SYNCED = (errno.EROFS, errno.EINVAL)
# SQLite checkpoints at about 4 MiB. A log that a long reader has made larger is cut back to this.
_MAX_IDLE_LOG_BYTES = 16 * MIB
# Any statement that begins otherwise is taken to write.
_READS = ("SELECT ", "EXPLAIN ")
_READING_PRAGMAS = {"PRAGMA user_version", "PRAGMA data_version"}
# Machines share no memory, so on these SQLite must do without its write-ahead log.
_NETWORK_DRIVES = {"nfs", "nfs4", "cifs", "smb3", "lustre", "gpfs", "ceph", "beegfs", "glusterfs"}
# On these, a lock keeps out no other machine.
_UNLOCKED_DRIVES = {"sshfs", "s3fs", "gcsfuse", "rclone", "mount-s3", "davfs", "vboxsf", "afs"}
_UNLOCKED_OPTIONS = {"nolock", "nobrl", "noflock", "localflock"} | {
    f"local_lock={which}" for which in ("all", "flock", "posix")
}


class Database:
    """One connection to a SQLite file, which threads may share. The file is created if need be.

    Every method raises `StoreError` in place of an error of SQLite or of the disk.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if find_spec("fcntl") is None:
            raise StoreError("A store needs POSIX file locks, which this system lacks. Use WSL.")
        self.path = Path(path).resolve()
        self._lock = threading.RLock()
        self._writer_lock = threading.RLock()
        self._read_only_reason: str | None = None
        """Why the file can only be read, or None if it can be written."""
        self._needs_journal_mode = False
        self._settings: list[str] = []
        self._connection: sqlite3.Connection | None = None
        self._write_lock = WriteLock(self.path)
        self._is_writing = False
        self.waits_forever = False
        """Whether a write waits for its turn without a time limit, which takes less CPU."""
        self.defers_syncs = False
        kind, options = _drive_of(self.path)
        self._is_remote = kind in _NETWORK_DRIVES
        if kind in _UNLOCKED_DRIVES or (self._is_remote and options & _UNLOCKED_OPTIONS):
            self._read_only_reason = (
                f"{self.path} is on {kind}, whose locks cannot be trusted. {USE_LOCAL_DISK}"
            )
            if not self.path.exists():
                raise StoreError(self._read_only_reason)
        with _databases_lock, self.errors():
            if not self.path.exists():
                make_folder(self.path.parent, 0o700)
                self.path.touch(0o600)
            _databases.add(self)
        with self._lock, self.errors():
            self._connected()

    def query(self, sql: str, *values: object) -> list[Any]:
        """Run a statement, and return all its rows, so that no reader holds a checkpoint up."""
        if sql.startswith(_READS) or sql in _READING_PRAGMAS:
            with self._lock:
                return self._execute(sql, values)
        return self._write(lambda: self._execute(sql, values))

    def atomically(self, action: Callable[[], object]) -> None:
        """Call `action` in a transaction, which is rolled back if it raises."""

        def transact() -> None:
            try:
                self._execute("BEGIN IMMEDIATE")
                action()
                self._execute("COMMIT")
            finally:
                if self._connected().in_transaction:
                    self._execute("ROLLBACK")

        with self._writer_lock:
            if self._needs_journal_mode:
                self._set_journal_mode()
            self._write(transact)

    def configure(self, setting: str) -> None:
        """Run a PRAGMA that affects only the connection, now and whenever it is opened again."""
        with self._lock:
            self._execute(f"PRAGMA {setting}")
            self._settings.append(f"PRAGMA {setting}")

    def tune(self, is_lazy: bool = False) -> None:
        """Choose the settings. With `is_lazy`, the file is not changed before a transaction."""
        self._needs_journal_mode = True
        if self._is_remote or not is_lazy:
            self._set_journal_mode()
        self.configure(f"synchronous = {'EXTRA' if self._is_remote else 'FULL'}")
        self.configure("secure_delete = FAST")  # Otherwise a deletion takes the space it frees.
        self.configure(f"journal_size_limit = {_MAX_IDLE_LOG_BYTES}")

    def defer_syncs(self) -> None:
        """Let a commit return before it is on the disk. `sync` then waits for that.

        SQLite syncs while it keeps the other writers out, so they would wait for the disk one at
        a time. This way their waits overlap. The file is as safe from corruption as before.
        """
        with self._lock:
            if self.query("SELECT * FROM pragma_journal_mode") == [("wal",)]:
                self.configure("synchronous = NORMAL")
                self.defers_syncs = True

    def sync(self) -> None:
        """Return once every commit so far, by any process, would survive a power failure."""
        # Commits that a checkpoint has moved out of the log were synced by that checkpoint.
        with self.errors():
            with self._lock:
                if not self._open_write_lock():
                    return  # Without a log, SQLite syncs each commit itself.
                descriptor = self._write_lock.copy_descriptor()
            # Other threads may use the connection meanwhile, or close it for a fork.
            try:
                getattr(os, "fdatasync", os.fsync)(descriptor)  # macOS has only `fsync`.
            except OSError as error:
                if error.errno not in _CANNOT_BE_SYNCED or not self._read_only_reason:
                    raise
            finally:
                os.close(descriptor)

    def _execute(self, sql: str, values: tuple[object, ...] = ()) -> list[Any]:
        try:
            return self._connected().execute(sql, values).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    def _write(self, action: Callable[[], T]) -> T:
        """Call `action` with the write lock. Ctrl-C could leave a context manager half entered."""
        with self._writer_lock:
            if self._is_writing:
                return action()
            try:
                self._is_writing = True
                self._take_write_lock()
                with self._lock:
                    return action()
            finally:
                try:
                    self._write_lock.release()
                finally:
                    self._is_writing = False

    def _open_write_lock(self) -> bool:
        """Return whether the file has a write-ahead log, which is then open."""
        if self._write_lock.is_open:
            return True
        with self._lock:
            # A read opens the log, if the file has one, and keeps others from deleting it.
            self._execute("PRAGMA schema_version")
            return self._write_lock.open()

    def _take_write_lock(self) -> None:
        if self._read_only_reason or self._is_remote:
            return
        try:
            if not self._open_write_lock():
                return  # A file with no write-ahead log has no checkpoints either.
            is_acquired = self._write_lock.acquire(None if self.waits_forever else _BUSY_SECONDS)
        except OSError as error:
            raise self._explain(error) from error
        if not is_acquired:
            raise StoreError(
                f"{self.path} has been locked by another writer for {_BUSY_SECONDS} seconds. "
                "If a process that uses it is suspended, continue it or end it."
            )

    def _set_journal_mode(self) -> None:
        """Use a write-ahead log where that is possible, so that readers never block a writer."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while not self._read_only_reason:
            try:
                # This needs no write lock: it does nothing, or has the whole file to itself.
                with self._lock:
                    self._execute(f"PRAGMA journal_mode = {'DELETE' if self._is_remote else 'WAL'}")
                break
            except StoreError as error:  # SQLite does not wait for this lock by itself.
                is_busy = getattr(error.__cause__, "sqlite_errorname", "") == "SQLITE_BUSY"
                if not is_busy or time.monotonic() > deadline:
                    raise
        self._needs_journal_mode = False

    def beside(self, what: str) -> Path:
        """Return the path of a folder that belongs to the file, such as `runs.db.blobs`."""
        return Path(f"{self.path}.{what}")

    def make_folders(self) -> None:
        """Create the folders for locks and blobs, and a file that reserves some space.

        They are as private as the database, which its owner may have opened to a group.
        """
        if self._read_only_reason:
            raise StoreError(self._read_only_reason)
        with suppress(OSError):
            has_reserve = os.stat(f"{self.path}.locks/reserve").st_size >= _RESERVE_BYTES
            if has_reserve and os.path.isdir(f"{self.path}.blobs"):
                return
        mode = self.path.stat().st_mode & 0o666
        folder_mode = mode | (mode & 0o444) >> 2  # Whoever may read a folder may also enter it.
        for suffix in ("locks", "blobs"):
            make_folder(self.beside(suffix), folder_mode)
        reserve = self.beside("locks") / "reserve"
        with suppress(OSError), open(reserve, "ab", opener=self.open_with_same_mode) as file:
            file.write(bytes(max(0, _RESERVE_BYTES - file.tell())))

    def open_with_same_mode(self, path: str, flags: int) -> int:
        """Open a file, as an `opener` does. A new one gets the database's permissions."""
        return os.open(path, flags, self.path.stat().st_mode & 0o666)

    def release_reserve(self, keeps_half: bool = True) -> None:
        """Free reserved space, since on a full disk even a deletion needs some room.

        With `keeps_half`, half of it is kept for the next deletion.
        """
        reserve = self.beside("locks") / "reserve"
        with suppress(OSError):
            os.truncate(reserve, reserve.stat().st_size // 2 if keeps_half else 0)

    def shrink(self) -> None:
        """Give free pages back to the disk."""

        def vacuum_and_checkpoint() -> None:
            # With `execute`, this would free only one page.
            self._connected().executescript("PRAGMA incremental_vacuum")
            with suppress(StoreError):  # On a full disk, it works once enough has been deleted.
                self._execute("PRAGMA busy_timeout = 0")  # It must not wait for readers.
                self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")

        with self.errors():
            self._write(vacuum_and_checkpoint)

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turn the errors of SQLite and of the disk in a `with` block into `StoreError`."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._explain(error) from error

    def _connected(self) -> sqlite3.Connection:
        """Return the connection, which is opened at first use and again after a fork."""
        if self._connection is None:
            self.path.stat()  # A file that has been deleted must not be taken for a read-only one.
            connection = self._connect()
            self._close = weakref.finalize(self, _close, connection, self._write_lock)
            connection.text_factory = _decode_damaged
            for setting in self._settings:
                connection.execute(setting).fetchall()
            self._connection = connection
        return self._connection

    def _pause_for_fork(self) -> None:
        """Wait for other threads to finish with the connection, keep them out, and close it."""
        self._writer_lock.acquire()
        self._lock.acquire()
        _paused.append(self)
        if self._connection is not None and not self._is_writing:
            self._connection = None
            self._close()

    def _resume_after_fork(self) -> None:
        self._lock.release()
        self._writer_lock.release()

    def _connect(self) -> sqlite3.Connection:
        """Open the file for writing if that is possible, and otherwise for reading."""
        is_writable = all(
            os.access(path, os.W_OK, effective_ids=True) for path in (self.path, self.path.parent)
        )
        if is_writable and not self._read_only_reason:
            try:
                return self._open("mode=rw")
            except sqlite3.Error as error:
                if not error.sqlite_errorname.startswith(("SQLITE_IOERR", "SQLITE_FULL")):
                    raise
            # The disk has no room for the index that connections share. One alone needs none.
            return self._open("mode=rw", "PRAGMA locking_mode = EXCLUSIVE")
        self._read_only_reason = (
            self._read_only_reason or f"{self.path} is read-only. Copy it, or allow writing."
        )
        if not Path(f"{self.path}-wal").exists():  # Nobody is writing.
            return self._open("immutable=1")
        try:
            return self._open("mode=ro")
        except sqlite3.OperationalError:  # It is a copy that has the log, but not its index.
            return self._open("mode=ro&vfs=unix-none", "PRAGMA locking_mode = EXCLUSIVE")

    def _open(self, options: str, *settings: str) -> sqlite3.Connection:
        db = sqlite3.connect(
            f"{self.path.as_uri()}?{options}",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            uri=True,
        )
        try:
            for statement in (*settings, "PRAGMA schema_version"):
                db.execute(statement).fetchall()
        except BaseException:
            db.close()
            raise
        return db

    def _explain(self, error: Exception) -> StoreError:
        match getattr(error, "sqlite_errorname", ""):
            case "SQLITE_NOTADB":
                message = "is not a store of durable runs. Choose another path."
            case name if name.startswith("SQLITE_READONLY") and self._read_only_reason:
                return StoreError(self._read_only_reason)
            case name if name == "SQLITE_FULL" or name.startswith("SQLITE_IOERR"):
                message = f"cannot be written ({error}). If the disk is full, free some space."
            case _ if isinstance(error, OSError):
                return StoreError(describe_fault(str(self.path), error))
            case _:
                message = f"cannot be used as a store: {error}."
        return StoreError(f"{self.path} {message}")


def _close(connection: sqlite3.Connection, write_lock: WriteLock) -> None:
    # SQLite checkpoints as it closes only if no other connection is open, so this needs no lock.
    write_lock.close()
    connection.close()


def _decode_damaged(data: bytes) -> str:
    return data.decode(errors="replace")


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_databases_lock = threading.RLock()
_paused: list[Database] = []


def _before_fork() -> None:
    _databases_lock.acquire()
    for database in list(_databases):
        database._pause_for_fork()  # noqa: SLF001


def _after_fork() -> None:
    while _paused:
        _paused.pop()._resume_after_fork()  # noqa: SLF001
    _databases_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )


def _drive_of(path: Path) -> tuple[str, set[str]]:
    """Return the kind of file system that holds `path`, and its options. Only Linux tells them."""
    innermost_folder = ""
    drive: tuple[str, set[str]] = ("", set())
    with suppress(OSError):
        for line in os.fsdecode(MOUNTS.read_bytes()).splitlines():
            _, escaped, kind, options, *_ = line.split(" ")
            folder = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
            is_inside = f"{path}/".startswith(folder.rstrip("/") + "/")
            if is_inside and len(folder) >= len(innermost_folder):
                innermost_folder = folder
                drive = (kind.removeprefix("fuse."), set(options.split(",")))
    return drive
