"""Watches the store, hands the runs that are due to workers, and outlives the workers' deaths.

    store --due runs--> Supervisor --a run's name--> worker process --entries--> store
                            ^                             |
                            +--- reports (reports.py) ----+

The supervisor has one thread, and never loads the user's code. A worker drives one run at a time,
and holds that run's lock meanwhile. So several servers can share a store, and a run whose worker
has died can be taken up by any of them.
"""

import math
import select
import time
from collections import deque
from collections.abc import Callable, Sequence

from durable_core.service import ErrorObject
from durable_local._errors import RunInUse, RunnerError, StoreError
from durable_local._server.crashes import record_death
from durable_local._server.process import WorkerProcess
from durable_local._server.reports import (
    BLOCKED,
    INTERRUPTED,
    Invoking,
    Loaded,
    NotLoaded,
    Released,
    Report,
)
from durable_local._server.worker import ServerOptions, describe
from durable_local._service.run_log import RunLog
from durable_local._service.service import LocalService
from durable_local._service.store import Store
from durable_local._service.tables import UNFINISHED_STATES, StoredRun

# All of these are in seconds.
_POLL_INTERVAL = 0.02
_INSPECTION_INTERVAL = 0.5
_IN_USE_DELAY = 0.25
_FIRST_CRASH_DELAY = 0.1
_FAULT_DELAY = 5.0
_EXIT_PATIENCE = 1.0

_BATCH_SIZE = 64


class Supervisor:
    """The main process of `durable serve`.

    Args:
        options: What to serve, and how.
        worker_command: The command that starts a process which calls `work`.
        log: Is given each line of the server's log. The lines are not escaped.
    """

    def __init__(
        self, options: ServerOptions, worker_command: Sequence[str], log: Callable[[str], None]
    ) -> None:
        self._options = options
        self._worker_command = worker_command
        self._log = log
        self._store = Store(options.store)
        self._functions = list(options.targets)
        self._plain_functions: frozenset[str] = frozenset()
        self._workers: list[WorkerProcess] = []
        self._queue: deque[StoredRun] = deque()
        """The runs that were due when the store was last read."""
        self._delayed: dict[str, float] = {}
        """When each run that is being left alone may be tried again, by the monotonic clock."""
        self._refused: dict[str, float] = {}
        """The blocked runs that this server's code has been tried on, with their deadlines."""
        self._last_load_error: str | None = None
        """The last error that loading gave, so that the same one is not logged again."""
        self._store_version: int | None = None
        """The store's `data_version` when it was last read, or None to read it again."""
        self._inspected_version: int | None = None
        """The store's `data_version` when its blocked runs were last read."""
        self._next_due = math.inf
        self._next_inspection = 0.0
        self._next_worker_start = 0.0
        self._has_loaded = False
        self._stop_requests = 0
        self._is_stopping = False

    def request_stop(self) -> None:
        """Let running steps end, and then stop. A second call does not wait for them.

        A signal handler may call this.
        """
        self._stop_requests += 1

    def serve(self) -> None:
        """Serve until `request_stop`. Raises `RunnerError` if the handlers cannot be loaded."""
        with self._store.errors():
            self._store.make_folders()  # This refuses a store that cannot be written.
        try:
            while not self._stop_requests:
                self._add_worker_if_needed()
                self._receive_reports()
                try:
                    self._inspect()
                    self._hand_out_runs()
                except StoreError as error:
                    self._log(f"Error: {error}")
                    time.sleep(_INSPECTION_INTERVAL)
            self._let_steps_end()
        finally:
            for worker in self._workers:
                worker.kill()
                if worker.run is not None:
                    self._log_status(worker.run, Released(INTERRUPTED, "The server has stopped."))

    def _let_steps_end(self) -> None:
        """Ask the workers to exit, and wait until they have or the grace period is over."""
        self._is_stopping = True
        grace = self._options.grace_seconds
        for worker in self._workers:
            worker.ask_to_exit()
        self._log(f"Stopping. Running steps have {grace:g} seconds to end.")
        deadline = time.monotonic() + grace
        while self._stop_requests == 1 and time.monotonic() < deadline:
            if not any(worker.is_loaded for worker in self._workers):
                return
            self._receive_reports()

    def _add_worker_if_needed(self) -> None:
        """Start a worker unless there is one for each queued run, and a spare for the next."""
        if len(self._workers) >= self._options.concurrency:
            return
        free_count = sum(worker.run is None for worker in self._workers)
        if free_count > len(self._queue) or time.monotonic() < self._next_worker_start:
            return
        if self._workers and self._options.sources is None:
            return  # The first worker has yet to say which code the others must load.
        edit = self._find_edit()
        if edit is not None and self._workers:
            self._handle_load_failure(f"No further worker can be started. {edit}")
            return
        if edit is not None:  # No old code is left, so this is no different from a restart.
            self._options = self._options._replace(sources=None)
            self._refused.clear()
            self._inspected_version = None
            self._log("No worker is left, so the edited files are loaded.")
        try:
            self._workers.append(WorkerProcess(self._worker_command, self._options))
        except OSError as error:
            self._handle_load_failure(f"Cannot start a worker: {error.strerror}.")

    def _find_edit(self) -> str | None:
        sources = self._options.sources
        return None if sources is None else sources.find_edit(sources.loaded)

    def _handle_load_failure(self, reason: str) -> None:
        """Raise if the server has never loaded its code. Otherwise log it, and try again later."""
        if not self._has_loaded:
            raise RunnerError(reason)
        if reason != self._last_load_error:
            self._last_load_error = reason
            self._log(f"Error: {reason}")
        self._next_worker_start = time.monotonic() + _FAULT_DELAY

    def _hand_out_runs(self) -> None:
        """Give a run that is due to each idle worker."""
        idle = [worker for worker in self._workers if worker.is_idle]
        if idle and not self._queue and self._expire_delays_and_poll():
            self._read_due_runs()
        while idle and self._queue:
            run = self._queue.popleft()
            if RunLog(self._store, run).is_claimed():
                self._delay(run.name, _IN_USE_DELAY)
            else:
                idle.pop(0).assign(run.name)

    def _expire_delays_and_poll(self) -> bool:
        """Drop the delays that are over, and return whether to read the due runs again."""
        now = time.monotonic()
        for name, until in list(self._delayed.items()):
            if until <= now:
                del self._delayed[name]
                self._store_version = None
        return self._read_version() != self._store_version or self._next_due <= 1000 * time.time()

    def _read_version(self) -> int:
        """Return a number that changes whenever another connection commits."""
        return int(self._store.query("PRAGMA data_version")[0][0])

    def _read_due_runs(self) -> None:
        # The version is read first, so that a commit during the queries causes another look.
        version = self._read_version()
        now = int(1000 * time.time())
        skipped = self._names_taken()
        limit = len(skipped) + _BATCH_SIZE
        due = self._store.due_runs(self._functions, now, limit)
        self._queue.extend(run for run in due if run.name not in skipped)
        self._store_version = version if len(due) < limit else None
        self._next_due = self._store.next_due(self._functions, after=now) or math.inf

    def _names_taken(self) -> set[str]:
        """Return the runs that must not be queued now."""
        busy = [worker.run for worker in self._workers if worker.run is not None]
        queued = [run.name for run in self._queue]
        return {*busy, *queued, *self._delayed}

    def _delay(self, name: str, seconds: float) -> None:
        self._delayed[name] = time.monotonic() + seconds

    def _receive_reports(self) -> None:
        # `multiprocessing.connection.wait` would take as long as all else that a run needs here.
        poll = select.poll()
        for worker in self._workers:
            poll.register(worker.channel, select.POLLIN)
        readable = dict(poll.poll(1000 * _POLL_INTERVAL))
        for worker in list(self._workers):
            if worker.channel.fileno() not in readable:
                continue
            try:
                report = worker.channel.recv()
            except (EOFError, OSError):
                self._handle_death(worker)
            else:
                self._handle_report(worker, report)

    def _handle_report(self, worker: WorkerProcess, report: Report) -> None:
        match report:
            case Loaded():
                self._handle_loaded(worker, report)
            case NotLoaded(reason):
                self._remove(worker)
                self._handle_load_failure(reason)
            case Invoking(is_root):
                assert worker.run is not None
                worker.busy_since = time.monotonic()
                worker.is_in_root = is_root
                worker.has_outlived_run = False
                if not worker.has_invoked:
                    worker.has_invoked = True
                    self._refused.pop(worker.run, None)
                    self._log_status(worker.run, Released("running"))
            case Released():
                assert worker.run is not None
                self._handle_release(worker.run, report)
                worker.run = None

    def _handle_loaded(self, worker: WorkerProcess, report: Loaded) -> None:
        if self._options.sources is None:
            self._options = self._options._replace(sources=report.sources)
        if self._find_edit() is not None:  # It may have loaded the file before the edit, or after.
            self._remove(worker)
            return
        worker.is_loaded = True
        self._last_load_error = None
        self._plain_functions = report.plain_functions
        if not self._has_loaded:
            self._has_loaded = True
            self._log(f"Serving {', '.join(self._functions)} from {self._store.path}")

    def _handle_release(self, name: str, report: Released) -> None:
        # An answer may have come while the run was being driven, and been passed over then.
        self._store_version = None
        self._inspected_version = None
        if report.status is None:
            self._delay(name, _IN_USE_DELAY)
            return
        self._log_status(name, report)
        if report.status == BLOCKED:
            self._refused[name] = report.deadline
        elif report.status == INTERRUPTED:
            self._delay(name, _FAULT_DELAY)

    def _log_status(self, name: str, report: Released) -> None:
        line = f"{name} {report.status}"
        if report.reason:
            line += f": {report.reason}"
        self._log(line)

    def _remove(self, worker: WorkerProcess, patience: float = 0) -> str:
        """Kill a worker after `patience` seconds, and return a phrase that says how it ended."""
        self._workers.remove(worker)
        self._store_version = None
        return worker.kill(patience)

    def _handle_death(self, worker: WorkerProcess) -> None:
        how = self._remove(worker, _EXIT_PATIENCE)
        if worker.run is not None:
            self._record_crash(worker.run, "Runtime.ExitError", f"The worker {how}.")
        elif not worker.is_loaded and not self._is_stopping:
            files = ", ".join(self._options.targets.values())
            self._handle_load_failure(f"Cannot load {files}: the worker {how}.")

    def _record_crash(self, name: str, error_type: str, message: str) -> None:
        """Store that a run's worker has died, and delay the run for longer with each crash."""
        error: ErrorObject = {"ErrorType": error_type, "ErrorMessage": message}
        try:
            run_log = self._store.log_of(name)
            with run_log.claimed():
                service = LocalService(run_log)
                crashes = record_death(service, error, self._plain_functions)
        except (RunInUse, StoreError):  # Whoever takes the run up next closes its invocation.
            self._handle_release(name, Released(INTERRUPTED, message))
            return
        if service.has_work_left:
            self._log_status(name, Released(INTERRUPTED, message))
            self._delay(name, _FIRST_CRASH_DELAY * 2 ** (crashes - 1))
        else:
            self._log_status(name, describe(service))

    def _inspect(self) -> None:
        """Now and then, look for what no report and no due time announces."""
        if time.monotonic() < self._next_inspection:
            return
        self._next_inspection = time.monotonic() + _INSPECTION_INTERVAL
        for worker in list(self._workers):
            if not worker.channel.poll():  # Its reports come first.
                self._inspect_worker(worker)
        self._queue_blocked_runs()

    def _inspect_worker(self, worker: WorkerProcess) -> None:
        """Remove a worker that has died, has timed out, or is still in a run that was stopped."""
        if worker.has_exited():
            self._handle_death(worker)
            return
        busy_seconds = time.monotonic() - worker.busy_since
        if worker.run is None or busy_seconds < _INSPECTION_INTERVAL:
            return
        timeout = self._options.invocation_timeout
        if self._options.is_strict and busy_seconds > timeout:
            self._remove(worker)
            message = f"The invocation timed out after {timeout:g} seconds."
            self._record_crash(worker.run, "Sandbox.Timedout", message)
            return
        row = self._store.find(worker.run)
        if row is None or row.state in UNFINISHED_STATES:
            return
        if row.due is not None and not worker.is_in_root:
            return  # It is checking a retry, or driving a function that has outlived the run.
        # A worker that has just ended its run is about to report that. One that is still silent
        # at the next look is in a step of a run that has been stopped.
        if worker.has_outlived_run:
            self._remove(worker)
            self._log_status(worker.run, Released(row.state.lower()))
        worker.has_outlived_run = True

    def _queue_blocked_runs(self) -> None:
        """Try this server's code once on each run that another server has blocked."""
        for name, deadline in list(self._refused.items()):
            if deadline <= 1000 * time.time():  # A worker has to time it out.
                del self._refused[name]
                self._inspected_version = None
        version = self._read_version()
        if version == self._inspected_version:
            return
        self._inspected_version = version
        blocked = self._store.blocked_runs(self._functions)
        for name in self._refused.keys() - {run.name for run in blocked}:
            del self._refused[name]
        skipped = self._refused.keys() | self._names_taken()
        self._queue.extend(run for run in blocked if run.name not in skipped)
