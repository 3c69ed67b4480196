"""A worker process, which drives the runs that its supervisor names, one at a time."""

import math
import os
import select
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from durable_core.limits import INVOCATION_SECONDS
from durable_local._changes.named_runs import RunDescription
from durable_local._changes.names import digest_of
from durable_local._errors import OutageError, RunInUse, RunnerError, StoreError
from durable_local._runner.registry import StoredRuns
from durable_local._runner.settings import Handler, Settings, is_durable
from durable_local._server.driver import NotDue, RetryRefused, ServerDriver
from durable_local._server.reports import (
    BLOCKED,
    INTERRUPTED,
    RETRY_REFUSED,
    Invoking,
    Loaded,
    NotLoaded,
    Released,
)
from durable_local._server.sources import EditGuard, Sources, add_loaded_modules, read_folders
from durable_local._service.connection import Faults
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.run_log import RunLog
from durable_local._service.service import LocalService
from durable_local._service.store import Store
from durable_runtime import DurableHandler

_MAX_INVOKE_DEPTH = 1500


class ServerOptions(NamedTuple):
    """The options of `durable serve`, which the supervisor sends to each new worker."""

    store: str
    targets: Mapping[str, str]
    """Where each function's handler is, by the function's name."""
    concurrency: int
    is_strict: bool
    invocation_timeout: float = INVOCATION_SECONDS
    """How many seconds an invocation may last. It counts only if `is_strict`."""
    grace_seconds: float = 25
    """How long running steps may take to end, once the server has been asked to stop."""
    sources: Sources | None = None
    """The code that the server started with. The first worker finds that out."""


def work(
    load: Callable[[str], Handler], folder_of: Callable[[str], Path], show_logs: Callable[[], None]
) -> None:
    """Be a worker, until the supervisor ends this process.

    The process's arguments are two descriptors. One is its channel to the supervisor. The other is
    its *lifeline*, a pipe that closes when the supervisor dies.

    Args:
        load: Returns the handler that a target names, or raises `RunnerError`.
        folder_of: Returns the folder from which a target is imported.
        show_logs: Sets up logging, after the handlers' modules have had their chance to.
    """
    channel_descriptor, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(channel_descriptor, False)
    os.set_inheritable(lifeline, False)
    _die_with_supervisor(lifeline)
    # A service manager may signal every process at once. Only the supervisor decides what ends.
    # The signal is caught and not ignored, since a step's subprocesses would inherit that.
    signal.signal(signal.SIGTERM, _do_nothing)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))

    channel = Connection(channel_descriptor)
    with suppress(EOFError, ConnectionError):  # The supervisor has gone.
        options: ServerOptions = channel.recv()
        sources = options.sources or read_folders(set(map(folder_of, options.targets.values())))
        try:
            handlers = {name: load(target) for name, target in options.targets.items()}
            sources = add_loaded_modules(sources)
            guard = EditGuard(sources)
            worker = _Worker(channel, options, handlers, guard)
        except RunnerError as error:
            channel.send(NotLoaded(str(error)))
            return
        guard.install()
        show_logs()
        plain = frozenset(name for name, handler in handlers.items() if not is_durable(handler))
        channel.send(Loaded(plain, sources))
        # A descriptor leads back to the folder even if that is renamed or removed meanwhile.
        working_directory = os.open(os.curdir, os.O_RDONLY)
        while True:
            name = channel.recv()
            if name is None:
                return
            released = worker.drive(name)
            os.fchdir(working_directory)
            sys.stdout.flush()
            channel.send(released)


class _Worker:
    """Drives runs with the handlers that this process has loaded."""

    def __init__(
        self,
        channel: Connection,
        options: ServerOptions,
        handlers: dict[str, Handler],
        guard: EditGuard,
    ) -> None:
        self._channel = channel
        self._handlers = handlers
        self._store = Store(options.store)
        self._store.defer_syncs()
        self._store.waits_forever = True  # To give up would lose the result of a step.
        self._guard = guard
        self._code = {name: _digest_code(handler) for name, handler in handlers.items()}
        self._settings = Settings(
            handler=next(iter(handlers.values())),
            function_name="",
            functions=handlers,
            invocation_timeout=options.invocation_timeout if options.is_strict else math.inf,
            max_invocations=_MAX_INVOKE_DEPTH,
            faults=Faults(),
            announce_steps=True,
            observers=(),
            steps={},
            runs=StoredRuns(self._store),
            limits="strict" if options.is_strict else "lifted",
            # While a run is being driven, the supervisor writes only to ask the worker to exit.
            should_pause=partial(_is_readable, channel),
            refuses_mismatch=True,
        )

    def drive(self, name: str) -> Released:
        """Give a run its turn, and return the report for the supervisor."""
        try:
            return self._drive(name)
        except (NotDue, RunInUse):
            return Released(None)
        except RetryRefused as error:
            return Released(RETRY_REFUSED, str(error))
        except (OutageError, StoreError) as error:  # A full disk, for one, may have room later.
            return Released(INTERRUPTED, str(error))

    def _drive(self, name: str) -> Released:
        row = self._store.find(name)
        if row is None or row.function is None or row.function not in self._handlers:
            raise NotDue
        block = partial(self._store.set_blocked, name)
        try:
            service = LocalService(RunLog(self._store, row))
        except StoreError as error:
            if isinstance(error.__cause__, sqlite3.Error | OSError):
                raise
            block(str(error))  # Its history is damaged, and trying again would not help.
            return Released(BLOCKED, str(error))
        handler = self._handlers[row.function]
        settings = replace(self._settings, handler=handler, function_name=row.function)
        driver = ServerDriver(service, settings, self._code, block)
        self._guard.refusal = None
        try:
            driver.take_turn(self._report_invocation)
        except RunnerError as error:
            reason = self._guard.refusal
            if reason is not None:
                block(reason)
            elif isinstance(error, NotDue | RunInUse | RetryRefused | OutageError | StoreError):
                raise
            return Released(BLOCKED, reason or str(error), service.next_deadline() or math.inf)
        return describe(service)

    def _report_invocation(self, execution: Execution) -> None:
        self._channel.send(Invoking(is_root=execution.caller is None))


def describe(service: LocalService) -> Released:
    """Return the report on a run whose turn has just ended."""
    root = service.root
    if root.status == RunStatus.RUNNING:
        return Released(service.state.lower())
    reason = ""
    if root.error:
        reason = f"{root.error.get('ErrorType')}: {root.error.get('ErrorMessage')}"
    survivors = sorted({execution.function for execution in service.survivors()})
    if survivors:
        reason = f"{reason} (still running: {', '.join(survivors)})".lstrip()
    return Released(root.status.lower(), reason)


def _is_readable(channel: Connection) -> bool:
    """Do what `channel.poll` does, in a tenth of the time. It is asked at each checkpoint."""
    poll = select.poll()
    poll.register(channel, select.POLLIN)
    return bool(poll.poll(0))


def _digest_code(handler: Handler) -> str:
    """Return a digest of the functions and classes that a handler leads to, without its data."""
    if isinstance(handler, DurableHandler):
        handler = handler.__wrapped__  # type: ignore[attr-defined]
    description = RunDescription(handler, {})
    code = [(name, text) for name, text in description.parts.items() if description.is_code(name)]
    return digest_of(sorted(code))


def _die_with_supervisor(lifeline: int) -> None:
    """Have this process group killed when the supervisor's end of the pipe closes."""
    import fcntl

    if sys.platform == "linux":
        # The kernel sends the signal, so it arrives even while C code holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="durable-lifeline", daemon=True).start()


def _do_nothing(number: int, frame: object) -> None:
    pass
