"""Runs a handler as a *job*, which is what `durable run` and `durable_local.run` do.

Unlike a test, a job is always stored, shows its progress, and takes real time over short waits. It
is free of Lambda's limits unless it is strict, and it notices when its code or data has changed.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

from durable_core import Observer
from durable_core.extend.operations import Extensions
from durable_core.limits import INVOCATION_SECONDS
from durable_local._errors import RunnerError, StoreError
from durable_local._runner.fingerprint import Fingerprint
from durable_local._runner.runner import LocalRunner, encode_input
from durable_local._runner.settings import Changes, Handler, Settings
from durable_local._runs.hints import describe_spawned
from durable_local._runs.run import Run
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.service import LocalService
from durable_local._views.operations import failed_items
from durable_local._views.outline import progress_around
from durable_local._views.progress import ProgressDisplay
from durable_local._views.text import printable

_STOP_POLL_SECONDS = 0.5


def move_until_stopped(run: Run, move: Callable[[Run], object]) -> None:
    """Call `move(run)`, and interrupt it if the run is stopped meanwhile.

    This lets `durable stop`, from another terminal, end a runner in the middle of an item. A thread
    watches the run's status, and signals the main thread.
    """
    if threading.current_thread() is not threading.main_thread():
        move(run)  # Only the main thread can be interrupted.
        return
    stop_signal = signal.SIGUSR2  # A job in the background would ignore SIGINT.
    is_over = threading.Event()
    was_stopped = threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise KeyboardInterrupt

    def watch(main_thread: int) -> None:
        with suppress(RunnerError):  # The runner will meet the same error, and report it.
            while not is_over.wait(_STOP_POLL_SECONDS):
                if run.status == RunStatus.STOPPED:
                    was_stopped.set()
                    signal.pthread_kill(main_thread, stop_signal)
                    return

    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    previous_handler = signal.signal(stop_signal, interrupt)
    try:
        watcher.start()
        move(run)
        is_over.set()
    except KeyboardInterrupt:
        if not was_stopped.is_set():
            raise
    finally:
        is_over.set()
        watcher.join()
        signal.signal(stop_signal, previous_handler)


def why_nothing_ran(execution: Execution) -> str:
    """Say that a run had ended, and when, since its inputs may have changed since."""
    ended_ms = execution.events[-1]["EventTimestamp"]
    ended = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(ended_ms / 1000))
    return (
        f"It had already ended, so nothing ran. Its outcome was computed on {ended}. "
        "For a new run, give it another name."
    )


class Job(LocalRunner):
    """A runner for one run as a job. Call `begin`, then perhaps `check_unchanged`, then `carry_on`.

    It is also an observer of that run, so that it can keep the fingerprint up to date.

    Args:
        handler: The durable handler.
        store: The path of the SQLite store.
        functions: The other handlers that it needs, by name.
        invocation_timeout: How many seconds an invocation may last. The default means no limit,
            unless `is_strict`.
        is_strict: Whether to keep Lambda's limits.
        skip_waits: Whether to skip waits and retry delays, as a test does.
    """

    _may_miss_inner_successes = True
    """Of the steps that succeed inside contexts, it need hear of only one in each checkpoint."""

    def __init__(
        self,
        handler: Handler,
        store: str | os.PathLike[str],
        functions: Mapping[str, Handler] | None = None,
        invocation_timeout: float = INVOCATION_SECONDS,
        is_strict: bool = False,
        skip_waits: bool = False,
    ) -> None:
        self._display = ProgressDisplay()
        self.spawned: dict[str, LocalService] = {}
        """The runs that it has driven beside its own, by their names."""
        if not is_strict and invocation_timeout == INVOCATION_SECONDS:
            invocation_timeout = math.inf  # Otherwise cores would idle before each pause.
        super().__init__(
            handler,
            functions=functions,
            store=store,
            invocation_timeout=invocation_timeout,
            announce_steps=True,
            observers=[self._display, cast(Observer, self)],
        )
        limits = "strict" if is_strict else "lifted"
        show_wait = None if skip_waits else self._display.waiting
        self._settings = replace(
            self._settings,
            limits=limits,
            show_wait=show_wait,
            note_map=self._note_map,
            find_changes=self._find_changes,
        )

    def _settings_for(self, service: LocalService) -> Settings:
        self.spawned[service.run_name] = service
        # The fingerprint is that of the job's own run.
        return replace(super()._settings_for(service), note_map=None, find_changes=None)

    def _find_changes(self) -> Changes:
        return self._fingerprint.find_changes()

    def _note_map(self, id: str, path: str, fn: Any) -> None:
        self._fingerprint.note_map(id, path, fn)

    def check_unchanged(self, name: str, fresh: str, go_on: str) -> None:
        """Raise `RunnerError` if the run began with other code or data.

        Args:
            name: The run's name.
            fresh: Tells the user how to start again, as in "pass fresh=True".
            go_on: Tells the user how to continue with the current code.
        """
        remedies = f"To start again, {fresh}."
        if self.service.root.status != RunStatus.SUCCEEDED:
            remedies += f" To keep what is stored and go on with today's code, {go_on}."
        if not self.service.retry_request:
            self._fingerprint.check(name, remedies)

    def begin(self, event: Any, name: str | None, fresh: bool = False) -> Run:
        """Create or find the run. With `fresh`, a new one replaces any of that name."""
        if fresh and name is not None and self._store and self._store.find(name):
            # This is imported late, since most jobs remove nothing.
            from durable_local._service.removing import remove_run

            # This raises for a bad input, which must happen before the old run is gone for good.
            encode_input(event)
            remove_run(self._store.log_of(name))
        run, driver = self._open(event, name)
        self.service = driver.service
        settings = self._settings
        self._fingerprint = Fingerprint(self.service, settings.handler, settings.functions.values())
        self._display.look_up = partial(failed_items, driver.service)
        self._display.look_around = partial(progress_around, driver.service)
        return run

    def carry_on(self, run: Run, move: Callable[[Run], object]) -> None:
        """Drive the run with `move`, such as `Run.resume`, and show its progress meanwhile."""
        self.say(f"Run {run.name}")
        invocations_before = (run.arn, run.invocations)
        with ExitStack() as stack:
            if not run.invocations:  # A run that has begun may have nothing left to compute.
                stack.enter_context(Extensions.head_start(self._settings.handler))
            stack.enter_context(self._display.showing())
            move_until_stopped(run, partial(self._move, move))
        if run.status == RunStatus.RUNNING or self.spawned:
            return
        if (run.arn, run.invocations) == invocations_before:
            self.say(why_nothing_ran(self.service.root))

    def say_what_became_of_spawned(self, store: str) -> None:
        for line in describe_spawned(store, self.spawned.values()):
            self.say(line)

    def _move(self, move: Callable[[Run], object], run: Run) -> None:
        """Call `move(run)`, and store the fingerprint unless the run has refused to move."""
        try:
            move(run)
            if run.status == RunStatus.RUNNING:  # It may not have been due, and so not invoked.
                self._fingerprint.note_start()
        finally:
            self._fingerprint.stop_watching()
            if self._fingerprint.has_started:
                with suppress(StoreError):  # The runner has met the same error, and reports it.
                    self._fingerprint.note_end()

    def invocation_started(self, invocation: object) -> None:
        self._fingerprint.note_start()
        self._fingerprint.begin_watching()

    def operation_ended(self, operation: object) -> None:
        self._fingerprint.note_progress()

    def say(self, text: str) -> None:
        """Print a message for the user, with any control characters escaped."""
        self._display.say(printable(text, keep="\n"))
