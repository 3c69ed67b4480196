"""The SQLite store: each run's log, which any number of processes may read and add to."""

import fcntl
import json
import os
import shutil
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from durable_core import DirectoryBlobs
from durable_local._errors import RunnerError, StoreError
from durable_local._service.execution import Entry

FORMAT = 2
_APPLICATION_ID = 0x44555241  # "DURA"
_SCHEMA = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,
        started INTEGER NOT NULL, state TEXT NOT NULL, source TEXT)""",
    """CREATE TABLE log (
        position INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, entries TEXT NOT NULL)""",
    "CREATE INDEX log_by_run ON log (run, position)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_BUSY_SECONDS = 30
_CLAIM_TRIES = 10


class StoredRun(NamedTuple):
    id: int
    name: str
    started: int
    state: str
    source: str | None
    """JSON that tells the command line where the handler is."""


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).resolve()
        self._lock = threading.RLock()
        with self._errors():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
        self._db.text_factory = lambda data: data.decode(errors="replace")  # a row may be damaged
        weakref.finalize(self, self._db.close)
        if self._is_blank():
            self.atomically(self._create_tables)
        # Only now, since this changes the file. Readers then never block the runner.
        self._use_write_ahead_log()
        self.query("PRAGMA synchronous = FULL")

    def query(self, sql: str, *values: object) -> list[Any]:
        with self._lock, self._errors():
            return self._db.execute(sql, values).fetchall()

    def atomically(self, action: Callable[[], object]) -> None:
        with self._lock:
            try:
                self.query("BEGIN IMMEDIATE")
                action()
                self.query("COMMIT")
            finally:
                if self._db.in_transaction:
                    self.query("ROLLBACK")

    def runs(self) -> list[StoredRun]:
        return [StoredRun(*row) for row in self.query("SELECT * FROM runs ORDER BY id")]

    def find(self, name: str) -> StoredRun | None:
        rows = self.query("SELECT * FROM runs WHERE name = ?", name) if name.isprintable() else []
        return StoredRun(*rows[0]) if rows else None

    def find_or_add(self, name: str, first: Entry) -> "RunLog":
        def add() -> None:
            if self.find(name) is None:
                values = name, first["EventTimestamp"]
                self.query("INSERT INTO runs (name, started, state) VALUES (?, ?, '')", *values)
                self.log_of(name).append([first], "READY")

        self.atomically(add)
        return self.log_of(name)

    def log_of(self, name: str) -> "RunLog":
        if (run := self.find(name)) is None:
            raise StoreError(f"The run {name!r} has been removed from the store.")
        return RunLog(self, run)

    def _create_tables(self) -> None:
        if self._is_blank():  # asked again, now that no other process can write
            for statement in _SCHEMA:
                self.query(statement)

    def _is_blank(self) -> bool:
        ((application, version, tables),) = self.query(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        )
        # SQLite takes a file of one byte for an empty database.
        if not (application or version or tables) and self.path.stat().st_size != 1:
            return True
        if application != _APPLICATION_ID:
            raise StoreError(f"{self.path} is not a store of durable runs. Choose another path.")
        if version > FORMAT:
            raise StoreError(
                f"{self.path} has the newer format {version}, and this version reads up to "
                f"{FORMAT}. Upgrade durable-local."
            )
        return False

    def _use_write_ahead_log(self) -> None:
        give_up = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self.query("PRAGMA journal_mode = WAL")
                return
            except StoreError as error:  # SQLite does not wait for this lock by itself
                is_busy = getattr(error.__cause__, "sqlite_errorname", "") == "SQLITE_BUSY"
                if not is_busy or time.monotonic() > give_up:
                    raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            match getattr(error, "sqlite_errorname", ""):
                case "SQLITE_NOTADB":
                    message = "is not a store of durable runs. Choose another path."
                case name if name == "SQLITE_FULL" or name.startswith("SQLITE_IOERR"):
                    message = f"cannot be written ({error}). If the disk is full, free some space."
                case _:
                    message = f"cannot be used as a store: {error}."
            raise StoreError(f"{self.path} {message}") from error


class RunLog:
    """One run's part of the store."""

    def __init__(self, store: Store, run: StoredRun) -> None:
        self._store = store
        self._run = run
        self._position = 0
        self._lock_path = Path(f"{store.path}.locks", str(run.id))
        self._blobs_path = Path(f"{store.path}.blobs", str(run.id))
        self.blobs = DirectoryBlobs(self._blobs_path)

    def news(self) -> list[Entry]:
        sql = (
            "SELECT position, CAST(entries AS BLOB) FROM log "
            "WHERE run = ? AND position > ? ORDER BY position"
        )
        entries = []
        for position, data in self._store.query(sql, self._run.id, self._position):
            entries += json.loads(data)
            self._position = position
        return entries

    def rewind(self) -> None:
        self._position = 0

    def atomically(self, action: Callable[[], None]) -> None:
        self._store.atomically(action)

    def damaged(self, error: Exception) -> StoreError:
        return StoreError(
            f"The run {self._run.name!r} is damaged in {self._store.path} "
            f"({type(error).__name__}). The other runs are not affected. durable rm removes it."
        )

    def append(self, entries: list[Entry], state: str) -> None:
        query, id = self._store.query, self._run.id
        query("UPDATE runs SET state = ? WHERE id = ? AND state != ?", state, id, state)
        if not query("SELECT 1 FROM runs WHERE id = ?", id):
            raise StoreError(f"The run {self._run.name!r} has been removed from the store.")
        if query("PRAGMA user_version") != [(FORMAT,)]:  # an older store is marked as it is written
            query(f"PRAGMA user_version = {FORMAT}")
        text = json.dumps(entries, separators=(",", ":"))
        query("INSERT INTO log (run, entries) VALUES (?, ?)", id, text)
        ((self._position,),) = query("SELECT last_insert_rowid()")

    def set_source(self, source: str) -> None:
        self._store.query("UPDATE runs SET source = ? WHERE id = ?", source, self._run.id)

    def remove(self) -> None:
        def delete() -> None:
            self._store.query("DELETE FROM log WHERE run = ?", self._run.id)
            self._store.query("DELETE FROM runs WHERE id = ?", self._run.id)

        with self.claimed():
            self.atomically(delete)
            shutil.rmtree(self._blobs_path, ignore_errors=True)
            self._lock_path.unlink()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """A file lock, because the system lets go of it however its holder dies."""
        try:
            self._lock_path.parent.mkdir(exist_ok=True)
            file = self._lock_path.open("a")
        except OSError as error:
            raise StoreError(f"{self._lock_path} cannot be made: {error.strerror}.") from error
        with file:
            # A reader's look at the lock must not turn a runner away, so ask more than once.
            for _ in range(_CLAIM_TRIES):
                if _try_lock(file.fileno(), fcntl.LOCK_EX):
                    break
                time.sleep(0.005)
            else:
                raise RunnerError(f"The run {self._run.name!r} is in use: it is already running.")
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold a copy of the file

    def is_claimed(self) -> bool:
        try:
            with self._lock_path.open() as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
