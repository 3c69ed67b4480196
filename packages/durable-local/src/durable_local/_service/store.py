"""The SQLite store: each run's log, which any number of processes may read and add to.

    runs.db            the table `runs` has a row for each run, and `log` has their entries
    runs.db.blobs/ID   the large values of the run with this id
    runs.db.locks/ID   the file that a runner locks while it drives that run

`Store` searches for runs and adds them. `RunLog`, in run_log.py, reads and writes one run. Both
build on `RunTables`, in tables.py.

Clients and servers sync after they commit, so others can read an entry that a power failure would
still take back, perhaps from a writer that was killed in between. Hence whoever reads a served run
makes sure that what it has read is on the disk, before it acts on that or reports it.
"""

import sys
from collections.abc import Callable, Collection, Iterable

from durable_local._errors import StoreError
from durable_local._service import schema
from durable_local._service.execution import Entry
from durable_local._service.log import name_of_a_link
from durable_local._service.run_log import RunLog, encode_entries
from durable_local._service.tables import UNFINISHED_STATES, Link, RunTables, StoredRun


def status_in(state: str) -> str:
    """Return the status of a run whose row has this state."""
    return "RUNNING" if state in UNFINISHED_STATES else state


def states_with(status: str | None) -> tuple[str, ...] | None:
    """Return the states that a run with this status may be in. None stands for any."""
    if status is None:
        return None
    return UNFINISHED_STATES if status == "RUNNING" else (str(status),)


class Store(RunTables):
    """The runs in a SQLite file, which is created if it does not exist.

    Raises:
        StoreError: The file cannot be opened, is no store, or has a newer format.
    """

    def _select_synced(self, clauses: str, *values: object) -> list[StoredRun]:
        """Select rows for reporting. If any is of a served run, wait until they are on the disk."""
        runs = self._select(clauses, *values)
        if any(run.function is not None for run in runs):
            self.sync_through(self._last_position())
        return runs

    def runs(self) -> list[StoredRun]:
        """Return every row, oldest first."""
        return self._select_synced("ORDER BY id")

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
        rows = self.query(sql, name)
        if not rows:
            return None
        number, begins, ends, *run_columns = rows[0]
        return Link(StoredRun(*run_columns), number, begins, ends)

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
        max_rows = -1 if limit is None else min(limit, sys.maxsize)
        if states is None:
            return self._select_synced(f"WHERE {conditions} {order}", *values, max_rows)

        # Each state has its own range of the index. One statement reads them all, because a run
        # may move from one state to another at any time.
        page = f"SELECT id FROM (SELECT id FROM runs WHERE {conditions} AND state = ? {order})"
        pages = " UNION ALL ".join([page] * len(states))
        page_values = []
        for state in states:
            page_values += [*values, state, max_rows]
        return self._select_synced(f"WHERE id IN ({pages}) {order}", *page_values, max_rows)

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
        times = []
        for function in functions:
            times += [due for (due,) in self.query(sql, function, after)]
        return min(times, default=None)

    def blocked_runs(self, functions: Iterable[str]) -> list[StoredRun]:
        """Return the blocked runs of these functions, which a server with other code may try."""
        if not schema.is_current(self):
            return []
        clauses = "INDEXED BY blocked_runs WHERE function = ? AND blocked IS NOT NULL"
        runs = []
        for function in functions:
            runs += self._select(clauses, function)
        return runs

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
        finish_adding: Callable[[RunLog], None] | None = None,
    ) -> RunLog:
        """Return the log of the run with this name, which is added if there is none.

        Args:
            name: The run's name.
            first: The entry with which a new run's log begins.
            function: The function under which servers look for a new run, if they are to drive it.
            finish_adding: Is called with a new run's log, in the transaction that adds it.

        Raises:
            RunExistsError: An execution of a chain has this name.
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
            self.query(sql, encode_entries([first]))
            if finish_adding is not None:
                finish_adding(self.log_of(name))

        self.atomically(add)
        log = self.log_of(name)
        if log.is_served or self.defers_syncs:
            self.sync_run(log.run)
        return log

    def log_of(self, name: str) -> RunLog:
        """Return the log of a run that is known to exist. Raise `StoreError` if it has gone."""
        run = self.find(name)
        if run is None:
            raise StoreError(f"The run {name!r} has been removed from the store.")
        return RunLog(self, run)

    def remove_claimed(self, logs: Collection[RunLog]) -> None:
        """Remove all of these runs, or none. The caller holds their claims, and then sweeps."""
        self.delete_rows([log.run for log in logs])
