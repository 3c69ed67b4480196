"""Running a handler as a job, which `durable run` and `run()` share: progress, and no limits."""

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
from durable_local._service.removing import remove_run
from durable_local._service.service import LocalService
from durable_local._views.operations import failed_items
from durable_local._views.outline import progress_around
from durable_local._views.progress import ProgressDisplay
from durable_local._views.text import printable

_LOOK_EVERY = 0.5


def move_until_stopped(run: Run, move: Callable[[Run], object]) -> None:
    """Lets `durable stop`, from another terminal, end a runner in the middle of an item."""
    if threading.current_thread() is not threading.main_thread():
        move(run)  # only the main thread can be interrupted
        return
    number = signal.SIGUSR2  # not SIGINT, which a job in the background ignores
    is_over, was_stopped = threading.Event(), threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise KeyboardInterrupt

    def watch(main_thread: int) -> None:
        with suppress(RunnerError):  # the runner will meet that too
            while not is_over.wait(_LOOK_EVERY):
                if run.status == RunStatus.STOPPED:
                    was_stopped.set()
                    signal.pthread_kill(main_thread, number)
                    return

    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    before = signal.signal(number, interrupt)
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
        signal.signal(number, before)


def why_nothing_ran(execution: Execution) -> str:
    """Say that a run had ended, and when, since its inputs may have changed since."""
    ended_ms = execution.events[-1]["EventTimestamp"]
    ended = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(ended_ms / 1000))
    return (
        f"It had already ended, so nothing ran. Its outcome was computed on {ended}. "
        "For a new run, give it another name."
    )


class Job(LocalRunner):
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
            invocation_timeout = math.inf  # or cores would idle before each pause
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
        """`fresh` and `go_on` say how to ask for each of the ways on."""
        ways_on = f"To start again, {fresh}."
        if self.service.root.status != RunStatus.SUCCEEDED:
            ways_on += f" To keep what is stored and go on with today's code, {go_on}."
        if not self.service.retry_request:
            self._fingerprint.check(name, ways_on)

    def begin(self, event: Any, name: str | None, fresh: bool = False) -> Run:
        """Open the run. With `fresh`, a new one replaces any of that name."""
        if fresh and name is not None and self._store and self._store.find(name):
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
        self.say(f"Run {run.name}")
        before = run.arn, run.invocations
        with ExitStack() as stack:
            if not run.invocations:  # A run that has begun may have nothing left to compute.
                stack.enter_context(Extensions.head_start(self._settings.handler))
            stack.enter_context(self._display.showing())
            move_until_stopped(run, partial(self._move, move))
        if (
            run.status != RunStatus.RUNNING
            and (run.arn, run.invocations) == before
            and not self.spawned
        ):
            self.say(why_nothing_ran(self.service.root))

    def say_what_became_of_spawned(self, store: str) -> None:
        for line in describe_spawned(store, self.spawned.values()):
            self.say(line)

    def _move(self, move: Callable[[Run], object], run: Run) -> None:
        """The fingerprint is stored only once the run is ours: a refusal changes nothing."""
        try:
            move(run)
            if run.status == RunStatus.RUNNING:  # it may not have been due
                self._fingerprint.note_start()
        finally:
            self._fingerprint.stop_watching()
            if self._fingerprint.has_started:
                with suppress(StoreError):  # the runner has met that too
                    self._fingerprint.note_end()

    def invocation_started(self, invocation: object) -> None:
        self._fingerprint.note_start()
        self._fingerprint.begin_watching()

    def operation_ended(self, operation: object) -> None:
        self._fingerprint.note_progress()

    def say(self, text: str) -> None:
        self._display.say(printable(text, keep="\n"))
