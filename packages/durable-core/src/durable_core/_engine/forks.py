"""Which process this is. One that users' code forks must end with that code, and not checkpoint."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

process = object()
"""Replaced in a forked child. Comparing it is cheaper than asking for the process id."""


def _forked() -> None:
    global process
    process = object()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)


def exit_at_once(error: BaseException | None) -> NoReturn:
    """Exit as this process would have if the function that ended so had been the whole program."""
    code = 0 if error is None else 1
    with suppress(BaseException):
        if not isinstance(error, SystemExit):
            if error:
                sys.excepthook(type(error), error, error.__traceback__)
        elif error.code is None or isinstance(error.code, int):
            code = error.code or 0
        else:
            print(error.code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)  # a forked child's exit hooks are its parent's


worker_process_checks: list[Callable[[], None]] = []
"""Called before a worker process is started. A host refuses that by raising `Abort`."""


class ThisProcess:
    is_worker = False
    """Whether this is a worker process, which imports handlers but never serves them."""
