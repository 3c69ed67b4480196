"""Running a handler as a job, which `durable run` and `run()` share: progress, and no limits."""

import math
import os
import re
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console
from rich.text import Text

from durable_core.extend.hosts import Record
from durable_core.limits import (
    INVOCATION_SECONDS,
    INVOKE_BYTES,
    KIB,
    MIB,
    PAYLOAD_BYTES,
    STORED_BYTES,
)
from durable_local._errors import RunnerError
from durable_local._runner.invoker import Handler, storage_of
from durable_local._runner.runner import LocalRunner
from durable_local._runs.run import Run
from durable_local._service.execution import Execution, RunStatus
from durable_local._views.operations import failed_items
from durable_local._views.outline import progress_around
from durable_local._views.progress import ProgressDisplay
from durable_local._views.text import brief, duration_text, printable

_LOOK_EVERY = 0.5
_SIGNAL = signal.SIGUSR2  # not SIGINT, which a job in the background ignores


def move_until_stopped(run: Run, move: Callable[[Run], object]) -> None:
    """Lets `durable stop`, from another terminal, end a runner in the middle of an item."""
    if threading.current_thread() is not threading.main_thread():
        move(run)  # only the main thread can be interrupted
        return
    is_over, was_stopped = threading.Event(), threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise KeyboardInterrupt

    def watch(main_thread: int) -> None:
        with suppress(RunnerError):  # the runner will meet that too
            while not is_over.wait(_LOOK_EVERY):
                if run.status == RunStatus.STOPPED:
                    was_stopped.set()
                    signal.pthread_kill(main_thread, _SIGNAL)
                    return

    watcher = threading.Thread(target=watch, args=(threading.get_ident(),), daemon=True)
    before = signal.signal(_SIGNAL, interrupt)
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
        signal.signal(_SIGNAL, before)


NOTHING_RAN = "It had already ended, so nothing ran. For a new run, give it another name."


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
        self._console = Console(stderr=True, force_jupyter=False)
        self._display = ProgressDisplay(self._console)
        self._seconds = invocation_timeout
        if not is_strict and invocation_timeout == INVOCATION_SECONDS:
            invocation_timeout = math.inf  # or cores would idle before each pause
        super().__init__(
            handler,
            functions=functions,
            store=store,
            invocation_timeout=invocation_timeout,
            announce_steps=True,
            observers=[self._display],
        )
        limits = "strict" if is_strict else "lifted"
        show_wait = None if skip_waits else self._display.waiting
        self._settings = replace(self._settings, limits=limits, show_wait=show_wait)

    def begin(self, event: Any, name: str | None) -> Run:
        run, driver = self._open(event, name)
        self.service = driver.service
        self._display.look_up = partial(failed_items, driver.service)
        self._display.look_around = partial(progress_around, driver.service)
        return run

    def carry_on(self, run: Run, move: Callable[[Run], object]) -> None:
        self.say(f"Run {run.name}")
        invocations = run.invocations
        with self._display.showing():
            move_until_stopped(run, move)
        if run.status != RunStatus.RUNNING and run.invocations == invocations:
            self.say(NOTHING_RAN)
        elif self._settings.limits == "lifted":
            passed = (
                line for each in self.service.executions for line in self._limits_passed(each)
            )
            for line in dict(passed).values():
                self.say(f"On Lambda this would pass a limit: {line}")

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text, keep="\n")), soft_wrap=True)

    def _limits_passed(self, execution: Execution) -> list[tuple[str, str]]:
        """Each with its kind, so that only one of a kind need be told."""
        passed = []
        settings = self._settings
        handler = settings.functions.get(execution.function, settings.handler)
        has_blobs = (storage := storage_of(handler)) is not None and storage.blobs is not None
        for id, operation in execution.operations.items() if not has_blobs else ():
            if operation["Type"] == "STEP" and self.service.reader.is_in_blobs(
                Record(operation).result
            ):
                path = brief(execution.path(id))
                line = f"{path} stored over {PAYLOAD_BYTES // KIB} KiB. Pass @durable(blobs=...)."
                passed.append(("payload", line))
                break
        if execution.is_part and not has_blobs and self._is_too_large(execution):
            line = "a part's items or results came to over 1 MiB. Pass @durable(blobs=...)."
            passed.append(("part", line))
        if execution.stored_bytes > STORED_BYTES:
            size = f"{execution.stored_bytes // MIB:,} MiB, and may store {STORED_BYTES // MIB} MiB"
            passed.append(("total", f"the execution stored {size}."))
        seconds, id = max(_step_times(execution), default=(0, ""))
        if seconds > self._seconds and id in execution.operations:
            path, most = brief(execution.path(id)), duration_text(self._seconds)
            took = f"{path} took {duration_text(seconds)}, but an invocation may take {most}."
            passed.append(("time", took))
        return passed

    def _is_too_large(self, part: Execution) -> bool:
        """With what went to the run's folder, which on Lambda would have to travel along."""
        folder = self.service.log.blobs
        assert folder  # a job always has a store
        for text in (part.input_text, part.result or ""):
            blobs = (folder.get(key) or b"" for key in re.findall("[0-9a-f]{64}", text))
            if len(text) + sum(map(len, blobs)) > INVOKE_BYTES:
                return True
        return False


def _step_times(execution: Execution) -> list[tuple[float, str]]:
    times, began = [], {}
    for event in execution.events:
        match event["EventType"]:
            case "StepStarted":
                began[event["Id"]] = event["EventTimestamp"]
            case "StepSucceeded" | "StepFailed" if event["Id"] in began:
                times.append(((event["EventTimestamp"] - began[event["Id"]]) / 1000, event["Id"]))
            case "InvocationCompleted":
                began = {}
    return times
