"""The client of a local store. It only writes runs down, and `durable serve` drives them."""

import math
import os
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
from durable_local._service.database import DEFAULT_STORE
from durable_local._service.service import (
    DEFAULT_EXECUTION_TIMEOUT,
    LocalService,
    execution_started,
)
from durable_local._service.store import UNFINISHED_STATES, RunLog, Store, StoredRun, states_with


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


class _StoreBackend(ClientBackend):
    def __init__(self, store: Store, function: str) -> None:
        self._store = store
        self._function = function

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
        return _StoredRunBackend(self._store, log.run)

    def find(self, name: str) -> RunBackend:
        link = self._store.find_link(name)
        run = self._store.find(name) if link is None else link.run
        if run is None or run.function != self._function:
            raise RunNotFoundError(
                f"{self._function!r} has no run named {name!r} in {self._store.path}."
            )
        self._store.sync_run(run)
        return _StoredRunBackend(self._store, run)

    def list(
        self, status: RunStatus | None, since: datetime | None, limit: int
    ) -> list[RunBackend]:
        earliest = 0
        if since is not None:
            earliest = math.floor(1000 * since.timestamp())
        runs = self._store.newest_runs(self._function, states_with(status), earliest, limit)
        return [_StoredRunBackend(self._store, run) for run in runs]


def _status_of(service: LocalService) -> RunStatus:
    if service.retry_request:
        return RunStatus.RUNNING
    return service.root.status


class _StoredRunBackend(RunBackend):
    """Each call reads the run anew, so threads share nothing but the store."""

    max_poll_seconds = 0.05

    def __init__(self, store: Store, run: StoredRun) -> None:
        self.name = run.name
        self._store = store
        self._id = run.id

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
        self._source().send(inbox, sealed)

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
