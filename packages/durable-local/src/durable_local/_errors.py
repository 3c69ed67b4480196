"""The errors that the runner itself raises, as opposed to those of a handler."""

import sys
from types import TracebackType

from durable_core import RunnerError as RunnerError


class StoreError(RunnerError):
    """The store cannot be read or written, as when the disk is full or the file is damaged.

    What was stored before is kept. If the cause can be mended, the run can then be resumed.
    """


class RunInUse(RunnerError):
    """Another runner holds the run's lock."""


class OutageError(RunnerError):
    """Something that the run needs is down, so the run may well go on later."""


def without_traceback(interrupt: KeyboardInterrupt) -> KeyboardInterrupt:
    """Return `interrupt`, arranged so that Python prints nothing if it ends the program.

    It can still be caught like any other exception.
    """
    previous_hook = sys.excepthook

    def show_others(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if error is not interrupt:
            previous_hook(error_type, error, traceback)

    sys.excepthook = show_others
    return interrupt.with_traceback(None)
