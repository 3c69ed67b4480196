"""A worker that is a launcher's child, and so not ours. See `Launcher.command` for the rules."""

import socket
import subprocess
import threading
import time
from contextlib import suppress

_PAUSE_SECONDS = 0.0005
_LAUNCHER_EXIT_SECONDS = 0.05
_REPORT_BYTES = 64


class LaunchedWorker:
    """Offers `pid`, `poll` and `wait` as `Popen` does, for the worker and not for its launcher."""

    def __init__(self, launcher: "subprocess.Popen[bytes]", report: socket.socket) -> None:
        report.setblocking(False)
        self._launcher = launcher
        self._report = report
        self._pid: int | None = None
        self._exit_code: int | None = None

    @property
    def pid(self) -> int:
        """The worker's id. Just after the start, this waits for the launcher to tell it."""
        while self._pid is None:
            self.poll()
            if self._pid is None:
                time.sleep(_PAUSE_SECONDS)
        return self._pid

    def poll(self) -> int | None:
        if self._exit_code is None:
            launcher_code = self._launcher.poll()  # First, so that we see all that it wrote.
            numbers = self._reported_numbers()
            if launcher_code is not None:  # If it died early, it stands in for the worker.
                if len(numbers) == 0:
                    numbers.append(self._launcher.pid)
                if len(numbers) == 1:
                    numbers.append(launcher_code)
            if len(numbers) > 0:
                self._pid = numbers[0]
            if len(numbers) > 1:
                self._exit_code = numbers[1]
        return self._exit_code

    def wait(self) -> int:
        """Return the exit code of a worker that is ending, and see that its launcher is reaped."""
        while (exit_code := self.poll()) is None:
            time.sleep(_PAUSE_SECONDS)
        give_up = time.monotonic() + _LAUNCHER_EXIT_SECONDS
        while self._launcher.poll() is None and time.monotonic() < give_up:
            time.sleep(_PAUSE_SECONDS)
        if self._launcher.returncode is None:  # It stays for a daemon that the worker started.
            reaper = threading.Thread(target=self._launcher.wait, name="durable-exit", daemon=True)
            with suppress(RuntimeError):  # The interpreter is exiting, so the system will reap it.
                reaper.start()
        return exit_code

    def _reported_numbers(self) -> list[int]:
        """Read the report but leave it in the socket, so that an interrupt cannot lose a part."""
        try:
            report = self._report.recv(_REPORT_BYTES, socket.MSG_PEEK)
        except BlockingIOError:
            return []
        return [int(line) for line in report.split(b"\n")[:-1]]
