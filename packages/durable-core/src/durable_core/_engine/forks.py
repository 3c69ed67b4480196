"""Tells a process that users' code has forked from its parent.

Such a child must exit when that code ends. If it went on, it would checkpoint beside its parent.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

process = object()
"""A token that is replaced in a forked child. Comparing it is cheaper than calling `getpid`."""


def _forked() -> None:
    global process
    process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)


def exit_at_once(error: BaseException | None) -> NoReturn:
    """Exit as if the user's function, which returned or raised `error`, were the whole program."""
    code = 0 if error is None else 1
    with suppress(BaseException):
        if isinstance(error, SystemExit):
            if error.code is None or isinstance(error.code, int):
                code = error.code or 0
            else:
                print(error.code, file=sys.stderr)
        elif error:
            sys.excepthook(type(error), error, error.__traceback__)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)  # The exit hooks belong to the parent, so they must not run here.


worker_process_checks: list[Callable[[], None]] = []
"""Called before a worker process is started. A host refuses that by raising `Abort`."""


class ThisProcess:
    """What the SDK knows about the process that it runs in."""

    is_worker = False
    """Whether this is a worker process, which imports handlers but never serves them."""
