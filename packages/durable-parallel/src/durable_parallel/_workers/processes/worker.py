"""The program that a worker process runs: one task at a time, on its main thread."""

import faulthandler
import fcntl
import gc
import io
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import replace
from importlib import invalidate_caches
from typing import TYPE_CHECKING, Any, cast

from durable_core import SerializationError
from durable_core.extend.operations import (
    DEFAULT_STORAGE,
    Abort,
    LeftBlobs,
    ThisProcess,
    classes,
    collection_paused,
    exit_at_once,
)
from durable_parallel._journal.gate import Abandoned, Gate
from durable_parallel._tasks import Body, Ended, Halted, Ran, Suspended, pace_of, run_task
from durable_parallel._wire import internals, logs, messages
from durable_parallel._wire.buffers import unpack
from durable_parallel._wire.exceptions import send_error
from durable_parallel._wire.functions import held_for_batch
from durable_parallel._wire.generators import Loading
from durable_parallel._wire.messages import Unfollowable
from durable_parallel._workers.processes.pipe import Parent, PipeJournal, PipeSupervisor
from durable_parallel._workers.processes.surroundings import follow

if TYPE_CHECKING:
    from durable_core.extend.fingerprints import Variable
    from durable_parallel._wire.following import Follower


def die_with_parent(lifeline: int) -> None:
    """Have this process and its children killed when the parent's end of the pipe closes."""
    try:
        _have_kernel_kill(lifeline)
    except (AttributeError, OSError):  # This is not Linux, or it is a sandbox.
        threading.Thread(
            target=_kill_at_end, args=(lifeline,), name="durable-lifeline", daemon=True
        ).start()
    else:
        with suppress(BlockingIOError):
            _kill_at_end(lifeline)  # The pipe may have closed before the signal was set up.


def _have_kernel_kill(lifeline: int) -> None:
    """Leave the kill to the kernel, which unlike a thread can act while C code holds the GIL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _kill_at_end(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


_ABANDONED_THREADS = ("durable-step", "durable-branch")


class Worker:
    """Carries out the parent's orders, one at a time."""

    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._body: Body | None = None
        self._body_files: list[int] = []
        self._follower: Follower | None = None
        self._unfollowed: list[tuple[Variable, str]] = []
        self._follows_queue = False

    def serve(self) -> None:
        """Carry out orders until the parent closes the socket, or we have been idle too long."""
        idle_seconds = None
        while order := self._parent.next_order(idle_seconds):
            if isinstance(order, messages.Setup):
                self._set_up(order)
                idle_seconds = order.idle_seconds
            elif isinstance(order, messages.Follow):
                self._unfollowed += order.variables
            elif isinstance(order, messages.Release):
                self._release()
                gc.collect()  # A function and its globals form a cycle.
            elif self._must_skip(order):
                self._follows_queue = False
                _close(self._parent.take_descriptors(order.item.file_count))
                self._parent.tell(messages.Skipped())
            else:
                finished = self._run(order)
                self._follows_queue = finished.lets_queue_go_on
                self._parent.tell(finished)
        self._parent.tell(messages.Leaving())

    def _must_skip(self, start: messages.Start) -> bool:
        """Return whether the parent may have given this task to another. See queueing.py."""
        if start.start_by is None:
            return False
        return not self._follows_queue or time.monotonic() >= start.start_by

    def _set_up(self, setup: messages.Setup) -> None:
        self._release()
        self._setup = setup
        self._body_files = self._parent.take_descriptors(setup.body.file_count)
        invalidate_caches()
        classes.reset(self._fetch_class)
        follow(setup.surroundings)

    def _release(self) -> None:
        """Let go of all that belongs to the last batch."""
        self._body = None
        self._unfollowed = []
        if self._follower is not None:
            self._follower.undo()
        held_for_batch.clear()
        _close(self._body_files)

    def _fetch_class(self, name: str) -> type | None:
        pickled = self._parent.ask(messages.FindClass(name))
        return pickle.loads(pickled) if pickled else None

    def _run(self, start: messages.Start) -> messages.Finished:
        """Load a task's function and item, run it, and return the message that reports it."""
        task = start.task
        journal = PipeJournal(self._parent, start)
        gate = Gate(journal)
        report: Ended | Ran | Suspended | Halted
        left_blobs: LeftBlobs | None = [] if self._setup.leaves_blobs else None
        began = time.monotonic()
        files = self._parent.take_descriptors(start.item.file_count)
        try:
            body = self._load_body()
            item = unpack(start.item, files)
            if self._unfollowed or (self._follower and self._follower.may_need_repair()):
                self._follow_variables()
        except Unfollowable as error:
            message = f"{task.identity.path} cannot run: {error}"
            report = Halted(task.key, Abort(SerializationError(message)))
        except Exception as error:
            path = task.identity.path
            message = f"A worker cannot load the function or item of {path}: {error!r}"
            report = Halted(task.key, Abort(SerializationError(message)))
        else:
            invocation = self._invocation
            if start.pace.has_progressed:
                pace_of(invocation).note_progress(start.pace.longest)
            began = time.monotonic()  # The time of imports says nothing of the items.
            supervisor = PipeSupervisor(self._parent, task.killed_attempts, left_blobs)
            report = copy_context().run(run_task, invocation, gate, body, task, item, supervisor)
        _close(files)
        gate.shut(Abandoned())
        _flush()
        # A thread that a timeout or a cancellation left running could disturb the next task.
        is_spoiled = threading.active_count() > 1 and any(
            thread.name in _ABANDONED_THREADS for thread in threading.enumerate()
        )
        seconds = time.monotonic() - began
        return messages.Finished(
            _portable(report), seconds, journal.seconds_storing, is_spoiled, left_blobs
        )

    def _load_body(self) -> Body:
        if self._body is None:
            setup = self._setup
            with self._importing():
                Loading.is_first_copy = setup.is_first
                body, stand_ins = unpack(setup.body, self._body_files)
                storage = pickle.loads(setup.storage) if setup.storage else DEFAULT_STORAGE
                runner = setup.invocation.runner.with_stand_ins(stand_ins)
                self._invocation = replace(setup.invocation, storage=storage, runner=runner)
                self._body = cast(Body, body)
        return self._body

    def _follow_variables(self) -> None:
        module_count = len(sys.modules)
        if self._follower is None:
            # This import is late, since a script's function often reaches no module's variables.
            with collection_paused():
                from durable_parallel._wire.following import Follower

            self._follower = Follower(self._ask_variable)
        with self._importing():
            self._follower.follow(self._unfollowed)
        self._unfollowed = []
        classes.note_imports(module_count)  # Only the parent knows whether its handler has them.

    def _ask_variable(self, variable: "Variable", route: messages.Route) -> Any:
        return self._parent.ask(messages.AskVariable(variable, route))

    @contextmanager
    def _importing(self) -> Iterator[None]:
        """Wrap code that may import modules, and afterwards restore the parent's settings."""
        modules = len(sys.modules)
        try:
            with warnings.catch_warnings(action="ignore"):  # The parent has shown them already.
                yield
        finally:
            Loading.is_first_copy = True
        if len(sys.modules) != modules:  # An import may set what the parent has changed since.
            follow(self._setup.surroundings)


def _portable(
    report: Ended | Ran | Suspended | Halted,
) -> Ended | Ran | Suspended | messages.Raised:
    """Return a report in a form that can be sent to the parent."""
    if not isinstance(report, Halted):
        return report
    signal = report.signal
    if isinstance(signal, SystemExit | KeyboardInterrupt):
        exit_at_once(signal)  # The item ends its own process, and not the parent.
    return messages.Raised.of(report)


def _close(descriptors: list[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _forward_warnings(parent: Parent) -> None:
    show_here = warnings.showwarning

    def forward(message: Warning | str, category: type[Warning], *place: Any) -> None:
        warning = message if isinstance(message, Warning) else category(message)
        if not parent.tell(messages.Warned(send_error(warning), *place[:2])):
            show_here(message, category, *place)

    warnings.showwarning = forward  # type: ignore[assignment]
    os.register_at_fork(after_in_child=lambda: setattr(warnings, "showwarning", show_here))


def main(forwards_printing: bool) -> None:
    """Serve the parent over the descriptors that the command line names."""
    descriptors = list(map(int, sys.argv[1:4]))
    connection, lifeline, crash_report = descriptors
    die_with_parent(lifeline)
    ThisProcess.is_worker = True
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable(crash_report, all_threads=False)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # We write whole lines, so that workers do not garble each other's output.
            stream.reconfigure(line_buffering=True, write_through=False)
    # select takes only low numbers, and the one that we inherit may be high.
    parent = Parent(internals.BareSocket(fileno=os.dup(connection)))
    os.close(connection)
    os.register_at_fork(after_in_child=parent.disown)
    if forwards_printing:
        from durable_parallel._workers.processes.printing import forward_printing

        forward_printing(parent)
    logs.forward_records(parent.tell)
    _forward_warnings(parent)
    gc.freeze()  # Neither a collection nor the exit need look at what is loaded so far.
    Worker(parent).serve()
