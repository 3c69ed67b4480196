"""The client of a local store. It only writes runs down, and `durable serve` drives them."""

import math
import os
import threading
import time
from datetime import datetime
from typing import Any

from durable_core import RunExistsError, RunNotFoundError
from durable_core.extend.clients import (
    AnswerableCallback,
    BaseClient,
    ClientBackend,
    RunBackend,
    RunOutcome,
    RunStatus,
)
from durable_local._runs.local import LocalSource
from durable_local._service.defaults import DEFAULT_STORE
from durable_local._service.run_log import RunLog
from durable_local._service.service import (
    DEFAULT_EXECUTION_TIMEOUT,
    LocalService,
    execution_started,
)
from durable_local._service.store import Store, states_with
from durable_local._service.tables import UNFINISHED_STATES, StoredRun

_MAX_RECIPIENTS = 8  # Each keeps a history in memory.


class Client(BaseClient):
    """Starts, watches and answers the runs of one function in a local store.

    It has the methods of `durable_aws.Client`, and may be shared between threads. No run executes
    in this process: `durable serve` drives them.

    Args:
        function: The name under which `durable serve` serves the function. A qualifier, as in
            "orders:live", is ignored.
        store: The path of the SQLite store, which is created if it does not exist.

    Raises:
        StoreError: The store cannot be opened.
        TypeError: `function` is not text.
        ValueError: `function` is empty, or is not printable.
    """

    def __init__(self, function: str, store: str | os.PathLike[str] = DEFAULT_STORE) -> None:
        if not isinstance(function, str):
            raise TypeError(f"function must be a name, such as 'orders', not {function!r}.")
        name = function.rpartition(":function:")[2].partition(":")[0]  # It may be an ARN.
        if not name or not name.isprintable():
            raise ValueError(f"function must be a name, such as 'orders', not {function!r}.")
        opened = Store(store)
        opened.defer_syncs()
        super().__init__(_StoreBackend(opened, name))


class _Recipients:
    """The runs that were last sent a message, so that the next reads only what is new in them.

    Reading the whole history for each message would take quadratic time. A sender takes the run
    out while it uses it, so threads share none, and one whose sending has failed is not kept.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._sources: dict[tuple[int, int], LocalSource] = {}

    def send(self, run: StoredRun, inbox: str, sealed: str) -> None:
        # A chain's new execution is read afresh, since the one before may have been pruned.
        key = run.id, run.begins
        with self._lock:
            source = self._sources.pop(key, None)
        if source is None:
            source = LocalSource(LocalService(RunLog(self._store, run)))
        else:
            source.service.refresh()  # Other writers need not wait for this.
        source.send(inbox, sealed)
        with self._lock:
            self._sources[key] = source
            if len(self._sources) > _MAX_RECIPIENTS:
                del self._sources[next(iter(self._sources))]


class _StoreBackend(ClientBackend):
    """Starts and finds the runs of one function in a store."""

    def __init__(self, store: Store, function: str) -> None:
        self._store = store
        self._function = function
        self._recipients = _Recipients(store)

    def start(self, name: str, payload: str) -> RunBackend:
        timeout = int(DEFAULT_EXECUTION_TIMEOUT.total_seconds())
        first = execution_started(name, self._function, payload, timeout, int(1000 * time.time()))
        log = self._store.find_or_add(name, first, self._function)
        if log.run.function != self._function:
            raise RunExistsError(
                f"The run {name!r} in {self._store.path} was not started by a client of "
                f"{self._function!r}. A store's runs share their names, so choose another."
            )
        if not LocalService(log).was_started_with(payload):
            raise RunExistsError(
                f"The run {name!r} was started with a different input. "
                "Give it the same input, or choose another name."
            )
        return _StoredRunBackend(self._store, log.run, self._recipients)

    def find(self, name: str) -> RunBackend:
        link = self._store.find_link(name)
        run = self._store.find(name) if link is None else link.run
        if run is None or run.function != self._function:
            raise RunNotFoundError(
                f"{self._function!r} has no run named {name!r} in {self._store.path}."
            )
        self._store.sync_run(run)
        return _StoredRunBackend(self._store, run, self._recipients)

    def list(
        self, status: RunStatus | None, since: datetime | None, limit: int
    ) -> list[RunBackend]:
        earliest = 0
        if since is not None:
            earliest = math.floor(1000 * since.timestamp())
        runs = self._store.newest_runs(self._function, states_with(status), earliest, limit)
        return [_StoredRunBackend(self._store, run, self._recipients) for run in runs]


def _status_of(service: LocalService) -> RunStatus:
    """Return the status that a client reports. A run that awaits a retry counts as running."""
    if service.retry_request:
        return RunStatus.RUNNING
    return service.root.status


class _StoredRunBackend(RunBackend):
    """One run in a store. Each call reads it afresh, so any thread may use this."""

    max_poll_seconds = 0.05

    def __init__(self, store: Store, run: StoredRun, recipients: _Recipients) -> None:
        self.name = run.name
        self._store = store
        self._id = run.id
        self._recipients = recipients

    def status(self) -> RunStatus:
        run = self._row()
        if run.state in UNFINISHED_STATES:
            return RunStatus.RUNNING
        if run.due is None:
            self._store.sync_run(run)
            return RunStatus(run.state)
        # A retry awaits a server, or else a function that the run invoked has outlived it.
        return _status_of(self._source().service)

    def outcome(self) -> RunOutcome:
        run = self._row()
        if run.state in UNFINISHED_STATES:
            return RunOutcome(None, None)
        service = LocalService(RunLog(self._store, run))
        if _status_of(service) == RunStatus.RUNNING:
            return RunOutcome(None, None)
        return RunOutcome(service.root.result, service.root.error)

    def custom_state(self) -> Any:
        return self._source().service.root.custom_state

    def send(self, inbox: str, sealed: str) -> None:
        self._recipients.send(self._row(), inbox, sealed)

    def find_callback(self, name: str) -> AnswerableCallback:
        return self._source().find_callback(name)

    def cancel(self) -> None:
        self._source().cancel()

    def stop(self) -> None:
        self._source().stop()

    def _row(self) -> StoredRun:
        run = self._store.find(self.name)
        if run is None or run.id != self._id:  # Another run may have taken its name since.
            raise RunNotFoundError(f"The run {self.name!r} has been removed from the store.")
        return run

    def _source(self) -> LocalSource:
        return LocalSource(LocalService(RunLog(self._store, self._row())))
