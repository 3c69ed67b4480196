"""The cached results: a SQLite file and blobs, in a folder beside the store."""

import json
import os
import re
import time
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

from durable_core.extend.hosts import DEFAULT_STORAGE, make_folder
from durable_local._changes.description import digest_of
from durable_local._changes.files import working_directory
from durable_local._errors import StoreError
from durable_local._service.blobs import CacheBlobs
from durable_local._service.database import Database
from durable_local._service.store import Store

_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS results (
        slot TEXT NOT NULL, version TEXT NOT NULL, stored REAL NOT NULL, entry BLOB NOT NULL,
        checksum INTEGER NOT NULL, PRIMARY KEY (slot, version))""",
    "CREATE TABLE IF NOT EXISTS facts (id TEXT PRIMARY KEY, fact BLOB NOT NULL)",
    """CREATE TABLE IF NOT EXISTS outputs (
        function TEXT NOT NULL, path BLOB NOT NULL, PRIMARY KEY (function, path))""",
)
_DAMAGED = ("SQLITE_NOTADB", "SQLITE_CORRUPT")
_KEY = re.compile(rb"[0-9a-f]{64}")
_UNDER_WAY = 600  # seconds for which a blob may be under way


class Entry(NamedTuple):
    text: str
    """What `attempt` returned, as the default serde has stored it."""
    named: dict[str, str]
    """The files that the item names."""
    shared: str
    """The id of a fact: the files that the function names."""
    kept: str
    """The id of a chain of facts: what its worker had read, and may have kept."""


def _checksum(slot: str, version: str, entry: bytes) -> int:
    return zlib.crc32(f"{slot}{version}".encode() + entry)


class Table:
    def __init__(self, store: str | os.PathLike[str]) -> None:
        working_directory()  # refuses one that is gone
        runs = Store(store)
        self.store = str(runs.path)
        self._folder = runs.beside("cache")
        with runs.errors():
            make_folder(self._folder, 0o700)
            status = self._folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise StoreError(
                f"Others can write to {self._folder}, and its pickles would run their code. "
                "Choose another store, or make that folder yours alone."
            )
        self.storage = DEFAULT_STORAGE._replace(blobs=CacheBlobs(self._folder / "blobs"))
        self._added_facts: set[str] = set()
        self._path = self._folder / "results.db"
        try:
            self._open()
        except StoreError as error:
            self._start_anew(error)

    def find(self, slot: str) -> dict[str, Entry]:
        """By version, the newest first. One that is damaged is left out."""
        sql = "SELECT version, CAST(entry AS BLOB), checksum FROM results WHERE slot = ?"
        rows = self._query(f"{sql} ORDER BY stored DESC", slot)
        return {
            version: Entry(*json.loads(entry))
            for version, entry, checksum in rows
            if _checksum(slot, version, entry) == checksum
        }

    def add(self, results: list[tuple[str, str, Entry]]) -> None:
        """Each has a slot and a version. They are stored at once."""
        values: list[object] = []
        for slot, version, entry in results:
            data = json.dumps(entry).encode()
            values += slot, version, time.time(), data, _checksum(slot, version, data)
        if rows := ", ".join(["(?, ?, ?, ?, ?)"] * len(results)):
            self._query(f"INSERT OR REPLACE INTO results VALUES {rows}", *values)

    def fact(self, id: str) -> Any:
        """None if it is missing or damaged."""
        for (data,) in self._query("SELECT CAST(fact AS BLOB) FROM facts WHERE id = ?", id):
            with suppress(ValueError, TypeError):
                checksum, fact = json.loads(data)
                return fact if checksum == digest_of(id, fact) else None
        return None

    def add_fact(self, fact: Any, id: str | None = None) -> str:
        """`fact` is plain JSON."""
        id = id or digest_of(fact)
        if (checksum := digest_of(id, fact)) not in self._added_facts:
            data = json.dumps([checksum, fact]).encode()
            self._query("INSERT OR REPLACE INTO facts VALUES (?, ?)", id, data)
            self._added_facts.add(checksum)
        return id

    def outputs(self, function: str) -> set[str]:
        """The files that its items have ever written, or appended to."""
        sql = "SELECT CAST(path AS BLOB) FROM outputs WHERE function = ?"
        return {os.fsdecode(path) for (path,) in self._query(sql, function)}

    def add_output(self, function: str, path: str) -> None:
        self._query("INSERT OR IGNORE INTO outputs VALUES (?, ?)", function, os.fsencode(path))

    def prune(self, before: float) -> int:
        """Remove the results that were stored before then, and return how many."""
        removed = len(self._query("DELETE FROM results WHERE stored < ? RETURNING 1", before))
        rows = self._query("SELECT slot, CAST(entry AS BLOB) FROM results")
        used = {key.decode() for _, entry in rows for key in _KEY.findall(entry)}
        blobs = self._folder / "blobs"
        for _, entry in rows:  # a large entry lies in a blob itself, and may name others
            for key in re.findall(rb"sha256:([0-9a-f]{64})", entry):
                with suppress(OSError):
                    used |= {
                        each.decode() for each in _KEY.findall((blobs / key.decode()).read_bytes())
                    }
        for blob in blobs.glob("*"):
            with suppress(OSError):
                is_done = blob.suffix != ".part" or blob.stat().st_mtime < time.time() - _UNDER_WAY
                if blob.name not in used and is_done:
                    blob.unlink()
        if not rows:
            self._query("DELETE FROM facts")
            self._query("DELETE FROM outputs")
        self._db.shrink()
        return removed

    def _open(self) -> None:
        self._db = Database(self._path)
        self._db.query("PRAGMA auto_vacuum = INCREMENTAL")
        self._db.tune()
        # A power cut may then cost the last results, which are only computed again.
        self._db.query("PRAGMA synchronous = NORMAL")
        for statement in _SCHEMA:
            self._db.query(statement)

    def _query(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._db.query(sql, *values)
        except StoreError as error:
            self._start_anew(error)
            return self._db.query(sql, *values)

    def _start_anew(self, error: StoreError) -> None:
        if not getattr(error.__cause__, "sqlite_errorname", "").startswith(_DAMAGED):
            raise error
        for file in self._folder.glob("results.db*"):
            file.unlink(missing_ok=True)
        self._added_facts.clear()
        self._open()
