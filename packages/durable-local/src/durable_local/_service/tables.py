"""The store's tables, with what every user of them needs: rows, syncing and deleting.

store.py has a picture of the files, and schema.py defines the columns.
"""

import json
import os
import shutil
from collections.abc import Collection
from typing import NamedTuple

from durable_local._errors import StoreError
from durable_local._service import format1, schema
from durable_local._service.database import Database

UNFINISHED_STATES = ("ATTACHED", "READY", "WAITING")

_ROWS_PER_DELETE = 1024
_ROWS_PER_DELETE_ON_FULL_DISK = 32


class StoredRun(NamedTuple):
    """A row of the table `runs`. It repeats what the log implies, so a search reads no log."""

    id: int
    name: str
    started: int
    """When it was started, in epoch milliseconds."""
    state: str
    """Its `LocalService.state`: one of `UNFINISHED_STATES`, or the status with which it ended."""
    source: str | None
    """JSON that tells the command line where the handler is."""
    # A store of format 1 or 2 has none of the following columns until it is written.
    function: str | None = None
    """The function for which a client started the run. Servers leave the other runs alone."""
    due: int | None = None
    """When a server should next take the run up, in epoch milliseconds of the real clock."""
    blocked: str | None = None
    """Why a server's code could not go on with the run."""
    begins: int = 0
    """The position in the log at which the link of the run's last execution begins."""
    parent: int | None = None
    """The id of the run that spawned it."""
    chain: int | None = None
    """The id of a chain, if this row only holds what an earlier link of that has left running."""


class Link(NamedTuple):
    """Where the entries of one execution of a chain lie in the log. See chains.py."""

    run: StoredRun
    number: int
    begins: int
    """No entry of the link has a lower position in the log."""
    ends: int | None
    """The position of its last entry, or None if it has no successor."""


class RunTables(Database):
    """A database that has the store's tables, which it creates in a blank file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._synced_position = 0
        """The entries up to this position are known to be on the disk."""
        is_new = schema.is_blank(self)
        if is_new:
            self.query("PRAGMA auto_vacuum = INCREMENTAL")  # This lets a removal free the space.
            self.atomically(lambda: schema.create_tables(self))
        self.tune(is_lazy=not is_new)

    def sync_through(self, position: int) -> None:
        """Return once the entries up to this position are on the disk. They must be committed."""
        if position > self._synced_position:
            # Positions grow in the order of the commits, so one sync serves for many runs.
            last_position = self._last_position()
            self.sync()
            self._synced_position = last_position

    def sync_run(self, run: StoredRun) -> None:
        """Return once all that a run's row says is on the disk."""
        ((position,),) = self.query("SELECT max(position) FROM log WHERE run = ?", run.id)
        self.sync_through(position or 0)

    def _last_position(self) -> int:
        return self.query("SELECT max(position) FROM log")[0][0] or 0

    def find(self, name: str) -> StoredRun | None:
        """Return the row of the run with this name, or None if there is none."""
        if not name.isprintable():  # No run has such a name, and SQLite refuses a surrogate.
            return None
        runs = self._select("WHERE name = ?", name)
        return runs[0] if runs else None

    def _select(self, clauses: str, *values: object) -> list[StoredRun]:
        return [StoredRun(*row) for row in self.query(f"SELECT * FROM runs {clauses}", *values)]

    def lock_path_of(self, run: StoredRun) -> str:
        """Return the path of the file that a runner locks while it drives this run."""
        return f"{self.path}.locks/{run.id}"

    def delete_rows(self, runs: Collection[StoredRun]) -> None:
        """Remove all of these runs, or none. The caller holds their claims, and then sweeps."""
        self.release_reserve()
        ids = json.dumps([run.id for run in runs])
        self.query("DELETE FROM runs WHERE id IN (SELECT value FROM json_each(?))", ids)
        for run in runs:
            os.unlink(self.lock_path_of(run))

    def sweep(self) -> None:
        """Delete the entries and the blobs of removed runs, and give the space back to the disk."""
        run_ids = schema.removed_runs(self)
        without_blobs = []
        for run_id in run_ids:
            blobs = self.beside("blobs") / str(run_id)
            shutil.rmtree(blobs, ignore_errors=True)
            if not os.path.exists(blobs):
                without_blobs.append(run_id)
        try:
            self._delete_entries(run_ids, _ROWS_PER_DELETE)
        except StoreError:  # A deletion needs room too, and a smaller one needs less.
            self._delete_entries(run_ids, _ROWS_PER_DELETE_ON_FULL_DISK)
        if without_blobs and schema.is_current(self):
            sql = "DELETE FROM removed WHERE id IN (SELECT value FROM json_each(?))"
            self.query(sql, json.dumps(without_blobs))
        format1.make_shrinkable(self)
        if not self.query("SELECT 1 FROM runs LIMIT 1"):
            self.release_reserve(keeps_half=False)

    def _delete_entries(self, run_ids: list[int], rows_at_once: int) -> None:
        sql = (
            "DELETE FROM log WHERE position IN (SELECT position FROM log "
            "WHERE run IN (SELECT value FROM json_each(?)) LIMIT ?) RETURNING 1"
        )
        while run_ids and self.query(sql, json.dumps(run_ids), rows_at_once):
            self.shrink()
