"""Sends what a handler prints, logs and warns of to stderr."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from durable_local._cli.shared import say
from durable_local._runner.cautions import is_caution
from durable_local._views.text import printable


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send whatever is printed in the block to stderr, so that stdout holds only the result.

    The file descriptor is redirected too, which covers worker processes and C code.
    """
    sys.stdout.flush()
    original_descriptor = os.dup(1)
    original_stream = sys.stdout
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        yield
    finally:
        original_stream.flush()
        sys.stdout = original_stream
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)


class _LogLines(logging.Handler):
    """Writes each log record to stderr, with the operation that logged it."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            where = getattr(record, "operation", "") or record.name
            line = f"{record.levelname} {where}: {self.format(record)}"
            # sys.stderr is looked up each time, since the live display takes it over.
            sys.stderr.write(printable(line, keep="\n\t") + "\n")
        except Exception:
            self.handleError(record)


def show_logs() -> None:
    """Show log records from INFO upwards, and show our own warnings without a file and a line."""
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_LogLines()])
    show_warning = warnings.showwarning

    def show_ours_plainly(message: object, category: type[Warning], file: str, *rest: Any) -> None:
        if is_caution(file):
            say(f"Warning: {message}")
        else:
            show_warning(str(message), category, file, *rest)

    warnings.showwarning = show_ours_plainly  # type: ignore[assignment]
