"""One run in the SQLite store: its entries, its lock and its blobs. See store.py."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from durable_local._errors import RunInUse, RunnerError, StoreError
from durable_local._service import schema
from durable_local._service.blobs import RunBlobs
from durable_local._service.chains import LinkChange
from durable_local._service.database import USE_LOCAL_DISK
from durable_local._service.execution import Entry
from durable_local._service.log import MemoryLog
from durable_local._service.tables import UNFINISHED_STATES, Link, RunTables, StoredRun

_BOOKKEEPING = {"RunnerAttached", "RunnerDetached", "InvocationStarted", "Fingerprinted"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_CLAIM_TRIES = 10


class RunLog:
    """The `Log` of one run in a store, with the run's lock and its folders of blobs.

    An instance remembers how far it has read, so each reader needs its own.
    """

    def __init__(self, store: RunTables, run: StoredRun) -> None:
        self._store = store
        self.run = run
        """Its row, as it was when this object was made."""
        self._position = run.begins - 1
        """The position of the last row of the log that this object has read or written."""
        self._link_number = 0
        self._blobs: RunBlobs | None = None
        self.is_served = run.function is not None
        self._position_to_sync = 0
        """The last position that must be on the disk before anybody acts on what was read."""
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
        """Return a link's folder. A successor's is inside the run's, and is pruned by itself."""
        return f"{self._blobs_path}/{number}" if number else self._blobs_path

    @property
    def _blobs_path(self) -> str:
        return f"{self._store.path}.blobs/{self.run.id}"

    @property
    def lock_path(self) -> str:
        return self._store.lock_path_of(self.run)

    def news(self) -> list[Entry]:
        """Return the entries that have not yet been read, or written, through this object."""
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
        """Return a copy of the log of an execution that has continued as new."""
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
        """Call `action` in a transaction, and return once what it read and wrote is on the disk."""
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
        """Add entries as one row of the log, and keep the run's own row in step."""
        schema.upgrade(self._store)
        if not (self._is_row_attached and state == "ATTACHED"):
            self._update_row(entries, state, due)
        self._is_row_attached = self._has_claim and state == "ATTACHED"
        sql = "INSERT INTO log (run, entries) VALUES (?, ?)"
        self._store.query(sql, self.run.id, encode_entries(entries))
        ((self._position,),) = self._store.query("SELECT last_insert_rowid()")
        if self._store.defers_syncs and not all(map(_can_skip_sync, entries)):
            self._position_to_sync = self._position

    def begin_link(
        self, change: LinkChange, entries: list[Entry], state: str, due: int | None
    ) -> None:
        """End one execution's link, begin its successor's, and list both in the table `links`."""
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
        if change.callees_due_at is not None:
            self._keep_running_callees(ended, change.ended_name, change.callees_due_at)

    def _keep_running_callees(self, link: Link, name: str, due: int) -> None:
        """Copy a link to a row of its own, where servers go on with the functions it invoked."""
        query = self._store.query
        while self._store.find(name) is not None:
            name += "-"
        sql = (
            "INSERT INTO runs (name, started, state, function, due, chain) "
            "VALUES (?, ?, 'SUCCEEDED', ?, ?, ?)"
        )
        query(sql, name, self.run.started, self.run.function, due, self.run.id)
        row = self._store.find(name)
        assert row is not None
        copy = RunLog(self._store, row)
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
        """Delete the executions that continued as new before a time, and return how many.

        `ended_before` is in epoch seconds of the real clock.
        """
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
            self._store.query(sql, self.run.id, encode_entries(entries))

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
        """Store the JSON that tells the command line where the run's handler is."""
        self._store.query("UPDATE runs SET source = ? WHERE id = ?", source, self.run.id)

    def size(self) -> int:
        """Return how many bytes the run's entries and blobs take."""
        sql = "SELECT total(length(CAST(entries AS BLOB))) FROM log WHERE run = ?"
        return int(self._store.query(sql, self.run.id)[0][0]) + size_of(self._blobs_path)

    def remove(self) -> None:
        """Delete the run. Raise `RunInUse` if a runner is driving it."""
        with self.claimed():
            self._store.delete_rows([self.run])
        with suppress(StoreError):  # The run is gone, and the next removal sweeps up the rest.
            self._store.sweep()

    def ended_before(self, moment: float) -> bool:
        """Return whether the run ended before a time of the real clock, in epoch seconds.

        Call this with the run's claim, since a retry may have taken it up since it was listed.

        Raises:
            RunnerError: It has ended, but must be kept.
        """
        entries = self.news()
        row = self._store.find(self.run.name)
        if _awaits_retry(entries):
            raise RunnerError("a retry of it has been requested. durable rm removes it.")
        if self.is_served and row is not None and row.due is not None:
            raise RunnerError("a function that it invoked is still running. durable stop ends it.")
        ended_at = _real_time_of_last_event(entries)
        if row is None or row.state != self.run.state:
            return False
        return ended_at <= 1000 * moment + 1000

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the run's only runner for the length of a `with` block, or raise `RunInUse`.

        The claim is a file lock, because the system releases that however its holder dies.
        """
        import fcntl

        with self._store.errors():
            self._store.make_folders()
            file = open(self.lock_path, "ab", 0, opener=self._store.open_with_same_mode)  # noqa: SIM115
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
                # Closing is not enough, since a forked child may hold a copy of the file.
                fcntl.flock(file, fcntl.LOCK_UN)

    def is_claimed(self) -> bool:
        """Return whether any runner holds the run's lock."""
        import fcntl

        try:
            with open(self.lock_path, "rb", buffering=0) as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except FileNotFoundError:
            return False


def encode_entries(entries: list[Entry]) -> str:
    """Return the JSON that one row of the table `log` holds."""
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


def _real_time_of_last_event(entries: list[Entry]) -> int:
    """Return when a log's last event happened, in epoch milliseconds of the real clock."""
    event_indexes = [index for index, entry in enumerate(entries) if "EventTimestamp" in entry]
    # Later skips do not count: the clock of an ended run goes on for the runs that it has spawned.
    skipped: int = sum(entry.get("Milliseconds", 0) for entry in entries[: event_indexes[-1]])
    latest: int = max(entries[index]["EventTimestamp"] for index in event_indexes)
    return latest - skipped


def size_of(folder: str | Path) -> int:
    """Return the total size of the files below a folder that this user may see."""
    size = 0
    for subfolder, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # A runner may rename the file meanwhile.
                size += os.stat(os.path.join(subfolder, name)).st_size
    return size


def _try_lock(descriptor: int, kind: int) -> bool:
    """Take a file lock without waiting, and return whether that worked."""
    import fcntl  # At the top of the module, this would stop pytest from starting on Windows.

    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise StoreError(
            f"The store cannot be locked: {error.strerror}. {USE_LOCAL_DISK}"
        ) from None
    return True
