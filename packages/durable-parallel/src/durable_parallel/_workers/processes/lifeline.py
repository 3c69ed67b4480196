"""Ends a worker, and all that it has started, when its parent dies."""

import fcntl
import os
import signal
import threading
from contextlib import suppress


def die_with_parent(lifeline: int) -> None:
    """`lifeline` is a pipe whose other end the parent holds, and never writes to."""
    try:
        _have_kernel_kill(lifeline)
    except (AttributeError, OSError):  # not Linux, or a sandbox
        threading.Thread(
            target=_kill_at_end, args=(lifeline,), name="durable-lifeline", daemon=True
        ).start()
    else:
        with suppress(BlockingIOError):
            _kill_at_end(lifeline)  # it may have closed before the signal was set up


def _have_kernel_kill(lifeline: int) -> None:
    """Unlike a thread, the kernel can act while C code holds the GIL."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _kill_at_end(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
