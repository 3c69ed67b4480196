"""The SQLite store: each run's log, which any number of processes may read and add to.

Clients and servers sync after they commit, so others can read an entry that a power failure would
still take back, perhaps from a writer that was killed in between. Hence whoever reads a served run
makes sure that what it has read is on the disk, before it acts on that or reports it.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from durable_local._errors import RunInUse, RunnerError, StoreError
from durable_local._service import format1, schema
from durable_local._service.blobs import RunBlobs
from durable_local._service.chains import LinkChange
from durable_local._service.database import USE_LOCAL_DISK, Database
from durable_local._service.execution import Entry
from durable_local._service.log import MemoryLog, name_of_a_link

UNFINISHED_STATES = ("ATTACHED", "READY", "WAITING")

_BOOKKEEPING = {"RunnerAttached", "RunnerDetached", "InvocationStarted", "Fingerprinted"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_CLAIM_TRIES = 10
_SWEPT_AT_ONCE = 1024
_SWEPT_AT_ONCE_ON_FULL_DISK = 32


class StoredRun(NamedTuple):
    id: int
    name: str
    started: int
    state: str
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
    """One execution of a chain. See chains.py."""

    run: StoredRun
    number: int
    begins: int
    """No entry of the link has a lower position in the log."""
    ends: int | None
    """The position of its last entry, or None if it has no successor."""


def status_in(state: str) -> str:
    """Return the status of a run whose row has this state."""
    return "RUNNING" if state in UNFINISHED_STATES else state


def states_with(status: str | None) -> tuple[str, ...] | None:
    """Return the states that a run with this status may be in. None stands for any."""
    if status is None:
        return None
    return UNFINISHED_STATES if status == "RUNNING" else (str(status),)


class Store(Database):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._synced_position = 0
        """The entries up to this position are known to be on the disk."""
        is_new = schema.is_blank(self)
        if is_new:
            self.query("PRAGMA auto_vacuum = INCREMENTAL")  # so that a removal frees the space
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

    def _select_synced(self, clauses: str, *values: object) -> list[StoredRun]:
        runs = self._select(clauses, *values)
        if any(run.function is not None for run in runs):
            self.sync_through(self._last_position())
        return runs

    def runs(self) -> list[StoredRun]:
        return self._select_synced("ORDER BY id")

    def find(self, name: str) -> StoredRun | None:
        if not name.isprintable():
            return None
        return next(iter(self._select("WHERE name = ?", name)), None)

    def find_link(self, name: str) -> Link | None:
        """Return the execution of a chain that has this name of its own, such as `plan--2`.

        If a user has given a run the same name, the name stands for that run.
        """
        if "--" not in name or not name.isprintable() or not schema.has_relatives(self):
            return None
        sql = (
            "SELECT number, links.begins, ends, runs.* FROM links JOIN runs ON runs.id = run "
            "WHERE links.name = ? AND NOT EXISTS "
            "(SELECT 1 FROM runs AS other WHERE other.name = links.name AND other.chain IS NULL)"
        )
        for number, begins, ends, *row in self.query(sql, name):
            return Link(StoredRun(*row), number, begins, ends)
        return None

    def unfinished_descendants(self, ancestor: StoredRun) -> list[str]:
        """Return the names of the running runs that one has spawned, directly or not."""
        if not schema.has_relatives(self):
            return []
        sql = (
            "SELECT name FROM (WITH RECURSIVE family(id, name, state) AS ("
            "SELECT id, name, state FROM runs WHERE parent = ? UNION ALL "
            "SELECT runs.id, runs.name, runs.state FROM runs JOIN family ON parent = family.id) "
            "SELECT * FROM family) WHERE state IN (?, ?, ?) ORDER BY id"
        )
        return [name for (name,) in self.query(sql, ancestor.id, *UNFINISHED_STATES)]

    def newest_runs(
        self,
        function: str | None = None,
        states: Collection[str] | None = None,
        since: int = 0,
        limit: int | None = None,
        only_blocked: bool = False,
    ) -> list[StoredRun]:
        """Return the runs that started at `since` or later, in epoch milliseconds, newest first.

        None means any function, any state, or no limit. Indexes serve the search for a function.
        """
        conditions = "started >= ?"
        values: list[object] = [since]
        if (function is not None or only_blocked) and not schema.is_current(self):
            return []
        if schema.has_relatives(self):
            conditions += " AND +chain IS NULL"  # The plus keeps SQLite off that column's index.
        if only_blocked:
            conditions += " AND blocked IS NOT NULL"
        if function is not None:
            conditions += " AND function = ?"
            values.append(function)
        order = "ORDER BY started DESC, id DESC LIMIT ?"
        most = -1 if limit is None else min(limit, sys.maxsize)
        if states is None:
            return self._select_synced(f"WHERE {conditions} {order}", *values, most)

        # Each state has its own range of the index. One statement reads them all, because a run
        # may move from one state to another at any time.
        page = f"SELECT id FROM (SELECT id FROM runs WHERE {conditions} AND state = ? {order})"
        pages = " UNION ALL ".join([page] * len(states))
        page_values = [value for state in states for value in (*values, state, most)]
        return self._select_synced(f"WHERE id IN ({pages}) {order}", *page_values, most)

    def due_runs(self, functions: Iterable[str], now: int, limit: int) -> list[StoredRun]:
        """Return the runs of these functions that are due at `now`, the longest overdue first.

        Those that are being driven are among them, and those that are blocked are not.
        """
        if not schema.is_current(self):
            return []
        clauses = "WHERE function = ? AND due <= ? AND blocked IS NULL ORDER BY due, id LIMIT ?"
        runs = []
        for function in functions:
            runs += self._select(clauses, function, now, limit)
        runs.sort(key=lambda run: (run.due, run.id))
        return runs[:limit]

    def next_due(self, functions: Iterable[str], after: int = -1) -> int | None:
        """Return the earliest time later than `after` at which a run of these functions is due."""
        if not schema.is_current(self):
            return None
        sql = (
            "SELECT due FROM runs WHERE function = ? AND due > ? AND blocked IS NULL "
            "ORDER BY due LIMIT 1"
        )
        times = [due for function in functions for (due,) in self.query(sql, function, after)]
        return min(times, default=None)

    def blocked_runs(self, functions: Iterable[str]) -> list[StoredRun]:
        """Return the blocked runs of these functions, which a server with other code may try."""
        if not schema.is_current(self):
            return []
        clauses = "INDEXED BY blocked_runs WHERE function = ? AND blocked IS NOT NULL"
        return [run for function in functions for run in self._select(clauses, function)]

    def set_blocked(self, name: str, reason: str | None) -> None:
        """Keep a run that has work left out of `due_runs`, or with None let it back in.

        The reason is also dropped when the run ends or has no work left, when a runner attaches to
        it, and when a retry is requested.
        """
        if reason is not None:
            reason = reason.encode(errors="backslashreplace").decode()  # SQLite takes no surrogate.

        def update() -> None:
            schema.upgrade(self)
            sql = (
                "UPDATE runs SET blocked = ? "
                "WHERE name = ? AND (state IN (?, ?, ?) OR due IS NOT NULL)"
            )
            self.query(sql, reason, name, *UNFINISHED_STATES)

        self.atomically(update)

    def find_or_add(
        self,
        name: str,
        first: Entry,
        function: str | None = None,
        finish_adding: Callable[["RunLog"], None] | None = None,
    ) -> "RunLog":
        """Return the log of the run with this name. A new one begins with the entry `first`.

        `finish_adding` is given a new run's log, in the transaction that adds it.
        """

        def add() -> None:
            if self.find_link(name) is not None:
                raise name_of_a_link(name)
            if self.find(name) is not None:
                return
            schema.upgrade(self)
            started = first["EventTimestamp"]
            sql = "INSERT INTO runs (name, started, state, function, due) VALUES (?, ?, ?, ?, ?)"
            self.query(sql, name, started, "READY", function, started)
            sql = "INSERT INTO log (run, entries) VALUES (last_insert_rowid(), ?)"
            self.query(sql, _encode([first]))
            if finish_adding is not None:
                finish_adding(self.log_of(name))

        self.atomically(add)
        log = self.log_of(name)
        if log.is_served or self.defers_syncs:
            self.sync_run(log.run)
        return log

    def log_of(self, name: str) -> "RunLog":
        if (run := self.find(name)) is None:
            raise StoreError(f"The run {name!r} has been removed from the store.")
        return RunLog(self, run)

    def _select(self, clauses: str, *values: object) -> list[StoredRun]:
        return [StoredRun(*row) for row in self.query(f"SELECT * FROM runs {clauses}", *values)]

    def remove_claimed(self, logs: Collection["RunLog"]) -> None:
        """Remove all of these runs, or none. The caller holds their claims, and then sweeps."""
        self.release_reserve()
        ids = json.dumps([log.run.id for log in logs])
        self.query("DELETE FROM runs WHERE id IN (SELECT value FROM json_each(?))", ids)
        for log in logs:
            os.unlink(log.lock_path)

    def sweep(self) -> None:
        """Delete what removed runs have left."""
        run_ids = schema.removed_runs(self)
        without_blobs = []
        for run_id in run_ids:
            blobs = self.beside("blobs") / str(run_id)
            shutil.rmtree(blobs, ignore_errors=True)
            if not os.path.exists(blobs):
                without_blobs.append(run_id)
        try:
            self._delete_entries(run_ids, _SWEPT_AT_ONCE)
        except StoreError:  # A deletion needs room too, and a smaller one needs less.
            self._delete_entries(run_ids, _SWEPT_AT_ONCE_ON_FULL_DISK)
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


class RunLog:
    """One run's part of the store."""

    def __init__(self, store: Store, run: StoredRun) -> None:
        self._store = store
        self.run = run
        """Its row, as it was when this object was made."""
        self._position = run.begins - 1
        self._link_number = 0
        self._blobs: RunBlobs | None = None
        self.is_served = run.function is not None
        self._position_to_sync = 0
        self._is_in_transaction = False
        self._has_claim = False
        self._is_row_attached = False
        """Whether the row is known to say ATTACHED, so that a step need not look at it."""

    @property
    def blobs(self) -> RunBlobs:
        if self._blobs is None:
            self._blobs = self.blobs_of_link(self._link_number)
        return self._blobs

    def blobs_of_link(self, number: int) -> RunBlobs:
        return RunBlobs(self._folder_of_link(number))

    def enter_link(self, number: int) -> None:
        self._link_number = number
        self._blobs = None

    def _folder_of_link(self, number: int) -> str:
        """Each successor has a folder inside the run's, so that it can be pruned by itself."""
        return f"{self._blobs_path}/{number}" if number else self._blobs_path

    @property
    def _blobs_path(self) -> str:
        return f"{self._store.path}.blobs/{self.run.id}"

    @property
    def lock_path(self) -> str:
        return f"{self._store.path}.locks/{self.run.id}"

    def news(self) -> list[Entry]:
        sql = (
            "SELECT position, CAST(entries AS BLOB) FROM log "
            "WHERE run = ? AND position > ? ORDER BY position"
        )
        entries = []
        for position, data in self._store.query(sql, self.run.id, self._position):
            self._is_row_attached = False
            batch = json.loads(data)
            entries += batch
            self._position = position
            if self.is_served and not all(map(_can_skip_sync, batch)):
                self._position_to_sync = position
        if not self._is_in_transaction:  # Otherwise the other writers would wait for the disk too.
            self._store.sync_through(self._position_to_sync)
        return entries

    def rewind(self) -> None:
        self._position = self.run.begins - 1

    def read_link(self, link: Link) -> MemoryLog:
        """Return a copy of the link of an execution that has handed over."""
        sql = (
            "SELECT CAST(entries AS BLOB) FROM log "
            "WHERE run = ? AND position BETWEEN ? AND ? ORDER BY position"
        )
        entries = []
        for (data,) in self._store.query(sql, self.run.id, link.begins, link.ends):
            try:
                entries += json.loads(data)
            except ValueError as error:
                raise self.damaged(error) from error
        return MemoryLog(entries, self.blobs_of_link(link.number))

    def atomically(self, action: Callable[[], None]) -> None:
        position_before = self._position_to_sync
        try:
            self._is_in_transaction = True
            self._store.atomically(action)
        except BaseException:
            self._position_to_sync = position_before  # Another entry will get its position.
            raise
        finally:
            self._is_in_transaction = False
        self._store.sync_through(self._position_to_sync)

    def damaged(self, error: Exception) -> StoreError:
        return StoreError(
            f"The run {self.run.name!r} is damaged in {self._store.path} "
            f"({type(error).__name__}). The other runs are not affected. durable rm removes it."
        )

    def append(self, entries: list[Entry], state: str, due: int | None = None) -> None:
        schema.upgrade(self._store)
        if not (self._is_row_attached and state == "ATTACHED"):
            self._update_row(entries, state, due)
        self._is_row_attached = self._has_claim and state == "ATTACHED"
        sql = "INSERT INTO log (run, entries) VALUES (?, ?)"
        self._store.query(sql, self.run.id, _encode(entries))
        ((self._position,),) = self._store.query("SELECT last_insert_rowid()")
        if self._store.defers_syncs and not all(map(_can_skip_sync, entries)):
            self._position_to_sync = self._position

    def begin_link(
        self, change: LinkChange, entries: list[Entry], state: str, due: int | None
    ) -> None:
        query = self._store.query
        self.append(change.last_entries, state, due)
        schema.allow_relatives(self._store)
        ends = self._position
        ((begins,),) = query("SELECT begins FROM runs WHERE id = ?", self.run.id)
        ended = Link(self.run, change.next_number - 1, begins, ends)
        sql = "INSERT OR REPLACE INTO links VALUES (?, ?, ?, ?, ?, ?)"
        now = int(1000 * time.time())
        query(sql, self.run.id, ended.number, change.ended_name, begins, ends, now)
        query(sql, self.run.id, change.next_number, change.next_name, ends + 1, None, None)
        query("UPDATE runs SET begins = ? WHERE id = ?", ends + 1, self.run.id)
        self.append(entries, state, due)
        if change.survivors_due is not None:
            self._keep_survivors(ended, change.ended_name, change.survivors_due)

    def _keep_survivors(self, link: Link, name: str, due: int) -> None:
        """Copy a link to a row of its own, where servers go on with the functions it invoked."""
        query = self._store.query
        while self._store.find(name) is not None:
            name += "-"
        sql = (
            "INSERT INTO runs (name, started, state, function, due, chain) "
            "VALUES (?, ?, 'SUCCEEDED', ?, ?, ?)"
        )
        query(sql, name, self.run.started, self.run.function, due, self.run.id)
        copy = self._store.log_of(name)
        sql = (
            "INSERT INTO log (run, entries) SELECT ?, entries FROM log "
            "WHERE run = ? AND position BETWEEN ? AND ? ORDER BY position"
        )
        query(sql, copy.run.id, self.run.id, link.begins, link.ends)
        own_blobs = self.blobs_of_link(link.number)
        copied_blobs = copy.blobs_of_link(link.number)
        for file in _files_in(self._folder_of_link(link.number)):
            copied_blobs.put(file.name, own_blobs.get(file.name) or b"")

    def rows_of_survivors(self) -> list["RunLog"]:
        """Return the logs in which functions went on after a link of this chain had ended."""
        if not self.run.begins:
            return []
        rows = self._store.query("SELECT * FROM runs WHERE chain = ?", self.run.id)
        return [RunLog(self._store, StoredRun(*row)) for row in rows]

    def drop_links(self, ended_before: float) -> int:
        """Delete the executions that handed over before then, in epoch seconds. Return how many."""
        if not self.run.begins:
            return 0
        query = self._store.query
        sql = "SELECT number, ends FROM links WHERE run = ? AND ended <= ? ORDER BY number"
        links = query(sql, self.run.id, 1000 * ended_before)
        if not links:
            return 0
        last_number, last_position = links[-1]

        def delete() -> None:
            query("DELETE FROM log WHERE run = ? AND position <= ?", self.run.id, last_position)
            query("DELETE FROM links WHERE run = ? AND number <= ?", self.run.id, last_number)

        self._store.atomically(delete)
        # This goes by what is on the disk, since an earlier call may have been killed here.
        with self._store.errors():
            for file in _files_in(self._blobs_path):
                file.unlink(missing_ok=True)
            for folder in Path(self._blobs_path).glob("*"):
                if folder.name.isdecimal() and int(folder.name) <= last_number:
                    shutil.rmtree(folder, ignore_errors=True)
        self._store.shrink()
        return len(links)

    def join_family(self, parent: StoredRun, entries: list[Entry]) -> None:
        """Make a new run one that `parent` has spawned, with the entries that it inherits."""
        schema.allow_relatives(self._store)
        # It is due by the real clock, whatever its parent has skipped.
        sql = "UPDATE runs SET parent = ?, due = ? WHERE id = ?"
        self._store.query(sql, parent.id, int(1000 * time.time()), self.run.id)
        if entries:
            sql = "INSERT INTO log (run, entries) VALUES (?, ?)"
            self._store.query(sql, self.run.id, _encode(entries))

    def _update_row(self, entries: list[Entry], state: str, due: int | None) -> None:
        """Make the run's row agree with its log. Most steps change nothing here."""
        rows = self._store.query("SELECT state, due, blocked FROM runs WHERE id = ?", self.run.id)
        if not rows:
            raise StoreError(f"The run {self.run.name!r} has been removed from the store.")
        earlier_state, earlier_due, blocked = rows[0]
        if state in ("ATTACHED", "READY") and due is not None and isinstance(earlier_due, int):
            due = min(due, earlier_due)  # A run that is due already keeps its place in the queue.
        if blocked is not None:
            is_taken_up = any(
                entry["EventType"] in ("RunnerAttached", "RetryRequested") for entry in entries
            )
            has_just_ended = state not in UNFINISHED_STATES and state != earlier_state
            if is_taken_up or has_just_ended or (state not in UNFINISHED_STATES and due is None):
                blocked = None
        if (state, due, blocked) != rows[0]:
            sql = "UPDATE runs SET state = ?, due = ?, blocked = ? WHERE id = ?"
            self._store.query(sql, state, due, blocked, self.run.id)

    def blocked_reason(self) -> str | None:
        run = self._store.find(self.run.name)
        return None if run is None else run.blocked

    def set_source(self, source: str) -> None:
        self._store.query("UPDATE runs SET source = ? WHERE id = ?", source, self.run.id)

    def size(self) -> int:
        sql = "SELECT total(length(CAST(entries AS BLOB))) FROM log WHERE run = ?"
        return int(self._store.query(sql, self.run.id)[0][0]) + size_of(self._blobs_path)

    def remove(self) -> None:
        with self.claimed():
            self._store.remove_claimed([self])
        with suppress(StoreError):  # the run is gone, and the next removal goes on with the rest
            self._store.sweep()

    def ended_before(self, moment: float) -> bool:
        """Return whether the run ended before a time of the real clock, in epoch seconds.

        Call this with the run's claim, since a retry may have taken it up since it was listed.

        Raises:
            RunnerError: It has ended, but must be kept.
        """
        entries, row = self.news(), self._store.find(self.run.name)
        if _awaits_retry(entries):
            raise RunnerError("a retry of it has been requested. durable rm removes it.")
        if self.is_served and row is not None and row.due is not None:
            raise RunnerError("a function that it invoked is still running. durable stop ends it.")
        # The clock of a run that has ended goes on skipping for the runs that it has spawned.
        stamped = [index for index, entry in enumerate(entries) if "EventTimestamp" in entry]
        skipped = sum(entry.get("Milliseconds", 0) for entry in entries[: stamped[-1]])
        last = max(entries[index]["EventTimestamp"] for index in stamped)
        return (
            row is not None
            and row.state == self.run.state
            and last - skipped <= 1000 * moment + 1000
        )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """A file lock, because the system lets go of it however its holder dies."""
        import fcntl

        with self._store.errors():
            self._store.make_folders()
            file = open(self.lock_path, "ab", 0, opener=self._store.open_like_it)  # noqa: SIM115
        with file:
            # A reader's look at the lock must not turn a runner away, so ask more than once.
            for _ in range(_CLAIM_TRIES):
                if _try_lock(file.fileno(), fcntl.LOCK_EX):
                    break
                time.sleep(0.005)
            else:
                raise RunInUse(f"The run {self.run.name!r} is in use: it is already running.")
            try:
                folder = self._folder_of_link(self._link_number)
                if os.path.isdir(folder):
                    for partial in Path(folder).glob("*.part"):  # Its writer was killed.
                        partial.unlink(missing_ok=True)
                self._has_claim = True
                yield
            finally:
                self._has_claim = False
                self._is_row_attached = False
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may hold a copy of the file

    def is_claimed(self) -> bool:
        import fcntl

        try:
            with open(self.lock_path, "rb", buffering=0) as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False


def _encode(entries: list[Entry]) -> str:
    return _ENCODER.encode(entries)


def _files_in(folder: str) -> list[Path]:
    """Return the files that lie directly in a folder, which need not exist."""
    return [path for path in Path(folder).glob("*") if path.is_file()]


def _can_skip_sync(entry: Entry) -> bool:
    """Return whether a run would do just the same if a power failure lost this entry."""
    name = entry.get("EventType")
    if name == "StepStarted":
        # An ordinary step that was cut short runs again anyway. An at-most-once step has a role.
        facts = entry.get("Facts", {})
        return "Path" in facts and "Role" not in facts
    return name in _BOOKKEEPING


def _awaits_retry(entries: list[Entry]) -> bool:
    """Return whether a retry has been requested, and no runner has dealt with that since."""
    for entry in reversed(entries):
        if entry["EventType"] in ("RetryRequested", "RetryRefused", "RunnerAttached"):
            return bool(entry["EventType"] == "RetryRequested")
    return False


def size_of(folder: str | Path) -> int:
    """Of the files that this user may see."""
    size = 0
    for inner, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a runner may rename it meanwhile
                size += os.stat(os.path.join(inner, name)).st_size
    return size


def _try_lock(descriptor: int, kind: int) -> bool:
    import fcntl  # not at the top, where it would stop pytest from starting on Windows

    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StoreError(
            f"The store cannot be locked: {error.strerror}. {USE_LOCAL_DISK}"
        ) from None
    return True
