"""One worker process: what is fixed when it starts, and the parent's end of it.

A warm worker serves only a batch that would have started it with the same `Launch`. This module and
the pool import little, so that workers can start while the parent loads the rest.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import repeat
from operator import is_
from types import ModuleType
from typing import BinaryIO, NamedTuple

from durable_core.extend.operations import is_users_own, worker_process_checks
from durable_parallel._values.launcher import Launcher
from durable_parallel._wire import internals
from durable_parallel._workers.machine import usable_cores, working_directory
from durable_parallel._workers.notebook import notebook_shell
from durable_parallel._workers.processes.launched import LaunchedWorker

_FLAGS = {
    "optimize": "-O",
    "dont_write_bytecode": "-B",
    "no_user_site": "-s",
    "no_site": "-S",
    "ignore_environment": "-E",
    "bytes_warning": "-b",
    "isolated": "-I",
    "safe_path": "-P",
}

# These libraries follow OMP_NUM_THREADS unless their own variable is set.
_OPENMP_FOLLOWERS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    *_OPENMP_FOLLOWERS,
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "POLARS_MAX_THREADS",
    "RAYON_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
    "TF_NUM_INTRAOP_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


class Launch(NamedTuple):
    """Everything about a worker that is fixed when it starts."""

    options: list[str]
    path: list[str]
    thread_variables: dict[str, str]
    outputs: list[tuple[int, int]]
    """Which files its stdout and stderr are."""
    code_version: int
    purpose: str
    launcher: Launcher | None
    forwards_printing: bool

    @property
    def group(self) -> str | None:
        """The launcher's group, or None for an ordinary worker."""
        return None if self.launcher is None else self.launcher.group


def plan_launch(
    workers: int, purpose: str, launcher: Launcher | None = None, *, is_early: bool = False
) -> Launch:
    """Return how to start each of so many workers, given this process's present state.

    `is_early` says that they only get a head start. Their batch plans again before it uses them.
    """
    variables = _thread_variables(workers)
    if launcher is not None and launcher.native_threads is not None:
        variables = dict.fromkeys(THREAD_VARIABLES, str(launcher.native_threads))
    is_in_notebook = notebook_shell() is not None
    return Launch(
        _options(),
        _path(),
        variables,
        _outputs(),
        _code.version(is_early),
        purpose,
        launcher,
        is_in_notebook,
    )


def inheritance() -> object:
    """Return what a process that started now would inherit for good, beside its `Launch`.

    A worker follows the environment later too, but some variables, such as PYTHONHASHSEED and
    LD_LIBRARY_PATH, count only at its start.
    """
    cores = None
    if hasattr(os, "sched_getaffinity"):
        cores = os.sched_getaffinity(0)
    user = (os.getuid(), os.geteuid(), os.getgid(), os.getegid(), os.getgroups())
    priority = os.getpriority(os.PRIO_PROCESS, 0)
    ignored = {
        number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN
    }
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    return sys.executable, dict(os.environ), cores, user, priority, ignored, blocked


def _options() -> list[str]:
    """Return the command-line options that give a worker this interpreter's flags."""
    options = []
    for name, flag in _FLAGS.items():
        level = getattr(sys.flags, name)
        for _ in range(level):  # Some flags are repeated, as in -O -O.
            options.append(flag)
    options += [f"-W{option}" for option in sys.warnoptions]
    for name, value in internals.interpreter_x_options().items():
        options.append(f"-X{name}" if value is True else f"-X{name}={value}")
    return options


def _path() -> list[str]:
    entries = [entry for entry in sys.path if isinstance(entry, str)]
    if working_directory() is None:
        return [entry for entry in entries if os.path.isabs(entry)]
    return [os.path.abspath(entry) for entry in entries]


def _thread_variables(workers: int) -> dict[str, str]:
    """Return the variables that share the cores among the workers' native libraries.

    Each library would otherwise start a thread for every core, in every worker.
    """
    share = str(max(1, usable_cores() // workers))
    variables = dict.fromkeys(THREAD_VARIABLES, share)
    if "OMP_NUM_THREADS" in os.environ:
        for name in _OPENMP_FOLLOWERS:
            del variables[name]
    return variables | {name: os.environ[name] for name in os.environ if name in THREAD_VARIABLES}


def _outputs() -> list[tuple[int, int]]:
    files = []
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            files.append((status.st_dev, status.st_ino))
    return files


class _LoadedCode:
    """Notices when a module that a warm worker may hold has been edited or reloaded."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._seen: dict[str, tuple[object, int]] = {}
        """By module name, its spec and the time of its last edit, which is 0 for a library."""
        self._version = time.time_ns()
        self._note({})

    def version(self, is_early: bool = False) -> int:
        """Return a number that changes whenever a loaded module is edited or reloaded."""
        with self._lock:
            if is_early and not self._seen:
                # The first look at the modules is slow, and can wait until the workers are booting.
                return self._version
            modules = sys.modules.copy()
            is_as_before = self._are_as_before(modules)
            if is_as_before:
                modules = self._editable
            changes = [self._has_changed(name, module) for name, module in modules.items()]
            if any(changes):
                self._version = time.time_ns()
            if not is_as_before:
                self._note(modules)
            return self._version

    def _note(self, modules: dict[str, ModuleType]) -> None:
        self._modules = list(modules.values())
        self._members = [
            object.__getattribute__(module, "__dict__")
            for module in self._modules
            if issubclass(type(module), ModuleType)
        ]
        self._specs = [members.get("__spec__") for members in self._members]
        self._editable = {
            name: modules[name]
            for name, (_, edited) in self._seen.items()
            if edited and name in modules
        }

    def _are_as_before(self, modules: dict[str, ModuleType]) -> bool:
        """Return whether no module has been imported, replaced or reloaded since `_note`.

        Large libraries bring thousands of modules, so these loops are written to run in C.
        """
        specs = map(dict.get, self._members, repeat("__spec__"))
        return (
            len(modules) == len(self._modules)
            and all(map(is_, modules.values(), self._modules))
            and all(map(is_, specs, self._specs))
        )

    def _has_changed(self, name: str, module: object) -> bool:
        if name == "__main__" or not issubclass(type(module), ModuleType):
            return False
        # An ordinary attribute access would load a lazy module.
        attributes = object.__getattribute__(module, "__dict__")
        spec = attributes.get("__spec__")  # A reload makes a new one.
        before = self._seen.get(name)
        if before and before[0] is spec and not before[1]:
            return False
        edited = _time_of_edit(name, attributes.get("__file__"))
        self._seen[name] = spec, edited
        if before is None:  # A worker may have imported it before we did.
            return edited > self._version
        return before[0] is not spec or before[1] != edited


def _time_of_edit(name: str, file: object) -> int:
    """Return when a module's file was edited, or 0 for a library, of which there are too many."""
    if isinstance(file, str) and is_users_own(name):
        with suppress(OSError):
            return os.stat(file).st_mtime_ns
    return 0


_code = _LoadedCode()
os.register_at_fork(after_in_child=_code.__init__)  # type: ignore[misc]


# A fresh interpreter: a fork would share the parent's connections and random state, and
# multiprocessing's spawn would run an unguarded __main__ again.
_BOOT = (
    "import gc, sys; sys.path[:] = sys.argv[4:];"
    "gc.disable();"  # Imports make no garbage, and the first batch brings the parent's setting.
    "worker = __import__('durable_parallel._workers.processes.worker', fromlist=['main']);"
    "{setup};"
    "globals().pop('worker').main({forwards_printing})"
)
_REPORT_BYTES = 2**16
_OWN_FRAMES = ("/durable_core/", "/durable_parallel/", '"<string>"')


class Death(NamedTuple):
    """Why a worker process ended, and its stack if it crashed."""

    cause: str
    stack: str


class Process:
    """Starts one worker process, and holds the parent's ends of its socket and its pipes."""

    def __init__(self, launch: Launch) -> None:
        for check in worker_process_checks:
            check()
        with ExitStack() as theirs, ExitStack() as ours:
            self.socket, their_socket = socket.socketpair()
            ours.enter_context(self.socket)
            theirs.enter_context(their_socket)
            # Never written to. However the parent dies, this closes, and the worker is killed.
            watched, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            self._crash_report, reporter = os.pipe()
            ours.callback(os.close, self._crash_report)
            theirs.callback(os.close, reporter)
            descriptors = [their_socket.fileno(), watched, reporter]
            launcher = launch.launcher or Launcher("")
            boot = _BOOT.format(setup=launcher.setup, forwards_printing=launch.forwards_printing)
            arguments = ["-c", boot, *map(str, descriptors), *launch.path]
            command = [sys.executable, *launch.options, *arguments]
            if launcher.command:
                report, their_report = socket.socketpair()
                ours.enter_context(report)
                theirs.enter_context(their_report)
                descriptors.append(their_report.fileno())
                command = [*launcher.command, str(their_report.fileno()), *command]
            popen = subprocess.Popen(
                command,
                env=os.environ | launch.thread_variables,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C then reaches the parent alone.
            )
            self._worker = LaunchedWorker(popen, report) if launcher.command else popen
            self._descriptors = ours.pop_all()
        self.socket.setblocking(False)
        os.set_blocking(self._crash_report, False)
        self.launch = launch
        self.received = bytearray()
        """The start of a message whose end is still to come."""
        self.unsent: deque[tuple[memoryview, Sequence[BinaryIO]]] = deque()
        self.batch: object = None
        """The batch that it was last set up for."""
        self.variables_sent = 0
        """How many of that batch's module variables it has been told of."""
        self.items_run = 0
        self._killing = threading.Lock()
        self._death: Death | None = None

    @property
    def pid(self) -> int:
        return self._worker.pid

    def is_alive(self) -> bool:
        return self._worker.poll() is None

    def ask_to_exit(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def await_exit(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        # `Popen.wait` would notice the exit late, since its pauses grow to 50 ms.
        while self.is_alive() and time.monotonic() < give_up:
            time.sleep(0.001)

    def kill(self) -> Death:
        """Kill the process and its children, and say how it ended. Its messages stay readable."""
        with self._killing:
            if self._death is None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._death = Death(_describe(self._worker.wait()), self._read_stack())
            return self._death

    def close(self) -> None:
        self._descriptors.close()

    def _read_stack(self) -> str:
        """Return the stack that faulthandler wrote if native code crashed, without our frames."""
        try:
            lines = os.read(self._crash_report, _REPORT_BYTES).decode(errors="replace").splitlines()
        except BlockingIOError:
            return ""
        return "\n".join(line for line in lines if not any(mark in line for mark in _OWN_FRAMES))


def _describe(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"
