"""The cached results: a SQLite file and blobs, in a folder beside the store.

The results of a group of items lie in one row. An index leads from each result's slot to its row:

    slots: (the slot's first 8 bytes, the version's checksum) --> a row of `groups`

The index only suggests rows, which hold the slots and the version in full. To index a result costs
about as much as all the rest of a small item, and a search for most of a function's results is
quicker without the index. So large rows are left out of it, and every search of that function reads
them, until one comes that wants only a small share. A row counts how many of its results are
`live`, and is removed once newer rows have replaced them all in the index.
"""

import copy
import json
import marshal
import os
import struct
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from durable_core.extend.hosts import DEFAULT_STORAGE, make_folder
from durable_local._cache.dependencies import States
from durable_local._errors import RunnerError, StoreError
from durable_local._service.blobs import CacheBlobs
from durable_local._service.database import Database
from durable_local._service.store import Store

SLOT_BYTES = 16

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS groups (
        id INTEGER PRIMARY KEY AUTOINCREMENT, function TEXT NOT NULL, version TEXT NOT NULL,
        stored REAL NOT NULL, used REAL NOT NULL, seconds REAL NOT NULL, size INTEGER NOT NULL,
        live INTEGER NOT NULL, is_indexed INTEGER NOT NULL, call TEXT, checksum INTEGER NOT NULL,
        entries BLOB NOT NULL, report BLOB NOT NULL)""",
    "CREATE INDEX IF NOT EXISTS unfinished_groups ON groups (call) WHERE call IS NOT NULL",
    "CREATE INDEX IF NOT EXISTS groups_by_function ON groups (function, is_indexed)",
    """CREATE TABLE IF NOT EXISTS slots (
        slot INTEGER NOT NULL, version INTEGER NOT NULL, row INTEGER NOT NULL,
        PRIMARY KEY (slot, version)) WITHOUT ROWID""",
    """CREATE TRIGGER IF NOT EXISTS replacement AFTER UPDATE ON slots BEGIN
        UPDATE groups SET live = live - 1 WHERE id = old.row;
        DELETE FROM groups WHERE id = old.row AND live = 0;
    END""",
    "CREATE TABLE IF NOT EXISTS calls (id TEXT PRIMARY KEY, process TEXT NOT NULL, status TEXT)",
    "CREATE TABLE IF NOT EXISTS facts (id TEXT PRIMARY KEY, fact BLOB NOT NULL)",
)
_DAMAGED = ("SQLITE_NOTADB", "SQLITE_CORRUPT")
_MAX_SLOTS_INDEXED_AT_ONCE = 200
_MAX_SLOTS_READ_PER_WANTED = 4
_PAGE_CACHE_KIB = 32 * 1024
_LAST_USE_PRECISION_SECONDS = 60
_MAX_KEPT_TABLES = 4


class Entry(NamedTuple):
    """What some consecutive results of a row depend on."""

    start: int
    stop: int
    states: States
    """The item's own inputs and outputs."""
    chain: str
    """The id of the newest link in the chain of what its worker may have kept."""
    declared: States
    """What the user listed in `inputs`."""
    computed_at: float
    is_sample: bool
    seconds: float
    """How long each of the items took, on average."""


class Row(NamedTuple):
    """The stored results of one group of items."""

    version: str
    slots: list[bytes]
    """One for each item of the group. An item that no entry covers is not stored here."""
    entries: list[Entry]
    report: str
    """The worker's report, as the default serde has stored it."""
    call_id: str | None = None
    """If a result used the network: the call that it belongs to, until that call finishes."""
    id: int = 0
    used_at: float = 0.0

    def stored_slots(self) -> list[bytes]:
        slots = []
        for entry in self.entries:
            slots += self.slots[entry.start : entry.stop]
        return slots


class CallStatus(StrEnum):
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    """It was killed, or stopped by Ctrl-C."""
    RAISED = "raised"
    FINISHED = "finished"


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise RunnerError(
            f"The working directory of process {os.getpid()} has been deleted, so the cache cannot "
            "tell which file a name means. Start it in a folder that exists, or call os.chdir."
        ) from None


class Table:
    """Reads and writes one store's cache. Whatever is damaged counts as missing."""

    _last_added_at = time.time()
    """When this process last stored a result, or else when it began to use the cache."""

    def __init__(self, store: str | os.PathLike[str]) -> None:
        working_directory()  # This refuses one that is gone.
        runs = Store(store)
        self.store = str(runs.path)
        self.folder = runs.beside("cache")
        with runs.errors():
            make_folder(self.folder, 0o700)
            self._refuse_shared_folder()
        self.storage = DEFAULT_STORAGE._replace(blobs=CacheBlobs(self.folder / "blobs"))
        self._path = self.folder / "results.db"
        self._forget_call()
        try:
            self._open()
        except (StoreError, UnicodeDecodeError) as error:
            self._start_anew(error)

    def for_another_call(self) -> "Table":
        """Return a table that shares this one's connection, but nothing that a call has learned."""
        with self._db.errors():
            self._refuse_shared_folder()
        table = copy.copy(self)
        table._forget_call()  # noqa: SLF001
        return table

    def is_still_there(self) -> bool:
        """Return whether the file that is open has been neither removed nor replaced."""
        try:
            return os.stat(self._path).st_ino == self._inode
        except OSError:
            return False

    def find(self, function: str, slots: Collection[bytes], version: str | None) -> Iterator[Row]:
        """Yield the rows that may hold some slots, the newest first. None means any version.

        The caller may remove the slots that it has found as it goes, which saves work.
        """
        # These are listed first, since another program may index them at any time.
        unindexed = self._unindexed_ids(function, version, len(slots))
        if unindexed:
            sql = "SELECT ifnull(max(id), 0) FROM groups WHERE function = ? AND is_indexed = 1"
            [(newest_indexed,)] = self._query(sql, ascii(function))
            newer = {row_id for row_id in unindexed if row_id > newest_indexed}
            yield from self._read_rows(newer, slots, version)
            unindexed -= newer
        yield from self._read_rows(unindexed | self._indexed_ids(slots, version), slots, version)

    def add(self, function: str, row: Row, size: int) -> None:
        """Store a row, whose results take `size` bytes. Call this inside `atomically`."""
        entries = marshal.dumps((b"".join(row.slots), [tuple(entry) for entry in row.entries]))
        report = row.report.encode()
        count = sum(entry.stop - entry.start for entry in row.entries)
        seconds = sum(entry.seconds * (entry.stop - entry.start) for entry in row.entries)
        is_indexed = count <= _MAX_SLOTS_INDEXED_AT_ONCE and not self._own_unindexed_ids
        now = Table._last_added_at = time.time()
        [(row_id,)] = self._query(
            "INSERT INTO groups VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id",
            *(ascii(function), row.version, now, now, seconds, size, count, is_indexed),
            *(row.call_id, _checksum(row.version, entries + report), entries, report),
        )
        if is_indexed:
            self._index(row_id, row)
        else:
            self._own_unindexed_ids.add(row_id)

    def atomically(self, action: Callable[[], object]) -> None:
        """Make all that `action` stores one transaction. It runs again if the file was damaged."""
        try:
            self._is_in_transaction = True
            self._db.atomically(action)
        except (StoreError, UnicodeDecodeError) as error:
            self._start_anew(error)
            self._db.atomically(action)
        finally:
            self._is_in_transaction = False

    def note_use(self, row: Row) -> None:
        """Hear that one of a row's results has been reused. `save_uses` stores when."""
        # A loop of hits would otherwise write for each. The order against new results is exact.
        recent = max(Table._last_added_at, time.time() - _LAST_USE_PRECISION_SECONDS)
        if row.used_at < recent:
            self._used_ids.add(row.id)

    def save_uses(self) -> None:
        if not self._used_ids:
            return
        with suppress(StoreError):  # A cache on a full or a read-only disk can still be read.
            sql = "UPDATE groups SET used = ? WHERE id IN (SELECT value FROM json_each(?))"
            self._query(sql, time.time(), json.dumps(list(self._used_ids)))
        self._used_ids.clear()

    def fact(self, fact_id: str) -> Any:
        """Return what `put_fact` has stored, or None."""
        for (data,) in self._query("SELECT CAST(fact AS BLOB) FROM facts WHERE id = ?", fact_id):
            checksum, _, body = data.partition(b" ")
            if checksum == b"%d" % _checksum(fact_id, body):
                return json.loads(body)
        return None

    def last_version(self, function: str) -> str | None:
        """Return the version that a function's results were last stored under, if any were."""
        version: str | None = self.fact(f"last version of {function}")
        return version

    def put_fact(self, fact_id: str, fact: object) -> None:
        """Store plain JSON under an id, in place of what was there."""
        body = json.dumps(fact).encode()
        data = b"%d %b" % (_checksum(fact_id, body), body)
        self._query("INSERT OR REPLACE INTO facts VALUES (?, ?)", fact_id, data)

    def begin_call(self, call_id: str) -> None:
        """Record a call that has results from the network, so that another may finish it."""
        process = f"{os.uname().nodename} {os.getpid()}"
        self._query("INSERT INTO calls VALUES (?, ?, ?)", call_id, process, CallStatus.RUNNING)

    def adopt(self, row: Row, call_id: str) -> None:
        """Make an unfinished call's results belong to the call that is finishing it."""
        self._query("UPDATE groups SET call = ? WHERE id = ?", call_id, row.id)

    def end_call(self, call_id: str, status: CallStatus) -> None:
        if status is CallStatus.FINISHED:
            self._query("DELETE FROM calls WHERE id = ?", call_id)
            self._query("UPDATE groups SET call = NULL WHERE call = ?", call_id)
        else:
            self._query("UPDATE calls SET status = ? WHERE id = ?", status, call_id)

    def status_of_call(self, call_id: str) -> CallStatus:
        if call_id not in self._call_statuses:
            status = CallStatus.FINISHED
            for process, stored in self._query(
                "SELECT process, status FROM calls WHERE id = ?", call_id
            ):
                with suppress(ValueError):
                    status = CallStatus(stored)
                    if status is CallStatus.RUNNING and _has_ended(process):
                        status = CallStatus.INTERRUPTED
            self._call_statuses[call_id] = status
        return self._call_statuses[call_id]

    def _refuse_shared_folder(self) -> None:
        status = self.folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise StoreError(
                f"Others can write to {self.folder}, and its pickles would run their code. "
                "Choose another store, or make that folder yours alone."
            )

    def _forget_call(self) -> None:
        self._call_statuses: dict[str, CallStatus] = {}
        self._own_unindexed_ids: set[int] = set()
        self._used_ids: set[int] = set()
        self._is_in_transaction = False

    def _unindexed_ids(self, function: str, version: str | None, wanted: int) -> set[int]:
        """Return the rows that a search must read, unless it is better to index them now."""
        sql = (
            "SELECT id, CAST(live AS INTEGER) FROM groups "
            "WHERE function = ? AND is_indexed = 0 AND version = ifnull(?, version)"
        )
        sizes = dict(self._query(sql, ascii(function), version))
        ids = sizes.keys() - self._own_unindexed_ids  # A call never looks for its own results.
        if sum(sizes[row_id] for row_id in ids) > _MAX_SLOTS_READ_PER_WANTED * wanted:
            with suppress(StoreError):  # On a full or a read-only disk they stay as they are.
                self.atomically(partial(self._index_rows, ids))
                return set()
        return ids

    def _indexed_ids(self, slots: Collection[bytes], version: str | None) -> set[int]:
        rows = self._query(
            "SELECT DISTINCT row FROM json_each(?) CROSS JOIN slots "
            "ON slot = value AND version = ifnull(?, version)",
            _index_keys(slots),
            None if version is None else _checksum(version, b""),
        )
        return {row_id for (row_id,) in rows if type(row_id) is int}

    def _read_rows(
        self, ids: set[int], slots: Collection[bytes], version: str | None
    ) -> Iterator[Row]:
        for row_id in sorted(ids, reverse=True):
            if not slots:
                return
            row = self._read_row(row_id)
            if row is not None and version in (None, row.version):
                yield row

    def _read_row(self, row_id: int) -> Row | None:
        for version, entries, report, checksum, call_id, used_at in self._query(
            "SELECT version, CAST(entries AS BLOB), CAST(report AS BLOB), checksum, call, "
            "CAST(used AS REAL) FROM groups WHERE id = ?",
            row_id,
        ):
            if _checksum(str(version), entries + report) == checksum:
                joined, fields = marshal.loads(entries)
                slots = [slot for (slot,) in struct.iter_unpack(f"{SLOT_BYTES}s", joined)]
                entries = list(map(Entry._make, fields))
                return Row(version, slots, entries, report.decode(), call_id, row_id, used_at)
        return None

    def _index(self, row_id: int, row: Row) -> None:
        self._query(
            "INSERT INTO slots SELECT value, ?, ? FROM json_each(?) WHERE true "
            "ON CONFLICT DO UPDATE SET row = excluded.row WHERE excluded.row > row",
            *(_checksum(row.version, b""), row_id, _index_keys(row.stored_slots())),
        )

    def _index_rows(self, ids: set[int]) -> None:
        for row_id in sorted(ids):
            self._query("UPDATE groups SET is_indexed = 1 WHERE id = ?", row_id)
            row = self._read_row(row_id)
            if row is not None:
                self._index(row_id, row)

    def _open(self) -> None:
        self._db = Database(self._path)
        with self._db.errors():
            self._inode = os.stat(self._path).st_ino
        self._db.query("PRAGMA auto_vacuum = INCREMENTAL")
        self._db.tune()
        # A power cut may then cost the last results, which are only computed again.
        self._db.configure("synchronous = NORMAL")
        self._db.configure(f"cache_size = -{_PAGE_CACHE_KIB}")
        for statement in _SCHEMA:
            self._db.query(statement)

    def _query(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._db.query(sql, *values)
        except (StoreError, UnicodeDecodeError) as error:
            if self._is_in_transaction:
                raise
            self._start_anew(error)
            return self._db.query(sql, *values)

    def _start_anew(self, error: Exception) -> None:
        """Replace the file if `error` shows that it is damaged. Otherwise raise `error`."""
        # SQLite quotes a damaged schema in its message, which Python may then fail to decode.
        is_damaged = isinstance(error, UnicodeDecodeError)
        error_name = getattr(error.__cause__, "sqlite_errorname", "")
        # Our statements are valid, so a plain error means that a table or a column is misspelt.
        is_damaged |= error_name.startswith(_DAMAGED) or error_name == "SQLITE_ERROR"
        # A connection is opened again after a fork, and the file may have been deleted by then.
        is_deleted = isinstance(error.__cause__, FileNotFoundError)
        if not (is_damaged or is_deleted):
            raise error
        for file in self.folder.glob("results.db*"):
            file.unlink(missing_ok=True)
        self._own_unindexed_ids.clear()
        self._open()


_kept_tables: dict[tuple[int, str, str], Table] = {}


def kept_table(folder: str, store: str | os.PathLike[str]) -> Table:
    """Return a table that stays open for the many small calls of `@cached` functions.

    `folder` is the working directory. A file that has been removed or replaced is opened again.
    """
    key = (os.getpid(), folder, os.fspath(store))
    table = _kept_tables.get(key)
    if table is None or not table.is_still_there():
        if len(_kept_tables) >= _MAX_KEPT_TABLES:
            _kept_tables.clear()
        table = _kept_tables[key] = Table(store)
    return table


def _index_keys(slots: Iterable[bytes]) -> str:
    """Return the first 8 bytes of each slot as an integer, in a JSON array."""
    integers = memoryview(b"".join(slots)).cast("q")
    return json.dumps(integers[:: SLOT_BYTES // 8].tolist())


def _checksum(key: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key.encode(errors="surrogatepass")))


def _has_ended(process: str) -> bool:
    """In doubt it is still running, and so its results are not reused."""
    machine, _, pid = process.rpartition(" ")
    if machine != os.uname().nodename:
        return False
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return False
