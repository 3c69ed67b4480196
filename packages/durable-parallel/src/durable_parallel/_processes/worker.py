"""The program that a worker process runs."""

import fcntl
import io
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from functools import cached_property
from importlib import invalidate_caches
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from durable_core import SerializationError, ServiceError, UsageError
from durable_core.extend import Abort, Invocation, Pace, Slot, classes
from durable_parallel._processes import logs
from durable_parallel._processes.frames import READ_SIZE, FrameReader
from durable_parallel._processes.pipe import Parent, PipeJournal
from durable_parallel._tasks import Halted, Report, Task, run_task


class Setup(NamedTuple):
    """What a worker is sent once for each scope."""

    invocation: Invocation
    body: bytes
    path: list[str]
    directory: str
    environment: dict[str, str]
    log_levels: logs.Levels


class _PickledBody:
    """Unpickles inside the task, so that what goes wrong is reported as that task's fault."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @cached_property
    def _body(self) -> Any:
        return pickle.loads(self._pickled)

    def __call__(self, slot: Slot, item: bytes, notes: Any) -> Any:
        try:
            body, value = self._body, pickle.loads(item)
        except Exception as error:
            message = f"A worker cannot load the function or item of {slot.place.path}: {error!r}"
            raise Abort(SerializationError(message)) from error
        return body(slot, value, notes)


class Worker:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._turn = threading.Lock()  # one branch at a time runs its code
        self._main_tasks: SimpleQueue[tuple[Task, bytes]] = SimpleQueue()
        self._main_is_busy = False

    def serve(self) -> NoReturn:
        threading.Thread(target=self._listen, daemon=True).start()
        # Tasks prefer the main thread, which some libraries insist on.
        while True:
            self._run(*self._main_tasks.get())

    def _listen(self) -> None:
        reader = FrameReader()
        try:
            while data := self._parent.connection.recv(READ_SIZE):
                for verb, *arguments in reader.feed(data):
                    if verb == "answer":
                        self._parent.answered(*arguments)
                    elif verb == "task":
                        self._accept(*arguments)
                    else:
                        self._set_up(*arguments)
        except ConnectionError:
            pass
        except BaseException as error:
            _exit(error)
        os.killpg(0, signal.SIGKILL)  # the parent is gone

    def _set_up(self, setup: Setup) -> None:
        sys.path[:] = setup.path
        invalidate_caches()
        os.chdir(setup.directory)
        for name in os.environ.keys() - setup.environment.keys():
            del os.environ[name]
        os.environ.update(setup.environment)
        logs.apply_levels(setup.log_levels)
        classes.reset(self._fetch_class)
        self._parent.forget_questions()
        self._invocation = setup.invocation
        self._body = _PickledBody(setup.body)

    def _fetch_class(self, name: str) -> type | None:
        pickled = self._parent.ask("class", name)
        return pickle.loads(pickled) if pickled else None

    def _accept(self, task: Task, item: bytes, pace: Pace) -> None:
        mine = self._invocation.pace
        mine.longest = max(mine.longest, pace.longest)
        mine.progressed |= pace.progressed
        if self._main_is_busy:
            threading.Thread(target=self._run, args=(task, item), daemon=True).start()
        else:
            self._main_is_busy = True
            self._main_tasks.put((task, item))

    def _run(self, task: Task, item: bytes) -> None:
        try:
            with self._turn:
                journal = PipeJournal(self._parent, task, self._turn)
                report = _portable(run_task(self._invocation, journal, self._body, task, item))
            _flush()
            if threading.current_thread() is threading.main_thread():
                self._main_is_busy = False
            self._parent.tell("report", report)
        except BaseException as error:
            _exit(error)


def _portable(report: Report) -> Report:
    """Raise a crash, and keep an exception class of the user's out of the stream."""
    if not isinstance(event := report.event, Halted):
        return report
    if not isinstance(abort := event.signal, Abort):
        raise abort
    error = abort.error
    if error and not type(error).__module__.startswith("durable_core."):
        kind = ServiceError if isinstance(error, ServiceError) else UsageError
        return Report(Halted(event.key, Abort(kind(repr(error)))))
    return report


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _exit(error: BaseException) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else 1
    if not isinstance(error, SystemExit | ConnectionError):
        traceback.print_exception(error)
    _flush()
    os._exit(code if isinstance(code, int) else int(code is not None))


def _die_with_parent(lifeline: int) -> None:
    """Have the kernel kill this process group when the parent's end of the pipe closes.

    The listening thread does that too, but cannot while C code holds the GIL.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            os.read(lifeline, 1)  # returns only if it was closed before the signal was set up
            os._exit(1)


def main() -> None:
    connection, lifeline = map(int, sys.argv[2:])
    del sys.argv[1:]
    _die_with_parent(lifeline)
    for descriptor in (connection, lifeline):
        os.set_inheritable(descriptor, False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # whole lines, so that workers do not garble them
            stream.reconfigure(line_buffering=True, write_through=False)
    parent = Parent(socket.socket(fileno=connection))
    logs.forward_records(lambda fields: parent.tell("log", fields))
    Worker(parent).serve()
