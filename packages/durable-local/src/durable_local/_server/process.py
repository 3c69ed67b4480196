"""A worker process, as its supervisor sees it."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe

from durable_local._server.worker import ServerOptions


class WorkerProcess:
    """Starts a worker, and keeps track of what it is doing."""

    def __init__(self, command: Sequence[str], options: ServerOptions) -> None:
        self.is_loaded = False
        self.run: str | None = None
        """The name of the run that it has been given."""
        self.busy_since = 0.0
        """When it was given that run, or last began an invocation, by the monotonic clock."""
        self.has_invoked = False
        """Whether it has invoked a handler for that run."""
        self.is_in_root = False
        """Whether its latest invocation is of the run's own handler."""
        self.has_outlived_run = False
        """Whether that run had ended when the supervisor last looked."""

        self.channel, their_channel = Pipe()
        their_lifeline, self._lifeline = os.pipe()
        descriptors = (their_channel.fileno(), their_lifeline)
        try:
            # In a session of its own it gets no Ctrl-C, and can be killed with its children.
            self._process = subprocess.Popen(
                [*command, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        except OSError:
            os.close(self._lifeline)
            raise
        finally:
            their_channel.close()
            os.close(their_lifeline)
        self._send(options)

    @property
    def is_idle(self) -> bool:
        return self.is_loaded and self.run is None

    def has_exited(self) -> bool:
        """Return whether it is dead. Its channel may not show that, if it has forked."""
        return self._process.poll() is not None

    def assign(self, run: str) -> None:
        """Tell the worker to drive the run with this name."""
        self.run = run
        self.busy_since = time.monotonic()
        self.has_invoked = False
        self.is_in_root = False
        self.has_outlived_run = False
        self._send(run)

    def ask_to_exit(self) -> None:
        """Have it exit once its running steps are stored."""
        self._send(None)

    def kill(self, patience: float = 0) -> str:
        """End it and its children, and return how it ended.

        It first gets `patience` seconds to finish exiting by itself.
        """
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        code = self._process.wait()
        self.channel.close()
        os.close(self._lifeline)
        if code < 0:
            return f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # The supervisor will find that it has died.
            self.channel.send(message)
